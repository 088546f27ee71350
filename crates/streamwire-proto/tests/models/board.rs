//! Senders that look at the board, against an owner that posts, drains and withdraws.

use std::rc::Rc;

use loom::cell::Cell;
use streamwire_proto::board::{Board, Locked, Receiver};
use streamwire_proto::key::{Key, Pattern};
use streamwire_proto::ring::{Body, Envelope, Producer, Ring};
use streamwire_proto::route::Path;

use crate::{model_with_preemptions, poll, spawn};

const OWNER: u32 = 2;
const FROM_FIRST: Pattern = Pattern { context: 0, source: Some(0), tag: Some(0) };
const FROM_ANY: Pattern = Pattern { source: None, ..FROM_FIRST };

/// What ranks 0 and 1 share with the owner. A message is known by its length.
#[derive(Default)]
struct Inbox {
    board: Board,
    rings: [Ring; 2],
    /// Written by whoever waits for the lock and gets it.
    guarded: Cell<u32>,
}

impl Inbox {
    fn lock(&self, rank: u32) -> Locked<'_> {
        let locked = poll(|| self.board.try_lock(rank));
        self.guarded.set(rank);
        locked
    }
}

struct Sender<'a> {
    inbox: &'a Inbox,
    key: Key,
    producer: Producer,
}

impl<'a> Sender<'a> {
    fn new(inbox: &'a Inbox, source: u32) -> Self {
        Self { inbox, key: Key { context: 0, source, tag: 0 }, producer: Producer::default() }
    }

    fn ring(&self) -> &'a Ring {
        &self.inbox.rings[self.key.source as usize]
    }

    fn push(&mut self, len: u64, body: Body, claim: Option<u32>) {
        let ring = self.ring();
        self.producer.room(ring, u64::MAX).unwrap();
        self.producer.push(ring, &Envelope { key: self.key, len, body, path: Path::Direct, claim }, &[]);
    }

    fn claim(&mut self, locked: &Locked) -> Option<u32> {
        let (entry, receiver) = locked.look_ahead(self.ring(), &mut self.producer, self.key)?;
        assert_eq!(receiver, Receiver::Expects(entry + 7));
        locked.claim(entry);
        Some(entry)
    }

    /// Returns the receive that came first, if one did.
    fn send(&mut self, len: u64) -> Option<u32> {
        self.send_under(&self.inbox.lock(self.key.source), len)
    }

    fn send_under(&mut self, locked: &Locked, len: u64) -> Option<u32> {
        let claim = self.claim(locked);
        self.push(len, claim.map_or(Body::Offered(0), |_| Body::Pushed), claim);
        claim
    }
}

#[derive(Default)]
struct Owner {
    unexpected: Vec<Envelope>,
    /// By entry.
    received: [Option<Envelope>; 2],
}

impl Owner {
    fn drain(&mut self, inbox: &Inbox, locked: &Locked) {
        for (ring, source) in inbox.rings.iter().zip(0..) {
            while let Some(envelope) = ring.front(source) {
                match locked.take(&envelope) {
                    Some(entry) => assert_eq!(self.received[entry as usize].replace(envelope), None),
                    None => self.unexpected.push(envelope),
                }
                ring.pop();
            }
        }
    }

    /// Returns whether the message came first.
    fn receive(&mut self, inbox: &Inbox, entry: u32, pattern: Pattern) -> bool {
        let locked = inbox.lock(OWNER);
        self.drain(inbox, &locked);
        let found = self.unexpected.iter().position(|envelope| pattern.accepts(envelope.key));
        match found {
            Some(position) => self.received[entry as usize] = Some(self.unexpected.remove(position)),
            None => locked.post(entry, pattern, Receiver::Expects(entry + 7)),
        }
        found.is_some()
    }

    /// Drains, and returns what each receive has got.
    fn settle(&mut self, inbox: &Inbox) -> [Option<u64>; 2] {
        self.drain(inbox, &inbox.lock(OWNER));
        self.received.map(|envelope| Some(envelope?.len))
    }
}

#[test]
fn exactly_one_of_a_send_and_its_receive_is_second() {
    loom::model(|| {
        let (inbox, mut owner) = (Rc::new(Inbox::default()), Owner::default());
        let sender = spawn(&inbox, |inbox| Sender::new(inbox, 0).send(1));
        let receive_was_second = owner.receive(&inbox, 0, FROM_FIRST);
        assert_ne!(sender.join().unwrap().is_some(), receive_was_second);
        assert_eq!(owner.settle(&inbox), [Some(1), None]);
    });
}

#[test]
fn a_locked_send_does_not_overtake_an_inline_one() {
    for patterns in [[FROM_FIRST, FROM_ANY], [FROM_ANY, FROM_FIRST]] {
        loom::model(move || {
            let (inbox, mut owner) = (Rc::new(Inbox::default()), Owner::default());
            let sender = spawn(&inbox, |inbox| {
                let mut sender = Sender::new(inbox, 0);
                sender.push(1, Body::Inline, None);
                sender.send(2)
            });
            owner.receive(&inbox, 0, patterns[0]);
            let receive_was_second = owner.receive(&inbox, 1, patterns[1]);
            assert_eq!(sender.join().unwrap(), (!receive_was_second).then_some(1));
            assert_eq!(owner.settle(&inbox), [Some(1), Some(2)]);
        });
    }
}

#[test]
fn a_receive_is_either_claimed_or_withdrawn() {
    loom::model(|| {
        let (inbox, mut owner) = (Rc::new(Inbox::default()), Owner::default());
        owner.receive(&inbox, 0, FROM_FIRST);
        let sender = spawn(&inbox, |inbox| Sender::new(inbox, 0).send(1));
        let locked = inbox.lock(OWNER);
        let claimant = locked.claimant(0);
        if claimant.is_none() {
            locked.remove(0);
        }
        drop(locked);
        let claimed = sender.join().unwrap().is_some();
        assert_eq!(claimant, claimed.then_some(0));
        assert_eq!(owner.settle(&inbox), [claimed.then_some(1), None]);
        assert_eq!(owner.unexpected.len(), usize::from(!claimed));
    });
}

/// Loom can starve the lock's holder for ever between two threads that spin. So a sender tries the lock once, and
/// if that fails, sends when the others are through.
fn race_for_a_wildcard(first_is_inline: bool) {
    model_with_preemptions(3, move || {
        let (inbox, mut owner) = (Rc::new(Inbox::default()), Owner::default());
        let senders = [0, 1].map(|source| {
            spawn(&inbox, move |inbox| {
                let mut sender = Sender::new(inbox, source);
                if first_is_inline && source == 0 {
                    sender.push(1, Body::Inline, None);
                    return Some(None);
                }
                inbox.board.try_lock(source).map(|locked| sender.send_under(&locked, 1))
            })
        });
        let receive_was_second = owner.receive(&inbox, 0, FROM_ANY);
        let tries = senders.map(|sender| sender.join().unwrap());
        let claims = [0, 1]
            .map(|source| tries[source as usize].unwrap_or_else(|| Sender::new(&inbox, source).send(1)));
        owner.settle(&inbox);

        let (winner, [loser]) = (owner.received[0].unwrap(), &owner.unexpected[..]) else {
            panic!("{:?} were left over", owner.unexpected);
        };
        assert_ne!(winner.key.source, loser.key.source);
        assert_eq!(claims[loser.key.source as usize], None);
        let offered = winner.body == Body::Offered(0);
        assert!(receive_was_second || !offered, "a receive that came first has nothing to fetch with");
    });
}

#[test]
fn a_wildcard_goes_to_one_of_two_locked_sends() {
    race_for_a_wildcard(false);
}

#[test]
fn a_wildcard_goes_to_one_of_an_inline_and_a_locked_send() {
    race_for_a_wildcard(true);
}

#[test]
fn a_sender_may_die_at_any_point_under_the_lock() {
    for (claims, pushes) in [(false, false), (true, false), (true, true)] {
        loom::model(move || {
            let (inbox, mut owner) = (Rc::new(Inbox::default()), Owner::default());
            owner.receive(&inbox, 0, FROM_ANY);
            owner.receive(&inbox, 1, FROM_ANY);
            // The survivor hears nothing of the death, except through the lock.
            let survivor = spawn(&inbox, |inbox| Sender::new(inbox, 1).send(2));

            let (locked, mut victim) = (inbox.lock(0), Sender::new(&inbox, 0));
            let lost = claims.then(|| victim.claim(&locked).unwrap());
            if pushes {
                victim.push(1, Body::Pushed, lost);
            }
            std::mem::forget(locked);
            inbox.board.break_lock(OWNER);
            assert!(inbox.board.try_lock(OWNER).is_none(), "only the holder's death frees the lock");
            inbox.board.break_lock(0);

            let mut expected = [None; 2];
            expected[survivor.join().unwrap().unwrap() as usize] = Some(2);
            if let Some(lost) = lost {
                assert_eq!(std::mem::replace(&mut expected[lost as usize], pushes.then_some(1)), None);
            }
            assert_eq!(owner.settle(&inbox), expected);
            if let Some(lost) = lost.filter(|_| !pushes) {
                let locked = inbox.lock(OWNER);
                assert_eq!(locked.claimant(lost), Some(0));
                locked.remove(lost);
                locked.post(lost, FROM_FIRST, Receiver::Expects(lost + 7));
                assert_eq!(Sender::new(&inbox, 0).claim(&locked), Some(lost), "the entry is as good as new");
            }
        });
    }
}
