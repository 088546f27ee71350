//! The launcher's stdout or stderr, written without ever blocking the keeper.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};

use rustix::event::PollFlags;

use super::poller::{Poller, Ready};

const CAPACITY: usize = 256 << 10;

pub(super) struct Sink {
    /// `None` after a failed write. Output is then thrown away, so that no rank blocks.
    file: Option<File>,
    /// The most that one write takes without blocking, once the file polls as writable.
    burst: usize,
    queue: VecDeque<u8>,
}

impl Sink {
    pub(super) fn open(fd: BorrowedFd) -> io::Result<Self> {
        let shared = File::from(fd.try_clone_to_owned()?);
        let kind = shared.metadata()?.file_type();
        // O_NONBLOCK on the inherited description would reach the shell too, so open a private one.
        let private = (kind.is_fifo() || shared.is_terminal()).then(|| {
            let path = format!("/proc/self/fd/{}", fd.as_raw_fd());
            File::options().write(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
        });
        let (file, burst) = match private {
            Some(Ok(private)) => (private, usize::MAX),
            _ => (shared, if kind.is_file() { usize::MAX } else { libc::PIPE_BUF }),
        };
        Ok(Self { file: Some(file), burst, queue: VecDeque::new() })
    }

    pub(super) fn is_full(&self) -> bool {
        self.queue.len() >= CAPACITY
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        if self.file.is_some() {
            self.queue.extend(bytes);
        }
    }

    pub(super) fn register<'a>(&'a self, poller: &mut Poller<'a>) {
        if let Some(file) = self.file.as_ref().filter(|_| !self.is_empty()) {
            poller.add(file.as_fd(), PollFlags::OUT);
        }
    }

    /// Writes what the file will take. Fails at most once.
    pub(super) fn write(&mut self, ready: &Ready) -> io::Result<()> {
        let Some(file) = self.file.as_mut().filter(|file| ready.has(file)) else { return Ok(()) };
        let bytes = self.queue.as_slices().0;
        match file.write(&bytes[..bytes.len().min(self.burst)]) {
            Ok(count) => drop(self.queue.drain(..count)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => {
                self.file = None;
                self.queue.clear();
                return Err(error);
            }
        }
        Ok(())
    }
}
