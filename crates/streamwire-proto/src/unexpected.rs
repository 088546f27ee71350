//! Messages that arrived before their receive.

use std::num::NonZeroU32;

use slab::Slab;

use crate::key::{KINDS, Key, Pattern};

/// Each message is on one list of each table, in order of arrival. There is a table for each kind of pattern, with
/// this many bins, and then one whose only list has all messages.
const BINS: [usize; KINDS + 1] = [1 << 12, 1 << 12, 1 << 8, 1 << 6, 1];
const ALL: usize = KINDS;

/// The neighbours of a message on one list, or the two ends of a list.
#[derive(Clone, Copy, Default)]
struct Links {
    older: Option<Position>,
    newer: Option<Position>,
}

struct Node<T> {
    key: Key,
    links: [Links; BINS.len()],
    message: T,
}

/// A queue in which any receive finds its message in constant time.
pub struct Unexpected<T> {
    nodes: Slab<Node<T>>,
    /// The oldest and newest message in each bin of each table.
    ends: [Vec<Links>; BINS.len()],
}

/// Names a queued message until it is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position(NonZeroU32);

impl Position {
    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self { nodes: Slab::new(), ends: BINS.map(|bins| vec![Links::default(); bins]) }
    }
}

impl<T> Unexpected<T> {
    /// Its bin in each table.
    fn bins(key: Key) -> [usize; BINS.len()] {
        let patterns = key.patterns();
        std::array::from_fn(|table| patterns.get(table).map_or(0, |pattern| pattern.bin(BINS[table])))
    }

    fn list(&self, table: usize, bin: usize) -> impl Iterator<Item = (Position, &Node<T>)> {
        let linked = |link: Option<Position>| link.map(|position| (position, &self.nodes[position.index()]));
        std::iter::successors(linked(self.ends[table][bin].older), move |(_, node)| {
            linked(node.links[table].newer)
        })
    }

    /// Queues a message behind all others.
    pub fn push(&mut self, key: Key, message: T) {
        let position = Some(Position(NonZeroU32::MIN.saturating_add(self.nodes.vacant_key() as u32)));
        let mut links = [Links::default(); BINS.len()];
        for (table, bin) in Self::bins(key).into_iter().enumerate() {
            let ends = &mut self.ends[table][bin];
            links[table].older = std::mem::replace(&mut ends.newer, position);
            match links[table].older {
                Some(older) => self.nodes[older.index()].links[table].newer = position,
                None => ends.older = position,
            }
        }
        self.nodes.insert(Node { key, links, message });
    }

    /// The oldest message that `pattern` accepts.
    pub fn find(&self, pattern: Pattern) -> Option<(Position, &T)> {
        if self.nodes.is_empty() {
            return None;
        }
        self.list(pattern.kind(), pattern.bin(BINS[pattern.kind()]))
            .find(|(_, node)| pattern.accepts(node.key))
            .map(|(position, node)| (position, &node.message))
    }

    /// A message that has been found.
    pub fn get(&self, position: Position) -> &T {
        &self.nodes[position.index()].message
    }

    /// Every message, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Position, Key, &T)> {
        self.list(ALL, 0).map(|(position, node)| (position, node.key, &node.message))
    }

    /// Any message whose key is `wanted`, by a search of all.
    pub fn find_where(&self, wanted: impl Fn(Key) -> bool) -> Option<Position> {
        self.iter().find(|&(_, key, _)| wanted(key)).map(|(position, ..)| position)
    }

    /// Takes out a message that has been found.
    pub fn remove(&mut self, position: Position) -> T {
        let node = self.nodes.remove(position.index());
        for (table, bin) in Self::bins(node.key).into_iter().enumerate() {
            let (Links { older, newer }, ends) = (node.links[table], &mut self.ends[table][bin]);
            match older {
                Some(older) => self.nodes[older.index()].links[table].newer = newer,
                None => ends.older = newer,
            }
            match newer {
                Some(newer) => self.nodes[newer.index()].links[table].older = older,
                None => ends.newer = older,
            }
        }
        node.message
    }

    /// Takes out every message, in no particular order.
    pub fn take_all(&mut self) -> Vec<T> {
        self.ends.iter_mut().for_each(|table| table.fill(Links::default()));
        self.nodes.drain().map(|node| node.message).collect()
    }
}
