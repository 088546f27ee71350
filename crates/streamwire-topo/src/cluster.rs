//! Joins hosts into a cluster.

use crate::assumed;
use crate::error::{Error, Result};
use crate::graph::Topology;
use crate::node::{Kind, Link, LinkKind, Node};

impl Topology {
    /// Joins named hosts into one graph, in which `gpu0` of the host `a` is `a/gpu0`.
    ///
    /// Every NIC is linked to one switch, `network`, at the speed of its port.
    pub fn join<'a>(hosts: impl IntoIterator<Item = (&'a str, &'a Topology)>) -> Result<Self> {
        let mut cluster = Self::default();
        let network = cluster.add(Node::new("network", Kind::Switch))?;
        let mut names = std::collections::HashSet::new();
        for (name, host) in hosts {
            if !names.insert(name) {
                return Err(Error::invalid(format_args!("two hosts have the name {name:?}")));
            }
            if host.links.iter().any(|link| host.nodes[link.from].host != host.nodes[link.to].host) {
                return Err(Error::invalid(format_args!(
                    "{name:?} is a cluster already: join its hosts instead"
                )));
            }
            let (first, rename) = (cluster.nodes.len(), |id: &String| format!("{name}/{id}"));
            for node in &host.nodes {
                let reaches = node.reaches.as_ref().map(|all| all.iter().map(rename).collect());
                cluster.add(Node {
                    id: rename(&node.id),
                    host: Some(name.into()),
                    reaches,
                    ..node.clone()
                })?;
            }
            for link in &host.links {
                cluster.add_link(Link { from: first + link.from, to: first + link.to, ..*link })?;
            }
            for nic in host.indices(Kind::Nic) {
                cluster.connect(first + nic, network, LinkKind::Network, assumed::speed(&host.nodes[nic]))?;
            }
            cluster.notes.extend(host.notes.iter().map(|note| format!("{name}: {note}")));
            if host.all(Kind::Nic).next().is_none() {
                cluster.notes.push(format!("{name}: It has no NIC, so no other host can reach it."));
            }
        }
        if names.is_empty() { Err(Error::invalid("there are no hosts to join")) } else { Ok(cluster) }
    }
}
