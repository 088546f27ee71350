//! Layouts, and the lengths that stand for them.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::RwLock;
use streamwire::Layout;
use streamwire_proto::shape::{Flaw, MAX_BLOCKS};

use crate::argument::{array, cleared, free_after, required};
use crate::error::{Error, Result, entry, sw_result_t};

/// Which bytes a transfer moves, and in what order, counted from its pointer or its offset in a region. It belongs to
/// no communicator, and serves any number of calls and threads.
///
/// Constructors count in elements of `item` bytes, and read their arrays during the call. The two ends of a transfer
/// need agree only on its length. A layout that has a byte twice can only be a source.
pub struct sw_layout_t {
    pub(crate) anchored: Anchored,
    /// What `sw_select` gives.
    ticket: usize,
}

/// One block of sw_layout_blocks, in elements.
#[repr(C)]
pub struct sw_block_t {
    pub start: usize,
    pub len: usize,
}

/// A layout, with the offset in it at which the program's pointer stands.
#[derive(Clone)]
pub(crate) struct Anchored {
    pub layout: Layout,
    pub anchor: usize,
}

/// The top 16 bits of a ticket. No length has them, nor does a small negative number.
const MARK: usize = 0x5e1e << 48;

/// By their tickets, none of which is used twice, so that a stale or stray one is an error.
static LAYOUTS: RwLock<BTreeMap<usize, Anchored>> = RwLock::new(BTreeMap::new());

pub(crate) fn is_ticket(nbytes: usize) -> bool {
    nbytes >> 48 == MARK >> 48
}

pub(crate) fn redeem(ticket: usize) -> Result<Anchored> {
    let found = LAYOUTS.read().get(&ticket).cloned();
    found.ok_or_else(|| Error::invalid("the layout of sw_select is NULL, or has been freed"))
}

/// Strides in bytes, and how far they reach below the first element. What saturates is refused as an overflow.
pub(crate) fn byte_strides(item: usize, shape: &[usize], strides: &[isize]) -> (Vec<isize>, usize) {
    let item = item.try_into().unwrap_or(isize::MAX);
    let strides: Vec<_> = strides.iter().map(|stride| stride.saturating_mul(item)).collect();
    let reach = |(&len, &stride): (&usize, &isize)| (len - 1).saturating_mul(stride.min(0).unsigned_abs());
    let below = if shape.contains(&0) {
        0
    } else {
        shape.iter().zip(&strides).map(reach).fold(0, usize::saturating_add)
    };
    (strides, below)
}

pub(crate) fn check_item(item: usize) -> Result<()> {
    (item > 0).then_some(()).ok_or_else(|| Error::invalid("item is the size of an element, and cannot be 0"))
}

/// Gives the program the layout that `make` does, with its anchor.
fn give(
    item: usize,
    layout: Option<&mut MaybeUninit<*mut sw_layout_t>>,
    make: impl FnOnce() -> Result<(Layout, usize)>,
) -> Result<()> {
    static NEXT: AtomicUsize = AtomicUsize::new(MARK + 1);
    let out = cleared(layout, "layout")?;
    let (layout, anchor) = check_item(item).and_then(|()| make())?;
    let (anchored, ticket) = (Anchored { layout, anchor }, NEXT.fetch_add(1, Ordering::Relaxed));
    LAYOUTS.write().insert(ticket, anchored.clone());
    *out = Box::into_raw(Box::new(sw_layout_t { anchored, ticket }));
    Ok(())
}

/// An array of `ndim` dimensions, in row-major order, whose first element is at the pointer. Strides may be in any
/// order, zero for a source, and negative, which reaches below the pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_layout_strided(
    item: usize,
    ndim: usize,
    shape: *const usize,
    strides: *const isize,
    layout: Option<&mut MaybeUninit<*mut sw_layout_t>>,
) -> sw_result_t {
    let make = || {
        // SAFETY: the C contract.
        let (shape, strides) = unsafe { (array(shape, ndim, "shape")?, array(strides, ndim, "strides")?) };
        let (strides, below) = byte_strides(item, shape, strides);
        Ok((Layout::of_bytes(item, below, shape, &strides)?, below))
    };
    entry("layout", || give(item, layout, make))
}

/// A box of the row-major array of this shape that is at the pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_layout_subarray(
    item: usize,
    ndim: usize,
    shape: *const usize,
    starts: *const usize,
    lens: *const usize,
    layout: Option<&mut MaybeUninit<*mut sw_layout_t>>,
) -> sw_result_t {
    let make = || {
        // SAFETY: the C contract.
        let (shape, starts, lens) = unsafe {
            (array(shape, ndim, "shape")?, array(starts, ndim, "starts")?, array(lens, ndim, "lens")?)
        };
        let mut ranges: Vec<_> =
            starts.iter().zip(lens).map(|(&start, &len)| start..start.saturating_add(len)).collect();
        // First without the dimension of an element's bytes, so that an error is in the program's terms.
        Layout::subarray::<u8>(shape, &ranges)?;
        ranges.push(0..item);
        Ok((Layout::subarray::<u8>(&[shape, &[item]].concat(), &ranges)?, 0))
    };
    entry("layout", || give(item, layout, make))
}

/// Blocks of any lengths, in the order of the list. Neighbours move as one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_layout_blocks(
    item: usize,
    blocks: *const sw_block_t,
    count: usize,
    layout: Option<&mut MaybeUninit<*mut sw_layout_t>>,
) -> sw_result_t {
    let make = || {
        let in_bytes =
            |block: &sw_block_t| (block.start.saturating_mul(item), block.len.saturating_mul(item));
        // SAFETY: the C contract.
        let blocks: Vec<_> = unsafe { list(blocks, count, "blocks") }?.iter().map(in_bytes).collect();
        Ok((Layout::blocks::<u8>(&blocks)?, 0))
    };
    entry("layout", || give(item, layout, make))
}

/// Blocks of `len` elements each, by their starts. It takes less time to make than sw_layout_blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_layout_indexed(
    item: usize,
    starts: *const usize,
    count: usize,
    len: usize,
    layout: Option<&mut MaybeUninit<*mut sw_layout_t>>,
) -> sw_result_t {
    let make = || {
        // SAFETY: the C contract.
        let starts = unsafe { list(starts, count, "starts") }?;
        let starts: Vec<_> = starts.iter().map(|start| start.saturating_mul(item)).collect();
        Ok((Layout::indexed::<u8>(&starts, len.saturating_mul(item))?, 0))
    };
    entry("layout", || give(item, layout, make))
}

/// Refuses a list of too many blocks before it is read.
///
/// # Safety
/// As for [`array()`].
unsafe fn list<'a, T>(first: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count > MAX_BLOCKS {
        return Err(Error::invalid(Flaw::TooManyBlocks));
    }
    // SAFETY: the caller's promise is the same.
    unsafe { array(first, count, name) }
}

/// Stands in place of a buffer's `nbytes`, and makes the buffer the bytes that `layout` selects from its pointer, as in
/// sw_send(comm, matrix, sw_select(column), peer, tag, stream).
///
/// Every send, receive, put, get and copy takes it, but no collective. The pointer and all that is selected are in one
/// allocation. The value is no length, and lasts as long as the layout.
#[unsafe(no_mangle)]
pub extern "C" fn sw_select(layout: Option<&sw_layout_t>) -> usize {
    layout.map_or(MARK, |one| one.ticket)
}

/// How many bytes a layout selects, or 0 if it is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sw_layout_nbytes(layout: Option<&sw_layout_t>) -> usize {
    layout.map_or(0, |one| one.anchored.layout.nbytes())
}

/// Frees a layout, which may be NULL, and sets it to NULL. The transfers, requests and graphs that have it go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_layout_free(layout: Option<&mut *mut sw_layout_t>) -> sw_result_t {
    let forget = |one: &mut sw_layout_t| {
        LAYOUTS.write().remove(&one.ticket);
        Ok(())
    };
    // SAFETY: the C contract. The handle came from `give`.
    entry("layout_free", || unsafe { free_after(required(layout, "layout")?, forget) })
}
