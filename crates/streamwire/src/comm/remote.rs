//! Puts, gets and signals.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use streamwire_proto::route::Path;

use super::Comm;
use super::on_stream::OnStream;
use crate::buffer::Memory;
use crate::buffer::argument::{RecvBuf, SendBuf};
use crate::buffer::layout::Layout;
use crate::cuda::access::RemoteHandle;
use crate::endpoint::Endpoint;
use crate::endpoint::access::{Access, Attachment, Far, Permission};
use crate::error::Result;
use crate::stream::Stream;

/// Where in a region a put or a get goes: an offset in bytes, or a reference to a [`Layout`] of the same length as the
/// buffer.
pub struct At(Far);

impl From<usize> for At {
    fn from(offset: usize) -> Self {
        Self(Far { offset, ..Far::default() })
    }
}

impl From<&Layout> for At {
    fn from(layout: &Layout) -> Self {
        (0, layout).into()
    }
}

/// A layout that begins at an offset in bytes.
impl From<(usize, &Layout)> for At {
    fn from((offset, layout): (usize, &Layout)) -> Self {
        let offset = offset.saturating_add(layout.bytes.start);
        Self(Far { offset, len: Some(layout.nbytes()), shape: layout.shape.clone() })
    }
}

/// A [`Region`](crate::Region) that this rank has [attached](Comm::attach). Clones are the same attachment.
///
/// Its own methods are ordered by the calling thread, and those of [`OnStream`] by a stream. The calls of one thread or
/// stream take effect in order, so a signal is never seen before the puts that came ahead of it.
///
/// A wrong argument changes nothing. Any other failure, a timeout included, is final: every later call returns it, and
/// the region's waits fail. Dropping the last clone detaches it, once what is queued has finished and its graphs are gone.
#[derive(Clone)]
pub struct Remote {
    comm: Comm,
    holder: Arc<Holder>,
}

struct Holder(Arc<Endpoint>, Arc<Attachment>);

impl Drop for Holder {
    fn drop(&mut self) {
        self.1.abandon(&self.0);
    }
}

impl Comm {
    /// Gets access to a region by its key, and maps it if that is possible. The owner's program takes no part.
    pub fn attach(&self, key: &[u8]) -> Result<Remote> {
        self.check_open("attach")?;
        let attachment =
            Attachment::new(self.endpoint(), &self.access_call("attach", None, true), &self.group, key)?;
        Ok(Remote { comm: self.clone(), holder: Arc::new(Holder(Arc::clone(self.endpoint()), attachment)) })
    }

    fn access<'a>(
        &self,
        name: &'static str,
        stream: Option<Stream<'a>>,
        remote: &Remote,
        access: Access<'a>,
    ) -> Result<()> {
        self.check_same_rank(name, &remote.comm)?;
        remote.holder.1.access(self.endpoint(), &self.access_call(name, stream, true), access)
    }
}

fn putting<'a>(data: impl Into<SendBuf<'a>>, at: impl Into<At>, signal: Option<usize>) -> Access<'a> {
    Access { near: Some(data.into().0), far: at.into().0, signal, ..Access::default() }
}

fn getting<'a>(into: impl Into<RecvBuf<'a>>, at: impl Into<At>) -> Access<'a> {
    Access { near: Some(into.into().0), far: at.into().0, gets: true, ..Access::default() }
}

impl Remote {
    /// The rank that has registered it.
    pub fn owner(&self) -> usize {
        self.holder.1.owner()
    }

    /// Its length in bytes.
    pub fn nbytes(&self) -> usize {
        self.holder.1.terms().0
    }

    /// How many signals it has.
    pub fn signals(&self) -> usize {
        self.holder.1.terms().1
    }

    /// What its key allows.
    pub fn permission(&self) -> Permission {
        self.holder.1.terms().2
    }

    /// Where it lives.
    pub fn memory(&self) -> Memory {
        if self.holder.1.terms().3 { Memory::Device } else { Memory::Host }
    }

    /// The way between it and memory of the same kind here.
    pub fn path(&self) -> Path {
        self.holder.1.path()
    }

    /// The same attachment, with another limit on the time of its own methods than its communicator's. `None` is no
    /// limit.
    #[must_use]
    pub fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { comm: self.comm.with_timeout(timeout), holder: Arc::clone(&self.holder) }
    }

    /// Copies into the region, and returns when `data` may be used again. The bytes are known to be there after a
    /// [flush](Self::flush), and to the owner after a signal.
    pub fn put<'a>(&self, data: impl Into<SendBuf<'a>>, at: impl Into<At>) -> Result<()> {
        self.comm.access("put", None, self, putting(data, at, None))
    }

    /// A [put](Self::put) and then a [signal](Self::signal), as one operation.
    pub fn put_signal<'a>(
        &self,
        data: impl Into<SendBuf<'a>>,
        at: impl Into<At>,
        signal: usize,
    ) -> Result<()> {
        self.comm.access("put", None, self, putting(data, at, Some(signal)))
    }

    /// Copies from the region, and returns when the bytes are here.
    pub fn get<'a>(&self, into: impl Into<RecvBuf<'a>>, at: impl Into<At>) -> Result<()> {
        self.comm.access("get", None, self, getting(into, at))
    }

    /// Adds one to a signal of the region.
    pub fn signal(&self, signal: usize) -> Result<()> {
        self.comm.access("signal", None, self, Access { signal: Some(signal), ..Access::default() })
    }

    /// Blocks until all puts and signals that have been called so far have taken effect, those on streams too.
    pub fn flush(&self) -> Result<()> {
        self.comm.access("flush", None, self, Access { flushes: true, ..Access::default() })
    }

    /// What a kernel needs to put, get and signal, if the region is device memory that this rank has mapped.
    ///
    /// Kernels that use it have to finish before the attachment is dropped.
    pub fn device_handle(&self) -> Result<RemoteHandle> {
        self.holder.1.device_handle(self.comm.endpoint()).map_err(|error| error.in_call("device_handle"))
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote")
            .field("owner", &self.owner())
            .field("nbytes", &self.nbytes())
            .finish_non_exhaustive()
    }
}

/// The calls of a [`Remote`], on a stream. All of them can be captured.
impl<'a> OnStream<'a> {
    /// Queues a [put](Remote::put). Work that is queued after it may overwrite the data.
    pub fn put<'b>(self, remote: &Remote, data: impl Into<SendBuf<'b>>, at: impl Into<At>) -> Result<()>
    where
        'a: 'b,
    {
        self.comm.access("put", Some(self.stream), remote, putting(data, at, None))
    }

    /// Queues a put and then a signal. Between GPUs that is one kernel.
    pub fn put_signal<'b>(
        self,
        remote: &Remote,
        data: impl Into<SendBuf<'b>>,
        at: impl Into<At>,
        signal: usize,
    ) -> Result<()>
    where
        'a: 'b,
    {
        self.comm.access("put", Some(self.stream), remote, putting(data, at, Some(signal)))
    }

    /// Queues a get. Work that is queued after it sees the bytes.
    pub fn get<'b>(self, remote: &Remote, into: impl Into<RecvBuf<'b>>, at: impl Into<At>) -> Result<()>
    where
        'a: 'b,
    {
        self.comm.access("get", Some(self.stream), remote, getting(into, at))
    }

    /// Adds one to a signal when the stream gets here.
    pub fn signal(self, remote: &Remote, signal: usize) -> Result<()> {
        self.comm.access(
            "signal",
            Some(self.stream),
            remote,
            Access { signal: Some(signal), ..Access::default() },
        )
    }

    /// Makes the stream wait until its earlier puts and signals have taken effect.
    pub fn flush(self, remote: &Remote) -> Result<()> {
        self.comm.access("flush", Some(self.stream), remote, Access { flushes: true, ..Access::default() })
    }
}
