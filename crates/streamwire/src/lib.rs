//! Communication as a stream operation.
//!
//! A program queues compute, sends, receives and more compute on a CUDA stream, and the host never synchronises.
//! The same calls work from a thread and on a [`CpuStream`], on any memory, and with no GPU.
//!
//! ```
//! use streamwire::{Buffer, Config, CpuStream};
//!
//! let received = streamwire::threads(2, &Config::default(), |comm| {
//!     let stream = CpuStream::new()?;
//!     let (mine, theirs) = (Buffer::from(vec![0usize; 4]), Buffer::from(vec![0usize; 4]));
//!     let (rank, peer) = (comm.rank(), 1 - comm.rank());
//!
//!     stream.run(mine.writes(), move |values| values.fill(rank))?;
//!     comm.on(&stream).exchange([(&mine, peer, 0)], [(&theirs, peer, 0)])?;
//!     theirs.to_vec()
//! })?;
//! assert_eq!(received, [[1; 4], [0; 4]]);
//! # Ok::<(), streamwire::Error>(())
//! ```
//!
//! Start with [`init`] and [`Comm`]. What these pages show keeps working in later releases, unless it is marked as
//! experimental. Items that they hide are internal.

mod address;
mod bootstrap;
mod buffer;
mod comm;
mod config;
mod cuda;
mod endpoint;
mod error;
mod exit;
mod failure;
mod graph;
mod group;
mod idle;
mod interrupt;
pub mod launch;
mod link;
mod open_files;
pub mod runner;
mod scratch;
pub mod status;
mod stream;
pub mod trace;
mod ucx;

pub use bytemuck::Pod;
/// The version of cudarc whose streams and slices the calls take.
pub use cudarc;
pub use streamwire_proto::route::{Path, Reason};
/// The machine as a graph, placement on it, and binding.
pub use streamwire_topo as topo;

pub use self::address::{ANY, Any, Destination, NULL, Null, Source, Status, TagFilter};
pub use self::buffer::argument::{RecvBuf, SendBuf};
pub use self::buffer::guard::{ReadGuard, StreamGuard, WriteGuard};
pub use self::buffer::layout::Layout;
pub use self::buffer::{Buffer, Memory, Whereabouts};
pub use self::comm::channel::{Channel, Parcel};
pub use self::comm::collective::array::{Elements, ElementsMut};
pub use self::comm::collective::element::{Op, Reducible};
pub use self::comm::collective::half::{Bf16, F16};
pub use self::comm::halo::field::Field;
pub use self::comm::halo::grid::{Grid, MAX_AXES, PerAxis};
pub use self::comm::halo::plan::{Border, Stencil};
pub use self::comm::halo::{Halo, Neighbour};
pub use self::comm::init::{init, init_with, threads};
pub use self::comm::join::{join, join_with};
pub use self::comm::listen::{Listener, connect, connect_with, listen, listen_with};
pub use self::comm::on_stream::{OnStream, Receipt};
pub use self::comm::paths::{MemoryKind, Paths, Route};
pub use self::comm::persistent::{
    Persistent, match_all, prepare_all, start_all, try_match_all, try_prepare_all,
};
pub use self::comm::region::Region;
pub use self::comm::remote::{At, Remote};
pub use self::comm::request::{Request, StreamRequest, wait_all, wait_any};
pub use self::comm::scope::Scope;
pub use self::comm::{Comm, List};
pub use self::config::{Config, Device, Engine, Link, Progress, ZeroCopy};
pub use self::cuda::access::{RegionHandle, RemoteHandle};
pub use self::cuda::device::{GpuInfo, gpus};
pub use self::cuda::rounds::DeviceHandle;
pub use self::endpoint::access::{KEY_LEN, MAX_SIGNALS, Permission};
pub use self::error::{Error, ErrorKind, Result};
pub use self::graph::Graph;
pub use self::interrupt::interruptible;
pub use self::stream::cpu::CpuStream;
pub use self::stream::task::{Access, Reads, Writes};
pub use self::stream::{Stream, StreamExt};
pub use self::ucx::{UcxInfo, ucx};
pub use streamwire_proto::partition::MAX_PARTITIONS;

// For the command and the bindings. Like every hidden item, these may change in any release.
#[doc(hidden)]
pub use {
    self::config::{parse_size, show_size},
    self::cuda::graveyard::is_quiet,
    streamwire_proto::VERSION as PROTOCOL_VERSION,
};

/// Runs the examples of the README and the manual.
#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/messages.md")]
#[doc = include_str!("../../../docs/buffers.md")]
#[doc = include_str!("../../../docs/persistent.md")]
#[doc = include_str!("../../../docs/layouts.md")]
#[doc = include_str!("../../../docs/regions.md")]
#[doc = include_str!("../../../docs/halos.md")]
#[doc = include_str!("../../../docs/graphs.md")]
#[doc = include_str!("../../../docs/collectives.md")]
#[doc = include_str!("../../../docs/connections.md")]
#[doc = include_str!("../../../docs/topology.md")]
#[doc = include_str!("../../../docs/placement.md")]
struct Manual;
