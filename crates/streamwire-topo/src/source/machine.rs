//! Builds one host's graph from what a source says of it: names its nodes, and fills in what no source says.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::assumed;
use crate::error::{Error, Result};
use crate::graph::Topology;
use crate::node::{Figure, Kind, Link, LinkKind, MemoryKind, Node};

/// Of each kind of device, and of memories. What can reach what grows with the square of it.
const MAX_OF_A_KIND: usize = 1024;

pub(super) const NVIDIA: u32 = 0x10de;
const AMD: u32 = 0x1002;

/// What a PCI device is, by its class and subclass. A display controller of another vendor is a server's console.
pub(super) fn pci_kind(class: u32, vendor: u32) -> Option<Kind> {
    match class {
        0x0302 => Some(Kind::Gpu),
        0x0300 | 0x0380 | 0x1200 if [NVIDIA, AMD].contains(&vendor) => Some(Kind::Gpu),
        0x0200..=0x02ff | 0x0c06 => Some(Kind::Nic),
        _ => None,
    }
}

/// Spells a PCI address as Linux does, with a domain of four digits.
pub(super) fn pci_address(text: &str) -> String {
    let text = text.trim().to_ascii_lowercase();
    text.strip_prefix("0000").filter(|rest| rest.find(':') == Some(4)).unwrap_or(&text).into()
}

/// The bandwidth of PCI Express lanes that each make so many billion transfers a second.
pub(super) fn pcie_bandwidth(rate: f64, lanes: u32) -> Figure {
    let payload = if rate < 8.0 { 8.0 / 10.0 } else { 128.0 / 130.0 };
    Figure::reported((rate * 1e9 * payload / 8.0 * f64::from(lanes)).round())
}

/// The bandwidth of one NVLink in one direction, by the GPU's compute capability, such as 90.
pub(super) fn nvlink_bandwidth(capability: u32) -> f64 {
    match capability {
        60..70 => 20e9,
        86 => 14.0625e9,
        100.. => 50e9,
        _ => 25e9,
    }
}

#[derive(Default)]
pub(super) struct Machine {
    pub graph: Topology,
    pub host: Option<String>,
    counts: HashMap<&'static str, usize>,
}

impl Machine {
    pub fn node(&mut self, index: usize) -> &mut Node {
        &mut self.graph.nodes[index]
    }

    /// Adds the next node of those whose ids begin with `stem`.
    pub fn add(&mut self, stem: &'static str, kind: Kind) -> Result<usize> {
        let count = self.counts.entry(stem).or_default();
        *count += 1;
        if *count > MAX_OF_A_KIND && kind != Kind::Bridge {
            return Err(Error::limit(MAX_OF_A_KIND, &format!("{stem} nodes in one host")));
        }
        self.graph.add(Node::new(format!("{stem}{}", *count - 1), kind))
    }

    pub fn add_cpu(&mut self, cores: Vec<Vec<u32>>) -> Result<usize> {
        self.add("cpu", Kind::Cpu).inspect(|&cpu| self.node(cpu).cores = cores)
    }

    pub fn add_numa(&mut self, number: u32, kind: MemoryKind, capacity: Option<u64>) -> Result<usize> {
        if number as usize >= MAX_OF_A_KIND {
            return Err(Error::limit(MAX_OF_A_KIND, "NUMA nodes in one host"));
        }
        let (memory, capacity) = (Some(kind), capacity.map(Figure::reported));
        self.graph.add(Node {
            memory,
            numa: Some(number),
            capacity,
            ..Node::new(format!("numa{number}"), Kind::Memory)
        })
    }

    /// Adds a GPU, and its memory as the next node.
    pub fn add_gpu(&mut self) -> Result<usize> {
        let (gpu, kind) = (self.add("gpu", Kind::Gpu)?, MemoryKind::Device);
        let id = format!("{}.mem", self.node(gpu).id);
        let memory = self.graph.add(Node { memory: Some(kind), ..Node::new(id, Kind::Memory) })?;
        self.graph.connect(gpu, memory, LinkKind::Memory, assumed::memory_bandwidth(kind)).map(|()| gpu)
    }

    pub fn memory_of(&mut self, gpu: usize) -> &mut Node {
        self.node(gpu + 1)
    }

    pub fn at_address(&self, address: &str) -> Option<usize> {
        self.graph.nodes.iter().position(|node| node.pci.as_deref() == Some(address))
    }

    /// The CPU that the PCI tree of `node` hangs from.
    pub fn cpu_above(&self, node: usize) -> Option<usize> {
        self.graph.ranked(node, Kind::Cpu).first().map(|&(cpu, _)| cpu)
    }

    /// Where to attach a device that is as near to each of `cpus` as to the others.
    pub fn hub(&mut self, cpus: &[usize]) -> Result<usize> {
        if let [cpu] = cpus {
            return Ok(*cpu);
        }
        let hub = self.add("bridge", Kind::Bridge)?;
        cpus.iter()
            .try_for_each(|&cpu| self.graph.connect(cpu, hub, LinkKind::Pcie, assumed::BETWEEN_PACKAGES))?;
        Ok(hub)
    }

    /// Adds bandwidth to the NVLink from one node to another, in that direction only.
    pub fn add_nvlink(&mut self, from: usize, to: usize, bandwidth: Figure) -> Result<()> {
        let kind = LinkKind::Nvlink;
        match self.graph.link_between(from, to, kind) {
            Some(link) => self.graph.links[link].bandwidth.value += bandwidth.value,
            None => {
                self.graph.add_link(Link { from, to, kind, bandwidth, latency: assumed::latency(kind) })?
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Topology> {
        self.link_boards()?;
        for index in 0..self.graph.nodes.len() {
            if self.graph.nodes[index].is_device() {
                let (speed, reaches) = (assumed::speed(&self.graph.nodes[index]), self.reach(index));
                (self.node(index).speed, self.node(index).reaches) = (Some(speed), Some(reaches));
                if self.graph.links_from(index).any(|link| link.kind == LinkKind::Nvlink) {
                    self.node(index).add_feature("nvlink");
                }
            }
            self.node(index).host = self.host.clone();
        }
        Ok(self.graph)
    }

    /// Sources see only the NVLinks that end at a GPU. Two boards of switches are joined switch by switch.
    fn link_boards(&mut self) -> Result<()> {
        let mut boards = BTreeMap::<Vec<usize>, Vec<usize>>::new();
        for switch in self.graph.indices(Kind::Switch) {
            let mut ends: Vec<_> = self.graph.links_from(switch).map(|link| link.to).collect();
            ends.sort_unstable();
            boards.entry(ends).or_default().push(switch);
        }
        boards.remove(&Vec::new());
        let [(ours, left), (theirs, right)] = &boards.into_iter().collect::<Vec<_>>()[..] else {
            return Ok(());
        };
        let is_apart = |end: &usize| self.graph.nodes[*end].kind == Kind::Gpu && !theirs.contains(end);
        if left.len() == right.len() && ours.iter().all(is_apart) {
            for (&a, &b) in left.iter().zip(right) {
                let total = self.graph.links_from(a).map(|link| link.bandwidth.value).sum();
                self.graph.connect(a, b, LinkKind::Nvlink, Figure::assumed(total))?;
            }
            self.graph
                .note("The links between the two boards of NVSwitches are assumed: no source shows them.");
        }
        Ok(())
    }

    /// A device reaches all host memory. It reaches that of the GPUs on its NVLink fabric and, unless it is a CPU or a
    /// NIC without RDMA, of those that PCI Express joins it to without the link between two CPUs.
    fn reach(&self, device: usize) -> Vec<String> {
        let (graph, node) = (&self.graph, &self.graph.nodes[device]);
        let mut near = self.joined(device, LinkKind::Nvlink);
        if node.kind == Kind::Gpu || node.has("rdma") {
            near.extend(self.joined(device, LinkKind::Pcie));
        }
        let is_reached = |&memory: &usize| {
            graph.nodes[memory].memory != Some(MemoryKind::Device)
                || node.kind == Kind::Cpu && graph.nodes[memory].numa.is_some()
                || graph.links_from(memory).any(|link| near.contains(&link.to))
        };
        graph.indices(Kind::Memory).filter(is_reached).map(|memory| graph.nodes[memory].id.clone()).collect()
    }

    /// A device, and the nodes that links of one kind lead to from it without passing through a GPU.
    fn joined(&self, device: usize, kind: LinkKind) -> HashSet<usize> {
        let (mut found, mut open) = (HashSet::from([device]), vec![device]);
        while let Some(node) = open.pop() {
            for link in self.graph.links_from(node).filter(|link| link.kind == kind) {
                if found.insert(link.to) && self.graph.nodes[link.to].kind != Kind::Gpu {
                    open.push(link.to);
                }
            }
        }
        found
    }
}
