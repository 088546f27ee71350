//! A plan as a report.

use std::fmt;

use super::plain;
use crate::place::{Buffer, GraphPlan, Plan, Transfer};
use crate::units::{show, show_bytes, show_time};

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = vec![format!("Predicted time: {}", show_time(self.time))];
        lines.extend(self.why.iter().cloned());
        self.graphs.iter().for_each(|graph| describe(graph, &mut lines));
        lines.iter().try_for_each(|line| writeln!(f, "{}", plain(line)))
    }
}

fn describe(graph: &GraphPlan, lines: &mut Vec<String>) {
    lines.extend([String::new(), format!("{}: {}. {}", graph.name, show_time(graph.time), graph.why)]);
    for stage in &graph.stages {
        lines.push(format!("  {} on {}. {}", stage.name, stage.devices.join(", "), stage.why));
    }
    for (position, flow) in graph.flows.iter().enumerate() {
        let each = if flow.per_chunk { " for each chunk" } else { "" };
        lines.push(format!("  {} -> {}, {}{each}", flow.from, flow.to, show_bytes(flow.bytes)));
        for lane in &graph.lanes {
            let which = format!("chunks {}-{}: ", lane.chunks.start, lane.chunks.end - 1);
            lines.push(format!(
                "    {}{}",
                if graph.lanes.len() > 1 { &which } else { "" },
                travel(&lane.transfers[position])
            ));
        }
    }
}

fn travel(transfer: &Transfer) -> String {
    let buffer = |Buffer { memory, bytes, slots, .. }: &Buffer| {
        format!("{slots} x {} in {memory}", show_bytes(*bytes))
    };
    let buffers: Vec<_> =
        transfer.source.iter().chain(&transfer.stops).chain(&transfer.target).map(buffer).collect();
    let route =
        transfer.bandwidth.map(|rate| format!("{} at {}", transfer.route.join(" > "), show(rate, "B/s")));
    let parts = [route.unwrap_or("in place".into())]
        .into_iter()
        .chain((!buffers.is_empty()).then(|| buffers.join(", ")));
    parts.collect::<Vec<_>>().join("; ")
}
