//! Messages that arrived before their receive.

use slab::Slab;

use crate::key::{Key, Pattern};

const BINS: usize = 1 << 12;

/// Each message is on two lists, both in order of arrival: its key's bin, and the list of all messages.
const IN_BIN: usize = 0;
const IN_ALL: usize = 1;

/// The neighbours of a message on one list, or the two ends of a list.
#[derive(Clone, Copy, Default)]
struct Links {
    older: Option<u32>,
    newer: Option<u32>,
}

struct Node<T> {
    key: Key,
    links: [Links; 2],
    message: T,
}

/// A queue in which a receive without wildcards finds its message in constant time.
pub struct Unexpected<T> {
    nodes: Slab<Node<T>>,
    /// The oldest and newest message of each bin, and then of all.
    ends: Vec<Links>,
}

/// Names a queued message until it is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position(u32);

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self { nodes: Slab::new(), ends: vec![Links::default(); BINS + 1] }
    }
}

impl<T> Unexpected<T> {
    fn lists(key: Key) -> [(usize, usize); 2] {
        [(IN_BIN, key.bin(BINS)), (IN_ALL, BINS)]
    }

    /// Queues a message behind all others.
    pub fn push(&mut self, key: Key, message: T) {
        let index = self.nodes.insert(Node { key, links: Default::default(), message }) as u32;
        for (kind, list) in Self::lists(key) {
            let newest = self.ends[list].newer.replace(index);
            self.nodes[index as usize].links[kind].older = newest;
            match newest {
                Some(newest) => self.nodes[newest as usize].links[kind].newer = Some(index),
                None => self.ends[list].older = Some(index),
            }
        }
    }

    /// The oldest message that `pattern` accepts.
    pub fn find(&self, pattern: Pattern) -> Option<(Position, &T)> {
        if self.nodes.is_empty() {
            return None;
        }
        let (kind, list) = pattern.exact().map_or((IN_ALL, BINS), |key| (IN_BIN, key.bin(BINS)));
        std::iter::successors(self.ends[list].older, |&index| self.nodes[index as usize].links[kind].newer)
            .find(|&index| pattern.accepts(self.nodes[index as usize].key))
            .map(|index| (Position(index), &self.nodes[index as usize].message))
    }

    /// A message that has been found.
    pub fn get(&self, position: Position) -> &T {
        &self.nodes[position.0 as usize].message
    }

    /// Every message, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Position, Key, &T)> {
        std::iter::successors(self.ends[BINS].older, |&index| self.nodes[index as usize].links[IN_ALL].newer)
            .map(|index| {
                (Position(index), self.nodes[index as usize].key, &self.nodes[index as usize].message)
            })
    }

    /// Any message whose key is `wanted`, by a search of all.
    pub fn find_where(&self, wanted: impl Fn(Key) -> bool) -> Option<Position> {
        self.iter().find(|&(_, key, _)| wanted(key)).map(|(position, ..)| position)
    }

    /// Takes out a message that has been found.
    pub fn remove(&mut self, position: Position) -> T {
        let node = self.nodes.remove(position.0 as usize);
        for (kind, list) in Self::lists(node.key) {
            let Links { older, newer } = node.links[kind];
            match older {
                Some(older) => self.nodes[older as usize].links[kind].newer = newer,
                None => self.ends[list].older = newer,
            }
            match newer {
                Some(newer) => self.nodes[newer as usize].links[kind].older = older,
                None => self.ends[list].newer = older,
            }
        }
        node.message
    }

    /// Takes out every message, in no particular order.
    pub fn take_all(&mut self) -> Vec<T> {
        self.ends.fill(Links::default());
        self.nodes.drain().map(|node| node.message).collect()
    }
}
