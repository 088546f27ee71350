//! Takes envelopes from the rings, and gives each receive its message.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use streamwire_proto::bell::Urgency;
use streamwire_proto::board::Locked;
use streamwire_proto::plan::Plan;
use streamwire_proto::ring::{Body, CELLS, Envelope, Ring};
use streamwire_proto::route::{self, Memory, Offer, Path, Target};
use streamwire_proto::slot::UP;
use streamwire_proto::step::delivered;

use super::Endpoint;
use super::collectives::mismatch;
use super::fail::Why;
use super::op::{Op, OpId, Role, Spot, Transfer, Visit};
use super::state::State;
use crate::address::Status;
use crate::buffer::area::{self, Area};
use crate::error::{Error, Result};
use crate::group::{Numbering, Traffic};
use crate::link::inbound::Inbound;
use crate::link::peer::Peer;

/// A message that is out of its ring.
pub(super) struct Message {
    pub envelope: Envelope,
    pub payload: Payload,
}

pub(super) enum Payload {
    /// The envelope says where it is.
    None,
    Inline(Vec<u8>),
    Wire(Arc<Inbound>),
}

impl Message {
    pub fn status(&self) -> Status {
        status_of(&self.envelope)
    }

    fn visit(&self, peer: &Peer) -> Option<Visit> {
        match (&self.payload, self.envelope.body) {
            (Payload::Wire(inbound), _) => Some(Visit::Wire(Arc::clone(inbound))),
            (_, Body::Offered(slot)) => Some(Visit::Shared(peer.memory.clone()?, slot)),
            _ => None,
        }
    }

    /// Where the bytes of an offered message are.
    pub fn window(&self, peer: &Peer) -> Result<Spot> {
        match (&self.payload, self.envelope.body) {
            (Payload::Wire(_), _) => Ok(Spot::Arriving),
            (_, Body::Offered(slot)) => {
                peer.shared().slot(slot).main.get().map_or(Ok(Spot::Unknown), |at| Spot::of(at, peer))
            }
            _ => Ok(Spot::Unknown),
        }
    }

    /// Whether all of it is still to be fetched over the network.
    pub fn could_land_on_device(&self) -> bool {
        matches!(&self.payload, Payload::Wire(inbound) if inbound.offered && inbound.is_untouched())
    }

    pub fn fetch_plan(&self, own: Memory, window: &Spot) -> Plan {
        Plan::fetch(own, self.envelope.len, Offer { memory: window.memory(), path: self.envelope.path })
    }
}

pub(super) fn status_of(envelope: &Envelope) -> Status {
    let Envelope { key, len, path, .. } = *envelope;
    Status { source: Some(key.source as usize), tag: key.tag, nbytes: len as usize, path }
}

impl Op {
    /// Tells a receive which message it has.
    fn meet(&mut self, envelope: &Envelope) {
        self.status = Some(self.group.status(status_of(envelope)));
        self.what.shown = self.group.rank(envelope.key.source);
        (self.what.peer, self.what.tag) = (Some(envelope.key.source), Some(envelope.key.tag));
    }
}

impl Endpoint {
    /// The sender of a message. It connected before it sent.
    pub(super) fn sender(&self, envelope: &Envelope) -> &Arc<Peer> {
        self.peer(envelope.key.source).expect("a sender is connected")
    }
}

impl State {
    /// Lets the sender send one more.
    pub fn count_received(&mut self, endpoint: &Endpoint, envelope: &Envelope) {
        let peer = endpoint.sender(envelope);
        if peer.memory.is_some() {
            return endpoint.shared.ring_from(peer.rank).count_received();
        }
        // A captured message has staged nothing.
        let staged = envelope.len > endpoint.policy.eager_limit && envelope.path != Path::Replayed;
        self.channel(peer.rank).ledger.receive(peer, if staged { envelope.len } else { 0 });
    }

    /// Whether [`Self::drain`] would find anything.
    pub fn has_mail(&self, endpoint: &Endpoint) -> bool {
        !self.arrivals.is_empty()
            || self.connected.iter().any(|peer| !endpoint.shared.ring_from(peer.rank).is_empty())
    }

    /// Matches every message that has arrived.
    pub fn drain(&mut self, endpoint: &Endpoint, board: &Locked<'_>) {
        self.remove_stale(board);
        for index in 0..self.connected.len() {
            let source = self.connected[index].rank;
            let ring = endpoint.shared.ring_from(source);
            // Bounded, because inline messages may keep coming. No other kind can, while the board is locked.
            for envelope in std::iter::from_fn(|| ring.front(source)).take(CELLS) {
                if let Some(id) = envelope.claim.filter(|id| self.lockout.stale.contains(id)) {
                    self.receive_stale(endpoint, id, envelope);
                    ring.pop();
                    continue;
                }
                match board.take(&envelope) {
                    Some(id) if self.receive_in_place(id, &envelope, |out| ring.read_front(out)) => {
                        self.unpost(id);
                        ring.count_received();
                        self.try_conclude(endpoint, id);
                    }
                    receive => {
                        let payload = self.hold_payload(&envelope, ring);
                        self.sort(endpoint, receive, Message { envelope, payload });
                    }
                }
                ring.pop();
            }
        }
        while let Some(message) = self.arrivals.pop_front() {
            self.sort(endpoint, board.take(&message.envelope), message);
        }
        self.forget_stale(endpoint);
    }

    /// Matches a message from the network at once if it can, so that the pieces which follow find their receive.
    pub fn take_from_network(
        &mut self,
        endpoint: &Endpoint,
        envelope: Envelope,
        inbound: Option<Arc<Inbound>>,
        bytes: &[u8],
    ) {
        let board = (self.arrivals.is_empty() && self.lockout.stale.is_empty())
            .then(|| endpoint.shared.control().board.try_lock(endpoint.rank))
            .flatten();
        let receive = board.as_ref().and_then(|board| board.take(&envelope));
        if let Some(id) =
            receive.filter(|&id| self.receive_in_place(id, &envelope, |out| out.copy_from_slice(bytes)))
        {
            self.unpost(id);
            self.count_received(endpoint, &envelope);
            self.try_conclude(endpoint, id);
            return;
        }
        let payload = match inbound {
            Some(inbound) => Payload::Wire(inbound),
            None if envelope.body == Body::Inline => {
                let mut copy = self.spare_payloads.pop().unwrap_or_default();
                bytes.clone_into(&mut copy);
                Payload::Inline(copy)
            }
            None => Payload::None,
        };
        match board {
            Some(_) => self.sort(endpoint, receive, Message { envelope, payload }),
            None => self.arrivals.push_back(Message { envelope, payload }),
        }
    }

    /// The shortest way for an inline message: `fill` puts it in the buffer of a receive that is ready for it.
    fn receive_in_place(&mut self, id: OpId, envelope: &Envelope, fill: impl FnOnce(&mut [u8])) -> bool {
        let op = self.op(id);
        let fits = envelope.body == Body::Inline && envelope.len <= op.bytes.len as u64;
        let fits = fits && (envelope.len == op.bytes.len as u64 || op.what.label().is_none());
        if !(fits && op.transfer.is_none() && !op.doomed && op.is_reached() && op.spoiler().is_none()) {
            return false;
        }
        // SAFETY: a receive without a transfer is into host memory, which it has leased or borrowed, and whatever
        // was to use that memory before it is done.
        unsafe {
            if op.bytes.shape.is_none() {
                fill(std::slice::from_raw_parts_mut(op.bytes.address as *mut u8, envelope.len as usize));
            } else {
                let mut packed = vec![0; envelope.len as usize];
                fill(&mut packed);
                area::copy(Area::plain(packed.as_ptr() as usize), op.bytes.area(), 0..envelope.len);
            }
        }
        op.meet(envelope);
        self.trace_match(id);
        true
    }

    fn hold_payload(&mut self, envelope: &Envelope, ring: &Ring) -> Payload {
        if envelope.body != Body::Inline {
            return Payload::None;
        }
        let mut bytes = self.spare_payloads.pop().unwrap_or_default();
        bytes.resize(envelope.len as usize, 0);
        ring.read_front(&mut bytes);
        Payload::Inline(bytes)
    }

    fn sort(&mut self, endpoint: &Endpoint, receive: Option<OpId>, message: Message) {
        match receive {
            Some(id) => {
                self.unpost(id);
                self.accept(endpoint, id, message);
            }
            None if self.closing => self.turn_away(endpoint, &message, Some(Why::Closed)),
            None if Traffic::Collective.is_in(message.envelope.key.context) => {
                self.hold_for_collective(endpoint, message)
            }
            None => self.unexpected.push(message.envelope.key, message),
        }
    }

    /// Notes that a receive is off the board.
    pub fn unpost(&mut self, id: OpId) {
        let op = self.op(id);
        op.posted = false;
        self.prompt_receives -= usize::from(op.needs_prompt_delivery());
        self.posted_receives -= 1;
        self.collectives.unpost(&self.ops[id as usize].what);
    }

    /// Drops a message unread. Its send fails if there is a reason `why`, and otherwise completes.
    pub fn turn_away(&mut self, endpoint: &Endpoint, message: &Message, why: Option<Why>) {
        let peer = endpoint.sender(&message.envelope);
        if let Body::Captured(request) = message.envelope.body {
            return endpoint.turn_capture_away(peer, request);
        }
        if let Payload::Wire(inbound) = &message.payload {
            // Its sender owes its receiver nothing, and the pieces are dropped as they come.
            return inbound.slot.close(Why::Closed.at(endpoint.rank));
        }
        let Some(visit @ Visit::Shared(..)) = message.visit(peer) else { return };
        let (slot, control) = (visit.slot(), peer.shared().control());
        match why {
            // A staged send owes its receiver nothing.
            Some(why) if message.envelope.path == Path::Direct => slot.close(why.at(endpoint.rank)),
            _ => slot.done.raise(UP),
        }
        slot.leave();
        if slot.cause().is_some() { control.alert() } else { control.ring(Some(Urgency::Routine)) }
    }

    /// Gives a matched receive its message. One that has come second already has the kit for it.
    pub fn accept(&mut self, endpoint: &Endpoint, id: OpId, mut message: Message) {
        let envelope = message.envelope;
        self.count_received(endpoint, &envelope);
        if let Payload::Inline(bytes) = &mut message.payload
            && self.receive_in_place(id, &envelope, |out| out.copy_from_slice(bytes))
        {
            self.spare_payloads.push(std::mem::take(bytes));
            self.try_conclude(endpoint, id);
            return;
        }
        self.take_in(endpoint, id, message);
        self.trace_match(id);
        self.doom_if_hopeless(endpoint, id);
        // Its GPU may have been quicker than this envelope.
        self.try_conclude(endpoint, id);
    }

    /// Plans a receive for its message, or dooms it.
    fn take_in(&mut self, endpoint: &Endpoint, id: OpId, message: Message) {
        let (envelope, peer, op) = (message.envelope, endpoint.sender(&message.envelope), self.op(id));
        op.meet(&envelope);
        if op.bytes.location.memory() == Memory::Device {
            peer.sends_by_cpu.store(envelope.body == Body::Inline, Ordering::Relaxed);
        }
        if let Some(transfer) = op.transfer.as_mut().filter(|_| envelope.body == Body::Pushed) {
            transfer.welcome(peer);
        }

        let (len, capacity) = (envelope.len, op.bytes.len as u64);
        if envelope.body == Body::Failed {
            return self.doom_for_cause(id, Why::Behind.at(peer.rank));
        }
        if let Body::Captured(request) = envelope.body {
            return self.doom(id, endpoint.refuse_capture(peer, request), None);
        }
        if op.what.label().is_some() && len != capacity {
            self.turn_away(endpoint, &message, Some(Why::Mismatch));
            return self.doom(id, mismatch(peer.rank, false), None);
        }
        if len > capacity {
            self.turn_away(endpoint, &message, None);
            return self.doom(id, Error::truncated(len, capacity), None);
        }
        match message.window(peer) {
            Ok(window) => self.plan_receive(endpoint, id, message, window),
            Err(error) => {
                self.turn_away(endpoint, &message, Some(Why::Error));
                self.doom(id, error, None);
            }
        }
    }

    fn plan_receive(&mut self, endpoint: &Endpoint, id: OpId, message: Message, window: Spot) {
        let (len, peer) = (message.envelope.len, endpoint.sender(&message.envelope));
        let mut transfer = self.op(id).transfer.take().unwrap_or_else(|| self.blank_transfer());
        let memory = self.op(id).bytes.location.memory();
        if let Some(visit) = message.visit(peer) {
            if transfer.role == Role::Expect {
                transfer.clear_landing(endpoint, len);
                let on_device = transfer.kit.device.is_some() && message.could_land_on_device();
                let target = if on_device { Target::DeviceLanding } else { Target::HostLanding };
                transfer.lands_on_device = on_device;
                transfer.plan.cpu =
                    Plan::forward(len, target, transfer.kit.host.as_ref().map_or(0, |block| block.len));
            } else {
                (transfer.role, transfer.direct) = (Role::Fetch, message.envelope.path == Path::Direct);
                transfer.plan = message.fetch_plan(memory, &window);
                transfer.lands_on_device = transfer.kit.device.is_some();
                let path = route::through(message.envelope.path, memory, window.memory());
                self.op(id).status.iter_mut().for_each(|status| status.path = path);
            }
            (transfer.visit, transfer.peer, transfer.window) = (Some(visit), Some(Arc::clone(peer)), window);
            transfer.enter_for_good(endpoint);
        } else if let Payload::Inline(bytes) = message.payload {
            if transfer.role == Role::Expect {
                transfer.land(endpoint, &bytes);
            } else {
                (transfer.plan, transfer.window) =
                    (Plan::unpack(len), Spot::Here(bytes.as_ptr() as usize, Memory::Pageable));
            }
            transfer.payload = Some(bytes);
        }
        let has_cpu_steps = transfer.has_cpu_steps();
        self.op(id).transfer = Some(transfer);
        if has_cpu_steps {
            self.op(id).aim();
            self.set_going(id);
        }
    }
}

impl Transfer {
    /// For a receive with windows of its own, to which `sender` has come.
    pub fn welcome(&mut self, sender: &Arc<Peer>) {
        let device = self.kit.device.as_ref().map(|block| &block.memory.export);
        self.kit.export.iter().chain(device).for_each(|export| export.lend(sender));
        self.peer = Some(Arc::clone(sender));
    }

    pub fn clear_landing(&self, endpoint: &Endpoint, len: u64) {
        if let (Some(slot), Some(landing)) = (self.own_slot(&endpoint.shared), &self.kit.host) {
            // SAFETY: the landing is this receive's, and its GPU reads none of it before `done` is raised.
            unsafe { super::send::clear_tail(slot, landing.address(), len, landing.len) };
        }
    }

    /// Puts an inline message in the host landing.
    fn land(&self, endpoint: &Endpoint, bytes: &[u8]) {
        let (Some(slot), Some(landing)) = (self.own_slot(&endpoint.shared), &self.kit.host) else { return };
        assert!(bytes.len() as u64 <= landing.len);
        // SAFETY: the landing is this receive's and long enough, and its GPU reads none of it before `done`.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), landing.address() as *mut u8, bytes.len()) };
        self.clear_landing(endpoint, bytes.len() as u64);
        slot.done.raise(delivered(Target::HostLanding, bytes.len() as u64));
    }
}
