//! `streamwire info`.

mod findings;
mod probe;

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use clap::Args;
use serde::Serialize;
use streamwire::{Config, PROTOCOL_VERSION};

use self::findings::{Finding, Gpu};
use self::probe::Transfers;
use crate::Result;
use crate::output::{self, Table};

#[derive(Args)]
pub struct Info {
    /// Show the paths as they are under a private MPS daemon
    #[arg(long)]
    mps: bool,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    /// Be one of the two ranks that report the paths
    #[arg(long, hide = true)]
    probe: bool,
}

impl Info {
    pub fn execute(self) -> Result<()> {
        let config = Config::from_env()?;
        if self.probe {
            return probe::as_rank(config);
        }
        // What is wrong with a machine on which no job starts is exactly what its user wants to know.
        let transfers = probe::start_two_ranks(self.mps).map_err(|error| error.to_string());
        let summary = Summary {
            version: env!("CARGO_PKG_VERSION"),
            protocol_version: PROTOCOL_VERSION,
            findings: findings::all(&config, transfers.as_ref()),
            gpus: streamwire::gpus().unwrap_or_default().iter().map(Gpu::from).collect(),
            settings: config.settings().collect(),
            transfers: transfers.ok(),
        };
        output::print(&summary, self.json)
    }
}

#[derive(Serialize)]
struct Summary {
    version: &'static str,
    protocol_version: u32,
    findings: Vec<Finding>,
    gpus: Vec<Gpu>,
    settings: BTreeMap<&'static str, String>,
    transfers: Option<Transfers>,
}

impl Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "streamwire {}, protocol version {}\n", self.version, self.protocol_version)?;
        for Finding { name, found, detail } in &self.findings {
            writeln!(f, "  {name:12} {:8} {detail}", if *found { "found" } else { "missing" })?;
        }
        self.gpus.iter().try_for_each(|gpu| write!(f, "\n{gpu}"))?;

        let mut settings = Table::new(["Variable", "Value"]);
        for (name, value) in &self.settings {
            settings.row([format!("STREAMWIRE_{}", name.to_uppercase()), value.clone()]);
        }
        write!(f, "\nSettings\n{settings}")?;
        self.transfers.iter().try_for_each(|transfers| write!(f, "\n{transfers}"))
    }
}
