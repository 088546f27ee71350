//! Hands out blocks of the large arenas that staging memory is made of.

use std::ops::Range;
use std::sync::Arc;

/// Blocks begin on a multiple of this, so that copies can use the widest loads.
const ALIGNMENT: u64 = 256;
const SMALLEST_ARENA: u64 = 4 << 20;
/// Arenas double until they are this large, since a peer takes milliseconds to map each.
const LARGEST_SPARE: u64 = 64 << 20;

pub(super) struct Block<M> {
    pub memory: Arc<M>,
    pub offset: u64,
    pub len: u64,
}

struct Arena<M> {
    memory: Arc<M>,
    len: u64,
    /// In order, and never adjacent.
    free: Vec<Range<u64>>,
}

pub(super) struct Pool<M>(Vec<Arena<M>>);

impl<M> Default for Pool<M> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

fn padded(len: u64) -> u64 {
    len.max(1).next_multiple_of(ALIGNMENT)
}

impl<M> Pool<M> {
    pub fn take(&mut self, len: u64) -> Option<Block<M>> {
        self.0.iter_mut().find_map(|arena| {
            let index = arena.free.iter().position(|range| range.end - range.start >= padded(len))?;
            let offset = arena.free[index].start;
            arena.free[index].start += padded(len);
            if arena.free[index].is_empty() {
                arena.free.remove(index);
            }
            Some(Block { memory: Arc::clone(&arena.memory), offset, len })
        })
    }

    pub fn give_back(&mut self, block: Block<M>) {
        let Some(Arena { free, .. }) =
            self.0.iter_mut().find(|arena| Arc::ptr_eq(&arena.memory, &block.memory))
        else {
            return;
        };
        let mut range = block.offset..block.offset + padded(block.len);
        let index = free.partition_point(|other| other.start < range.start);
        if free.get(index).is_some_and(|next| next.start == range.end) {
            range.end = free.remove(index).end;
        }
        match index.checked_sub(1).map(|before| &mut free[before]) {
            Some(before) if before.end == range.start => before.end = range.end,
            _ => free.insert(index, range),
        }
    }

    fn reserved(&self) -> u64 {
        self.0.iter().map(|arena| arena.len).sum()
    }

    /// The length of the arena to add for a block of `len`. Past `limit`, unused arenas are dropped to make way.
    pub fn plan_growth(&mut self, len: u64, limit: u64) -> u64 {
        let arena =
            padded(len).max(self.reserved().clamp(SMALLEST_ARENA, LARGEST_SPARE)).next_multiple_of(2 << 20);
        self.trim(limit.saturating_sub(arena));
        arena
    }

    /// Drops unused arenas, newest first, until `limit` bytes or the first arena are left.
    pub fn trim(&mut self, limit: u64) {
        for index in (0..self.0.len()).rev() {
            let arena = &self.0[index];
            if self.reserved() > limit.max(SMALLEST_ARENA) && arena.free.first() == Some(&(0..arena.len)) {
                self.0.remove(index);
            }
        }
    }

    pub fn add(&mut self, memory: Arc<M>, len: u64) {
        self.0.push(Arena { memory, len, free: std::iter::once(0..len).collect() });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn blocks_never_overlap_and_all_memory_comes_back(
            actions in prop::collection::vec((0..5000u64, any::<prop::sample::Index>(), any::<bool>()), 0..200),
        ) {
            let (mut pool, mut held) = (Pool::default(), Vec::<Block<()>>::new());
            pool.add(Arc::new(()), 1 << 16);
            for (len, which, give_back) in actions {
                if give_back && !held.is_empty() {
                    pool.give_back(held.swap_remove(which.index(held.len())));
                } else if let Some(new) = pool.take(len) {
                    prop_assert!(new.offset % ALIGNMENT == 0 && new.offset + len <= 1 << 16);
                    let apart = |old: &Block<()>| old.offset + old.len.max(1) <= new.offset || new.offset + len.max(1) <= old.offset;
                    prop_assert!(held.iter().all(apart));
                    held.push(new);
                }
            }
            held.into_iter().for_each(|block| pool.give_back(block));
            prop_assert!(pool.take(1 << 16).is_some());
        }
    }
}
