//! Runs a [plan](crate::topo::place::GraphPlan): the program's stages on their devices, and the transfers between them.
//!
//! **Experimental:** this module may change in any release. `docs/placement.md` has an example.

mod carrier;
mod course;
mod devices;
mod pipeline;
mod stage;
mod stop;

use std::collections::HashMap;
use std::sync::Arc;

pub use self::stage::{Chunk, Launch, StageResult};
use self::stage::{OnCpu, OnGpu};
pub use self::stop::Stop;
use crate::buffer::Buffer;
use crate::comm::Comm;
use crate::error::Result;
use crate::topo::place::GraphPlan;

/// One rank's part in running a plan. Every rank of the communicator makes one, for the same plan.
///
/// A rank needs functions and data only for the stages that it runs. What is wrong is reported by [`Self::run`].
#[must_use]
pub struct Runner<'a> {
    comm: &'a Comm,
    plan: &'a GraphPlan,
    on_cpu: HashMap<String, OnCpu>,
    on_gpu: HashMap<String, OnGpu<'a>>,
    /// The two ends of a flow, and its bytes.
    data: Vec<([String; 2], Buffer<u8>)>,
    assigned: Vec<(String, usize)>,
    stop: Stop,
}

/// How a run has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// Whether it was stopped. That is the same on all ranks.
    pub stopped: bool,
    /// The chunks, in order, whose stages and transfers on this rank were over before any stop. Only their parts of the
    /// flows that leave the graph hold results.
    pub finished: Vec<usize>,
}

impl<'a> Runner<'a> {
    /// A runner with no functions and no data yet.
    pub fn new(comm: &'a Comm, plan: &'a GraphPlan) -> Self {
        let (on_cpu, on_gpu, data, assigned, stop) = Default::default();
        Self { comm, plan, on_cpu, on_gpu, data, assigned, stop }
    }

    /// Gives a stage the function that does its work on a CPU. That also stands in for a GPU on a rank that has none.
    ///
    /// It runs on a [`CpuStream`](crate::CpuStream) for each device, and must not call CUDA.
    pub fn on_cpu(
        mut self,
        stage: &str,
        function: impl Fn(Chunk<'_>) -> StageResult + Send + Sync + 'static,
    ) -> Self {
        self.on_cpu.insert(stage.into(), Arc::new(function));
        self
    }

    /// Gives a stage the function that queues its work on a GPU.
    ///
    /// It runs on the calling thread, some chunks ahead of the GPU. Streams may be parked meanwhile, so it must not
    /// synchronise, free memory or load a module.
    pub fn on_gpu(mut self, stage: &str, function: impl FnMut(Launch<'_>) -> StageResult + 'a) -> Self {
        self.on_gpu.insert(stage.into(), Box::new(function));
        self
    }

    /// Gives all the bytes of a flow that comes from outside the graph or leaves it, such as that from `@host` to a
    /// stage. The rank touches only the pieces of its own chunks.
    pub fn data(mut self, from: &str, to: &str, bytes: &Buffer<u8>) -> Self {
        self.data.push(([from.into(), to.into()], bytes.clone()));
        self
    }

    /// Says which rank runs the stages of a device. All ranks say the same.
    ///
    /// By default a GPU goes to a rank that uses it, or else to the first that is left. A CPU goes to the rank of the
    /// first GPU in its host, or else to rank 0.
    pub fn assign(mut self, device: &str, rank: usize) -> Self {
        self.assigned.push((device.into(), rank));
        self
    }

    /// The flag by which any thread of any rank ends the run early.
    pub fn stop(&self) -> Stop {
        self.stop.clone()
    }

    /// Runs the plan, and returns when all ranks are done. It is a collective.
    ///
    /// A stage that fails stops the run, and fails it on every rank. After a failed transfer, close or abort the
    /// communicator, which ends the other ranks' waits.
    pub fn run(self) -> Result<Outcome> {
        course::run(self)
    }
}
