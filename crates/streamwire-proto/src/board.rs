//! A rank's posted receives, where its senders can see them.
//!
//! The board lets a sender learn, inside its own call, whether the receive came first.
//!
//! 1. Everything on the board is read and written under its lock, except by [`Board::revoke`].
//! 2. Only the owner links and unlinks entries. A sender only claims them, with one store, so it may die
//!    holding the lock and leave nothing to repair.
//! 3. The owner takes envelopes from its rings under the lock. Before it posts a receive, it empties every
//!    ring that the receive could match, without letting go of the lock in between.
//! 4. An envelope whose bytes any receive can take ([`Body::Inline`](crate::ring::Body::Inline) and `Failed`)
//!    is pushed without the lock. Any other is pushed under it, after [`Locked::look_ahead`].
//!
//! So a message that found no receive on the board will be found by a later call of the receiver, which can
//! queue whatever GPU work it needs.

use crate::key::{KINDS, Key, Pattern};
use crate::ring::{Envelope, Producer, Ring};
use crate::sync::{Acquire, AtomicU32, AtomicU64, Relaxed, Release, sized};

/// How many receives a board holds.
pub const ENTRIES: usize = sized(1 << 17, 2);
const BINS: usize = sized(1 << 14, 1);

const ANY_SOURCE: u32 = 1;
const ANY_TAG: u32 = 2;
const ATTENDED: u32 = 4;

/// How a posted receive takes its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receiver {
    /// Its CPU fetches the message, from wherever the CPU can reach.
    Fetches {
        /// A thread is waiting for it, so the progress thread need not be woken.
        attended: bool,
    },
    /// Its GPU work may be queued already, so the message must come to a window of this slot.
    Expects(u32),
}

/// Links hold an entry's index plus one, so that zero is the end of a list.
#[derive(Default)]
#[repr(C)]
#[cfg_attr(not(loom), derive(bytemuck::Zeroable))]
struct Entry {
    order: AtomicU64,
    context: AtomicU32,
    source: AtomicU32,
    tag: AtomicU32,
    flags: AtomicU32,
    slot: AtomicU32,
    claimant: AtomicU32,
    previous: AtomicU32,
    next: AtomicU32,
}

impl Entry {
    fn pattern(&self) -> Pattern {
        let flags = self.flags.load(Relaxed);
        Pattern {
            context: self.context.load(Relaxed),
            source: (flags & ANY_SOURCE == 0).then(|| self.source.load(Relaxed)),
            tag: (flags & ANY_TAG == 0).then(|| self.tag.load(Relaxed)),
        }
    }
}

#[derive(Default)]
#[repr(C)]
#[cfg_attr(not(loom), derive(bytemuck::Zeroable))]
struct List {
    first: AtomicU32,
    last: AtomicU32,
}

/// See the [module](self).
#[repr(C, align(128))]
#[cfg_attr(not(loom), derive(bytemuck::Zeroable))]
pub struct Board {
    /// The holder's rank plus one.
    lock: AtomicU32,
    posts: AtomicU64,
    /// How many receives there are of each kind, so that a search skips the kinds that a program does not use.
    counts: [AtomicU32; KINDS],
    bins: [List; BINS],
    entries: [Entry; ENTRIES],
}

#[cfg(loom)]
impl Default for Board {
    fn default() -> Self {
        let (lock, posts, counts) = Default::default();
        Self { lock, posts, counts, bins: crate::sync::defaults(), entries: crate::sync::defaults() }
    }
}

impl Board {
    /// Takes the lock for `rank`, unless it is held.
    pub fn try_lock(&self, rank: u32) -> Option<Locked<'_>> {
        self.lock.compare_exchange(0, rank + 1, Acquire, Relaxed).ok().map(|_| Locked { board: self, rank })
    }

    /// The rank that holds the lock.
    pub fn holder(&self) -> Option<u32> {
        self.lock.load(Relaxed).checked_sub(1)
    }

    /// For an owner that cannot get the lock: keeps senders from finding an entry. One that has found it already may
    /// still claim it.
    pub fn revoke(&self, index: u32) {
        let _ = self.entries[index as usize].claimant.compare_exchange(0, u32::MAX, Relaxed, Relaxed);
    }

    /// Frees the lock if `rank`, which has died, holds it (rule 2). The caller has seen the death, and so the dead
    /// rank's claims, and passes them on to the next holder.
    pub fn break_lock(&self, rank: u32) {
        let _ = self.lock.compare_exchange(rank + 1, 0, Release, Relaxed);
    }

    fn list(&self, pattern: Pattern) -> &List {
        &self.bins[pattern.bin(BINS)]
    }

    fn count(&self, pattern: Pattern, change: i32) {
        let count = &self.counts[pattern.kind()];
        count.store(count.load(Relaxed).wrapping_add_signed(change), Relaxed);
    }

    fn linked(&self, link: u32) -> Option<&Entry> {
        link.checked_sub(1).map(|index| &self.entries[index as usize])
    }
}

/// A board, with its lock held.
pub struct Locked<'a> {
    board: &'a Board,
    rank: u32,
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.board.lock.store(0, Release);
    }
}

/// The owner's side.
impl Locked<'_> {
    /// Posts a receive as entry `index`, which must not be on the board.
    pub fn post(&self, index: u32, pattern: Pattern, receiver: Receiver) {
        let entry = self.entry(index);
        let (attended, slot) = match receiver {
            Receiver::Fetches { attended } => (attended, 0),
            Receiver::Expects(slot) => (false, slot + 1),
        };
        let flag = |set: bool, bit: u32| if set { bit } else { 0 };
        let wild = flag(pattern.source.is_none(), ANY_SOURCE) | flag(pattern.tag.is_none(), ANY_TAG);
        let order = self.board.posts.load(Relaxed);
        self.board.posts.store(order + 1, Relaxed);
        entry.order.store(order, Relaxed);
        entry.context.store(pattern.context, Relaxed);
        entry.source.store(pattern.source.unwrap_or(0), Relaxed);
        entry.tag.store(pattern.tag.unwrap_or(0), Relaxed);
        entry.flags.store(wild | flag(attended, ATTENDED), Relaxed);
        entry.slot.store(slot, Relaxed);
        entry.claimant.store(0, Relaxed);

        self.board.count(pattern, 1);
        let list = self.board.list(pattern);
        let last = list.last.load(Relaxed);
        entry.previous.store(last, Relaxed);
        entry.next.store(0, Relaxed);
        self.board.linked(last).map_or(&list.first, |last| &last.next).store(index + 1, Relaxed);
        list.last.store(index + 1, Relaxed);
    }

    /// Takes the receive that `envelope` matches off the board.
    pub fn take(&self, envelope: &Envelope) -> Option<u32> {
        let index = envelope.claim.or_else(|| self.find(envelope.key))?;
        self.remove(index);
        Some(index)
    }

    /// Takes an entry off the board. If it has a living [claimant](Self::claimant), that rank's envelope must
    /// take it instead.
    pub fn remove(&self, index: u32) {
        let entry = self.entry(index);
        let pattern = entry.pattern();
        self.board.count(pattern, -1);
        let list = self.board.list(pattern);
        let (previous, next) = (entry.previous.load(Relaxed), entry.next.load(Relaxed));
        self.board.linked(previous).map_or(&list.first, |previous| &previous.next).store(next, Relaxed);
        self.board.linked(next).map_or(&list.last, |next| &next.previous).store(previous, Relaxed);
    }

    /// The sender that has reserved an entry.
    pub fn claimant(&self, index: u32) -> Option<u32> {
        self.entry(index).claimant.load(Relaxed).checked_sub(1)
    }
}

/// A sender's side.
impl Locked<'_> {
    /// The receive that a message with `key` would match if it were pushed now.
    ///
    /// The sender's earlier messages that are still in the ring claim their receives first, so that none is
    /// overtaken.
    pub fn look_ahead(&self, ring: &Ring, producer: &mut Producer, key: Key) -> Option<(u32, Receiver)> {
        producer.claim_backlog(ring, key.source, |earlier| {
            self.find(earlier).inspect(|&index| self.claim(index))
        });
        let index = self.find(key)?;
        let entry = self.entry(index);
        let receiver = match entry.slot.load(Relaxed).checked_sub(1) {
            Some(slot) => Receiver::Expects(slot),
            None => Receiver::Fetches { attended: entry.flags.load(Relaxed) & ATTENDED != 0 },
        };
        Some((index, receiver))
    }

    /// Reserves an entry. An envelope that names it must be pushed before the lock is let go.
    pub fn claim(&self, index: u32) {
        self.entry(index).claimant.store(self.rank + 1, Relaxed);
    }
}

impl Locked<'_> {
    fn entry(&self, index: u32) -> &Entry {
        &self.board.entries[index as usize]
    }

    /// The oldest unclaimed receive that accepts `key`.
    fn find(&self, key: Key) -> Option<u32> {
        let (mut oldest, mut before) = (None, u64::MAX);
        for (pattern, count) in key.patterns().into_iter().zip(&self.board.counts) {
            let mut link =
                if count.load(Relaxed) > 0 { self.board.list(pattern).first.load(Relaxed) } else { 0 };
            while let Some(entry) = self.board.linked(link).filter(|entry| entry.order.load(Relaxed) < before)
            {
                if entry.claimant.load(Relaxed) == 0 && entry.pattern().accepts(key) {
                    (oldest, before) = (Some(link - 1), entry.order.load(Relaxed));
                    break;
                }
                link = entry.next.load(Relaxed);
            }
        }
        oldest
    }
}
