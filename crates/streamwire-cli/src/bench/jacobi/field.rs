//! The field that the solver starts from, and the comparison of the one that it ends with.

use streamwire::Comm;

use super::grid::{FACES, Grid};
use crate::Result;
use crate::bench::pattern::scramble;

/// The tags below it are the halos'.
const GATHER: u32 = FACES as u32;

/// Noise from 1 to 2. No two cells are alike and none is zero, so a swapped or missing halo changes the result. With
/// zero boundaries the field only decays and never settles, so a stale halo changes it too.
pub fn initial([x, y, z]: [usize; 3]) -> f64 {
    f64::from_bits(1f64.to_bits() | scramble((z << 40 | y << 20 | x) as u64 + 1) >> 12)
}

/// Gives rank 0 the blocks of all ranks, in rank order.
pub fn gather(comm: &Comm, grid: &Grid, own: Vec<f64>) -> Result<Option<Vec<Vec<f64>>>> {
    if comm.rank() > 0 {
        comm.send(&own, 0, GATHER)?;
        return Ok(None);
    }
    let mut blocks = vec![own];
    for rank in 1..comm.size() {
        blocks.push(vec![0.0; grid.block(rank).len()]);
        comm.recv(&mut blocks[rank], rank, GATHER)?;
    }
    Ok(Some(blocks))
}

/// Fails unless every cell of every block has the bits that it has in `whole`.
pub fn compare(grid: &Grid, blocks: &[Vec<f64>], whole: &[f64]) -> Result<()> {
    let [nx, ny, _] = grid.cells;
    let cells = blocks.iter().enumerate().flat_map(|(rank, values)| {
        let cells = grid.block(rank).cells().zip(values);
        cells.map(move |(cell @ [x, y, z], &found)| (rank, cell, found, whole[(z * ny + y) * nx + x]))
    });
    let mut wrong = cells.filter(|(.., found, expected)| found.to_bits() != expected.to_bits());
    let Some((rank, cell, found, expected)) = wrong.next() else { return Ok(()) };
    let (count, all) = (1 + wrong.count(), whole.len());
    Err(format!(
        "the field differs from a one-rank run in {count} of {all} cells: cell {cell:?} on rank {rank} is \
         {found:e}, not {expected:e}"
    )
    .into())
}

/// Lets runs be compared that share no process: one on a GPU and one on the host, for instance.
pub fn checksum(whole: &[f64]) -> String {
    format!("{:016x}", whole.iter().fold(0, |sum, value| scramble(sum ^ value.to_bits())))
}
