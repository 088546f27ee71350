//! Chooses a form by its name.

use crate::error::{Error, Result};
use crate::graph::Topology;
use crate::place::Plan;

impl Topology {
    /// The names that [`Self::format`] takes.
    pub const FORMATS: &[&str] = &["text", "json", "dot", "svg"];

    /// The graph as an outline (`text`), as by [`Self::to_json`] (`json`), for Graphviz (`dot`), or as a picture (`svg`).
    pub fn format(&self, format: &str) -> Result<String> {
        match format {
            "text" => Ok(self.to_string()),
            "json" => Ok(self.to_json()),
            "dot" => Ok(self.to_dot()),
            "svg" => Ok(self.to_svg()),
            _ => Err(unknown(format, Self::FORMATS)),
        }
    }
}

impl Plan {
    /// The names that [`Self::format`] takes.
    pub const FORMATS: &[&str] = &["text", "json", "svg"];

    /// The plan as a report (`text`), with the names of its fields (`json`), or drawn on the `topology` that it was made
    /// for (`svg`).
    pub fn format(&self, topology: &Topology, format: &str) -> Result<String> {
        match format {
            "text" => Ok(self.to_string()),
            "json" => Ok(serde_json::to_string_pretty(self).expect("a plan has no maps") + "\n"),
            "svg" => self.to_svg(topology),
            _ => Err(unknown(format, Self::FORMATS)),
        }
    }
}

fn unknown(format: &str, known: &[&str]) -> Error {
    Error::invalid(format_args!("unknown format {format:?}: use one of {}", known.join(", ")))
}
