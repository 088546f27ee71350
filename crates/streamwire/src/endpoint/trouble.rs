//! How pairs, attachments and waits for signals fail, which they do for good.
//!
//! The order is that of any operation: the gates close and the streams are tainted, the endpoint fails what is
//! queued behind, and only then, once no CPU can touch the buffer, are the waits released.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use streamwire_proto::bell::Urgency;

use super::Endpoint;
use super::op::Failed;
use super::state::State;
use super::tracer::Tracer;
use crate::buffer::uses::Dependencies;
use crate::error::Error;
use crate::failure::{Era, Failure};
use crate::stream::lane::Point;
use crate::trace::recorder::Span;

/// A wait that has been reached after its deadline gets this long to pass.
pub(super) const LAST_CHANCE: Duration = Duration::from_millis(10);

/// Acts that are queued on a stream.
#[derive(Clone)]
pub(super) struct Flight {
    /// Where the stream reaches them. It finishes them at the next value.
    pub start: Point,
    /// The points whose failures are theirs, as of `era`.
    pub behind: Dependencies,
    pub era: Era,
    /// The stream is the program's, and what is queued behind them depends on the other end.
    pub taints: bool,
    /// No thread waits for them, to report a failure.
    pub unattended: bool,
    pub deadline: Option<Instant>,
    /// The partitions that they wait for, or `None` for a whole graph, which may be busy with anything.
    pub awaits: Option<Range<usize>>,
}

impl Flight {
    pub fn of_graph(start: &Point) -> Self {
        // Its end, so that a failure anywhere in the graph fails all of it.
        let behind = [start.lane.at(start.value + 1)].into();
        Self {
            start: start.clone(),
            behind,
            era: Era::now(),
            taints: true,
            unattended: true,
            deadline: None,
            awaits: None,
        }
    }

    pub fn is_over(&self) -> bool {
        self.start.lane.now() > self.start.value
    }

    pub fn spoiler(&self) -> Option<Arc<Failure>> {
        self.behind.iter().find_map(|point| point.failure_as_of(self.era))
    }
}

/// How far a failure has come.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(super) enum Phase {
    #[default]
    Closed,
    Spreading,
    Spread,
    Released,
}

#[derive(Default)]
pub(super) struct Trouble {
    flights: VecDeque<Flight>,
    pub failed: Option<Failed>,
    pub phase: Phase,
    /// Something that no thread waits for has failed.
    orphaned: bool,
}

impl Trouble {
    /// Forgets the flights that are over, and says whether that is all.
    pub fn land(&mut self) -> bool {
        // Most are over in order. One that is stuck must not make the list grow.
        if self.flights.len() == self.flights.capacity() {
            self.flights.retain(|flight| !flight.is_over());
        }
        while self.flights.front().is_some_and(Flight::is_over) {
            self.flights.pop_front();
        }
        self.flights.is_empty()
    }

    pub fn open_flights(&self) -> impl Iterator<Item = &Flight> {
        self.flights.iter().filter(|flight| !flight.is_over())
    }

    /// Must come before the acts are queued. Returns the failure that they are behind: it is looked for under the
    /// lock, so that either this or the search after a taint finds it.
    pub fn fly(&mut self, flight: Flight) -> Option<Arc<Failure>> {
        if self.flights.len() == self.flights.capacity() {
            self.land();
        }
        if let Some(failed) = self.failed.as_ref().filter(|_| flight.taints) {
            flight.start.lane.taint(flight.start.value, &failed.root);
        }
        let spoiler = flight.spoiler();
        self.flights.push_back(flight);
        spoiler
    }

    /// Records the failure and taints the streams. It is `unattended` if there may be more than flights to tell.
    pub fn fail(&mut self, error: Error, root: Option<&Arc<Failure>>, unattended: bool) {
        let root = root.cloned().unwrap_or_else(|| Failure::new(error.clone()));
        for flight in self.open_flights().filter(|flight| flight.taints) {
            flight.start.lane.taint(flight.start.value, &root);
        }
        self.orphaned = unattended || self.open_flights().any(|flight| flight.unattended);
        self.failed = Some(Failed { error, root, at: Instant::now() });
    }

    /// Fails it with nothing to report or to spread. For a rank that is leaving.
    pub fn shut(&mut self, error: Error) {
        let root = Failure::new(error.clone());
        self.failed.get_or_insert(Failed { error, root, at: Instant::now() });
        self.phase = Phase::Released;
    }

    /// Declares the streams of its flights dead, since their GPU has crashed.
    pub fn write_off_flights(&self) {
        self.flights.iter().for_each(|flight| flight.start.lane.advance(flight.start.lane.issued()));
    }
}

/// Whatever has a [`Trouble`].
pub(super) trait Fallible: Send + Sync {
    fn trouble(&self) -> &Mutex<Trouble>;
    /// Whether it may be running on any stream at any time.
    fn is_foreign(&self) -> bool;
    /// Closes the gates and taints the streams. Says whether this is its first failure.
    fn close(self: Arc<Self>, endpoint: &Endpoint, error: Error, root: Option<&Arc<Failure>>) -> bool;
    /// Its failure has spread, so it may be released.
    fn has_spread(self: Arc<Self>, endpoint: &Endpoint);
    /// Records what is known of one of its transfers only at the end.
    fn trace_match(&self, _: &Tracer, _: Span) {}
}

impl Endpoint {
    fn fallibles(&self) -> Vec<Arc<dyn Fallible>> {
        self.pairs.fallibles().chain(self.regions.fuses().into_iter().map(|fuse| fuse as _)).collect()
    }

    /// Has a failure spread. The endpoint must be unlocked.
    pub(super) fn start_spreading(&self) {
        self.state.lock().chores = true;
        self.shared.control().ring(Some(Urgency::Urgent));
    }

    /// The search is over, so whatever it has come across may be released.
    pub(super) fn conclude_spread(&self) {
        for one in self.fallibles() {
            let mut trouble = one.trouble().lock();
            if trouble.phase == Phase::Spreading {
                trouble.phase = Phase::Spread;
                drop(trouble);
                one.has_spread(self);
            }
        }
    }
}

impl State {
    /// Part of the search for what has to fail. Says whether that has to go round again.
    pub fn spread(&mut self, endpoint: &Endpoint) -> bool {
        let (all, mut again) = (endpoint.fallibles(), false);
        // A foreign graph may be behind any failure on any stream.
        let ahead = std::mem::take(&mut self.ahead_of_graphs);
        for one in &all {
            let foreign = one.is_foreign();
            let spoiler = one.trouble().lock().open_flights().find_map(Flight::spoiler);
            if let Some(root) = spoiler.or(ahead.first().filter(|_| foreign).cloned()) {
                Arc::clone(one).close(endpoint, root.consequence(), Some(&root));
            }
            let mut trouble = one.trouble().lock();
            let root = trouble.failed.as_ref().map(|failed| Arc::clone(&failed.root));
            let Some(root) = root.filter(|_| trouble.phase == Phase::Closed) else { continue };
            (trouble.phase, again) = (Phase::Spreading, true);
            if foreign {
                root.set_anywhere();
            }
            if foreign || trouble.open_flights().any(|flight| flight.taints) {
                self.ahead_of_graphs.push(Arc::clone(&root));
            }
            if trouble.orphaned {
                self.orphan(root);
            }
        }
        let Some(root) = ahead.into_iter().find(|root| root.is_anywhere()) else { return again };
        // The other way round, anything on any stream may be behind the graph.
        let mut lanes: Vec<_> = self.flights.iter().map(|flights| Arc::clone(&flights.lane)).collect();
        for one in &all {
            lanes.extend(one.trouble().lock().open_flights().map(|flight| Arc::clone(&flight.start.lane)));
        }
        lanes
            .iter()
            .filter(|lane| !lane.is_idle())
            .for_each(|lane| lane.taint(lane.now().saturating_sub(1), &root));
        self.orphan(root);
        true
    }
}
