//! The machine that this process runs on.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use super::machine::Machine;
use super::{hwloc_library, nvml, read_xml};
use crate::assumed;
use crate::bind::kernel;
use crate::error::{Error, Result};
use crate::graph::Topology;
use crate::node::{Kind, LinkKind, MemoryKind, Source};

impl Topology {
    /// Reads this machine, through hwloc and NVML if they are installed. It does not start CUDA.
    ///
    /// Its CPUs have only the cores that the process is allowed. Without hwloc, it has one CPU, one memory and the
    /// GPUs, and a [note](Self::notes) says so.
    pub fn live() -> Result<Self> {
        let allowed = allowed_threads()?;
        let described = hwloc_library::export().and_then(|text| {
            read_xml(&text).map_err(|error| format!("hwloc's description is unusable ({error})"))
        });
        let mut machine = described.or_else(|why| flat(&allowed, &why))?;
        machine.host = Some(host_name());
        machine.graph.nodes.iter_mut().for_each(|node| node.keep_threads(&allowed));
        match nvml::gpus() {
            Ok(gpus) => nvml::add(&mut machine, &gpus)?,
            Err(why) if machine.graph.all(Kind::Gpu).any(|gpu| gpu.has("cuda")) => {
                machine
                    .graph
                    .note(format!("NVML did not start ({why}), so GPUs have no sizes and no NVLinks."));
            }
            Err(_) => {}
        }
        machine.finish().map(|mut topology| {
            topology.is_live = true;
            topology
        })
    }

    /// Reads a live graph's machine again, for its devices, allowed cores and free memory. Links keep their measured
    /// figures.
    pub fn refresh(&mut self) -> Result<()> {
        self.require_live("refreshed")?;
        let mut fresh = Self::live()?;
        for old in &self.links {
            let same = |end: usize| {
                let node = &self.nodes[end];
                fresh.index(&node.id).ok().filter(|&index| fresh.nodes[index].pci == node.pci)
            };
            let found = same(old.from)
                .zip(same(old.to))
                .and_then(|(from, to)| fresh.link_between(from, to, old.kind));
            let Some(new) = found.map(|link| &mut fresh.links[link]) else { continue };
            for (new, old) in [(&mut new.bandwidth, old.bandwidth), (&mut new.latency, old.latency)] {
                if old.source == Source::Measured {
                    *new = old;
                }
            }
        }
        *self = fresh;
        Ok(())
    }

    pub(crate) fn require_live(&self, done: &str) -> Result<()> {
        let cause = format_args!("only the live graph can be {done}, not one that was read or joined");
        if self.is_live { Ok(()) } else { Err(Error::invalid(cause)) }
    }
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Those that any caller so far could run on, so that a thread which has pinned itself still sees the others.
fn allowed_threads() -> Result<Vec<u32>> {
    static SEEN: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());
    let mut seen = SEEN.lock().unwrap_or_else(PoisonError::into_inner);
    seen.extend(kernel::affinity().map_err(|error| Error::system("read the allowed CPUs", error))?);
    Ok(seen.iter().copied().collect())
}

fn flat(threads: &[u32], why: &str) -> Result<Machine> {
    let (mut machine, system) = (Machine::default(), rustix::system::sysinfo());
    let cpu = machine.add_cpu(threads.iter().map(|&thread| vec![thread]).collect())?;
    let memory = machine.add_numa(0, MemoryKind::Dram, Some(system.totalram * u64::from(system.mem_unit)))?;
    machine.graph.connect(cpu, memory, LinkKind::Memory, assumed::memory_bandwidth(MemoryKind::Dram))?;
    machine.graph.note(format!("The machine is shown flat, with no NUMA nodes, buses or NICs: {why}."));
    Ok(machine)
}
