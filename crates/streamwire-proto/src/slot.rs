//! Where the two ends of one transfer meet.
//!
//! The end that calls first owns the slot and describes its windows in it. The other end visits. CPUs, kernels
//! and stream memory operations all read and write the flags.
//!
//! 1. The owner resets the slot before publishing it, and reuses it only once the visitor has [left](Slot::leave).
//! 2. The owner raises `ready` and the visitor raises `done`. `relay` and `finished` are the owner's alone.
//! 3. A wait ends well only if its flag is up and the flag's gate is still open.
//! 4. Either end fails the transfer by [closing](Slot::close) every gate. A closed gate holds its waiter until
//!    the waiter's own CPU [releases](Slot::release) it, after failing whatever is queued behind it.
//! 5. An end touches the other's own buffer only between [`Slot::enter`] and [`Slot::exit`] (or `done`), and an
//!    end that has failed keeps its buffer while the slot [is held](Slot::is_held).
//! 6. A receive [takes](Slot::take) a send's slot before it is matched with it, unless the owner has
//!    [withdrawn](Slot::withdraw) the send.

use crate::sync::{AcqRel, Acquire, AtomicI64, AtomicU64, Relaxed, Release, SeqCst, fence};

/// The least value of a flag that is fully up. Lower values count chunks. Stream waits compare signed
/// differences, so no value reaches 2^63.
pub const UP: u64 = 1 << 62;

const OPEN: i64 = 0;
const CLOSED: i64 = -1;

const OFFERED: u64 = 0;
const TAKEN: u64 = 1;
const WITHDRAWN: u64 = 2;

/// What a released waiter may assume of the other end. Kernels know these values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parting {
    /// It lives, so a copy that it has begun will end.
    Alive = 1,
    /// It is gone.
    Gone = 2,
}

/// One of a transfer's two ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// The first to call.
    Owner = 0,
    /// The second.
    Visitor = 1,
}

/// A value to wait for, beside its gate, so that a GPU reads both in one trip over the bus.
#[derive(Default)]
#[repr(C, align(16))]
#[cfg_attr(not(loom), derive(bytemuck::Zeroable))]
pub struct Flag {
    value: AtomicU64,
    gate: AtomicI64,
}

impl Flag {
    /// Where the gate lies, in bytes from the flag. It is negative while it holds its waiter.
    pub const GATE_OFFSET: usize = 8;

    /// Raises the flag to `value`, after everything that this thread has written.
    pub fn raise(&self, value: u64) {
        self.value.store(value, Release);
    }

    /// How far the flag is up.
    pub fn value(&self) -> u64 {
        self.value.load(Acquire)
    }

    /// Whether a wait for `value` has ended well (rule 3).
    pub fn admits(&self, value: u64) -> bool {
        self.value() >= value && self.is_open()
    }

    /// Whether a wait for `value` goes on, and has not failed.
    pub fn holds(&self, value: u64) -> bool {
        self.value() < value && self.is_open()
    }

    /// Whether a stream's wait for `value` would end, well or not.
    pub fn lets_through(&self, value: u64) -> bool {
        self.value() >= value && self.gate.load(Acquire) != CLOSED
    }

    fn is_open(&self) -> bool {
        self.gate.load(Acquire) == OPEN
    }
}

/// How the bytes of a window are reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    /// At their address in the owner's process.
    Process,
    /// In this range of the owner's shared memory file.
    File {
        /// Where the range begins. The owner never uses an offset twice, so it also names the range.
        start: u64,
        /// Its length.
        len: u64,
    },
    /// In device memory that the owner has exported.
    Device {
        /// The export's name, never used twice.
        id: u64,
        /// Where in the owner's export table its handle is.
        row: u64,
    },
}

/// Memory that one end opens to the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// What it is part of.
    pub region: Region,
    /// Where in the region it begins.
    pub offset: u64,
    /// Its length.
    pub len: u64,
}

impl Window {
    /// The window as ranks tell it to each other. The first word is never zero.
    pub fn words(self) -> [u64; 5] {
        let (kind, first, second) = match self.region {
            Region::Process => (1, 0, 0),
            Region::File { start, len } => (2, start, len),
            Region::Device { id, row } => (3, id, row),
        };
        [kind, first, second, self.offset, self.len]
    }

    /// Undoes [`Self::words`].
    pub fn from_words([kind, first, second, offset, len]: [u64; 5]) -> Self {
        let region = match kind {
            1 => Region::Process,
            2 => Region::File { start: first, len: second },
            _ => Region::Device { id: first, row: second },
        };
        Self { region, offset, len }
    }
}

/// Holds a [`Window`], or none.
#[derive(Default)]
#[repr(C)]
#[cfg_attr(not(loom), derive(bytemuck::Zeroable))]
pub struct WindowCell {
    kind: AtomicU64,
    words: [AtomicU64; 4],
}

impl WindowCell {
    /// Fills the cell, at most once between resets.
    pub fn set(&self, window: Window) {
        let [kind, rest @ ..] = window.words();
        self.words.iter().zip(rest).for_each(|(word, value)| word.store(value, Relaxed));
        self.kind.store(kind, Release);
    }

    /// The window, once it is set.
    pub fn get(&self) -> Option<Window> {
        let kind = Some(self.kind.load(Acquire)).filter(|&kind| kind != 0)?;
        let [first, second, offset, len] = self.words.each_ref().map(|word| word.load(Relaxed));
        Some(Window::from_words([kind, first, second, offset, len]))
    }
}

/// What the owner tells the visitor besides its windows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// Counts the uses of this slot, so that a copy of a flag in device memory is never mistaken for an older one.
    pub ticket: u64,
    /// The owner raises `ready` in device memory too.
    pub mirrors_ready: bool,
    /// The owner copies its whole host landing, so the visitor must clear what the message leaves unwritten.
    pub copies_whole_landing: bool,
    /// The owner's own buffer is not contiguous, and [`Slot::walk`] is set.
    pub has_walk: bool,
    /// The [code](crate::route::Path::code) of the path that a long message takes to this receive.
    pub path: u8,
}

/// See the [module](self).
#[derive(Default)]
#[repr(C, align(128))]
#[cfg_attr(not(loom), derive(bytemuck::Zeroable))]
pub struct Slot {
    /// The owner's window may be used.
    pub ready: Flag,
    /// The visitor is through with the owner's window, or has filled it.
    pub done: Flag,
    /// Passes chunks between the owner's CPU and its GPU.
    pub relay: Flag,
    /// The owner's CPU is through with the whole operation.
    pub finished: Flag,
    busy: [AtomicU64; 2],
    left: AtomicU64,
    cause: AtomicU64,
    pieces_taken: AtomicU64,
    pieces_copied: AtomicU64,
    ticket: AtomicU64,
    terms: AtomicU64,
    /// In the cache line of `main`, which a receive reads next.
    standing: AtomicU64,
    /// A send's message, or a receive's own buffer.
    pub main: WindowCell,
    /// A receive's device landing. In a send's slot, the buffer of a visitor that invites the owner to help.
    pub second: WindowCell,
    /// A receive's host landing.
    pub third: WindowCell,
    /// The [walk](crate::shape::Shape::write_walk) of `main`, if the terms say so. A reset leaves it as it is.
    pub walk: WindowCell,
}

impl Slot {
    fn flags(&self) -> [&Flag; 4] {
        [&self.ready, &self.done, &self.relay, &self.finished]
    }

    /// Prepares the slot for a new transfer (rule 1), and returns that transfer's ticket.
    pub fn reset(&self) -> u64 {
        for flag in self.flags() {
            flag.value.store(0, Relaxed);
            flag.gate.store(OPEN, Relaxed);
        }
        let counters = [&self.left, &self.cause, &self.pieces_taken, &self.pieces_copied, &self.terms];
        let kinds = [&self.main.kind, &self.second.kind, &self.third.kind];
        self.busy.iter().chain(counters).chain(kinds).for_each(|word| word.store(0, Relaxed));
        self.standing.store(OFFERED, Relaxed);
        let ticket = self.ticket.load(Relaxed) + 1;
        self.ticket.store(ticket, Relaxed);
        ticket
    }

    /// States the terms, before the slot is published. The ticket stays as [`Self::reset`] made it.
    pub fn set_terms(&self, terms: Terms) {
        let bits = u64::from(terms.mirrors_ready) | u64::from(terms.copies_whole_landing) << 1;
        self.terms.store(bits | u64::from(terms.has_walk) << 2 | u64::from(terms.path) << 8, Relaxed);
    }

    /// What the owner stated.
    pub fn terms(&self) -> Terms {
        let bits = self.terms.load(Relaxed);
        Terms {
            ticket: self.ticket.load(Relaxed),
            mirrors_ready: bits & 1 != 0,
            copies_whole_landing: bits & 2 != 0,
            has_walk: bits & 4 != 0,
            path: (bits >> 8) as u8,
        }
    }

    /// The visitor's last access to the slot and its windows.
    pub fn leave(&self) {
        self.left.store(1, Release);
    }

    /// Whether the visitor has come and gone.
    pub fn is_left(&self) -> bool {
        self.left.load(Acquire) != 0
    }
}

/// Cancellation (rule 6).
impl Slot {
    fn decide(&self, standing: u64) -> bool {
        self.standing
            .compare_exchange(OFFERED, standing, AcqRel, Acquire)
            .err()
            .is_none_or(|known| known == standing)
    }

    /// For a receive: says whether the send is its to match.
    pub fn take(&self) -> bool {
        self.decide(TAKEN)
    }

    /// For an owner whose send is matched before the slot is published. A locked instruction would wait for the cache
    /// lines that the reset has yet to get back from the last visitor.
    pub fn give(&self) {
        self.standing.store(TAKEN, Relaxed);
    }

    /// For the owner: says whether no receive is ever going to match the send.
    pub fn withdraw(&self) -> bool {
        self.decide(WITHDRAWN)
    }

    /// Whether a receive has taken it.
    pub fn is_taken(&self) -> bool {
        self.standing.load(Acquire) == TAKEN
    }

    /// Whether the owner has withdrawn it.
    pub fn is_withdrawn(&self) -> bool {
        self.standing.load(Acquire) == WITHDRAWN
    }
}

/// Failure (rules 4 and 5).
impl Slot {
    /// Fails the transfer at both ends. The first `cause`, which is not zero, is kept.
    pub fn close(&self, cause: u64) {
        let _ = self.cause.compare_exchange(0, cause, AcqRel, Acquire);
        for flag in self.flags() {
            let _ = flag.gate.compare_exchange(OPEN, CLOSED, AcqRel, Acquire);
        }
        fence(SeqCst);
    }

    /// Why the transfer has failed, if it has.
    pub fn cause(&self) -> Option<u64> {
        Some(self.cause.load(Acquire)).filter(|&cause| cause != 0)
    }

    /// Ends the waits of `end` on a closed slot. A stream of the other end may lower a flag again, so this is
    /// repeated until the waits are known to be over.
    pub fn release(&self, end: End, parting: Parting) {
        let flags = self.flags();
        let (visitors, owners) = flags.split_at(1);
        for flag in if end == End::Visitor { visitors } else { owners } {
            flag.gate.store(parting as i64, Release);
            flag.value.fetch_max(UP, Release);
        }
    }

    /// Asks to touch the other end's buffer. `false` means that the transfer has failed.
    #[must_use]
    pub fn enter(&self, end: End) -> bool {
        self.busy[end as usize].store(1, Relaxed);
        fence(SeqCst);
        let open = self.ready.is_open();
        if !open {
            self.exit(end);
        }
        open
    }

    /// Ends what [`Self::enter`] began.
    pub fn exit(&self, end: End) {
        self.busy[end as usize].store(0, Release);
    }

    /// The word through which a visiting kernel enters and exits.
    pub fn visitor_busy(&self) -> &AtomicU64 {
        &self.busy[End::Visitor as usize]
    }

    /// Whether the other end may yet touch the buffer of `end`, which has closed the slot.
    pub fn is_held(&self, end: End) -> bool {
        match end {
            End::Owner => self.visitor_busy().load(Acquire) != 0 && self.done.value() < UP && !self.is_left(),
            End::Visitor => self.busy[End::Owner as usize].load(Acquire) != 0,
        }
    }
}

/// A copy that both CPUs share. One end works from the front and the other from the back.
impl Slot {
    /// Reserves one more of `count` pieces, if any is left.
    pub fn take_piece(&self, count: u64) -> bool {
        self.pieces_taken.load(Relaxed) < count && self.pieces_taken.fetch_add(1, Relaxed) < count
    }

    /// Reports a piece as copied. The last of `count` raises `done`.
    pub fn finish_piece(&self, count: u64) {
        if self.pieces_copied.fetch_add(1, AcqRel) + 1 == count {
            self.done.raise(UP);
        }
    }
}
