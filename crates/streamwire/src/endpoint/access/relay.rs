//! Lets a CUDA stream ask a CPU for a job, and wait for it, by memory operations whose values a graph may freeze.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::cuda::script::Script;
use crate::endpoint::Endpoint;
use crate::endpoint::reserve::Reserved;
use crate::endpoint::trouble::LAST_CHANCE;
use crate::error::Result;
use crate::link::segment::Segment;

/// The values of a token. The stream writes only its low half.
const ASKED: u64 = 1;
const ANSWERED: u64 = 2;
const DISARMED: u64 = 1 << 32;

/// What a job that never blocks has come to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Step {
    Stuck,
    Moved,
    Done,
}

/// How long a job of a stream's may be stuck.
#[derive(Clone, Copy)]
pub(super) struct Timer {
    deadline: Option<Instant>,
    /// From when it was first stuck.
    patience: Duration,
    since: Option<Instant>,
}

impl Timer {
    pub fn until(deadline: Option<Instant>) -> Self {
        Self { deadline, patience: LAST_CHANCE, since: None }
    }

    /// Each replay has as long as the call that is being captured.
    pub fn for_graph(deadline: Option<Instant>) -> Self {
        let now = Instant::now();
        let patience = deadline.map_or(Duration::ZERO, |deadline| deadline.saturating_duration_since(now));
        Self { deadline: deadline.map(|_| now), patience: patience.max(LAST_CHANCE), since: None }
    }

    pub fn has_run_out(&mut self) -> bool {
        let Some((deadline, now)) = self.deadline.map(|deadline| (deadline, Instant::now())) else {
            return false;
        };
        now - *self.since.get_or_insert(now) > self.patience && now >= deadline
    }
}

pub(super) struct Relay<J> {
    token: Reserved<Segment>,
    /// It is a graph's, whose jobs come round again.
    repeats: bool,
    /// How many jobs it has done.
    done: AtomicU64,
    /// With the copy of the first that is under way.
    jobs: Mutex<(VecDeque<J>, Option<J>)>,
}

impl<J: Clone> Relay<J> {
    pub fn new(endpoint: &Endpoint, repeats: bool) -> Result<Self> {
        let jobs = Mutex::new((VecDeque::new(), None));
        Ok(Self { token: endpoint.reserve_zeros(8)?, repeats, done: AtomicU64::new(0), jobs })
    }

    fn token(&self) -> u64 {
        self.token.words()[0].load(Ordering::Acquire)
    }

    pub fn hand_over(&self, endpoint: &Endpoint, script: &mut Script<'_>, job: J) -> Result<()> {
        self.token.memory.pin()?;
        let (address, mut jobs) = (self.token.address() as u64, self.jobs.lock());
        jobs.0.extend((self.token() < DISARMED).then_some(job));
        drop(jobs);
        (!self.repeats).then(|| endpoint.wake_regions());
        script.memops.write_half(address, ASKED as u32);
        script.wait(address, ANSWERED, || self.is_idle())
    }

    pub fn is_idle(&self) -> bool {
        self.jobs.lock().0.is_empty()
    }

    pub fn is_asked(&self) -> bool {
        self.token() == ASKED
    }

    /// The number of the job that the stream waits for.
    pub fn awaited(&self) -> Option<u64> {
        self.is_asked().then(|| self.done.load(Ordering::Relaxed))
    }

    /// Advances the job that is asked for, and says whether anything happened.
    pub fn serve(&self, step: impl FnOnce(&mut J) -> Result<Step>) -> Result<bool> {
        let Some(mut jobs) =
            self.is_asked().then(|| self.jobs.try_lock()).flatten().filter(|_| self.is_asked())
        else {
            return Ok(false);
        };
        let (queue, current) = &mut *jobs;
        let Some(first) = queue.front() else { return Ok(false) };
        let step = step(current.get_or_insert_with(|| first.clone()))?;
        if step == Step::Done {
            *current = None;
            self.done.fetch_add(1, Ordering::Relaxed);
            if self.repeats {
                queue.rotate_left(1)
            } else {
                drop(queue.pop_front())
            }
            self.token.words()[0].store(ANSWERED, Ordering::Release);
        }
        Ok(step != Step::Stuck)
    }

    /// Drops its jobs, and lets the stream pass from now on.
    pub fn disarm(&self) {
        let mut jobs = self.jobs.lock();
        *jobs = (VecDeque::new(), None);
        self.token.words()[0].store(DISARMED, Ordering::Release);
    }
}
