//! Plain messages in graphs. Each is matched once, as the message that it would be, and becomes a pair that its graph
//! owns.

use std::sync::Arc;

use smallvec::SmallVec;
use streamwire_proto::bell::Urgency;
use streamwire_proto::desk::Act;
use streamwire_proto::key::{Key, Pattern};
use streamwire_proto::partition::Cut;
use streamwire_proto::ring::{Body, Envelope};
use streamwire_proto::route::Path;

use super::end::{End, Hold, Holder};
use super::gpu::{self, Job};
use super::note::Note;
use super::request::Terms;
use crate::address::Status;
use crate::buffer::storage::{Extent, Location, Storage};
use crate::buffer::uses::{Leases, User};
use crate::cuda::capture::Capture;
use crate::cuda::script::Script;
use crate::endpoint::block::Cue;
use crate::endpoint::call::Posted;
use crate::endpoint::collectives::mismatch;
use crate::endpoint::entry::Entry;
use crate::endpoint::inbox::status_of;
use crate::endpoint::remote::Tally;
use crate::endpoint::state::State;
use crate::endpoint::stock::Stall;
use crate::endpoint::vigil::Subject;
use crate::endpoint::{Call, Endpoint};
use crate::error::{Error, ErrorKind, Operation, Result};
use crate::group::Numbering;
use crate::interrupt;
use crate::link::frame::Frame;
use crate::link::peer::Peer;

const ADVICE: &str =
    "capture it at both ends, or use send_init and recv_init, which work with either end in a graph";

impl State {
    fn announce_capture(&mut self, endpoint: &Endpoint, end: &End, key: Key) -> Result<(), Stall> {
        let (peer, len) = (&*end.peer, end.cut.total());
        self.admit(end.what)?;
        self.room(endpoint, peer, endpoint.config.unreceived_limit)?;
        let channel = self.channel(peer.rank);
        let Some(memory) = &peer.memory else {
            let Tally { count, bytes } = channel.ledger.announce(0);
            let (context, tag, request) = (key.context.into(), key.tag.into(), end.id.into());
            peer.tell(Frame::Captured { context, tag, len, request, count, bytes });
            return Ok(());
        };
        let envelope = Envelope { key, len, body: Body::Captured(end.id), path: Path::Replayed, claim: None };
        channel.producer.push(memory.ring_from(endpoint.rank), &envelope, &[]);
        memory.control().ring(Some(Urgency::Urgent));
        Ok(())
    }
}

impl Endpoint {
    /// Fails a captured send that has met a plain receive, and returns the error of that.
    pub(in crate::endpoint) fn refuse_capture(&self, sender: &Peer, request: u32) -> Error {
        self.tell(
            sender,
            Note::Refused(request, format!("the send is in a graph and its receive is not: {ADVICE}")),
        );
        Error::new(
            ErrorKind::Mismatch,
            format_args!("the send is in a graph and this receive is not: {ADVICE}"),
        )
    }

    /// Fails a captured send that no receive is going to take.
    pub(in crate::endpoint) fn turn_capture_away(&self, sender: &Peer, request: u32) {
        self.tell(sender, Note::ReceiveFailed(request, "its message was not received".into()));
    }

    /// Waits for the send that a captured receive matches, and takes it if it is captured too.
    fn await_capture(&self, entry: &Entry<'_>) -> Result<(Envelope, u32)> {
        let Entry { what, group, deadline, .. } = entry;
        self.reach_of(group, what.peer, *deadline)?;
        let pattern = Pattern { context: what.context, source: what.peer, tag: what.tag };
        self.block_for(
            || Subject::message(what),
            Cue::Envelope,
            *deadline,
            |state| {
                let mut look = || {
                    state.admit(*what)?;
                    let Some((position, message)) = state.find_message(self, pattern, false) else {
                        state.check_label(what)?;
                        // Only with the rings empty is it sure that nothing came before the end.
                        let silent = state.silence(self, group, what.peer).filter(|_| !state.has_mail(self));
                        return silent.map_or(Ok(None), |rank| Err(state.loss(rank)));
                    };
                    let (envelope, source) = (message.envelope, message.envelope.key.source);
                    let outcome = match envelope.body {
                        Body::Captured(request) => Ok(Some((envelope, request))),
                        Body::Failed => Err(Error::new(
                            ErrorKind::Aborted,
                            format_args!("rank {source} gave the transfer up"),
                        )),
                        _ => {
                            return Err(Error::new(
                                ErrorKind::Mismatch,
                                format_args!("the receive is in a graph and its send is not: {ADVICE}"),
                            ));
                        }
                    };
                    state.unexpected.remove(position);
                    state.count_received(self, &envelope);
                    outcome
                };
                let late = || Error::new(ErrorKind::Timeout, "no such send was captured in time");
                look().transpose().or_else(|| interrupt::is_late(*deadline).then(|| Err(late())))
            },
        )
    }

    fn captured_end(self: &Arc<Self>, entry: &mut Entry<'_>, extent: Extent) -> Result<Hold> {
        let mut terms = Terms {
            what: entry.what,
            group: entry.group.clone(),
            partitions: None,
            deadline: entry.deadline,
            captured: Some(None),
        };
        let mut status = Status {
            source: Some(self.rank as usize),
            tag: entry.key(self).tag,
            nbytes: extent.footprint.len(),
            path: Path::Replayed,
        };
        if !entry.what.sends {
            let (envelope, request) = self.await_capture(entry)?;
            let (Key { source, tag, .. }, len, capacity) =
                (envelope.key, envelope.len as usize, extent.footprint.len());
            let refusal = match len {
                _ if len != capacity && entry.what.label().is_some() => Some(mismatch(source, false)),
                _ if len > capacity => Some(Error::truncated(len as u64, capacity as u64)),
                _ => None,
            };
            if let Some(error) = refusal {
                self.tell(self.sender(&envelope), Note::ReceiveFailed(request, error.to_string()));
                return Err(error);
            }
            terms.what = Operation {
                peer: Some(source),
                shown: entry.group.rank(source),
                tag: Some(tag),
                ..terms.what
            };
            (terms.captured, status) = (Some(Some(request)), status_of(&envelope));
        }
        let cut = Cut { count: 1, size: status.nbytes as u64 };
        let end = End::new(self, &terms, extent, cut, terms.what.peer.unwrap_or_default()).inspect_err(
            |error| {
                if let Some((sender, request)) =
                    terms.what.peer.and_then(|rank| self.peer(rank)).zip(terms.captured.flatten())
                {
                    self.tell(sender, Note::ReceiveFailed(request, error.to_string()));
                }
            },
        )?;
        let hold = Hold::new(self, &end, Holder::Program);
        end.enlist(self);
        end.engage(self);
        if entry.what.sends {
            let key = entry.key(self);
            self.persist(entry.what, entry.deadline, false, &mut None, |state| {
                state.announce_capture(self, &end, key)
            })?;
        }
        entry.posted = Posted::Done(status);
        Ok(hold)
    }

    /// Adds the messages of a call to a graph. The sends come first.
    pub(in crate::endpoint) fn capture_entries(
        self: &Arc<Self>,
        call: &Call<'_>,
        capture: &Capture,
        entries: &mut [Entry<'_>],
    ) -> Result<()> {
        let Some(gpu) = &self.gpu else { unreachable!("a rank that captures has a GPU") };
        let (mut leases, mut extents) = (Leases::new(), Vec::new());
        for entry in entries.iter().filter(|entry| !entry.null) {
            let mut extent = || match (&entry.view, &entry.bytes.location) {
                _ if !call.blocking => Err(Capture::refusal()),
                (Some(view), _) => {
                    leases.push(capture.lease(view, !entry.what.sends, User::Transfer(entry.what))?);
                    view.extent(!entry.what.sends)
                }
                (None, Location::Device(allocation)) if entry.bytes.len == 0 => Ok(Extent {
                    storage: Arc::new(Storage::on_device(0, *allocation, ())?),
                    footprint: (0..0).into(),
                }),
                _ => Err(Error::invalid("a graph outlives a borrowed slice: use a Buffer")),
            };
            extents.push(
                Script::check_capture(gpu).and_then(|()| extent()).map_err(|error| entry.blame(error))?,
            );
        }
        let mut holds = Vec::new();
        for (entry, extent) in entries.iter_mut().filter(|entry| !entry.null).zip(extents) {
            holds.push(self.captured_end(entry, extent).map_err(|error| entry.blame(error))?);
        }

        let mut jobs = Vec::new();
        for Hold { end, .. } in &holds {
            end.join(self, capture, call.deadline, true);
            let ready = end.what.sends.then_some(Act::Ready(0..1));
            let job =
                |act| Job { end, act, fresh: SmallVec::from([end.cut.all()]), by_kernels: end.may_link };
            jobs.extend([Some(Act::Start), ready, Some(Act::Wait)].into_iter().flatten().map(job));
        }
        gpu.device.bind()?;
        let queued = gpu::capture(self, gpu, capture, &jobs);
        holds.iter().for_each(|hold| hold.end.watch(self));
        queued
    }
}
