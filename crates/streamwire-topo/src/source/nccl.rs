//! Reads the XML that NCCL takes as `NCCL_TOPO_FILE`, and writes as `NCCL_TOPO_DUMP_FILE`.

use super::machine::{Machine, NVIDIA, nvlink_bandwidth, pci_address, pci_kind, pcie_bandwidth};
use super::xml::{self, Element, children};
use crate::assumed;
use crate::error::{Error, Result};
use crate::node::{Figure, Kind, LinkKind, MemoryKind};

const BRIDGE_CLASS: u32 = 0x0604;
const NVSWITCH_CLASS: u32 = 0x0680;
/// What a link to a POWER CPU has as its target's class.
const CPU_CLASS: u32 = 0x068001;
/// The vendor of the Elastic Fabric Adapter, which does RDMA under the class of Ethernet.
const AMAZON: u32 = 0x1d0f;
const MELLANOX: u32 = 0x15b3;

struct Reader<'a> {
    machine: Machine,
    /// Each GPU's node, with its `<gpu>`.
    gpus: Vec<(usize, Element<'a>)>,
}

pub(super) fn read(root: Element<'_>) -> Result<Machine> {
    let mut reader = Reader { machine: Machine::default(), gpus: Vec::new() };
    for element in children(root, "cpu") {
        reader.read_cpu(element).map_err(|error| xml::place(error, element))?;
    }
    if reader.machine.graph.nodes.is_empty() {
        return Err(xml::place(Error::invalid("the system has no <cpu>"), root));
    }
    for (gpu, element) in std::mem::take(&mut reader.gpus) {
        let capability = xml::number(element, "sm")?.unwrap_or_default();
        for link in children(element, "nvlink") {
            reader.read_nvlink(gpu, capability, link).map_err(|error| xml::place(error, link))?;
        }
    }
    reader
        .machine
        .graph
        .note("NCCL's format gives no sizes of memories, and does not tell cores from their threads.");
    Ok(reader.machine)
}

impl<'a> Reader<'a> {
    fn read_cpu(&mut self, element: Element<'a>) -> Result<()> {
        let machine = &mut self.machine;
        let others: Vec<_> = machine.graph.indices(Kind::Cpu).collect();
        let threads = xml::mask(element, "affinity")?.unwrap_or_default();
        let cpu = machine.add_cpu(threads.into_iter().map(|thread| vec![thread]).collect())?;
        machine.node(cpu).model = element.attribute("vendor").map(Into::into);
        // It is -1 where the system has no NUMA nodes.
        if let Ok(number) =
            xml::number::<i32>(element, "numaid")?.unwrap_or(-1).max(-(others.len() as i32)).try_into()
        {
            let known = machine.graph.index(&format!("numa{number}"));
            let memory = known.or_else(|_| machine.add_numa(number, MemoryKind::Dram, None))?;
            machine.graph.connect(
                cpu,
                memory,
                LinkKind::Memory,
                assumed::memory_bandwidth(MemoryKind::Dram),
            )?;
        }
        for other in others {
            machine.graph.connect(other, cpu, LinkKind::Cpu, assumed::BETWEEN_PACKAGES)?;
        }
        for nic in children(element, "nic") {
            let node = self.machine.add("nic", Kind::Nic)?;
            self.describe_nic(node, nic)?;
            self.machine.graph.connect(cpu, node, LinkKind::Pcie, assumed::PCIE)?;
        }
        self.read_buses(cpu, element)
    }

    fn read_buses(&mut self, parent: usize, element: Element<'a>) -> Result<()> {
        children(element, "pci")
            .try_for_each(|pci| self.read_pci(parent, pci).map_err(|error| xml::place(error, pci)))
    }

    fn read_pci(&mut self, parent: usize, element: Element<'a>) -> Result<()> {
        let (class, vendor) = (hex(element, "class")? >> 8, hex(element, "vendor")?);
        let [gpu, nic, below] = ["gpu", "nic", "pci"].map(|name| children(element, name).next());
        let kind = gpu.map(|_| Kind::Gpu).or(nic.map(|_| Kind::Nic)).or(pci_kind(class, vendor));
        let node = match kind {
            Some(Kind::Gpu) => self.machine.add_gpu()?,
            Some(_) => self.machine.add("nic", Kind::Nic)?,
            None if class == BRIDGE_CLASS || below.is_some() => self.machine.add("bridge", Kind::Bridge)?,
            None => return Ok(()),
        };
        self.machine.node(node).pci = element.attribute("busid").map(pci_address);
        match kind {
            Some(Kind::Gpu) if vendor == NVIDIA || vendor == 0 => self.machine.node(node).add_feature("cuda"),
            Some(Kind::Nic) if class == 0x0207 || [AMAZON, MELLANOX].contains(&vendor) => {
                self.machine.node(node).add_feature("rdma");
            }
            _ => {}
        }
        if let Some(gpu) = gpu {
            self.machine
                .node(node)
                .names
                .extend(xml::number::<u32>(gpu, "dev")?.map(|dev| format!("nvml{dev}")));
            if let Some(capability) = xml::number::<u32>(gpu, "sm")? {
                self.machine.node(node).add_feature(&format!("sm_{capability}"));
            }
            self.gpus.push((node, gpu));
        }
        nic.into_iter().try_for_each(|nic| self.describe_nic(node, nic))?;

        // Linux spells it "16.0 GT/s PCIe", or "Unknown" with or without "speed".
        let rate = |text: &str| {
            if text.starts_with("Unknown") {
                Some(0.0)
            } else {
                text.split_once("GT/s")?.0.trim().parse().ok()
            }
        };
        let rate =
            xml::attribute::<f64>(element, "link_speed", "like 16 GT/s", rate)?.filter(|&rate| rate > 0.0);
        let lanes = xml::number(element, "link_width")?.filter(|&lanes| lanes > 0);
        let bandwidth = rate.zip(lanes).map_or(assumed::PCIE, |(rate, lanes)| pcie_bandwidth(rate, lanes));
        self.machine.graph.connect(parent, node, LinkKind::Pcie, bandwidth)?;
        self.read_buses(node, element)
    }

    fn describe_nic(&mut self, nic: usize, element: Element<'_>) -> Result<()> {
        let node = self.machine.node(nic);
        for port in children(element, "net") {
            node.names.extend(port.attribute("name").map(Into::into));
            if let Some(megabits) = xml::number::<i32>(port, "speed")?.filter(|&speed| speed > 0) {
                let before = node.speed.map_or(0.0, |speed| speed.value);
                node.speed = Some(Figure::reported(before + f64::from(megabits) * 1e6 / 8.0));
            }
            if xml::number(port, "gdr")? == Some(1) {
                node.add_feature("rdma");
            }
        }
        Ok(())
    }

    fn read_nvlink(&mut self, gpu: usize, capability: u32, element: Element<'_>) -> Result<()> {
        let count: u16 = xml::number(element, "count")?.unwrap_or(1);
        let bandwidth = Figure::reported(f64::from(count) * nvlink_bandwidth(capability));
        let machine = &mut self.machine;
        let end = match hex(element, "tclass")? {
            _ if count == 0 => return Ok(()),
            CPU_CLASS => machine.cpu_above(gpu),
            // As in NCCL, all switches make one fabric.
            class if class >> 8 == NVSWITCH_CLASS => {
                Some(machine.graph.index("nvswitch0").or_else(|_| machine.add("nvswitch", Kind::Switch))?)
            }
            _ => machine.at_address(&pci_address(element.attribute("target").unwrap_or_default())),
        };
        let Some(end) = end.filter(|&end| end != gpu) else {
            machine.graph.note("NVLinks that lead to their own GPU, or to none in the file, are left out.");
            return Ok(());
        };
        machine.add_nvlink(gpu, end, bandwidth)?;
        // Another GPU lists its own end.
        if machine.node(end).kind == Kind::Gpu { Ok(()) } else { machine.add_nvlink(end, gpu, bandwidth) }
    }
}

fn hex(element: Element<'_>, name: &str) -> Result<u32> {
    let parse = |text: &str| u32::from_str_radix(text.trim_start_matches("0x"), 16).ok();
    xml::attribute(element, name, "a hexadecimal number", parse).map(Option::unwrap_or_default)
}
