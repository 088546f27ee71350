//! The wait for a channel's next message.
//!
//! A receive waits only in ways that take nothing, or into memory of the channel's own, so it may be given up at any
//! time. It hands out a message once all the parts are announced. If the sender stalls before that, it may be for want
//! of the staging that the earlier parts take, so the receiver *holds* those in its own memory.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use streamwire_proto::ring::INLINE_LIMIT;

use super::parcel::{Held, Message};
use super::{Channel, Parcel, RECV, Shared, timed_out, undisturbed};
use crate::address::Status;
use crate::comm::receiving;
use crate::endpoint::{Call, Handle};
use crate::error::{Error, ErrorKind, Result};
use crate::group::Traffic;
use crate::idle::poll_until;
use crate::interrupt;

/// A sender has stalled if it announces no part for this long, beyond the time to stage the last one.
const STALL: Duration = Duration::from_millis(10);
const STAGING_NANOS_PER_BYTE: u64 = 2;
/// How long a thread watches for a part before it has its task ask again.
const WATCH: Duration = Duration::from_secs(1);

/// What one receive leaves to the next.
#[derive(Default)]
pub(super) struct Inbox {
    /// A receive of the next label, made for a task that waits.
    posted: Option<Held>,
    arriving: Option<Arriving>,
    /// What a poll has failed with.
    trouble: Option<Error>,
}

/// A message whose label has come.
struct Arriving {
    message: Message,
    /// How many parts are known to be announced.
    announced: u32,
    /// When the sender counts as stalled, unless all of those are held.
    stalls: Option<Instant>,
}

enum Progress {
    Whole,
    Withdrawn,
    /// There is nothing to do before the part with this tag is announced, or before that time.
    Awaits(u32, Option<Instant>),
}

impl Channel {
    /// Whether [`Self::recv`] would find a message, or fail, without waiting for the sender. If not, `waker` is woken
    /// when it is worth asking again, in place of any earlier one.
    pub fn poll(&self, waker: Option<&Waker>) -> bool {
        let Some(mut inbox) = self.shared.inbox.try_lock() else {
            // Another thread is receiving, and says nothing when it is done.
            waker.inspect(|waker| waker.wake_by_ref());
            return false;
        };
        if inbox.trouble.is_some() {
            return true;
        }
        let label = |posted: &mut Option<Held>| {
            if posted.is_none() {
                *posted = Some(self.receive_aside(Traffic::Label, self.id, INLINE_LIMIT)?);
            }
            Self::take_label(posted, |handle| handle.test(waker))
        };
        let part = |tag, until| {
            waker.inspect(|waker| self.watch(tag, until, waker));
            Ok(false)
        };
        self.advance(&mut inbox, label, part).unwrap_or_else(|error| {
            inbox.trouble = Some(error);
            true
        })
    }

    /// Waits for the next message, which takes the sender's call but not its streams. If it runs out of time or is
    /// interrupted, the message stays the next one.
    pub fn recv(&self) -> Result<Parcel> {
        let call = self.call(RECV, Traffic::Label, None);
        let mut inbox = self.take_turn(&call)?;
        inbox.trouble.take().map_or(Ok(()), Err)?;
        let label = |posted: &mut Option<Held>| match posted {
            Some(_) => Self::take_label(posted, |handle| handle.wait_until(call.deadline)),
            None => self.wait_for_label(&call).map(Some),
        };
        let part = |tag, until: Option<Instant>| {
            if interrupt::is_late(call.deadline) {
                return Ok(false);
            }
            let deadline = [until, call.deadline].into_iter().flatten().min();
            match self.probe(&Call { deadline, ..self.call(RECV, Traffic::Part, None) }, tag) {
                Err(error) if error.kind() != ErrorKind::Timeout || !interrupt::is_late(deadline) => {
                    Err(error)
                }
                _ => Ok(true),
            }
        };
        let is_whole = self.advance(&mut inbox, label, part)?;
        let Arriving { message, .. } = inbox.arriving.take_if(|_| is_whole).ok_or_else(timed_out)?;
        drop(inbox);

        let mut parcel = Parcel { message, first: 0, shared: Arc::clone(&self.shared) };
        let head_len = parcel.message.manifest.head_len as usize;
        if parcel.head().len() != head_len {
            let mut head = vec![0u8; head_len];
            undisturbed(|| self.with_timeout(None).recv_part(&mut parcel, &mut head, None))?;
            (parcel.message.head, parcel.first) = (head, 1);
        }
        Ok(parcel)
    }

    fn take_turn(&self, call: &Call<'_>) -> Result<MutexGuard<'_, Inbox>> {
        let mut turn = None;
        poll_until(|| {
            turn = self.shared.inbox.try_lock();
            turn.is_some() || interrupt::is_late(call.deadline)
        });
        turn.ok_or_else(timed_out)
    }

    /// Says whether the next message is whole. `label` gets the next label if it can, and `part` waits as
    /// [`Progress::Awaits`] asks, or says that it will not.
    fn advance(
        &self,
        inbox: &mut Inbox,
        label: impl Fn(&mut Option<Held>) -> Result<Option<Message>>,
        part: impl Fn(u32, Option<Instant>) -> Result<bool>,
    ) -> Result<bool> {
        loop {
            self.discard_litter()?;
            if inbox.arriving.is_none() {
                inbox.arriving =
                    label(&mut inbox.posted)?.map(|message| Arriving { message, announced: 0, stalls: None });
            }
            let Some(arriving) = &mut inbox.arriving else { return Ok(false) };
            match self.survey(arriving)? {
                Progress::Whole => return Ok(true),
                Progress::Withdrawn => {
                    arriving.message.left.end += 1;
                    self.shared.litter.lock().extend(arriving.message.staged());
                    inbox.arriving = None;
                }
                Progress::Awaits(tag, until) if !part(tag, until)? => return Ok(false),
                Progress::Awaits(..) => {}
            }
        }
    }

    fn wait_for_label(&self, call: &Call<'_>) -> Result<Message> {
        let mut label = [0; INLINE_LIMIT];
        let at_once = self.comm.transfer_at_once(call, &receiving(&mut label, self.peer, self.id))?;
        let status = match at_once {
            Some(status) => status,
            None => {
                self.probe(call, self.id)?;
                let item = receiving(&mut label, self.peer, self.id);
                undisturbed(|| self.comm.start_soon(Call { deadline: None, ..*call }, item)?.wait(None))?
            }
        };
        Ok(Message::of_label(&label[..status.nbytes]))
    }

    fn take_label(
        posted: &mut Option<Held>,
        look: impl FnOnce(&Handle) -> Option<Result<Status>>,
    ) -> Result<Option<Message>> {
        let outcome = posted.as_mut().and_then(|label| label.outcome_by(look));
        let Some((label, outcome)) = posted.take_if(|_| outcome.is_some()).zip(outcome) else {
            return Ok(None);
        };
        let nbytes = outcome?.nbytes;
        Ok(Some(Message::of_label(&label.bytes.read()?[..nbytes])))
    }

    /// Finds how far the sender has come, and holds the parts so far if it has stalled.
    fn survey(&self, Arriving { message, announced, stalls }: &mut Arriving) -> Result<Progress> {
        let manifest = message.manifest;
        let Some(last) = manifest.parts.checked_sub(1) else { return Ok(Progress::Whole) };
        if let Some(nbytes) = self.announced(manifest.tag(last))? {
            // Word of a failure has no bytes.
            let is_withdrawn = nbytes == 0 && self.announced(manifest.tag(manifest.parts))?.is_some();
            return Ok(if is_withdrawn { Progress::Withdrawn } else { Progress::Whole });
        }
        while *announced < last
            && let Some(nbytes) = self.announced(manifest.tag(*announced))?
        {
            let staging = Duration::from_nanos(nbytes as u64 * STAGING_NANOS_PER_BYTE);
            (*announced, *stalls) = (*announced + 1, Some(Instant::now() + STALL + staging));
        }
        if stalls.is_some_and(|at| Instant::now() >= at) {
            (message.held.len() as u32..*announced).try_for_each(|part| self.hold(message, part))?;
            *stalls = None;
        }
        Ok(Progress::Awaits(manifest.tag(if stalls.is_some() { last } else { *announced }), *stalls))
    }

    /// Wakes a task when a part is announced, or at `until`. No receive can be posted to do that, since only the
    /// program knows where the part is to go.
    fn watch(&self, tag: u32, until: Option<Instant>, waker: &Waker) {
        if self.shared.watcher.lock().replace(waker.clone()).is_some() {
            return;
        }
        let wake = |shared: &Shared| {
            let waker = shared.watcher.lock().take();
            waker.into_iter().for_each(Waker::wake);
        };
        let Ok(peer) = self.comm.job_rank(RECV, self.peer) else { return wake(&self.shared) };
        let what =
            self.call(RECV, Traffic::Part, None).operation(&self.comm.group, false, Some(peer), Some(tag));
        let (endpoint, shared) = (Arc::clone(self.comm.endpoint()), Arc::downgrade(&self.shared));
        let deadline = until.into_iter().fold(Instant::now() + WATCH, Instant::min);
        let watcher = std::thread::Builder::new().name("sw-channel".into()).spawn(move || {
            endpoint.watch_for(what, deadline);
            shared.upgrade().inspect(|shared| wake(shared));
        });
        if watcher.is_err() {
            wake(&self.shared);
        }
    }
}
