//! Timelines of a job's transfers.

mod arrows;
mod chrome;
mod clocks;
pub(crate) mod destination;
mod log;
pub(crate) mod merge;
pub(crate) mod record;

pub use self::merge::{Summary, merge};
