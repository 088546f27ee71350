//! The two ends of one transfer.

use std::rc::Rc;

use loom::cell::Cell;
use streamwire_proto::slot::{End, Parting, Region, Slot, UP, Window};

use crate::{poll, spawn};

const WINDOW: Window = Window { region: Region::File { start: 1, len: 2 }, offset: 3, len: 4 };

fn slot_and_buffer() -> Rc<(Slot, Cell<u32>)> {
    Rc::default()
}

/// Fails the transfer at `end` and reuses its buffer, while the other end tries to write to it and then `stops`.
fn fail_during_a_copy(end: End, stops: fn(&Slot, End)) {
    loom::model(move || {
        let other = if end == End::Owner { End::Visitor } else { End::Owner };
        let shared = slot_and_buffer();
        let copier = spawn(&shared, move |(slot, buffer)| {
            let entered = slot.enter(other);
            if entered {
                buffer.set(1);
                stops(slot, other);
            }
            entered
        });
        let (slot, buffer) = &*shared;
        slot.close(9);
        poll(|| (!slot.is_held(end)).then_some(()));
        let found = buffer.replace(2);
        assert_eq!(found == 1, copier.join().unwrap());
    });
}

#[test]
fn a_failed_end_keeps_its_buffer_until_the_other_exits() {
    fail_during_a_copy(End::Owner, Slot::exit);
    fail_during_a_copy(End::Visitor, Slot::exit);
}

#[test]
fn a_visitor_also_lets_go_by_raising_done_or_leaving() {
    fail_during_a_copy(End::Owner, |slot, _| slot.done.raise(UP));
    fail_during_a_copy(End::Owner, |slot, _| slot.leave());
}

#[test]
fn a_released_wait_never_passes_for_a_good_one() {
    loom::model(|| {
        let slot = Rc::new(Slot::default());
        // One look and no polling: after a yield, loom no longer serves the stale values that matter here.
        let waiter = spawn(&slot, |slot| {
            assert!(!slot.ready.admits(UP));
            assert!(!slot.ready.lets_through(UP) || slot.cause() == Some(9));
        });
        // The other end closes, so that its fence does nothing for the release.
        spawn(&slot, |slot| slot.close(9)).join().unwrap();
        slot.release(End::Visitor, Parting::Alive);
        waiter.join().unwrap();
        assert!(slot.ready.lets_through(UP));
        assert!(!slot.done.lets_through(0), "the owner's waits are for the owner's CPU to release");
    });
}

#[test]
fn whoever_is_stopped_by_a_gate_finds_the_cause() {
    for stopped in [|slot: &Slot| !slot.ready.admits(0), |slot: &Slot| !slot.ready.lets_through(0)] {
        loom::model(move || {
            let slot = Rc::new(Slot::default());
            let waiter = spawn(&slot, move |slot| assert!(!stopped(slot) || slot.cause() == Some(9)));
            slot.close(9);
            waiter.join().unwrap();
            assert!(stopped(&slot));
        });
    }
}

#[test]
fn both_ends_agree_on_the_cause_when_both_fail() {
    loom::model(|| {
        let slot = Rc::new(Slot::default());
        let fail = |slot: &Slot, cause| {
            slot.close(cause);
            slot.cause().unwrap()
        };
        let other = spawn(&slot, move |slot| fail(slot, 1));
        assert_eq!(fail(&slot, 2), other.join().unwrap());
    });
}

#[test]
fn a_raised_flag_shows_the_data_before_it() {
    loom::model(|| {
        let shared = slot_and_buffer();
        let owner = spawn(&shared, |(slot, buffer)| {
            buffer.set(1);
            slot.ready.raise(1);
        });
        let (slot, buffer) = &*shared;
        poll(|| slot.ready.admits(1).then_some(()));
        assert_eq!((buffer.get(), slot.ready.admits(2)), (1, false));
        owner.join().unwrap();
    });
}

#[test]
fn each_shared_piece_is_copied_once_before_done() {
    const COUNT: usize = 3;
    fn share((slot, pieces): &(Slot, [Cell<u32>; COUNT]), from_front: bool) {
        for taken in (0..).take_while(|_| slot.take_piece(COUNT as u64)) {
            let piece = &pieces[if from_front { taken } else { COUNT - 1 - taken }];
            piece.set(piece.get() + 1);
            slot.finish_piece(COUNT as u64);
        }
        poll(|| slot.done.admits(UP).then_some(()));
        assert_eq!(pieces.each_ref().map(Cell::get), [1; COUNT]);
    }
    loom::model(|| {
        let shared = Rc::default();
        let owner = spawn(&shared, |shared| share(shared, false));
        share(&shared, true);
        owner.join().unwrap();
    });
}

#[test]
fn a_window_is_seen_whole_or_not_at_all() {
    for region in [Region::Process, WINDOW.region, Region::Device { id: 5, row: 6 }] {
        loom::model(move || {
            let (slot, window) = (Rc::new(Slot::default()), Window { region, ..WINDOW });
            let visitor = spawn(&slot, move |slot| slot.second.set(window));
            assert_eq!(poll(|| slot.second.get()), window);
            visitor.join().unwrap();
        });
    }
}

#[test]
fn nothing_that_a_visitor_did_survives_leave_and_reset() {
    loom::model(|| {
        let shared = slot_and_buffer();
        let (slot, buffer) = &*shared;
        let ticket = slot.reset();
        let visitor = spawn(&shared, |(slot, buffer)| {
            assert!(slot.enter(End::Visitor) && slot.take_piece(1));
            slot.second.set(WINDOW);
            buffer.set(1);
            slot.finish_piece(1);
            slot.close(9);
            slot.leave();
        });
        poll(|| slot.is_left().then_some(()));
        assert_eq!((slot.reset(), buffer.replace(2)), (ticket + 1, 1));
        visitor.join().unwrap();

        assert_eq!((slot.done.value(), slot.cause(), slot.second.get()), (0, None, None));
        assert!(!slot.is_left() && !slot.is_held(End::Owner) && slot.take_piece(1));
        slot.finish_piece(1);
        assert!(slot.done.admits(UP));
    });
}
