//! A signal that a process sends itself while it is computing.
//!
//! One from outside nearly always finds its victim asleep or in a system call, and so never in the middle of an update
//! of shared memory.

use std::sync::OnceLock;
use std::time::Duration;
use std::{io, mem, ptr};

use crate::ledger::{Page, now};

static AMBUSH: OnceLock<(&'static Page, libc::c_int)> = OnceLock::new();

extern "C" fn spring(_: libc::c_int) {
    if let Some(&(ledger, signal)) = AMBUSH.get() {
        ledger.struck.set_time(now());
        // SAFETY: it has no preconditions, and is allowed in a handler.
        unsafe { libc::raise(signal) };
    }
}

/// Raises `signal` once the process has run for `delay` more in user mode. Only the first call counts.
pub fn lay(ledger: &'static Page, signal: libc::c_int, delay: Duration) -> io::Result<()> {
    if AMBUSH.set((ledger, signal)).is_err() {
        return Ok(());
    }
    // SAFETY: all zeros are valid for both structures, the pointers are to locals, and the handler only uses atomics,
    // reads the clock and raises a signal.
    let failed = unsafe {
        let (mut action, mut timer): (libc::sigaction, libc::itimerval) = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (spring as *const () as usize, libc::SA_RESTART);
        timer.it_value.tv_usec = delay.subsec_micros().max(1).into();
        libc::sigaction(libc::SIGVTALRM, &action, ptr::null_mut()) != 0
            || libc::setitimer(libc::ITIMER_VIRTUAL, &timer, ptr::null_mut()) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}
