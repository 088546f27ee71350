//! The communicator's methods.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};
use streamwire::StreamExt;

use crate::argument::{self, Filter, Natural, Object, Tag, Timeout, Unchecked, natural};
use crate::channel::Channel;
use crate::error::{Error, invalid};
use crate::grid::{self, Grid};
use crate::halo::Halo;
use crate::memory::Allocator;
use crate::message::Options;
use crate::persistent::Persistent;
use crate::process::{self, Owned, call};
use crate::rank::{Job, Rank};
use crate::region::Region;
use crate::remote::Remote;
use crate::report::{Counter, Report};
use crate::request::Request;
use crate::status::{Paths, Status};
use crate::stream::{CpuStream, Named, Order, Task};

/// By peer and id.
type Channels = HashMap<(Option<usize>, u32), Py<Channel>>;

/// One rank's access to its job, or to a part of it. Get one from ``init``.
///
/// Every transfer takes ``stream`` and ``timeout``. A call on a device array is queued on its library's current
/// stream, and returns before it runs. One on a host array blocks the thread, unless it names a stream. The timeout is
/// in seconds from the call. None is the ``timeout`` setting, and ``math.inf`` is no limit.
#[pyclass(frozen, module = "streamwire")]
pub struct Comm {
    rank: Owned<Rank>,
    derived: bool,
    channels: Mutex<Channels>,
}

impl Comm {
    fn new(comm: streamwire::Comm, job: &Arc<Job>, derived: bool) -> Self {
        Self { rank: Owned::new(Rank { comm, job: Arc::clone(job) }), derived, channels: Mutex::default() }
    }

    /// The job's own communicator.
    pub fn of(job: &Arc<Job>) -> Self {
        process::enter(job);
        Self::new(job.comm.clone(), job, false)
    }

    fn with(&self, stream: Option<Named>, timeout: Option<Timeout>) -> PyResult<Options<'_>> {
        Ok(Options { rank: self.rank.get()?, stream, timeout })
    }

    fn collective(
        &self,
        py: Python<'_>,
        stream: Option<Unchecked<Named>>,
        timeout: Option<Unchecked<Timeout>>,
    ) -> PyResult<Options<'_>> {
        let read = || self.with(Unchecked::optional(stream)?, Unchecked::optional(timeout)?);
        self.with(None, None)?.checked(py, read)
    }

    /// Wraps what `dup` or `split` has made, which must not keep that call's timeout.
    fn derived(rank: &Rank, comm: &streamwire::Comm) -> Self {
        Self::new(comm.with_timeout(rank.comm.config().timeout), &rank.job, true)
    }

    fn leave(
        &self,
        py: Python<'_>,
        leave: impl FnOnce(&Rank) -> streamwire::Result<()> + Send,
    ) -> PyResult<()> {
        let rank = self.rank.get()?;
        call(py, || {
            if !self.derived {
                rank.job.free_scratch();
            }
            let outcome = leave(rank);
            if !self.derived {
                process::leave(&rank.job);
            }
            Ok(outcome?)
        })
    }
}

#[pymethods]
impl Comm {
    /// This rank's number in the communicator.
    #[getter]
    fn rank(&self) -> usize {
        self.rank.peek().comm.rank()
    }

    /// The number of ranks.
    #[getter]
    fn size(&self) -> usize {
        self.rank.peek().comm.size()
    }

    /// This rank's index among those on its host.
    #[getter]
    fn local_rank(&self) -> usize {
        self.rank.peek().comm.local_rank()
    }

    /// The ordinal of this rank's GPU, or None.
    #[getter]
    fn device(&self) -> Option<usize> {
        self.rank.peek().comm.device().map(|context| context.ordinal())
    }

    /// The settings in force, spelled as their variables are.
    #[getter]
    fn settings<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.rank.peek().comm.config().settings().into_py_dict(py)
    }

    /// Send an array's bytes, in row-major order. What follows in the thread or stream may overwrite it.
    #[pyo3(signature = (array, peer, tag = Tag(0), *, stream = None, timeout = None))]
    #[pyo3(text_signature = "($self, array, peer, tag=0, *, stream=None, timeout=None)")]
    fn send(
        &self,
        array: Object,
        peer: Object,
        tag: Tag,
        stream: Option<Named>,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        self.with(stream, timeout)?.send(array, argument::destination(peer)?, tag.0)
    }

    /// Receive a message's bytes into an array. A shorter message leaves the rest as it was.
    ///
    /// ``peer`` and ``tag`` may be ``ANY``.
    #[pyo3(signature = (out, peer, tag = Filter::zero(), *, stream = None, timeout = None))]
    #[pyo3(text_signature = "($self, out, peer, tag=0, *, stream=None, timeout=None)")]
    fn recv(
        &self,
        out: Object,
        peer: Object,
        tag: Filter,
        stream: Option<Named>,
        timeout: Option<Timeout>,
    ) -> PyResult<Status> {
        self.with(stream, timeout)?.recv(out, argument::source(peer)?, tag.0)
    }

    /// Start a send. Leave the array unchanged until the request's wait.
    #[pyo3(signature = (array, peer, tag = Tag(0), *, stream = None, timeout = None))]
    #[pyo3(text_signature = "($self, array, peer, tag=0, *, stream=None, timeout=None)")]
    fn isend(
        &self,
        array: Object,
        peer: Object,
        tag: Tag,
        stream: Option<Named>,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        self.with(stream, timeout)?.isend(array, argument::destination(peer)?, tag.0)
    }

    /// Start a receive. Leave the array alone until the request's wait.
    #[pyo3(signature = (out, peer, tag = Filter::zero(), *, stream = None, timeout = None))]
    #[pyo3(text_signature = "($self, out, peer, tag=0, *, stream=None, timeout=None)")]
    fn irecv(
        &self,
        out: Object,
        peer: Object,
        tag: Filter,
        stream: Option<Named>,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        self.with(stream, timeout)?.irecv(out, argument::source(peer)?, tag.0)
    }

    /// Send and receive any number of ``(array, peer, tag)`` at once, and return the receives' statuses.
    ///
    /// No order among them can deadlock.
    #[pyo3(signature = (sends = None, recvs = None, *, stream = None, timeout = None))]
    fn exchange<'py>(
        &self,
        py: Python<'py>,
        sends: Option<Object<'_, 'py>>,
        recvs: Option<Object<'_, 'py>>,
        stream: Option<Named>,
        timeout: Option<Timeout>,
    ) -> PyResult<Vec<Status>> {
        self.with(stream, timeout)?.exchange(py, sends, recvs)
    }

    /// Copy one array's bytes into another, both in row-major order. They are as long, and may be in any memory.
    #[pyo3(signature = (src, dst, *, stream = None, timeout = None))]
    fn copy(
        &self,
        src: Object,
        dst: Object,
        stream: Option<Named>,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        self.with(stream, timeout)?.copy(src, dst)
    }

    /// Wait for a message that ``recv`` with these arguments would take, and describe it.
    #[pyo3(signature = (peer, tag = Filter::zero(), *, timeout = None))]
    #[pyo3(text_signature = "($self, peer, tag=0, *, timeout=None)")]
    fn probe(&self, peer: Object, tag: Filter, timeout: Option<Timeout>) -> PyResult<Status> {
        let (rank, source) = (self.rank.get()?, argument::source(peer)?);
        call(peer.py(), || Ok(rank.begin(timeout).probe(source, tag.0)?.into()))
    }

    /// Like ``probe``, but return None if there is no such message yet.
    #[pyo3(signature = (peer, tag = Filter::zero()))]
    #[pyo3(text_signature = "($self, peer, tag=0)")]
    fn try_probe(&self, peer: Object, tag: Filter) -> PyResult<Option<Status>> {
        let (rank, source) = (self.rank.get()?, argument::source(peer)?);
        call(peer.py(), || Ok(rank.comm.try_probe(source, tag.0)?.map(Status::from)))
    }

    /// This rank's end of the channel that it and ``peer`` both call ``id``. The same arguments give the same object.
    #[pyo3(signature = (peer, id = None))]
    #[pyo3(text_signature = "($self, peer, id=0)")]
    fn channel(&self, peer: Object, id: Option<Object>) -> PyResult<Py<Channel>> {
        let (py, rank) = (peer.py(), self.rank.get()?);
        let id = id.map_or(Ok(0), |id| natural(id, "id", "an integer from 0 to 2**32 - 1"))?;
        let peer = argument::destination(peer)?;
        let new = Py::new(py, Channel::new(rank, peer, id)?)?;
        Ok(self.channels.lock().entry((peer, id)).or_insert_with(|| new.clone_ref(py)).clone_ref(py))
    }

    /// Set up a send of the whole array at each ``start``, in equal ``partitions`` if those are given.
    #[pyo3(signature = (array, peer, tag = Tag(0), partitions = None))]
    #[pyo3(text_signature = "($self, array, peer, tag=0, partitions=None)")]
    fn send_init(
        &self,
        array: Object,
        peer: Object,
        tag: Tag,
        partitions: Option<Object>,
    ) -> PyResult<Persistent> {
        Persistent::new(self.rank.get()?, array, true, argument::destination(peer)?, tag.0, partitions)
    }

    /// Set up the receive for a ``send_init``. Its number of partitions need not be the sender's.
    #[pyo3(signature = (out, peer, tag = Tag(0), partitions = None))]
    #[pyo3(text_signature = "($self, out, peer, tag=0, partitions=None)")]
    fn recv_init(
        &self,
        out: Object,
        peer: Object,
        tag: Tag,
        partitions: Option<Object>,
    ) -> PyResult<Persistent> {
        Persistent::new(self.rank.get()?, out, false, argument::destination(peer)?, tag.0, partitions)
    }

    /// Let the ranks that are given its key access a contiguous array, and give it ``signals``. It is a local call.
    ///
    /// ``permission`` is ``"r"`` for gets, ``"w"`` for puts, or both. No rank can attach it before the work that is
    /// queued on its library's current stream, and on ``stream``, is over.
    #[pyo3(signature = (array, signals = Natural(1), *, permission = "rw", stream = None))]
    #[pyo3(text_signature = "($self, array, signals=1, *, permission='rw', stream=None)")]
    fn register(
        &self,
        array: Object,
        signals: Natural,
        permission: &str,
        stream: Option<Named>,
    ) -> PyResult<Region> {
        Region::new(&self.with(stream, None)?, array, signals.0, permission)
    }

    /// Get access to a region by its key, and map it if that is possible. The owner's program takes no part.
    #[pyo3(signature = (key, *, timeout = None))]
    fn attach(&self, key: Object, timeout: Option<Timeout>) -> PyResult<Remote> {
        Remote::new(self.rank.get()?, key, timeout)
    }

    /// Arrange the ranks along axes of these lengths, of which those that are 0 are chosen. It is a local call.
    ///
    /// The axes wrap round unless ``periodic`` says otherwise, for all of them or for each.
    #[pyo3(signature = (dims, periodic = None))]
    #[pyo3(text_signature = "($self, dims, periodic=True)")]
    fn grid(&self, dims: Vec<Natural>, periodic: Option<Object>) -> PyResult<Grid> {
        let read = |wraps: Object| wraps.extract::<bool>();
        let periodic = periodic.map_or(Ok(true.into()), |periodic| grid::per_axis(periodic, read))?;
        let dims: Vec<_> = dims.iter().map(|len| len.0).collect();
        Ok(Grid(self.rank.get()?.comm.grid(&dims, periodic).map_err(Error::from)?))
    }

    /// Plan the exchange that fills the outer ``width`` layers of each field from the neighbours on a grid.
    ///
    /// A field's first dimensions go with the grid's axes, and ``width`` is for all of those or for each. Edges and
    /// corners are filled only with ``corners``. Ranks make their plans in the same order, and wait for no peer.
    #[pyo3(signature = (fields, grid, width = None, *, corners = false))]
    #[pyo3(text_signature = "($self, fields, grid, width=1, *, corners=False)")]
    fn halo(&self, fields: Object, grid: &Grid, width: Option<Object>, corners: bool) -> PyResult<Halo> {
        Halo::on_grid(self.rank.get()?, fields, grid, width, corners)
    }

    /// Like ``halo``, with a neighbour for each ``(peer, sends, recvs)``.
    ///
    /// Both are one message or a list, and a message is an array or ``(array, tag)``. Those with one peer and tag meet
    /// in order. No receive may overlap another message.
    fn halo_of(&self, borders: Object) -> PyResult<Halo> {
        Halo::of(self.rank.get()?, borders)
    }

    /// Replace each element by the ``"sum"``, ``"min"`` or ``"max"`` over all ranks. Every rank gets the same bits.
    #[pyo3(signature = (array, op = Unchecked(Ok("sum".into())), *, stream = None, timeout = None))]
    #[pyo3(text_signature = "($self, array, op='sum', *, stream=None, timeout=None)")]
    fn allreduce(
        &self,
        array: Object,
        op: Unchecked<String>,
        stream: Option<Unchecked<Named>>,
        timeout: Option<Unchecked<Timeout>>,
    ) -> PyResult<()> {
        self.collective(array.py(), stream, timeout)?.allreduce(array, op.0)
    }

    /// Give every rank the array of ``root``.
    #[pyo3(signature = (array, root, *, stream = None, timeout = None))]
    fn broadcast(
        &self,
        array: Object,
        root: Object,
        stream: Option<Unchecked<Named>>,
        timeout: Option<Unchecked<Timeout>>,
    ) -> PyResult<()> {
        self.collective(array.py(), stream, timeout)?.broadcast(array, root)
    }

    /// Fill ``out`` with the arrays of all ranks, in rank order.
    #[pyo3(signature = (array, out, *, stream = None, timeout = None))]
    fn allgather(
        &self,
        array: Object,
        out: Object,
        stream: Option<Unchecked<Named>>,
        timeout: Option<Unchecked<Timeout>>,
    ) -> PyResult<()> {
        self.collective(array.py(), stream, timeout)?.allgather(array, out)
    }

    /// Hold the thread, or ``stream``, until every rank has reached its barrier.
    #[pyo3(signature = (*, stream = None, timeout = None))]
    fn barrier(&self, py: Python<'_>, stream: Option<Named>, timeout: Option<Timeout>) -> PyResult<()> {
        let rank = self.rank.get()?;
        call(py, || {
            let (comm, order) = (rank.begin(timeout), Order::of(&rank.job, &stream, None)?);
            Ok(order.stream().map_or_else(|| comm.barrier(), |stream| comm.on(stream).barrier())?)
        })
    }

    /// A communicator of the same ranks, whose traffic never mixes with this one's. Every rank calls it.
    #[pyo3(signature = (*, timeout = None))]
    fn dup(&self, py: Python<'_>, timeout: Option<Unchecked<Timeout>>) -> PyResult<Self> {
        let Options { rank, timeout, .. } = self.collective(py, None, timeout)?;
        call(py, || Ok(rank.begin(timeout).dup()?)).map(|comm| Self::derived(rank, &comm))
    }

    /// A communicator of the ranks that give the same ``color``, ordered by ``key``. Every rank calls it.
    ///
    /// A rank whose color is None gets None.
    #[pyo3(signature = (color, key = Unchecked(Ok(0)), *, timeout = None))]
    #[pyo3(text_signature = "($self, color, key=0, *, timeout=None)")]
    fn split(
        &self,
        py: Python<'_>,
        color: Option<Object>,
        key: Unchecked<i64>,
        timeout: Option<Unchecked<Timeout>>,
    ) -> PyResult<Option<Self>> {
        let options = self.collective(py, None, timeout)?;
        let read = |color| natural::<u32>(color, "color", "None or an integer from 0 to 2**32 - 1");
        let (color, key) = options.checked(py, || Ok((color.map(read).transpose()?, key.0?)))?;
        let comm = call(py, || Ok(options.rank.begin(options.timeout).split(color, key)?))?;
        Ok(comm.map(|comm| Self::derived(options.rank, &comm)))
    }

    /// A ``Buffer`` of zeros that peers can always map: on this rank's GPU if ``device``, or else in shared memory.
    #[pyo3(signature = (nbytes, *, device = false))]
    fn alloc<'py>(&self, nbytes: Object<'_, 'py>, device: bool) -> PyResult<Bound<'py, PyAny>> {
        let (py, rank, nbytes) = (nbytes.py(), self.rank.get()?, natural(nbytes, "nbytes", "a size")?);
        Allocator(Owned::new(Arc::clone(&rank.job))).__call__(py, nbytes, device)
    }

    /// Make ``stream`` wait for all that is queued on ``other``. Either may be a ``CpuStream`` or a CUDA stream.
    fn wait_for(&self, py: Python<'_>, stream: Named, other: Named) -> PyResult<()> {
        let job = &self.rank.get()?.job;
        call(py, || Order::of(job, &Some(stream), None)?.wait_for(&Order::of(job, &Some(other), None)?))
    }

    /// Run ``function(*args)`` on ``worker`` as if it were an operation of ``stream``. It must not call CUDA.
    #[pyo3(signature = (stream, worker, function, /, *args))]
    fn host_task(
        &self,
        stream: Named,
        worker: &CpuStream,
        function: Object,
        args: &Bound<'_, PyTuple>,
    ) -> PyResult<()> {
        let (job, worker, task) = (&self.rank.get()?.job, worker.0.get()?, Task::new(function, args)?);
        call(function.py(), || {
            Ok(match stream {
                Named::Cpu(stream) => stream.as_ref().host_task(worker, (), move |()| task.run()),
                Named::Cuda(handle) => job.stream(handle)?.host_task(worker, (), move |()| task.run()),
            }?)
        })
    }

    /// How messages to ``peer`` would go. ``Status.path`` tells how one went.
    fn path(&self, peer: Object) -> PyResult<Paths> {
        let (rank, number) = (self.rank.get()?, argument::destination(peer)?);
        let number = number.ok_or_else(|| invalid("there is no path to the null peer"))?;
        call(peer.py(), || Ok(Paths(rank.comm.path(number)?)))
    }

    /// Ask every rank of the job what it waits for and what it holds unmatched, as ``streamwire status`` does.
    fn report(&self, py: Python<'_>) -> PyResult<Report> {
        let rank = self.rank.get()?;
        call(py, || Ok(Report(rank.comm.report()?)))
    }

    /// This rank's transfers so far, on all its communicators, for each peer and path.
    fn counters(&self, py: Python<'_>) -> PyResult<Vec<Counter>> {
        let rank = self.rank.get()?;
        call(py, || Ok(rank.comm.counters().into_iter().map(Counter::from).collect()))
    }

    /// Raise a failure of a stream-ordered call that has not been reported. Call it after synchronising.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        let rank = self.rank.get()?;
        call(py, || Ok(rank.comm.check()?))
    }

    /// Block until no transfer that has failed can touch its array. Call it after a failure, before reusing one.
    #[pyo3(signature = (*, timeout = None))]
    fn reclaim(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        let rank = self.rank.get()?;
        call(py, || Ok(rank.begin(timeout).reclaim()?))
    }

    /// Finish what is queued, leave the job, and raise a failure that has not been reported.
    ///
    /// The interpreter's exit does the same. A communicator from ``dup`` or ``split`` only refuses later calls.
    #[pyo3(signature = (*, timeout = None))]
    fn close(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        self.leave(py, |rank| rank.begin(timeout).into_owned().close())
    }

    /// Like ``close``, for a rank that has failed: what is queued fails too, and peers get ``PeerLost``.
    fn abort(&self, py: Python<'_>) -> PyResult<()> {
        self.leave(py, |rank| {
            rank.comm.clone().abort();
            Ok(())
        })
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// Close, or abort after an exception other than ``SystemExit``.
    #[pyo3(signature = (_kind, error, _traceback, /))]
    fn __exit__(&self, _kind: Object, error: Object, _traceback: Object) -> PyResult<()> {
        match error.py() {
            _ if self.rank.get().is_err() => Ok(()),
            py if error.is_none() || error.is_instance_of::<pyo3::exceptions::PySystemExit>() => {
                self.close(py, None)
            }
            py => self.abort(py),
        }
    }

    fn __repr__(&self) -> String {
        format!("<Comm, rank {} of {}>", self.rank(), self.size())
    }
}
