//! Machines to plan for, and the kernels.

use serde_json::json;
use streamwire::cudarc::driver::{CudaFunction, LaunchConfig};
use streamwire::cudarc::nvrtc::Ptx;
use streamwire::topo::Topology;
use streamwire::{Comm, Result};

pub const ONE_BLOCK: LaunchConfig =
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1024, 1, 1), shared_mem_bytes: 0 };

/// The operations that a GPU does in a second.
pub const SECOND: f64 = 10e12;

/// A CPU, and GPUs of `bytes` each. PCI Express carries that in half a second, and NVLink, if they have it, 25 times as
/// fast. So the plans are those for 8 GB, 16 GB/s and 400 GB/s.
pub fn machine(gpus: usize, bytes: u64, has_nvlink: bool) -> Topology {
    let mut nodes = vec![
        json!({"id": "cpu", "kind": "cpu", "speed": SECOND / 20.0}),
        json!({"id": "dram", "kind": "memory"}),
    ];
    let mut links = Vec::new();
    let mut link = |a: &str, b: &str, kind: &str, rate: u64| {
        let one = |(from, to)| json!({"from": from, "to": to, "kind": kind, "bandwidth": rate * bytes});
        links.extend([(a, b), (b, a)].map(one));
    };
    link("cpu", "dram", "memory", 12);
    for number in 0..gpus {
        let (gpu, memory) = (format!("gpu{number}"), format!("gpu{number}.mem"));
        nodes.push(json!({"id": gpu, "kind": "gpu", "speed": SECOND}));
        nodes.push(json!({"id": memory, "kind": "memory", "capacity": bytes}));
        link(&gpu, &memory, "memory", 125);
        link("cpu", &gpu, "pcie", 2);
        (0..number).filter(|_| has_nvlink).for_each(|other| link(&gpu, &format!("gpu{other}"), "nvlink", 50));
    }
    Topology::parse(&json!({"nodes": nodes, "links": links}).to_string()).unwrap()
}

/// The kernels with these names, if the rank has a GPU.
pub fn kernels<const N: usize>(comm: &Comm, names: [&str; N]) -> Result<Option<[CudaFunction; N]>> {
    let Some(gpu) = comm.device() else { return Ok(None) };
    let module = gpu.load_module(Ptx::from_src(include_str!("ptx/search.sm_70.ptx")))?;
    let functions = names.map(|name| module.load_function(name).unwrap());
    // A rank that is a thread would block in the driver if another had parked a stream already.
    comm.barrier().map(|()| Some(functions))
}
