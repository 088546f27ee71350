//! A graph as a picture: trees from left to right with a row for each leaf, and the fabrics as rails at the right.

mod canvas;
mod rails;

use std::collections::{BTreeMap, HashMap, HashSet};

use self::canvas::{Canvas, Stroke, width_of};
use super::layout::{Branch, Forest};
use super::text::summary;
use super::{Edge, LEGEND, facts, fill};
use crate::graph::Topology;
use crate::node::{Kind, LinkKind};
use crate::place::Plan;
use crate::units::show_time;

const MARGIN: f64 = 16.0;
const ROW: f64 = 46.0;
const HEIGHT: f64 = 38.0;
const RAIL: f64 = 26.0;
/// The most characters of a line in a box. Its tooltip has the rest.
const LONGEST: usize = 44;

/// What a plan adds to the picture.
#[derive(Default)]
struct Marks {
    /// The stages of each device.
    stages: BTreeMap<usize, Vec<String>>,
    /// The pairs of nodes that data passes between, with the lower first, and the kind of link that it takes.
    hops: HashSet<(usize, usize, LinkKind)>,
}

impl Marks {
    fn stroke(&self, edge: Edge<'_>) -> Stroke {
        let (a, b) = (edge.link.from, edge.link.to);
        Stroke {
            kind: edge.link.kind,
            source: edge.link.bandwidth.source,
            is_used: self.hops.contains(&(a.min(b), a.max(b), edge.link.kind)),
        }
    }
}

/// A box: its left and right sides, and the height of its middle.
#[derive(Clone, Copy)]
struct Spot {
    left: f64,
    right: f64,
    y: f64,
}

impl Topology {
    /// A picture of the graph, which needs no other program to lay it out.
    pub(super) fn to_svg(&self) -> String {
        draw(self, &summary(self), &Marks::default(), &self.notes)
    }
}

impl Plan {
    /// The picture of the topology that the plan was made for, with its stages and the links that it uses.
    pub(super) fn to_svg(&self, topology: &Topology) -> crate::Result<String> {
        let (mut marks, mut notes) = (Marks::default(), self.why.clone());
        for graph in &self.graphs {
            let prefix = if self.graphs.len() > 1 { format!("{}/", graph.name) } else { String::new() };
            for stage in &graph.stages {
                for device in &stage.devices {
                    marks
                        .stages
                        .entry(topology.index(device)?)
                        .or_default()
                        .push(format!("{prefix}{}", stage.name));
                }
            }
            for hop in graph
                .lanes
                .iter()
                .flat_map(|lane| &lane.transfers)
                .flat_map(|transfer| transfer.route.windows(2))
            {
                let (a, b) = (topology.index(&hop[0])?, topology.index(&hop[1])?);
                let between = topology.links_from(a).filter(|link| link.to == b);
                let widest = between.max_by(|x, y| x.bandwidth.value.total_cmp(&y.bandwidth.value));
                marks.hops.extend(widest.map(|link| (a.min(b), a.max(b), link.kind)));
            }
            notes.push(format!("{}: {}", graph.name, graph.why));
        }
        Ok(draw(topology, &format!("Predicted time: {}", show_time(self.time)), &marks, &notes))
    }
}

fn draw(topology: &Topology, title: &str, marks: &Marks, notes: &[String]) -> String {
    let (forest, nodes, mut canvas) = (Forest::of(topology), &topology.nodes, Canvas::default());
    canvas.text(MARGIN, 26.0, "title", title);
    let is_between_cpus =
        |edge: &Edge| [edge.link.from, edge.link.to].iter().all(|&end| nodes[end].kind == Kind::Cpu);
    let (left, right): (Vec<_>, Vec<_>) = forest.others.iter().copied().partition(is_between_cpus);
    let (left, right) = (rails::of(topology, &left, false), rails::of(topology, &right, true));

    let lines = |node: usize| {
        let stages = marks.stages.get(&node).map(|stages| stages.join(", "));
        let shown =
            facts(&nodes[node]).into_iter().take(if nodes[node].kind == Kind::Bridge { 0 } else { 2 });
        let [head, rest] =
            [nodes[node].id.clone(), shown.collect::<Vec<_>>().join(", ")].map(|line| shortened(&line));
        (head, stages.as_deref().map(shortened), rest)
    };
    let width = |node: usize| {
        let (head, stages, rest) = lines(node);
        let first = 1.25 * (width_of(&head) + stages.map_or(0.0, |stages| width_of(&stages) + 12.0));
        first.max(width_of(&rest)) + 16.0
    };
    let label = |branch: &Branch| branch.stem.map(|edge| edge.label(edge.other_end(branch.node)));

    // Leaves line up in the column after the last bridge, with a GPU's memory beyond.
    let mut is_inner = vec![false; nodes.len()];
    let parent = |branch: &Branch| branch.stem.map(|edge| edge.other_end(branch.node));
    forest.branches.iter().filter_map(parent).for_each(|node| is_inner[node] = nodes[node].kind != Kind::Gpu);
    let leaves = forest
        .branches
        .iter()
        .filter(|branch| is_inner[branch.node])
        .map(|branch| branch.depth + 1)
        .max()
        .unwrap_or(0);
    let column = |branch: &Branch| match parent(branch) {
        Some(parent) if nodes[parent].kind == Kind::Gpu => leaves + 1,
        _ if is_inner[branch.node] || nodes[branch.node].kind == Kind::Cpu => branch.depth,
        _ => leaves,
    };
    // The room for each column's labels, and for its boxes.
    let mut columns = vec![(0.0f64, 0.0f64); leaves + 2];
    for branch in &forest.branches {
        let (gap, widest) = &mut columns[column(branch)];
        (*gap, *widest) = (
            gap.max(label(branch).map_or(0.0, |label| width_of(&label) + 34.0)),
            widest.max(width(branch.node)),
        );
    }
    let mut edge = MARGIN + RAIL * left.len().min(rails::MOST) as f64;
    let sides: Vec<_> = columns
        .iter()
        .map(|(gap, widest)| {
            (edge + gap, {
                edge += gap + widest;
                edge
            })
        })
        .collect();

    let on_rails: HashSet<_> = right.iter().flat_map(rails::Rail::nodes).collect();
    // A node shares its row with its first child, so that each link is straight or has one corner.
    let (mut spots, mut y, mut depth) = (HashMap::<usize, Spot>::new(), 20.0, usize::MAX);
    for branch in &forest.branches {
        // A CPU with NVLink needs a clear way to the rails.
        let has_own_row = parent(branch)
            .is_some_and(|parent| nodes[parent].kind != Kind::Gpu && on_rails.contains(&parent));
        let is_first = branch.depth > std::mem::replace(&mut depth, branch.depth);
        y += if is_first && !has_own_row { 0.0 } else { ROW } + if branch.depth == 0 { 10.0 } else { 0.0 };
        let (left, right) = sides[column(branch)];
        let spot = *spots.entry(branch.node).or_insert(Spot { left, right, y });
        if let Some(((edge, from), label)) = branch.stem.zip(parent(branch)).zip(label(branch)) {
            let from = spots[&from];
            let drop = if has_own_row {
                [(from.right - 12.0, from.y + HEIGHT / 2.0), (from.right - 12.0, y)]
            } else {
                [(from.right + 12.0, from.y), (from.right + 12.0, y)]
            };
            let start = if has_own_row { drop[0] } else { (from.right, from.y) };
            canvas.line(&[start, drop[0], drop[1], (spot.left, y)], marks.stroke(edge));
            canvas.text(spot.left - 6.0, y - 5.0, "rate", &label);
        }
        let (node, (head, stages, rest)) = (&nodes[branch.node], lines(branch.node));
        let tooltip: Vec<_> = [node.id.clone()]
            .into_iter()
            .chain(marks.stages.get(&branch.node).map(|all| all.join(", ")))
            .chain(facts(node))
            .collect();
        canvas.node(spot, fill(node.kind), stages.is_some(), &tooltip.join("; "));
        canvas.text(spot.left + 8.0, if rest.is_empty() { y + 4.0 } else { y - 3.0 }, "id", &head);
        canvas.text(spot.left + 8.0, y + 12.0, "fact", &rest);
        stages.iter().for_each(|stages| canvas.text(spot.right - 8.0, y - 3.0, "stage", stages));
    }

    // A GPU's links leave from beyond its memory.
    let mut exits = spots.clone();
    for branch in forest.branches.iter().filter(|branch| column(branch) > leaves) {
        parent(branch)
            .and_then(|gpu| exits.get_mut(&gpu))
            .into_iter()
            .filter(|gpu| gpu.y == spots[&branch.node].y)
            .for_each(|gpu| gpu.right = edge);
    }
    let mut notes = notes.to_vec();
    let hidden = rails::draw(&mut canvas, &left, &spots, sides[0].0, -1.0, marks)
        + rails::draw(&mut canvas, &right, &exits, edge, 1.0, marks);
    notes.extend((hidden > 0).then(|| {
        format!("{hidden} more groups of links are not drawn. The text and JSON formats have them all.")
    }));
    let colours =
        [LinkKind::Nvlink, LinkKind::Network].map(|kind| topology.links.iter().any(|link| link.kind == kind));
    let legend = [
        (true, LEGEND),
        (true, "Dashed links are assumed."),
        (colours[0], "Green is NVLink, to the GPU or CPU of each row."),
        (colours[1], "Orange is the network."),
        (!marks.stages.is_empty(), "The plan's data takes the red links."),
    ];
    let legend: Vec<_> = legend.into_iter().filter_map(|(is_shown, text)| is_shown.then_some(text)).collect();
    let bottom = canvas.bottom();
    for (line, note) in [legend.join(" ")].iter().chain(&notes).enumerate() {
        canvas.text(MARGIN, bottom + 26.0 + 16.0 * line as f64, "fact", note);
    }
    canvas.finish()
}

fn shortened(text: &str) -> String {
    if text.chars().count() <= LONGEST {
        text.into()
    } else {
        text.chars().take(LONGEST - 1).chain(['…']).collect()
    }
}
