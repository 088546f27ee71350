//! Reads a compute graph from TOML.

use std::fmt;
use std::path::Path;

use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use super::compute::{ComputeGraph, Flow, Stage};
use super::shape::{Fault, Shape};
use crate::error::{Error, Result};
use crate::{file, units};

const MAX_BYTES: usize = 4 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(default)]
    name: String,
    #[serde(default)]
    stage: Vec<Spanned<StageRecord>>,
    #[serde(default)]
    flow: Vec<Spanned<FlowRecord>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a stage")]
struct StageRecord {
    name: String,
    #[serde(deserialize_with = "work")]
    work: f64,
    memory: Option<Bytes>,
    #[serde(default)]
    requires: Vec<String>,
    #[serde(default)]
    on: Vec<String>,
    #[serde(default)]
    split: bool,
    chunks: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a flow")]
struct FlowRecord {
    from: String,
    to: String,
    bytes: Bytes,
    item: Option<Bytes>,
    #[serde(default)]
    per_chunk: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(transparent)]
struct Bytes(#[serde(deserialize_with = "bytes")] u64);

fn bytes<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    input.deserialize_any(Quantity(units::parse_bytes))
}

fn work<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    input.deserialize_any(Quantity(units::parse_work))
}

/// Takes a number, or a string with a unit.
struct Quantity<T>(fn(&str) -> Result<T, String>);

impl<T> Visitor<'_> for Quantity<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number, or a string with a unit")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        self.0(text).map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

impl ComputeGraph {
    /// Reads a TOML file. A graph that gives no name has that of the file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let mut graph = file::read(path.as_ref(), MAX_BYTES, Self::parse)?;
        if graph.name.is_empty() {
            graph.name = path.as_ref().file_stem().unwrap_or_default().to_string_lossy().into();
        }
        Ok(graph)
    }

    /// Reads TOML with `[[stage]]` and `[[flow]]` tables, whose keys are the methods of [`Stage`] and [`Flow`].
    pub fn parse(text: &str) -> Result<Self> {
        let text = file::content(text, MAX_BYTES)?;
        let document: Document = toml::from_str(text).map_err(|error| {
            Error::invalid(error.message().trim()).at(text, error.span().map_or(0, |span| span.start))
        })?;
        let stages = document.stage.iter().map(|record| stage(record.get_ref())).collect();
        let flows = document.flow.iter().map(|record| flow(record.get_ref())).collect();
        let graph = Self { name: document.name, stages, flows };
        Shape::of(&graph).map_err(|(fault, error)| match fault {
            Fault::Whole => error.on_line(1),
            Fault::Stage(position) => error.at(text, document.stage[position].span().start),
            Fault::Flow(position) => error.at(text, document.flow[position].span().start),
        })?;
        Ok(graph)
    }
}

fn stage(record: &StageRecord) -> Stage {
    let stage = Stage::new(&record.name, record.work).memory(record.memory.map_or(0, |bytes| bytes.0));
    let stage = record.on.iter().fold(record.requires.iter().fold(stage, Stage::requires), Stage::on);
    stage.split(record.split).chunks(record.chunks.unwrap_or(true))
}

fn flow(record: &FlowRecord) -> Flow {
    let flow = Flow::new(&record.from, &record.to, record.bytes.0);
    flow.item(record.item.map_or(1, |bytes| bytes.0)).per_chunk(record.per_chunk)
}
