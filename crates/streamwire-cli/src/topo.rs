//! `streamwire topo`.

use std::collections::HashSet;
use std::path::PathBuf;

use clap::Args;
use clap::builder::PossibleValuesParser;
use streamwire::topo::Topology;

use crate::{Result, output};

/// Which machine a command is about.
#[derive(Args)]
pub struct Machine {
    /// A file to read instead of this machine: hwloc's or NCCL's XML, or our JSON. Several are joined into a cluster
    #[arg(long, value_name = "FILE")]
    input: Vec<PathBuf>,
    /// Time this machine's links, instead of taking their reported or assumed figures
    #[arg(long, conflicts_with = "input")]
    measure: bool,
}

#[derive(Args)]
pub struct Topo {
    #[command(flatten)]
    machine: Machine,
    /// What to print
    #[arg(long, default_value = "text", value_parser = PossibleValuesParser::new(Topology::FORMATS))]
    format: String,
}

impl Topo {
    pub fn execute(self) -> Result<()> {
        let topology = self.machine.read()?;
        output::write(&topology.format(&self.format)?)
    }
}

impl Machine {
    pub fn read(&self) -> Result<Topology> {
        let mut hosts = self.input.iter().map(Topology::load).collect::<std::result::Result<Vec<_>, _>>()?;
        if hosts.len() > 1 {
            return Ok(Topology::join(self.names(&hosts).iter().map(String::as_str).zip(&hosts))?);
        }
        let mut topology = hosts.pop().map_or_else(Topology::live, Ok)?;
        if self.measure {
            topology.measure()?;
        }
        Ok(topology)
    }

    /// Each host has its own name or else its file's, with its position after it where they repeat.
    fn names(&self, hosts: &[Topology]) -> Vec<String> {
        let name = |(host, file): (&Topology, &PathBuf)| {
            let own = host.nodes().iter().find_map(|node| node.host.clone());
            own.unwrap_or_else(|| file.file_stem().unwrap_or_default().to_string_lossy().into())
        };
        let names: Vec<_> = hosts.iter().zip(&self.input).map(name).collect();
        let are_distinct = names.iter().collect::<HashSet<_>>().len() == names.len();
        let numbered = |(position, name)| if are_distinct { name } else { format!("{name}-{position}") };
        names.into_iter().enumerate().map(numbered).collect()
    }
}
