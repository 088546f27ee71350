//! How operations fail.
//!
//! An operation is first *doomed*, from anywhere. The next pass that holds the board fails it: it closes its slots
//! at both ends, taints its stream, and fails what is queued behind it in the same way. Only then, and only once
//! the other end cannot touch its buffer, are its waits ended.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use streamwire_proto::board::Locked;
use streamwire_proto::schedule::Order;
use streamwire_proto::slot::{End, Parting};
use streamwire_proto::step::Step;

use super::Endpoint;
use super::collectives::mismatch;
use super::op::{Failed, Op, OpId, Role, Transfer};
use super::state::State;
use crate::error::{Error, ErrorKind};
use crate::failure::Failure;
use crate::group::{Group, Numbering};
use crate::link::frame::Frame;
use crate::link::peer::Fate;

pub(super) struct Doom {
    id: OpId,
    error: Error,
    root: Option<Arc<Failure>>,
}

/// What a slot's cause says, besides which rank closed it.
#[derive(Clone, Copy)]
pub(super) enum Why {
    Timeout = 1,
    Behind = 2,
    Closed = 3,
    Error = 4,
    Mismatch = 5,
    /// The receiver cannot stage what the network brings.
    NoMemory = 6,
}

impl Why {
    pub fn at(self, rank: u32) -> u64 {
        u64::from(rank) << 8 | self as u64
    }

    pub fn of(error: &Error) -> Self {
        match error.kind() {
            ErrorKind::Timeout => Self::Timeout,
            ErrorKind::Aborted => Self::Behind,
            ErrorKind::Closed => Self::Closed,
            ErrorKind::Mismatch => Self::Mismatch,
            _ => Self::Error,
        }
    }

    fn error(cause: u64) -> Error {
        let rank = (cause >> 8) as u32;
        let what = match cause & 0xff {
            1 => "it timed out there",
            2 => "it was queued behind a failure there",
            3 => return Fate::Closed.loss(rank),
            5 => return mismatch(rank, true),
            6 => {
                return Error::new(
                    ErrorKind::System,
                    "there is no memory to hold the message until its receive",
                );
            }
            _ => "it failed there",
        };
        Error::new(ErrorKind::Aborted, format_args!("rank {rank} gave the transfer up: {what}"))
    }
}

impl Transfer {
    /// Whether one kernel does all of a direct move, and so can enter the slot itself at the last moment.
    pub fn enters_by_kernel(&self, endpoint: &Endpoint) -> bool {
        self.direct && self.plan.cpu.is_empty() && endpoint.gpu.as_ref().is_some_and(|gpu| gpu.has_kernels())
    }

    /// Enters the visited slot now, for a direct move that cannot be called off once it is queued. If that is
    /// refused, the slot has a cause.
    pub fn enter_for_good(&self, endpoint: &Endpoint) {
        let piecewise =
            self.enters_by_kernel(endpoint) || matches!(self.plan.cpu.last(), Some(Step::Share(_)));
        if let Some(visit) = self.visit.as_ref().filter(|_| self.direct && !piecewise) {
            let _ = visit.slot().enter(End::Visitor);
        }
    }
}

impl Endpoint {
    /// Fails the operations behind a taint that has just been set, before its stream goes on.
    pub(super) fn fail_spoiled(&self, failure: &Arc<Failure>) {
        {
            let mut state = self.state.lock();
            state.chores = true;
            state.ahead_of_graphs.push(Arc::clone(failure));
        }
        self.block_on(None, |state| (!state.chores && state.doomed.is_empty()).then_some(()));
    }
}

impl State {
    /// `root` is given if it fails in the wake of another.
    pub fn doom(&mut self, id: OpId, error: Error, root: Option<Arc<Failure>>) {
        let op = self.op(id);
        if op.is_live() {
            op.doomed = true;
            let error = op.group.error(error).during(op.what);
            self.doomed.push(Doom { id, error, root });
        }
    }

    pub fn doom_for_cause(&mut self, id: OpId, cause: u64) {
        self.doom(id, Why::error(cause), None);
    }

    /// Dooms an operation that is behind a failure, that the other end has failed, or whose peer is gone.
    pub fn doom_if_hopeless(&mut self, endpoint: &Endpoint, id: OpId) {
        let op = &self.ops[id as usize];
        if let Some(root) = op.spoiler() {
            return self.doom(id, root.consequence(), Some(root));
        }
        let Some(transfer) = &op.transfer else { return };
        if let Some(cause) = transfer.cause(&endpoint.shared) {
            return self.doom_for_cause(id, cause);
        }
        let gone = transfer
            .peer
            .as_ref()
            .map(|peer| peer.rank)
            .filter(|&rank| self.channels[rank as usize].fate.is_gone());
        if let Some(rank) = gone.filter(|_| op.is_live() && !transfer.is_independent(&endpoint.shared)) {
            let error = self.loss(rank);
            self.doom(id, error, None);
        }
    }

    /// The error for an operation that needs a rank which is closing or gone.
    pub fn loss(&mut self, rank: u32) -> Error {
        let channel = self.channel(rank);
        channel.mourned |= channel.fate == Fate::Died;
        if channel.fate.is_gone() { channel.cell.loss(rank) } else { channel.fate.loss(rank) }
    }

    /// The rank whose end means that a receive from `source` must not wait. A wildcard fails for a death that has
    /// failed nothing else yet, and when no other rank is left. Only the members of `group` count.
    pub fn silence(
        &self,
        endpoint: &Endpoint,
        group: &Option<Arc<Group>>,
        source: Option<u32>,
    ) -> Option<u32> {
        let channel = |rank: &u32| &self.channels[*rank as usize];
        let silent = |rank: &u32| channel(rank).fate != Fate::Alive;
        if source.is_some() {
            return source.filter(silent);
        }
        let mut others = endpoint.members(group).filter(|&rank| rank != endpoint.rank);
        let unmourned =
            others.clone().find(|rank| channel(rank).fate == Fate::Died && !channel(rank).mourned);
        // Alone, a rank can still hear from itself, until it closes.
        let last = others.clone().next().unwrap_or(endpoint.rank);
        unmourned.or_else(|| (silent(&last) && others.all(|rank| silent(&rank))).then_some(last))
    }

    pub fn has_chores(&self, endpoint: &Endpoint) -> bool {
        self.has_new_chores(endpoint) || self.lockout.has_begun()
    }

    pub fn has_new_chores(&self, endpoint: &Endpoint) -> bool {
        self.chores
            || !self.doomed.is_empty()
            || self.alerts_seen != endpoint.shared.control().alerts.load(Ordering::Acquire)
            || self.next_deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Finds the operations that have to fail, and fails them. The rings must have been drained under `board`.
    /// For `None`, see [`lockout`](super::lockout).
    pub fn do_chores(&mut self, endpoint: &Endpoint, board: Option<&Locked<'_>>) {
        let alerts = endpoint.shared.control().alerts.load(Ordering::Acquire);
        let mut search =
            std::mem::take(&mut self.chores) | (std::mem::replace(&mut self.alerts_seen, alerts) != alerts);
        search |= board.is_some() && self.end_lockout();
        // What has finished must not fail for having been noticed late.
        self.land_flights(endpoint);
        if search && (board.is_some() || self.has_last_words(endpoint)) {
            self.handle_fates(endpoint);
            self.drop_all_cancelled(endpoint);
        }
        if let Some(now) =
            self.next_deadline.map(|_| Instant::now()).filter(|&now| Some(now) >= self.next_deadline)
        {
            self.expire(endpoint, now);
        }
        let mut searched = false;
        while search || !self.doomed.is_empty() {
            if std::mem::take(&mut search) {
                search = self.spread(endpoint);
                self.live(|_| true).into_iter().for_each(|id| self.doom_if_hopeless(endpoint, id));
            }
            // In stream order, so that the first failure on a stream is the root of the rest.
            let mut doomed = std::mem::take(&mut self.doomed);
            doomed.sort_by_key(|doom| self.ops[doom.id as usize].ordered.as_ref().map(|point| point.value));
            for Doom { id, error, root } in doomed {
                search |= self.fail(endpoint, board, id, error, root);
            }
            searched |= search;
        }
        if searched {
            endpoint.conclude_spread();
        }
    }

    pub fn live(&self, wanted: impl Fn(&Op) -> bool) -> Vec<OpId> {
        self.ops.iter().filter(|(_, op)| op.is_live() && wanted(op)).map(|(id, _)| id as OpId).collect()
    }

    fn handle_fates(&mut self, endpoint: &Endpoint) {
        let mut died = Vec::new();
        let mut changed = false;
        for (rank, channel) in self.channels.iter_mut().enumerate() {
            if std::mem::replace(&mut channel.fate_handled, channel.fate) == channel.fate {
                continue;
            }
            changed = true;
            died.extend((channel.fate == Fate::Died).then_some(rank as u32));
            if channel.fate.is_gone() {
                channel.gone_at = Some(Instant::now());
                channel.ledger.arriving.clear();
                self.stock.refund(channel.ledger.settle(channel.ledger.sent));
            }
        }
        for id in self.live(|op| changed && op.posted) {
            let Op { what, group, .. } = &self.ops[id as usize];
            let member = died.iter().copied().find(|&rank| what.peer.is_none() && group.rank(rank).is_some());
            if let Some(rank) = member.or_else(|| self.silence(endpoint, group, what.peer)) {
                let error = self.loss(rank);
                self.doom(id, error, None);
            }
        }
    }

    fn expire(&mut self, endpoint: &Endpoint, now: Instant) {
        for id in self.live(|op| op.deadline.is_some_and(|deadline| deadline <= now)) {
            // A message that has come is not late just because nobody has looked.
            self.run_cpu_steps(endpoint, id, false);
            let op = self.op(id);
            op.deadline = None;
            let arrived = |transfer: &Transfer| transfer.is_independent(&endpoint.shared);
            let cause = match (op.status, op.transfer.as_deref()) {
                (None, _) => "no such message was sent in time",
                _ if !op.is_reached() && op.form.order == Order::Host => {
                    "earlier work on its buffer did not finish in time"
                }
                (_, Some(transfer)) if arrived(transfer) || transfer.is_through() => continue,
                _ if op.what.sends => "the message was not received in time",
                _ => "the message was sent, but did not arrive in time",
            };
            self.doom(id, Error::new(ErrorKind::Timeout, cause), None);
        }
        self.next_deadline =
            self.ops.iter().filter(|(_, op)| op.is_live()).filter_map(|(_, op)| op.deadline).min();
    }

    /// Says whether a stream has been tainted.
    pub fn fail(
        &mut self,
        endpoint: &Endpoint,
        board: Option<&Locked<'_>>,
        id: OpId,
        error: Error,
        root: Option<Arc<Failure>>,
    ) -> bool {
        self.trace_failure(id, &error);
        self.op(id).doomed = false;
        self.agenda.add(id);
        if self.op(id).posted {
            match board {
                Some(board) => board.remove(id),
                None => self.leave_stale(endpoint, id),
            }
            self.unpost(id);
        }

        let op = self.op(id);
        let at_finish = op.ordered.as_ref().map(|point| point.lane.at(point.value + 1));
        let root = root.or_else(|| at_finish?.failure()).unwrap_or_else(|| Failure::new(error.clone()));
        if let Some(transfer) = &mut op.transfer {
            transfer.abandon(endpoint, Why::of(&error).at(endpoint.rank));
        }
        let tainted = op.ordered.as_ref().inspect(|point| point.lane.taint(point.value, &root)).is_some();
        op.failed = Some(Failed { error, root: Arc::clone(&root), at: Instant::now() });
        let Op { what, has_waiter, .. } = *op;
        self.ahead_of_graphs.extend(tainted.then(|| Arc::clone(&root)));
        if let Some(label) = what.label() {
            self.forsake(endpoint, what.context, label, &root);
        }
        if !has_waiter {
            self.orphan(root);
        }
        tainted
    }

    /// Leaves a failure to the next call, `check`, `close` or the exit status.
    pub fn orphan(&mut self, root: Arc<Failure>) {
        if !root.is_seen() && !self.unreported.iter().any(|known| Arc::ptr_eq(known, &root)) {
            root.insist();
            self.unreported.push(root);
        }
    }

    /// Ends the waits of a failed operation, once that is safe.
    pub fn release(&mut self, endpoint: &Endpoint, id: OpId) {
        let Some(transfer) = &mut self.ops[id as usize].transfer else { return };
        let gone = transfer.peer.as_ref().is_some_and(|peer| self.channels[peer.rank as usize].is_at_rest());
        let held = !gone
            && !transfer.released
            && transfer.slots(&endpoint.shared).any(|(slot, end)| slot.is_held(end));
        let in_use = transfer.copying || transfer.by_cpu() && transfer.is_lent();
        if !in_use && !held {
            if transfer.role == Role::Expect && !transfer.released {
                // A copy that is queued goes ahead, and must not bring an older message.
                transfer.clear_landing(endpoint, 0);
            }
            let parting = if gone { Parting::Gone } else { Parting::Alive };
            transfer.slots(&endpoint.shared).for_each(|(slot, end)| slot.release(end, parting));
            transfer.released = true;
        }
    }
}

impl Transfer {
    /// Fails it at both ends, and drops the steps that are not queued.
    fn abandon(&mut self, endpoint: &Endpoint, cause: u64) {
        self.slots(&endpoint.shared).for_each(|(slot, _)| slot.close(cause));
        match (&self.peer, &self.outbound) {
            (Some(peer), Some(outbound)) => peer.tell(Frame::Failed { number: outbound.number, cause }),
            (Some(peer), _) => _ = peer.memory.as_ref().inspect(|memory| memory.control().alert()),
            (None, _) => {}
        }
        self.plan.cpu.clear();
        self.finish_due = false;
    }
}
