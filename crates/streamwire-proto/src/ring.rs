//! The queue of envelopes from one rank to another. It lives in the receiver's memory.
//!
//! 1. There is one [`Producer`] and one consumer.
//! 2. A cell belongs to the producer until its `turn` is stored, then to the consumer until `tail` passes it.
//! 3. The exception is `claim`, which either side touches only under the lock of the receiver's board.
//! 4. A push takes effect with one store, so a producer may die at any instant.

use crate::key::Key;
use crate::route::Path;
use crate::sync::{Acquire, AtomicU32, AtomicU64, Relaxed, Release, defaults, sized};

/// How many envelopes a ring holds.
pub const CELLS: usize = sized(256, 2);
/// The longest message that travels inside its envelope.
pub const INLINE_LIMIT: usize = sized(1024, 8);

/// Where a message's bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// In the envelope.
    Inline,
    /// In a window that this slot of the sender describes. The receiver fetches them.
    Offered(u32),
    /// On their way to a window of the claimed receive. The sender delivers them.
    Pushed,
    /// Nowhere: the send was queued behind a failure.
    Failed,
    /// In every replay of a graph, through the sender's persistent request of this number.
    Captured(u32),
}

/// The announcement of one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// What the message is matched by.
    pub key: Key,
    /// Its length in bytes.
    pub len: u64,
    /// Where its bytes are.
    pub body: Body,
    /// The path that the sender chose.
    pub path: Path,
    /// The posted receive that the sender has reserved for it.
    pub claim: Option<u32>,
}

/// The header and the first 32 bytes of payload share a cache line, so a tiny message moves one line.
#[repr(C, align(64))]
#[cfg_attr(not(loom), derive(bytemuck::Zeroable))]
struct Cell {
    turn: AtomicU32,
    kind: AtomicU32,
    context: AtomicU32,
    tag: AtomicU32,
    len: AtomicU64,
    slot: AtomicU32,
    claim: AtomicU32,
    payload: [AtomicU64; INLINE_LIMIT / 8],
}

impl Default for Cell {
    fn default() -> Self {
        let [turn, kind, context, tag, slot, claim] = defaults();
        Self { turn, kind, context, tag, len: AtomicU64::new(0), slot, claim, payload: defaults() }
    }
}

impl Cell {
    fn envelope(&self, source: u32) -> Envelope {
        let kind = self.kind.load(Relaxed);
        Envelope {
            key: Key { context: self.context.load(Relaxed), source, tag: self.tag.load(Relaxed) },
            len: self.len.load(Relaxed),
            body: match kind & 0xff {
                0 => Body::Inline,
                1 => Body::Offered(self.slot.load(Relaxed)),
                2 => Body::Pushed,
                4 => Body::Captured(self.slot.load(Relaxed)),
                _ => Body::Failed,
            },
            path: Path::from_code((kind >> 8) as u8),
            claim: self.claim.load(Relaxed).checked_sub(1),
        }
    }
}

/// The consumer's counters, on lines of their own, which the producer reads only when it seems to be out of
/// room.
#[derive(Default)]
#[repr(C, align(128))]
#[cfg_attr(not(loom), derive(bytemuck::Zeroable))]
struct Consumed {
    tail: AtomicU64,
    received: AtomicU64,
}

/// See the [module](self).
#[repr(C)]
#[cfg_attr(not(loom), derive(bytemuck::Zeroable))]
pub struct Ring {
    consumed: Consumed,
    cells: [Cell; CELLS],
}

impl Default for Ring {
    fn default() -> Self {
        Self { consumed: Consumed::default(), cells: defaults() }
    }
}

impl Ring {
    fn cell(&self, position: u64) -> &Cell {
        &self.cells[position as usize % CELLS]
    }

    fn front_cell(&self) -> Option<&Cell> {
        let tail = self.consumed.tail.load(Relaxed);
        Some(self.cell(tail)).filter(|cell| cell.turn.load(Acquire) == (tail + 1) as u32)
    }

    /// Whether the consumer has nothing to take.
    pub fn is_empty(&self) -> bool {
        self.front_cell().is_none()
    }

    /// The oldest envelope. `source` is the rank that produces into this ring.
    pub fn front(&self, source: u32) -> Option<Envelope> {
        self.front_cell().map(|cell| cell.envelope(source))
    }

    /// Fills `out` with the start of the oldest envelope's payload.
    pub fn read_front(&self, out: &mut [u8]) {
        let mut words = self.cell(self.consumed.tail.load(Relaxed)).payload.iter();
        let (whole, rest) = out.as_chunks_mut::<8>();
        for (bytes, word) in whole.iter_mut().zip(&mut words) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        if !rest.is_empty()
            && let Some(word) = words.next()
        {
            rest.copy_from_slice(&word.load(Relaxed).to_ne_bytes()[..rest.len()]);
        }
    }

    /// Gives the oldest envelope's cell back to the producer.
    pub fn pop(&self) {
        self.consumed.tail.store(self.consumed.tail.load(Relaxed) + 1, Release);
    }

    /// Counts one message as received, which lets the producer send one more.
    pub fn count_received(&self) {
        self.consumed.received.store(self.consumed.received.load(Relaxed) + 1, Relaxed);
    }
}

/// Why a producer has to wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Full {
    /// The consumer has not looked at the ring for a while.
    Cells,
    /// The consumer holds as many unreceived messages as it may.
    Unreceived,
}

/// The private state of a ring's one writer.
#[derive(Debug, Default)]
pub struct Producer {
    head: u64,
    known_tail: u64,
    known_received: u64,
    /// Envelopes before this position have been through [`Self::claim_backlog`].
    examined: u64,
}

impl Producer {
    /// How many envelopes it has pushed.
    pub fn pushed(&self) -> u64 {
        self.head
    }

    /// Whether one more message may be sent, given a limit on the unreceived ones.
    pub fn room(&mut self, ring: &Ring, unreceived_limit: u64) -> Result<(), Full> {
        if self.head - self.known_tail >= CELLS as u64 {
            self.known_tail = ring.consumed.tail.load(Acquire);
            if self.head - self.known_tail >= CELLS as u64 {
                return Err(Full::Cells);
            }
        }
        if self.head - self.known_received >= unreceived_limit {
            self.known_received = ring.consumed.received.load(Relaxed);
            if self.head - self.known_received >= unreceived_limit {
                return Err(Full::Unreceived);
            }
        }
        Ok(())
    }

    /// Appends an envelope. [`Self::room`] must have allowed it.
    pub fn push(&mut self, ring: &Ring, envelope: &Envelope, payload: &[u8]) {
        assert!(self.head - self.known_tail < CELLS as u64 && payload.len() <= INLINE_LIMIT);
        let cell = ring.cell(self.head);
        let (whole, rest) = payload.as_chunks::<8>();
        if !rest.is_empty() {
            let mut last = [0; 8];
            last[..rest.len()].copy_from_slice(rest);
            cell.payload[whole.len()].store(u64::from_ne_bytes(last), Relaxed);
        }
        // Backwards, so that the line which the consumer polls is written last and all at once.
        for (word, bytes) in cell.payload.iter().zip(whole).rev() {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        let (kind, slot) = match envelope.body {
            Body::Inline => (0, 0),
            Body::Offered(slot) => (1, slot),
            Body::Pushed => (2, 0),
            Body::Failed => (3, 0),
            Body::Captured(request) => (4, request),
        };
        cell.kind.store(kind | u32::from(envelope.path.code()) << 8, Relaxed);
        cell.context.store(envelope.key.context, Relaxed);
        cell.tag.store(envelope.key.tag, Relaxed);
        cell.len.store(envelope.len, Relaxed);
        cell.slot.store(slot, Relaxed);
        cell.claim.store(envelope.claim.map_or(0, |index| index + 1), Relaxed);
        self.head += 1;
        cell.turn.store(self.head as u32, Release);
    }

    /// Offers each envelope that the consumer has yet to take to `claim`, once and in order (rule 3).
    pub(crate) fn claim_backlog(
        &mut self,
        ring: &Ring,
        source: u32,
        mut claim: impl FnMut(Key) -> Option<u32>,
    ) {
        self.known_tail = ring.consumed.tail.load(Acquire);
        for position in self.examined.max(self.known_tail)..self.head {
            let cell = ring.cell(position);
            let envelope = cell.envelope(source);
            if envelope.claim.is_none()
                && let Some(index) = claim(envelope.key)
            {
                cell.claim.store(index + 1, Relaxed);
            }
        }
        self.examined = self.head;
    }
}
