//! Random layouts, each with a plain list of its bytes to check it against.

use std::ops::Range;

use streamwire::{Buffer, Layout};

use super::{BLANK, Dice, Kind, Outcome, Rank, assert_same, pattern};

/// Lengths with many divisors: inline, eager, long, and so long that kernels give the copy a launch of its own.
const LENS: [usize; 4] = [96, 5040, 120_960, 2_419_200];

impl Dice {
    /// The length of a message with a layout. Few are of the longest.
    pub fn spread_len(&mut self) -> usize {
        LENS[if self.below(40) == 0 { 3 } else { self.below(3) }]
    }

    pub fn divisor(&mut self, of: usize, within: Range<usize>) -> usize {
        let small = (1..=of.isqrt()).filter(|&small| of.is_multiple_of(small));
        let all: Vec<_> =
            small.flat_map(|small| [small, of / small]).filter(|one| within.contains(one)).collect();
        self.pick(&all)
    }

    /// Steps for an array of `item` bytes to an element, whose dimensions lie in any order and direction with gaps of
    /// whole `unit`s. Also gives where its first element is, and the memory that it takes.
    pub fn strides(&mut self, shape: &[usize], item: usize, unit: usize) -> (usize, Vec<isize>, usize) {
        let mut order: Vec<_> = (0..shape.len()).rev().collect();
        (self.below(2) == 0).then(|| self.shuffle(&mut order));
        let (mut first, mut strides, mut room) = (0, vec![0; shape.len()], item);
        for dimension in order {
            let (stride, backwards) = (room + unit * self.pick(&[0, 0, 1, 3]), self.below(4) == 0);
            strides[dimension] = if backwards { -(stride as isize) } else { stride as isize };
            first += usize::from(backwards) * (shape[dimension] - 1) * stride;
            room += (shape[dimension] - 1) * stride;
        }
        (first + unit, strides, room + 2 * unit)
    }
}

/// The indices of an array, in row-major order.
pub fn indices(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(|mut number: usize| {
        let mut index = shape.to_vec();
        index.iter_mut().rev().for_each(|len| (*len, number) = (number % *len, number / *len));
        index
    })
}

pub fn offset_of(index: &[usize], first: usize, strides: &[isize]) -> usize {
    first.wrapping_add_signed(index.iter().zip(strides).map(|(&at, stride)| at as isize * stride).sum())
}

/// Where a message lies in `room` bytes.
#[derive(Clone)]
pub struct Spread {
    pub layout: Layout,
    /// As `(start, len)`, in the message's order.
    blocks: Vec<(usize, usize)>,
    room: usize,
}

impl Spread {
    /// One of `len` bytes. A source may have a byte twice.
    pub fn new(rank: &Rank, dice: &mut Dice, len: usize, is_source: bool) -> Outcome<Self> {
        // A copy engine takes a call for each block, and a parked stream has room for only so many.
        let most = if rank.setup.no_sm() { 24 } else { dice.pick(&[24, 500, 6000]) };
        let (count, repeats) = (dice.divisor(len, 1..most), is_source && dice.below(6) == 0);
        let (item, style) = (len / count, dice.below(8));
        let unit = if dice.below(4) == 0 { 1 } else { 1 << item.trailing_zeros().min(4) };
        let (layout, blocks): (_, Vec<_>) = if style == 0 {
            (
                Layout::subarray::<u8>(&[unit + len], std::slice::from_ref(&(unit..unit + len))),
                vec![(unit, len)],
            )
        } else if style < 5 {
            let (mut shape, mut left) = (Vec::new(), count);
            for _ in 0..dice.below(9) {
                shape.push(
                    (2..8)
                        .cycle()
                        .skip(dice.below(6))
                        .take(6)
                        .find(|&len| left.is_multiple_of(len))
                        .unwrap_or(1),
                );
                left /= shape[shape.len() - 1];
            }
            shape.push(left);
            let (first, mut strides, _) = dice.strides(&shape, item, unit);
            repeats.then(|| strides[dice.below(shape.len())] = 0);
            let blocks = indices(&shape).map(|index| (offset_of(&index, first, &strides), item)).collect();
            (Layout::of_bytes(item, first, &shape, &strides), blocks)
        } else {
            let mut cuts: Vec<_> = (0..=count).map(|index| index * item).collect();
            if style > 5 {
                cuts[1..count].fill_with(|| dice.below(len / unit + 1) * unit);
                cuts.sort_unstable();
            }
            let mut end = unit;
            let place = |cut: &[usize]| {
                let start = if repeats && dice.below(3) == 0 { end / 2 } else { end + unit * dice.below(3) };
                end = end.max(start + cut[1] - cut[0]);
                (start, cut[1] - cut[0])
            };
            let mut blocks: Vec<_> = cuts.windows(2).map(place).collect();
            (dice.below(3) > 0).then(|| dice.shuffle(&mut blocks));
            let starts: Vec<_> = blocks.iter().map(|&(start, _)| start).collect();
            (
                if style > 5 { Layout::blocks::<u8>(&blocks) } else { Layout::indexed::<u8>(&starts, item) },
                blocks,
            )
        };
        let room = blocks.iter().map(|(start, len)| start + len).max().unwrap_or(0) + 16;
        Ok(Self { layout: layout?, blocks, room })
    }

    /// The message of a source whose memory holds the pattern of `seed`.
    pub fn message(&self, seed: u32) -> Vec<u8> {
        let memory = pattern(self.room, seed);
        self.blocks.iter().map(|&(start, len)| &memory[start..start + len]).collect::<Vec<_>>().concat()
    }

    /// Blank memory for it.
    pub fn place(self, rank: &Rank, kind: Kind) -> Outcome<Laid> {
        let whole = rank.blank(kind, self.room)?;
        Ok(Laid { selection: whole.select(&self.layout)?, whole, spread: self })
    }
}

/// A selection, and the memory around it.
pub struct Laid {
    pub spread: Spread,
    pub selection: Buffer<u8>,
    whole: Buffer<u8>,
}

impl Laid {
    pub fn fill(&self, seed: u32) -> Outcome {
        Ok(self.whole.copy_from(&pattern(self.whole.len(), seed))?)
    }

    /// Asserts that the selection begins with `message`, and that all other memory is blank. With `frozen`, the rest
    /// of the selection may hold anything.
    #[track_caller]
    pub fn assert_holds(&self, mut message: &[u8], frozen: bool) -> Outcome {
        let (actual, mut expected) = (self.whole.to_vec()?, vec![BLANK; self.whole.len()]);
        for &(start, len) in &self.spread.blocks {
            let (block, part) =
                (start..start + len, message.split_off(..len.min(message.len())).unwrap_or_default());
            frozen.then(|| expected[block.clone()].copy_from_slice(&actual[block]));
            expected[start..start + part.len()].copy_from_slice(part);
        }
        assert_same(&actual, &expected);
        Ok(())
    }
}
