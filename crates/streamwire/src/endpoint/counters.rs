//! Counts the transfers with each peer, by their paths.

use streamwire_proto::route::Path;

use super::Endpoint;
use super::state::State;
use crate::status::Counter;

#[derive(Clone, Copy, Default)]
struct Count {
    transfers: u64,
    bytes: u64,
}

/// Those with one peer. Each is for what has come in, and then for what has gone out.
#[derive(Clone, Default)]
pub(super) struct Counts {
    /// Apart, because a search would show in the time of such a message.
    inline: [Count; 2],
    others: Vec<(Path, [Count; 2])>,
}

impl Counts {
    /// Counts transfers of `len` each.
    #[inline]
    pub fn add(&mut self, sends: bool, path: Path, transfers: u64, len: u64) {
        let counts = if path == Path::Inline { &mut self.inline } else { self.other(path) };
        counts[usize::from(sends)].transfers += transfers;
        counts[usize::from(sends)].bytes += transfers * len;
    }

    fn other(&mut self, path: Path) -> &mut [Count; 2] {
        let index = self.others.iter().position(|(known, _)| *known == path).unwrap_or_else(|| {
            self.others.push((path, Default::default()));
            self.others.len() - 1
        });
        &mut self.others[index].1
    }
}

impl State {
    #[inline]
    pub fn count(&mut self, peer: u32, sends: bool, path: Path, len: u64) {
        self.channel(peer).counts.add(sends, path, 1, len);
    }
}

impl Endpoint {
    /// In the order of the peers.
    pub fn counters(&self) -> Vec<Counter> {
        let mut state = self.state.lock();
        state.land_flights(self);
        self.hand_over(&state);
        self.count_rounds(&mut state);
        let of = |(peer, counts): (usize, &Counts)| {
            let all = [(Path::Inline, counts.inline)].into_iter().chain(counts.others.clone());
            all.map(move |(path, [received, sent])| Counter {
                peer,
                path,
                sent: sent.transfers,
                sent_bytes: sent.bytes,
                received: received.transfers,
                received_bytes: received.bytes,
            })
        };
        let all = state.channels.iter().map(|channel| &channel.counts).enumerate().flat_map(of);
        all.filter(|counter| counter.sent + counter.received > 0).collect()
    }
}
