//! Short host messages that are ready when their call is made, sent and received without an operation. Each way gives
//! way to the ordinary path as soon as anything is out of the ordinary.

use streamwire_proto::bell::Urgency;
use streamwire_proto::board::Receiver;
use streamwire_proto::key::{Key, Pattern};
use streamwire_proto::ring::{Body, Envelope, Ring};
use streamwire_proto::route::{Local, Memory, Path};
use streamwire_proto::slot::UP;

use super::Endpoint;
use super::cpu::SHORT;
use super::inbox::{Payload, status_of};
use super::op::Spot;
use super::state::{Lingering, State};
use super::stock::Needs;
use crate::address::Status;
use crate::buffer::argument::Argument;
use crate::buffer::uses::{Dependencies, Lease, User};
use crate::idle;
use crate::link::peer::{Fate, Peer};

/// How often a sender tries for a board that its receiver may hold for a moment.
const TRIES: usize = 100;

/// Contiguous host memory that the calling thread may use at once.
struct AtHand {
    address: usize,
    local: Local,
    _lease: Option<Lease>,
}

impl AtHand {
    #[inline]
    fn of(argument: &Argument<'_>, writes: bool) -> Option<Self> {
        let at = |address, len: usize, memory, _lease| {
            Some(Self { address, local: Local { memory, len: len as u64, lendable: Ok(()) }, _lease })
        };
        let view = match argument {
            Argument::Borrowed { address, len, .. } => return at(*address, *len, Memory::Pageable, None),
            Argument::Buffer(view) => view,
            _ => return None,
        };
        let (range, memory, mut behind) =
            (&view.footprint.range, view.storage.location.memory(), Dependencies::new());
        if memory == Memory::Device || view.footprint.shape.is_some() || range.len() as u64 > SHORT {
            return None;
        }
        view.allow(writes).ok()?;
        let claim =
            Lease::claim(view.storage, view.footprint.clone(), (writes, User::Copy), None, &mut behind);
        let (lease, _) = claim.ok().filter(|_| behind.is_empty())?;
        at(view.storage.address + range.start, range.len(), memory, Some(lease))
    }
}

impl State {
    fn is_calm(&mut self, peer: &Peer) -> bool {
        self.refusal.is_none()
            && self.unreported.is_empty()
            && self.tracer.get().is_none()
            && self.channel(peer.rank).fate == Fate::Alive
    }

    fn may_have(&self, pattern: Pattern, ring: &Ring) -> bool {
        self.posted_receives == 0 && !ring.is_empty() || self.unexpected.find(pattern).is_some()
    }

    /// Stages all of a message before it announces it, if it is short and is to be staged. Returns its path.
    pub fn stage_whole(
        &mut self,
        endpoint: &Endpoint,
        peer: &Peer,
        key: Key,
        local: Local,
        bytes: &[u8],
    ) -> Option<Path> {
        let memory =
            peer.memory.as_ref().filter(|_| local.len <= SHORT && !self.channel(peer.rank).expects)?;
        let path =
            endpoint.policy.offer(peer.reach, self.as_first(endpoint, local, peer.same_process), false).path;
        if path == Path::Direct {
            return None;
        }
        self.room(endpoint, peer, endpoint.config.unreceived_limit).ok()?;
        let needs = Needs { slot: true, host: Some(local.len), device: None };
        let kit = self.stock.take(needs, &endpoint.config, &endpoint.shared).ok()?;
        let (Some(index), Some(block)) = (kit.slot, &kit.host) else {
            unreachable!("a kit has what it needs")
        };
        // SAFETY: the block is as long as the message, and no peer knows of it yet.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), block.address() as *mut u8, bytes.len()) };
        let slot = endpoint.shared.slot(index);
        slot.main.set(block.window());
        slot.give();
        slot.ready.raise(UP);

        let (ring, control) = (memory.ring_from(endpoint.rank), memory.control());
        let producer = &mut self.channel(peer.rank).producer;
        let announce = || {
            let board = (0..TRIES).find_map(|_| control.board.try_lock(endpoint.rank))?;
            let claim = match board.look_ahead(ring, producer, key) {
                Some((_, Receiver::Expects(_))) => return None,
                found => found.map(|(entry, _)| entry).inspect(|&entry| board.claim(entry)),
            };
            producer.push(
                ring,
                &Envelope { key, len: local.len, body: Body::Offered(index), path, claim },
                &[],
            );
            Some(claim.is_some())
        };
        let Some(is_matched) = { announce }() else {
            self.channel(peer.rank).expects = true;
            self.stock.give_back(kit);
            return None;
        };
        // Only a message past the eager limit holds a share of `staging_limit` until it is fetched.
        let urgency =
            if local.len > endpoint.policy.eager_limit { Urgency::Urgent } else { Urgency::Routine };
        control.ring(is_matched.then_some(urgency));
        self.linger(endpoint, peer.rank, Lingering { kit, ready: false, done: false });
        Some(path)
    }
}

impl Peer {
    /// Fills `out` with a message of this peer's that is all in its staging, and says whether it is.
    fn fetch_whole(&self, envelope: &Envelope, out: &mut [u8]) -> bool {
        let (Body::Offered(index), Path::Staged(_), ..=SHORT) = (envelope.body, envelope.path, envelope.len)
        else {
            return false;
        };
        let slot = self.shared().slot(index);
        let Some(Ok(Spot::Mapped(address, _segment))) = slot.main.get().map(|window| Spot::of(window, self))
        else {
            return false;
        };
        if !(slot.ready.admits(UP) && (slot.is_taken() || slot.take())) {
            return false;
        }
        // SAFETY: the window is mapped, has the whole message, and stays as it is until the slot is left.
        unsafe { std::ptr::copy_nonoverlapping(address as *const u8, out.as_mut_ptr(), out.len()) };
        slot.leave();
        true
    }
}

impl Endpoint {
    /// The peer, if it is connected and shares memory.
    pub(super) fn neighbour(&self, rank: usize) -> Option<&Peer> {
        self.peer(rank.try_into().ok()?).map(|peer| &**peer).filter(|peer| peer.memory.is_some())
    }

    /// Returns its status if the message is sent.
    pub fn send_at_once(&self, context: u32, rank: u32, tag: u32, data: &Argument<'_>) -> Option<Status> {
        let (peer, data) = (self.peer(rank)?, AtHand::of(data, false)?);
        let (key, len) = (Key { context, source: self.rank, tag }, data.local.len);
        // SAFETY: these bytes are borrowed or leased, and their elements have no padding.
        let bytes = unsafe { std::slice::from_raw_parts(data.address as *const u8, len as usize) };
        let status = |path| Status { source: Some(self.rank as usize), tag, nbytes: bytes.len(), path };
        if peer.memory.is_none() {
            return self.transmit_at_once(peer, key, bytes).then(|| status(peer.staged()));
        }
        if len > SHORT {
            return None;
        }
        let mut state = self.state.lock();
        let path = if !state.is_calm(peer) {
            None
        } else if self.policy.inlines(peer.reach, len) {
            state.send_inline(self, peer, key, Some(bytes)).ok().map(|()| Path::Inline)
        } else {
            state.stage_whole(self, peer, key, data.local, bytes)
        };
        path.inspect(|&path| state.count(peer.rank, true, path, len)).map(status)
    }

    fn transmit_at_once(&self, peer: &Peer, key: Key, bytes: &[u8]) -> bool {
        let mut state = self.state.lock();
        let has_room = state.is_calm(peer) && state.room(self, peer, self.config.unreceived_limit).is_ok();
        let Some(share) = state.stock.admit(bytes.len() as u64, &self.config).ok().filter(|_| has_room)
        else {
            return false;
        };
        let Some(send) = peer.network().take_turn(bytes.len()) else { return false };
        let frame = state.announce_whole(peer, key, share, false);
        state.count(peer.rank, true, peer.staged(), bytes.len() as u64);
        drop(state);
        send(peer.rank, frame, bytes);
        true
    }

    /// Takes a short message that is all here or, if the call `waits`, comes within moments. The receive is not
    /// posted meanwhile.
    pub fn receive_at_once(
        &self,
        context: u32,
        rank: usize,
        tag: Option<u32>,
        into: &Argument<'_>,
        waits: bool,
    ) -> Option<Status> {
        let peer = self.neighbour(rank)?;
        let (ring, pattern) =
            (self.shared.ring_from(peer.rank), Pattern { context, source: Some(peer.rank), tag });
        // A lease among many costs more than this look.
        if !waits && !self.state.lock().may_have(pattern, ring) {
            return None;
        }
        let into = AtHand::of(into, true)?;
        let take = |envelope: &Envelope, inline: &dyn Fn(&mut [u8])| {
            let len = Some(envelope.len as usize).filter(|_| envelope.len <= into.local.len)?;
            // SAFETY: at least this many bytes are mutably borrowed or leased, and their elements may hold any bits.
            let out = unsafe { std::slice::from_raw_parts_mut(into.address as *mut u8, len) };
            match envelope.body {
                Body::Inline => inline(out),
                _ => peer.fetch_whole(envelope, out).then_some(())?,
            }
            ring.count_received();
            Some(status_of(envelope))
        };
        for last_look in [!waits, true] {
            let mut state = self.state.lock();
            if !state.is_calm(peer) {
                break;
            }
            let status = if let Some((position, message)) = state.unexpected.find(pattern) {
                let held = if let Payload::Inline(bytes) = &message.payload { &bytes[..] } else { &[] };
                let status = take(&message.envelope, &|out| out.copy_from_slice(held))?;
                if let Payload::Inline(bytes) = state.unexpected.remove(position).payload {
                    state.spare_payloads.push(bytes);
                }
                status
            } else if state.posted_receives > 0 || !state.lockout.stale.is_empty() {
                break;
            } else if let Some(envelope) = ring.front(peer.rank) {
                // With the board empty no receive comes before this one and no sender claims, so it needs no lock.
                let envelope = Some(envelope).filter(|envelope| pattern.accepts(envelope.key))?;
                take(&envelope, &|out| ring.read_front(out)).inspect(|_| ring.pop())?
            } else {
                drop(state);
                if last_look || !idle::spin_briefly(|| !ring.is_empty()) {
                    break;
                }
                continue;
            };
            state.count(peer.rank, false, status.path, status.nbytes as u64);
            return Some(status);
        }
        None
    }
}
