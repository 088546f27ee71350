//! A machine as a graph: see it, place work on it, and bind memory and threads to it.
//!
//! ```
//! use streamwire_topo::{Kind, Topology};
//!
//! let machine = Topology::live()?;
//! let cpu = machine.all(Kind::Cpu).find(|cpu| !cpu.cores.is_empty()).expect("this thread runs somewhere");
//! let memory = machine.nearest(&cpu.id, Kind::Memory)?[0];
//! println!("{} bytes a second", machine.route(&memory.id, &cpu.id)?.bandwidth);
//! machine.pin(&[&cpu.id])?;
//! # Ok::<(), streamwire_topo::Error>(())
//! ```
//!
//! Start with [`Topology`]. The [`place`] module is experimental.

mod assumed;
mod bind;
mod cluster;
mod cuda;
mod draw;
mod error;
mod file;
mod graph;
mod measure;
mod named;
mod node;
pub mod place;
mod route;
mod seats;
mod source;
mod units;

pub use self::bind::Policy;
pub use self::error::{Error, ErrorKind, Result};
pub use self::graph::Topology;
pub use self::node::{Figure, Kind, Link, LinkKind, MemoryKind, Node, Source};
pub use self::route::Route;
pub use self::seats::Seat;
