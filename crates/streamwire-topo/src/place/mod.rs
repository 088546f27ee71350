//! Places the stages of a computation on the devices of a [`Topology`].
//!
//! **Experimental:** this module, its files and its plans may change in any release.
//!
//! ```
//! use streamwire_topo::Topology;
//! use streamwire_topo::place::{ComputeGraph, Flow, Stage};
//!
//! let graph = ComputeGraph::new("checksum")
//!     .stage(Stage::new("hash", 2e9).requires("cpu").only_if(|_, cpu| !cpu.cores.is_empty()))
//!     .flow(Flow::new("@host", "hash", 1 << 20));
//! let plan = Topology::live()?.place(&[graph])?;
//! println!("{} seconds on {}", plan.time, plan.graphs[0].stages[0].devices[0]);
//! # Ok::<(), streamwire_topo::Error>(())
//! ```

mod compute;
mod cost;
mod explain;
mod memory;
mod model;
mod moves;
mod plan;
mod search;
mod seeds;
mod shape;
#[cfg(test)]
mod tests;
mod toml;
mod ways;

pub use self::compute::{ComputeGraph, Flow, Stage};
use self::model::Model;
pub use self::plan::{Buffer, GraphPlan, Lane, Plan, StagePlan, Transfer};
use crate::error::Result;
use crate::graph::Topology;

impl Topology {
    /// Finds the plan with which all of `graphs`, running together, finish soonest. It is experimental.
    ///
    /// The search is a heuristic with a fixed budget, and gives the same plan for the same input.
    pub fn place(&self, graphs: &[ComputeGraph]) -> Result<Plan> {
        let model = Model::new(self, graphs)?;
        explain::plan(&model, &search::best(&model))
    }
}
