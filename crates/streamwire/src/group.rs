//! The ranks of a derived communicator, and the contexts that keep each communicator's traffic apart.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use streamwire_proto::route::Reach;

use crate::address::Status;
use crate::error::{Error, ErrorKind, Result};

/// Each communicator has this many contexts in a row. The job's begin at zero.
const CONTEXTS: u32 = 8;

/// What a context carries, by its place in the row.
#[derive(Clone, Copy)]
pub(crate) enum Traffic {
    User,
    /// Names one-sided calls, which send no message.
    Access,
    Barrier,
    Collective,
    /// See [`Channel`](crate::Channel).
    Label,
    Part,
    /// See [`Comm::copy`](crate::Comm::copy).
    Copy,
    Halo,
}

impl Traffic {
    /// The context for this traffic, of the communicator that `context` belongs to.
    pub fn beside(self, context: u32) -> u32 {
        context - context % CONTEXTS + self as u32
    }

    /// What `context` carries, and the number of its communicator.
    pub fn of(context: u32) -> (Self, u32) {
        use Traffic::*;
        let all: [_; CONTEXTS as usize] = [User, Access, Barrier, Collective, Label, Part, Copy, Halo];
        (all[(context % CONTEXTS) as usize], context / CONTEXTS)
    }

    pub fn is_in(self, context: u32) -> bool {
        context % CONTEXTS == self as u32
    }
}

/// The user context that a rank of a job of `size` may give out at its `turn`, if any is left. No other rank or turn
/// has the same, so threads may derive communicators at the same time.
pub(crate) fn context_of(rank: u32, size: usize, turn: u64) -> Option<u32> {
    let number = turn.checked_mul(size as u64)?.checked_add(u64::from(rank) + 1)?;
    number.checked_mul(CONTEXTS.into())?.try_into().ok().filter(|&context| context < 1 << 31)
}

pub(crate) fn check_rank(call: &str, rank: usize, size: usize) -> Result<u32> {
    let wrong =
        || Error::invalid(format_args!("{call}: there is no rank {rank}: the ranks are 0 to {}", size - 1));
    (rank < size).then_some(rank as u32).ok_or_else(wrong)
}

pub(crate) fn closed(call: &str) -> Error {
    Error::new(ErrorKind::Closed, format_args!("{call}: the communicator is closed"))
}

/// Some of a job's ranks, numbered afresh. Where one is optional, `None` is the job itself.
pub(crate) struct Group {
    /// Their ranks in the job.
    pub members: Box<[u32]>,
    /// Each one's rank in the job and here, sorted.
    numbers: Box<[(u32, u32)]>,
    /// What every member can do with this rank's memory.
    pub reach: OnceLock<Reach>,
    closed: AtomicBool,
}

impl Group {
    pub fn new(members: Box<[u32]>) -> Self {
        let mut numbers: Box<[_]> = members.iter().copied().zip(0..).collect();
        numbers.sort_unstable();
        Self { members, numbers, reach: OnceLock::new(), closed: AtomicBool::new(false) }
    }

    pub fn close(&self) {
        self.closed.store(true, Ordering::Release);
    }

    pub fn check_open(&self, call: &str) -> Result<()> {
        if self.closed.load(Ordering::Acquire) { Err(closed(call)) } else { Ok(()) }
    }

    /// A member's rank in the job.
    pub fn job_rank(&self, call: &str, rank: usize) -> Result<u32> {
        self.check_open(call)?;
        check_rank(call, rank, self.members.len()).map(|_| self.members[rank])
    }

    /// The rank here of a rank of the job, if that is a member.
    pub fn rank_of(&self, job_rank: u32) -> Option<u32> {
        let index = self.numbers.binary_search_by_key(&job_rank, |&(member, _)| member).ok()?;
        Some(self.numbers[index].1)
    }
}

/// Puts what the endpoint says, in the job's ranks, into a communicator's own.
pub(crate) trait Numbering {
    fn rank(&self, job_rank: u32) -> Option<u32>;
    fn status(&self, status: Status) -> Status;
    fn error(&self, error: Error) -> Error;
}

impl Numbering for Option<Arc<Group>> {
    fn rank(&self, job_rank: u32) -> Option<u32> {
        self.as_ref().map_or(Some(job_rank), |group| group.rank_of(job_rank))
    }

    fn status(&self, status: Status) -> Status {
        let Some(group) = self else { return status };
        let source = status.source.and_then(|source| group.rank_of(source as u32));
        Status { source: source.map(|source| source as usize), ..status }
    }

    fn error(&self, error: Error) -> Error {
        match self {
            Some(group) => error.renumbered(|rank| group.rank_of(rank)),
            None => error,
        }
    }
}
