//! What pairs add to a rank's [census](crate::endpoint::census) and to its counters.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use streamwire_proto::desk::Act;

use super::end::End;
use super::note::Label;
use super::request::Calls;
use crate::endpoint::Endpoint;
use crate::endpoint::census::{Census, Identity};
use crate::endpoint::state::State;
use crate::status::account::{Kind, Wait};

impl End {
    /// The partitions that an act waits for.
    pub(super) fn awaited_by(&self, act: &Act) -> Range<usize> {
        match act {
            Act::Arrived(partitions) => partitions.clone(),
            Act::Wait => self.cut.all(),
            _ => 0..0,
        }
    }

    /// Describes a wait for some of its partitions.
    pub fn wait_for(&self, partitions: &Range<usize>) -> Wait {
        let mut wait = Wait::of(&self.what);
        if wait.topic.kind == Kind::Message && matches!(self.label, Label::Tag { .. }) {
            wait.topic.kind = if self.partitioned { Kind::Partitioned } else { Kind::Persistent };
        }
        let matched = self.met.load(Ordering::Acquire);
        let cause = match (*self.misfit.lock(), self.trouble.lock().failed.as_ref()) {
            (_, Some(failed)) => Some(failed.explain_delay()),
            (Some((len, _)), _) => Some(format!("the request that is in line for it has {len} bytes")),
            _ => None,
        };
        let partition =
            (self.partitioned && matched).then(|| self.first_missing(partitions.clone())).flatten();
        Wait { bytes: Some(self.cut.total()), matched, partition, cause, ..wait }
    }

    /// Looks at the program's calls, if it has a round open and is not making one.
    fn peek<T>(&self, look: impl FnOnce(&Calls) -> T) -> Option<T> {
        let calls = self.calls.get()?.upgrade()?;
        calls.try_lock().filter(|calls| calls.round.is_some()).map(|calls| look(&calls))
    }

    /// The first of these that a receiver lacks, or that no call of a sender has marked, if a CPU can tell.
    fn first_missing(&self, mut partitions: Range<usize>) -> Option<usize> {
        let desk = self.desk();
        if self.what.sends {
            return self
                .peek(|calls| partitions.find(|&partition| !calls.has_handle && !calls.done[partition]))
                .flatten();
        }
        match self.timing.lock().parked.and(desk.head.reports.awaited.load(Ordering::Relaxed).checked_sub(1))
        {
            Some(partition) => Some(partition as usize),
            None if self.is_handed_over() => None,
            None => partitions.find(|&partition| !desk.marks[partition].is_up()),
        }
    }

    fn list(self: &Arc<Self>, census: &mut Census, is_awaited: bool) {
        let flight = self.trouble.lock().open_flights().find(|flight| flight.taints).cloned();
        let (parked, relay) = (self.timing.lock().parked, self.relay.lock());
        let (round, is_relayed) = (relay.round(), relay.is_open() && !self.is_handed_over());
        drop(relay);
        let (whole, address) = (|| self.wait_for(&self.cut.all()), Arc::as_ptr(self) as usize);
        let is_replayed = self.is_in_a_graph() && !self.has_failed();
        // A graph's memory operations leave no trace but the tokens.
        let is_held_up =
            is_replayed && !self.is_handed_over() && (is_relayed || self.desk().head.tokens.asked.is_up());
        let stream =
            flight.as_ref().filter(|flight| flight.start.is_reached()).map(|flight| flight.start.lane.name);
        match flight.as_ref().and_then(|flight| Some((&flight.start, flight.awaits.as_ref()?))) {
            Some((start, partitions)) if start.is_reached() || parked.is_none() => {
                census.add_ordered(start, || self.wait_for(partitions))
            }
            _ if is_awaited => {}
            _ if parked.is_some() || is_held_up => {
                let place = match stream {
                    Some(stream) => format!("a graph on {stream}"),
                    None => if is_replayed { "a graph" } else { "a kernel" }.into(),
                };
                let count = parked.filter(|_| !is_held_up).map_or(0, |((count, _), _)| count);
                census.add_waiting(whole(), Some(place), Identity::Replay(address, [count, round]));
            }
            _ if self.task.lock().is_some() => {
                let rounds = self.peek(|calls| calls.rounds).unwrap_or_default();
                census.add_waiting(
                    whole(),
                    Some("a task".into()),
                    Identity::Replay(address, [u64::MAX, rounds]),
                );
            }
            _ if !census.is_full || self.has_failed() => {}
            _ if !self.met.load(Ordering::Acquire) || self.peek(|_| ()).is_some() => census.add_open(whole),
            _ => {}
        }
    }

    /// Counts its rounds so far under the path of the latest.
    pub(super) fn count_rounds(&self, state: &mut State) {
        if let Some(path) = self.path() {
            let rounds = self.uncounted.swap(0, Ordering::Relaxed);
            state.channel(self.peer.rank).counts.add(self.what.sends, path, rounds, self.cut.total());
        }
    }
}

impl Endpoint {
    /// Threads wait for the `awaited` ones, which are listed already.
    pub(in crate::endpoint) fn list_pairs(&self, census: &mut Census, awaited: &[u32]) {
        for end in self.pairs.all().iter().filter(|end| !end.retired.load(Ordering::Acquire)) {
            end.list(census, awaited.contains(&end.id));
        }
    }

    /// See [`Census::wake_tasks`].
    pub(in crate::endpoint) fn wake_pairs_tasks(&self) {
        self.pairs.all().iter().for_each(|end| end.release_task());
    }

    pub(in crate::endpoint) fn count_rounds(&self, state: &mut State) {
        self.pairs.all().iter().for_each(|end| end.count_rounds(state));
    }
}
