//! What else a plan has to respect.

use serde_json::json;
use streamwire_topo::place::{ComputeGraph, Flow, Plan, Stage};
use streamwire_topo::{ErrorKind, Topology};

use crate::machines::{GB, Sketch, server, sixteen_gpus};

fn alone(stage: Stage, input: u64) -> ComputeGraph {
    let flow = Flow::new("@host", stage.name(), input);
    ComputeGraph::new(stage.name()).stage(stage).flow(flow)
}

fn first_devices(plan: &Plan) -> Vec<&str> {
    plan.graphs.iter().map(|graph| &*graph.stages[0].devices[0]).collect()
}

#[test]
fn the_heaviest_graph_gets_the_strongest_device() {
    let machine = Sketch::with_gpus(&[])
        .gpu("weak", "cpu", GB, 1e12)
        .gpu("strong", "cpu", GB, 4e12)
        .gpu("middling", "cpu", GB, 2e12)
        .build();
    let graphs = [("light", 1e12), ("heavy", 10e12), ("medium", 2e12)]
        .map(|(name, work)| alone(Stage::new(name, work), 8));
    let plan = machine.place(&graphs).unwrap();
    assert_eq!(first_devices(&plan), ["weak", "strong", "middling"]);
    let times: Vec<_> = plan.graphs.iter().map(|graph| (graph.time * 10.0).round()).collect();
    assert_eq!(times, [10.0, 25.0, 10.0]);
}

#[test]
fn flows_that_share_a_link_slow_each_other_and_are_kept_apart() {
    let machine = sixteen_gpus();
    let place = |second: Stage| {
        let graphs = [Stage::new("a", 1e9).on("gpu0"), second].map(|stage| alone(stage, 16 * GB));
        machine.place(&graphs).unwrap()
    };
    let (shared, free) =
        (place(Stage::new("b", 1e9).on("gpu1")), place(Stage::new("b", 1e9).on("gpu1").on("gpu2")));
    assert_eq!([shared.time, free.time].map(|time| (time * 100.0).round()), [200.0, 100.0]);
    assert!(shared.why[0].contains("the link from cpu0 to bridge0"), "{:?}", shared.why);
    assert_eq!(first_devices(&free), ["gpu0", "gpu2"]);
}

#[test]
fn a_split_follows_the_devices_speeds() {
    let machine = Sketch::with_gpus(&[]).gpu("weak", "cpu", GB, 1e12).gpu("strong", "cpu", GB, 3e12).build();
    let plan = machine.place(&[alone(Stage::new("s", 40e12).requires("gpu").split(true), GB)]).unwrap();
    let lanes: Vec<_> = plan.graphs[0]
        .lanes
        .iter()
        .map(|lane| (&*lane.devices[0], 4 * lane.chunks.len() / plan.graphs[0].chunks))
        .collect();
    assert_eq!(lanes, [("weak", 1), ("strong", 3)]);
}

#[test]
fn a_predicate_sees_the_whole_graph() {
    let beside_the_ethernet = |machine: &Topology, gpu: &streamwire_topo::Node| {
        machine.nearest(&gpu.id, streamwire_topo::Kind::Cpu).unwrap()[0]
            == machine.nearest("nic1", streamwire_topo::Kind::Cpu).unwrap()[0]
    };
    let mut graph = ComputeGraph::parse("[[stage]]\nname = 's'\nwork = 1e12\nrequires = ['gpu']").unwrap();
    graph.restrict("s", beside_the_ethernet).unwrap();
    assert_eq!(first_devices(&server().place(&[graph]).unwrap()), ["gpu2"]);
}

#[test]
fn data_stops_in_host_memory_where_no_device_reaches_both_ends() {
    let cluster = Topology::join([("a", &server()), ("b", &server())]).unwrap();
    let route = |from: &str, to: &str| {
        let graph =
            ComputeGraph::new("hop").stage(Stage::new("x", 0.0).on(from)).stage(Stage::new("y", 0.0).on(to));
        let transfer = cluster.place(&[graph.flow(Flow::new("x", "y", 1 << 20))]).unwrap().graphs[0].lanes[0]
            .transfers[0]
            .clone();
        (
            transfer.stops.iter().map(|stop| stop.memory.clone()).collect::<Vec<_>>(),
            transfer.bandwidth.unwrap(),
        )
    };
    assert_eq!(route("a/gpu0", "b/gpu1"), (vec![], 12.5e9));
    assert_eq!(route("a/gpu0", "a/gpu2"), (vec!["a/numa0".into()], 16e9));
    assert_eq!(route("a/gpu2", "b/gpu2"), (vec!["a/numa0".into(), "b/numa0".into()], 12.5e9));
}

#[test]
fn a_long_pipeline_is_spread_evenly_and_always_in_the_same_way() {
    let stages = (0..64).map(|stage| Stage::new(stage.to_string(), 10e12).memory(8 * GB - GB / 2));
    let flows = (1..64).map(|stage| Flow::new((stage - 1).to_string(), stage.to_string(), GB));
    let graphs =
        [flows.fold(stages.fold(ComputeGraph::new("long"), ComputeGraph::stage), ComputeGraph::flow)];
    let plan = sixteen_gpus().place(&graphs).unwrap();
    assert!(plan.time > 4.0 && plan.time < 4.0 * 1.15, "{plan}");
    assert_eq!(plan, sixteen_gpus().place(&graphs).unwrap());
}

#[test]
fn an_impossible_placement_names_its_constraint() {
    let machine = Sketch::with_gpus(&[8 * GB]).node(json!({"id": "island", "kind": "memory"})).build();
    let gpu = |name| Stage::new(name, 1.0).requires("gpu");
    let cases = [
        (
            alone(gpu("s").requires("fp8"), 1),
            r#"the stage "s" requires the feature "fp8", which rules out gpu0"#,
        ),
        (alone(gpu("s").memory(9 * GB), 1), r#"the stage "s" needs 9 GB of memory"#),
        (alone(gpu("s").only_if(|_, _| false), 1), r#"the stage "s" has a predicate"#),
        (alone(gpu("s").on("dram"), 1), r#"must be on one of ["dram"]"#),
        (
            alone(gpu("s").chunks(false), 9 * GB),
            r#"gpu0.mem has 8 GB, which is 1 GB too little, and the stage "s" cannot take chunks"#,
        ),
        (
            alone(gpu("s").memory(5 * GB), 1).stage(gpu("t").memory(5 * GB)),
            "gpu0.mem has 8 GB, which is 2 GB too little",
        ),
        (alone(gpu("s"), 1).flow(Flow::new("s", "@network", 1)), r#"the flow from "s" to "@network""#),
        (alone(gpu("s"), 1).flow(Flow::new("@island", "s", 1)), r#"the flow from "@island" to "s""#),
    ];
    for (graph, expected) in cases {
        let error = machine.place(&[graph]).unwrap_err();
        assert!(error.kind() == ErrorKind::Impossible && error.to_string().contains(expected), "{error:?}");
    }
}

#[test]
fn stages_that_overfill_all_gpus_together_are_told_the_totals() {
    let place = |count: usize| {
        let stages =
            (0..count).map(|stage| Stage::new(stage.to_string(), 1e12).requires("gpu").memory(4 * GB));
        Sketch::with_gpus(&[8 * GB; 3])
            .build()
            .place(&[stages.fold(ComputeGraph::new("model"), ComputeGraph::stage)])
    };
    assert_eq!(place(6).unwrap().graphs[0].devices.len(), 3);
    let error = place(9).unwrap_err();
    let expected = "need 36 GB of memory in gpu0.mem, gpu1.mem, gpu2.mem, which have 24 GB together";
    assert!(error.kind() == ErrorKind::Impossible && error.to_string().contains(expected), "{error:?}");
}

#[test]
fn pieces_cover_a_flow_in_whole_items() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let (item, chunks) = (random.u64(1..100), random.usize(1..50));
        let flow = Flow::new("a", "b", item * random.u64(1..1 << 50)).item(item);
        let end = (0..chunks).map(|chunk| flow.piece(chunk, chunks)).fold(0, |start, piece| {
            assert_eq!((piece.start, piece.end % item), (start, 0));
            piece.end
        });
        assert_eq!(end, flow.bytes);
    }
}
