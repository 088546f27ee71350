//! The state of a running job, and the adversary that picks who moves next.

use std::collections::VecDeque;

use streamwire_proto::board::Board;
use streamwire_proto::plan::Plan;
use streamwire_proto::ring::{Envelope, Producer, Ring};
use streamwire_proto::route::{Landings, Memory, Offer, Path};
use streamwire_proto::slot::Slot;
use streamwire_proto::step::Step;
use streamwire_proto::unexpected::Unexpected;

use crate::coverage::Event;
use crate::data::{Area, Data, Fault, ensure};
use crate::program::{MAX_RANKS, Op, Program};
use crate::rng::Rng;

/// The messages from one rank to another.
pub struct Channel {
    pub ring: Box<Ring>,
    pub producer: Producer,
    /// Which message each envelope in the ring stands for.
    pub in_ring: VecDeque<usize>,
    /// Envelopes on a link that shares no memory.
    pub in_flight: VecDeque<(usize, Envelope)>,
}

/// A rank's side of matching.
pub struct Inbox {
    pub board: Box<Board>,
    pub unexpected: Unexpected<usize>,
    /// By sender.
    pub channels: Vec<Channel>,
}

/// Megabytes that a finished program leaves empty, so the next one reuses them. That also wraps the rings.
pub struct Fabric(pub Vec<Inbox>);

impl Fabric {
    pub fn new() -> Self {
        let channel = |_| Channel {
            ring: bytemuck::zeroed_box(),
            producer: Producer::default(),
            in_ring: VecDeque::new(),
            in_flight: VecDeque::new(),
        };
        let inbox = |_| Inbox {
            board: bytemuck::zeroed_box(),
            unexpected: Unexpected::default(),
            channels: (0..MAX_RANKS).map(channel).collect(),
        };
        Self((0..MAX_RANKS).map(inbox).collect())
    }
}

/// How a rank's CUDA streams, the library's included, map to in-order hardware queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queues {
    One,
    /// Each of the user's streams has its own, and all side streams share another.
    OneSide,
    /// Streams are dealt out over two.
    Two,
    /// Each stream has its own, and each operation its own side stream.
    Separate,
}

impl Queues {
    pub const ALL: [Self; 4] = [Self::One, Self::OneSide, Self::Two, Self::Separate];
}

/// A deliberate breach of the schedule, which the simulator has to notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    MovesBeforeAnnouncements,
    FinishesBeforeMoves,
    FinishesAtTheStart,
    NoMarks,
    NoJoins,
}

/// Something that moves independently of everything else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Actor {
    Host,
    CpuStream,
    Gpu { queue: usize },
    Cpu(Op),
    Drain { from: usize },
    Link { from: usize },
}

/// An entry of a hardware queue or of a CPU stream.
#[derive(Clone, Copy, Debug)]
pub enum Item {
    /// The end of the user's earlier work on the buffer.
    Lend,
    /// The start of the user's later work on it.
    TakeBack,
    Mark,
    AwaitMark,
    AwaitSideStream,
    AwaitOver,
    Step {
        step: Step,
        on_side: bool,
    },
}

#[derive(Default)]
pub struct RankState {
    /// The call that the host is in.
    pub call: usize,
    /// How many of that call's operations it has matched.
    pub matched: usize,
    pub queued: bool,
    pub cpu_stream: VecDeque<(Op, Item)>,
    pub queues: Vec<VecDeque<(Op, Item)>>,
}

#[derive(Default)]
pub struct OpState {
    pub plan: Plan,
    /// The plan is that of the actual message. For a receive that came first, that takes the envelope.
    pub matched: bool,
    /// The worker's steps outside the caller's CUDA stream have to wait for the mark.
    pub held_back: bool,
    pub finish_queued: bool,
    pub cpu_steps_run: usize,
    pub gpu_steps_run: usize,
    pub side_steps_left: usize,
    pub pieces_taken: u64,
    /// For `Relay` and `Finished`.
    pub slot: Slot,
}

impl OpState {
    pub fn is_over(&self) -> bool {
        let Plan { cpu, announce, moves, finish, .. } = &self.plan;
        self.matched
            && self.cpu_steps_run == cpu.len()
            && self.gpu_steps_run == announce.len() + moves.len() + finish.len()
    }
}

/// What the two ends of a message share.
pub struct Transfer {
    pub data: Data,
    /// For `Ready` and `Done`.
    pub slot: Slot,
    pub envelope: Option<Envelope>,
    pub window: Option<Area>,
    pub offer: Option<Offer>,
    pub landings: Option<Landings>,
    /// The receiver has invited the sender to help with a shared copy.
    pub invited: bool,
    /// What the user would be told.
    pub path: Option<Path>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Finished,
    Hung,
    Faulted(Fault),
}

pub struct World<'a> {
    pub program: &'a Program,
    pub fabric: &'a mut Fabric,
    pub queues: Queues,
    pub flaw: Option<Flaw>,
    pub ranks: Vec<RankState>,
    pub ops: Vec<OpState>,
    pub transfers: Vec<Transfer>,
    pub events: Vec<Event>,
    rng: Rng,
}

impl<'a> World<'a> {
    pub fn new(fabric: &'a mut Fabric, program: &'a Program, queues: Queues, seed: u64) -> Self {
        let transfers = program.messages.iter().map(|message| {
            let mut data = Data::new(message);
            data.allocate(Area::SendBounce, Memory::Shared, message.send.len);
            let (envelope, window, offer, landings, path) = Default::default();
            Transfer { data, slot: Slot::default(), envelope, window, offer, landings, invited: false, path }
        });
        let mut world = Self {
            program,
            fabric,
            queues,
            flaw: None,
            ranks: program.ranks.iter().map(|_| RankState::default()).collect(),
            ops: program.ops().map(|_| OpState::default()).collect(),
            transfers: transfers.collect(),
            events: vec![],
            rng: Rng::new(seed),
        };
        for rank in 0..program.ranks.len() {
            let ops = program.ops().filter(|&op| program.rank_of(op) == rank);
            let last = ops.map(|op| world.side_queue(op)).fold(world.caller_queue(1), usize::max);
            world.ranks[rank].queues.resize(last + 1, VecDeque::new());
        }
        world
    }

    pub fn caller_queue(&self, stream: usize) -> usize {
        if self.queues == Queues::One { 0 } else { stream }
    }

    pub fn side_queue(&self, op: Op) -> usize {
        let rank = self.program.rank_of(op);
        let earlier = || self.program.ops().take(op.index()).filter(|&op| self.program.rank_of(op) == rank);
        match self.queues {
            Queues::One => 0,
            Queues::OneSide => 2,
            Queues::Two => earlier().count() % 2,
            Queues::Separate => 2 + earlier().count(),
        }
    }

    fn actors(&self) -> Vec<(usize, Actor)> {
        let mut actors: Vec<_> =
            self.program.ops().map(|op| (self.program.rank_of(op), Actor::Cpu(op))).collect();
        for (rank, state) in self.ranks.iter().enumerate() {
            actors.extend([(rank, Actor::Host), (rank, Actor::CpuStream)]);
            actors.extend((0..state.queues.len()).map(|queue| (rank, Actor::Gpu { queue })));
            for from in 0..self.ranks.len() {
                if self.program.messages.iter().any(|message| (message.from, message.to) == (from, rank)) {
                    actors.push((rank, Actor::Drain { from }));
                    actors.extend(
                        self.program.reach(from, rank).shared.err().map(|_| (rank, Actor::Link { from })),
                    );
                }
            }
        }
        actors
    }

    /// Runs the chosen actors until none of them can move.
    ///
    /// The first in line that can move does, and is now and then sent to the back. Unlike a uniform choice, that
    /// starves some actors for as long as any other can run.
    pub fn run_only(&mut self, chosen: impl Fn(usize, Actor) -> bool) -> Result<(), Fault> {
        let mut line = self.actors();
        line.retain(|&(rank, actor)| chosen(rank, actor));
        self.rng.shuffle(&mut line);
        let hosts_run_ahead = self.rng.percent(40);
        if hosts_run_ahead {
            line.sort_by_key(|&(_, actor)| actor != Actor::Host);
        }
        let churn = self.rng.pick(&[0, 5, 30, 100]);
        'moved: loop {
            for position in 0..line.len() {
                let (rank, actor) = line[position];
                if self.step(rank, actor).map_err(|fault| format!("{actor:?} of rank {rank}: {fault}"))? {
                    if self.rng.percent(churn) {
                        let stays_ahead = hosts_run_ahead && actor == Actor::Host;
                        let end = if stays_ahead { self.ranks.len() } else { line.len() };
                        let end = end.clamp(position + 1, line.len());
                        line[position..end].rotate_left(1);
                    }
                    continue 'moved;
                }
            }
            return Ok(());
        }
    }

    fn step(&mut self, rank: usize, actor: Actor) -> Result<bool, Fault> {
        match actor {
            Actor::Host => self.step_host(rank),
            Actor::CpuStream => self.step_queue(rank, |state| &mut state.cpu_stream),
            Actor::Gpu { queue } => self.step_queue(rank, |state| &mut state.queues[queue]),
            Actor::Cpu(op) => self.step_cpu(op),
            Actor::Drain { from } => self.drain_one(from, rank),
            Actor::Link { from } => Ok(self.arrive(from, rank)),
        }
    }

    /// Whether the rank has made all its calls, and they have all run.
    pub fn is_through(&self, rank: usize) -> bool {
        let state = &self.ranks[rank];
        state.call == self.program.ranks[rank].calls.len()
            && state.cpu_stream.is_empty()
            && state.queues.iter().all(VecDeque::is_empty)
            && self.program.ops().all(|op| self.program.rank_of(op) != rank || self.ops[op.index()].is_over())
    }

    fn check_paths(&self) -> Result<(), Fault> {
        for (index, Transfer { data, path, .. }) in self.transfers.iter().enumerate() {
            let len = data.whole().len;
            let one_copy = data.copied == len;
            ensure!(
                len == 0 || one_copy == (*path == Some(Path::Direct)),
                "message {index} was not {path:?}"
            );
        }
        Ok(())
    }

    /// Runs everything for as long as anything can move.
    pub fn run(&mut self) -> Outcome {
        let outcome = match self.run_only(|_, _| true) {
            Ok(()) if !(0..self.ranks.len()).all(|rank| self.is_through(rank)) => Outcome::Hung,
            ran => {
                ran.and_then(|()| self.check_paths()).map_or_else(Outcome::Faulted, |()| Outcome::Finished)
            }
        };
        if outcome != Outcome::Finished {
            *self.fabric = Fabric::new();
        }
        outcome
    }

    /// The program, and where each rank stands in it.
    pub fn report(&self) -> String {
        let ranks = self.ranks.iter().enumerate().map(|(rank, state)| {
            let fronts: Vec<_> = state.queues.iter().filter_map(VecDeque::front).collect();
            let (call, cpu) = (state.call, state.cpu_stream.front());
            format!("rank {rank} is at call {call}, its CPU stream at {cpu:?}, its GPU at {fronts:?}\n")
        });
        format!("{}queues: {:?}\n{}", self.program, self.queues, ranks.collect::<String>())
    }
}
