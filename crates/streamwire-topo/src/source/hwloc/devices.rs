//! hwloc's PCI tree, and the system's devices in it.

use super::processors::os_index;
use super::{Element, Reader, info, objects, subtype, tree, type_of, xml};
use crate::assumed;
use crate::error::Result;
use crate::node::{Figure, Kind, LinkKind, MemoryKind};
use crate::source::machine::{NVIDIA, pci_address, pci_kind};

const NVSWITCH_CLASS: u32 = 0x0680;
/// A port that reports this much less than its device can do is taken to be idle, at the first generation's rate.
const IDLE_SLOWDOWN: f64 = 3.0;

/// The top of a part of the PCI tree, and the bandwidth of the way up from it so far.
type Branch = (usize, Option<f64>);

impl<'a> Reader<'a> {
    pub(super) fn read_devices(&mut self, top: Element<'a>) -> Result<()> {
        let is_io = |object| matches!(type_of(object), "Bridge" | "PCIDev" | "OSDev");
        let all = tree(top);
        for &parent in all.iter().filter(|&&object| !is_io(object)) {
            let mut branches = Vec::new();
            for object in objects(parent).filter(|&object| is_io(object)) {
                if type_of(object) == "OSDev" {
                    self.read_loose(object, &mut branches).map_err(|error| xml::place(error, object))?;
                } else {
                    self.read_pci(object, &mut branches).map_err(|error| xml::place(error, object))?;
                }
            }
            if !branches.is_empty() {
                let hub = self.machine.hub(&self.cpus_near(parent)?)?;
                self.attach(hub, branches).map_err(|error| xml::place(error, parent))?;
            }
        }
        let gpu_memories =
            all.iter().filter(|&&object| type_of(object) == "NUMANode" && subtype(object) == "GPUMemory");
        for &object in gpu_memories {
            let owner =
                info(object, "PCIBusID").and_then(|address| self.machine.at_address(&pci_address(address)));
            match owner.filter(|&owner| self.machine.node(owner).kind == Kind::Gpu) {
                Some(gpu) if self.machine.memory_of(gpu).numa.is_none() => {
                    let (memory, bytes) = (self.machine.memory_of(gpu), xml::number(object, "local_memory")?);
                    memory.numa = Some(os_index(object)?);
                    memory.capacity = memory.capacity.or(bytes.map(Figure::reported));
                }
                _ => self.read_memory(object, false).map_err(|error| xml::place(error, object))?,
            }
        }
        Ok(())
    }

    fn attach(&mut self, parent: usize, branches: Vec<Branch>) -> Result<()> {
        branches.into_iter().try_for_each(|(node, bandwidth)| {
            let bandwidth = bandwidth.map_or(assumed::PCIE, Figure::reported);
            self.machine.graph.connect(parent, node, LinkKind::Pcie, bandwidth)
        })
    }

    /// A bridge becomes a node only where the tree branches below a link, which its devices then share.
    fn read_pci(&mut self, object: Element<'a>, branches: &mut Vec<Branch>) -> Result<()> {
        let speed = xml::number::<f64>(object, "pci_link_speed")?.filter(|&speed| speed > 0.0);
        let speed = speed.map(|gigabytes| (gigabytes * 1e9).round());
        if type_of(object) == "PCIDev" {
            branches.extend(self.read_function(object)?.map(|node| (node, speed)));
            return Ok(());
        }
        let mut below = Vec::new();
        for child in objects(object).filter(|&child| matches!(type_of(child), "Bridge" | "PCIDev")) {
            self.read_pci(child, &mut below).map_err(|error| xml::place(error, child))?;
        }
        let address = object.attribute("pci_busid");
        if below.len() > 1 && address.is_some() {
            let bridge = self.machine.add("bridge", Kind::Bridge)?;
            self.machine.node(bridge).pci = address.map(pci_address);
            branches.push((bridge, speed));
            return self.attach(bridge, below);
        }
        let is_port = objects(object).all(|child| type_of(child) != "Bridge");
        let combine = |theirs: f64, own: f64| {
            if is_port && theirs > IDLE_SLOWDOWN * own { theirs } else { theirs.min(own) }
        };
        let whole = |theirs: Option<f64>| theirs.into_iter().chain(speed).reduce(combine);
        branches.extend(below.into_iter().map(|(node, theirs)| (node, whole(theirs))));
        Ok(())
    }

    /// Adds a PCI function that is a GPU, a NIC or a memory, however many names the system has for it.
    fn read_function(&mut self, object: Element<'a>) -> Result<Option<usize>> {
        let parse = |text: &str| {
            let mut numbers =
                text.split(['[', ':']).map(|digits| u32::from_str_radix(digits.trim(), 16).ok());
            Some((numbers.next()??, numbers.next()??))
        };
        let (class, vendor) =
            xml::attribute(object, "pci_type", "like 0302 [10de:20b0]", parse)?.unwrap_or_default();
        let names: Vec<_> = objects(object).filter(|&child| type_of(child) == "OSDev").collect();
        let is_switch = subtype(object) == "NVSwitch" || (class, vendor) == (NVSWITCH_CLASS, NVIDIA);
        let kind = pci_kind(class, vendor).or_else(|| names.iter().find_map(|&name| self.kind_of(name)));
        let node = match kind {
            _ if is_switch => self.machine.add("nvswitch", Kind::Switch)?,
            Some(Kind::Gpu) => self.machine.add_gpu()?,
            Some(Kind::Nic) => self.machine.add("nic", Kind::Nic)?,
            Some(_) => self.machine.add("cxl", Kind::Memory)?,
            None => return Ok(None),
        };
        self.remember(object, node);
        self.machine.node(node).pci = object.attribute("pci_busid").map(pci_address);
        self.machine.node(node).model = info(object, "PCIDevice").map(Into::into);
        if kind == Some(Kind::Gpu) && vendor == NVIDIA {
            self.machine.node(node).add_feature("cuda");
        }
        names.into_iter().try_for_each(|name| self.describe(node, name))?;
        // A switch's PCI link carries no data.
        Ok((!is_switch).then_some(node))
    }

    /// Adds a device that is on no PCI bus that hwloc could see.
    fn read_loose(&mut self, object: Element<'a>, branches: &mut Vec<Branch>) -> Result<()> {
        let Some(kind) = self.kind_of(object) else { return Ok(()) };
        let graph = &self.machine.graph;
        let same_number = |gpu: &usize| {
            let (node, own) = (&graph.nodes[*gpu], object.attribute("name").unwrap_or_default());
            let is_twin = |name: &String| name != own && numbered(name).1 == numbered(own).1;
            let is_taken = node.names.iter().any(|name| numbered(name).0 == numbered(own).0);
            node.pci.is_none() && !is_taken && node.names.iter().any(is_twin)
        };
        let known = graph.indices(Kind::Gpu).find(same_number);
        let node = match (kind, known) {
            (Kind::Gpu, Some(known)) => known,
            (Kind::Gpu, None) => self.machine.add_gpu().inspect(|&gpu| branches.push((gpu, None)))?,
            (Kind::Nic, _) => {
                self.machine.add("nic", Kind::Nic).inspect(|&nic| branches.push((nic, None)))?
            }
            _ => self.machine.add("dax", Kind::Memory)?,
        };
        self.describe(node, object)?;
        if let Some(bandwidth) = self.machine.node(node).memory.map(assumed::memory_bandwidth) {
            for cpu in self.cpus_near(object)? {
                self.machine.graph.connect(cpu, node, LinkKind::Memory, bandwidth)?;
            }
        }
        Ok(())
    }

    fn kind_of(&self, device: Element<'_>) -> Option<Kind> {
        let stem = numbered(device.attribute("name").unwrap_or_default()).0;
        match stem {
            _ if self.is_network(device) || self.is_rdma(device) => Some(Kind::Nic),
            _ if subtype(device) == "CXLMem" || stem.starts_with("dax") => Some(Kind::Memory),
            _ if info(device, "OpenCLDeviceType") == Some("GPU") => Some(Kind::Gpu),
            "cuda" | "nvml" | "rsmi" | "ze" => Some(Kind::Gpu),
            _ => None,
        }
    }

    fn is_network(&self, device: Element<'_>) -> bool {
        self.has_type(device, 2, 16)
    }

    fn is_rdma(&self, device: Element<'_>) -> bool {
        self.has_type(device, 3, 32)
    }

    /// A device's type is a number before version 3, and then a set of bits.
    fn has_type(&self, device: Element<'_>, number: u32, bit: u32) -> bool {
        let own = device.attribute("osdev_type").and_then(|text| text.trim().parse::<u32>().ok());
        own.is_some_and(|own| if self.version < 3 { own == number } else { own & bit != 0 })
    }

    /// Adds what is known of a node under one of its names.
    fn describe(&mut self, index: usize, device: Element<'a>) -> Result<()> {
        self.remember(device, index);
        let (name, is_rdma) = (device.attribute("name").unwrap_or_default(), self.is_rdma(device));
        let count = |key| info(device, key).and_then(|text| text.trim_end_matches("KiB").parse::<u64>().ok());
        let bytes = |key| count(key).map(|kibibytes| kibibytes.saturating_mul(1024));
        let node = self.machine.node(index);
        // The name that UCX and NCCL take comes first.
        node.names.insert(if is_rdma { 0 } else { node.names.len() }, name.into());
        match node.kind {
            Kind::Nic if is_rdma => {
                node.add_feature("rdma");
                let mut states = ["Port1State", "Port2State"].into_iter().filter_map(count).peekable();
                if states.peek().is_some() && states.all(|state| state != ACTIVE) {
                    node.add_feature("down");
                }
            }
            Kind::Memory => {
                node.memory = Some(match subtype(device) {
                    "NVM" => MemoryKind::Persistent,
                    other if other.starts_with("CXL") => MemoryKind::Cxl,
                    _ => MemoryKind::Dram,
                });
                let sizes = ["Size", "CXLRAMSize", "CXLPMEMSize"].into_iter().filter_map(bytes);
                node.capacity = sizes.reduce(u64::saturating_add).map(Figure::reported);
            }
            Kind::Gpu => {
                node.model = info(device, "GPUModel").map(Into::into).or(node.model.take());
                node.uuid = info(device, "NVIDIAUUID").map(Into::into).or(node.uuid.take());
                match numbered(name).0 {
                    "cuda" | "nvml" => node.add_feature("cuda"),
                    "rsmi" => node.add_feature("rocm"),
                    _ => {}
                }
                if let Some(units) = count("CUDAMultiProcessors").filter(|&units| units > 0) {
                    let cores = units as f64 * count("CUDACoresPerMP").unwrap_or(64).max(1) as f64;
                    node.speed = Some(assumed::gpu_speed(cores, None));
                }
                let sizes =
                    ["CUDAGlobalMemorySize", "RSMIVRAMSize", "LevelZeroHBMSize", "OpenCLGlobalMemorySize"];
                let named = node.model.as_deref().and_then(size_in_name).map(Figure::assumed);
                let memory = self.machine.memory_of(index);
                memory.capacity =
                    sizes.into_iter().find_map(bytes).map(Figure::reported).or(memory.capacity).or(named);
            }
            _ => {}
        }
        Ok(())
    }
}

/// The state of an InfiniBand port that carries data.
const ACTIVE: u64 = 4;

/// Splits a name before the number that it ends in.
fn numbered(name: &str) -> (&str, &str) {
    name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len())
}

/// The bytes of a model such as `Tesla V100-SXM3-32GB`.
fn size_in_name(model: &str) -> Option<u64> {
    let gigabytes = model.split([' ', '-']).find_map(|word| word.strip_suffix("GB")?.parse::<u16>().ok());
    gigabytes.map(|gigabytes| u64::from(gigabytes) * 1_000_000_000)
}
