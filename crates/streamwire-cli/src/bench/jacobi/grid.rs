//! How the cells are divided among the ranks. Axes are in the order x, y, z, and x varies fastest in memory.

use std::array;
use std::ops::Range;

use crate::Result;

/// A block has a lower and an upper face on each axis: face `2 * axis` and face `2 * axis + 1`.
pub const FACES: usize = 6;

/// Writes `[4, 2, 1]` as `4x2x1`.
pub fn show([x, y, z]: [usize; 3]) -> String {
    format!("{x}x{y}x{z}")
}

#[derive(Clone, Copy)]
pub struct Grid {
    pub cells: [usize; 3],
    pub ranks: [usize; 3],
}

/// One rank's cells.
#[derive(Clone, Copy)]
pub struct Block {
    pub origin: [usize; 3],
    pub size: [usize; 3],
    /// The rank beyond each face, if it is not the edge of the domain.
    pub neighbours: [Option<usize>; FACES],
}

impl Grid {
    /// The division with the least surface between ranks. Of equals, it cuts z first, whose faces are contiguous.
    pub fn new(cells: [usize; 3], ranks: usize) -> Result<Self> {
        let divisors = |number: usize| (1..=number).filter(move |&divisor| number.is_multiple_of(divisor));
        let surface = |[x, y, z]: [usize; 3]| {
            x * cells[1] * cells[2] + y * cells[0] * cells[2] + z * cells[0] * cells[1]
        };
        divisors(ranks)
            .flat_map(|x| divisors(ranks / x).map(move |y| [x, y, ranks / x / y]))
            .filter(|split| (0..3).all(|axis| split[axis] <= cells[axis]))
            .min_by_key(|&split| surface(split))
            .map(|ranks| Self { cells, ranks })
            .ok_or_else(|| {
                format!("no grid of {ranks} ranks gives each a part of {} cells", show(cells)).into()
            })
    }

    pub fn block(&self, rank: usize) -> Block {
        let strides = [1, self.ranks[0], self.ranks[0] * self.ranks[1]];
        let place: [usize; 3] = array::from_fn(|axis| rank / strides[axis] % self.ranks[axis]);
        let cut = |axis: usize, index: usize| self.cells[axis] * index / self.ranks[axis];
        Block {
            origin: array::from_fn(|axis| cut(axis, place[axis])),
            size: array::from_fn(|axis| cut(axis, place[axis] + 1) - cut(axis, place[axis])),
            neighbours: array::from_fn(|face| match (face / 2, face % 2) {
                (axis, 0) => (place[axis] > 0).then(|| rank - strides[axis]),
                (axis, _) => (place[axis] + 1 < self.ranks[axis]).then(|| rank + strides[axis]),
            }),
        }
    }
}

impl Block {
    pub fn len(&self) -> usize {
        self.size.iter().product()
    }

    /// The global position of each cell, in the order of memory.
    pub fn cells(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        let [xs, ys, zs] = array::from_fn(|axis| self.origin[axis]..self.origin[axis] + self.size[axis]);
        zs.flat_map(move |z| ys.clone().map(move |y| (y, z)))
            .flat_map(move |(y, z)| xs.clone().map(move |x| [x, y, z]))
    }

    /// The layer of cells just inside a face.
    pub fn layer(&self, face: usize) -> Self {
        let (mut layer, axis) = (*self, face / 2);
        layer.origin[axis] += face % 2 * (self.size[axis] - 1);
        layer.size[axis] = 1;
        layer
    }

    /// Where each face lies in a buffer of all six. Each starts on 256 bytes, which the widest copies need.
    pub fn faces(&self) -> [Range<usize>; FACES] {
        let mut end = 0usize;
        array::from_fn(|face| {
            let start = end.next_multiple_of(32);
            end = start + self.layer(face).len();
            start..end
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_cube_is_cut_along_every_axis_and_a_rod_along_its_length() {
        let ranks = |cells, ranks| Grid::new(cells, ranks).unwrap().ranks;
        assert_eq!([2, 4, 8].map(|count| ranks([64; 3], count)), [[1, 1, 2], [1, 2, 2], [2, 2, 2]]);
        assert_eq!(ranks([100, 2, 2], 4), [4, 1, 1]);
        assert!(Grid::new([2; 3], 5).is_err());
    }

    #[test]
    fn blocks_cover_each_cell_once_and_meet_their_neighbours() {
        for ranks in [1, 2, 3, 6, 7, 8, 12, 27] {
            let grid = Grid::new([7, 5, 9], ranks).unwrap();
            let cells: Vec<_> = (0..ranks).flat_map(|rank| grid.block(rank).cells()).collect();
            assert_eq!((cells.len(), cells.iter().collect::<HashSet<_>>().len()), (315, 315));
            for (rank, face) in (0..ranks).flat_map(|rank| (0..FACES).map(move |face| (rank, face))) {
                let block = grid.block(rank);
                let Some(other) = block.neighbours[face].map(|other| grid.block(other)) else { continue };
                assert_eq!(other.neighbours[face ^ 1], Some(rank));
                assert_eq!(other.layer(face ^ 1).size, block.layer(face).size);
            }
        }
    }
}
