//! Has the kernel kill a rank's process group when the keeper dies, even if the launcher dies with it.
//!
//! The rank inherits the reading end of a pipe that only the keeper can write to. That end is set to signal the group
//! when something happens on it, and the only thing that ever does is the closing of the other.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// The libc crate lacks it for glibc. Only PA-RISC has another number.
const F_SETSIG: libc::c_int = 10;

/// Kills the group when it is closed.
pub(super) struct Tether {
    _writer: PipeWriter,
}

impl Tether {
    /// `command` must lead a process group of its own.
    pub(super) fn tie(command: &mut Command) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        // SAFETY: The closure only makes system calls, and does not allocate.
        unsafe {
            command.pre_exec(move || {
                arm(&reader);
                Ok(())
            })
        };
        Ok(Self { _writer: writer })
    }
}

fn arm(reader: &PipeReader) {
    let group = -rustix::process::getpid().as_raw_pid();
    for (what, value) in [
        (libc::F_SETOWN, group),
        (F_SETSIG, libc::SIGKILL),
        (libc::F_SETFL, libc::O_ASYNC),
        (libc::F_SETFD, 0),
    ] {
        // SAFETY: The descriptor is open, and each of these commands takes an integer.
        if unsafe { libc::fcntl(reader.as_raw_fd(), what, value) } == -1 {
            // A sandbox may lack one of them. The job then runs without this safeguard.
            break;
        }
    }
}
