//! Timelines of a job's transfers.

pub(crate) mod lookout;
mod nvtx;
pub(crate) mod record;
pub(crate) mod recorder;
