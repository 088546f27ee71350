//! Lets the ranks of a case order their steps without the library that is under test.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use memmap2::MmapRaw;

use super::case::Outcome;

const DEAD: u64 = u64::MAX;
const FAILED: u64 = u64::MAX - 1;
/// Longer than the timeout of any call, so that a rank which is stuck in one gets to say so.
const PATIENCE: Duration = Duration::from_secs(20);

/// Polls until `done`, and says whether that came in time.
pub fn eventually(mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        match start.elapsed() {
            waited if waited > PATIENCE => return false,
            waited if waited > Duration::from_micros(100) => thread::sleep(waited.min(PATIENCE / 1000) / 8),
            _ => thread::yield_now(),
        }
    }
    true
}

/// A file with each rank's count of the meetings that it has come to.
pub struct Side {
    counts: MmapRaw,
    rank: usize,
}

impl Side {
    pub fn open(path: &Path, rank: usize, ranks: usize) -> Outcome<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.set_len((ranks * size_of::<u64>()) as u64)?;
        Ok(Self { counts: MmapRaw::map_raw(&file)?, rank })
    }

    fn counts(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, lives as long as `self`, and is only ever used as atomics.
        unsafe {
            std::slice::from_raw_parts(self.counts.as_ptr().cast(), self.counts.len() / size_of::<u64>())
        }
    }

    /// Comes to the next meeting without waiting for the others.
    pub fn arrive(&self) -> u64 {
        self.counts()[self.rank].fetch_add(1, Ordering::SeqCst) + 1
    }

    /// Waits until every living rank has come to the next meeting.
    #[track_caller]
    pub fn meet(&self) -> Outcome {
        let meeting = self.arrive();
        let counts = || self.counts().iter().map(|count| count.load(Ordering::SeqCst));
        let failed = || counts().any(|count| count == FAILED);
        match eventually(|| failed() || counts().all(|count| count >= meeting)) {
            false => Err("another rank did not come to a meeting".into()),
            true if failed() => Err("another rank has failed".into()),
            true => Ok(()),
        }
    }

    pub fn arrivals_of(&self, rank: usize) -> u64 {
        self.counts()[rank].load(Ordering::SeqCst)
    }

    pub fn announce_death(&self) {
        self.counts()[self.rank].store(DEAD, Ordering::SeqCst);
    }

    pub fn announce_failure(&self) {
        self.counts()[self.rank].store(FAILED, Ordering::SeqCst);
    }
}
