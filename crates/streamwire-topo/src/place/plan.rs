//! What placement gives.

use std::ops::Range;

use serde::Serialize;

use super::compute::Flow;
use crate::node::Node;

/// Where some graphs run, and how. It displays as a report.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The predicted seconds until all have finished.
    pub time: f64,
    /// What sets that time, and what the prediction rests on, in sentences.
    pub why: Vec<String>,
    /// In the order in which they were given.
    pub graphs: Vec<GraphPlan>,
}

/// The part of a plan that is about one graph.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct GraphPlan {
    /// The graph's name.
    pub name: String,
    /// The predicted seconds, beside the other graphs.
    pub time: f64,
    /// How many chunks its data is cut into. One is a single pass.
    pub chunks: usize,
    /// Why it has that many.
    pub why: String,
    /// Each comes after those that it takes data from.
    pub stages: Vec<StagePlan>,
    /// The graph's flows.
    pub flows: Vec<Flow>,
    /// Between them they have every chunk, in order. Without a split stage, there is one.
    pub lanes: Vec<Lane>,
    /// The CPUs and GPUs that it uses, in the order in which its stages first do.
    #[serde(skip)]
    pub devices: Vec<Node>,
}

/// Where a stage runs.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StagePlan {
    /// The stage's name.
    pub name: String,
    /// The ids of its devices: several if it is split.
    pub devices: Vec<String>,
    /// Why it is there.
    pub why: String,
}

/// A run of chunks that all take the same devices.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Lane {
    /// Their numbers.
    pub chunks: Range<usize>,
    /// The id of each stage's device.
    pub devices: Vec<String>,
    /// How each flow travels.
    pub transfers: Vec<Transfer>,
}

/// How one flow travels in one lane.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Transfer {
    /// The ids of the nodes that it passes. There are none if it stays in one memory.
    pub route: Vec<String>,
    /// The bytes a second of that route, with no other traffic.
    pub bandwidth: Option<f64>,
    /// What its stage writes to. Within one device, the next stage reads that too.
    pub source: Option<Buffer>,
    /// Where it rests on the way, because no device reaches both ends.
    pub stops: Vec<Buffer>,
    /// What its stage reads from.
    pub target: Option<Buffer>,
}

/// Room for some pieces of a flow, which take the slots in turn.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Buffer {
    /// The id of its memory.
    pub memory: String,
    /// The length of a slot.
    pub bytes: u64,
    /// With more than one, a piece travels while a stage works on another.
    pub slots: usize,
    /// The lane's buffers that have the same block use the same memory, one after the other.
    pub block: usize,
}
