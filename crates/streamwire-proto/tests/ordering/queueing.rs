//! A rank's host thread: it makes the calls, and queues their steps where the schedule says.

use streamwire_proto::plan::Worker;
use streamwire_proto::schedule::{Form, Order, Phase, Queue};
use streamwire_proto::step::Step;

use crate::coverage::Event;
use crate::data::Fault;
use crate::program::{Call, Lane, Op};
use crate::world::{Flaw, Item, World};

impl World<'_> {
    /// Each match is a move of its own, so other ranks' calls fall between those of one exchange.
    pub fn step_host(&mut self, rank: usize) -> Result<bool, Fault> {
        let state = &self.ranks[rank];
        let Some(call) = self.program.ranks[rank].calls.get(state.call) else { return Ok(false) };
        if let Some(&op) = call.starts().get(state.matched) {
            self.start(op, call)?;
            self.ranks[rank].matched += 1;
            return Ok(true);
        }
        if !state.queued {
            self.queue_call(rank, call);
            self.ranks[rank].queued = true;
            return Ok(true);
        }
        if call.lane == Lane::Host {
            if let Some(&op) = call.awaits().iter().find(|&&op| self.is_due(op)) {
                self.queue_phase(op, call, Phase::Finish);
                return Ok(true);
            }
            if !call.awaits().iter().all(|op| self.ops[op.index()].is_over()) {
                return Ok(false);
            }
            call.awaits().iter().try_for_each(|&op| self.transfers[op.message()].data.take_back(op))?;
        }
        let state = &mut self.ranks[rank];
        (state.call, state.matched, state.queued) = (state.call + 1, 0, false);
        Ok(true)
    }

    fn start(&mut self, op: Op, call: &Call) -> Result<(), Fault> {
        if call.lane == Lane::Host {
            self.transfers[op.message()].data.lend(op)?;
        }
        match op {
            Op::Send(index) => self.send(index, call)?,
            Op::Recv(index) => self.receive(index)?,
        }
        self.events.push(Event::Form(call.form()));
        let state = &mut self.ops[op.index()];
        let marked = call.lane == Lane::Cpu || call.form().needs_mark(&state.plan);
        state.held_back = marked && self.flaw != Some(Flaw::NoMarks);
        Ok(())
    }

    /// A waiting thread drains its rings as it polls, so it has the envelope by the time that it sees a flag.
    fn is_due(&self, op: Op) -> bool {
        let state = &self.ops[op.index()];
        let passes =
            |step: &Step| !matches!(*step, Step::Wait(signal, value) if !self.flag(op, signal).admits(value));
        state.matched && !state.finish_queued && state.plan.finish.first().is_some_and(passes)
    }

    fn queue_call(&mut self, rank: usize, call: &Call) {
        for &op in call.starts() {
            self.queue_for_caller(rank, call.lane, op, Item::Lend);
        }
        for &op in call.starts() {
            if self.ops[op.index()].held_back {
                self.queue_for_caller(rank, call.lane, op, Item::Mark);
            }
        }
        let phases = match self.flaw {
            Some(Flaw::MovesBeforeAnnouncements) => [Phase::Move, Phase::Announce, Phase::Finish],
            Some(Flaw::FinishesBeforeMoves) => [Phase::Announce, Phase::Finish, Phase::Move],
            _ => [Phase::Announce, Phase::Move, Phase::Finish],
        };
        for phase in phases {
            let at_wait = phase == Phase::Finish && self.flaw != Some(Flaw::FinishesAtTheStart);
            for &op in if at_wait { call.awaits() } else { call.starts() } {
                if call.form().queue(phase, self.ops[op.index()].plan.worker) != Queue::WhenDue {
                    self.queue_phase(op, call, phase);
                }
            }
        }
        // Each buffer goes back as early as it may, so that no operation hides behind another of its call.
        for &op in call.awaits() {
            if call.lane == Lane::Cpu {
                self.queue_for_caller(rank, call.lane, op, Item::AwaitOver);
            } else if !call.form().blocking && self.flaw != Some(Flaw::NoJoins) {
                self.queue_for_caller(rank, call.lane, op, Item::AwaitSideStream);
            }
            self.queue_for_caller(rank, call.lane, op, Item::TakeBack);
        }
    }

    fn queue_for_caller(&mut self, rank: usize, lane: Lane, op: Op, item: Item) {
        match lane {
            Lane::Host => {}
            Lane::Cpu => self.ranks[rank].cpu_stream.push_back((op, item)),
            Lane::Cuda(stream) => {
                let queue = self.caller_queue(stream);
                self.ranks[rank].queues[queue].push_back((op, item));
            }
        }
    }

    fn queue_phase(&mut self, op: Op, call: &Call, phase: Phase) {
        let form @ Form { order, .. } = call.form();
        let rank = self.program.rank_of(op);
        let destination = form.queue(phase, self.ops[op.index()].plan.worker);
        let (queue, on_side) = match (destination, call.lane) {
            (Queue::Caller, Lane::Cuda(stream)) => (self.caller_queue(stream), false),
            (Queue::Caller, lane) => panic!("{lane:?} has no CUDA stream for {phase:?}"),
            (Queue::Side | Queue::WhenDue, _) => (self.side_queue(op), true),
        };
        let (state, queue) = (&mut self.ops[op.index()], &mut self.ranks[rank].queues[queue]);
        if phase == Phase::Finish {
            state.finish_queued = true;
            let unknown_length = self.program.ranks[rank].no_sm && !state.matched;
            self.transfers[op.message()].data.frozen |= unknown_length && order != Order::Host;
        }
        let steps = form.steps(phase, &state.plan);
        if on_side && !steps.is_empty() {
            state.side_steps_left += steps.len();
            if state.plan.worker == Worker::Gpu {
                queue.push_back((op, Item::AwaitMark));
            }
        }
        queue.extend(steps.iter().map(|&step| (op, Item::Step { step, on_side })));
    }
}
