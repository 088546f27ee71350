//! `streamwire bench latency`: half a round of a ping-pong.

mod rally;

use std::fmt::{self, Display};

use clap::Args;
use serde::Serialize;
use streamwire::{Comm, Memory, show_size};

use self::rally::{Calls, OnBuffers, OnSlices};
use super::capacity::Needs;
use super::kernels::Touch;
use super::memory::Allocator;
use super::pairs::{self, BATCHES, MOST_IN_A_GRAPH, Pair, Timing, Trial};
use super::{Benchmark, check_graph, warm_up};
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
    /// The rounds in a batch, or in a graph [default: 4 above 1 MiB, else 50 on a GPU and 2000 on the host]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=100_000_000))]
    rounds: Option<u32>,
    /// The calls that make up a round
    #[arg(long, default_value = "plain")]
    calls: Calls,
    /// Capture the rounds in a CUDA graph, and replay it
    #[arg(long)]
    graph: bool,
    /// The launches of the graph in a batch
    #[arg(long, requires = "graph", value_parser = clap::value_parser!(u32).range(1..=10_000), default_value_t = 2)]
    replays: u32,
}

impl Latency {
    /// The time of a hop by `send` and `recv`, at rank 0.
    pub fn hop_us(
        comm: &Comm,
        memory: Memory,
        allocator: Allocator,
        bytes: usize,
        rounds: u32,
    ) -> Result<Option<f64>> {
        let (sizes, rounds) = (vec![bytes], Some(rounds));
        let latency = Self { sizes, allocator, rounds, calls: Calls::Plain, graph: false, replays: 1 };
        Ok(latency.run(comm, memory)?.map(|hops| hops.results[0].hop_us))
    }

    fn largest(&self) -> usize {
        self.sizes.iter().copied().max().unwrap_or(0)
    }

    fn rounds(&self, memory: Memory, bytes: usize) -> u32 {
        self.rounds.unwrap_or(match memory {
            _ if bytes > 1 << 20 => 4,
            Memory::Device => 50,
            Memory::Host => 2000,
        })
    }

    fn replays(&self) -> Option<u32> {
        self.graph.then_some(self.replays)
    }

    /// How many persistent or captured sends a rank has at one size.
    fn requests(&self, memory: Memory, bytes: usize) -> u32 {
        match self.calls {
            Calls::Persistent => 1,
            Calls::Put => 0,
            _ if self.graph => self.rounds(memory, bytes),
            _ => 0,
        }
    }

    fn each_size(
        &self,
        memory: Memory,
        mut measure: impl FnMut(usize, usize, u32) -> Result<Option<Timing>>,
    ) -> Result<Vec<Hop>> {
        let mut hops = Vec::new();
        for (index, &bytes) in self.sizes.iter().enumerate() {
            let rounds = self.rounds(memory, bytes);
            let per_round = |seconds| seconds * 1e6 / f64::from(rounds * self.replays().unwrap_or(1));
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
        check_graph(self.graph, memory)?;
        if self.graph && self.rounds.is_some_and(|rounds| rounds > MOST_IN_A_GRAPH) {
            return Err(
                format!("a graph has at most {MOST_IN_A_GRAPH} rounds: use --replays for more").into()
            );
        }
        let held = self.sizes.iter().map(|&bytes| bytes as f64 * f64::from(self.requests(memory, bytes)));
        Ok(pairs::needs(ranks, memory, self.allocator, self.largest() as f64, 2.0)?
            .and_requests(memory, ranks as f64 * held.fold(0.0, f64::max)))
    }

    fn run(&self, comm: &Comm, memory: Memory) -> Result<Option<Hops>> {
        let pair = Pair::of(comm);
        let results =
            if (memory, self.allocator, self.calls) == (Memory::Host, Allocator::Plain, Calls::Plain) {
                let (mut outgoing, mut incoming) = (vec![0; self.largest()], vec![0; self.largest()]);
                self.each_size(memory, |index, bytes, rounds| {
                    let (outgoing, incoming) = (&mut outgoing[..bytes], &mut incoming[..bytes]);
                    pair.measure(index, bytes, &mut OnSlices { pair, rounds, outgoing, incoming })
                })?
            } else {
                let context = comm.device().filter(|_| memory == Memory::Device);
                let stream = context.map(|context| context.new_stream()).transpose()?;
                let allocate = || self.allocator.allocate(comm, stream.as_ref(), self.largest());
                let (outgoing, incoming) = (allocate()?, allocate()?);
                let gpu = stream.map(|stream| Touch::load(stream, &outgoing)).transpose()?;
                self.each_size(memory, |index, bytes, rounds| {
                    let buffers = [outgoing.slice(..bytes)?, incoming.slice(..bytes)?];
                    let mut trial = OnBuffers::new(pair, rounds, self.calls, buffers, gpu.as_ref())?;
                    if let Some((gpu, replays)) = gpu.as_ref().zip(self.replays()) {
                        trial.capture(gpu, replays)?;
                    }
                    if self.requests(memory, bytes) > 0 {
                        warm_up::until_mapped(comm, || Ok([trial.batch()?.path]))?;
                    }
                    pair.measure(index, bytes, &mut trial)
                })?
            };
        let Self { allocator, calls, graph, .. } = *self;
        let hops = Hops { allocator, calls, graph, replays: self.replays(), batches: BATCHES, results };
        Ok((comm.rank() == 0).then_some(hops))
    }
}

#[derive(Serialize)]
pub struct Hops {
    allocator: Allocator,
    calls: Calls,
    graph: bool,
    replays: Option<u32>,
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
        let calls = match self.calls {
            Calls::Plain => "send and recv",
            Calls::Exchange => "one exchange a round",
            Calls::Persistent => "persistent requests",
            Calls::Put => "put with a signal",
        };
        match self.replays {
            Some(replays) => writeln!(f, "  {calls}, in a graph; launches in a batch: {replays}"),
            None => writeln!(f, "  {calls}"),
        }?;
        let mut table = Table::new(["size", "rounds", "µs/hop", "host µs/round", "path"]);
        for hop in &self.results {
            let path = table.path(&hop.path);
            let [hop_us, host_us] = [hop.hop_us, hop.host_us_per_round].map(|time| format!("{time:.2}"));
            table.row([show_size(&(hop.bytes as u64)), hop.rounds.to_string(), hop_us, host_us, path]);
        }
        table.fmt(f)
    }
}
