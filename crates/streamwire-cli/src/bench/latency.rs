//! `streamwire bench latency`: half a round of a ping-pong.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Instant;

use clap::Args;
use serde::Serialize;
use streamwire::cudarc::driver::{CudaFunction, CudaStream, result, sys};
use streamwire::cudarc::nvrtc::Ptx;
use streamwire::{Buffer, Comm, Memory, Path, RecvBuf, SendBuf, show_size};

use super::Benchmark;
use super::capacity::Needs;
use super::memory::{self, Allocator};
use super::pairs::{self, BATCHES, Batch, DATA, Pair, Timing, Trial};
use super::pattern::Pattern;
use crate::Result;
use crate::output::{PathName, Table};

#[derive(Args)]
pub struct Latency {
    /// The sizes of the messages
    #[arg(long, value_delimiter = ',', value_parser = pairs::parse_size, default_value = "16,64K,1M,16M,256M")]
    sizes: Vec<usize>,
    /// Where the buffers come from
    #[arg(long, default_value = "plain")]
    allocator: Allocator,
    /// The rounds in a batch [default: 4 above 1 MiB, else 50 on a GPU and 2000 on the host]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=100_000_000))]
    rounds: Option<u32>,
}

impl Latency {
    fn largest(&self) -> usize {
        self.sizes.iter().copied().max().unwrap_or(0)
    }

    fn each_size(
        &self,
        memory: Memory,
        mut measure: impl FnMut(usize, usize, u32) -> Result<Option<Timing>>,
    ) -> Result<Vec<Hop>> {
        let mut hops = Vec::new();
        for (index, &bytes) in self.sizes.iter().enumerate() {
            let rounds = self.rounds.unwrap_or(match memory {
                _ if bytes > 1 << 20 => 4,
                Memory::Device => 50,
                Memory::Host => 2000,
            });
            let per_round = |seconds| seconds * 1e6 / f64::from(rounds);
            hops.extend(measure(index, bytes, rounds)?.map(|timing| Hop {
                bytes,
                rounds,
                hop_us: per_round(timing.seconds) / 2.0,
                host_us_per_round: per_round(timing.host_seconds),
                path: timing.path.into(),
            }));
        }
        Ok(hops)
    }
}

impl Benchmark for Latency {
    const NAME: &str = "latency";
    type Results = Hops;

    fn needs(&self, ranks: usize, memory: Memory) -> Result<Needs> {
        pairs::needs(ranks, memory, self.allocator, self.largest() as f64, 2.0)
    }

    fn run(&self, comm: &Comm, memory: Memory) -> Result<Option<Hops>> {
        let pair = Pair::of(comm);
        let results = if memory == Memory::Host && self.allocator == Allocator::Plain {
            let (mut outgoing, mut incoming) = (vec![0; self.largest()], vec![0; self.largest()]);
            self.each_size(memory, |index, bytes, rounds| {
                let (outgoing, incoming) = (&mut outgoing[..bytes], &mut incoming[..bytes]);
                pair.measure(index, bytes, &mut OnSlices { pair, rounds, outgoing, incoming })
            })?
        } else {
            let stream = comm.device().map(|context| context.new_stream()).transpose()?;
            let allocate = || self.allocator.allocate(comm, stream.as_ref(), self.largest());
            let (outgoing, incoming) = (allocate()?, allocate()?);
            let gpu = stream.map(|stream| Touch::load(stream, &outgoing)).transpose()?;
            self.each_size(memory, |index, bytes, rounds| {
                let (outgoing, incoming) = (outgoing.slice(..bytes)?, incoming.slice(..bytes)?);
                pair.measure(
                    index,
                    bytes,
                    &mut OnBuffers { pair, rounds, outgoing, incoming, gpu: gpu.as_ref() },
                )
            })?
        };
        Ok((comm.rank() == 0).then_some(Hops { allocator: self.allocator, batches: BATCHES, results }))
    }
}

impl Pair<'_> {
    /// Plays `rounds` of ping-pong, and returns what the last receive did.
    fn rally<R>(
        self,
        rounds: u32,
        mut send: impl FnMut() -> streamwire::Result<()>,
        mut receive: impl FnMut() -> streamwire::Result<R>,
    ) -> streamwire::Result<R> {
        let mut round = || {
            if self.leads {
                send()?;
                receive()
            } else {
                let received = receive()?;
                send().map(|()| received)
            }
        };
        (1..rounds).try_for_each(|_| round().map(drop))?;
        round()
    }

    fn send<'b>(self, data: impl Into<SendBuf<'b>>) -> streamwire::Result<()> {
        self.comm.send(data, self.peer, DATA)
    }

    fn recv<'b>(self, into: impl Into<RecvBuf<'b>>) -> streamwire::Result<Path> {
        self.comm.recv(into, self.peer, DATA).map(|status| status.path)
    }
}

/// Blocking calls on borrowed host memory.
struct OnSlices<'a> {
    pair: Pair<'a>,
    rounds: u32,
    outgoing: &'a mut [u8],
    incoming: &'a mut [u8],
}

impl Trial for OnSlices<'_> {
    fn fill(&mut self, pattern: Pattern) -> Result<()> {
        pattern.fill(self.outgoing);
        Ok(())
    }

    fn batch(&mut self) -> Result<Batch> {
        let pair = self.pair;
        let path =
            pair.rally(self.rounds, || pair.send(&*self.outgoing), || pair.recv(&mut *self.incoming))?;
        Ok(Batch { queued: None, path })
    }

    fn check(&self, pattern: Pattern, _: u32) -> Result<()> {
        pattern.check(self.incoming, 0)
    }
}

/// Stream-ordered calls with a kernel before each send, or without a GPU, blocking calls.
struct OnBuffers<'a> {
    pair: Pair<'a>,
    rounds: u32,
    outgoing: Buffer<u8>,
    incoming: Buffer<u8>,
    gpu: Option<&'a Touch>,
}

impl Trial for OnBuffers<'_> {
    fn fill(&mut self, pattern: Pattern) -> Result<()> {
        memory::fill(&self.outgoing, pattern)
    }

    fn batch(&mut self) -> Result<Batch> {
        let Self { pair, rounds, ref outgoing, ref incoming, gpu } = *self;
        let Some(gpu) = gpu else {
            return Ok(Batch {
                queued: None,
                path: pair.rally(rounds, || pair.send(outgoing), || pair.recv(incoming))?,
            });
        };
        let on = pair.comm.on(&gpu.stream);
        gpu.stream.context().bind_to_thread()?;
        let send = || gpu.launch().and_then(|()| on.send(outgoing, pair.peer, DATA));
        let receipt = pair.rally(rounds, send, || on.recv(incoming, pair.peer, DATA))?;
        let queued = Some(Instant::now());
        gpu.stream.synchronize()?;
        Ok(Batch { queued, path: receipt.status()?.path })
    }

    fn check(&self, pattern: Pattern, batches: u32) -> Result<()> {
        memory::check(&self.incoming, pattern, if self.gpu.is_some() { batches * self.rounds } else { 0 })
    }
}

/// The kernel that increments the first byte of the send buffer.
///
/// A small hop is bound by the host's cost of launching, so it is launched as a C program would: through the driver's
/// own call, with a pointer that is taken once.
struct Touch {
    stream: Arc<CudaStream>,
    function: CudaFunction,
    pointer: sys::CUdeviceptr,
    _target: Buffer<u8>,
}

impl Touch {
    fn load(stream: Arc<CudaStream>, target: &Buffer<u8>) -> Result<Self> {
        let module =
            stream.context().load_module(Ptx::from_src(include_str!("../../ptx/bench.sm_70.ptx")))?;
        let pointer = target.write_on(&stream)?.ptr();
        Ok(Self { stream, function: module.load_function("touch")?, pointer, _target: target.clone() })
    }

    fn launch(&self) -> streamwire::Result<()> {
        let (function, stream, mut pointer) =
            (self.function.cu_function(), self.stream.cu_stream(), self.pointer);
        // SAFETY: the kernel takes one pointer and writes one byte, which `_target` keeps alive. The buffer's sends
        // are on this stream, and the host writes it only after synchronising.
        Ok(unsafe {
            result::launch_kernel(function, (1, 1, 1), (1, 1, 1), 0, stream, &mut [(&raw mut pointer).cast()])
        }?)
    }
}

#[derive(Serialize)]
pub struct Hops {
    allocator: Allocator,
    batches: usize,
    results: Vec<Hop>,
}

#[derive(Serialize)]
struct Hop {
    bytes: usize,
    rounds: u32,
    hop_us: f64,
    host_us_per_round: f64,
    #[serde(flatten)]
    path: PathName,
}

impl Display for Hops {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new(["size", "rounds", "µs/hop", "host µs/round", "path"]);
        for hop in &self.results {
            let path = table.path(&hop.path);
            let [hop_us, host_us] = [hop.hop_us, hop.host_us_per_round].map(|time| format!("{time:.2}"));
            table.row([show_size(&(hop.bytes as u64)), hop.rounds.to_string(), hop_us, host_us, path]);
        }
        table.fmt(f)
    }
}
