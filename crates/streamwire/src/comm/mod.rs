//! The communicator, and the calls that the calling thread orders.

pub(crate) mod assemble;
mod barrier;
pub(crate) mod channel;
pub(crate) mod collective;
mod copy;
pub(crate) mod halo;
pub(crate) mod init;
pub(crate) mod join;
mod leave;
pub(crate) mod listen;
pub(crate) mod on_stream;
pub(crate) mod paths;
pub(crate) mod persistent;
pub(crate) mod region;
pub(crate) mod remote;
pub(crate) mod request;
pub(crate) mod scope;
mod split;

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bytemuck::Pod;
use cudarc::driver::CudaContext;
use parking_lot::Mutex;
use smallvec::SmallVec;

use self::on_stream::{OnStream, Receipt};
use self::request::Request;
use crate::address::{Destination, Source, Status, TagFilter};
use crate::buffer::argument::{RecvBuf, SendBuf};
use crate::buffer::{Buffer, Memory};
use crate::config::Config;
use crate::endpoint::{Call, Endpoint, Item, Ticket};
use crate::error::{Error, Result};
use crate::group::{self, Group, Numbering};
use crate::launch::Watch;
use crate::status::{Counter, Report};
use crate::stream::Stream;

/// One rank's access to its job, or to a [part](Self::split) of it. Any thread may use it, and clones are the same
/// communicator.
///
/// Messages follow MPI's rules: a receive takes the oldest message that its source and tag accept, and messages
/// between two ranks never overtake each other. Calls are matched in the order in which they are made, whatever
/// streams they are queued on.
///
/// Dropping the last clone of the job's communicator, and of all that are derived from it, [closes](Self::close) it. A
/// failure that was never reported then makes the process exit with a non-zero status.
#[derive(Clone)]
pub struct Comm {
    membership: Arc<Membership>,
    /// `None` for the job's own communicator.
    group: Option<Arc<Group>>,
    /// That of the user's messages.
    context: u32,
    rank: usize,
    series: Arc<Series>,
    timeout: Option<Duration>,
}

/// The calls of one communicator that all its ranks make in the same order.
#[derive(Default)]
struct Series {
    barriers: barrier::Count,
    collectives: Mutex<collective::rounds::Kept>,
}

struct Membership {
    endpoint: Arc<Endpoint>,
    /// Hears the launcher ask for the job to stop.
    watch: Mutex<Option<Watch>>,
    /// Counts the calls of `dup` and `split`.
    turns: AtomicU64,
    /// Counts the parts that channels have sent, and the copies.
    parts: AtomicU32,
    closed: AtomicBool,
}

impl Drop for Membership {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.endpoint.desert();
        } else {
            self.endpoint.close(deadline_after(self.endpoint.config.timeout));
        }
    }
}

/// What an exchange returns for each of its receives, in order. It dereferences to a slice.
#[derive(Debug)]
pub struct List<T>(SmallVec<[T; 6]>);

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> IntoIterator for List<T> {
    type Item = T;
    type IntoIter = std::vec::IntoIter<T>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_vec().into_iter()
    }
}

fn deadline_after(timeout: Option<Duration>) -> Option<Instant> {
    timeout.and_then(|timeout| Instant::now().checked_add(timeout))
}

fn sending<'a>(data: impl Into<SendBuf<'a>>, to: impl Into<Destination>, tag: u32) -> Item<'a> {
    Item { argument: Some(data.into().0), sends: true, peer: to.into().0.into(), tag: Some(tag) }
}

fn receiving<'a>(
    into: impl Into<RecvBuf<'a>>,
    from: impl Into<Source>,
    tag: impl Into<TagFilter>,
) -> Item<'a> {
    Item { argument: Some(into.into().0), sends: false, peer: from.into(), tag: tag.into().0 }
}

impl Ticket {
    fn wait(self, source: Option<usize>) -> Result<Status> {
        match self {
            Self::Over(outcome) => outcome,
            Self::Pending(handle) => handle.wait(source),
        }
    }

    /// Like [`Self::conclude`], for a message whose status matters.
    fn receipt(self, stream: Option<Stream<'_>>) -> Result<Receipt> {
        match stream {
            Some(_) => Receipt::new(self),
            None => self.wait(None).map(|status| Receipt(Ok(status))),
        }
    }

    /// Waits for a message of a blocking call, unless `stream` does.
    fn conclude(self, stream: Option<Stream<'_>>) -> Result<()> {
        match self {
            Self::Pending(_) if stream.is_some() => Ok(()),
            other => other.wait(None).map(drop),
        }
    }
}

impl Comm {
    fn new(endpoint: Arc<Endpoint>) -> Self {
        let (rank, timeout) = (endpoint.rank as usize, endpoint.config.timeout);
        Self {
            membership: Arc::new(Membership {
                endpoint,
                watch: Mutex::new(None),
                turns: AtomicU64::new(0),
                parts: AtomicU32::new(0),
                closed: AtomicBool::new(false),
            }),
            group: None,
            context: 0,
            rank,
            series: Arc::default(),
            timeout,
        }
    }

    pub(crate) fn endpoint(&self) -> &Arc<Endpoint> {
        &self.membership.endpoint
    }

    /// The rank in the job of one that the user has given to `call`. It fails if a derived communicator is closed.
    fn job_rank(&self, call: &str, rank: usize) -> Result<u32> {
        self.endpoint().job_rank(&self.group, call, rank)
    }

    /// The same for a rank that is known to exist.
    fn member(&self, rank: usize) -> u32 {
        self.group.as_ref().map_or(rank as u32, |group| group.members[rank])
    }

    /// For calls that may start no message, which would find out by itself.
    fn check_open(&self, call: &str) -> Result<()> {
        if self.membership.closed.load(Ordering::Acquire) {
            return Err(group::closed(call));
        }
        self.group.as_ref().map_or(Ok(()), |group| group.check_open(call))
    }

    /// This rank's number in the communicator.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.group.as_ref().map_or(self.endpoint().size(), |group| group.members.len())
    }

    /// This rank's index among those of the communicator that are on its host, and in its container.
    pub fn local_rank(&self) -> usize {
        let room = |rank| self.endpoint().cards[self.member(rank) as usize].site.room;
        (0..self.rank).filter(|&rank| room(rank) == room(self.rank)).count()
    }

    /// The primary context of this rank's GPU, if it uses one.
    pub fn device(&self) -> Option<&Arc<CudaContext>> {
        self.endpoint().gpu.as_ref().map(|gpu| &gpu.device.context)
    }

    /// The settings in force.
    pub fn config(&self) -> &Config {
        &self.endpoint().config
    }

    /// The same communicator, with a limit on the time from each call to its completion. `None` is no limit.
    #[must_use]
    pub fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { timeout: timeout.into(), ..self.clone() }
    }

    /// The calls that are queued on `stream` instead of blocking the thread.
    pub fn on<'a>(&'a self, stream: impl Into<Stream<'a>>) -> OnStream<'a> {
        OnStream { comm: self, stream: stream.into() }
    }

    /// A buffer of zeros that peers can always map: no limit or kernel setting makes it go through staging.
    pub fn alloc<T: Pod>(&self, len: usize, memory: Memory) -> Result<Buffer<T>> {
        let endpoint = self.endpoint();
        endpoint.tidy();
        match (memory, &endpoint.gpu) {
            (Memory::Host, _) => Buffer::in_shared_memory(&endpoint.shared.file, len),
            (Memory::Device, Some(gpu)) => Buffer::on_gpu(gpu, len),
            (Memory::Device, None) => {
                Err(Error::invalid("cannot allocate device memory: this rank uses no GPU"))
            }
        }
    }

    fn call<'a>(&self, name: &'static str, stream: Option<Stream<'a>>, blocking: bool) -> Call<'a> {
        Call { name, stream, blocking, deadline: deadline_after(self.timeout), context: self.context }
    }

    fn start_one<'a>(&self, call: Call<'a>, item: Item<'a>) -> Result<Ticket> {
        self.endpoint().start_one(call, &self.group, item)
    }

    /// Checks a message's peer, and transfers it if it is short and needs no operation.
    #[inline]
    fn transfer_at_once(&self, call: &Call<'_>, item: &Item<'_>) -> Result<Option<Status>> {
        let Source::Rank(rank) = item.peer else { return Ok(None) };
        let (rank, endpoint) = (self.job_rank(call.name, rank)?, self.endpoint());
        let (Some(bytes), None) = (&item.argument, call.stream) else { return Ok(None) };
        let status = match item.tag.filter(|_| item.sends) {
            Some(tag) => endpoint.send_at_once(call.context, rank, tag, bytes),
            None => endpoint.receive_at_once(call.context, rank as usize, item.tag, bytes, call.blocking),
        };
        Ok(status.map(|status| self.group.status(status)))
    }

    /// Like [`Self::start_one`], by the shortest way.
    fn start_soon<'a>(&self, call: Call<'a>, item: Item<'a>) -> Result<Ticket> {
        match self.transfer_at_once(&call, &item)? {
            Some(status) => Ok(Ticket::Over(Ok(status))),
            None => self.start_one(call, item),
        }
    }

    /// The same for a thread's own call. Reading the clock takes a tenth of a short hop, so that comes second.
    #[inline]
    fn start_on_host(&self, name: &'static str, blocking: bool, item: Item<'_>) -> Result<Ticket> {
        let untimed = Call { name, stream: None, blocking, deadline: None, context: self.context };
        match self.transfer_at_once(&untimed, &item)? {
            Some(status) => Ok(Ticket::Over(Ok(status))),
            None => self.start_one(self.call(name, None, blocking), item),
        }
    }

    /// Makes a blocking call, and returns what `finish` makes of the tickets of its receives, or else the first
    /// error. The sends come first.
    fn start_many<'a, T>(
        &self,
        call: Call<'a>,
        sends: impl Iterator<Item = Item<'a>>,
        recvs: impl Iterator<Item = Item<'a>>,
        finish: impl Fn(Ticket) -> Result<T>,
    ) -> Result<List<T>> {
        let (mut tickets, mut sent) = (SmallVec::<[Ticket; 12]>::new(), 0);
        self.endpoint().start(call, &self.group, sends.inspect(|_| sent += 1).chain(recvs), |ticket| {
            tickets.push(ticket)
        })?;
        // Every message is seen through, so that one lost neighbour leaves no other waiting.
        let (mut list, mut first_error) = (List(SmallVec::new()), None);
        for (index, ticket) in tickets.into_iter().enumerate() {
            match finish(ticket) {
                Ok(value) => list.0.extend((index >= sent).then_some(value)),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        first_error.map_or(Ok(list), Err)
    }

    /// Sends a message, and returns when its memory may be used again.
    ///
    /// Up to the eager limit, that does not depend on the receiver.
    pub fn send<'a>(&self, data: impl Into<SendBuf<'a>>, to: impl Into<Destination>, tag: u32) -> Result<()> {
        self.start_on_host("send", true, sending(data, to, tag))?.conclude(None)
    }

    /// Receives a message. A shorter one leaves the rest of the buffer as it was.
    pub fn recv<'a>(
        &self,
        into: impl Into<RecvBuf<'a>>,
        from: impl Into<Source>,
        tag: impl Into<TagFilter>,
    ) -> Result<Status> {
        let from = from.into();
        let ticket = self.start_on_host("recv", true, receiving(into, from, tag))?;
        ticket.wait(if let Source::Rank(rank) = from { Some(self.member(rank) as usize) } else { None })
    }

    /// Starts a send. See [`Self::scope`] for borrowed memory.
    pub fn isend<T: Pod>(
        &self,
        data: &Buffer<T>,
        to: impl Into<Destination>,
        tag: u32,
    ) -> Result<Request<'static>> {
        Request::new(self, self.start_on_host("isend", false, sending(data, to, tag))?, true)
    }

    /// Starts a receive. See [`Self::scope`] for borrowed memory.
    pub fn irecv<T: Pod>(
        &self,
        into: &Buffer<T>,
        from: impl Into<Source>,
        tag: impl Into<TagFilter>,
    ) -> Result<Request<'static>> {
        Request::new(self, self.start_on_host("irecv", false, receiving(into, from, tag))?, true)
    }

    /// Sends and receives any number of messages at once, each given as `(buffer, peer, tag)`, and returns the
    /// receives' statuses. No order among them can deadlock.
    ///
    /// A wrong argument starts none of them. Any other failure is returned after the rest have finished.
    pub fn exchange<'a>(
        &self,
        sends: impl IntoIterator<Item = (impl Into<SendBuf<'a>>, impl Into<Destination>, u32)>,
        recvs: impl IntoIterator<Item = (impl Into<RecvBuf<'a>>, impl Into<Source>, impl Into<TagFilter>)>,
    ) -> Result<List<Status>> {
        let sends = sends.into_iter().map(|(data, to, tag)| sending(data, to, tag));
        let recvs = recvs.into_iter().map(|(into, from, tag)| receiving(into, from, tag));
        self.start_many(self.call("exchange", None, true), sends, recvs, |ticket| ticket.wait(None))
    }

    /// Returns once every rank has called its barrier.
    pub fn barrier(&self) -> Result<()> {
        barrier::run(self, None)
    }

    /// Waits for a message that a receive with these arguments would take, and describes it.
    ///
    /// A stream-ordered send is seen as soon as it is called, not when its stream reaches it.
    pub fn probe(&self, from: impl Into<Source>, tag: impl Into<TagFilter>) -> Result<Status> {
        self.look(from.into(), tag.into(), true).map(|status| status.unwrap_or(Status::NULL))
    }

    /// Like [`Self::probe`], but gives `None` if there is no such message yet.
    pub fn try_probe(&self, from: impl Into<Source>, tag: impl Into<TagFilter>) -> Result<Option<Status>> {
        self.look(from.into(), tag.into(), false)
    }

    fn look(&self, from: Source, TagFilter(tag): TagFilter, blocking: bool) -> Result<Option<Status>> {
        self.check_open("probe")?;
        let peer = match from {
            Source::Null => return Ok(Some(Status::NULL)),
            Source::Any => None,
            Source::Rank(rank) => Some(self.job_rank("probe", rank)?),
        };
        let call = self.call("probe", None, blocking);
        let what = call.operation(&self.group, false, peer, tag);
        self.endpoint()
            .probe(what, &self.group, blocking, call.deadline)
            .map_err(|error| self.group.error(error).during(what))
    }

    /// Returns a failure of a stream-ordered call that has not been reported yet. Call it after synchronising a
    /// stream, before trusting what the stream has computed. It covers all of this rank's communicators.
    pub fn check(&self) -> Result<()> {
        self.endpoint().check()
    }

    /// Blocks until no transfer that has failed can touch its buffer. A peer that is stopped in the middle of a copy, or
    /// a copy engine, can hold one after the failure is reported. It covers all of this rank's communicators, and
    /// returns no failure but its own `Timeout`, or `Closed` for a buffer that an abort has left in use.
    pub fn reclaim(&self) -> Result<()> {
        self.endpoint().reclaim(deadline_after(self.timeout))
    }

    /// Asks every rank of the job what it waits for and what it holds unmatched, as `streamwire status` does. Their
    /// programs take no part. A rank that does not answer is given two seconds.
    pub fn report(&self) -> Result<Report> {
        self.endpoint().report()
    }

    /// This rank's transfers so far, on all its communicators, for each peer and path. Puts from inside kernels, and
    /// the replays of graphs other than a [`Graph`](crate::Graph), are left out.
    pub fn counters(&self) -> Vec<Counter> {
        self.endpoint().counters()
    }

    /// Takes note of the transfers that have finished, which lets go of their buffers. That otherwise happens every
    /// few calls, and ten times a second.
    #[doc(hidden)]
    pub fn tidy(&self) {
        self.endpoint().catch_up();
    }
}

impl std::fmt::Debug for Comm {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Comm").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}
