//! `streamwire place`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use streamwire::topo::place::ComputeGraph;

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
    #[arg(long, default_value = "text")]
    format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
    Svg,
}

impl Place {
    pub fn execute(self) -> Result<()> {
        let graphs =
            self.graphs.iter().map(ComputeGraph::load).collect::<std::result::Result<Vec<_>, _>>()?;
        let topology = self.machine.read()?;
        let plan = topology.place(&graphs)?;
        output::write(&match self.format {
            Format::Text => plan.to_string(),
            Format::Json => plan.to_json(),
            Format::Svg => plan.to_svg(&topology)?,
        })
    }
}
