//! A CPU's part of an access, as steps that never block.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use streamwire_proto::shape::{Shape, rects};

use super::attachment::Attachment;
use super::note::{Tie, revoked};
use super::relay::{Step, Timer};
use super::serve::{self, Piece};
use super::signals;
use crate::buffer::area::{self, Area};
use crate::endpoint::Endpoint;
use crate::endpoint::op::Spot;
use crate::error::{Error, ErrorKind, Operation, Result};
use crate::group::Numbering;
use crate::link::frame::{self, Frame};
use crate::link::single_copy;

/// The most that one step copies, so that other jobs get their turn.
const SLICE: u64 = 4 << 20;
/// The most that may be on its way to the owner or back, and how much of it goes without asking for an answer.
const WINDOW: u64 = 8 << 20;
const UNASKED: u64 = 1 << 20;
/// What a frame counts for, beside its bytes.
const FRAME: u64 = 256;

/// The accesses that the owner serves. Each is numbered by how much has been sent with it.
#[derive(Default)]
pub(super) struct Wire {
    sent: u64,
    asked: u64,
    answered: u64,
    /// What gets have brought.
    answers: BTreeMap<u64, Vec<u8>>,
}

impl Attachment {
    /// Sends a frame, and returns its number. The wire is locked meanwhile, so that frames go in that order.
    fn transmit(
        &self,
        endpoint: &Endpoint,
        wire: &mut Wire,
        len: u64,
        [mut kind, signal, table]: [u64; 3],
        payload: &[u8],
    ) -> u64 {
        wire.sent += FRAME + len;
        if kind & serve::ASKS != 0 || wire.sent - wire.asked >= UNASKED {
            (kind, wire.asked) = (kind | serve::ASKS, wire.sent);
        }
        let Tie { region, attachment } = self.tie;
        endpoint.convey(
            &self.peer,
            Frame::Access { region, attachment, number: wire.sent, kind, signal, table },
            payload,
        );
        wire.sent
    }

    /// Has the owner answer for all that has been sent.
    pub(super) fn ask_for_all(&self, endpoint: &Endpoint) {
        let wire = &mut self.wire.lock();
        (wire.asked < wire.sent).then(|| self.transmit(endpoint, wire, 0, [serve::ASKS, 0, 0], &[]));
    }
}

impl Wire {
    pub fn is_answered(&self) -> bool {
        self.answered == self.sent
    }

    pub fn take_answer(&mut self, number: u64, bytes: &[u8]) {
        self.answered = self.answered.max(number);
        self.answers.extend((!bytes.is_empty()).then(|| (number, bytes.to_vec())));
    }
}

/// Memory that a job keeps the shape of.
#[derive(Clone)]
pub(super) struct Patch {
    pub address: usize,
    pub shape: Option<Arc<Shape>>,
}

impl Patch {
    pub fn area(&self) -> Area<'_> {
        Area { address: self.address, shape: self.shape.as_deref() }
    }
}

#[derive(Clone)]
pub(super) struct Carry {
    pub what: Operation,
    pub near: Patch,
    /// For a region that is served, its address is an offset.
    pub far: Patch,
    /// It is memory of this process in place of the region.
    pub far_is_here: bool,
    pub positions: Range<u64>,
    pub signal: Option<usize>,
    pub flushes: bool,
    pub timer: Timer,
    /// The frames that are to be answered, each with the positions that it gets.
    pub awaited: VecDeque<(u64, Range<u64>)>,
}

impl Carry {
    /// The job's memory must be valid, and the attachment entered or being tended.
    pub fn step(&mut self, endpoint: &Endpoint, attachment: &Attachment) -> Result<Step> {
        let peer = &attachment.peer;
        let step = match &attachment.mapping().memory {
            _ if attachment.fuse.has_failed() => return Ok(Step::Stuck),
            _ if self.flushes && attachment.wire.lock().is_answered() => Ok(Step::Done),
            _ if peer.is_gone() && self.awaited.is_empty() => Err(peer.fate.loss(peer.rank)),
            _ if attachment.is_cut.load(Ordering::Acquire) => Err(revoked(peer.rank)),
            Spot::Unknown => self.by_frames(endpoint, attachment),
            spot => self.by_copying(attachment, spot),
        };
        step.map_err(|error| attachment.fuse.group.error(error).during(self.what))
    }

    fn by_copying(&mut self, attachment: &Attachment, spot: &Spot) -> Result<Step> {
        let slice = self.positions.start..self.positions.end.min(self.positions.start + SLICE);
        self.positions.start = slice.end;
        let (near, far, puts) = (self.near.area(), self.far.area(), self.what.sends);
        let (from, to) = if puts { (near, far) } else { (far, near) };
        // SAFETY: the call has checked the bounds, the near memory is kept for the job, and the owner keeps the region
        // until the attachment is cut.
        unsafe {
            match *spot {
                Spot::Remote(_, process) if !self.far_is_here => {
                    single_copy::copy(process, from, to, slice, puts)
                        .map_err(|error| single_copy::blame(attachment.peer.rank, &error))?
                }
                _ => area::copy(from, to, slice),
            }
        }
        if !self.positions.is_empty() {
            return Ok(Step::Moved);
        }
        if let Some(signal) = self.signal {
            // SAFETY: the call has checked the signal, and the owner keeps the tallies as long as the region.
            unsafe { signals::give(attachment.mapping().tallies.address(), signal) };
            attachment.peer.shared().control().ring_regions();
        }
        Ok(Step::Done)
    }

    fn by_frames(&mut self, endpoint: &Endpoint, attachment: &Attachment) -> Result<Step> {
        // Before the answers are looked at, which all come ahead of the owner's end.
        let (is_gone, mut moved) = (attachment.peer.is_gone(), false);
        while let Some((number, positions)) = self.awaited.front().cloned() {
            let mut wire = attachment.wire.lock();
            if wire.answered < number {
                break;
            }
            let bytes = wire.answers.remove(&number).unwrap_or_default();
            drop(wire);
            if bytes.len() as u64 != positions.end - positions.start {
                return Err(Error::new(ErrorKind::Aborted, "the owner's answer has the wrong length"));
            }
            // SAFETY: the answer holds these positions, and the near memory is kept for the job.
            unsafe {
                area::copy(
                    Area::holding(positions.start, bytes.as_ptr() as usize),
                    self.near.area(),
                    positions,
                )
            };
            self.awaited.pop_front();
            moved = true;
        }
        let has_more = |job: &Self| !job.positions.is_empty() || job.signal.is_some() || job.flushes;
        moved |= has_more(self) && self.send(endpoint, attachment);
        match moved {
            _ if !has_more(self) && self.awaited.is_empty() => Ok(Step::Done),
            true => Ok(Step::Moved),
            false if is_gone => Err(attachment.peer.fate.loss(attachment.peer.rank)),
            false if self.timer.has_run_out() => Err(unanswered()),
            false => Ok(Step::Stuck),
        }
    }

    /// Sends the next frame, if there is room for it.
    fn send(&mut self, endpoint: &Endpoint, attachment: &Attachment) -> bool {
        let (wire, puts) = (attachment.wire.lock(), self.what.sends);
        if wire.sent - wire.answered > WINDOW {
            return false;
        }
        drop(wire);
        let longest = if attachment.peer.memory.is_some() {
            frame::PAYLOAD as u64 - serve::TABLE
        } else {
            serve::LONGEST
        };
        let (start, mut payload) = (self.positions.start, Vec::new());
        let mut end = start;
        for rect in rects(None, self.far.shape.as_deref(), start..self.positions.end.min(start + longest))
            .take(serve::PIECES)
        {
            payload.extend(bytemuck::bytes_of(&Piece::of(rect, self.far.address as u64)));
            end += rect.width * rect.height;
        }
        let table = payload.len();
        if puts {
            payload.resize(table + (end - start) as usize, 0);
            // SAFETY: the payload has room for these positions, and the near memory is kept for the job.
            unsafe {
                area::copy(
                    self.near.area(),
                    Area::holding(start, payload[table..].as_mut_ptr() as usize),
                    start..end,
                )
            };
        }
        self.positions.start = end;
        let signal = self.signal.take_if(|_| self.positions.is_empty()).map_or(0, |signal| signal as u64 + 1);
        let is_awaited = !puts || std::mem::take(&mut self.flushes);
        let kind = if puts { serve::PUTS } else { 0 } | if is_awaited { serve::ASKS } else { 0 };
        let number = attachment.transmit(
            endpoint,
            &mut attachment.wire.lock(),
            end - start,
            [kind, signal, table as u64],
            &payload,
        );
        self.awaited.extend(is_awaited.then_some((number, start..end)));
        true
    }
}

pub(super) fn unanswered() -> Error {
    Error::new(ErrorKind::Timeout, "the access did not finish in time")
}
