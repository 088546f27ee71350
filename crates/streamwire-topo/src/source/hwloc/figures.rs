//! hwloc's matrices and memory attributes, which give links their figures.

use super::{Element, Reader, objects, xml};
use crate::assumed;
use crate::error::{Error, Result};
use crate::node::{Figure, Kind, LinkKind};

impl Reader<'_> {
    pub(super) fn read_figures(&mut self, root: Element<'_>) -> Result<()> {
        // Version 1 keeps its distances in the machine.
        for element in root.children().chain(objects(root).flat_map(|top| xml::children(top, "distances"))) {
            let read = match (element.tag_name().name(), element.attribute("name")) {
                (
                    "distances2" | "distances2hetero",
                    Some("NVLinkBandwidth" | "XGMIBandwidth" | "XeLinkBandwidth"),
                ) => self.read_fabric(element),
                ("distances2", Some("NUMALatency") | None)
                    if element.attribute("type") == Some("NUMANode") =>
                {
                    self.read_distances(element)
                }
                ("distances", _) => self.read_old_distances(element),
                ("memattr", Some(name @ ("Bandwidth" | "Latency"))) => self.read_attribute(element, name),
                _ => Ok(()),
            };
            read.map_err(|error| xml::place(error, element))?;
        }
        Ok(())
    }

    fn read_fabric(&mut self, matrix: Element<'_>) -> Result<()> {
        let node = |index: &str| self.node_of_object.get(index.rsplit(':').next()?).copied();
        let nodes: Vec<_> = words(matrix, "indexes").map(node).collect();
        for (from, to, megabytes) in entries(&nodes, words(matrix, "u64values"))? {
            self.machine.add_nvlink(from, to, Figure::reported(megabytes * 1e6))?;
        }
        Ok(())
    }

    fn read_distances(&mut self, matrix: Element<'_>) -> Result<()> {
        let node = |number| self.machine.graph.index(&format!("numa{number}")).ok();
        let nodes: Vec<_> = words(matrix, "indexes").map(node).collect();
        entries(&nodes, words(matrix, "u64values")).map(|all| self.set_distances(all, 1.0))
    }

    fn read_old_distances(&mut self, matrix: Element<'_>) -> Result<()> {
        let graph = &self.machine.graph;
        let nodes: Vec<_> =
            graph.indices(Kind::Memory).filter(|&node| graph.nodes[node].numa.is_some()).map(Some).collect();
        // A matrix may be between other objects than NUMA nodes.
        if xml::number(matrix, "nbobjs")? == Some(nodes.len()) {
            let values = xml::children(matrix, "latency").filter_map(|entry| entry.attribute("value"));
            self.set_distances(
                entries(&nodes, values)?,
                xml::number(matrix, "latency_base")?.unwrap_or(10.0),
            );
        }
        Ok(())
    }

    /// Distances have no unit, so the latencies between CPUs that follow from them are still assumed.
    fn set_distances(&mut self, distances: Vec<(usize, usize, f64)>, scale: f64) {
        let graph = &mut self.machine.graph;
        let mut least = std::collections::HashMap::new();
        for (from, to, distance) in distances {
            let cpu = |memory| graph.neighbours(memory, Kind::Cpu).next();
            if let Some(link) =
                cpu(from).zip(cpu(to)).and_then(|(a, b)| graph.link_between(a, b, LinkKind::Cpu))
            {
                let known = least.entry(link).or_insert(distance);
                *known = distance.min(*known);
            }
        }
        #[allow(clippy::manual_clamp, reason = "clamp would keep a NaN")]
        for (link, distance) in least {
            graph.links[link].latency =
                Figure::assumed((distance * scale - 10.0).max(1.0).min(1e6) * assumed::DISTANCE);
        }
    }

    /// What the firmware says of the way from CPUs to their own memories, in MiB a second or in nanoseconds.
    fn read_attribute(&mut self, attribute: Element<'_>, name: &str) -> Result<()> {
        for entry in xml::children(attribute, "memattr_value") {
            let node = |key| self.node_of_object.get(entry.attribute(key)?).copied();
            let value = xml::number::<u32>(entry, "value")?.filter(|&value| value > 0).map(f64::from);
            let Some((memory, value)) = node("target_obj_gp_index").zip(value) else { continue };
            let mut cpus = self.cpus_of(&xml::mask(entry, "initiator_cpuset")?.unwrap_or_default());
            cpus.extend(node("initiator_obj_gp_index"));
            for (from, to) in cpus.into_iter().flat_map(|cpu| [(cpu, memory), (memory, cpu)]) {
                let Some(link) = self.machine.graph.link_between(from, to, LinkKind::Memory) else {
                    continue;
                };
                match name {
                    "Bandwidth" => {
                        self.machine.graph.links[link].bandwidth = Figure::reported(value * 1048576.0)
                    }
                    _ => self.machine.graph.links[link].latency = Figure::reported(value / 1e9),
                }
            }
        }
        Ok(())
    }
}

fn words<'a>(matrix: Element<'a>, name: &'static str) -> impl Iterator<Item = &'a str> {
    let texts = xml::children(matrix, name).flat_map(|part| part.children()).filter(|child| child.is_text());
    texts.flat_map(|text| text.text().unwrap_or_default().split_whitespace())
}

/// The entries of a square matrix that are not zero, and are between two different nodes.
fn entries<'a>(
    nodes: &[Option<usize>],
    values: impl Iterator<Item = &'a str>,
) -> Result<Vec<(usize, usize, f64)>> {
    let parse = |text: &str| {
        let value = text.parse::<f64>().ok().filter(|value| value.is_finite());
        value.ok_or_else(|| Error::invalid(format_args!("{text:?} in this matrix is no number")))
    };
    let (values, size) = (values.map(parse).collect::<Result<Vec<_>>>()?, nodes.len());
    if values.len() != size * size {
        return Err(Error::invalid(format_args!(
            "this matrix has {} values for {size} objects",
            values.len()
        )));
    }
    let all = values
        .into_iter()
        .enumerate()
        .filter_map(|(at, value)| Some((nodes[at / size]?, nodes[at % size]?, value)));
    Ok(all.filter(|&(from, to, value)| from != to && value > 0.0).collect())
}
