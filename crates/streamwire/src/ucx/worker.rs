//! A UCX worker, which one thread uses at a time. Nothing here blocks.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::os::fd::RawFd;
use std::ptr::{NonNull, null_mut};
use std::rc::Rc;
use std::sync::Arc;

use streamwire_sys::ucx as sys;

use super::context::{Context, Registration};
use super::library::Ucx;
use crate::error::Result;

/// The one kind of active message.
const MESSAGE: u32 = 0;

/// Memory that UCX reads or writes.
#[derive(Clone, Default)]
pub(crate) struct Extent {
    pub address: usize,
    pub len: usize,
    /// For device memory.
    pub registration: Option<Arc<Registration>>,
}

impl Extent {
    pub fn on_host(address: usize, len: usize) -> Self {
        Self { address, len, registration: None }
    }

    pub fn part(&self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len);
        Self { address: self.address + offset, len, registration: self.registration.clone() }
    }

    /// UCX is told the kind of memory, because its own guess costs a search and can be wrong.
    fn request(&self, flags: u32) -> sys::ucp_request_param_t {
        let (memory_type, registered, memh) = match &self.registration {
            Some(registration) => {
                (sys::UCS_MEMORY_TYPE_CUDA, sys::UCP_OP_ATTR_FIELD_MEMH, registration.handle as _)
            }
            None => (sys::UCS_MEMORY_TYPE_HOST, 0, null_mut()),
        };
        let op_attr_mask = sys::UCP_OP_ATTR_FIELD_FLAGS | sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE | registered;
        sys::ucp_request_param_t { op_attr_mask, flags, memory_type, memh, ..Default::default() }
    }
}

/// What follows a message's header.
pub(crate) enum Arrival<'a> {
    Bytes(&'a [u8]),
    Offer(Offer),
}

/// Bytes that wait at their sender until they are [fetched](Worker::fetch). Dropping it declines them.
pub(crate) struct Offer {
    pub len: usize,
    descriptor: Option<NonNull<c_void>>,
    mailbox: Rc<Mailbox>,
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.mailbox.declined.borrow_mut().extend(self.descriptor);
    }
}

/// A send or a fetch. One that is dropped goes on.
pub(crate) struct Request {
    ucx: &'static Ucx,
    /// A status, or else a pointer.
    handle: sys::ucs_status_ptr_t,
}

impl Request {
    fn status_at_once(&self) -> Option<sys::ucs_status_t> {
        (sys::UCS_ERR_LAST as isize..=0)
            .contains(&(self.handle as isize))
            .then_some(self.handle as isize as _)
    }

    /// `None` while UCX uses its memory.
    pub fn outcome(&self) -> Option<Result<(), String>> {
        // SAFETY: it is a request that has not been freed.
        let ask = || unsafe { self.ucx.api.ucp_request_check_status(self.handle) };
        match self.status_at_once().unwrap_or_else(ask) {
            sys::UCS_INPROGRESS => None,
            sys::UCS_OK => Some(Ok(())),
            status => Some(Err(self.ucx.describe(status))),
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if self.status_at_once().is_none() {
            // SAFETY: it is a request of a worker that its owner drops later.
            unsafe { self.ucx.api.ucp_request_free(self.handle) };
        }
    }
}

/// An endpoint of UCX's. It has to be [closed](Worker::close).
#[derive(PartialEq, Eq)]
pub(crate) struct Connection(sys::ucp_ep_h);

type Handler<'a> = &'a mut dyn FnMut(&[u8], Arrival<'_>);

/// What UCX's callbacks reach.
#[derive(Default)]
struct Mailbox {
    /// Points to a [`Handler`] during [`Worker::progress`].
    handler: Cell<Option<NonNull<c_void>>>,
    broken: RefCell<Vec<(sys::ucp_ep_h, sys::ucs_status_t)>>,
    declined: RefCell<Vec<NonNull<c_void>>>,
}

/// Its requests and offers must not outlive it, and stay on the thread that is using it.
pub(crate) struct Worker {
    handle: sys::ucp_worker_h,
    mailbox: Rc<Mailbox>,
    context: Arc<Context>,
}

impl Worker {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let params = sys::ucp_worker_params_t {
            field_mask: sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: sys::UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let (ucx, mut handle) = (context.ucx, null_mut());
        // SAFETY: the context is live, and the pointers are to locals.
        let status = unsafe { ucx.api.ucp_worker_create(context.handle, &params, &mut handle) };
        ucx.check(status, "open its devices")?;
        let worker = Self { handle, mailbox: Rc::default(), context: Arc::clone(context) };
        let params = sys::ucp_am_handler_param_t {
            field_mask: (sys::UCP_AM_HANDLER_PARAM_FIELD_ID
                | sys::UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                | sys::UCP_AM_HANDLER_PARAM_FIELD_CB
                | sys::UCP_AM_HANDLER_PARAM_FIELD_ARG)
                .into(),
            id: MESSAGE,
            flags: sys::UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(on_message),
            arg: Rc::as_ptr(&worker.mailbox) as _,
        };
        // SAFETY: the mailbox outlives the worker's handle.
        ucx.check(unsafe { ucx.api.ucp_worker_set_am_recv_handler(handle, &params) }, "take messages")?;
        Ok(worker)
    }

    fn api(&self) -> &'static sys::Ucp {
        &self.context.ucx.api
    }

    fn request(&self, handle: sys::ucs_status_ptr_t) -> Request {
        Request { ucx: self.context.ucx, handle }
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        let (mut address, mut len) = (null_mut(), 0);
        // SAFETY: the pointers are to locals, and after a success UCX lends that many bytes until they are released.
        unsafe {
            let status = self.api().ucp_worker_get_address(self.handle, &mut address, &mut len);
            self.context.ucx.check(status, "tell its address")?;
            let bytes = std::slice::from_raw_parts(address.cast::<u8>(), len).to_vec();
            self.api().ucp_worker_release_address(self.handle, address);
            Ok(bytes)
        }
    }

    /// The descriptor that becomes readable when there is news for a worker that is [armed](Self::arm).
    pub fn descriptor(&self) -> Result<RawFd> {
        let mut fd = -1;
        // SAFETY: the pointer is to a local.
        let status = unsafe { self.api().ucp_worker_get_efd(self.handle, &mut fd) };
        self.context.ucx.check(status, "wake a thread").map(|()| fd)
    }

    /// `false` means that there is news already.
    pub fn arm(&mut self) -> bool {
        // SAFETY: the worker is live, and no other thread is using it.
        unsafe { self.api().ucp_worker_arm(self.handle) != sys::UCS_ERR_BUSY }
    }

    /// # Safety
    /// `address` is what [`Self::address`] gave another worker.
    pub unsafe fn connect(&mut self, address: &[u8]) -> Result<Connection, String> {
        let params = sys::ucp_ep_params_t {
            field_mask: (sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER)
                .into(),
            address: address.as_ptr().cast(),
            err_mode: sys::UCP_ERR_HANDLING_MODE_PEER,
            err_handler: sys::ucp_err_handler { cb: Some(on_error), arg: Rc::as_ptr(&self.mailbox) as _ },
            ..Default::default()
        };
        let mut handle = null_mut();
        // SAFETY: the caller vouches for the address, and the mailbox outlives the worker's handle.
        match unsafe { self.api().ucp_ep_create(self.handle, &params, &mut handle) } {
            sys::UCS_OK => Ok(Connection(handle)),
            status => Err(self.context.ucx.describe(status)),
        }
    }

    /// Fails what is under way on a connection.
    pub fn close(&mut self, connection: Connection) -> Request {
        let params = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS,
            flags: sys::UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        self.mailbox.broken.borrow_mut().retain(|&(handle, _)| handle != connection.0);
        // SAFETY: the connection is this worker's, and is given up.
        self.request(unsafe { self.api().ucp_ep_close_nbx(connection.0, &params) })
    }

    /// With `offered`, the bytes stay here until the receiver fetches them.
    ///
    /// # Safety
    /// `header` and `bytes` stay valid and unchanged until the request has an outcome.
    pub unsafe fn send(&mut self, to: &Connection, header: &[u8], bytes: &Extent, offered: bool) -> Request {
        let params =
            bytes.request(if offered { sys::UCP_AM_SEND_FLAG_RNDV } else { sys::UCP_AM_SEND_FLAG_EAGER });
        let (header, header_len) = (header.as_ptr().cast(), header.len());
        // SAFETY: the caller's promise.
        self.request(unsafe {
            self.api().ucp_am_send_nbx(
                to.0,
                MESSAGE,
                header,
                header_len,
                bytes.address as _,
                bytes.len,
                &params,
            )
        })
    }

    /// Sends bytes of host memory if UCX is through with them at once, and says whether it was.
    pub fn send_at_once(&mut self, to: &Connection, header: &[u8], bytes: &[u8]) -> bool {
        let mut params = Extent::default().request(sys::UCP_AM_SEND_FLAG_EAGER);
        params.op_attr_mask |= sys::UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
        let [header_at, bytes_at] = [header, bytes].map(|part| part.as_ptr().cast());
        // SAFETY: with that flag UCX keeps neither pointer, and returns a status.
        unsafe {
            self.api().ucp_am_send_nbx(to.0, MESSAGE, header_at, header.len(), bytes_at, bytes.len(), &params)
        }
        .is_null()
    }

    /// # Safety
    /// `into` is valid for writing until the request has an outcome.
    pub unsafe fn fetch(&mut self, mut offer: Offer, into: &Extent) -> Request {
        assert_eq!(offer.len, into.len);
        let descriptor = offer.descriptor.take().map_or(null_mut(), NonNull::as_ptr);
        // SAFETY: the caller's promise. The descriptor is used once.
        self.request(unsafe {
            self.api().ucp_am_recv_data_nbx(
                self.handle,
                descriptor,
                into.address as _,
                into.len,
                &into.request(0),
            )
        })
    }

    /// Hands each message that has come to `handler`, with its header. Says whether anything happened.
    pub fn progress(&mut self, mut handler: Handler<'_>) -> bool {
        self.mailbox.handler.set(Some(NonNull::from(&mut handler).cast()));
        // SAFETY: the worker is live, and no other thread is using it.
        let events = unsafe { self.api().ucp_worker_progress(self.handle) };
        self.mailbox.handler.set(None);
        self.release_declined();
        events > 0
    }

    fn release_declined(&mut self) {
        for descriptor in self.mailbox.declined.take() {
            // SAFETY: the descriptor is this worker's, and is used once.
            unsafe { self.api().ucp_am_data_release(self.handle, descriptor.as_ptr()) };
        }
    }

    /// The next connection that UCX has found to be broken, for comparing, and why.
    pub fn take_broken(&mut self) -> Option<(Connection, String)> {
        let (handle, status) = self.mailbox.broken.borrow_mut().pop()?;
        Some((Connection(handle), self.context.ucx.describe(status)))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.release_declined();
        // SAFETY: it is not used again.
        unsafe { self.api().ucp_worker_destroy(self.handle) };
    }
}

unsafe extern "C" fn on_message(
    mailbox: *mut c_void,
    header: *const c_void,
    header_len: usize,
    data: *mut c_void,
    len: usize,
    params: *const sys::ucp_am_recv_param_t,
) -> sys::ucs_status_t {
    // SAFETY: UCX passes the worker's mailbox, and ranges that are valid during the call unless they are empty or
    // only offered. The handler is set only while `progress` borrows it, and UCX does not nest these calls.
    unsafe {
        let mailbox = mailbox.cast::<Mailbox>().cast_const();
        let Some(handler) = (*mailbox).handler.get() else { return sys::UCS_OK };
        let bytes = |at: *const c_void, len| {
            if len == 0 { &[][..] } else { std::slice::from_raw_parts(at.cast(), len) }
        };
        let handler = handler.cast::<Handler<'_>>().as_mut();
        if (*params).recv_attr & u64::from(sys::UCP_AM_RECV_ATTR_FLAG_RNDV) == 0 {
            handler(bytes(header, header_len), Arrival::Bytes(bytes(data, len)));
            return sys::UCS_OK;
        }
        Rc::increment_strong_count(mailbox);
        let offer = Offer { len, descriptor: NonNull::new(data), mailbox: Rc::from_raw(mailbox) };
        handler(bytes(header, header_len), Arrival::Offer(offer));
        sys::UCS_INPROGRESS
    }
}

unsafe extern "C" fn on_error(mailbox: *mut c_void, connection: sys::ucp_ep_h, status: sys::ucs_status_t) {
    // SAFETY: UCX passes the worker's mailbox, on the thread that is using the worker.
    unsafe { &*mailbox.cast::<Mailbox>() }.broken.borrow_mut().push((connection, status));
}
