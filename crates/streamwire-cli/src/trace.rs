//! `streamwire trace`.

use std::path::PathBuf;

use clap::Args;

use crate::{Result, output};

#[derive(Args)]
pub struct Trace {
    /// The folder that STREAMWIRE_TRACE named while the job ran
    folder: PathBuf,
    /// The timeline to write, for ui.perfetto.dev
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

impl Trace {
    pub fn execute(self) -> Result<()> {
        let summary = streamwire::trace::merge(&self.folder, &self.output)?;
        summary.warnings.iter().for_each(crate::warn);
        output::write(&format!(
            "ranks: {}, transfers: {}, unfinished: {}\n",
            summary.ranks, summary.transfers, summary.unfinished
        ))
    }
}
