//! The `streamwire` command, for its own binary and for the Python package. It has no interface for other crates.

mod bench;
mod info;
mod output;
mod place;
mod run;
mod status;
mod topo;
mod trace;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::OnceLock;

use clap::{Parser, Subcommand};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Communication as a GPU stream operation.
#[derive(Parser)]
#[command(name = "streamwire", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program as several ranks on this host
    Run(run::Run),
    /// Show what the ranks of a running job wait for, and why they may wait for ever
    Status(status::Status),
    /// Measure transfers or a whole solver, and check the data that they move
    #[command(subcommand)]
    Bench(bench::Bench),
    /// Show what was found, what is missing, and the path that each kind of transfer would take
    Info(info::Info),
    /// Show the machine as a graph of its CPUs, GPUs, NICs and memories
    Topo(topo::Topo),
    /// Place the stages of a computation on the machine (experimental)
    Place(place::Place),
    /// Merge the records that ranks have written under STREAMWIRE_TRACE into one timeline
    Trace(trace::Trace),
}

/// How to start this command again, and the arguments that it has now.
struct Invocation {
    program: Vec<OsString>,
    arguments: Vec<OsString>,
}

static INVOCATION: OnceLock<Invocation> = OnceLock::new();

fn invocation() -> &'static Invocation {
    INVOCATION.get().expect("main has set it")
}

/// Runs the command as all that the process does, and returns its exit status. `program` is a command line that starts
/// it again, and the process must have one thread.
#[doc(hidden)]
pub fn main(program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    let Invocation { arguments, .. } = INVOCATION.get_or_init(|| Invocation { program, arguments });
    let outcome = match Cli::parse_from([&"streamwire".into()].into_iter().chain(arguments)).command {
        Command::Run(run) => Ok(run.execute()),
        Command::Status(status) => status.execute(),
        Command::Bench(bench) => bench.execute(),
        Command::Info(info) => info.execute().map(|()| 0),
        Command::Topo(topo) => topo.execute().map(|()| 0),
        Command::Place(place) => place.execute().map(|()| 0),
        Command::Trace(trace) => trace.execute().map(|()| 0),
    };
    outcome.unwrap_or_else(|error| complain(error, 1))
}

fn warn(warning: impl Display) {
    let _ = writeln!(io::stderr(), "streamwire: {warning}");
}

/// Tells of an error, and returns the exit status for it.
fn complain(error: impl Display, status: u8) -> u8 {
    warn(error);
    status
}
