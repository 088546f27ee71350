//! A graph's nodes, links and notes.

use std::collections::HashMap;
use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr::null;

use streamwire::topo::{Link, Node, Source, Topology};

use super::graph::sw_topo_t;
use super::kept::{Kept, string};
use crate::argument::required;
use crate::error::{entry, sw_result_t};

/// A number, and how far to trust it.
#[repr(C)]
pub struct sw_topo_figure_t {
    /// 0 if it is not known.
    pub value: f64,
    /// "reported", "measured" or "assumed", or NULL if it is not known.
    pub source: *const c_char,
}

/// A part of a machine. A text that it lacks is NULL. Later releases may add fields at the end.
#[repr(C)]
pub struct sw_topo_node_t {
    /// Its name in the graph, such as "gpu0".
    pub id: *const c_char,
    /// "cpu", "gpu", "nic", "memory", "bridge" or "switch".
    pub kind: *const c_char,
    /// The machine that it is in.
    pub host: *const c_char,
    /// Its model.
    pub model: *const c_char,
    /// Its PCI address.
    pub pci: *const c_char,
    /// A GPU's UUID, spelled as nvidia-smi does.
    pub uuid: *const c_char,
    /// What the system calls it, such as "mlx5_0". The list ends in NULL.
    pub names: *const *const c_char,
    /// Words that a stage can require, such as "cuda". The list ends in NULL.
    pub features: *const *const c_char,
    /// The system's numbers of a CPU's hardware threads, core by core.
    pub threads: *const u32,
    /// How many those are.
    pub thread_count: usize,
    /// How many cores they are on.
    pub core_count: usize,
    /// The operations a second of a CPU or GPU, or the bytes a second of a NIC's port.
    pub speed: sw_topo_figure_t,
    /// What a memory is: "dram", "hbm", "cxl", "persistent" or "device".
    pub memory: *const c_char,
    /// A memory's NUMA node, or -1.
    pub numa: c_int,
    /// A memory's size in bytes.
    pub capacity: sw_topo_figure_t,
    /// The bytes of a GPU's memory that were free when the driver was asked, or -1.
    pub free_bytes: i64,
}

/// A connection in one direction. Later releases may add fields at the end.
#[repr(C)]
pub struct sw_topo_link_t {
    /// The node that data leaves.
    pub from: usize,
    /// The node that it enters.
    pub to: usize,
    /// "memory", "cpu", "pcie", "nvlink", "network" or "other".
    pub kind: *const c_char,
    /// Bytes a second.
    pub bandwidth: sw_topo_figure_t,
    /// Seconds.
    pub latency: sw_topo_figure_t,
}

#[derive(Default)]
pub(super) struct Parts {
    nodes: Vec<sw_topo_node_t>,
    links: Vec<sw_topo_link_t>,
    notes: Vec<*const c_char>,
    /// The few texts that most nodes and links repeat.
    words: HashMap<&'static str, *const c_char>,
    kept: Kept,
}

impl Parts {
    pub fn of(graph: &Topology) -> Self {
        let mut parts = Self::default();
        parts.nodes = graph.nodes().iter().map(|node| parts.node(node)).collect();
        parts.links = graph.links().iter().map(|link| parts.link(link)).collect();
        parts.notes = graph.notes().iter().map(|note| parts.kept.text(note)).collect();
        parts
    }

    fn word(&mut self, word: Option<&'static str>) -> *const c_char {
        word.map_or(null(), |word| *self.words.entry(word).or_insert_with(|| self.kept.text(word)))
    }

    fn figure(&mut self, figure: Option<(f64, Source)>) -> sw_topo_figure_t {
        let (value, source) = figure.unzip();
        sw_topo_figure_t { value: value.unwrap_or(0.0), source: self.word(source.map(Source::name)) }
    }

    fn node(&mut self, node: &Node) -> sw_topo_node_t {
        let [host, model, pci, uuid] =
            [&node.host, &node.model, &node.pci, &node.uuid].map(|text| self.kept.optional(text.as_ref()));
        sw_topo_node_t {
            id: self.kept.text(&node.id),
            kind: self.word(Some(node.kind.name())),
            host,
            model,
            pci,
            uuid,
            names: self.kept.texts(&node.names),
            features: self.kept.texts(&node.features),
            threads: self.kept.list(node.cores.concat()),
            thread_count: node.cores.iter().map(Vec::len).sum(),
            core_count: node.cores.len(),
            speed: self.figure(node.speed.map(|speed| (speed.value, speed.source))),
            memory: self.word(node.memory.map(|memory| memory.name())),
            numa: node.numa.map_or(-1, |number| number as c_int),
            capacity: self.figure(node.capacity.map(|bytes| (bytes.value as f64, bytes.source))),
            free_bytes: node.free.map_or(-1, |bytes| bytes as i64),
        }
    }

    fn link(&mut self, link: &Link) -> sw_topo_link_t {
        let [bandwidth, latency] =
            [link.bandwidth, link.latency].map(|one| self.figure(Some((one.value, one.source))));
        sw_topo_link_t {
            from: link.from,
            to: link.to,
            kind: self.word(Some(link.kind.name())),
            bandwidth,
            latency,
        }
    }
}

/// A node, or NULL past the last. Like links and notes, it lasts until the graph is refreshed, measured or freed.
#[unsafe(no_mangle)]
pub extern "C" fn sw_topo_node(topo: Option<&sw_topo_t>, index: usize) -> Option<&sw_topo_node_t> {
    topo?.parts.nodes.get(index)
}

/// A link, or NULL past the last.
#[unsafe(no_mangle)]
pub extern "C" fn sw_topo_link(topo: Option<&sw_topo_t>, index: usize) -> Option<&sw_topo_link_t> {
    topo?.parts.links.get(index)
}

/// A sentence about what the graph's source lacked or got wrong, or NULL past the last.
#[unsafe(no_mangle)]
pub extern "C" fn sw_topo_note(topo: Option<&sw_topo_t>, index: usize) -> *const c_char {
    topo.and_then(|topo| topo.parts.notes.get(index).copied()).unwrap_or(null())
}

/// Finds the node with an id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_topo_index(
    topo: Option<&sw_topo_t>,
    id: *const c_char,
    index: Option<&mut MaybeUninit<usize>>,
) -> sw_result_t {
    entry("topo_index", || {
        // SAFETY: the C contract.
        let found = required(topo, "topo")?.graph.index(unsafe { string(id, "id") }?)?;
        required(index, "index")?.write(found);
        Ok(())
    })
}
