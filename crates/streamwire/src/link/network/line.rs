//! The packets between this rank and one other, in order, and how that ends.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::contact::Contact;
use super::packet::{Frames, JobKey, Packet, Token};
use super::{Berth, Ending, Landing, Recipient};
use crate::link::frame::Frame;
use crate::ucx::{Arrival, Connection, Extent, Offer, Request, Worker};

/// How long offered bytes wait for their receive before they are staged. A reply often just beats it.
const HOLD: Duration = Duration::from_micros(200);
/// How long a line stays open once its end is known. UCX may report a failure before the last packets that came ahead
/// of it, and the answer to a goodbye has yet to leave the card.
const AFTERMATH: Duration = Duration::from_millis(10);

/// Counts the pieces of a caller's memory that UCX is reading.
#[derive(Default)]
pub(crate) struct Loan {
    out: AtomicUsize,
    failed: AtomicBool,
}

impl Loan {
    pub fn out(&self) -> usize {
        self.out.load(Ordering::Acquire)
    }

    /// Whether every piece so far has been sent. If one has failed, the peer is about to be lost.
    pub fn is_repaid(&self) -> bool {
        self.out() == 0 && !self.failed.load(Ordering::Relaxed)
    }
}

/// The bytes that go with a frame.
#[derive(Default)]
pub(super) struct Cargo {
    pub extent: Extent,
    pub offered: bool,
    /// Owns the extent, unless it is on loan.
    _copy: Vec<u8>,
    loan: Option<Arc<Loan>>,
    sent: bool,
}

impl Cargo {
    pub fn copied(bytes: &[u8]) -> Self {
        let copy = bytes.to_vec();
        let extent = Extent::on_host(copy.as_ptr() as usize, copy.len());
        Self { extent, offered: false, _copy: copy, loan: None, sent: false }
    }

    pub fn lent(extent: Extent, offered: bool, loan: &Arc<Loan>) -> Self {
        loan.out.fetch_add(1, Ordering::Relaxed);
        Self { extent, offered, _copy: Vec::new(), loan: Some(Arc::clone(loan)), sent: false }
    }

    pub fn is_none(&self) -> bool {
        self.extent.len == 0 && self.loan.is_none()
    }
}

impl Drop for Cargo {
    fn drop(&mut self) {
        if let Some(loan) = &self.loan {
            loan.failed.fetch_or(!self.sent, Ordering::Relaxed);
            loan.out.fetch_sub(1, Ordering::Release);
        }
    }
}

struct Send {
    request: Request,
    _header: Vec<u8>,
    cargo: Cargo,
}

/// What follows the header of a packet that is not due yet.
enum Kept {
    Bytes(Vec<u8>),
    Offer(Offer),
}

pub(super) struct Line {
    ranks: [u32; 2],
    /// For packets that go out, and for those that come in.
    tokens: [Token; 2],
    /// Opened by the first packet that is sent.
    pub connection: Option<Connection>,
    closing: Option<Request>,
    sent: u64,
    sends: VecDeque<Send>,
    taken: u64,
    early: BTreeMap<u64, (Frames, Kept)>,
    offers: VecDeque<(Frame, Offer, Instant)>,
    fetches: VecDeque<(Request, Landing)>,
    /// Whether a packet has gone out since the last tick, and how many ticks ago one came in.
    spoke: bool,
    silent: u32,
    said_goodbye: bool,
    /// With whether the peer has left in order, and when.
    heard_goodbye: Option<(bool, Instant)>,
    /// How it is going to end, and since when that is known.
    broken: Option<(Ending, Instant)>,
    /// Nothing more is sent or taken.
    shut: bool,
    over: bool,
}

impl Line {
    pub fn new(key: &JobKey, own: u32, peer: u32) -> Self {
        Self {
            ranks: [own, peer],
            tokens: [key.token(own, peer), key.token(peer, own)],
            connection: None,
            closing: None,
            sent: 0,
            sends: VecDeque::new(),
            taken: 0,
            early: BTreeMap::new(),
            offers: VecDeque::new(),
            fetches: VecDeque::new(),
            spoke: false,
            silent: 0,
            said_goodbye: false,
            heard_goodbye: None,
            broken: None,
            shut: false,
            over: false,
        }
    }

    pub fn is_over(&self) -> bool {
        self.over
    }

    /// Whether [`Self::tend`] may have something to do.
    pub fn is_busy(&self) -> bool {
        let under_way = !self.sends.is_empty() || !self.offers.is_empty() || !self.fetches.is_empty();
        !self.over && (under_way || self.sent == 0 || self.heard_goodbye.is_some() || self.broken.is_some())
    }

    pub fn send(&mut self, worker: &mut Worker, contact: &Contact, frames: Frames, mut cargo: Cargo) {
        if self.connection.is_none() && self.broken.is_none() && !self.shut {
            // SAFETY: the address came from a member of the job.
            let opened = unsafe { worker.connect(&contact.address) };
            self.connection = opened.map_err(|cause| self.fail(Ending::Unreachable(cause))).ok();
        }
        let Some(connection) = self.connection.as_ref().filter(|_| self.broken.is_none()) else { return };
        self.said_goodbye |= frames.iter().any(|frame| matches!(frame, Frame::Goodbye { .. }));
        let header = self.packet(frames).encode();
        // SAFETY: both are kept until the request has an outcome, and a loan keeps its lender waiting until then.
        let request = unsafe { worker.send(connection, &header, &cargo.extent, cargo.offered) };
        (self.sent, self.spoke) = (self.sent + 1, true);
        match request.outcome() {
            Some(Ok(())) => cargo.sent = true,
            _ => self.sends.push_back(Send { request, _header: header, cargo }),
        }
    }

    fn say(&mut self, worker: &mut Worker, contact: &Contact, frame: Frame) {
        self.send(worker, contact, Frames::from_elem(frame, 1), Cargo::default());
    }

    /// Like [`Self::send`]. The bytes are copied only if UCX cannot take them now.
    pub fn send_borrowed(&mut self, worker: &mut Worker, contact: &Contact, frame: Frame, bytes: &[u8]) {
        let packet = self.packet(Frames::from_elem(frame, 1));
        let connection = self.connection.as_ref().filter(|_| self.sends.is_empty() && self.broken.is_none());
        if connection.is_some_and(|connection| worker.send_at_once(connection, &packet.encode(), bytes)) {
            (self.sent, self.spoke) = (self.sent + 1, true);
        } else {
            self.send(worker, contact, packet.frames, Cargo::copied(bytes));
        }
    }

    fn packet(&self, frames: Frames) -> Packet {
        Packet { source: self.ranks[0], number: self.sent, token: self.tokens[0], frames }
    }

    pub fn fail(&mut self, ending: Ending) {
        self.broken.get_or_insert_with(|| (ending, Instant::now()));
    }

    pub fn admits(&self, packet: &Packet) -> bool {
        packet.token == self.tokens[1] && packet.number >= self.taken && !self.shut
    }

    /// Takes a packet that it [admits](Self::admits).
    pub fn take(&mut self, packet: Packet, arrival: Arrival<'_>, recipient: &impl Recipient) {
        self.silent = 0;
        if packet.number > self.taken || !self.is_due(&packet.frames) {
            let kept = match arrival {
                Arrival::Bytes(bytes) => Kept::Bytes(bytes.into()),
                Arrival::Offer(offer) => Kept::Offer(offer),
            };
            self.early.insert(packet.number, (packet.frames, kept));
            return;
        }
        self.deliver(packet.frames, arrival, recipient);
        self.catch_up(recipient);
    }

    /// A sender may be through with its offers before they have landed here. What it says next may count on them,
    /// unless it is more of the same.
    fn is_due(&self, frames: &Frames) -> bool {
        use Frame::{Ask, Beat, Bytes, Envelope, Part, Received, Whole};
        let may_overtake = |frame: &Frame| {
            matches!(
                frame,
                Bytes { .. }
                    | Part { .. }
                    | Envelope { .. }
                    | Whole { .. }
                    | Received { .. }
                    | Ask {}
                    | Beat {}
            )
        };
        self.offers.is_empty() && self.fetches.is_empty() || frames.iter().all(may_overtake)
    }

    fn catch_up(&mut self, recipient: &impl Recipient) {
        while self.early.get(&self.taken).is_some_and(|(frames, _)| self.is_due(frames))
            && let Some((frames, kept)) = self.early.remove(&self.taken)
        {
            match kept {
                Kept::Bytes(bytes) => self.deliver(frames, Arrival::Bytes(&bytes), recipient),
                Kept::Offer(offer) => self.deliver(frames, Arrival::Offer(offer), recipient),
            }
        }
    }

    fn deliver(&mut self, frames: Frames, arrival: Arrival<'_>, recipient: &impl Recipient) {
        let (rank, count, mut arrival) = (self.ranks[1], frames.len(), Some(arrival));
        if self.taken == 0 {
            recipient.met(rank);
        }
        self.taken += 1;
        for (index, frame) in frames.into_iter().enumerate() {
            match (frame, arrival.take_if(|_| index + 1 == count)) {
                (Frame::Beat {}, _) => {}
                (Frame::Goodbye { in_order }, _) => {
                    self.heard_goodbye = Some((in_order != 0, Instant::now()))
                }
                (_, Some(Arrival::Offer(offer))) => self.offers.push_back((frame, offer, Instant::now())),
                (_, Some(Arrival::Bytes(bytes))) => recipient.heard(rank, frame, bytes),
                (_, None) => recipient.heard(rank, frame, &[]),
            }
        }
    }

    /// Keeps the line alive, or finds that it is not. `limit` is the ticks of silence that mean so.
    pub fn tick(&mut self, worker: &mut Worker, contact: &Contact, limit: Option<(u32, Duration)>) {
        if !self.spoke && self.sends.is_empty() && !self.said_goodbye {
            self.say(worker, contact, Frame::Beat {});
        }
        (self.spoke, self.silent) = (false, self.silent.saturating_add(1));
        if let Some((_, time)) = limit.filter(|&(ticks, _)| self.silent >= ticks) {
            self.fail(Ending::Silent(time));
        }
    }

    /// Asks the peer to confirm that it has every packet. The line ends with its answer.
    pub fn say_goodbye(&mut self, worker: &mut Worker, contact: &Contact, in_order: bool) {
        if !self.said_goodbye {
            self.say(worker, contact, Frame::Goodbye { in_order: in_order.into() });
        }
    }

    /// Does what UCX's callbacks may not. Says whether there was anything.
    pub fn tend(&mut self, worker: &mut Worker, contact: &Contact, recipient: &impl Recipient) -> bool {
        if self.heard_goodbye.is_some() {
            self.say_goodbye(worker, contact, true);
        } else if self.sent == 0 {
            self.say(worker, contact, Frame::Beat {});
        }
        let changed = self.fetch(worker, recipient) | self.reap(recipient);
        self.catch_up(recipient);
        let is_quiet = self.sends.is_empty() && self.fetches.is_empty() && self.offers.is_empty();
        let is_broken = self.broken.as_ref().is_some_and(|(_, since)| since.elapsed() >= AFTERMATH);
        let has_left = self.heard_goodbye.is_some_and(|(_, since)| since.elapsed() >= AFTERMATH);
        if !self.shut && (is_broken || has_left && is_quiet) {
            self.shut = true;
            self.early.clear();
            self.offers.clear();
            self.closing = self.connection.take().map(|connection| worker.close(connection));
        }
        // Only now is UCX through with the memory of both directions.
        if self.shut && is_quiet && self.closing.as_ref().is_none_or(|closing| closing.outcome().is_some()) {
            (self.over, self.closing) = (true, None);
            let goodbye = self.heard_goodbye.map(|(in_order, _)| Ending::Goodbye { in_order });
            let ending = goodbye.or(self.broken.take().map(|(ending, _)| ending));
            ending.into_iter().for_each(|ending| recipient.parted(self.ranks[1], ending, contact));
        }
        changed || self.over
    }

    fn fetch(&mut self, worker: &mut Worker, recipient: &impl Recipient) -> bool {
        let waiting = self.offers.len();
        while let Some((frame, offer, since)) = self.offers.pop_front() {
            match recipient.berth(self.ranks[1], frame, offer.len, since.elapsed() >= HOLD) {
                Berth::Later => {
                    self.offers.push_front((frame, offer, since));
                    break;
                }
                Berth::Nowhere => {}
                Berth::At(landing) => {
                    // SAFETY: a landing keeps its memory until it is dropped.
                    let request = unsafe { worker.fetch(offer, &landing.extent) };
                    self.fetches.push_back((request, landing));
                }
            }
        }
        self.offers.len() < waiting
    }

    fn reap(&mut self, recipient: &impl Recipient) -> bool {
        let (before, mut repaid) = (self.sends.len() + self.fetches.len(), false);
        while let Some(outcome) = self.sends.front().and_then(|send| send.request.outcome()) {
            let Some(Send { mut cargo, .. }) = self.sends.pop_front() else { break };
            repaid |= cargo.loan.is_some();
            cargo.sent = outcome.map_err(|cause| self.fail(Ending::Broken(cause))).is_ok();
        }
        while let Some(outcome) = self.fetches.front().and_then(|(request, _)| request.outcome()) {
            let Some((_, landing)) = self.fetches.pop_front() else { break };
            self.silent = 0;
            (landing.finish)(outcome.map_err(|cause| self.fail(Ending::Broken(cause))).is_ok());
        }
        if repaid {
            recipient.repaid();
        }
        self.sends.len() + self.fetches.len() < before
    }
}
