//! Machines for the tests, and for the benchmark.

#![allow(dead_code, reason = "each program uses a part")]

use serde_json::{Value, json};
use streamwire_topo::Topology;

pub const SERVER: &str = include_str!("../samples/server.xml");
pub const NCCL: &str = include_str!("../samples/nccl.xml");
pub const GB: u64 = 1_000_000_000;

pub fn server() -> Topology {
    Topology::parse(SERVER).unwrap()
}

/// A graph that is being written as JSON.
#[derive(Default)]
pub struct Sketch {
    nodes: Vec<Value>,
    links: Vec<Value>,
}

impl Sketch {
    /// A CPU named `cpu`, with plenty of memory named `dram`, and GPUs of 10 TFLOP/s with these sizes.
    pub fn with_gpus(sizes: &[u64]) -> Self {
        let mut sketch = Self::default();
        sketch.cpu("cpu", "dram", None);
        for (number, &bytes) in sizes.iter().enumerate() {
            sketch.gpu(&format!("gpu{number}"), "cpu", bytes, 10e12);
        }
        sketch
    }

    pub fn node(&mut self, node: Value) -> &mut Self {
        self.nodes.push(node);
        self
    }

    pub fn link(&mut self, a: &str, b: &str, kind: &str, bandwidth: f64) -> &mut Self {
        self.links.extend(
            [(a, b), (b, a)]
                .map(|(from, to)| json!({"from": from, "to": to, "kind": kind, "bandwidth": bandwidth})),
        );
        self
    }

    pub fn cpu(&mut self, id: &str, memory: &str, host: Option<&str>) -> &mut Self {
        self.node(json!({"id": id, "kind": "cpu", "host": host, "speed": 500e9, "cores": [[0], [1]]}));
        self.node(
            json!({"id": memory, "kind": "memory", "host": host, "memory": "dram", "capacity": 512 * GB}),
        );
        self.link(id, memory, "memory", 100e9)
    }

    /// A GPU on 16 GB/s of PCI Express, in the host of what it hangs from.
    pub fn gpu(&mut self, id: &str, parent: &str, bytes: u64, speed: f64) -> &mut Self {
        let host = self.nodes.iter().find(|node| node["id"] == parent).unwrap()["host"].clone();
        let memory = format!("{id}.mem");
        self.node(json!({"id": id, "kind": "gpu", "host": host, "speed": speed}));
        self.node(
            json!({"id": memory, "kind": "memory", "host": host, "memory": "device", "capacity": bytes}),
        );
        self.link(id, &memory, "memory", 1000e9).link(parent, id, "pcie", 16e9)
    }

    /// Limits every device to the memories for which `test` holds.
    pub fn reach(&mut self, test: impl Fn(&str, &str) -> bool) -> &mut Self {
        let id = |node: &Value| node["id"].as_str().unwrap().to_owned();
        let memories: Vec<_> = self.nodes.iter().filter(|node| node["kind"] == "memory").map(id).collect();
        for node in self.nodes.iter_mut().filter(|node| node["kind"] != "memory") {
            node["reaches"] = memories.iter().filter(|memory| test(&id(node), memory)).cloned().collect();
        }
        self
    }

    pub fn text(&self) -> String {
        json!({"version": 1, "nodes": self.nodes, "links": self.links}).to_string()
    }

    pub fn build(&self) -> Topology {
        Topology::parse(&self.text()).unwrap()
    }
}

/// 16 GPUs, in pairs behind bridges, on six NVSwitches.
pub fn sixteen_gpus() -> Topology {
    let mut sketch = Sketch::default();
    sketch.cpu("cpu0", "dram0", None).cpu("cpu1", "dram1", None).link("cpu0", "cpu1", "cpu", 40e9);
    (0..6).for_each(|switch| _ = sketch.node(json!({"id": format!("switch{switch}"), "kind": "switch"})));
    for number in 0..16 {
        let (gpu, bridge) = (format!("gpu{number}"), format!("bridge{}", number / 2));
        if number % 2 == 0 {
            sketch.node(json!({"id": bridge, "kind": "bridge"})).link(
                &format!("cpu{}", number / 8),
                &bridge,
                "pcie",
                16e9,
            );
        }
        sketch.gpu(&gpu, &bridge, 32 * GB, 10e12);
        (0..6).for_each(|switch| _ = sketch.link(&gpu, &format!("switch{switch}"), "nvlink", 25e9));
    }
    sketch.build()
}
