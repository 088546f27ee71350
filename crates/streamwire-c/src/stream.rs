//! The one way to name the thread, a CPU stream or a CUDA stream.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use streamwire::cudarc::driver::{CudaContext, CudaStream, sys};
use streamwire::{CpuStream, Stream};

use crate::argument::required;
use crate::comm::sw_comm_t;
use crate::error::{Error, Result, entry, sw_result_t};

/// The kind of SW_THREAD.
pub const SW_STREAM_THREAD: c_int = 0;
/// The kind of what sw_cpu_stream_create makes.
pub const SW_STREAM_CPU: c_int = 1;
/// The kind of what sw_cuda_stream names.
pub const SW_STREAM_CUDA: c_int = 2;

/// What orders a call: SW_THREAD, a CPU stream, or sw_cuda_stream(s). It is passed by value.
///
/// A call on a stream is matched at once, and returns before it runs. If it fails later, so does everything queued
/// behind it, and the next call on that stream or with that peer, or sw_check, returns the failure.
///
/// A CUDA stream may be captured, in any mode. A graph cannot hold sw_register, sw_isend, sw_irecv or their waits,
/// nor a sw_wait_for with anything but another CUDA stream.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct sw_stream_t {
    /// One of the SW_STREAM_ constants.
    pub kind: c_int,
    /// For a CUDA stream, its CUstream.
    pub handle: *mut c_void,
}

/// A stream that has been checked.
pub(crate) enum Order<'a> {
    Thread,
    Cpu(&'a CpuStream),
    Cuda(Arc<CudaStream>),
}

impl Order<'_> {
    /// `None` is the thread.
    pub fn stream(&self) -> Option<Stream<'_>> {
        match self {
            Self::Thread => None,
            Self::Cpu(stream) => Some(Stream::Cpu(stream)),
            Self::Cuda(stream) => Some(Stream::Cuda(stream)),
        }
    }
}

impl sw_stream_t {
    pub(crate) const THREAD: Self = Self { kind: SW_STREAM_THREAD, handle: std::ptr::null_mut() };

    /// Makes no CUDA call. Only a CUDA stream needs `comm`.
    ///
    /// # Safety
    /// The C contract, for `'a`.
    #[inline]
    pub(crate) unsafe fn order<'a>(self, comm: Option<&sw_comm_t>) -> Result<Order<'a>> {
        match self.kind {
            SW_STREAM_THREAD => Ok(Order::Thread),
            // SAFETY: the caller vouches for the stream.
            SW_STREAM_CPU => unsafe { self.cpu() }.map(Order::Cpu),
            SW_STREAM_CUDA => {
                let no_gpu = || Error::invalid("it names a CUDA stream, and this rank uses no GPU");
                let context = required(comm, "comm")?.comm.device().ok_or_else(no_gpu)?;
                // SAFETY: the caller vouches for the stream.
                Ok(Order::Cuda(unsafe { wrap(context, self.handle.cast()) }))
            }
            kind => Err(Error::invalid(format_args!("{kind} is not a kind of stream"))),
        }
    }

    /// # Safety
    /// The C contract, for `'a`.
    pub(crate) unsafe fn cpu<'a>(self) -> Result<&'a CpuStream> {
        if self.kind != SW_STREAM_CPU {
            return Err(Error::invalid("it needs a CPU stream"));
        }
        // SAFETY: the handle of a CPU stream is null or from `sw_cpu_stream_create`.
        unsafe { self.handle.cast::<CpuStream>().as_ref() }
            .ok_or_else(|| Error::invalid("the CPU stream has been destroyed"))
    }
}

/// The wrapper of a CUDA stream. It holds only the handle and the context, so it suits any stream with that handle.
///
/// # Safety
/// The stream is alive until the transfers that it is named for are over.
unsafe fn wrap(context: &Arc<CudaContext>, handle: sys::CUstream) -> Arc<CudaStream> {
    const KEPT: usize = 64;
    thread_local! {
        static KNOWN: RefCell<Vec<Arc<CudaStream>>> = const { RefCell::new(Vec::new()) };
    }
    // SAFETY: the caller keeps the stream alive, and a transfer checks that it is of this context.
    let new = || unsafe { context.wrap_borrowed_stream(handle) };
    let find = |known: &mut Vec<Arc<CudaStream>>| {
        let suits = |one: &&Arc<CudaStream>| one.cu_stream() == handle && Arc::ptr_eq(one.context(), context);
        known.iter().find(suits).cloned().unwrap_or_else(|| {
            known.truncate(KEPT - 1);
            known.insert(0, new());
            Arc::clone(&known[0])
        })
    };
    KNOWN.try_with(|known| find(&mut known.borrow_mut())).unwrap_or_else(|_| new())
}

/// Starts a CPU stream: a thread that runs transfers and functions in the order in which they are queued.
#[unsafe(no_mangle)]
pub extern "C" fn sw_cpu_stream_create(stream: Option<&mut MaybeUninit<sw_stream_t>>) -> sw_result_t {
    entry("cpu_stream_create", || {
        let out = required(stream, "stream")?
            .write(sw_stream_t { kind: SW_STREAM_CPU, handle: std::ptr::null_mut() });
        out.handle = Box::into_raw(Box::new(CpuStream::new()?)).cast();
        Ok(())
    })
}

/// Blocks until everything queued on a CPU stream has run. Returns a failure in it that has not been reported yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_cpu_stream_synchronize(stream: sw_stream_t) -> sw_result_t {
    // SAFETY: the C contract.
    entry("cpu_stream_synchronize", || Ok(unsafe { stream.cpu() }?.synchronize()?))
}

/// Gives up a CPU stream, without waiting. What is queued on it still runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_cpu_stream_destroy(stream: Option<&mut sw_stream_t>) -> sw_result_t {
    entry("cpu_stream_destroy", || {
        let stream = required(stream, "stream")?;
        // SAFETY: the C contract.
        unsafe { stream.cpu() }?;
        // SAFETY: the handle has just been found to be from `sw_cpu_stream_create`.
        drop(unsafe { Box::from_raw(std::mem::take(&mut stream.handle).cast::<CpuStream>()) });
        Ok(())
    })
}
