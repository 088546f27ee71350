//! Makes, changes and prints graphs.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;

use streamwire::topo::{self, Topology};

use super::kept::{path, string, strings};
use super::parts::Parts;
use crate::argument::{array, cleared, free, required};
use crate::error::{Error, Result, entry, sw_result_t};
use crate::text;

/// A machine or a cluster: nodes, and the directed links between them.
pub struct sw_topo_t {
    pub(super) graph: Topology,
    pub(super) parts: Parts,
}

impl sw_topo_t {
    pub(super) fn id(&self, node: usize) -> Result<&str> {
        let missing = || format!("there is no node {node}: the graph has {}", self.graph.nodes().len());
        self.graph.nodes().get(node).map(|node| &*node.id).ok_or_else(|| Error::invalid(missing()))
    }
}

fn make(
    call: &str,
    out: Option<&mut MaybeUninit<*mut sw_topo_t>>,
    read: impl FnOnce() -> Result<Topology>,
) -> sw_result_t {
    entry(call, || {
        let (out, graph) = (cleared(out, "topo")?, read()?);
        *out = Box::into_raw(Box::new(sw_topo_t { parts: Parts::of(&graph), graph }));
        Ok(())
    })
}

fn change(
    call: &str,
    topo: Option<&mut sw_topo_t>,
    how: fn(&mut Topology) -> topo::Result<()>,
) -> sw_result_t {
    entry(call, || {
        let topo = required(topo, "topo")?;
        let changed = how(&mut topo.graph);
        topo.parts = Parts::of(&topo.graph);
        Ok(changed?)
    })
}

/// Reads this machine, through hwloc and NVML if they are installed. It does not start CUDA.
#[unsafe(no_mangle)]
pub extern "C" fn sw_topo_live(topo: Option<&mut MaybeUninit<*mut sw_topo_t>>) -> sw_result_t {
    make("topo_live", topo, || Ok(Topology::live()?))
}

/// Reads a file: hwloc's XML of versions 1 to 3, NCCL's topology XML, or the JSON of sw_topo_format.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_topo_load(
    file: *const c_char,
    topo: Option<&mut MaybeUninit<*mut sw_topo_t>>,
) -> sw_result_t {
    // SAFETY: the C contract.
    make("topo_load", topo, || Ok(Topology::load(unsafe { path(file) }?)?))
}

/// Like sw_topo_load, for the file's text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_topo_parse(
    text: *const c_char,
    topo: Option<&mut MaybeUninit<*mut sw_topo_t>>,
) -> sw_result_t {
    // SAFETY: the C contract.
    make("topo_parse", topo, || Ok(Topology::parse(unsafe { string(text, "text") }?)?))
}

/// Joins hosts through their NICs into a new graph, in which "gpu0" of the host that is named "a" is "a/gpu0".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_topo_join(
    names: *const *const c_char,
    hosts: *const *mut sw_topo_t,
    count: usize,
    topo: Option<&mut MaybeUninit<*mut sw_topo_t>>,
) -> sw_result_t {
    make("topo_join", topo, || {
        // SAFETY: the C contract.
        let (names, hosts) = unsafe { (strings(names, count, "names")?, array(hosts, count, "hosts")?) };
        // SAFETY: the C contract.
        let graphs = hosts.iter().map(|host| Ok(&required(unsafe { host.as_ref() }, "a host")?.graph));
        Ok(Topology::join(names.into_iter().zip(graphs.collect::<Result<Vec<_>>>()?))?)
    })
}

/// Reads a live graph's machine again. Measured figures stay, but indices may change.
#[unsafe(no_mangle)]
pub extern "C" fn sw_topo_refresh(topo: Option<&mut sw_topo_t>) -> sw_result_t {
    change("topo_refresh", topo, Topology::refresh)
}

/// Times a live graph's links. It starts CUDA.
#[unsafe(no_mangle)]
pub extern "C" fn sw_topo_measure(topo: Option<&mut sw_topo_t>) -> sw_result_t {
    change("topo_measure", topo, Topology::measure)
}

/// Gives the graph as "text", "json", "dot" or "svg". Free the result with sw_topo_free_text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_topo_format(
    topo: Option<&sw_topo_t>,
    format: *const c_char,
    text: Option<&mut MaybeUninit<*mut c_char>>,
) -> sw_result_t {
    entry("topo_format", || {
        let (out, graph) = (cleared(text, "text")?, &required(topo, "topo")?.graph);
        // SAFETY: the C contract.
        *out = text::owned(graph.format(unsafe { string(format, "format") }?)?).into_raw();
        Ok(())
    })
}

/// Frees a text of sw_topo_format or sw_plan_format, or does nothing with NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_topo_free_text(text: *mut c_char) {
    // SAFETY: the C contract.
    drop((!text.is_null()).then(|| unsafe { CString::from_raw(text) }));
}

/// Frees a graph, which may be NULL, and sets it to NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_topo_free(topo: Option<&mut *mut sw_topo_t>) -> sw_result_t {
    // SAFETY: the C contract. The handle came from `make`.
    entry("topo_free", || unsafe { free(required(topo, "topo")?) })
}
