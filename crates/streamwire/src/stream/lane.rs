//! What the library knows of a stream: how far it has come, and where in it something has failed.
//!
//! Each piece of work that the library queues takes two values of the lane's clock: the stream stores the first
//! when it has reached the work, and the second when it has finished it. It may skip the first if it does not
//! wait. The clock is a word of host memory, so CPUs and GPUs can all wait for it.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};

use crate::cuda::memory::Pin;
use crate::error::Result;
use crate::failure::{Era, Failure};

const CLOCKS_PER_PAGE: usize = 512;
/// A failure may be reported before all that it spoils has been failed, so its taint is kept a while longer.
const OLD_TAINTS: usize = 64;

#[derive(Default)]
#[repr(align(128))]
struct Line(AtomicU64);

#[repr(align(4096))]
struct Lines([Line; CLOCKS_PER_PAGE]);

/// Never freed, and a clock never runs backwards, so a stream may wait on that of a lane which is gone.
struct Page {
    lines: Box<Lines>,
    pin: Pin,
}

/// A word of host memory that CPUs and GPUs can all wait for.
#[derive(Clone, Copy)]
pub(crate) struct Word {
    pub word: &'static AtomicU64,
    page: &'static Page,
}

static SPARE_CLOCKS: Mutex<Vec<Word>> = Mutex::new(Vec::new());

impl Word {
    pub fn take(spare: &Mutex<Vec<Self>>) -> Self {
        let mut spare = spare.lock();
        spare.pop().unwrap_or_else(|| {
            let lines = Box::new(Lines(std::array::from_fn(|_| Line::default())));
            // A fork would make the page copy-on-write, and older kernels then give the GPU's copy to the child.
            // SAFETY: these are whole pages that are never freed, and a clock may begin at zero.
            unsafe {
                libc::madvise(
                    (&raw const *lines).cast_mut().cast(),
                    size_of::<Lines>(),
                    libc::MADV_WIPEONFORK,
                )
            };
            let page: &Page = Box::leak(Box::new(Page { lines, pin: Pin::default() }));
            spare.extend(page.lines.0[1..].iter().map(|line| Self { word: &line.0, page }));
            Self { word: &page.lines.0[0].0, page }
        })
    }

    /// Its address, for a GPU. A CUDA context must be current.
    pub fn address(self) -> Result<u64> {
        self.page.pin.ensure(&raw const *self.page.lines as usize, size_of::<Lines>())?;
        Ok(self.word.as_ptr() as u64)
    }
}

#[derive(Default)]
struct Trouble {
    /// Failures, each with the last clock value that it does not affect.
    taints: Vec<(u64, Arc<Failure>)>,
    /// For each value that another lane waits for, the last value of that lane which does not depend on it.
    followers: Vec<(u64, Weak<Lane>, u64)>,
}

/// What the user knows a lane as.
#[derive(Clone, Copy)]
pub(crate) enum Name {
    /// With the driver's id, which profilers show too.
    Cuda(u64),
    /// Numbered in the order of their making, from one.
    Cpu(u64),
    /// It stands for calls of a thread that could not be done at once.
    Background,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cuda(id) => write!(f, "CUDA stream {id}"),
            Self::Cpu(number) => write!(f, "CPU stream {number}"),
            Self::Background => f.write_str("the background"),
        }
    }
}

/// See the [module](self).
pub(crate) struct Lane {
    pub name: Name,
    clock: Word,
    /// The last value handed out.
    issued: AtomicU64,
    /// The clock's value once the last wait that no kernel watches is over.
    turn: Mutex<u64>,
    tainted: AtomicBool,
    trouble: Mutex<Trouble>,
}

/// The right to queue work on a lane. Calls are matched under it, so that they run in the order of their matching.
pub(crate) struct Turn<'a> {
    pub lane: &'a Arc<Lane>,
    pub unwatched_until: MutexGuard<'a, u64>,
}

impl Turn<'_> {
    /// Takes the next two values of the clock, and returns the first.
    pub fn issue(&mut self) -> u64 {
        let last = self.lane.issued.load(Ordering::Relaxed);
        self.lane.issued.store(last + 2, Ordering::Release);
        last + 1
    }
}

impl Lane {
    pub fn new(name: Name) -> Arc<Self> {
        let clock = Word::take(&SPARE_CLOCKS);
        Arc::new(Self {
            name,
            clock,
            issued: AtomicU64::new(clock.word.load(Ordering::Acquire)),
            turn: Mutex::new(0),
            tainted: AtomicBool::new(false),
            trouble: Mutex::default(),
        })
    }

    pub fn turn(self: &Arc<Self>) -> Turn<'_> {
        Turn { lane: self, unwatched_until: self.turn.lock() }
    }

    pub fn now(&self) -> u64 {
        self.clock.word.load(Ordering::Acquire)
    }

    /// For the worker of a CPU stream, or for a CUDA stream that will never run again.
    pub fn advance(&self, value: u64) {
        self.clock.word.store(value, Ordering::Release);
    }

    pub fn issued(&self) -> u64 {
        self.issued.load(Ordering::Acquire)
    }

    /// Whether all of the library's work on the stream is done.
    pub fn is_idle(&self) -> bool {
        self.now() >= self.issued()
    }

    pub fn at(self: &Arc<Self>, value: u64) -> Point {
        Point { lane: Arc::clone(self), value }
    }

    /// Where the stream will be when it reaches the library's next piece of work.
    pub fn next(self: &Arc<Self>) -> Point {
        self.at(self.issued() + 1)
    }

    /// The clock's address, for a GPU. A CUDA context must be current.
    pub fn clock_address(&self) -> Result<u64> {
        self.clock.address()
    }

    /// Spoils every point past `last_good`, here and in the lanes that wait for one, until `failure` is seen.
    /// It must be called before the stream can get past `last_good`.
    pub fn taint(&self, last_good: u64, failure: &Arc<Failure>) {
        let mut trouble = self.trouble.lock();
        if trouble.taints.len() >= OLD_TAINTS {
            let recent = trouble.taints.len() - OLD_TAINTS / 2;
            trouble.taints.extract_if(..recent, |(_, known)| known.is_seen()).for_each(drop);
        }
        if trouble.taints.iter().any(|(from, known)| *from <= last_good && Arc::ptr_eq(known, failure)) {
            return;
        }
        trouble.taints.push((last_good, Arc::clone(failure)));
        self.tainted.store(true, Ordering::Release);
        let spoiled: Vec<_> =
            trouble.followers.iter().filter(|(value, ..)| *value > last_good).cloned().collect();
        drop(trouble);
        for (_, follower, last_good) in spoiled {
            follower.upgrade().inspect(|lane| lane.taint(last_good, failure));
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        // Otherwise a stream may yet write to it.
        if self.is_idle() {
            SPARE_CLOCKS.lock().push(self.clock);
        }
    }
}

/// A place in a stream.
#[derive(Clone)]
pub(crate) struct Point {
    pub lane: Arc<Lane>,
    pub value: u64,
}

impl Point {
    pub fn is_reached(&self) -> bool {
        self.lane.now() >= self.value
    }

    /// Whether nothing is left to wait for or to worry about.
    pub fn is_behind_us(&self) -> bool {
        self.is_reached() && self.failure().is_none()
    }

    /// A failure ahead of this point that the user has not been told of.
    pub fn failure(&self) -> Option<Arc<Failure>> {
        self.failure_as_of(Era::now())
    }

    /// A failure ahead of this point that the user had not been told of in `era`.
    pub fn failure_as_of(&self, era: Era) -> Option<Arc<Failure>> {
        let tainted = self.lane.tainted.load(Ordering::Acquire);
        tainted.then(|| self.failure_in(&self.lane.trouble.lock(), era)).flatten()
    }

    fn failure_in(&self, trouble: &Trouble, era: Era) -> Option<Arc<Failure>> {
        let spoils = |(from, failure): &&(u64, Arc<Failure>)| *from < self.value && !failure.was_seen_by(era);
        trouble.taints.iter().find(spoils).map(|(_, failure)| Arc::clone(failure))
    }

    /// Records that what comes after `follower` depends on this point, and so shares its failures.
    pub fn lead(&self, follower: Point) {
        let mut trouble = self.lane.trouble.lock();
        let now = self.lane.now();
        if trouble.followers.len() == trouble.followers.capacity() {
            trouble.followers.retain(|(value, ..)| *value > now);
        }
        let failure = self.failure_in(&trouble, Era::now());
        trouble.followers.push((self.value, Arc::downgrade(&follower.lane), follower.value));
        drop(trouble);
        if let Some(failure) = failure {
            follower.lane.taint(follower.value, &failure);
        }
    }
}
