//! Random graphs on three GPUs and a CPU, against the same stages run one after the other.

use std::collections::BTreeSet;

use fastrand::Rng;
use streamwire::cudarc::driver::{CudaFunction, PushKernelArg};
use streamwire::runner::{Chunk, Launch, Runner, StageResult};
use streamwire::topo::place::{ComputeGraph, Flow, GraphPlan, Stage};
use streamwire::{Buffer, Comm, Memory, Result};

use crate::kit::{self, ONE_BLOCK, SECOND};

/// Every stage has one or two inputs, and the last output of each leaves the graph. All flows are equally long.
fn plan(random: &mut Rng) -> GraphPlan {
    let (item, items) = (random.u64(1..3000), random.u64(1..40));
    let flow = |from: &str, to: &str| Flow::new(from, to, item * items).item(item);
    let (mut graph, takes_chunks) = (ComputeGraph::new("random"), random.u8(..4) > 0);
    let names: Vec<_> = (0..random.usize(1..5)).map(|number| number.to_string()).collect();
    for (number, name) in names.iter().enumerate() {
        let stage = Stage::new(name, SECOND * random.f64()).chunks(takes_chunks);
        graph = graph.stage(match random.u8(..6) {
            0 => stage.on("cpu"),
            1 | 2 => stage.requires("gpu").split(takes_chunks),
            _ => stage.on(format!("gpu{}", random.u8(..3))),
        });
        for _ in 0..random.u8(1..3) {
            graph = graph.flow(flow(random.choice(&names[..number]).map_or("@host", String::as_str), name));
        }
    }
    let graph = names.iter().map(|name| flow(name, "@host")).fold(graph, ComputeGraph::flow);
    kit::machine(3, 100 * item * items, random.bool()).place(&[graph]).unwrap().graphs.remove(0)
}

fn blend(inputs: &[&[u8]], output: &mut [u8], salt: usize) {
    for (out, (a, b)) in output.iter_mut().zip(inputs[0].iter().zip(inputs[inputs.len() - 1])) {
        *out = a.wrapping_mul(3).wrapping_add(b ^ salt as u8);
    }
}

fn blend_on_cpu(chunk: Chunk<'_>) -> StageResult {
    chunk.outputs.into_iter().enumerate().for_each(|(salt, output)| blend(&chunk.inputs, output, salt));
    Ok(())
}

fn blend_on_gpu(kernel: &CudaFunction, work: &Launch<'_>) -> StageResult {
    let (a, b) =
        (work.inputs[0].read_on(work.stream)?, work.inputs[work.inputs.len() - 1].read_on(work.stream)?);
    for (salt, output) in (0u8..).zip(work.outputs) {
        let (out, len) = (output.write_on(work.stream)?, output.len() as u64);
        // SAFETY: these are the kernel's parameters, and all pieces have `len` bytes.
        unsafe {
            work.stream
                .launch_builder(kernel)
                .arg(&a)
                .arg(&b)
                .arg(&out)
                .arg(&len)
                .arg(&salt)
                .launch(ONE_BLOCK)
        }?;
    }
    Ok(())
}

/// The bytes of each flow.
fn expected(plan: &GraphPlan, random: &mut Rng) -> Vec<Vec<u8>> {
    let mut all: Vec<Vec<_>> =
        plan.flows.iter().map(|flow| (0..flow.bytes).map(|_| random.u8(..)).collect()).collect();
    for stage in &plan.stages {
        let (before, flows) = (all.clone(), plan.flows.iter());
        let inputs: Vec<_> = flows
            .clone()
            .zip(&before)
            .filter(|(flow, _)| flow.to == stage.name)
            .map(|(_, bytes)| &bytes[..])
            .collect();
        let outputs = flows.zip(&mut all).filter(|(flow, _)| flow.from == stage.name);
        outputs.enumerate().for_each(|(salt, (_, output))| blend(&inputs, output, salt));
    }
    all
}

/// Runs one graph with the same functions for all stages, and checks the results of the chunks that are finished. Gives
/// the plan, and whether it was stopped.
fn run(
    comm: &Comm,
    seed: u64,
    kernel: Option<&CudaFunction>,
    on_cpu: fn(Chunk<'_>) -> StageResult,
) -> Result<(GraphPlan, bool)> {
    let mut random = Rng::with_seed(seed);
    let plan = plan(&mut random);
    let (expected, mut runner, mut results) =
        (expected(&plan, &mut random), Runner::new(comm, &plan), Vec::new());
    for stage in &plan.stages {
        runner = runner.on_cpu(&stage.name, on_cpu);
        if let Some(kernel) = kernel {
            runner = runner.on_gpu(&stage.name, move |work| blend_on_gpu(kernel, &work));
        }
    }
    for (flow, bytes) in
        plan.flows.iter().zip(&expected).filter(|(flow, _)| flow.from == "@host" || flow.to == "@host")
    {
        let data = if random.bool() {
            comm.alloc(bytes.len(), Memory::Host)?
        } else {
            Buffer::from(vec![0; bytes.len()])
        };
        runner = runner.data(&flow.from, &flow.to, &data);
        match &*flow.from {
            "@host" => data.copy_from(bytes)?,
            stage => results.push((stage.parse::<usize>().unwrap(), flow, data, bytes)),
        }
    }
    let rank_of = |id: &str| id.strip_prefix("gpu").map_or(2, |number| number.parse().unwrap());
    let outcome = plan
        .devices
        .iter()
        .fold(runner, |runner, device| runner.assign(&device.id, rank_of(&device.id)))
        .run()?;

    for (stage, flow, data, bytes) in results {
        let own = plan.lanes.iter().filter(|lane| rank_of(&lane.devices[stage]) == comm.rank());
        for chunk in own.flat_map(|lane| lane.chunks.clone()) {
            let piece = flow.piece(chunk, plan.chunks);
            let piece = piece.start as usize..piece.end as usize;
            let (is_finished, is_right) =
                (outcome.finished.contains(&chunk), data.read()?[piece.clone()] == bytes[piece]);
            assert!(
                if is_finished { is_right } else { outcome.stopped },
                "seed {seed}, chunk {chunk}: {flow:?}"
            );
        }
    }
    Ok((plan, outcome.stopped))
}

pub fn random_graphs_give_their_results(comm: &Comm) -> Result<()> {
    let (kernel, mut lengths, mut most_lanes) = (kit::kernels(comm, ["blend"])?, BTreeSet::new(), 0);
    for seed in 0..20 {
        let (plan, stopped) = run(comm, seed, kernel.as_ref().map(|[blend]| blend), blend_on_cpu)?;
        assert!(!stopped);
        lengths.extend(plan.lanes.iter().map(|lane| lane.chunks.len()));
        most_lanes = most_lanes.max(plan.lanes.len());
    }
    let is_odd_and_long = |&length: &usize| length > 4 && length % 2 == 1;
    assert!(
        lengths.contains(&1) && lengths.contains(&2) && lengths.iter().any(is_odd_and_long),
        "{lengths:?}"
    );
    assert!(most_lanes > 1);
    Ok(())
}

pub fn a_stop_leaves_only_whole_results(comm: &Comm) -> Result<()> {
    let now_and_then = |chunk: Chunk<'_>| {
        if fastrand::u8(..20) == 0 {
            chunk.stop.raise();
        }
        if chunk.stop.may_quit() { Ok(()) } else { blend_on_cpu(chunk) }
    };
    let stops =
        (0..40).map(|seed| Ok(usize::from(run(comm, seed, None, now_and_then)?.1))).sum::<Result<usize>>()?;
    assert!(stops > 5, "{stops}");
    Ok(())
}
