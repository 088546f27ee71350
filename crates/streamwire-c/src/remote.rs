//! Attachments, and their puts, gets and signals.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use streamwire::{At, Memory, OnStream, Permission, Remote, RemoteHandle};

use crate::argument::{cleared, free, required, write_sized};
use crate::comm::sw_comm_t;
use crate::error::{Error, Result, entry, sw_result_t};
use crate::layout::{Anchored, sw_layout_t};
use crate::memory::{SW_DEVICE, SW_HOST, sw_memory_t};
use crate::path::sw_path_t;
use crate::place::Place;
use crate::region::{SW_READ, SW_READ_WRITE, SW_WRITE, sw_key_t, sw_permission_t};
use crate::stream::sw_stream_t;

/// A region that this rank has attached. It lasts until sw_detach. Any number of threads may use it at once, except to
/// detach it or set its timeout.
///
/// The calls of one thread or stream take effect in order, so a signal is never seen before the puts ahead of it. A
/// wrong argument changes nothing. Any other failure, a timeout included, is final, and fails the region's waits.
pub struct sw_remote_t {
    remote: Remote,
    /// Has the attachment's timeout, for its calls on streams.
    handle: sw_comm_t,
}

/// What is known of an attached region.
#[repr(C)]
pub struct sw_remote_info_t {
    /// Set it to the size of this struct. The call lowers it to what it has filled.
    pub struct_size: usize,
    /// Its length.
    pub nbytes: usize,
    /// How many signals it has.
    pub signals: usize,
    /// The way between it and memory of the same kind here.
    pub path: sw_path_t,
    /// The rank that has registered it.
    pub owner: c_int,
    /// What its key allows.
    pub permission: sw_permission_t,
    /// SW_HOST or SW_DEVICE.
    pub memory: sw_memory_t,
}

/// `cbindgen.toml` has its definition in C.
pub type sw_remote_handle = RemoteHandle;

const _: () = assert!(size_of::<sw_remote_handle>() == size_of::<[u64; 10]>());

fn at(offset: usize, layout: Option<&sw_layout_t>) -> Result<At> {
    let Some(Anchored { layout, anchor }) = layout.map(|one| &one.anchored) else { return Ok(offset.into()) };
    let below = || {
        Error::invalid(format_args!(
            "the layout is out of bounds: it reaches {anchor} bytes below offset {offset}"
        ))
    };
    Ok((offset.checked_sub(*anchor).ok_or_else(below)?, layout).into())
}

/// Makes a put or a get. `make` has no stream for the thread.
///
/// # Safety
/// The C contract.
unsafe fn access(
    remote: Option<&sw_remote_t>,
    (data, nbytes): (*const c_void, usize),
    stream: sw_stream_t,
    make: impl FnOnce(&Remote, Option<OnStream<'_>>, &mut Place) -> streamwire::Result<()>,
) -> Result<()> {
    let sw_remote_t { remote, handle } = required(remote, "remote")?;
    // SAFETY: the caller vouches for the stream and the buffer.
    let (order, mut place) =
        unsafe { (stream.order(Some(handle))?, Place::new(handle, data, nbytes, stream)?) };
    make(remote, order.stream().map(|stream| handle.comm.on(stream)), &mut place)?;
    place.recycle();
    Ok(())
}

/// Gets access to a region by its key, and maps it if that is possible. The owner's program takes no part.
#[unsafe(no_mangle)]
pub extern "C" fn sw_attach(
    comm: Option<&sw_comm_t>,
    key: Option<&sw_key_t>,
    remote: Option<&mut MaybeUninit<*mut sw_remote_t>>,
) -> sw_result_t {
    entry("attach", || {
        let (out, handle) = (cleared(remote, "remote")?, required(comm, "comm")?);
        let remote = handle.comm.attach(&required(key, "key")?.bytes)?;
        *out = Box::into_raw(Box::new(sw_remote_t { remote, handle: handle.twin() }));
        Ok(())
    })
}

/// Copies into the region at `offset` bytes: in a row if `layout` is NULL, and otherwise to what that selects from
/// there. The data may be overwritten once the call returns or, on a stream, by work that is queued after it. The bytes
/// are known to be there after sw_flush, and to the owner after a signal.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_put(
    remote: Option<&sw_remote_t>,
    data: *const c_void,
    nbytes: usize,
    offset: usize,
    layout: Option<&sw_layout_t>,
    stream: sw_stream_t,
) -> sw_result_t {
    entry("put", || {
        let at = at(offset, layout)?;
        // SAFETY: the C contract.
        unsafe {
            access(remote, (data, nbytes), stream, |remote, on, place| match on {
                None => remote.put(place.send_buf(), at),
                Some(on) => on.put(remote, place.send_buf(), at),
            })
        }
    })
}

/// A sw_put and then a sw_signal, as one operation. Between GPUs that is one kernel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_put_signal(
    remote: Option<&sw_remote_t>,
    data: *const c_void,
    nbytes: usize,
    offset: usize,
    layout: Option<&sw_layout_t>,
    signal: usize,
    stream: sw_stream_t,
) -> sw_result_t {
    entry("put", || {
        let at = at(offset, layout)?;
        // SAFETY: the C contract.
        unsafe {
            access(remote, (data, nbytes), stream, |remote, on, place| match on {
                None => remote.put_signal(place.send_buf(), at, signal),
                Some(on) => on.put_signal(remote, place.send_buf(), at, signal),
            })
        }
    })
}

/// Copies from the region, with `offset` and `layout` as in sw_put. The bytes are here once the call returns or, on a
/// stream, for work that is queued after it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_get(
    remote: Option<&sw_remote_t>,
    data: *mut c_void,
    nbytes: usize,
    offset: usize,
    layout: Option<&sw_layout_t>,
    stream: sw_stream_t,
) -> sw_result_t {
    entry("get", || {
        let at = at(offset, layout)?;
        // SAFETY: the C contract.
        unsafe {
            access(remote, (data, nbytes), stream, |remote, on, place| match on {
                None => remote.get(place.recv_buf(), at),
                Some(on) => on.get(remote, place.recv_buf(), at),
            })
        }
    })
}

/// Adds one to a signal of the region, now or when `stream` gets here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_signal(
    remote: Option<&sw_remote_t>,
    signal: usize,
    stream: sw_stream_t,
) -> sw_result_t {
    entry("signal", || {
        let sw_remote_t { remote, handle } = required(remote, "remote")?;
        // SAFETY: the C contract.
        unsafe { handle.call(stream, || remote.signal(signal), |on| on.signal(remote, signal)) }
    })
}

/// Holds a stream until its earlier puts and signals have taken effect, or the thread until all have that were called
/// so far, those on streams too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_flush(remote: Option<&sw_remote_t>, stream: sw_stream_t) -> sw_result_t {
    entry("flush", || {
        let sw_remote_t { remote, handle } = required(remote, "remote")?;
        // SAFETY: the C contract.
        unsafe { handle.call(stream, || remote.flush(), |on| on.flush(remote)) }
    })
}

/// Describes an attached region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_remote_info(
    remote: Option<&sw_remote_t>,
    info: *mut sw_remote_info_t,
) -> sw_result_t {
    entry("remote_info", || {
        let remote = &required(remote, "remote")?.remote;
        let value = sw_remote_info_t {
            struct_size: 0,
            nbytes: remote.nbytes(),
            signals: remote.signals(),
            path: remote.path().into(),
            owner: remote.owner() as c_int,
            permission: match remote.permission() {
                Permission::Read => SW_READ,
                Permission::Write => SW_WRITE,
                Permission::ReadWrite => SW_READ_WRITE,
            },
            memory: if remote.memory() == Memory::Device { SW_DEVICE } else { SW_HOST },
        };
        // SAFETY: the C contract.
        unsafe { write_sized(info, value, "info") }
    })
}

/// Gives what the put, get and signal functions of streamwire_region.cuh take, if the region is device memory that this
/// rank has mapped. Kernels that use it have to finish before sw_detach.
#[unsafe(no_mangle)]
pub extern "C" fn sw_remote_device_handle(
    remote: Option<&sw_remote_t>,
    handle: Option<&mut MaybeUninit<sw_remote_handle>>,
) -> sw_result_t {
    entry("device_handle", || {
        required(handle, "handle")?.write(required(remote, "remote")?.remote.device_handle()?);
        Ok(())
    })
}

/// Gives each later call on an attachment `seconds`, in place of its communicator's timeout.
#[unsafe(no_mangle)]
pub extern "C" fn sw_remote_set_timeout(remote: Option<&mut sw_remote_t>, seconds: f64) -> sw_result_t {
    entry("remote_set_timeout", || {
        let one = required(remote, "remote")?;
        one.remote = one.remote.with_timeout(one.handle.set_timeout(seconds)?);
        Ok(())
    })
}

/// Frees an attachment, which may be NULL, and sets it to NULL. It never blocks. What is queued finishes, and graphs
/// keep it working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_detach(remote: Option<&mut *mut sw_remote_t>) -> sw_result_t {
    // SAFETY: the C contract. The handle came from `sw_attach`.
    entry("detach", || unsafe { free(required(remote, "remote")?) })
}
