//! Chooses a form by its name.

use crate::error::{Error, Result};
use crate::graph::Topology;
use crate::place::Plan;

impl Topology {
    /// The names that [`Self::format`] takes.
    pub const FORMATS: [&str; 4] = ["text", "json", "dot", "svg"];

    /// The graph as an outline, or as by [`Self::to_json`], [`Self::to_dot`] or [`Self::to_svg`].
    pub fn format(&self, format: &str) -> Result<String> {
        match format {
            "text" => Ok(self.to_string()),
            "json" => Ok(self.to_json()),
            "dot" => Ok(self.to_dot()),
            "svg" => Ok(self.to_svg()),
            _ => Err(unknown(format, &Self::FORMATS)),
        }
    }
}

impl Plan {
    /// The names that [`Self::format`] takes.
    pub const FORMATS: [&str; 3] = ["text", "json", "svg"];

    /// The plan as a report, or as by [`Self::to_json`] or [`Self::to_svg`].
    pub fn format(&self, topology: &Topology, format: &str) -> Result<String> {
        match format {
            "text" => Ok(self.to_string()),
            "json" => Ok(self.to_json()),
            "svg" => self.to_svg(topology),
            _ => Err(unknown(format, &Self::FORMATS)),
        }
    }
}

fn unknown(format: &str, known: &[&str]) -> Error {
    Error::invalid(format_args!("unknown format {format:?}: use one of {}", known.join(", ")))
}
