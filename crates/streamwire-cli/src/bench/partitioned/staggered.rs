//! Host partitions that are finished one after another. peers/partitioned_mpi.c has the same method.

use std::fmt::{self, Display};
use std::time::Duration;

use serde::Serialize;
use streamwire::{Buffer, Op, Path, Persistent, show_size};

use super::Shape;
use crate::Result;
use crate::bench::clock::now;
use crate::bench::memory;
use crate::bench::pairs::{DATA, Pair};
use crate::bench::pattern::Pattern;
use crate::output::{PathName, Table};

/// The tag of a receiver's answer to a round.
const ARRIVAL: u32 = 1;

/// The leader of a pair sends, and keeps the times.
pub(super) fn run(pair: Pair<'_>, shape: Shape, stagger: Duration, rounds: u32) -> Result<Option<Tail>> {
    let (Pair { comm, peer, leads }, Shape { allocator, partitions, bytes }) = (pair, shape);
    let whole = allocator.allocate(comm, None, partitions * bytes)?.slice(..partitions * bytes)?;
    let part = |index| whole.slice(index * bytes..(index + 1) * bytes);
    let end = End {
        pair,
        parts: (0..partitions).map(part).collect::<streamwire::Result<_>>()?,
        request: if leads {
            comm.psend_init(&whole, partitions, peer, DATA)
        } else {
            comm.precv_init(&whole, partitions, peer, DATA)
        }?,
    };
    end.request.r#match()?;

    let (mut times, mut path) = (Vec::new(), Path::Null);
    for round in 0..=rounds {
        end.request.start()?;
        comm.barrier()?;
        if leads {
            let (time, taken) = end.produce(round, stagger)?;
            // The first round warms up.
            times.extend((round > 0).then_some(time));
            path = taken;
        } else {
            end.consume(round)?;
        }
    }

    let median = |column: usize| {
        let mut values: Vec<f64> = times.iter().map(|time| time[column]).collect();
        values.sort_by(f64::total_cmp);
        values.get(values.len() / 2).copied().unwrap_or_default()
    };
    // Every rank has a part in this, so rank 0 reports nothing that has failed a check elsewhere.
    let mut slowest = [0, 1, 2].map(median);
    comm.allreduce(&mut slowest, Op::Max)?;
    let [tail_us, round_us, pready_us] = slowest;
    let (stagger_us, path) = (stagger.as_micros() as u64, path.into());
    Ok((comm.rank() == 0).then_some(Tail { shape, stagger_us, rounds, tail_us, round_us, pready_us, path }))
}

struct End<'a> {
    pair: Pair<'a>,
    parts: Vec<Buffer<u8>>,
    request: Persistent,
}

impl End<'_> {
    fn pattern(&self, sender: usize, round: u32, partition: usize) -> Pattern {
        Pattern::new(sender, u64::from(round) * self.parts.len() as u64 + partition as u64)
    }

    /// Returns the round's three times, in the order of [`Tail`], and its path.
    fn produce(&self, round: u32, stagger: Duration) -> Result<([f64; 3], Path)> {
        let Pair { comm, peer, .. } = self.pair;
        let start = now();
        let (mut due, mut marked, mut in_calls) = (start, start, Duration::ZERO);
        for (partition, part) in self.parts.iter().enumerate() {
            memory::fill(part, self.pattern(comm.rank(), round, partition))?;
            due += stagger;
            marked = now();
            while marked < due {
                marked = now();
            }
            self.request.pready(partition)?;
            in_calls += now() - marked;
        }
        self.request.wait()?;
        comm.barrier()?;

        let mut answer = [0u64; 2];
        comm.recv(&mut answer, peer, ARRIVAL)?;
        let (arrived, path) = (Duration::from_nanos(answer[0]), Path::from_code(answer[1] as u8));
        let since = |time| {
            arrived.checked_sub(time).ok_or("the receive was over before its last partition was marked")
        };
        let times = [since(marked)?, since(start)?, in_calls / self.parts.len() as u32];
        Ok((times.map(|time| time.as_secs_f64() * 1e6), path))
    }

    fn consume(&self, round: u32) -> Result<()> {
        let Pair { comm, peer, .. } = self.pair;
        let path = self.request.wait()?.path;
        let arrived = now();
        // A check would take cores and memory bandwidth from a pair that is still being timed.
        comm.barrier()?;
        for (partition, part) in self.parts.iter().enumerate() {
            memory::check(part, self.pattern(peer, round, partition), 0).map_err(|error| {
                format!("partition {partition} from rank {peer} to rank {}: {error}", comm.rank())
            })?;
        }
        Ok(comm.send(&[arrived.as_nanos() as u64, path.code().into()], peer, ARRIVAL)?)
    }
}

/// Each time is the median over the rounds, of the slowest pair.
#[derive(Serialize)]
pub struct Tail {
    #[serde(flatten)]
    shape: Shape,
    stagger_us: u64,
    rounds: u32,
    /// From the last call of `pready` to the end of the receiver's wait.
    tail_us: f64,
    /// From the first write to the same moment.
    round_us: f64,
    /// In one call of `pready`, on average.
    pready_us: f64,
    #[serde(flatten)]
    path: PathName,
}

impl Display for Tail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new([
            "size",
            "partitions",
            "µs apart",
            "µs after the last",
            "µs/round",
            "µs/pready",
            "path",
        ]);
        let (size, path) = (show_size(&(self.shape.bytes as u64)), table.path(&self.path));
        let times = [self.tail_us, self.round_us, self.pready_us].map(|time| format!("{time:.2}"));
        let shape = [size, self.shape.partitions.to_string(), self.stagger_us.to_string()];
        table.row(shape.into_iter().chain(times).chain([path]));
        table.fmt(f)
    }
}
