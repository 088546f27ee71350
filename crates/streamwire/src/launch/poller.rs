//! One wait of the keeper's loop: each part says what it waits for, then asks what is ready.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

#[derive(Default)]
pub(super) struct Poller<'fd> {
    fds: Vec<PollFd<'fd>>,
    deadline: Option<Instant>,
}

impl<'fd> Poller<'fd> {
    pub(super) fn add(&mut self, fd: BorrowedFd<'fd>, flags: PollFlags) {
        self.fds.push(PollFd::from_borrowed_fd(fd, flags));
    }

    pub(super) fn wake_at(&mut self, time: Option<Instant>) {
        self.deadline = self.deadline.into_iter().chain(time).min();
    }

    pub(super) fn wait(mut self) -> io::Result<Ready> {
        let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        match poll(&mut self.fds, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(Ready(
            self.fds.iter().filter(|fd| !fd.revents().is_empty()).map(|fd| fd.as_fd().as_raw_fd()).collect(),
        ))
    }
}

pub(super) struct Ready(BTreeSet<RawFd>);

impl Ready {
    pub(super) fn has(&self, fd: impl AsFd) -> bool {
        self.0.contains(&fd.as_fd().as_raw_fd())
    }
}
