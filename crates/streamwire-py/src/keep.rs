//! References that keep arrays alive for their transfers.
//!
//! The library lets go of them on any thread and under its locks, where no Python code may run. So they are set aside,
//! and released at the end of a call or by the interpreter's main thread.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::Mutex;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::process;

/// An array from this size up is worth looking for at every call.
const LARGE: usize = 64 << 10;

/// The buffer protocol's view. It is in the stable ABI from 3.11 on, and is the same in 3.10.
#[repr(C)]
pub struct View {
    pub address: *mut c_void,
    object: *mut ffi::PyObject,
    pub nbytes: isize,
    pub itemsize: isize,
    pub read_only: c_int,
    pub ndim: c_int,
    pub format: *const std::ffi::c_char,
    pub shape: *const isize,
    pub strides: *const isize,
    private: [*mut c_void; 2],
}

// SAFETY: it is only read, and released with the interpreter's lock held.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

unsafe extern "C" {
    fn PyObject_GetBuffer(object: *mut ffi::PyObject, view: *mut View, flags: c_int) -> c_int;
    fn PyBuffer_Release(view: *mut View);
}

impl View {
    /// With strides, and with a format only on request, since NumPy has none for some types.
    pub fn of(object: &Bound<'_, PyAny>, with_format: bool) -> PyResult<Box<Self>> {
        let (mut view, flags) = (Box::<Self>::new_uninit(), if with_format { 0x1c } else { 0x18 });
        // SAFETY: the thread is attached, and the view is filled in if the call succeeds.
        match unsafe { PyObject_GetBuffer(object.as_ptr(), view.as_mut_ptr(), flags) } {
            // SAFETY: it has succeeded.
            0 => Ok(unsafe { view.assume_init() }),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    #[expect(clippy::boxed_local, reason = "a view may point into itself, and so must not move")]
    pub fn release(mut self: Box<Self>, _attached: Python<'_>) {
        // SAFETY: the thread is attached, and the view is released once.
        unsafe { PyBuffer_Release(&raw mut *self) }
    }
}

pub enum Reference {
    View(Box<View>),
    Object(Py<PyAny>),
    /// Its release may free device memory, which blocks while any stream waits for a peer.
    Freeing(Py<PyAny>),
}

impl Reference {
    #[inline]
    fn release(self, py: Python<'_>) {
        match self {
            Self::View(view) => view.release(py),
            // SAFETY: the thread is attached, and the object is alive.
            Self::Freeing(object) if unsafe { ffi::Py_REFCNT(object.as_ptr()) } == 1 => {
                ASIDE.lock().freeing.push(object);
                ANY_ASIDE.store(true, Ordering::Relaxed);
            }
            Self::Object(object) | Self::Freeing(object) => object.drop_ref(py),
        }
    }
}

/// May be dropped anywhere.
pub struct Keep {
    reference: Option<Reference>,
    large: bool,
}

struct Aside {
    ready: Vec<Reference>,
    /// They wait for a quiet moment.
    freeing: Vec<Py<PyAny>>,
    scheduled: bool,
    /// The interpreter is exiting.
    stopped: bool,
}

static ASIDE: Mutex<Aside> =
    Mutex::new(Aside { ready: Vec::new(), freeing: Vec::new(), scheduled: false, stopped: false });
static ANY_ASIDE: AtomicBool = AtomicBool::new(false);
static LARGE_ONES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IN_A_CALL: Cell<bool> = const { Cell::new(false) };
}

impl Keep {
    pub fn new(reference: Reference, nbytes: usize) -> Self {
        let large = nbytes >= LARGE;
        if large {
            LARGE_ONES.fetch_add(1, Ordering::Relaxed);
        }
        Self { reference: Some(reference), large }
    }

    /// For a thread that holds none of the library's locks.
    #[inline]
    pub fn release(mut self, py: Python<'_>) {
        self.reference.take().into_iter().for_each(|reference| reference.release(py));
    }

    /// Whether some large array may be waiting for its transfer's end to be noticed.
    pub fn any_large() -> bool {
        LARGE_ONES.load(Ordering::Relaxed) > 0
    }
}

impl Drop for Keep {
    fn drop(&mut self) {
        extern "C" fn on_main_thread(_: *mut c_void) -> c_int {
            if !process::is_forked() {
                ASIDE.lock().scheduled = false;
                Python::try_attach(release);
            }
            0
        }
        if self.large {
            LARGE_ONES.fetch_sub(1, Ordering::Relaxed);
        }
        let Some(reference) = self.reference.take() else { return };
        let mut aside = ASIDE.lock();
        aside.ready.push(reference);
        ANY_ASIDE.store(true, Ordering::Relaxed);
        if !(IN_A_CALL.get() || aside.scheduled || aside.stopped) {
            // SAFETY: any thread may call it while the interpreter runs, which it does until `stop` has had the lock.
            aside.scheduled =
                unsafe { ffi::Py_AddPendingCall(Some(on_main_thread), std::ptr::null_mut()) } == 0;
        }
    }
}

fn release(py: Python<'_>) {
    loop {
        let mut aside = ASIDE.lock();
        let Some(reference) = aside.ready.pop() else {
            let is_quiet = !aside.freeing.is_empty() && streamwire::is_quiet();
            let freed = if is_quiet { std::mem::take(&mut aside.freeing) } else { Vec::new() };
            ANY_ASIDE.store(!aside.freeing.is_empty(), Ordering::Relaxed);
            drop(aside);
            return drop(freed);
        };
        drop(aside);
        reference.release(py);
    }
}

/// Runs `body`, and then releases what has been set aside.
#[inline]
pub fn releasing<T>(py: Python<'_>, body: impl FnOnce() -> T) -> T {
    let outer = IN_A_CALL.replace(true);
    let value = body();
    IN_A_CALL.set(outer);
    if ANY_ASIDE.load(Ordering::Relaxed) && !process::is_forked() {
        release(py);
    }
    value
}

/// Keeps other threads away from an interpreter that is exiting.
pub fn stop() {
    ASIDE.lock().stopped = true;
}
