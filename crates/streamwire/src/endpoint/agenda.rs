//! The operations that passes look at, and which of them each pass does.
//!
//! A pass has to stay short however many there are, since its time adds to every message's. So it looks at the oldest
//! and the newest, where news is likeliest, and at a stretch of the rest that moves on from pass to pass. The stretch
//! grows for as long as passes find nothing to do.

use super::op::OpId;

/// How many a pass takes from each end, and what the stretch starts at and grows by.
const STEP: usize = 16;

#[derive(Clone, Copy, Default)]
struct Links {
    older: Option<OpId>,
    newer: Option<OpId>,
}

#[derive(Default)]
pub(super) struct Agenda {
    /// By operation, for those that are on it.
    links: Vec<Option<Links>>,
    /// The oldest and the newest.
    ends: Links,
    len: usize,
    /// Where the next stretch begins.
    cursor: Option<OpId>,
    /// By how much the stretch has grown.
    extra: usize,
}

impl Agenda {
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether a pass may leave some out.
    pub fn is_long(&self) -> bool {
        self.len > 3 * STEP
    }

    pub fn contains(&self, id: OpId) -> bool {
        self.links_of(id).is_some()
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = OpId> {
        self.onward(self.ends.older)
    }

    /// Adds an operation as the newest, unless it is there.
    pub fn add(&mut self, id: OpId) {
        if self.contains(id) {
            return;
        }
        self.links.resize(self.links.len().max(id as usize + 1), None);
        let older = self.ends.newer.replace(id);
        *self.after(older) = Some(id);
        self.links[id as usize] = Some(Links { older, newer: None });
        self.len += 1;
    }

    pub fn remove(&mut self, id: OpId) {
        let Some(Links { older, newer }) = self.links.get_mut(id as usize).and_then(Option::take) else {
            return;
        };
        *self.after(older) = newer;
        *self.before(newer) = older;
        self.cursor = if self.cursor == Some(id) { newer } else { self.cursor };
        self.len -= 1;
    }

    /// Lists those of the next pass, some of them perhaps twice.
    pub fn choose(&mut self, chosen: &mut Vec<OpId>) {
        let stretch = self.extra.saturating_add(STEP);
        if self.len.saturating_sub(2 * STEP) <= stretch {
            return chosen.extend(self.iter());
        }
        chosen.extend(self.iter().take(STEP));
        let newest = std::iter::successors(self.ends.newer, |&id| self.links_of(id)?.older);
        chosen.extend(self.onward(newest.take(STEP).last()));
        let mut rest = self.onward(self.cursor).chain(self.iter());
        chosen.extend(rest.by_ref().take(stretch));
        let next = rest.next();
        drop(rest);
        self.cursor = next;
    }

    /// Notes whether the last pass found something to do.
    pub fn note(&mut self, was_fruitful: bool) {
        self.extra = if was_fruitful { 0 } else { self.extra.saturating_add(STEP) };
    }

    /// Makes the next pass look at all, as the last before a sleep has to.
    pub fn widen(&mut self) {
        self.extra = usize::MAX;
    }

    fn links_of(&self, id: OpId) -> Option<Links> {
        *self.links.get(id as usize)?
    }

    fn onward(&self, from: Option<OpId>) -> impl Iterator<Item = OpId> {
        std::iter::successors(from, |&id| self.links_of(id)?.newer)
    }

    /// The link to what comes after an operation, or after none.
    fn after(&mut self, id: Option<OpId>) -> &mut Option<OpId> {
        id.and_then(|id| self.links[id as usize].as_mut())
            .map_or(&mut self.ends.older, |links| &mut links.newer)
    }

    fn before(&mut self, id: Option<OpId>) -> &mut Option<OpId> {
        id.and_then(|id| self.links[id as usize].as_mut())
            .map_or(&mut self.ends.newer, |links| &mut links.older)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn choice(agenda: &mut Agenda) -> Vec<OpId> {
        let mut chosen = Vec::new();
        agenda.choose(&mut chosen);
        chosen
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn busy_passes_are_short_and_still_come_to_everything(
            actions in prop::collection::vec((0..300u32, 0..8), 0..600),
        ) {
            let (mut agenda, mut all) = (Agenda::default(), Vec::new());
            for (id, action) in actions {
                match action {
                    0 => prop_assert!(choice(&mut agenda).iter().all(|id| all.contains(id))),
                    1 | 2 => {
                        agenda.remove(id);
                        all.retain(|&other| other != id);
                    }
                    _ => {
                        agenda.add(id);
                        all.extend((!all.contains(&id)).then_some(id));
                    }
                }
            }
            prop_assert_eq!(&agenda.iter().collect::<Vec<_>>(), &all);

            let mut seen = HashSet::new();
            for _ in 0..all.len().div_ceil(STEP) {
                let chosen = choice(&mut agenda);
                prop_assert!(chosen.len() <= 3 * STEP);
                prop_assert!([all.first(), all.last()].into_iter().flatten().all(|end| chosen.contains(end)));
                seen.extend(chosen);
                agenda.note(true);
            }
            prop_assert_eq!(seen.len(), all.len());
            agenda.widen();
            prop_assert_eq!(choice(&mut agenda), all);
        }
    }
}
