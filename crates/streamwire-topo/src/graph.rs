//! The graph itself.

use std::collections::HashMap;

use crate::assumed;
use crate::error::{Error, Result};
use crate::node::{Figure, Kind, Link, LinkKind, Node};

pub(crate) const MAX_NODES: usize = 1_000_000;
pub(crate) const MAX_LINKS: usize = 4_000_000;

/// A machine or a cluster: nodes, and the directed links between them.
#[derive(Clone, Debug, Default)]
pub struct Topology {
    pub(crate) nodes: Vec<Node>,
    pub(crate) links: Vec<Link>,
    pub(crate) notes: Vec<String>,
    pub(crate) is_live: bool,
    by_id: HashMap<String, usize>,
    /// For each node, the links that leave it.
    pub(crate) leaving: Vec<Vec<usize>>,
}

impl PartialEq for Topology {
    fn eq(&self, other: &Self) -> bool {
        (&self.nodes, &self.links, &self.notes) == (&other.nodes, &other.links, &other.notes)
    }
}

impl Topology {
    /// Every node.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Every link.
    pub fn links(&self) -> &[Link] {
        &self.links
    }

    /// What its source lacked or got wrong, in sentences.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Whether it was read from the machine that this process runs on.
    pub fn is_live(&self) -> bool {
        self.is_live
    }

    /// The node with this id.
    pub fn node(&self, id: &str) -> Result<&Node> {
        self.index(id).map(|index| &self.nodes[index])
    }

    /// Where the node with this id is in [`Self::nodes`].
    pub fn index(&self, id: &str) -> Result<usize> {
        self.by_id.get(id).copied().ok_or_else(|| Error::invalid(format_args!("no node has the id {id:?}")))
    }

    /// The nodes of one kind.
    pub fn all(&self, kind: Kind) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(move |node| node.kind == kind)
    }

    pub(crate) fn indices(&self, kind: Kind) -> impl Iterator<Item = usize> {
        (0..self.nodes.len()).filter(move |&index| self.nodes[index].kind == kind)
    }

    pub(crate) fn links_from(&self, node: usize) -> impl Iterator<Item = &Link> {
        self.leaving[node].iter().map(|&link| &self.links[link])
    }

    /// The nodes of one kind that a link leads to from `node`.
    pub(crate) fn neighbours(&self, node: usize, kind: Kind) -> impl Iterator<Item = usize> {
        self.links_from(node).map(|link| link.to).filter(move |&to| self.nodes[to].kind == kind)
    }

    pub(crate) fn link_between(&self, from: usize, to: usize, kind: LinkKind) -> Option<usize> {
        self.leaving[from]
            .iter()
            .copied()
            .find(|&link| (self.links[link].to, self.links[link].kind) == (to, kind))
    }

    pub(crate) fn add(&mut self, node: Node) -> Result<usize> {
        let index = self.nodes.len();
        if index == MAX_NODES {
            return Err(Error::limit(MAX_NODES, "nodes"));
        }
        if self.by_id.insert(node.id.clone(), index).is_some() {
            return Err(Error::invalid(format_args!("two nodes have the id {:?}", node.id)));
        }
        self.nodes.push(node);
        self.leaving.push(Vec::new());
        Ok(index)
    }

    pub(crate) fn add_link(&mut self, link: Link) -> Result<()> {
        let (bandwidth, latency) = (link.bandwidth.value, link.latency.value);
        if self.links.len() == MAX_LINKS {
            return Err(Error::limit(MAX_LINKS, "links"));
        } else if !(1.0..=1e30).contains(&bandwidth) {
            return Err(Error::invalid(format_args!(
                "a bandwidth is from 1 to 1e30 bytes a second, not {bandwidth}"
            )));
        } else if !(0.0..=1e9).contains(&latency) {
            return Err(Error::invalid(format_args!("a latency is from 0 to 1e9 seconds, not {latency}")));
        }
        self.leaving[link.from].push(self.links.len());
        self.links.push(link);
        Ok(())
    }

    /// Links two nodes in both directions, with the latency that is assumed for `kind`.
    pub(crate) fn connect(&mut self, a: usize, b: usize, kind: LinkKind, bandwidth: Figure) -> Result<()> {
        self.connect_with(Link { from: a, to: b, kind, bandwidth, latency: assumed::latency(kind) })
    }

    /// Adds a link and its reverse.
    pub(crate) fn connect_with(&mut self, link: Link) -> Result<()> {
        self.add_link(link.clone())?;
        self.add_link(Link { from: link.to, to: link.from, ..link })
    }

    pub(crate) fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}
