//! `streamwire run`.

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};

use clap::Args;
use streamwire::launch::{Job, MAX_RANKS};

#[derive(Args)]
pub struct Run {
    /// The number of ranks on this node, from 1 to 1024
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_RANKS as i64))]
    ranks: u16,
    /// The number of nodes, each of which runs this command
    #[arg(long, value_name = "N", requires_all = ["node_rank", "rendezvous"])]
    nodes: Option<usize>,
    /// This node's number, from 0
    #[arg(long, value_name = "I", requires = "nodes")]
    node_rank: Option<usize>,
    /// Where node 0 listens for the others
    #[arg(long, value_name = "HOST:PORT", requires = "nodes")]
    rendezvous: Option<String>,
    /// Run a private MPS daemon, so that ranks which share a GPU run at the same time
    #[arg(long)]
    mps: bool,
    /// Let the other ranks run on when one fails
    #[arg(long)]
    keep_going: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Run {
    pub fn execute(self) -> u8 {
        let mut job = Job::new(&self.command[0], self.ranks.into())
            .args(&self.command[1..])
            .mps(self.mps)
            .keep_going(self.keep_going)
            .forward_signals(true);
        if let (Some(nodes), Some(node), Some(rendezvous)) = (self.nodes, self.node_rank, self.rendezvous) {
            job = job.nodes(nodes, node, rendezvous);
        }
        match job.run() {
            Ok(outcome) => outcome.exit_code(),
            Err(error) => {
                let _ = writeln!(io::stderr(), "streamwire: {error}");
                // As from env(1) and timeout(1).
                match error.kind() {
                    ErrorKind::NotFound => 127,
                    ErrorKind::PermissionDenied => 126,
                    _ => 125,
                }
            }
        }
    }
}
