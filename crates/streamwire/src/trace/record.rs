//! What a rank writes while it is traced: the file `JOB-RANK.jsonl`, with one [`Record`] in each line.
//!
//! The first is [`Record::Rank`]. A transfer begins with [`Record::Queued`], and its other records follow in any order.
//! A rank that is killed leaves transfers without an end, and perhaps half a line. Times are nanoseconds of the
//! host's monotonic clock, and ranks are those of the job.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

/// Changes with the meaning of the records.
pub(crate) const FORMAT: u32 = 1;
pub(crate) const EXTENSION: &str = "jsonl";
/// The most transfers that a rank records.
pub(crate) const MAX_TRANSFERS: u64 = 1_000_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Record {
    Rank {
        format: u32,
        job: String,
        rank: u32,
        size: u32,
        host: String,
        /// The same for ranks of a job that have one monotonic clock.
        machine: u32,
        process: u32,
        /// What the monotonic clock has to be added to for the time since 1970, by the host's own calendar.
        epoch: u64,
    },
    /// The call is made. Numbers rise in the order in which calls are matched.
    Queued {
        id: u64,
        at: u64,
        call: Cow<'static, str>,
        /// Whether the data goes out of this rank.
        sends: bool,
        /// Neither is known yet for a wildcard. The library's own tags are left out.
        peer: Option<u32>,
        tag: Option<u32>,
        bytes: u64,
        /// The name of the stream or the thread that orders it.
        place: String,
    },
    /// Its stream has got to it, and earlier work on its buffer is done.
    Ready { id: u64, at: u64 },
    /// What it has turned out to be. A wait for a signal has no such record.
    Matched {
        id: u64,
        peer: u32,
        tag: Option<u32>,
        bytes: u64,
        path: Cow<'static, str>,
        strand: Option<Strand>,
    },
    /// It is over. Of several, the latest counts.
    Finished { id: u64, at: u64 },
    /// It has failed. If it is `withdrawn`, it never had a place in its strand.
    Failed { id: u64, at: u64, error: String, withdrawn: bool },
    /// The rank has made [`MAX_TRANSFERS`], and records no more.
    Full { at: u64 },
}

/// Transfers that cannot overtake each other, so that the n-th to be sent is the n-th to be received.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Strand {
    Messages {
        from: u32,
        to: u32,
        context: u32,
        tag: u32,
    },
    /// Of the sender's persistent request with this number.
    Rounds {
        from: u32,
        request: u32,
    },
}
