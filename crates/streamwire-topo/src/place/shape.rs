//! Checks a compute graph, and puts its stages in an order in which they can run.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use super::compute::{ComputeGraph, Flow, Stage};
use crate::error::Error;

pub(super) const MAX_STAGES: usize = 1024;
pub(super) const MAX_FLOWS: usize = 4096;
const MAX_CHUNKS: u64 = 65536;

/// Where a graph is wrong, by position.
#[derive(Clone, Copy)]
pub(super) enum Fault {
    Whole,
    Stage(usize),
    Flow(usize),
}

/// A stage's position in the order, or a place outside the graph, without its `@`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum End<'a> {
    Stage(usize),
    Outside(&'a str),
}

pub(super) struct Shape<'a> {
    pub name: &'a str,
    /// Each comes after those that it takes data from.
    pub stages: Vec<&'a Stage>,
    pub flows: &'a [Flow],
    /// Where each flow comes from and goes to.
    pub ends: Vec<[End<'a>; 2]>,
    /// The flows into each stage.
    pub inputs: Vec<Vec<usize>>,
    pub outputs: Vec<Vec<usize>>,
    pub most_chunks: usize,
}

impl<'a> Shape<'a> {
    pub fn of(graph: &'a ComputeGraph) -> Result<Self, (Fault, Error)> {
        let ComputeGraph { name, stages, flows } = graph;
        if stages.is_empty() {
            return Err((Fault::Whole, Error::invalid("the graph has no stage")));
        } else if stages.len() > MAX_STAGES {
            return Err((Fault::Stage(MAX_STAGES), Error::limit(MAX_STAGES, "stages")));
        } else if flows.len() > MAX_FLOWS {
            return Err((Fault::Flow(MAX_FLOWS), Error::limit(MAX_FLOWS, "flows")));
        }
        let mut by_name = HashMap::new();
        for (position, stage) in stages.iter().enumerate() {
            let is_new = by_name.insert(&*stage.name, position).is_none();
            let wrong = |cause| {
                (Fault::Stage(position), Error::invalid(format_args!("the stage {:?} {cause}", stage.name)))
            };
            check_stage(stage, is_new).map_err(wrong)?;
        }
        let mut ends = Vec::new();
        for (position, flow) in flows.iter().enumerate() {
            let wrong = |cause| {
                (
                    Fault::Flow(position),
                    Error::invalid(format_args!("the flow from {:?} to {:?} {cause}", flow.from, flow.to)),
                )
            };
            ends.push(check_flow(flow, &by_name).map_err(wrong)?);
        }

        let order = order(stages.len(), &ends).map_err(|position| {
            let Flow { from, to, .. } = &flows[position];
            (
                Fault::Flow(position),
                Error::invalid(format_args!("the flow from {from:?} to {to:?} is part of a cycle")),
            )
        })?;
        let mut rank = vec![0; stages.len()];
        order.iter().enumerate().for_each(|(position, &stage)| rank[stage] = position);
        let mut sides = [(); 2].map(|()| vec![Vec::new(); stages.len()]);
        for (flow, pair) in ends.iter_mut().enumerate() {
            for (end, side) in pair.iter_mut().zip(&mut sides) {
                if let End::Stage(stage) = end {
                    *stage = rank[*stage];
                    side[*stage].push(flow);
                }
            }
        }
        let [outputs, inputs] = sides;
        let items = flows.iter().filter(|flow| !flow.per_chunk).map(|flow| flow.bytes / flow.item).max();
        let most_chunks = if stages.iter().all(|stage| stage.chunks) {
            items.unwrap_or(MAX_CHUNKS).min(MAX_CHUNKS)
        } else {
            1
        };
        let stages = order.into_iter().map(|stage| &stages[stage]).collect();
        Ok(Self { name, stages, flows, ends, inputs, outputs, most_chunks: most_chunks as usize })
    }
}

fn check_stage(stage: &Stage, is_new: bool) -> Result<(), String> {
    if stage.name.is_empty() || stage.name.starts_with('@') {
        Err("needs a name that is not empty, and does not begin with @".into())
    } else if !is_new {
        Err("has the name of an earlier one".into())
    } else if !(0.0..=1e30).contains(&stage.work) {
        Err(format!("needs work from 0 to 1e30 operations, not {}", stage.work))
    } else if stage.split && !stage.chunks {
        Err("cannot be split, since it cannot take chunks".into())
    } else {
        Ok(())
    }
}

fn check_flow<'a>(flow: &'a Flow, stages: &HashMap<&str, usize>) -> Result<[End<'a>; 2], String> {
    let end = |name: &'a str| {
        let found =
            name.strip_prefix('@').map(End::Outside).or(stages.get(name).map(|&stage| End::Stage(stage)));
        found.ok_or_else(|| {
            format!("names {name:?}, which is no stage. Places outside the graph begin with @, as in @host")
        })
    };
    match [end(&flow.from)?, end(&flow.to)?] {
        [End::Outside(_), End::Outside(_)] => Err("has no stage at either end".into()),
        _ if flow.bytes == 0 => Err("has no bytes".into()),
        _ if !flow.bytes.is_multiple_of(flow.item) => {
            Err(format!("has {} bytes, which are not whole items of {}", flow.bytes, flow.item))
        }
        ends => Ok(ends),
    }
}

/// The stages in the user's order, as far as the flows allow. The error is a flow on a cycle.
fn order(stages: usize, ends: &[[End<'_>; 2]]) -> Result<Vec<usize>, usize> {
    let (mut awaited, mut next, mut previous) =
        (vec![0; stages], vec![Vec::new(); stages], vec![Vec::new(); stages]);
    for (flow, ends) in ends.iter().enumerate() {
        if let [End::Stage(from), End::Stage(to)] = *ends {
            awaited[to] += 1;
            next[from].push(to);
            previous[to].push((from, flow));
        }
    }
    let mut ready: BinaryHeap<_> = (0..stages).filter(|&stage| awaited[stage] == 0).map(Reverse).collect();
    let mut order = Vec::new();
    while let Some(Reverse(stage)) = ready.pop() {
        order.push(stage);
        for &to in &next[stage] {
            awaited[to] -= 1;
            ready.extend((awaited[to] == 0).then_some(Reverse(to)));
        }
    }
    // Walking backwards among the stages that are left ends up on a cycle.
    let back = |stage: usize| previous[stage].iter().copied().find(|&(from, _)| awaited[from] > 0);
    let walk = std::iter::successors((0..stages).find_map(back), |&(stage, _)| back(stage));
    walk.take(stages + 1).last().map_or(Ok(order), |(_, flow)| Err(flow))
}
