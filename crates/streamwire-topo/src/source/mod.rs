//! Where graphs come from.

mod hwloc;
mod hwloc_library;
mod json;
mod live;
mod machine;
mod nccl;
mod nvml;
mod xml;

use std::path::Path;

pub(crate) use self::live::host_name;
use crate::error::{Error, Result};
use crate::file;
use crate::graph::Topology;

const MAX_BYTES: usize = 256 << 20;

impl Topology {
    /// Reads a file in any of the formats of [`Self::parse`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        file::read(path.as_ref(), MAX_BYTES, Self::parse)
    }

    /// Reads hwloc's XML of versions 1 to 3, NCCL's topology XML, or the JSON of [`Self::to_json`].
    pub fn parse(text: &str) -> Result<Self> {
        let text = file::content(text, MAX_BYTES)?;
        let start = text.len() - text.trim_start().len();
        match text[start..].chars().next() {
            Some('{' | '/' | '#') => json::read(text),
            Some('<') => read_xml(text)?.finish(),
            _ => {
                Err(Error::invalid("this is neither hwloc's or NCCL's XML nor a JSON object").at(text, start))
            }
        }
    }
}

fn read_xml(text: &str) -> Result<machine::Machine> {
    xml::parse(text, |root| match root.tag_name().name() {
        "topology" => hwloc::read(root),
        "system" => nccl::read(root),
        other => {
            let cause =
                format!("the root element is <{other}>, where hwloc has <topology> and NCCL <system>");
            Err(xml::place(Error::invalid(cause), root))
        }
    })
}
