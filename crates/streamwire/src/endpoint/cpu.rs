//! The CPU executor. It never blocks: an operation whose flag is not up is left for the next pass.

use std::io;
use std::sync::Arc;

use streamwire_proto::bell::Urgency;
use streamwire_proto::route::Memory;
use streamwire_proto::shape::Shape;
use streamwire_proto::slot::{End, Region, UP, Window};
use streamwire_proto::step::{Pieces, Place, Signal, Span, Step};

use super::Endpoint;
use super::op::{Op, OpId, Spot, Transfer, Visit};
use super::state::State;
use crate::buffer::area::{self, Area};
use crate::buffer::storage::{Bytes, Location};
use crate::error::Result;
use crate::link::frame::Frame;
use crate::link::network::{Network, PIECES_IN_FLIGHT};
use crate::link::single_copy;
use crate::ucx::Extent;

/// A copy up to this long is made with the endpoint locked.
pub(super) const SHORT: u64 = 32 << 10;

/// A copy, with all that it needs to run while the endpoint is unlocked.
pub(super) struct Job {
    id: OpId,
    span: Span,
    ends: Ends,
    /// For a piece of a shared copy: how many there are.
    pieces: Option<u64>,
}

/// Each pair is for the source and then the destination.
struct Ends {
    addresses: [usize; 2],
    shapes: [Option<Arc<Shape>>; 2],
    /// Another process, and whether the destination is the one that is in it.
    remote: Option<(u32, bool)>,
}

impl Job {
    /// # Safety
    /// Its operation is marked as copying, which keeps every range valid.
    pub unsafe fn run(&self) -> io::Result<()> {
        let Ends { addresses, shapes, remote } = &self.ends;
        let [from, to] = [0, 1].map(|end| Area { address: addresses[end], shape: shapes[end].as_deref() });
        // SAFETY: what is in this process is the operation's to use, and the peer has opened the rest as a window.
        unsafe {
            match *remote {
                None => area::copy(from, to, self.span.positions()),
                Some((process, outward)) => {
                    single_copy::copy(process, from, to, self.span.positions(), outward)?
                }
            }
        }
        Ok(())
    }
}

impl Bytes {
    /// Host memory as a window.
    pub(super) fn host_window(&self) -> Window {
        match &self.location {
            Location::Shared(segment) => segment.window(self.address, self.len as u64),
            _ => Window { region: Region::Process, offset: self.address as u64, len: self.len as u64 },
        }
    }
}

impl Transfer {
    pub fn address_of(&self, place: Place, bytes: &Bytes) -> usize {
        match place {
            Place::Buffer => bytes.address,
            Place::Window => self.window.address(),
            Place::Bounce => {
                let on_device = || self.kit.device.as_ref().map_or(0, |block| block.address() as usize);
                self.kit.host.as_ref().map_or_else(on_device, |block| block.address())
            }
        }
    }

    /// The first `len` bytes of a place, for the network.
    fn extent(&self, place: Place, len: u64, bytes: &Bytes) -> Extent {
        match self.kit.device.as_ref().filter(|_| self.lands_on_device || self.kit.host.is_none()) {
            Some(block) => block.extent(len),
            None => Extent::on_host(self.address_of(place, bytes), len as usize),
        }
    }

    /// Lends the network as much of a span as it takes now. Says whether the step is over, which the `last` is only
    /// when all has been sent.
    fn transmit(&mut self, place: Place, span: Span, last: bool, bytes: &Bytes) -> bool {
        let end = span.offset + span.len;
        let from = self.extent(place, end, bytes);
        let (Some(peer), Some(outbound)) = (&self.peer, &mut self.outbound) else { return false };
        while !outbound.is_handed && outbound.loan.out() < PIECES_IN_FLIGHT {
            let (offset, number) = (outbound.handed, outbound.number);
            let piece =
                from.part(offset as usize, Network::piece(outbound.offered).min((end - offset) as usize));
            outbound.handed += piece.len as u64;
            outbound.is_handed = outbound.handed == end;
            // SAFETY: the piece is the operation's to read, and that is not through while it is lent.
            unsafe {
                peer.network().lend(
                    peer.rank,
                    Frame::Bytes { number, offset },
                    piece,
                    outbound.offered,
                    &outbound.loan,
                )
            };
        }
        if last {
            outbound.is_handed && outbound.loan.is_repaid()
        } else {
            std::mem::take(&mut outbound.is_handed)
        }
    }

    fn ends(&self, from: Place, to: Place, bytes: &Bytes) -> Ends {
        let remote = match self.window {
            Spot::Remote(_, process) if [from, to].contains(&Place::Window) => {
                Some((process, to == Place::Window))
            }
            _ => None,
        };
        let shapes = [from, to].map(|place| bytes.shape.clone().filter(|_| place == Place::Buffer));
        Ends { addresses: [from, to].map(|place| self.address_of(place, bytes)), shapes, remote }
    }

    fn ring_peer(&self) {
        if let Some(memory) = self.peer.as_ref().and_then(|peer| peer.memory.as_ref()) {
            memory.control().ring(Some(Urgency::Routine));
        }
    }

    /// Takes the next piece of a shared copy, and enters the slot for it.
    fn take_piece(&mut self, endpoint: &Endpoint, len: u64, bytes: &Bytes) -> Result<Option<(Ends, Span)>> {
        let (Some(peer), pieces) = (&self.peer, Pieces::of(len)) else { return Ok(None) };
        if let (Spot::Unknown, Some(slot)) = (&self.window, self.own_slot(&endpoint.shared)) {
            let Some(invitation) = slot.second.get() else { return Ok(None) };
            self.window = Spot::of(invitation, peer)?;
        }
        let Some((slot, end)) = self.slots(&endpoint.shared).next().filter(|_| !self.pieces_gone) else {
            return Ok(None);
        };
        let reachable = bytes.location.memory() == Memory::Shared || peer.reach.pageable.is_ok();
        if end == End::Visitor && self.pieces == 0 && pieces.count() > 1 && reachable && bytes.shape.is_none()
        {
            slot.second.set(bytes.host_window());
            self.ring_peer();
        }
        if !slot.enter(end) {
            return Ok(None);
        }
        if !slot.take_piece(pieces.count()) {
            slot.exit(end);
            self.pieces_gone = true;
            return Ok(None);
        }
        // Each rank keeps to its own half whichever way a message goes, and so finds it in its cache.
        let span =
            pieces.nth(self.pieces, (endpoint.rank, end == End::Owner) < (peer.rank, end != End::Owner));
        let (from, to) =
            if end == End::Owner { (Place::Buffer, Place::Window) } else { (Place::Window, Place::Buffer) };
        self.pieces += 1;
        Ok(Some((self.ends(from, to, bytes), span)))
    }
}

impl Op {
    /// Has the network write what is still to come of its message straight to where its CPU would copy that, if
    /// that may be touched by now.
    pub fn aim(&self) {
        let Some(transfer) = &self.transfer else { return };
        let Some(Visit::Wire(inbound)) = &transfer.visit else { return };
        let is_open = || self.bytes.shape.is_none() && self.is_reached() && self.spoiler().is_none();
        if self.is_live() && (!transfer.by_cpu() || is_open()) {
            let place = if transfer.by_cpu() { Place::Buffer } else { Place::Bounce };
            // SAFETY: the place is the operation's to write, until it has the message or has been released.
            unsafe { inbound.aim(transfer.extent(place, inbound.len, &self.bytes)) };
        }
    }
    /// Runs steps up to the next copy, which it returns, or to a flag that is not up. `long` allows any copy, and
    /// not only a short one.
    fn next_job(&mut self, endpoint: &Endpoint, id: OpId, long: bool) -> Result<Option<Job>> {
        if self.transfer.as_ref().is_some_and(|transfer| transfer.next == 0) {
            self.aim();
        }
        let Some(transfer) = &mut self.transfer else { return Ok(None) };
        let job = |ends, span, pieces| Ok(Some(Job { id, span, ends, pieces }));
        while let Some(&step) = transfer.plan.cpu.get(transfer.next) {
            let flag =
                |signal| transfer.flag(signal, &endpoint.shared).expect("a plan's flags are in its slots");
            match step {
                Step::Wait(signal, value) if flag(signal).admits(value) => {}
                Step::Raise(signal, value) => {
                    flag(signal).raise(value);
                    transfer.ring_peer();
                }
                Step::Share(_) if flag(Signal::Done).admits(UP) => {}
                Step::Share(len) if long => {
                    let piece = transfer.take_piece(endpoint, len, &self.bytes)?;
                    return piece
                        .map_or(Ok(None), |(ends, span)| job(ends, span, Some(Pieces::of(len).count())));
                }
                Step::Copy { from, to, mut span } => {
                    let mut ends = transfer.ends(from, to, &self.bytes);
                    if let (Some(Visit::Wire(inbound)), Place::Window) = (&transfer.visit, from) {
                        let (staged, len) = inbound.staged(span);
                        (ends.addresses[0], span.len) = (Area::holding(span.offset, staged).address, len);
                    }
                    match span.len {
                        0 => {}
                        len if long || len <= SHORT => return job(ends, span, None),
                        _ => break,
                    }
                }
                Step::Transmit(place, span, ready) => {
                    if !transfer.transmit(place, span, ready == UP, &self.bytes) {
                        break;
                    }
                }
                _ => break,
            }
            transfer.next += 1;
        }
        Ok(None)
    }
}

impl State {
    /// Runs an operation's CPU steps until they would have copied more than is short. If `long`, it returns the job
    /// that it has stopped at, to be run unlocked and then [finished](Self::finish_job).
    pub fn run_cpu_steps(&mut self, endpoint: &Endpoint, id: OpId, long: bool) -> Option<Job> {
        let mut copied = 0;
        loop {
            let op = self.op(id);
            let transfer = op.transfer.as_ref().filter(|transfer| op.is_live() && !transfer.copying)?;
            if transfer.by_cpu() && (op.status.is_none() || !op.is_reached()) {
                return None;
            }
            if transfer.next == 0 && op.spoiler().is_some() || transfer.cause(&endpoint.shared).is_some() {
                self.doom_if_hopeless(endpoint, id);
                return None;
            }
            let job = match op.next_job(endpoint, id, long) {
                Ok(job) => job,
                Err(error) => {
                    self.doom(id, error, None);
                    return None;
                }
            };
            let transfer = op.transfer.as_mut()?;
            let Some(job) = job else {
                let finished = transfer.by_cpu() && !transfer.has_cpu_steps();
                transfer.own_slot(&endpoint.shared).filter(|_| finished)?.finished.raise(UP);
                return None;
            };
            copied += job.span.len;
            if copied > SHORT {
                transfer.copying = long;
                return long.then_some(job);
            }
            transfer.copying = true;
            // SAFETY: the operation is marked as copying.
            let result = unsafe { job.run() };
            self.finish_job(endpoint, &job, result);
        }
    }

    pub fn finish_job(&mut self, endpoint: &Endpoint, job: &Job, result: io::Result<()>) {
        let Some(transfer) = &mut self.op(job.id).transfer else { return };
        transfer.copying = false;
        transfer.next += usize::from(result.is_ok() && job.pieces.is_none());
        if let Some((count, (slot, end))) = job.pieces.zip(transfer.slots(&endpoint.shared).next()) {
            if result.is_ok() {
                slot.finish_piece(count);
            }
            slot.exit(end);
            transfer.ring_peer();
        }
        if let Err(error) = result {
            let rank = transfer.peer.as_ref().map_or(0, |peer| peer.rank);
            self.doom(job.id, single_copy::blame(rank, &error), None);
        }
    }
}
