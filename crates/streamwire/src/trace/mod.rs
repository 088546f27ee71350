//! Timelines of a job's transfers.

#[expect(dead_code)]
pub(crate) mod record;
