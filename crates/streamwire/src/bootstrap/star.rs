//! An allgather through rank 0, for ranks whose launcher gives them only their numbers.

use std::fs::{self, DirBuilder};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{io, iter};

use parking_lot::Mutex;

use super::connection::Connection;
use super::gate::{self, Gate};
use super::muster::{Muster, answer, refuse};
use super::secret::Secret;
use super::{batches, launcher};
use crate::comm::assemble::Seat;
use crate::error::{Attempt, Error, ErrorKind, Result};
use crate::launch::directory;

/// How long a rank 0 that cannot listen looks for another rank 0 at its address.
const RIVAL_LIMIT: Duration = Duration::from_secs(1);

pub(crate) trait Gather: FnMut(&str) -> Result<Vec<String>> {}

impl<F: FnMut(&str) -> Result<Vec<String>>> Gather for F {}

/// What a rank knows before it has met the others.
#[derive(Debug, PartialEq)]
pub(crate) struct Invitation {
    pub rank: usize,
    pub size: usize,
    /// The same for all ranks, and for no other job that runs at the time.
    pub identity: String,
    /// Rank 0's `HOST:PORT`, unless all ranks are on this host.
    pub address: Option<String>,
}

/// This process's seat, and an allgather that waits `timeout` for the other ranks. Another thread's call waits until
/// the allgather is dropped.
pub(crate) fn enter(invitation: Invitation, timeout: Duration) -> Result<(Seat, impl Gather)> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock();
    let Invitation { rank, size, .. } = invitation;
    let muster = move || Muster {
        noun: "rank",
        number: rank,
        count: size,
        deadline: Instant::now().checked_add(timeout),
    };
    let purpose = format!("job {}", invitation.identity);
    let venue = Venue::of(&invitation, purpose).map_err(|error| error.in_call("init"))?;
    let mut links = venue.meet(muster()).map_err(|error| error.in_call("init"))?;
    let gather = move |mine: &str| {
        let _turn = &turn;
        let all = if rank == 0 {
            collect(&muster(), &mut links, mine)
        } else {
            ask(&muster(), &mut links[0], mine)
        };
        all.map_err(|error| error.in_call("init"))
    };
    let secret = invitation.address.is_some().then(|| venue.secret.bytes().into());
    Ok((Seat { secret, keeps_context: true, ..Seat::new(rank, size) }, gather))
}

enum Spot {
    Network(String),
    Socket(PathBuf),
}

/// Where rank 0 listens, from its call until every rank has come.
struct Venue {
    spot: Spot,
    secret: Secret,
    purpose: String,
}

impl Venue {
    fn of(invitation: &Invitation, purpose: String) -> Result<Self> {
        let (spot, secret) = match &invitation.address {
            Some(address) => (Spot::Network(address.clone()), Secret::find()?),
            // The folder keeps strangers out, so the secret need be none.
            None => {
                let name = &blake3::hash(purpose.as_bytes()).to_hex()[..20];
                (Spot::Socket(private_folder()?.join(name)), Secret::new("none")?)
            }
        };
        Ok(Self { spot, secret, purpose })
    }

    /// Gives rank 0 a connection to each other rank, and those one to rank 0.
    fn meet(&self, muster: Muster) -> Result<Vec<Connection>> {
        let mut head = if muster.number == 0 {
            match self.listen() {
                Ok(listener) => return self.host(listener, muster),
                // If it is taken by another rank 0 of this job, that one tells everybody.
                Err(error) => self.dial(Some(Instant::now() + RIVAL_LIMIT)).map_err(|_| {
                    let advice = format!("{} sets another address", launcher::RENDEZVOUS);
                    Error::new(error.kind(), format_args!("{error}; {advice}"))
                })?,
            }
        } else {
            self.dial(muster.deadline).map_err(|error| match error.kind() {
                ErrorKind::Timeout => Error::new(
                    ErrorKind::Timeout,
                    format_args!(
                        "rank 0 did not join, or began with another rank {}: {error}",
                        muster.number
                    ),
                ),
                _ => error,
            })?
        };
        muster.report(&mut head, ());
        muster.hear(&mut head).map(|()| vec![head])
    }

    fn host(&self, listener: OwnedFd, muster: Muster) -> Result<Vec<Connection>> {
        let mut gate = Gate::new(listener, &self.secret, &self.purpose);
        let members = muster.call::<()>(&mut gate);
        if let Spot::Socket(path) = &self.spot {
            // One that stays is replaced by the next job of this identity.
            let _ = fs::remove_file(path);
        }
        // Before any rank goes on, so that its next call finds rank 0's next call.
        drop(gate);
        let mut links: Vec<_> = members?.into_iter().map(|(link, ())| link).collect();
        tell(&muster, &mut links, &[answer(())]);
        Ok(links)
    }

    fn listen(&self) -> Result<OwnedFd> {
        match &self.spot {
            Spot::Network(address) => gate::listen(address),
            Spot::Socket(path) => {
                if UnixStream::connect(path)
                    .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
                {
                    fs::remove_file(path).to(format_args!("remove the dead socket {}", path.display()))?;
                }
                gate::listen_at(path)
            }
        }
    }

    fn dial(&self, deadline: Option<Instant>) -> Result<Connection> {
        match &self.spot {
            Spot::Network(address) => gate::dial(address, &self.secret, &self.purpose, deadline),
            Spot::Socket(path) => gate::dial_at(path, &self.secret, &self.purpose, deadline),
        }
    }
}

/// Rank 0's part of an allgather.
fn collect(muster: &Muster, links: &mut [Connection], mine: &str) -> Result<Vec<String>> {
    let hear = |(rank, link): (usize, &mut Connection)| {
        let line = link.recv(muster.deadline).map_err(|error| muster.lost(rank, link, &error))?;
        Ok(String::from_utf8_lossy(&line).into())
    };
    let all: Result<Vec<String>> =
        iter::once(Ok(mine.into())).chain((1..).zip(&mut *links).map(hear)).collect();
    match &all {
        Ok(all) => tell(muster, links, &batches(all).map(answer).collect::<Vec<_>>()),
        Err(error) => links.iter_mut().for_each(|link| refuse(link, error)),
    }
    all
}

/// A rank that has gone is found out when it is next heard.
fn tell(muster: &Muster, links: &mut [Connection], messages: &[Vec<u8>]) {
    for link in links {
        let _ = messages.iter().try_for_each(|message| link.send(message, muster.limit()));
    }
}

/// Another rank's part.
fn ask(muster: &Muster, head: &mut Connection, mine: &str) -> Result<Vec<String>> {
    // Rank 0 may have given its reason and hung up, which reading will tell.
    let _ = head.send(mine.as_bytes(), muster.limit());
    let mut all = Vec::with_capacity(muster.count);
    while all.len() < muster.count {
        all.extend(muster.hear::<Vec<String>>(head)?);
    }
    Ok(all)
}

/// A folder that only this user can enter, with a name that the other ranks can work out.
fn private_folder() -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let folder = directory::parent().join(format!("streamwire.{user}"));
    let made = DirBuilder::new().mode(0o700).create(&folder);
    let found = fs::symlink_metadata(&folder).or_else(|error| made.and(Err(error)));
    let found = found.to(format_args!("make {}", folder.display()))?;
    if !found.is_dir() || found.uid() != user || found.mode() & 0o077 != 0 {
        return Err(Error::invalid(format_args!(
            "{} is not a private directory of this user: remove it, or set TMPDIR",
            folder.display()
        )));
    }
    Ok(folder)
}
