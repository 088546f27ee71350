//! hwloc's packages, cores and NUMA nodes.

use std::collections::{BTreeMap, HashMap};

use super::{Element, Reader, info, subtype, tree, type_of, xml};
use crate::assumed;
use crate::error::{Error, Result};
use crate::node::{LinkKind, MemoryKind};

/// A package, and the position of a NUMA node.
type Domain = (Option<u32>, Option<usize>);

impl<'a> Reader<'a> {
    pub(super) fn read_processors(&mut self, top: Element<'a>) -> Result<()> {
        let all = tree(top);
        let of_type = |wanted| all.iter().copied().filter(move |&object| type_of(object) == wanted);
        let numa: Vec<_> = of_type("NUMANode").collect();

        // A thread belongs to the smallest NUMA node that it is local to.
        let mut homes = HashMap::<u32, (usize, usize)>::new();
        for (position, &object) in numa.iter().enumerate() {
            let threads = xml::mask(object, "cpuset")?.unwrap_or_default();
            for &thread in &threads {
                let home = homes.entry(thread).or_insert((threads.len(), position));
                *home = (threads.len(), position).min(*home);
            }
        }

        let allowed = xml::mask(top, "allowed_cpuset")?;
        let mut domains = BTreeMap::<Domain, (Option<Element>, BTreeMap<u32, Vec<u32>>)>::new();
        for unit in of_type("PU") {
            let thread = os_index(unit)?;
            let above = |wanted| unit.ancestors().find(|&object| type_of(object) == wanted);
            let (package, core) = (above("Package"), above("Core").unwrap_or(unit));
            let key = (package.map(|package| package.id().get()), homes.get(&thread).map(|home| home.1));
            let (_, cores) = domains.entry(key).or_insert((package, BTreeMap::new()));
            cores.entry(core.id().get()).or_default().push(thread);
        }
        if domains.is_empty() {
            return Err(xml::place(Error::invalid("the topology has no PU, so no processor"), top));
        }

        let mut packages = Vec::new();
        for (package, cores) in domains.into_values() {
            let cpu = self.machine.add_cpu(cores.values().cloned().collect())?;
            self.cpu_of_thread.extend(cores.values().flatten().map(|&thread| (thread, cpu)));
            self.machine.node(cpu).model = info(package.unwrap_or(top), "CPUModel").map(Into::into);
            allowed.iter().for_each(|allowed| self.machine.node(cpu).keep_threads(allowed));
            for &(other, theirs) in &packages {
                let bandwidth =
                    if theirs == package { assumed::WITHIN_PACKAGE } else { assumed::BETWEEN_PACKAGES };
                self.machine.graph.connect(other, cpu, LinkKind::Cpu, bandwidth)?;
            }
            package.into_iter().for_each(|package| self.remember(package, cpu));
            packages.push((cpu, package));
        }

        // Version 1 has no NUMA node where there is only one.
        let (memories, is_whole) = if numa.is_empty() { (vec![top], true) } else { (numa, false) };
        for object in memories.into_iter().filter(|&object| subtype(object) != "GPUMemory") {
            self.read_memory(object, is_whole).map_err(|error| xml::place(error, object))?;
        }
        Ok(())
    }

    pub(super) fn read_memory(&mut self, object: Element<'a>, is_whole: bool) -> Result<()> {
        let kind = match subtype(object) {
            "HBM" | "MCDRAM" => MemoryKind::Hbm,
            "NVM" => MemoryKind::Persistent,
            "GPUMemory" => MemoryKind::Device,
            other if other.starts_with("CXL") => MemoryKind::Cxl,
            _ => MemoryKind::Dram,
        };
        let bytes = xml::number(object, "local_memory")?;
        let (number, bytes) = if is_whole { (0, bytes) } else { (os_index(object)?, bytes.or(Some(0))) };
        let memory = self.machine.add_numa(number, kind, bytes)?;
        self.remember(object, memory);
        let bandwidth =
            if kind == MemoryKind::Device { assumed::PCIE } else { assumed::memory_bandwidth(kind) };
        let cpus = self.cpus_near(object)?;
        cpus.into_iter()
            .try_for_each(|cpu| self.machine.graph.connect(cpu, memory, LinkKind::Memory, bandwidth))
    }
}

pub(super) fn os_index(object: Element<'_>) -> Result<u32> {
    let missing =
        || xml::place(Error::invalid(format_args!("this {} has no os_index", type_of(object))), object);
    xml::number(object, "os_index")?.ok_or_else(missing)
}
