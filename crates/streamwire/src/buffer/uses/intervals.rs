//! Values that each belong to a range, found by overlap in logarithmic time.
//!
//! It is a treap, ordered by the ranges' starts. Its nodes are in a slab, so the steady state allocates nothing.

use std::ops::{Index, Range};

use slab::Slab;
use smallvec::SmallVec;

/// Names a value until it is removed.
pub type Key = u32;
type Link = Option<Key>;

struct Node<T> {
    range: Range<usize>,
    /// The highest end of a range in its subtree.
    reach: usize,
    /// Not below that of either child.
    priority: u32,
    children: [Link; 2],
    value: T,
}

pub struct Intervals<T> {
    nodes: Slab<Node<T>>,
    root: Link,
    /// The state of the generator of priorities.
    draw: u64,
}

impl<T> Default for Intervals<T> {
    fn default() -> Self {
        Self { nodes: Slab::new(), root: None, draw: 0 }
    }
}

impl<T> Index<Key> for Intervals<T> {
    type Output = T;

    fn index(&self, key: Key) -> &T {
        &self.node(key).value
    }
}

impl<T> Intervals<T> {
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.nodes.iter().map(|(_, node)| &node.value)
    }

    pub fn insert(&mut self, range: Range<usize>, value: T) -> Key {
        self.draw = self.draw.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x1405_7b7e_f767_814f);
        let (reach, priority) = (range.end, (self.draw >> 32) as u32);
        let key = self.nodes.insert(Node { range, reach, priority, children: [None; 2], value }) as Key;
        self.root = Some(self.with(self.root, key));
        key
    }

    pub fn remove(&mut self, key: Key) -> T {
        self.root = self.without(self.root, key);
        self.nodes.remove(key as usize).value
    }

    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        self.root = self.retained(self.root, &keep);
    }

    /// Those whose range overlaps or touches `range`.
    pub fn near(&self, range: &Range<usize>) -> SmallVec<[Key; 8]> {
        let mut found = SmallVec::new();
        self.search(self.root, range, &mut found);
        found
    }

    fn node(&self, key: Key) -> &Node<T> {
        &self.nodes[key as usize]
    }

    /// Which child of `parent` leads to `key`.
    fn side(&self, parent: Key, key: Key) -> usize {
        usize::from((self.node(key).range.start, key) > (self.node(parent).range.start, parent))
    }

    fn adopt(&mut self, parent: Key, side: usize, child: Link) -> Key {
        let reach = |link: Link| link.map_or(0, |key| self.node(key).reach);
        let below = reach(child).max(reach(self.node(parent).children[1 - side]));
        let node = &mut self.nodes[parent as usize];
        (node.children[side], node.reach) = (child, below.max(node.range.end));
        parent
    }

    fn with(&mut self, tree: Link, key: Key) -> Key {
        let Some(root) = tree else { return key };
        let side = self.side(root, key);
        let child = self.with(self.node(root).children[side], key);
        if self.node(child).priority <= self.node(root).priority {
            return self.adopt(root, side, Some(child));
        }
        self.adopt(root, side, self.node(child).children[1 - side]);
        self.adopt(child, 1 - side, Some(root))
    }

    fn without(&mut self, tree: Link, key: Key) -> Link {
        let root = tree?;
        if root == key {
            return self.joined(self.node(key).children);
        }
        let side = self.side(root, key);
        let child = self.without(self.node(root).children[side], key);
        Some(self.adopt(root, side, child))
    }

    fn retained(&mut self, tree: Link, keep: &impl Fn(&T) -> bool) -> Link {
        let root = tree?;
        let children = self.node(root).children.map(|child| self.retained(child, keep));
        if !keep(&self[root]) {
            self.nodes.remove(root as usize);
            return self.joined(children);
        }
        self.nodes[root as usize].children = children;
        Some(self.adopt(root, 0, children[0]))
    }

    /// Every node of the first tree comes before those of the second.
    fn joined(&mut self, mut trees: [Link; 2]) -> Link {
        let [Some(first), Some(second)] = trees else { return trees[0].or(trees[1]) };
        let (top, side) =
            if self.node(first).priority >= self.node(second).priority { (first, 0) } else { (second, 1) };
        trees[side] = self.node(top).children[1 - side];
        let child = self.joined(trees);
        Some(self.adopt(top, 1 - side, child))
    }

    fn search(&self, mut tree: Link, range: &Range<usize>, found: &mut SmallVec<[Key; 8]>) {
        while let Some((key, node)) =
            tree.map(|key| (key, self.node(key))).filter(|(_, node)| node.reach >= range.start)
        {
            self.search(node.children[0], range, found);
            if node.range.start > range.end {
                return;
            }
            found.extend((node.range.end >= range.start).then_some(key));
            tree = node.children[1];
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    impl<T> Intervals<T> {
        fn depth(&self, tree: Link) -> usize {
            tree.map_or(0, |key| {
                1 + self.node(key).children.map(|child| self.depth(child)).iter().max().unwrap()
            })
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn it_finds_what_a_search_of_all_would(
            actions in prop::collection::vec((0..200usize, 0..8u32, any::<prop::sample::Index>(), 0..30), 0..300),
        ) {
            let (mut intervals, mut all) = (Intervals::default(), Vec::<(Key, Range<usize>)>::new());
            for (start, scale, which, action) in actions {
                let range = start..start + which.index(1 << scale);
                let near = all.iter().filter(|(_, other)| other.start <= range.end && range.start <= other.end);
                let (mut expected, mut found): (Vec<_>, _) = (near.map(|(key, _)| *key).collect(), intervals.near(&range));
                expected.sort_unstable();
                found.sort_unstable();
                prop_assert_eq!(&found[..], expected);
                if action == 0 {
                    intervals.retain(|other: &Range<usize>| !other.end.is_multiple_of(3));
                    all.retain(|(_, other)| !other.end.is_multiple_of(3));
                } else if action < 10 && !all.is_empty() {
                    let (key, range) = all.swap_remove(which.index(all.len()));
                    prop_assert_eq!(intervals.remove(key), range);
                } else {
                    all.push((intervals.insert(range.clone(), range.clone()), range));
                }
            }
        }
    }

    #[test]
    fn ranges_that_come_in_order_or_are_all_the_same_make_a_shallow_tree() {
        for step in [0, 16] {
            let mut intervals = Intervals::default();
            (0..30_000).for_each(|index| _ = intervals.insert(index * step..index * step + 16, ()));
            assert!(intervals.depth(intervals.root) < 60);
        }
    }
}
