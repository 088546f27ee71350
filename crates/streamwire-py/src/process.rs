//! The interpreter around a call: its lock, its signals, its forks and its exit.

use std::cell::RefCell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::error::{Result, exception};
use crate::keep;
use crate::rank::Job;

/// The jobs that this process has joined and not left.
static JOBS: Mutex<Vec<Arc<Job>>> = Mutex::new(Vec::new());
static IN_A_JOB: AtomicBool = AtomicBool::new(false);
/// The parent was in a job at the fork. Its memory and sockets are not this process's to use.
static FORKED: AtomicBool = AtomicBool::new(false);
/// How many forks lie between this process and the one that loaded the module.
static GENERATION: AtomicUsize = AtomicUsize::new(0);
/// The interpreter is about to exit.
static EXITING: AtomicBool = AtomicBool::new(false);
/// Python functions that are queued on streams.
pub static QUEUED: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// What a signal's handler has raised during the thread's call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// The C library's `struct _pthread_cleanup_buffer`, which it fills in.
type Cleanup = [usize; 4];

unsafe extern "C" {
    fn _pthread_cleanup_push(
        buffer: *mut Cleanup,
        routine: extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
    fn _pthread_cleanup_pop(buffer: *mut Cleanup, execute: std::ffi::c_int);
}

/// A handler that `pthread_exit` runs before it unwinds any frame, as it does for a buffer that is not on the stack.
struct ExitHandler(*mut Cleanup);

impl ExitHandler {
    fn new() -> Self {
        extern "C" fn hold(_: *mut c_void) {
            while EXITING.load(Ordering::Acquire) {
                std::thread::sleep(Duration::from_secs(3600));
            }
        }
        let buffer = Box::into_raw(Box::<Cleanup>::default());
        // SAFETY: the buffer is large enough, and stays where it is until it has been popped.
        unsafe { _pthread_cleanup_push(buffer, hold, std::ptr::null_mut()) };
        Self(buffer)
    }
}

impl Drop for ExitHandler {
    fn drop(&mut self) {
        // SAFETY: its own thread is ending, and so has popped every later handler. Nothing refers to the buffer then.
        unsafe {
            _pthread_cleanup_pop(self.0, 0);
            drop(Box::from_raw(self.0));
        }
    }
}

/// Makes this thread sleep for good if the exiting interpreter ends it, as Python does itself from 3.14 on.
///
/// Earlier ones call `pthread_exit` wherever a daemon thread takes their lock: at the end of a call, or in Python code
/// that a call runs. That unwinding crashes in this module's frames.
#[inline]
pub fn guard_thread() {
    thread_local! {
        static HANDLER: ExitHandler = ExitHandler::new();
    }
    // It fails only in a thread that is ending anyway.
    let _ = HANDLER.try_with(|_| ());
}

pub fn is_forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

fn forked() -> PyErr {
    let cause = "this process is a fork of a rank, and cannot communicate: start ranks with spawn or `streamwire run`";
    exception("Closed", cause, None, None)
}

pub fn check_not_forked() -> PyResult<()> {
    if is_forked() { Err(forked()) } else { Ok(()) }
}

/// Something of the library's, which a forked child can neither use nor drop.
pub struct Owned<T> {
    value: ManuallyDrop<T>,
    generation: usize,
}

impl<T> Owned<T> {
    pub fn new(value: T) -> Self {
        extern "C" fn in_child() {
            GENERATION.fetch_add(1, Ordering::Relaxed);
            EXITING.store(false, Ordering::Relaxed);
            QUEUED.store(0, Ordering::Relaxed);
            FORKED.fetch_or(IN_A_JOB.load(Ordering::Relaxed), Ordering::Relaxed);
        }
        static HOOK: Once = Once::new();
        // SAFETY: the hook is a plain function that only uses atomics.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self { value: ManuallyDrop::new(value), generation: GENERATION.load(Ordering::Relaxed) }
    }

    pub fn get(&self) -> PyResult<&T> {
        guard_thread();
        if self.generation == GENERATION.load(Ordering::Relaxed) { Ok(&self.value) } else { Err(forked()) }
    }

    /// For what only reads plain fields.
    pub fn peek(&self) -> impl Deref<Target = T> {
        &*self.value
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.generation == GENERATION.load(Ordering::Relaxed) {
            // SAFETY: it is dropped once, and not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

fn is_main_thread() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

/// Whether this thread is still running although the main one has begun to exit.
pub fn is_left_behind() -> bool {
    EXITING.load(Ordering::Acquire) && !is_main_thread()
}

/// Runs the handlers of signals that have come, which only the main thread does. Says whether one has raised.
pub fn was_interrupted() -> bool {
    let raised =
        is_main_thread().then(|| Python::try_attach(|py| py.check_signals().err())).flatten().flatten();
    raised.map(|error| RAISED.set(Some(error))).is_some()
}

/// Whether a signal's handler has ended a wait of this thread's [`call`].
pub fn has_raised() -> bool {
    RAISED.with_borrow(Option::is_some)
}

/// Makes library calls, within a [`call`], that Ctrl-C must not end.
pub fn undisturbed<T>(calls: impl FnOnce() -> T) -> T {
    streamwire::interruptible(|| false, calls)
}

/// Makes library calls while other Python threads run. Ctrl-C ends their waits.
#[inline]
pub fn call<T: Send>(py: Python<'_>, calls: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    guard_thread();
    let outcome = keep::releasing(py, || py.detach(|| streamwire::interruptible(was_interrupted, calls)));
    match RAISED.take() {
        Some(raised) => Err(raised),
        None => Ok(outcome?),
    }
}

pub fn enter(job: &Arc<Job>) {
    JOBS.lock().push(Arc::clone(job));
    IN_A_JOB.store(true, Ordering::Relaxed);
}

pub fn leave(job: &Arc<Job>) {
    let mut jobs = JOBS.lock();
    jobs.retain(|other| !Arc::ptr_eq(other, job));
    IN_A_JOB.store(!jobs.is_empty(), Ordering::Relaxed);
}

/// Leaves every job, before the interpreter exits. With `failed`, what is queued fails instead of finishing.
#[pyfunction]
pub fn finalize(py: Python<'_>, failed: bool) -> PyResult<()> {
    EXITING.store(true, Ordering::Release);
    if is_forked() {
        return Ok(());
    }
    let jobs = std::mem::take(&mut *JOBS.lock());
    let outcome = call(py, || {
        let leave = if failed { streamwire::Comm::abort } else { streamwire::Comm::close_at_exit };
        // Side by side, since ranks need not have joined their jobs in one order.
        std::thread::scope(|scope| {
            jobs.iter().skip(1).for_each(|job| _ = scope.spawn(|| leave(job.comm.clone())));
            jobs.first().inspect(|job| leave(job.comm.clone()));
        });
        while !failed && QUEUED.load(Ordering::Acquire) > 0 && !was_interrupted() {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    });
    keep::stop();
    outcome
}
