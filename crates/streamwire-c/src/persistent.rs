//! The persistent request's handle, and the calls that make, describe and free one.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use streamwire::{Buffer, Comm, Persistent};

use crate::argument::{self, cleared, free_after, required};
use crate::comm::sw_comm_t;
use crate::error::{Result, entry, sw_result_t};
use crate::place::Held;
use crate::status::{self, sw_status_t};
use crate::stream::sw_stream_t;

/// One end of a transfer that is matched once and then runs in rounds, each from a start to a wait. It lasts until
/// sw_persistent_free. Any number of threads may use it at once, except to free it or set its timeout, and one round
/// may mix threads and streams. A failure, a timeout included, is final at both ends.
pub struct sw_persistent_t {
    pub(crate) request: Persistent,
    /// Has the request's timeout, for its calls on streams.
    pub(crate) handle: sw_comm_t,
}

/// # Safety
/// The C contract, until the request and its graphs are gone.
unsafe fn init(
    comm: Option<&sw_comm_t>,
    (data, nbytes): (*const c_void, usize),
    request: Option<&mut MaybeUninit<*mut sw_persistent_t>>,
    make: impl FnOnce(&Comm, &Buffer<u8>) -> Result<Persistent>,
) -> Result<()> {
    let (out, handle) = (cleared(request, "request")?, required(comm, "comm")?);
    // SAFETY: the caller vouches for the bytes. The wrapper stays with the request, whatever streams that is used on.
    let held = unsafe { Held::new(handle, data, nbytes, sw_stream_t::THREAD) }?;
    let request = make(&handle.comm, &held.buffer)?;
    *out = Box::into_raw(Box::new(sw_persistent_t { request, handle: handle.twin() }));
    Ok(())
}

/// Kernels find their partitions through the device handle, so a request with the null peer keeps any buffer it gets.
fn partitioned(data: *const c_void, nbytes: usize, peer: c_int) -> (*const c_void, usize) {
    (data, if data.is_null() { argument::length(nbytes, peer) } else { nbytes })
}

/// Sets up a send of the whole buffer at each start, without waiting for the peer. It matches the peer's persistent
/// receive of the same tag and length, in the order in which the two ranks make them, and never a plain one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_send_init(
    comm: Option<&sw_comm_t>,
    data: *const c_void,
    nbytes: usize,
    peer: c_int,
    tag: i64,
    request: Option<&mut MaybeUninit<*mut sw_persistent_t>>,
) -> sw_result_t {
    entry("send_init", || {
        let make = |comm: &Comm, data: &_| {
            Ok(comm.send_init(data, argument::destination(peer)?, argument::tag(tag)?)?)
        };
        // SAFETY: the C contract.
        unsafe { init(comm, (data, argument::length(nbytes, peer)), request, make) }
    })
}

/// Sets up the receive for a sw_send_init. SW_ANY is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_recv_init(
    comm: Option<&sw_comm_t>,
    data: *mut c_void,
    nbytes: usize,
    peer: c_int,
    tag: i64,
    request: Option<&mut MaybeUninit<*mut sw_persistent_t>>,
) -> sw_result_t {
    entry("recv_init", || {
        let make = |comm: &Comm, into: &_| {
            Ok(comm.recv_init(into, argument::source(peer)?, argument::tag_filter(tag)?)?)
        };
        // SAFETY: the C contract.
        unsafe { init(comm, (data, argument::length(nbytes, peer)), request, make) }
    })
}

/// Like sw_send_init, with the `nbytes` cut into equal partitions that each travel when sw_pready marks them. With
/// SW_NULL for a peer, `data` is still a buffer, or else NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_psend_init(
    comm: Option<&sw_comm_t>,
    data: *const c_void,
    nbytes: usize,
    partitions: usize,
    peer: c_int,
    tag: i64,
    request: Option<&mut MaybeUninit<*mut sw_persistent_t>>,
) -> sw_result_t {
    entry("psend_init", || {
        let make = |comm: &Comm, data: &_| {
            Ok(comm.psend_init(data, partitions, argument::destination(peer)?, argument::tag(tag)?)?)
        };
        // SAFETY: the C contract.
        unsafe { init(comm, partitioned(data, nbytes, peer), request, make) }
    })
}

/// Sets up the receive for a sw_psend_init. Each partition may be used once sw_parrived says so, and their number need
/// not be the sender's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_precv_init(
    comm: Option<&sw_comm_t>,
    data: *mut c_void,
    nbytes: usize,
    partitions: usize,
    peer: c_int,
    tag: i64,
    request: Option<&mut MaybeUninit<*mut sw_persistent_t>>,
) -> sw_result_t {
    entry("precv_init", || {
        let make = |comm: &Comm, into: &_| {
            Ok(comm.precv_init(into, partitions, argument::source(peer)?, argument::tag_filter(tag)?)?)
        };
        // SAFETY: the C contract.
        unsafe { init(comm, partitioned(data, nbytes, peer), request, make) }
    })
}

/// Gives a request's source, tag and length, and the path of its last round that has finished. It never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn sw_persistent_status(
    request: Option<&sw_persistent_t>,
    status: Option<&mut MaybeUninit<sw_status_t>>,
) -> sw_result_t {
    entry("persistent_status", || {
        status::report(status, required(request, "request")?.request.status()?);
        Ok(())
    })
}

/// How many partitions this end has: 1 if it is not partitioned, and 0 if `request` is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sw_persistent_partitions(request: Option<&sw_persistent_t>) -> usize {
    request.map_or(0, |one| one.request.partitions())
}

/// 1 if a start has been called and its wait has not, and otherwise 0.
#[unsafe(no_mangle)]
pub extern "C" fn sw_persistent_is_active(request: Option<&sw_persistent_t>) -> c_int {
    request.is_some_and(|one| one.request.is_active()).into()
}

/// Gives each later call on a request `seconds`, in place of its communicator's timeout. A call on several requests
/// has the shortest of their timeouts from a thread, and the first one's on a stream.
#[unsafe(no_mangle)]
pub extern "C" fn sw_persistent_set_timeout(
    request: Option<&mut sw_persistent_t>,
    seconds: f64,
) -> sw_result_t {
    entry("persistent_set_timeout", || {
        let one = required(request, "request")?;
        one.request.set_timeout(one.handle.set_timeout(seconds)?);
        Ok(())
    })
}

/// Frees a request, which may be NULL, and sets it to NULL. Rounds that are queued finish first, and graphs keep it
/// working. An active request that has not failed is an error, and stays as it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_persistent_free(request: Option<&mut *mut sw_persistent_t>) -> sw_result_t {
    // SAFETY: the C contract. The handle came from `init`.
    entry("persistent_free", || unsafe {
        free_after(required(request, "request")?, |one| Ok(one.request.free()?))
    })
}
