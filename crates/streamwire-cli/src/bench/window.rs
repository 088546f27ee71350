//! `streamwire bench bandwidth` and `rate`: windows of `isend` and `irecv`, each answered by one byte.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use clap::Args;
use serde::Serialize;
use streamwire::cudarc::driver::CudaStream;
use streamwire::{Buffer, Comm, Memory, Path, show_size};

use super::Benchmark;
use super::capacity::Needs;
use super::memory::{self, Allocator};
use super::pairs::{self, BATCHES, Batch, Pair, Trial};
use super::pattern::Pattern;
use crate::Result;
use crate::output::{PathName, Table};

/// Unless told otherwise, a window holds no more than this, or else one message.
const WINDOW_BYTES: usize = 64 << 20;
/// And a batch moves about this much.
const BATCH_BYTES: usize = 256 << 20;

#[derive(Args)]
pub struct Bandwidth {
    /// The sizes of the messages
    #[arg(long, value_delimiter = ',', value_parser = pairs::parse_size, default_value = "64K,1M,16M,256M")]
    sizes: Vec<usize>,
    #[command(flatten)]
    windows: Windows,
}

#[derive(Args)]
pub struct Rate {
    /// The sizes of the messages
    #[arg(long, value_delimiter = ',', value_parser = pairs::parse_size, default_value = "16,256,4K")]
    sizes: Vec<usize>,
    #[command(flatten)]
    windows: Windows,
}

macro_rules! benchmark {
    ($type:ty, $name:literal) => {
        impl Benchmark for $type {
            const NAME: &str = $name;
            type Results = Flows;

            fn needs(&self, ranks: usize, memory: Memory) -> Result<Needs> {
                self.windows.needs(&self.sizes, ranks, memory)
            }

            fn run(&self, comm: &Comm, memory: Memory) -> Result<Option<Flows>> {
                self.windows.run(&self.sizes, comm, memory)
            }
        }
    };
}

benchmark!(Bandwidth, "bandwidth");
benchmark!(Rate, "rate");

#[derive(Args)]
struct Windows {
    /// Where the buffers come from
    #[arg(long, default_value = "plain")]
    allocator: Allocator,
    /// The messages in flight at once [default: 64, or as many as fit in 64 MiB]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=16_384))]
    window: Option<u16>,
    /// The threads of each rank that make calls, each with a window, a tag and on a GPU a stream of its own
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=64), default_value_t = 1)]
    callers: u16,
    /// The windows in a batch [default: enough for 256 MiB, from 2 to 20 on a GPU and to 500 on the host]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=100_000_000))]
    rounds: Option<u32>,
}

impl Windows {
    fn window(&self, bytes: usize) -> usize {
        self.window.map_or((WINDOW_BYTES / bytes.max(1)).clamp(1, 64), usize::from)
    }

    /// The bytes of the largest window.
    fn largest(&self, sizes: &[usize]) -> f64 {
        sizes.iter().map(|&bytes| bytes as f64 * self.window(bytes) as f64).fold(0.0, f64::max)
    }

    fn needs(&self, sizes: &[usize], ranks: usize, memory: Memory) -> Result<Needs> {
        pairs::needs(ranks, memory, self.allocator, self.largest(sizes), self.callers.into())
    }

    fn run(&self, sizes: &[usize], comm: &Comm, memory: Memory) -> Result<Option<Flows>> {
        let caller = |_| -> Result<_> {
            let stream = comm.device().map(|context| context.new_stream()).transpose()?;
            let allocate = |len| self.allocator.allocate(comm, stream.as_ref(), len);
            Ok(Caller { area: allocate(self.largest(sizes) as usize)?, answer: allocate(1)?, stream })
        };
        let (pair, callers) = (Pair::of(comm), (0..self.callers).map(caller).collect::<Result<Vec<_>>>()?);
        let mut results = Vec::new();
        for (index, &bytes) in sizes.iter().enumerate() {
            let (window, most) = (self.window(bytes), if memory == Memory::Host { 500 } else { 20 });
            let rounds = self.rounds.unwrap_or((BATCH_BYTES / (window * bytes).max(1)).clamp(2, most) as u32);
            let windows = callers.iter().zip(0..).map(|(Caller { stream, area, answer }, tag)| {
                let whole = area.slice(..window * bytes)?;
                let messages = memory::parts(&whole, window)?;
                Ok(Window { pair, stream: stream.as_ref(), tag, rounds, whole, messages, answer })
            });
            let mut trial = windows.collect::<Result<Vec<_>>>()?;
            results.extend(pair.measure(index, bytes, &mut trial)?.map(|timing| {
                let in_a_round = comm.size() / 2 * callers.len() * window;
                let messages_per_s = in_a_round as f64 * f64::from(rounds) / timing.seconds;
                let gb_per_s = messages_per_s * bytes as f64 / 1e9;
                Flow { bytes, window, rounds, gb_per_s, messages_per_s, path: timing.path.into() }
            }));
        }
        let Self { allocator, callers, .. } = *self;
        Ok((comm.rank() == 0).then_some(Flows { allocator, callers, batches: BATCHES, results }))
    }
}

/// What one calling thread keeps from size to size.
struct Caller {
    stream: Option<Arc<CudaStream>>,
    area: Buffer<u8>,
    answer: Buffer<u8>,
}

/// The leader sends, and its peer receives. Each message has its own part of `whole`, so that all are checked.
struct Window<'a> {
    pair: Pair<'a>,
    stream: Option<&'a Arc<CudaStream>>,
    tag: u32,
    rounds: u32,
    whole: Buffer<u8>,
    messages: Vec<Buffer<u8>>,
    answer: &'a Buffer<u8>,
}

impl Window<'_> {
    fn on_the_host(&self) -> Result<Batch> {
        let Pair { comm, peer, leads } = self.pair;
        let (mut requests, mut path) = (Vec::with_capacity(self.messages.len()), Path::Null);
        for _ in 0..self.rounds {
            for message in &self.messages {
                requests.push(if leads {
                    comm.isend(message, peer, self.tag)
                } else {
                    comm.irecv(message, peer, self.tag)
                }?);
            }
            for request in requests.drain(..) {
                path = request.wait()?.path;
            }
            if leads {
                comm.recv(self.answer, peer, self.tag).map(drop)
            } else {
                comm.send(self.answer, peer, self.tag)
            }?;
        }
        Ok(Batch { queued: None, path })
    }

    fn on_a_stream(&self, stream: &Arc<CudaStream>) -> Result<Batch> {
        let (on, Pair { peer, leads, .. }) = (self.pair.comm.on(stream), self.pair);
        let (mut requests, mut last) = (Vec::with_capacity(self.messages.len()), None);
        for _ in 0..self.rounds {
            for message in &self.messages {
                requests.push(if leads {
                    on.isend(message, peer, self.tag)
                } else {
                    on.irecv(message, peer, self.tag)
                }?);
            }
            for request in requests.drain(..) {
                last = Some(request.wait()?);
            }
            if leads {
                on.recv(self.answer, peer, self.tag).map(drop)
            } else {
                on.send(self.answer, peer, self.tag)
            }?;
        }
        let queued = Some(Instant::now());
        stream.synchronize()?;
        let status = last.map(|receipt| receipt.status()).transpose()?;
        Ok(Batch { queued, path: status.map_or(Path::Null, |status| status.path) })
    }
}

/// Those of all callers. The first runs on the rank's own thread.
impl Trial for Vec<Window<'_>> {
    fn fill(&mut self, pattern: Pattern) -> Result<()> {
        self.iter().try_for_each(|one| {
            memory::fill(if one.pair.leads { &one.whole } else { one.answer }, pattern.of_caller(one.tag))
        })
    }

    fn batch(&mut self) -> Result<Batch> {
        let run =
            |one: &Window<'_>| one.stream.map_or_else(|| one.on_the_host(), |stream| one.on_a_stream(stream));
        thread::scope(|scope| {
            let others: Vec<_> = self[1..].iter().map(|one| scope.spawn(|| run(one))).collect();
            let others = others.into_iter().map(|other| other.join().expect("a caller does not panic"));
            others.fold(run(&self[0]), |first, other| other.and(first))
        })
    }

    fn check(&self, pattern: Pattern, _: u32) -> Result<()> {
        self.iter().try_for_each(|one| {
            memory::check(if one.pair.leads { one.answer } else { &one.whole }, pattern.of_caller(one.tag), 0)
        })
    }
}

#[derive(Serialize)]
pub struct Flows {
    allocator: Allocator,
    callers: u16,
    batches: usize,
    results: Vec<Flow>,
}

/// The rates are those of all pairs and callers together.
#[derive(Serialize)]
struct Flow {
    bytes: usize,
    window: usize,
    rounds: u32,
    gb_per_s: f64,
    messages_per_s: f64,
    #[serde(flatten)]
    path: PathName,
}

impl Display for Flows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.callers > 1 {
            writeln!(f, "  {} calling threads in each rank", self.callers)?;
        }
        let mut table = Table::new(["size", "window", "rounds", "GB/s", "messages/s", "path"]);
        for flow in &self.results {
            let path = table.path(&flow.path);
            table.row([
                show_size(&(flow.bytes as u64)),
                flow.window.to_string(),
                flow.rounds.to_string(),
                format!("{:.3}", flow.gb_per_s),
                format!("{:.0}", flow.messages_per_s),
                path,
            ]);
        }
        table.fmt(f)
    }
}
