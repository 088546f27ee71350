//! The computation to be placed.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;

use crate::graph::Topology;
use crate::node::Node;

type Predicate = Arc<dyn Fn(&Topology, &Node) -> bool + Send + Sync>;

/// Stages, and the flows of data between them. It has no cycles.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ComputeGraph {
    /// What a plan calls it.
    pub name: String,
    /// Its steps, in any order.
    pub stages: Vec<Stage>,
    /// The data between them.
    pub flows: Vec<Flow>,
}

impl ComputeGraph {
    /// A graph with nothing in it.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Adds a stage.
    #[must_use]
    pub fn stage(mut self, stage: Stage) -> Self {
        self.stages.push(stage);
        self
    }

    /// Adds a flow.
    #[must_use]
    pub fn flow(mut self, flow: Flow) -> Self {
        self.flows.push(flow);
        self
    }

    /// Gives a stage [a predicate](Stage::only_if), which a file cannot.
    pub fn restrict(
        &mut self,
        stage: &str,
        predicate: impl Fn(&Topology, &Node) -> bool + Send + Sync + 'static,
    ) -> crate::Result<()> {
        let missing = || crate::Error::invalid(format_args!("no stage has the name {stage:?}"));
        let stage = self.stages.iter_mut().find(|own| own.name == stage).ok_or_else(missing)?;
        stage.predicates.push(Arc::new(predicate));
        Ok(())
    }
}

/// A step of the computation, which a CPU or a GPU runs.
#[derive(Clone)]
#[must_use]
pub struct Stage {
    pub(super) name: String,
    pub(super) work: f64,
    pub(super) memory: u64,
    pub(super) requires: Vec<String>,
    pub(super) on: Vec<String>,
    pub(super) split: bool,
    pub(super) chunks: bool,
    pub(super) predicates: Vec<Predicate>,
}

impl Stage {
    /// A stage that takes `work` operations for all of its data, on any device.
    pub fn new(name: impl Into<String>, work: f64) -> Self {
        let (requires, on, predicates) = Default::default();
        Self { name: name.into(), work, memory: 0, requires, on, split: false, chunks: true, predicates }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The bytes that it keeps on each of its devices, such as weights, beside the buffers of its flows.
    pub fn memory(self, memory: u64) -> Self {
        Self { memory, ..self }
    }

    /// Adds a feature that its devices must [have](Node::has), such as `gpu`.
    pub fn requires(mut self, feature: impl Into<String>) -> Self {
        self.requires.push(feature.into());
        self
    }

    /// Adds the id of a device that it may run on. With none, it may run on all.
    pub fn on(mut self, id: impl Into<String>) -> Self {
        self.on.push(id.into());
        self
    }

    /// Whether several devices may each run it on a part of the data. By default they may not.
    pub fn split(self, split: bool) -> Self {
        Self { split, ..self }
    }

    /// Whether it can take its data a chunk at a time, as it can by default. If not, its whole graph runs in one pass.
    pub fn chunks(self, chunks: bool) -> Self {
        Self { chunks, ..self }
    }

    /// Adds a test that its devices must pass. It is called at most once for each.
    pub fn only_if(mut self, predicate: impl Fn(&Topology, &Node) -> bool + Send + Sync + 'static) -> Self {
        self.predicates.push(Arc::new(predicate));
        self
    }
}

impl fmt::Debug for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stage").field("name", &self.name).field("work", &self.work).finish_non_exhaustive()
    }
}

/// Data that one stage makes and another takes.
///
/// One end may be outside the graph: `@host` is the host memory nearest to the stage, `@network` is its nearest NIC,
/// and `@` before an id is that memory or NIC.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
#[must_use]
pub struct Flow {
    /// Where it comes from.
    pub from: String,
    /// Where it goes.
    pub to: String,
    /// Its length.
    pub bytes: u64,
    /// See [`Self::item`](#method.item).
    pub item: u64,
    /// See [`Self::per_chunk`](#method.per_chunk).
    pub per_chunk: bool,
}

impl Flow {
    /// A flow that may be cut at any byte.
    pub fn new(from: impl Into<String>, to: impl Into<String>, bytes: u64) -> Self {
        Self { from: from.into(), to: to.into(), bytes, item: 1, per_chunk: false }
    }

    /// Has it cut only at multiples of `item` bytes. Flows with equally many items are cut at the same items.
    pub fn item(self, item: u64) -> Self {
        Self { item, ..self }
    }

    /// Whether every chunk has all of its bytes, as for the result of a search or a sum.
    pub fn per_chunk(self, per_chunk: bool) -> Self {
        Self { per_chunk, ..self }
    }

    /// The bytes that make up one of `chunks` chunks. Those of a flow that is per chunk lie end to end.
    pub fn piece(&self, chunk: usize, chunks: usize) -> Range<u64> {
        let start = |chunk: usize| match self.per_chunk {
            true => self.bytes.saturating_mul(chunk as u64),
            false => (u128::from(self.bytes / self.item) * chunk as u128 / chunks as u128) as u64 * self.item,
        };
        start(chunk)..start(chunk + 1)
    }

    /// The length of the longest piece.
    pub(super) fn longest_piece(&self, chunks: usize) -> u64 {
        if self.per_chunk { self.bytes } else { (self.bytes / self.item).div_ceil(chunks as u64) * self.item }
    }
}
