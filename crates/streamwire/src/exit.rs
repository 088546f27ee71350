//! What the library does when its process exits.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::sync::Once;

use crate::{endpoint, failure};

unsafe extern "C" {
    /// Like `atexit`, but the hook learns the exit status.
    fn on_exit(hook: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

pub(crate) fn install() {
    static HOOK: Once = Once::new();
    // SAFETY: the hook is a plain function, valid for the life of the process, and ignores its argument.
    HOOK.call_once(|| _ = unsafe { on_exit(hook, std::ptr::null_mut()) });
}

extern "C" fn hook(status: c_int, _: *mut c_void) {
    endpoint::deliver_at_exit(status == 0 && failure::unreported().is_none());
    let Some(error) = failure::unreported() else { return };
    let _ = writeln!(std::io::stderr(), "streamwire: a failure was never reported: {error}");
    if status == 0 {
        // SAFETY: flushing every C stream and then leaving at once are both allowed in an exit hook.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(1);
        }
    }
}
