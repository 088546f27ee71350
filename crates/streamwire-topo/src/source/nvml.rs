//! Adds what NVIDIA's management library knows of the GPUs and their NVLinks. It does not start CUDA.

use std::collections::HashMap;

use nvml_wrapper::enum_wrappers::device::Clock;
use nvml_wrapper::{Device, Nvml};

use super::machine::{Machine, nvlink_bandwidth, pci_address, pcie_bandwidth};
use crate::assumed;
use crate::error::Result;
use crate::node::{Figure, Kind, LinkKind};

const MAX_NVLINKS: u32 = 36;
const IBM: u32 = 0x1014;
/// Billions of transfers a second, by generation of PCI Express.
const RATES: [f64; 6] = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0];

/// A GPU that this process may use. The driver may refuse any of the questions, in a virtual machine above all.
#[derive(Clone, Default)]
pub(super) struct Gpu {
    index: u32,
    pci: Option<String>,
    uuid: Option<String>,
    model: Option<String>,
    /// The bytes that programs can have, and those of them that are free.
    memory: Option<(u64, u64)>,
    capability: Option<u32>,
    speed: Option<Figure>,
    memory_bandwidth: Option<Figure>,
    pcie: Option<Figure>,
    nvlinks: Vec<Remote>,
}

/// The far end of an NVLink.
#[derive(Clone)]
enum Remote {
    Gpu(String),
    /// Switches that hide their addresses count as one.
    Switch(String),
    Cpu,
}

/// The GPUs, or why the driver does not list them.
pub(super) fn gpus() -> Result<Vec<Gpu>, String> {
    let nvml = Nvml::init().map_err(|error| error.to_string())?;
    let count = nvml.device_count().map_err(|error| error.to_string())?;
    Ok((0..count).filter_map(|index| Some(describe(index, &nvml.device_by_index(index).ok()?))).collect())
}

fn describe(index: u32, device: &Device<'_>) -> Gpu {
    let pci = device.pci_info().ok();
    let positive = |value: Result<u32, _>| value.ok().filter(|&value| value > 0);
    let hertz = |clock| positive(device.max_clock_info(clock)).map(|megahertz| f64::from(megahertz) * 1e6);
    let rate = positive(device.max_pcie_link_gen()).and_then(|generation| RATES.get(generation as usize - 1));
    let bus = positive(device.memory_bus_width()).zip(hertz(Clock::Memory));
    let links = (0..MAX_NVLINKS)
        .map(|link| device.link_wrapper_for(link))
        .filter(|link| link.is_active().unwrap_or(false));
    let remotes = links.map(|link| match link.remote_pci_info() {
        Ok(far) if far.pci_device_id & 0xffff == IBM => Remote::Cpu,
        Ok(far) if pci.as_ref().is_some_and(|own| own.pci_device_id == far.pci_device_id) => {
            Remote::Gpu(pci_address(&far.bus_id))
        }
        far => Remote::Switch(far.map(|far| pci_address(&far.bus_id)).unwrap_or_default()),
    });
    Gpu {
        index,
        nvlinks: remotes.collect(),
        pci: pci.map(|pci| pci_address(&pci.bus_id)),
        uuid: device.uuid().ok(),
        model: device.name().ok(),
        memory: device
            .memory_info()
            .ok()
            .map(|memory| (memory.total.saturating_sub(memory.reserved), memory.free)),
        capability: device
            .cuda_compute_capability()
            .ok()
            .map(|version| (version.major * 10 + version.minor) as u32),
        speed: positive(device.num_cores()).map(|cores| assumed::gpu_speed(cores.into(), hertz(Clock::SM))),
        // Data moves on both edges of the clock.
        memory_bandwidth: bus.map(|(bits, hertz)| Figure::reported(2.0 * hertz * f64::from(bits) / 8.0)),
        pcie: rate
            .zip(positive(device.max_pcie_link_width()))
            .map(|(&rate, lanes)| pcie_bandwidth(rate, lanes)),
    }
}

pub(super) fn add(machine: &mut Machine, gpus: &[Gpu]) -> Result<()> {
    let listed: Vec<_> = machine.graph.indices(Kind::Gpu).collect();
    let nodes = gpus.iter().map(|gpu| add_gpu(machine, gpu)).collect::<Result<Vec<_>>>()?;
    for hidden in listed.into_iter().filter(|gpu| !nodes.contains(gpu)) {
        if machine.node(hidden).has("cuda") {
            machine.node(hidden).features = vec!["down".into()];
            machine
                .graph
                .note("GPUs that are marked down are on the bus, but the driver does not offer them.");
        }
    }
    let mut switches = HashMap::new();
    for (gpu, &node) in gpus.iter().zip(&nodes) {
        let bandwidth = Figure::reported(nvlink_bandwidth(gpu.capability.unwrap_or_default()));
        for remote in &gpu.nvlinks {
            let end = match remote {
                Remote::Gpu(address) => {
                    machine.at_address(address).filter(|end| nodes.contains(end) && *end != node)
                }
                Remote::Cpu => machine.cpu_above(node),
                Remote::Switch(address) => {
                    let known = machine.at_address(address).or(switches.get(address).copied());
                    let switch = known.map_or_else(|| machine.add("nvswitch", Kind::Switch), Ok)?;
                    Some(*switches.entry(address).or_insert(switch))
                }
            };
            let Some(end) = end else { continue };
            machine.add_nvlink(node, end, bandwidth)?;
            if !matches!(remote, Remote::Gpu(_)) {
                machine.add_nvlink(end, node, bandwidth)?;
            }
        }
    }
    Ok(())
}

fn add_gpu(machine: &mut Machine, gpu: &Gpu) -> Result<usize> {
    let known = gpu.pci.as_deref().and_then(|address| machine.at_address(address));
    let index = match known.filter(|&node| machine.node(node).kind == Kind::Gpu) {
        Some(index) => index,
        None => {
            let (index, cpus) = (machine.add_gpu()?, machine.graph.indices(Kind::Cpu).collect::<Vec<_>>());
            let hub = machine.hub(&cpus)?;
            machine.graph.connect(hub, index, LinkKind::Pcie, assumed::PCIE).map(|()| index)?
        }
    };
    let node = machine.node(index);
    (node.pci, node.uuid, node.model, node.speed) =
        (gpu.pci.clone(), gpu.uuid.clone(), gpu.model.clone(), gpu.speed);
    node.names.push(format!("nvml{}", gpu.index));
    node.add_feature("cuda");
    node.features.extend(gpu.capability.map(|capability| format!("sm_{capability}")));
    let memory = machine.memory_of(index);
    (memory.capacity, memory.free) = gpu.memory.map(|(total, free)| (Figure::reported(total), free)).unzip();
    // An idle GPU slows its link down, so the bus reports less than a transfer gets.
    for link in machine.graph.links.iter_mut().filter(|link| link.from == index || link.to == index) {
        let better = if link.kind == LinkKind::Memory { gpu.memory_bandwidth } else { gpu.pcie };
        link.bandwidth = better.unwrap_or(link.bandwidth);
    }
    Ok(index)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpu(index: u32, nvlinks: Vec<Remote>) -> Gpu {
        let (pci, memory) = (Some(format!("0000:0{index}:00.0")), Some((80, 70)));
        Gpu {
            index,
            pci,
            memory,
            capability: Some(90),
            pcie: Some(pcie_bandwidth(32.0, 16)),
            nvlinks,
            ..Gpu::default()
        }
    }

    /// A machine on whose bus hwloc has seen GPUs 0 and 7.
    fn with(gpus: &[Gpu]) -> crate::Topology {
        let device = |bus| {
            format!(
                r#"<object type="PCIDev" pci_busid="0000:0{bus}:00.0" pci_type="0302 [10de:2330]" pci_link_speed="4"/>"#
            )
        };
        let text = format!(
            r#"<topology><object type="Machine"><object type="PU" os_index="0"/>{}{}</object></topology>"#,
            device(0),
            device(7)
        );
        let mut machine = crate::source::read_xml(&text).unwrap();
        add(&mut machine, gpus).unwrap();
        machine.finish().unwrap()
    }

    #[test]
    fn the_drivers_gpus_are_matched_with_those_on_the_bus() {
        let to = |index| vec![Remote::Gpu(format!("0000:0{index}:00.0")); 4];
        let topology = with(&[gpu(0, [to(1), to(7)].concat()), gpu(1, to(0))]);
        let usable: Vec<_> = topology.all(Kind::Gpu).map(|gpu| !gpu.has("down")).collect();
        assert_eq!(usable, [true, false, true]);
        assert_eq!(topology.route("gpu0", "gpu2").unwrap().bandwidth, 100e9);
        assert_eq!(topology.route("cpu0", "gpu0").unwrap().bandwidth, pcie_bandwidth(32.0, 16).value);
        assert_eq!(topology.node("gpu0.mem").unwrap().room(), Some(70));
        assert!(!topology.node("gpu1").unwrap().has("nvlink"));
    }

    #[test]
    fn switches_without_addresses_are_one_fabric() {
        let links = vec![Remote::Switch(String::new()); 18];
        let topology = with(&[gpu(0, links.clone()), gpu(7, links)]);
        assert_eq!(topology.all(Kind::Switch).count(), 1);
        assert_eq!(topology.route("gpu1.mem", "gpu0.mem").unwrap().bandwidth, 450e9);
    }
}
