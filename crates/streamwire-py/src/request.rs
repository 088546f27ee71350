//! Transfers that have been started, and not yet waited for.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use pyo3::prelude::*;
use streamwire::StreamRequest;

use crate::argument::Timeout;
use crate::awaiting::{self, Bell, Wakeups};
use crate::error::{Error, Result};
use crate::operand::Operand;
use crate::package;
use crate::process::{self, Owned, call};
use crate::rank::Job;
use crate::status::Status;
use crate::stream::{Named, Order};

pub enum Pending {
    Thread(streamwire::Request<'static>),
    Stream(StreamRequest),
    /// Its stream waits for it.
    Ordered(Arc<streamwire::Receipt>),
    Over(streamwire::Result<streamwire::Status>),
}

struct State {
    job: Arc<Job>,
    /// `None` only within a call.
    pending: Option<Pending>,
    /// Until what follows the transfer is queued or done.
    operand: Option<Operand>,
    order: Order,
    bell: Arc<Bell>,
}

/// A transfer that has been started. It can be awaited, under asyncio.
///
/// Dropping one that a stream orders is the same as ``wait``. Dropping a thread's receive withdraws it if it has no
/// message yet.
#[pyclass(frozen, module = "streamwire")]
pub struct Request {
    state: Owned<Mutex<State>>,
    /// `wait_any` has returned it.
    pub reported: AtomicBool,
}

impl State {
    fn limit(&mut self, timeout: Option<Timeout>) {
        let Some(Timeout(limit)) = timeout else { return };
        self.pending = self.pending.take().map(|pending| match pending {
            Pending::Thread(request) => Pending::Thread(request.with_timeout(limit)),
            Pending::Stream(request) => Pending::Stream(request.with_timeout(limit)),
            other => other,
        });
    }

    /// The thread has seen the transfer end.
    fn conclude(&mut self, outcome: streamwire::Result<streamwire::Status>) -> Result<streamwire::Status> {
        self.pending = Some(Pending::Over(outcome.clone()));
        self.operand = None;
        Ok(outcome?)
    }

    fn cancel(&mut self) -> bool {
        let is_cancelled = match &mut self.pending {
            Some(Pending::Thread(request)) => request.cancel(),
            Some(Pending::Stream(request)) => request.cancel(),
            _ => false,
        };
        // That takes in its outcome.
        is_cancelled && self.poll(None).is_some()
    }

    /// Makes its stream wait, if it has one and that has not been done.
    fn order(&mut self) -> Result<()> {
        let Some(Pending::Stream(request)) =
            self.pending.take_if(|pending| matches!(pending, Pending::Stream(_)))
        else {
            return Ok(());
        };
        match request.wait() {
            Ok(receipt) => self.pending = Some(Pending::Ordered(Arc::new(receipt))),
            Err(error) => return self.conclude(Err(error)).map(drop),
        }
        self.operand.take().map_or(Ok(()), |operand| operand.finish(&self.order))
    }

    fn poll(&mut self, waker: Option<&Waker>) -> Option<Result<streamwire::Status>> {
        let waker = self.bell.enlist(waker);
        let mut context = waker.as_ref().map(Context::from_waker);
        fn ready<T>(poll: Poll<T>) -> Option<T> {
            if let Poll::Ready(value) = poll { Some(value) } else { None }
        }
        let outcome = match (self.pending.as_mut()?, context.as_mut()) {
            (Pending::Over(outcome), _) => Some(outcome.clone()),
            (Pending::Thread(request), None) => request.test().transpose(),
            (Pending::Thread(request), Some(context)) => ready(Pin::new(request).poll(context)),
            (Pending::Stream(request), None) => request.test().transpose(),
            (Pending::Stream(request), Some(context)) => ready(Pin::new(request).poll(context)),
            (Pending::Ordered(receipt), None) => receipt.test().transpose(),
            (Pending::Ordered(receipt), Some(context)) => ready(Pin::new(&mut &**receipt).poll(context)),
        }?;
        Some(self.conclude(outcome))
    }
}

impl Drop for State {
    fn drop(&mut self) {
        let Some(Pending::Stream(request)) =
            self.pending.take_if(|pending| matches!(pending, Pending::Stream(_)))
        else {
            return;
        };
        let finish = || {
            // That makes its stream wait, and leaves a failure to the next call.
            drop(request);
            self.operand.take().map_or(Ok(()), |operand| operand.finish(&self.order))
        };
        process::guard_thread();
        Python::attach(|py| {
            py.detach(finish).unwrap_or_else(|error: Error| PyErr::from(error).write_unraisable(py, None));
        });
    }
}

impl Request {
    pub fn new(job: &Arc<Job>, pending: Pending, operand: Operand, order: Order) -> Self {
        let (job, pending, operand) = (Arc::clone(job), Some(pending), Some(operand));
        let state = State { job, pending, operand, order, bell: Arc::default() };
        Self { state: Owned::new(Mutex::new(state)), reported: AtomicBool::new(false) }
    }

    /// The outcome, if the transfer is over. If not, `waker` is woken when it is worth asking again.
    pub fn poll(&self, waker: Option<&Waker>) -> Result<Option<streamwire::Status>> {
        let Some(mut state) = self.state.get()?.try_lock() else {
            // Another thread is in a call on it, and says nothing when it is done.
            waker.inspect(|waker| waker.wake_by_ref());
            return Ok(None);
        };
        state.poll(waker).transpose()
    }

    /// Blocks the thread until the transfer is over.
    pub fn block(&self, timeout: Option<Timeout>) -> Result<streamwire::Status> {
        if let Some(mut state) = self.state.get()?.try_lock() {
            state.limit(timeout);
            match state.pending.take() {
                Some(Pending::Thread(request)) => return state.conclude(request.wait()),
                Some(Pending::Stream(request)) => return state.conclude(request.synchronize()),
                other => state.pending = other,
            }
        }
        awaiting::block_on("synchronize", timeout, |waker| self.poll(waker))
    }

    /// Makes whatever ordered the call wait, and `stream` too.
    pub fn finish(&self, stream: &Option<Named>, timeout: Option<Timeout>) -> Result<Status> {
        let mut state = awaiting::lock("wait", self.state.get()?, timeout)?;
        if matches!(state.order, Order::Thread) {
            drop(state);
            return self.block(timeout).map(Status::from);
        }
        state.limit(timeout);
        state.order()?;
        match &state.pending {
            Some(Pending::Ordered(receipt)) => {
                if stream.is_some() {
                    Order::of(&state.job, stream, None)?.wait_for(&state.order)?;
                }
                Ok(Arc::clone(receipt).into())
            }
            Some(Pending::Over(outcome)) => Ok(outcome.clone()?.into()),
            _ => unreachable!("it has been ordered"),
        }
    }
}

#[pymethods]
impl Request {
    /// Make the stream that started the transfer wait for it, and ``stream`` too. Without one, block the thread.
    #[pyo3(signature = (*, stream = None, timeout = None))]
    fn wait(&self, py: Python<'_>, stream: Option<Named>, timeout: Option<Timeout>) -> PyResult<Status> {
        call(py, || self.finish(&stream, timeout))
    }

    /// Block the thread until the transfer is over.
    #[pyo3(signature = (*, timeout = None))]
    fn synchronize(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Status> {
        call(py, || self.block(timeout).map(Status::from))
    }

    /// Whether the transfer is over. It never blocks, and raises if the transfer has failed.
    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, || Ok(self.poll(None)?.is_some()))
    }

    /// Take the transfer back if it is not matched yet, and say whether that worked. Its waits then raise ``Cancelled``.
    ///
    /// It is too late once a stream or another thread waits for it, and for a send that is complete without its receiver,
    /// as one to another host always is.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, || Ok(self.state.get()?.try_lock().is_some_and(|mut state| state.cancel())))
    }

    fn _poll(&self, py: Python<'_>, wakeups: &Wakeups, token: u64) -> PyResult<bool> {
        call(py, || Ok(self.poll(Some(&wakeups.waker(token)))?.is_some()))
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        package::finish(this.py())?.call1((this,))?.call_method0("__await__")
    }
}
