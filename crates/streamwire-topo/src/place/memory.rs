//! The buffers that a choice needs, and whether it has to be cut into chunks for them.

use super::model::{Choice, Lane, Model};
use super::shape::End;

/// Which part of its flow a buffer serves.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Source,
    Stop,
    Target,
}

/// Room for `slots` pieces of a flow.
pub(super) struct Need {
    pub flow: usize,
    pub role: Role,
    pub memory: usize,
    pub bytes: u64,
    pub slots: usize,
    /// Counts the lane's allocations. One that comes again has been taken over from a flow that is spent.
    pub block: usize,
    pub is_new: bool,
}

/// Visits a lane's buffers.
///
/// A flow within a device has one slot. One to or from outside has two, so that a piece travels while a stage runs. One
/// between devices has four at each end, which are two rounds of two partitions. In a single pass, a stage writes its
/// outputs over flows that earlier stages of its device have used up.
pub(super) fn buffers(model: &Model<'_>, lane: &Lane<'_>, mut visit: impl FnMut(Need)) {
    let (graph, count) = (&model.graphs[lane.graph], lane.chunks.len());
    // The device, length and block of the buffers that are spent, and the last two of those that each flow is read from.
    let (mut spent, mut read_from) =
        (Vec::<(usize, u64, usize)>::new(), vec![None; if lane.of == 1 { graph.flows.len() } else { 0 }]);
    let mut blocks = 0..;
    for (stage, &device) in lane.devices.iter().enumerate() {
        let from_outside =
            graph.inputs[stage].iter().filter(|&&flow| matches!(graph.ends[flow][0], End::Outside(_)));
        for &flow in from_outside.chain(&graph.outputs[stage]) {
            let Some(way) = model.way(lane, flow) else { continue };
            let bytes = graph.flows[flow].longest_piece(lane.of);
            let [from, to] = graph.ends[flow]
                .map(|end| if let End::Stage(stage) = end { Some(lane.devices[stage]) } else { None });
            let slots = match (from, to) {
                _ if from == to => 1,
                (Some(_), Some(_)) if count > 2 => 4,
                (Some(_), Some(_)) => count,
                // The stage works on the user's own memory.
                _ if way.legs.is_empty() => continue,
                _ => count.min(2),
            };
            let mut add = |role, memory, slots, reused: Option<(u64, usize)>| {
                let (len, block) = reused.unwrap_or_else(|| (bytes, blocks.next().unwrap_or_default()));
                visit(Need { flow, role, memory, bytes, slots, block, is_new: reused.is_none() });
                (len, block)
            };
            let source = from.map(|from| {
                let fitting = (0..spent.len()).filter(|&at| spent[at].0 == from && spent[at].1 >= bytes);
                let reused = fitting.min_by_key(|&at| spent[at].1).map(|at| spent.swap_remove(at));
                add(
                    Role::Source,
                    model.devices[from].memory,
                    slots,
                    reused.map(|(_, len, block)| (len, block)),
                )
            });
            way.stops().for_each(|stop| _ = add(Role::Stop, stop, count.min(2), None));
            let target =
                to.filter(|_| from != to).map(|to| add(Role::Target, model.devices[to].memory, slots, None));
            if let Some(entry) = read_from.get_mut(flow) {
                *entry = target.or(source);
            }
        }
        let used_up = graph.inputs[stage].iter().filter_map(|&flow| *read_from.get(flow)?);
        spent.extend(used_up.map(|(len, block)| (device, len, block)));
    }
}

/// What a choice puts in each memory.
pub(super) struct Tally {
    /// By node.
    pub bytes: Vec<f64>,
    /// The memories with any.
    pub used: Vec<usize>,
    /// By graph.
    pub chunks: Vec<usize>,
}

impl Tally {
    pub fn new(model: &Model<'_>) -> Self {
        Self { bytes: vec![0.0; model.topology.nodes.len()], used: Vec::new(), chunks: Vec::new() }
    }

    /// Settles each graph's chunks: one if it fits, and has no two devices to keep busy at once. Gives the excess.
    pub fn settle(&mut self, model: &Model<'_>, choice: &Choice) -> f64 {
        let first_try = |graph| if model.is_spread(choice, graph) { model.chunks(choice, graph) } else { 1 };
        self.chunks.clear();
        self.chunks.extend((0..model.graphs.len()).map(first_try));
        let excess = self.count(model, choice);
        if excess == 0.0 || !self.chunks.contains(&1) {
            return excess;
        }
        for graph in 0..model.graphs.len() {
            let mut is_tight = false;
            if self.chunks[graph] == 1 {
                model.lanes(choice, graph, 1, |lane| {
                    buffers(model, lane, |need| is_tight |= self.excess(model, need.memory) > 0.0)
                });
            }
            if is_tight {
                self.chunks[graph] = model.chunks(choice, graph);
            }
        }
        self.count(model, choice)
    }

    /// Adds the memories up for the chunks as they are, and gives the sum of their excesses.
    pub fn count(&mut self, model: &Model<'_>, choice: &Choice) -> f64 {
        let Self { bytes, used, chunks } = self;
        used.drain(..).for_each(|memory| bytes[memory] = 0.0);
        let mut add = |memory: usize, more: f64| {
            used.extend((bytes[memory] == 0.0 && more > 0.0).then_some(memory));
            bytes[memory] += more;
        };
        for (stage, devices) in model.stages.iter().zip(&choice.devices).filter(|(stage, _)| stage.memory > 0)
        {
            devices.iter().for_each(|&device| add(model.devices[device].memory, stage.memory as f64));
        }
        for (graph, &of) in chunks.iter().enumerate() {
            model.lanes(choice, graph, of, |lane| {
                buffers(model, lane, |need| {
                    add(need.memory, if need.is_new { need.bytes as f64 * need.slots as f64 } else { 0.0 })
                });
            });
        }
        self.used.iter().map(|&memory| self.excess(model, memory)).sum()
    }

    /// By how much a memory is too small, as a logarithm.
    pub fn excess(&self, model: &Model<'_>, memory: usize) -> f64 {
        match model.topology.nodes[memory].room() {
            Some(room) if self.bytes[memory] > room as f64 => {
                ((self.bytes[memory] - room as f64) / (room as f64 + 1.0)).ln_1p()
            }
            _ => 0.0,
        }
    }
}
