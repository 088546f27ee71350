//! Takes the pieces of one flow of one lane from where they are made to where they are read.

use std::ops::Range;

use super::devices::Worker;
use crate::buffer::{Buffer, Memory};
use crate::comm::Comm;
use crate::comm::persistent::Persistent;
use crate::error::Result;

/// The partitions of a round. Two rounds take turns, so that one travels while a stage works on the other.
pub(super) const PARTITIONS: usize = 2;

/// Where a rank keeps the pieces of one end of a flow.
#[derive(Clone)]
pub(super) enum Store {
    /// Slots of this length, which the pieces take in turn.
    Slots(Buffer<u8>, usize),
    /// The program's own memory, with all of the flow.
    Whole(Buffer<u8>),
}

/// A chunk's part of a flow.
pub(super) struct Piece {
    /// The chunk's position in its lane.
    pub step: usize,
    pub is_last: bool,
    pub bytes: Range<usize>,
}

impl Store {
    pub fn of(&self, piece: &Piece) -> Result<Buffer<u8>> {
        match self {
            Self::Whole(all) => all.slice(piece.bytes.clone()),
            Self::Slots(all, len) => {
                let start = piece.step % (all.len() / len) * len;
                all.slice(start..start + piece.bytes.len())
            }
        }
    }

    fn memory(&self) -> Memory {
        let (Self::Slots(all, _) | Self::Whole(all)) = self;
        all.memory()
    }
}

/// Has a stream of its own. Buffers order its work with that of the stages.
pub(super) struct Carrier {
    pub worker: Worker,
    source: Option<Store>,
    target: Option<Store>,
    peer: usize,
    tag: u32,
    /// With none, each piece is a message.
    rounds: Vec<Persistent>,
}

impl Carrier {
    /// Has the ends that are on this rank. With both, `peer` is this rank.
    pub fn new(
        comm: &Comm,
        source: Option<Store>,
        target: Option<Store>,
        peer: usize,
        tag: u32,
    ) -> Result<Self> {
        let rounds = match (&source, &target) {
            (Some(Store::Slots(all, len)), None) | (None, Some(Store::Slots(all, len))) => {
                let round = |number: usize| {
                    let slots = all.slice(number * PARTITIONS * len..(number + 1) * PARTITIONS * len)?;
                    match source {
                        Some(_) => comm.psend_init(&slots, PARTITIONS, peer, tag),
                        None => comm.precv_init(&slots, PARTITIONS, peer, tag),
                    }
                };
                (0..all.len() / len / PARTITIONS).map(round).collect::<Result<_>>()?
            }
            _ => Vec::new(),
        };
        let on_gpu = source.iter().chain(&target).any(|store| store.memory() == Memory::Device);
        let worker = Worker::new(comm, if on_gpu { Memory::Device } else { Memory::Host })?;
        Ok(Self { worker, source, target, peer, tag, rounds })
    }

    fn round(&self, step: usize) -> Option<&Persistent> {
        self.rounds.get(step / PARTITIONS % self.rounds.len().max(1))
    }

    /// Comes before all other work of a step, so that no sender waits for a start that is queued behind a wait.
    pub fn begin(&self, comm: &Comm, step: usize) -> Result<()> {
        let round = self.round(step).filter(|_| step.is_multiple_of(PARTITIONS));
        round.map_or(Ok(()), |round| comm.on(self.worker.stream()).start(round))
    }

    /// Both ends call it at the same place in the order of their work: after the stage that makes the piece.
    pub fn carry(&self, comm: &Comm, piece: &Piece) -> Result<()> {
        let (on, partition) = (comm.on(self.worker.stream()), piece.step % PARTITIONS);
        let Some(round) = self.round(piece.step) else {
            let part = |store: &Option<Store>| store.as_ref().map(|store| store.of(piece)).transpose();
            let (from, to) = (part(&self.source)?, part(&self.target)?);
            let [sends, recvs] =
                [&from, &to].map(|end| end.as_ref().map(|bytes| (bytes, self.peer, self.tag)));
            return on.exchange(sends, recvs).map(drop);
        };
        let end = if piece.is_last { PARTITIONS } else { partition + 1 };
        if self.source.is_none() {
            on.parrived(round, partition)?;
        } else {
            if partition == 0 {
                on.prepare(round)?;
            }
            on.pready_range(round, partition..end)?;
        }
        if end == PARTITIONS { on.wait(round) } else { Ok(()) }
    }
}
