//! Routes, and what is nearest to a node.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap, HashSet, VecDeque};

use crate::error::{Error, Result};
use crate::graph::Topology;
use crate::node::{Kind, Link, LinkKind, MemoryKind, Node};

/// The way that data takes from one node to another.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Route {
    /// The indices of the nodes on it, with both ends. Of switches that work side by side, it has the first.
    pub nodes: Vec<usize>,
    /// The index of each link that it uses, with the share of the data that takes that link.
    pub links: Vec<(usize, f64)>,
    /// Bytes a second, with no other traffic. It is infinite from a node to itself.
    pub bandwidth: f64,
    /// Seconds.
    pub latency: f64,
}

impl Topology {
    /// The best route: that with the most bandwidth, and of those the one with the least latency.
    ///
    /// No route passes through a memory, or through a GPU other than to or from its own memory. Between GPUs, data is
    /// spread over NVSwitches that work side by side.
    pub fn route(&self, from: &str, to: &str) -> Result<Route> {
        let route = Search::new(self, self.index(from)?, Vec::new()).route(self.index(to)?);
        route.ok_or_else(|| Error::invalid(format_args!("no route leads from {from:?} to {to:?}")))
    }

    /// The other nodes of one kind on the same host, from the one with the best route to the one with the worst.
    ///
    /// Memories that are empty, or that a device cannot reach, are left out.
    pub fn nearest(&self, from: &str, kind: Kind) -> Result<Vec<&Node>> {
        Ok(self.ranked(self.index(from)?, kind).into_iter().map(|(node, _)| &self.nodes[node]).collect())
    }

    /// As [`Self::nearest`], with each one's route.
    pub(crate) fn ranked(&self, from: usize, kind: Kind) -> Vec<(usize, Route)> {
        let (origin, mut search) = (&self.nodes[from], Search::new(self, from, Vec::new()));
        let is_usable = |node: &Node| {
            let in_reach = kind != Kind::Memory || !origin.is_device() || origin.can_reach(node);
            node.host == origin.host && in_reach && node.capacity.is_none_or(|bytes| bytes.value > 0)
        };
        let others = self.indices(kind).filter(|&node| node != from && is_usable(&self.nodes[node]));
        let mut found: Vec<_> = others.filter_map(|node| Some((node, search.route(node)?))).collect();
        found.sort_by(|(_, a), (_, b)| {
            b.bandwidth.total_cmp(&a.bandwidth).then(a.latency.total_cmp(&b.latency))
        });
        found
    }

    /// Where a device's data goes on the host: the nearest ordinary memory, or else the nearest that is no GPU's.
    pub(crate) fn host_memory(&self, device: usize) -> Option<usize> {
        let near = self.ranked(device, Kind::Memory).into_iter().map(|(memory, _)| memory);
        let on_host = near.filter(|&memory| self.neighbours(memory, Kind::Gpu).next().is_none());
        on_host.min_by_key(|&memory| {
            let Node { memory: kind, numa, .. } = &self.nodes[memory];
            (kind.is_some_and(|kind| kind != MemoryKind::Dram), numa.is_none())
        })
    }

    /// The index of each link that several of `routes` use, with the positions of those routes.
    pub fn shared_links(&self, routes: &[Route]) -> Vec<(usize, Vec<usize>)> {
        let mut users = BTreeMap::<_, Vec<_>>::new();
        for (position, route) in routes.iter().enumerate() {
            route.links.iter().for_each(|&(link, _)| users.entry(link).or_default().push(position));
        }
        users.into_iter().filter(|(_, users)| users.len() > 1).collect()
    }
}

/// The best routes from one node.
pub(crate) struct Search<'a> {
    topology: &'a Topology,
    from: usize,
    /// Nodes that no route may pass through, in order.
    barred: Vec<usize>,
    /// The most bandwidth that any route to each node has.
    widths: Vec<f64>,
    /// By the bits of a width: the last link of the quickest route to each node that is at least so wide.
    trees: HashMap<u64, Vec<Option<usize>>>,
}

impl<'a> Search<'a> {
    pub fn new(topology: &'a Topology, from: usize, barred: Vec<usize>) -> Self {
        let mut search = Self { topology, from, barred, widths: Vec::new(), trees: HashMap::new() };
        let (slowness, _) = search.explore(|so_far, link| Some(so_far.max(1.0 / link.bandwidth.value)));
        search.widths = slowness.into_iter().map(|slowness| 1.0 / slowness).collect();
        search
    }

    pub fn route(&mut self, to: usize) -> Option<Route> {
        let (topology, width) = (self.topology, self.widths[to]);
        if width == 0.0 {
            return None;
        }
        if !self.trees.contains_key(&width.to_bits()) {
            let is_wide = |link: &Link| link.bandwidth.value >= width * (1.0 - 1e-9);
            let (_, tree) = self.explore(|so_far, link| is_wide(link).then_some(so_far + link.latency.value));
            self.trees.insert(width.to_bits(), tree);
        }
        let tree = &self.trees[&width.to_bits()];
        let mut path: Vec<_> =
            std::iter::successors(tree[to], |&link| tree[topology.links[link].from]).collect();
        path.reverse();

        let links = spread(topology, &path);
        let rates = links.iter().map(|&(link, share)| topology.links[link].bandwidth.value / share);
        Some(Route {
            nodes: [self.from].into_iter().chain(path.iter().map(|&link| topology.links[link].to)).collect(),
            bandwidth: rates.fold(f64::INFINITY, f64::min),
            latency: path.iter().fold(0.0, |sum, &link| sum + topology.links[link].latency.value),
            links,
        })
    }

    /// Dijkstra's search. Gives each node's least cost, and the link by which it has that.
    fn explore(&self, extend: impl Fn(f64, &Link) -> Option<f64>) -> (Vec<f64>, Vec<Option<usize>>) {
        let Topology { nodes, links, leaving, .. } = self.topology;
        let (mut costs, mut tree) = (vec![f64::INFINITY; nodes.len()], vec![None; nodes.len()]);
        costs[self.from] = 0.0;
        // The bits of numbers that are not negative have the order of the numbers.
        let mut queue = BinaryHeap::from([Reverse((0, self.from))]);
        while let Some(Reverse((bits, node))) = queue.pop() {
            if bits > costs[node].to_bits() {
                continue;
            }
            for &index in leaving[node].iter().filter(|&&link| self.may_take(&links[link])) {
                let link = &links[index];
                if let Some(cost) = extend(costs[node], link).filter(|&cost| cost < costs[link.to]) {
                    (costs[link.to], tree[link.to]) = (cost, Some(index));
                    queue.push(Reverse((cost.to_bits(), link.to)));
                }
            }
        }
        (costs, tree)
    }

    fn may_take(&self, link: &Link) -> bool {
        let kind = |node: usize| self.topology.nodes[node].kind;
        let is_owner = || {
            kind(self.from) == Kind::Memory
                && self.topology.links_from(self.from).any(|own| own.to == link.from)
        };
        link.from == self.from
            || match kind(link.from) {
                Kind::Memory => false,
                Kind::Gpu => kind(link.to) == Kind::Memory || is_owner(),
                _ => self.barred.binary_search(&link.from).is_err(),
            }
    }
}

/// Gives each link of a path its share of the data, and adds the paths that run beside its way through NVSwitches.
fn spread(topology: &Topology, path: &[usize]) -> Vec<(usize, f64)> {
    let links = &topology.links;
    let enters_switch = |link: usize| {
        links[link].kind == LinkKind::Nvlink && topology.nodes[links[link].to].kind == Kind::Switch
    };
    let mut shares = Vec::new();
    for stretch in path.chunk_by(|&link, &next| enters_switch(link) && links[next].kind == LinkKind::Nvlink) {
        let mut lanes = vec![stretch.to_vec()];
        while let Some(lane) = (stretch.len() > 1).then(|| lane_beside(topology, &lanes)).flatten() {
            lanes.push(lane);
        }
        let width =
            |lane: &[usize]| lane.iter().map(|&link| links[link].bandwidth.value).fold(f64::MAX, f64::min);
        let total: f64 = lanes.iter().map(|lane| width(lane)).sum();
        for lane in &lanes {
            shares.extend(lane.iter().map(|&link| (link, width(lane) / total)));
        }
    }
    shares
}

/// A path with the ends and the length of `lanes`, through other NVSwitches.
fn lane_beside(topology: &Topology, lanes: &[Vec<usize>]) -> Option<Vec<usize>> {
    let (links, first) = (&topology.links, &lanes[0]);
    let (from, to) = (links[first[0]].from, links[*first.last()?].to);
    let mut seen: HashSet<_> = lanes.iter().flatten().map(|&link| links[link].from).collect();
    let mut queue = VecDeque::from([(from, Vec::new())]);
    while let Some((node, lane)) = queue.pop_front() {
        for &link in topology.leaving[node].iter().filter(|&&link| links[link].kind == LinkKind::Nvlink) {
            let (next, is_last) = (links[link].to, lane.len() + 1 == first.len());
            if is_last && next == to {
                return Some([&lane[..], &[link]].concat());
            } else if !is_last && topology.nodes[next].kind == Kind::Switch && seen.insert(next) {
                queue.push_back((next, [&lane[..], &[link]].concat()));
            }
        }
    }
    None
}
