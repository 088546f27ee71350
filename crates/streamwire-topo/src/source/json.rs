//! Our own format.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::assumed;
use crate::error::{Error, Result};
use crate::graph::Topology;
use crate::node::{Figure, Kind, Link, LinkKind, MemoryKind, Node, Source};

const VERSION: u32 = 1;

/// What every version has, whatever its other keys.
#[derive(Deserialize)]
struct Header<'a> {
    #[serde(borrow)]
    version: Option<&'a RawValue>,
}

/// Its parts stay text until the version is known, and so that an error in one has a line.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document<'a> {
    #[serde(borrow)]
    version: Option<&'a RawValue>,
    nodes: Vec<&'a RawValue>,
    links: Vec<&'a RawValue>,
    #[serde(default)]
    notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a node")]
struct NodeRecord {
    id: String,
    kind: Kind,
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    names: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    features: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pci: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    uuid: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    cores: Vec<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    speed: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    speed_source: Option<Source>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory: Option<MemoryKind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    numa: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "bytes")]
    capacity: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    capacity_source: Option<Source>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "bytes")]
    free: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reaches: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a link")]
struct LinkRecord<'a> {
    #[serde(borrow)]
    from: Cow<'a, str>,
    #[serde(borrow)]
    to: Cow<'a, str>,
    #[serde(default)]
    kind: LinkKind,
    bandwidth: f64,
    #[serde(default)]
    bandwidth_source: Source,
    latency: Option<f64>,
    #[serde(default)]
    latency_source: Source,
}

/// A size may be written as `16e9`.
fn bytes<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    let whole = |number: serde_json::Number| {
        let from_float = number.as_f64().filter(|value| (0.0..u64::MAX as f64).contains(value));
        let bytes = number.as_u64().or(from_float.map(|value| value as u64));
        bytes.ok_or_else(|| serde::de::Error::custom(format_args!("{number} is not a number of bytes")))
    };
    Option::deserialize(input)?.map(whole).transpose()
}

/// The text with blanks for its comments and trailing commas, and with the same lines.
fn without_comments(text: &str) -> Option<String> {
    let mut bytes = text.as_bytes().to_vec();
    json_strip_comments::strip_slice(&mut bytes).ok()?;
    text.match_indices('\n').for_each(|(offset, _)| bytes[offset] = b'\n');
    String::from_utf8(bytes).ok()
}

pub(super) fn read(text: &str) -> Result<Topology> {
    // A stray slash is left for the parser, which gives its line.
    let plain = without_comments(text);
    let text = plain.as_deref().unwrap_or(text);
    let offset = |part: &str| part.as_ptr().addr() - text.as_ptr().addr();
    let document = parse::<Document>(text, text);
    let version = match &document {
        Ok(document) => document.version,
        Err(_) => parse::<Header>(text, text).ok().and_then(|header| header.version),
    };
    if let Some(version) = version.map(RawValue::get).filter(|&version| version != VERSION.to_string()) {
        let cause = format!("the version is {version}, and this release reads version {VERSION}");
        return Err(Error::invalid(cause).at(text, offset(version)));
    }
    let (document, mut topology) = (document?, Topology::default());
    topology.notes = document.notes;
    for part in document.nodes.iter().map(|part| part.get()) {
        let added = node(parse(text, part)?).and_then(|node| topology.add(node));
        added.map_err(|error| error.at(text, offset(part)))?;
    }
    for (node, part) in topology.nodes.iter().zip(&document.nodes) {
        let is_memory = |id: &&String| topology.node(id).is_ok_and(|node| node.kind == Kind::Memory);
        if let Some(id) = node.reaches.iter().flatten().find(|id| !is_memory(id)) {
            let cause = format!("{:?} reaches {id:?}, which is not the id of a memory", node.id);
            return Err(Error::invalid(cause).at(text, offset(part.get())));
        }
    }
    for part in document.links.iter().map(|part| part.get()) {
        let added = link(&topology, &parse(text, part)?).and_then(|link| topology.add_link(link));
        added.map_err(|error| error.at(text, offset(part)))?;
    }
    Ok(topology)
}

/// Parses a part of `text`.
fn parse<'a, T: Deserialize<'a>>(text: &str, part: &'a str) -> Result<T> {
    serde_json::from_str(part).map_err(|error| {
        let lines_before = text[..part.as_ptr().addr() - text.as_ptr().addr()].matches('\n').count();
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        let prefix = if error.is_data() { "" } else { "broken JSON: " };
        Error::invalid(format_args!("{prefix}{cause}")).on_line(lines_before + error.line())
    })
}

fn figure<T>(value: Option<T>, source: Option<Source>) -> Option<Figure<T>> {
    value.map(|value| Figure { value, source: source.unwrap_or_default() })
}

fn node(record: NodeRecord) -> Result<Node> {
    let NodeRecord {
        id,
        kind,
        host,
        model,
        names,
        features,
        pci,
        uuid,
        cores,
        memory,
        numa,
        free,
        reaches,
        ..
    } = record;
    if let Some(speed) = record.speed.filter(|speed| !(1.0..=1e30).contains(speed)) {
        return Err(Error::invalid(format_args!("a speed is from 1 to 1e30, not {speed}")));
    }
    let (speed, capacity) =
        (figure(record.speed, record.speed_source), figure(record.capacity, record.capacity_source));
    Ok(Node {
        id,
        kind,
        host,
        model,
        names,
        features,
        pci,
        uuid,
        cores,
        speed,
        memory,
        numa,
        capacity,
        free,
        reaches,
    })
}

fn link(topology: &Topology, record: &LinkRecord<'_>) -> Result<Link> {
    Ok(Link {
        from: topology.index(&record.from)?,
        to: topology.index(&record.to)?,
        kind: record.kind,
        bandwidth: Figure { value: record.bandwidth, source: record.bandwidth_source },
        latency: figure(record.latency, Some(record.latency_source)).unwrap_or(assumed::latency(record.kind)),
    })
}

impl From<Node> for NodeRecord {
    fn from(node: Node) -> Self {
        let Node {
            id,
            kind,
            host,
            model,
            names,
            features,
            pci,
            uuid,
            cores,
            memory,
            numa,
            free,
            reaches,
            ..
        } = node;
        let (speed, speed_source) = node.speed.map(|figure| (figure.value, figure.source)).unzip();
        let (capacity, capacity_source) = node.capacity.map(|figure| (figure.value, figure.source)).unzip();
        Self {
            id,
            kind,
            host,
            model,
            names,
            features,
            pci,
            uuid,
            cores,
            speed,
            speed_source,
            memory,
            numa,
            capacity,
            capacity_source,
            free,
            reaches,
        }
    }
}

impl Topology {
    /// The graph as JSON, with a node or a link on each line. [`Self::parse`] gives the same graph back.
    pub fn to_json(&self) -> String {
        let links = self.links.iter().map(|link| LinkRecord {
            from: self.nodes[link.from].id.as_str().into(),
            to: self.nodes[link.to].id.as_str().into(),
            kind: link.kind,
            bandwidth: link.bandwidth.value,
            bandwidth_source: link.bandwidth.source,
            latency: Some(link.latency.value),
            latency_source: link.latency.source,
        });
        let (nodes, links) = (list(self.nodes.iter().cloned().map(NodeRecord::from)), list(links));
        let notes = list(self.notes.iter());
        format!(
            "{{\n  \"version\": {VERSION},\n  \"nodes\": {nodes},\n  \"links\": {links},\n  \"notes\": {notes}\n}}\n"
        )
    }
}

fn list(items: impl Iterator<Item = impl Serialize>) -> String {
    let lines: Vec<_> =
        items.map(|item| serde_json::to_string(&item).expect("records have no maps")).collect();
    if lines.is_empty() { "[]".into() } else { format!("[\n    {}\n  ]", lines.join(",\n    ")) }
}
