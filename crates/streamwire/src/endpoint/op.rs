//! One end of one message, from its call until nothing refers to it.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use streamwire_proto::plan::{Plan, Worker};
use streamwire_proto::route::Memory;
use streamwire_proto::schedule::{Form, Order};
use streamwire_proto::slot::{End, Flag, Region, Slot, UP, Window};
use streamwire_proto::step::{Signal, Step};

use super::remote::Outbound;
use super::stock::Kit;
use crate::address::Status;
use crate::buffer::storage::Bytes;
use crate::buffer::uses::{Dependencies, Lease};
use crate::cuda::import::Import;
use crate::cuda::submission::Bindings;
use crate::error::{Error, Operation, Result};
use crate::failure::{Era, Failure};
use crate::group::Group;
use crate::link::inbound::Inbound;
use crate::link::peer::Peer;
use crate::link::segment::Segment;
use crate::link::shared::Shared;
use crate::stream::lane::Point;
use crate::trace::recorder::Span;

/// An operation's index in the table, and its entry on the board.
pub(super) type OpId = u32;

pub(super) struct Op {
    pub what: Operation,
    /// Unlike its index, it is never used again.
    pub serial: u64,
    pub span: Option<Span>,
    pub group: Option<Arc<Group>>,
    pub form: Form,
    pub bytes: Bytes,
    pub lease: Option<Lease>,
    /// What must be reached before its buffer is touched.
    pub behind: Dependencies,
    /// Where its stream waits for it, once that is queued.
    pub ordered: Option<Point>,
    /// When it was started, and when its wait was queued.
    pub eras: [Era; 2],
    pub deadline: Option<Instant>,
    /// Known once it is matched. Its source is a rank of the group.
    pub status: Option<Status>,
    pub failed: Option<Failed>,
    /// Absent while it needs no steps, as an inline message often does not.
    pub transfer: Option<Box<Transfer>>,
    pub waker: Option<Waker>,
    /// The handles that refer to it.
    pub holders: u8,
    /// One of them will report its failure.
    pub has_waiter: bool,
    /// It is on the board.
    pub posted: bool,
    /// A call is queueing GPU work for it.
    pub submitting: bool,
    /// It is about to be failed.
    pub doomed: bool,
    /// Nothing will touch its buffer any more.
    pub over: bool,
}

pub(super) struct Failed {
    pub error: Error,
    pub root: Arc<Failure>,
    pub at: Instant,
}

impl Failed {
    /// Why a wait for it is not over.
    pub fn explain_delay(&self) -> String {
        format!("it has failed, and its buffer is still in use: {}", self.error)
    }

    /// The error, for a call that is about to return it.
    pub fn report(&self) -> Error {
        self.root.report();
        self.error.clone()
    }
}

impl Op {
    /// Whether it can still succeed or fail.
    pub fn is_live(&self) -> bool {
        !self.over && !self.doomed && self.failed.is_none()
    }

    pub fn is_reached(&self) -> bool {
        self.behind.iter().all(Point::is_reached)
    }

    /// Whether it is queued on a CPU stream that has yet to come to it. The stream then sets it going.
    pub fn is_early(&self) -> bool {
        self.form.order == Order::CpuStream && !self.is_reached()
    }

    /// A failure that it was queued behind before the user had heard of it.
    pub fn spoiler(&self) -> Option<Arc<Failure>> {
        let [started, waited] = self.eras;
        let ahead = self.behind.iter().find_map(|point| point.failure_as_of(started));
        ahead.or_else(|| self.ordered.as_ref()?.failure_as_of(waited))
    }

    /// Whether a receive on the board needs the progress thread for a message that arrives inline.
    pub fn needs_prompt_delivery(&self) -> bool {
        self.form.order == Order::CudaStream
    }
}

/// Which part an operation plays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Role {
    /// A receive into host memory whose message is not in a peer's window, or is not known yet.
    #[default]
    Local,
    /// A send with a window of its own.
    Offer,
    /// A receive with windows of its own.
    Expect,
    /// A receive from the sender's window.
    Fetch,
    /// A send to the receiver's window.
    Push,
    /// A send over the network.
    Transmit,
}

/// A slot that the other end owns.
pub(super) enum Visit {
    Shared(Arc<Shared>, u32),
    Wire(Arc<Inbound>),
}

impl Visit {
    pub fn slot(&self) -> &Slot {
        match self {
            Self::Shared(shared, index) => shared.slot(*index),
            Self::Wire(inbound) => &inbound.slot,
        }
    }
}

/// Where a window's bytes are.
#[derive(Clone, Default)]
pub(super) enum Spot {
    #[default]
    Unknown,
    /// At an address of this process, in this kind of memory.
    Here(usize, Memory),
    /// At an address in a mapping of the peer's shared memory.
    Mapped(usize, Arc<Segment>),
    /// At an address of another process.
    Remote(usize, u32),
    /// Wherever its [`Inbound`] has put each piece.
    Arriving,
    /// In the peer's device memory, which only a call can map.
    Exported(Window),
}

impl Spot {
    /// Finds a window of `peer`. Makes no CUDA call.
    pub fn of(window: Window, peer: &Peer) -> Result<Self> {
        let offset = window.offset as usize;
        Ok(match window.region {
            Region::Process if peer.same_process => Self::Here(offset, Memory::Pageable),
            Region::Process => Self::Remote(offset, peer.process.id),
            Region::File { start, len } => {
                let segment = peer.shared().segment(start, len)?;
                Self::Mapped(segment.address + offset, segment)
            }
            Region::Device { .. } => Self::Exported(window),
        })
    }

    /// Lets GPUs reach it, if it is shared memory. A CUDA context must be current.
    pub fn pin(&self) -> Result<()> {
        if let Self::Mapped(_, segment) = self { segment.pin() } else { Ok(()) }
    }

    pub fn memory(&self) -> Memory {
        match self {
            Self::Here(_, memory) => *memory,
            Self::Mapped(..) => Memory::Shared,
            Self::Unknown | Self::Remote(..) | Self::Arriving => Memory::Pageable,
            Self::Exported(_) => Memory::Device,
        }
    }

    pub fn address(&self) -> usize {
        match *self {
            Self::Here(address, _) | Self::Mapped(address, _) | Self::Remote(address, _) => address,
            Self::Unknown | Self::Arriving | Self::Exported(_) => 0,
        }
    }
}

/// An operation's steps, and all that they refer to.
#[derive(Default)]
pub(super) struct Transfer {
    pub role: Role,
    /// One end's own buffer is the window.
    pub direct: bool,
    pub plan: Plan,
    pub kit: Kit,
    /// The other end, once it has a part in a slot or in the network.
    pub peer: Option<Arc<Peer>>,
    pub visit: Option<Visit>,
    pub window: Spot,
    pub outbound: Option<Outbound>,
    /// The network writes to its block of device memory, and not to that of host memory.
    pub lands_on_device: bool,
    /// An inline message that waits for the stream.
    pub payload: Option<Vec<u8>>,

    /// The next CPU step.
    pub next: usize,
    /// A thread is copying for it, with the endpoint unlocked.
    pub copying: bool,
    /// How many pieces of a shared copy this end has taken, and whether it has found none left.
    pub pieces: u64,
    pub pieces_gone: bool,

    pub bindings: Bindings,
    /// Keeps the peer's device window mapped.
    pub import: Option<Arc<Import>>,
    /// Its submissions that have not finished.
    pub flights: u8,
    /// Where a side stream finishes its moves.
    pub moved: Option<Point>,
    /// `plan.finish` has yet to be queued.
    pub finish_due: bool,
    /// It has failed, and its waits have been ended.
    pub released: bool,
}

impl Transfer {
    pub fn own_slot<'a>(&self, shared: &'a Shared) -> Option<&'a Slot> {
        self.kit.slot.map(|index| shared.slot(index))
    }

    /// Every slot that it has a part in.
    pub fn slots<'a>(&'a self, shared: &'a Shared) -> impl Iterator<Item = (&'a Slot, End)> {
        let visited = self.visit.as_ref().map(|visit| (visit.slot(), End::Visitor));
        visited.into_iter().chain(self.own_slot(shared).map(|slot| (slot, End::Owner)))
    }

    pub fn flag<'a>(&'a self, signal: Signal, shared: &'a Shared) -> Option<&'a Flag> {
        let (own, met) = (self.own_slot(shared), self.slots(shared).next().map(|(slot, _)| slot));
        Some(match signal {
            Signal::Ready => &met?.ready,
            Signal::Done if self.role == Role::Expect => &own?.done,
            Signal::Done => &met?.done,
            Signal::Relay => &own?.relay,
            Signal::Finished => &own?.finished,
        })
    }

    pub fn cause(&self, shared: &Shared) -> Option<u64> {
        self.slots(shared).find_map(|(slot, _)| slot.cause())
    }

    pub fn has_cpu_steps(&self) -> bool {
        self.next < self.plan.cpu.len()
    }

    /// Whether its CPU, which only serves its GPU, has nothing to do until a flag rises.
    pub fn is_held_up(&self, shared: &Shared) -> bool {
        let Some(&Step::Wait(signal, value)) = self.plan.cpu.get(self.next) else { return false };
        !self.by_cpu() && self.flag(signal, shared).is_some_and(|flag| flag.holds(value))
    }

    /// Whether nothing of it is left to run.
    pub fn is_through(&self) -> bool {
        !self.has_cpu_steps() && !self.copying && self.flights == 0 && !self.finish_due && !self.is_lent()
    }

    /// Whether the network is reading its memory.
    pub fn is_lent(&self) -> bool {
        self.outbound.as_ref().is_some_and(|outbound| outbound.loan.out() > 0)
    }

    pub fn by_cpu(&self) -> bool {
        self.plan.worker == Worker::Cpu
    }

    /// Whether it can finish although the other end does nothing more.
    pub fn is_independent(&self, shared: &Shared) -> bool {
        let up = |signal| self.flag(signal, shared).is_some_and(|flag| flag.value() >= UP);
        let staged_here = self.visit.is_some() && !self.direct && self.window.memory() != Memory::Device;
        match self.role {
            Role::Local => true,
            Role::Transmit => {
                let is_sent = |outbound: &Outbound| outbound.is_handed && outbound.loan.is_repaid();
                !self.has_cpu_steps()
                    || self.next + 1 == self.plan.cpu.len() && self.outbound.as_ref().is_some_and(is_sent)
            }
            Role::Offer => up(Signal::Done) || self.own_slot(shared).is_some_and(Slot::is_left),
            Role::Fetch | Role::Expect if staged_here => up(Signal::Ready),
            Role::Fetch | Role::Expect | Role::Push => up(Signal::Done),
        }
    }
}
