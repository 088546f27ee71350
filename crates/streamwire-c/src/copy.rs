//! Copies within a rank.

use std::ffi::c_void;

use crate::argument::required;
use crate::comm::sw_comm_t;
use crate::error::{entry, sw_result_t};
use crate::place::Place;
use crate::stream::sw_stream_t;

/// Copies between any two kinds of memory, either of which may have a layout. They have the same number of bytes, and
/// share none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_copy(
    comm: Option<&sw_comm_t>,
    from: *const c_void,
    from_nbytes: usize,
    into: *mut c_void,
    into_nbytes: usize,
    stream: sw_stream_t,
) -> sw_result_t {
    entry("copy", || {
        let handle = required(comm, "comm")?;
        // SAFETY: the C contract.
        let (order, from, mut into) = unsafe {
            let from = Place::new(handle, from, from_nbytes, stream)?;
            (stream.order(comm)?, from, Place::new(handle, into, into_nbytes, stream)?)
        };
        match order.stream() {
            None => handle.comm.copy(from.send_buf(), into.recv_buf())?,
            Some(stream) => handle.comm.on(stream).copy(from.send_buf(), into.recv_buf())?,
        }
        from.recycle();
        into.recycle();
        Ok(())
    })
}
