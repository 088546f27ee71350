//! Copies by the GPU's copy engines, between memory of any shape.

use std::ops::Range;
use std::ptr::{null, null_mut};

use cudarc::driver::sys;
use streamwire_proto::shape::{Rect, rects};

use super::device::RawStream;
use crate::buffer::area::Area;
use crate::error::{Attempt, Result};

const LONGEST_PITCH: i64 = i32::MAX as i64;

/// Queues one driver call for each piece whose rows go forwards, and one for each row of any other.
///
/// # Safety
/// These positions are valid in both until the stream is past the copies.
pub(crate) unsafe fn copy(
    stream: RawStream,
    from: Area<'_>,
    to: Area<'_>,
    positions: Range<u64>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let queue = |rect| unsafe { copy_rect(stream, from.address, to.address, rect) };
    rects(from.shape, to.shape, positions).try_for_each(queue)
}

/// # Safety
/// As for [`copy`], with the addresses of offset zero.
pub(crate) unsafe fn copy_rect(stream: RawStream, from: usize, to: usize, rect: Rect) -> Result<()> {
    let addresses =
        |[read, written]: [u64; 2]| (read.wrapping_add(from as u64), written.wrapping_add(to as u64));
    if rect.height == 1
        || rect.pitches.iter().any(|pitch| !(rect.width as i64..=LONGEST_PITCH).contains(pitch))
    {
        // SAFETY: these are the rows that the caller vouches for.
        let queue = |(from, to)| unsafe { sys::cuMemcpyAsync(to, from, rect.width as usize, stream.0) };
        return rect.rows().map(addresses).try_for_each(|row| queue(row).to("queue a copy"));
    }
    let ((from, to), unified) = (addresses(rect.offsets), sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED);
    let copy = sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: unified,
        srcHost: null(),
        srcDevice: from,
        srcArray: null_mut(),
        srcPitch: rect.pitches[0] as usize,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: unified,
        dstHost: null_mut(),
        dstDevice: to,
        dstArray: null_mut(),
        dstPitch: rect.pitches[1] as usize,
        WidthInBytes: rect.width as usize,
        Height: rect.height as usize,
    };
    // SAFETY: it describes the same rows.
    unsafe { sys::cuMemcpy2DAsync_v2(&copy, stream.0) }.to("queue a strided copy")
}
