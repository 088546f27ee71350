//! A message that has been sent, and the receiving of its parts.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use streamwire_proto::route::{Path, Reason};

use super::{Channel, MANIFEST, Manifest, RECV, Shared, bit, timed_out, undisturbed};
use crate::address::Status;
use crate::buffer::Buffer;
use crate::buffer::argument::{Argument, RecvBuf, SendBuf};
use crate::comm::on_stream::Receipt;
use crate::comm::{deadline_after, receiving};
use crate::endpoint::{Call, Handle, Ticket};
use crate::error::{Error, Result};
use crate::group::Traffic;
use crate::stream::Stream;

/// A receive into the channel's own memory.
pub(super) struct Held {
    ticket: Ticket,
    pub(super) bytes: Buffer<u8>,
}

impl Held {
    pub(super) fn outcome_by(
        &mut self,
        look: impl FnOnce(&Handle) -> Option<Result<Status>>,
    ) -> Option<Result<Status>> {
        let outcome = match &self.ticket {
            Ticket::Over(outcome) => outcome.clone(),
            Ticket::Pending(handle) => look(handle)?,
        };
        self.ticket = Ticket::Over(outcome.clone());
        Some(outcome)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Ticket::Pending(handle) = &self.ticket {
            handle.abandon();
            // Nothing depended on it, so its failure is not one that the exit status has to show.
            handle.test(None);
        }
    }
}

pub(super) struct Message {
    pub(super) manifest: Manifest,
    pub(super) head: Vec<u8>,
    pub(super) left: Range<u32>,
    pub(super) held: BTreeMap<u32, Held>,
}

impl Message {
    pub(super) fn of_label(label: &[u8]) -> Self {
        let manifest: Manifest = bytemuck::pod_read_unaligned(&label[..MANIFEST]);
        Self { manifest, head: label[MANIFEST..].to_vec(), left: 0..manifest.parts, held: BTreeMap::new() }
    }

    /// The tags of the parts that are still in the sender's staging.
    pub(super) fn staged(&self) -> impl Iterator<Item = u32> {
        self.left.clone().filter(|part| !self.held.contains_key(part)).map(|part| self.manifest.tag(part))
    }
}

/// A message that has been sent. Dropping it discards the parts that have not been [received](Channel::recv_part).
pub struct Parcel {
    pub(super) message: Message,
    /// The number of the first part that is not the head.
    pub(super) first: u32,
    pub(super) shared: Arc<Shared>,
}

impl Parcel {
    /// The bytes that the sender gave to describe the message.
    pub fn head(&self) -> &[u8] {
        &self.message.head
    }

    /// How many parts are still to be received.
    pub fn parts(&self) -> usize {
        self.message.left.len()
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        if !self.message.left.is_empty() {
            self.shared.litter.lock().extend(self.message.staged());
        }
    }
}

impl Channel {
    pub(super) fn receive_aside(&self, traffic: Traffic, tag: u32, len: usize) -> Result<Held> {
        let bytes = Buffer::from(vec![0; len]);
        let call = Call { blocking: false, deadline: None, ..self.call(RECV, traffic, None) };
        match self.comm.start_one(call, receiving(&bytes, self.peer, tag))? {
            Ticket::Over(Err(error)) => Err(error),
            ticket => Ok(Held { ticket, bytes }),
        }
    }

    /// Starts to receive a part that has been announced into the channel's own memory.
    pub(super) fn hold(&self, message: &mut Message, part: u32) -> Result<()> {
        if !message.held.contains_key(&part) {
            let tag = message.manifest.tag(part);
            let len = self.announced(tag)?.unwrap_or_default();
            message.held.insert(part, self.receive_aside(Traffic::Part, tag, len)?);
        }
        Ok(())
    }

    fn check_own(&self, parcel: &Parcel, has_part: bool) -> Result<()> {
        match has_part && Arc::ptr_eq(&parcel.shared, &self.shared) {
            true => Ok(()),
            false => Err(Error::invalid("the parcel has no part left on this channel").in_call(RECV)),
        }
    }

    /// Whether [`Self::recv_part`] can take all the parts that are left without waiting for the sender's streams. If
    /// not, `waker` is woken when it is worth asking again.
    ///
    /// `by_thread` says which of them, counted from the next, are going to be received without a stream. Those that
    /// were sent on one go through host memory of the channel's, at the cost of a copy.
    pub fn poll_parts(
        &self,
        parcel: &mut Parcel,
        by_thread: impl Fn(usize) -> bool,
        waker: Option<&Waker>,
    ) -> Result<bool> {
        self.check_own(parcel, true)?;
        let message = &mut parcel.message;
        for (index, part) in message.left.clone().enumerate() {
            if message.manifest.lagging & bit(part) != 0 && by_thread(index) {
                self.hold(message, part)?;
            }
        }
        Ok(message.held.values_mut().all(|held| held.outcome_by(|handle| handle.test(waker)).is_some()))
    }

    /// Receives the parcel's next part, on `stream` if there is one.
    ///
    /// A part that has begun to arrive is lost if it is given up, so a [timeout](Self::with_timeout) can only lengthen
    /// the communicator's here. To wait for the sender's stream with no such risk, use [`Self::poll_parts`] first.
    pub fn recv_part<'a>(
        &self,
        parcel: &mut Parcel,
        into: impl Into<RecvBuf<'a>>,
        stream: Option<Stream<'a>>,
    ) -> Result<Receipt> {
        self.check_own(parcel, parcel.parts() > 0)?;
        self.comm.endpoint().refuse_graphs(stream).map_err(|error| error.in_call(RECV))?;
        let (message, call) = (&mut parcel.message, self.lasting(stream));
        let part = message.left.start;
        if let Some(held) = message.held.get_mut(&part) {
            let outcome = held.outcome_by(|handle| handle.wait_until(call.deadline)).ok_or_else(timed_out)?;
            let receipt = match outcome {
                Ok(status) => Ok(self.deliver(&held.bytes, status, into.into(), call)?),
                Err(error) => Err(error),
            };
            message.held.remove(&part);
            message.left.start += 1;
            return receipt;
        }
        let tag = message.manifest.tag(part);
        let item = receiving(into, self.peer, tag);
        if let Some(status) = self.comm.transfer_at_once(&call, &item)? {
            message.left.start += 1;
            return Ok(Receipt(Ok(status)));
        }
        let ticket = match self.comm.start_one(call, item)? {
            Ticket::Over(Err(error)) if matches!(self.announced(tag), Ok(Some(_))) => return Err(error),
            ticket => ticket,
        };
        message.left.start += 1;
        match stream {
            None if message.manifest.lagging & bit(part) == 0 => undisturbed(|| ticket.receipt(None)),
            _ => ticket.receipt(stream),
        }
    }

    /// Makes the part that was received last the next one again, for a message that has to be left to a later receive.
    /// `data` is where it was received, and is copied on `stream` if there is one.
    #[doc(hidden)]
    pub fn put_back<'a>(
        &self,
        parcel: &mut Parcel,
        data: impl Into<SendBuf<'a>>,
        stream: Option<Stream<'a>>,
    ) -> Result<()> {
        if parcel.message.left.start == parcel.first || !Arc::ptr_eq(&parcel.shared, &self.shared) {
            return Err(
                Error::invalid("no part of the parcel has been received on this channel").in_call(RECV)
            );
        }
        let data = data.into();
        let nbytes = data.0.nbytes();
        let bytes = Buffer::from(vec![0; nbytes]);
        if let (Argument::Borrowed { address, .. }, None) = (&data.0, stream) {
            // SAFETY: these are the bytes of the borrowed slice, whose elements have no padding.
            bytes.copy_from(unsafe { std::slice::from_raw_parts(*address as *const u8, nbytes) })?;
        } else {
            undisturbed(|| self.comm.copy_as(self.lasting(stream), data.0, RecvBuf::from(&bytes).0))?;
        }
        let status = Status { source: Some(self.peer), tag: 0, nbytes, path: Path::Staged(Reason::Channel) };
        parcel.message.left.start -= 1;
        parcel
            .message
            .held
            .insert(parcel.message.left.start, Held { ticket: Ticket::Over(Ok(status)), bytes });
        Ok(())
    }

    /// A call that takes a part.
    pub(super) fn lasting<'a>(&self, stream: Option<Stream<'a>>) -> Call<'a> {
        let timeout = self.comm.timeout.zip(self.usual_timeout).map(|(own, usual)| own.max(usual));
        Call { deadline: deadline_after(timeout), ..self.call(RECV, Traffic::Part, stream) }
    }

    fn deliver<'a>(
        &self,
        held: &Buffer<u8>,
        status: Status,
        into: RecvBuf<'a>,
        call: Call<'a>,
    ) -> Result<Receipt> {
        match (&into.0, call.stream) {
            (&Argument::Borrowed { address, len, .. }, None) if held.len() <= len => {
                let bytes = undisturbed(|| held.read())?;
                // SAFETY: these are bytes of the mutably borrowed slice, whose elements may hold any bits.
                unsafe { std::slice::from_raw_parts_mut(address as *mut u8, bytes.len()) }
                    .copy_from_slice(&bytes);
                Ok(Receipt(Ok(status)))
            }
            _ => undisturbed(|| self.comm.copy_as(call, SendBuf::from(held).0, into.0)),
        }
    }
}

impl std::fmt::Debug for Parcel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Parcel").field("parts", &self.parts()).finish_non_exhaustive()
    }
}
