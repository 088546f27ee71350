//! The socket at which a rank hands out its job's report.
//!
//! Its name is abstract, so that it goes with its process and is found under any launcher. That name says whose it is.
//! It has no permissions, so each end checks the other's user.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, BufReader, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use rustix::net::{self, SendFlags, SocketFlags};
use rustix::process::geteuid;

use super::process::{is_stopped, lineage};
use super::{JobId, Report};
use crate::error::{Attempt, Error, ErrorKind, Result};
use crate::link::private::Private;

/// How long a rank waits for the others' accounts.
pub(crate) const SURVEY: Duration = Duration::from_secs(2);
/// How long either end waits for the other, beyond that.
const PATIENCE: Duration = Duration::from_secs(2);
/// How many ranks of a job are tried.
const ATTEMPTS: usize = 3;

fn prefix() -> String {
    format!("streamwire/{}/", geteuid().as_raw())
}

fn address(job: JobId, rank: u32, process: u32) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("{}{job}/{rank}/{process}", prefix()))
}

fn is_ours(socket: impl AsFd) -> bool {
    net::sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == geteuid())
}

/// A rank's end.
pub(crate) struct Hatch(Private);

impl Hatch {
    pub fn open(job: JobId, rank: u32) -> Result<Self> {
        let listen = || {
            let listener = UnixListener::bind_addr(&address(job, rank, std::process::id())?)?;
            listener.set_nonblocking(true).map(|()| OwnedFd::from(listener))
        };
        listen().to("listen for `streamwire status`").map(|fd| Self(fd.into()))
    }

    /// Whoever has come for a report, unless that is another user.
    pub fn accept(&self) -> rustix::io::Result<Option<Client>> {
        let socket = net::accept_with(&self.0, SocketFlags::CLOEXEC)?;
        net::sockopt::set_socket_timeout(&socket, net::sockopt::Timeout::Send, Some(PATIENCE))?;
        Ok(is_ours(&socket).then(|| Client(socket.into())))
    }
}

impl AsFd for Hatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(crate) struct Client(Private);

impl Write for Client {
    /// It raises no SIGPIPE, which a program in C may not ignore.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(&self.0, bytes, SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A job of this user's with ranks on this host.
#[derive(Clone, Debug)]
pub struct LiveJob {
    id: JobId,
    /// Those ranks, each with its process.
    ranks: BTreeSet<(u32, u32)>,
}

/// The jobs that have ranks in the caller's network namespace, and are past `init`. It contacts none of them.
pub fn jobs() -> Result<Vec<LiveJob>> {
    let (sockets, prefix) =
        (fs::read("/proc/net/unix").to("list the host's sockets")?, format!(" @{}", prefix()));
    let parse = |line: &str| {
        let mut parts = line.split_once(&prefix)?.1.split('/');
        let id = JobId(u32::from_str_radix(parts.next()?, 16).ok()?);
        Some((id, (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?)))
    };
    let mut jobs = BTreeMap::<_, BTreeSet<_>>::new();
    for (id, rank) in String::from_utf8_lossy(&sockets).lines().filter_map(parse) {
        jobs.entry(id).or_default().insert(rank);
    }
    Ok(jobs.into_iter().map(|(id, ranks)| LiveJob { id, ranks }).collect())
}

impl LiveJob {
    /// The eight hexadecimal digits by which reports and traces know it.
    pub fn id(&self) -> String {
        self.id.to_string()
    }

    /// Whether one of its ranks is `process`, or descends from it, as from a launcher.
    #[doc(hidden)]
    pub fn descends_from(&self, process: u32) -> bool {
        self.ranks.iter().any(|&(_, own)| lineage(own).any(|ancestor| ancestor == process))
    }

    /// Has one of those ranks ask all the others, on whatever host. It gives them two seconds.
    pub fn report(&self) -> Result<Report> {
        let mut cause = "they are stopped".into();
        for &(rank, process) in self.ranks.iter().filter(|&&(_, process)| !is_stopped(process)).take(ATTEMPTS)
        {
            match self.ask(rank, process) {
                Ok(report) => return Ok(report),
                Err(error) => cause = format!("rank {rank}: {error}"),
            }
        }
        Err(Error::new(
            ErrorKind::PeerLost,
            format_args!("job {}'s ranks on this host do not answer: {cause}", self.id),
        ))
    }

    fn ask(&self, rank: u32, process: u32) -> io::Result<Report> {
        let socket = UnixStream::connect_addr(&address(self.id, rank, process)?)?;
        if !is_ours(&socket) {
            return Err(io::Error::other("its socket is another user's"));
        }
        socket.set_read_timeout(Some(SURVEY + PATIENCE))?;
        Ok(serde_json::from_reader(BufReader::new(socket))?)
    }
}
