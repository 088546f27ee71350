//! The plans that the costs must come to for one pipeline: 8 GB, A, 8 GB, B, one word, and C on the CPU.

use serde_json::json;
use streamwire_topo::Topology;
use streamwire_topo::place::{ComputeGraph, Flow, GraphPlan, Stage};

use crate::machines::{GB, Sketch};

/// What A or B takes on one GPU, and what 8 GB take over PCI Express.
const HEAVY: f64 = 4.0;
const LOAD: f64 = 0.5;

fn plan(machine: &Topology, split: bool) -> GraphPlan {
    let heavy = |name| Stage::new(name, HEAVY * 10e12).requires("gpu").split(split);
    let graph = ComputeGraph::new("search")
        .stage(heavy("A"))
        .stage(heavy("B"))
        .stage(Stage::new("C", 1000.0).requires("cpu"))
        .flow(Flow::new("@host", "A", 8 * GB))
        .flow(Flow::new("A", "B", 8 * GB))
        .flow(Flow::new("B", "C", 8).per_chunk(true));
    machine.place(&[graph]).unwrap().graphs.remove(0)
}

fn devices(plan: &GraphPlan) -> Vec<String> {
    plan.stages.iter().map(|stage| stage.devices.join("+")).collect()
}

#[test]
fn a_gpu_that_holds_everything_runs_both_stages_in_one_pass() {
    let plan = plan(&Sketch::with_gpus(&[16 * GB]).build(), true);
    assert_eq!((devices(&plan), plan.chunks), (["gpu0", "gpu0", "cpu"].map(String::from).into(), 1));
    assert!((plan.time - (LOAD + 2.0 * HEAVY)).abs() < 1e-3, "{}", plan.time);
    assert!(plan.stages[0].why.contains("Merged with B"), "{}", plan.stages[0].why);

    // The memory is full, so B's word takes the place of A's input.
    let [input, middle, word] = &plan.lanes[0].transfers[..] else { panic!("there are three flows") };
    assert_eq!(input.route, ["dram", "cpu", "gpu0", "gpu0.mem"]);
    assert!(middle.route.is_empty());
    assert_eq!(word.source.as_ref().unwrap().block, input.target.as_ref().unwrap().block);
}

#[test]
fn a_gpu_that_is_too_small_loads_the_next_chunk_while_it_works() {
    let plan = plan(&Sketch::with_gpus(&[8 * GB]).build(), true);
    assert_eq!(devices(&plan), ["gpu0", "gpu0", "cpu"]);
    let transfers = &plan.lanes[0].transfers;
    assert!(plan.chunks > 1 && transfers[0].target.as_ref().unwrap().slots == 2, "{plan:?}");
    let buffers = transfers.iter().flat_map(|transfer| transfer.source.iter().chain(&transfer.target));
    let on_gpu =
        buffers.filter(|buffer| buffer.memory == "gpu0.mem").map(|buffer| buffer.bytes * buffer.slots as u64);
    assert!(on_gpu.sum::<u64>() <= 8 * GB);
    assert!(
        plan.time > 2.0 * HEAVY && plan.time < 2.0 * HEAVY + LOAD / 10.0,
        "the load is not hidden: {}",
        plan.time
    );
    assert!(plan.why.contains("gpu0.mem has 8 GB"), "{}", plan.why);
}

#[test]
fn two_gpus_without_a_fast_link_each_take_half_of_the_data() {
    let with_peer_access = Sketch::with_gpus(&[8 * GB; 2]).build();
    let without = Sketch::with_gpus(&[8 * GB; 2])
        .reach(|device, memory| memory == "dram" || memory.starts_with(device))
        .build();
    for machine in [with_peer_access, without] {
        let plan = plan(&machine, true);
        assert_eq!(devices(&plan), ["gpu0+gpu1", "gpu0+gpu1", "cpu"]);
        for lane in &plan.lanes {
            assert_eq!((&lane.devices[0], lane.chunks.len()), (&lane.devices[1], plan.chunks / 2));
        }
        assert!(plan.time < 1.01 * HEAVY, "{}", plan.time);
    }
}

#[test]
fn stages_that_cannot_be_split_stream_over_a_fast_link() {
    let with_link = |bandwidth| {
        plan(&Sketch::with_gpus(&[8 * GB; 2]).link("gpu0", "gpu1", "nvlink", bandwidth).build(), false)
    };
    let (fast, slow) = (with_link(400e9), with_link(20e9));
    assert_eq!(devices(&fast), ["gpu0", "gpu1", "cpu"]);
    let between = &fast.lanes[0].transfers[1];
    assert_eq!(between.route, ["gpu0.mem", "gpu0", "gpu1", "gpu1.mem"]);
    assert_eq!(between.bandwidth, Some(400e9));
    assert!(fast.chunks > 2 && fast.time < 1.02 * HEAVY, "{fast:?}");
    assert!(slow.time > fast.time, "{} is no more than {}", slow.time, fast.time);
}

#[test]
fn the_ends_of_a_pipeline_sit_on_the_gpus_that_the_nics_reach() {
    let gpus = ["a0", "a1", "b0", "b1"];
    for reached in [["a0", "b0"], ["a1", "b0"], ["a1", "b1"]] {
        let mut sketch = Sketch::default();
        for host in ["a", "b"] {
            let (cpu, nic) = (format!("{host}.cpu"), format!("{host}.nic"));
            sketch.cpu(&cpu, &format!("{host}.dram"), Some(host));
            sketch
                .node(json!({"id": nic, "kind": "nic", "host": host, "speed": 12.5e9}))
                .link(&cpu, &nic, "pcie", 16e9);
            gpus.iter()
                .filter(|gpu| gpu.starts_with(host))
                .for_each(|gpu| _ = sketch.gpu(gpu, &cpu, 16 * GB, 10e12));
        }
        for (position, gpu) in gpus.iter().enumerate() {
            gpus[..position].iter().for_each(|other| _ = sketch.link(gpu, other, "nvlink", 100e9));
        }
        let is_reached = |nic: &str, memory: &str| {
            reached.iter().any(|gpu| nic[..1] == gpu[..1] && memory == format!("{gpu}.mem"))
        };
        let machine =
            sketch.reach(|device, memory| !device.ends_with("nic") || is_reached(device, memory)).build();

        let names = ["@network", "first", "second", "third", "last", "@network"];
        let stages = names[1..5].iter().map(|&name| Stage::new(name, HEAVY * 10e12).requires("gpu"));
        let graph = stages.fold(ComputeGraph::new("relay"), ComputeGraph::stage);
        let graph =
            names.windows(2).map(|pair| Flow::new(pair[0], pair[1], 8 * GB)).fold(graph, ComputeGraph::flow);
        let plan = machine.place(&[graph]).unwrap().graphs.remove(0);

        let mut used = devices(&plan);
        let mut ends = [used[0].clone(), used[3].clone()];
        ends.sort();
        used.sort();
        assert_eq!((ends, used), (reached.map(String::from), gpus.map(String::from).into()));
        assert!(plan.lanes[0].transfers.iter().all(|transfer| transfer.stops.is_empty()));
    }
}
