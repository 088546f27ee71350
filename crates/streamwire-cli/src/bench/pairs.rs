//! The method that latency, bandwidth and rate share: ranks in pairs, timed batches, and checks around them.

use std::time::{Duration, Instant};

use streamwire::{Comm, Memory, Path, show_size};

use super::capacity::Needs;
use super::memory::Allocator;
use super::pattern::Pattern;
use crate::Result;

/// The number of timed batches.
pub const BATCHES: usize = 5;
pub const DATA: u32 = 0;
const SUMMARY: u32 = 1;

/// A rank's partner. The even rank of a pair leads.
#[derive(Clone, Copy)]
pub struct Pair<'a> {
    pub comm: &'a Comm,
    pub peer: usize,
    pub leads: bool,
}

/// One size of one benchmark, at one rank.
pub trait Trial {
    /// Writes the data to send.
    fn fill(&mut self, pattern: Pattern) -> Result<()>;

    /// Runs a batch to its end.
    fn batch(&mut self) -> Result<Batch>;

    /// Checks what has arrived, `batches` after the peer wrote `pattern`.
    fn check(&self, pattern: Pattern, batches: u32) -> Result<()>;
}

pub struct Batch {
    /// When the last call had returned, if a stream still had work to do then.
    pub queued: Option<Instant>,
    /// That of the last message received.
    pub path: Path,
}

/// The median batch of the slowest pair.
pub struct Timing {
    pub seconds: f64,
    /// The part of it that the leader spent making calls.
    pub host_seconds: f64,
    /// That of the last message from rank 0 to rank 1.
    pub path: Path,
}

impl<'a> Pair<'a> {
    pub fn of(comm: &'a Comm) -> Self {
        Self { comm, peer: comm.rank() ^ 1, leads: comm.rank().is_multiple_of(2) }
    }

    /// Runs one batch to warm up, and then the timed ones on new data. `index` numbers the trials of a run.
    pub fn measure(self, index: usize, bytes: usize, trial: &mut impl Trial) -> Result<Option<Timing>> {
        let mut pass = |pass, batches| -> Result<Vec<_>> {
            trial.fill(Pattern::new(self.comm.rank(), pass))?;
            let times = (0..batches).map(|_| self.time(trial)).collect::<Result<_>>()?;
            // A check would take cores and memory bandwidth from a pair that is still being timed.
            self.comm.barrier()?;
            trial.check(Pattern::new(self.peer, pass), batches as u32).map_err(|error| {
                let (size, rank) = (show_size(&(bytes as u64)), self.comm.rank());
                format!("{size} messages from rank {} to rank {rank}: {error}", self.peer)
            })?;
            Ok(times)
        };
        pass(2 * index as u64, 1)?;
        let mut times = pass(2 * index as u64 + 1, BATCHES)?;
        let path = times[BATCHES - 1].2;
        times.sort_by_key(|&(total, ..)| total);
        let (total, host, _) = times[BATCHES / 2];
        self.gather(Timing { seconds: total.as_secs_f64(), host_seconds: host.as_secs_f64(), path })
    }

    fn time(self, trial: &mut impl Trial) -> Result<(Duration, Duration, Path)> {
        self.comm.barrier()?;
        let start = Instant::now();
        let Batch { queued, path } = trial.batch()?;
        let end = Instant::now();
        self.comm.check()?;
        Ok((end - start, queued.unwrap_or(end) - start, path))
    }

    /// Rank 0 hears from every rank, so it reports nothing that has failed a check elsewhere.
    fn gather(self, mut timing: Timing) -> Result<Option<Timing>> {
        let mut summary = [timing.seconds, timing.host_seconds, timing.path.code().into()];
        if self.comm.rank() > 0 {
            self.comm.send(&summary, 0, SUMMARY)?;
            return Ok(None);
        }
        for rank in 1..self.comm.size() {
            self.comm.recv(&mut summary, rank, SUMMARY)?;
            let [seconds, host_seconds, path] = summary;
            if rank == 1 {
                timing.path = Path::from_code(path as u8);
            } else if rank.is_multiple_of(2) && seconds > timing.seconds {
                timing = Timing { seconds, host_seconds, ..timing };
            }
        }
        Ok(Some(timing))
    }
}

/// What `ranks` need to hold `copies` buffers of `bytes` each, or why they cannot run in pairs.
pub fn needs(ranks: usize, memory: Memory, allocator: Allocator, bytes: f64, copies: f64) -> Result<Needs> {
    if !ranks.is_multiple_of(2) {
        return Err(
            format!("this benchmark runs in pairs: it needs an even number of ranks, not {ranks}").into()
        );
    }
    let bytes = bytes * ranks as f64;
    match (memory, allocator) {
        (Memory::Host, Allocator::Pool) => {
            Err("--allocator pool is GPU memory, and this run is on the host".into())
        }
        (Memory::Host, _) => Ok(Needs { host: copies * bytes, device: 0.0 }),
        // The data is written and checked on the host.
        (Memory::Device, _) => Ok(Needs { host: bytes, device: copies * bytes }),
    }
}

pub fn parse_size(text: &str) -> std::result::Result<usize, String> {
    streamwire::parse_size(text)
        .map(|bytes| bytes as usize)
        .map_err(|expected| format!("expected {expected}"))
}
