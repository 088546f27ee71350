//! A socket that carries authenticated messages. It serves a poll loop as well as a thread that waits.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::secret::random_bytes;
pub(crate) use super::session::MAX_MESSAGE;
use super::session::{Pass, Role, Session};
use crate::interrupt;
use crate::link::private::Private;

/// Its errors speak of the other end as "it". Their kinds are `TimedOut`, also for an interrupt; `UnexpectedEof` or the
/// system's own, if it has gone; and `InvalidData`.
pub(crate) struct Connection {
    socket: Private,
    session: Session,
    /// How much of the session's output has been written.
    written: usize,
    peer: String,
}

impl Connection {
    pub(super) fn new(socket: Private, role: Role, pass: &Pass, peer: String) -> io::Result<Self> {
        // A Unix socket has no such option, and no need of it.
        let _ = rustix::net::sockopt::set_tcp_nodelay(&socket, true);
        Ok(Self { socket, session: Session::new(role, pass, random_bytes()?), written: 0, peer })
    }

    /// The other end's address, for messages.
    pub fn peer(&self) -> &str {
        &self.peer
    }

    /// A key that only the two ends have, and that is new for each connection.
    pub fn shared_key(&self) -> [u8; 32] {
        self.session.shared_key()
    }

    /// Sends a message of up to [`MAX_MESSAGE`] bytes, and those queued before it.
    pub fn send(&mut self, message: &[u8], deadline: Option<Instant>) -> io::Result<()> {
        if message.len() > MAX_MESSAGE {
            return Err(io::Error::new(ErrorKind::InvalidInput, "the message is too long"));
        }
        self.queue(message);
        self.finish(deadline)
    }

    /// Waits until everything that is queued has been written.
    pub fn finish(&mut self, deadline: Option<Instant>) -> io::Result<()> {
        while !self.flush()? {
            wait([(self.as_fd(), PollFlags::OUT)], deadline)?;
        }
        Ok(())
    }

    /// Waits for the next message. After a timeout it can be called again.
    pub fn recv(&mut self, deadline: Option<Instant>) -> io::Result<Vec<u8>> {
        loop {
            if let Some(message) = self.try_recv()? {
                return Ok(message);
            }
            wait([(self.as_fd(), PollFlags::IN)], deadline)?;
        }
    }

    /// Leaves a message of up to [`MAX_MESSAGE`] bytes for [`flush`](Self::flush) to write.
    pub fn queue(&mut self, message: &[u8]) {
        self.session.seal(message);
    }

    /// Writes what the socket takes, and says whether that was everything.
    pub fn flush(&mut self) -> io::Result<bool> {
        while let unwritten @ [_, ..] = &self.session.output[self.written..] {
            match send(&self.socket, unwritten, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
                Ok(count) => self.written += count,
                Err(Errno::AGAIN) => return Ok(false),
                Err(error) => return Err(error.into()),
            }
        }
        (self.session.output, self.written) = (Vec::new(), 0);
        Ok(true)
    }

    /// Gives the next message if it has come. It reads no further, so polling the socket tells of the rest.
    pub fn try_recv(&mut self) -> io::Result<Option<Vec<u8>>> {
        while let Some(completed) = self.read()? {
            if completed.is_some() {
                return Ok(completed);
            }
        }
        Ok(None)
    }

    /// What to poll the socket for.
    pub fn interest(&self) -> (BorrowedFd<'_>, PollFlags) {
        let writing = if self.session.output.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
        (self.as_fd(), PollFlags::IN | writing)
    }

    /// Takes the handshake as far as it goes without waiting, and says whether it is complete.
    pub(super) fn shake(&mut self) -> io::Result<bool> {
        loop {
            let flushed = self.flush()?;
            if self.session.is_open() {
                return Ok(flushed);
            }
            // The other end is told of a fault, if it still listens.
            if self.read().inspect_err(|_| _ = self.flush())?.is_none() {
                return Ok(false);
            }
        }
    }

    /// Reads once. Gives `None` if nothing has come, and otherwise the message that is now complete, if any.
    fn read(&mut self) -> io::Result<Option<Option<Vec<u8>>>> {
        let mut buffer = [0; 16 << 10];
        let wanted = self.session.wanted().min(buffer.len());
        match recv(&self.socket, &mut buffer[..wanted], RecvFlags::DONTWAIT) {
            Ok((0, _)) => Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection")),
            Ok((count, _)) => match self.session.handle(&buffer[..count]) {
                Ok(completed) => Ok(Some(completed)),
                Err(fault) => Err(io::Error::new(ErrorKind::InvalidData, fault)),
            },
            Err(Errno::AGAIN) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Lets a forked child keep the socket.
    pub fn bequeath(&self) -> RawFd {
        self.socket.bequeath()
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Waits until one of the descriptors is ready, or a short while has passed. Fails once the wait has to be given up.
pub(crate) fn wait<'a>(
    interests: impl IntoIterator<Item = (BorrowedFd<'a>, PollFlags)>,
    deadline: Option<Instant>,
) -> io::Result<()> {
    let now = Instant::now();
    interrupt::look(now);
    if interrupt::is_late(deadline) {
        return Err(io::Error::new(ErrorKind::TimedOut, "it did not answer in time"));
    }
    let pause = deadline.map_or(interrupt::INTERVAL, |deadline| interrupt::INTERVAL.min(deadline - now));
    let mut fds: Vec<_> =
        interests.into_iter().map(|(fd, flags)| PollFd::from_borrowed_fd(fd, flags)).collect();
    match poll(&mut fds, pause.try_into().ok().as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
