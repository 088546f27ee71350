//! Failures that happen after their call has returned. Each must reach the user somehow.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::{Error, ErrorKind};

/// The root of a failure. Operations that fail in its wake share it, so that it is reported once.
pub(crate) struct Failure {
    error: Error,
    /// The [`Era`] that its report began, or zero.
    seen: AtomicU64,
    /// It happened in a graph that may be on any stream, so it is ahead of whatever is queued next.
    anywhere: AtomicBool,
    /// The program has aborted its rank, and so is not failed at its exit for this.
    pardoned: AtomicBool,
}

/// Counts reports. A failure spoils what was queued behind it before its report, however late that is found out.
#[derive(Clone, Copy)]
pub(crate) struct Era(u64);

static REPORTS: AtomicU64 = AtomicU64::new(0);

impl Era {
    pub fn now() -> Self {
        Self(REPORTS.load(Ordering::Acquire))
    }
}

/// Failures that no handle will report, and the process that they belong to.
static ORPHANS: Mutex<(u32, Vec<Arc<Failure>>)> = Mutex::new((0, Vec::new()));

impl Failure {
    pub fn new(error: Error) -> Arc<Self> {
        let (seen, anywhere, pardoned) = Default::default();
        Arc::new(Self { error, seen, anywhere, pardoned })
    }

    pub fn error(&self) -> &Error {
        &self.error
    }

    pub fn set_anywhere(&self) {
        self.anywhere.store(true, Ordering::Release);
    }

    pub fn is_anywhere(&self) -> bool {
        self.anywhere.load(Ordering::Acquire)
    }

    pub fn pardon(&self) {
        self.pardoned.store(true, Ordering::Release);
    }

    fn fails_exit(&self) -> bool {
        !self.is_seen() && !self.pardoned.load(Ordering::Acquire)
    }

    pub fn is_seen(&self) -> bool {
        self.seen.load(Ordering::Acquire) != 0
    }

    pub fn was_seen_by(&self, era: Era) -> bool {
        (1..=era.0).contains(&self.seen.load(Ordering::Acquire))
    }

    /// The error, for a call that is about to return it.
    pub fn report(&self) -> Error {
        let era = REPORTS.fetch_add(1, Ordering::AcqRel) + 1;
        let _ = self.seen.compare_exchange(0, era, Ordering::AcqRel, Ordering::Acquire);
        self.error.clone()
    }

    /// The error of an operation that depended on the one that failed.
    pub fn consequence(&self) -> Error {
        Error::new(ErrorKind::Aborted, format_args!("it was queued behind a failure ({})", self.error))
    }

    /// Makes the process exit with a message and a non-zero status, unless the failure is reported first.
    pub fn insist(self: &Arc<Self>) {
        crate::exit::install();
        let (process, orphans) = &mut *ORPHANS.lock();
        *process = std::process::id();
        orphans.retain(|orphan| orphan.fails_exit() && !Arc::ptr_eq(orphan, self));
        orphans.push(Arc::clone(self));
    }
}

/// A failure that the user has not been told of. For a process that is exiting.
pub(crate) fn unreported() -> Option<Error> {
    let (process, orphans) = &*ORPHANS.try_lock_for(Duration::from_secs(1))?;
    // A forked child inherits the list, but not the blame.
    let unseen = orphans.iter().find(|orphan| orphan.fails_exit() && *process == std::process::id());
    unseen.map(|orphan| orphan.error.clone())
}
