//! A placement problem, and a choice of devices for it.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use super::compute::{ComputeGraph, Stage};
use super::shape::{End, MAX_FLOWS, MAX_STAGES, Shape};
use super::ways::{Finder, Way};
use crate::assumed;
use crate::error::{Error, Result};
use crate::graph::Topology;
use crate::node::Kind;
use crate::units::{show, show_bytes};

const MAX_DEVICES: usize = 512;

/// A CPU or a GPU.
pub(super) struct Device {
    pub node: usize,
    pub is_gpu: bool,
    pub speed: f64,
    /// The node that its stages keep their data in.
    pub memory: usize,
}

/// The devices of each stage, with the graphs' stages end to end, and how finely each graph is cut if it is cut.
#[derive(Clone, PartialEq)]
pub(super) struct Choice {
    /// Each in order.
    pub devices: Vec<Rc<[usize]>>,
    /// A graph has 2 to this power chunks for each device of its widest stage.
    pub levels: Vec<u32>,
}

/// A run of a graph's chunks that all take the same devices.
pub(super) struct Lane<'a> {
    pub graph: usize,
    pub chunks: Range<usize>,
    /// How many chunks the graph has.
    pub of: usize,
    /// By stage.
    pub devices: &'a [usize],
}

/// A place outside the graphs.
#[derive(Clone, Copy, PartialEq)]
enum Outside {
    Host,
    Network,
    Node(usize),
}

pub(super) struct Model<'a> {
    pub topology: &'a Topology,
    pub graphs: Vec<Shape<'a>>,
    /// Where each graph's stages are among all.
    pub spans: Vec<Range<usize>>,
    pub stages: Vec<&'a Stage>,
    pub devices: Vec<Device>,
    /// The devices that each stage may run on, in order.
    pub eligible: Vec<Vec<usize>>,
    outside: Vec<Outside>,
    /// For each graph and flow, the position of its end outside.
    outer_ends: Vec<Vec<usize>>,
    finder: RefCell<Finder<'a>>,
    /// For each device: its ways to each device, to each place outside, and from each.
    ways: Vec<Vec<OnceCell<Option<Way>>>>,
}

impl<'a> Model<'a> {
    pub fn new(topology: &'a Topology, graphs: &'a [ComputeGraph]) -> Result<Self> {
        if graphs.is_empty() {
            return Err(Error::invalid("there is no graph to place"));
        } else if graphs.iter().map(|graph| graph.stages.len()).sum::<usize>() > MAX_STAGES {
            return Err(Error::limit(MAX_STAGES, "stages"));
        } else if graphs.iter().map(|graph| graph.flows.len()).sum::<usize>() > MAX_FLOWS {
            return Err(Error::limit(MAX_FLOWS, "flows"));
        }
        let graphs = graphs
            .iter()
            .map(|graph| Shape::of(graph).map_err(|(_, error)| error))
            .collect::<Result<Vec<_>>>()?;
        let (devices, mut stages, mut spans) = (devices(topology)?, Vec::new(), Vec::new());
        let (mut outside, mut outer_ends) = (Vec::new(), Vec::new());
        for graph in &graphs {
            spans.push(stages.len()..stages.len() + graph.stages.len());
            stages.extend(graph.stages.iter().copied());
            let mut position = |ends: &[End; 2]| {
                let ([End::Outside(name), _] | [_, End::Outside(name)]) = ends else { return Ok(0) };
                let place = resolve(topology, name)?;
                outside.extend((!outside.contains(&place)).then_some(place));
                Ok(outside.iter().take_while(|&&known| known != place).count())
            };
            outer_ends.push(graph.ends.iter().map(&mut position).collect::<Result<_>>()?);
        }
        let eligible =
            stages.iter().map(|stage| eligible(topology, &devices, stage)).collect::<Result<Vec<_>>>()?;
        check_total_memory(topology, &devices, &stages, &eligible)?;
        let row = || std::iter::repeat_with(OnceCell::new).take(devices.len() + 2 * outside.len()).collect();
        let (ways, finder) = (devices.iter().map(|_| row()).collect(), RefCell::new(Finder::new(topology)));
        Ok(Self { topology, graphs, spans, stages, devices, eligible, outside, outer_ends, finder, ways })
    }

    pub fn id(&self, device: usize) -> &'a str {
        &self.topology.nodes[self.devices[device].node].id
    }

    /// How a flow's data travels in a lane, if it can.
    pub fn way(&self, lane: &Lane<'_>, flow: usize) -> Option<&Way> {
        let (count, outer) = (self.devices.len(), self.outer_ends[lane.graph][flow]);
        let (device, column) = match self.graphs[lane.graph].ends[flow] {
            [End::Stage(from), End::Stage(to)] => (lane.devices[from], lane.devices[to]),
            [End::Stage(from), _] => (lane.devices[from], count + 2 * outer),
            [_, End::Stage(to)] => (lane.devices[to], count + 2 * outer + 1),
            _ => return None,
        };
        self.ways[device][column].get_or_init(|| self.find_way(device, column)).as_ref()
    }

    #[cold]
    fn find_way(&self, device: usize, column: usize) -> Option<Way> {
        let (Device { node, memory, .. }, mut finder) = (&self.devices[device], self.finder.borrow_mut());
        let Some(outer) = column.checked_sub(self.devices.len()) else {
            return finder.way(*memory, self.devices[column].memory);
        };
        let is_inbound = outer % 2 == 1;
        let other = match self.outside[outer / 2] {
            Outside::Network => return finder.network(*memory, is_inbound),
            Outside::Host => self.topology.host_memory(*node)?,
            Outside::Node(other) => other,
        };
        if is_inbound { finder.way(other, *memory) } else { finder.way(*memory, other) }
    }

    /// The chunks that a graph has if it is cut.
    pub fn chunks(&self, choice: &Choice, graph: usize) -> usize {
        let widest = choice.devices[self.spans[graph].clone()].iter().map(|devices| devices.len()).max();
        (widest.unwrap_or(1) << choice.levels[graph]).max(2).min(self.graphs[graph].most_chunks)
    }

    /// Whether a graph has two GPUs or two CPUs to keep busy at once.
    pub fn is_spread(&self, choice: &Choice, graph: usize) -> bool {
        let mut first = [None; 2];
        let mut used = choice.devices[self.spans[graph].clone()].iter();
        used.any(|devices| {
            devices.len() > 1
                || *first[usize::from(self.devices[devices[0]].is_gpu)].get_or_insert(devices[0])
                    != devices[0]
        })
    }

    /// Deals a graph's chunks to each stage's devices in proportion to their speeds, and visits the lanes in order.
    pub fn lanes(&self, choice: &Choice, graph: usize, of: usize, mut visit: impl FnMut(&Lane<'_>)) {
        let sets = &choice.devices[self.spans[graph].clone()];
        let mut devices: Vec<_> = sets.iter().map(|set| set[0]).collect();
        // At which chunk which stage moves on to which device.
        let mut changes = Vec::new();
        for (stage, set) in sets.iter().enumerate().filter(|(_, set)| set.len() > 1) {
            let (total, mut so_far) =
                (set.iter().map(|&device| self.devices[device].speed).sum::<f64>(), 0.0);
            for pair in set.windows(2) {
                so_far += self.devices[pair[0]].speed;
                changes.push(((so_far / total * of as f64 + 0.5) as usize, stage, pair[1]));
            }
        }
        changes.sort_by_key(|&(chunk, ..)| chunk);
        let mut start = 0;
        for (chunk, stage, device) in changes.into_iter().chain([(of, 0, 0)]) {
            if chunk > start {
                visit(&Lane {
                    graph,
                    chunks: std::mem::replace(&mut start, chunk)..chunk,
                    of,
                    devices: &devices,
                });
            }
            devices[stage] = device;
        }
    }
}

fn devices(topology: &Topology) -> Result<Vec<Device>> {
    let nodes = &topology.nodes;
    let all: Vec<_> = topology.indices(Kind::Gpu).chain(topology.indices(Kind::Cpu)).collect();
    if all.len() > MAX_DEVICES {
        return Err(Error::limit(MAX_DEVICES, "CPUs and GPUs to place stages on"));
    }
    let has_cores = topology.all(Kind::Cpu).any(|cpu| !cpu.cores.is_empty());
    let device = |node: usize| {
        let is_gpu = nodes[node].kind == Kind::Gpu;
        let own = topology.neighbours(node, Kind::Memory).find(|_| is_gpu);
        let is_usable = !nodes[node].has("down") && (is_gpu || !has_cores || !nodes[node].cores.is_empty());
        let memory = own.or_else(|| topology.host_memory(node)).filter(|_| is_usable)?;
        Some(Device { node, is_gpu, speed: assumed::speed(&nodes[node]).value, memory })
    };
    let devices: Vec<_> = all.into_iter().filter_map(device).collect();
    if devices.is_empty() {
        Err(Error::impossible("the topology has no CPU or GPU with a memory"))
    } else {
        Ok(devices)
    }
}

fn resolve(topology: &Topology, name: &str) -> Result<Outside> {
    match (name, topology.index(name)) {
        ("host", _) => Ok(Outside::Host),
        ("network", _) => Ok(Outside::Network),
        (_, Ok(node)) if matches!(topology.nodes[node].kind, Kind::Memory | Kind::Nic) => {
            Ok(Outside::Node(node))
        }
        _ => Err(Error::invalid(format_args!(
            "a flow names @{name}, which is not @host, @network, a memory or a NIC"
        ))),
    }
}

/// The devices that meet a stage's own constraints, or the first of those that leaves none.
fn eligible(topology: &Topology, devices: &[Device], stage: &Stage) -> Result<Vec<usize>> {
    let mut left: Vec<_> = (0..devices.len()).collect();
    let mut keep = |test: &dyn Fn(&Device) -> bool, constraint: String| {
        let before = std::mem::take(&mut left);
        left.extend(before.iter().filter(|&&device| test(&devices[device])));
        if !left.is_empty() {
            return Ok(());
        }
        let mut ids: Vec<_> =
            before.iter().take(8).map(|&device| &*topology.nodes[devices[device].node].id).collect();
        ids.extend((before.len() > 8).then_some("the others"));
        Err(Error::impossible(format_args!(
            "the stage {:?} {constraint}, which rules out {}",
            stage.name,
            ids.join(", ")
        )))
    };
    let node = |device: &Device| &topology.nodes[device.node];
    if !stage.on.is_empty() {
        let unknown = |error| {
            Error::invalid(format_args!("the stage {:?} is to run on a device, but {error}", stage.name))
        };
        stage.on.iter().try_for_each(|id| topology.index(id).map(drop)).map_err(unknown)?;
        keep(&|device| stage.on.contains(&node(device).id), format!("must be on one of {:?}", stage.on))?;
    }
    for feature in &stage.requires {
        keep(&|device| node(device).has(feature), format!("requires the feature {feature:?}"))?;
    }
    let fits = |device: &Device| topology.nodes[device.memory].room().is_none_or(|room| room >= stage.memory);
    keep(&fits, format!("needs {} of memory", show_bytes(stage.memory)))?;
    keep(
        &|device| stage.predicates.iter().all(|test| test(topology, node(device))),
        "has a predicate".into(),
    )?;
    Ok(left)
}

/// Fails if the stages that are confined to several memories keep more than those have together. The search would blame
/// just one of them.
fn check_total_memory(
    topology: &Topology,
    devices: &[Device],
    stages: &[&Stage],
    eligible: &[Vec<usize>],
) -> Result<()> {
    let mut needs = BTreeMap::<BTreeSet<usize>, f64>::new();
    for (stage, eligible) in stages.iter().zip(eligible).filter(|(stage, _)| stage.memory > 0) {
        let memories = eligible.iter().map(|&device| devices[device].memory).collect();
        *needs.entry(memories).or_default() += stage.memory as f64;
    }
    for memories in needs.keys().filter(|memories| memories.len() > 1) {
        let nodes = memories.iter().map(|&memory| &topology.nodes[memory]);
        let room = nodes.clone().map(|node| node.room().map_or(f64::INFINITY, |room| room as f64)).sum();
        let need = needs.iter().filter(|(own, _)| own.is_subset(memories)).map(|(_, bytes)| bytes).sum();
        let [room, need]: [f64; 2] = [room, need];
        if need > room {
            let mut ids: Vec<_> = nodes.take(4).map(|node| node.id.clone()).collect();
            ids.extend((memories.len() > 4).then(|| format!("{} more", memories.len() - 4)));
            return Err(Error::impossible(format_args!(
                "the stages need {} of memory in {}, which have {} together",
                show(need, "B"),
                ids.join(", "),
                show(room, "B")
            )));
        }
    }
    Ok(())
}
