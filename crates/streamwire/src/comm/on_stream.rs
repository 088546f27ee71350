//! The calls that a stream orders.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytemuck::Pod;

use super::request::StreamRequest;
use super::{Comm, List, barrier, receiving, sending};
use crate::address::{Destination, Source, Status, TagFilter};
use crate::buffer::Buffer;
use crate::buffer::argument::{RecvBuf, SendBuf};
use crate::endpoint::{Handle, Item, Ticket};
use crate::error::Result;
use crate::stream::Stream;

/// A communicator's calls, queued on a stream. See [`Comm::on`].
///
/// Each call is matched at once and returns before it runs. If it fails later, its waits are ended so that the
/// stream drains, and everything queued behind it fails too, at both ends. The failure is returned by the next call
/// on that stream or with that peer, by [`Comm::check`], or by an access to a buffer that it has spoiled.
#[derive(Clone, Copy)]
pub struct OnStream<'a> {
    pub(super) comm: &'a Comm,
    pub(super) stream: Stream<'a>,
}

/// Tells of a transfer that its stream waits for. It may be dropped at any time.
pub struct Receipt(pub(super) Result<Status, Handle>);

impl Receipt {
    pub(super) fn new(ticket: Ticket) -> Result<Self> {
        match ticket {
            Ticket::Over(outcome) => outcome.map(|status| Self(Ok(status))),
            Ticket::Pending(handle) => Ok(Self(Err(handle))),
        }
    }

    /// Blocks until the message is matched, which takes the other end's call but not its stream.
    pub fn status(&self) -> Result<Status> {
        self.0.as_ref().map_or_else(Handle::status, |status| Ok(*status))
    }

    /// The status, if the transfer is over. It never blocks.
    pub fn test(&self) -> Result<Option<Status>> {
        self.0.as_ref().map_or_else(|handle| handle.test(None).transpose(), |status| Ok(Some(*status)))
    }

    /// Blocks until the transfer is over.
    pub fn synchronize(self) -> Result<Status> {
        self.0.or_else(|handle| handle.wait(None))
    }
}

/// It is ready when the transfer is over.
impl Future for &Receipt {
    type Output = Result<Status>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let outcome = self
            .0
            .as_ref()
            .map_or_else(|handle| handle.test(Some(context.waker())), |status| Some(Ok(*status)));
        outcome.map_or(Poll::Pending, Poll::Ready)
    }
}

impl std::fmt::Debug for Receipt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Receipt").finish_non_exhaustive()
    }
}

impl<'a> OnStream<'a> {
    fn post<'b>(self, name: &'static str, blocking: bool, item: Item<'b>) -> Result<Ticket>
    where
        'a: 'b,
    {
        self.comm.start_one(self.comm.call(name, Some(self.stream), blocking), item)
    }

    /// Queues a send. Work that is queued after it may overwrite the data.
    pub fn send<'b>(self, data: impl Into<SendBuf<'b>>, to: impl Into<Destination>, tag: u32) -> Result<()>
    where
        'a: 'b,
    {
        Receipt::new(self.post("send", true, sending(data, to, tag))?).map(drop)
    }

    /// Queues a receive. Work that is queued after it sees the message.
    pub fn recv<'b>(
        self,
        into: impl Into<RecvBuf<'b>>,
        from: impl Into<Source>,
        tag: impl Into<TagFilter>,
    ) -> Result<Receipt>
    where
        'a: 'b,
    {
        Receipt::new(self.post("recv", true, receiving(into, from, tag))?)
    }

    /// Starts a send when the stream gets here. The stream goes on beside it until the request's `wait`.
    pub fn isend<T: Pod>(
        self,
        data: &Buffer<T>,
        to: impl Into<Destination>,
        tag: u32,
    ) -> Result<StreamRequest> {
        StreamRequest::new(self, self.post("isend", false, sending(data, to, tag))?)
    }

    /// Starts a receive when the stream gets here. The stream goes on beside it until the request's `wait`.
    pub fn irecv<T: Pod>(
        self,
        into: &Buffer<T>,
        from: impl Into<Source>,
        tag: impl Into<TagFilter>,
    ) -> Result<StreamRequest> {
        StreamRequest::new(self, self.post("irecv", false, receiving(into, from, tag))?)
    }

    /// Queues any number of sends and receives as one operation, each given as `(buffer, peer, tag)`. No order
    /// among them can deadlock, and with kernels a halo exchange is one launch.
    pub fn exchange<'b>(
        self,
        sends: impl IntoIterator<Item = (impl Into<SendBuf<'b>>, impl Into<Destination>, u32)>,
        recvs: impl IntoIterator<Item = (impl Into<RecvBuf<'b>>, impl Into<Source>, impl Into<TagFilter>)>,
    ) -> Result<List<Receipt>>
    where
        'a: 'b,
    {
        let sends = sends.into_iter().map(|(data, to, tag)| sending(data, to, tag));
        let recvs = recvs.into_iter().map(|(into, from, tag)| receiving(into, from, tag));
        self.comm.start_many(self.comm.call("exchange", Some(self.stream), true), sends, recvs, Receipt::new)
    }

    /// Keeps a buffer's memory alive for all that is queued so far, whether or not that has declared its use.
    #[doc(hidden)]
    pub fn keep<T: Pod>(self, buffer: &Buffer<T>) -> Result<()> {
        self.comm.endpoint().keep(self.stream, &buffer.view())
    }

    /// Queues a barrier: the stream passes it once every rank's stream, or thread, has reached its own.
    pub fn barrier(self) -> Result<()> {
        barrier::run(self.comm, Some(self.stream))
    }
}
