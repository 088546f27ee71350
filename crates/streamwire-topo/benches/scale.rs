//! Times the loading of large graphs, and the placement of 64 stages on 16 GPUs.

#[path = "../tests/topo/machines.rs"]
mod machines;

use std::time::Instant;

use serde_json::json;
use streamwire_topo::Topology;
use streamwire_topo::place::{ComputeGraph, Flow, Stage};

use self::machines::{GB, Sketch, sixteen_gpus};

/// The median of five runs, in seconds, and the last result.
fn time<T>(work: impl Fn() -> T) -> (f64, T) {
    let run = |_| (Instant::now(), work(), Instant::now());
    let mut runs: Vec<_> =
        (0..5).map(run).map(|(start, result, end)| ((end - start).as_secs_f64(), result)).collect();
    runs.sort_by(|a, b| a.0.total_cmp(&b.0));
    runs.swap_remove(2)
}

fn main() {
    let mut random = fastrand::Rng::with_seed(0);
    for links in [10_000, 100_000, 1_000_000] {
        let (mut sketch, nodes) = (Sketch::default(), links / 10);
        (0..nodes).for_each(|node| _ = sketch.node(json!({"id": format!("node{node}"), "kind": "bridge"})));
        for _ in 0..links / 2 {
            sketch.link(
                &format!("node{}", random.usize(..nodes)),
                &format!("node{}", random.usize(..nodes)),
                "pcie",
                16e9,
            );
        }
        let text = sketch.build().to_json();
        let (seconds, _) = time(|| Topology::parse(&text).unwrap().links().len());
        println!("load {links} links ({} MB): {seconds:.3} s", text.len() / 1_000_000);
    }

    let machine = sixteen_gpus();
    for (name, inputs, reach, split) in
        [("chain", 1, 1, false), ("random graph", 2, 8, false), ("random graph, splittable", 2, 8, true)]
    {
        let (mut graph, mut work) = (ComputeGraph::new(name).flow(Flow::new("@host", "0", GB)), 0.0);
        for stage in 0..64usize {
            let own = 1e12 * f64::from(random.u8(1..20));
            work += own;
            graph = graph.stage(Stage::new(stage.to_string(), own).requires("gpu").split(split));
            for _ in 0..inputs.min(stage) {
                let from = random.usize(stage.saturating_sub(reach)..stage);
                graph = graph.flow(Flow::new(from.to_string(), stage.to_string(), random.u64(1..8) * GB));
            }
        }
        let (seconds, plan) = time(|| machine.place(std::slice::from_ref(&graph)).unwrap());
        println!(
            "place 64 stages on 16 GPUs, {name}: {seconds:.3} s, for {:.3} of the work's even share",
            plan.time / (work / 160e12)
        );
    }
}
