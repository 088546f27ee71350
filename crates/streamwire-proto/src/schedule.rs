//! Where and when the GPU steps of a [plan](crate::plan::Plan) are queued.
//!
//! A call first matches all of its messages, sends before receives. It then goes through the [`Phase`]s in
//! order, and in each queues the steps of all its messages. Streams may share one hardware queue, so this order
//! is what keeps a wait from being queued ahead of the step that ends it.
//!
//! Steps that touch the operation's buffer, on a side stream or on the CPU, start once the caller's stream has
//! reached the call. A CUDA stream says that it has by a mark, which is queued before anything else.

use crate::plan::{Plan, Worker};
use crate::slot::UP;
use crate::step::{Signal, Step};

/// What orders an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// The calling thread.
    Host,
    /// A CPU stream.
    CpuStream,
    /// A CUDA stream.
    CudaStream,
}

/// A part of a call's GPU work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// [`Plan::announce`].
    Announce,
    /// [`Plan::moves`].
    Move,
    /// [`Plan::finish`]. A nonblocking call leaves it to its `wait`.
    Finish,
}

/// Where a phase goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// On the caller's CUDA stream.
    Caller,
    /// On a stream of the library.
    Side,
    /// On a stream of the library, but only once a waiting thread has seen that its first wait would pass.
    WhenDue,
}

/// How a call is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Form {
    /// What orders it.
    pub order: Order,
    /// Whether it includes its own wait.
    pub blocking: bool,
}

impl Form {
    /// Whether a thread is sure to wait for the operation, as soon as it can run.
    pub fn is_attended(self) -> bool {
        self.blocking && self.order != Order::CudaStream
    }

    /// Where a phase of a plan with this worker goes.
    pub fn queue(self, phase: Phase, worker: Worker) -> Queue {
        match (self.order, phase) {
            (Order::Host, Phase::Finish) => Queue::WhenDue,
            (Order::Host | Order::CpuStream, _) => Queue::Side,
            (Order::CudaStream, Phase::Move) if !self.blocking || worker == Worker::Cpu => Queue::Side,
            (Order::CudaStream, _) => Queue::Caller,
        }
    }

    /// The steps of a phase. A CUDA stream waits for a CPU worker through `Finished`, which the CPU raises when
    /// the operation is over.
    pub fn steps(self, phase: Phase, plan: &Plan) -> &[Step] {
        match phase {
            Phase::Announce => &plan.announce,
            Phase::Move => &plan.moves,
            Phase::Finish if self.order == Order::CudaStream && plan.worker == Worker::Cpu => {
                &[Step::Wait(Signal::Finished, UP)]
            }
            Phase::Finish => &plan.finish,
        }
    }

    /// Whether work outside the caller's CUDA stream has to learn that the stream has reached the call.
    pub fn needs_mark(self, plan: &Plan) -> bool {
        self.order == Order::CudaStream
            && (plan.worker == Worker::Cpu || !self.blocking && !plan.moves.is_empty())
    }
}
