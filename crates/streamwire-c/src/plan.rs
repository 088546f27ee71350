//! Makes halo plans.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use streamwire::{Border, Field, Layout, Stencil};

use crate::argument::{self, SW_ANY, SW_NULL, array, cleared, length, required};
use crate::comm::sw_comm_t;
use crate::error::{Error, Result, entry, sw_result_t};
use crate::exchange::{sw_recv_t, sw_send_t};
use crate::grid::sw_grid_t;
use crate::halo::sw_halo_t;
use crate::layout::{Anchored, byte_strides, check_item};
use crate::place::Held;
use crate::stream::sw_stream_t;

/// An array with a halo. Its first dimensions go with the axes of the grid, and any others are taken whole.
#[repr(C)]
pub struct sw_field_t {
    /// Its first element, halo included.
    pub data: *mut c_void,
    /// The size of an element.
    pub item: usize,
    /// How many dimensions it has.
    pub ndim: usize,
    /// Their lengths, halo included.
    pub shape: *const usize,
    /// As in sw_layout_strided, or NULL for a dense row-major array. No two elements may overlap.
    pub strides: *const isize,
}

/// What a rank exchanges with one neighbour, which all of its messages name as their peer. That may be this rank,
/// SW_NULL, or the peer of another border. Sends with one peer and tag meet its receives in order, and are as long.
#[repr(C)]
pub struct sw_border_t {
    pub sends: *const sw_send_t,
    pub send_count: usize,
    pub recvs: *const sw_recv_t,
    pub recv_count: usize,
}

/// Which neighbours on a grid a rank exchanges with.
pub type sw_stencil_t = c_int;

/// The two along each axis. The edges and corners of the halo stay as they are.
pub const SW_FACES: sw_stencil_t = 192;
/// Those across edges and corners too.
pub const SW_CORNERS: sw_stencil_t = 193;

/// What saturates is refused as an overflow.
fn row_major(shape: &[usize]) -> Vec<isize> {
    let size = |lens: &[usize]| lens.iter().copied().fold(1, usize::saturating_mul);
    (1..=shape.len()).map(|inner| size(&shape[inner..]).try_into().unwrap_or(isize::MAX)).collect()
}

/// # Safety
/// The C contract, until the plan and its graphs are gone.
unsafe fn field(handle: &sw_comm_t, field: &sw_field_t) -> Result<Field> {
    let &sw_field_t { data, item, ndim, shape, strides } = field;
    check_item(item)?;
    // SAFETY: the caller vouches for both arrays.
    let (shape, strides) = unsafe {
        let shape = array(shape, ndim, "a field's shape")?;
        (
            shape,
            if strides.is_null() { &row_major(shape) } else { array(strides, ndim, "a field's strides")? },
        )
    };
    let (strides, anchor) = byte_strides(item, shape, strides);
    let anchored = Anchored { layout: Layout::of_bytes(item, anchor, shape, &strides)?, anchor };
    // SAFETY: the caller vouches for the elements. The wrapper stays with the plan.
    let held = unsafe { Held::around(handle, data, &anchored, sw_stream_t::THREAD) }?;
    Ok(Field::of_bytes(&held.buffer, item, anchor, shape, &strides)?)
}

/// # Safety
/// The C contract, until the plan and its graphs are gone.
unsafe fn border(handle: &sw_comm_t, border: &sw_border_t) -> Result<Border> {
    let &sw_border_t { sends, send_count, recvs, recv_count } = border;
    // SAFETY: the caller vouches for both lists.
    let (sends, recvs) = unsafe { (array(sends, send_count, "sends")?, array(recvs, recv_count, "recvs")?) };
    let mut peers = sends.iter().map(|send| send.peer).chain(recvs.iter().map(|recv| recv.peer));
    let peer = peers.next().unwrap_or(SW_NULL);
    if let Some(other) = peers.find(|&other| other != peer) {
        return Err(Error::invalid(format_args!("a border has one peer, not both {peer} and {other}")));
    }
    if peer == SW_ANY || recvs.iter().any(|recv| recv.tag == i64::from(SW_ANY)) {
        return Err(Error::invalid("a border takes no wildcard"));
    }
    // SAFETY: the caller vouches for every buffer. The wrappers stay with the plan.
    let hold = |data, nbytes| unsafe { Held::new(handle, data, length(nbytes, peer), sw_stream_t::THREAD) };
    let mut border = Border::new(argument::destination(peer)?);
    for send in sends {
        border = border.send(&hold(send.data, send.nbytes)?.buffer, argument::tag(send.tag)?);
    }
    for recv in recvs {
        border = border.recv(&hold(recv.data, recv.nbytes)?.buffer, argument::tag(recv.tag)?);
    }
    Ok(border)
}

/// Plans the exchange that fills the outer layers of `count` fields from the neighbours on a grid. `widths` says how
/// many layers, along each axis. At an edge of the grid that does not wrap round, they stay as they are.
///
/// It does not wait for any peer. Ranks make the plans of one communicator in the same order. Of its arguments, only
/// the fields' data has to outlast the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_halo(
    comm: Option<&sw_comm_t>,
    fields: *const sw_field_t,
    count: usize,
    grid: Option<&sw_grid_t>,
    widths: *const usize,
    stencil: sw_stencil_t,
    halo: Option<&mut MaybeUninit<*mut sw_halo_t>>,
) -> sw_result_t {
    entry("halo", || {
        let (out, handle, grid) =
            (cleared(halo, "halo")?, required(comm, "comm")?, &required(grid, "grid")?.0);
        let stencil = match stencil {
            SW_FACES => Stencil::Faces,
            SW_CORNERS => Stencil::Corners,
            _ => {
                return Err(Error::invalid(format_args!("stencil is SW_FACES or SW_CORNERS, not {stencil}")));
            }
        };
        // SAFETY: the C contract.
        let (fields, widths) = unsafe {
            let fields = array(fields, count, "fields")?.iter().map(|one| field(handle, one));
            (fields.collect::<Result<Vec<_>>>()?, array(widths, grid.dims().len(), "widths")?)
        };
        *out = sw_halo_t::give(handle, handle.comm.halo(&fields, grid, widths, stencil)?, widths.len());
        Ok(())
    })
}

/// Like sw_halo, with a neighbour for each of `count` borders, in their order. No receive may overlap another message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_halo_of(
    comm: Option<&sw_comm_t>,
    borders: *const sw_border_t,
    count: usize,
    halo: Option<&mut MaybeUninit<*mut sw_halo_t>>,
) -> sw_result_t {
    entry("halo", || {
        let (out, handle) = (cleared(halo, "halo")?, required(comm, "comm")?);
        // SAFETY: the C contract.
        let borders: Result<Vec<_>> =
            unsafe { array(borders, count, "borders")?.iter().map(|one| border(handle, one)).collect() };
        *out = sw_halo_t::give(handle, handle.comm.halo_of(borders?)?, 0);
        Ok(())
    })
}
