//! Compares the search with trying everything, and the predicted time with a simulation.

use std::rc::Rc;

use fastrand::Rng;
use serde_json::json;

use super::cost::Estimator;
use super::model::{Choice, Model};
use super::moves::MAX_LEVEL;
use super::{ComputeGraph, Flow, Stage, search};
use crate::Topology;
use crate::assumed::LAUNCH;

const GB: u64 = 1_000_000_000;

/// A CPU and unequal GPUs, some behind a shared bridge and some with NVLink.
fn machine(random: &mut Rng, gpus: usize) -> Topology {
    let mut nodes = vec![
        json!({"id": "cpu", "kind": "cpu", "speed": 1e12}),
        json!({"id": "dram", "kind": "memory"}),
        json!({"id": "bridge", "kind": "bridge"}),
    ];
    let mut links = Vec::new();
    let mut link = |a: &str, b: &str, kind: &str, gigabytes: u32| {
        links.extend([(a, b), (b, a)].map(|(from, to)| json!({"from": from, "to": to, "kind": kind, "bandwidth": f64::from(gigabytes) * 1e9})));
    };
    link("cpu", "dram", "memory", 100);
    link("cpu", "bridge", "pcie", random.u32(2..16));
    for number in 0..gpus {
        let (gpu, memory) = (format!("gpu{number}"), format!("gpu{number}.mem"));
        nodes.push(json!({"id": gpu, "kind": "gpu", "speed": f64::from(random.u8(2..20)) * 1e12}));
        nodes.push(json!({"id": memory, "kind": "memory", "capacity": random.u64(2..24) * GB}));
        link(&gpu, &memory, "memory", 1000);
        link(if random.bool() { "cpu" } else { "bridge" }, &gpu, "pcie", random.u32(2..32));
        for other in 0..number {
            (random.u8(..3) == 0).then(|| link(&gpu, &format!("gpu{other}"), "nvlink", random.u32(20..400)));
        }
    }
    Topology::parse(&json!({"nodes": nodes, "links": links}).to_string()).unwrap()
}

fn graph(random: &mut Rng, stages: usize, splittable: usize) -> ComputeGraph {
    let mut graph = ComputeGraph::new("random").flow(Flow::new("@host", "0", random.u64(1..16) * GB));
    let takes_chunks = splittable > 0 || random.u8(..4) > 0;
    for number in 0..stages {
        let stage = Stage::new(number.to_string(), 10f64.powf(11.0 + 3.0 * random.f64()))
            .memory(random.u64(..6) * GB);
        let stage = if random.u8(..4) == 0 {
            stage.requires(if random.bool() { "gpu" } else { "cpu" })
        } else {
            stage
        };
        graph = graph.stage(stage.split(number < splittable).chunks(takes_chunks));
        for _ in 0..random.usize(1..3).min(number) {
            graph = graph.flow(Flow::new(
                random.usize(..number).to_string(),
                number.to_string(),
                random.u64(1..80) * GB / 10,
            ));
        }
    }
    graph
}

/// The least time of any choice that is allowed.
fn best_of_all(model: &Model<'_>) -> Option<f64> {
    let sets = |(stage, eligible): (&&Stage, &Vec<usize>)| {
        let subsets = (1..1u32 << eligible.len()).filter(|bits| stage.split || bits.count_ones() == 1);
        subsets
            .map(|bits| (0..eligible.len()).filter(|at| bits >> at & 1 == 1).map(|at| eligible[at]).collect())
            .collect()
    };
    let sets: Vec<Vec<Rc<[usize]>>> = model.stages.iter().zip(&model.eligible).map(sets).collect();
    let levels =
        model.graphs.iter().map(|graph| if graph.most_chunks == 1 { 1 } else { MAX_LEVEL as usize + 1 });
    let radices: Vec<_> = sets.iter().map(Vec::len).chain(levels).collect();
    let mut estimator = Estimator::new(model);
    let time = |mut number: usize| {
        let mut digits = radices.iter().map(|radix| (number % radix, number /= radix).0);
        let devices = sets.iter().zip(&mut digits).map(|(sets, digit)| sets[digit].clone()).collect();
        let cost =
            estimator.estimate(&Choice { devices, levels: digits.map(|digit| digit as u32).collect() });
        (cost.violation == 0.0).then_some(cost.time)
    };
    (0..radices.iter().product()).filter_map(time).reduce(f64::min)
}

/// `STREAMWIRE_TEST_CASES` sets how many cases there are.
#[test]
fn the_search_comes_within_five_percent_of_the_best() {
    let cases = std::env::var("STREAMWIRE_TEST_CASES").map_or(40, |cases| cases.parse().unwrap());
    let mut ratios = Vec::new();
    for seed in 0..cases {
        let mut random = Rng::with_seed(seed);
        // The GPUs, and each graph's stages and splittable stages.
        let (gpus, shapes): (_, &[_]) =
            [(3, &[(6, 0)][..]), (4, &[(5, 0)]), (3, &[(4, 2)]), (2, &[(4, 4)]), (2, &[(3, 0), (2, 1)])]
                [seed as usize % 5];
        let machine = machine(&mut random, gpus);
        let graphs: Vec<_> =
            shapes.iter().map(|&(stages, splittable)| graph(&mut random, stages, splittable)).collect();
        let Ok(model) = Model::new(&machine, &graphs) else { continue };
        let found = Estimator::new(&model).estimate(&search::best(&model));
        let best = best_of_all(&model);
        assert_eq!(found.violation == 0.0, best.is_some(), "seed {seed}");
        ratios.extend(best.map(|best| (found.time / best, seed)));
    }
    ratios.sort_by(|a, b| b.0.total_cmp(&a.0));
    let exact = ratios.iter().filter(|(ratio, _)| *ratio < 1.001).count();
    println!(
        "{} cases can be placed, {exact} within 0.1%. The worst, with their seeds: {:?}",
        ratios.len(),
        &ratios[..5]
    );
    assert!(ratios.len() as u64 > cases / 2 && ratios[0].0 <= 1.05 && ratios[ratios.len() - 1].0 >= 1.0);
}

#[test]
fn the_time_of_a_pipeline_is_that_of_playing_it_chunk_by_chunk() {
    for seed in 0..20 {
        let mut random = Rng::with_seed(seed);
        let machine = machine(&mut random, 1);
        let (works, bytes) =
            ([(); 2].map(|()| 1e13 * random.f64()), [(); 2].map(|()| random.u64(32..64) << 30));
        let graph = ComputeGraph::new("line")
            .stage(Stage::new("a", works[0]).on("gpu0"))
            .stage(Stage::new("b", works[1]).on("cpu"));
        let graph = graph.flow(Flow::new("@host", "a", bytes[0])).flow(Flow::new("a", "b", bytes[1]));
        let plan = machine.place(&[graph]).unwrap();

        let chunks = plan.graphs[0].chunks as f64;
        let copy = |from, to, bytes: u64| {
            machine
                .route(from, to)
                .map(|route| route.latency + bytes as f64 / chunks / route.bandwidth)
                .unwrap()
        };
        let run = |id, work: f64| LAUNCH + work / chunks / machine.node(id).unwrap().speed.unwrap().value;
        let steps = [
            copy("dram", "gpu0.mem", bytes[0]),
            run("gpu0", works[0]),
            copy("gpu0.mem", "dram", bytes[1]),
            run("cpu", works[1]),
        ];
        let mut ends = [0.0f64; 5];
        for step in (0..plan.graphs[0].chunks).flat_map(|_| 0..4) {
            ends[step + 1] = ends[step + 1].max(ends[step]) + steps[step];
        }
        assert!((plan.time / ends[4] - 1.0).abs() < 2e-3, "seed {seed}: {} and {}", plan.time, ends[4]);
    }
}
