//! Memory that other ranks put into and get from, with no call by its owner.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use super::Comm;
use super::on_stream::OnStream;
use crate::address::Source;
use crate::buffer::Buffer;
use crate::cuda::access::RegionHandle;
use crate::endpoint::access::{Exposure, KEY_LEN, Permission, Wanted};
use crate::endpoint::{Call, Endpoint};
use crate::error::{Error, Result};
use crate::group::{Numbering, Traffic};
use crate::stream::Stream;

/// A buffer that this rank has [registered](Comm::register), with its signals. Clones are the same region.
///
/// ```
/// # let comm = streamwire::init()?;
/// use streamwire::{ANY, Buffer, Permission};
///
/// let board = Buffer::from(vec![0u32; 4]);
/// let region = comm.register(&board, Permission::ReadWrite, 1)?;
///
/// // Any rank that has been sent the key:
/// let remote = comm.attach(region.key())?;
/// remote.put_signal(&[7u32, 8], 4, 0)?;
///
/// region.wait(0, 1, ANY)?;
/// assert_eq!(board.to_vec()?, [0, 7, 8, 0]);
/// # Ok::<(), streamwire::Error>(())
/// ```
///
/// Dropping the last clone [closes](Self::close) it in the background, and the buffer lives until that is done.
#[derive(Clone)]
pub struct Region {
    comm: Comm,
    owner: Arc<Owner>,
}

struct Owner(Arc<Endpoint>, Arc<Exposure>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.1.abandon(&self.0);
    }
}

impl Comm {
    /// Lets the ranks that are given its [key](Region::key) access a contiguous buffer, and give up to
    /// [`MAX_SIGNALS`](crate::MAX_SIGNALS) `signals`. No other rank takes part in the call.
    ///
    /// Accesses are not ordered with this rank's own uses of the buffer, except by signals and messages. Until the
    /// region is closed, a host buffer can be copied from and to, but not lent as a slice that an access could race
    /// with. Device memory that cannot be exported is refused.
    pub fn register<T: Pod>(
        &self,
        buffer: &Buffer<T>,
        permission: Permission,
        signals: usize,
    ) -> Result<Region> {
        self.register_after(None, buffer, (permission, signals))
    }

    fn register_after<T: Pod>(
        &self,
        stream: Option<Stream<'_>>,
        buffer: &Buffer<T>,
        terms: (Permission, usize),
    ) -> Result<Region> {
        self.check_open("register")?;
        let call = self.access_call("register", stream, false);
        let exposure = (buffer.require_contiguous("registered"))
            .and_then(|()| Exposure::new(self.endpoint(), &call, &self.group, &buffer.view(), terms))
            .map_err(|error| error.in_call("register"))?;
        Ok(Region { comm: self.clone(), owner: Arc::new(Owner(Arc::clone(self.endpoint()), exposure)) })
    }

    pub(super) fn access_call<'a>(
        &self,
        name: &'static str,
        stream: Option<Stream<'a>>,
        blocking: bool,
    ) -> Call<'a> {
        Call { context: Traffic::Access.beside(self.context), ..self.call(name, stream, blocking) }
    }

    /// Fails for a region or a remote of another job or rank.
    pub(super) fn check_same_rank(&self, call: &str, other: &Self) -> Result<()> {
        let foreign = || {
            Error::invalid(format_args!(
                "{call}: the region was registered or attached by another job or rank"
            ))
        };
        Arc::ptr_eq(self.endpoint(), other.endpoint()).then_some(()).ok_or_else(foreign)
    }
}

const WAIT: &str = "wait for a signal";

impl Region {
    fn exposure(&self) -> &Arc<Exposure> {
        &self.owner.1
    }

    /// What [`Comm::attach`] takes. It can be sent by any means, and works in this job until the region is closed.
    pub fn key(&self) -> &[u8; KEY_LEN] {
        self.exposure().key()
    }

    /// Its length in bytes.
    pub fn nbytes(&self) -> usize {
        self.exposure().bytes.len
    }

    /// How many signals it has.
    pub fn signals(&self) -> usize {
        self.exposure().signals
    }

    /// What its key allows.
    pub fn permission(&self) -> Permission {
        self.exposure().permission
    }

    /// The same region, with another limit on the time of its own methods than its communicator's. `None` is no limit.
    #[must_use]
    pub fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { comm: self.comm.with_timeout(timeout), owner: Arc::clone(&self.owner) }
    }

    /// `None` for the null peer, from which everything has come.
    fn job_rank(&self, peer: Source) -> Result<Option<Option<u32>>> {
        self.comm.check_open(WAIT)?;
        Ok(match peer {
            Source::Rank(rank) => Some(Some(self.comm.job_rank(WAIT, rank)?)),
            Source::Any => Some(None),
            Source::Null => None,
        })
    }

    fn look(&self, signals: &[usize], take: u32, peer: Source, blocking: bool) -> Result<Option<usize>> {
        let (call, peer) = (self.comm.access_call(WAIT, None, blocking), self.job_rank(peer)?);
        self.exposure().wait_any(
            self.comm.endpoint(),
            &call,
            signals,
            peer.map_or(0, |_| take),
            peer.flatten(),
        )
    }

    /// Blocks until a signal has been given `take` times, by any ranks, and consumes those. What was put before them
    /// is then there.
    ///
    /// `peer` is the rank that it depends on, or [`ANY`](crate::ANY). Rather than wait, it fails if that rank is gone,
    /// or if that rank's attachment has failed. With `ANY` that goes for every rank that has attached the region. A
    /// wait that fails consumes nothing.
    pub fn wait(&self, signal: usize, take: u32, peer: impl Into<Source>) -> Result<()> {
        self.wait_any(&[signal], take, peer).map(drop)
    }

    /// Like [`Self::wait`], for whichever of some signals comes first, which it returns. If several have come, that is
    /// the first of them in the list.
    pub fn wait_any(&self, signals: &[usize], take: u32, peer: impl Into<Source>) -> Result<usize> {
        self.look(signals, take, peer.into(), true).map(Option::unwrap_or_default)
    }

    /// Like [`Self::wait_any`], but gives `None` instead of waiting.
    pub fn test_any(&self, signals: &[usize], take: u32, peer: impl Into<Source>) -> Result<Option<usize>> {
        self.look(signals, take, peer.into(), false)
    }

    /// What a kernel needs to wait for the signals of a region in device memory. Each such wait has the region's
    /// timeout, and depends on every rank that has attached it. After a failure, take a new handle.
    ///
    /// Kernels that use it have to finish before the region is dropped. Until then, the library frees no GPU memory.
    pub fn device_handle(&self) -> Result<RegionHandle> {
        let call = self.comm.access_call("device_handle", None, true);
        self.exposure().device_handle(self.comm.endpoint(), &call).map_err(|error| error.in_call(call.name))
    }

    /// Revokes the key, and blocks until no other rank can touch the memory. The waits that this rank has queued
    /// finish first, and then the accesses that others have called. It may be called again.
    ///
    /// After an error the memory may still be accessed, and the region goes on closing in the background.
    pub fn close(&self) -> Result<()> {
        let call = self.comm.access_call("close", None, true);
        let closed = self.exposure().close(self.comm.endpoint(), &call);
        self.comm.endpoint().tidy();
        closed.map_err(|error| self.comm.group.error(error).in_call(call.name))
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("nbytes", &self.nbytes())
            .field("signals", &self.signals())
            .finish_non_exhaustive()
    }
}

impl OnStream<'_> {
    /// Like [`Comm::register`], for memory that work on the stream is still preparing: no rank can attach it until
    /// the stream has got here.
    pub fn register<T: Pod>(
        self,
        buffer: &Buffer<T>,
        permission: Permission,
        signals: usize,
    ) -> Result<Region> {
        self.comm.register_after(Some(self.stream), buffer, (permission, signals))
    }

    /// Makes the stream [wait](Region::wait) for a signal. It can be captured.
    pub fn wait_signal(
        self,
        region: &Region,
        signal: usize,
        take: u32,
        peer: impl Into<Source>,
    ) -> Result<()> {
        self.comm.check_same_rank(WAIT, &region.comm)?;
        let (call, peer) =
            (self.comm.access_call(WAIT, Some(self.stream), true), region.job_rank(peer.into())?);
        let wanted = Wanted { signal, take: peer.map_or(0, |_| take), peer: peer.flatten() };
        region.exposure().queue_wait(self.comm.endpoint(), &call, wanted)
    }
}
