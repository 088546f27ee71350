//! Tells the recorder what becomes of each transfer, in a rank that is traced.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use streamwire_proto::key::Key;
use streamwire_proto::route::Path;
use streamwire_proto::schedule::Order;

use super::Endpoint;
use super::call::{Call, Posted};
use super::entry::Entry;
use super::op::OpId;
use super::state::State;
use super::trouble::Fallible;
use crate::address::Status;
use crate::buffer::uses::Dependencies;
use crate::error::{Error, ErrorKind, Operation};
use crate::status::this_thread;
use crate::stream::lane::{Lane, Point};
use crate::trace::lookout::Lookout;
use crate::trace::record::Strand;
use crate::trace::recorder::{Recorder, Span, now};

/// A rank that is killed loses the records of this long.
const FLUSH: Duration = Duration::from_millis(20);

/// What it means that a stream has come to a point.
enum Sighting {
    /// Unless these points are still ahead.
    Ready(Span, Dependencies),
    /// Part of an operation is through.
    Landing,
    /// A round, an access or a wait for a signal is over.
    End(Span, Arc<dyn Fallible>),
}

/// A rank's tracer, if it is traced.
#[derive(Clone, Default)]
pub(super) struct Tracing(Option<Arc<Tracer>>);

impl Tracing {
    pub fn new(rank: u32, recorder: Option<Recorder>) -> Self {
        Self(recorder.map(|recorder| Arc::new(Tracer { rank, recorder, lookout: Lookout::new() })))
    }

    /// `--cfg untraced` compiles every use away, for the build that tracing's cost is measured against.
    #[inline]
    pub fn get(&self) -> Option<&Tracer> {
        self.0.as_deref().filter(|_| !cfg!(untraced))
    }
}

/// It dereferences to its recorder.
pub(super) struct Tracer {
    rank: u32,
    recorder: Recorder,
    lookout: Lookout<Sighting>,
}

impl Deref for Tracer {
    type Target = Recorder;

    fn deref(&self) -> &Recorder {
        &self.recorder
    }
}

impl Tracer {
    /// Begins a transfer that `lane` orders, or else the calling thread, and that is ready `after` some points.
    pub fn begin_after(
        &self,
        what: &Operation,
        bytes: u64,
        lane: Option<&Arc<Lane>>,
        after: &[Point],
    ) -> Span {
        let span =
            self.begin(what, bytes, lane.map_or_else(this_thread, |lane| lane.name.to_string()), now());
        self.ready_after(span, after.into());
        span
    }

    pub fn ready_after(&self, span: Span, mut after: Dependencies) {
        after.retain(|point| !point.is_reached());
        match after.pop() {
            Some(point) => self.lookout.expect(&point, Sighting::Ready(span, after)),
            None => self.ready(span),
        }
    }

    pub fn begin_entry(&self, entry: &Entry<'_>) -> Span {
        let own = entry.behind.last().filter(|_| entry.form.order != Order::Host);
        let place = own.map_or_else(this_thread, |point| point.lane.name.to_string());
        let span = self.begin(&entry.what, entry.bytes.len as u64, place, entry.called);
        self.ready_after(span, entry.behind.clone());
        span
    }

    /// Has operations concluded as soon as a stream is at `end`, and not in batches.
    pub fn land_at(&self, end: &Point) {
        self.lookout.expect(end, Sighting::Landing);
    }

    /// Ends a transfer at a point, or now, with whatever has become of its `owner` by then.
    pub fn end_at(&self, span: Span, end: Option<&Point>, owner: Arc<dyn Fallible>) {
        match end.filter(|end| !end.is_reached()) {
            Some(end) => self.lookout.expect(end, Sighting::End(span, owner)),
            None => self.end_now(span, &*owner),
        }
    }

    fn end_now(&self, span: Span, owner: &dyn Fallible) {
        owner.trace_match(self, span);
        let error = owner.trouble().lock().failed.as_ref().map(|failed| failed.error.clone());
        error.map_or_else(|| self.finish(span), |error| self.fail(span, &error, false));
    }

    pub fn rank(&self) -> u32 {
        self.rank
    }

    fn match_message(&self, span: Span, what: &Operation, status: Status) {
        let peer = what.peer.unwrap_or_default();
        let (from, to) = if what.sends { (self.rank, peer) } else { (peer, self.rank) };
        let strand = Strand::Messages { from, to, context: what.context, tag: status.tag };
        self.matched(span, what, status.nbytes as u64, status.path, Some(strand));
    }

    /// Word that a message will not come takes that message's place.
    pub fn note_failed_send(&self, peer: u32, key: Key) {
        let call = Call { name: "send", stream: None, blocking: true, deadline: None, context: key.context };
        let what = call.operation(&None, true, Some(peer), Some(key.tag));
        let span = self.begin(&what, 0, this_thread(), now());
        self.match_message(span, &what, Status { tag: key.tag, path: Path::Inline, ..Status::NULL });
        self.fail(
            span,
            &Error::new(ErrorKind::Aborted, "it was given up before it began").during(what),
            false,
        );
    }

    pub fn stop(&self) {
        self.lookout.stop();
    }
}

impl State {
    /// For a send that is over in its call.
    pub fn note_sent(&mut self, entry: &Entry<'_>, status: Status) -> Posted {
        self.count(entry.what.peer.unwrap_or_default(), true, status.path, status.nbytes as u64);
        if let Some(tracer) = self.tracer.get() {
            let span = tracer.begin_entry(entry);
            tracer.match_message(span, &entry.what, status);
            tracer.finish(span);
        }
        Posted::Done(status)
    }

    pub fn note_conclusion(&mut self, id: OpId) {
        let op = &self.ops[id as usize];
        let (Some(peer), Some(status), None) = (op.what.peer, op.status, &op.failed) else { return };
        self.tracer.get().zip(op.span).inspect(|(tracer, span)| tracer.finish(*span));
        self.count(peer, op.what.sends, status.path, status.nbytes as u64);
    }

    #[inline]
    pub fn trace_match(&self, id: OpId) {
        let Some(tracer) = self.tracer.get() else { return };
        let op = &self.ops[id as usize];
        op.span.zip(op.status).inspect(|&(span, status)| tracer.match_message(span, &op.what, status));
    }

    pub fn trace_failure(&self, id: OpId, error: &Error) {
        let op = &self.ops[id as usize];
        let withdrawn = op.posted || error.kind() == ErrorKind::Cancelled;
        self.tracer.get().zip(op.span).inspect(|(tracer, span)| tracer.fail(*span, error, withdrawn));
    }
}

impl Endpoint {
    /// The two threads of a rank that is traced: this one keeps the time, and the other writes.
    pub(super) fn serve_tracer(&self) {
        let Some(tracer) = self.tracer.get() else { return };
        std::thread::scope(|scope| {
            let (stop, stopped) = std::sync::mpsc::channel::<()>();
            scope.spawn(move || {
                while stopped.recv_timeout(FLUSH) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                    tracer.flush();
                }
            });
            tracer.lookout.watch(|sighting| match sighting {
                Sighting::Ready(span, after) => tracer.ready_after(span, after),
                Sighting::Landing => self.catch_up(),
                Sighting::End(span, owner) => tracer.end_now(span, &*owner),
            });
            drop(stop);
        });
        tracer.flush();
    }
}
