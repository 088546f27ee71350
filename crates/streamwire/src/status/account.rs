//! What one rank says of itself. The field names are those of the report's JSON.

use std::collections::HashMap;
use std::hash::Hash;

use serde::{Deserialize, Serialize};

use super::Counter;
use crate::error::Operation;
use crate::group::Traffic;

/// The most entries in each of an account's lists.
const MAX_ENTRIES: usize = 1000;
/// A wait that has lasted this many seconds is more than a moment of a job that is running well.
const STUCK: f64 = 0.5;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Account {
    pub rank: u32,
    pub process: u32,
    /// Why it has not answered, in words that follow "rank N". The rest is then empty.
    pub silence: Option<String>,
    pub host: Option<String>,
    /// It uses a GPU under `CUDA_LAUNCH_BLOCKING=1`.
    pub launch_blocking: bool,
    /// Those that block come first, the oldest ahead.
    pub waits: Vec<Counted<Wait>>,
    /// Messages that have come and that no receive has taken, oldest first.
    pub held: Vec<Counted<Held>>,
    /// The waits and messages that the lists have no room for.
    pub omitted: usize,
    pub counters: Vec<Count>,
}

/// One of several that are alike.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Counted<T> {
    #[serde(flatten)]
    pub one: T,
    pub count: usize,
}

/// What a transfer is part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Message,
    Persistent,
    Partitioned,
    Channel,
    Collective,
    Halo,
    Signal,
    /// An access to a region, a connection, or the rank's closing.
    Other,
}

/// What two ends have to agree on, beside their ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Topic {
    pub kind: Kind,
    /// The user's tag, or the id of a channel. A wildcard has none.
    pub tag: Option<u32>,
    /// Zero for the job's own.
    pub communicator: u32,
}

impl Topic {
    pub fn of(context: u32, tag: Option<u32>) -> Self {
        let (traffic, communicator) = Traffic::of(context);
        let (kind, tag) = match traffic {
            Traffic::User => (Kind::Message, tag),
            Traffic::Label => (Kind::Channel, tag),
            Traffic::Barrier | Traffic::Collective => (Kind::Collective, None),
            Traffic::Halo => (Kind::Halo, None),
            Traffic::Access | Traffic::Part | Traffic::Copy => (Kind::Other, None),
        };
        Self { kind, tag, communicator }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stage {
    /// A thread, a task, a stream or a kernel cannot go on without it.
    Waiting,
    /// Its stream has not come to it.
    Queued,
    /// It has been started or made, and nothing waits for it yet.
    Open,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Wait {
    pub state: Stage,
    /// How long it has been waiting.
    pub seconds: f64,
    pub call: String,
    pub sends: bool,
    /// `None` for any rank.
    pub peer: Option<u32>,
    #[serde(flatten)]
    pub topic: Topic,
    /// Of a receive, the first that it lacks. Of a send, the first that is not marked ready.
    pub partition: Option<usize>,
    pub signal: Option<usize>,
    pub bytes: Option<u64>,
    /// The stream or thread.
    pub place: Option<String>,
    /// Whether the other end's call is known.
    pub matched: bool,
    /// What holds it up, if that is known and is not just its peer.
    pub cause: Option<String>,
}

impl Wait {
    /// One that is matched and open.
    pub fn of(what: &Operation) -> Self {
        Self {
            state: Stage::Open,
            seconds: 0.0,
            call: what.call.into(),
            sends: what.sends,
            peer: what.peer,
            topic: Topic::of(what.context, what.tag),
            partition: None,
            signal: None,
            bytes: None,
            place: None,
            matched: true,
            cause: None,
        }
    }

    pub fn is_stuck(&self) -> bool {
        self.state == Stage::Waiting && self.seconds >= STUCK
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Held {
    pub peer: u32,
    #[serde(flatten)]
    pub topic: Topic,
    pub bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Count {
    pub peer: usize,
    pub path: String,
    pub sent: u64,
    pub sent_bytes: u64,
    pub received: u64,
    pub received_bytes: u64,
}

impl From<Counter> for Count {
    fn from(Counter { peer, path, sent, sent_bytes, received, received_bytes }: Counter) -> Self {
        Self { peer, path: path.to_string(), sent, sent_bytes, received, received_bytes }
    }
}

impl Account {
    pub fn list(&mut self, mut waits: Vec<Wait>, held: Vec<Held>) {
        waits.sort_by(|one, other| one.state.cmp(&other.state).then(other.seconds.total_cmp(&one.seconds)));
        self.waits = self.group(waits, |wait| {
            let Wait { state, sends, peer, topic, partition, signal, bytes, matched, .. } = *wait;
            (
                state,
                sends,
                peer,
                topic,
                partition,
                signal,
                bytes,
                matched,
                wait.call.clone(),
                wait.place.clone(),
            )
        });
        self.held = self.group(held, |held| *held);
    }

    /// Keeps the first of those with one key.
    fn group<T, K: Hash + Eq>(&mut self, all: Vec<T>, key: impl Fn(&T) -> K) -> Vec<Counted<T>> {
        let (mut groups, mut places) = (Vec::<Counted<T>>::new(), HashMap::<K, usize>::new());
        for one in all {
            let key = key(&one);
            match places.get(&key) {
                Some(&place) => groups[place].count += 1,
                None if groups.len() == MAX_ENTRIES => self.omitted += 1,
                None => {
                    places.insert(key, groups.len());
                    groups.push(Counted { one, count: 1 });
                }
            }
        }
        groups
    }

    pub fn waits(&self) -> impl Iterator<Item = &Wait> + Clone {
        self.waits.iter().map(|counted| &counted.one)
    }

    pub fn stuck(&self) -> impl Iterator<Item = &Wait> + Clone {
        self.waits().filter(|wait| wait.is_stuck())
    }
}
