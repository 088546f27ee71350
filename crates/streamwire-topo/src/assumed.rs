//! The figures that stand in for those that a source does not give. They are round numbers for current servers, and the
//! manual lists them.

use crate::node::{Figure, Kind, LinkKind, MemoryKind, Node};

/// PCI Express 3.0 with 16 lanes.
pub(crate) const PCIE: Figure = Figure::assumed(15.75e9);
pub(crate) const BETWEEN_PACKAGES: Figure = Figure::assumed(40e9);
pub(crate) const WITHIN_PACKAGE: Figure = Figure::assumed(100e9);
/// Seconds for each unit of the firmware's NUMA distances, in which local memory is 10.
pub(crate) const DISTANCE: f64 = 10e-9;
/// The seconds that it takes to queue a stage for one chunk, with its transfers.
pub(crate) const LAUNCH: f64 = 50e-6;

pub(crate) fn latency(kind: LinkKind) -> Figure {
    Figure::assumed(match kind {
        LinkKind::Memory | LinkKind::Cpu => 100e-9,
        LinkKind::Nvlink => 300e-9,
        LinkKind::Pcie | LinkKind::Other => 500e-9,
        LinkKind::Network => 1e-6,
    })
}

pub(crate) fn memory_bandwidth(kind: MemoryKind) -> Figure {
    Figure::assumed(match kind {
        MemoryKind::Dram => 100e9,
        MemoryKind::Hbm => 400e9,
        MemoryKind::Cxl => 25e9,
        MemoryKind::Persistent => 10e9,
        MemoryKind::Device => 1000e9,
    })
}

/// A device's speed, whether or not it has one.
pub(crate) fn speed(node: &Node) -> Figure {
    node.speed.unwrap_or(Figure::assumed(match node.kind {
        Kind::Cpu => 32e9 * node.cores.len().max(1) as f64,
        Kind::Gpu => 10e12,
        _ if node.has("rdma") => 12.5e9,
        _ => 1.25e9,
    }))
}

/// The speed of a GPU that does one multiply-add in each core and cycle.
pub(crate) fn gpu_speed(cores: f64, hertz: Option<f64>) -> Figure {
    Figure::assumed(2.0 * cores * hertz.unwrap_or(1.5e9))
}
