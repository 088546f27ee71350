//! Counts signals, which CPUs and GPUs both give and take, although no memory has atomics for all of them.
//!
//! So each signal has four counts, which never wrap and have one kind of writer each. CPUs add to `added` and kernels to
//! a counter in device memory, whose new value they also leave in a mirror in host memory, one for each attachment.
//! The owner's CPU adds to `taken`, and its kernels to `claimed`, before they wait. Each of these two writes its own
//! count and then reads the other's, so that at least one of them sees the other. A CPU takes only what is left over.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use crate::endpoint::Endpoint;
use crate::endpoint::reserve::Reserved;
use crate::error::{Error, Result};
use crate::link::segment::Segment;

/// The most signals that a region may have.
pub const MAX_SIGNALS: usize = 1 << 16;

pub(super) fn check_signal(signal: usize, signals: usize) -> Result<()> {
    let missing = || Error::invalid(format_args!("there is no signal {signal}: the region has {signals}"));
    (signal < signals).then_some(()).ok_or_else(missing)
}

/// Gives a signal, after all that this thread has written or has seen written.
///
/// # Safety
/// The tallies of a region with this signal are mapped at `tallies`.
pub(super) unsafe fn give(tallies: usize, signal: usize) {
    // SAFETY: the caller's promise. Every process uses the word only as an atomic.
    unsafe { &*(tallies as *const AtomicU64).add(2 * signal) }.fetch_add(1, Ordering::AcqRel);
}

/// `added` and `taken` of each signal, and then, in lines of their own, `claimed` of each.
pub(super) struct Tallies {
    pub block: Reserved<Segment>,
    claims: usize,
}

impl Tallies {
    pub fn new(endpoint: &Endpoint, signals: usize) -> Result<Self> {
        let claims = (2 * signals).next_multiple_of(16);
        Ok(Self { block: endpoint.reserve_zeros(8 * (claims + signals) as u64)?, claims })
    }

    pub fn claims_address(&self) -> u64 {
        (self.block.address() + 8 * self.claims) as u64
    }

    /// `mirrored` is a value that the counter has had. Only one thread may call it at a time.
    pub fn take(&self, signal: usize, take: u64, mirrored: u64) -> bool {
        let words = self.block.words();
        let [added, taken, claimed] =
            [2 * signal, 2 * signal + 1, self.claims + signal].map(|index| &words[index]);
        let (given, before) = (added.load(Ordering::Acquire) + mirrored, taken.load(Ordering::Relaxed));
        let is_left_over = || given >= before + take + claimed.load(Ordering::Relaxed);
        if !is_left_over() {
            return false;
        }
        taken.store(before + take, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let is_ours = is_left_over();
        if !is_ours {
            taken.store(before, Ordering::Relaxed);
        }
        is_ours
    }
}
