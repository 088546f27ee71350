//! Selections of memory: strides and lists of blocks.

use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use smallvec::SmallVec;
use streamwire_proto::shape::{Flaw, MAX_BLOCKS, Placed, Shape, Step, list_with_capacity};

use crate::error::{Error, Result};

/// Which bytes of a [`Buffer`](crate::Buffer) or a [region](crate::Remote) a transfer moves, and in what order. It is
/// cheap to clone, and can be used any number of times.
///
/// Constructors count in elements of `T`. The two ends of a transfer need agree only on its length.
///
/// ```
/// use streamwire::{Buffer, Layout};
///
/// let matrix = Buffer::from(vec![0, 1, 2, 3, 4, 5]);
/// let transposed = Layout::strided::<i32>(0, &[3, 2], &[1, 3])?;
/// assert_eq!(matrix.select(&transposed)?.to_vec()?, [0, 3, 1, 4, 2, 5]);
/// let picked = Layout::blocks::<i32>(&[(4, 2), (1, 1)])?;
/// assert_eq!(matrix.select(&picked)?.to_vec()?, [4, 5, 1]);
/// # Ok::<(), streamwire::Error>(())
/// ```
#[derive(Clone)]
pub struct Layout {
    pub(crate) bytes: Range<usize>,
    pub(crate) shape: Option<Arc<Shape>>,
}

fn in_bytes(item: usize, elements: usize) -> u64 {
    (elements as u64).saturating_mul(item as u64)
}

pub(crate) fn strides_in_bytes(item: usize, strides: &[isize]) -> SmallVec<[isize; 6]> {
    strides.iter().map(|stride| stride.saturating_mul(item as isize)).collect()
}

impl Layout {
    fn new(placed: Result<Placed, Flaw>) -> Result<Self> {
        let Placed { bytes, shape } = placed.map_err(Error::invalid)?;
        Ok(Self { bytes: bytes.start as usize..bytes.end as usize, shape: shape.map(Arc::new) })
    }

    /// An array whose first element is at `first`, in row-major order. Strides may be negative, in any order, and for
    /// a source zero.
    pub fn strided<T>(first: usize, shape: &[usize], strides: &[isize]) -> Result<Self> {
        let item = size_of::<T>();
        Self::of_bytes(item, first.saturating_mul(item), shape, &strides_in_bytes(item, strides))
    }

    /// Like [`Self::strided`], for elements of `item` bytes each. `first` and the strides are in bytes too.
    pub fn of_bytes(item: usize, first: usize, shape: &[usize], strides: &[isize]) -> Result<Self> {
        if shape.len() != strides.len() {
            let (lens, steps) = (shape.len(), strides.len());
            return Err(Error::invalid(format_args!(
                "the shape has {lens} dimensions, and the strides {steps}"
            )));
        }
        let step = |(&len, &stride): (&usize, &isize)| (len as u64, stride as i64);
        let steps: SmallVec<[Step; 6]> = shape.iter().zip(strides).map(step).collect();
        Self::new(Placed::strided(item as u64, first as u64, &steps))
    }

    /// A box of a row-major array of this shape.
    pub fn subarray<T>(shape: &[usize], ranges: &[Range<usize>]) -> Result<Self> {
        let fits = |(range, &len): (&Range<usize>, &usize)| range.start <= range.end && range.end <= len;
        if shape.len() != ranges.len() || !ranges.iter().zip(shape).all(fits) {
            return Err(Error::invalid(format_args!("{ranges:?} is not within an array of shape {shape:?}")));
        }
        let strides = row_major(shape)?;
        let first =
            ranges.iter().zip(&strides).map(|(range, &stride)| range.start.saturating_mul(stride as usize));
        let lens: Vec<_> = ranges.iter().map(Range::len).collect();
        Self::strided::<T>(first.fold(0, usize::saturating_add), &lens, &strides)
    }

    /// Blocks, each given as `(start, len)`. Neighbours move as one.
    pub fn blocks<T>(blocks: &[(usize, usize)]) -> Result<Self> {
        Self::blocks_of(size_of::<T>(), blocks.iter().copied())
    }

    /// Like [`Self::blocks`], in elements of `item` bytes each.
    pub fn blocks_of(item: usize, blocks: impl ExactSizeIterator<Item = (usize, usize)>) -> Result<Self> {
        Self::new(Placed::blocks(blocks.map(|(start, len)| (in_bytes(item, start), in_bytes(item, len)))))
    }

    /// Blocks of `len` elements each, by their starts. It takes less time to make than [`Self::blocks`].
    pub fn indexed<T>(starts: &[usize], len: usize) -> Result<Self> {
        Self::indexed_of(size_of::<T>(), starts, len)
    }

    /// Like [`Self::indexed`], in elements of `item` bytes each.
    pub fn indexed_of(item: usize, starts: &[usize], len: usize) -> Result<Self> {
        if starts.len() > MAX_BLOCKS {
            return Self::new(Err(Flaw::TooManyBlocks));
        }
        let mut offsets = list_with_capacity(starts.len());
        offsets.extend(starts.iter().map(|&start| in_bytes(item, start)));
        Self::new(Placed::even(in_bytes(item, len), offsets))
    }

    /// How many bytes it selects.
    pub fn nbytes(&self) -> usize {
        self.shape.as_ref().map_or(self.bytes.len(), |shape| shape.size() as usize)
    }

    /// From the lowest byte that it selects to the end of the highest.
    pub fn bounds(&self) -> Range<usize> {
        self.bytes.clone()
    }

    /// Whether it is all of its bounds, in order.
    pub fn is_contiguous(&self) -> bool {
        self.shape.is_none()
    }
}

/// The indices that `bounds` mean in a list of `len`. They are not checked against it.
pub(crate) fn range_of(bounds: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    let start = match bounds.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    match bounds.end_bound() {
        Bound::Included(&last) => start..last.saturating_add(1),
        Bound::Excluded(&end) => start..end,
        Bound::Unbounded => start..len,
    }
}

/// The strides of a dense array, in elements.
pub(crate) fn row_major(shape: &[usize]) -> Result<Vec<isize>> {
    let mut strides = vec![0; shape.len()];
    let widen = |size: isize, (stride, &len): (&mut isize, &usize)| {
        *stride = size;
        size.checked_mul(len.try_into().ok()?)
    };
    strides.iter_mut().zip(shape).rev().try_fold(1, widen).ok_or_else(|| Error::invalid(Flaw::Overflows))?;
    Ok(strides)
}

impl std::fmt::Debug for Layout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Layout");
        fields.field("nbytes", &self.nbytes()).field("bounds", &self.bytes).finish_non_exhaustive()
    }
}
