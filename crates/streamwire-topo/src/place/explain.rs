//! Turns a choice into a plan with its reasons, or into the constraint that it breaks.

use super::cost::{Cost, Estimator};
use super::memory::{Role, buffers};
use super::model::{self, Choice, Model};
use super::moves;
use super::plan::{Buffer, GraphPlan, Lane, Plan, StagePlan, Transfer};
use crate::assumed;
use crate::error::{Error, Result};
use crate::node::Source;
use crate::units::{show, show_bytes, show_time};

/// The [effort](Estimator::effort) that trying other devices may take.
const BUDGET: usize = 16_000_000;

pub(super) fn plan(model: &Model<'_>, choice: &Choice) -> Result<Plan> {
    let (mut all, mut trial) = (Estimator::new(model), Estimator::new(model));
    let cost = all.estimate(choice);
    if cost.violation > 0.0 {
        return Err(Error::impossible(format_args!(
            "no placement was found: {}",
            violation(model, choice, &all)
        )));
    }
    let tries = BUDGET / all.effort / model.stages.len();
    let mut graph_plan = |graph: usize| {
        let (shape, chunks) = (&model.graphs[graph], all.tally.chunks[graph]);
        trial.estimate(choice);
        let alone = trial.time(choice, graph..graph + 1).time;
        let time = trial.used.iter().map(|&resource| all.usage[resource].end()).fold(alone, f64::max);
        let (mut lanes, mut used) = (Vec::new(), vec![Vec::new(); shape.stages.len()]);
        model.lanes(choice, graph, chunks, |lane| {
            lanes.push(lane_plan(model, lane));
            used.iter_mut()
                .zip(lane.devices)
                .filter(|(all, device)| !all.contains(*device))
                .for_each(|(all, &device)| all.push(device));
        });
        let mut devices = Vec::new();
        for node in used.iter().flatten().map(|&device| &model.topology.nodes[model.devices[device].node]) {
            devices.extend((!devices.contains(node)).then(|| node.clone()));
        }
        let why = why_chunks(model, choice, graph, chunks, &mut trial);
        let stage_plan = |(stage, used): (usize, &Vec<usize>)| StagePlan {
            name: model.stages[stage].name.clone(),
            devices: used.iter().map(|&device| model.id(device).into()).collect(),
            why: why_there(model, choice, (graph, stage), cost, (&mut trial, tries)),
        };
        let stages = model.spans[graph].clone().zip(&used).map(stage_plan).collect();
        GraphPlan {
            name: shape.name.into(),
            time,
            chunks,
            why,
            stages,
            flows: shape.flows.into(),
            lanes,
            devices,
        }
    };
    let graphs = (0..model.graphs.len()).map(&mut graph_plan).collect();
    Ok(Plan { time: cost.time, why: why_so_long(model, &all, cost), graphs })
}

fn lane_plan(model: &Model<'_>, lane: &model::Lane<'_>) -> Lane {
    let id = |node: usize| model.topology.nodes[node].id.clone();
    let transfer = |flow| {
        let routes = model.way(lane, flow).into_iter().flat_map(|way| &way.legs).map(|leg| &leg.route);
        let mut route: Vec<_> = routes.clone().flat_map(|route| &route.nodes).map(|&node| id(node)).collect();
        route.dedup();
        Transfer {
            route,
            bandwidth: routes.map(|route| route.bandwidth).reduce(f64::min),
            ..Transfer::default()
        }
    };
    let mut transfers: Vec<_> = (0..model.graphs[lane.graph].flows.len()).map(transfer).collect();
    buffers(model, lane, |need| {
        let buffer =
            Buffer { memory: id(need.memory), bytes: need.bytes, slots: need.slots, block: need.block };
        match need.role {
            Role::Source => transfers[need.flow].source = Some(buffer),
            Role::Stop => transfers[need.flow].stops.push(buffer),
            Role::Target => transfers[need.flow].target = Some(buffer),
        }
    });
    Lane {
        chunks: lane.chunks.clone(),
        devices: lane.devices.iter().map(|&device| model.id(device).into()).collect(),
        transfers,
    }
}

/// The first constraint that the estimator's last choice breaks.
fn violation(model: &Model<'_>, choice: &Choice, estimator: &Estimator<'_, '_>) -> String {
    let mut lost = None;
    for (graph, shape) in model.graphs.iter().enumerate() {
        model.lanes(choice, graph, estimator.tally.chunks[graph], |lane| {
            let flow = (0..shape.flows.len()).find(|&flow| model.way(lane, flow).is_none());
            lost = lost.or(flow.map(|flow| &shape.flows[flow]));
        });
    }
    if let Some(flow) = lost {
        return format!(
            "no route or reachable memory carries the flow from {:?} to {:?}",
            flow.from, flow.to
        );
    }
    let whole = model.stages.iter().find(|stage| !stage.chunks);
    let hint = whole.map(|stage| format!(", and the stage {:?} cannot take chunks", stage.name));
    overflow(model, estimator).unwrap_or_default() + &hint.unwrap_or_default()
}

fn overflow(model: &Model<'_>, estimator: &Estimator<'_, '_>) -> Option<String> {
    let tally = &estimator.tally;
    let memory = tally.used.iter().copied().find(|&memory| tally.excess(model, memory) > 0.0)?;
    let (node, bytes) = (&model.topology.nodes[memory], tally.bytes[memory]);
    let room = node.room()?;
    Some(format!(
        "the memory {} has {}, which is {} too little",
        node.id,
        show_bytes(room),
        show(bytes - room as f64, "B")
    ))
}

fn why_chunks(
    model: &Model<'_>,
    choice: &Choice,
    graph: usize,
    chunks: usize,
    trial: &mut Estimator<'_, '_>,
) -> String {
    if let Some(stage) = model.graphs[graph].stages.iter().find(|stage| !stage.chunks) {
        return format!("It runs in one pass, since {} cannot take chunks.", stage.name);
    } else if chunks == 1 {
        return "It runs in one pass, since its data fits.".into();
    }
    trial.estimate(choice);
    trial.tally.chunks[graph] = 1;
    trial.tally.count(model, choice);
    let cause = overflow(model, trial)
        .map_or("so that its devices work at once".into(), |cause| format!("since for one pass {cause}"));
    format!("It runs in {chunks} chunks, {cause}. A chunk travels while the stages work on another.")
}

/// Says what a stage shares its devices with, and what moving it alone would cost.
fn why_there(
    model: &Model<'_>,
    choice: &Choice,
    (graph, stage): (usize, usize),
    cost: Cost,
    (trial, tries): (&mut Estimator<'_, '_>, usize),
) -> String {
    let own = &choice.devices[stage];
    let mut sentences = Vec::new();
    sentences.extend((own.len() > 1).then(|| format!("Split over {} devices.", own.len())));
    let merged: Vec<_> =
        model.spans[graph].clone().filter(|&other| other != stage && choice.devices[other] == *own).collect();
    match merged[..] {
        [] => {}
        [_, _, _, _, ..] => sentences.push(format!("Merged with {} other stages.", merged.len())),
        _ => {
            let names: Vec<_> = merged.iter().map(|&other| &*model.stages[other].name).collect();
            sentences.push(format!("Merged with {}.", names.join(", ")));
        }
    }
    let others: Vec<_> =
        model.eligible[stage].iter().copied().filter(|&device| own[..] != [device]).collect();
    let moved = |&device: &usize| {
        let mut next = choice.clone();
        moves::assign(model, &mut next, stage, &[device]);
        Some((device, trial.estimate(&next))).filter(|(_, cost)| cost.violation == 0.0)
    };
    let tried = others.iter().take(tries.max(1));
    let is_all = tried.len() == others.len();
    sentences.push(match tried.filter_map(moved).min_by(|a, b| a.1.time.total_cmp(&b.1.time)) {
        None if others.is_empty() => "No other device meets its constraints.".into(),
        None => format!(
            "On {}, it would not fit or have no route.",
            if is_all { "any other device" } else { "the others that were tried" }
        ),
        Some((device, other)) if other.time <= cost.time * (1.0 + 1e-9) => {
            format!("{} would do as well.", model.id(device))
        }
        Some((device, other)) => {
            format!("Moving it to {} would add {}.", model.id(device), show_time(other.time - cost.time))
        }
    });
    sentences.join(" ")
}

fn why_so_long(model: &Model<'_>, estimator: &Estimator<'_, '_>, cost: Cost) -> Vec<String> {
    let (nodes, links) = (&model.topology.nodes, &model.topology.links);
    let node = |resource: usize| &nodes[(resource - links.len()) % nodes.len()];
    let name = |resource: usize| match links.get(resource) {
        Some(link) => format!("the link from {} to {}", nodes[link.from].id, nodes[link.to].id),
        None => node(resource).id.clone(),
    };
    let busy = |resource: usize| estimator.usage[resource].busy;
    let mut why = Vec::new();
    if let Some(busiest) = estimator.used.iter().copied().min_by(|&a, &b| busy(b).total_cmp(&busy(a))) {
        why.push(format!(
            "The busiest part is {}, at {:.0}% of the time.",
            name(busiest),
            100.0 * busy(busiest) / cost.time
        ));
    }
    let source = |resource: usize| {
        links.get(resource).map_or_else(|| assumed::speed(node(resource)), |link| link.bandwidth).source
    };
    let guessed = estimator.used.iter().filter(|&&resource| source(resource) == Source::Assumed).count();
    if guessed > 0 {
        why.push(format!(
            "Of the {} speeds and bandwidths that this rests on, {guessed} are assumed.",
            estimator.used.len()
        ));
    }
    let unknown =
        estimator.tally.used.iter().map(|&memory| &nodes[memory]).filter(|memory| memory.room().is_none());
    let unknown: Vec<_> = unknown.map(|memory| &*memory.id).collect();
    if !unknown.is_empty() {
        why.push(format!(
            "These memories have no known size, and are taken to be large enough: {}.",
            unknown.join(", ")
        ));
    }
    why
}
