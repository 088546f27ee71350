//! What cases are written with.

mod allocations;
mod data;
mod ends;
mod gate;
mod gpu;
mod pairs;
mod rank;
mod regions;
mod repeated;
mod spread;

pub use std::time::Duration;

pub use streamwire::{ANY, Buffer, ErrorKind, Graph, Memory, NULL, Path, Persistent, Reason};

pub use self::allocations::allocations;
pub use self::data::*;
pub use self::ends::{End, Kind, Order};
pub use self::gate::Gate;
pub use self::gpu::{Gpu, Kernels};
pub use self::pairs::outliving_a_death;
pub use self::rank::{Died, Exited, Rank};
pub use self::repeated::Repeated;
pub use self::spread::{Laid, Spread, indices, offset_of};
pub(crate) use crate::harness::case::case;
pub use crate::harness::case::{Case, Ending, Outcome};
pub use crate::harness::side::eventually;
