//! Reads hwloc's XML, of versions 1 to 3.

mod devices;
mod figures;
mod processors;

use std::collections::HashMap;

use super::machine::Machine;
use super::xml::{self, Element};
use crate::error::{Error, Result};

struct Reader<'a> {
    machine: Machine,
    version: u32,
    /// The node of each hardware thread that may be used.
    cpu_of_thread: HashMap<u32, usize>,
    /// The node of each object that has one, by its `gp_index`.
    node_of_object: HashMap<&'a str, usize>,
}

pub(super) fn read(root: Element<'_>) -> Result<Machine> {
    let major = |text: &str| text.split('.').next()?.parse().ok().filter(|major| (1..=3).contains(major));
    let version = xml::attribute(root, "version", "from 1 to 3", major)?.unwrap_or(1);
    let top =
        objects(root).next().ok_or_else(|| xml::place(Error::invalid("the topology has no object"), root))?;
    let mut reader = Reader {
        machine: Machine::default(),
        version,
        cpu_of_thread: HashMap::new(),
        node_of_object: HashMap::new(),
    };
    // Version 3 has moved it from the machine to the topology.
    reader.machine.host = info(top, "HostName").or(info(root, "HostName")).map(Into::into);
    reader.read_processors(top)?;
    reader.read_devices(top)?;
    reader.read_figures(root)?;
    Ok(reader.machine)
}

impl<'a> Reader<'a> {
    fn remember(&mut self, object: Element<'a>, node: usize) {
        self.node_of_object.extend(object.attribute("gp_index").map(|index| (index, node)));
    }

    /// The CPUs that an object is local to: those of the first object from it upwards that has any.
    fn cpus_near(&self, object: Element<'_>) -> Result<Vec<usize>> {
        for above in object.ancestors() {
            let cpus = self.cpus_of(&xml::mask(above, "cpuset")?.unwrap_or_default());
            if !cpus.is_empty() {
                return Ok(cpus);
            }
        }
        Ok(self.machine.graph.indices(crate::Kind::Cpu).collect())
    }

    fn cpus_of(&self, threads: &[u32]) -> Vec<usize> {
        let mut cpus: Vec<_> =
            threads.iter().filter_map(|thread| self.cpu_of_thread.get(thread).copied()).collect();
        cpus.sort_unstable();
        cpus.dedup();
        cpus
    }
}

fn objects(parent: Element<'_>) -> impl Iterator<Item = Element<'_>> {
    xml::children(parent, "object")
}

/// An object and all that are below it, outside unknown elements.
fn tree(top: Element<'_>) -> Vec<Element<'_>> {
    [top].into_iter().chain(objects(top).flat_map(tree)).collect()
}

fn type_of(object: Element<'_>) -> &str {
    match object.attribute("type").unwrap_or_default() {
        "Socket" => "Package",
        other => other,
    }
}

/// Version 1 has it among the object's information.
fn subtype(object: Element<'_>) -> &str {
    object.attribute("subtype").or(info(object, "Type")).or(info(object, "CoProcType")).unwrap_or_default()
}

fn info<'a>(object: Element<'a>, name: &str) -> Option<&'a str> {
    let entry = xml::children(object, "info").find(|entry| entry.attribute("name") == Some(name))?;
    entry.attribute("value").map(str::trim).filter(|value| !value.is_empty())
}
