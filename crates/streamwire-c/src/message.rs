//! The blocking calls with one message, probes, and the barrier.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use crate::argument::{self, cleared, required};
use crate::comm::sw_comm_t;
use crate::error::{Result, entry, sw_result_t};
use crate::place::Place;
use crate::receipt::{Outcome, sw_receipt_t};
use crate::status::{self, sw_status_t};
use crate::stream::sw_stream_t;

/// Sends a message. The data may be overwritten once the call returns or, on a stream, by work that is queued after it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_send(
    comm: Option<&sw_comm_t>,
    data: *const c_void,
    nbytes: usize,
    peer: c_int,
    tag: i64,
    stream: sw_stream_t,
) -> sw_result_t {
    entry("send", || {
        let (handle, to, tag) = (required(comm, "comm")?, argument::destination(peer)?, argument::tag(tag)?);
        let nbytes = argument::length(nbytes, peer);
        // SAFETY: the C contract.
        let (order, place) = unsafe { (stream.order(comm)?, Place::new(handle, data, nbytes, stream)?) };
        match order.stream() {
            None => handle.comm.send(place.send_buf(), to, tag)?,
            Some(stream) => handle.comm.on(stream).send(place.send_buf(), to, tag)?,
        }
        place.recycle();
        Ok(())
    })
}

/// # Safety
/// The C contract.
#[inline]
unsafe fn receive(
    comm: Option<&sw_comm_t>,
    data: *mut c_void,
    nbytes: usize,
    peer: c_int,
    tag: i64,
    stream: sw_stream_t,
) -> Result<Outcome> {
    let (handle, from, tag) = (required(comm, "comm")?, argument::source(peer)?, argument::tag_filter(tag)?);
    let nbytes = argument::length(nbytes, peer);
    // SAFETY: the caller vouches for the stream and the buffer.
    let (order, mut place) = unsafe { (stream.order(comm)?, Place::new(handle, data, nbytes, stream)?) };
    let outcome = match order.stream() {
        None => Outcome::Over(Some(handle.comm.recv(place.recv_buf(), from, tag)?)),
        Some(stream) => Outcome::Queued(handle.comm.on(stream).recv(place.recv_buf(), from, tag)?),
    };
    place.recycle();
    Ok(outcome)
}

/// Receives a message of up to `nbytes`. On a stream, work that is queued after it sees the message, and a `status`
/// that is not NULL makes the thread wait for the sender's call, though not for either stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_recv(
    comm: Option<&sw_comm_t>,
    data: *mut c_void,
    nbytes: usize,
    peer: c_int,
    tag: i64,
    stream: sw_stream_t,
    status: Option<&mut MaybeUninit<sw_status_t>>,
) -> sw_result_t {
    // SAFETY: the C contract.
    entry("recv", || unsafe { receive(comm, data, nbytes, peer, tag, stream) }?.report(status))
}

/// Like sw_recv, but gives a receipt, to ask for the status later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_recv_with_receipt(
    comm: Option<&sw_comm_t>,
    data: *mut c_void,
    nbytes: usize,
    peer: c_int,
    tag: i64,
    stream: sw_stream_t,
    receipt: Option<&mut MaybeUninit<*mut sw_receipt_t>>,
) -> sw_result_t {
    entry("recv", || {
        let out = cleared(receipt, "receipt")?;
        // SAFETY: the C contract.
        *out = unsafe { receive(comm, data, nbytes, peer, tag, stream) }?.give();
        Ok(())
    })
}

/// Waits for a message that a receive with these arguments would take, and describes it. A stream-ordered send is seen
/// as soon as it is called.
#[unsafe(no_mangle)]
pub extern "C" fn sw_probe(
    comm: Option<&sw_comm_t>,
    peer: c_int,
    tag: i64,
    status: Option<&mut MaybeUninit<sw_status_t>>,
) -> sw_result_t {
    entry("probe", || {
        let message =
            required(comm, "comm")?.comm.probe(argument::source(peer)?, argument::tag_filter(tag)?)?;
        status::report(status, message);
        Ok(())
    })
}

/// Like sw_probe, but never waits. `found` becomes 1 if there is such a message, and otherwise 0.
#[unsafe(no_mangle)]
pub extern "C" fn sw_try_probe(
    comm: Option<&sw_comm_t>,
    peer: c_int,
    tag: i64,
    found: Option<&mut MaybeUninit<c_int>>,
    status: Option<&mut MaybeUninit<sw_status_t>>,
) -> sw_result_t {
    entry("probe", || {
        let (found, comm) = (required(found, "found")?.write(0), &required(comm, "comm")?.comm);
        let message = comm.try_probe(argument::source(peer)?, argument::tag_filter(tag)?)?;
        *found = message.is_some().into();
        status::report(status, message);
        Ok(())
    })
}

/// Holds the thread or stream until every rank's thread or stream has reached its own barrier.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_barrier(comm: Option<&sw_comm_t>, stream: sw_stream_t) -> sw_result_t {
    entry("barrier", || {
        let handle = required(comm, "comm")?;
        // SAFETY: the C contract.
        unsafe { handle.call(stream, || handle.comm.barrier(), |on| on.barrier()) }
    })
}
