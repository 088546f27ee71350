//! Runs steps, one to a move, on a rank's CPU and on its queues.

use std::collections::VecDeque;

use streamwire_proto::plan::Worker;
use streamwire_proto::route::{Memory, Target};
use streamwire_proto::slot::{Flag, UP};
use streamwire_proto::step::{Pieces, Place, Signal, Span, Step, delivered, is_landed};

use crate::coverage::Event;
use crate::data::{Area, Fault, ensure};
use crate::program::{Message, Op};
use crate::world::{Item, RankState, World};

impl World<'_> {
    pub fn flag(&self, op: Op, signal: Signal) -> &Flag {
        let (shared, own) = (&self.transfers[op.message()].slot, &self.ops[op.index()].slot);
        match signal {
            Signal::Ready => &shared.ready,
            Signal::Done => &shared.done,
            Signal::Relay => &own.relay,
            Signal::Finished => &own.finished,
        }
    }

    /// Runs the first item of a queue, unless it has to wait.
    pub fn step_queue(
        &mut self,
        rank: usize,
        queue: impl Fn(&mut RankState) -> &mut VecDeque<(Op, Item)>,
    ) -> Result<bool, Fault> {
        let Some(&(op, item)) = queue(&mut self.ranks[rank]).front() else { return Ok(false) };
        let ran = self.run_item(op, item).map_err(|fault| format!("{item:?} of {op:?}: {fault}"))?;
        if ran {
            queue(&mut self.ranks[rank]).pop_front();
        }
        Ok(ran)
    }

    fn run_item(&mut self, op: Op, item: Item) -> Result<bool, Fault> {
        let (state, data) = (&mut self.ops[op.index()], &mut self.transfers[op.message()].data);
        match item {
            Item::Lend => data.lend(op)?,
            Item::TakeBack => data.take_back(op)?,
            Item::Mark => state.held_back = false,
            Item::AwaitMark => return Ok(!state.held_back),
            Item::AwaitSideStream => return Ok(state.side_steps_left == 0),
            Item::AwaitOver => return Ok(state.is_over()),
            Item::Step { step, on_side } => {
                if !self.run_step(op, step, Worker::Gpu)? {
                    return Ok(false);
                }
                let state = &mut self.ops[op.index()];
                // This wait is the schedule's and not the plan's.
                state.gpu_steps_run += usize::from(step != Step::Wait(Signal::Finished, UP));
                state.side_steps_left -= usize::from(on_side);
            }
        }
        Ok(true)
    }

    pub fn step_cpu(&mut self, op: Op) -> Result<bool, Fault> {
        let state = &self.ops[op.index()];
        if state.held_back && state.plan.worker == Worker::Cpu {
            return Ok(false);
        }
        let Some(&step) = state.plan.cpu.get(state.cpu_steps_run) else {
            let finishes = state.is_over() && state.slot.finished.value() == 0;
            if finishes {
                state.slot.finished.raise(UP);
            }
            return Ok(finishes);
        };
        if let Step::Share(len) = step
            && self.share(op, len)?
        {
            return Ok(true);
        }
        let ran = self.run_step(op, step, Worker::Cpu).map_err(|fault| format!("{step:?}: {fault}"))?;
        self.ops[op.index()].cpu_steps_run += usize::from(ran);
        Ok(ran)
    }

    /// Copies one piece, if this end can get one.
    fn share(&mut self, op: Op, len: u64) -> Result<bool, Fault> {
        let Message { from, to, recv, .. } = self.program.messages[op.message()];
        let (state, transfer) = (&mut self.ops[op.index()], &mut self.transfers[op.message()]);
        if !op.is_send() {
            transfer.invited = recv.memory == Memory::Shared || self.program.reach(to, from).pageable.is_ok();
        }
        let pieces = Pieces::of(len);
        if (op.is_send() && !transfer.invited) || !transfer.slot.take_piece(pieces.count()) {
            return Ok(false);
        }
        let span = pieces.nth(state.pieces_taken, !op.is_send());
        state.pieces_taken += 1;
        transfer.data.copy(Area::SendBuffer, Area::RecvBuffer, span, Memory::Device)?;
        transfer.slot.finish_piece(pieces.count());
        self.events.extend(op.is_send().then_some(Event::SenderHelped));
        Ok(true)
    }

    fn area(&self, op: Op, place: Place) -> Result<Area, Fault> {
        match place {
            Place::Buffer => Ok(Area::buffer(op)),
            Place::Bounce => Ok(Area::bounce(op)),
            Place::Window => self.transfers[op.message()].window.ok_or_else(|| "no window is open".into()),
        }
    }

    fn raise(&mut self, op: Op, signal: Signal, value: u64) -> Result<(), Fault> {
        let flag = self.flag(op, signal);
        ensure!(flag.value() < value && value < 1 << 63, "{signal:?} went from {} to {value}", flag.value());
        flag.raise(value);
        self.events.extend((value == 1).then_some(Event::Chunked(signal)));
        Ok(())
    }

    fn run_step(&mut self, op: Op, step: Step, worker: Worker) -> Result<bool, Fault> {
        let foreign = if worker == Worker::Cpu { Memory::Device } else { Memory::Pageable };
        match (step, worker) {
            (Step::Wait(signal, value), _) => return Ok(self.flag(op, signal).admits(value)),
            (Step::Share(_), Worker::Cpu) => return Ok(self.flag(op, Signal::Done).admits(UP)),
            (Step::Raise(signal, value), _) => self.raise(op, signal, value)?,
            (Step::Copy { from, to, span }, _) => {
                let (from, to) = (self.area(op, from)?, self.area(op, to)?);
                self.transfers[op.message()].data.copy(from, to, span, foreign)?;
            }
            (Step::Transmit(from, span, value), Worker::Cpu) => {
                let from = self.area(op, from)?;
                self.transfers[op.message()].data.copy(from, Area::Staging, span, foreign)?;
                self.raise(op, Signal::Ready, value)?;
            }
            (Step::Deliver(span), Worker::Gpu) => self.deliver(op, span)?,
            _ => return Err(format!("a {worker:?} cannot run this")),
        }
        Ok(true)
    }

    /// Like a kernel, this has only the value of `Done` to go by.
    fn deliver(&mut self, op: Op, span: Span) -> Result<(), Fault> {
        ensure!(!self.program.ranks[self.program.rank_of(op)].no_sm, "there are no kernels");
        let done = self.flag(op, Signal::Done).value();
        let data = &mut self.transfers[op.message()].data;
        if done < UP {
            return data.copy(Area::RecvBounce, Area::RecvBuffer, span, Memory::Pageable);
        }
        let target = [Target::Buffer, Target::DeviceLanding, Target::HostLanding]
            .into_iter()
            .find(|&target| delivered(target, data.whole().len) == done)
            .ok_or_else(|| format!("{done:#x} does not describe the message"))?;
        if is_landed(done) {
            let len = span.len.min(data.whole().len.saturating_sub(span.offset));
            data.copy(Area::target(target), Area::RecvBuffer, Span { len, ..span }, Memory::Pageable)?;
        }
        Ok(())
    }
}
