//! Whether two messages share a byte of memory, or one has a byte twice.
//!
//! For strides that is a knapsack problem. Those of real arrays nest, and take a few tries for each dimension.

use std::cmp::Reverse;
use std::ops::{Range, RangeInclusive};

use smallvec::SmallVec;

use super::{Flaw, Kind, Shape, Step, rects};

/// A search that takes more tries is given up, after some tens of milliseconds.
const TRIES: u32 = 1 << 20;

/// Any multiple of `stride`, from `least` times to `most` times.
#[derive(Clone, Copy)]
struct Term {
    stride: i64,
    least: i64,
    most: i64,
}

type Terms = SmallVec<[Term; 8]>;

fn gcd(one: i64, other: i64) -> i64 {
    if other == 0 { one } else { gcd(other, one % other) }
}

/// Whether some sum of the terms, which are sorted with the longest stride first, is within `target`.
fn reaches(terms: &[Term], target: RangeInclusive<i64>, tries: &mut u32) -> Result<bool, Flaw> {
    let (low, high) = target.into_inner();
    let Some((term, rest)) = terms.split_first() else { return Ok(low <= 0 && 0 <= high) };
    *tries = tries.checked_sub(1).ok_or(Flaw::TooIntricate)?;
    let sum = |times: fn(&Term) -> i64| rest.iter().map(|term| term.stride * times(term)).sum::<i64>();
    let first = (-(sum(|term| term.most) - low).div_euclid(term.stride)).max(term.least);
    let last = (high - sum(|term| term.least)).div_euclid(term.stride).min(term.most);
    if last - first > 2 {
        let common = terms.iter().fold(0, |common, term| gcd(term.stride, common));
        if high.div_euclid(common) * common < low {
            return Ok(false);
        }
    }
    for times in first..=last {
        if reaches(rest, low - times * term.stride..=high - times * term.stride, tries)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The differences between the start of a run of `one` and the start of a run of `other`, each from its lowest.
fn differences(one: &[Step], other: &[Step]) -> Terms {
    let term = |&(count, stride): &Step, sign: i64| {
        let farthest = sign * (count as i64 - 1);
        Term { stride: stride.abs(), least: farthest.min(0), most: farthest.max(0) }
    };
    let all = one.iter().map(|step| term(step, 1)).chain(other.iter().map(|step| term(step, -1)));
    let mut terms: Terms = all.filter(|term| term.stride != 0).collect();
    terms.sort_unstable_by_key(|term| Reverse(term.stride));
    terms.dedup_by(|next, kept| {
        let is_same = next.stride == kept.stride;
        if is_same {
            (kept.least, kept.most) = (kept.least + next.least, kept.most + next.most);
        }
        is_same
    });
    terms
}

fn strides_repeat(run: u64, steps: &[Step]) -> Result<bool, Flaw> {
    let term = |&(count, stride): &Step| Term {
        stride: stride.abs(),
        least: 1 - count as i64,
        most: count as i64 - 1,
    };
    let mut terms: Terms = steps.iter().map(term).collect();
    terms.sort_unstable_by_key(|term| Reverse(term.stride));
    if terms.iter().any(|term| term.stride < run as i64) {
        return Ok(true);
    }
    // Two runs differ first in some dimension, and one of them is the later there.
    let mut tries = TRIES;
    for first in 0..terms.len() {
        terms[first].least = 1;
        if reaches(&terms[first..], 1 - run as i64..=run as i64 - 1, &mut tries)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The answer for blocks that lie on a grid of their own length, and not too thinly, which takes no sorting.
fn cells_repeat(shape: &Shape, run: u64, offsets: &[u64]) -> Option<bool> {
    let words = (shape.reach / run).div_ceil(64) as usize;
    let mut taken = (words <= 4 * offsets.len()).then(|| vec![0u64; words])?;
    let shift = run.is_power_of_two().then(|| run.trailing_zeros());
    let (mut repeats, mut astray) = (0, 0);
    for offset in offsets.iter().map(|offset| offset.wrapping_add_signed(shape.bias)) {
        let cell = shift.map_or_else(|| offset / run, |shift| offset >> shift);
        let (word, bit) = (&mut taken[cell as usize / 64], 1 << (cell % 64));
        (repeats, astray) = (repeats | *word & bit, astray | (offset - cell * run));
        *word |= bit;
    }
    (astray == 0).then_some(repeats != 0)
}

impl Shape {
    /// The bytes that a list of blocks covers, as ranges that are apart and in order.
    fn covered(&self) -> &[Range<u64>] {
        self.sorted.get_or_init(|| {
            let runs = rects(Some(self), None, 0..self.len).map(|rect| rect.bounds()[0].clone());
            let mut runs: Vec<_> = runs.collect();
            runs.sort_unstable_by_key(|run| run.start);
            runs.dedup_by(|next, kept| {
                let touches = next.start <= kept.end;
                if touches {
                    kept.end = kept.end.max(next.end);
                }
                touches
            });
            runs
        })
    }

    /// Fails unless each byte of the message has a place of its own, as a destination needs.
    pub fn check_distinct(&self) -> Result<(), Flaw> {
        *self.distinct.get_or_init(|| {
            let by_sorting = || self.covered().iter().map(|run| run.end - run.start).sum::<u64>() < self.len;
            let repeats = match &self.kind {
                _ if self.len > self.reach => true,
                Kind::Strided { run, steps } => strides_repeat(*run, steps)?,
                Kind::Even { run, offsets } => cells_repeat(self, *run, offsets).unwrap_or_else(by_sorting),
                Kind::Uneven { .. } => by_sorting(),
            };
            if repeats { Err(Flaw::Overlaps) } else { Ok(()) }
        })
    }
}

/// A message, by the bytes from its lowest to its highest, and its shape.
type Spread<'a> = (&'a Range<u64>, Option<&'a Shape>);

/// Its runs' length and steps, unless it is a list.
fn regular<'a>((bytes, shape): Spread<'a>) -> Option<(u64, &'a [Step])> {
    match shape.map(|shape| &shape.kind) {
        None => Some((bytes.end - bytes.start, &[])),
        Some(Kind::Strided { run, steps }) => Some((*run, steps)),
        Some(_) => None,
    }
}

fn meet(one: Spread<'_>, other: Spread<'_>, tries: &mut u32) -> Result<bool, Flaw> {
    if one.0.start.max(other.0.start) >= one.0.end.min(other.0.end) {
        return Ok(false);
    }
    match (regular(one), regular(other), one.1) {
        (Some((run, steps)), Some((other_run, other_steps)), _) => {
            let gap = other.0.start as i64 - one.0.start as i64;
            reaches(
                &differences(steps, other_steps),
                gap + 1 - run as i64..=gap + other_run as i64 - 1,
                tries,
            )
        }
        (None, _, Some(list)) => {
            let (start, runs) = (one.0.start, list.covered());
            let near = &runs[runs.partition_point(|run| start + run.end <= other.0.start)..];
            for run in near.iter().take_while(|run| start + run.start < other.0.end) {
                *tries += 8;
                if meet(other, (&(start + run.start..start + run.end), None), tries)? {
                    return Ok(true);
                }
            }
            Ok(false)
        }
        _ => meet(other, one, tries),
    }
}

/// Whether two messages in the same memory share a byte. Strides that are too intricate to tell count as doing so.
pub fn overlap(one: Spread<'_>, other: Spread<'_>) -> bool {
    meet(one, other, &mut { TRIES }).unwrap_or(true)
}
