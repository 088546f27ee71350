//! Channels of arrays and objects.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::exceptions::{PyException, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use smallvec::SmallVec;
use streamwire::Parcel;

use crate::argument::{self, Timeout};
use crate::array::Array;
use crate::awaiting::{self, Bell, Wakeups};
use crate::codec::{self, Pickles};
use crate::error::{Error, Result};
use crate::memory::Allocator;
use crate::message::Options;
use crate::operand::{Lasts, Operand};
use crate::package;
use crate::process::{self, Owned, call};
use crate::rank::Rank;
use crate::stream::{Named, Order};

struct End {
    rank: Rank,
    /// `None` with the null peer.
    lane: Option<streamwire::Channel>,
    /// A receive has its [`Turn`].
    is_busy: AtomicBool,
    /// A message that a receive has refused or given up, which stays the next one.
    refused: Mutex<Option<Parcel>>,
    bell: Arc<Bell>,
}

/// One end of an ordered stream of messages between two ranks. Get one from ``Comm.channel``.
///
/// A message is any number of items: device arrays, host arrays and Python objects, nested as you like.
#[pyclass(frozen, module = "streamwire")]
pub struct Channel {
    end: Owned<End>,
    peer: Option<usize>,
    /// The number that both ends give it.
    #[pyo3(get)]
    id: u32,
}

type Parts = SmallVec<[(Operand, Order); 2]>;

fn timed(lane: &streamwire::Channel, timeout: Option<Timeout>) -> Cow<'_, streamwire::Channel> {
    timeout.map_or(Cow::Borrowed(lane), |Timeout(limit)| Cow::Owned(lane.with_timeout(limit)))
}

impl Options<'_> {
    fn arrays(&self, objects: &Bound<'_, PyList>, writes: bool) -> PyResult<SmallVec<[Array; 2]>> {
        objects.iter().map(|object| self.array(&object, writes)).collect()
    }

    fn parts(&self, arrays: SmallVec<[Array; 2]>) -> Result<Parts> {
        arrays.into_iter().map(|array| self.alone(array, Lasts::ForTheCall)).collect()
    }

    /// Receives all of a message's parts, or none if they are not there in time. With `is_read`, the thread waits for the
    /// stream that the call names.
    fn fill(
        &self,
        lane: &streamwire::Channel,
        parcel: &mut Parcel,
        mut arrays: SmallVec<[Array; 2]>,
        is_read: bool,
        patience: Patience,
    ) -> Result<bool> {
        let by_thread = |index| {
            self.stream.is_none() && arrays.get(index).is_some_and(|array: &Array| array.producer.is_none())
        };
        if !patience.wait(|waker| Ok(lane.poll_parts(parcel, by_thread, waker)?))? {
            return Ok(false);
        }
        if self.stream.is_some() {
            // The program has had no chance to order a new array's library after the stream that it names.
            arrays.iter_mut().for_each(Array::order_both_ways);
        }
        for (out, order) in self.parts(arrays)? {
            process::undisturbed(|| {
                lane.recv_part(parcel, out.target(), order.stream())?;
                out.finish(&order)
            })?;
        }
        if is_read && self.stream.is_some() {
            Order::Thread.wait_for(&Order::of(&self.rank.job, &self.stream, None)?)?;
        }
        Ok(true)
    }

    /// What `recv` returns, once the arrays are filled.
    fn items<'py>(
        &self,
        head: &[u8],
        objects: &Bound<'py, PyList>,
        later: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let pickles = if self.rank.comm.config().pickle { Pickles::Load } else { Pickles::Refuse };
        if later.is_none() {
            return bare(codec::decode(head, objects, pickles)?);
        }
        bare(codec::decode(head, &package::finish_arrays(objects.py())?.call1((objects, later))?, pickles)?)
    }

    /// Copies what has been received of a message's `count` parts back into it.
    fn put_back(
        &self,
        lane: &streamwire::Channel,
        parcel: &mut Parcel,
        objects: &Bound<'_, PyList>,
        count: usize,
    ) -> PyResult<()> {
        let arrays = self.arrays(&objects.get_slice(0, count - parcel.parts()), false)?;
        call(objects.py(), || {
            process::undisturbed(|| {
                self.parts(arrays)?.into_iter().rev().try_for_each(|(data, order)| {
                    lane.put_back(parcel, data.source(), order.stream())?;
                    data.finish(&order)
                })
            })
        })
    }
}

/// How long a receive may wait.
#[derive(Clone, Copy)]
enum Patience {
    /// It gives no message instead.
    None,
    Until(Option<Instant>),
}

impl Patience {
    fn left(self) -> Option<Duration> {
        match self {
            Self::None => Some(Duration::ZERO),
            Self::Until(deadline) => deadline.map(|at| at.saturating_duration_since(Instant::now())),
        }
    }

    /// Says whether `poll` has said yes.
    fn wait(self, mut poll: impl FnMut(Option<&Waker>) -> Result<bool>) -> Result<bool> {
        match poll(None)? {
            false if matches!(self, Self::Until(_)) => {
                let limit = Some(Timeout(self.left()));
                awaiting::block_on("channel recv", limit, |waker| Ok(poll(waker)?.then_some(true)))
            }
            answer => Ok(answer),
        }
    }
}

/// One receive's hold on a channel, until it has used its message or put it back. So no other receive overtakes it, or
/// waits for a later message while this one comes back.
struct Turn<'a> {
    end: &'a End,
    parcel: Option<Parcel>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if let Some(parcel) = self.parcel.take() {
            *self.end.refused.lock() = Some(parcel);
        }
        self.end.is_busy.store(false, Ordering::Release);
        self.end.bell.ring();
    }
}

impl End {
    fn limit(&self, timeout: Option<Timeout>) -> Option<Duration> {
        timeout.map_or(self.rank.comm.config().timeout, |Timeout(limit)| limit)
    }

    fn patience(&self, timeout: Option<Timeout>) -> Patience {
        Patience::Until(self.limit(timeout).and_then(|limit| Instant::now().checked_add(limit)))
    }

    /// Waits for a turn and for the next message.
    fn next(&self, lane: &streamwire::Channel, patience: Patience) -> Result<Option<Turn<'_>>> {
        let mut has_waited = false;
        let has_turn = patience.wait(|waker| {
            waker.inspect(|waker| _ = self.bell.enlist(Some(waker)));
            let is_busy = self.is_busy.swap(true, Ordering::Acquire);
            has_waited |= is_busy;
            Ok(!is_busy)
        })?;
        if !has_turn {
            return Ok(None);
        }
        let mut turn = Turn { end: self, parcel: self.refused.lock().take() };
        if turn.parcel.is_none() {
            turn.parcel = Some(match patience {
                Patience::None if !lane.poll(None) => return Ok(None),
                Patience::Until(Some(_)) if has_waited => lane.with_timeout(patience.left()).recv(),
                _ => lane.recv(),
            }?);
        }
        Ok(Some(turn))
    }
}

fn bare(items: Bound<'_, PyTuple>) -> PyResult<Bound<'_, PyAny>> {
    if items.len() == 1 { items.get_item(0) } else { Ok(items.into_any()) }
}

impl Channel {
    pub fn new(rank: &Rank, peer: Option<usize>, id: u32) -> PyResult<Self> {
        let lane = peer.map(|peer| rank.comm.channel(peer, id)).transpose().map_err(Error::from)?;
        let (is_busy, refused, bell) = Default::default();
        let end = End { rank: rank.clone(), lane, is_busy, refused, bell };
        Ok(Self { end: Owned::new(end), peer, id })
    }

    /// Whether `recv` would return without waiting for the sender. If not, `waker` is woken when that may have changed.
    pub fn poll(&self, waker: Option<&Waker>) -> Result<bool> {
        let end = self.end.get()?;
        let waker = end.bell.enlist(waker);
        let Some(lane) = &end.lane else { return Ok(true) };
        if end.is_busy.load(Ordering::Acquire) {
            return Ok(false);
        }
        if let Some(parcel) = end.refused.lock().as_mut() {
            return Ok(lane.poll_parts(parcel, |_| false, waker.as_ref())?);
        }
        Ok(lane.poll(waker.as_ref()))
    }

    pub fn default_timeout(&self) -> Option<Duration> {
        self.end.get().ok()?.limit(None)
    }

    /// Receives the next message, or gives `None` if that would have to wait and `waits` is false.
    fn receive<'py>(
        &self,
        out: &Bound<'py, PyTuple>,
        stream: Option<Named>,
        timeout: Option<Timeout>,
        waits: bool,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (py, end) = (out.py(), self.end.get()?);
        let Some(lane) = &end.lane else {
            return if out.is_empty() { Ok(py.None().into_bound(py)) } else { bare(out.clone()) }.map(Some);
        };
        let (lane, options) = (timed(lane, timeout), Options { rank: &end.rank, stream, timeout });
        let patience = if waits { end.patience(timeout) } else { Patience::None };

        // Until a part of it is received, any failure leaves the message in the channel.
        let Some(mut turn) = call(py, || end.next(&lane, patience))? else { return Ok(None) };
        let Some(parcel) = &mut turn.parcel else { return Ok(None) };
        let (objects, later) = self.destinations(parcel.head(), out, &end.rank)?;
        let (count, mut has_failed) = (parcel.parts(), false);
        let mut receive = || {
            if !objects.is_empty() {
                let arrays = options.arrays(&objects, true)?;
                // JAX and unpickling read arrays at once, and know nothing of the stream that the call names.
                let is_read = !later.is_none() || codec::has_pickled_arrays(parcel.head());
                let fill = || {
                    let filled = options.fill(&lane, parcel, arrays, is_read, patience);
                    has_failed = filled.is_err() && !process::has_raised() && parcel.parts() < count;
                    filled
                };
                if !call(py, fill)? {
                    return Ok(None);
                }
            }
            let items = options.items(parcel.head(), &objects, &later);
            has_failed = items.as_ref().is_err_and(|error| error.is_instance_of::<PyException>(py));
            // A handler that ran only after the return would raise before the program had the message.
            items.and_then(|items| py.check_signals().map(|()| Some(items)))
        };
        let outcome = receive();
        let is_used = has_failed || matches!(outcome, Ok(Some(_)));
        if is_used || options.put_back(&lane, parcel, &objects, count).is_err() {
            turn.parcel = None;
        }
        outcome
    }

    /// The arrays that a message goes into, and whether any of them is to be converted afterwards.
    fn destinations<'py>(
        &self,
        head: &[u8],
        out: &Bound<'py, PyTuple>,
        rank: &Rank,
    ) -> PyResult<(Bound<'py, PyList>, Bound<'py, PyAny>)> {
        let py = out.py();
        let descriptions = codec::descriptions(py, head)?;
        if descriptions.len()? == 0 && out.is_empty() {
            return Ok((PyList::empty(py), py.None().into_bound(py)));
        }
        let outline = if out.is_empty() {
            None
        } else {
            Some(codec::decode(head, &package::slots(py)?.call1((descriptions.len()?,))?, Pickles::Outline)?)
        };
        let maker = Allocator(Owned::new(Arc::clone(&rank.job)));
        package::destinations(py)?.call1((descriptions, outline, out, maker))?.extract()
    }
}

#[pymethods]
impl Channel {
    /// The rank at the other end, or ``NULL``.
    #[getter]
    fn peer<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        argument::peer(py, self.peer)
    }

    /// Send one message. Each array goes as it is at this point of its stream, and may be changed or dropped at once.
    ///
    /// It does not wait for the receiver, within ``staging_limit``. If an item cannot be sent, nothing is.
    #[pyo3(signature = (*items, stream = None, timeout = None))]
    fn send(
        &self,
        items: &Bound<'_, PyTuple>,
        stream: Option<Named>,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        let end = self.end.get()?;
        if items.is_empty() {
            return Err(PyTypeError::new_err("a message needs at least one item"));
        }
        let Some(lane) = &end.lane else { return Ok(()) };
        let options = Options { rank: &end.rank, stream, timeout };
        let (head, objects) = codec::encode(items, end.rank.comm.config().pickle)?;
        let arrays = options.arrays(&objects, false)?;
        call(items.py(), || {
            let parts = options.parts(arrays)?;
            timed(lane, timeout)
                .send(&head, parts.iter().map(|(data, order)| (data.source(), order.stream())))?;
            parts.into_iter().try_for_each(|(data, order)| data.finish(&order))
        })
    }

    /// Receive the next message: its one item, or a tuple of several.
    ///
    /// Arrays are new, of the sender's library, dtype and shape. It waits for the sender's call but not for its GPU:
    /// device arrays are filled on the current stream.
    ///
    /// Each of ``out`` takes the place of an item: an array to fill, None, or a list or dict of those. If one does not
    /// fit, it raises ValueError and the message stays the next one, as it does after a timeout or Ctrl-C.
    #[pyo3(signature = (*out, stream = None, timeout = None))]
    fn recv<'py>(
        &self,
        out: &Bound<'py, PyTuple>,
        stream: Option<Named>,
        timeout: Option<Timeout>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.receive(out, stream, timeout, true).map(|items| items.expect("it has waited for the message"))
    }

    /// Like ``recv``, but wait in asyncio's event loop. Cancelling it loses no message.
    #[pyo3(signature = (*out, stream = None, timeout = None))]
    fn recv_async<'py>(
        this: &Bound<'py, Self>,
        out: &Bound<'py, PyTuple>,
        stream: Option<&Bound<'py, PyAny>>,
        timeout: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, limit) = (this.py(), timeout.map(|timeout| timeout.extract::<Timeout>()).transpose()?);
        let limit = this.get().end.get()?.limit(limit);
        package::receive(py)?.call1((this, out, stream, timeout, limit.map(|limit| limit.as_secs_f64())))
    }

    /// Whether ``recv`` would return, or raise, without waiting for the sender.
    fn ready(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, || self.poll(None))
    }

    /// Wait for the next message, and drop it unread.
    #[pyo3(signature = (*, timeout = None))]
    fn discard(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        let end = self.end.get()?;
        call(py, || {
            end.lane.as_ref().map_or(Ok(()), |lane| {
                let lane = timed(lane, timeout);
                let parcel = end.next(&lane, end.patience(timeout))?.and_then(|mut turn| turn.parcel.take());
                Ok(parcel.map_or(Ok(()), |parcel| lane.discard(parcel))?)
            })
        })
    }

    fn _poll(&self, py: Python<'_>, wakeups: &Wakeups, token: u64) -> PyResult<bool> {
        call(py, || self.poll(Some(&wakeups.waker(token))))
    }

    /// Like ``recv``, but return a tuple of its result, or None instead of waiting for the sender.
    fn _try_recv<'py>(
        &self,
        out: &Bound<'py, PyTuple>,
        stream: Option<Named>,
        timeout: Option<Timeout>,
    ) -> PyResult<Option<(Bound<'py, PyAny>,)>> {
        Ok(self.receive(out, stream, timeout, false)?.map(|items| (items,)))
    }

    fn __repr__(&self) -> String {
        format!(
            "<Channel {} with {}>",
            self.id,
            self.peer.map_or("NULL".into(), |peer| format!("rank {peer}"))
        )
    }
}
