//! The computation to be placed.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use streamwire::topo::place::{ComputeGraph, Flow, Stage};

use super::graph::sw_topo_t;
use super::kept::{path, string, strings};
use crate::argument::{UserData, cleared, free, required};
use crate::error::{Error, Result, entry, sw_result_t};

/// Stages, and the flows of data between them.
pub struct sw_compute_t {
    graph: ComputeGraph,
    /// Each with its stage.
    predicates: Vec<(String, sw_predicate_t, UserData)>,
}

/// A step of the computation. Zero is the default of every field but the name.
#[repr(C)]
pub struct sw_stage_t {
    /// Set it to the size of this struct.
    pub struct_size: usize,
    /// What flows call it.
    pub name: *const c_char,
    /// The operations that it takes for all of its data.
    pub work: f64,
    /// The bytes that it keeps on each of its devices, beside the buffers of its flows.
    pub memory: u64,
    /// The features that its devices must have, such as "gpu". It is `requires` elsewhere, which C++ reserves.
    pub features: *const *const c_char,
    /// How many those are.
    pub feature_count: usize,
    /// The ids of the devices that it may run on. With none, it may run on all.
    pub on: *const *const c_char,
    /// How many those are.
    pub on_count: usize,
    /// Whether several devices may each run it on a part of the data.
    pub split: c_int,
    /// Whether it needs all of its data at once. Its whole graph then runs in one pass.
    pub no_chunks: c_int,
}

/// Data that one stage makes and another takes. One end may be "@host", "@network", or "@" and the id of a memory or NIC.
#[repr(C)]
pub struct sw_flow_t {
    /// Set it to the size of this struct.
    pub struct_size: usize,
    /// Where it comes from.
    pub from: *const c_char,
    /// Where it goes.
    pub to: *const c_char,
    /// Its length.
    pub nbytes: u64,
    /// It is cut only at multiples of this many bytes. 0 is the same as 1.
    pub item: u64,
    /// Whether every chunk has all of its bytes, as for the result of a search.
    pub per_chunk: c_int,
}

/// Says whether a stage may run on a CPU or GPU. sw_topo_place calls it on its own thread, at most once for each.
pub type sw_predicate_t =
    Option<unsafe extern "C" fn(topo: *const sw_topo_t, node: usize, user_data: *mut c_void) -> c_int>;

impl sw_compute_t {
    /// The graph with its predicates, which must not outlive `topo`.
    pub(super) fn on(&self, topo: &sw_topo_t) -> Result<ComputeGraph> {
        let (mut graph, topo) = (self.graph.clone(), UserData(std::ptr::from_ref(topo).cast_mut().cast()));
        for &(ref stage, predicate, user_data) in &self.predicates {
            let predicate = required(predicate, "predicate")?;
            graph.restrict(stage, move |machine, node| {
                // SAFETY: the C contract covers the function, and the caller keeps the topology alive.
                let passes = |index| unsafe { predicate(topo.get().cast(), index, user_data.get()) } != 0;
                machine.index(&node.id).is_ok_and(passes)
            })?;
        }
        Ok(graph)
    }
}

fn make(
    call: &str,
    out: Option<&mut MaybeUninit<*mut sw_compute_t>>,
    read: impl FnOnce() -> Result<ComputeGraph>,
) -> sw_result_t {
    entry(call, || {
        let out = cleared(out, "compute")?;
        *out = Box::into_raw(Box::new(sw_compute_t { graph: read()?, predicates: Vec::new() }));
        Ok(())
    })
}

/// # Safety
/// `T` begins with a `usize`, and `given` is null or valid for as many bytes as that says.
unsafe fn sized<'a, T>(given: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: the caller vouches for the first field.
    let size = *required(unsafe { given.cast::<usize>().as_ref() }, name)?;
    if size != size_of::<T>() {
        return Err(Error::invalid(format_args!("{name}->struct_size is {size}, not {}", size_of::<T>())));
    }
    // SAFETY: the caller vouches for that many bytes.
    Ok(unsafe { &*given })
}

/// Makes a graph with nothing in it. What is added to it is checked by sw_topo_place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_compute_create(
    name: *const c_char,
    compute: Option<&mut MaybeUninit<*mut sw_compute_t>>,
) -> sw_result_t {
    // SAFETY: the C contract.
    make("compute_create", compute, || Ok(ComputeGraph::new(unsafe { string(name, "name") }?)))
}

/// Reads a graph from a TOML file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_compute_load(
    file: *const c_char,
    compute: Option<&mut MaybeUninit<*mut sw_compute_t>>,
) -> sw_result_t {
    // SAFETY: the C contract.
    make("compute_load", compute, || Ok(ComputeGraph::load(unsafe { path(file) }?)?))
}

/// Like sw_compute_load, for the file's text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_compute_parse(
    text: *const c_char,
    compute: Option<&mut MaybeUninit<*mut sw_compute_t>>,
) -> sw_result_t {
    // SAFETY: the C contract.
    make("compute_parse", compute, || Ok(ComputeGraph::parse(unsafe { string(text, "text") }?)?))
}

/// Adds a copy of a stage.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_compute_add_stage(
    compute: Option<&mut sw_compute_t>,
    stage: *const sw_stage_t,
) -> sw_result_t {
    entry("compute_add_stage", || {
        // SAFETY: the C contract.
        let (given, name, features, on) = unsafe {
            let given = sized(stage, "stage")?;
            let features = strings(given.features, given.feature_count, "stage->features")?;
            (
                given,
                string(given.name, "stage->name")?,
                features,
                strings(given.on, given.on_count, "stage->on")?,
            )
        };
        let stage = Stage::new(name, given.work).memory(given.memory).split(given.split != 0);
        let stage = on.into_iter().fold(features.into_iter().fold(stage, Stage::requires), Stage::on);
        required(compute, "compute")?.graph.stages.push(stage.chunks(given.no_chunks == 0));
        Ok(())
    })
}

/// Adds a copy of a flow.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_compute_add_flow(
    compute: Option<&mut sw_compute_t>,
    flow: *const sw_flow_t,
) -> sw_result_t {
    entry("compute_add_flow", || {
        // SAFETY: the C contract.
        let given = unsafe { sized(flow, "flow") }?;
        // SAFETY: the C contract.
        let (from, to) = unsafe { (string(given.from, "flow->from")?, string(given.to, "flow->to")?) };
        let flow = Flow::new(from, to, given.nbytes).item(given.item.max(1)).per_chunk(given.per_chunk != 0);
        required(compute, "compute")?.graph.flows.push(flow);
        Ok(())
    })
}

/// Adds a test that the devices of a stage must pass.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_compute_restrict(
    compute: Option<&mut sw_compute_t>,
    stage: *const c_char,
    predicate: sw_predicate_t,
    user_data: *mut c_void,
) -> sw_result_t {
    entry("compute_restrict", || {
        // SAFETY: the C contract.
        let stage = unsafe { string(stage, "stage") }?;
        required(predicate, "predicate")?;
        required(compute, "compute")?.predicates.push((stage.into(), predicate, UserData(user_data)));
        Ok(())
    })
}

/// Frees a graph, which may be NULL, and sets it to NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_compute_free(compute: Option<&mut *mut sw_compute_t>) -> sw_result_t {
    // SAFETY: the C contract. The handle came from `make`.
    entry("compute_free", || unsafe { free(required(compute, "compute")?) })
}
