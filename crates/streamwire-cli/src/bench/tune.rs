//! `streamwire bench tune`: times the protocols on both sides of each threshold, and finds where they cross.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::io;

use clap::Args;
use serde::Serialize;
use streamwire::{Comm, Config, Memory, MemoryKind, Path, ZeroCopy, show_size};

use super::Benchmark;
use super::capacity::Needs;
use super::latency::Latency;
use super::memory::Allocator;
use super::pairs;
use crate::Result;
use crate::output::Table;

/// Longer than any message.
const NEVER: u64 = 1 << 50;
/// The most that an envelope holds.
const ENVELOPE: usize = 1 << 10;
/// A batch moves about this much each way.
const BATCH_BYTES: usize = 32 << 20;

#[derive(Args)]
pub struct Tune {
    /// The longest message to try
    #[arg(long, value_parser = pairs::parse_size, default_value = "16M")]
    largest: usize,
    /// The rounds in a batch [default: enough for 32 MiB, from 4 to 50 on a GPU and to 1000 on the host]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=100_000_000))]
    rounds: Option<u32>,
}

/// A setting that chooses between two protocols by a message's length.
#[derive(Clone, Copy, PartialEq)]
enum Threshold {
    Inline,
    Direct(MemoryKind),
    ZeroCopy,
}

impl Threshold {
    const ALL: [Self; 5] = [
        Self::Inline,
        Self::Direct(MemoryKind::Host),
        Self::Direct(MemoryKind::SharedHost),
        Self::Direct(MemoryKind::Device),
        Self::ZeroCopy,
    ];

    /// Its setting, and the protocols of shorter and of longer messages.
    fn names(self) -> (&'static str, [&'static str; 2]) {
        match self {
            Self::Inline => ("inline_limit", ["inline", "staged"]),
            Self::Direct(MemoryKind::Host) => ("direct_from_host", ["staged", "direct"]),
            Self::Direct(MemoryKind::SharedHost) => ("direct_from_alloc", ["staged", "direct"]),
            Self::Direct(_) => ("direct_from_device", ["staged", "direct"]),
            Self::ZeroCopy => ("zero_copy_from", ["copied", "zero-copy"]),
        }
    }

    fn memory(self) -> (Memory, Allocator) {
        match self {
            Self::Direct(MemoryKind::SharedHost) => (Memory::Host, Allocator::Alloc),
            Self::Direct(MemoryKind::Device) => (Memory::Device, Allocator::Plain),
            _ => (Memory::Host, Allocator::Plain),
        }
    }

    /// The powers of two up to `largest` at which the setting makes a difference between these ranks.
    fn sizes(self, comms: &[Comm; 2], largest: usize) -> Result<Vec<usize>> {
        let [shorter, longer] = [comms[0].path(comms[0].rank() ^ 1)?, comms[1].path(comms[1].rank() ^ 1)?];
        let (eager, has_gpu) = (comms[0].config().eager_limit, comms[0].device().is_some());
        let matters = |&bytes: &usize| match self {
            Self::Inline => {
                shorter.route(MemoryKind::Host, MemoryKind::Host, bytes).send_first == Path::Inline
            }
            Self::Direct(MemoryKind::Device) if !has_gpu => false,
            Self::Direct(MemoryKind::Host) if longer.link() == "same process" => false,
            Self::Direct(kind) => longer.route(kind, kind, bytes).send_first == Path::Direct,
            Self::ZeroCopy => longer.link() == "UCX" && bytes as u64 > eager,
        };
        Ok((4..usize::BITS)
            .map(|power| 1 << power)
            .take_while(|&bytes| bytes <= largest)
            .filter(matters)
            .collect())
    }

    /// The value that gives the first `shorter` of `sizes` the first protocol, and the rest the second.
    fn value(self, sizes: &[usize], shorter: usize) -> usize {
        let last = shorter.checked_sub(1).map_or(0, |index| sizes[index]);
        match self {
            Self::Inline => last,
            _ => 2 * last,
        }
    }
}

/// How many of the sizes to give the first protocol, so that the product of all times is least.
fn crossing(times: &[Times]) -> usize {
    let cost = |shorter: usize| -> f64 {
        times.iter().enumerate().map(|(index, times)| times.hop_us[usize::from(index >= shorter)].ln()).sum()
    };
    (0..=times.len()).min_by(|&one, &other| cost(one).total_cmp(&cost(other))).unwrap_or(0)
}

/// A communicator of the same ranks, with every threshold at `bytes`.
fn with_thresholds(comm: &Comm, bytes: u64) -> Result<Comm> {
    let mut config: Config = comm.config().clone();
    config.zero_copy = ZeroCopy::On;
    Threshold::ALL.iter().try_for_each(|threshold| config.set(threshold.names().0, &bytes.to_string()))?;
    let allgather = |mine: &[u8], all: &mut [u8]| comm.allgather(mine, all).map_err(io::Error::other);
    Ok(streamwire::join_with(Ok(config), comm.rank(), comm.size(), allgather)?)
}

impl Tune {
    fn hop_us(&self, comm: &Comm, threshold: Threshold, bytes: usize) -> Result<Option<f64>> {
        let (memory, allocator) = threshold.memory();
        let most = if memory == Memory::Host { 1000 } else { 50 };
        let rounds = self.rounds.unwrap_or((BATCH_BYTES / bytes).clamp(4, most) as u32);
        Latency::hop_us(comm, memory, allocator, bytes, rounds)
    }
}

impl Benchmark for Tune {
    const NAME: &str = "tune";
    type Results = Fits;

    fn needs(&self, ranks: usize, memory: Memory) -> Result<Needs> {
        if ranks != 2 {
            return Err(format!("tune measures the path between 2 ranks, not {ranks}").into());
        }
        if self.largest < ENVELOPE {
            return Err("--largest must be at least 1 KiB".into());
        }
        // Two buffers and the staging between them.
        pairs::needs(ranks, memory, Allocator::Plain, self.largest as f64, 3.0)
    }

    fn run(&self, comm: &Comm, _: Memory) -> Result<Option<Fits>> {
        let comms = [with_thresholds(comm, NEVER)?, with_thresholds(comm, 0)?];
        let mut fits = Fits::default();
        for threshold in Threshold::ALL {
            let (sizes, mut times) = (threshold.sizes(&comms, self.largest)?, Vec::new());
            for &bytes in &sizes {
                let [shorter, longer] =
                    [self.hop_us(&comms[0], threshold, bytes)?, self.hop_us(&comms[1], threshold, bytes)?];
                times.extend(shorter.zip(longer).map(|hop_us| Times { bytes, hop_us: hop_us.into() }));
            }
            if !times.is_empty() {
                fits.add(threshold, &sizes, times);
            }
        }
        comms.into_iter().try_for_each(|comm| comm.close())?;
        Ok((comm.rank() == 0).then_some(fits))
    }
}

#[derive(Default, Serialize)]
pub struct Fits {
    results: Vec<Fit>,
    environment: BTreeMap<String, String>,
}

#[derive(Serialize)]
struct Fit {
    setting: &'static str,
    bytes: usize,
    protocols: [&'static str; 2],
    times: Vec<Times>,
}

/// By each of the two protocols.
#[derive(Serialize)]
struct Times {
    bytes: usize,
    hop_us: [f64; 2],
}

impl Fits {
    fn add(&mut self, threshold: Threshold, sizes: &[usize], times: Vec<Times>) {
        let ((setting, protocols), shorter) = (threshold.names(), crossing(&times));
        let bytes = threshold.value(sizes, shorter);
        let mut set =
            |name: &str, value| self.environment.insert(format!("STREAMWIRE_{}", name.to_uppercase()), value);
        set(setting, show_size(&(bytes as u64)).replace(' ', ""));
        if threshold == Threshold::ZeroCopy {
            set("zero_copy", if shorter < sizes.len() { ZeroCopy::On } else { ZeroCopy::Off }.to_string());
        }
        self.results.push(Fit { setting, bytes, protocols, times });
    }
}

impl Display for Fits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.results.is_empty() {
            return writeln!(f, "  no threshold makes a difference with these settings and sizes");
        }
        for Fit { setting, protocols: [shorter, longer], times, .. } in &self.results {
            let mut table = Table::new(["size".into(), format!("{shorter} µs"), format!("{longer} µs")]);
            for Times { bytes, hop_us: [shorter, longer] } in times {
                table.row([show_size(&(*bytes as u64)), format!("{shorter:.2}"), format!("{longer:.2}")]);
            }
            writeln!(f, "  {setting}\n{table}")?;
        }
        self.environment.iter().try_for_each(|(variable, value)| writeln!(f, "export {variable}={value}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The value of a threshold, from the second protocol's times where the first always takes 1 µs.
    fn fit(threshold: Threshold, second: [f64; 5]) -> usize {
        let sizes = [64, 128, 256, 512, 1024];
        let times = sizes.into_iter().zip(second).map(|(bytes, time)| Times { bytes, hop_us: [1.0, time] });
        threshold.value(&sizes, crossing(&times.collect::<Vec<_>>()))
    }

    #[test]
    fn a_threshold_is_where_the_protocols_cross() {
        let direct = Threshold::Direct(MemoryKind::Host);
        assert_eq!(fit(direct, [2.0, 1.5, 0.9, 0.6, 0.5]), 256);
        assert_eq!(fit(Threshold::Inline, [2.0, 1.5, 0.9, 0.6, 0.5]), 128);
        assert_eq!((fit(direct, [0.5; 5]), fit(direct, [2.0; 5])), (0, 2048));
        assert_eq!((fit(Threshold::Inline, [0.5; 5]), fit(Threshold::Inline, [2.0; 5])), (0, 1024));
    }

    #[test]
    fn one_noisy_size_does_not_move_it() {
        assert_eq!(fit(Threshold::ZeroCopy, [0.95, 2.0, 0.6, 1.05, 0.5]), 256);
    }
}
