//! What regions add to a rank's [census](crate::endpoint::census).

use std::sync::Arc;

use super::fuse::Fuse;
use super::relay::Relay;
use crate::endpoint::Endpoint;
use crate::endpoint::census::{Census, Identity};
use crate::error::Operation;
use crate::status::account::{Kind, Wait};

pub(super) fn signal_wait(what: &Operation, signal: usize) -> Wait {
    let mut wait = Wait { signal: Some(signal), ..Wait::of(what) };
    wait.topic.kind = Kind::Signal;
    wait
}

impl Fuse {
    /// Lists the first of its calls that is on a stream, and says whether there is one.
    fn list(&self, census: &mut Census, wait: impl FnOnce() -> Wait) -> bool {
        let trouble = self.trouble.lock();
        let flight = trouble.open_flights().find(|flight| flight.taints && flight.awaits.is_some());
        flight.inspect(|flight| census.add_ordered(&flight.start, wait)).is_some()
    }
}

impl Endpoint {
    pub(in crate::endpoint) fn list_regions(&self, census: &mut Census) {
        for attachment in self.regions.attachments() {
            let wait = || Wait::of(&attachment.fuse.what);
            attachment.fuse.list(census, wait);
            if let Some((relay, number)) = attachment.awaited_in_a_graph() {
                census.add_waiting(wait(), Some("a graph".into()), Identity::Replay(relay, [number, 0]));
            }
        }
        for watch in self.regions.exposures().iter().flat_map(|exposure| exposure.watches()) {
            let (fuse, signal) = (&watch.fuse, watch.wanted.signal);
            let relayed = watch.relay.as_ref().and_then(Relay::awaited).map(|number| (signal, number));
            let parked = fuse.take_parked().or(relayed);
            if !fuse.list(census, || signal_wait(&fuse.what, signal))
                && let Some((signal, number)) = parked.filter(|_| watch.repeats())
            {
                let identity = Identity::Replay(Arc::as_ptr(fuse) as usize, [number, signal as u64]);
                census.add_waiting(
                    signal_wait(&fuse.what, signal),
                    Some("a graph or a kernel".into()),
                    identity,
                );
            }
        }
    }
}
