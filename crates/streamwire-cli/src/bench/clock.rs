//! Times that the processes of one host can compare.

use std::time::Duration;

/// `CLOCK_MONOTONIC`, whose readings, unlike an `Instant`, can be passed between processes.
pub fn now() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local. The call cannot fail for this clock.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Sleeps, and spins for the last millisecond.
pub fn await_time(due: Duration) {
    std::thread::sleep(due.saturating_sub(now() + Duration::from_millis(1)));
    while now() < due {}
}
