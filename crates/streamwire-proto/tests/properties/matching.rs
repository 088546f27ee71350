//! The board and the unexpected queue against MPI's rule: the oldest that matches, found by a plain search.

use std::collections::VecDeque;

use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use streamwire_proto::board::{Board, ENTRIES, Receiver};
use streamwire_proto::key::{Key, Pattern};
use streamwire_proto::ring::{Body, Envelope, Producer, Ring};
use streamwire_proto::route::Path;
use streamwire_proto::unexpected::Unexpected;

use crate::seeded;

const SOURCES: u32 = 2;

/// Few, so that they often match. 0 and 2^14 share a bin.
fn tag() -> impl Strategy<Value = u32> {
    select(&[0, 1, 1 << 14, u32::MAX][..])
}

fn key() -> impl Strategy<Value = Key> {
    (0..2u32, 0..SOURCES, tag()).prop_map(|(context, source, tag)| Key { context, source, tag })
}

fn pattern() -> impl Strategy<Value = Pattern> {
    (0..2u32, weighted(0.7, 0..SOURCES), weighted(0.7, tag())).prop_map(|(context, source, tag)| Pattern {
        context,
        source,
        tag,
    })
}

fn matches(pattern: Pattern, key: Key) -> bool {
    let Pattern { context, source, tag } = pattern;
    key == Key { context, source: source.unwrap_or(key.source), tag: tag.unwrap_or(key.tag) }
}

#[derive(Clone, Debug)]
enum QueueAction {
    Arrive(Key),
    Probe(Pattern),
    Receive(Pattern),
    TakeAll,
}

fn queue_action() -> impl Strategy<Value = QueueAction> {
    prop_oneof![
        30 => key().prop_map(QueueAction::Arrive),
        8 => pattern().prop_map(QueueAction::Probe),
        25 => pattern().prop_map(QueueAction::Receive),
        1 => Just(QueueAction::TakeAll),
    ]
}

#[derive(Clone, Debug)]
enum BoardAction {
    Post(Pattern, Receiver),
    Withdraw(Index),
    SendInline(Key),
    SendLocked(Key),
    DrainOne(u32),
}

fn board_action() -> impl Strategy<Value = BoardAction> {
    let receiver = prop_oneof![
        any::<bool>().prop_map(|attended| Receiver::Fetches { attended }),
        (0..3u32).prop_map(Receiver::Expects),
    ];
    prop_oneof![
        6 => (pattern(), receiver).prop_map(|(pattern, receiver)| BoardAction::Post(pattern, receiver)),
        1 => any::<Index>().prop_map(BoardAction::Withdraw),
        4 => key().prop_map(BoardAction::SendInline),
        3 => key().prop_map(BoardAction::SendLocked),
        2 => (0..SOURCES).prop_map(BoardAction::DrainOne),
    ]
}

struct Posted {
    entry: u32,
    pattern: Pattern,
    receiver: Receiver,
    claimant: Option<u32>,
}

/// One sender's ring, and what should be in it: each key, with the entry that it has claimed.
struct Lane {
    ring: Box<Ring>,
    producer: Producer,
    expected: VecDeque<(Key, Option<u32>)>,
}

impl Lane {
    fn new() -> Self {
        Self { ring: bytemuck::zeroed_box(), producer: Producer::default(), expected: VecDeque::new() }
    }

    fn push(&mut self, key: Key, claim: Option<u32>) {
        self.producer.room(&self.ring, u64::MAX).unwrap();
        self.producer.push(
            &self.ring,
            &Envelope { key, len: 0, body: Body::Inline, path: Path::Inline, claim },
            &[],
        );
        self.expected.push_back((key, claim));
    }
}

/// A real board beside the list of what should be on it.
struct Twins {
    board: Box<Board>,
    posted: Vec<Posted>,
    lanes: [Lane; SOURCES as usize],
}

fn claim_oldest(posted: &mut [Posted], key: Key) -> Option<(u32, Receiver)> {
    let oldest =
        posted.iter_mut().find(|posted| posted.claimant.is_none() && matches(posted.pattern, key))?;
    oldest.claimant = Some(key.source);
    Some((oldest.entry, oldest.receiver))
}

impl Twins {
    fn drain_one(&mut self, source: u32) -> bool {
        let lane = &mut self.lanes[source as usize];
        let envelope = lane.ring.front(source);
        assert_eq!(envelope.map(|envelope| (envelope.key, envelope.claim)), lane.expected.pop_front());
        let Some(envelope) = envelope else { return false };
        let expected = envelope.claim.or_else(|| Some(claim_oldest(&mut self.posted, envelope.key)?.0));
        assert_eq!(self.board.try_lock(SOURCES).unwrap().take(&envelope), expected);
        self.posted.retain(|posted| Some(posted.entry) != expected);
        lane.ring.pop();
        true
    }

    fn post(&mut self, pattern: Pattern, receiver: Receiver) {
        for source in (0..SOURCES).filter(|&source| pattern.source.is_none_or(|only| only == source)) {
            while self.drain_one(source) {}
        }
        // Entries are reused at once, and come from both ends of the table.
        let mut entries = (0..).flat_map(|low| [low, ENTRIES as u32 - 1 - low]);
        let entry = entries.find(|&entry| self.posted.iter().all(|posted| posted.entry != entry)).unwrap();
        self.board.try_lock(SOURCES).unwrap().post(entry, pattern, receiver);
        self.posted.push(Posted { entry, pattern, receiver, claimant: None });
    }

    fn withdraw(&mut self, position: usize) {
        let (Posted { entry, claimant, .. }, locked) =
            (&self.posted[position], self.board.try_lock(SOURCES).unwrap());
        assert_eq!(locked.claimant(*entry), *claimant);
        if claimant.is_none() {
            locked.remove(*entry);
            self.posted.remove(position);
        }
    }

    fn send_locked(&mut self, key: Key) {
        let lane = &mut self.lanes[key.source as usize];
        for (earlier, claim) in lane.expected.iter_mut().filter(|(_, claim)| claim.is_none()) {
            *claim = claim_oldest(&mut self.posted, *earlier).map(|(entry, _)| entry);
        }
        let locked = self.board.try_lock(key.source).unwrap();
        let found = locked.look_ahead(&lane.ring, &mut lane.producer, key);
        assert_eq!(found, claim_oldest(&mut self.posted, key));
        lane.push(key, found.map(|(entry, _)| entry).inspect(|&entry| locked.claim(entry)));
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_receive_finds_the_oldest_unexpected_message(actions in vec(queue_action(), 0..200)) {
        let (mut queue, mut expected) = (Unexpected::default(), Vec::new());
        for (number, action) in actions.into_iter().chain([QueueAction::TakeAll]).enumerate() {
            match action {
                QueueAction::Arrive(key) => {
                    queue.push(key, number);
                    expected.push((key, number));
                }
                QueueAction::Probe(pattern) | QueueAction::Receive(pattern) => {
                    let oldest = expected.iter().position(|&(key, _)| matches(pattern, key));
                    let found = queue.find(pattern);
                    prop_assert_eq!(found.map(|(_, &number)| number), oldest.map(|oldest| expected[oldest].1));
                    if let (QueueAction::Receive(_), Some((position, _)), Some(oldest)) = (action, found, oldest) {
                        prop_assert_eq!(queue.remove(position), expected.remove(oldest).1);
                    }
                }
                QueueAction::TakeAll => {
                    let mut taken = queue.take_all();
                    taken.sort_unstable();
                    prop_assert_eq!(taken, expected.drain(..).map(|(_, number)| number).collect::<Vec<_>>());
                }
            }
        }
    }

    #[test]
    fn a_message_finds_the_oldest_posted_receive(actions in vec(board_action(), 0..200)) {
        let mut twins = Twins { board: bytemuck::zeroed_box(), posted: vec![], lanes: [Lane::new(), Lane::new()] };
        for action in actions {
            match action {
                BoardAction::Post(pattern, receiver) => twins.post(pattern, receiver),
                BoardAction::Withdraw(_) if twins.posted.is_empty() => {}
                BoardAction::Withdraw(index) => twins.withdraw(index.index(twins.posted.len())),
                BoardAction::SendInline(key) => twins.lanes[key.source as usize].push(key, None),
                BoardAction::SendLocked(key) => twins.send_locked(key),
                BoardAction::DrainOne(source) => _ = twins.drain_one(source),
            }
        }
        for source in 0..SOURCES {
            while twins.drain_one(source) {}
        }
        prop_assert!(twins.posted.iter().all(|posted| posted.claimant.is_none()));
    }
}
