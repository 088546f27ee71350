//! Matches a send, and announces it to its receiver.

use std::sync::Arc;

use streamwire_proto::bell::Urgency;
use streamwire_proto::board::Receiver;
use streamwire_proto::key::Key;
use streamwire_proto::plan::Plan;
use streamwire_proto::ring::{Body, Envelope, Full};
use streamwire_proto::route::{Landings, Local, Memory, Path, Reason, Target};
use streamwire_proto::schedule::Order;
use streamwire_proto::slot::{Slot, Terms, Window};

use super::Endpoint;
use super::call::Posted;
use super::entry::Entry;
use super::op::{Role, Spot, Transfer, Visit};
use super::state::State;
use super::stock::{Limit, Needs, Stall};
use crate::address::Status;
use crate::link::peer::{Fate, Peer};
use crate::link::prefetch::prefetch;

/// A peer that has been sent this many messages is likely to get a whole ring's worth.
const REGULAR_FROM: u64 = 8;

/// Zeroes what a message of `len` leaves of a host landing, if the receiver is going to copy all of it.
///
/// # Safety
/// `landing` is the address of the slot's host landing, of length `capacity`, and `done` is not raised yet.
pub(super) unsafe fn clear_tail(slot: &Slot, landing: usize, len: u64, capacity: u64) {
    if slot.terms().copies_whole_landing {
        // SAFETY: the range is within the landing, which nothing reads yet.
        unsafe { std::ptr::write_bytes((landing + len as usize) as *mut u8, 0, (capacity - len) as usize) };
    }
}

/// A send that is matched, or known to have come first.
struct Routed {
    transfer: Option<Box<Transfer>>,
    body: Body,
    path: Path,
    urgency: Option<Urgency>,
}

impl State {
    pub fn room(&mut self, endpoint: &Endpoint, peer: &Peer, limit: u64) -> Result<(), Stall> {
        if self.has_untold && !self.tell_untold(endpoint, peer) {
            return Err(Stall::Peer);
        }
        let channel = self.channel(peer.rank);
        let room = match &peer.memory {
            Some(memory) => {
                if channel.producer.pushed() == REGULAR_FROM {
                    memory.populate_ring_from(endpoint.rank);
                }
                channel.producer.room(memory.ring_from(endpoint.rank), limit)
            }
            None if channel.ledger.sent.count - channel.ledger.settled.count < limit => Ok(()),
            None => Err(Full::Unreceived),
        };
        room.map_err(|full| if full == Full::Cells { Stall::Peer } else { Stall::Limit(Limit::Unreceived) })
    }

    /// With no `bytes`, announces a message that has failed, which no limit holds back.
    pub fn send_inline(
        &mut self,
        endpoint: &Endpoint,
        peer: &Peer,
        key: Key,
        bytes: Option<&[u8]>,
    ) -> Result<(), Stall> {
        self.room(endpoint, peer, bytes.map_or(u64::MAX, |_| endpoint.config.unreceived_limit))?;
        if peer.memory.is_none() {
            peer.send(self.announce_whole(peer, key, 0, bytes.is_none()), bytes.unwrap_or_default());
            return Ok(());
        }
        let (body, bytes) = bytes.map_or((Body::Failed, &[][..]), |bytes| (Body::Inline, bytes));
        let envelope = Envelope { key, len: bytes.len() as u64, body, path: Path::Inline, claim: None };
        self.channel(peer.rank).producer.push(peer.shared().ring_from(endpoint.rank), &envelope, bytes);
        peer.shared().control().ring(Some(Urgency::Routine));
        Ok(())
    }

    /// Tells a peer of as many failed messages as its ring has room for. Says whether that is all.
    pub fn tell_untold(&mut self, endpoint: &Endpoint, peer: &Peer) -> bool {
        let mut untold = std::mem::take(&mut self.channel(peer.rank).untold);
        let told =
            untold.iter().take_while(|&&key| self.try_send_failure(endpoint, peer, key).is_ok()).count();
        untold.drain(..told);
        let is_all = untold.is_empty();
        self.channel(peer.rank).untold = untold;
        self.has_untold |= !is_all;
        is_all
    }

    /// Sends word that a message will not come, so that its receive fails instead of waiting.
    fn try_send_failure(&mut self, endpoint: &Endpoint, peer: &Peer, key: Key) -> Result<(), Stall> {
        if self.channel(peer.rank).fate.is_gone() || self.closing {
            return Ok(());
        }
        self.send_inline(endpoint, peer, key, None)?;
        self.tracer.get().inspect(|tracer| tracer.note_failed_send(peer.rank, key));
        Ok(())
    }

    /// Changes nothing if it stalls.
    pub fn try_send(
        &mut self,
        endpoint: &Endpoint,
        entry: &mut Entry<'_>,
        rank: u32,
    ) -> Result<Posted, Stall> {
        let fate = self.channel(rank).fate;
        let Some(peer) = endpoint.peer(rank).filter(|_| !fate.is_gone()) else {
            return Err(self.loss(rank).into());
        };
        let (key, local) = (entry.key(endpoint), entry.local());
        let status = |path| Status {
            source: Some(endpoint.rank as usize),
            tag: key.tag,
            nbytes: local.len as usize,
            path,
        };

        let at_hand =
            entry.form.order == Order::Host && local.memory != Memory::Device && entry.behind.is_empty();
        if at_hand && fate == Fate::Alive && endpoint.sends_whole(peer, local.len) {
            // SAFETY: it is host memory, leased or borrowed, with no earlier use to wait for.
            let bytes = unsafe {
                match entry.bytes.shape {
                    None => std::slice::from_raw_parts(entry.bytes.address as *const u8, entry.bytes.len),
                    Some(_) => &entry.bytes.area().gather(0..local.len),
                }
            };
            let path = if peer.memory.is_some() { Path::Inline } else { peer.staged() };
            self.send_inline(endpoint, peer, key, Some(bytes))?;
            return Ok(self.note_sent(entry, status(path)));
        }
        if at_hand && fate == Fate::Alive && entry.bytes.shape.is_none() {
            // SAFETY: as above.
            let bytes =
                unsafe { std::slice::from_raw_parts(entry.bytes.address as *const u8, entry.bytes.len) };
            if let Some(path) = self.stage_whole(endpoint, peer, key, local, bytes) {
                return Ok(self.note_sent(entry, status(path)));
            }
        }
        self.room(endpoint, peer, endpoint.config.unreceived_limit)?;
        let Some(memory) = &peer.memory else {
            let transfer = self.transmit(endpoint, entry, peer)?;
            return Ok(self.enter(endpoint, entry, Some(transfer), Some(status(peer.staged()))));
        };

        let (ring, control) = (memory.ring_from(endpoint.rank), memory.control());
        let board = control.board.try_lock(endpoint.rank).ok_or(Stall::Peer)?;
        let found = board.look_ahead(ring, &mut self.channel(rank).producer, key);
        self.channel(rank).expects = matches!(found, Some((_, Receiver::Expects(_))));
        let Routed { transfer, body, path, urgency } = match found.map(|(_, receiver)| receiver) {
            Some(Receiver::Expects(slot)) => self.push(endpoint, entry, peer, slot)?,
            Some(Receiver::Fetches { attended }) => self.offer(endpoint, entry, peer, Some(attended))?,
            None if fate == Fate::Closing => return Err(self.loss(rank).into()),
            None => self.offer(endpoint, entry, peer, None)?,
        };
        let claim = found.map(|(index, _)| index).inspect(|&index| board.claim(index));
        self.channel(rank).producer.push(ring, &Envelope { key, len: local.len, body, path, claim }, &[]);
        drop(board);
        control.ring(urgency);

        let Some(transfer) = transfer else { return Ok(self.note_sent(entry, status(path))) };
        if let (Some(visit), Spot::Mapped(landing, _)) = (&transfer.visit, &transfer.window) {
            let capacity = visit.slot().third.get().map_or(0, |window| window.len);
            // SAFETY: a push to host memory goes to the host landing, and none of its steps has run.
            unsafe { clear_tail(visit.slot(), *landing, local.len, capacity) };
        }
        transfer.enter_for_good(endpoint);
        Ok(self.enter(endpoint, entry, Some(transfer), Some(status(path))))
    }

    /// The buffer of an end that opens a window.
    pub fn as_first(&self, endpoint: &Endpoint, local: Local, same_process: bool) -> Local {
        if self.stock.can_spare(local.len, &endpoint.config) {
            endpoint.policy.preferred(local, same_process)
        } else {
            local
        }
    }

    /// `attended` is known if the receive came first.
    fn offer(
        &mut self,
        endpoint: &Endpoint,
        entry: &Entry<'_>,
        peer: &Arc<Peer>,
        attended: Option<bool>,
    ) -> Result<Routed, Stall> {
        let stuck = entry.alone && entry.form.blocking && peer.rank == endpoint.rank && attended.is_none();
        let local = self.as_first(endpoint, entry.local(), peer.same_process);
        let local = Local { lendable: if stuck { Err(Reason::ToSelf) } else { local.lendable }, ..local };
        let offer = endpoint.policy.offer(peer.reach, local, attended.is_some());
        let direct = offer.path == Path::Direct;
        let staging = |memory| Some(local.len).filter(|_| !direct && offer.memory == memory);
        let needs = Needs { slot: true, host: staging(Memory::Shared), device: staging(Memory::Device) };

        let mut transfer = self.equip(endpoint, needs)?;
        (transfer.role, transfer.direct, transfer.peer) = (Role::Offer, direct, Some(Arc::clone(peer)));
        transfer.plan = Plan::offer(local.memory, local.len, offer);
        let window: Window = if let Some(block) = &transfer.kit.host {
            transfer.window = Spot::Here(block.address(), Memory::Shared);
            block.window()
        } else if let Some(block) = &transfer.kit.device {
            transfer.window = Spot::Here(block.address() as usize, Memory::Device);
            block.memory.export.lend(peer);
            block.window()
        } else {
            transfer.kit.export = entry.export.clone().inspect(|export| export.lend(peer));
            entry.window()
        };
        let index = transfer.kit.slot.unwrap_or_default();
        let slot = endpoint.shared.slot(index);
        slot.main.set(window);
        attended.inspect(|_| slot.give());
        let mirrors_ready =
            offer.memory == Memory::Device && endpoint.mirrors_ready(entry.form, Some(peer), direct);
        slot.set_terms(Terms { mirrors_ready, has_walk: entry.show_walk(slot, direct), ..Terms::default() });

        let long = local.len > endpoint.policy.eager_limit;
        let urgency =
            attended.map(|attended| if long && !attended { Urgency::Urgent } else { Urgency::Routine });
        Ok(Routed { transfer: Some(transfer), body: Body::Offered(index), path: offer.path, urgency })
    }

    fn push(
        &mut self,
        endpoint: &Endpoint,
        entry: &Entry<'_>,
        peer: &Arc<Peer>,
        index: u32,
    ) -> Result<Routed, Stall> {
        let (slot, local) = (peer.shared().slot(index), entry.local());
        prefetch::<false, _>(slot);
        let windows = [&slot.main, &slot.second, &slot.third].map(|cell| cell.get());
        let lens = windows.map(|window| window.map(|window| window.len));
        let landings = Landings {
            path: Path::from_code(slot.terms().path),
            device: lens[1],
            host: lens[2].unwrap_or(0),
        };
        let (target, path) = endpoint.policy.target(local, landings);
        let Some(window) = windows[target as usize].filter(|window| local.len <= window.len) else {
            // The receiver sees from the envelope that the message is too long.
            slot.leave();
            return Ok(Routed { transfer: None, body: Body::Pushed, path, urgency: Some(Urgency::Urgent) });
        };

        let (plan, spot) = (Plan::push(local.memory, local.len, target, window.len), Spot::of(window, peer)?);
        let mut transfer = self.equip(endpoint, entry.needs(&plan, local.len))?;
        (transfer.role, transfer.direct, transfer.peer) =
            (Role::Push, target == Target::Buffer, Some(Arc::clone(peer)));
        (transfer.plan, transfer.window) = (plan, spot);
        transfer.visit = peer.memory.clone().map(|memory| Visit::Shared(memory, index));
        Ok(Routed { transfer: Some(transfer), body: Body::Pushed, path, urgency: None })
    }
}
