//! How data gets from one memory or NIC to another: in one copy if a device reaches both, and otherwise by stops.

use std::collections::HashMap;

use crate::assumed;
use crate::graph::Topology;
use crate::node::Kind;
use crate::route::{Route, Search};

/// The nearest memories that are tried as stops.
const STOPS: usize = 4;

/// One copy.
pub(super) struct Leg {
    pub route: Route,
    /// Each resource that it takes up, with the seconds for a byte and for a piece.
    pub uses: Vec<(usize, f64, f64)>,
}

impl Leg {
    pub fn time(&self, bytes: f64) -> f64 {
        self.route.latency + bytes / self.route.bandwidth
    }
}

/// Copies that follow each other. There are none from a memory to itself.
pub(super) struct Way {
    pub legs: Vec<Leg>,
}

impl Way {
    /// The memories in which the data rests between two copies.
    pub fn stops(&self) -> impl Iterator<Item = usize> {
        self.legs.iter().skip(1).map(|leg| leg.route.nodes[0])
    }

    pub fn time(&self, bytes: f64) -> f64 {
        self.legs.iter().map(|leg| leg.time(bytes)).sum()
    }
}

/// What work and data take up: the links, then the nodes, which for a NIC is its port's way in, and then the ways out.
pub(super) fn resources(topology: &Topology) -> usize {
    topology.links.len() + 2 * topology.nodes.len()
}

pub(super) struct Finder<'a> {
    topology: &'a Topology,
    /// By their start, and the NICs that they avoid.
    searches: HashMap<(usize, Vec<usize>), Search<'a>>,
    stops: HashMap<usize, Vec<usize>>,
    blind: HashMap<usize, Vec<usize>>,
}

impl<'a> Finder<'a> {
    pub fn new(topology: &'a Topology) -> Self {
        Self { topology, searches: HashMap::new(), stops: HashMap::new(), blind: HashMap::new() }
    }

    pub fn way(&mut self, from: usize, to: usize) -> Option<Way> {
        if from == to {
            return Some(Way { legs: Vec::new() });
        } else if let Some(way) = self.through(&[from, to]) {
            return Some(way);
        }
        let (first, last) = (self.stops(from), self.stops(to));
        let one: Vec<_> = first.iter().chain(&last).map(|&stop| vec![from, stop, to]).collect();
        let two = first.iter().flat_map(|&a| last.iter().map(move |&b| vec![from, a, b, to]));
        let topology = self.topology;
        // A GPU's memory is scarce, so a stop there is the last resort.
        let cost = |way: &Way| {
            let on_gpus = way.stops().filter(|&stop| topology.neighbours(stop, Kind::Gpu).next().is_some());
            (on_gpus.count(), way.time(1e9).to_bits())
        };
        one.into_iter().chain(two).filter_map(|points| self.through(&points)).min_by_key(cost)
    }

    /// The best way between a memory and the NICs of its host.
    pub fn network(&mut self, memory: usize, is_inbound: bool) -> Option<Way> {
        let nodes = &self.topology.nodes;
        let nics = self
            .topology
            .indices(Kind::Nic)
            .filter(|&nic| nodes[nic].host == nodes[memory].host && !nodes[nic].has("down"));
        let ways =
            nics.filter_map(|nic| if is_inbound { self.way(nic, memory) } else { self.way(memory, nic) });
        ways.min_by(|a, b| a.time(1e9).total_cmp(&b.time(1e9)))
    }

    fn stops(&mut self, end: usize) -> Vec<usize> {
        let topology = self.topology;
        let find = || {
            let near = topology.ranked(end, Kind::Memory).into_iter().map(|(memory, _)| memory);
            topology.host_memory(end).into_iter().chain(near.take(STOPS)).collect()
        };
        self.stops.entry(end).or_insert_with(find).clone()
    }

    fn through(&mut self, points: &[usize]) -> Option<Way> {
        Some(Way { legs: points.windows(2).map(|pair| self.leg(pair[0], pair[1])).collect::<Option<_>>()? })
    }

    fn leg(&mut self, from: usize, to: usize) -> Option<Leg> {
        let Topology { nodes, links, .. } = self.topology;
        let mut barred = self.blind_to(from);
        let mut route = self.route(from, to, barred.clone()).filter(|_| from != to)?;
        let is_nic = |node: &usize| nodes[*node].kind == Kind::Nic;
        let memories = [from, to].into_iter().filter(|end| !is_nic(end));
        if !route.nodes.iter().any(is_nic) {
            let reaches_both =
                |&node: &usize| memories.clone().all(|memory| nodes[node].can_reach(&nodes[memory]));
            route.nodes.iter().any(reaches_both).then_some(())?;
        } else if let Some(nic) = [from, to].into_iter().find(is_nic) {
            memories.clone().all(|memory| nodes[nic].can_reach(&nodes[memory])).then_some(())?;
        } else if route.nodes.iter().any(|node| self.blind_to(to).contains(node)) {
            barred.extend(self.blind_to(to));
            barred.sort_unstable();
            route = self.route(from, to, barred)?;
        }

        let link = |&(index, share): &(usize, f64)| {
            (index, share / links[index].bandwidth.value, links[index].latency.value)
        };
        let mut uses: Vec<_> = route.links.iter().map(link).collect();
        for (end, first) in [(from, links.len()), (to, links.len() + nodes.len())] {
            if is_nic(&end) {
                let port = assumed::speed(&nodes[end]).value;
                uses.push((first + end, 1.0 / port, 0.0));
                route.bandwidth = route.bandwidth.min(port);
            }
        }
        Some(Leg { route, uses })
    }

    /// The NICs of a memory's host that cannot carry its data.
    fn blind_to(&mut self, memory: usize) -> Vec<usize> {
        let (topology, node) = (self.topology, &self.topology.nodes[memory]);
        let is_blind = |nic: &crate::Node| nic.host == node.host && (nic.has("down") || !nic.can_reach(node));
        let find = || topology.indices(Kind::Nic).filter(|&nic| is_blind(&topology.nodes[nic])).collect();
        self.blind.entry(memory).or_insert_with(find).clone()
    }

    fn route(&mut self, from: usize, to: usize, barred: Vec<usize>) -> Option<Route> {
        let topology = self.topology;
        let search = self.searches.entry((from, barred));
        search.or_insert_with_key(|(_, barred)| Search::new(topology, from, barred.clone())).route(to)
    }
}
