//! What is behind an endpoint's lock, and how operations enter and leave it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use slab::Slab;
use streamwire_proto::key::Key;
use streamwire_proto::ring::Producer;
use streamwire_proto::slot::UP;
use streamwire_proto::unexpected::Unexpected;

use super::Endpoint;
use super::agenda::Agenda;
use super::collectives::Collectives;
use super::counters::Counts;
use super::fail::Doom;
use super::inbox::Message;
use super::lockout::Lockout;
use super::op::{Op, OpId, Role, Transfer};
use super::remote::Ledger;
use super::stock::{Kit, Needs, Stall, Stock};
use super::tracer::Tracing;
use crate::buffer::storage::Storage;
use crate::error::{Error, Operation, Result};
use crate::failure::Failure;
use crate::link::peer::{Fate, FateCell, Peer};
use crate::stream::lane::{Lane, Point};

/// A process's sockets may close before its GPU work has stopped. This long after, it has.
const AFTERLIFE: Duration = Duration::from_millis(200);

const LANDING_BATCH: usize = 16;

/// A kit whose operation is over here, but which the other end may still use.
pub(super) struct Lingering {
    pub kit: Kit,
    /// The flags that a GPU may raise in host memory a moment after their mirrors.
    pub ready: bool,
    pub done: bool,
}

/// What this rank keeps for another.
pub(super) struct Channel {
    pub producer: Producer,
    /// Changes only under the lock, so that all the rank's messages are in by the time that it is acted on.
    pub fate: Fate,
    pub fate_handled: Fate,
    pub gone_at: Option<Instant>,
    /// Some operation has failed for its death.
    pub mourned: bool,
    /// Messages that have failed while it was not connected or its ring was full, of which it is told first.
    pub untold: Vec<Key>,
    lingering: VecDeque<Lingering>,
    /// The last send met a receive with a window of its own, so staging the next one ahead would likely be in vain.
    pub expects: bool,

    /// Knows why it is gone.
    pub cell: Arc<FateCell>,
    /// Over the network.
    pub ledger: Ledger,
    pub counts: Counts,
}

impl Channel {
    /// Whether the rank, and all work of its GPU, is gone.
    pub fn is_at_rest(&self) -> bool {
        self.gone_at.is_some_and(|at| at.elapsed() >= AFTERLIFE)
    }
}

/// The submissions on one CUDA stream, in order: the clock value that ends each, and its operation.
pub(super) struct Flights {
    pub lane: Arc<Lane>,
    pub queue: VecDeque<(u64, OpId)>,
}

#[derive(Default)]
pub(super) struct State {
    pub ops: Slab<Op>,
    /// How many there have been.
    pub made: u64,
    pub tracer: Tracing,
    /// The operations with CPU steps to run, a failure to wind up, or a task to wake.
    pub agenda: Agenda,
    pub flights: Vec<Flights>,
    /// Memory that streams need until they reach these points.
    pub kept: Vec<(Point, Arc<Storage>)>,
    /// Flights added since the last landing.
    launched: usize,
    pub unexpected: Unexpected<Message>,
    /// Messages from the network, on their way to matching.
    pub arrivals: VecDeque<Message>,
    pub channels: Vec<Channel>,
    /// The peers that share memory, and those that the network reaches.
    pub connected: Vec<Arc<Peer>>,
    pub remote: Vec<Arc<Peer>>,
    pub stock: Stock,
    pub collectives: Collectives,

    pub doomed: Vec<Doom>,
    pub lockout: Lockout,
    /// A fate has changed, or a lane has been tainted from outside.
    pub chores: bool,
    /// New failures on streams, any of which a foreign graph may be queued behind.
    pub ahead_of_graphs: Vec<Arc<Failure>>,
    pub alerts_seen: u64,
    /// No operation's deadline is earlier.
    pub next_deadline: Option<Instant>,
    /// Failures that the next call has to report.
    pub unreported: Vec<Arc<Failure>>,
    /// What every call fails with, once the communicator is closed or the job is being stopped.
    pub refusal: Option<Error>,
    pub closing: bool,
    pub stopped: bool,
    pub has_deserted: bool,
    /// The process is about to go without closing.
    pub is_exiting: bool,

    /// Threads that make passes while they wait.
    pub pollers: usize,
    pub posted_receives: usize,
    /// Those of them that [need prompt delivery](Op::needs_prompt_delivery).
    pub prompt_receives: usize,
    pub woken: Vec<Waker>,

    // Kept for reuse, so that the steady state allocates nothing.
    #[allow(clippy::vec_box, reason = "the boxes are what is reused")]
    spare_transfers: Vec<Box<Transfer>>,
    pub spare_payloads: Vec<Vec<u8>>,
    pub spare_ids: Vec<OpId>,
    /// Some peer that is connected may have [`Channel::untold`] failures.
    pub has_untold: bool,
}

impl State {
    pub fn new(fates: impl Iterator<Item = Arc<FateCell>>, tracer: Tracing) -> Self {
        let channel = |cell| Channel {
            producer: Producer::default(),
            fate: Fate::Alive,
            fate_handled: Fate::Alive,
            gone_at: None,
            mourned: false,
            untold: Vec::new(),
            lingering: VecDeque::new(),
            expects: false,
            cell,
            ledger: Ledger::default(),
            counts: Counts::default(),
        };
        Self { channels: fates.map(channel).collect(), tracer, ..Self::default() }
    }

    pub fn op(&mut self, id: OpId) -> &mut Op {
        &mut self.ops[id as usize]
    }

    pub fn channel(&mut self, rank: u32) -> &mut Channel {
        &mut self.channels[rank as usize]
    }

    /// Fails if no new operation may start, or one with this peer has a failure to report first.
    pub fn admit(&mut self, what: Operation) -> Result<()> {
        let involves = |failure: &Failure| failure.is_anywhere() || what.shares_peer_with(failure.error());
        if self.unreported.is_empty() && self.refusal.is_none() {
            return Ok(());
        }
        self.unreported.retain(|failure| !failure.is_seen());
        if let Some(failure) = self.unreported.iter().find(|failure| involves(failure)) {
            return Err(failure.report());
        }
        self.refusal.clone().map_or(Ok(()), Err)
    }

    /// A transfer with what it needs.
    pub fn equip(&mut self, endpoint: &Endpoint, needs: Needs) -> Result<Box<Transfer>, Stall> {
        let take = |state: &mut Self| state.stock.take(needs, &endpoint.config, &endpoint.shared);
        let kit = take(self).or_else(|_| {
            self.reclaim_all(endpoint);
            take(self)
        })?;
        let mut transfer = self.blank_transfer();
        transfer.kit = kit;
        Ok(transfer)
    }

    pub fn blank_transfer(&mut self) -> Box<Transfer> {
        self.spare_transfers.pop().unwrap_or_default()
    }

    /// Puts an operation on the agenda if its CPU has steps that could run.
    pub fn set_going(&mut self, id: OpId) {
        let op = self.op(id);
        let is_due = |transfer: &Transfer| transfer.has_cpu_steps() && !(transfer.by_cpu() && op.is_early());
        if op.transfer.as_deref().is_some_and(is_due) {
            self.agenda.add(id);
        }
    }

    pub fn add_flight(&mut self, id: OpId, end: &Point) {
        let index =
            self.flights.iter().position(|flights| Arc::ptr_eq(&flights.lane, &end.lane)).unwrap_or_else(
                || {
                    self.flights.retain(|flights| !flights.queue.is_empty());
                    self.flights.push(Flights { lane: Arc::clone(&end.lane), queue: VecDeque::new() });
                    self.flights.len() - 1
                },
            );
        self.launched += 1;
        self.tracer.get().inspect(|tracer| tracer.land_at(end));
        // Threads that share a side stream may come here out of order.
        let queue = &mut self.flights[index].queue;
        queue.insert(
            queue.iter().rposition(|&(value, _)| value <= end.value).map_or(0, |at| at + 1),
            (end.value, id),
        );
        if let Some(transfer) = &mut self.op(id).transfer {
            transfer.flights += 1;
        }
    }

    pub fn has_flights(&self) -> bool {
        self.flights.iter().any(|flights| !flights.queue.is_empty())
    }

    /// For calls that keep coming: landing costs less in batches, whose code and clock are in the cache.
    pub fn land_many_flights(&mut self, endpoint: &Endpoint) {
        if self.launched >= LANDING_BATCH {
            self.land_flights(endpoint);
        }
    }

    /// Takes note of the submissions that have finished. Says whether there were any.
    pub fn land_flights(&mut self, endpoint: &Endpoint) -> bool {
        let mut any = false;
        self.launched = 0;
        self.kept.retain(|(point, _)| !point.is_reached());
        for index in 0..self.flights.len() {
            let Flights { lane, queue } = &self.flights[index];
            let now = if queue.is_empty() { continue } else { lane.now() };
            while let Some(&(_, id)) = self.flights[index].queue.front().filter(|&&(value, _)| value <= now) {
                self.flights[index].queue.pop_front();
                if let Some(transfer) = &mut self.op(id).transfer {
                    transfer.flights -= 1;
                }
                self.try_conclude(endpoint, id);
                any = true;
            }
        }
        any
    }

    /// Ends an operation if nothing of it is left to run. Says whether it did.
    pub fn try_conclude(&mut self, endpoint: &Endpoint, id: OpId) -> bool {
        let op = self.op(id);
        if op.over || op.posted || op.submitting || op.doomed {
            return false;
        }
        if let Some(transfer) = &op.transfer {
            if !transfer.is_through() || (op.failed.is_some() && !transfer.released) {
                return false;
            }
            if let Some(cause) = transfer.cause(&endpoint.shared).filter(|_| op.failed.is_none()) {
                self.doom_for_cause(id, cause);
                return false;
            }
        }
        op.over = true;
        op.lease = None;
        if op.waker.is_none() {
            self.agenda.remove(id);
        }
        self.note_conclusion(id);
        if let Some(transfer) = self.ops[id as usize].transfer.take_if(|_| !self.lockout.stale.contains(&id))
        {
            self.dismantle(endpoint, transfer);
        }
        self.remove_if_unused(id);
        true
    }

    pub fn remove_if_unused(&mut self, id: OpId) {
        let op = self.op(id);
        if op.over && op.holders == 0 && !self.agenda.contains(id) {
            self.ops.remove(id as usize);
        }
    }

    pub fn dismantle(&mut self, endpoint: &Endpoint, mut transfer: Box<Transfer>) {
        let kit = std::mem::take(&mut transfer.kit);
        if let Some(visit) = &transfer.visit {
            visit.slot().leave();
        }
        let visited = matches!(transfer.role, Role::Offer | Role::Expect) && transfer.visit.is_none();
        match transfer.peer.as_ref().filter(|_| visited) {
            Some(peer) => {
                let ready = transfer.direct || transfer.role == Role::Offer;
                let done = transfer.direct || transfer.role == Role::Expect;
                self.linger(endpoint, peer.rank, Lingering { kit, ready, done });
            }
            None => self.stock.give_back(kit),
        }
        self.spare_payloads.extend(transfer.payload.take());
        *transfer = Transfer::default();
        self.spare_transfers.push(transfer);
    }

    pub fn linger(&mut self, endpoint: &Endpoint, rank: u32, lingering: Lingering) {
        self.channel(rank).lingering.push_back(lingering);
        self.reclaim(endpoint, rank as usize, false);
    }

    /// Takes back the kits that `rank` has left: all of them, or the oldest up to the first that it has not.
    fn reclaim(&mut self, endpoint: &Endpoint, rank: usize, thoroughly: bool) {
        let channel = &mut self.channels[rank];
        let at_rest = channel.is_at_rest();
        let is_free = |Lingering { kit, ready, done }: &Lingering| {
            let Some(slot) = kit.slot.map(|index| endpoint.shared.slot(index)) else { return true };
            let raised = || (!ready || slot.ready.value() >= UP) && (!done || slot.done.value() >= UP);
            at_rest || (slot.is_left() && (raised() || slot.cause().is_some()))
        };
        for _ in 0..channel.lingering.len() {
            let free = channel.lingering.front().is_some_and(is_free);
            match channel.lingering.pop_front() {
                Some(lingering) if free => self.stock.give_back(lingering.kit),
                Some(lingering) if thoroughly => channel.lingering.push_back(lingering),
                Some(lingering) => return channel.lingering.push_front(lingering),
                None => return,
            }
        }
    }

    pub fn reclaim_all(&mut self, endpoint: &Endpoint) {
        for index in 0..self.connected.len() {
            self.reclaim(endpoint, self.connected[index].rank as usize, true);
        }
    }

    /// The receivers and slots of messages that would be lost with this process, because they are staged on its GPU.
    pub fn staged_on_device(&self) -> impl Iterator<Item = (u32, u32)> {
        let channels = (0..).zip(&self.channels).filter(|(_, channel)| !channel.fate.is_gone());
        channels.flat_map(|(rank, channel)| {
            let on_device = channel.lingering.iter().filter(|one| one.kit.device.is_some() && !one.done);
            on_device.filter_map(move |one| Some((rank, one.kit.slot?)))
        })
    }
}
