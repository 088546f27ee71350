//! The `streamwire` command.

mod bench;
mod info;
mod output;
mod run;

use std::io::{self, Write};
use std::process::ExitCode;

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
    /// Measure transfers or a whole solver, and check the data that they move
    #[command(subcommand)]
    Bench(bench::Bench),
    /// Show what was found, what is missing, and the path that each kind of transfer would take
    Info(info::Info),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(run) => Ok(run.execute()),
        Command::Bench(bench) => bench.execute(),
        Command::Info(info) => info.execute().map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "streamwire: {error}");
        ExitCode::FAILURE
    })
}
