//! A graph as an outline.

use std::collections::BTreeMap;
use std::fmt;

use super::layout::Forest;
use super::{LEGEND, facts, plain};
use crate::graph::Topology;
use crate::node::Kind;

/// Deeper nodes are indented no further, so that the text grows only with the size of the graph.
const MAX_INDENT: usize = 32;

/// An outline of each CPU's tree, and then the other links.
impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", plain(&summary(self)))?;
        let (forest, id) = (Forest::of(self), |node: usize| plain(&self.nodes[node].id));
        let switches = self.indices(Kind::Switch).map(|node| (node, 0, None));
        for (node, depth, stem) in
            forest.branches.iter().map(|branch| (branch.node, branch.depth, branch.stem)).chain(switches)
        {
            let gap = if depth == 0 && self.nodes[node].kind != Kind::Switch { "\n" } else { "" };
            let stem = stem.map(|edge| format!(" [{} {}]", edge.link.kind, edge.label(edge.other_end(node))));
            let line = format!(
                "{}{}  {}",
                id(node),
                stem.unwrap_or_default(),
                plain(&facts(&self.nodes[node]).join(", "))
            );
            writeln!(f, "{gap}{}{}", "  ".repeat(depth.min(MAX_INDENT)), line.trim_end())?;
        }

        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for edge in &forest.others {
            groups
                .entry((edge.link.from, edge.link.kind, edge.label(edge.link.from)))
                .or_default()
                .push(id(edge.link.to));
        }
        if !groups.is_empty() {
            writeln!(f, "\nOther links")?;
        }
        for ((from, kind, label), ends) in groups {
            writeln!(f, "  {} [{kind} {label}]  {}", id(from), ends.join(" "))?;
        }
        writeln!(f, "\n{LEGEND}")?;
        self.notes.iter().try_for_each(|note| writeln!(f, "{}", plain(note)))
    }
}

/// The hosts, and how many devices they have.
pub(super) fn summary(topology: &Topology) -> String {
    let kinds = [
        (Kind::Cpu, "CPU", "CPUs"),
        (Kind::Gpu, "GPU", "GPUs"),
        (Kind::Nic, "NIC", "NICs"),
        (Kind::Memory, "memory", "memories"),
    ];
    let counts = kinds.map(|(kind, one, many)| match topology.all(kind).count() {
        1 => format!("1 {one}"),
        count => format!("{count} {many}"),
    });
    let hosts: std::collections::BTreeSet<_> =
        topology.nodes.iter().filter_map(|node| node.host.as_deref()).collect();
    match (hosts.first(), hosts.len()) {
        (Some(host), 1) => format!("{host}: {}", counts.join(", ")),
        (Some(_), count) => format!("{count} hosts: {}", counts.join(", ")),
        (None, _) => counts.join(", "),
    }
}
