//! No wake-up is lost. One that was would leave a thread asleep for good, which loom reports as a deadlock.

use std::rc::Rc;

use loom::sync::atomic::AtomicU32;
use loom::sync::atomic::Ordering::Relaxed;
use loom::sync::{Condvar, Mutex};
use streamwire_proto::bell::{Bell, Urgency, publish};

use crate::{model_with_preemptions, spawn};

#[derive(Default)]
struct Room {
    bell: Bell,
    /// Relaxed, so that all ordering is the bell's.
    news: [AtomicU32; 2],
    /// The kernel's side of the futex.
    bucket: Mutex<()>,
    sleepers: Condvar,
}

impl Room {
    fn has_news(&self, item: usize) -> bool {
        self.news[item].load(Relaxed) != 0
    }

    fn sleep_until(&self, done: impl Fn() -> bool) {
        loop {
            let rings = self.bell.arm();
            if done() {
                return;
            }
            let bucket = self.bucket.lock().unwrap();
            if self.bell.futex().load(Relaxed) == rings {
                drop(self.sleepers.wait(bucket).unwrap());
            }
        }
    }

    /// Returns whether it took a system call.
    fn tell(&self, item: usize, urgency: Urgency) -> bool {
        self.news[item].store(1, Relaxed);
        publish();
        let wake = self.bell.ring(urgency);
        if wake {
            let _bucket = self.bucket.lock().unwrap();
            self.sleepers.notify_all();
        }
        wake
    }
}

#[test]
fn urgent_news_wakes_any_sleeper_and_routine_news_an_attentive_one() {
    for urgency in [Urgency::Urgent, Urgency::Routine] {
        loom::model(move || {
            let room = Rc::new(Room::default());
            let ringer = spawn(&room, move |room| room.tell(0, urgency));
            room.bell.set_attentive(urgency == Urgency::Routine);
            room.sleep_until(|| room.has_news(0));
            room.bell.disarm();
            ringer.join().unwrap();
            assert!(!room.bell.ring(Urgency::Urgent), "nobody sleeps");
        });
    }
}

#[test]
fn a_ringer_that_finds_the_bell_just_rung_is_still_heard() {
    model_with_preemptions(4, || {
        let room = Rc::new(Room::default());
        let ringers = [0, 1].map(|item| spawn(&room, move |room| room.tell(item, Urgency::Urgent)));
        room.sleep_until(|| room.has_news(0) && room.has_news(1));
        let wakes = ringers.map(|ringer| u32::from(ringer.join().unwrap()));
        assert_eq!(room.bell.futex().load(Relaxed), wakes.iter().sum());
    });
}

#[test]
fn one_ring_wakes_two_sleepers() {
    model_with_preemptions(4, || {
        let room = Rc::new(Room::default());
        let sleepers = [(); 2].map(|()| spawn(&room, |room| room.sleep_until(|| room.has_news(0))));
        let woke = room.tell(0, Urgency::Urgent);
        sleepers.into_iter().for_each(|sleeper| sleeper.join().unwrap());
        assert_eq!(room.bell.futex().load(Relaxed), u32::from(woke));
    });
}

#[test]
fn whoever_makes_a_sleeper_attentive_sees_the_news_that_did_not_wake_it() {
    loom::model(|| {
        let room = Rc::new(Room::default());
        room.bell.arm();
        let ringer = spawn(&room, |room| room.tell(0, Urgency::Routine));
        room.bell.set_attentive(true);
        let seen = room.has_news(0);
        assert!(ringer.join().unwrap() || seen);
    });
}

#[test]
fn routine_news_leaves_an_inattentive_sleeper_to_urgent_news() {
    loom::model(|| {
        let room = Rc::new(Room::default());
        room.bell.set_attentive(true);
        room.bell.set_attentive(false);
        let ringer = spawn(&room, |room| {
            assert!(!room.tell(0, Urgency::Routine));
            room.tell(1, Urgency::Urgent);
        });
        room.sleep_until(|| room.has_news(1));
        ringer.join().unwrap();
    });
}
