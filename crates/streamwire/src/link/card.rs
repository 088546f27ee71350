//! What each rank tells all others at start-up, and what follows from it for a pair.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::Pod;
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};
use streamwire_proto::route::{Reach, Reason};

use super::network::Contact;
use super::place::Site;
use crate::bootstrap::secret::random_bytes;
use crate::config::{Config, Engine, Link, Progress};
use crate::cuda::device::{GpuInfo, gpus, has_atomics};
use crate::error::{Attempt, Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Card {
    pub process: Process,
    pub site: Site,
    /// The name of its socket.
    pub name: String,
    /// In a job that needs a network, until that takes it over.
    pub contact: Option<Contact>,
    pub gpu: Option<GpuCard>,
    pub single_copy: bool,
    /// Those that it may run on, as runs of neighbours.
    cpus: Vec<Range<usize>>,
    link: Link,
    progress: Progress,
    eager_limit: u64,
}

/// A process id alone may mean another process in a peer's namespace, so a random token goes with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Process {
    pub id: u32,
    pub token: u64,
    pub token_address: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct GpuCard {
    /// Ordinals differ between processes.
    pub uuid: String,
    pub engine: Engine,
    pub mps: bool,
    pub hardware_queues: usize,
    /// The other GPUs that it can map, and whether its atomics work on each.
    peers: Vec<(String, bool)>,
}

/// Up to 32 bytes of it.
pub(crate) fn random<T: Pod>() -> Result<T> {
    Ok(bytemuck::pod_read_unaligned(&random_bytes().to("get random bytes")?[..size_of::<T>()]))
}

impl GpuCard {
    fn new(info: &GpuInfo, engine: Engine) -> Result<Self> {
        let all = gpus()?;
        let queues = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok().and_then(|text| text.parse().ok());
        Ok(Self {
            uuid: info.uuid.clone(),
            engine,
            mps: info.mps,
            hardware_queues: queues.unwrap_or(if info.mps { 2 } else { 8 }),
            peers: info
                .peers
                .iter()
                .map(|&peer| (all[peer].uuid.clone(), has_atomics(info.ordinal, peer)))
                .collect(),
        })
    }

    /// `None` if it cannot map the other's memory, and otherwise whether its atomics work there.
    fn access(&self, other: &Self) -> Option<bool> {
        let peer = || self.peers.iter().find(|(uuid, _)| *uuid == other.uuid).map(|&(_, atomics)| atomics);
        if self.uuid == other.uuid { Some(true) } else { peer() }
    }
}

impl Card {
    pub fn new(config: &Config, site: Site, gpu: Option<&GpuInfo>) -> Result<Self> {
        static TOKEN: OnceLock<u64> = OnceLock::new();
        let fresh = random()?;
        let token = TOKEN.get_or_init(|| fresh);
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
        Ok(Self {
            process: Process {
                id: std::process::id(),
                token: *token,
                token_address: &raw const *token as u64,
            },
            site,
            name: format!("{:016x}", random::<u64>()?),
            contact: None,
            gpu: gpu.map(|info| GpuCard::new(info, config.engine)).transpose()?,
            single_copy: config.single_copy,
            cpus: cpus.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len()).collect(),
            link: config.link,
            progress: config.progress,
            eager_limit: config.eager_limit,
        })
    }

    /// Fails if the settings that all ranks must share differ.
    pub fn check_agreement(all: &[Self]) -> Result<()> {
        let shared = |card: &Self| {
            let Self { link, progress, eager_limit, .. } = card;
            [
                ("link", link.to_string()),
                ("progress", progress.to_string()),
                ("eager_limit", eager_limit.to_string()),
            ]
        };
        for (rank, card) in all.iter().enumerate() {
            if let Some(((name, first), (_, other))) =
                shared(&all[0]).into_iter().zip(shared(card)).find(|(a, b)| a != b)
            {
                return Err(Error::invalid(format_args!(
                    "all ranks must agree on {name}, but rank 0 has {first} and rank {rank} has {other}"
                )));
            }
        }
        Ok(())
    }

    /// Why the two ranks need the network, if they do.
    pub fn apart_from(&self, other: &Self) -> Option<Reason> {
        match (self.site, other.site) {
            (ours, theirs) if ours.host != theirs.host => Some(Reason::OtherHost),
            (ours, theirs) if ours.room != theirs.room => Some(Reason::Separated),
            _ => (self.link == Link::Ucx && self.name != other.name).then_some(Reason::ForcedUcx),
        }
    }

    /// Drops what matters only on its own machine.
    pub fn forget_hardware(&mut self) {
        (self.gpu, self.cpus) = (None, Vec::new());
    }

    pub fn shares_gpu_with(&self, other: &Self) -> bool {
        matches!((&self.gpu, &other.gpu), (Some(ours), Some(theirs)) if ours.uuid == theirs.uuid)
    }

    /// Whether another process uses the same GPU, with no MPS to let both run at once.
    pub fn takes_turns(&self, all: &[Self]) -> bool {
        let mps = |card: &Self| card.gpu.as_ref().is_some_and(|gpu| gpu.mps);
        all.iter().any(|other| {
            self.shares_gpu_with(other) && other.process != self.process && !(mps(self) && mps(other))
        })
    }

    /// How many ranks compete for this one's CPUs. A launcher that binds each to a core of its own crowds none.
    pub fn ranks_on_own_cpus(&self, all: &[Self]) -> usize {
        let neighbours = || all.iter().filter(|card| card.site.machine == self.site.machine);
        let cpus: BTreeSet<_> = neighbours().flat_map(|card| card.cpus.iter().cloned().flatten()).collect();
        let own: usize = self.cpus.iter().map(Range::len).sum();
        (neighbours().count() * own.max(1)).div_ceil(cpus.len().max(1))
    }

    /// Whether the two ranks' kernels can use each other's mirrors.
    pub fn shares_mirrors_with(&self, other: &Self) -> bool {
        let (Some(ours), Some(theirs)) = (&self.gpu, &other.gpu) else { return false };
        ours.access(theirs) == Some(true) && theirs.access(ours) == Some(true)
    }

    /// What the two can do with each other's memory. `single_copy` says that both have read the other's token.
    pub fn reach(&self, other: &Self, single_copy: bool) -> Reach {
        if let Some(why) = self.apart_from(other) {
            return Reach::none(why);
        }
        let unless = |fine: bool, reason: Reason| if fine { Ok(()) } else { Err(reason) };
        let (device_read, device_write) = match (&self.gpu, &other.gpu) {
            (Some(ours), Some(theirs)) if ours.access(theirs).and(theirs.access(ours)).is_some() => {
                let kernels = ours.engine != Engine::NoSm && theirs.engine != Engine::NoSm;
                // Within one GPU even the driver's own copies run on SMs.
                (unless(kernels || ours.uuid != theirs.uuid, Reason::NoSm), unless(kernels, Reason::NoSm))
            }
            _ => (Err(Reason::NoPeerAccess), Err(Reason::NoPeerAccess)),
        };
        let pageable = unless(single_copy || self.process == other.process, Reason::NoSingleCopy);
        Reach { shared: Ok(()), pageable, device_read, device_write }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::gpu::Waits;

    fn card(process: u32, uuid: &str, engine: Engine, peers: &[(&str, bool)]) -> Card {
        let mut card = Card::new(&Config::default(), Site::default(), None).unwrap();
        card.process.id = process;
        let peers = peers.iter().map(|&(uuid, atomics)| (uuid.into(), atomics)).collect();
        card.gpu = Some(GpuCard { uuid: uuid.into(), engine, mps: false, hardware_queues: 8, peers });
        card
    }

    #[test]
    fn bound_ranks_compete_only_for_their_own_cpus() {
        let competing = |bindings: [&[usize]; 4]| {
            let all = bindings.map(|cpus| Card {
                cpus: cpus.iter().map(|&cpu| cpu..cpu + 1).collect(),
                ..card(1, "a", Engine::Auto, &[])
            });
            all[0].ranks_on_own_cpus(&all)
        };
        assert_eq!(competing([&[0], &[1], &[2], &[3]]), 1);
        assert_eq!(competing([&[0], &[1], &[0], &[1]]), 2);
        assert_eq!(competing([&[0, 1]; 4]), 4);
    }

    #[test]
    fn two_gpus_go_direct_only_if_each_can_map_the_other() {
        let (a, b) =
            (card(1, "a", Engine::Auto, &[("b", false)]), card(2, "b", Engine::Auto, &[("a", false)]));
        assert_eq!(a.reach(&b, true), Reach::FULL);
        assert!(!a.shares_mirrors_with(&b));
        let blind = card(2, "b", Engine::Auto, &[]);
        assert_eq!(a.reach(&blind, true).device_read, Err(Reason::NoPeerAccess));
        assert_eq!(blind.reach(&a, true), a.reach(&blind, true));
    }

    #[test]
    fn no_sm_reads_another_gpu_but_not_its_own() {
        let a = card(1, "a", Engine::NoSm, &[("b", true)]);
        let apart = a.reach(&card(2, "b", Engine::Kernels, &[("a", true)]), true);
        assert_eq!((apart.device_read, apart.device_write), (Ok(()), Err(Reason::NoSm)));
        assert_eq!(a.reach(&card(2, "a", Engine::Kernels, &[]), true).device_read, Err(Reason::NoSm));
    }

    #[test]
    fn auto_polls_only_where_nothing_takes_turns() {
        let waits = |job: &[(u32, &str)]| {
            let all: Vec<_> =
                job.iter().map(|&(process, uuid)| card(process, uuid, Engine::Auto, &[])).collect();
            Waits::choose(&all[0], &all)
        };
        assert_eq!(waits(&[(1, "a"), (2, "b")]), Waits::InKernels);
        assert_eq!(waits(&[(1, "a"), (2, "a")]), Waits::InTheStream);
        assert_eq!(waits(&[(1, "a"), (1, "a")]), Waits::InKernels);
        assert_eq!(waits(&[(1, "a"); 3]), Waits::OnTheHost);
    }
}
