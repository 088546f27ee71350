//! Brings the ends of pairs together and parts them. Only the service thread comes here.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use streamwire_proto::desk::gate;
use streamwire_proto::pairing::{Couple, Pairing, Side};
use streamwire_proto::route::{Path, Reason};

use super::Event;
use super::end::{End, Far, Holder};
use super::link::Errand;
use super::note::{Label, Note, Place, Profile};
use super::relay::Effort;
use crate::endpoint::Endpoint;
use crate::endpoint::op::Spot;
use crate::error::{Error, ErrorKind, Result};
use crate::link::peer::{Fate, Peer};

/// The sender's rank, and what it is matched by.
type Key = (u32, Label);

/// A peer's send to this rank.
struct Offered {
    label: Label,
    profile: Profile,
    /// This rank's end, once the pair is final.
    receiver: Option<u32>,
    failed: Option<Error>,
    freed: bool,
}

pub(super) struct Matcher<'a> {
    endpoint: &'a Endpoint,
    pairing: Pairing<Key>,
    /// By the sender's rank and number.
    offers: HashMap<(u32, u32), Offered>,
    /// Why receives that keep their place in line have failed.
    failed: HashMap<u32, String>,
    /// Ends that are engaged, but whose device state is not zero yet.
    pub uncleared: Vec<Arc<End>>,
    /// What is to be mapped.
    pub errands: Vec<Errand>,
}

const DESTROYED: &str = "its graph was destroyed";

fn given_up(rank: u32, cause: &str) -> Error {
    Error::new(ErrorKind::Aborted, format_args!("rank {rank} gave the request up ({cause})"))
}

impl End {
    fn key(&self) -> Key {
        (self.peer.rank, self.label)
    }

    /// Nothing more will come from the other end.
    fn part(self: &Arc<Self>, endpoint: &Endpoint, why: impl FnOnce() -> Error) {
        if self.ended.get().is_none() {
            self.ended.get_or_init(why);
            self.advance(endpoint, Effort::Everything);
            self.watch(endpoint);
            endpoint.shared.control().ring(None);
        }
    }

    fn meet(&self, profile: Profile, path: u8) -> Result<()> {
        let spot = |place: Place| match self.peer.memory {
            Some(_) => Spot::of(place.window(), &self.peer),
            None => Ok(Spot::Unknown),
        };
        let far = Far {
            profile,
            desk: spot(profile.desk)?,
            image: spot(profile.image)?,
            stage: 0.into(),
            settled: (!self.may_link || profile.state.is_none()).into(),
            paths: [path.into(), Path::Staged(Reason::Unprepared).code().into()],
            imports: Default::default(),
        };
        self.far.get_or_init(|| far);
        self.met.store(true, Ordering::Release);
        Ok(())
    }

    /// For a receiver: how the relay takes its rounds, and why.
    fn relay_path(&self, endpoint: &Endpoint, sender: &Profile) -> Path {
        let reach = self.peer.reach;
        Path::Staged(match (reach.shared, sender.on_device, self.on_device()) {
            (Err(reason), ..) => reason,
            (_, true, true) if self.may_link && sender.state.is_some() => Reason::NewPair,
            (_, true, true) => reach.device_write.err().unwrap_or(Reason::NoPolling),
            (_, true, _) | (_, _, true) => Reason::MixedMemory,
            _ if self.bytes.shape.is_some() || !sender.is_contiguous => Reason::Layout,
            _ if self.direct => return Path::Direct,
            _ if self.cut.total() <= endpoint.policy.eager_limit => Reason::Eager,
            _ => Reason::NoSingleCopy,
        })
    }
}

impl<'a> Matcher<'a> {
    pub fn new(endpoint: &'a Endpoint) -> Self {
        let (pairing, offers, failed, uncleared, errands) = Default::default();
        Self { endpoint, pairing, offers, failed, uncleared, errands }
    }

    pub fn handle(&mut self, event: Event) {
        match event {
            Event::Note(rank, note) => {
                self.endpoint.peer(rank).into_iter().for_each(|peer| self.read(peer, note.clone()));
            }
            Event::Made(end) => {
                self.pairing.add(end.key(), Side::Receive, end.id, end.cut.total());
                self.settle(end.key(), Vec::new());
            }
            Event::Engaged(end) => self.uncleared.push(end),
            Event::Withdrawn(end) => self.withdraw(end.key(), Side::Receive, end.id),
            Event::Failed(end) => self.report_failure(&end),
        }
    }

    /// Engages the ends that the other may now write to.
    pub fn engage_cleared(&mut self) {
        for end in self.uncleared.extract_if(.., |end| end.home.is_cleared()).collect::<Vec<_>>() {
            match end.side {
                _ if end.retired.load(Ordering::Acquire) => {}
                Side::Send => self.endpoint.tell(&end.peer, Note::Engaged(end.id)),
                Side::Receive => self.engage(end.key(), Side::Receive, end.id),
            }
        }
    }

    fn engage(&mut self, key: Key, side: Side, id: u32) {
        let couples = self.pairing.engage(key, side, id);
        self.settle(key, couples);
    }

    fn withdraw(&mut self, key: Key, side: Side, id: u32) {
        let couples = self.pairing.withdraw(key, side, id);
        self.settle(key, couples);
    }

    /// Acts on a change of the line under `key`, which has made `couples` final.
    fn settle(&mut self, key: Key, couples: Vec<Couple>) {
        let endpoint = self.endpoint;
        let Some(peer) = endpoint.peer(key.0) else { return };
        for Couple { send, receive } in couples {
            match self.failed.remove(&receive) {
                Some(cause) => self.turn_down(peer, send, Note::ReceiveFailed(send, cause)),
                None => _ = endpoint.pairs.get(receive).inspect(|end| self.join(end, send)),
            }
        }
        for (side, id, across) in self.pairing.news(key) {
            match side {
                Side::Send => endpoint.tell(peer, Note::Across(id, across)),
                Side::Receive => _ = endpoint.pairs.get(id).inspect(|end| end.face(across)),
            }
        }
        endpoint.shared.control().ring(None);
    }

    /// Makes a pair final, at its receiver.
    fn join(&mut self, end: &Arc<End>, send: u32) {
        let (endpoint, rank) = (self.endpoint, end.peer.rank);
        let Some(offer) = self.offers.get_mut(&(rank, send)) else { return };
        let (profile, path) = (offer.profile, end.relay_path(endpoint, &offer.profile).code());
        let joined = match (&offer.failed, profile.cut().total()) {
            (Some(error), _) => Err(error.clone()),
            (None, sent) if sent != end.cut.total() => Err(end.mismatch(sent)),
            (None, _) => end.meet(profile, path),
        };
        if let Err(error) = joined {
            let note = if error.kind() == ErrorKind::Mismatch { Note::Refused } else { Note::ReceiveFailed };
            self.turn_down(&end.peer, send, note(send, error.to_string()));
            return end.fail(endpoint, error, None);
        }
        offer.receiver = Some(end.id);
        endpoint.tell(&end.peer, Note::Accept(send, end.profile(), path));
        // Under the lock, so that a later stage is not overtaken.
        let _relay = end.relay.lock();
        end.tell_stage(endpoint, end.desk().head.counter.stage.load(Ordering::Acquire));
        let state = profile.state.filter(|_| end.may_link);
        self.errands.extend(state.map(|state| Errand::Sender(Arc::clone(end), state)));
    }

    /// Fails a send that is out of line now, and has no receiver.
    fn turn_down(&mut self, peer: &Peer, send: u32, why: Note) {
        self.endpoint.tell(peer, why);
        if self.offers.get(&(peer.rank, send)).is_some_and(|offer| offer.freed) {
            self.offers.remove(&(peer.rank, send));
        }
    }

    /// A receive that will never be joined leaves its place, unless the program may have been told whose that is.
    fn step_out(&mut self, end: &End, cause: Option<String>) {
        let is_in_line = self.pairing.contains(end.key(), Side::Receive, end.id);
        match cause.filter(|_| is_in_line && end.met.load(Ordering::Acquire)) {
            Some(cause) => {
                self.failed.entry(end.id).or_insert(cause);
                self.engage(end.key(), Side::Receive, end.id);
            }
            None if self.failed.contains_key(&end.id) => {}
            None => self.withdraw(end.key(), Side::Receive, end.id),
        }
    }

    fn forget_offer(&mut self, peer: &Peer, send: u32) {
        self.offers.remove(&(peer.rank, send));
        self.endpoint.tell(peer, Note::ReceiveFreed(send));
    }

    fn report_failure(&mut self, end: &Arc<End>) {
        let cause =
            end.trouble.lock().failed.as_ref().map(|failed| failed.error.to_string()).unwrap_or_default();
        match (end.side, end.far.get()) {
            _ if self.endpoint.pairs.aborted.load(Ordering::Acquire) => {}
            // A send keeps its place in line, so that its receive fails instead of waiting.
            (Side::Send, _) => self.endpoint.tell(&end.peer, Note::SendFailed(end.id, cause)),
            (Side::Receive, Some(far)) => {
                self.endpoint.tell(&end.peer, Note::ReceiveFailed(far.profile.id, cause))
            }
            (Side::Receive, None) => self.step_out(end, Some(cause)),
        }
        end.watch(self.endpoint);
    }

    fn freed_by(&self, peer: &Peer) -> Error {
        let own = peer.rank == self.endpoint.rank && self.endpoint.pairs.is_closing();
        match peer.fate.get() {
            Fate::Alive if !own => {
                Error::new(ErrorKind::Aborted, format_args!("rank {} has freed its request", peer.rank))
            }
            _ => peer.fate.loss(peer.rank),
        }
    }

    /// For an end whose other end has been freed.
    fn bereave(&self, end: &Arc<End>) {
        end.part(self.endpoint, || self.freed_by(&end.peer));
        end.forgotten.store(true, Ordering::Release);
        self.endpoint.stir_pairs();
    }

    fn read(&mut self, peer: &Arc<Peer>, note: Note) {
        let (endpoint, rank) = (self.endpoint, peer.rank);
        let sender =
            |id| endpoint.pairs.get(id).filter(|end| end.side == Side::Send && end.peer.rank == rank);
        match note {
            Note::Offer(label, profile) => {
                let offer = Offered { label, profile, receiver: None, failed: None, freed: false };
                self.offers.insert((rank, profile.id), offer);
                self.pairing.add((rank, label), Side::Send, profile.id, profile.cut().total());
                self.settle((rank, label), Vec::new());
            }
            Note::Engaged(id) => {
                if let Some(label) = self.offers.get(&(rank, id)).map(|offer| offer.label) {
                    self.engage((rank, label), Side::Send, id);
                }
            }
            Note::Withdrawn(id) => {
                if let Some(label) = self.offers.get(&(rank, id)).map(|offer| offer.label) {
                    self.withdraw((rank, label), Side::Send, id);
                }
            }
            Note::SendFailed(id, cause) => {
                let Some(offer) = self.offers.get_mut(&(rank, id)) else { return };
                let (label, error) = (offer.label, offer.failed.insert(given_up(rank, &cause)).clone());
                match offer.receiver {
                    Some(receiver) => {
                        _ = endpoint.pairs.get(receiver).inspect(|end| end.fail(endpoint, error, None))
                    }
                    None => self.engage((rank, label), Side::Send, id),
                }
            }
            Note::SendFreed(id) => self.free_offer(peer, id),
            Note::Across(id, across) => _ = sender(id).inspect(|end| end.face(across)),
            Note::Accept(id, profile, path) => {
                let Some(end) = sender(id).filter(|end| !end.retired.load(Ordering::Acquire)) else { return };
                end.meet(profile, path).unwrap_or_else(|error| end.fail(endpoint, error, None));
                end.watch(endpoint);
            }
            Note::Link(id, targets) => {
                self.errands.extend(sender(id).map(|end| Errand::Receiver(end, targets)))
            }
            Note::Stage(id, stage) => {
                if let Some(far) = sender(id).as_ref().and_then(|end| end.far.get()) {
                    far.stage.fetch_max(stage, Ordering::AcqRel);
                }
            }
            Note::ReceiveFailed(id, cause) => {
                _ = sender(id).inspect(|end| end.fail(endpoint, given_up(rank, &cause), None))
            }
            Note::Refused(id, cause) => {
                _ = sender(id).inspect(|end| end.fail(endpoint, Error::new(ErrorKind::Mismatch, cause), None))
            }
            Note::ReceiveFreed(id) => {
                let Some(end) = sender(id) else { return };
                self.bereave(&end);
            }
        }
        endpoint.shared.control().ring(None);
    }

    fn free_offer(&mut self, peer: &Peer, id: u32) {
        let (endpoint, key) = (self.endpoint, (peer.rank, id));
        let Some(offer) = self.offers.get_mut(&key) else { return };
        offer.freed = true;
        // Its envelope is still to be matched.
        if matches!(offer.label, Label::Captured(_)) && offer.receiver.is_none() {
            offer.failed.get_or_insert_with(|| given_up(peer.rank, DESTROYED));
        }
        let (label, failed) = (offer.label, offer.failed.is_some());
        let in_line = self.pairing.contains((peer.rank, label), Side::Send, id);
        match offer.receiver.map(|receiver| endpoint.pairs.get(receiver)) {
            Some(end) => {
                self.offers.remove(&key);
                end.inspect(|end| self.bereave(end));
            }
            // No receive will ever touch its memory.
            None if failed && in_line => {
                endpoint.tell(peer, Note::ReceiveFreed(id));
                self.engage((peer.rank, label), Side::Send, id);
            }
            None => {
                self.forget_offer(peer, id);
                self.withdraw((peer.rank, label), Side::Send, id);
            }
        }
    }

    /// Acts on the fates of the peers, as they were before the last events were taken, and retires ends.
    pub fn sweep(&mut self, fates: &[Fate], at_rest: &[bool]) {
        let (endpoint, closing) = (self.endpoint, self.endpoint.pairs.is_closing());
        let singles: Vec<_> = self
            .pairing
            .single(Side::Receive)
            .filter(|((rank, _), _)| fates[*rank as usize] != Fate::Alive)
            .collect();
        for end in singles.into_iter().filter_map(|(_, id)| endpoint.pairs.get(id)) {
            end.part(endpoint, || end.peer.fate.loss(end.peer.rank));
        }
        for ((rank, label), id) in self.pairing.single(Side::Send).filter(|_| closing).collect::<Vec<_>>() {
            endpoint.peer(rank).inspect(|peer| self.forget_offer(peer, id));
            self.withdraw((rank, label), Side::Send, id);
        }

        for end in endpoint.pairs.all() {
            let rank = end.peer.rank;
            if fates[rank as usize].is_gone() {
                end.part(endpoint, || end.peer.fate.loss(rank));
            }
            if at_rest[rank as usize] {
                end.desk().head.set(gate::PEER_GONE);
                end.forgotten.store(true, Ordering::Release);
            }
            let is_wanted = end.is_held_by(Holder::Program) || end.is_in_a_graph();
            if (closing || !is_wanted) && !end.retired.load(Ordering::Acquire) && end.is_idle() {
                self.retire(&end);
            }
            if end.retired.load(Ordering::Acquire) && end.forgotten.load(Ordering::Acquire) {
                // A rank that has closed may still replay a foreign graph.
                if end.peer.fate.get() != Fate::Alive {
                    end.home.condemn();
                }
                end.count_rounds(&mut endpoint.state.lock());
                endpoint.pairs.ends.lock().remove(&end.id);
            }
        }
    }

    fn retire(&mut self, end: &Arc<End>) {
        // Its failure is told first, even if the event has yet to be taken.
        if end.has_failed() {
            self.report_failure(end);
        }
        end.shut();
        if !end.is_in_a_graph() {
            end.buffer.lock().take();
        }
        match (end.side, end.far.get()) {
            (Side::Send, _) => self.endpoint.tell(&end.peer, Note::SendFreed(end.id)),
            (Side::Receive, Some(far)) => self.endpoint.tell(&end.peer, Note::ReceiveFreed(far.profile.id)),
            (Side::Receive, None) => {
                end.forgotten.store(true, Ordering::Release);
                self.step_out(end, matches!(end.label, Label::Captured(_)).then(|| DESTROYED.into()));
            }
        }
        end.retired.store(true, Ordering::Release);
        self.endpoint.shared.control().ring(None);
    }
}
