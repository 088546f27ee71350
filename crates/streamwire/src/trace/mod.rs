//! Timelines of a job's transfers.

mod arrows;
mod chrome;
mod clocks;
pub(crate) mod destination;
mod log;
pub(crate) mod lookout;
pub(crate) mod merge;
mod nvtx;
pub(crate) mod record;
pub(crate) mod recorder;

pub use self::merge::{Summary, merge};
