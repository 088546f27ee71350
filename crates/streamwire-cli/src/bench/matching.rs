//! `streamwire bench matching`: the cost of a message that has to be found among many.

use std::fmt::{self, Display};

use clap::Args;
use serde::Serialize;
use streamwire::{Buffer, Comm, Memory, Path, Source, show_size};

use super::Benchmark;
use super::capacity::Needs;
use super::memory::{self, Allocator};
use super::pairs::{self, BATCHES, Batch, Pair, Trial};
use super::pattern::Pattern;
use crate::Result;
use crate::output::{PathName, Table};

/// Within the limit on a rank's unfinished transfers.
const DEEPEST: i64 = 30_000;
/// Unless told otherwise, a batch has about this many messages, or fewer if that makes this many bytes.
const BATCH_MESSAGES: usize = 50_000;
const BATCH_BYTES: usize = 256 << 20;

#[derive(Args)]
pub struct Matching {
    /// How many receives or messages wait at once
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..=DEEPEST), default_value = "1000,10000")]
    depths: Vec<u32>,
    /// The size of the messages
    #[arg(long, value_parser = pairs::parse_size, default_value = "16")]
    size: usize,
    /// The rounds in a batch [default: enough for 50,000 messages or 256 MiB]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=100_000_000))]
    rounds: Option<u32>,
}

/// Which calls are all made before any of the other end's.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Waiting {
    Receives,
    Messages,
}

#[derive(Clone, Copy, Serialize)]
struct Case {
    waiting: Waiting,
    any_source: bool,
    depth: u32,
    rounds: u32,
}

impl Matching {
    fn cases(&self) -> impl Iterator<Item = Case> {
        let kinds = [Waiting::Receives, Waiting::Messages].map(|waiting| [(waiting, false), (waiting, true)]);
        let messages = BATCH_MESSAGES.min(BATCH_BYTES / self.size.max(1)).max(1) as u32;
        kinds.into_iter().flatten().flat_map(move |(waiting, any_source)| {
            let rounds = move |depth| self.rounds.unwrap_or(messages.div_ceil(depth));
            self.depths.iter().map(move |&depth| Case { waiting, any_source, depth, rounds: rounds(depth) })
        })
    }

    fn largest(&self) -> f64 {
        self.size as f64 * f64::from(self.depths.iter().copied().max().unwrap_or(0))
    }
}

impl Benchmark for Matching {
    const NAME: &str = "matching";
    const USES_GPU: bool = false;
    type Results = Searches;

    fn needs(&self, ranks: usize, memory: Memory) -> Result<Needs> {
        pairs::needs(ranks, memory, Allocator::Plain, self.largest(), 1.0)
    }

    fn run(&self, comm: &Comm, _: Memory) -> Result<Option<Searches>> {
        let (pair, bytes) = (Pair::of(comm), self.size);
        let area = Allocator::Plain.allocate(comm, None, self.largest() as usize)?;
        let mut results = Vec::new();
        for (index, case) in self.cases().enumerate() {
            let whole = area.slice(..case.depth as usize * bytes)?;
            let messages = memory::parts(&whole, case.depth as usize)?;
            results.extend(pair.measure(index, bytes, &mut Queues { pair, case, whole, messages })?.map(
                |timing| Search {
                    case,
                    us_per_message: timing.seconds * 1e6 / f64::from(case.depth) / f64::from(case.rounds),
                    path: timing.path.into(),
                },
            ));
        }
        Ok((comm.rank() == 0).then_some(Searches { bytes, batches: BATCHES, results }))
    }
}

/// The leader sends. Each message has a tag of its own, and the end that comes second takes the newest first.
struct Queues<'a> {
    pair: Pair<'a>,
    case: Case,
    whole: Buffer<u8>,
    messages: Vec<Buffer<u8>>,
}

impl Queues<'_> {
    /// Returns once the peer has come to the same point.
    fn meet(&self) -> Result<()> {
        let (Pair { comm, peer, .. }, tag) = (self.pair, self.case.depth);
        Ok(comm.exchange([(&[0u8], peer, tag)], [(&mut [0u8], peer, tag)]).map(drop)?)
    }
}

impl Trial for Queues<'_> {
    fn fill(&mut self, pattern: Pattern) -> Result<()> {
        if self.pair.leads { memory::fill(&self.whole, pattern) } else { Ok(()) }
    }

    fn batch(&mut self) -> Result<Batch> {
        let (Pair { comm, peer, leads }, Case { waiting, any_source, depth, rounds }) =
            (self.pair, self.case);
        let source = if any_source { Source::Any } else { Source::Rank(peer) };
        let start = |tag: u32| {
            let message = &self.messages[tag as usize];
            if leads { comm.isend(message, peer, tag) } else { comm.irecv(message, source, tag) }
        };
        let (mut requests, mut path) = (Vec::with_capacity(self.messages.len()), Path::Null);
        for _ in 0..rounds {
            if leads == (waiting == Waiting::Messages) {
                (0..depth).try_for_each(|tag| start(tag).map(|request| requests.push(request)))?;
                self.meet()?;
            } else {
                self.meet()?;
                (0..depth).rev().try_for_each(|tag| start(tag).map(|request| requests.push(request)))?;
            }
            for request in requests.drain(..) {
                path = request.wait()?.path;
            }
            self.meet()?;
        }
        Ok(Batch { queued: None, path })
    }

    fn check(&self, pattern: Pattern, _: u32) -> Result<()> {
        if self.pair.leads { Ok(()) } else { memory::check(&self.whole, pattern, 0) }
    }
}

#[derive(Serialize)]
pub struct Searches {
    bytes: usize,
    batches: usize,
    results: Vec<Search>,
}

#[derive(Serialize)]
struct Search {
    #[serde(flatten)]
    case: Case,
    us_per_message: f64,
    #[serde(flatten)]
    path: PathName,
}

impl Display for Searches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  messages of {}", show_size(&(self.bytes as u64)))?;
        let mut table = Table::new(["waiting", "source", "depth", "rounds", "µs/message", "path"]);
        for Search { case, us_per_message, path } in &self.results {
            let path = table.path(path);
            table.row([
                if case.waiting == Waiting::Receives { "receives" } else { "messages" }.into(),
                if case.any_source { "any" } else { "named" }.into(),
                case.depth.to_string(),
                case.rounds.to_string(),
                format!("{us_per_message:.3}"),
                path,
            ]);
        }
        table.fmt(f)
    }
}
