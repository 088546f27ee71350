//! `streamwire bench`.

mod allreduce;
mod capacity;
mod clock;
mod faces;
mod halo;
mod host_task;
mod jacobi;
mod job;
mod kernels;
mod latency;
mod matching;
mod memory;
mod pairs;
mod partitioned;
mod pattern;
mod report;
mod scatter;
mod tune;
mod warm_up;
mod window;

use std::fmt::{self, Display};
use std::time::Duration;

use clap::{Subcommand, ValueEnum};
use serde::Serialize;
use streamwire::{Comm, Memory, Stream};

use self::capacity::Needs;
use self::job::Options;
use crate::Result;

#[derive(Subcommand)]
pub enum Bench {
    /// Time one hop of a ping-pong
    Latency(Invocation<latency::Latency>),
    /// Move windows of large messages with isend and irecv
    Bandwidth(Invocation<window::Bandwidth>),
    /// Move windows of small messages with isend and irecv
    Rate(Invocation<window::Rate>),
    /// Time messages that have to be found among many posted receives or unreceived messages
    Matching(Invocation<matching::Matching>),
    /// Run a 3-D Jacobi solver, and compare its field with a one-rank run
    Jacobi(Invocation<jacobi::Jacobi>),
    /// Time a halo exchange among ranks that become ready one after another
    Halo(Invocation<halo::Halo>),
    /// Time the strided faces of a cube, beside kernels that pack and unpack them
    Faces(Invocation<faces::Faces>),
    /// Time one put of many scattered blocks, beside one plain copy
    Scatter(Invocation<scatter::Scatter>),
    /// Time host partitions that are finished one by one, or a ping-pong of partitions inside kernels
    Partitioned(Invocation<partitioned::Partitioned>),
    /// Time a host task between two kernels, beside cuLaunchHostFunc
    HostTask(Invocation<host_task::HostTask>),
    /// Time short sums over all ranks
    Allreduce(Invocation<allreduce::Allreduce>),
    /// Fit the protocols' thresholds to the path between two ranks, and print them as settings
    Tune(Invocation<tune::Tune>),
}

#[derive(clap::Args)]
pub struct Invocation<B: clap::Args> {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    benchmark: B,
}

impl Bench {
    pub fn execute(self) -> Result<u8> {
        match self {
            Self::Latency(it) => job::execute(&it.benchmark, &it.options),
            Self::Bandwidth(it) => job::execute(&it.benchmark, &it.options),
            Self::Rate(it) => job::execute(&it.benchmark, &it.options),
            Self::Matching(it) => job::execute(&it.benchmark, &it.options),
            Self::Jacobi(it) => job::execute(&it.benchmark, &it.options),
            Self::Halo(it) => job::execute(&it.benchmark, &it.options),
            Self::Faces(it) => job::execute(&it.benchmark, &it.options),
            Self::Scatter(it) => job::execute(&it.benchmark, &it.options),
            Self::Partitioned(it) => job::execute(&it.benchmark, &it.options),
            Self::HostTask(it) => job::execute(&it.benchmark, &it.options),
            Self::Allreduce(it) => job::execute(&it.benchmark, &it.options),
            Self::Tune(it) => job::execute(&it.benchmark, &it.options),
        }
    }
}

/// How halos move.
#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Calls {
    /// One exchange
    Exchange,
    /// A halo plan, with start_all and wait_all
    Persistent,
}

impl Display for Calls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Persistent { "halo plan" } else { "exchange" })
    }
}

fn synchronize(stream: Stream<'_>) -> Result<()> {
    match stream {
        Stream::Cpu(stream) => Ok(stream.synchronize()?),
        Stream::Cuda(stream) => Ok(stream.synchronize()?),
    }
}

fn check_graph(graph: bool, memory: Memory) -> Result<()> {
    if graph && memory == Memory::Host {
        return Err("--graph needs a GPU, and this run is on the host".into());
    }
    Ok(())
}

trait Benchmark: Sync {
    const NAME: &str;
    /// How many ranks it starts, unless it is told.
    const RANKS: usize = 2;
    const USES_GPU: bool = true;
    type Results: Serialize + Display + Send;

    /// The memory that all ranks need together, or why they cannot run this.
    fn needs(&self, ranks: usize, memory: Memory) -> Result<Needs>;

    /// How long a sound run might keep a call waiting in its stream's queue.
    fn backlog(&self) -> Duration {
        Duration::ZERO
    }

    /// One rank's part. Rank 0 gets the results, once every rank's data has passed its check.
    fn run(&self, comm: &Comm, memory: Memory) -> Result<Option<Self::Results>>;
}
