//! Binds memory and threads.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use super::graph::sw_topo_t;
use super::kept::string;
use crate::argument::{array, fill, required};
use crate::error::{Result, entry, sw_result_t};

/// In place of a memory, for pages that do not exist yet.
pub const SW_TOPO_NOWHERE: isize = -1;

/// Neighbouring bytes that are in one memory.
#[repr(C)]
pub struct sw_topo_run_t {
    /// The memory's node, or SW_TOPO_NOWHERE.
    pub memory: isize,
    /// How many they are.
    pub nbytes: usize,
}

/// # Safety
/// `nodes` is null, or valid for `count` indices.
unsafe fn ids<'a>(
    topo: &'a sw_topo_t,
    nodes: *const usize,
    count: usize,
    name: &str,
) -> Result<Vec<&'a str>> {
    // SAFETY: the caller vouches for it.
    unsafe { array(nodes, count, name) }?.iter().map(|&node| topo.id(node)).collect()
}

/// Says where the pages of a range are to come from when they are first written. With the policy "strict" the memories
/// are filled in turn, with "preferred" any other follows those, and with "interleaved" pages go to each in turn.
/// Memories outside the process's cpuset are passed over. Only managed memory can be bound to a GPU's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_topo_bind(
    topo: Option<&sw_topo_t>,
    address: *mut c_void,
    nbytes: usize,
    memories: *const usize,
    count: usize,
    policy: *const c_char,
) -> sw_result_t {
    entry("topo_bind", || {
        let topo = required(topo, "topo")?;
        // SAFETY: the C contract.
        let (ids, policy) = unsafe { (ids(topo, memories, count, "memories")?, string(policy, "policy")?) };
        Ok(topo.graph.bind(address.cast(), nbytes, &ids, policy.parse()?)?)
    })
}

/// Like sw_topo_bind, and also moves the pages that exist.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_topo_migrate(
    topo: Option<&sw_topo_t>,
    address: *mut c_void,
    nbytes: usize,
    memories: *const usize,
    count: usize,
    policy: *const c_char,
) -> sw_result_t {
    entry("topo_migrate", || {
        let topo = required(topo, "topo")?;
        // SAFETY: the C contract.
        let (ids, policy) = unsafe { (ids(topo, memories, count, "memories")?, string(policy, "policy")?) };
        Ok(topo.graph.migrate(address.cast(), nbytes, &ids, policy.parse()?)?)
    })
}

/// Lists where a range is, from its first byte to its last. For managed memory, that is where it was last migrated to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_topo_locate(
    topo: Option<&sw_topo_t>,
    address: *const c_void,
    nbytes: usize,
    runs: *mut sw_topo_run_t,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> sw_result_t {
    entry("topo_locate", || {
        let graph = &required(topo, "topo")?.graph;
        let found = graph.locate(address.cast(), nbytes)?.into_iter().map(|(memory, nbytes)| {
            let index = memory.map(|memory| graph.index(&memory.id)).transpose()?;
            Ok(sw_topo_run_t { memory: index.map_or(SW_TOPO_NOWHERE, |index| index as isize), nbytes })
        });
        // SAFETY: the C contract.
        unsafe { fill(found.collect::<Result<_>>()?, (runs, capacity, "runs"), count) }
    })
}

/// Pins the calling thread, and the threads that it starts later, to the allowed cores of some CPUs. Any other node
/// stands for its nearest CPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_topo_pin(
    topo: Option<&sw_topo_t>,
    nodes: *const usize,
    count: usize,
) -> sw_result_t {
    entry("topo_pin", || {
        let topo = required(topo, "topo")?;
        // SAFETY: the C contract.
        Ok(topo.graph.pin(&unsafe { ids(topo, nodes, count, "nodes") }?).map(drop)?)
    })
}
