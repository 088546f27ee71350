//! Transfers that have been started, and not yet waited for.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use cudarc::driver::CudaStream;

use super::on_stream::{OnStream, Receipt};
use super::persistent::{self, Persistent};
use super::{Comm, deadline_after};
use crate::address::Status;
use crate::endpoint::{self, Endpoint, Handle, Ticket};
use crate::error::Result;
use crate::stream::Stream;
use crate::stream::cpu::CpuStream;

/// What both kinds of request are made of.
pub struct Started {
    ticket: Ticket,
    /// Counts it among the open requests, until the program has learnt that it is over.
    open: Option<Open>,
}

struct Open(Arc<Endpoint>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.open_requests.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Started {
    fn new(comm: &Comm, ticket: Ticket) -> Result<Self> {
        if let Ticket::Over(Err(error)) = ticket {
            return Err(error);
        }
        comm.endpoint().open_requests.fetch_add(1, Ordering::Relaxed);
        Ok(Self { ticket, open: Some(Open(Arc::clone(comm.endpoint()))) })
    }

    fn handle(&self) -> Option<&Handle> {
        if let Ticket::Pending(handle) = &self.ticket { Some(handle) } else { None }
    }

    fn take(&mut self) -> Ticket {
        std::mem::replace(&mut self.ticket, Ticket::Over(Ok(Status::NULL)))
    }

    fn conclude(&mut self, outcome: Result<Status>) -> Result<Status> {
        (self.ticket, self.open) = (Ticket::Over(outcome.clone()), None);
        outcome
    }

    fn cancel(&mut self) -> bool {
        self.handle().and_then(Handle::cancel).map(|error| self.conclude(Err(error))).is_some()
    }

    fn test(&mut self, waker: Option<&Waker>) -> Option<Result<Status>> {
        let outcome = match &self.ticket {
            Ticket::Over(outcome) => outcome.clone(),
            Ticket::Pending(handle) => handle.test(waker)?,
        };
        Some(self.conclude(outcome))
    }
}

/// A transfer that a thread has started. It is also a future, under any executor.
///
/// Dropping it withdraws a receive that has no message yet. Anything else finishes in the background, and keeps its
/// buffer until then.
#[must_use = "dropping a request withdraws its receive"]
pub struct Request<'scope> {
    started: Started,
    /// Not so in a scope, which waits for it.
    abandons: bool,
    scope: PhantomData<&'scope ()>,
}

impl Request<'_> {
    pub(super) fn new(comm: &Comm, ticket: Ticket, abandons: bool) -> Result<Self> {
        Ok(Self { started: Started::new(comm, ticket)?, abandons, scope: PhantomData })
    }

    /// Blocks until the transfer is over.
    pub fn wait(mut self) -> Result<Status> {
        self.started.take().wait(None)
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        self.started.handle().filter(|_| self.abandons).inspect(|handle| handle.abandon());
    }
}

/// A transfer that a stream has started. It is also a future, under any executor.
///
/// Dropping it is the same as calling [`wait`](Self::wait).
#[must_use = "dropping a request makes its stream wait at once"]
pub struct StreamRequest {
    started: Started,
    stream: OwnedStream,
}

enum OwnedStream {
    Cpu(CpuStream),
    Cuda(Arc<CudaStream>),
}

impl StreamRequest {
    pub(super) fn new(on: OnStream<'_>, ticket: Ticket) -> Result<Self> {
        let stream = match on.stream {
            Stream::Cpu(stream) => OwnedStream::Cpu(stream.clone()),
            Stream::Cuda(stream) => OwnedStream::Cuda(Arc::clone(stream)),
        };
        Ok(Self { started: Started::new(on.comm, ticket)?, stream })
    }

    fn stream(&self) -> Stream<'_> {
        match &self.stream {
            OwnedStream::Cpu(stream) => stream.into(),
            OwnedStream::Cuda(stream) => stream.into(),
        }
    }

    /// Makes work that is queued on its stream from now on wait for the transfer. The thread goes on.
    pub fn wait(mut self) -> Result<Receipt> {
        let ticket = self.started.take();
        if let Ticket::Pending(handle) = &ticket {
            handle.order(self.stream())?;
        }
        Receipt::new(ticket)
    }

    /// Blocks the thread until the transfer is over, and leaves the stream alone.
    pub fn synchronize(mut self) -> Result<Status> {
        self.started.take().wait(None)
    }
}

impl Drop for StreamRequest {
    fn drop(&mut self) {
        if let Some(handle) = self.started.handle()
            && let Err(error) = handle.order(self.stream())
        {
            handle.escalate(self.stream(), error);
        }
    }
}

macro_rules! on_the_host {
    ($($request:ty),+) => {$(
        impl $request {
            /// The status, if the transfer is over. It never blocks, and may be asked again.
            pub fn test(&mut self) -> Result<Option<Status>> {
                self.started.test(None).transpose()
            }

            /// Takes the transfer back if it is not matched yet, and says whether it has. No data moves then, the other
            /// ranks see nothing of it, and waiting for it gives [`Cancelled`](crate::ErrorKind::Cancelled).
            ///
            /// Otherwise the transfer goes on. So does a send that is complete without its receiver, as one to another
            /// host always is.
            pub fn cancel(&mut self) -> bool {
                self.started.cancel()
            }

            /// Gives the transfer this long from now, in place of its call's timeout. `None` is no limit.
            pub fn with_timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
                let deadline = deadline_after(timeout.into());
                self.started.handle().inspect(|handle| handle.set_deadline(deadline));
                self
            }
        }

        impl Future for $request {
            type Output = Result<Status>;

            fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
                self.started.test(Some(context.waker())).map_or(Poll::Pending, Poll::Ready)
            }
        }

        impl Waitable for $request {
            fn started(&self) -> &Started {
                &self.started
            }

            fn started_mut(&mut self) -> &mut Started {
                &mut self.started
            }
        }

        impl fmt::Debug for $request {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct("Request").field("open", &self.started.open.is_some()).finish_non_exhaustive()
            }
        }
    )+};
}

on_the_host!(Request<'_>, StreamRequest);

/// Either kind of request. It cannot be named outside the crate.
pub trait Waitable {
    fn started(&self) -> &Started;
    fn started_mut(&mut self) -> &mut Started;
}

/// Blocks the thread until one of the requests is over, and gives its index and outcome. Requests whose outcome has
/// been given before are passed over, so it gives `None` once all are.
pub fn wait_any(requests: &mut [impl Waitable]) -> Option<(usize, Result<Status>)> {
    let open =
        requests.iter().map(Waitable::started).enumerate().filter(|(_, started)| started.open.is_some());
    let over = open.clone().find_map(|(index, started)| match &started.ticket {
        Ticket::Over(outcome) => Some((index, outcome.clone())),
        Ticket::Pending(_) => None,
    });
    let (index, outcome) =
        over.or_else(|| endpoint::wait_any(open.filter_map(|(index, one)| Some((index, one.handle()?)))))?;
    Some((index, requests[index].started_mut().conclude(outcome)))
}

/// What [`wait_all`] takes: either kind of request, or a reference to a [`Persistent`] one. It cannot be named outside
/// the crate.
pub trait Awaited: Sized {
    fn wait_all(all: impl Iterator<Item = Self>) -> Result<()>;
}

impl<T: Waitable> Awaited for T {
    fn wait_all(all: impl Iterator<Item = Self>) -> Result<()> {
        all.map(|mut request| request.started_mut().take().wait(None).map(drop)).fold(Ok(()), Result::and)
    }
}

impl Awaited for &Persistent {
    fn wait_all(all: impl Iterator<Item = Self>) -> Result<()> {
        persistent::wait_for(all)
    }
}

/// Blocks the thread until all of the requests are over, and returns the first failure among them.
pub fn wait_all(requests: impl IntoIterator<Item = impl Awaited>) -> Result<()> {
    Awaited::wait_all(requests.into_iter())
}
