//! What executors run: wait for a flag, copy, raise a flag.

use std::ops::Range;

use smallvec::SmallVec;

use crate::route::Target;
use crate::slot::UP;

/// The most chunks that a message is cut into. All of them are staged at once: a ring of chunks would make the
/// sender wait for the receiver.
pub const MAX_CHUNKS: u64 = 16;
/// A chunk costs each end a few driver calls, about as long as a copy of this size over PCIe.
const MIN_CHUNK: u64 = 512 << 10;
/// A slice costs a CPU only a flag, so it can be much shorter.
const MIN_SLICE: u64 = 16 << 10;

/// A flag of a transfer. The [slot](crate::slot::Slot) explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Signal {
    Ready,
    Done,
    Relay,
    Finished,
}

/// Memory, as one end of a transfer sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// This end's own buffer.
    Buffer,
    /// The window through which the message passes, whichever end opened it.
    Window,
    /// This end's block of shared host memory: a stop between its CPU and its GPU, or its host landing.
    Bounce,
}

/// A range of a message's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The first byte.
    pub offset: u64,
    /// How many.
    pub len: u64,
}

impl Span {
    /// The same bytes, as positions of a [shape](crate::shape).
    pub fn positions(self) -> Range<u64> {
        self.offset..self.offset + self.len
    }

    /// The same bytes, as a range.
    pub fn range(self) -> Range<usize> {
        self.offset as usize..(self.offset + self.len) as usize
    }
}

/// One thing for an executor to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Waits until the flag is at least at this value.
    Wait(Signal, u64),
    /// Sets the flag, after the steps before it.
    Raise(Signal, u64),
    /// Copies the same span of one place to another.
    Copy {
        /// The source.
        from: Place,
        /// The destination.
        to: Place,
        /// The bytes.
        span: Span,
    },
    /// For kernels, right after a wait for `Done`: copies this span, as far as the message goes, to the buffer from
    /// the landing that the flag's [value](delivered) names, if it names one. A count of chunks names the host's.
    Deliver(Span),
    /// For CPUs: copies pieces of a direct message of this length, beside the other end, until `Done` is up. The
    /// owner takes part only once the visitor has shown its buffer.
    Share(u64),
    /// For CPUs: hands a span to a link that shares no memory. The link raises `Ready` to this value at the
    /// other end.
    Transmit(Place, Span, u64),
}

/// A list of steps, run in order.
pub type Steps = SmallVec<[Step; 3]>;

/// The value of `Done` that tells a receive where its message is.
pub fn delivered(target: Target, len: u64) -> u64 {
    UP | (target as u64) << 56 | len
}

/// Whether a value of `Done` leaves anything for [`Step::Deliver`] to copy.
pub fn is_landed(done: u64) -> bool {
    (1..UP).contains(&done) || done >= delivered(Target::DeviceLanding, 0)
}

/// Cuts the first `len` bytes of a `whole` into chunks, each with the flag value that stands for it. There is at
/// least one, and the last one's value is [`UP`].
pub fn chunks(len: u64, whole: u64) -> impl Iterator<Item = (Span, u64)> {
    cut(len, chunk_size(whole))
}

/// Like [`chunks`], for a CPU at either end of staging in host memory. It cuts a lone chunk finer, so that two CPUs
/// overlap their copies. The ends need not agree: the value of a lone chunk is [`UP`], which stands for every slice.
pub fn slices(len: u64) -> impl Iterator<Item = (Span, u64)> {
    cut(len, if len <= MIN_CHUNK { share(len).max(MIN_SLICE) } else { chunk_size(len) })
}

fn cut(len: u64, size: u64) -> impl Iterator<Item = (Span, u64)> {
    let count = len.div_ceil(size).max(1);
    (0..count).map(move |index| {
        let span = Span { offset: index * size, len: size.min(len - index * size) };
        (span, if index + 1 == count { UP } else { index + 1 })
    })
}

fn chunk_size(whole: u64) -> u64 {
    share(whole).max(MIN_CHUNK)
}

fn share(whole: u64) -> u64 {
    whole.div_ceil(MAX_CHUNKS).next_multiple_of(4096)
}

/// The flag value that stands for the [`chunks`] which lie wholly within the first `len` bytes of a `whole`.
pub fn chunks_in(len: u64, whole: u64) -> u64 {
    if len == whole { UP } else { len / chunk_size(whole) }
}

/// The pieces of a [shared](Step::Share) copy: an even number, so that two ends finish together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pieces {
    len: u64,
    size: u64,
}

impl Pieces {
    /// Below this, a second system call costs more than the second CPU saves.
    const MIN: u64 = 16 << 10;
    /// A piece cannot be interrupted, so this bounds how long a failure waits for one.
    const MAX: u64 = 2 << 20;

    /// The pieces of a message of `len` bytes.
    pub fn of(len: u64) -> Self {
        let pairs = len.div_ceil(2 * Self::MAX).max(1);
        Self { len, size: len.div_ceil(2 * pairs).next_multiple_of(4096).max(Self::MIN) }
    }

    /// How many there are.
    pub fn count(self) -> u64 {
        self.len.div_ceil(self.size)
    }

    /// The piece that an end copies after `taken` others.
    pub fn nth(self, taken: u64, from_front: bool) -> Span {
        let offset = if from_front { taken } else { self.count() - 1 - taken } * self.size;
        Span { offset, len: self.size.min(self.len - offset) }
    }
}
