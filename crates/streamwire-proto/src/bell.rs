//! Lets a thread sleep until another rank has news for it, at no system call while it is awake.
//!
//! The sleeper calls [`Bell::arm`], looks for news once more, and then waits on [`Bell::futex`]. The ringer
//! stores its news, calls [`Bell::ring`], and wakes the futex if told to. A fence on each side makes sure that
//! the sleeper sees the news or the ringer sees the sleeper.

use crate::sync::{AcqRel, Acquire, AtomicU32, Relaxed, Release, SeqCst, fence};

const ASLEEP: u32 = 1;
const ATTENTIVE: u32 = 2;

/// How much news matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Worth waking only a sleeper that is [attentive](Bell::set_attentive).
    Routine,
    /// Worth waking any sleeper.
    Urgent,
}

/// See the [module](self).
#[derive(Default)]
#[repr(C)]
#[cfg_attr(not(loom), derive(bytemuck::Zeroable))]
pub struct Bell {
    rings: AtomicU32,
    state: AtomicU32,
}

impl Bell {
    /// Declares the intent to sleep, and returns the value to wait on.
    pub fn arm(&self) -> u32 {
        let rings = self.rings.load(Acquire);
        self.state.fetch_or(ASLEEP, AcqRel);
        fence(SeqCst);
        rings
    }

    /// Takes the intent back. Only for a bell with a single sleeper.
    pub fn disarm(&self) {
        self.state.fetch_and(!ASLEEP, Relaxed);
    }

    /// Says whether routine news is wanted. Whoever turns this on must look for news afterwards.
    pub fn set_attentive(&self, attentive: bool) {
        if attentive == (self.state.load(Relaxed) & ATTENTIVE != 0) {
            return;
        }
        if attentive {
            self.state.fetch_or(ATTENTIVE, Relaxed);
            fence(SeqCst);
        } else {
            self.state.fetch_and(!ATTENTIVE, Relaxed);
        }
    }

    /// Whether the caller must wake the futex. [`publish`] comes between the news and this.
    #[must_use]
    pub fn ring(&self, urgency: Urgency) -> bool {
        let wanted = if urgency == Urgency::Urgent { ASLEEP } else { ASLEEP | ATTENTIVE };
        let wake = self.state.load(Relaxed) & wanted == wanted
            && self.state.fetch_and(!ASLEEP, AcqRel) & ASLEEP != 0;
        if wake {
            self.rings.fetch_add(1, Release);
        }
        wake
    }

    /// The word to wait on. It changes whenever the bell is rung for a sleeper.
    pub fn futex(&self) -> &AtomicU32 {
        &self.rings
    }
}

/// The ringer's fence. One serves any number of bells.
pub fn publish() {
    fence(SeqCst);
}
