//! What the ranks of a running job wait for, and why they may wait for ever.
//!
//! [`Comm::report`](crate::Comm::report) asks from inside a job, and [`jobs`] finds those that can be asked from outside:
//!
//! ```no_run
//! for job in streamwire::status::jobs()? {
//!     print!("{}", job.report()?);
//! }
//! # Ok::<(), streamwire::Error>(())
//! ```
//!
//! Ranks are always those of the job, also for calls on a derived communicator.

pub(crate) mod account;
mod findings;
pub(crate) mod process;
pub(crate) mod socket;
#[cfg(test)]
mod tests;
mod text;

use std::fmt;

use serde::{Deserialize, Serialize};
use streamwire_proto::route::Path;

use self::account::Account;
pub(crate) use self::process::{host_name, this_thread};
pub use self::socket::{LiveJob, jobs};

/// Tells a job from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct JobId(pub u32);

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

/// The waits and the unmatched messages of all ranks of a job, and what follows from them.
///
/// It displays as text, with the counters if the format is `{:#}`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    job: String,
    findings: Vec<String>,
    ranks: Vec<Account>,
}

impl Report {
    /// `ranks` has one account for each rank, in order.
    pub(crate) fn new(job: JobId, ranks: Vec<Account>) -> Self {
        Self { job: job.to_string(), findings: findings::of(&ranks), ranks }
    }

    /// Sentences about near misses, wait cycles, and the ranks that hold others up. A wait counts once it has lasted
    /// half a second.
    pub fn findings(&self) -> &[String] {
        &self.findings
    }

    /// All of it, as one line of JSON.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it has only texts and numbers")
    }
}

/// The transfers that a rank has made with one peer by one path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counter {
    /// The peer's rank in the job.
    pub peer: usize,
    /// The way that they took.
    pub path: Path,
    /// Messages, rounds and puts.
    pub sent: u64,
    /// Their bytes.
    pub sent_bytes: u64,
    /// Messages, rounds and gets.
    pub received: u64,
    /// Their bytes.
    pub received_bytes: u64,
}
