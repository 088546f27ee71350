//! The request's handle, and the calls that make one.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use streamwire::{Request, StreamRequest};

use crate::argument::{self, array_mut, cleared, required};
use crate::comm::sw_comm_t;
use crate::error::{Error, Result, entry, sw_result_t};
use crate::place::Held;
use crate::stream::sw_stream_t;

/// The most handles that a thread keeps for its next requests.
const MAX_SPARE: usize = 1024;

/// A transfer that has been started. A call that sees it through, with or without an error, frees it and sets the
/// program's pointer to NULL. Those calls take a NULL request as one that is over.
pub struct sw_request_t {
    kind: Kind,
    /// Kept from other calls while the request is open.
    memory: Option<Held>,
}

#[derive(Default)]
pub(crate) enum Kind {
    /// The handle is spare, or a call has its transfer just now.
    #[default]
    Vacant,
    Thread(Request<'static>),
    Stream(StreamRequest),
}

thread_local! {
    #[allow(clippy::vec_box, reason = "the boxes are what is kept")]
    static SPARE: RefCell<Vec<Box<sw_request_t>>> = const { RefCell::new(Vec::new()) };
}

/// The program's pointer to a request.
#[repr(transparent)]
pub(crate) struct Slot(*mut sw_request_t);

impl Slot {
    /// # Safety
    /// The C contract.
    pub unsafe fn one<'a>(request: *mut *mut sw_request_t) -> Result<&'a mut Self> {
        // SAFETY: the caller vouches for the pointer, and a slot has the layout of what it points to.
        required(unsafe { request.cast::<Self>().as_mut() }, "request")
    }

    /// # Safety
    /// The C contract.
    pub unsafe fn many<'a>(requests: *mut *mut sw_request_t, count: usize) -> Result<&'a mut [Self]> {
        // SAFETY: as for `one`.
        unsafe { array_mut(requests.cast(), count, "requests") }
    }

    /// What the request is, unless it is null.
    pub fn kind(&mut self) -> Option<&mut Kind> {
        // SAFETY: whoever made the slot has vouched for the handle.
        unsafe { self.0.as_mut() }.map(|request| &mut request.kind)
    }

    /// Frees the request, whose transfer goes on unless it is over.
    fn free(&mut self) {
        let handle = std::mem::take(&mut self.0);
        if !handle.is_null() {
            // SAFETY: the handle came from `give`, and the program has just lost it.
            drop(unsafe { Box::from_raw(handle) });
        }
    }

    /// Frees the request once `end` has ended its transfer. `None` if it is null.
    pub fn end<T>(&mut self, end: impl FnOnce(Kind) -> Result<T>) -> Result<Option<T>> {
        let handle = std::mem::take(&mut self.0);
        if handle.is_null() {
            return Ok(None);
        }
        // SAFETY: the handle came from `give`, and the program has just lost it.
        let mut request = unsafe { Box::from_raw(handle) };
        let (memory, outcome) = (request.memory.take(), end(std::mem::take(&mut request.kind)));
        // A thread that is exiting needs no spares.
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if spare.len() < MAX_SPARE {
                spare.push(request);
            }
        });
        memory.filter(|_| outcome.is_ok()).into_iter().for_each(Held::recycle);
        outcome.map(Some)
    }
}

/// A handle for the program to own.
fn give(kind: Kind, memory: Held) -> *mut sw_request_t {
    let request = sw_request_t { kind, memory: Some(memory) };
    Box::into_raw(match SPARE.try_with(|spare| spare.borrow_mut().pop()) {
        Ok(Some(mut spare)) => {
            *spare = request;
            spare
        }
        _ => Box::new(request),
    })
}

/// Starts a send, now or when `stream` gets here. The stream goes on beside it until sw_wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_isend(
    comm: Option<&sw_comm_t>,
    data: *const c_void,
    nbytes: usize,
    peer: c_int,
    tag: i64,
    stream: sw_stream_t,
    request: Option<&mut MaybeUninit<*mut sw_request_t>>,
) -> sw_result_t {
    entry("isend", || {
        let (out, handle) = (cleared(request, "request")?, required(comm, "comm")?);
        let (to, tag) = (argument::destination(peer)?, argument::tag(tag)?);
        let nbytes = argument::length(nbytes, peer);
        // SAFETY: the C contract.
        let (order, held) = unsafe { (stream.order(comm)?, Held::new(handle, data, nbytes, stream)?) };
        let kind = match order.stream() {
            None => Kind::Thread(handle.comm.isend(&held.buffer, to, tag)?),
            Some(stream) => Kind::Stream(handle.comm.on(stream).isend(&held.buffer, to, tag)?),
        };
        *out = give(kind, held);
        Ok(())
    })
}

/// Starts a receive, now or when `stream` gets here. The stream goes on beside it until sw_wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_irecv(
    comm: Option<&sw_comm_t>,
    data: *mut c_void,
    nbytes: usize,
    peer: c_int,
    tag: i64,
    stream: sw_stream_t,
    request: Option<&mut MaybeUninit<*mut sw_request_t>>,
) -> sw_result_t {
    entry("irecv", || {
        let (out, handle) = (cleared(request, "request")?, required(comm, "comm")?);
        let (from, tag) = (argument::source(peer)?, argument::tag_filter(tag)?);
        let nbytes = argument::length(nbytes, peer);
        // SAFETY: the C contract.
        let (order, held) = unsafe { (stream.order(comm)?, Held::new(handle, data, nbytes, stream)?) };
        let kind = match order.stream() {
            None => Kind::Thread(handle.comm.irecv(&held.buffer, from, tag)?),
            Some(stream) => Kind::Stream(handle.comm.on(stream).irecv(&held.buffer, from, tag)?),
        };
        *out = give(kind, held);
        Ok(())
    })
}

/// Gives a transfer `seconds` from now, in place of its call's timeout.
#[unsafe(no_mangle)]
pub extern "C" fn sw_request_set_timeout(request: Option<&mut sw_request_t>, seconds: f64) -> sw_result_t {
    entry("request_set_timeout", || {
        let (kind, timeout) = (&mut required(request, "request")?.kind, argument::timeout(seconds)?);
        *kind = match std::mem::take(kind) {
            Kind::Vacant => return Err(vacant()),
            Kind::Thread(request) => Kind::Thread(request.with_timeout(timeout)),
            Kind::Stream(request) => Kind::Stream(request.with_timeout(timeout)),
        };
        Ok(())
    })
}

/// Takes a transfer back if it is not matched yet, and sets `cancelled` to whether it has. Then no data moves, the other
/// ranks see nothing of it, and the request is freed and set to NULL. Otherwise it has to be waited for as usual. A send
/// that is complete without its receiver, as one to another host always is, cannot be taken back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_cancel(
    request: *mut *mut sw_request_t,
    cancelled: Option<&mut MaybeUninit<c_int>>,
) -> sw_result_t {
    entry("cancel", || {
        let out = required(cancelled, "cancelled")?.write(0);
        // SAFETY: the C contract.
        let slot = unsafe { Slot::one(request) }?;
        let is_cancelled = match slot.kind() {
            None => false,
            Some(Kind::Vacant) => return Err(vacant()),
            Some(Kind::Thread(request)) => request.cancel(),
            Some(Kind::Stream(request)) => request.cancel(),
        };
        *out = is_cancelled.into();
        if is_cancelled {
            slot.free();
        }
        Ok(())
    })
}

/// Frees a request without blocking. A stream is made to wait for its transfer. A thread's receive that has no message
/// yet is withdrawn, and its other transfers finish in the background, for which their buffers must stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_request_free(request: *mut *mut sw_request_t) -> sw_result_t {
    // SAFETY: the C contract.
    entry("request_free", || unsafe { Slot::one(request) }.map(Slot::free))
}

pub(crate) fn vacant() -> Error {
    Error::invalid("the request has been freed")
}
