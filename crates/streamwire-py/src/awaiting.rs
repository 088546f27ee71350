//! Waiting for several requests and channels, from a thread or an event loop.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use rustix::event::EventfdFlags;

use crate::argument::Timeout;
use crate::channel::Channel;
use crate::error::{Error, Result, exception};
use crate::persistent::{self, Persistent};
use crate::process::{self, call};
use crate::request::Request;
use crate::status::Status;
use crate::stream::Named;

/// A busy peer answers sooner than a thread can be woken.
const SPIN: Duration = Duration::from_micros(100);
/// How often a sleeping thread looks at signals.
const NAP: Duration = Duration::from_millis(50);

/// Lets several tasks wait for something that wakes only the last to ask.
#[derive(Default)]
pub struct Bell(Mutex<Vec<Waker>>);

impl Bell {
    /// Adds a waker, and returns one that wakes all, if there are any.
    pub fn enlist(self: &Arc<Self>, waker: Option<&Waker>) -> Option<Waker> {
        let mut wakers = self.0.lock();
        if let Some(waker) = waker.filter(|waker| !wakers.iter().any(|known| known.will_wake(waker))) {
            if wakers.len() == wakers.capacity() && wakers.len() >= 1024 {
                // Those that still wait ask again, and the rest are forgotten.
                wakers.drain(..).for_each(Waker::wake);
            }
            wakers.push(waker.clone());
        }
        (!wakers.is_empty()).then(|| Arc::clone(self).into())
    }

    pub fn ring(&self) {
        std::mem::take(&mut *self.0.lock()).into_iter().for_each(Waker::wake);
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Asks `poll` until it gives a value. Running out of time fails nothing but the wait.
pub fn block_on<T>(
    name: &str,
    timeout: Option<Timeout>,
    mut poll: impl FnMut(Option<&Waker>) -> Result<Option<T>>,
) -> Result<T> {
    thread_local! {
        static WAKER: Waker = Arc::new(Unpark(thread::current())).into();
    }
    if let Some(value) = poll(None)? {
        return Ok(value);
    }
    let (began, limit) = (Instant::now(), timeout.and_then(|Timeout(limit)| limit).unwrap_or(Duration::MAX));
    let (waker, mut looked) = (WAKER.with(Waker::clone), Duration::ZERO);
    loop {
        let waited = began.elapsed();
        if let Some(value) = poll((waited > SPIN).then_some(&waker))? {
            return Ok(value);
        }
        let due = waited - looked >= NAP;
        if due {
            looked = waited;
        }
        if waited >= limit || due && process::was_interrupted() {
            return Err(
                exception("Timeout", format_args!("{name}: nothing finished in time"), None, None).into()
            );
        }
        if waited > SPIN {
            // A lock that is let go wakes nobody.
            thread::park_timeout((waited / 8).min(NAP).min(limit - waited));
        } else {
            thread::yield_now();
        }
    }
}

/// Takes a lock that another thread may hold while it waits.
pub fn lock<'a, T>(name: &str, mutex: &'a Mutex<T>, timeout: Option<Timeout>) -> Result<MutexGuard<'a, T>> {
    block_on(name, timeout, |_| Ok(mutex.try_lock()))
}

struct Woken {
    fd: OwnedFd,
    tokens: Mutex<Vec<u64>>,
}

struct Token(Arc<Woken>, u64);

impl Wake for Token {
    fn wake(self: Arc<Self>) {
        self.0.tokens.lock().push(self.1);
        // It fails only when it is readable already.
        let _ = rustix::io::write(&self.0.fd, &1u64.to_ne_bytes());
    }
}

/// A descriptor that is readable when some of an event loop's tasks should look at their requests again.
#[pyclass(frozen, module = "streamwire._native")]
pub struct Wakeups(Arc<Woken>);

impl Wakeups {
    pub fn waker(&self, token: u64) -> Waker {
        Arc::new(Token(Arc::clone(&self.0), token)).into()
    }
}

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> std::io::Result<Self> {
        let fd = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Woken { fd, tokens: Mutex::default() })))
    }

    fn fileno(&self) -> i32 {
        self.0.fd.as_raw_fd()
    }

    /// The tokens of those tasks.
    fn take(&self) -> Vec<u64> {
        // It fails only when nothing has been written.
        let _ = rustix::io::read(&self.0.fd, &mut [0; 8]);
        std::mem::take(&mut self.0.tokens.lock())
    }
}

#[derive(FromPyObject)]
enum Waitable {
    Request(Py<Request>),
    Persistent(Py<Persistent>),
    Channel(Py<Channel>),
}

fn waitables(items: &Bound<'_, PyAny>) -> PyResult<Vec<Waitable>> {
    let read = |item: Bound<'_, PyAny>| {
        item.extract().map_err(|_| PyTypeError::new_err(format!("{item:?} is not a request or a channel")))
    };
    items.try_iter()?.map(|item| read(item?)).collect()
}

/// Block the thread until a request is over or a channel has a message, and return its index.
///
/// Requests that it has returned before, and persistent ones that are not active, are passed over, so it returns None
/// once there are no others. A request's failure is raised, with its ``index``. Running out of time fails no request.
#[pyfunction]
#[pyo3(signature = (items, *, timeout = None))]
pub fn wait_any(items: &Bound<'_, PyAny>, timeout: Option<Timeout>) -> PyResult<Option<usize>> {
    /// Each wait begins at another item, so that a busy channel starves none.
    static TURN: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
    process::check_not_forked()?;
    let (py, items) = (items.py(), waitables(items)?);
    let mut open = Vec::new();
    for (index, item) in items.iter().enumerate() {
        let is_open = match item {
            Waitable::Request(request) => !request.get().reported.load(Ordering::Relaxed),
            Waitable::Persistent(request) => request.get().is_active(py)?,
            Waitable::Channel(_) => true,
        };
        open.extend(is_open.then_some((index, item)));
    }
    let Some(first) = TURN.fetch_add(1, Ordering::Relaxed).checked_rem(open.len()) else { return Ok(None) };
    open.rotate_left(first);
    let look = |item: &Waitable, waker: Option<&Waker>| match item {
        Waitable::Request(request) => {
            let outcome = request.get().poll(waker).map(|status| status.is_some());
            request.get().reported.fetch_or(!matches!(outcome, Ok(false)), Ordering::Relaxed);
            outcome
        }
        Waitable::Persistent(request) => request.get().is_over(waker),
        Waitable::Channel(channel) => channel.get().poll(waker),
    };
    // A request has its own call's timeout.
    let default = || {
        open.iter().find_map(|(_, item)| match item {
            Waitable::Request(_) => None,
            Waitable::Persistent(request) => request.get().default_timeout(),
            Waitable::Channel(channel) => channel.get().default_timeout(),
        })
    };
    let timeout = timeout.or_else(|| Some(Timeout(default())));
    let (index, outcome) = call(py, || {
        block_on("wait_any", timeout, |waker| {
            Ok(open
                .iter()
                .map(|&(index, item)| (index, look(item, waker)))
                .find(|(_, outcome)| !matches!(outcome, Ok(false))))
        })
    })?;
    let Err(error) = outcome.map_err(PyErr::from) else { return Ok(Some(index)) };
    error.value(py).setattr("index", index)?;
    Err(error)
}

/// Call ``wait`` on several requests of any kind, and return their statuses.
///
/// All of them are waited for, and then the first failure is raised.
#[pyfunction]
#[pyo3(signature = (requests, *, stream = None, timeout = None))]
pub fn wait_all(
    requests: &Bound<'_, PyAny>,
    stream: Option<Named>,
    timeout: Option<Timeout>,
) -> PyResult<Vec<Status>> {
    let (py, items) = (requests.py(), waitables(requests)?);
    let mut rounds = Vec::new();
    for item in &items {
        match item {
            Waitable::Persistent(request) => rounds.push(request.get().step(py, &stream)?),
            Waitable::Channel(_) => {
                return Err(PyTypeError::new_err("wait_all takes requests, and no channels"));
            }
            Waitable::Request(_) => {}
        }
    }
    call(py, || {
        let began = Instant::now();
        let left = || {
            timeout.map(|Timeout(limit)| Timeout(limit.map(|limit| limit.saturating_sub(began.elapsed()))))
        };
        let waited = persistent::wait(rounds, timeout);
        let statuses = items.iter().map(|item| match item {
            Waitable::Request(request) => request.get().finish(&stream, left()),
            Waitable::Persistent(request) => request.get().last_status(),
            Waitable::Channel(_) => unreachable!("it has been refused"),
        });
        let statuses: Vec<_> = statuses.collect();
        waited.and(statuses.into_iter().collect::<std::result::Result<_, Error>>())
    })
}
