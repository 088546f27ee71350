//! The links that are in no tree. A rail is an upright line that joins the members of a switch, of a full mesh, or of a
//! single link.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::canvas::{Canvas, Stroke, width_of};
use super::{Marks, RAIL, Spot};
use crate::draw::Edge;
use crate::graph::Topology;
use crate::node::Kind;

/// The most rails on one side. More could not be followed.
pub(super) const MOST: usize = 64;

#[derive(Default)]
pub(super) struct Rail<'a> {
    label: String,
    /// The switches that it stands for, which have the same members.
    switches: Vec<usize>,
    /// Each member, with its edges.
    members: BTreeMap<usize, Vec<Edge<'a>>>,
}

impl Rail<'_> {
    pub fn nodes(&self) -> impl Iterator<Item = usize> {
        self.members.keys().copied()
    }
}

pub(super) fn of<'a>(topology: &Topology, edges: &[Edge<'a>], with_switches: bool) -> Vec<Rail<'a>> {
    let is_switch = |node: usize| topology.nodes[node].kind == Kind::Switch;
    let mut touching = BTreeMap::<usize, Vec<Edge>>::new();
    let mut direct = BTreeMap::<_, Vec<Edge>>::new();
    touching
        .extend(topology.indices(Kind::Switch).filter(|_| with_switches).map(|switch| (switch, Vec::new())));
    for &edge in edges {
        let ends = [edge.link.from, edge.link.to];
        ends.iter()
            .filter(|&&end| is_switch(end))
            .for_each(|&end| touching.entry(end).or_default().push(edge));
        if !ends.into_iter().any(is_switch) {
            direct.entry((edge.link.kind, edge.label(edge.link.from))).or_default().push(edge);
        }
    }

    let mut boards = BTreeMap::<BTreeSet<usize>, Rail>::new();
    for (&switch, edges) in &touching {
        let members = edges.iter().map(|edge| edge.other_end(switch)).filter(|&end| !is_switch(end));
        let rail = boards.entry(members.collect()).or_default();
        rail.switches.push(switch);
        edges.iter().for_each(|&edge| rail.members.entry(edge.other_end(switch)).or_default().push(edge));
    }
    let mut rails: Vec<_> = boards.into_values().collect();
    for rail in &mut rails {
        let name = |position: usize| &topology.nodes[rail.switches[position]].id;
        rail.label = match rail.switches.len() {
            1 => name(0).clone(),
            count => format!("{count} switches, {} to {}", name(0), name(count - 1)),
        };
    }
    let meshes = direct.into_iter().flat_map(|((_, label), edges)| meshes(&label, &edges));
    meshes.chain(rails).collect()
}

/// A rail for each set of nodes that equal edges join all to all, and one for each other edge.
fn meshes<'a>(label: &str, edges: &[Edge<'a>]) -> Vec<Rail<'a>> {
    let mut near = BTreeMap::<usize, BTreeSet<usize>>::new();
    for (a, b) in
        edges.iter().flat_map(|edge| [(edge.link.from, edge.link.to), (edge.link.to, edge.link.from)])
    {
        near.entry(a).or_insert_with(|| BTreeSet::from([a])).insert(b);
    }
    let mut alike = HashMap::<&BTreeSet<usize>, usize>::new();
    near.values().for_each(|set| *alike.entry(set).or_default() += 1);
    let mesh_of: HashMap<_, _> = near
        .iter()
        .filter(|(_, set)| set.len() > 2 && alike[set] == set.len())
        .map(|(&node, set)| (node, set.first()))
        .collect();
    let mut rails = BTreeMap::<_, Rail>::new();
    for (position, &edge) in edges.iter().enumerate() {
        let mesh = mesh_of.get(&edge.link.from);
        let rail = rails.entry(mesh.ok_or(position)).or_default();
        rail.label = if mesh.is_some() { format!("all to all, {label}") } else { label.into() };
        [edge.link.from, edge.link.to]
            .into_iter()
            .for_each(|end| rail.members.entry(end).or_default().push(edge));
    }
    rails.into_values().collect()
}

/// Draws rails outwards from `edge`, to the right if `direction` is 1. Gives how many it has left out.
pub(super) fn draw(
    canvas: &mut Canvas,
    rails: &[Rail<'_>],
    spots: &HashMap<usize, Spot>,
    edge: f64,
    direction: f64,
    marks: &Marks,
) -> usize {
    // The last rails are the switches, which say the most.
    let shown = &rails[rails.len().saturating_sub(MOST)..];
    let rate = |rail: &Rail, member: usize, edges: &[Edge]| match (rail.switches.len(), edges.len()) {
        (0, _) => String::new(),
        (_, 1) => edges[0].label(member),
        (_, count) => format!("{count} × {}", edges[0].label(member)),
    };
    let stroke = |edges: &[Edge]| Stroke {
        is_used: edges.iter().any(|&edge| marks.stroke(edge).is_used),
        ..marks.stroke(edges[0])
    };

    // Rails whose spans do not overlap share a lane. Each has how far out it is, and how far down it is taken.
    let (mut lanes, mut ends) = (Vec::<(f64, Vec<(f64, f64)>)>::new(), Vec::new());
    for rail in shown {
        let members: Vec<_> = rail
            .members
            .iter()
            .filter_map(|(&node, edges)| Some((*spots.get(&node)?, rate(rail, node, edges), stroke(edges))))
            .collect();
        let (top, bottom) = members
            .iter()
            .fold((f64::MAX, 60.0f64), |(top, bottom), (spot, ..)| (top.min(spot.y), bottom.max(spot.y)));
        let (top, half) = (top.min(bottom), width_of(&rail.label) / 2.0);
        let middle = ((top + bottom) / 2.0).max(40.0 + half);
        let span = (top.min(middle - half) - 6.0, bottom.max(middle + half) + 6.0);
        let room = RAIL + members.iter().map(|(_, rate, _)| width_of(rate)).fold(0.0, f64::max);
        let is_free = |(width, taken): &(f64, Vec<(f64, f64)>)| {
            *width == room && taken.iter().all(|other| other.1 < span.0 || span.1 < other.0)
        };
        let lane = lanes.iter().position(is_free).unwrap_or(lanes.len());
        lanes.extend((lane == lanes.len()).then_some((room, Vec::new())));
        lanes[lane].1.push(span);
        let x = edge + direction * (lanes[..=lane].iter().map(|(width, _)| width).sum::<f64>() - 8.0);

        for (spot, rate, stroke) in &members {
            canvas.line(
                &[(if direction > 0.0 { spot.right } else { spot.left }, spot.y), (x, spot.y)],
                *stroke,
            );
            canvas.joint(x, spot.y, *stroke);
            canvas.text(x - 8.0, spot.y - 5.0, "rate", rate);
        }
        let used = members.iter().filter(|(.., stroke)| stroke.is_used);
        for part in [members.iter().collect::<Vec<_>>(), used.collect()] {
            let (Some(low), Some(high)) = (
                part.iter().map(|member| member.0.y).reduce(f64::min),
                part.iter().map(|member| member.0.y).reduce(f64::max),
            ) else {
                continue;
            };
            canvas.line(
                &[(x, low), (x, high)],
                Stroke { is_used: part.iter().all(|(.., stroke)| stroke.is_used), ..part[0].2 },
            );
        }
        canvas.upright(if direction > 0.0 { x + 14.0 } else { x - 6.0 }, middle, &rail.label);
        ends.push((x, top, bottom));
    }

    // The links between two groups of switches go from the end of one rail to the start of the other.
    for (upper, lower) in
        (0..shown.len()).flat_map(|upper| (upper + 1..shown.len()).map(move |lower| (upper, lower)))
    {
        let trunks: Vec<_> = shown[lower]
            .switches
            .iter()
            .filter_map(|switch| shown[upper].members.get(switch))
            .flatten()
            .copied()
            .collect();
        if let Some(&first) = trunks.first() {
            let (from, to) = ((ends[upper].0, ends[upper].2), (ends[lower].0, ends[lower].1));
            let (x, label) =
                (from.0.max(to.0) + 24.0, format!("{} × {}", trunks.len(), first.label(first.link.from)));
            canvas.line(&[from, (x, from.1), (x, to.1), to], stroke(&trunks));
            canvas.text(x + 6.0, (from.1 + to.1) / 2.0 + 4.0, "fact", &label);
        }
    }
    rails.len() - shown.len()
}
