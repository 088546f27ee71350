//! Messages to and from ranks that the network reaches.
//!
//! A short message from host memory that is ready is one frame. Any other is an envelope, sent when its call is
//! made, and then pieces. The sender holds a share of its limits until it learns that the message has met its receive:
//! from the next envelope that comes back, or by asking once it is at a limit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use streamwire_proto::bell::Urgency;
use streamwire_proto::key::Key;
use streamwire_proto::plan::Plan;
use streamwire_proto::ring::{Body, Envelope};
use streamwire_proto::route::{Local, Memory, Path};

use super::Endpoint;
use super::cpu::SHORT;
use super::entry::Entry;
use super::fail::Why;
use super::op::{Role, Transfer};
use super::state::State;
use super::stock::Stall;
use crate::error::{Error, ErrorKind};
use crate::failure::Failure;
use crate::link::frame::Frame;
use crate::link::inbound::{Inbound, Place, Refusal};
use crate::link::network::{Berth, Contact, Ending, Landing, Loan, Recipient};
use crate::link::peer::{Fate, Peer};
use crate::link::shared::Shared;

/// A number of messages, and their share of `staging_limit`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Tally {
    pub count: u64,
    pub bytes: u64,
}

/// The messages between this rank and one other. Each tally is of all since the job began.
#[derive(Default)]
pub(super) struct Ledger {
    pub sent: Tally,
    /// Those of them that are known to have met their receives.
    pub settled: Tally,
    has_asked: bool,
    /// It has answered [`Frame::Confirm`].
    pub is_confirmed: bool,

    /// How many have come, which also numbers them.
    heard: u64,
    received: Tally,
    /// How much of that the other rank has been told, and whether it waits for more.
    told: Tally,
    is_asked: bool,
    pub arriving: BTreeMap<u64, Arc<Inbound>>,
}

impl Ledger {
    /// Counts a message that is being announced, and returns what its frame tells of those received.
    pub fn announce(&mut self, share: u64) -> Tally {
        (self.sent.count, self.sent.bytes) = (self.sent.count + 1, self.sent.bytes + share);
        self.tell()
    }

    fn tell(&mut self) -> Tally {
        self.is_asked &= self.told == self.received;
        self.told = self.received;
        self.told
    }

    /// Counts a message that has met its receive.
    pub fn receive(&mut self, peer: &Peer, share: u64) {
        (self.received.count, self.received.bytes) = (self.received.count + 1, self.received.bytes + share);
        self.answer(peer);
    }

    fn answer(&mut self, peer: &Peer) {
        if self.is_asked && self.told != self.received {
            let Tally { count, bytes } = self.tell();
            peer.tell(Frame::Received { count, bytes });
        }
    }

    /// Asks to hear as soon as more messages have met their receives.
    pub fn ask(&mut self, peer: &Peer) {
        if self.sent != self.settled && !std::mem::replace(&mut self.has_asked, true) {
            peer.tell(Frame::Ask {});
        }
    }

    /// Returns the share that is free again.
    pub fn settle(&mut self, tally: Tally) -> u64 {
        let before = self.settled;
        self.settled.count = tally.count.clamp(before.count, self.sent.count);
        self.settled.bytes = tally.bytes.clamp(before.bytes, self.sent.bytes);
        self.has_asked &= self.settled == before;
        self.settled.bytes - before.bytes
    }
}

/// A send over the network.
pub(super) struct Outbound {
    pub number: u64,
    /// Its receiver fetches the pieces.
    pub offered: bool,
    /// How much has been handed to the network, and whether that is all of the present step.
    pub handed: u64,
    pub is_handed: bool,
    pub loan: Arc<Loan>,
}

impl State {
    /// Counts a message that is one frame, or word that one has `failed`. The frame has to be the next to go.
    pub fn announce_whole(&mut self, peer: &Peer, key: Key, share: u64, failed: bool) -> Frame {
        self.stock.charge(share);
        let Tally { count, bytes } = self.channel(peer.rank).ledger.announce(share);
        Frame::Whole { context: key.context.into(), tag: key.tag.into(), failed: failed.into(), count, bytes }
    }

    /// Queues the envelope of a message. The call flushes it, unless the progress thread is going to.
    pub fn transmit(
        &mut self,
        endpoint: &Endpoint,
        entry: &Entry<'_>,
        peer: &Arc<Peer>,
    ) -> Result<Box<Transfer>, Stall> {
        let (Local { memory, len, .. }, key) = (entry.local(), entry.key(endpoint));
        let packs = entry.bytes.shape.is_some() && memory != Memory::Device;
        let plan = if packs { Plan::pack_and_transmit(len) } else { Plan::transmit(memory, len) };
        let share = self.stock.admit(len, &endpoint.config)?;
        let on_device = memory == Memory::Device && endpoint.goes_gpudirect(len);
        let mut transfer = self.equip(endpoint, entry.needs(&plan, len).on_device_if(on_device))?;
        self.stock.charge(share);

        let (network, ledger) = (peer.network(), &mut self.channel(peer.rank).ledger);
        let (Tally { count, bytes }, offered) = (ledger.announce(share), network.offers(len, on_device));
        let (context, tag) = (key.context.into(), key.tag.into());
        network
            .queue(peer.rank, Frame::Envelope { context, tag, len, offered: offered.into(), count, bytes });
        let number = ledger.sent.count;
        transfer.outbound =
            Some(Outbound { number, offered, handed: 0, is_handed: false, loan: Arc::default() });
        (transfer.role, transfer.plan, transfer.peer) = (Role::Transmit, plan, Some(Arc::clone(peer)));
        Ok(transfer)
    }

    fn settle(&mut self, rank: u32, count: u64, bytes: u64) {
        let share = self.channel(rank).ledger.settle(Tally { count, bytes });
        self.stock.refund(share);
    }
}

impl Endpoint {
    /// Whether a message of `len` between this rank's GPU and the network stops in device memory, not in host memory.
    pub(super) fn goes_gpudirect(&self, len: u64) -> bool {
        len > self.policy.eager_limit
            && self.network.as_ref().is_some_and(|network| network.gpudirect.is_some())
    }

    pub(super) fn serve_network(&self) {
        self.network.as_deref().inspect(|network| network.serve(self));
    }

    /// Whether a host message that is ready when its call is made needs no operation.
    pub(super) fn sends_whole(&self, peer: &Peer, len: u64) -> bool {
        self.policy.inlines(peer.reach, len)
            || peer.memory.is_none() && len <= self.policy.eager_limit.min(SHORT)
    }

    /// See [`Network::poll`](crate::link::network::Network::poll).
    pub(super) fn poll_network(&self) -> bool {
        self.network.as_deref().is_some_and(|network| network.poll(self))
    }

    /// See [`Network::stand_down`](crate::link::network::Network::stand_down).
    pub(super) fn leave_network_alone(&self) {
        self.network.as_deref().inspect(|network| network.stand_down());
    }

    /// Fails a close or an exit whose last messages may not have reached `rank`.
    pub(super) fn report_unconfirmed(&self, rank: u32, waited: Duration) {
        let mut state = self.state.lock();
        let is_closing = state.channel(self.rank).fate == Fate::Closing;
        let Some(call) = state.is_exiting.then_some("exit").or(is_closing.then_some("close")) else { return };
        let ledger = &state.channel(rank).ledger;
        if ledger.sent != ledger.settled && !ledger.is_confirmed {
            let cause = format!(
                "{call}: rank {rank} did not confirm within {waited:.1?} that it has all its messages"
            );
            state.orphan(Failure::new(Error::new(ErrorKind::Timeout, cause)));
        }
    }

    fn take_envelope(&self, peer: &Peer, frame: Frame, payload: &[u8]) {
        let (Frame::Whole { context, tag, count, bytes, .. }
        | Frame::Envelope { context, tag, count, bytes, .. }
        | Frame::Captured { context, tag, count, bytes, .. }) = frame
        else {
            return;
        };
        let (len, body, path) = match frame {
            Frame::Whole { failed: 0, .. } => (payload.len() as u64, Body::Inline, peer.staged()),
            Frame::Envelope { len, .. } => (len, Body::Offered(0), peer.staged()),
            Frame::Captured { len, request, .. } => (len, Body::Captured(request as u32), Path::Replayed),
            _ => (0, Body::Failed, peer.staged()),
        };
        let key = Key { context: context as u32, source: peer.rank, tag: tag as u32 };
        let envelope = Envelope { key, len, body, path, claim: None };

        let mut state = self.state.lock();
        state.settle(peer.rank, count, bytes);
        let ledger = &mut state.channel(peer.rank).ledger;
        ledger.heard += 1;
        let inbound = if let Frame::Envelope { offered, .. } = frame {
            Some(Inbound::new(len, offered != 0))
        } else {
            None
        };
        ledger.arriving.extend(inbound.clone().map(|inbound| (ledger.heard, inbound)));
        state.take_from_network(self, envelope, inbound, payload);
        self.hand_over(&state);
        drop(state);
        self.shared.control().ring(Some(Urgency::Routine));
    }

    /// Finds the place of a piece, or says why it has none. It has none yet only if it `may_wait`.
    fn place(
        &self,
        rank: u32,
        [number, offset]: [u64; 2],
        len: usize,
        may_wait: bool,
    ) -> Result<Piece, Berth> {
        // Locked until the piece has its place, which a receive that is being made may count on.
        let mut state = self.state.lock();
        let arriving = &mut state.channel(rank).ledger.arriving;
        let inbound = arriving.get(&number).cloned().ok_or(Berth::Nowhere)?;
        if may_wait && !inbound.has_target() && inbound.slot.cause().is_none() {
            return Err(Berth::Later);
        }
        let place = inbound.place(offset, len);
        if place.is_err() || offset + len as u64 == inbound.len {
            arriving.remove(&number);
        }
        let place = place.map_err(|refusal| {
            let why = if matches!(refusal, Refusal::NoMemory) { Why::NoMemory } else { Why::Error };
            inbound.slot.close(why.at(rank));
            self.shared.control().alert();
            Berth::Nowhere
        })?;
        Ok(Piece { inbound, place })
    }
}

struct Piece {
    inbound: Arc<Inbound>,
    place: Place,
}

impl Piece {
    fn land(&self, shared: &Shared, has_come: bool) {
        if self.inbound.land(&self.place, has_come) || self.inbound.slot.cause().is_some() {
            shared.control().ring(Some(Urgency::Routine));
        }
    }
}

impl Recipient for Endpoint {
    fn met(&self, rank: u32) {
        self.attach_remote(rank);
    }

    fn heard(&self, rank: u32, frame: Frame, payload: &[u8]) {
        let Some(peer) = self.peer(rank) else { return };
        match frame {
            Frame::Closing {} => self.seal_fate(rank, Fate::Closing),
            Frame::Note {} => self.receive_note(rank, payload),
            Frame::RegionNote { .. } | Frame::Access { .. } | Frame::Answer { .. } => {
                self.receive_for_regions(rank, frame, payload)
            }
            Frame::Survey { .. } | Frame::Account { .. } => self.surveys.receive(rank, frame, payload),
            Frame::Part { request, start, end } => {
                self.receive_part(rank, request as u32, start..end, payload)
            }
            Frame::Bytes { number, offset } => {
                let Ok(piece) = self.place(rank, [number, offset], payload.len(), false) else {
                    return;
                };
                // Bytes that are not offered never have a place in device memory.
                let on_host = piece.place.extent.registration.is_none();
                if on_host && !payload.is_empty() {
                    let to = piece.place.extent.address as *mut u8;
                    // SAFETY: the place is as long as the payload, and is this piece's until it has landed.
                    unsafe { std::ptr::copy_nonoverlapping(payload.as_ptr(), to, payload.len()) };
                }
                piece.land(&self.shared, on_host);
            }
            Frame::Failed { number, cause } => {
                let inbound = self.state.lock().channel(rank).ledger.arriving.remove(&number);
                inbound.inspect(|inbound| inbound.slot.close(cause));
                self.shared.control().alert();
            }
            Frame::Received { count, bytes } => {
                self.state.lock().settle(rank, count, bytes);
                self.shared.control().ring(None);
            }
            Frame::Confirm {} => peer.tell(Frame::Confirmed {}),
            Frame::Confirmed {} => {
                self.state.lock().channel(rank).ledger.is_confirmed = true;
                self.shared.control().ring(None);
            }
            Frame::Ask {} => {
                let mut state = self.state.lock();
                let ledger = &mut state.channel(rank).ledger;
                ledger.is_asked = true;
                ledger.answer(peer);
            }
            _ => self.take_envelope(peer, frame, payload),
        }
    }

    fn berth(&self, rank: u32, frame: Frame, len: usize, overdue: bool) -> Berth {
        let piece = match frame {
            Frame::Bytes { number, offset } => self.place(rank, [number, offset], len, !overdue),
            Frame::Part { request, start, end } => {
                return self.berth_part(rank, request as u32, start..end, len);
            }
            _ => Err(Berth::Nowhere),
        };
        let piece = match piece {
            Ok(piece) => piece,
            Err(berth) => return berth,
        };
        let (shared, extent, own) = (Arc::clone(&self.shared), piece.place.extent.clone(), self.rank);
        let gpu = self
            .network
            .as_deref()
            .and_then(|network| network.gpudirect)
            .filter(|_| extent.registration.is_some());
        let finish = move |has_come: bool| {
            // A network card's writes may otherwise reach a kernel after the flag does.
            let visible = gpu.filter(|_| has_come).is_none_or(|gpu| gpu.flush_remote_writes().is_ok());
            if !visible {
                piece.inbound.slot.close(Why::Error.at(own));
                shared.control().alert();
            }
            piece.land(&shared, has_come && visible);
        };
        Berth::At(Landing { extent, finish: Box::new(finish) })
    }

    fn repaid(&self) {
        self.shared.control().ring(Some(Urgency::Routine));
        self.shared.control().ring_pairs(Urgency::Routine);
    }

    fn parted(&self, rank: u32, ending: Ending, contact: &Contact) {
        if let Ending::Silent(time) = ending {
            self.report_unconfirmed(rank, time);
        }
        let (fate, why) = match (self.peer(rank), ending) {
            (Some(peer), Ending::Goodbye { .. } | Ending::Broken(_)) if peer.fate.get() == Fate::Closing => {
                (Fate::Closed, None)
            }
            (_, Ending::Goodbye { in_order }) => (if in_order { Fate::Closed } else { Fate::Died }, None),
            (Some(_), Ending::Silent(time)) => (
                Fate::Died,
                Some(format!(
                    "has been silent for peer_timeout ({time:?}): it is stopped, or {contact} is cut off"
                )),
            ),
            (Some(_), Ending::Broken(cause) | Ending::Unreachable(cause)) => {
                (Fate::Died, Some(format!("has died, or the link to {contact} has failed: {cause}")))
            }
            (None, Ending::Silent(time)) => (
                Fate::Died,
                Some(format!("did not answer at {contact} within peer_timeout ({time:?}); {ADVICE}")),
            ),
            (None, Ending::Unreachable(cause)) => {
                (Fate::Died, Some(format!("cannot be reached at {contact}: {cause}; {ADVICE}")))
            }
            // A rank that has closed in good order refuses connections too, and must not fail wildcard receives.
            (None, Ending::Broken(cause)) => (
                Fate::Closed,
                Some(format!("has closed, or cannot be reached at {contact}: {cause}; {ADVICE}")),
            ),
        };
        why.into_iter().for_each(|why| self.fate_of(rank).explain(why));
        self.seal_fate(rank, fate);
    }
}

const ADVICE: &str = "STREAMWIRE_INTERFACE chooses the network";
