//! An ordered queue of work on a thread of its own.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::lane::{Lane, Name, Point, Turn};
use super::replay::{self, Replays};
use super::task::Access;
use crate::buffer::uses::{Dependencies, Leases, User};
use crate::endpoint::{self, Errand};
use crate::error::{Attempt, Error, ErrorKind, Result};
use crate::failure::Failure;
use crate::idle::{Idle, poll_until};
use crate::interrupt;

/// A thread that queues work waits when this much is queued, as it would at a CUDA stream.
const DEPTH: usize = 1 << 16;

thread_local! {
    static RUNNING: Cell<*const Lane> = const { Cell::new(std::ptr::null()) };
}

/// Whether `lane` may be waiting for the calling thread, which therefore must not wait for it.
pub(crate) fn is_running(lane: &Lane) -> bool {
    std::ptr::eq(RUNNING.get(), lane) || replay::is_running()
}

pub(crate) enum Work {
    Closure(Box<dyn FnOnce() + Send>),
    Follow(Point),
    Errand(Errand),
}

struct Shared {
    lane: Arc<Lane>,
    queue: Mutex<Queue>,
    queued: Condvar,
    /// Wakes threads that wait for the stream to reach the least value in [`Queue::awaited`].
    advanced: Condvar,
}

#[derive(Default)]
struct Queue {
    work: VecDeque<Work>,
    awaited: Option<u64>,
    abandoned: bool,
}

/// A stream for programs without a GPU, and for the host's part of programs with one. Transfers and closures run
/// on it in the order in which they were queued.
///
/// Clones are the same stream. When the last is dropped, what is queued still runs.
#[derive(Clone)]
pub struct CpuStream(Arc<Handle>);

struct Handle(Arc<Shared>, Arc<Replays>);

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.queue.lock().abandoned = true;
        self.0.queued.notify_one();
    }
}

impl CpuStream {
    /// Starts a stream and its thread.
    pub fn new() -> Result<Self> {
        static MADE: AtomicU64 = AtomicU64::new(1);
        let lane = Lane::new(Name::Cpu(MADE.fetch_add(1, Ordering::Relaxed)));
        let (queued, advanced) = (Condvar::new(), Condvar::new());
        let shared = Arc::new(Shared { lane, queue: Mutex::default(), queued, advanced });
        let worker = Arc::clone(&shared);
        thread::Builder::new()
            .name("sw-stream".into())
            .spawn(move || worker.work())
            .to("start a CPU stream")?;
        Ok(Self(Arc::new(Handle(shared, Arc::default()))))
    }

    /// Queues a closure. `access` names the host buffers that it uses, and it gets them as slices:
    ///
    /// ```
    /// # use streamwire::{Buffer, CpuStream};
    /// let (x, y) = (Buffer::from(vec![1, 2, 3]), Buffer::from(vec![0; 3]));
    /// let stream = CpuStream::new()?;
    /// stream.run((x.reads(), y.writes()), |(x, y)| y.copy_from_slice(x))?;
    /// assert_eq!(y.to_vec()?, [1, 2, 3]);
    /// # Ok::<(), streamwire::Error>(())
    /// ```
    ///
    /// It also waits for work on other streams that uses those buffers. A panic in it fails the stream, as a
    /// failed transfer does.
    pub fn run<A: Access>(
        &self,
        access: A,
        task: impl for<'s> FnOnce(A::Slices<'s>) + Send + 'static,
    ) -> Result<()> {
        let (mut leases, mut after) = (Leases::new(), Dependencies::new());
        access.views(&mut |view, writes| {
            view.lease(writes, User::Closure, Some(self.lane()), &mut after).map(|lease| leases.push(lease))
        })?;
        after.iter().for_each(|point| self.follow(point));
        // SAFETY: the leases order every conflicting use before or after this closure, and `access` keeps the
        // memory alive until it has run.
        let closure = move || task(unsafe { access.slices() });
        let end = self.push(&mut self.lane().turn(), Work::Closure(Box::new(closure)));
        leases.into_iter().for_each(|mut lease| lease.settle(end.clone(), None));
        Ok(())
    }

    /// Blocks until everything queued so far has run. Returns a failure in it that has not been reported yet.
    pub fn synchronize(&self) -> Result<()> {
        if is_running(self.lane()) {
            return Err(Error::invalid("a closure cannot wait for its own stream"));
        }
        let end = self.end();
        self.shared().reach(end.value);
        if !end.is_reached() {
            return Err(Error::new(ErrorKind::Timeout, "synchronize: the stream did not finish in time"));
        }
        end.failure().map_or(Ok(()), |failure| Err(failure.report()))
    }

    fn shared(&self) -> &Shared {
        &self.0.0
    }

    pub(crate) fn lane(&self) -> &Arc<Lane> {
        &self.shared().lane
    }

    pub(crate) fn replays(&self) -> &Arc<Replays> {
        &self.0.1
    }

    pub(crate) fn end(&self) -> Point {
        self.lane().at(self.lane().issued())
    }

    pub(crate) fn follow(&self, point: &Point) {
        let mut turn = self.lane().turn();
        point.lead(self.lane().next());
        self.push(&mut turn, Work::Follow(point.clone()));
    }

    /// Queues work, and returns the point at which it is finished.
    pub(crate) fn push(&self, turn: &mut Turn<'_>, work: Work) -> Point {
        let (shared, finished) = (self.shared(), turn.issue() + 1);
        let mut queue = shared.queue.lock();
        queue.work.push_back(work);
        let full = queue.work.len() > DEPTH;
        drop(queue);
        shared.queued.notify_one();
        if full && !is_running(self.lane()) {
            parking_lot::MutexGuard::unlocked(&mut turn.unwatched_until, || {
                shared.reach(finished - DEPTH as u64)
            });
        }
        self.lane().at(finished)
    }
}

impl Shared {
    fn reach(&self, value: u64) {
        let mut idle = Idle::default();
        while self.lane.now() < value && idle.pause(16, || self.lane.now() >= value).is_none() {}
        let mut queue = self.queue.lock();
        while self.lane.now() < value && !interrupt::has_fired() {
            queue.awaited = Some(queue.awaited.map_or(value, |other| other.min(value)));
            self.advanced.wait_for(&mut queue, interrupt::INTERVAL);
            parking_lot::MutexGuard::unlocked(&mut queue, || interrupt::look(Instant::now()));
        }
    }

    fn work(&self) {
        RUNNING.set(Arc::as_ptr(&self.lane));
        while let Some(work) = self.next() {
            let reached = self.lane.now() + 1;
            self.lane.advance(reached);
            match work {
                Work::Closure(closure) => self.run_closure(closure, reached),
                Work::Follow(point) => poll_until(|| point.is_reached()),
                Work::Errand(errand) => errand.run(),
            }
            self.lane.advance(reached + 1);
        }
    }

    fn next(&self) -> Option<Work> {
        let mut idle = Idle::default();
        let mut queue = self.queue.lock();
        if queue.awaited.take_if(|value| *value <= self.lane.now()).is_some() {
            self.advanced.notify_all();
        }
        while queue.work.is_empty() && !queue.abandoned {
            let pause = || idle.pause(16, || !self.lane.is_idle());
            if parking_lot::MutexGuard::unlocked(&mut queue, pause).is_some() {
                self.queued.wait_while(&mut queue, |queue| queue.work.is_empty() && !queue.abandoned);
            }
        }
        queue.work.pop_front()
    }

    fn run_closure(&self, closure: Box<dyn FnOnce() + Send>, reached: u64) {
        if let Some(failure) = run_caught(closure) {
            self.lane.taint(reached, &failure);
            endpoint::fail_spoiled_everywhere(&failure);
        }
    }
}

/// Runs a closure of the program's, and returns the failure that its panic amounts to.
pub(super) fn run_caught(closure: impl FnOnce()) -> Option<Arc<Failure>> {
    let panic = catch_unwind(AssertUnwindSafe(closure)).err()?;
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    let cause = format!("a closure on a CPU stream panicked: {}", text.unwrap_or("no message"));
    let failure = Failure::new(Error::new(ErrorKind::Aborted, cause));
    failure.insist();
    Some(failure)
}
