//! Cuts a copy between two shapes into as few regular pieces as a single pass finds.

use std::ops::Range;

use super::{Kind, Shape};

/// A piece of a copy: `height` rows of `width` bytes. Each pair is for the source and then the destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rect {
    /// Of the first row.
    pub offsets: [u64; 2],
    /// From one row to the next.
    pub pitches: [i64; 2],
    /// In bytes.
    pub width: u64,
    /// In rows.
    pub height: u64,
}

impl Rect {
    /// The offsets of each row.
    pub fn rows(self) -> impl Iterator<Item = [u64; 2]> {
        (0..self.height as i64)
            .map(move |row| [0, 1].map(|end| self.offsets[end].wrapping_add_signed(row * self.pitches[end])))
    }

    /// From the lowest byte to the highest, at each end.
    pub fn bounds(self) -> [Range<u64>; 2] {
        [0, 1].map(|end| {
            let first = self.offsets[end];
            let last = first.wrapping_add_signed((self.height as i64 - 1) * self.pitches[end]);
            first.min(last)..first.max(last) + self.width
        })
    }

    fn is_continued_by(&self, next: &Self) -> bool {
        self.height == 1 && next.height == 1 && self.offsets.map(|offset| offset + self.width) == next.offsets
    }
}

/// Runs at regular distances, with which a shape goes on from some position.
struct Row {
    offset: u64,
    run: u64,
    count: u64,
    stride: i64,
}

impl Row {
    fn single(offset: u64, run: u64) -> Self {
        Self { offset, run, count: 1, stride: 0 }
    }

    /// How many pieces of `width` bytes it begins with, and how far apart.
    fn pieces(&self, width: u64) -> (u64, i64) {
        if self.run == width { (self.count, self.stride) } else { (self.run / width, width as i64) }
    }
}

impl Shape {
    fn row(&self, position: u64) -> Row {
        match &self.kind {
            Kind::Strided { run, steps } => {
                let (mut index, into) = (position / run, position % run);
                let (count, stride) = (steps[0].0 - index % steps[0].0, steps[0].1);
                let mut offset = self.bias + into as i64;
                for &(count, stride) in steps {
                    offset += (index % count) as i64 * stride;
                    index /= count;
                }
                Row {
                    offset: offset as u64,
                    run: run - into,
                    count: if into == 0 { count } else { 1 },
                    stride,
                }
            }
            Kind::Even { run, offsets } => {
                let (index, into) = (position / run, position % run);
                Row::single(offsets[index as usize].wrapping_add_signed(self.bias) + into, run - into)
            }
            Kind::Uneven { offsets, ends } => {
                let index = ends.partition_point(|&end| end <= position);
                let into = position - index.checked_sub(1).map_or(0, |before| ends[before]);
                Row::single(offsets[index].wrapping_add_signed(self.bias) + into, ends[index] - position)
            }
        }
    }
}

/// The pieces that copy some positions, in order. With no shape, an offset is the position.
pub fn rects<'a>(
    from: Option<&'a Shape>,
    to: Option<&'a Shape>,
    positions: Range<u64>,
) -> impl Iterator<Item = Rect> + 'a {
    let mut at = positions.start;
    let next = move || {
        let left = positions.end.checked_sub(at).filter(|&left| left > 0)?;
        let rows = [from, to].map(|shape| shape.map_or(Row::single(at, left), |shape| shape.row(at)));
        let width = rows[0].run.min(rows[1].run).min(left);
        let pieces = rows.each_ref().map(|row| row.pieces(width));
        let height = pieces[0].0.min(pieces[1].0).min(left / width);
        at += width * height;
        let pitches = pieces.map(|(_, pitch)| if height > 1 { pitch } else { 0 });
        Some(Rect { offsets: rows.map(|row| row.offset), pitches, width, height })
    };
    let mut plain = std::iter::from_fn(next).peekable();
    std::iter::from_fn(move || {
        let mut rect = plain.next()?;
        while let Some(next) = plain.next_if(|next| rect.is_continued_by(next)) {
            rect.width += next.width;
        }
        Some(rect)
    })
}
