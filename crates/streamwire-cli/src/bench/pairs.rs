//! The method that most benchmarks share: ranks in pairs, timed batches, and checks around them.

use std::time::{Duration, Instant};

use streamwire::{Buffer, Comm, KEY_LEN, Memory, Path, Permission, Region, Remote, show_size};

use super::capacity::Needs;
use super::memory::Allocator;
use super::pattern::Pattern;
use crate::Result;

/// The number of timed batches.
pub const BATCHES: usize = 5;
/// Keeps a capture within seconds.
pub const MOST_IN_A_GRAPH: u32 = 10_000;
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

    /// Registers a buffer with one signal, and attaches the peer's.
    pub fn share(self, buffer: &Buffer<u8>) -> Result<(Region, Remote)> {
        let (region, mut key) = (self.comm.register(buffer, Permission::Write, 1)?, [0; KEY_LEN]);
        self.comm.exchange([(region.key(), self.peer, DATA)], [(&mut key, self.peer, DATA)])?;
        Ok((region, self.comm.attach(&key)?))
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

#[cfg(test)]
mod tests {
    use streamwire::{Config, Device};

    use super::*;

    /// Swaps its data with its peer's, until it stops delivering.
    struct Swap<'a> {
        pair: Pair<'a>,
        deliveries: usize,
        outgoing: [u8; 16],
        incoming: [u8; 16],
    }

    impl Trial for Swap<'_> {
        fn fill(&mut self, pattern: Pattern) -> Result<()> {
            pattern.fill(&mut self.outgoing);
            Ok(())
        }

        fn batch(&mut self) -> Result<Batch> {
            let (Pair { comm, peer, .. }, mut arrived) = (self.pair, [0; 16]);
            let path = comm.exchange([(&self.outgoing, peer, DATA)], [(&mut arrived, peer, DATA)])?[0].path;
            if self.deliveries > 0 {
                (self.incoming, self.deliveries) = (arrived, self.deliveries - 1);
            }
            Ok(Batch { queued: None, path })
        }

        fn check(&self, pattern: Pattern, _: u32) -> Result<()> {
            pattern.check(&self.incoming, 0)
        }
    }

    /// Whether each of four ranks gets a timing, when the last takes only `deliveries` messages.
    fn timed(deliveries: usize) -> Result<Vec<bool>> {
        let mut config = Config::default();
        config.device = Device::None;
        streamwire::threads(4, &config, |comm| {
            let (pair, deliveries) = (Pair::of(comm), if comm.rank() == 3 { deliveries } else { usize::MAX });
            let mut trial = Swap { pair, deliveries, outgoing: [0; 16], incoming: [0; 16] };
            Ok(pair.measure(0, 16, &mut trial)?.is_some())
        })
    }

    #[test]
    fn data_that_is_missing_or_left_from_the_warm_up_fails_the_run() {
        assert_eq!(timed(1 + BATCHES).unwrap(), [true, false, false, false]);
        for deliveries in [0, 1] {
            let error = timed(deliveries).unwrap_err().to_string();
            assert!(error.contains("16 B messages from rank 2 to rank 3: wrong data"), "{error}");
        }
    }
}
