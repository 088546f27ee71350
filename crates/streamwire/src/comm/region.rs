//! Memory that other ranks put into and get from, with no call by its owner.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use super::on_stream::OnStream;
use super::{Comm, deadline_after};
use crate::address::Source;
use crate::buffer::Buffer;
use crate::cuda::access::RegionHandle;
use crate::endpoint::access::{Exposure, KEY_LEN, Permission, Wanted};
use crate::endpoint::{Call, Endpoint};
use crate::error::{Error, Result};
use crate::group::{Group, Numbering, Traffic};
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
    side: Side,
    owner: Arc<Owner>,
}

/// What a region or a remote keeps of its communicator, which it does not hold open.
#[derive(Clone)]
pub(super) struct Side {
    pub endpoint: Arc<Endpoint>,
    pub group: Option<Arc<Group>>,
    pub context: u32,
    pub timeout: Option<Duration>,
}

impl Side {
    pub fn of(comm: &Comm) -> Self {
        let (endpoint, context) = (Arc::clone(comm.endpoint()), Traffic::Access.beside(comm.context));
        Self { endpoint, group: comm.group.clone(), context, timeout: comm.timeout }
    }

    /// A thread's call.
    pub fn call(&self, name: &'static str) -> Call<'static> {
        Call {
            name,
            stream: None,
            blocking: true,
            deadline: deadline_after(self.timeout),
            context: self.context,
        }
    }

    /// A stream's call, which has the timeout of its own communicator.
    pub fn call_on<'a>(&self, name: &'static str, on: OnStream<'a>) -> Result<Call<'a>> {
        if !Arc::ptr_eq(&self.endpoint, on.comm.endpoint()) {
            return Err(Error::invalid(format_args!(
                "{name}: the region was registered or attached by another job or rank"
            )));
        }
        Ok(Call { context: self.context, ..on.comm.call(name, Some(on.stream), true) })
    }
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
        let side = Side::of(self);
        let call = Call { stream, ..side.call("register") };
        let exposure = (buffer.require_contiguous("registered"))
            .and_then(|()| Exposure::new(self.endpoint(), &call, &self.group, &buffer.view(), terms))
            .map_err(|error| error.in_call(call.name))?;
        Ok(Region { side, owner: Arc::new(Owner(Arc::clone(self.endpoint()), exposure)) })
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
        Self { side: Side { timeout: timeout.into(), ..self.side.clone() }, owner: Arc::clone(&self.owner) }
    }

    /// `None` for the null peer, from which everything has come.
    fn job_rank(&self, peer: Source) -> Result<Option<Option<u32>>> {
        Ok(match peer {
            Source::Rank(rank) => Some(Some(self.side.endpoint.job_rank(&self.side.group, WAIT, rank)?)),
            Source::Any => Some(None),
            Source::Null => None,
        })
    }

    fn look(&self, signals: &[usize], take: u32, peer: Source, blocking: bool) -> Result<Option<usize>> {
        let (call, peer) = (Call { blocking, ..self.side.call(WAIT) }, self.job_rank(peer)?);
        self.exposure().wait_any(
            &self.side.endpoint,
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
    /// or if that rank's attachment has failed. With `ANY` it fails if any rank that has attached the region dies or
    /// fails in that way, and once no other rank is left. A wait that fails consumes nothing.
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
        let call = self.side.call("device_handle");
        self.exposure().device_handle(&self.side.endpoint, &call).map_err(|error| error.in_call(call.name))
    }

    /// Revokes the key, and blocks until no other rank can touch the memory. The waits that this rank has queued
    /// finish first, and then the accesses that others have called. It may be called again.
    ///
    /// After an error the memory may still be accessed, and the region goes on closing in the background.
    pub fn close(&self) -> Result<()> {
        let call = self.side.call("close");
        let closed = self.exposure().close(&self.side.endpoint, &call);
        self.side.endpoint.tidy();
        closed.map_err(|error| self.side.group.error(error).in_call(call.name))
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
        let (call, peer) = (region.side.call_on(WAIT, self)?, region.job_rank(peer.into())?);
        let wanted = Wanted { signal, take: peer.map_or(0, |_| take), peer: peer.flatten() };
        region.exposure().queue_wait(&region.side.endpoint, &call, wanted)
    }
}
