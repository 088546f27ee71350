//! Puts, gets and signals.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyMemoryView, PyType};
use streamwire::{At, Memory};

use crate::argument::{Natural, Object, Timeout, natural};
use crate::array::Array;
use crate::error::{Result, exception};
use crate::layout::{Layout, Selection};
use crate::message::Options;
use crate::operand::Lasts;
use crate::process::{Owned, call};
use crate::rank::Rank;
use crate::stream::{Named, Order};
use crate::{package, region};

/// The streams that have been given puts or gets since the thread last saw all of those end.
#[derive(Clone, Copy, Default)]
struct Backlog {
    /// Only to compare: the stream may be gone.
    latest: Option<usize>,
    has_others: bool,
    calls: u64,
}

/// A region that this rank has attached. Get one from ``Comm.attach``.
///
/// The calls of one thread or stream take effect in order, and can be captured in a graph. A wrong argument changes
/// nothing. Any other failure, a timeout included, is final. Dropping it detaches it once what is queued has finished.
#[pyclass(frozen, module = "streamwire")]
pub struct Remote {
    rank: Owned<Rank>,
    /// `None` once it is closed.
    core: Owned<Mutex<Option<streamwire::Remote>>>,
    backlog: Mutex<Backlog>,
    /// The type of the latest device array, whose library's current stream a bare signal goes on.
    library: Mutex<Option<Py<PyType>>>,
    /// The rank that has registered it.
    #[pyo3(get)]
    owner: usize,
    /// Its length in bytes.
    #[pyo3(get)]
    nbytes: usize,
    /// How many signals it has.
    #[pyo3(get)]
    signals: usize,
    /// What its key allows: ``"r"``, ``"w"`` or ``"rw"``.
    #[pyo3(get)]
    permission: &'static str,
    /// Whether it is in device memory.
    #[pyo3(get)]
    on_device: bool,
    /// The way between it and memory of the same kind here: ``"direct"`` or ``"staged (why)"``.
    #[pyo3(get)]
    path: String,
}

fn identity(order: &Order) -> Option<usize> {
    match order {
        Order::Thread => None,
        Order::Cpu(stream) => Some(Arc::as_ptr(stream) as usize),
        Order::Cuda(stream) => Some(stream.cu_stream() as usize),
    }
}

/// Where in the region.
fn place(offset: Option<Object>, layout: Option<&Layout>) -> PyResult<At> {
    let offset: usize =
        offset.map_or(Ok(0), |offset| natural(offset, "offset", "a number of bytes from 0 up"))?;
    Ok(layout.map_or(offset.into(), |layout| (offset, &layout.0).into()))
}

impl Remote {
    pub fn new(rank: &Rank, key: Object, timeout: Option<Timeout>) -> PyResult<Self> {
        let py = key.py();
        if !(key.is_instance_of::<PyBytes>()
            || key.is_instance_of::<PyByteArray>()
            || key.is_instance_of::<PyMemoryView>())
        {
            let kind = key.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "attach takes the bytes of a region's key, not a {kind}"
            )));
        }
        let key = py.get_type::<PyBytes>().call1((key,))?.cast_into::<PyBytes>()?;
        let key = key.as_bytes();
        let core = call(py, || Ok(rank.begin(timeout).attach(key)?))?;
        let (backlog, library) = Default::default();
        Ok(Self {
            rank: Owned::new(rank.clone()),
            backlog,
            library,
            owner: core.owner(),
            nbytes: core.nbytes(),
            signals: core.signals(),
            permission: region::spell(core.permission()),
            on_device: core.memory() == Memory::Device,
            path: core.path().to_string(),
            core: Owned::new(Mutex::new(Some(core.with_timeout(rank.comm.config().timeout)))),
        })
    }

    fn open(&self, timeout: Option<Timeout>) -> Result<streamwire::Remote> {
        let core = self.core.get()?.lock().clone();
        let core = core.ok_or_else(|| exception("Closed", "the remote is closed", Some(self.owner), None))?;
        Ok(if let Some(Timeout(limit)) = timeout { core.with_timeout(limit) } else { core })
    }

    fn array(&self, options: &Options<'_>, object: Object, writes: bool) -> PyResult<Array> {
        let array = options.array(object, writes)?;
        if array.producer.is_some() {
            let _earlier = self.library.lock().replace(Selection::whole(object).get_type().unbind());
        }
        Ok(array)
    }

    /// The current stream of the latest device array's library, unless the call names one.
    fn current_stream(&self, py: Python<'_>, named: &Option<Named>) -> PyResult<Option<usize>> {
        let kind = self.library.lock().as_ref().filter(|_| named.is_none()).map(|kind| kind.bind(py).clone());
        let ordinal = self.rank.get()?.comm.device().map(|context| context.ordinal());
        kind.zip(ordinal).map(|both| package::current_stream(py)?.call1(both)?.extract()).transpose()
    }

    /// For a put or a get that has been queued.
    fn note(&self, order: &Order) {
        let Some(stream) = identity(order) else { return };
        let mut backlog = self.backlog.lock();
        backlog.has_others |= backlog.latest.replace(stream).is_some_and(|other| other != stream);
        backlog.calls += 1;
    }

    fn drain(&self, core: &streamwire::Remote) -> Result<()> {
        let calls = self.backlog.lock().calls;
        core.flush()?;
        let mut backlog = self.backlog.lock();
        if backlog.calls == calls {
            *backlog = Backlog { calls, ..Backlog::default() };
        }
        Ok(())
    }

    /// Blocks for the puts and gets that a signal in `order` would overtake.
    fn catch_up(&self, core: &streamwire::Remote, order: &Order) -> Result<()> {
        let Backlog { latest, has_others, .. } = *self.backlog.lock();
        let overtakes = has_others || latest.is_some() && latest != identity(order);
        if overtakes && !order.is_captured()? { self.drain(core) } else { Ok(()) }
    }

    fn detach(&self, py: Python<'_>, flushes: bool, timeout: Option<Timeout>) -> PyResult<()> {
        let slot = self.core.get()?;
        call(py, || {
            let Some(core) = slot.lock().take().filter(|_| flushes) else { return Ok(()) };
            Ok(timeout.map_or_else(|| core.flush(), |Timeout(limit)| core.with_timeout(limit).flush())?)
        })
    }
}

#[pymethods]
impl Remote {
    /// Copy an array's bytes into the region, at ``offset`` bytes, or where ``layout`` says from there on.
    ///
    /// Then add one to ``signal``, if that is given. What follows in the thread or stream may overwrite the array.
    #[pyo3(signature = (src, offset = None, signal = None, *, layout = None, stream = None, timeout = None))]
    #[pyo3(text_signature = "($self, src, offset=0, signal=None, *, layout=None, stream=None, timeout=None)")]
    fn put(
        &self,
        src: Object,
        offset: Option<Object>,
        signal: Option<Natural>,
        layout: Option<&Layout>,
        stream: Option<Named>,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        let options = Options { rank: self.rank.get()?, stream, timeout };
        let (at, array) = (place(offset, layout)?, self.array(&options, src, false)?);
        call(src.py(), || {
            let (comm, core) = (options.rank.begin(timeout), self.open(timeout)?);
            let (data, order) = options.alone(array, Lasts::ForTheCall)?;
            match (order.stream(), signal) {
                (Some(stream), Some(signal)) => {
                    comm.on(stream).put_signal(&core, data.source(), at, signal.0)
                }
                (Some(stream), None) => comm.on(stream).put(&core, data.source(), at),
                (None, Some(signal)) => {
                    self.catch_up(&core, &order)?;
                    core.put_signal(data.source(), at, signal.0)
                }
                (None, None) => core.put(data.source(), at),
            }?;
            self.note(&order);
            data.finish(&order)
        })
    }

    /// Fill an array with the region's bytes, from ``offset`` bytes on, or from where ``layout`` says after that.
    #[pyo3(signature = (dst, offset = None, *, layout = None, stream = None, timeout = None))]
    #[pyo3(text_signature = "($self, dst, offset=0, *, layout=None, stream=None, timeout=None)")]
    fn get(
        &self,
        dst: Object,
        offset: Option<Object>,
        layout: Option<&Layout>,
        stream: Option<Named>,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        let options = Options { rank: self.rank.get()?, stream, timeout };
        let (at, array) = (place(offset, layout)?, self.array(&options, dst, true)?);
        call(dst.py(), || {
            let (comm, core) = (options.rank.begin(timeout), self.open(timeout)?);
            let (out, order) = options.alone(array, Lasts::ForTheCall)?;
            match order.stream() {
                Some(stream) => comm.on(stream).get(&core, out.target(), at),
                None => core.get(out.target(), at),
            }?;
            self.note(&order);
            out.finish(&order)
        })
    }

    /// Add one to a signal, after the earlier puts and gets of ``stream``, or without one after all earlier ones.
    ///
    /// Once the remote has moved a device array, it goes on that library's current stream, and before that from the
    /// thread. Either way, the thread first waits for puts and gets that went on other streams.
    #[pyo3(signature = (signal = Natural(0), *, stream = None, timeout = None))]
    #[pyo3(text_signature = "($self, signal=0, *, stream=None, timeout=None)")]
    fn signal(
        &self,
        py: Python<'_>,
        signal: Natural,
        stream: Option<Named>,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        let (rank, current) = (self.rank.get()?, self.current_stream(py, &stream)?);
        call(py, || {
            let (core, order) = (self.open(timeout)?, Order::of(&rank.job, &stream, current)?);
            if stream.is_none() {
                self.catch_up(&core, &order)?;
            }
            Ok(match order.stream() {
                Some(stream) => rank.begin(timeout).on(stream).signal(&core, signal.0),
                None => core.signal(signal.0),
            }?)
        })
    }

    /// Block the thread until all earlier puts and signals have taken effect, those on streams too.
    ///
    /// With ``stream``, or while the current stream is being captured, that waits for its own instead.
    #[pyo3(signature = (*, stream = None, timeout = None))]
    fn flush(&self, py: Python<'_>, stream: Option<Named>, timeout: Option<Timeout>) -> PyResult<()> {
        let (rank, current) = (self.rank.get()?, self.current_stream(py, &stream)?);
        call(py, || {
            let (core, order) = (self.open(timeout)?, Order::of(&rank.job, &stream, current)?);
            let is_queued = stream.is_some() || order.is_captured()?;
            match order.stream().filter(|_| is_queued) {
                Some(stream) => Ok(rank.begin(timeout).on(stream).flush(&core)?),
                None => self.drain(&core),
            }
        })
    }

    /// What a kernel needs to put, get and signal: a NumPy array to pass as an ``sw_remote_handle`` argument.
    ///
    /// The region has to be device memory that is mapped. Kernels that take it have to finish before ``close``.
    fn device_handle<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let handle = call(py, || Ok(self.open(None)?.device_handle()?))?;
        package::handle_argument(py)?.call1((PyBytes::new(py, bytemuck::bytes_of(&handle)),))
    }

    /// Flush, and detach even if that fails. Graphs keep working. It may be called again.
    #[pyo3(signature = (*, timeout = None))]
    fn close(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        self.detach(py, true, timeout)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// Close. After an exception, it does not flush.
    #[pyo3(signature = (_kind, error, _traceback, /))]
    fn __exit__(&self, _kind: Object, error: Object, _traceback: Object) -> PyResult<()> {
        if self.core.get().is_err() { Ok(()) } else { self.detach(error.py(), error.is_none(), None) }
    }

    fn __repr__(&self) -> String {
        format!("<Remote of {} bytes at rank {}, {}>", self.nbytes, self.owner, self.path)
    }
}
