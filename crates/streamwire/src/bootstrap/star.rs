//! An allgather through rank 0, for ranks whose launcher gives them only their numbers.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io};

use parking_lot::Mutex;

use super::connection::{Connection, wait};
use super::gate::{self, Gate};
use super::muster::{Muster, answer, refuse};
use super::secret::Secret;
use super::{batches, launcher};
use crate::comm::assemble::Seat;
use crate::error::{Attempt, Error, ErrorKind, Result};
use crate::launch::directory;
use crate::link::place;
use crate::link::tenancy::Tenancy;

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
        may_restart: false,
    };
    let purpose = format!("job {}", invitation.identity);
    let venue = Venue::of(&invitation, purpose).map_err(|error| error.in_call("init"))?;
    let mut links = venue.meet(muster()).map_err(|error| error.in_call("init"))?;
    let secret = invitation.address.is_some().then(|| venue.secret.bytes().into());
    let gather = move |mine: &str| {
        // The venue's folder is seen to at the end, in case a rank dies before it has left that.
        let _kept = (&turn, &venue);
        let all = if rank == 0 {
            collect(&muster(), &mut links, mine)
        } else {
            ask(&muster(), &mut links[0], mine)
        };
        all.map_err(|error| error.in_call("init"))
    };
    Ok((Seat { secret, keeps_context: true, ..Seat::new(rank, size) }, gather))
}

enum Spot {
    Network(String),
    /// With this rank's hold on the socket's folder.
    Socket {
        path: PathBuf,
        folder: Tenancy,
    },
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
                let whose = format!("{} {} {purpose}", place::machine(), rustix::process::geteuid().as_raw());
                let name = format!("{}{}", directory::PREFIX, &blake3::hash(whose.as_bytes()).to_hex()[..20]);
                let folder = Tenancy::share(directory::parent().join(name))?;
                (Spot::Socket { path: folder.path.join("meeting"), folder }, Secret::new("none")?)
            }
        };
        Ok(Self { spot, secret, purpose })
    }

    /// Gives rank 0 a connection to each other rank, and those one to rank 0.
    fn meet(&self, muster: Muster) -> Result<Vec<Connection>> {
        let links = self.attend(muster);
        if let Spot::Socket { folder, .. } = &self.spot {
            folder.leave();
        }
        links
    }

    fn attend(&self, muster: Muster) -> Result<Vec<Connection>> {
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
        match muster.hear(&mut head) {
            Ok(()) => Ok(vec![head]),
            Err(error) => {
                muster.withdraw(head);
                Err(error)
            }
        }
    }

    fn host(&self, listener: OwnedFd, muster: Muster) -> Result<Vec<Connection>> {
        let mut gate = Gate::new(listener, &self.secret, &self.purpose);
        let members = muster.call::<()>(&mut gate);
        if let Spot::Socket { path, .. } = &self.spot {
            // It goes with the folder in any case.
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
            Spot::Socket { path, .. } => {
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
            Spot::Socket { path, .. } => gate::dial_at(path, &self.secret, &self.purpose, deadline),
        }
    }
}

/// Rank 0's part of an allgather.
fn collect(muster: &Muster, links: &mut [Connection], mine: &str) -> Result<Vec<String>> {
    let all = hear_all(muster, links, mine);
    match &all {
        Ok(all) => tell(muster, links, &batches(all).map(answer).collect::<Vec<_>>()),
        Err(error) => links.iter_mut().for_each(|link| refuse(link, error)),
    }
    all
}

/// Listens to every rank until the last has spoken, so that a slow one does not hide another's death.
fn hear_all(muster: &Muster, links: &mut [Connection], mine: &str) -> Result<Vec<String>> {
    let mut lines = vec![None; muster.count];
    lines[0] = Some(mine.to_owned());
    loop {
        for (rank, link) in (1..).zip(&mut *links) {
            if let Some(line) = link.try_recv().map_err(|error| muster.lost(rank, link, &error))? {
                lines[rank] = Some(String::from_utf8_lossy(&line).into());
            }
        }
        let Some(silent) = lines.iter().position(Option::is_none) else {
            return Ok(lines.into_iter().flatten().collect());
        };
        // It returns after a short while in any case.
        let link = &links[silent - 1];
        wait([link.interest()], muster.deadline).map_err(|error| muster.lost(silent, link, &error))?;
    }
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

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, LazyLock};
    use std::thread;

    use super::*;
    use crate::comm::assemble::assemble;
    use crate::config::{Config, Device};

    /// A rank of three, which would wait for a minute.
    fn arrive(rank: usize, job: &str) -> (Venue, Muster) {
        let invitation = Invitation { rank, size: 3, identity: String::new(), address: None };
        let deadline = Instant::now().checked_add(Duration::from_secs(60));
        let muster = Muster { noun: "rank", number: rank, count: 3, deadline, may_restart: false };
        (Venue::of(&invitation, format!("{job} {}", std::process::id())).unwrap(), muster)
    }

    fn meet(rank: usize, job: &str) -> Result<(Muster, Vec<Connection>)> {
        let (venue, muster) = arrive(rank, job);
        venue.meet(muster).map(|links| (muster, links))
    }

    #[track_caller]
    fn assert_lost(error: Option<Error>, rank: usize) {
        let error = error.expect("it has failed");
        assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
        assert!(error.to_string().contains(&format!("lost rank {rank} ")), "{error}");
    }

    #[test]
    fn a_death_in_any_round_fails_the_others_and_is_named() {
        for (victim, rounds) in (0..3).flat_map(|victim| (0..5).map(move |rounds| (victim, rounds))) {
            let join = |rank| {
                let ((muster, mut links), mut left) = (meet(rank, "rounds")?, 0..rounds);
                let config = Config { device: Device::None, ..Config::default() };
                assemble(Ok(config), Seat::new(rank, 3), |mine| match rank {
                    _ if rank == victim && left.next().is_none() => Err(Error::invalid("it dies")),
                    0 => collect(&muster, &mut links, mine),
                    _ => ask(&muster, &mut links[0], mine),
                })
            };
            thread::scope(|scope| {
                let ranks = [0, 1, 2].map(|rank| (rank, scope.spawn(move || join(rank).err())));
                for (_, survivor) in ranks.into_iter().filter(|(rank, _)| *rank != victim) {
                    assert_lost(survivor.join().unwrap(), victim);
                }
            });
        }
    }

    #[test]
    fn a_death_is_not_hidden_by_a_rank_that_is_slow() {
        let noticed = Barrier::new(2);
        thread::scope(|scope| {
            scope.spawn(|| (meet(1, "slow"), noticed.wait()));
            scope.spawn(|| drop(meet(2, "slow")));
            let error =
                meet(0, "slow").and_then(|(muster, mut links)| collect(&muster, &mut links, "")).err();
            noticed.wait();
            assert_lost(error, 2);
        });
    }

    #[test]
    fn a_death_is_not_hidden_by_a_rank_that_has_yet_to_come() {
        thread::scope(|scope| {
            let head = scope.spawn(|| meet(0, "absent").err());
            let (venue, muster) = arrive(1, "absent");
            muster.report(&mut venue.dial(muster.deadline).unwrap(), ());
            assert_lost(head.join().unwrap(), 1);
        });
    }

    #[test]
    fn a_rank_that_was_interrupted_may_come_again() {
        thread::scope(|scope| {
            let head = scope.spawn(|| meet(0, "again").unwrap().1.len());
            static START: LazyLock<Instant> = LazyLock::new(Instant::now);
            let interrupted = crate::interruptible(|| START.elapsed().as_millis() > 300, || meet(1, "again"));
            assert_eq!(interrupted.err().unwrap().kind(), ErrorKind::Timeout);
            let others = [1, 2].map(|rank| scope.spawn(move || meet(rank, "again").unwrap()));
            assert_eq!(head.join().unwrap(), 2);
            others.into_iter().for_each(|other| drop(other.join().unwrap()));
        });
    }
}
