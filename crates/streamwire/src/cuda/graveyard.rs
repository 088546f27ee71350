//! Frees, unmaps and unregistrations, put off until a quiet moment.
//!
//! Each of them blocks while any stream of the process is parked, and the call that would release that stream may
//! be the thread's next one. So `Drop` only buries, and the user's calls reap when none of the library's work is
//! on any stream.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::device::Device;
use super::queue;

type Remains = (&'static Device, Box<dyn FnOnce() + Send>);

static BURIED: Mutex<Vec<Remains>> = Mutex::new(Vec::new());
static ANY_BURIED: AtomicBool = AtomicBool::new(false);
/// Shared by threads that queue work, so that no stream parks while one reaps.
static QUIET: RwLock<()> = RwLock::new(());

/// Has `release` run at the next quiet moment, with the context of `device` current. Makes no CUDA call.
pub(crate) fn bury(device: &'static Device, release: impl FnOnce() + Send + 'static) {
    let mut buried = BURIED.lock();
    buried.push((device, Box::new(release)));
    ANY_BURIED.store(true, Ordering::Relaxed);
}

/// Held while work is queued on a stream.
pub(crate) fn disturb() -> RwLockReadGuard<'static, ()> {
    QUIET.read_recursive()
}

/// Releases what is buried, if this is a quiet moment.
pub(crate) fn reap() {
    while ANY_BURIED.load(Ordering::Relaxed) {
        let Some(_quiet) = QUIET.try_write().filter(|_| queue::all_idle()) else { return };
        let remains = {
            let mut buried = BURIED.lock();
            ANY_BURIED.store(false, Ordering::Relaxed);
            std::mem::take(&mut *buried)
        };
        let current = cudarc::driver::result::ctx::get_current().ok().flatten();
        for (device, release) in remains {
            // A context that cannot be bound is lost, and its memory with it.
            let _ = device.bind();
            release();
        }
        if let Some(context) = current {
            // SAFETY: it was this thread's context a moment ago.
            let _ = unsafe { cudarc::driver::result::ctx::set_current(context) };
        }
    }
}
