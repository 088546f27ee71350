//! Blocking calls on short host messages, done without an operation. Each gives way to the ordinary path as soon as
//! anything is out of the ordinary.

use streamwire_proto::key::{Key, Pattern};
use streamwire_proto::ring::{Body, Envelope};
use streamwire_proto::route::Path;

use super::Endpoint;
use super::inbox::{Payload, status_of};
use super::state::State;
use crate::address::Status;
use crate::idle;
use crate::link::peer::{Fate, Peer};

impl State {
    fn is_calm(&mut self, peer: &Peer) -> bool {
        self.refusal.is_none()
            && self.unreported.is_empty()
            && self.tracer.is_none()
            && self.channel(peer.rank).fate == Fate::Alive
    }
}

impl Endpoint {
    /// The peer, if it is connected and shares memory.
    pub(super) fn neighbour(&self, rank: usize) -> Option<&Peer> {
        self.peer(rank.try_into().ok()?).map(|peer| &**peer).filter(|peer| peer.memory.is_some())
    }

    /// Says whether the message is sent.
    pub fn send_at_once(&self, context: u32, rank: usize, tag: u32, bytes: &[u8]) -> bool {
        let Some(peer) = rank.try_into().ok().and_then(|rank| self.peer(rank)) else { return false };
        let (key, len) = (Key { context, source: self.rank, tag }, bytes.len() as u64);
        if peer.memory.is_none() {
            return self.transmit_at_once(peer, key, bytes);
        }
        if !self.policy.inlines(peer.reach, len) {
            return false;
        }
        let mut state = self.state.lock();
        let is_sent = state.is_calm(peer) && state.send_inline(self, peer, key, Some(bytes)).is_ok();
        if is_sent {
            state.count(peer.rank, true, Path::Inline, len);
        }
        is_sent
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

    /// Takes an inline message that is here or comes within moments. The receive is not posted meanwhile.
    ///
    /// # Safety
    /// `address` is valid for writing `capacity` bytes.
    pub unsafe fn receive_at_once(
        &self,
        context: u32,
        rank: usize,
        tag: Option<u32>,
        address: usize,
        capacity: usize,
    ) -> Option<Status> {
        let peer = self.neighbour(rank)?;
        let (ring, pattern) =
            (self.shared.ring_from(peer.rank), Pattern { context, source: Some(peer.rank), tag });
        let out = |envelope: &Envelope| {
            let fits = envelope.body == Body::Inline && envelope.len <= capacity as u64;
            // SAFETY: the caller vouches for at least this many bytes.
            fits.then(|| unsafe { std::slice::from_raw_parts_mut(address as *mut u8, envelope.len as usize) })
        };
        for last_look in [false, true] {
            let mut state = self.state.lock();
            if !state.is_calm(peer) {
                break;
            }
            if let Some((position, message)) = state.unexpected.find(pattern) {
                let (out, status) = (out(&message.envelope)?, message.status());
                if let Payload::Inline(bytes) = state.unexpected.remove(position).payload {
                    out.copy_from_slice(&bytes);
                    state.spare_payloads.push(bytes);
                }
                ring.count_received();
                state.count(peer.rank, false, Path::Inline, status.nbytes as u64);
                return Some(status);
            }
            // With the board empty no receive comes before this one and no sender claims, so it needs no lock.
            if state.posted_receives > 0 {
                break;
            }
            if let Some(envelope) = ring.front(peer.rank) {
                ring.read_front(out(&envelope).filter(|_| pattern.accepts(envelope.key))?);
                ring.pop();
                ring.count_received();
                state.count(peer.rank, false, Path::Inline, envelope.len);
                return Some(status_of(&envelope));
            }
            drop(state);
            if last_look || !idle::spin_briefly(|| !ring.is_empty()) {
                break;
            }
        }
        None
    }
}
