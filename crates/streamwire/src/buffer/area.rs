//! Copies on a CPU, between memory of any shape.

use std::ops::Range;

use streamwire_proto::shape::{Rect, Shape, rects};

/// Where a message is.
#[derive(Clone, Copy)]
pub(crate) struct Area<'a> {
    /// That of offset zero.
    pub address: usize,
    pub shape: Option<&'a Shape>,
}

impl Area<'_> {
    pub fn plain(address: usize) -> Self {
        Self { address, shape: None }
    }

    /// Contiguous memory that holds a message from `position` on.
    pub fn holding(position: u64, address: usize) -> Self {
        Self::plain(address.wrapping_sub(position as usize))
    }

    pub fn at(&self, offset: u64) -> usize {
        self.address.wrapping_add(offset as usize)
    }

    /// Some of its bytes, in order.
    ///
    /// # Safety
    /// They are valid for reading.
    pub unsafe fn gather(self, positions: Range<u64>) -> Vec<u8> {
        let mut bytes = vec![0; (positions.end - positions.start) as usize];
        // SAFETY: the vector has room for them. The rest is the caller's promise.
        unsafe { copy(self, Area::holding(positions.start, bytes.as_mut_ptr() as usize), positions) };
        bytes
    }
}

/// # Safety
/// These positions are valid in both, in host memory, and nothing else uses them in a conflicting way.
pub(crate) unsafe fn copy(from: Area<'_>, to: Area<'_>, positions: Range<u64>) {
    for rect in rects(from.shape, to.shape, positions) {
        // SAFETY: the caller's promise.
        unsafe { copy_rect(from.address, to.address, rect) };
    }
}

/// # Safety
/// As for [`copy`], with the addresses of offset zero.
pub(crate) unsafe fn copy_rect(from: usize, to: usize, rect: Rect) {
    // A width that is known here makes each row one instruction.
    let copy_rows = match rect.width {
        1 => copy_rows::<1>,
        2 => copy_rows::<2>,
        4 => copy_rows::<4>,
        8 => copy_rows::<8>,
        16 => copy_rows::<16>,
        _ => copy_rows::<0>,
    };
    // SAFETY: the caller's promise.
    unsafe { copy_rows(from, to, rect) }
}

unsafe fn copy_rows<const WIDTH: usize>(from: usize, to: usize, rect: Rect) {
    let width = if WIDTH == 0 { rect.width as usize } else { WIDTH };
    for [read, written] in rect.rows() {
        let (from, to) = (from.wrapping_add(read as usize), to.wrapping_add(written as usize));
        // SAFETY: it is a row of the rectangle that the caller vouches for.
        unsafe { std::ptr::copy(from as *const u8, to as *mut u8, width) };
    }
}
