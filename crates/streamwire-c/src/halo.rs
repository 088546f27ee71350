//! The halo plan's handle, and its rounds.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use streamwire::{Halo, Neighbour, Persistent};

use crate::argument::{SW_NULL, array, free_after, peer_number, required, write_array};
use crate::comm::sw_comm_t;
use crate::error::{Error, Result, entry, sw_result_t};
use crate::grid::widened;
use crate::stream::sw_stream_t;

/// Every neighbour of a halo plan.
pub const SW_ALL: c_int = -1000004;

/// An exchange with some neighbours that is set up once and runs in rounds. It is made of persistent requests, and
/// follows their rules. It lasts until sw_halo_free.
///
/// A call's `neighbour` is the index of one, SW_ALL, or SW_NULL for none. The round with one neighbour needs only that
/// rank's round for the same border.
pub struct sw_halo_t {
    halo: Halo,
    /// Those of its grid, or none.
    axes: usize,
    /// Has the plan's timeout, for its calls on streams.
    handle: sw_comm_t,
}

impl sw_halo_t {
    /// A handle for the program to own.
    pub(crate) fn give(handle: &sw_comm_t, halo: Halo, axes: usize) -> *mut Self {
        Box::into_raw(Box::new(Self { halo, axes, handle: handle.twin() }))
    }

    fn one(&self, index: c_int) -> Result<&Neighbour> {
        let all = self.halo.neighbours();
        let missing =
            || Error::invalid(format_args!("there is no neighbour {index}: the plan has {}", all.len()));
        usize::try_from(index).ok().and_then(|index| all.get(index)).ok_or_else(missing)
    }

    fn some(&self, neighbour: c_int) -> Result<&[Neighbour]> {
        match neighbour {
            SW_ALL => Ok(self.halo.neighbours()),
            SW_NULL => Ok(&[]),
            _ => self.one(neighbour).map(std::slice::from_ref),
        }
    }
}

/// Starts the requests that `pick` takes of some neighbours.
///
/// # Safety
/// The C contract.
unsafe fn start<'a, I: IntoIterator<Item = &'a Persistent>>(
    halo: Option<&'a sw_halo_t>,
    neighbour: c_int,
    stream: sw_stream_t,
    pick: fn(&'a Neighbour) -> I,
) -> Result<()> {
    let plan = required(halo, "halo")?;
    let some = plan.some(neighbour)?;
    let all = || some.iter().flat_map(pick);
    // SAFETY: the caller vouches for the stream.
    unsafe { plan.handle.call(stream, || streamwire::start_all(all()), |on| on.start_all(all())) }
}

/// Begins a round, now or when `stream` gets here, and never waits. Until its wait, what it sends may only be read,
/// and what it receives into may not be used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_halo_start(
    halo: Option<&sw_halo_t>,
    neighbour: c_int,
    stream: sw_stream_t,
) -> sw_result_t {
    // SAFETY: the C contract.
    entry("start", || unsafe { start(halo, neighbour, stream, |one| one) })
}

/// Half of sw_halo_start. Starting the receives early lets senders write straight to the halo.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_halo_start_recvs(
    halo: Option<&sw_halo_t>,
    neighbour: c_int,
    stream: sw_stream_t,
) -> sw_result_t {
    // SAFETY: the C contract.
    entry("start", || unsafe { start(halo, neighbour, stream, Neighbour::recvs) })
}

/// The other half of sw_halo_start, for when the data is ready.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_halo_start_sends(
    halo: Option<&sw_halo_t>,
    neighbour: c_int,
    stream: sw_stream_t,
) -> sw_result_t {
    // SAFETY: the C contract.
    entry("start", || unsafe { start(halo, neighbour, stream, Neighbour::sends) })
}

/// Holds the thread or stream until what has been started with these neighbours is over.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_halo_wait(
    halo: Option<&sw_halo_t>,
    neighbour: c_int,
    stream: sw_stream_t,
) -> sw_result_t {
    entry("wait", || {
        let plan = required(halo, "halo")?;
        let some = plan.some(neighbour)?;
        let all = || some.iter().flatten();
        // SAFETY: the C contract.
        unsafe { plan.handle.call(stream, || streamwire::wait_all(all()), |on| on.wait_all(all())) }
    })
}

/// Like a thread's sw_halo_wait, but never waits for a peer. `over` becomes 1 if the round has finished or failed.
/// Otherwise it becomes 0, and the round stays open.
#[unsafe(no_mangle)]
pub extern "C" fn sw_halo_test(
    halo: Option<&sw_halo_t>,
    neighbour: c_int,
    over: Option<&mut MaybeUninit<c_int>>,
) -> sw_result_t {
    entry("test", || {
        let (over, plan) = (required(over, "over")?.write(0), required(halo, "halo")?);
        let outcome = match neighbour {
            SW_ALL => plan.halo.test(),
            SW_NULL => Ok(true),
            _ => plan.one(neighbour)?.test(),
        };
        *over = (!matches!(outcome, Ok(false))).into();
        Ok(outcome.map(drop)?)
    })
}

/// How many neighbours a plan has, or 0 if it is NULL. On a grid they are in the row-major order of their directions,
/// without those that have no rank or no width.
#[unsafe(no_mangle)]
pub extern "C" fn sw_halo_neighbours(halo: Option<&sw_halo_t>) -> c_int {
    halo.map_or(0, |plan| plan.halo.neighbours().len() as c_int)
}

/// Gives the rank of one neighbour, and its direction: -1, 0 or 1 along each axis of the grid, if the plan has one.
/// Either output may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_halo_neighbour(
    halo: Option<&sw_halo_t>,
    neighbour: c_int,
    peer: Option<&mut MaybeUninit<c_int>>,
    direction: *mut c_int,
) -> sw_result_t {
    entry("halo_neighbour", || {
        let one = required(halo, "halo")?.one(neighbour)?;
        if let Some(out) = peer {
            out.write(peer_number(one.peer()));
        }
        let steps: Vec<_> = one.direction().iter().map(|&step| step as c_int).collect();
        // SAFETY: the C contract.
        if direction.is_null() { Ok(()) } else { unsafe { write_array(direction, &steps, "direction") } }
    })
}

/// Gives the index of the neighbour in a direction of the grid, or SW_NULL if the plan has none there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_halo_towards(
    halo: Option<&sw_halo_t>,
    direction: *const c_int,
    neighbour: Option<&mut MaybeUninit<c_int>>,
) -> sw_result_t {
    entry("halo_towards", || {
        let (out, plan) = (required(neighbour, "neighbour")?, required(halo, "halo")?);
        if plan.axes == 0 {
            return Err(Error::invalid("the plan has no grid, and so no directions"));
        }
        // SAFETY: the C contract.
        let direction = widened(unsafe { array(direction, plan.axes, "direction") }?);
        if direction.iter().any(|step| step.abs() > 1) {
            return Err(Error::invalid(format_args!(
                "a direction is made of -1, 0 and 1, not {direction:?}"
            )));
        }
        out.write(peer_number(plan.halo.neighbours().iter().position(|one| one.direction() == direction)));
        Ok(())
    })
}

/// Gives each later call on a plan `seconds`, in place of its communicator's timeout.
#[unsafe(no_mangle)]
pub extern "C" fn sw_halo_set_timeout(halo: Option<&mut sw_halo_t>, seconds: f64) -> sw_result_t {
    entry("halo_set_timeout", || {
        let plan = required(halo, "halo")?;
        plan.halo.set_timeout(plan.handle.set_timeout(seconds)?);
        Ok(())
    })
}

/// Frees a plan, which may be NULL, and sets it to NULL. Rounds that are queued finish first, and graphs keep it
/// working. A round that has been started and not waited for is an error, and the plan stays as it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_halo_free(halo: Option<&mut *mut sw_halo_t>) -> sw_result_t {
    // SAFETY: the C contract. The handle came from `give`.
    entry("halo_free", || unsafe { free_after(required(halo, "halo")?, |plan| Ok(plan.halo.free()?)) })
}
