//! A rank's sockets: where it listens, and how it dials and writes to its peers.

mod server;

use std::any::Any;
use std::collections::VecDeque;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
    SocketType,
};

pub(crate) use self::server::Listener;
use super::frame::Frame;
use super::handles::Handles;
use super::knocker::Knocker;
use super::private::Private;
use crate::error::{Attempt, Result};

type Packet = (Vec<u8>, Option<Arc<Private>>);

/// One end of a connection. Frames that the kernel has no room for wait in its outbox.
pub(crate) struct Socket {
    fd: Private,
    /// The rank that it was dialled to, or `None` if it was accepted.
    pub dialled: Option<u32>,
    outbox: Mutex<VecDeque<Packet>>,
    door: Arc<Door>,
}

impl Socket {
    fn write(
        &self,
        packet: &[u8],
        fd: Option<BorrowedFd<'_>>,
        flags: SendFlags,
    ) -> rustix::io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        if fd.is_some() {
            rights.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
        }
        net::sendmsg(&self.fd, &[IoSlice::new(packet)], &mut rights, flags | SendFlags::NOSIGNAL)
    }

    /// Sends the first frame, for which there is always room.
    pub fn greet(&self, hello: Frame, memory: BorrowedFd<'_>) {
        // A peer that is gone shows up as a closed socket.
        let _ = self.write(&hello.encode(), Some(memory), SendFlags::empty());
    }

    pub fn send(&self, frame: Frame, payload: &[u8]) {
        self.post(([&frame.encode(), payload].concat(), None));
    }

    pub fn send_descriptor(&self, frame: Frame, fd: Arc<Private>) {
        self.post((frame.encode().into(), Some(fd)));
    }

    fn post(&self, packet: Packet) {
        let mut outbox = self.outbox.lock();
        outbox.push_back(packet);
        if outbox.len() == 1 && !self.flush(&mut outbox) {
            self.door.wake.knock();
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.outbox.lock().is_empty()
    }

    /// Whether the outbox is empty afterwards.
    fn flush(&self, outbox: &mut VecDeque<Packet>) -> bool {
        while let Some((packet, fd)) = outbox.front() {
            match self.write(packet, fd.as_deref().map(AsFd::as_fd), SendFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM | Errno::TOOMANYREFS) => {
                    return false;
                }
                _ => outbox.pop_front(),
            };
        }
        true
    }
}

/// The way in to a hub, for sockets made in this process.
pub(crate) struct Door {
    wake: Knocker,
    /// `None` once the hub is shut.
    arrivals: Mutex<Option<Vec<OwnedFd>>>,
    dialled: Mutex<Vec<Arc<Socket>>>,
    /// Owns device memory of the rank that other threads' kernels use in place, for as long as any of those ranks.
    pub lasting: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Door {
    pub fn new() -> Result<Arc<Self>> {
        let wake = Knocker::new()?;
        let (dialled, lasting) = Default::default();
        Ok(Arc::new(Self { wake, arrivals: Mutex::new(Some(Vec::new())), dialled, lasting }))
    }

    /// Refuses new connections and ends the hub's thread.
    pub fn shut(&self) {
        *self.arrivals.lock() = None;
        self.dialled.lock().clear();
        self.wake.knock();
    }

    fn socket(self: &Arc<Self>, fd: OwnedFd, dialled: Option<u32>) -> Arc<Socket> {
        Arc::new(Socket { fd: fd.into(), dialled, outbox: Mutex::default(), door: Arc::clone(self) })
    }
}

/// Where the other ranks are found.
pub(crate) enum Directory {
    /// Each listens on a socket in this private folder, under the name on its card.
    Folder(PathBuf),
    /// They are threads of this process.
    Doors(Vec<Arc<Door>>),
}

fn new_socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
        .to("create a socket")
}

pub(crate) struct Hub {
    pub door: Arc<Door>,
    directory: Directory,
    /// With its name.
    listening: Mutex<Option<(Arc<Private>, String)>>,
    /// They stand in for a folder that no launcher would remove, and that is therefore gone already.
    pub handles: Option<Handles>,
}

impl Hub {
    /// From here on peers can connect, though they get no answer until [`Self::serve`] runs.
    pub fn open(directory: Directory, rank: usize, name: &str) -> Result<Self> {
        let (door, listening) = match &directory {
            Directory::Doors(doors) => (Arc::clone(&doors[rank]), None),
            Directory::Folder(folder) => {
                let (fd, path) = (new_socket()?, folder.join(name));
                let listen =
                    || net::bind(&fd, &SocketAddrUnix::new(&path)?).and_then(|()| net::listen(&fd, 4096));
                listen().to(format_args!("listen on {}", path.display()))?;
                (Door::new()?, Some((Arc::new(fd.into()), name.into())))
            }
        };
        Ok(Self { door, directory, listening: Mutex::new(listening), handles: None })
    }

    /// Connects to `rank` and says hello. `false` means that it is gone.
    pub fn dial(&self, rank: u32, name: &str, hello: Frame, memory: BorrowedFd<'_>) -> Result<bool> {
        let fd = match &self.directory {
            Directory::Folder(folder) => {
                let fd = new_socket()?;
                let path = self.handles.as_ref().map_or_else(|| folder.join(name), |all| all.path(name));
                let address = SocketAddrUnix::new(path).to("name a peer's socket")?;
                match rustix::io::retry_on_intr(|| net::connect(&fd, &address)) {
                    Err(Errno::NOENT | Errno::CONNREFUSED) => return Ok(false),
                    connected => connected.to(format_args!("connect to rank {rank}"))?,
                }
                fd
            }
            Directory::Doors(doors) => {
                let pair =
                    net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None);
                let ((ours, theirs), door) = (pair.to("create a socket")?, &doors[rank as usize]);
                let Some(()) = door.arrivals.lock().as_mut().map(|all| all.push(theirs)) else {
                    return Ok(false);
                };
                door.wake.knock();
                ours
            }
        };
        let socket = self.door.socket(fd, Some(rank));
        socket.greet(hello, memory);
        self.door.dialled.lock().push(socket);
        self.door.wake.knock();
        Ok(true)
    }

    /// Whether a rank that no longer answers left without closing.
    pub fn was_abandoned(&self, name: &str) -> bool {
        match (&self.handles, &self.directory) {
            (Some(handles), _) => handles.is_unclosed(name),
            (None, Directory::Folder(folder)) => folder.join(name).exists(),
            (None, Directory::Doors(_)) => false,
        }
    }

    /// Unless that is `in_order`, ranks that come later find it [abandoned](Self::was_abandoned).
    pub fn shut(&self, in_order: bool) {
        if let (Some((_open, name)), Directory::Folder(folder), true) =
            (self.listening.lock().take(), &self.directory, in_order)
        {
            match &self.handles {
                Some(handles) => handles.mark_closed(&name),
                // It goes with the folder in any case.
                None => _ = std::fs::remove_file(folder.join(name)),
            }
        }
        self.door.shut();
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.shut(true);
    }
}
