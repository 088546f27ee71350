//! Gets a benchmark its ranks: new processes, threads, or the job that this process is already part of.

use std::env;
use std::time::Duration;

use clap::{Args, ValueEnum};
use streamwire::launch::{Job, MAX_RANKS, is_rank};
use streamwire::{Comm, Config, Device, Engine, Memory};

use super::Benchmark;
use super::report::{Report, Setup};
use crate::{Result, output};

/// Turns a hang into an error, where the user has set no timeout.
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Options {
    /// The number of ranks [default: 2, 1 for host-task, 8 for halo, or those of the launcher's job]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_RANKS as i64))]
    ranks: Option<u16>,
    /// Where the data lives [default: cuda if there is a GPU, else host]
    #[arg(long)]
    memory: Option<Place>,
    /// What runs the GPU's part of a transfer: auto, kernels or no-sm
    #[arg(long)]
    engine: Option<Engine>,
    /// Run a private MPS daemon, so that ranks which share a GPU run at the same time
    #[arg(long)]
    mps: bool,
    /// Run the ranks as threads of one process
    #[arg(long, conflicts_with = "mps")]
    threads: bool,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Place {
    Host,
    Cuda,
}

pub(super) fn execute<B: Benchmark>(benchmark: &B, options: &Options) -> Result<u8> {
    let mut config = options.config()?;
    if !B::USES_GPU {
        if options.memory == Some(Place::Cuda) {
            return Err(format!("{} runs on the host, and --memory is cuda", B::NAME).into());
        }
        config.device = Device::None;
    }
    if env::var("STREAMWIRE_TIMEOUT").unwrap_or_default().trim().is_empty() {
        config.timeout = Some(TIMEOUT + benchmark.backlog());
    }
    let report = if is_rank()? {
        let launched_here = env::var_os(LAUNCHED).is_some();
        if !launched_here && (options.mps || options.threads) {
            return Err("--mps and --threads do not apply inside a job: its launcher starts the ranks".into());
        }
        let comm = streamwire::init_with(&config)?;
        if let Some(ranks) = options.ranks.filter(|&ranks| usize::from(ranks) != comm.size()) {
            return Err(format!("-n is {ranks}, but the job has {} ranks", comm.size()).into());
        }
        let report = as_rank(benchmark, options, &comm)?;
        comm.close()?;
        report
    } else {
        let ranks = options.ranks.map_or(B::RANKS, usize::from);
        // Only the ranks look for a GPU, since CUDA must not start before an MPS daemon does. What needs no
        // GPU to refuse is refused here, before any process starts.
        let on_host = config.device == Device::None;
        benchmark.needs(ranks, if on_host { Memory::Host } else { Memory::Device })?.check_host()?;
        if !options.threads {
            return launch(ranks, options.mps);
        }
        if env::var_os(CONNECTIONS).is_none() {
            // SAFETY: the process has one thread so far.
            unsafe { env::set_var(CONNECTIONS, "32") };
        }
        streamwire::threads(ranks, &config, |comm| as_rank(benchmark, options, comm))?.swap_remove(0)
    };
    report.map_or(Ok(()), |report| output::print(&report, options.json))?;
    Ok(0)
}

/// Marks the ranks that this command has started, whose `--mps` has been seen to.
const LAUNCHED: &str = "SW_BENCH_LAUNCHED";
/// Threads share their process's hardware queues, of which there are only eight by default.
const CONNECTIONS: &str = "CUDA_DEVICE_MAX_CONNECTIONS";

fn launch(ranks: usize, mps: bool) -> Result<u8> {
    let crate::Invocation { program, arguments } = crate::invocation();
    let job = Job::new(&program[0], ranks).args(&program[1..]).args(arguments).env(LAUNCHED, "1");
    Ok(job.mps(mps).forward_signals(true).run()?.exit_code())
}

fn as_rank<B: Benchmark>(
    benchmark: &B,
    options: &Options,
    comm: &Comm,
) -> Result<Option<Report<B::Results>>> {
    let memory = match admit(benchmark, options, comm) {
        Ok(memory) => memory,
        // Every rank has the same objection, and one voice is enough.
        Err(objection) => return if comm.rank() == 0 { Err(objection) } else { Ok(None) },
    };
    // Asked first, because a peer that has finished can no longer be reached.
    let setup = (comm.rank() == 0).then(|| Setup::of(B::NAME, comm, options.threads)).transpose()?;
    comm.barrier()?;
    Ok(setup.zip(benchmark.run(comm, memory)?).map(|(setup, results)| Report { setup, results }))
}

/// Settles where the data lives, and checks that it fits there.
fn admit(benchmark: &impl Benchmark, options: &Options, comm: &Comm) -> Result<Memory> {
    if options.memory == Some(Place::Cuda) {
        streamwire::gpus().map_err(|error| format!("--memory cuda needs a GPU: {error}"))?;
    }
    let memory = if comm.device().is_some() { Memory::Device } else { Memory::Host };
    let needs = benchmark.needs(comm.size(), memory)?;
    needs.check_host()?;
    needs.check_device(comm)?;
    Ok(memory)
}

impl Options {
    fn config(&self) -> Result<Config> {
        let mut config = Config::from_env()?;
        config.engine = self.engine.unwrap_or(config.engine);
        match self.memory {
            Some(Place::Host) => config.device = Device::None,
            Some(Place::Cuda) if config.device == Device::None => {
                return Err("--memory cuda needs a GPU, but STREAMWIRE_DEVICE is none".into());
            }
            _ => {}
        }
        Ok(config)
    }
}
