//! Where the bytes of a message lie in memory, if not in a row.
//!
//! A *position* counts the bytes of the message, and an *offset* those of memory, from the lowest that it touches.

mod overlap;
mod rects;

use std::fmt;
use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use smallvec::SmallVec;

pub use self::overlap::overlap;
pub use self::rects::{Rect, rects};

/// No length or offset is this large.
pub const MAX_BYTES: u64 = 1 << 48;
/// The most dimensions that are left once those which continue each other are merged.
pub const MAX_DIMENSIONS: usize = 32;
/// The most blocks in a list.
pub const MAX_BLOCKS: usize = 1 << 24;

/// The words of a [walk](Shape::write_walk) that come after its tail, and how many dimensions fit in them.
pub const WALK_HEAD: usize = 16;
const NEAR_STEPS: usize = 5;

const SPARSE_RUN: u64 = 64;
const SPARSE_REACH: u64 = 32 << 20;

/// What is wrong with a layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Flaw {
    Overflows,
    BeforeTheStart,
    TooManyDimensions,
    TooManyBlocks,
    Overlaps,
    TooIntricate,
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Overflows => write!(f, "the layout overflows: it must stay below {MAX_BYTES} bytes"),
            Self::BeforeTheStart => f.write_str("the layout reaches before the start of its memory"),
            Self::TooManyDimensions => {
                write!(f, "a layout may have {MAX_DIMENSIONS} dimensions that are not contiguous")
            }
            Self::TooManyBlocks => write!(f, "a layout may have {MAX_BLOCKS} blocks"),
            Self::Overlaps => f.write_str("the destination's layout overlaps itself"),
            Self::TooIntricate => f.write_str(
                "the destination's strides interleave too intricately to rule out an overlap: list its blocks",
            ),
        }
    }
}

/// So many places, this many bytes apart.
pub type Step = (u64, i64);

#[derive(Debug, PartialEq, Eq)]
enum Kind {
    /// The steps go from the innermost out.
    Strided {
        run: u64,
        steps: SmallVec<[Step; 4]>,
    },
    Even {
        run: u64,
        offsets: Vec<u64>,
    },
    /// With the position at which each block ends.
    Uneven {
        offsets: Vec<u64>,
        ends: Vec<u64>,
    },
}

/// See the [module](self). It is never empty or contiguous.
#[derive(Debug)]
pub struct Shape {
    kind: Kind,
    len: u64,
    reach: u64,
    /// Added to what `kind` gives, it makes an offset.
    bias: i64,
    /// Has the low bits that any offset or length has.
    grain: u64,
    distinct: OnceLock<Result<(), Flaw>>,
    sorted: OnceLock<Vec<Range<u64>>>,
}

/// Long lists of shapes that are gone. The allocator would give their pages back, and faulting those in again takes
/// longer than filling them.
static SPARE_LISTS: Mutex<Vec<Vec<u64>>> = Mutex::new(Vec::new());
const SPARE_LENS: Range<usize> = 1 << 13..1 << 20;

/// An empty list for [`Placed::even`], with room for `len` offsets.
pub fn list_with_capacity(len: usize) -> Vec<u64> {
    let spare = SPARE_LENS.contains(&len).then(|| SPARE_LISTS.try_lock().ok()?.pop()).flatten();
    let mut list = spare.unwrap_or_default();
    list.clear();
    list.reserve_exact(len);
    list
}

impl Drop for Shape {
    fn drop(&mut self) {
        if let Kind::Even { offsets, .. } = &mut self.kind
            && SPARE_LENS.contains(&offsets.capacity())
            && let Some(mut spare) = SPARE_LISTS.try_lock().ok().filter(|spare| spare.len() < 2)
        {
            spare.push(std::mem::take(offsets));
        }
    }
}

impl PartialEq for Shape {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind
    }
}

/// A message's place in some memory.
#[derive(Debug)]
pub struct Placed {
    /// From its lowest byte to its highest.
    pub bytes: Range<u64>,
    /// `None` if it is all of those, in order.
    pub shape: Option<Shape>,
}

impl Placed {
    const EMPTY: Self = Self { bytes: 0..0, shape: None };

    fn new(kind: Kind, len: u64, bytes: Range<u64>, bias: i64, grain: u64) -> Self {
        let (distinct, sorted) = Default::default();
        let shape = Shape { kind, len, reach: bytes.end - bytes.start, bias, grain, distinct, sorted };
        Self { bytes, shape: Some(shape) }
    }

    /// Items of `item` bytes. The first is at `first`, and `steps` go from the outermost in.
    pub fn strided(item: u64, first: u64, steps: &[Step]) -> Result<Self, Flaw> {
        if item == 0 || steps.iter().any(|&(count, _)| count == 0) {
            return Ok(Self::EMPTY);
        }
        let len =
            steps.iter().try_fold(bounded(Some(item))?, |len, step| bounded(len.checked_mul(step.0)))?;
        let (mut run, mut merged) = (item, SmallVec::<[Step; 4]>::new());
        let (mut below, mut above) = (0, item);
        for &(count, stride) in steps.iter().rev().filter(|&&(count, _)| count > 1) {
            let side = if stride < 0 { &mut below } else { &mut above };
            *side += bounded((count - 1).checked_mul(stride.unsigned_abs()))?;
            match merged.last_mut() {
                None if stride == run as i64 => run *= count,
                Some((inner, step)) if stride == *inner as i64 * *step => *inner *= count,
                _ => merged.push((count, stride)),
            }
        }
        let end = bounded(first.checked_add(above))?;
        let bytes = first.checked_sub(below).ok_or(Flaw::BeforeTheStart)?..end;
        let grain = merged.iter().fold(run, |grain, &(_, stride)| grain | stride as u64);
        match merged.len() {
            0 => Ok(Self { bytes, shape: None }),
            1..=MAX_DIMENSIONS => {
                Ok(Self::new(Kind::Strided { run, steps: merged }, len, bytes, below as i64, grain))
            }
            _ => Err(Flaw::TooManyDimensions),
        }
    }

    /// Blocks of `run` bytes each.
    pub fn even(run: u64, offsets: Vec<u64>) -> Result<Self, Flaw> {
        let Some(&first) = offsets.first().filter(|_| run > 0) else { return Ok(Self::EMPTY) };
        if offsets.len() > MAX_BLOCKS {
            return Err(Flaw::TooManyBlocks);
        }
        let widen =
            |(low, high, bits): (u64, u64, u64), &at: &u64| (low.min(at), high.max(at), bits | at ^ first);
        let (low, high, grain) = offsets.iter().fold((first, first, run), widen);
        let bytes = low..bounded(high.checked_add(run))?;
        let len = bounded(run.checked_mul(offsets.len() as u64))?;
        if offsets.windows(2).all(|pair| pair[0] + run == pair[1]) {
            return Ok(Self { bytes, shape: None });
        }
        Ok(Self::new(Kind::Even { run, offsets }, len, bytes, -(low as i64), grain))
    }

    /// Blocks, each given by where it starts and by its length.
    pub fn blocks(blocks: impl ExactSizeIterator<Item = (u64, u64)>) -> Result<Self, Flaw> {
        if blocks.len() > MAX_BLOCKS {
            return Err(Flaw::TooManyBlocks);
        }
        let (mut offsets, mut ends) = (Vec::with_capacity(blocks.len()), Vec::with_capacity(blocks.len()));
        let (mut len, mut high, mut is_even) = (0u64, 0, true);
        for (offset, run) in blocks.filter(|&(_, run)| run > 0) {
            high = bounded(offset.checked_add(run))?.max(high);
            len = bounded(len.checked_add(run))?;
            offsets.push(offset);
            ends.push(len);
            is_even &= run == ends[0];
        }
        if is_even {
            return Self::even(ends.first().copied().unwrap_or(0), offsets);
        }
        let (mut kept, mut position, mut next) = (0, 0, u64::MAX);
        for index in 0..offsets.len() {
            let (offset, end) = (offsets[index], ends[index]);
            if offset != next {
                (offsets[kept], kept) = (offset, kept + 1);
            }
            (ends[kept - 1], next, position) = (end, offset + end - position, end);
        }
        offsets.truncate(kept);
        ends.truncate(kept);
        let low = offsets.iter().copied().fold(u64::MAX, u64::min);
        if kept == 1 {
            return Ok(Self { bytes: low..high, shape: None });
        }
        let grain = offsets.iter().zip(&ends).fold(0, |grain, (offset, end)| grain | (offset - low) | end);
        Ok(Self::new(Kind::Uneven { offsets, ends }, len, low..high, -(low as i64), grain))
    }
}

fn bounded(bytes: Option<u64>) -> Result<u64, Flaw> {
    bytes.filter(|&bytes| bytes < MAX_BYTES).ok_or(Flaw::Overflows)
}

impl Shape {
    /// The length of the message.
    pub fn size(&self) -> u64 {
        self.len
    }

    /// The distance from its lowest byte to the end of its highest.
    pub fn reach(&self) -> u64 {
        self.reach
    }

    /// Whether it is short runs that lie far apart, which another process is slow to reach through its mapping.
    pub fn is_sparse(&self) -> bool {
        let run = match &self.kind {
            Kind::Strided { run, .. } | Kind::Even { run, .. } => *run,
            Kind::Uneven { offsets, .. } => self.len / offsets.len() as u64,
        };
        run < SPARSE_RUN && self.reach > SPARSE_REACH
    }

    /// The lowest and the end of the highest offset of some positions.
    pub fn bounds(&self, positions: Range<u64>) -> Range<u64> {
        let each = rects(Some(self), None, positions).map(|rect| rect.bounds()[0].clone());
        each.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end)).unwrap_or(0..0)
    }

    /// How many words its walk has.
    pub fn walk_len(&self) -> usize {
        WALK_HEAD
            + match &self.kind {
                Kind::Strided { steps, .. } => 2 * steps.len().saturating_sub(NEAR_STEPS),
                Kind::Even { offsets, .. } => offsets.len(),
                Kind::Uneven { offsets, .. } => 2 * offsets.len(),
            }
    }

    /// Describes it to kernels, as `kernels/walk.cuh` explains.
    pub fn write_walk(&self, words: &mut [u64]) {
        let (tail, head) = words.split_at_mut(self.walk_len() - WALK_HEAD);
        let (run, blocks, dimensions) = match &self.kind {
            Kind::Strided { run, steps } => {
                let flat = steps.iter().flat_map(|&(count, stride)| [count, stride as u64]);
                head[6..].iter_mut().chain(tail).zip(flat).for_each(|(word, value)| *word = value);
                (*run, 0, steps.len())
            }
            Kind::Even { run, offsets } => {
                tail.copy_from_slice(offsets);
                (*run, offsets.len(), 0)
            }
            Kind::Uneven { offsets, ends } => {
                tail[..offsets.len()].copy_from_slice(offsets);
                tail[offsets.len()..].copy_from_slice(ends);
                (0, offsets.len(), 0)
            }
        };
        let tail = (self.walk_len() - WALK_HEAD) as u64;
        head[..6].copy_from_slice(&[
            self.grain,
            run,
            self.bias as u64,
            blocks as u64,
            dimensions as u64,
            tail,
        ]);
    }
}
