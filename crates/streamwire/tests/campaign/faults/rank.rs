//! The life of a rank in a case, and its judgement of the failures that it meets.

use std::thread;
use std::time::Duration;

use streamwire::ErrorKind::{Aborted, Closed, PeerLost, Timeout};
use streamwire::{Buffer, Comm, Error};

use super::ambush;
use super::case::{Case, Fault, Link};
use crate::ledger::{Page, Row, Stage, now, until, within};
use crate::pattern::{assert_same, pattern};
use crate::program::{Player, Setback, Step};
use crate::usage::Usage;
use crate::{Outcome, heap};

/// Tags that no step has.
const NEVER: u32 = u32::MAX - 1;
const FAREWELL: u32 = u32::MAX - 2;
const REUNION: u32 = u32::MAX - 3;
/// The lengths of a victim's last messages, which are sent without waiting for a receiver.
const FAREWELLS: [usize; 3] = [100, 5000, 16 << 10];
/// How long threads get to end after their communicator has.
const WINDING_DOWN: Duration = Duration::from_secs(10);

struct Rank {
    case: Case,
    ledger: &'static Page,
    own: usize,
    /// What a failure may take beyond the promise.
    slack: Duration,
}

pub fn live(case: Case, ledger: &'static Page, own: usize, slack: Duration) -> Outcome {
    let (rank, config) = (Rank { case, ledger, own, slack }, case.config(own)?);
    if case.link != Link::Memory {
        // UCX keeps what it sets up on being loaded.
        streamwire::ucx(&config)?;
    }
    if case.fault == Fault::None {
        heap::keep_no_long_blocks();
    }
    let before = Usage::of("self")?;
    let began = now();
    rank.row().enter(Stage::Joining);
    let keeps_memory = match streamwire::init_with(&config) {
        Ok(comm) => rank.take_part(comm)?,
        Err(error) => {
            let is_due = case.fault == Fault::KillAtStart && error.kind() == PeerLost;
            assert!(is_due, "init has failed: {error:?}");
            rank.note_detection(&error, began);
            false
        }
    };
    let is_clean = || keeps_memory || Usage::of("self").is_ok_and(|after| !after.holds_more_than(&before));
    assert!(within(WINDING_DOWN, is_clean), "a leak: {before:?} has become {:?}", Usage::of("self")?);
    rank.row().enter(Stage::Done);
    if !case.lasts(own) {
        // The others must not need the end of the process to notice.
        until(|| ledger.lifted.get().is_some());
    }
    Ok(())
}

impl Rank {
    fn row(&self) -> &'static Row {
        &self.ledger.rows[self.own]
    }

    fn suffers(&self, fault: Fault) -> bool {
        self.own == self.case.victim && self.case.fault == fault
    }

    /// Says whether the library has had to keep some memory for good.
    fn take_part(&self, comm: Comm) -> Outcome<bool> {
        let mut player =
            Player::new(&comm, self.ledger, self.case.program.pace, self.case.companions(self.own))?;
        self.row().enter(Stage::Running);
        thread::scope(|scope| {
            if self.suffers(Fault::Abort) {
                scope.spawn(|| {
                    until(|| self.ledger.cue.get().is_some());
                    self.ledger.struck.set_time(now());
                    comm.clone().abort();
                });
            }
            self.play(&mut player);
        });
        assert_eq!(Usage::of("self")?.named_memory(), None, "shared memory has a name");

        let patient = comm.with_timeout(None);
        if self.suffers(Fault::Close) || self.suffers(Fault::Exit) {
            self.depart(&patient)?;
        } else if self.case.lasts(self.own) {
            self.row().enter(Stage::Mourning);
            self.mourn(&patient);
            patient.reclaim()?;
            player.reclaim_buffers();
            // Requests that a failed step has dropped may have failed since.
            while let Err(error) = comm.check() {
                let is_due = self.ledger.struck.get().is_some()
                    && matches!(error.kind(), PeerLost | Aborted | Timeout);
                assert!(is_due, "a failure has no cause: {error:?}");
            }
            self.row().enter(Stage::Reuniting);
            until(|| self.ledger.lifted.get().is_some());
            self.reunite(&patient);
            self.row().enter(Stage::Reunited);
            let lasting = || self.case.ranks().filter(|&rank| self.case.lasts(rank));
            until(|| lasting().all(|rank| self.ledger.rows[rank].stage() >= Stage::Reunited));
        }
        self.row().enter(Stage::Closing);
        patient.close()?;
        // An abort does not wait for the guests of a region to let go, so that is never safe to give back.
        let keeps_memory = self.suffers(Fault::Abort) && player.forget_regions() > 0;
        player.reclaim_buffers();
        player.assert_no_late_write();
        Ok(keeps_memory)
    }

    fn play(&self, player: &mut Player<'_>) {
        let leaves_by_itself = self.suffers(Fault::Close) || self.suffers(Fault::Exit);
        for number in (0..).take_while(|&number| self.ledger.admits(number)) {
            let is_cued = self.own == self.case.victim && self.ledger.cue.get().is_some();
            if leaves_by_itself && is_cued {
                return self.ledger.departure.set(number);
            }
            if let Some(signal) = self.case.ambush().filter(|_| is_cued) {
                let delay = Duration::from_micros(self.ledger.cue.get().unwrap_or(0) % 8000);
                ambush::lay(self.ledger, signal, delay).expect("a timer");
            }
            let (step, mut is_out) = (self.case.program.step(number), false);
            player.take(&step, |setback, began| {
                is_out = self.suffers(Fault::Abort);
                self.judge(&step, &setback, began);
            });
            if is_out {
                return;
            }
        }
    }

    /// Panics unless the fault accounts for a failure.
    fn judge(&self, step: &Step, Setback { error, deserted }: &Setback, began: Duration) {
        let (kind, has_struck) = (error.kind(), self.ledger.struck.get().is_some());
        let lost = step.cast.iter().any(|&rank| self.case.parts(self.own, rank));
        let says = |due, words| kind == due && error.to_string().contains(words);
        let is_due = match self.case.fault {
            Fault::None | Fault::Pause => false,
            // A rank that is merely slow may time a call out as well.
            Fault::Stall => matches!(kind, Timeout | Aborted) || says(Closed, "has closed the region"),
            _ if !has_struck => false,
            _ if self.suffers(Fault::Abort) => matches!(kind, Closed | Aborted),
            _ if !lost => step.has_wildcard() && kind == PeerLost,
            // The victim has done its part, and so owes nothing.
            _ if self.ledger.departure.get().is_some_and(|first| step.number < first) => {
                (step.has_wildcard() || step.waits_in_vain()) && kind == PeerLost
            }
            // While one thread of the victim aborts, the other has an error and drops what it holds.
            Fault::Abort
                if says(Aborted, "has freed its request") || says(Closed, "has closed the region") =>
            {
                true
            }
            _ if step.cast.len() > 2 => matches!(kind, PeerLost | Aborted) || *deserted && kind == Timeout,
            _ => kind == PeerLost || says(Aborted, "queued behind a failure"),
        };
        assert!(is_due, "{step} has failed without cause: {error:?}");
        if has_struck && !deserted {
            self.note_detection(error, began);
        }
    }

    /// Times a failure from the fault, or from when its calls `began` if that is later.
    fn note_detection(&self, error: &Error, began: Duration) {
        let struck = self.ledger.struck.time().expect("the fault has struck");
        let (delay, limit) = (now().saturating_sub(struck.max(began)), self.case.promise() + self.slack);
        // Its clock has run while it was stopped.
        if self.suffers(Fault::Stall) || self.suffers(Fault::Freeze) {
            return;
        }
        assert!(delay <= limit, "a failure took {delay:?}: {error:?}");
        if self.row().detection.get().is_none() {
            self.row().detection.set_time(delay);
        }
    }

    fn depart(&self, comm: &Comm) -> Outcome {
        for rank in self.case.ranks().filter(|&rank| rank != self.own) {
            FAREWELLS.iter().try_for_each(|&len| comm.send(&pattern(len, rank as u64), rank, FAREWELL))?;
        }
        self.ledger.struck.set_time(now());
        if self.case.fault == Fault::Exit {
            std::process::exit(0);
        }
        Ok(())
    }

    /// Each rank that is lost stays so, and what it sent before it left has come.
    fn mourn(&self, comm: &Comm) {
        for rank in self.case.ranks().filter(|&rank| self.case.parts(self.own, rank)) {
            let began = now();
            let error = comm.recv(&mut [0u8], rank, NEVER).expect_err("nothing has this tag");
            assert_eq!((error.kind(), error.peer()), (PeerLost, Some(rank)), "{error:?}");
            self.note_detection(&error, began);
            for len in FAREWELLS.into_iter().filter(|_| matches!(self.case.fault, Fault::Close | Fault::Exit))
            {
                let mut bytes = vec![0; len];
                comm.recv(&mut bytes, rank, FAREWELL).expect("what was sent is delivered");
                assert_same(&bytes, &pattern(len, self.own as u64), "a wrong farewell");
            }
            // While a rank is closing it may have a receive queued, which a sender on another host cannot see.
            if self.case.fault == Fault::Close {
                within(self.case.promise() + self.slack, || comm.send(&[0u8], rank, NEVER).is_err());
            }
            for outcome in [comm.send(&[0u8], rank, NEVER), comm.probe(rank, NEVER).map(drop)] {
                assert_eq!(outcome.expect_err("the rank is lost").kind(), PeerLost);
            }
        }
    }

    /// Exchanges a message of each size with each rank that is not lost.
    fn reunite(&self, comm: &Comm) {
        for rank in self.case.companions(self.own) {
            for len in [100, 5000, 200_000] {
                let message = |from: usize, to: usize| pattern(len, (from << 4 | to) as u64);
                let (data, into) = (Buffer::from(message(self.own, rank)), Buffer::from(vec![0u8; len]));
                comm.exchange([(&data, rank, REUNION)], [(&into, rank, REUNION)])
                    .expect("survivors keep talking");
                assert_same(
                    &into.to_vec().expect("it is over"),
                    &message(rank, self.own),
                    "a wrong byte after the fault",
                );
                self.row().checked.add(len as u64);
            }
        }
    }
}
