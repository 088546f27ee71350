//! Runs the [relay](streamwire_proto::relay) of an end. Any thread may, and several at once.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::MutexGuard;
use streamwire_proto::bell::Urgency;
use streamwire_proto::desk::{self, Act, Step, gate};
use streamwire_proto::pairing::Side;
use streamwire_proto::partition::Cut;
use streamwire_proto::relay::{Receiver, Sender};

use super::end::End;
use super::note::Note;
use super::remote::Shipment;
use super::ship::Lent;
use crate::buffer::area::{self, Area};
use crate::buffer::uses::Dependencies;
use crate::endpoint::Endpoint;
use crate::error::Result;
use crate::stream::lane::{Lane, Name, Point};

pub(super) enum Engine {
    Sender(Sender),
    Receiver(Receiver),
}

pub(super) struct Relay {
    pub engine: Engine,
    /// The threads that are copying with the relay unlocked.
    copying: usize,
    /// What a sender has left to the network.
    shipments: VecDeque<Shipment>,
    pub lent: Option<Lent>,
    /// A sender may have marks that no thread is going to ship.
    backlog: bool,
    /// Acts of a thread that could not be done in its call, each after some points. They run in order, as on a
    /// stream, and the lane tells how far they have come.
    deferred: VecDeque<(Dependencies, Act)>,
    lane: Option<Arc<Lane>>,
}

impl Relay {
    pub fn new(side: Side, cut: Cut, aggregation: u64) -> Self {
        let engine = match side {
            Side::Send => Engine::Sender(Sender::new(cut, aggregation)),
            Side::Receive => Engine::Receiver(Receiver::new(cut)),
        };
        Self {
            engine,
            copying: 0,
            shipments: VecDeque::new(),
            lent: None,
            backlog: false,
            deferred: VecDeque::new(),
            lane: None,
        }
    }

    pub fn is_copying(&self) -> bool {
        self.copying > 0 || !self.shipments.is_empty() || self.lent.is_some()
    }

    pub fn round(&self) -> u64 {
        match &self.engine {
            Engine::Sender(sender) => sender.round(),
            Engine::Receiver(receiver) => receiver.round(),
        }
    }

    pub fn is_open(&self) -> bool {
        match &self.engine {
            Engine::Sender(sender) => sender.is_open(),
            Engine::Receiver(receiver) => receiver.is_open(),
        }
    }

    /// Where the next act that is deferred will be reached.
    pub fn next_deferred(&mut self) -> Point {
        self.lane().next()
    }

    fn lane(&mut self) -> &Arc<Lane> {
        self.lane.get_or_insert_with(|| Lane::new(Name::Background))
    }

    /// Queues an act, and returns the point at which it is over.
    pub fn defer(&mut self, after: Dependencies, act: Act) -> Point {
        self.deferred.push_back((after, act));
        let lane = self.lane();
        lane.at(lane.turn().issue() + 1)
    }
}

/// How much a thread is willing to copy.
#[derive(Clone, Copy)]
pub(super) enum Effort<'a> {
    Nothing,
    Near(&'a Range<usize>),
    Everything,
}

impl End {
    pub(super) fn ring_peer(&self) {
        self.peer.memory.as_ref().inspect(|memory| memory.control().ring_pairs(Urgency::Routine));
    }

    /// Whether a CPU that did this act now would not have to wait, as far as the relay knows.
    pub fn would_pass(&self, act: &Act) -> bool {
        self.passes(&self.relay.lock(), act)
    }

    fn passes(&self, relay: &Relay, act: &Act) -> bool {
        let desk = self.desk();
        if let (Engine::Sender(sender), Act::Prepare) = (&relay.engine, act) {
            return self.is_released()
                || (!self.is_handed_over() && sender.may_prepare(desk, self.outlook()));
        }
        let mut passes = true;
        desk::steps(self.side, act, &[], |step| {
            passes &= !matches!(step, Step::Await(name) if !desk.token(name).lets_through());
        });
        passes
    }

    /// Does an act that [would pass](Self::would_pass), for an end in host memory.
    pub fn act(&self, act: &Act) {
        let desk = self.desk();
        // A CPU asks the relay itself whether the receiver has started.
        if *act != Act::Prepare {
            desk::steps(self.side, act, &[], |step| match step {
                Step::Raise(name) => desk.token(name).raise(),
                Step::Lower(name) => desk.token(name).lower(),
                Step::Await(_) | Step::Copy(_) => {}
            });
        }
    }

    pub fn is_handed_over(&self) -> bool {
        self.desk().head.reports.handed_over.is_up()
    }

    /// Whether something would stand still if no thread advanced it.
    pub fn needs_service(&self) -> bool {
        if self.desk().head.has(gate::FAILED) && !self.is_released() {
            return true;
        }
        let on_gpu = self.on_gpu.load(Ordering::Relaxed) && !self.is_released();
        if on_gpu && self.is_handed_over() && self.ended.get().is_none() {
            return false;
        }
        // Before the tokens, which a flight raises before it is over.
        if on_gpu && (self.is_in_a_graph() || self.has_flights()) {
            return true;
        }
        let (relay, tokens) = (self.relay.lock(), &self.desk().head.tokens);
        let is_open = relay.is_open() && !self.is_released() && !self.is_handed_over();
        let unanswered =
            on_gpu && !self.is_handed_over() && (tokens.begun.is_up() || tokens.finished.is_up());
        !relay.deferred.is_empty()
            || !relay.shipments.is_empty()
            || relay.lent.is_some()
            || unanswered
            || is_open && (on_gpu || relay.backlog)
    }

    /// Does what can be done, and says whether there was anything.
    pub(super) fn advance(self: &Arc<Self>, endpoint: &Endpoint, effort: Effort<'_>) -> bool {
        // Before the tallies, to which the other end adds nothing after it has ended.
        let ended = self.ended.get();
        let effort = if ended.is_some() { Effort::Everything } else { effort };
        let (mut relay, mut changed) = (self.relay.lock(), false);
        loop {
            match self.step(endpoint, &mut relay, effort) {
                Ok(true) => changed = true,
                Ok(false) => break,
                Err(error) => {
                    drop(relay);
                    self.fail(endpoint, error, None);
                    return true;
                }
            }
        }
        let asks = self.desk().head.tokens.asked.is_up()
            || relay.deferred.front().is_some_and(|(_, act)| *act == Act::Prepare);
        let starved = !relay.is_copying() && (relay.is_open() || asks || self.is_handed_over());
        drop(relay);
        // The other end may have closed the gate, and gone before it could say why.
        let is_shut = self.desk().head.has(gate::FAILED);
        match ended.filter(|_| (starved || is_shut) && !self.is_released()) {
            // Only its kernels can tell whether they have all that they need.
            Some(_) if self.is_linked() && !is_shut => self.desk().head.set(gate::ENDED),
            Some(error) => self.fail(endpoint, error.clone(), None),
            None => {}
        }
        if changed {
            endpoint.shared.control().ring(None);
        }
        changed
    }

    fn run_deferred(&self, relay: &mut Relay) -> bool {
        let Some(lane) = relay.lane.as_ref().filter(|_| !relay.deferred.is_empty()).cloned() else {
            return false;
        };
        let is_due = |after: &Dependencies| after.iter().all(Point::is_reached);
        // Marks need not wait for each other.
        let mut changed = false;
        for (after, act) in &mut relay.deferred {
            if matches!(act, Act::Ready(partitions) if partitions.start < partitions.end) && is_due(after) {
                self.act(&std::mem::replace(act, Act::Ready(0..0)));
                changed = true;
            }
        }
        while let Some((_, act)) = relay.deferred.front().filter(|(after, _)| is_due(after)) {
            let reached = lane.now() + u64::from((lane.issued() - lane.now()).is_multiple_of(2));
            lane.advance(reached);
            if !self.passes(relay, act) {
                break;
            }
            self.act(act);
            lane.advance(reached + 1);
            relay.deferred.pop_front();
            changed = true;
        }
        relay.backlog |= changed && self.side == Side::Send;
        changed
    }

    /// For a rank that has left: lets go of what waits for the acts that are still deferred.
    pub fn drop_deferred(&self) {
        let (failure, mut relay) = (self.failure(), self.relay.lock());
        if let Some((lane, failure)) = relay.lane.as_ref().filter(|lane| !lane.is_idle()).zip(failure) {
            lane.taint(lane.now(), &failure);
            lane.advance(lane.issued());
        }
        relay.deferred.clear();
    }

    fn step(
        &self,
        endpoint: &Endpoint,
        relay: &mut MutexGuard<'_, Relay>,
        effort: Effort<'_>,
    ) -> Result<bool> {
        let desk = self.desk();
        if !relay.shipments.is_empty()
            && let Some(shipment) = self.push(&mut relay.shipments)
        {
            if let (Engine::Sender(sender), true) =
                (&mut relay.engine, shipment.is_sent() && !desk.head.has(gate::FAILED))
            {
                sender.shipped(desk, &shipment.run);
            }
            return Ok(true);
        }
        if relay.lent.is_some() && self.collect(relay)? {
            return Ok(true);
        }
        if desk.head.has(gate::FAILED) || self.is_handed_over() {
            return Ok(self.run_deferred(relay));
        }
        let (outlook, far) = (self.outlook(), self.far.get());
        let near = if let Effort::Near(near) = effort { Some(near) } else { None };
        let Relay { engine, backlog, .. } = &mut **relay;
        let (answered, run) = match engine {
            Engine::Sender(sender) => {
                let answered = sender.answer(desk, outlook);
                let outlook =
                    outlook.filter(|&outlook| sender.has_room(outlook) && !matches!(effort, Effort::Nothing));
                *backlog = outlook.is_none() || (*backlog && near.is_some());
                (answered, outlook.and_then(|outlook| sender.next(desk, outlook, near)))
            }
            Engine::Receiver(receiver) => {
                let stage = receiver.answer(desk).inspect(|&stage| self.tell_stage(endpoint, stage));
                (
                    stage.is_some(),
                    (!matches!(effort, Effort::Nothing)).then(|| receiver.next(desk, near)).flatten(),
                )
            }
        };
        let Some(run) = run else {
            let helped = matches!(effort, Effort::Everything) && self.help(relay)?;
            return Ok(answered | helped | self.run_deferred(relay));
        };

        if self.side == Side::Send && self.has_image_on_host() {
            self.unlocked(relay, || self.repack(&run));
        }
        match (self.side, far.map(|far| (far, far.desk()))) {
            (Side::Send, Some((far, None))) => relay.shipments.push_back(self.transmit(far, run)),
            (Side::Send, Some((far, Some(receiver)))) => {
                let first = self.cut.units(&run).start;
                self.ship_from(relay, far, receiver, run, first)?;
            }
            _ => {
                self.unlocked(relay, || self.repack(&run));
                if let Engine::Receiver(receiver) = &mut relay.engine {
                    receiver.arrived(desk, &run);
                }
            }
        }
        Ok(true)
    }

    pub(super) fn unlocked<T>(&self, relay: &mut MutexGuard<'_, Relay>, copy: impl FnOnce() -> T) -> T {
        relay.copying += 1;
        let value = MutexGuard::unlocked(relay, copy);
        relay.copying -= 1;
        value
    }

    pub fn tell_stage(&self, endpoint: &Endpoint, stage: u64) {
        match self.far.get().filter(|_| self.peer.memory.is_none()) {
            Some(far) => endpoint.tell(&self.peer, Note::Stage(far.profile.id, stage)),
            None => self.ring_peer(),
        }
    }

    /// Whether its CPU copies between its buffer and its image.
    fn has_image_on_host(&self) -> bool {
        !self.direct && !self.on_device()
    }

    fn repack(&self, run: &Range<usize>) {
        if self.has_image_on_host() {
            let (buffer, image) = (self.bytes.area(), Area::plain(self.image()));
            let (from, to) = if self.side == Side::Send { (buffer, image) } else { (image, buffer) };
            // SAFETY: the other end has no use for these partitions of the image now, and the round holds the buffer's.
            unsafe { area::copy(from, to, self.cut.bytes(run)) };
        }
    }
}
