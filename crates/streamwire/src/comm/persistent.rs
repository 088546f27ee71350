//! Transfers that are set up once and run in rounds.

use std::fmt;
use std::ops::{Deref, Range, RangeBounds};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use bytemuck::Pod;
use smallvec::SmallVec;

use super::on_stream::OnStream;
use super::{Comm, deadline_after};
use crate::address::{Destination, Source, Status, TagFilter};
use crate::buffer::Buffer;
use crate::buffer::layout::range_of;
use crate::cuda::rounds::DeviceHandle;
use crate::endpoint::Call;
use crate::endpoint::pair::{Request, Terms, Verb};
use crate::error::{Error, Result};

/// One end of a transfer that is matched once and then runs in rounds, each from a `start` to a `wait`.
///
/// Its own methods are ordered by the calling thread, and those of [`OnStream`] by a stream. Any thread may make
/// them, and one round may mix them.
///
/// ```
/// # let comm = streamwire::init()?;
/// use streamwire::{Buffer, start_all, wait_all};
///
/// let (data, into) = (Buffer::from(vec![0; 6]), Buffer::from(vec![0; 6]));
/// let (send, recv) = (comm.psend_init(&data, 3, 0, 7)?, comm.precv_init(&into, 2, 0, 7)?);
/// for round in 1..4 {
///     start_all([&recv, &send])?;
///     for partition in [2, 0, 1] {
///         data.slice(2 * partition..2 * partition + 2)?.copy_from(&[round; 2])?;
///         send.pready(partition)?;
///     }
///     wait_all([&send, &recv])?;
///     assert_eq!(into.to_vec()?, [round; 6]);
/// }
/// # Ok::<(), streamwire::Error>(())
/// ```
///
/// A failure, a timeout included, is final at both ends: every later call returns it. Dropping a request frees it.
/// If it is active, a send that is wholly ready finishes in the background, and anything else fails at the other end.
pub struct Persistent {
    /// `None` once it is freed.
    request: Option<Arc<Request>>,
    timeout: Option<Duration>,
}

type Requests<'a> = SmallVec<[&'a Request; 8]>;

impl Comm {
    pub(super) fn persistent<T: Pod>(
        &self,
        name: &'static str,
        buffer: &Buffer<T>,
        partitions: Option<usize>,
        (sends, peer, tag): (bool, Source, Option<u32>),
    ) -> Result<Persistent> {
        self.check_open(name)?;
        let peer = match (peer, tag) {
            (Source::Any, _) | (_, None) => {
                return Err(Error::invalid(format_args!("{name}: a persistent request takes no wildcard")));
            }
            (Source::Rank(rank), _) => Some(self.job_rank(name, rank)?),
            (Source::Null, _) => None,
        };
        let call = self.call(name, None, false);
        let what = call.operation(&self.group, sends, peer, tag);
        let terms =
            Terms { what, group: self.group.clone(), partitions, deadline: call.deadline, captured: None };
        let request = Request::new(self.endpoint(), &terms, &buffer.view(), size_of::<T>())?;
        Ok(Persistent { request: Some(request), timeout: self.timeout })
    }

    /// Sets up a send of the whole buffer at each start. It does not wait for the peer.
    ///
    /// It matches the peer's persistent receive of the same tag and length, in the order in which the two ranks make
    /// them, and never a plain one.
    pub fn send_init<T: Pod>(
        &self,
        data: &Buffer<T>,
        to: impl Into<Destination>,
        tag: u32,
    ) -> Result<Persistent> {
        self.persistent("persistent send", data, None, (true, to.into().0.into(), Some(tag)))
    }

    /// Sets up the receive for a [`Self::send_init`]. A wildcard is an error.
    pub fn recv_init<T: Pod>(
        &self,
        into: &Buffer<T>,
        from: impl Into<Source>,
        tag: impl Into<TagFilter>,
    ) -> Result<Persistent> {
        self.persistent("persistent receive", into, None, (false, from.into(), tag.into().0))
    }

    /// Like [`Self::send_init`], in equal partitions that each travel when they are [marked](Persistent::pready).
    pub fn psend_init<T: Pod>(
        &self,
        data: &Buffer<T>,
        partitions: usize,
        to: impl Into<Destination>,
        tag: u32,
    ) -> Result<Persistent> {
        self.persistent("partitioned send", data, Some(partitions), (true, to.into().0.into(), Some(tag)))
    }

    /// Like [`Self::recv_init`], in equal partitions that can each be used once they have
    /// [arrived](Persistent::parrived). Their number need not be the sender's.
    pub fn precv_init<T: Pod>(
        &self,
        into: &Buffer<T>,
        partitions: usize,
        from: impl Into<Source>,
        tag: impl Into<TagFilter>,
    ) -> Result<Persistent> {
        self.persistent("partitioned receive", into, Some(partitions), (false, from.into(), tag.into().0))
    }
}

/// The requests of a thread's call, which has the shortest of their timeouts.
fn gather<'a>(
    name: &'static str,
    blocking: bool,
    all: impl IntoIterator<Item = &'a Persistent>,
) -> Result<(Call<'static>, Requests<'a>)> {
    let (mut requests, mut timeout) = (Requests::new(), None);
    for one in all {
        requests.push(one.request(name)?);
        timeout = [timeout, one.timeout].into_iter().flatten().min();
    }
    Ok((Call { name, stream: None, blocking, deadline: deadline_after(timeout), context: 0 }, requests))
}

fn one(partition: usize) -> Range<usize> {
    partition..partition.saturating_add(1)
}

/// A list of partitions as sorted ranges. A repeat stays one.
fn ranges(partitions: &[usize]) -> SmallVec<[Range<usize>; 4]> {
    let mut sorted: SmallVec<[usize; 16]> =
        partitions.iter().map(|&partition| partition.min(usize::MAX - 1)).collect();
    sorted.sort_unstable();
    streamwire_proto::partition::runs(sorted).collect()
}

impl Persistent {
    fn request(&self, call: &str) -> Result<&Request> {
        self.request
            .as_deref()
            .ok_or_else(|| Error::invalid(format_args!("{call}: the request has been freed")))
    }

    fn range(&self, partitions: impl RangeBounds<usize>) -> Range<usize> {
        range_of(partitions, self.partitions())
    }

    /// How many partitions this end has: one if it is not partitioned, and none once it is freed.
    pub fn partitions(&self) -> usize {
        self.request.as_ref().map_or(0, |request| request.partitions())
    }

    /// Whether a start has been called, and its wait has not.
    pub fn is_active(&self) -> bool {
        self.request.as_ref().is_some_and(|request| request.is_active())
    }

    /// Its source, tag and length, and the path of the last round that has finished.
    pub fn status(&self) -> Result<Status> {
        self.request("status").map(Request::status)
    }

    /// Sets how long each of its own methods may wait, in place of its communicator's timeout. `None` is no limit.
    pub fn set_timeout(&mut self, timeout: impl Into<Option<Duration>>) {
        self.timeout = timeout.into();
    }

    /// The same request, with another timeout for the calls that are made through the result.
    pub fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> impl Deref<Target = Self> + '_ {
        Box::new(Self { request: self.request.clone(), timeout: timeout.into() })
    }

    /// Blocks until the peer has made the request that this one goes with. It is optional: it moves the cost of
    /// matching, and its errors, ahead of the first round.
    pub fn r#match(&self) -> Result<()> {
        match_all([self])
    }

    /// Like [`Self::match`](#method.match), but says whether that has happened instead of waiting.
    pub fn try_match(&self) -> Result<bool> {
        try_match_all([self])
    }

    /// Begins a round. It never waits, and may come before the peer has made its request.
    ///
    /// From here to the wait, the buffer is the request's. A partitioned send takes each partition only when it is
    /// marked, and a partitioned receive gives each back when it has arrived.
    pub fn start(&self) -> Result<()> {
        start_all([self])
    }

    /// For an active send, blocks until the receiver has started the same round. Partitions that are marked after it
    /// go straight to the receiver's buffer, if that can be mapped. For any other request it only matches.
    pub fn prepare(&self) -> Result<()> {
        prepare_all([self])
    }

    /// Like [`Self::prepare`], but says whether it has passed instead of waiting.
    pub fn try_prepare(&self) -> Result<bool> {
        try_prepare_all([self])
    }

    fn mark(&self, sorted: &[Range<usize>]) -> Result<()> {
        let (call, requests) = gather("pready", false, [self])?;
        Request::call(&call, &requests, &Verb::Ready(sorted))
    }

    /// Lets a partition travel. It never waits for the receiver.
    pub fn pready(&self, partition: usize) -> Result<()> {
        self.mark(&ranges(&[partition]))
    }

    /// [Marks](Self::pready) a range of partitions.
    pub fn pready_range(&self, partitions: impl RangeBounds<usize>) -> Result<()> {
        self.mark(&[self.range(partitions)])
    }

    /// [Marks](Self::pready) some partitions, in any order.
    pub fn pready_list(&self, partitions: &[usize]) -> Result<()> {
        self.mark(&ranges(partitions))
    }

    /// Whether a partition has arrived, and so may be used. Between rounds every partition has.
    pub fn parrived(&self, partition: usize) -> Result<bool> {
        let (call, requests) = gather("parrived", true, [self])?;
        Request::attempt(&call, &requests, &Verb::Arrived(one(partition)))
    }

    /// Blocks until the round is over: a receive has all of its bytes, and a send's buffer may be used again. It
    /// returns at once if the request is not active.
    pub fn wait(&self) -> Result<Status> {
        wait_for([self]).and_then(|()| self.status())
    }

    /// Like [`Self::wait`], but gives `None`, and leaves the round open, instead of waiting.
    pub fn test(&self) -> Result<Option<Status>> {
        test_all([self])?.then(|| self.status()).transpose()
    }

    /// Like [`Self::test`], for a task: with `None`, `waker` is woken when it is worth asking again, in place of any
    /// earlier one. The library's thread carries the round meanwhile.
    pub fn poll(&self, waker: &Waker) -> Result<Option<Status>> {
        let status = self.test()?;
        if status.is_none() {
            self.request("test")?.wake_when_due(waker);
        }
        Ok(status)
    }

    /// What a kernel needs to mark or await the partitions of a request on device memory. It stays the same, and
    /// the first call has to come before the request is started or captured.
    ///
    /// A kernel that takes it has to run after a start, and finish before that round's wait does. The library no
    /// longer keeps guards away from the buffer during a round, so such a kernel can take it as an argument.
    pub fn device_handle(&self) -> Result<DeviceHandle> {
        self.request("device_handle")?.device_handle()
    }

    /// Frees it, or fails if it is active. Rounds that are queued finish first, and graphs keep it working.
    pub fn free(&mut self) -> Result<()> {
        self.check_free().map(|()| self.request = None)
    }

    pub(super) fn check_free(&self) -> Result<()> {
        self.request("free")?.check_free()
    }
}

impl fmt::Debug for Persistent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Persistent");
        fields
            .field("partitions", &self.partitions())
            .field("active", &self.is_active())
            .finish_non_exhaustive()
    }
}

/// [Matches](Persistent#method.match) several requests.
pub fn match_all<'a>(requests: impl IntoIterator<Item = &'a Persistent>) -> Result<()> {
    gather("match", true, requests)
        .and_then(|(call, requests)| Request::find_match(&call, &requests))
        .map(drop)
}

/// Whether all of the requests are [matched](Persistent::try_match).
pub fn try_match_all<'a>(requests: impl IntoIterator<Item = &'a Persistent>) -> Result<bool> {
    gather("match", false, requests).and_then(|(call, requests)| Request::find_match(&call, &requests))
}

/// [Starts](Persistent::start) several requests. If one cannot be started, none is.
pub fn start_all<'a>(requests: impl IntoIterator<Item = &'a Persistent>) -> Result<()> {
    gather("start", false, requests)
        .and_then(|(call, requests)| Request::call(&call, &requests, &Verb::Start))
}

/// [Prepares](Persistent::prepare) several requests.
pub fn prepare_all<'a>(requests: impl IntoIterator<Item = &'a Persistent>) -> Result<()> {
    gather("prepare", true, requests)
        .and_then(|(call, requests)| Request::block(&call, &requests, &Verb::Prepare))
}

/// [Prepares](Persistent::prepare) the requests if none of them has to wait, and says whether it has.
pub fn try_prepare_all<'a>(requests: impl IntoIterator<Item = &'a Persistent>) -> Result<bool> {
    gather("prepare", true, requests)
        .and_then(|(call, requests)| Request::attempt(&call, &requests, &Verb::Prepare))
}

pub(super) fn wait_for<'a>(requests: impl IntoIterator<Item = &'a Persistent>) -> Result<()> {
    gather("wait", true, requests).and_then(|(call, requests)| Request::block(&call, &requests, &Verb::Wait))
}

pub(super) fn test_all<'a>(requests: impl IntoIterator<Item = &'a Persistent>) -> Result<bool> {
    gather("test", true, requests)
        .and_then(|(call, requests)| Request::attempt(&call, &requests, &Verb::Wait))
}

/// The calls of [`Persistent`] requests, on a stream. All of them can be captured.
impl OnStream<'_> {
    fn queue<'r>(
        self,
        name: &'static str,
        all: impl IntoIterator<Item = &'r Persistent>,
        verb: &Verb<'_>,
    ) -> Result<()> {
        let requests = all.into_iter().map(|one| one.request(name)).collect::<Result<Requests<'_>>>()?;
        Request::call(&self.comm.call(name, Some(self.stream), false), &requests, verb)
    }

    /// Begins a round when the stream gets here. The stream never waits in it.
    pub fn start(self, request: &Persistent) -> Result<()> {
        self.start_all([request])
    }

    /// Starts several requests, in one launch. If one cannot be started, none is.
    pub fn start_all<'r>(self, requests: impl IntoIterator<Item = &'r Persistent>) -> Result<()> {
        self.queue("start", requests, &Verb::Start)
    }

    /// Makes the stream wait until the receiver of an active send has started the same round. See
    /// [`Persistent::prepare`].
    pub fn prepare(self, request: &Persistent) -> Result<()> {
        self.prepare_all([request])
    }

    /// Prepares several requests.
    pub fn prepare_all<'r>(self, requests: impl IntoIterator<Item = &'r Persistent>) -> Result<()> {
        self.queue("prepare", requests, &Verb::Prepare)
    }

    /// Lets a partition travel when the stream gets here. The stream never waits in it.
    pub fn pready(self, request: &Persistent, partition: usize) -> Result<()> {
        self.pready_list(request, &[partition])
    }

    /// Marks a range of partitions.
    pub fn pready_range(self, request: &Persistent, partitions: impl RangeBounds<usize>) -> Result<()> {
        self.queue("pready", [request], &Verb::Ready(&[request.range(partitions)]))
    }

    /// Marks some partitions, in any order.
    pub fn pready_list(self, request: &Persistent, partitions: &[usize]) -> Result<()> {
        self.queue("pready", [request], &Verb::Ready(&ranges(partitions)))
    }

    /// Makes the stream wait until a partition has arrived.
    pub fn parrived(self, request: &Persistent, partition: usize) -> Result<()> {
        self.queue("parrived", [request], &Verb::Arrived(one(partition)))
    }

    /// Makes the stream wait until a range of partitions has arrived.
    pub fn parrived_range(self, request: &Persistent, partitions: impl RangeBounds<usize>) -> Result<()> {
        self.queue("parrived", [request], &Verb::Arrived(request.range(partitions)))
    }

    /// Makes the stream wait until the round is over. The request may be started again at once.
    ///
    /// Every partition of a send has to have been marked by now, unless kernels mark them.
    pub fn wait(self, request: &Persistent) -> Result<()> {
        self.wait_all([request])
    }

    /// Waits for several requests, in one launch.
    pub fn wait_all<'r>(self, requests: impl IntoIterator<Item = &'r Persistent>) -> Result<()> {
        self.queue("wait", requests, &Verb::Wait)
    }
}
