//! Random programs without an end.
//!
//! A program is a list of steps that follows from its seed. Each has an activity and a cast of ranks, and every rank takes
//! the steps that it is in, in order. So the oldest unfinished step can always finish, and the program is safe under MPI.
//! Steps share no tags, so the program can go on after one has failed.

mod collectives;
mod messages;
mod quarantine;
mod regions;
mod rounds;
mod turn;
mod vigil;

use std::fmt;
use std::time::Duration;

use fastrand::Rng;
use streamwire::{Comm, CpuStream, Error, Result};

use self::quarantine::Quarantine;
use self::turn::Turn;
use crate::heap;
use crate::ledger::{Page, now};

#[derive(Clone, Copy)]
pub struct Pace {
    /// Many rounds of short transfers, all with the program's star, which is then nearly always inside the library.
    pub tight: bool,
    /// Every call has a timeout.
    pub timed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Cast {
    Two,
    Several,
    All,
}

struct Activity {
    name: &'static str,
    run: fn(&mut Turn<'_>) -> Result<()>,
    cast: Cast,
    weight: usize,
}

const fn activity(
    name: &'static str,
    run: fn(&mut Turn<'_>) -> Result<()>,
    cast: Cast,
    weight: usize,
) -> Activity {
    Activity { name, run, cast, weight }
}

static ACTIVITIES: [Activity; 19] = [
    activity("flood", messages::flood, Cast::Two, 1),
    activity("window", messages::window, Cast::Two, 8),
    activity("scope", messages::scope, Cast::Two, 1),
    activity("overdue", messages::overdue, Cast::Two, 1),
    activity("probe", messages::probe, Cast::Two, 1),
    activity("exchange", messages::exchange, Cast::Two, 2),
    activity("ring", messages::ring, Cast::Several, 1),
    activity("gather", messages::gather, Cast::Several, 2),
    activity("relay", messages::relay, Cast::Several, 3),
    activity("channel", messages::channel, Cast::Two, 2),
    activity("lapse", messages::lapse, Cast::Two, 1),
    activity("retract", messages::retract, Cast::Two, 2),
    activity("persistent", rounds::persistent, Cast::Two, 3),
    activity("partitioned", rounds::partitioned, Cast::Two, 3),
    activity("border", rounds::border, Cast::Two, 1),
    activity("halo", rounds::halo, Cast::All, 1),
    activity("region", regions::region, Cast::Two, 4),
    activity("collective", collectives::collective, Cast::All, 2),
    activity("derive", collectives::derive, Cast::All, 1),
];

#[derive(Clone, Copy)]
pub struct Program {
    pub seed: u64,
    pub ranks: usize,
    pub pace: Pace,
    pub star: usize,
}

pub struct Step {
    pub number: u64,
    activity: &'static Activity,
    pub cast: Vec<usize>,
    dice: Rng,
}

impl Program {
    pub fn step(&self, number: u64) -> Step {
        let mut dice = Rng::with_seed(Rng::with_seed(self.seed).u64(..) ^ number).fork();
        let weighted = ACTIVITIES.iter().flat_map(|one| std::iter::repeat_n(one, one.weight));
        let activity = dice.choice(Vec::from_iter(weighted)).expect("there are activities");
        let floods = self.pace.tight && dice.u32(..3) == 0;
        let activity = if floods { &ACTIVITIES[0] } else { activity };
        let count = match activity.cast {
            Cast::Two => 2,
            Cast::Several => dice.usize(3..=self.ranks),
            Cast::All => self.ranks,
        };
        let mut cast = Vec::from_iter(0..self.ranks);
        dice.shuffle(&mut cast);
        cast.truncate(count);
        if self.pace.tight && !cast.contains(&self.star) {
            cast[dice.usize(..count)] = self.star;
        }
        if floods && cast[0] != self.star {
            cast.reverse();
        }
        Step { number, activity, cast, dice }
    }
}

impl Step {
    /// Whether it has a wildcard receive, which any death may fail.
    pub fn has_wildcard(&self) -> bool {
        self.activity.name == "gather"
    }

    /// Whether it has a wait that its peer is not meant to answer, and may have left before.
    pub fn waits_in_vain(&self) -> bool {
        self.activity.name == "lapse"
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {} ({} of ranks {:?})", self.number, self.activity.name, self.cast)
    }
}

/// How a rank's part in a step has failed.
pub struct Setback {
    pub error: Error,
    /// It was waiting for a companion that had given the step up.
    pub deserted: bool,
}

/// A rank that takes steps.
pub struct Player<'a> {
    comm: &'a Comm,
    ledger: &'static Page,
    pace: Pace,
    /// The ranks that this one will never lose, itself included.
    companions: Vec<usize>,
    stream: CpuStream,
    /// The buffers of steps that have succeeded, and of those that have failed.
    quarantines: [Quarantine; 2],
}

impl<'a> Player<'a> {
    pub fn new(comm: &'a Comm, ledger: &'static Page, pace: Pace, companions: Vec<usize>) -> Result<Self> {
        let quarantines = [Quarantine::new(12), Quarantine::new(256)];
        Ok(Self { comm, ledger, pace, companions, stream: CpuStream::new()?, quarantines })
    }

    /// Does this rank's part, if it has one. A failure goes to `judge` at once, with when the part began.
    pub fn take(&mut self, step: &Step, judge: impl FnOnce(Setback, Duration)) {
        let (own, began) = (self.comm.rank(), now());
        let Some(place) = step.cast.iter().position(|&rank| rank == own) else { return };
        let shared = step.dice.clone();
        self.ledger.rows[own].step.set(step.number);
        let mut dice = Rng::with_seed(shared.get_seed() ^ (own as u64 + 1)).fork();
        let stream = match dice.u32(..8) {
            0 => Some(CpuStream::new().expect("a new stream")),
            1..4 => Some(self.stream.clone()),
            _ => None,
        };
        let mut turn = Turn {
            comm: self.comm,
            ledger: self.ledger,
            step: step.number,
            pace: self.pace,
            cast: &step.cast,
            place,
            companions: self.companions.iter().copied().filter(|rank| step.cast.contains(rank)).collect(),
            shared,
            own: dice,
            stream,
            buffers: Vec::new(),
        };
        let outcome = (step.activity.run)(&mut turn);
        let failed = outcome.is_err();
        if let Err(error) = outcome {
            judge(Setback { error, deserted: vigil::has_fired(step.number) }, began);
            while turn.stream.as_ref().is_some_and(|stream| stream.synchronize().is_err()) {}
            while self.comm.check().is_err() {}
        }
        self.quarantines[usize::from(failed)].admit(step.number, turn.buffers);
        let kept: u64 = self.quarantines.iter().map(Quarantine::heap).sum();
        self.ledger.rows[own].heap.lower_to(heap::in_use().saturating_sub(kept));
    }

    /// Waits until the library has given every buffer back.
    pub fn reclaim_buffers(&mut self) {
        self.quarantines.iter_mut().for_each(Quarantine::seal_all);
    }

    /// Lets go of the buffers that are still regions, and counts them.
    pub fn forget_regions(&mut self) -> usize {
        self.quarantines.iter_mut().map(Quarantine::forget_regions).sum()
    }

    pub fn assert_no_late_write(&self) {
        self.quarantines.iter().for_each(Quarantine::inspect_all);
    }
}
