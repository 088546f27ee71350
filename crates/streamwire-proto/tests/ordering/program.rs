//! What the ranks of a job call, and with which buffers.

use std::fmt;

use streamwire_proto::key::{Key, Pattern};
use streamwire_proto::route::{Local, Memory, Policy, Reach, Reason};
use streamwire_proto::schedule::{Form, Order};

pub const MAX_RANKS: usize = 5;
pub const MEMORIES: [Memory; 3] = [Memory::Pageable, Memory::Shared, Memory::Device];

/// One end of the message with this index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Send(usize),
    Recv(usize),
}

impl Op {
    pub fn message(self) -> usize {
        let (Self::Send(message) | Self::Recv(message)) = self;
        message
    }

    pub fn is_send(self) -> bool {
        matches!(self, Self::Send(_))
    }

    pub fn other_end(self) -> Self {
        if self.is_send() { Self::Recv(self.message()) } else { Self::Send(self.message()) }
    }

    /// Its position in [`Program::ops`].
    pub fn index(self) -> usize {
        2 * self.message() + usize::from(!self.is_send())
    }
}

/// What a call is made on. A rank has one CPU stream and two CUDA streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Host,
    Cpu,
    Cuda(usize),
}

impl Lane {
    pub fn order(self) -> Order {
        match self {
            Self::Host => Order::Host,
            Self::Cpu => Order::CpuStream,
            Self::Cuda(_) => Order::CudaStream,
        }
    }
}

#[derive(Clone, Debug)]
pub enum Verb {
    /// `send` or `recv`.
    Blocking(Op),
    /// `isend` or `irecv`.
    Start(Op),
    /// Made on the lane that the operation was started on.
    Wait(Op),
    /// Sends come before receives.
    Exchange(Vec<Op>),
}

#[derive(Clone, Debug)]
pub struct Call {
    pub lane: Lane,
    pub verb: Verb,
}

impl Call {
    pub fn form(&self) -> Form {
        Form {
            order: self.lane.order(),
            blocking: matches!(self.verb, Verb::Blocking(_) | Verb::Exchange(_)),
        }
    }

    fn ops(&self) -> &[Op] {
        match &self.verb {
            Verb::Blocking(op) | Verb::Start(op) | Verb::Wait(op) => std::slice::from_ref(op),
            Verb::Exchange(ops) => ops,
        }
    }

    pub fn starts(&self) -> &[Op] {
        if matches!(self.verb, Verb::Wait(_)) { &[] } else { self.ops() }
    }

    pub fn awaits(&self) -> &[Op] {
        if matches!(self.verb, Verb::Start(_)) { &[] } else { self.ops() }
    }
}

/// A send, and the receive that MPI's rules give it to under every timing.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub from: usize,
    pub to: usize,
    pub key: Key,
    pub pattern: Pattern,
    pub send: Local,
    pub recv: Local,
}

impl Message {
    pub fn new(from: usize, to: usize, tag: u32, send: Local, recv: Local) -> Self {
        let key = Key { context: 0, source: from as u32, tag };
        let pattern = Pattern { context: 0, source: Some(key.source), tag: Some(tag) };
        Self { from, to, key, pattern, send, recv }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Rank {
    pub no_sm: bool,
    pub calls: Vec<Call>,
}

#[derive(Clone, Debug)]
pub struct Program {
    pub policy: Policy,
    pub ranks: Vec<Rank>,
    /// By owner and then peer, before the engines are taken into account.
    pub links: Vec<Vec<Reach>>,
    pub messages: Vec<Message>,
}

impl Program {
    pub fn ops(&self) -> impl Iterator<Item = Op> + use<> {
        (0..self.messages.len()).flat_map(|message| [Op::Send(message), Op::Recv(message)])
    }

    pub fn rank_of(&self, op: Op) -> usize {
        let message = &self.messages[op.message()];
        if op.is_send() { message.from } else { message.to }
    }

    /// What `peer` can do with the memory of `owner`.
    pub fn reach(&self, owner: usize, peer: usize) -> Reach {
        let no_sm = self.ranks[owner].no_sm || self.ranks[peer].no_sm;
        let device_write = if no_sm { Err(Reason::NoSm) } else { Ok(()) };
        self.links[owner][peer].and(Reach { device_write, ..Reach::FULL })
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:?}", self.policy)?;
        for (index, message) in self.messages.iter().enumerate() {
            writeln!(f, "message {index}: {message:?}, {:?}", self.reach(message.from, message.to))?;
        }
        for (index, rank) in self.ranks.iter().enumerate() {
            writeln!(f, "rank {index}, no_sm = {}:", rank.no_sm)?;
            rank.calls.iter().try_for_each(|call| writeln!(f, "    {:?} on {:?}", call.verb, call.lane))?;
        }
        Ok(())
    }
}
