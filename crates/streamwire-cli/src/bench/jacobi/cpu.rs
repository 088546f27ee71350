//! The stencil on a CPU stream.

use streamwire::{CpuStream, Memory, Stream};

use super::grid::Block;
use super::solver::{Arrays, Backend};
use crate::Result;

impl Backend for CpuStream {
    const MEMORY: Memory = Memory::Host;

    fn stream(&self) -> Stream<'_> {
        self.into()
    }

    fn sweep(&self, &block: &Block, arrays: &Arrays) -> Result<()> {
        let access =
            (arrays.field.reads(), arrays.incoming.reads(), arrays.next.writes(), arrays.outgoing.writes());
        Ok(self.run(access, move |(field, incoming, next, outgoing)| {
            sweep(&block, field, incoming, next, outgoing)
        })?)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(CpuStream::synchronize(self)?)
    }
}

/// Adds in the same order as kernels/jacobi.cu, so that both give the same bits.
fn sweep(block: &Block, field: &[f64], incoming: &[f64], next: &mut [f64], outgoing: &mut [f64]) {
    let [nx, ny, nz] = block.size;
    let [west, east, south, north, below, above] = block.faces().map(|face| face.start);
    let row = |y: usize, z: usize| &field[(z * ny + y) * nx..][..nx];
    let halo = |face: usize, index: usize| &incoming[face + index * nx..][..nx];

    for (index, new) in next.chunks_exact_mut(nx).enumerate() {
        let (y, z) = (index % ny, index / ny);
        let centre = row(y, z);
        let s = if y > 0 { row(y - 1, z) } else { halo(south, z) };
        let n = if y + 1 < ny { row(y + 1, z) } else { halo(north, z) };
        let b = if z > 0 { row(y, z - 1) } else { halo(below, y) };
        let a = if z + 1 < nz { row(y, z + 1) } else { halo(above, y) };
        let mean = |x: usize, w: f64, e: f64| (centre[x] + w + e + s[x] + n[x] + b[x] + a[x]) * (1.0 / 7.0);

        // The ends are apart so that the loop has no branch, and vectorises.
        for x in 1..nx - 1 {
            new[x] = mean(x, centre[x - 1], centre[x + 1]);
        }
        for x in [0, nx - 1] {
            let w = if x > 0 { centre[x - 1] } else { incoming[west + index] };
            let e = if x + 1 < nx { centre[x + 1] } else { incoming[east + index] };
            new[x] = mean(x, w, e);
        }

        (outgoing[west + index], outgoing[east + index]) = (new[0], new[nx - 1]);
        for (touches, face, at) in
            [(y == 0, south, z), (y + 1 == ny, north, z), (z == 0, below, y), (z + 1 == nz, above, y)]
        {
            if touches {
                outgoing[face + at * nx..][..nx].copy_from_slice(new);
            }
        }
    }
}
