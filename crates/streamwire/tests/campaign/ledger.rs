//! A mapped file, through which a job's ranks and their conductor talk without the library that is under test.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use memmap2::MmapRaw;

pub const MAX_RANKS: usize = 5;
/// More steps than a rank can get ahead of one that is stuck.
const LEAD: usize = 1024;
/// Marks a frontier that has become the program's length.
const FINAL: u64 = 1 << 63;

/// The time on a clock that all processes share.
pub fn now() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Polls until `done`, and says whether that came within `limit`.
pub fn within(limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if start.elapsed() > limit {
            return false;
        }
        thread::sleep((start.elapsed() / 8).clamp(Duration::from_micros(50), Duration::from_millis(5)));
    }
    true
}

/// Polls until `done`. It is for ranks, whose conductor keeps the time.
pub fn until(done: impl FnMut() -> bool) {
    within(Duration::MAX, done);
}

/// A number that may not have been written yet.
#[derive(Zeroable)]
#[repr(transparent)]
pub struct Entry(AtomicU64);

impl Entry {
    pub fn get(&self) -> Option<u64> {
        self.0.load(SeqCst).checked_sub(1)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value + 1, SeqCst);
    }

    pub fn add(&self, more: u64) {
        self.set(self.get().unwrap_or(0) + more);
    }

    pub fn lower_to(&self, value: u64) {
        let lower = |old| (old == 0 || value < old).then_some(value + 1);
        let _ = self.0.fetch_update(SeqCst, SeqCst, lower);
    }

    pub fn take(&self) -> Option<u64> {
        self.0.swap(0, SeqCst).checked_sub(1)
    }

    pub fn time(&self) -> Option<Duration> {
        self.get().map(Duration::from_nanos)
    }

    pub fn set_time(&self, time: Duration) {
        self.set(time.as_nanos() as u64);
    }
}

/// How far a rank has come.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Stage {
    Starting,
    Joining,
    Running,
    Mourning,
    Reuniting,
    Reunited,
    Closing,
    Done,
}

/// What one rank writes.
#[derive(Zeroable)]
#[repr(C)]
pub struct Row {
    pub pid: Entry,
    stage: Entry,
    pub step: Entry,
    /// How long its first failure after the fault took to come.
    pub detection: Entry,
    /// The bytes that it has received and found right.
    pub checked: Entry,
    /// The least that its heap has held between two steps, since this was last taken.
    pub heap: Entry,
    /// Its wait status, which the launcher writes.
    pub status: Entry,
    /// The steps in which it has left others waiting.
    deserted: [Entry; LEAD],
}

impl Row {
    pub fn stage(&self) -> Stage {
        use Stage::*;
        [Starting, Joining, Running, Mourning, Reuniting, Reunited, Closing, Done]
            [self.stage.get().unwrap_or(0) as usize]
    }

    pub fn enter(&self, stage: Stage) {
        self.stage.set(stage as u64);
    }

    pub fn desert(&self, step: u64) {
        self.deserted[step as usize % LEAD].set(step);
    }

    pub fn has_deserted(&self, step: u64) -> bool {
        self.deserted[step as usize % LEAD].get() == Some(step)
    }
}

#[derive(Zeroable)]
#[repr(C)]
pub struct Page {
    /// When a victim that brings its own end about was told to.
    pub cue: Entry,
    /// When the fault struck. It is written just before.
    pub struck: Entry,
    /// The first step that a victim which left between steps did not take.
    pub departure: Entry,
    /// When the fault was lifted, or it was clear that it would not be.
    pub lifted: Entry,
    /// When a check failed in any rank.
    pub alarm: Entry,
    /// One more than the last step that any rank has begun.
    frontier: AtomicU64,
    pub rows: [Row; MAX_RANKS],
}

impl Page {
    /// Says whether the program has this step. All ranks get the same answer.
    pub fn admits(&self, step: u64) -> bool {
        let advance = |frontier: u64| (frontier & FINAL == 0).then_some(frontier.max(step + 1));
        self.frontier.fetch_update(SeqCst, SeqCst, advance).map_or_else(|end| step < end & !FINAL, |_| true)
    }

    /// Has the program end `more` steps after the last that any rank has begun.
    pub fn end_program(&self, more: u64) {
        let _ = self.frontier.fetch_update(SeqCst, SeqCst, |frontier| Some((frontier + more) | FINAL));
    }

    pub fn steps(&self) -> u64 {
        self.frontier.load(SeqCst) & !FINAL
    }
}

pub struct Ledger(MmapRaw);

impl Ledger {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).truncate(false).open(folder.join("ledger"))?;
        file.set_len(size_of::<Page>() as u64)?;
        Ok(Self(MmapRaw::map_raw(&file)?))
    }
}

impl std::ops::Deref for Ledger {
    type Target = Page;

    fn deref(&self) -> &Page {
        // SAFETY: the mapping is page-aligned, long enough and alive, and a `Page` is nothing but atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }
}
