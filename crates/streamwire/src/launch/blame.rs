//! Works out which rank failed first.
//!
//! The order of reaping misleads: the peers of a crashed rank can notice, fail and be reaped while
//! the kernel is still freeing its GPU context. So ranks are ordered by the first sign that they
//! were leaving, and the verdict waits for those that had shown one when a failure was first seen.

use std::ops::Range;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// A death by signal counts as this much earlier, since it is seldom a reaction to a peer.
pub(super) const SAME_INSTANT: Duration = Duration::from_millis(20);
/// A rank that hung up longer ago than this has merely finished communicating.
const HANG_UP_MEMORY: Duration = Duration::from_secs(5);
/// How long the verdict waits for a rank that has hung up but is still running. This is shorter
/// than the grace of a stop, so a rank that the launcher signals is never blamed.
const PATIENCE: Duration = Duration::from_millis(900);

#[derive(Clone, Default)]
struct Record {
    left_at: Option<Instant>,
    exiting: bool,
    status: Option<ExitStatus>,
}

pub(super) struct Blame {
    records: Vec<Record>,
    /// The ranks that may yet be blamed. Empty until a failure.
    suspects: Vec<usize>,
    patience_ends: Option<Instant>,
}

impl Blame {
    pub(super) fn new(ranks: usize) -> Self {
        Self { records: vec![Record::default(); ranks], suspects: Vec::new(), patience_ends: None }
    }

    pub(super) fn connected(&mut self, rank: usize) {
        let record = &mut self.records[rank];
        if !record.exiting && self.suspects.is_empty() {
            record.left_at = None;
        }
    }

    pub(super) fn hung_up(&mut self, rank: usize, now: Instant) {
        self.records[rank].left_at.get_or_insert(now);
    }

    pub(super) fn exiting(&mut self, rank: usize, now: Instant) {
        let record = &mut self.records[rank];
        if !record.exiting {
            record.exiting = true;
            record.left_at = Some(record.left_at.filter(|&left| now - left < HANG_UP_MEMORY).unwrap_or(now));
        }
    }

    pub(super) fn ended(&mut self, rank: usize, status: ExitStatus, now: Instant) {
        self.exiting(rank, now);
        self.records[rank].status = Some(status);
    }

    /// No more will be heard of these ranks, so those that have not ended cannot be blamed.
    pub(super) fn give_up_on(&mut self, ranks: Range<usize>) {
        for rank in ranks {
            if self.records[rank].status.is_none() {
                self.records[rank] = Record::default();
                self.suspects.retain(|&suspect| suspect != rank);
            }
        }
    }

    /// Fixes the suspects. Call it once, when the first failure has been recorded.
    pub(super) fn open_case(&mut self, now: Instant) {
        let leaving = |record: &Record| {
            record.exiting || record.left_at.is_some_and(|left| now - left < HANG_UP_MEMORY)
        };
        self.suspects = (0..self.records.len()).filter(|&rank| leaving(&self.records[rank])).collect();
        self.patience_ends = Some(now + PATIENCE);
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.patience_ends
    }

    /// Gives the first failure, once, as soon as it is certain.
    pub(super) fn verdict(&mut self, now: Instant) -> Option<(usize, ExitStatus)> {
        if self.patience_ends.take_if(|end| *end <= now).is_some() {
            self.suspects.retain(|&rank| self.records[rank].exiting);
        }
        let ended = self.suspects.iter().map(|&rank| Some((rank, self.records[rank].status?)));
        let ended: Vec<_> = ended.collect::<Option<_>>()?;
        self.suspects.clear();
        self.patience_ends = None;
        ended.into_iter().filter(|(_, status)| !status.success()).min_by_key(|&(rank, status)| {
            let handicap = if status.signal().is_some() { Duration::ZERO } else { SAME_INSTANT };
            self.records[rank].left_at.map(|left| left + handicap)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exit(code: i32) -> ExitStatus {
        ExitStatus::from_raw(code << 8)
    }

    #[test]
    fn a_crash_that_is_slow_to_be_reaped_is_still_first() {
        let (start, crash) = (Instant::now(), ExitStatus::from_raw(libc::SIGSEGV));
        let at = |millis| start + Duration::from_millis(millis);
        let mut blame = Blame::new(2);
        blame.ended(0, exit(1), at(0));
        blame.exiting(1, at(1));
        blame.open_case(at(1));
        assert_eq!(blame.verdict(at(2000)), None);
        blame.ended(1, crash, at(3000));
        assert_eq!(blame.verdict(at(3000)), Some((1, crash)));
        assert_eq!(blame.verdict(at(3001)), None);
    }

    #[test]
    fn a_rank_that_hung_up_and_runs_on_is_not_blamed() {
        let start = Instant::now();
        let mut blame = Blame::new(2);
        blame.hung_up(0, start);
        blame.ended(1, exit(3), start + SAME_INSTANT);
        blame.open_case(start + SAME_INSTANT);
        assert_eq!(blame.verdict(start + SAME_INSTANT), None);
        assert_eq!(blame.verdict(start + SAME_INSTANT + PATIENCE), Some((1, exit(3))));
    }
}
