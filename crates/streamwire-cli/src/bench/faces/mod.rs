//! `streamwire bench faces`: the faces of a cube by their layouts, beside packing them with kernels of one's own.

mod packer;
mod swap;

use std::fmt::{self, Display};

use clap::Args;
use serde::Serialize;
use streamwire::{Comm, Memory, show_size};

use self::packer::Packer;
use self::swap::Swap;
use super::capacity::Needs;
use super::pairs::{MOST_IN_A_GRAPH, Pair, Trial};
use super::{Benchmark, Calls, check_graph, warm_up};
use crate::Result;
use crate::output::{PathName, Table};

#[derive(Args)]
pub struct Faces {
    /// The side of each rank's cube of 8-byte words, without its halo
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1 << 16), default_value_t = 512)]
    size: u32,
    /// The swaps in a batch
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=i64::from(MOST_IN_A_GRAPH)), default_value_t = 20)]
    rounds: u32,
    /// The calls that move the faces
    #[arg(long, default_value = "persistent")]
    calls: Calls,
    /// Capture a batch in a CUDA graph, and replay it
    #[arg(long)]
    graph: bool,
}

impl Faces {
    fn face_bytes(&self) -> usize {
        8 * (self.size as usize).pow(2)
    }

    fn array_bytes(&self) -> usize {
        8 * (self.size as usize + 2).pow(3)
    }
}

impl Benchmark for Faces {
    const NAME: &str = "faces";
    type Results = Comparison;

    fn needs(&self, ranks: usize, memory: Memory) -> Result<Needs> {
        if ranks != 2 {
            return Err(format!("this benchmark runs on two ranks, not {ranks}").into());
        }
        check_graph(self.graph, memory)?;
        let (arrays, faces) = (2.0 * self.array_bytes() as f64, 2.0 * self.face_bytes() as f64);
        let needs = match memory {
            Memory::Host => Needs { host: 2.0 * (arrays + faces), device: 0.0 },
            Memory::Device => Needs { host: arrays, device: arrays + 2.0 * faces },
        };
        let requests = if self.graph && self.calls == Calls::Exchange { self.rounds } else { 1 };
        Ok(needs.and_requests(memory, faces * f64::from(requests)))
    }

    fn run(&self, comm: &Comm, memory: Memory) -> Result<Option<Comparison>> {
        let (pair, packer, array) =
            (Pair::of(comm), Packer::new(comm)?, comm.alloc(self.array_bytes(), memory)?);
        let mut results = Vec::new();
        for axis in 0..3 {
            let time = |packs: bool| {
                comm.barrier()?;
                let mut swap = Swap::new(self, pair, &packer, &array, (axis, packs))?;
                warm_up::until_mapped(comm, || Ok([swap.batch()?.path]))?;
                pair.measure(2 * axis + usize::from(packs), self.face_bytes(), &mut swap)
            };
            let Some((laid, packed)) = time(false)?.zip(time(true)?) else { continue };
            let [layout_us, packed_us] =
                [&laid, &packed].map(|one| one.seconds * 1e6 / f64::from(self.rounds));
            results.push(Row {
                axis,
                layout_us,
                packed_us,
                ratio: layout_us / packed_us,
                path: laid.path.into(),
            });
        }
        let Self { size, rounds, calls, graph } = *self;
        Ok(pair.leads.then(|| Comparison { size, bytes: self.face_bytes(), rounds, calls, graph, results }))
    }
}

#[derive(Serialize)]
pub struct Comparison {
    size: u32,
    /// Of a face.
    bytes: usize,
    rounds: u32,
    calls: Calls,
    graph: bool,
    results: Vec<Row>,
}

/// The times are those of one swap.
#[derive(Serialize)]
struct Row {
    /// The one that the face is across. The last is the one along which words are adjacent.
    axis: usize,
    layout_us: f64,
    packed_us: f64,
    ratio: f64,
    /// With the layout.
    #[serde(flatten)]
    path: PathName,
}

impl Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, graph) = (show_size(&(self.bytes as u64)), if self.graph { ", in a graph" } else { "" });
        writeln!(f, "  {size} faces of {}³ words, by {}{graph}", self.size, self.calls)?;
        let mut table = Table::new(["across axis", "µs by layout", "µs packed", "ratio", "path"]);
        for Row { axis, layout_us, packed_us, ratio, path } in &self.results {
            let (numbers, path) =
                ([layout_us, packed_us, ratio].map(|one| format!("{one:.2}")), table.path(path));
            table.row([axis.to_string()].into_iter().chain(numbers).chain([path]));
        }
        table.fmt(f)
    }
}
