//! Shows graphs and plans: as text, in Graphviz's language, and as pictures.

mod dot;
mod format;
mod layout;
mod report;
mod svg;
mod text;

use crate::graph::Topology;
use crate::node::{Figure, Kind, Link, Node, Source};
use crate::units::{show, show_bytes, show_ranges};

/// Text from a file, without the characters that would break a line, steer a terminal or be illegal in XML.
fn plain(text: &str) -> String {
    text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}

/// Marks a figure's text with its source, as [`LEGEND`] explains.
fn marked(text: String, source: Source) -> String {
    match source {
        Source::Reported => text,
        Source::Measured => text + "*",
        Source::Assumed => format!("~{text}"),
    }
}

const LEGEND: &str = "Figures are reported, ~assumed or measured*.";

fn rate(figure: Figure, unit: &str) -> String {
    marked(show(figure.value, unit), figure.source)
}

/// A few words each about a node.
fn facts(node: &Node) -> Vec<String> {
    let mut facts = Vec::from_iter(node.model.clone());
    facts.extend(node.memory.map(|kind| kind.to_string()));
    facts.extend(node.capacity.map(|bytes| marked(show_bytes(bytes.value), bytes.source)));
    facts.extend(node.free.map(|bytes| format!("{} free", show_bytes(bytes))));
    if node.kind == Kind::Cpu {
        let threads =
            if node.cores.is_empty() { "none allowed".into() } else { show_ranges(node.cores.concat()) };
        facts.push(format!("{} cores ({threads})", node.cores.len()));
    }
    facts.extend((!node.names.is_empty()).then(|| node.names.join(" ")));
    facts.extend(node.speed.map(|speed| rate(speed, if node.kind == Kind::Nic { "B/s" } else { "FLOP/s" })));
    facts.extend((!node.features.is_empty()).then(|| node.features.join(" ")));
    facts.extend(node.pci.clone());
    facts
}

/// A link, with its reverse if there is one.
#[derive(Clone, Copy)]
struct Edge<'a> {
    link: &'a Link,
    back: Option<&'a Link>,
}

impl Edge<'_> {
    /// Its bandwidth, or both if they differ, with that which leaves `from` first.
    fn label(self, from: usize) -> String {
        let [there, back] =
            [Some(self.link), self.back].map(|link| link.map(|link| rate(link.bandwidth, "B/s")));
        let there = there.unwrap_or_default();
        match back {
            Some(back) if back == there => there,
            Some(back) if from == self.link.from => format!("{there}, back {back}"),
            Some(back) => format!("{back}, back {there}"),
            None => format!("{there} {}", if from == self.link.from { "one way" } else { "back only" }),
        }
    }

    fn other_end(self, node: usize) -> usize {
        self.link.from + self.link.to - node
    }
}

fn edges(topology: &Topology) -> Vec<Edge<'_>> {
    let (mut edges, mut unpaired) = (Vec::<Edge>::new(), std::collections::HashMap::new());
    for link in &topology.links {
        match unpaired.remove(&(link.to, link.from, link.kind)) {
            Some(edge) => edges[edge as usize].back = Some(link),
            None => {
                unpaired.insert((link.from, link.to, link.kind), edges.len() as u32);
                edges.push(Edge { link, back: None });
            }
        }
    }
    edges
}

fn fill(kind: Kind) -> &'static str {
    match kind {
        Kind::Cpu => "#dbe9f6",
        Kind::Gpu => "#d9f0d3",
        Kind::Nic => "#fde4c8",
        Kind::Memory => "#fbf5cf",
        Kind::Bridge => "#eeeeee",
        Kind::Switch => "#e7dcf2",
    }
}
