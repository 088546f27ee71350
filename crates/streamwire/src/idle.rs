//! How a thread waits: it spins, then yields, then sleeps for longer and longer.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::thread::futex;
use streamwire_proto::bell::{Bell, Urgency};

use crate::interrupt;

/// Longer than the gap between two messages of a busy peer, so that the steady state makes no system call.
const SPIN: Duration = Duration::from_micros(100);
const YIELD: Duration = Duration::from_millis(1);
const YIELD_WHEN_CROWDED: Duration = Duration::from_micros(200);
const SHORTEST_NAP: Duration = Duration::from_micros(50);
/// A GPU cannot wake a thread, so its flags are polled. This interval bounds the delay after a long wait.
pub(crate) const LONGEST_NAP: Duration = Duration::from_millis(4);

static CROWDED: AtomicBool = AtomicBool::new(false);

/// Tells waits how many ranks share this one's cores. With more ranks than cores, spinning only delays the peer.
pub(crate) fn expect_ranks(ranks: usize) {
    CROWDED.store(thread::available_parallelism().is_ok_and(|cores| ranks > cores.get()), Ordering::Relaxed);
}

/// The state of one wait.
#[derive(Default)]
pub(crate) struct Idle {
    since: Option<Instant>,
}

impl Idle {
    /// Something has happened, so more may follow soon.
    pub fn reset(&mut self) {
        self.since = None;
    }

    /// Lets a moment pass, or less if `news` comes. Returns how long to sleep, once sleeping is in order.
    pub fn pause(&mut self, spins: u32, news: impl Fn() -> bool) -> Option<Duration> {
        let crowded = CROWDED.load(Ordering::Relaxed);
        for _ in 0..if crowded { 1 } else { spins } {
            if news() {
                return None;
            }
            std::hint::spin_loop();
        }
        let now = Instant::now();
        interrupt::look(now);
        let waited = now - *self.since.get_or_insert(now);
        if waited >= if crowded { YIELD_WHEN_CROWDED } else { YIELD } {
            return Some((waited / 8).clamp(SHORTEST_NAP, LONGEST_NAP));
        }
        if crowded || waited >= SPIN {
            thread::yield_now();
        }
        None
    }
}

/// The pauses of a thread that serves what a bell tells it of.
pub(crate) struct Servant<'a> {
    bell: &'a Bell,
    idle: Idle,
    armed: Option<u32>,
}

impl<'a> Servant<'a> {
    pub fn new(bell: &'a Bell) -> Self {
        Self { bell, idle: Idle::default(), armed: None }
    }

    /// Something has happened, so more may follow soon.
    pub fn reset(&mut self) {
        self.idle.reset();
    }

    /// Lets a moment pass if the thread `polls`, and calls `nod_off` before that comes to a nap. Otherwise it sleeps
    /// for as long as `rest` says.
    pub fn pause(&mut self, polls: bool, rest: impl FnOnce() -> Duration, nod_off: impl FnOnce()) {
        self.bell.set_attentive(polls);
        let Some(nap) = (if polls { self.idle.pause(4, || false) } else { Some(rest()) }) else { return };
        // Once armed, the thread makes one more pass before it sleeps.
        let Some(rings) = self.armed.take() else {
            self.armed = Some(self.bell.arm());
            return;
        };
        polls.then(nod_off);
        sleep(self.bell, rings, nap);
        self.bell.disarm();
        // A call has woken it, and its stream will soon get there.
        if self.bell.futex().load(Ordering::Relaxed) != rings {
            self.idle.reset();
        }
    }
}

/// Spins for some tens of microseconds, and says whether `news` came.
pub(crate) fn spin_briefly(news: impl Fn() -> bool) -> bool {
    // A pause is a tenth of a short message's whole trip, so the first microseconds go without.
    let eager = (0..4000).map(|_| ());
    let patient = (0..500).map(|_| std::hint::spin_loop());
    !CROWDED.load(Ordering::Relaxed) && eager.chain(patient).any(|()| news())
}

/// Waits for something that rings no bell.
pub(crate) fn poll_until(mut done: impl FnMut() -> bool) {
    let mut idle = Idle::default();
    while !done() {
        if let Some(nap) = idle.pause(2, || false) {
            thread::sleep(nap);
        }
    }
}

/// Sleeps until an armed bell is rung, or for `limit`.
pub(crate) fn sleep(bell: &Bell, armed: u32, limit: Duration) {
    // Whatever ends the wait, the caller looks for news again.
    let _ = futex::wait(bell.futex(), futex::Flags::empty(), armed, limit.try_into().ok().as_ref());
}

/// Wakes a bell's sleepers, if it has any that care.
pub(crate) fn ring(bell: &Bell, urgency: Urgency) {
    if bell.ring(urgency) {
        let _ = futex::wake(bell.futex(), futex::Flags::empty(), i32::MAX as u32);
    }
}
