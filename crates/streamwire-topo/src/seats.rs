//! Gives each rank of a host a GPU, and what is nearest to it.

use std::collections::HashMap;
use std::fmt;

use serde::Serialize;

use crate::bind::kernel::{self, Mask};
use crate::error::{Error, Result};
use crate::graph::Topology;
use crate::node::{Kind, Node};
use crate::units::show_ranges;

/// A rank has helper threads, which would take turns with it on a single core.
const LEAST_CORES: usize = 2;

/// What one rank is given. See [`Topology::seats`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Seat {
    /// The id of its GPU.
    pub gpu: Option<String>,
    /// The id of its CPU. If it has several, that is the nearest to its GPU, or else the first of its share.
    pub cpu: String,
    /// The system's numbers of its hardware threads.
    pub threads: Vec<u32>,
    /// Whether other ranks have the same cores.
    pub shares_cores: bool,
    /// The id of its host memory.
    pub memory: Option<String>,
    /// That memory's NUMA node.
    pub numa: Option<u32>,
    /// The id of its NIC.
    pub nic: Option<String>,
}

impl Topology {
    /// Seats `ranks` ranks, which take the GPUs with the ids `gpus` in turn. Without GPUs, they are spread over the
    /// CPUs in proportion to their cores, and each has several CPUs and no memory of its own if there are enough.
    ///
    /// The ranks of one CPU divide its cores if each gets two or more, and otherwise share them. Each has the nearest
    /// ordinary memory, and the nearest NIC, for which those with RDMA come first.
    ///
    /// If that would hold a rank to a single core, or crowd ranks on one CPU while others have more room, all ranks
    /// share all of the host's cores instead, and only those with a GPU keep their memory.
    pub fn seats(&self, ranks: usize, gpus: &[&str]) -> Result<Vec<Seat>> {
        let mut seats = self.nearest_seats(ranks, gpus)?;
        let cores: Vec<_> = self.all(Kind::Cpu).flat_map(|cpu| &cpu.cores).collect();
        let mut tenants = HashMap::<&[u32], usize>::new();
        seats.iter().for_each(|seat| *tenants.entry(&seat.threads).or_default() += 1);
        let is_squeezed = |(threads, among): (&[u32], usize)| {
            let is_own = |core: &[u32]| core.iter().any(|thread| threads.binary_search(thread).is_ok());
            let own = cores.iter().filter(|core| is_own(core)).count();
            let is_below_average = own * ranks < cores.len() * among;
            own < cores.len() && (own < LEAST_CORES || own < LEAST_CORES * among && is_below_average)
        };
        if tenants.into_iter().any(is_squeezed) {
            let mut threads: Vec<_> = cores.into_iter().flatten().copied().collect();
            threads.sort_unstable();
            for seat in &mut seats {
                (seat.threads, seat.shares_cores) = (threads.clone(), ranks > 1);
                if seat.gpu.is_none() {
                    (seat.memory, seat.numa) = (None, None);
                }
            }
        }
        Ok(seats)
    }

    fn nearest_seats(&self, ranks: usize, gpus: &[&str]) -> Result<Vec<Seat>> {
        let cpus: Vec<_> = self.indices(Kind::Cpu).filter(|&cpu| !self.nodes[cpu].cores.is_empty()).collect();
        let cores = |cpu: usize| &self.nodes[cpu].cores;
        if cpus.is_empty() {
            return Err(Error::invalid("the graph has no CPU with cores to give to ranks"));
        } else if cpus.iter().any(|&cpu| self.nodes[cpu].host != self.nodes[cpus[0]].host) {
            return Err(Error::invalid("ranks are seated on one host, and the graph has several"));
        }
        let gpus = gpus.iter().map(|id| self.index(id)).collect::<Result<Vec<_>>>()?;
        let gpu_of = |rank: usize| gpus.get(rank % gpus.len().max(1)).copied();

        let (mut tenants, mut near) = (HashMap::<usize, usize>::new(), HashMap::new());
        let mut homes = Vec::new();
        for rank in 0..ranks {
            let choices = near.entry(gpu_of(rank)).or_insert_with(|| {
                let nearest =
                    gpu_of(rank).map(|gpu| self.equally_near(gpu, Kind::Cpu, |cpu| !cpu.cores.is_empty()));
                nearest.filter(|nearest| !nearest.is_empty()).unwrap_or_else(|| cpus.clone())
            });
            let crowding =
                |cpu: &usize| (tenants.get(cpu).unwrap_or(&0) + 1) as f64 / cores(*cpu).len() as f64;
            let cpu =
                choices.iter().copied().min_by(|a, b| crowding(a).total_cmp(&crowding(b))).unwrap_or(cpus[0]);
            *tenants.entry(cpu).or_default() += 1;
            homes.push(cpu);
        }
        if gpus.is_empty() {
            // Neighbouring ranks talk most.
            homes.sort_unstable();
        }

        let is_roomy = gpus.is_empty() && ranks < cpus.len();
        let has_rdma = self.all(Kind::Nic).any(|nic| nic.has("rdma") && !nic.has("down"));
        let is_wanted = |nic: &Node| !nic.has("down") && nic.has("rdma") == has_rdma;
        let (mut users, mut nics, mut memories) =
            (HashMap::<usize, usize>::new(), HashMap::new(), HashMap::new());
        let id = |node: usize| self.nodes[node].id.clone();
        let mut seat = |(rank, cpu): (usize, usize)| {
            let (all, among, origin) =
                (cores(cpu), if is_roomy { 1 } else { tenants[&cpu] }, gpu_of(rank).unwrap_or(cpu));
            let position = *users.entry(cpu).and_modify(|count| *count += 1).or_default();
            let shares_cores = among > 1 && all.len() < LEAST_CORES * among;
            let own = if shares_cores {
                all
            } else {
                &all[all.len() * position / among..all.len() * (position + 1) / among]
            };
            let choices =
                nics.entry(origin).or_insert_with(|| self.equally_near(origin, Kind::Nic, is_wanted));
            let nic = choices.iter().copied().min_by_key(|nic| users.get(nic).copied());
            users.extend(nic.map(|nic| (nic, users.get(&nic).map_or(1, |count| count + 1))));
            let memory = *memories.entry(cpu).or_insert_with(|| self.host_memory(cpu));
            let mut threads = own.concat();
            threads.sort_unstable();
            let numa = memory.and_then(|memory| self.nodes[memory].numa);
            Seat {
                gpu: gpu_of(rank).map(id),
                cpu: id(cpu),
                threads,
                shares_cores,
                memory: memory.map(id),
                numa,
                nic: nic.map(id),
            }
        };
        if !is_roomy {
            return Ok(homes.into_iter().enumerate().map(seat).collect());
        }
        let wide = |rank: usize| {
            let own = &cpus[cpus.len() * rank / ranks..cpus.len() * (rank + 1) / ranks];
            let first = seat((rank, own[0]));
            let mut threads: Vec<_> = own.iter().flat_map(|&cpu| cores(cpu).concat()).collect();
            threads.sort_unstable();
            if own.len() == 1 { first } else { Seat { threads, memory: None, numa: None, ..first } }
        };
        Ok((0..ranks).map(wide).collect())
    }

    /// Those of the wanted nodes to which `from` has the best route.
    fn equally_near(&self, from: usize, kind: Kind, is_wanted: impl Fn(&Node) -> bool) -> Vec<usize> {
        let mut near = self.ranked(from, kind);
        near.retain(|(node, _)| is_wanted(&self.nodes[*node]));
        let figures = |route: &crate::Route| (route.bandwidth as f32, route.latency as f32);
        let best = near.first().map(|(_, route)| figures(route));
        near.iter().filter(|(_, route)| Some(figures(route)) == best).map(|&(node, _)| node).collect()
    }
}

impl Seat {
    /// Moves the calling thread to the seat's cores, and has it prefer the seat's memory unless it has a memory policy
    /// already. Containers often forbid the second, which is then left out.
    ///
    /// It only makes system calls, so it may be used between a fork and an exec.
    pub fn take(&self) -> std::io::Result<()> {
        kernel::set_affinity(&Mask::of(self.threads.iter().copied()))?;
        let _ = self.numa.map(kernel::prefer_node);
        Ok(())
    }
}

/// Its hardware threads, as in `0-5,48-53`.
impl fmt::Display for Seat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&show_ranges(self.threads.iter().copied()))
    }
}
