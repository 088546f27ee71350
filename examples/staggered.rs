//! A halo exchange in which each side leaves as soon as it is computed, while a kernel works on the inside.
//!
//! The ranks form a ring, and each has some rows of an array. It runs on CUDA streams if there is a GPU, and on CPU
//! streams if not.
//!
//! ```sh
//! cargo build --example staggered
//! cargo run -- run -n 4 -- target/debug/examples/staggered
//! ```

use std::ops::Range;
use std::sync::Arc;

use streamwire::cudarc::driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use streamwire::cudarc::nvrtc::Ptx;
use streamwire::{Buffer, Comm, CpuStream, Field, Memory, Result, Stencil, Stream};

/// The first and the last row are the halo.
const ROWS: usize = 10;
const COLUMNS: usize = 4096;
const ROUNDS: u32 = 3;
/// The work on the inside, in each round.
const INSIDE_STEPS: u32 = 2000;

/// The work on the row that goes up or down. It differs, so no two sides are ready at the same time.
fn side_steps(rank: usize, direction: isize) -> u32 {
    (400 * (rank % 4) as isize + 300 + 200 * direction) as u32
}

fn main() -> Result<()> {
    let comm = streamwire::init()?;
    let memory = if comm.device().is_some() { Memory::Device } else { Memory::Host };
    let cells: Buffer<u32> = comm.alloc(ROWS * COLUMNS, memory)?;
    let rows = |rows: Range<usize>| cells.slice(rows.start * COLUMNS..rows.end * COLUMNS);
    cells.copy_from(&initial(comm.rank(), 0..ROWS))?;

    let halo =
        comm.halo(&[Field::new(&cells, &[ROWS, COLUMNS])?], &comm.grid(&[0], true)?, 1, Stencil::Faces)?;
    let (inside, workers) = (Worker::new(&comm)?, [Worker::new(&comm)?, Worker::new(&comm)?]);
    // Each side has a stream, the row that it sends, and the row that it receives.
    let sides = || halo.neighbours().iter().zip(&workers).zip([(1, 0), (ROWS - 2, ROWS - 1)]);

    // The host only queues. Nothing orders the three streams, since they share no row.
    for _ in 0..ROUNDS {
        inside.advance(&rows(2..ROWS - 2)?, INSIDE_STEPS)?;
        for ((neighbour, worker), (sent, _)) in sides() {
            worker.advance(&rows(sent..sent + 1)?, side_steps(comm.rank(), neighbour.direction()[0]))?;
            comm.on(worker.stream()).start_all(neighbour)?;
        }
        for ((neighbour, worker), _) in sides() {
            comm.on(worker.stream()).wait_all(neighbour)?;
        }
    }

    // Reading a row waits for the work on it, and fails if that has.
    let holds = |own: Range<usize>, mut expected: Vec<u32>, steps: u32| {
        advance(&mut expected, ROUNDS * steps);
        rows(own)?.to_vec().map(|found| assert!(found == expected, "a row is wrong"))
    };
    for ((neighbour, _), (sent, received)) in sides() {
        let (peer, theirs) = (neighbour.peer().expect("a ring has no edge"), ROWS - 1 - sent);
        holds(
            received..received + 1,
            initial(peer, theirs..theirs + 1),
            side_steps(peer, -neighbour.direction()[0]),
        )?;
    }
    holds(2..ROWS - 2, initial(comm.rank(), 2..ROWS - 2), INSIDE_STEPS)?;
    println!(
        "rank {} of {} has both halos after {ROUNDS} rounds in {memory:?} memory",
        comm.rank(),
        comm.size()
    );
    comm.close()
}

fn initial(rank: usize, rows: Range<usize>) -> Vec<u32> {
    (rows.start * COLUMNS..rows.end * COLUMNS).map(|cell| (rank * ROWS * COLUMNS + cell) as u32).collect()
}

/// The same as the kernel in kernels/staggered.cu.
fn advance(cells: &mut [u32], steps: u32) {
    for _ in 0..steps {
        cells
            .iter_mut()
            .for_each(|cell| *cell = (*cell ^ *cell >> 15).wrapping_mul(1_664_525).wrapping_add(1));
    }
}

/// A stream that can compute.
enum Worker {
    Cpu(CpuStream),
    Cuda(Arc<CudaStream>, CudaFunction),
}

impl Worker {
    fn new(comm: &Comm) -> Result<Self> {
        let Some(gpu) = comm.device() else { return CpuStream::new().map(Self::Cpu) };
        let ptx = Ptx::from_src(include_str!("../crates/streamwire-cli/ptx/staggered.sm_70.ptx"));
        Ok(Self::Cuda(gpu.new_stream()?, gpu.load_module(ptx)?.load_function("advance")?))
    }

    fn stream(&self) -> Stream<'_> {
        match self {
            Self::Cpu(stream) => stream.into(),
            Self::Cuda(stream, _) => stream.into(),
        }
    }

    fn advance(&self, cells: &Buffer<u32>, steps: u32) -> Result<()> {
        match self {
            Self::Cpu(stream) => stream.run(cells.writes(), move |cells| advance(cells, steps)),
            Self::Cuda(stream, kernel) => {
                let (guard, len, mut launch) =
                    (cells.write_on(stream)?, cells.len() as u32, stream.launch_builder(kernel));
                // SAFETY: these are the kernel's parameters, and it stays within the `len` cells that it is lent.
                unsafe { launch.arg(&guard).arg(&len).arg(&steps).launch(LaunchConfig::for_num_elems(len)) }?;
                Ok(())
            }
        }
    }
}
