//! Where one end of a persistent pair meets its own CPU, and the steps by which it does.
//!
//! A graph freezes the values that its memory operations write and wait for, so nothing here counts rounds. Each
//! [`Token`] is raised by one party and lowered by the other, and the steps of every round are the same. The
//! [relay](crate::relay) does the counting, and all dealings with the other end.
//!
//! `include/streamwire_device.cuh` repeats the layout.

use std::ops::Range;

use crate::pairing::Side;
use crate::sync::{AcqRel, Acquire, AtomicU64, Relaxed, Release, SeqCst, fence};

/// A flag that is up or down. A stream writes only its low half and waits for the whole word to be positive, so
/// nothing that the stream does can undo a poisoning.
#[derive(Default)]
#[repr(C)]
#[cfg_attr(not(loom), derive(bytemuck::Zeroable))]
pub struct Token(AtomicU64);

impl Token {
    /// Raises it, after everything that this thread has written.
    pub fn raise(&self) {
        self.0.fetch_or(1, Release);
    }

    /// Lowers it.
    pub fn lower(&self) {
        self.0.fetch_and(!1, Release);
    }

    /// Whether it is up.
    pub fn is_up(&self) -> bool {
        self.0.load(Acquire) & 1 != 0
    }

    /// Lowers it if it is up, and says whether it was.
    pub fn take(&self) -> bool {
        let was_up = self.is_up();
        if was_up {
            self.lower();
        }
        was_up
    }

    /// Whether a stream's wait for it would end, well or not.
    pub fn lets_through(&self) -> bool {
        self.0.load(Acquire) != 0
    }

    fn poison(&self) {
        self.0.fetch_or(1 << 32, Release);
    }
}

/// Bits of a desk's gate, which are never cleared.
pub mod gate {
    /// The pair has failed. The other end may set this too.
    pub const FAILED: u64 = 1;
    /// Nothing more will come, so a kernel that waits has to [give up](super::Head::fault).
    pub const ENDED: u64 = 2;
    /// What is queued behind the failure has been failed, so waits may end.
    pub const RELEASED: u64 = 4;
    /// The other end's GPU does nothing any more.
    pub const PEER_GONE: u64 = 8;
}

/// How a round's bytes travel. Kernels know these values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// Through host memory, by the ranks' CPUs.
    Relay = 1,
    /// From the sender's kernel to device memory of the library, and from there by the receiver's kernel.
    Landing = 2,
    /// From the sender's kernel to the receiver's buffer.
    Direct = 3,
}

/// What the CPU tells kernels.
#[derive(Default)]
#[repr(C, align(128))]
#[cfg_attr(not(loom), derive(bytemuck::Zeroable))]
pub struct Orders {
    /// See [`gate`].
    pub gate: AtomicU64,
    /// The link is filled in.
    pub linked: Token,
    /// The other end's device state, buffer and landings as this process has them mapped, and its partition size.
    pub link: [AtomicU64; 4],
}

/// See [`Reports::parked`].
pub const PARKED: u64 = 1 << 62;

/// What the GPU tells the CPU.
#[derive(Default)]
#[repr(C, align(128))]
#[cfg_attr(not(loom), derive(bytemuck::Zeroable))]
pub struct Reports {
    /// Why a kernel has stopped the pair, below the partition that this concerns.
    pub fault: AtomicU64,
    /// [`PARKED`] during a wait by memory operations. A kernel that waits stores its round here again and again.
    pub parked: AtomicU64,
    /// From now on the kernels deal with each other, and the relay rests.
    pub handed_over: Token,
    /// Whether the act that a kernel was last asked about would pass.
    pub answer: AtomicU64,
    /// The [`Way`] of the last round that kernels ran.
    pub way: AtomicU64,
    /// The partition that a kernel last waited for, counted from one, or zero.
    pub awaited: AtomicU64,
}

/// The tokens of a round. [`steps`] shows how they are used.
#[derive(Default)]
#[repr(C, align(128))]
#[cfg_attr(not(loom), derive(bytemuck::Zeroable))]
#[allow(missing_docs)]
pub struct Tokens {
    pub begun: Token,
    pub asked: Token,
    pub opened: Token,
    pub done: Token,
    pub finished: Token,
}

/// What the other end's CPU uses.
#[derive(Default)]
#[repr(C, align(128))]
#[cfg_attr(not(loom), derive(bytemuck::Zeroable))]
pub struct Counter {
    /// A receiver's: twice the rounds that it has finished, plus one if it has started the next.
    pub stage: AtomicU64,
    /// Changes after each change of a receiver's tallies.
    pub credited: AtomicU64,
    visitors: AtomicU64,
    /// A sender's: a range of bytes that it leaves to the receiver's CPU, and where that stands.
    share: [AtomicU64; 3],
}

/// The part of a desk that does not depend on the number of partitions.
#[derive(Default)]
#[repr(C)]
#[cfg_attr(not(loom), derive(bytemuck::Zeroable))]
#[allow(missing_docs)]
pub struct Head {
    pub orders: Orders,
    pub reports: Reports,
    pub tokens: Tokens,
    pub counter: Counter,
}

/// See the [module](self).
#[derive(Clone, Copy)]
pub struct Desk<'a> {
    /// What every desk has.
    pub head: &'a Head,
    /// For each partition: it is ready, or it has arrived.
    pub marks: &'a [Token],
    /// For each partition of a receiver: the [units](crate::partition::Cut::units) that have come in all rounds.
    pub tallies: &'a [AtomicU64],
}

impl<'a> Desk<'a> {
    /// The token of that name.
    pub fn token(self, name: Name) -> &'a Token {
        let tokens = &self.head.tokens;
        match name {
            Name::Begun => &tokens.begun,
            Name::Asked => &tokens.asked,
            Name::Opened => &tokens.opened,
            Name::Done => &tokens.done,
            Name::Finished => &tokens.finished,
            Name::Mark(partition) => &self.marks[partition],
        }
    }

    /// Ends every wait, now and in all later replays.
    pub fn release(self) {
        let Tokens { opened, done, .. } = &self.head.tokens;
        self.head.set(gate::RELEASED);
        [opened, done].into_iter().chain(self.marks).for_each(Token::poison);
    }
}

impl Head {
    /// Sets bits of the gate.
    pub fn set(&self, bits: u64) {
        self.orders.gate.fetch_or(bits, AcqRel);
        fence(SeqCst);
    }

    /// Whether any of these bits of the gate is set.
    pub fn has(&self, bits: u64) -> bool {
        self.orders.gate.load(Acquire) & bits != 0
    }

    /// What a kernel has stopped the pair for, and the partition that this concerns.
    pub fn fault(&self) -> Option<(u8, u64)> {
        Some(self.reports.fault.load(Acquire)).filter(|&word| word != 0).map(|word| (word as u8, word >> 8))
    }

    /// For the other end: asks to touch this end's memory. `false` means that the pair has failed.
    #[must_use]
    pub fn enter(&self) -> bool {
        self.counter.visitors.fetch_add(1, Relaxed);
        fence(SeqCst);
        let is_shut = self.has(gate::FAILED);
        if is_shut {
            self.exit();
        }
        !is_shut
    }

    /// Ends what [`Self::enter`] began.
    pub fn exit(&self) {
        self.counter.visitors.fetch_sub(1, Release);
    }

    /// Whether the other end may yet touch the memory of this one, which has failed.
    pub fn is_visited(&self) -> bool {
        self.counter.visitors.load(Acquire) != 0
    }
}

const UNUSED: u64 = 0;
const FILLING: u64 = 1;
const OFFERED: u64 = 2;
const TAKEN: u64 = 3;
const COPIED: u64 = 4;

/// A sender lets a receiver whose CPU is idle copy a share of the bytes.
impl Counter {
    fn pass(&self, from: u64, to: u64) -> bool {
        let state = &self.share[0];
        state.load(Relaxed) == from && state.compare_exchange(from, to, AcqRel, Relaxed).is_ok()
    }

    /// Offers a share, unless another thread has one on offer.
    pub fn offer(&self, bytes: &Range<u64>) -> bool {
        let free = self.pass(UNUSED, FILLING);
        if free {
            self.share[1].store(bytes.start, Relaxed);
            self.share[2].store(bytes.end, Relaxed);
            self.share[0].store(OFFERED, Release);
        }
        free
    }

    /// For the thread that has offered: takes the share back if the receiver has not taken it.
    pub fn retract(&self) -> bool {
        self.pass(OFFERED, UNUSED)
    }

    /// For the same thread, once that has failed: whether the receiver is through, which ends the offer.
    pub fn collect(&self) -> bool {
        self.pass(COPIED, UNUSED)
    }

    /// For the receiver: takes the share that is on offer.
    pub fn take(&self) -> Option<Range<u64>> {
        self.pass(OFFERED, TAKEN).then(|| self.share[1].load(Relaxed)..self.share[2].load(Relaxed))
    }

    /// For the receiver: it has copied the share.
    pub fn hand_back(&self) {
        self.share[0].store(COPIED, Release);
    }
}

/// What a call does to one end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Act {
    /// Begins a round.
    Start,
    /// Waits until the receiver has begun the same round.
    Prepare,
    /// Lets these partitions travel.
    Ready(Range<usize>),
    /// Waits for these partitions.
    Arrived(Range<usize>),
    /// Waits until the round is over.
    Wait,
}

impl Act {
    /// Whether it depends on the other end.
    pub fn waits(&self) -> bool {
        !matches!(self, Self::Start | Self::Ready(_))
    }
}

/// A token of a [`Desk`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Name {
    Begun,
    Asked,
    Opened,
    Done,
    Finished,
    Mark(usize),
}

/// One thing for a thread or a stream to do at a desk.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Step {
    Await(Name),
    Raise(Name),
    Lower(Name),
    /// Copies these partitions between a device buffer and its image in host memory. A host buffer is its own image.
    Copy(Range<usize>),
}

/// The steps of an act. `fresh` is what it has to copy in for a receiver: the partitions that it covers and that
/// no earlier act of the round has.
pub fn steps(side: Side, act: &Act, fresh: &[Range<usize>], mut step: impl FnMut(Step)) {
    use {Name::*, Step::*};
    let copies = fresh.iter().cloned().map(Copy);
    match (side, act) {
        (_, Act::Start) => step(Raise(Begun)),
        (Side::Send, Act::Prepare) => [Raise(Asked), Await(Opened), Lower(Opened)].into_iter().for_each(step),
        (Side::Receive, Act::Prepare) => {}
        (_, Act::Ready(partitions)) => {
            step(Copy(partitions.clone()));
            partitions.clone().for_each(|partition| step(Raise(Mark(partition))));
        }
        // Until `Opened` is up, the marks are those of the round before.
        (_, Act::Arrived(partitions)) => {
            step(Await(Opened));
            partitions.clone().map(|partition| Await(Mark(partition))).chain(copies).for_each(step);
        }
        (Side::Send, Act::Wait) => [Await(Done), Lower(Done)].into_iter().for_each(step),
        (Side::Receive, Act::Wait) => {
            step(Await(Done));
            copies.chain([Lower(Opened), Lower(Done), Raise(Finished)]).for_each(step);
        }
    }
}
