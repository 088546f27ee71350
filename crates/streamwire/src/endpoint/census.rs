//! Lists what a rank waits for and what it holds. It takes no lock that a thread may hold across a CUDA call.
//!
//! Nothing notes when a stream begins to wait. So a census is taken a few times a second, and each such wait is timed
//! from the first that found it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use streamwire_proto::bell::Urgency;
use streamwire_proto::slot::Slot;

use super::Endpoint;
use super::op::{Failed, Op, Role};
use super::state::State;
use super::vigil::{Sleeper, Subject, errand};
use crate::status::account::{Account, Held, Stage, Topic, Wait};
use crate::status::host_name;
use crate::stream::lane::Point;

/// A kernel that takes turns on its GPU may be missed for this long without its wait being taken for another.
const MEMORY: Duration = Duration::from_secs(2);

/// Tells one wait from all others, for as long as it lasts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Identity {
    Operation(u64),
    /// At this place of a stream, by its lane's address.
    Flight(usize, u64),
    /// Of the pair or the fuse at this address, with what counts its waits.
    Replay(usize, [u64; 2]),
    Board(u32),
}

pub(super) struct Census {
    /// Whether it is also of what nothing is blocked on.
    pub is_full: bool,
    now: Instant,
    waits: Vec<Wait>,
    /// When each wait was first and last found.
    found: HashMap<Identity, [Instant; 2]>,
}

impl Census {
    pub fn new() -> Self {
        Self { is_full: false, now: Instant::now(), waits: Vec::new(), found: HashMap::new() }
    }

    pub fn add_waiting(&mut self, wait: Wait, place: Option<String>, identity: Identity) {
        let [first, last] = self.found.entry(identity).or_insert([self.now; 2]);
        *last = self.now;
        let since = *first;
        self.add_since(wait, place, since);
    }

    fn add_since(&mut self, wait: Wait, place: Option<String>, since: Instant) {
        let seconds = self.now.saturating_duration_since(since).as_millis() as f64 / 1e3;
        self.waits.push(Wait { state: Stage::Waiting, seconds, place, ..wait });
    }

    /// Adds a wait that a stream makes at `start`.
    pub fn add_ordered(&mut self, start: &Point, wait: impl FnOnce() -> Wait) {
        let place = || Some(start.lane.name.to_string());
        if start.is_reached() {
            self.add_waiting(
                wait(),
                place(),
                Identity::Flight(std::sync::Arc::as_ptr(&start.lane) as usize, start.value),
            );
        } else if self.is_full {
            self.waits.push(Wait { state: Stage::Queued, place: place(), ..wait() });
        }
    }

    pub fn add_open(&mut self, wait: impl FnOnce() -> Wait) {
        self.waits.extend(self.is_full.then(wait));
    }

    /// Takes another, and returns its waits.
    fn take(&mut self, endpoint: &Endpoint, is_full: bool) -> Vec<Wait> {
        let now = Instant::now();
        (self.now, self.is_full) = (now, is_full);
        self.found.retain(|_, [_, last]| now - *last < MEMORY);

        let state = endpoint.state.lock();
        // Under the state's lock, which keeps the operations that they name.
        let sleepers: Vec<_> = endpoint.sleepers.lock().iter().map(|(_, sleeper)| sleeper.clone()).collect();
        self.add_operations(endpoint, &state, &sleepers);
        drop(state);

        let mut awaited = Vec::new();
        for Sleeper { since, thread, subjects } in &sleepers {
            for subject in subjects {
                let wait = match subject {
                    Subject::Pair(end, partitions) => {
                        awaited.push(end.id);
                        end.wait_for(partitions)
                    }
                    Subject::Call(wait) => Wait::clone(wait),
                    Subject::Operation(_) | Subject::Leaving(_) => continue,
                };
                self.add_since(wait, Some(thread.clone()), *since);
            }
        }
        endpoint.list_pairs(self, &awaited);
        endpoint.list_regions(self);
        if let Some(rank) = endpoint.shared.control().board.holder().filter(|&rank| rank != endpoint.rank) {
            let cause = Some("that rank holds the lock on this one's receives".into());
            self.add_waiting(
                Wait { cause, ..Wait::of(&errand("matching", Some(rank))) },
                None,
                Identity::Board(rank),
            );
        }
        std::mem::take(&mut self.waits)
    }

    fn add_operations(&mut self, endpoint: &Endpoint, state: &State, sleepers: &[Sleeper]) {
        let mut awaited = HashMap::new();
        for (sleeper, subject) in
            sleepers.iter().flat_map(|one| one.subjects.iter().map(move |subject| (one, subject)))
        {
            match subject {
                Subject::Operation(id) => _ = awaited.insert(*id as usize, sleeper),
                Subject::Leaving(call) => self.add_leaving(state, call, sleeper),
                _ => {}
            }
        }
        for (id, op) in state.ops.iter().filter(|(_, op)| !op.over) {
            let wait = || op.wait(endpoint);
            let sleeper = awaited.get(&id).map(|sleeper| (Some(sleeper.thread.clone()), sleeper.since));
            let ahead = op.behind.iter().chain(&op.ordered).find(|point| !point.is_reached());
            // Whoever waits for it does not wait for its peer yet.
            if let Some((point, (thread, since))) = ahead.zip(sleeper.clone()) {
                let call = format!("earlier work on {}", point.lane.name);
                self.add_since(Wait { call, ..Wait::of(&errand("", None)) }, thread, since);
            }
            match (op.ordered.as_ref().filter(|start| start.lane.now() <= start.value).or(ahead), sleeper) {
                (Some(start), _) => self.add_ordered(start, wait),
                (_, Some((thread, since))) => self.add_since(wait(), thread, since),
                _ if op.waker.is_some() => {
                    self.add_waiting(wait(), Some("a task".into()), Identity::Operation(op.serial))
                }
                _ => self.add_open(wait),
            }
        }
    }

    fn add_leaving(&mut self, state: &State, call: &'static str, sleeper: &Sleeper) {
        let mut receivers: Vec<_> = state.staged_on_device().map(|(rank, _)| Some(rank)).collect();
        receivers.dedup();
        receivers.extend(receivers.is_empty().then_some(None));
        for peer in receivers {
            let cause = peer.map(|_| "a message to it is staged on this rank's GPU".into());
            self.add_since(
                Wait { cause, ..Wait::of(&errand(call, peer)) },
                Some(sleeper.thread.clone()),
                sleeper.since,
            );
        }
    }

    /// A task that has stopped waiting leaves its waker behind. Only those that do wait put a new one in its place.
    pub fn wake_tasks(endpoint: &Endpoint) {
        endpoint.wake_pairs_tasks();
        let State { ops, agenda, woken, .. } = &mut *endpoint.state.lock();
        woken.extend(agenda.iter().filter_map(|id| ops[id as usize].waker.take()));
        if !woken.is_empty() {
            endpoint.shared.control().ring(Some(Urgency::Urgent));
        }
    }

    /// How long each wait has lasted.
    pub fn ages(&mut self, endpoint: &Endpoint) -> impl Iterator<Item = Duration> + use<> {
        self.take(endpoint, false).into_iter().map(|wait| Duration::from_secs_f64(wait.seconds))
    }

    pub fn account(&mut self, endpoint: &Endpoint, with_counters: bool) -> Account {
        let mut state = endpoint.state.lock();
        // What has come belongs on one list or the other.
        state.tend(endpoint);
        state.land_flights(endpoint);
        endpoint.hand_over(&state);
        endpoint.shared.control().ring(None);
        let held = state.unexpected.iter().map(|(_, key, message)| Held {
            peer: key.source,
            topic: Topic::of(key.context, Some(key.tag)),
            bytes: message.envelope.len,
        });
        let held = held.collect();
        drop(state);

        let counters = with_counters.then(|| endpoint.counters()).into_iter().flatten();
        let mut account = Account {
            rank: endpoint.rank,
            process: std::process::id(),
            host: Some(host_name(&endpoint.config)),
            launch_blocking: endpoint.gpu.as_ref().is_some_and(|gpu| gpu.blocks_in_launches),
            counters: counters.map(Into::into).collect(),
            ..Account::default()
        };
        account.list(self.take(endpoint, true), held);
        account
    }
}

impl Op {
    fn wait(&self, endpoint: &Endpoint) -> Wait {
        let offer = self.transfer.as_ref().filter(|transfer| transfer.role == Role::Offer);
        let is_taken = offer.and_then(|offer| offer.own_slot(&endpoint.shared)).is_none_or(Slot::is_taken);
        let cause = self.failed.as_ref().map(Failed::explain_delay);
        let bytes = self.status.map_or(self.bytes.len, |status| status.nbytes) as u64;
        Wait { bytes: Some(bytes), matched: !self.posted && is_taken, cause, ..Wait::of(&self.what) }
    }
}
