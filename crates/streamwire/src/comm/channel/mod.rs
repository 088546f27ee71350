//! Ordered lanes of messages that describe themselves, and whose sends never wait for their receives.
//!
//! A message is a *label* and any number of *parts*, each a staged transfer of its own. The label has the channel's
//! number as its tag, and holds the user's head and the tags of the parts. No two parts of a rank have the same tag,
//! so a message that fails halfway cannot put its channel out of step. The tag after a message's last part is for word
//! that its sender has withdrawn it.

mod inbox;
mod parcel;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use streamwire_proto::key::Key;
use streamwire_proto::ring::INLINE_LIMIT;

use self::inbox::Inbox;
pub use self::parcel::Parcel;
use super::{Comm, receiving, sending};
use crate::address::Status;
use crate::buffer::argument::{Argument, SendBuf};
use crate::endpoint::{Call, Ticket};
use crate::error::{Error, ErrorKind, Result};
use crate::group::{Numbering, Traffic};
use crate::interrupt;
use crate::stream::Stream;

const SEND: &str = "channel send";
const RECV: &str = "channel recv";

/// Begins a label. The head follows if it fits, and is otherwise the first part.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Manifest {
    first_tag: u32,
    parts: u32,
    head_len: u64,
    /// The [bits](bit) of the parts that are on streams, whose bytes may come long after their announcement.
    lagging: u64,
}

const MANIFEST: usize = size_of::<Manifest>();

impl Manifest {
    fn tag(&self, part: u32) -> u32 {
        self.first_tag.wrapping_add(part)
    }
}

/// The parts of a long message share the last one.
fn bit(part: u32) -> u64 {
    1 << part.min(63)
}

/// Makes calls that have taken something, and would lose it if they were interrupted.
fn undisturbed<T>(calls: impl FnOnce() -> T) -> T {
    interrupt::interruptible(|| false, calls)
}

fn timed_out() -> Error {
    Error::new(ErrorKind::Timeout, "no whole message came in time").in_call(RECV)
}

/// One end of a lane between two ranks. See [`Comm::channel`].
///
/// Any thread may use it, and clones are the same end.
#[derive(Clone)]
pub struct Channel {
    comm: Comm,
    peer: usize,
    id: u32,
    /// The timeout of the communicator that made it.
    usual_timeout: Option<Duration>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    inbox: Mutex<Inbox>,
    /// Parts that have been announced, and that nobody is going to receive.
    litter: Mutex<VecDeque<u32>>,
    /// The task that waits for a part, for as long as a thread watches for it.
    watcher: Mutex<Option<Waker>>,
}

impl Comm {
    /// This rank's end of the lane that it and `peer` both call `id`. It is a local call. Make each end only once.
    ///
    /// A channel's messages arrive in order, and never meet the communicator's other traffic.
    pub fn channel(&self, peer: usize, id: u32) -> Result<Channel> {
        self.check_open("channel")?;
        self.job_rank("channel", peer)?;
        Ok(Channel { comm: self.clone(), peer, id, usual_timeout: self.timeout, shared: Arc::default() })
    }
}

impl Channel {
    /// The same end, with a limit on the time from each call to its completion. `None` is no limit.
    #[must_use]
    pub fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { comm: self.comm.with_timeout(timeout), ..self.clone() }
    }

    fn call<'a>(&self, name: &'static str, traffic: Traffic, stream: Option<Stream<'a>>) -> Call<'a> {
        Call { context: traffic.beside(self.comm.context), ..self.comm.call(name, stream, true) }
    }

    /// Sends a head of any length, and parts, each as it is at this point of its stream, or now if it has none.
    ///
    /// Everything is staged, so it waits for the receiver only at a limit. If it gives up there, the receiver sees
    /// nothing of the message. After any other failure, the parts that are missing fail at the receiver.
    pub fn send<'a>(
        &self,
        head: &'a [u8],
        parts: impl IntoIterator<Item = (SendBuf<'a>, Option<Stream<'a>>)>,
    ) -> Result<()> {
        let (comm, endpoint) = (&self.comm, self.comm.endpoint());
        let (rank, fits) = (comm.job_rank(SEND, self.peer)?, MANIFEST + head.len() <= INLINE_LIMIT);
        let parts: Vec<_> = (!fits).then(|| (head.into(), None)).into_iter().chain(parts).collect();
        parts.iter().try_for_each(|(_, stream)| {
            endpoint.refuse_graphs(*stream).map_err(|error| error.in_call(SEND))
        })?;
        let count = parts.len() as u32;
        let first_tag = comm.membership.parts.fetch_add(count + 1, Ordering::Relaxed);
        let on_streams = parts.iter().zip(0..).filter(|((_, stream), _)| stream.is_some());
        let lagging = on_streams.fold(0, |bits, (_, part)| bits | bit(part));

        let mut label = [0; INLINE_LIMIT];
        let manifest = Manifest { first_tag, parts: count, head_len: head.len() as u64, lagging };
        let carried = if fits { head } else { &[] };
        label[..MANIFEST].copy_from_slice(bytemuck::bytes_of(&manifest));
        label[MANIFEST..][..carried.len()].copy_from_slice(carried);
        let call = self.call(SEND, Traffic::Label, None);
        comm.start_soon(call, sending(&label[..MANIFEST + carried.len()], self.peer, self.id))?
            .conclude(call.stream)?;

        for ((data, stream), part) in parts.into_iter().zip(0..) {
            let call = Call { deadline: call.deadline, ..self.call(SEND, Traffic::Part, stream) };
            if let Err(error) = self.send_part(call, data, manifest.tag(part)) {
                let withdraws = matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Limit);
                for part in withdraws.then_some(count).into_iter().chain(part..count) {
                    let key = Key { context: call.context, source: endpoint.rank, tag: manifest.tag(part) };
                    undisturbed(|| endpoint.send_failure(rank, key, None));
                }
                return Err(error);
            }
        }
        Ok(())
    }

    fn send_part<'a>(&self, call: Call<'a>, data: SendBuf<'a>, tag: u32) -> Result<()> {
        if !matches!(data.0, Argument::Borrowed { len: ..=INLINE_LIMIT, .. }) && call.stream.is_none() {
            // The part is announced once it has room, and giving it up then would fail it at the receiver.
            let ticket = self.comm.start_one(call, sending(data, self.peer, tag))?;
            if let Ticket::Pending(handle) = &ticket {
                handle.set_deadline(self.lasting(None).deadline);
            }
            return undisturbed(|| ticket.conclude(None));
        }
        self.comm.start_soon(call, sending(data, self.peer, tag))?.conclude(call.stream)
    }

    /// Drops a parcel's remaining parts now, where dropping the parcel leaves that to the next receive.
    #[doc(hidden)]
    pub fn discard(&self, parcel: Parcel) -> Result<()> {
        drop(parcel);
        self.discard_litter()
    }

    fn probe(&self, call: &Call<'_>, tag: u32) -> Result<Option<Status>> {
        let Comm { group, .. } = &self.comm;
        let what = call.operation(group, false, Some(self.comm.job_rank(RECV, self.peer)?), Some(tag));
        let found = self.comm.endpoint().probe(what, group, call.blocking, call.deadline);
        found.map_err(|error| group.error(error).during(what))
    }

    /// The length of a part, if the sender has announced it and no receive has taken it.
    fn announced(&self, tag: u32) -> Result<Option<usize>> {
        let call = Call { blocking: false, ..self.call(RECV, Traffic::Part, None) };
        Ok(self.probe(&call, tag)?.map(|status| status.nbytes))
    }

    /// Their staging may be what the sender's next message is waiting for.
    fn discard_litter(&self) -> Result<()> {
        loop {
            let Some(tag) = self.shared.litter.lock().pop_front() else { return Ok(()) };
            // It is truncated, which drops it, or has failed at the sender.
            let dropped = undisturbed(|| {
                self.comm.start_soon(self.lasting(None), receiving(&mut [0u8; 0], self.peer, tag))?.wait(None)
            });
            if let Err(error) = dropped
                && matches!(self.announced(tag), Ok(Some(_)))
            {
                self.shared.litter.lock().push_front(tag);
                return Err(error);
            }
        }
    }
}

impl std::fmt::Debug for Channel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Channel").field("peer", &self.peer).field("id", &self.id).finish_non_exhaustive()
    }
}
