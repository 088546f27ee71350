//! `streamwire bench jacobi`: a 7-point Jacobi iteration on a 3-D grid of ranks.
//!
//! [`solver`] is the part to read as an example of the library's use.

mod cpu;
mod field;
mod gpu;
mod grid;
mod replay;
mod solver;
#[cfg(test)]
mod tests;

use std::fmt::{self, Display};
use std::time::{Duration, Instant};

use clap::Args;
use serde::Serialize;
use streamwire::{Comm, CpuStream, Memory, Stream, show_size};

use self::gpu::Gpu;
use self::grid::{FACES, Grid};
use self::replay::Replay;
use self::solver::{Backend, Solver};
use super::capacity::Needs;
use super::pairs::MOST_IN_A_GRAPH;
use super::{Benchmark, Calls, check_graph, warm_up};
use crate::Result;
use crate::output::{PathName, Table};

/// Keeps a launch within CUDA's 65,535 blocks along y and z.
const LONGEST_SIDE: usize = 1 << 16;
/// Iterations before the clock starts, in which peers map each other's memory.
const WARM_UP: u32 = 4;

#[derive(Args)]
pub struct Jacobi {
    /// The cells of the whole domain: a cube's side, or XxYxZ
    #[arg(long, value_parser = parse_cells, default_value = "128")]
    size: [usize; 3],
    /// The number of iterations
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..), default_value_t = 200)]
    iterations: u32,
    /// Synchronise the stream before each exchange, and exchange from the host
    #[arg(long, conflicts_with_all = ["calls", "graph"])]
    host_sync: bool,
    /// The calls that move the halos [default: persistent, or exchange with --host-sync]
    #[arg(long)]
    calls: Option<Calls>,
    /// Capture the iterations in a CUDA graph, and replay it
    #[arg(long)]
    graph: bool,
    /// The iterations in one graph, an even number
    #[arg(long, requires = "graph", value_parser = parse_per_graph, default_value_t = 50)]
    per_graph: u32,
}

fn parse_per_graph(text: &str) -> std::result::Result<u32, String> {
    let is_valid = |count: &u32| (2..=MOST_IN_A_GRAPH).contains(count) && count.is_multiple_of(2);
    text.parse()
        .ok()
        .filter(is_valid)
        .ok_or_else(|| format!("expected an even number from 2 to {MOST_IN_A_GRAPH}"))
}

fn parse_cells(text: &str) -> std::result::Result<[usize; 3], String> {
    let side = |text: &str| text.parse().ok().filter(|side| (1..=LONGEST_SIDE).contains(side));
    match text.split(['x', 'X']).map(side).collect::<Option<Vec<_>>>().as_deref() {
        Some(&[side]) => Ok([side; 3]),
        Some(&[x, y, z]) => Ok([x, y, z]),
        _ => {
            Err(format!("expected one side or three, as in 128 or 256x128x64, each from 1 to {LONGEST_SIDE}"))
        }
    }
}

impl Benchmark for Jacobi {
    const NAME: &str = "jacobi";
    type Results = Solution;

    fn needs(&self, ranks: usize, memory: Memory) -> Result<Needs> {
        check_graph(self.graph, memory)?;
        // The job's arrays and the one-rank run's may be alive together, beside a copy of each one's field.
        let (grid, alone) = (Grid::new(self.size, ranks)?, Grid::new(self.size, 1)?);
        let blocks = (0..ranks).map(|rank| grid.block(rank)).chain([alone.block(0)]);
        let arrays = blocks.map(|block| 16.0 * (block.len() + block.faces()[FACES - 1].end) as f64).sum();
        let copies = 16.0 * self.cells();
        let needs = match memory {
            Memory::Host => Needs { host: copies + arrays, device: 0.0 },
            Memory::Device => Needs { host: copies, device: arrays },
        };
        let halos = (0..ranks).map(|rank| grid.block(rank)).flat_map(|block| {
            block
                .faces()
                .into_iter()
                .zip(block.neighbours)
                .filter_map(|(face, peer)| peer.map(|_| face.len()))
        });
        Ok(needs.and_requests(memory, 8.0 * halos.sum::<usize>() as f64 * f64::from(self.requests())))
    }

    /// The last exchange is called before most sweeps have run. Even a crowded CPU updates a cell in 20 ns.
    fn backlog(&self) -> Duration {
        Duration::from_secs((self.cells() * f64::from(self.iterations) * 20e-9).min(1e9) as u64)
    }

    fn run(&self, comm: &Comm, _: Memory) -> Result<Option<Solution>> {
        match comm.device() {
            Some(context) => self.run_on(comm, &Gpu::new(context)?),
            None => self.run_on(comm, &CpuStream::new()?),
        }
    }
}

impl Jacobi {
    fn cells(&self) -> f64 {
        self.size.iter().product::<usize>() as f64
    }

    fn calls(&self) -> Calls {
        self.calls.unwrap_or(if self.host_sync { Calls::Exchange } else { Calls::Persistent })
    }

    /// How many persistent or captured sends each halo has.
    fn requests(&self) -> u32 {
        match self.calls() {
            Calls::Persistent => 2,
            Calls::Exchange if self.graph => {
                self.iterations.min(self.per_graph + self.iterations % self.per_graph)
            }
            Calls::Exchange => 0,
        }
    }

    fn iterate(&self, solver: &mut Solver<impl Backend>, iterations: u32) -> Result<()> {
        match self.host_sync {
            true => (0..iterations).try_for_each(|_| solver.step_through_the_host()),
            false => solver.steps(iterations),
        }
    }

    fn run_on(&self, comm: &Comm, backend: &impl Backend) -> Result<Option<Solution>> {
        let grid = Grid::new(self.size, comm.size())?;
        let mut solver = Solver::new(comm, backend, grid.block(comm.rank()))?;
        if self.calls() == Calls::Persistent {
            solver.plan()?;
        }
        let replay = match backend.stream() {
            Stream::Cuda(stream) if self.graph => {
                Some(Replay::capture(&mut solver, stream, self.iterations, self.per_graph)?)
            }
            _ => None,
        };
        // Ranks that are threads must all have loaded their modules before any stream waits.
        comm.barrier()?;
        let mut rehearse = || {
            replay.as_ref().map_or_else(|| self.iterate(&mut solver, WARM_UP), Replay::rehearse)?;
            solver.finish()?;
            Ok(solver.trace_halos(self.host_sync)?.into_iter().map(|(.., path)| path).collect::<Vec<_>>())
        };
        rehearse()?;
        if self.requests() > 0 {
            warm_up::until_mapped(comm, rehearse)?;
        }
        solver.load(field::initial)?;

        comm.barrier()?;
        let start = Instant::now();
        replay.as_ref().map_or_else(|| self.iterate(&mut solver, self.iterations), Replay::launch)?;
        let host_seconds = start.elapsed().as_secs_f64();
        solver.finish()?;
        comm.barrier()?;
        let seconds = start.elapsed().as_secs_f64();

        let halos = solver.trace_halos(self.host_sync)?;
        comm.barrier()?;
        let Some(blocks) = field::gather(comm, &grid, solver.field()?)? else { return Ok(None) };
        let whole = self.run_alone(comm, backend)?;
        field::compare(&grid, &blocks, &whole)?;

        let iterations = f64::from(self.iterations);
        Ok(Some(Solution {
            size: self.size,
            grid: grid.ranks,
            iterations: self.iterations,
            host_sync: self.host_sync,
            calls: self.calls(),
            graph: self.graph,
            per_graph: self.graph.then_some(self.per_graph),
            seconds,
            us_per_iteration: seconds * 1e6 / iterations,
            host_us_per_iteration: host_seconds * 1e6 / iterations,
            cells_per_s: self.cells() * iterations / seconds,
            exact: true,
            checksum: field::checksum(&whole),
            halos: halos
                .into_iter()
                .map(|(from, bytes, path)| Halo { from, bytes, path: path.into() })
                .collect(),
        }))
    }

    /// The whole domain as one block, which has no neighbour and so needs no other rank.
    fn run_alone(&self, comm: &Comm, backend: &impl Backend) -> Result<Vec<f64>> {
        let mut solver = Solver::new(comm, backend, Grid::new(self.size, 1)?.block(0))?;
        solver.load(field::initial)?;
        solver.steps(self.iterations)?;
        solver.finish()?;
        solver.field()
    }
}

#[derive(Serialize)]
pub struct Solution {
    size: [usize; 3],
    grid: [usize; 3],
    iterations: u32,
    host_sync: bool,
    calls: Calls,
    graph: bool,
    per_graph: Option<u32>,
    seconds: f64,
    us_per_iteration: f64,
    host_us_per_iteration: f64,
    cells_per_s: f64,
    exact: bool,
    checksum: String,
    /// Those that rank 0 receives.
    halos: Vec<Halo>,
}

#[derive(Serialize)]
struct Halo {
    from: usize,
    bytes: usize,
    #[serde(flatten)]
    path: PathName,
}

impl Display for Solution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, grid) = (grid::show(self.size), grid::show(self.grid));
        let order = if self.host_sync { "host" } else { "stream" };
        let calls = self.calls;
        write!(f, "  {size} cells on {grid} ranks, {} iterations, {order}-ordered {calls}", self.iterations)?;
        self.per_graph.map_or(Ok(()), |iterations| write!(f, ", in graphs of {iterations}"))?;
        writeln!(f)?;
        writeln!(
            f,
            "  {:.2} µs per iteration ({:.2} in the host's calls), {:.3} billion cells/s",
            self.us_per_iteration,
            self.host_us_per_iteration,
            self.cells_per_s / 1e9
        )?;
        writeln!(f, "  exact: every bit matches a one-rank run (checksum {})", self.checksum)?;
        let mut table = Table::new(["halo from", "size", "path"]);
        for halo in &self.halos {
            let path = table.path(&halo.path);
            table.row([format!("rank {}", halo.from), show_size(&(halo.bytes as u64)), path]);
        }
        if self.halos.is_empty() { Ok(()) } else { table.fmt(f) }
    }
}
