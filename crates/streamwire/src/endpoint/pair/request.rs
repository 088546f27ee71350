//! A persistent request as the program's calls see it: which are allowed next, and what each has to follow.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use smallvec::SmallVec;
use streamwire_proto::pairing::Side;
use streamwire_proto::partition::{Cut, MAX_PARTITIONS, runs};
use streamwire_proto::route::Path;

use super::calls::Verb;
use super::end::{End, Hold, Holder};
use crate::address::Status;
use crate::buffer::storage::{Extent, Location, Storage, View};
use crate::buffer::uses::{Dependencies, Lease, Parts};
use crate::cuda::rounds::{self, DeviceHandle};
use crate::endpoint::{Call, Endpoint};
use crate::error::{Error, ErrorKind, Operation, Result};
use crate::failure::Failure;
use crate::group::{Group, Numbering};
use crate::trace::recorder::Span;

/// What a request is made with, beside its buffer.
pub(crate) struct Terms {
    /// With no peer for the null peer.
    pub what: Operation,
    pub group: Option<Arc<Group>>,
    /// `None` sends the whole buffer at each start.
    pub partitions: Option<usize>,
    pub deadline: Option<Instant>,
    /// For a captured message: its sender's number, which a sender does not know yet.
    pub captured: Option<Option<u32>>,
}

impl Terms {
    pub(super) fn side(&self) -> Side {
        if self.what.sends { Side::Send } else { Side::Receive }
    }
}

/// The time from a start call to its wait call.
#[derive(Default)]
pub(super) struct Round {
    pub leases: SmallVec<[Lease; 2]>,
    /// What each act of the round follows: its start, or its `prepare`.
    pub opening: Dependencies,
    /// What its wait follows too: the last act on each stream.
    pub later: Dependencies,
    /// The capture of a [`Graph`](crate::Graph) that it is part of.
    pub capture: Option<u64>,
    /// Since when a task has waited for it.
    pub awaited: Option<Instant>,
    pub span: Option<Span>,
}

pub(super) struct Calls {
    pub round: Option<Round>,
    /// For each partition, whether a call of this round has marked it or awaited it, and how many have not.
    pub done: Vec<bool>,
    pub left: usize,
    pub has_handle: bool,
    /// How many it has started.
    pub rounds: u64,
    pub was_captured: bool,
}

impl Calls {
    /// Those of these partitions that are not done.
    pub fn fresh(&self, partitions: &Range<usize>) -> SmallVec<[Range<usize>; 1]> {
        if self.left == self.done.len() {
            return [partitions.clone()].into();
        }
        runs(partitions.clone().filter(|&partition| !self.done[partition])).collect()
    }
}

pub(crate) struct Request {
    pub(super) this: Weak<Self>,
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) what: Operation,
    group: Option<Arc<Group>>,
    pub(super) cut: Cut,
    pub(super) partitioned: bool,
    pub(super) extent: Extent,
    pub(super) parts: Arc<Parts>,
    /// Stands for the request itself. Each round, and each launch of a graph with one, leases it.
    pub(super) turns: Extent,
    /// `None` for the null peer.
    pub(super) hold: Option<Hold>,
    pub(super) calls: Arc<Mutex<Calls>>,
}

impl Request {
    /// `element` is the size of the buffer's elements, which partitions do not divide.
    pub fn new(
        endpoint: &Arc<Endpoint>,
        terms: &Terms,
        view: &View<'_>,
        element: usize,
    ) -> Result<Arc<Self>> {
        Self::make(endpoint, terms, view, element)
            .map_err(|error| terms.group.error(error).during(terms.what))
    }

    fn make(endpoint: &Arc<Endpoint>, terms: &Terms, view: &View<'_>, element: usize) -> Result<Arc<Self>> {
        let (count, len) = (terms.partitions.unwrap_or(1), view.footprint.len());
        if !(1..=MAX_PARTITIONS).contains(&count) {
            return Err(Error::invalid(format_args!(
                "a request has 1 to {MAX_PARTITIONS} partitions, not {count}"
            )));
        }
        let elements = len / element.max(1);
        if !elements.is_multiple_of(count) {
            return Err(Error::invalid(format_args!(
                "{elements} elements do not make {count} equal partitions"
            )));
        }
        let (cut, extent) = (Cut { count, size: (len / count) as u64 }, view.extent(!terms.what.sends)?);
        endpoint.tidy();
        endpoint.state.lock().admit(terms.what)?;
        let end =
            terms.what.peer.map(|rank| End::new(endpoint, terms, extent.clone(), cut, rank)).transpose()?;
        let calls = Calls {
            round: None,
            done: vec![false; count],
            left: count,
            has_handle: false,
            rounds: 0,
            was_captured: false,
        };
        let request = Arc::new_cyclic(|this| Self {
            this: Weak::clone(this),
            endpoint: Arc::clone(endpoint),
            what: terms.what,
            group: terms.group.clone(),
            cut,
            partitioned: terms.partitions.is_some(),
            parts: Parts::new(&extent.footprint, count),
            extent,
            turns: Extent {
                storage: Arc::new(Storage::on_host(0, Location::Pageable, ()).unchecked()),
                footprint: (0..1).into(),
            },
            hold: end.as_ref().map(|end| Hold::new(endpoint, end, Holder::Program)),
            calls: Arc::new(Mutex::new(calls)),
        });
        if let Some(end) = end {
            end.request.get_or_init(|| Arc::downgrade(&request));
            end.calls.get_or_init(|| Arc::downgrade(&request.calls));
            end.enlist(endpoint);
        }
        Ok(request)
    }

    pub(super) fn end(&self) -> Option<&Arc<End>> {
        self.hold.as_ref().map(|hold| &hold.end)
    }

    /// Makes an error that of this request and `call`.
    pub(super) fn blame(&self, call: &str, error: Error) -> Error {
        error.in_call(call).during(self.what)
    }

    pub fn partitions(&self) -> usize {
        self.cut.count
    }

    pub fn is_active(&self) -> bool {
        self.calls.lock().round.is_some()
    }

    /// Its failure, for a call that is about to return it.
    pub(super) fn outcome(&self) -> Result<()> {
        self.end().map_or(Ok(()), |end| end.outcome())
    }

    pub fn status(&self) -> Status {
        let Some(end) = self.end() else { return Status::NULL };
        let source = if self.what.sends { self.endpoint.rank } else { end.peer.rank };
        self.group.status(Status {
            source: Some(source as usize),
            tag: self.what.tag.unwrap_or_default(),
            nbytes: self.cut.total() as usize,
            path: end.path().unwrap_or(Path::Null),
        })
    }

    /// Fails unless the call may do this now. It changes nothing.
    pub(super) fn check(
        &self,
        calls: &Calls,
        verb: &Verb<'_>,
        on_stream: bool,
        capture: Option<u64>,
    ) -> Result<()> {
        let (round, count) = (calls.round.as_ref(), self.cut.count);
        if round.is_some_and(|round| round.capture != capture) {
            return Err(Error::invalid(
                "a round is either wholly in a Graph, from start to wait, or not at all",
            ));
        }
        let within = |partitions: &Range<usize>| match partitions.end {
            _ if !self.partitioned => Err(Error::invalid("the request is not partitioned")),
            end if end > count => Err(Error::invalid(format_args!(
                "there is no partition {}: they are 0 to {}",
                end - 1,
                count - 1
            ))),
            _ if partitions.start > partitions.end => {
                Err(Error::invalid("the range of partitions runs backwards"))
            }
            _ => Ok(()),
        };
        match verb {
            Verb::Start if round.is_some() => {
                self.outcome().and(Err(Error::invalid("the request is active already")))
            }
            Verb::Start => self.outcome(),
            Verb::Ready(_) if !self.what.sends => Err(Error::invalid("the request is a receive")),
            Verb::Arrived(_) if self.what.sends => Err(Error::invalid("the request is a send")),
            Verb::Ready(sorted) => {
                sorted.iter().try_for_each(within)?;
                self.outcome()?;
                let listed =
                    sorted.windows(2).find(|pair| pair[0].end > pair[1].start).map(|pair| pair[1].start);
                let marked = || sorted.iter().flat_map(Range::clone).find(|&partition| calls.done[partition]);
                match round.map(|_| listed.or_else(marked)) {
                    None => Err(Error::invalid("the request is not active: start it first")),
                    Some(None) => Ok(()),
                    Some(Some(twice)) => {
                        Err(Error::invalid(format_args!("partition {twice} is marked ready twice")))
                    }
                }
            }
            Verb::Arrived(partitions) => within(partitions),
            // No later call could mark it, so the stream would wait for ever.
            Verb::Wait if on_stream && round.is_some() && !self.is_all_marked(calls) => {
                let first = calls.done.iter().position(|done| !done).unwrap_or_default();
                self.outcome()
                    .and(Err(Error::invalid(format_args!("partition {first} has not been marked ready"))))
            }
            Verb::Prepare | Verb::Wait => Ok(()),
        }
    }

    /// Whether no call has anything left to mark.
    pub(super) fn is_all_marked(&self, calls: &Calls) -> bool {
        !self.what.sends
            || calls.left == 0
            || calls.has_handle
            || self.end().is_some_and(|end| end.has_failed())
    }

    pub fn device_handle(&self) -> Result<DeviceHandle> {
        let blame = |error| self.blame("device_handle", error);
        let mut calls = self.calls.lock();
        let gpu =
            self.endpoint.gpu.as_ref().filter(|_| self.partitioned && self.extent.storage.device.is_some());
        let gpu =
            gpu.ok_or_else(|| blame(Error::invalid("only a partitioned request on device memory has one")))?;
        if self.extent.footprint.shape.is_some() {
            return Err(blame(Error::invalid("a request whose buffer is not contiguous has none")));
        }
        if !calls.has_handle && (calls.round.is_some() || calls.was_captured) {
            return Err(blame(Error::invalid("ask for it before the request is started or captured")));
        }
        let handle = match self.end() {
            Some(end) => {
                end.home.equip(&self.endpoint, gpu, 0).map(|_| end.handle(&self.endpoint)).map_err(blame)?
            }
            None => {
                let flags = rounds::NULL_PEER | if self.what.sends { rounds::SENDS } else { 0 };
                let data = self.extent.view().bytes().address as u64;
                DeviceHandle {
                    data,
                    size: self.cut.size,
                    count: self.cut.count as u64,
                    flags,
                    ..DeviceHandle::default()
                }
            }
        };
        calls.has_handle = true;
        Ok(handle)
    }

    /// Fails if the program has a round open that could still succeed.
    pub fn check_free(&self) -> Result<()> {
        match self.is_active() && !self.end().is_some_and(|end| end.has_failed()) {
            true => Err(self.blame("free", Error::invalid("the request is active: wait for it first"))),
            false => Ok(()),
        }
    }

    /// At the end of a [`Graph`](crate::Graph)'s capture: forgets a round that it has left open, which is an error.
    pub fn end_capture(&self) -> Result<()> {
        let open = self.calls.lock().round.take_if(|round| round.capture.is_some());
        self.end().filter(|_| open.is_some()).inspect(|end| drop(end.restless.lock().take()));
        let error =
            || self.blame("start", Error::invalid("the capture has ended without a wait for the request"));
        open.map_or(Ok(()), |_| Err(error()))
    }

    /// Ends an open round with no call of the program's. A send that is wholly ready finishes in the background, and
    /// anything else fails at the other end.
    pub(super) fn abandon(&self) {
        let calls = self.calls.lock();
        let Some(end) = self.end().filter(|_| calls.round.is_some()) else { return };
        let finishes = self.what.sends && calls.left == 0;
        drop(calls);
        if let Some(root) = end.failure() {
            self.endpoint.state.lock().orphan(root);
        } else if !finishes {
            let error =
                Error::new(ErrorKind::Closed, "the request was dropped or closed while it was active");
            let root = Failure::new(error.clone());
            // The program has asked for this, and need hear of it only if a stream was counting on the round.
            if !end.is_awaited_by_a_stream() {
                root.report();
            }
            end.fail(&self.endpoint, error, Some(&root));
        }
        let timeout = self.endpoint.config.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let call = Call {
            name: "wait",
            stream: None,
            blocking: false,
            deadline: timeout,
            context: self.what.context,
        };
        // If this cannot be queued, the pair has been failed for it.
        let _ = Self::perform(&call, &[self], &Verb::Wait);
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let was_started = self.calls.lock().rounds > 0;
        self.end().filter(|_| !was_started).inspect(|end| end.withdraw(&self.endpoint));
        self.abandon();
    }
}
