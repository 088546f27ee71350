//! `streamwire place`.

use std::path::PathBuf;

use clap::Args;
use clap::builder::PossibleValuesParser;
use streamwire::topo::place::{ComputeGraph, Plan};

use crate::topo::Machine;
use crate::{Result, output};

#[derive(Args)]
pub struct Place {
    /// The stages and flows of a computation. Several are placed to run together
    #[arg(value_name = "GRAPH.toml", required = true)]
    graphs: Vec<PathBuf>,
    #[command(flatten)]
    machine: Machine,
    /// What to print
    #[arg(long, default_value = "text", value_parser = PossibleValuesParser::new(Plan::FORMATS))]
    format: String,
}

impl Place {
    pub fn execute(self) -> Result<()> {
        let graphs =
            self.graphs.iter().map(ComputeGraph::load).collect::<std::result::Result<Vec<_>, _>>()?;
        let topology = self.machine.read()?;
        let plan = topology.place(&graphs)?;
        output::write(&plan.format(&topology, &self.format)?)
    }
}
