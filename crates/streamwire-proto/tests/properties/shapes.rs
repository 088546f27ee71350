//! Shapes against a plain list of each byte's place.

use std::collections::BTreeSet;

use proptest::prelude::*;
use streamwire_proto::shape::{Flaw, MAX_BYTES, Placed, Step, WALK_HEAD, overlap, rects};

#[derive(Clone, Debug)]
enum Recipe {
    Strided(u64, Vec<Step>, u64),
    Blocks(Vec<(u64, u64)>),
}

impl Recipe {
    fn first(steps: &[Step], lowest: u64) -> u64 {
        lowest
            + steps
                .iter()
                .map(|&(count, stride)| count.saturating_sub(1) * (-stride).max(0) as u64)
                .sum::<u64>()
    }

    fn place(&self) -> Placed {
        match self {
            Self::Strided(item, steps, lowest) => Placed::strided(*item, Self::first(steps, *lowest), steps),
            Self::Blocks(blocks) => Placed::blocks(blocks.iter().copied()),
        }
        .unwrap()
    }

    fn bytes(&self) -> Vec<u64> {
        match self {
            Self::Strided(item, steps, lowest) => {
                let expand = |starts: Vec<u64>, &(count, stride): &Step| {
                    let along =
                        |start: u64| (0..count as i64).map(move |at| start.wrapping_add_signed(at * stride));
                    starts.into_iter().flat_map(along).collect()
                };
                steps.iter().chain(&[(*item, 1)]).fold(vec![Self::first(steps, *lowest)], expand)
            }
            Self::Blocks(blocks) => blocks.iter().flat_map(|&(start, len)| start..start + len).collect(),
        }
    }
}

fn recipe() -> impl Strategy<Value = Recipe> {
    let stride = prop_oneof![-40..40i64, (-3..4i64, 0..7u32).prop_map(|(times, power)| times << power)];
    let strided = (1..5u64, prop::collection::vec((1..5u64, stride), 0..4), 0..24u64)
        .prop_map(|(item, steps, lowest)| Recipe::Strided(item, steps, lowest));
    let deep = prop::collection::vec(-300..300i64, 5..8)
        .prop_map(|strides| Recipe::Strided(1, strides.into_iter().map(|stride| (2, stride)).collect(), 0));
    let uneven = prop::collection::vec((0..60u64, 0..6u64), 0..8).prop_map(Recipe::Blocks);
    let even = (1..5u64, 1..5u64, prop::collection::vec(0..16u64, 0..8)).prop_map(|(len, grid, cells)| {
        Recipe::Blocks(cells.into_iter().map(|cell| (3 + cell * grid, len)).collect())
    });
    prop_oneof![4 => strided, 1 => deep, 2 => uneven, 2 => even]
}

/// What a kernel makes of a walk.
fn locate(walk: &[u64], position: u64) -> u64 {
    let (tail, head) = walk.split_at(walk.len() - WALK_HEAD);
    let (&[_, run, bias, blocks, dimensions, _], near) = head.split_first_chunk().unwrap();
    let (offsets, ends) = tail.split_at(blocks as usize);
    let offset = if run == 0 {
        let index = ends.iter().position(|&end| end > position).unwrap();
        offsets[index] + position - index.checked_sub(1).map_or(0, |before| ends[before])
    } else if blocks > 0 {
        offsets[(position / run) as usize] + position % run
    } else {
        let step = |(offset, index): (u64, u64), step: &[u64]| {
            (offset.wrapping_add((index % step[0]).wrapping_mul(step[1])), index / step[0])
        };
        near.chunks(2)
            .chain(tail.chunks(2))
            .take(dimensions as usize)
            .fold((position % run, position / run), step)
            .0
    };
    offset.wrapping_add(bias)
}

proptest! {
    #![proptest_config(crate::seeded(4000))]

    #[test]
    fn rects_pair_each_byte_with_its_place(from in recipe(), to in recipe(), cuts in any::<[prop::sample::Index; 2]>()) {
        let (source, destination) = (from.bytes(), to.bytes());
        let mut cuts = cuts.map(|cut| cut.index(source.len().min(destination.len()) + 1));
        cuts.sort_unstable();
        let (from, to, mut pairs) = (from.place(), to.place(), Vec::new());
        for rect in rects(from.shape.as_ref(), to.shape.as_ref(), cuts[0] as u64..cuts[1] as u64) {
            for [read, written] in rect.rows() {
                pairs.extend((0..rect.width).map(|at| (from.bytes.start + read + at, to.bytes.start + written + at)));
            }
        }
        let expected: Vec<_> = source.into_iter().zip(destination).collect();
        prop_assert_eq!(pairs, &expected[cuts[0]..cuts[1]]);
    }

    #[test]
    fn a_shape_knows_its_bytes(recipe in recipe()) {
        let (placed, bytes) = (recipe.place(), recipe.bytes());
        let distinct: BTreeSet<_> = bytes.iter().copied().collect();
        prop_assert_eq!(&placed.bytes, &distinct.first().zip(distinct.last()).map_or(0..0, |(&low, &high)| low..high + 1));
        prop_assert_eq!(placed.shape.is_none(), bytes.iter().copied().eq(placed.bytes.clone()));
        let Some(shape) = placed.shape else { return Ok(()) };
        prop_assert_eq!(shape.check_distinct(), if distinct.len() < bytes.len() { Err(Flaw::Overlaps) } else { Ok(()) });
        prop_assert_eq!((shape.size(), shape.bounds(0..shape.size())), (bytes.len() as u64, 0..shape.reach()));

        let mut walk = vec![0; shape.walk_len()];
        shape.write_walk(&mut walk);
        let walked: Vec<_> = (0..shape.size()).map(|position| placed.bytes.start + locate(&walk, position)).collect();
        prop_assert_eq!(walked, &bytes[..]);
        let word = 1 << walk[walk.len() - WALK_HEAD].trailing_zeros();
        for whole in bytes.chunks(word) {
            prop_assert!((whole[0] - placed.bytes.start).is_multiple_of(word as u64));
            prop_assert!(whole.iter().copied().eq(whole[0]..whole[0] + word as u64));
        }
    }

    #[test]
    fn two_overlap_if_they_share_a_byte(one in recipe(), other in recipe()) {
        let bytes: BTreeSet<_> = one.bytes().into_iter().collect();
        let (shares, one, other) = (other.bytes().iter().any(|byte| bytes.contains(byte)), one.place(), other.place());
        prop_assert_eq!(overlap((&one.bytes, one.shape.as_ref()), (&other.bytes, other.shape.as_ref())), shares);
    }

    #[test]
    fn wild_numbers_are_refused_or_stay_within_the_limit(
        (item, first) in any::<(u64, u64)>(),
        steps in prop::collection::vec(any::<Step>(), 0..5),
        shifts in any::<[u8; 4]>(),
    ) {
        let [item, first] = [item >> (shifts[0] % 64), first >> (shifts[1] % 64)];
        let steps: Vec<_> = steps.iter().map(|step| (step.0 >> (shifts[2] % 64), step.1 >> (shifts[3] % 64))).collect();
        let blocks = steps.iter().map(|step| (step.0, step.1 as u64));
        for placed in [Placed::strided(item, first, &steps), Placed::blocks(blocks)].into_iter().flatten() {
            prop_assert!(placed.bytes.end < MAX_BYTES && placed.shape.is_none_or(|shape| shape.size() < MAX_BYTES));
        }
    }
}

#[test]
fn neighbouring_blocks_are_one_piece() {
    let placed = Placed::even(16, vec![64, 80, 96, 0, 16, 200]).unwrap();
    let widths: Vec<_> = rects(placed.shape.as_ref(), None, 0..96).map(|rect| rect.width).collect();
    assert_eq!(widths, [48, 32, 16]);
}

#[test]
fn the_faces_and_combs_of_a_large_array_are_told_apart() {
    let apart = |one: Placed, other: Placed| {
        !overlap((&one.bytes, one.shape.as_ref()), (&other.bytes, other.shape.as_ref()))
    };
    let face = |first: u64| Placed::strided(8, 8 * first, &[(4094, 8 << 24), (4094, 8 << 12)]).unwrap();
    assert!(apart(face(0), face(1)) && !apart(face(0), face(4096)));
    let comb = |first: u64, step: i64| Placed::strided(8, 8 * first, &[(1 << 30, 8 * step)]).unwrap();
    assert!(apart(comb(0, 2), comb(1, 4)) && !apart(comb(0, 2), comb(2, 4)));
}
