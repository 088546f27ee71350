//! What orders a call: the thread, a CPU stream or a CUDA stream.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use streamwire::cudarc::driver::sys::CUstreamCaptureStatus;
use streamwire::cudarc::driver::{CudaContext, CudaStream};
use streamwire::{Stream, StreamExt};

use crate::error::Result;
use crate::keep::{Keep, Reference};
use crate::process::{self, Owned, QUEUED, call};
use crate::rank::Job;
use crate::{argument, package};

/// A call's `stream` argument.
#[derive(Clone)]
pub enum Named {
    Cpu(Arc<streamwire::CpuStream>),
    Cuda(usize),
}

impl Named {
    pub fn handle(stream: &Option<Self>) -> Option<usize> {
        if let Some(Self::Cuda(handle)) = stream { Some(*handle) } else { None }
    }
}

impl FromPyObject<'_, '_> for Named {
    type Error = PyErr;

    fn extract(stream: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(stream) = stream.cast::<CpuStream>() {
            return Ok(Self::Cpu(Arc::clone(stream.get().0.get()?)));
        }
        let handle = package::stream_handle(stream.py())?.call1((stream,))?;
        argument::natural(&handle, "stream", "the handle of a CUDA stream").map(Self::Cuda)
    }
}

#[derive(Clone)]
pub enum Order {
    Thread,
    Cpu(Arc<streamwire::CpuStream>),
    Cuda(Arc<CudaStream>),
}

impl Order {
    /// The stream that is named, or else that of a device array.
    #[inline]
    pub fn of(job: &Job, named: &Option<Named>, producer: Option<usize>) -> Result<Self> {
        Ok(match (named, producer) {
            (Some(Named::Cpu(stream)), _) => Self::Cpu(Arc::clone(stream)),
            (&Some(Named::Cuda(handle)), _) | (None, Some(handle)) => Self::Cuda(job.stream(handle)?),
            (None, None) => Self::Thread,
        })
    }

    pub fn stream(&self) -> Option<Stream<'_>> {
        match self {
            Self::Thread => None,
            Self::Cpu(stream) => Some(Stream::Cpu(stream)),
            Self::Cuda(stream) => Some(Stream::Cuda(stream)),
        }
    }

    pub fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Thread, Self::Thread) => true,
            (Self::Cpu(one), Self::Cpu(other)) => Arc::ptr_eq(one, other),
            (Self::Cuda(one), Self::Cuda(other)) => one.cu_stream() == other.cu_stream(),
            _ => false,
        }
    }

    pub fn is_captured(&self) -> Result<bool> {
        let Self::Cuda(stream) = self else { return Ok(false) };
        Ok(stream.capture_status()? != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Makes what comes next in this order wait for all that is queued in `other`.
    pub fn wait_for(&self, other: &Self) -> Result<()> {
        let Some(other) = other.stream().filter(|_| !self.is(other)) else { return Ok(()) };
        Ok(match self {
            Self::Cpu(stream) => stream.as_ref().wait_for(other),
            Self::Cuda(stream) => stream.wait_for(other),
            Self::Thread => {
                let waiter = streamwire::CpuStream::new()?;
                waiter.wait_for(other).and_then(|()| waiter.synchronize())
            }
        }?)
    }
}

/// A Python function and its arguments, as work on a stream.
pub struct Task {
    call: Py<PyTuple>,
    /// Holds the last reference, so that it is not dropped without the interpreter.
    _keep: Keep,
}

impl Task {
    pub fn new(function: &Bound<'_, PyAny>, arguments: &Bound<'_, PyTuple>) -> PyResult<Self> {
        if !function.is_callable() {
            return Err(PyTypeError::new_err(format!("{function:?} is not callable")));
        }
        let call = (function, arguments).into_pyobject(function.py())?;
        Ok(Self {
            _keep: Keep::new(Reference::Object(call.clone().into_any().unbind()), 0),
            call: call.unbind(),
        })
    }

    /// An exception fails the stream.
    pub fn run(&self) {
        process::guard_thread();
        let failure = Python::try_attach(|py| {
            let called = self
                .call
                .extract(py)
                .and_then(|(function, arguments): (Bound<PyAny>, Bound<PyTuple>)| function.call1(arguments));
            let error = called.err()?;
            let trace = error.traceback(py).and_then(|trace| trace.format().ok()).unwrap_or_default();
            Some(format!("{error}\n{trace}"))
        });
        failure.flatten().inspect(|text| resume_unwind(Box::new(text.trim_end().to_owned())));
    }
}

/// Keeps the interpreter from exiting.
struct Queued;

impl Drop for Queued {
    fn drop(&mut self) {
        QUEUED.fetch_sub(1, Ordering::Release);
    }
}

/// A thread that runs transfers and functions in the order in which they are queued.
///
/// Pass it as ``stream=`` to make a call on host arrays return at once.
#[pyclass(frozen, module = "streamwire")]
pub struct CpuStream(pub Owned<Arc<streamwire::CpuStream>>);

#[pymethods]
impl CpuStream {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        process::check_not_forked()?;
        call(py, || Ok(Self(Owned::new(Arc::new(streamwire::CpuStream::new()?)))))
    }

    /// Queue ``function(*args)``. An exception in it fails the stream, as a failed transfer does.
    #[pyo3(signature = (function, /, *args))]
    fn run(&self, function: &Bound<'_, PyAny>, args: &Bound<'_, PyTuple>) -> PyResult<()> {
        let (stream, task) = (self.0.get()?, Task::new(function, args)?);
        QUEUED.fetch_add(1, Ordering::Relaxed);
        let queued = Queued;
        let work = move |()| {
            let _queued = queued;
            task.run();
        };
        call(function.py(), || Ok(stream.run((), work)?))
    }

    /// Block until everything queued so far has run, and raise a failure in it that has not been reported.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        let stream = self.0.get()?;
        call(py, || Ok(stream.synchronize()?))
    }
}

/// Make the stream with this handle wait for the legacy default stream of GPU ``ordinal``.
#[pyfunction]
pub fn follow_default_stream(py: Python<'_>, ordinal: usize, handle: usize) -> PyResult<()> {
    process::check_not_forked()?;
    call(py, || {
        streamwire::gpus()?;
        let context = CudaContext::new(ordinal)?;
        // SAFETY: the consumer of an array names a stream that is alive, and it is not used after this call.
        let [stream, default] =
            [handle, 0].map(|handle| unsafe { context.wrap_borrowed_stream(handle as _) });
        Ok(stream.wait_for(&default)?)
    })
}
