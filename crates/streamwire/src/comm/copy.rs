//! Copies within a rank, each a message of the rank to itself.

use std::iter::once;
use std::sync::atomic::Ordering;

use super::on_stream::{OnStream, Receipt};
use super::{Comm, receiving, sending};
use crate::buffer::argument::{Argument, RecvBuf, SendBuf};
use crate::endpoint::Call;
use crate::error::{Error, Result};
use crate::group::Traffic;
use crate::stream::Stream;

impl Comm {
    /// Copies between any two kinds of memory, or [selections](crate::Buffer::select) of them. They have the same
    /// number of bytes, and share none.
    ///
    /// ```
    /// # let comm = streamwire::init()?;
    /// use streamwire::{Buffer, Layout};
    ///
    /// let (matrix, mut column) = (Buffer::from(vec![0, 1, 2, 3, 4, 5]), [0; 2]);
    /// comm.copy(&matrix.select(&Layout::subarray::<i32>(&[2, 3], &[0..2, 1..2])?)?, &mut column)?;
    /// assert_eq!(column, [1, 4]);
    /// # Ok::<(), streamwire::Error>(())
    /// ```
    pub fn copy<'a>(&self, from: impl Into<SendBuf<'a>>, into: impl Into<RecvBuf<'a>>) -> Result<()> {
        self.copy_whole(None, from.into().0, into.into().0)
    }

    fn copy_whole(&self, stream: Option<Stream<'_>>, from: Argument<'_>, into: Argument<'_>) -> Result<()> {
        let (sent, room) = (from.nbytes(), into.nbytes());
        if sent != room {
            return Err(Error::invalid(format_args!(
                "copy: the source has {sent} bytes and the destination {room}, and they must agree"
            )));
        }
        let call = Call { context: Traffic::Copy.beside(self.context), ..self.call("copy", stream, true) };
        self.copy_as(call, from, into).map(drop)
    }

    /// Makes a blocking call that copies, under a tag that no other message of this rank has.
    pub(super) fn copy_as(&self, call: Call<'_>, from: Argument<'_>, into: Argument<'_>) -> Result<Receipt> {
        let (from, into) = (SendBuf(from.shortened()), RecvBuf(into.shortened()));
        let (rank, tag) = (self.rank(), self.membership.parts.fetch_add(1, Ordering::Relaxed));
        let (sends, recvs) = (once(sending(from, rank, tag)), once(receiving(into, rank, tag)));
        let receipts = self.start_many(call, sends, recvs, |ticket| ticket.receipt(call.stream))?;
        Ok(receipts.into_iter().next().expect("the call has a receive"))
    }
}

impl OnStream<'_> {
    /// Queues a [copy](Comm::copy). It can be captured.
    pub fn copy<'b>(self, from: impl Into<SendBuf<'b>>, into: impl Into<RecvBuf<'b>>) -> Result<()> {
        self.comm.copy_whole(Some(self.stream), from.into().0, into.into().0)
    }
}
