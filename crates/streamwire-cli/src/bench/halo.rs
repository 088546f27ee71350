//! `streamwire bench halo`: an exchange among ranks that become ready one after another.

use std::fmt::{self, Display};
use std::time::Duration;

use clap::Args;
use serde::Serialize;
use streamwire::{Border, Buffer, Comm, CpuStream, Memory, Neighbour, Op, Path, Stream, show_size};

use super::capacity::Needs;
use super::clock::{await_time, now};
use super::pattern::Pattern;
use super::{Benchmark, memory, pairs, synchronize, warm_up};
use crate::Result;
use crate::output::{PathName, Table};

/// From the ranks' agreeing on a round to its beginning.
const NOTICE: Duration = Duration::from_millis(3);

#[derive(Args)]
pub struct Halo {
    /// The bytes that go to each neighbour
    #[arg(long, value_parser = pairs::parse_size, default_value = "64M")]
    size: usize,
    /// The milliseconds from the first rank's being ready to the last's
    #[arg(long, value_name = "MILLISECONDS", value_parser = clap::value_parser!(u32).range(..=10_000), default_value_t = 50)]
    skew: u32,
    /// The axes of the periodic grid of ranks
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=3), default_value_t = 3)]
    axes: u8,
    /// The timed rounds of each kind
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1_000_000), default_value_t = 15)]
    rounds: u32,
}

impl Benchmark for Halo {
    const NAME: &str = "halo";
    const RANKS: usize = 8;
    type Results = Tail;

    fn needs(&self, ranks: usize, memory: Memory) -> Result<Needs> {
        if ranks < 2 {
            return Err("this benchmark needs at least 2 ranks".into());
        }
        // Each axis that is cut takes a factor of at least two.
        let neighbours = 2 * ranks.ilog2().min(self.axes.into());
        let (one, all) = (self.size as f64, self.size as f64 * ranks as f64 * f64::from(neighbours));
        let needs = match memory {
            Memory::Host => Needs { host: 2.0 * all, device: 0.0 },
            Memory::Device => Needs { host: one * ranks as f64, device: 2.0 * all },
        };
        Ok(needs.and_requests(memory, all))
    }

    fn run(&self, comm: &Comm, memory: Memory) -> Result<Option<Tail>> {
        let mut is_apart = [u8::from(comm.local_rank() != comm.rank())];
        comm.allreduce(&mut is_apart, Op::Max)?;
        match (is_apart, comm.device()) {
            ([0], Some(context)) => self.run_on(comm, (&context.new_stream()?).into(), memory),
            ([0], None) => self.run_on(comm, (&CpuStream::new()?).into(), memory),
            _ if comm.rank() == 0 => {
                Err("this benchmark compares the ranks' clocks, so it needs one host".into())
            }
            _ => Ok(None),
        }
    }
}

impl Halo {
    fn run_on(&self, comm: &Comm, stream: Stream<'_>, memory: Memory) -> Result<Option<Tail>> {
        let grid = comm.grid(&vec![0; self.axes.into()], true)?;
        let mut faces = Vec::new();
        for number in (0..2 * u32::from(self.axes)).filter(|&number| grid.dims()[number as usize / 2] > 1) {
            let mut direction = vec![0; self.axes.into()];
            direction[number as usize / 2] = if number % 2 == 0 { -1 } else { 1 };
            let peer = grid.neighbour(&direction)?.ok_or("a periodic grid has no edge")?;
            let (data, into) = (comm.alloc(self.size, memory)?, comm.alloc(self.size, memory)?);
            faces.push(Face { number, peer, data, into });
        }
        let border = |face: &Face| {
            Border::new(face.peer).send(&face.data, face.number).recv(&face.into, face.number ^ 1)
        };
        let halo = comm.halo_of(faces.iter().map(border))?;
        let all = Exchange { comm, stream, parts: faces.iter().zip(halo.neighbours()).collect() };
        let own = all.parts.iter().copied().filter(|(face, _)| comm.rank() == 0 || face.peer == 0);
        let alone = Exchange { parts: own.collect(), ..all };

        warm_up::until_mapped(comm, || all.round(None).and_then(|_| all.paths()))?;
        let alone_us = alone.measure(0, None, self.rounds)?;
        let tail_us = all.measure(1, Some(Duration::from_millis(self.skew.into())), self.rounds)?;
        let from = |(face, path): (&Face, Path)| Arrival { from: face.peer, path: path.into() };
        let halos = faces.iter().zip(all.paths()?).map(from).collect();
        Ok((comm.rank() == 0).then(|| Tail {
            grid: grid.dims().to_vec(),
            bytes: self.size,
            skew_ms: self.skew,
            rounds: self.rounds,
            tail_us,
            alone_us,
            ratio: tail_us / alone_us,
            halos,
        }))
    }
}

/// Faces `2 * axis` and `2 * axis + 1` are opposite.
struct Face {
    number: u32,
    peer: usize,
    data: Buffer<u8>,
    into: Buffer<u8>,
}

/// The exchange with some neighbours.
struct Exchange<'a> {
    comm: &'a Comm,
    stream: Stream<'a>,
    parts: Vec<(&'a Face, &'a Neighbour)>,
}

impl Exchange<'_> {
    fn finish(&self) -> Result<()> {
        synchronize(self.stream)?;
        Ok(self.comm.check()?)
    }

    /// The time from rank 0's being ready to the last rank's finishing.
    ///
    /// With a skew, the ranks start at even steps and rank 0 last. With none, the receives have started beforehand, so
    /// that each message takes one copy, and all sends start at once.
    fn round(&self, skew: Option<Duration>) -> Result<Duration> {
        let (comm, on) = (self.comm, self.comm.on(self.stream));
        let neighbours = || self.parts.iter().map(|&(_, neighbour)| neighbour);
        if skew.is_none() {
            on.start_all(neighbours().flat_map(Neighbour::recvs))?;
            self.finish()?;
        }
        let latest = |time: Duration| {
            let mut nanos = [time.as_nanos() as u64];
            comm.allreduce(&mut nanos, Op::Max).map(|()| Duration::from_nanos(nanos[0]))
        };
        let ready = latest(now())? + NOTICE + skew.unwrap_or_default();
        await_time(ready - skew.unwrap_or_default() * comm.rank() as u32 / (comm.size() as u32 - 1));
        on.start_all(neighbours().flatten().filter(|request| !request.is_active()))?;
        on.wait_all(neighbours().flatten())?;
        self.finish()?;
        Ok(latest(now())?.saturating_sub(ready))
    }

    /// The median of some rounds in microseconds, after one that warms up. Their data is that of `pass`, and is checked.
    fn measure(&self, pass: u64, skew: Option<Duration>, rounds: u32) -> Result<f64> {
        let pattern = |sender, face: u32| Pattern::new(sender, 6 * pass + u64::from(face));
        self.round(skew)?;
        for (face, _) in &self.parts {
            memory::fill(&face.data, pattern(self.comm.rank(), face.number))?;
        }
        let mut times = (0..rounds).map(|_| self.round(skew)).collect::<Result<Vec<_>>>()?;
        for (Face { number, peer, into, .. }, _) in &self.parts {
            memory::check(into, pattern(*peer, number ^ 1), 0).map_err(|error| {
                format!("the halo from rank {peer} to rank {}: {error}", self.comm.rank())
            })?;
        }
        // So rank 0 reports nothing that has failed a check elsewhere.
        self.comm.barrier()?;
        times.sort_unstable();
        Ok(times[times.len() / 2].as_secs_f64() * 1e6)
    }

    /// Those of the last round's receives.
    fn paths(&self) -> Result<Vec<Path>> {
        let recvs = self.parts.iter().flat_map(|(_, neighbour)| neighbour.recvs());
        recvs.map(|request| Ok(request.status()?.path)).collect()
    }
}

#[derive(Serialize)]
pub struct Tail {
    grid: Vec<usize>,
    /// To each neighbour.
    bytes: usize,
    skew_ms: u32,
    rounds: u32,
    /// From the last rank's being ready to everyone's finishing.
    tail_us: f64,
    /// That rank's sends and receives, with no others.
    alone_us: f64,
    ratio: f64,
    /// Those that it receives.
    halos: Vec<Arrival>,
}

#[derive(Serialize)]
struct Arrival {
    from: usize,
    #[serde(flatten)]
    path: PathName,
}

impl Display for Tail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { skew_ms, tail_us, alone_us, ratio, .. } = self;
        let grid = self.grid.iter().map(usize::to_string).collect::<Vec<_>>().join("x");
        let (size, neighbours) = (show_size(&(self.bytes as u64)), self.halos.len());
        writeln!(f, "  {grid} ranks, {size} to each of {neighbours} neighbours, {skew_ms} ms of skew")?;
        writeln!(
            f,
            "  {tail_us:.1} µs after the last rank is ready: {ratio:.2} × the {alone_us:.1} of its own transfers alone"
        )?;
        let mut table = Table::new(["its halo from", "path"]);
        for halo in &self.halos {
            let path = table.path(&halo.path);
            table.row([format!("rank {}", halo.from), path]);
        }
        table.fmt(f)
    }
}
