//! Predicts how long a choice takes.
//!
//! Every device and link is a resource. None can finish before its first piece of work has reached it, it has done all
//! its work, and its last result has passed through what follows. The time is the latest of those ends, or that of one
//! chunk's longest path. For a pipeline of equal chunks, that is exact.

use super::memory::Tally;
use super::model::{Choice, Lane, Model};
use super::shape::End;
use super::ways::{self, Way};
use crate::assumed::LAUNCH;

#[derive(Clone, Copy, Debug)]
pub(super) struct Cost {
    /// Seconds.
    pub time: f64,
    /// Falls as the work is spread more evenly, also where that does not shorten the time yet.
    pub load: f64,
    /// Zero if every buffer fits and every flow has a way.
    pub violation: f64,
}

impl Cost {
    /// One number to minimise, in which `load` has some weight. It is a logarithm, so differences are relative.
    pub fn score(self, weight: f64) -> f64 {
        let penalty = if self.violation > 0.0 { 1e3 + 10.0 * self.violation } else { 0.0 };
        (self.time + weight * self.load).ln() + penalty
    }
}

/// The seconds before a resource's work, of it, and after it.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    before: f64,
    pub busy: f64,
    after: f64,
}

impl Usage {
    pub fn end(self) -> f64 {
        self.before + self.busy + self.after
    }
}

pub(super) struct Estimator<'a, 'm> {
    model: &'m Model<'a>,
    pub tally: Tally,
    /// By resource.
    pub usage: Vec<Usage>,
    /// The resources with any.
    pub used: Vec<usize>,
    /// Counts the steps that all estimates have taken, as a clock that is the same on every machine.
    pub effort: usize,
    /// For each stage of a lane, the seconds of one chunk before it, in it, and after it.
    stages: Vec<Usage>,
    /// For each flow of a lane: its way, and the bytes and seconds of one piece.
    flows: Vec<(Option<&'m Way>, f64, f64)>,
}

impl<'a, 'm> Estimator<'a, 'm> {
    pub fn new(model: &'m Model<'a>) -> Self {
        let usage = vec![Usage::default(); ways::resources(model.topology)];
        Self {
            model,
            tally: Tally::new(model),
            usage,
            used: Vec::new(),
            effort: 0,
            stages: Vec::new(),
            flows: Vec::new(),
        }
    }

    pub fn estimate(&mut self, choice: &Choice) -> Cost {
        let excess = self.tally.settle(self.model, choice);
        let cost = self.time(choice, 0..self.model.graphs.len());
        Cost { violation: cost.violation + excess, ..cost }
    }

    /// The cost of some of the graphs without the others, in the chunks of the last estimate, and with memory left out.
    pub fn time(&mut self, choice: &Choice, graphs: std::ops::Range<usize>) -> Cost {
        self.used.drain(..).for_each(|resource| self.usage[resource] = Usage::default());
        let mut cost = Cost { time: 0.0, load: 0.0, violation: 0.0 };
        for graph in graphs {
            self.model.lanes(choice, graph, self.tally.chunks[graph], |lane| self.add(lane, &mut cost));
        }
        for usage in self.used.iter().map(|&resource| self.usage[resource]) {
            cost.time = cost.time.max(usage.end());
            cost.load += usage.busy * usage.busy;
        }
        Cost { load: cost.load.sqrt(), ..cost }
    }

    fn add(&mut self, lane: &Lane<'_>, cost: &mut Cost) {
        let Self { model, usage, used, effort, stages, flows, .. } = self;
        let (graph, count) = (&model.graphs[lane.graph], lane.chunks.len() as f64);
        *effort += 20 + 8 * (graph.stages.len() + graph.flows.len());
        flows.clear();
        flows.extend(graph.flows.iter().enumerate().map(|(position, flow)| {
            let (way, bytes) = (model.way(lane, position), flow.longest_piece(lane.of) as f64);
            cost.violation += if way.is_none() { 1.0 } else { 0.0 };
            (way, bytes, way.map_or(0.0, |way| way.time(bytes)))
        }));

        let made = |stages: &[Usage], flow: usize| match graph.ends[flow][0] {
            End::Stage(from) => stages[from].before + stages[from].busy,
            End::Outside(_) => 0.0,
        };
        let left = |stages: &[Usage], flow: usize| match graph.ends[flow][1] {
            End::Stage(to) => stages[to].busy + stages[to].after,
            End::Outside(_) => 0.0,
        };
        stages.clear();
        for (stage, &device) in lane.devices.iter().enumerate() {
            let before = graph.inputs[stage]
                .iter()
                .map(|&flow| made(stages, flow) + flows[flow].2)
                .fold(0.0, f64::max);
            let busy = graph.stages[stage].work / (lane.of as f64 * model.devices[device].speed) + LAUNCH;
            stages.push(Usage { before, busy, after: 0.0 });
        }
        for stage in (0..stages.len()).rev() {
            stages[stage].after = graph.outputs[stage]
                .iter()
                .map(|&flow| flows[flow].2 + left(stages, flow))
                .fold(0.0, f64::max);
        }

        let mut take_up = |resource: usize, Usage { before, busy, after }| {
            let known = &mut usage[resource];
            if known.busy == 0.0 {
                used.push(resource);
                (known.before, known.after) = (before, after);
            }
            *known = Usage {
                before: before.min(known.before),
                busy: known.busy + count * busy,
                after: after.min(known.after),
            };
        };
        for (&device, &own) in lane.devices.iter().zip(&*stages) {
            take_up(model.topology.links.len() + model.devices[device].node, own);
            cost.time = cost.time.max(own.end());
        }
        for (flow, &(way, bytes, seconds)) in flows.iter().enumerate() {
            let (mut before, mut after) = (made(stages, flow), seconds + left(stages, flow));
            for leg in way.iter().flat_map(|way| &way.legs) {
                let whole = leg.time(bytes);
                *effort += leg.uses.len();
                after -= whole;
                for &(resource, per_byte, per_piece) in &leg.uses {
                    // A copy takes all of its links at once, so only their latencies add up.
                    let elsewhere = (leg.route.latency - per_piece).max(0.0);
                    take_up(
                        resource,
                        Usage { before, busy: bytes * per_byte + per_piece, after: after + elsewhere },
                    );
                }
                before += whole;
            }
        }
    }
}
