//! A communicator's ranks as a Cartesian grid.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use streamwire::{Grid, MAX_AXES};

use crate::argument::{array, cleared, free, natural, peer_number, required, write_array};
use crate::comm::sw_comm_t;
use crate::error::{Error, entry, sw_result_t};

/// The ranks of a communicator in row-major order, as in MPI_Cart_create. Each array that goes with it has an element
/// for each axis.
pub struct sw_grid_t(pub(crate) Grid);

/// The most axes that a grid has.
pub const SW_MAX_AXES: usize = 8;

const _: () = assert!(SW_MAX_AXES == MAX_AXES);

/// Arranges the ranks along axes whose lengths `dims` multiply to their number. Those that are 0 are chosen, as evenly
/// as can be and the longest first. An axis wraps round if `periodic` is not 0 for it, and none does if that is NULL.
/// It is a local call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_grid(
    comm: Option<&sw_comm_t>,
    axes: usize,
    dims: *const usize,
    periodic: *const c_int,
    grid: Option<&mut MaybeUninit<*mut sw_grid_t>>,
) -> sw_result_t {
    entry("grid", || {
        let (out, comm) = (cleared(grid, "grid")?, &required(comm, "comm")?.comm);
        if axes > MAX_AXES {
            return Err(Error::invalid(format_args!("a grid has 1 to {MAX_AXES} axes, not {axes}")));
        }
        let flags = if periodic.is_null() { 0 } else { axes };
        // SAFETY: the C contract.
        let (dims, flags) = unsafe { (array(dims, axes, "dims")?, array(periodic, flags, "periodic")?) };
        let periodic: Vec<_> = (0..axes).map(|axis| flags.get(axis).is_some_and(|&flag| flag != 0)).collect();
        *out = Box::into_raw(Box::new(sw_grid_t(comm.grid(dims, periodic)?)));
        Ok(())
    })
}

/// Gives the number of ranks along each axis.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_grid_dims(grid: Option<&sw_grid_t>, dims: *mut usize) -> sw_result_t {
    // SAFETY: the C contract.
    entry("grid_dims", || unsafe { write_array(dims, required(grid, "grid")?.0.dims(), "dims") })
}

/// Gives the place of a rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_grid_coords(
    grid: Option<&sw_grid_t>,
    rank: c_int,
    coords: *mut usize,
) -> sw_result_t {
    entry("grid_coords", || {
        let found = required(grid, "grid")?.0.coords_of(natural(rank, "rank")?);
        let found = found.ok_or_else(|| Error::invalid(format_args!("the grid has no rank {rank}")))?;
        // SAFETY: the C contract.
        unsafe { write_array(coords, &found, "coords") }
    })
}

/// Gives the rank that is `offset` away from this one, or SW_NULL past an edge that does not wrap round.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_grid_neighbour(
    grid: Option<&sw_grid_t>,
    offset: *const c_int,
    peer: Option<&mut MaybeUninit<c_int>>,
) -> sw_result_t {
    entry("grid_neighbour", || {
        let (out, grid) = (required(peer, "peer")?, &required(grid, "grid")?.0);
        // SAFETY: the C contract.
        let offset = unsafe { array(offset, grid.dims().len(), "offset") }?;
        out.write(peer_number(grid.neighbour(&widened(offset))?));
        Ok(())
    })
}

pub(crate) fn widened(steps: &[c_int]) -> Vec<isize> {
    steps.iter().map(|&step| step as isize).collect()
}

/// Frees a grid, which may be NULL, and sets it to NULL. Its halo plans do not need it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_grid_free(grid: Option<&mut *mut sw_grid_t>) -> sw_result_t {
    // SAFETY: the C contract. The handle came from `sw_grid`.
    entry("grid_free", || unsafe { free(required(grid, "grid")?) })
}
