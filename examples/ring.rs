//! An all-gather around a ring, on CUDA streams if there is a GPU and on CPU streams if not.
//!
//! ```sh
//! cargo build --example ring
//! cargo run -- run -n 4 -- target/debug/examples/ring
//! ```

use streamwire::{Buffer, Comm, CpuStream, Memory, Result, Stream};

/// The values that each rank contributes.
const BLOCK: usize = 10_000;

fn main() -> Result<()> {
    let comm = streamwire::init()?;
    let (values, place) = match comm.device() {
        Some(gpu) => (all_gather(&comm, (&gpu.new_stream()?).into(), Memory::Device)?, "a CUDA stream"),
        None => (all_gather(&comm, (&CpuStream::new()?).into(), Memory::Host)?, "a CPU stream"),
    };
    assert!(values.iter().copied().eq(0..(comm.size() * BLOCK) as u32), "a block went astray");
    println!("rank {} of {} gathered {} values on {place}", comm.rank(), comm.size(), values.len());
    comm.close()
}

fn all_gather(comm: &Comm, stream: Stream, memory: Memory) -> Result<Vec<u32>> {
    let (rank, size) = (comm.rank(), comm.size());
    let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);

    let all: Buffer<u32> = comm.alloc(size * BLOCK, memory)?;
    let block = |owner: usize| all.slice(owner % size * BLOCK..(owner % size + 1) * BLOCK);
    let own: Vec<u32> = (rank * BLOCK..(rank + 1) * BLOCK).map(|value| value as u32).collect();
    block(rank)?.copy_from(&own)?;

    // Each step passes on the block that the step before received. The stream orders them, so the host only queues.
    for step in 0..size - 1 {
        let (passed_on, arriving) = (block(rank + size - step)?, block(left + size - step)?);
        comm.on(stream).exchange([(&passed_on, right, 0)], [(&arriving, left, 0)])?;
    }

    // This waits for the queued receives, and fails if one of them did.
    all.to_vec()
}
