//! Arranges a graph as trees that hang from its CPUs, with the other links left over.

use std::collections::VecDeque;

use super::{Edge, edges};
use crate::graph::Topology;
use crate::node::{Kind, LinkKind};

/// A node's place in its tree.
#[derive(Clone, Copy)]
pub(super) struct Branch<'a> {
    pub node: usize,
    pub depth: usize,
    /// The edge to its parent.
    pub stem: Option<Edge<'a>>,
}

pub(super) struct Forest<'a> {
    /// Each node but the switches, before its children.
    pub branches: Vec<Branch<'a>>,
    /// The edges that are in no tree.
    pub others: Vec<Edge<'a>>,
}

impl<'a> Forest<'a> {
    pub fn of(topology: &'a Topology) -> Self {
        let (nodes, edges) = (&topology.nodes, edges(topology));
        let mut touching = vec![Vec::new(); nodes.len()];
        for (position, edge) in edges.iter().enumerate() {
            let is_fabric = matches!(edge.link.kind, LinkKind::Nvlink | LinkKind::Network);
            [edge.link.from, edge.link.to]
                .into_iter()
                .filter(|_| !is_fabric)
                .for_each(|end| touching[end].push(position));
        }
        let mut is_placed: Vec<_> =
            nodes.iter().map(|node| matches!(node.kind, Kind::Cpu | Kind::Switch)).collect();
        let (mut children, mut is_stem) = (vec![Vec::new(); nodes.len()], vec![false; edges.len()]);
        let mut roots: Vec<_> = topology.indices(Kind::Cpu).collect();
        let mut open = VecDeque::from(roots.clone());
        let mut orphans = [Kind::Bridge, Kind::Gpu, Kind::Nic, Kind::Memory]
            .into_iter()
            .flat_map(|kind| topology.indices(kind));
        loop {
            while let Some(node) = open.pop_front() {
                for &edge in &touching[node] {
                    let child = edges[edge].other_end(node);
                    let is_leaf = nodes[node].kind == Kind::Memory
                        || nodes[node].kind == Kind::Gpu && nodes[child].kind != Kind::Memory;
                    if !is_leaf && !std::mem::replace(&mut is_placed[child], true) {
                        is_stem[edge] = true;
                        children[node].push((child, edges[edge]));
                        open.push_back(child);
                    }
                }
            }
            let Some(root) = orphans.find(|&node| !is_placed[node]) else { break };
            is_placed[root] = true;
            roots.push(root);
            open.push_back(root);
        }

        let mut branches = Vec::new();
        let mut stack: Vec<_> =
            roots.into_iter().rev().map(|node| Branch { node, depth: 0, stem: None }).collect();
        while let Some(branch) = stack.pop() {
            let below = children[branch.node].iter().rev();
            stack.extend(below.map(|&(node, edge)| Branch {
                node,
                depth: branch.depth + 1,
                stem: Some(edge),
            }));
            branches.push(branch);
        }
        let others =
            edges.into_iter().zip(is_stem).filter(|(_, is_stem)| !is_stem).map(|(edge, _)| edge).collect();
        Self { branches, others }
    }
}
