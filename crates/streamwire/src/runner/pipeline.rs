//! This rank's part of one lane: its buffers and carriers, and the work of a chunk.

use std::collections::hash_map::{Entry, HashMap};

use super::carrier::{Carrier, Piece, Store};
use super::devices::Worker;
use crate::buffer::{Buffer, Memory};
use crate::comm::Comm;
use crate::error::{Error, Result};
use crate::topo::place::{self, Flow, GraphPlan, Lane};

/// What all of a rank's lanes are built from.
pub(super) struct Setting<'a> {
    pub comm: &'a Comm,
    pub plan: &'a GraphPlan,
    pub owners: &'a HashMap<&'a str, usize>,
    /// This rank's devices.
    pub workers: &'a HashMap<&'a str, Worker>,
    /// By flow.
    pub data: &'a [Option<Buffer<u8>>],
}

/// One flow in one lane.
#[derive(Default)]
struct Passage {
    /// The positions of its two stages, unless one is outside.
    stages: [Option<usize>; 2],
    /// What those write to and read from, if they are on this rank.
    stores: [Option<Store>; 2],
    carrier: Option<Carrier>,
}

pub(super) struct Pipeline<'a> {
    plan: &'a GraphPlan,
    pub lane: &'a Lane,
    /// By stage, if it is on this rank.
    pub workers: Vec<Option<Worker>>,
    passages: Vec<Passage>,
}

/// One stage's work on one chunk.
pub(super) struct Task<'a> {
    pub stage: &'a str,
    pub index: usize,
    pub worker: &'a Worker,
    pub inputs: Vec<Buffer<u8>>,
    pub outputs: Vec<Buffer<u8>>,
}

impl<'a> Pipeline<'a> {
    pub fn new(setting: &Setting<'_>, plan: &'a GraphPlan, number: usize) -> Result<Self> {
        let lane = &plan.lanes[number];
        let workers = lane.devices.iter().map(|id| setting.workers.get(&**id).cloned()).collect();
        let (mut pipeline, mut blocks) = (Self { plan, lane, workers, passages: Vec::new() }, HashMap::new());
        for flow in 0..plan.flows.len() {
            let tag = (number * plan.flows.len() + flow) as u32;
            pipeline.passages.push(pipeline.passage(setting, flow, tag, &mut blocks)?);
        }
        Ok(pipeline)
    }

    fn passage(
        &self,
        Setting { comm, plan, owners, data, .. }: &Setting<'_>,
        position: usize,
        tag: u32,
        blocks: &mut HashMap<usize, Buffer<u8>>,
    ) -> Result<Passage> {
        let (flow, transfer) = (&plan.flows[position], &self.lane.transfers[position]);
        let stages =
            [&flow.from, &flow.to].map(|name| plan.stages.iter().position(|stage| stage.name == *name));
        let mut stores = [None, None];
        for (end, planned) in [&transfer.source, &transfer.target].into_iter().enumerate() {
            if let (Some(worker), Some(planned)) = (self.worker(stages[end]), planned) {
                stores[end] = Some(self.slots(comm, planned, worker.memory(), blocks)?);
            }
        }
        let Some(here) = (0..2).find(|&end| self.worker(stages[end]).is_some()) else {
            return Ok(Passage { stages, ..Passage::default() });
        };
        let (mut ends, mut peer) = (stores.clone(), comm.rank());
        match stages.map(|stage| stage.map(|stage| &*self.lane.devices[stage])) {
            [Some(from), Some(to)] if from == to => {
                stores[1] = stores[0].clone();
                return Ok(Passage { stages, stores, carrier: None });
            }
            [Some(from), Some(to)] => peer = owners[[from, to][1 - here]],
            _ => {
                let whole = data[position].clone().ok_or_else(|| wrong(flow, "has been given no data"))?;
                if stores[here].is_none() {
                    if self.worker(stages[here]).is_some_and(|worker| worker.memory() != whole.memory()) {
                        return Err(wrong(
                            flow,
                            "has to be in the memory that its stage works on, as planned",
                        ));
                    }
                    stores[here] = Some(Store::Whole(whole));
                    return Ok(Passage { stages, stores, carrier: None });
                }
                ends[1 - here] = Some(Store::Whole(whole));
            }
        }
        let [source, target] = ends;
        Ok(Passage { stages, stores, carrier: Some(Carrier::new(comm, source, target, peer, tag)?) })
    }

    fn worker(&self, stage: Option<usize>) -> Option<&Worker> {
        self.workers[stage?].as_ref()
    }

    fn slots(
        &self,
        comm: &Comm,
        planned: &place::Buffer,
        memory: Memory,
        blocks: &mut HashMap<usize, Buffer<u8>>,
    ) -> Result<Store> {
        let len = |buffer: &place::Buffer| (buffer.bytes as usize).saturating_mul(buffer.slots);
        if let Entry::Vacant(entry) = blocks.entry(planned.block) {
            let all = self
                .lane
                .transfers
                .iter()
                .flat_map(|transfer| transfer.source.iter().chain(&transfer.target));
            let longest = all.filter(|buffer| buffer.block == planned.block).map(len).max().unwrap_or(0);
            entry.insert(comm.alloc(longest, memory)?);
        }
        Ok(Store::Slots(blocks[&planned.block].slice(..len(planned))?, planned.bytes as usize))
    }

    pub fn carriers(&self) -> impl Iterator<Item = &Carrier> + Clone {
        self.passages.iter().filter_map(|passage| passage.carrier.as_ref())
    }

    /// Queues the lane's chunk at `step`. Every rank goes through the stages and flows in the same order.
    pub fn queue(
        &self,
        comm: &Comm,
        step: usize,
        mut call: impl FnMut(Task<'_>) -> Result<()>,
    ) -> Result<()> {
        let index = self.lane.chunks.start + step;
        let piece = |flow: usize| {
            let bytes = self.plan.flows[flow].piece(index, self.plan.chunks);
            Piece {
                step,
                is_last: index + 1 == self.lane.chunks.end,
                bytes: bytes.start as usize..bytes.end as usize,
            }
        };
        let at = |end: usize, stage: Option<usize>| {
            self.passages.iter().enumerate().filter(move |(_, passage)| passage.stages[end] == stage)
        };
        let carry_from = |stage| {
            let mut carriers =
                at(0, stage).filter_map(|(flow, passage)| Some((flow, passage.carrier.as_ref()?)));
            carriers.try_for_each(|(flow, carrier)| carrier.carry(comm, &piece(flow)))
        };
        carry_from(None)?;
        for (position, worker) in self.workers.iter().enumerate() {
            if let Some(worker) = worker {
                let [outputs, inputs] = [0, 1].map(|end| {
                    let store = |(flow, passage): (usize, &Passage)| {
                        Some(passage.stores[end].as_ref()?.of(&piece(flow)))
                    };
                    at(end, Some(position)).filter_map(store).collect::<Result<Vec<_>>>()
                });
                let stage = &self.plan.stages[position].name;
                call(Task { stage, index, worker, inputs: inputs?, outputs: outputs? })?;
            }
            carry_from(Some(position))?;
        }
        Ok(())
    }
}

pub(super) fn wrong(flow: &Flow, cause: impl std::fmt::Display) -> Error {
    Error::invalid(format_args!("the flow from {:?} to {:?} {cause}", flow.from, flow.to))
}
