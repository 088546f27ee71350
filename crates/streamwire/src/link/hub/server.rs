//! The thread that accepts a rank's connections, and reads them.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SocketFlags};

use super::{Hub, Socket};
use crate::error::Result;
use crate::link::frame::{Frame, HEADER, PAYLOAD};
use crate::link::private::Private;

/// What a hub tells its rank, from the hub's thread.
pub(crate) trait Listener {
    /// `rank` has said hello. The answer must be [sent](Socket::greet) if the socket was not dialled from here.
    fn connected(
        &self,
        rank: u32,
        can_read: bool,
        memory: Option<OwnedFd>,
        socket: &Arc<Socket>,
    ) -> Result<()>;
    fn received(&self, rank: u32, frame: Frame, payload: &[u8], fd: Option<OwnedFd>);
    /// The last socket to `rank` has closed, and all that it sent has been passed on.
    fn disconnected(&self, rank: u32);
}

impl Hub {
    /// Serves the sockets until the hub is shut, and then closes them.
    pub fn serve(&self, ranks: usize, listener: &impl Listener) {
        let listening = self.listening.lock().as_ref().map(|(fd, _)| Arc::clone(fd));
        let mut server =
            Server { ranks, listener, connections: Vec::new(), packet: vec![0; HEADER + PAYLOAD] };
        let arrivals = || self.door.arrivals.lock().as_mut().map(std::mem::take);
        while let Some(arrivals) = arrivals() {
            let arrived = arrivals.into_iter().map(|fd| self.door.socket(fd, None));
            let new: Vec<_> = arrived.chain(std::mem::take(&mut *self.door.dialled.lock())).collect();
            server.connections.extend(new.into_iter().map(Connection::new));

            let fixed = [Some(self.door.wake.as_fd()), listening.as_deref().map(AsFd::as_fd)];
            let (fixed, ready) = server.poll(fixed.into_iter().flatten());
            self.door.wake.answer();
            server.serve(&ready);
            if let Some(listening) = listening.as_ref().filter(|_| fixed[1]) {
                server
                    .connections
                    .extend(accept(listening).map(|fd| Connection::new(self.door.socket(fd, None))));
            }
        }
        for connection in server.connections {
            // Others hold the socket too, so dropping it would not close it.
            let _ = net::shutdown(&connection.socket.fd, net::Shutdown::Both);
        }
    }
}

/// The folder keeps other users out. This also does if its permissions are changed.
fn accept(listening: &Private) -> Option<OwnedFd> {
    let fd = net::accept_with(listening, SocketFlags::CLOEXEC).ok()?;
    (net::sockopt::socket_peercred(&fd).ok()?.uid == rustix::process::geteuid()).then_some(fd)
}

struct Connection {
    socket: Arc<Socket>,
    /// Known once it has been dialled or has said hello.
    rank: Option<u32>,
    greeted: bool,
}

impl Connection {
    fn new(socket: Arc<Socket>) -> Self {
        Self { rank: socket.dialled, socket, greeted: false }
    }
}

struct Server<'a, L> {
    ranks: usize,
    listener: &'a L,
    connections: Vec<Connection>,
    packet: Vec<u8>,
}

impl<L: Listener> Server<'_, L> {
    /// Waits, and says which of `others` and which connections are ready.
    fn poll<'f>(&'f self, others: impl Iterator<Item = BorrowedFd<'f>>) -> (Vec<bool>, Vec<bool>) {
        let sockets = self.connections.iter().map(|Connection { socket, .. }| {
            PollFd::new(
                &socket.fd,
                if socket.is_flushed() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT },
            )
        });
        let mut fds: Vec<_> =
            sockets.chain(others.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))).collect();
        // An interrupted wait reports nothing as ready, and is repeated.
        let _ = rustix::event::poll(&mut fds, None);
        let mut ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        (ready.split_off(self.connections.len()), ready)
    }

    fn serve(&mut self, ready: &[bool]) {
        for index in (0..ready.len()).rev().filter(|&index| ready[index]) {
            let socket = Arc::clone(&self.connections[index].socket);
            socket.flush(&mut socket.outbox.lock());
            if self.read(index) {
                continue;
            }
            let _ = net::shutdown(&socket.fd, net::Shutdown::Both);
            socket.outbox.lock().clear();
            // Two ranks that dial each other at once have two sockets.
            if let Some(rank) = self.connections.swap_remove(index).rank
                && self.connections.iter().all(|other| other.rank != Some(rank))
            {
                self.listener.disconnected(rank);
            }
        }
    }

    /// Handles a batch of packets. `false` means that the connection is over.
    fn read(&mut self, index: usize) -> bool {
        let connection = &mut self.connections[index];
        for _ in 0..64 {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut rights = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            let len = match net::recvmsg(
                &connection.socket.fd,
                &mut [IoSliceMut::new(&mut self.packet)],
                &mut rights,
                flags,
            ) {
                Ok(message) => message.bytes,
                // A reset only says that the peer left something unread. What it sent is still to come.
                Err(Errno::INTR | Errno::CONNRESET) => continue,
                Err(error) => return error == Errno::AGAIN,
            };
            let fd = rights.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
                _ => None,
            });
            match (Frame::decode(&self.packet[..len]), connection.rank.filter(|_| connection.greeted)) {
                (Some((frame, payload)), Some(rank)) => self.listener.received(rank, frame, payload, fd),
                (Some((Frame::Hello { rank, can_read }, _)), None) if rank < self.ranks as u64 => {
                    (connection.rank, connection.greeted) = (Some(rank as u32), true);
                    if let Err(error) =
                        self.listener.connected(rank as u32, can_read != 0, fd, &connection.socket)
                    {
                        eprintln!("streamwire: dropping the connection to rank {rank}: {error}");
                        return false;
                    }
                }
                _ => return false,
            }
        }
        true
    }
}
