//! The `streamwire` command.

mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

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
}

fn main() -> ExitCode {
    match Cli::parse().command {
        Command::Run(run) => run.execute(),
    }
}
