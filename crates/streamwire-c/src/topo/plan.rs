//! Placement, and the plan that it gives.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use streamwire::topo::Topology;
use streamwire::topo::place::{Buffer, GraphPlan, Lane, Plan, StagePlan, Transfer};

use super::compute::sw_compute_t;
use super::graph::sw_topo_t;
use super::kept::{Kept, Shown, string};
use crate::argument::{array, cleared, required};
use crate::error::{Result, entry, sw_result_t};
use crate::text;

/// Room for some pieces of a flow, which take the slots in turn.
#[repr(C)]
pub struct sw_plan_buffer_t {
    /// The node of its memory.
    pub memory: usize,
    /// The length of a slot.
    pub nbytes: u64,
    /// With more than one, a piece travels while a stage works on another.
    pub slots: usize,
    /// The lane's buffers that have the same block use the same memory, one after the other.
    pub block: usize,
}

/// How one flow travels in one lane.
#[repr(C)]
pub struct sw_plan_transfer_t {
    /// The nodes that it passes.
    pub route: *const usize,
    /// How many those are: none if it stays in one memory.
    pub route_count: usize,
    /// The bytes a second of that route, or 0 if there is none.
    pub bandwidth: f64,
    /// What its stage writes to, or NULL. Within one device, the next stage reads that too.
    pub source: *const sw_plan_buffer_t,
    /// Where it rests on the way.
    pub stops: *const sw_plan_buffer_t,
    /// How many those are.
    pub stop_count: usize,
    /// What its stage reads from, or NULL.
    pub target: *const sw_plan_buffer_t,
}

/// A run of chunks that all take the same devices.
#[repr(C)]
pub struct sw_plan_lane_t {
    /// The number of the first.
    pub first_chunk: usize,
    /// How many they are.
    pub chunk_count: usize,
    /// The node of each stage, in the plan's order.
    pub devices: *const usize,
    /// One for each flow, in the graph's order.
    pub transfers: *const sw_plan_transfer_t,
}

/// Where a stage runs.
#[repr(C)]
pub struct sw_plan_stage_t {
    /// The stage's name.
    pub name: *const c_char,
    /// Its nodes.
    pub devices: *const usize,
    /// How many those are: several if it is split.
    pub device_count: usize,
    /// Why it is there.
    pub why: *const c_char,
}

/// The part of a plan that is about one graph.
#[repr(C)]
pub struct sw_plan_graph_t {
    /// The graph's name.
    pub name: *const c_char,
    /// The predicted seconds, beside the other graphs.
    pub time: f64,
    /// How many chunks its data is cut into.
    pub chunks: usize,
    /// Why it has that many.
    pub why: *const c_char,
    /// Each comes after those that it takes data from.
    pub stages: *const sw_plan_stage_t,
    /// How many those are.
    pub stage_count: usize,
    /// How many flows the graph has.
    pub flow_count: usize,
    /// Between them they have every chunk, in order.
    pub lanes: *const sw_plan_lane_t,
    /// How many those are.
    pub lane_count: usize,
}

/// Where some graphs run, and how.
#[repr(C)]
pub struct sw_plan_t {
    /// The predicted seconds until all have finished.
    pub time: f64,
    /// What sets that time, in sentences. The list ends in NULL.
    pub why: *const *const c_char,
    /// In the order in which they were given.
    pub graphs: *const sw_plan_graph_t,
    /// How many those are.
    pub graph_count: usize,
}

struct Translation<'a> {
    topology: &'a Topology,
    kept: Kept,
}

impl Translation<'_> {
    fn each<'t, T: 't, V: 'static>(
        &mut self,
        all: impl IntoIterator<Item = &'t T>,
        one: impl Fn(&mut Self, &T) -> Result<V>,
    ) -> Result<*const V> {
        let views = all.into_iter().map(|value| one(self, value)).collect::<Result<_>>()?;
        Ok(self.kept.list(views))
    }

    fn nodes(&mut self, ids: &[String]) -> Result<*const usize> {
        self.each(ids, |this, id| Ok(this.topology.index(id)?))
    }

    fn buffer(
        &mut self,
        &Buffer { ref memory, bytes, slots, block, .. }: &Buffer,
    ) -> Result<sw_plan_buffer_t> {
        Ok(sw_plan_buffer_t { memory: self.topology.index(memory)?, nbytes: bytes, slots, block })
    }

    fn transfer(&mut self, transfer: &Transfer) -> Result<sw_plan_transfer_t> {
        Ok(sw_plan_transfer_t {
            route: self.nodes(&transfer.route)?,
            route_count: transfer.route.len(),
            bandwidth: transfer.bandwidth.unwrap_or(0.0),
            source: self.each(&transfer.source, Self::buffer)?,
            stops: self.each(&transfer.stops, Self::buffer)?,
            stop_count: transfer.stops.len(),
            target: self.each(&transfer.target, Self::buffer)?,
        })
    }

    fn lane(&mut self, lane: &Lane) -> Result<sw_plan_lane_t> {
        let (devices, transfers) = (self.nodes(&lane.devices)?, self.each(&lane.transfers, Self::transfer)?);
        Ok(sw_plan_lane_t {
            first_chunk: lane.chunks.start,
            chunk_count: lane.chunks.len(),
            devices,
            transfers,
        })
    }

    fn stage(&mut self, stage: &StagePlan) -> Result<sw_plan_stage_t> {
        let (name, why) = (self.kept.text(&stage.name), self.kept.text(&stage.why));
        Ok(sw_plan_stage_t {
            name,
            devices: self.nodes(&stage.devices)?,
            device_count: stage.devices.len(),
            why,
        })
    }

    fn graph(&mut self, graph: &GraphPlan) -> Result<sw_plan_graph_t> {
        Ok(sw_plan_graph_t {
            name: self.kept.text(&graph.name),
            time: graph.time,
            chunks: graph.chunks,
            why: self.kept.text(&graph.why),
            stages: self.each(&graph.stages, Self::stage)?,
            stage_count: graph.stages.len(),
            flow_count: graph.flows.len(),
            lanes: self.each(&graph.lanes, Self::lane)?,
            lane_count: graph.lanes.len(),
        })
    }
}

/// Finds the plan with which all of the graphs, running together, finish soonest. SW_ERROR_IMPOSSIBLE names the
/// constraint that none meets.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_topo_place(
    topo: Option<&sw_topo_t>,
    graphs: *const *mut sw_compute_t,
    count: usize,
    plan: Option<&mut MaybeUninit<*mut sw_plan_t>>,
) -> sw_result_t {
    entry("topo_place", || {
        let (out, topo) = (cleared(plan, "plan")?, required(topo, "topo")?);
        // SAFETY: the C contract.
        let graph = |graph: &*mut sw_compute_t| required(unsafe { graph.as_ref() }, "a graph")?.on(topo);
        // SAFETY: the C contract.
        let graphs =
            unsafe { array(graphs, count, "graphs") }?.iter().map(graph).collect::<Result<Vec<_>>>()?;
        let plan = topo.graph.place(&graphs)?;
        let mut translation = Translation { topology: &topo.graph, kept: Kept::default() };
        let (why, graphs) =
            (translation.kept.texts(&plan.why), translation.each(&plan.graphs, Translation::graph)?);
        *out = Shown::give(
            sw_plan_t { time: plan.time, why, graphs, graph_count: count },
            plan,
            translation.kept,
        );
        Ok(())
    })
}

/// Gives a plan as "text", "json" or "svg". `topo` is the graph that it was made for. Free the result with
/// sw_topo_free_text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_plan_format(
    plan: *const sw_plan_t,
    topo: Option<&sw_topo_t>,
    format: *const c_char,
    text: Option<&mut MaybeUninit<*mut c_char>>,
) -> sw_result_t {
    entry("plan_format", || {
        let out = cleared(text, "text")?;
        // SAFETY: the C contract.
        let (plan, format) = unsafe { (Shown::<_, Plan>::value(plan, "plan")?, string(format, "format")?) };
        *out = text::owned(plan.format(&required(topo, "topo")?.graph, format)?).into_raw();
        Ok(())
    })
}

/// Frees a plan, which may be NULL, and sets it to NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_plan_free(plan: Option<&mut *mut sw_plan_t>) -> sw_result_t {
    // SAFETY: the C contract. The handle came from `sw_topo_place`.
    entry("plan_free", || unsafe { Shown::<_, Plan>::free(required(plan, "plan")?) })
}
