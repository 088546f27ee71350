//! Transfers that are set up once and run in rounds.

use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::{RwLock, RwLockReadGuard};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use streamwire::OnStream;

use crate::anchor::{Anchor, Producers};
use crate::argument::{Object, Timeout, natural};
use crate::array::Array;
use crate::awaiting::{Bell, Wakeups};
use crate::error::{Result, invalid};
use crate::package;
use crate::process::{Owned, call};
use crate::rank::Rank;
use crate::status::Status;
use crate::stream::{Named, Order};

type Core = streamwire::Persistent;

struct End {
    rank: Rank,
    /// Written only to free it.
    request: RwLock<Core>,
    bell: Arc<Bell>,
}

/// One end of a transfer that is matched once and then runs in rounds, each from ``start`` to ``wait``.
///
/// Its calls are ordered like a transfer of its array: by the current stream, by the thread, or by ``stream``. All that
/// take a stream can be captured in a graph. A failure, a timeout included, is final at both ends.
#[pyclass(frozen, module = "streamwire")]
pub struct Persistent {
    end: Owned<End>,
    anchor: Anchor,
}

/// A request's part in one call.
pub struct Step<'a> {
    end: &'a End,
    named: Option<Named>,
    producers: Producers,
}

/// Some requests, in one order.
struct Group<'a> {
    order: Order,
    steps: Vec<Step<'a>>,
}

impl End {
    fn core(&self) -> RwLockReadGuard<'_, Core> {
        self.request.read_recursive()
    }
}

/// Makes one call of the library's for some requests.
pub fn call_in<T>(
    rank: &Rank,
    order: &Order,
    timeout: Option<Timeout>,
    requests: Vec<&Core>,
    on_thread: impl FnOnce(Vec<&Core>) -> streamwire::Result<T>,
    on_stream: impl FnOnce(OnStream<'_>, Vec<&Core>) -> streamwire::Result<T>,
) -> Result<T> {
    Ok(match (order.stream(), timeout) {
        (Some(stream), _) => on_stream(rank.begin(timeout).on(stream), requests),
        (None, None) => on_thread(requests),
        (None, Some(Timeout(limit))) => {
            let timed: Vec<_> = requests.iter().map(|one| one.with_timeout(limit)).collect();
            on_thread(timed.iter().map(|one| &**one).collect())
        }
    }?)
}

impl Group<'_> {
    fn each(steps: Vec<Step<'_>>, mut act: impl FnMut(&Group<'_>) -> Result<()>) -> Result<()> {
        let mut groups: Vec<Group> = Vec::new();
        for step in steps {
            let order = step.producers.order(&step.end.rank.job, &step.named)?;
            match groups
                .iter_mut()
                .find(|group| group.order.is(&order) && Arc::ptr_eq(&group.rank().job, &step.end.rank.job))
            {
                Some(group) => group.steps.push(step),
                None => groups.push(Group { order, steps: vec![step] }),
            }
        }
        // Those that block the thread come last.
        groups.sort_by_key(|group| matches!(group.order, Order::Thread));
        groups.iter().map(&mut act).fold(Ok(()), Result::and)
    }

    fn rank(&self) -> &Rank {
        &self.steps[0].end.rank
    }

    /// Makes one call of the library's for all of them.
    fn call<T>(
        &self,
        timeout: Option<Timeout>,
        on_thread: impl FnOnce(Vec<&Core>) -> streamwire::Result<T>,
        on_stream: impl FnOnce(OnStream<'_>, Vec<&Core>) -> streamwire::Result<T>,
    ) -> Result<T> {
        let held: Vec<_> = self.steps.iter().map(|step| step.end.core()).collect();
        let Some(first) = self.steps.first() else { return Ok(on_thread(Vec::new())?) };
        let requests = held.iter().map(|one| &**one).collect();
        call_in(&first.end.rank, &self.order, timeout, requests, on_thread, on_stream)
    }

    /// Marks one range of the first request's partitions, or several single ones.
    fn mark(&self, partitions: &[Range<usize>], timeout: Option<Timeout>) -> Result<()> {
        if let [range] = partitions {
            return self.call(
                timeout,
                |all| all[0].pready_range(range.clone()),
                |on, all| on.pready_range(all[0], range.clone()),
            );
        }
        let list: Vec<_> = partitions.iter().map(|range| range.start).collect();
        self.call(timeout, |all| all[0].pready_list(&list), |on, all| on.pready_list(all[0], &list))
    }

    fn follow_producers(&self) -> Result<()> {
        self.steps.iter().try_for_each(|step| step.producers.lead(&step.end.rank.job, &self.order))
    }

    /// Lets the arrays' own streams wait for what has arrived.
    fn deliver(&self) -> Result<()> {
        self.steps
            .iter()
            .try_for_each(|step| step.producers.follow(&step.end.rank.job, &self.order, &step.named))
    }
}

fn start(steps: Vec<Step<'_>>, timeout: Option<Timeout>) -> Result<()> {
    Group::each(steps, |group| {
        group.follow_producers()?;
        group.call(timeout, |all| streamwire::start_all(all), |on, all| on.start_all(all))
    })
}

fn prepare(steps: Vec<Step<'_>>, timeout: Option<Timeout>) -> Result<()> {
    Group::each(steps, |group| {
        group.call(timeout, |all| streamwire::prepare_all(all), |on, all| on.prepare_all(all))
    })
}

pub fn wait(steps: Vec<Step<'_>>, timeout: Option<Timeout>) -> Result<()> {
    Group::each(steps, |group| {
        group.call(timeout, |all| streamwire::wait_all(all), |on, all| on.wait_all(all))?;
        group.deliver()
    })
}

impl Persistent {
    pub fn new(
        rank: &Rank,
        object: Object,
        sends: bool,
        peer: Option<usize>,
        tag: u32,
        partitions: Option<Object>,
    ) -> PyResult<Self> {
        let partitions = partitions
            .map(|count| natural::<usize>(count, "partitions", "a positive integer"))
            .transpose()?;
        let (array, mut anchor) = (Array::of(object, !sends, None)?, Anchor::default());
        anchor.add(object, &array, !sends)?;
        let end = call(object.py(), || {
            let (comm, buffer) = (&rank.comm, array.into_buffer()?);
            let request = match (sends, partitions) {
                (true, None) => comm.send_init(&buffer, peer, tag),
                (false, None) => comm.recv_init(&buffer, peer, tag),
                (true, Some(count)) => comm.psend_init(&buffer, count, peer, tag),
                (false, Some(count)) => comm.precv_init(&buffer, count, peer, tag),
            }?;
            Ok(End { rank: rank.clone(), request: RwLock::new(request), bell: Arc::default() })
        })?;
        Ok(Self { end: Owned::new(end), anchor })
    }

    pub fn step(&self, py: Python<'_>, named: &Option<Named>) -> PyResult<Step<'_>> {
        Ok(Step { end: self.end.get()?, named: named.clone(), producers: self.anchor.producers(py, named)? })
    }

    pub fn default_timeout(&self) -> Option<std::time::Duration> {
        self.end.get().ok()?.rank.comm.config().timeout
    }

    /// Ends the round if it is over, from the thread. If not, `waker` is woken when it is worth asking again.
    pub fn is_over(&self, waker: Option<&Waker>) -> Result<bool> {
        let end = self.end.get()?;
        let (core, waker) = (end.core(), waker.and_then(|waker| end.bell.enlist(Some(waker))));
        Ok(waker.map_or_else(|| core.test(), |waker| core.poll(&waker))?.is_some())
    }

    pub fn last_status(&self) -> Result<Status> {
        Ok(self.end.get()?.core().status()?.into())
    }

    fn mark(
        &self,
        py: Python<'_>,
        partitions: Vec<Range<usize>>,
        stream: Option<Named>,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        let step = self.step(py, &stream)?;
        call(py, || {
            Group::each(vec![step], |group| {
                group.follow_producers().and_then(|()| group.mark(&partitions, timeout))
            })
        })
    }
}

fn index(partition: Object) -> PyResult<usize> {
    natural(partition, "a partition", "an integer from 0 up")
}

fn one(partition: Object) -> PyResult<Range<usize>> {
    index(partition).map(|index| index..index + 1)
}

#[pymethods]
impl Persistent {
    /// How many partitions this end has: 1 if it is not partitioned, and 0 once it is freed.
    #[getter]
    fn partitions(&self, py: Python<'_>) -> PyResult<usize> {
        call(py, || Ok(self.end.get()?.core().partitions()))
    }

    /// Whether ``start`` has been called, and its wait has not.
    #[getter]
    pub fn is_active(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, || Ok(self.end.get()?.core().is_active()))
    }

    /// Its source, tag and length, and the path of the last round that has finished.
    #[getter]
    fn status(&self, py: Python<'_>) -> PyResult<Status> {
        call(py, || self.last_status())
    }

    /// Begin a round. It never waits, and may come before the peer has made its request.
    #[pyo3(signature = (*, stream = None, timeout = None))]
    fn start(&self, py: Python<'_>, stream: Option<Named>, timeout: Option<Timeout>) -> PyResult<()> {
        let step = self.step(py, &stream)?;
        self.anchor.mark_written(py)?;
        call(py, || start(vec![step], timeout))
    }

    /// For an active send, wait until the receiver has started the same round. Partitions then go straight to it.
    #[pyo3(signature = (*, stream = None, timeout = None))]
    fn prepare(&self, py: Python<'_>, stream: Option<Named>, timeout: Option<Timeout>) -> PyResult<()> {
        let step = self.step(py, &stream)?;
        call(py, || prepare(vec![step], timeout))
    }

    /// Let a partition travel. It never waits for the receiver.
    #[pyo3(signature = (partition, *, stream = None, timeout = None))]
    fn pready(&self, partition: Object, stream: Option<Named>, timeout: Option<Timeout>) -> PyResult<()> {
        self.mark(partition.py(), vec![one(partition)?], stream, timeout)
    }

    /// Mark the partitions of ``range(start, stop)``. Unlike MPI's, the range leaves ``stop`` out.
    #[pyo3(signature = (start, stop, *, stream = None, timeout = None))]
    fn pready_range(
        &self,
        start: Object,
        stop: Object,
        stream: Option<Named>,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        self.mark(start.py(), std::iter::once(index(start)?..index(stop)?).collect(), stream, timeout)
    }

    /// Mark some partitions, in any order.
    #[pyo3(signature = (partitions, *, stream = None, timeout = None))]
    fn pready_list(
        &self,
        partitions: Object,
        stream: Option<Named>,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        let list = partitions.try_iter()?.map(|partition| one(&partition?)).collect::<PyResult<_>>()?;
        self.mark(partitions.py(), list, stream, timeout)
    }

    /// Whether what follows may use a partition. A stream is made to wait for it, so there the answer is True.
    #[pyo3(signature = (partition, *, stream = None, timeout = None))]
    fn parrived(&self, partition: Object, stream: Option<Named>, timeout: Option<Timeout>) -> PyResult<bool> {
        let (step, index, mut arrived) = (self.step(partition.py(), &stream)?, index(partition)?, false);
        call(partition.py(), || {
            Group::each(vec![step], |group| {
                arrived = group.call(
                    timeout,
                    |all| all[0].parrived(index),
                    |on, all| on.parrived(all[0], index).map(|()| true),
                )?;
                if arrived { group.deliver() } else { Ok(()) }
            })
        })?;
        Ok(arrived)
    }

    /// Whether a partition has arrived by now, whatever memory it is in. It never waits.
    fn has_arrived(&self, partition: Object) -> PyResult<bool> {
        let (end, index) = (self.end.get()?, index(partition)?);
        call(partition.py(), || Ok(end.core().parrived(index)?))
    }

    /// End the round: make the stream wait until it is over, or block the thread.
    #[pyo3(signature = (*, stream = None, timeout = None))]
    fn wait(&self, py: Python<'_>, stream: Option<Named>, timeout: Option<Timeout>) -> PyResult<Status> {
        let step = self.step(py, &stream)?;
        call(py, || wait(vec![step], timeout).and_then(|()| self.last_status()))
    }

    /// End an active round by blocking the thread, whatever memory it is in.
    #[pyo3(signature = (*, timeout = None))]
    fn synchronize(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Status> {
        let end = self.end.get()?;
        call(py, || {
            let core = end.core();
            let status =
                timeout.map_or_else(|| core.wait(), |Timeout(limit)| core.with_timeout(limit).wait())?;
            Ok(status.into())
        })
    }

    /// Like ``synchronize``, but return False instead of waiting.
    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, || self.is_over(None))
    }

    fn _poll(&self, py: Python<'_>, wakeups: &Wakeups, token: u64) -> PyResult<bool> {
        call(py, || self.is_over(Some(&wakeups.waker(token))))
    }

    /// What a kernel needs to mark or await partitions: a NumPy array to pass as an ``sw_device_handle`` argument.
    ///
    /// Call it before the first start. The device array has to be contiguous.
    fn device_handle<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let end = self.end.get()?;
        let handle = call(py, || Ok(end.core().device_handle()?))?;
        package::handle_argument(py)?.call1((PyBytes::new(py, bytemuck::bytes_of(&handle)),))
    }

    /// Let go of the array, or raise if a round is active. Rounds that are queued finish first.
    fn free(&self, py: Python<'_>) -> PyResult<()> {
        let end = self.end.get()?;
        let busy = || invalid("free: another thread is in a call on the request");
        call(py, || Ok(end.request.try_write().ok_or_else(busy)?.free()?)).map(|()| self.anchor.release())
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let limit = this.get().default_timeout().map(|limit| limit.as_secs_f64());
        package::finish_round(this.py())?.call1((this, limit))?.call_method0("__await__")
    }
}

fn several(requests: Object) -> PyResult<Vec<Py<Persistent>>> {
    requests.try_iter()?.map(|request| Ok(request?.cast_into::<Persistent>()?.unbind())).collect()
}

fn ordered(
    py: Python<'_>,
    requests: &[Py<Persistent>],
    stream: Option<Named>,
    act: impl FnOnce(Vec<Step<'_>>) -> Result<()> + Send,
) -> PyResult<()> {
    let steps = requests.iter().map(|request| request.get().step(py, &stream)).collect::<PyResult<_>>()?;
    call(py, || act(steps))
}

fn on_thread<T: Send>(
    requests: Object,
    timeout: Option<Timeout>,
    act: impl FnOnce(Vec<&Core>) -> streamwire::Result<T> + Send,
) -> PyResult<T> {
    let (py, requests) = (requests.py(), several(requests)?);
    let step = |request| {
        Ok(Step {
            end: Py::<Persistent>::get(request).end.get()?,
            named: None,
            producers: Producers::default(),
        })
    };
    let steps = requests.iter().map(step).collect::<PyResult<_>>()?;
    call(py, || {
        Group { order: Order::Thread, steps }.call(timeout, act, |_, _| unreachable!("it has no stream"))
    })
}

/// Start several persistent requests: those of one stream in one launch.
#[pyfunction]
#[pyo3(signature = (requests, *, stream = None, timeout = None))]
pub fn start_all(requests: Object, stream: Option<Named>, timeout: Option<Timeout>) -> PyResult<()> {
    let (py, requests) = (requests.py(), several(requests)?);
    requests.iter().try_for_each(|request| request.get().anchor.mark_written(py))?;
    ordered(py, &requests, stream, |steps| start(steps, timeout))
}

/// Prepare several persistent requests.
#[pyfunction]
#[pyo3(signature = (requests, *, stream = None, timeout = None))]
pub fn prepare_all(requests: Object, stream: Option<Named>, timeout: Option<Timeout>) -> PyResult<()> {
    ordered(requests.py(), &several(requests)?, stream, |steps| prepare(steps, timeout))
}

/// Prepare the requests if none of them has to wait, and say whether it has.
#[pyfunction]
pub fn try_prepare_all(requests: Object) -> PyResult<bool> {
    on_thread(requests, None, |all| streamwire::try_prepare_all(all))
}

/// Block until the peers have made the requests that these go with.
///
/// It is optional, and moves the cost of matching, and its errors, ahead of the first round.
#[pyfunction(name = "match")]
#[pyo3(signature = (requests, *, timeout = None))]
pub fn match_all(requests: Object, timeout: Option<Timeout>) -> PyResult<()> {
    on_thread(requests, timeout, |all| streamwire::match_all(all))
}

/// Like ``match``, but say whether that has happened instead of waiting.
#[pyfunction]
pub fn try_match(requests: Object) -> PyResult<bool> {
    on_thread(requests, None, |all| streamwire::try_match_all(all))
}
