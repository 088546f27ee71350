//! `streamwire bench scatter`: one put of blocks that are scattered at both ends, beside one plain copy.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Instant;

use clap::Args;
use serde::Serialize;
use streamwire::cudarc::driver::{CudaStream, result};
use streamwire::{Buffer, Comm, Layout, Memory, Remote, show_size};

use super::Benchmark;
use super::capacity::Needs;
use super::memory::{self, Allocator};
use super::pairs::{self, BATCHES, Pair};
use super::pattern::{Pattern, scramble};
use crate::Result;
use crate::output::{PathName, Table};

#[derive(Args)]
pub struct Scatter {
    /// How many blocks there are
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1 << 24), default_value_t = 100_000)]
    blocks: u32,
    /// The size of each
    #[arg(long, value_parser = pairs::parse_size, default_value = "16K")]
    block_size: usize,
}

fn median(mut run: impl FnMut() -> Result<[f64; 2]>) -> Result<[f64; 2]> {
    run()?;
    let mut times = (0..BATCHES).map(|_| run()).collect::<Result<Vec<_>>>()?;
    times.sort_by(|one, other| one[0].total_cmp(&other[0]));
    Ok(times[BATCHES / 2])
}

/// The milliseconds until `work` is over, and until its call has returned.
fn time(stream: Option<&Arc<CudaStream>>, work: impl FnOnce() -> Result<()>) -> Result<[f64; 2]> {
    let start = Instant::now();
    work()?;
    let called = start.elapsed();
    stream.map_or(Ok(()), |stream| stream.synchronize())?;
    Ok([start.elapsed(), called].map(|time| time.as_secs_f64() * 1e3))
}

impl Scatter {
    /// Where each block starts, in an order that depends on `rank`.
    fn starts(&self, rank: usize) -> Vec<usize> {
        let mut starts: Vec<_> = (0..self.blocks as usize).map(|block| block * self.block_size).collect();
        starts.sort_by_cached_key(|&start| scramble(2 * start as u64 + rank as u64));
        starts
    }

    /// Both layouts are made anew, as they would be for each request of a server's.
    fn put(
        &self,
        comm: &Comm,
        stream: Option<&Arc<CudaStream>>,
        remote: &Remote,
        data: &Buffer<u8>,
        starts: &[Vec<usize>; 2],
    ) -> Result<()> {
        let [from, to] = starts.each_ref().map(|starts| Layout::indexed::<u8>(starts, self.block_size));
        let (from, to) = (data.select(&from?)?, to?);
        Ok(match stream {
            Some(stream) => {
                comm.on(stream).put(remote, &from, &to).and_then(|()| comm.on(stream).flush(remote))
            }
            None => remote.put(&from, &to).and_then(|()| remote.flush()),
        }?)
    }

    fn check(&self, arrived: &Buffer<u8>, [from, to]: &[Vec<usize>; 2]) -> Result<()> {
        let (arrived, mut sorted) = (arrived.to_vec()?, vec![0; arrived.len()]);
        for (&from, &to) in from.iter().zip(to) {
            sorted[from..][..self.block_size].copy_from_slice(&arrived[to..][..self.block_size]);
        }
        Pattern::new(0, 0).check(&sorted, 0)
    }
}

fn copy(stream: Option<&Arc<CudaStream>>, from: &Buffer<u8>, to: &Buffer<u8>) -> Result<()> {
    let Some(stream) = stream else { return Ok(to.copy_from(&from.read()?)?) };
    let (source, destination) = (from.read_on(stream)?, to.write_on(stream)?);
    // SAFETY: both buffers are this long, and are lent to the stream.
    Ok(unsafe { result::memcpy_dtod_async(destination.ptr(), source.ptr(), from.len(), stream.cu_stream()) }?)
}

impl Benchmark for Scatter {
    const NAME: &str = "scatter";
    type Results = Times;

    fn needs(&self, ranks: usize, memory: Memory) -> Result<Needs> {
        if ranks != 2 || self.block_size == 0 {
            return Err("this benchmark needs two ranks, and blocks of at least one byte".into());
        }
        let bytes = f64::from(self.blocks) * self.block_size as f64;
        let (host, device) = if memory == Memory::Host { (5.0, 0.0) } else { (2.0, 3.0) };
        Ok(Needs { host: host * bytes, device: device * bytes })
    }

    fn run(&self, comm: &Comm, _: Memory) -> Result<Option<Times>> {
        let (pair, bytes) = (Pair::of(comm), self.blocks as usize * self.block_size);
        let stream = comm.device().map(|context| context.new_stream()).transpose()?;
        let (stream, starts) = (stream.as_ref(), [self.starts(0), self.starts(1)]);
        let allocate = || Allocator::Plain.allocate(comm, stream, bytes);
        let data = allocate()?;
        let (_region, remote) = pair.share(&if pair.leads { data.slice(..0)? } else { data.clone() })?;
        if !pair.leads {
            comm.barrier()?;
            self.check(&data, &starts)?;
            return Ok(comm.barrier().map(|()| None)?);
        }
        let spare = allocate()?;
        memory::fill(&data, Pattern::new(0, 0))?;
        let [copy_ms, _] = median(|| time(stream, || copy(stream, &data, &spare)))?;
        let [put_ms, host_ms] = median(|| time(stream, || self.put(comm, stream, &remote, &data, &starts)))?;
        // The second follows the peer's check.
        comm.barrier().and_then(|()| comm.barrier())?;
        let Self { blocks, block_size } = *self;
        Ok(Some(Times {
            blocks,
            block_size,
            put_ms,
            host_ms,
            copy_ms,
            ratio: put_ms / copy_ms,
            path: remote.path().into(),
        }))
    }
}

#[derive(Serialize)]
pub struct Times {
    blocks: u32,
    block_size: usize,
    put_ms: f64,
    host_ms: f64,
    copy_ms: f64,
    ratio: f64,
    #[serde(flatten)]
    path: PathName,
}

impl Display for Times {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table =
            Table::new(["blocks", "size", "put ms", "of that host ms", "copy ms", "ratio", "path"]);
        let times =
            [self.put_ms, self.host_ms, self.copy_ms, self.ratio].map(|number| format!("{number:.3}"));
        let (sizes, path) =
            ([self.blocks.to_string(), show_size(&(self.block_size as u64))], table.path(&self.path));
        table.row(sizes.into_iter().chain(times).chain([path]));
        table.fmt(f)
    }
}
