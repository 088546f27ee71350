//! An array with a halo, and the boxes of it that travel.

use bytemuck::Pod;

use crate::buffer::Buffer;
use crate::buffer::layout::{Layout, row_major, strides_in_bytes};
use crate::error::{Error, Result};

/// An array in a [`Buffer`], for a [halo plan](crate::Comm::halo).
///
/// Its shape includes the halo. Its first dimensions go with the axes of the grid, and any others are taken whole.
#[derive(Clone, Debug)]
pub struct Field {
    bytes: Buffer<u8>,
    first: usize,
    /// Both have one more dimension, for the bytes of an element.
    shape: Vec<usize>,
    strides: Vec<isize>,
}

impl Field {
    /// A row-major array that fills the buffer.
    pub fn new<T: Pod>(buffer: &Buffer<T>, shape: &[usize]) -> Result<Self> {
        let (strides, len) = (row_major(shape)?, buffer.len());
        if shape.first().map_or(1, |&rows| rows * strides[0] as usize) != len {
            return Err(Error::invalid(format_args!(
                "a field of shape {shape:?}, halo included, does not fill a buffer of {len} elements"
            )));
        }
        Self::strided(buffer, 0, shape, &strides)
    }

    /// An array as in [`Layout::strided`]. No two of its elements may overlap.
    pub fn strided<T: Pod>(
        buffer: &Buffer<T>,
        first: usize,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        let item = size_of::<T>();
        let strides = strides_in_bytes(item, strides);
        Self::of_bytes(&buffer.as_bytes(), item, first.saturating_mul(item), shape, &strides)
    }

    /// Like [`Self::strided`], for elements of `item` bytes each. `first` and the strides are in bytes too.
    pub fn of_bytes(
        buffer: &Buffer<u8>,
        item: usize,
        first: usize,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        buffer.select(&Layout::of_bytes(item, first, shape, strides)?)?.view().allow(true)?;
        Ok(Self {
            bytes: buffer.clone(),
            first,
            shape: [shape, &[item]].concat(),
            strides: [strides, &[1]].concat(),
        })
    }

    /// Fails unless it has room for a halo of these widths, and for the layers that fill its neighbours'.
    pub(super) fn check(&self, widths: &[usize]) -> Result<()> {
        let (shape, axes) = (&self.shape[..self.shape.len() - 1], widths.len());
        if shape.len() < axes {
            return Err(Error::invalid(format_args!(
                "the grid has {axes} axes, which is more than a field of shape {shape:?} has"
            )));
        }
        let narrow = widths.iter().zip(shape).position(|(&width, &len)| width > len / 3);
        narrow.map_or(Ok(()), |axis| {
            let (width, interior) = (widths[axis], shape[axis].saturating_sub(widths[axis].saturating_mul(2)));
            Err(Error::invalid(format_args!(
                "along axis {axis}, the width {width} is larger than the interior of {interior} that it leaves \
                 of a field of shape {shape:?}"
            )))
        })
    }

    /// What goes to the neighbour in a direction, and where what comes from there goes. The widths are checked.
    pub(super) fn boxes(&self, direction: &[isize], widths: &[usize]) -> Result<[Buffer<u8>; 2]> {
        let select = |depth: usize| {
            let (mut first, mut shape) = (self.first, self.shape.clone());
            for (((step, &width), len), stride) in
                direction.iter().zip(widths).zip(&mut shape).zip(&self.strides)
            {
                let (start, taken) = match step {
                    -1 => (depth * width, width),
                    0 => (width, *len - 2 * width),
                    _ => (*len - (1 + depth) * width, width),
                };
                // Only an empty field's can wrap.
                (first, *len) = (first.wrapping_add_signed(stride.wrapping_mul(start as isize)), taken);
            }
            self.bytes.select(&Layout::strided::<u8>(first, &shape, &self.strides)?)
        };
        Ok([select(1)?, select(0)?])
    }
}
