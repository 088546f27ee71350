//! What a graph is made of: nodes, links, and where their figures come from.

use crate::named::named;

named! {
    /// What a node is.
    Kind {
        /// The cores of one package that share their nearest memory.
        Cpu = "cpu",
        /// A GPU. Its memory is a node of its own.
        Gpu = "gpu",
        /// A network adapter.
        Nic = "nic",
        /// A NUMA node, a GPU's memory, or a memory device.
        Memory = "memory",
        /// A place where PCI Express branches.
        Bridge = "bridge",
        /// An NVSwitch, or a network.
        Switch = "switch",
    }
}

named! {
    /// What a memory is.
    MemoryKind {
        /// Ordinary host memory.
        Dram = "dram",
        /// High-bandwidth host memory.
        Hbm = "hbm",
        /// Memory on a CXL device.
        Cxl = "cxl",
        /// Memory that keeps its contents without power.
        Persistent = "persistent",
        /// A GPU's.
        Device = "device",
    }
}

named! {
    /// What a link is.
    #[derive(Default)]
    LinkKind {
        /// The bus between a processor and its memory.
        Memory = "memory",
        /// The interconnect between CPUs.
        Cpu = "cpu",
        /// PCI Express, or CXL over it.
        Pcie = "pcie",
        /// NVLink, or another fabric between GPUs.
        Nvlink = "nvlink",
        /// A network cable.
        Network = "network",
        /// Anything else.
        #[default]
        Other = "other",
    }
}

named! {
    /// Where a figure comes from.
    #[derive(Default)]
    Source {
        /// The hardware, its driver or a file said so.
        #[default]
        Reported = "reported",
        /// [`Topology::measure`](crate::Topology::measure) timed it.
        Measured = "measured",
        /// It is typical of such hardware.
        Assumed = "assumed",
    }
}

/// A number, and how far to trust it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Figure<T = f64> {
    /// The number, in the unit of the field that holds it.
    pub value: T,
    /// Where it comes from.
    pub source: Source,
}

impl<T> Figure<T> {
    pub(crate) const fn reported(value: T) -> Self {
        Self { value, source: Source::Reported }
    }

    pub(crate) const fn measured(value: T) -> Self {
        Self { value, source: Source::Measured }
    }

    pub(crate) const fn assumed(value: T) -> Self {
        Self { value, source: Source::Assumed }
    }
}

/// A part of a machine.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Node {
    /// Its name in the graph, such as `gpu0`.
    pub id: String,
    /// What it is.
    pub kind: Kind,
    /// The machine that it is in. Nodes with none are in one machine too.
    pub host: Option<String>,
    /// Its model.
    pub model: Option<String>,
    /// What the system calls it, such as `cuda0` or `mlx5_0`.
    pub names: Vec<String>,
    /// Words that a stage can require, such as `cuda`, `nvlink` or `rdma`.
    pub features: Vec<String>,
    /// Its PCI address.
    pub pci: Option<String>,
    /// A GPU's UUID, spelled as `nvidia-smi` does.
    pub uuid: Option<String>,
    /// A CPU's cores, each as the system's numbers of its hardware threads.
    pub cores: Vec<Vec<u32>>,
    /// The operations a second of a CPU or GPU, or the bytes a second of a NIC's port.
    pub speed: Option<Figure>,
    /// What a memory is.
    pub memory: Option<MemoryKind>,
    /// A memory's number, if the system manages it as a NUMA node.
    pub numa: Option<u32>,
    /// A memory's size in bytes, if that is known.
    pub capacity: Option<Figure<u64>>,
    /// The bytes of a GPU's memory that were free when the driver was asked.
    pub free: Option<u64>,
    /// The ids of the memories that a device can read and write by itself. `None` sets no limit.
    pub reaches: Option<Vec<String>>,
}

impl Node {
    pub(crate) fn new(id: impl Into<String>, kind: Kind) -> Self {
        Self {
            id: id.into(),
            kind,
            host: None,
            model: None,
            names: Vec::new(),
            features: Vec::new(),
            pci: None,
            uuid: None,
            cores: Vec::new(),
            speed: None,
            memory: None,
            numa: None,
            capacity: None,
            free: None,
            reaches: None,
        }
    }

    /// Whether `feature` is among its features, or is the name of its kind.
    pub fn has(&self, feature: &str) -> bool {
        self.kind.name() == feature || self.features.iter().any(|own| own == feature)
    }

    /// Whether it can read and write `memory` by itself, with no copy in between.
    pub fn can_reach(&self, memory: &Node) -> bool {
        self.is_device() && self.reaches.as_ref().is_none_or(|all| all.contains(&memory.id))
    }

    pub(crate) fn is_device(&self) -> bool {
        matches!(self.kind, Kind::Cpu | Kind::Gpu | Kind::Nic)
    }

    /// The bytes that a plan may put in a memory, if that is known.
    pub(crate) fn room(&self) -> Option<u64> {
        self.free.or(self.capacity.map(|capacity| capacity.value))
    }

    /// Drops a CPU's hardware threads that are not in the sorted list `allowed`.
    pub(crate) fn keep_threads(&mut self, allowed: &[u32]) {
        self.cores.iter_mut().for_each(|core| core.retain(|thread| allowed.binary_search(thread).is_ok()));
        self.cores.retain(|core| !core.is_empty());
    }

    pub(crate) fn add_feature(&mut self, feature: &str) {
        if !self.has(feature) {
            self.features.push(feature.into());
        }
    }
}

/// A connection in one direction.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Link {
    /// The index of the node that data leaves.
    pub from: usize,
    /// The index of the node that it enters.
    pub to: usize,
    /// What it is.
    pub kind: LinkKind,
    /// Bytes a second.
    pub bandwidth: Figure,
    /// Seconds.
    pub latency: Figure,
}
