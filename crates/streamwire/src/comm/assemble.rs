//! Makes a job of ranks that have an allgather, whatever has started them.

use std::io;
use std::path::PathBuf;

use cudarc::driver::sys;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use streamwire_proto::VERSION;

use super::Comm;
use crate::config::{self, Config, Engine, Link};
use crate::cuda::device::{Device, gpus, is_loaded};
use crate::endpoint::Endpoint;
use crate::error::{Attempt, Error, ErrorKind, Result};
use crate::link::card::{Card, random};
use crate::link::handles::Handles;
use crate::link::hub::{Directory, Door, Hub};
use crate::link::network::{JobKey, Network, Opening};
use crate::link::place::{Place, Site};
use crate::link::single_copy;
use crate::link::tenancy::Tenancy;

/// The most ranks that a job can have, on all its hosts.
pub(crate) const MAX_JOB_RANKS: usize = 1 << 16;
/// Far more than any rank has to say in one round.
pub(crate) const MAX_SAYING: usize = 64 << 10;

/// A rank's place in a job, as its launcher gives it.
pub(crate) struct Seat {
    pub rank: usize,
    pub size: usize,
    /// What all members know and the allgather never carries. Without one, the allgather has to be private.
    pub secret: Option<Vec<u8>>,
    /// A private folder that the launcher has made for its ranks on this host, and will remove.
    pub folder: Option<PathBuf>,
    /// With `device=auto`, a thread that has a current CUDA context keeps that GPU.
    pub keeps_context: bool,
}

impl Seat {
    pub fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, secret: None, folder: None, keeps_context: false }
    }
}

/// A rank's first words.
#[derive(Serialize, Deserialize)]
struct Arrival {
    rank: usize,
    place: Place,
    /// Rank 0's goes into the job's key.
    nonce: [u64; 4],
}

/// Every rank calls it. It calls `gather` a few times, each with one line of at most [`MAX_SAYING`] bytes, and that
/// returns every rank's line in rank order. A failure on one rank fails the call on all, unless `gather` fails.
pub(crate) fn assemble(
    config: Result<Config>,
    seat: Seat,
    gather: impl FnMut(&str) -> Result<Vec<String>>,
) -> Result<Comm> {
    let Seat { rank, size, .. } = seat;
    if !(1..=MAX_JOB_RANKS).contains(&size) {
        return Err(Error::invalid(format_args!("a job has 1 to {MAX_JOB_RANKS} ranks, not {size}")));
    }
    let mut ranks = Ranks { size, gather };

    let (config, arrivals) = ranks.step(|| {
        let config = config?;
        config.validate()?;
        let place = Place::here(&config, &seat.folder.clone().unwrap_or_else(std::env::temp_dir));
        Ok((config, Arrival { rank, place, nonce: random()? }))
    })?;
    if let Some((index, stray)) = arrivals.iter().enumerate().find(|(index, one)| one.rank != *index) {
        let claim = stray.rank;
        return Err(Error::invalid(format_args!(
            "the allgather's rank {index} of {size} calls itself rank {claim}"
        )));
    }
    let key = JobKey::new(seat.secret.as_deref().unwrap_or_default(), arrivals[0].nonce);
    let sites = Site::of_all(&arrivals.into_iter().map(|arrival| arrival.place).collect::<Vec<_>>());
    let site = sites[rank];
    let roommates: Vec<_> = (0..size).filter(|&other| sites[other].room == site.room).collect();
    let local_rank = roommates.partition_point(|&other| other < rank);

    let ((opening, device), mut cards) = ranks.step(|| {
        let current = seat.keeps_context.then(|| current_gpu(&config)).flatten();
        let device = choose_device(&config, current.unwrap_or(local_rank))?;
        let (card, opening) = introduce(&config, &sites, site, device)?;
        Ok(((opening, device), card))
    })?;
    Card::check_agreement(&cards)?;
    warn_of_turns(&config, &cards, rank);

    // Ranks that are all killed while they have a folder of their own leave it behind, so nothing slow is done then.
    let neighbour = cards[roommates[(local_rank + 1) % roommates.len()]].process;
    let readable = !config.single_copy || single_copy::probe(neighbour);
    let (created, findings) = ranks.step(|| {
        let created = (local_rank == 0 && seat.folder.is_none()).then(Tenancy::create).transpose()?;
        let folder = created.as_ref().map(|tenancy| tenancy.path.clone());
        Ok((created, (readable, key.fingerprint(), folder)))
    })?;
    if let Some(other) = findings.iter().position(|(_, fingerprint, _)| *fingerprint != findings[0].1) {
        return Err(Error::invalid(format_args!("rank {other} has another secret than rank 0")));
    }
    // A process admits only one ancestor, so what the program or its MPI has chosen stays if it serves.
    if config.single_copy && roommates.iter().any(|&other| !findings[other].0) {
        single_copy::launcher().inspect(|&launcher| single_copy::admit_descendants_of(launcher));
    }

    let ((mut hub, tenancy), _) = ranks.step(|| {
        let made = findings[roommates[0]].2.clone();
        let tenancy = created.map(Ok).or_else(|| made.clone().map(Tenancy::enter)).transpose()?;
        let folder = made.or(seat.folder).ok_or_else(|| garbled(roommates[0]))?;
        Ok(((Hub::open(Directory::Folder(folder), rank, &cards[rank].name)?, tenancy), ()))
    })?;

    let contacts = cards.iter_mut().map(|card| card.contact.take()).collect();
    cards.iter_mut().filter(|card| card.site.machine != site.machine).for_each(Card::forget_hardware);
    // No rank goes on before all can answer.
    let (comm, _) = ranks.step(|| {
        let names = roommates.iter().map(|&other| cards[other].name.as_str());
        hub.handles = tenancy.as_ref().map(|tenancy| Handles::open(&tenancy.path, names)).transpose()?;
        tenancy.as_ref().inspect(|tenancy| tenancy.leave());
        let network = opening.map(|opening| Network::new(opening, rank, key, contacts)).transpose()?;
        Ok((Comm::new(Endpoint::new(key.id(), rank, config, cards, hub, network, device)?), ()))
    })?;
    Ok(comm)
}

/// Makes a job of threads.
pub(super) fn in_this_process(size: usize, config: &Config) -> Result<Vec<Comm>> {
    config.validate()?;
    let (sites, key) = (vec![Site::default(); size], JobKey::new(&[], random()?));
    let introduce = |rank| {
        let device = choose_device(config, rank)?;
        introduce(config, &sites, sites[rank], device).map(|(card, opening)| (card, (opening, device)))
    };
    let (mut cards, rest): (Vec<_>, Vec<_>) = (0..size).map(introduce).collect::<Result<_>>()?;
    let contacts: Vec<_> = cards.iter_mut().map(|card| card.contact.take()).collect();
    let doors = (0..size).map(|_| Door::new()).collect::<Result<Vec<_>>>()?;
    let join = |(rank, (opening, device)): (_, (Option<_>, _))| {
        let hub = Hub::open(Directory::Doors(doors.clone()), rank, "")?;
        let network =
            opening.map(|opening| Network::new(opening, rank, key, contacts.clone())).transpose()?;
        Ok(Comm::new(Endpoint::new(key.id(), rank, config.clone(), cards.clone(), hub, network, device)?))
    };
    rest.into_iter().enumerate().map(join).collect()
}

/// A rank's card, and its way into the network if the job needs one.
fn introduce(
    config: &Config,
    all: &[Site],
    own: Site,
    device: Option<&'static Device>,
) -> Result<(Card, Option<Opening>)> {
    let mut card = Card::new(config, own, device.map(|device| device.info))?;
    let needs_network = all.iter().any(|site| site.room != 0) || config.link == Link::Ucx && all.len() > 1;
    let loopback_only = all.iter().all(|site| site.loopback == 0);
    let opening =
        needs_network.then(|| Opening::new(config, all.len(), loopback_only, device)).transpose()?;
    card.contact = opening.as_ref().map(|opening| opening.contact.clone());
    Ok((card, opening))
}

/// One rank's line in a round. Whatever else changes between versions, the `version` field stays.
#[derive(Serialize, Deserialize)]
struct Saying<T> {
    version: u32,
    said: T,
}

fn say(said: Result<impl Serialize, String>) -> Result<String> {
    let line = serde_json::to_string(&Saying { version: VERSION, said });
    line.map_err(io::Error::from).to("describe this rank")
}

fn hear<S: DeserializeOwned>(rank: usize, line: &str) -> Result<S> {
    let Ok(Saying::<Result<S, String>> { version: VERSION, said }) = serde_json::from_str(line) else {
        return Err(unreadable(rank, line));
    };
    said.map_err(|cause| Error::new(ErrorKind::Aborted, format_args!("rank {rank} could not join: {cause}")))
}

/// Says why a line is not a [`Saying`] of this version.
fn unreadable(rank: usize, line: &str) -> Error {
    #[derive(Deserialize)]
    struct Outline {
        version: u32,
    }
    match serde_json::from_str(line) {
        Ok(Outline { version }) if version != VERSION => Error::invalid(format_args!(
            "rank {rank} speaks protocol version {version} and this rank version {VERSION}: use one release of \
             streamwire for the whole job"
        )),
        _ => garbled(rank),
    }
}

/// The ranks of a job that is being joined.
struct Ranks<F> {
    size: usize,
    gather: F,
}

impl<F: FnMut(&str) -> Result<Vec<String>>> Ranks<F> {
    /// Runs `work`, which gives something to keep and something to say, and learns what every rank says. If it
    /// fails on any rank, this fails on all.
    fn step<K, S: Serialize + DeserializeOwned>(
        &mut self,
        work: impl FnOnce() -> Result<(K, S)>,
    ) -> Result<(K, Vec<S>)> {
        let outcome = work().and_then(|(kept, said)| Ok((kept, say(Ok(said))?)));
        let lines = match &outcome {
            Ok((_, line)) => (self.gather)(line),
            Err(error) => {
                (self.gather)(&say(Err::<(), _>(error.to_string().chars().take(MAX_SAYING / 8).collect()))?)
            }
        };
        let ((kept, _), lines) = match (outcome, lines) {
            // Those who heard of the loss sooner may have taken away the folder that this rank was to use.
            (Err(own), Err(lost))
                if (own.kind(), lost.kind()) == (ErrorKind::System, ErrorKind::PeerLost) =>
            {
                return Err(Error::new(lost.kind(), format_args!("{lost}; also, {own}")));
            }
            (outcome, lines) => (outcome?, lines?),
        };
        if lines.len() != self.size {
            return Err(garbled(lines.len().min(self.size - 1)));
        }
        Ok((kept, lines.iter().enumerate().map(|(rank, line)| hear(rank, line)).collect::<Result<_>>()?))
    }
}

pub(super) fn garbled(rank: usize) -> Error {
    Error::invalid(format_args!(
        "cannot read what rank {rank} says of itself: the allgather is faulty, or that rank has another release of \
         streamwire"
    ))
}

/// Has the first rank of a machine warn if ranks take turns on a GPU there.
fn warn_of_turns(config: &Config, cards: &[Card], rank: usize) {
    let machine = cards[rank].site.machine;
    if machine as usize == rank
        && cards.iter().any(|card| card.site.machine == machine && card.takes_turns(cards))
    {
        let cost = if config.engine == Engine::Kernels { "milliseconds" } else { "over 100 µs" };
        eprintln!(
            "streamwire: ranks take turns on one GPU, at {cost} a message; `streamwire run --mps` lets them share it"
        );
    }
}

pub(super) fn choose_device(config: &Config, local_rank: usize) -> Result<Option<&'static Device>> {
    let ordinal = match config.device {
        config::Device::None => None,
        config::Device::Auto => gpus().ok().map(|all| local_rank % all.len()),
        config::Device::Ordinal(ordinal) => Some(ordinal),
    };
    ordinal.map(Device::open).transpose()
}

/// The GPU of the calling thread's context, if the choice of GPU is the library's.
pub(super) fn current_gpu(config: &Config) -> Option<usize> {
    let mut ordinal = 0;
    let has_driver = config.device == config::Device::Auto && is_loaded() && gpus().is_ok();
    // SAFETY: the driver is running, and the pointer is to a local.
    (has_driver && unsafe { sys::cuCtxGetDevice(&mut ordinal) }.result().is_ok()).then_some(ordinal as usize)
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use parking_lot::Mutex;

    use super::*;

    #[test]
    fn another_version_is_named_whatever_it_says() {
        let heard = |version: u32, rest: &str| {
            hear::<u8>(3, &format!(r#"{{"version":{version}{rest}}}"#)).map_err(|error| error.to_string())
        };
        assert_eq!(heard(VERSION, r#","said":{"Ok":7}"#), Ok(7));
        assert_eq!(
            heard(VERSION, r#","said":{"Err":"no GPU"}"#),
            Err("rank 3 could not join: no GPU".into())
        );
        assert_eq!(heard(VERSION, ""), Err(garbled(3).to_string()));
        for rest in ["", r#","said":{"Ok":7}"#, r#","said":[]"#] {
            assert!(
                heard(999, rest).unwrap_err().starts_with("rank 3 speaks protocol version 999"),
                "{rest}"
            );
        }
    }

    #[test]
    fn ranks_with_different_secrets_are_told_so() {
        let (table, barrier) = (Mutex::new(vec![String::new(); 2]), Barrier::new(2));
        let join = |rank: usize| {
            let config = Config { device: config::Device::None, ..Config::default() };
            assemble(Ok(config), Seat { secret: Some(vec![rank as u8]), ..Seat::new(rank, 2) }, |mine| {
                table.lock()[rank] = mine.into();
                barrier.wait();
                let all = table.lock().clone();
                barrier.wait();
                Ok(all)
            })
        };
        for outcome in thread::scope(|scope| {
            [0, 1].map(|rank| scope.spawn(move || join(rank))).map(|one| one.join().unwrap())
        }) {
            assert_eq!(outcome.unwrap_err().to_string(), "rank 1 has another secret than rank 0");
        }
    }
}
