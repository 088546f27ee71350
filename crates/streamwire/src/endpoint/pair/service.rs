//! The thread that matches pairs, and advances those that no waiting thread does. It touches only host memory.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use super::end::End;
use super::link::Errand;
use super::matching::Matcher;
use super::relay::Effort;
use crate::endpoint::Endpoint;
use crate::idle::Servant;
use crate::link::peer::Fate;

/// How often it looks at every end, for deadlines and for kernels that have given up.
const TICK: Duration = Duration::from_millis(20);
/// How long it sleeps when there are no ends.
const DORMANT: Duration = Duration::from_secs(60);

impl End {
    /// Whether nothing of it is queued, being copied or waiting to be released.
    pub fn is_idle(&self) -> bool {
        !self.has_flights()
            && self.home.is_cleared()
            && !self.relay.lock().is_copying()
            && (!self.has_failed() || self.is_released())
    }

    /// Does what a waiting thread or the service thread can for it, and says whether there was anything.
    pub fn tend(self: &Arc<Self>, endpoint: &Endpoint) -> bool {
        self.heed_kernels(endpoint);
        if self.has_failed() {
            self.try_release(endpoint);
        }
        self.advance(endpoint, Effort::Everything)
    }
}

struct Service<'scope, 'a> {
    endpoint: &'a Endpoint,
    scope: &'scope Scope<'scope, 'a>,
    matcher: Matcher<'a>,
    watched: Vec<Arc<End>>,
    mapper: Option<Sender<Errand>>,
    /// When it last looked at every end, and how long that took.
    swept: (Instant, Duration),
    ticked: Instant,
}

impl Service<'_, '_> {
    /// Says whether anything happened.
    fn pass(&mut self) -> bool {
        let (endpoint, now) = (self.endpoint, Instant::now());
        // With thousands of ends, looking at them all is kept to a small share of the time.
        let ticks = now - self.ticked >= self.tick();
        let stirred =
            now - self.swept.0 >= 4 * self.swept.1 && endpoint.pairs.stirred.swap(false, Ordering::AcqRel);
        // Before the events, among which are then the last words of every rank that is gone.
        let fates = (stirred || ticks).then(|| self.fates());
        let events = std::mem::take(&mut *endpoint.pairs.events.lock());
        let mut changed = !events.is_empty();
        events.into_iter().for_each(|event| self.matcher.handle(event));
        self.matcher.engage_cleared();
        std::mem::take(&mut self.matcher.errands).into_iter().for_each(|errand| self.map(errand));

        self.watched.append(&mut endpoint.pairs.unwatched.lock());
        changed |= self.watched.iter().any(|end| end.peer.memory.is_none()) && endpoint.poll_network();
        self.watched.retain(|end| {
            changed |= end.tend(endpoint);
            end.wake_task();
            let is_needy = || end.needs_service() || end.task.lock().is_some();
            // Whoever makes it need service after this look finds it unwatched.
            is_needy() || {
                end.watched.store(false, Ordering::SeqCst);
                is_needy() && !end.watched.swap(true, Ordering::SeqCst)
            }
        });
        if let Some((fates, at_rest)) = fates {
            let began = Instant::now();
            if ticks {
                self.ticked = now;
                for end in endpoint.pairs.all() {
                    end.heed_kernels(endpoint);
                    end.mind_deadlines(endpoint, now);
                }
            }
            self.matcher.sweep(&fates, &at_rest);
            self.swept = (began, began.elapsed());
        }
        changed
    }

    fn tick(&self) -> Duration {
        (100 * self.swept.1).clamp(TICK, 25 * TICK)
    }

    fn fates(&self) -> (Vec<Fate>, Vec<bool>) {
        let state = self.endpoint.state.lock();
        state.channels.iter().map(|channel| (channel.fate, channel.is_at_rest())).unzip()
    }

    fn map(&mut self, errand: Errand) {
        let endpoint = self.endpoint;
        if self.mapper.is_none() {
            let (sender, errands) = mpsc::channel::<Errand>();
            let work = move || errands.into_iter().for_each(|errand| errand.run(endpoint));
            self.mapper = thread::Builder::new()
                .name("sw-mapper".into())
                .spawn_scoped(self.scope, work)
                .ok()
                .map(|_| sender);
        }
        match &self.mapper {
            Some(mapper) => _ = mapper.send(errand),
            None => errand.run(endpoint),
        }
    }

    fn run(&mut self) {
        let (pairs, mut servant) =
            (&self.endpoint.pairs, Servant::new(&self.endpoint.shared.control().pairs));
        while !pairs.stopped.load(Ordering::Acquire) {
            if self.pass() {
                servant.reset();
                continue;
            }
            let leaving = pairs.is_closing() && !self.endpoint.pairs_are_drained();
            let stirred = pairs.stirred.fetch_or(leaving, Ordering::AcqRel) || leaving;
            let polls = !self.watched.is_empty() || !self.matcher.uncleared.is_empty() || stirred;
            let rest = || if pairs.ends.lock().is_empty() { DORMANT } else { self.tick() };
            servant.pause(polls, rest, || self.endpoint.leave_network_alone());
        }
    }
}

impl Endpoint {
    pub(in crate::endpoint) fn serve_pairs(&self) {
        thread::scope(|scope| {
            let (matcher, ticked) = (Matcher::new(self), Instant::now());
            let swept = (ticked, Duration::ZERO);
            Service { endpoint: self, scope, matcher, watched: Vec::new(), mapper: None, swept, ticked }
                .run();
        });
        for end in std::mem::take(&mut *self.pairs.ends.lock()).into_values() {
            end.shut();
            end.release_task();
            end.wake_task();
            end.drop_deferred();
            if end.has_flights() || end.relay.lock().is_copying() {
                // A stream that never drained, or the network, may yet use its buffer.
                std::mem::forget(end);
            }
        }
        self.pairs.unwatched.lock().clear();
        self.pairs.events.lock().clear();
    }
}
