//! Routes, and what is near a node.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use streamwire::topo::Route;

use super::graph::sw_topo_t;
use super::kept::{Kept, Shown, string};
use crate::argument::{array, cleared, fill, required};
use crate::error::{Result, entry, sw_result_t};

/// The way that data takes from one node to another. Later releases may add fields at the end.
#[repr(C)]
pub struct sw_topo_route_t {
    /// The nodes on it, with both ends. Of switches that work side by side, it has the first.
    pub nodes: *const usize,
    /// How many those are.
    pub node_count: usize,
    /// The links that it uses.
    pub links: *const usize,
    /// The share of the data that takes each link.
    pub shares: *const f64,
    /// How many those are.
    pub link_count: usize,
    /// Bytes a second, with no other traffic.
    pub bandwidth: f64,
    /// Seconds.
    pub latency: f64,
}

/// One of the routes that share a link.
#[repr(C)]
pub struct sw_topo_sharing_t {
    /// The link.
    pub link: usize,
    /// The route's position in its list.
    pub route: usize,
}

/// Whether a device can read and write a memory by itself. It is 0 if either is no node.
#[unsafe(no_mangle)]
pub extern "C" fn sw_topo_can_reach(topo: Option<&sw_topo_t>, device: usize, memory: usize) -> c_int {
    let node = |index| topo?.graph.nodes().get(index);
    node(device).zip(node(memory)).is_some_and(|(device, memory)| device.can_reach(memory)).into()
}

/// Lists the other nodes of one kind on the same host, from the one with the best route to the one with the worst.
/// Like every call with a `capacity`, it writes at most that many results, and sets `count` to how many there are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_topo_nearest(
    topo: Option<&sw_topo_t>,
    from: usize,
    kind: *const c_char,
    nodes: *mut usize,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> sw_result_t {
    entry("topo_nearest", || {
        let topo = required(topo, "topo")?;
        // SAFETY: the C contract.
        let near = topo.graph.nearest(topo.id(from)?, unsafe { string(kind, "kind") }?.parse()?)?;
        let indices = near.iter().map(|node| Ok(topo.graph.index(&node.id)?)).collect::<Result<_>>()?;
        // SAFETY: the C contract.
        unsafe { fill(indices, (nodes, capacity, "nodes"), count) }
    })
}

/// Finds the route with the most bandwidth, and of those the one with the least latency.
#[unsafe(no_mangle)]
pub extern "C" fn sw_topo_route(
    topo: Option<&sw_topo_t>,
    from: usize,
    to: usize,
    route: Option<&mut MaybeUninit<*mut sw_topo_route_t>>,
) -> sw_result_t {
    entry("topo_route", || {
        let (out, topo, mut kept) = (cleared(route, "route")?, required(topo, "topo")?, Kept::default());
        let route = topo.graph.route(topo.id(from)?, topo.id(to)?)?;
        let (links, shares) = route.links.iter().copied().unzip();
        let view = sw_topo_route_t {
            nodes: kept.list(route.nodes.clone()),
            node_count: route.nodes.len(),
            links: kept.list(links),
            shares: kept.list(shares),
            link_count: route.links.len(),
            bandwidth: route.bandwidth,
            latency: route.latency,
        };
        *out = Shown::give(view, route, kept);
        Ok(())
    })
}

/// Lists each link that several of the routes use, once for each of them, in the order of the links.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_topo_shared_links(
    topo: Option<&sw_topo_t>,
    routes: *const *mut sw_topo_route_t,
    route_count: usize,
    shared: *mut sw_topo_sharing_t,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> sw_result_t {
    entry("topo_shared_links", || {
        // SAFETY: the C contract.
        let route =
            |&route: &*mut _| unsafe { Shown::<sw_topo_route_t, Route>::value(route, "a route") }.cloned();
        // SAFETY: the C contract.
        let routes =
            unsafe { array(routes, route_count, "routes") }?.iter().map(route).collect::<Result<Vec<_>>>()?;
        let links = required(topo, "topo")?.graph.shared_links(&routes).into_iter();
        let each = links.flat_map(|(link, routes)| {
            routes.into_iter().map(move |route| sw_topo_sharing_t { link, route })
        });
        // SAFETY: the C contract.
        unsafe { fill(each.collect(), (shared, capacity, "shared"), count) }
    })
}

/// Frees a route, which may be NULL, and sets it to NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_topo_route_free(route: Option<&mut *mut sw_topo_route_t>) -> sw_result_t {
    // SAFETY: the C contract. The handle came from `sw_topo_route`.
    entry("topo_route_free", || unsafe { Shown::<_, Route>::free(required(route, "route")?) })
}
