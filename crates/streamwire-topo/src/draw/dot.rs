//! A graph in Graphviz's language.

use std::fmt::Write;

use super::{LEGEND, edges, facts, fill, plain};
use crate::graph::Topology;
use crate::node::Source;

impl Topology {
    /// The graph for Graphviz. A link and its reverse are one edge, which is dashed if its bandwidth is assumed.
    pub(super) fn to_dot(&self) -> String {
        let mut dot = format!(
            "digraph topology {{\n  rankdir=LR;\n  label=\"{LEGEND}\";\n  node [shape=box, style=filled];\n"
        );
        for (index, node) in self.nodes.iter().enumerate() {
            let lines: Vec<_> =
                [node.id.clone()].iter().chain(&facts(node)).map(|line| escaped(line)).collect();
            let _ = writeln!(
                dot,
                "  n{index} [label=\"{}\", fillcolor=\"{}\"];",
                lines.join("\\n"),
                fill(node.kind)
            );
        }
        for edge in edges(self) {
            let (from, to) = (edge.link.from, edge.link.to);
            let direction = if edge.back.is_some() { "none" } else { "forward" };
            let style = if edge.link.bandwidth.source == Source::Assumed { "dashed" } else { "solid" };
            let _ = writeln!(
                dot,
                "  n{from} -> n{to} [label=\"{}\", dir={direction}, style={style}];",
                edge.label(from)
            );
        }
        dot + "}\n"
    }
}

/// Graphviz expands entities and backslashes in labels.
fn escaped(text: &str) -> String {
    plain(text).replace('&', "&amp;").replace('\\', "\\\\").replace('"', "\\\"")
}
