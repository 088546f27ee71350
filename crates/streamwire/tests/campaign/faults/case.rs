//! A case: a job, its program and its fault, all of which follow from one number.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;
use streamwire::{Config, Device, Progress, ZeroCopy};

use crate::ledger::MAX_RANKS;
use crate::program::{Pace, Program};

/// The timeout of every call where the fault is [`Fault::Stall`].
const TIMEOUT: Duration = Duration::from_millis(300);

/// What happens to the victim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    None,
    Kill,
    KillInLoop,
    KillAtStart,
    /// It sends some last messages between two steps, and closes.
    Close,
    /// The same, and it exits without closing.
    Exit,
    /// A second thread calls `abort`, and the process lives on.
    Abort,
    /// It is stopped and continued a few times, which must fail nothing.
    Pause,
    /// It is stopped until the others' calls have timed out.
    Stall,
    /// It is stopped until the others have lost it, and then goes on.
    Freeze,
    /// Its host's link is cut until each side has lost the other.
    Cut,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Link {
    Memory,
    Ucx,
    /// Ranks share a host two by two.
    Mixed,
    /// The same, and each host is a network namespace.
    Namespaces,
}

/// Cases take these in turn.
pub const KINDS: [(Fault, Link); 20] = [
    (Fault::Kill, Link::Memory),
    (Fault::Kill, Link::Ucx),
    (Fault::KillInLoop, Link::Memory),
    (Fault::Close, Link::Memory),
    (Fault::Cut, Link::Namespaces),
    (Fault::Pause, Link::Memory),
    (Fault::KillAtStart, Link::Memory),
    (Fault::Exit, Link::Memory),
    (Fault::Abort, Link::Mixed),
    (Fault::Stall, Link::Memory),
    (Fault::Kill, Link::Mixed),
    (Fault::KillInLoop, Link::Ucx),
    (Fault::KillInLoop, Link::Memory),
    (Fault::Close, Link::Mixed),
    (Fault::Freeze, Link::Ucx),
    (Fault::Pause, Link::Mixed),
    (Fault::KillAtStart, Link::Mixed),
    (Fault::Exit, Link::Mixed),
    (Fault::Abort, Link::Memory),
    (Fault::Stall, Link::Mixed),
];

#[derive(Clone, Copy)]
pub struct Case {
    pub number: u64,
    pub fault: Fault,
    pub link: Link,
    pub victim: usize,
    pub program: Program,
}

impl Case {
    /// A `calm` one has no fault.
    pub fn new(number: u64, calm: bool) -> Self {
        let (fault, link) = match calm {
            true => (Fault::None, [Link::Memory, Link::Mixed, Link::Ucx][number as usize % 3]),
            false => KINDS[number as usize % KINDS.len()],
        };
        let mut dice = Rng::with_seed(number).fork();
        let ranks = dice.usize(3..=MAX_RANKS);
        let tight = match fault {
            Fault::KillInLoop => true,
            Fault::None | Fault::Kill | Fault::KillAtStart | Fault::Cut => false,
            Fault::Stall => dice.bool(),
            _ => dice.u32(..3) == 0,
        };
        let pace = Pace { tight, timed: fault == Fault::Stall };
        let victim = dice.usize(..ranks);
        Self { number, fault, link, victim, program: Program { seed: number, ranks, pace, star: victim } }
    }

    pub fn ranks(&self) -> std::ops::Range<usize> {
        0..self.program.ranks
    }

    pub fn host(&self, rank: usize) -> usize {
        match self.link {
            Link::Memory => 0,
            Link::Ucx => rank,
            Link::Mixed | Link::Namespaces => rank / 2,
        }
    }

    /// Whether the fault makes these two ranks lose each other.
    pub fn parts(&self, one: usize, other: usize) -> bool {
        let is_hit = |rank| match self.fault {
            Fault::None | Fault::Pause | Fault::Stall => false,
            Fault::Cut => self.host(rank) == self.host(self.victim),
            _ => rank == self.victim,
        };
        is_hit(one) != is_hit(other)
    }

    /// The ranks that `rank` does not lose, itself included.
    pub fn companions(&self, rank: usize) -> Vec<usize> {
        self.ranks().filter(|&other| !self.parts(rank, other)).collect()
    }

    /// Whether `rank` takes the program to its end.
    pub fn lasts(&self, rank: usize) -> bool {
        use Fault::{Cut, Freeze, None, Pause, Stall};
        rank != self.victim || matches!(self.fault, None | Pause | Stall | Freeze | Cut)
    }

    /// The signal that the victim sends itself, if it is not the conductor that does.
    pub fn ambush(&self) -> Option<libc::c_int> {
        match self.fault {
            Fault::KillInLoop => Some(libc::SIGKILL),
            Fault::Stall if self.program.pace.tight => Some(libc::SIGSTOP),
            _ => None,
        }
    }

    pub fn peer_timeout(&self) -> Duration {
        match (self.fault, self.link) {
            // It must not apply, however long the pause.
            (_, Link::Memory) => Duration::from_millis(100),
            (Fault::Freeze | Fault::Cut, _) => Duration::from_secs(1),
            (Fault::None | Fault::Stall, _) => Duration::from_secs(600),
            _ => Duration::from_secs(5),
        }
    }

    /// How soon the library promises that an operation on the victim fails.
    pub fn promise(&self) -> Duration {
        match (self.fault, self.link) {
            (Fault::Stall, _) => TIMEOUT,
            (_, Link::Memory) => Duration::from_secs(1),
            _ => self.peer_timeout(),
        }
    }

    pub fn config(&self, rank: usize) -> streamwire::Result<Config> {
        let (mut config, mut dice) = (Config::default(), Rng::with_seed(!self.number).fork());
        (config.device, config.ucx_library) = (Device::None, Config::from_env()?.ucx_library);
        match self.link {
            Link::Memory | Link::Namespaces => {}
            Link::Ucx => config.link = streamwire::Link::Ucx,
            Link::Mixed => config.host = Some(format!("host {}", self.host(rank))),
        }
        config.peer_timeout = Some(self.peer_timeout());
        config.timeout = self.program.pace.timed.then_some(TIMEOUT);
        config.single_copy = dice.u32(..5) != 0;
        config.progress = if dice.u32(..8) == 0 { Progress::Strict } else { Progress::Fast };
        config.zero_copy = if dice.u32(..3) == 0 { ZeroCopy::On } else { ZeroCopy::Auto };
        if dice.u32(..3) != 0 {
            (config.direct_from_host, config.direct_from_alloc) = (0, 0);
        }
        Ok(config)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::None => "none",
            Self::Kill => "SIGKILL",
            Self::KillInLoop => "SIGKILL in a tight loop",
            Self::KillAtStart => "SIGKILL at start-up",
            Self::Close => "close and exit",
            Self::Exit => "exit without close",
            Self::Abort => "abort from a thread",
            Self::Pause => "SIGSTOP and SIGCONT",
            Self::Stall => "SIGSTOP against timeouts",
            Self::Freeze => "SIGSTOP past peer_timeout",
            Self::Cut => "cut link",
        })
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Memory => "shared memory",
            Self::Ucx => "UCX",
            Self::Mixed => "both",
            Self::Namespaces => "namespaces",
        })
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, fault, link, victim, program } = self;
        write!(f, "case {number} ({fault}, over {link}, at rank {victim} of {})", program.ranks)
    }
}
