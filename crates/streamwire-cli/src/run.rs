//! `streamwire run`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::PathBuf;

use clap::Args;
use streamwire::launch::{Job, MAX_RANKS};
use streamwire::topo::{Kind, Topology};

use crate::output::{self, Table};
use crate::{Result, complain, warn};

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
    /// Write a timeline of all ranks' transfers, for ui.perfetto.dev, however the job ends
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Leave the ranks free to use all cores, memories and NICs, instead of those nearest to their GPUs
    #[arg(long)]
    no_bind: bool,
    /// Print each rank's GPU, cores, memory and NIC, and start nothing
    #[arg(long, conflicts_with = "no_bind")]
    dry_run: bool,
    /// With --dry-run: a saved topology to use instead of this machine
    #[arg(long, value_name = "FILE", requires = "dry_run")]
    input: Option<PathBuf>,
    /// With --dry-run: print JSON
    #[arg(long, requires = "dry_run")]
    json: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required_unless_present = "dry_run", trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Run {
    pub fn execute(self) -> u8 {
        if self.dry_run {
            return self.show_seats().map_or_else(|error| complain(error, 125), |()| 0);
        }
        let mut job = Job::new(&self.command[0], self.ranks.into())
            .args(&self.command[1..])
            .mps(self.mps)
            .keep_going(self.keep_going)
            .forward_signals(true);
        if let (Some(nodes), Some(node), Some(rendezvous)) = (self.nodes, self.node_rank, self.rendezvous) {
            job = job.nodes(nodes, node, rendezvous);
        }
        if let Some(file) = self.trace {
            job = job.trace(file);
        }
        if !self.no_bind {
            match Topology::live().and_then(|machine| job.clone().bind(&machine)) {
                Ok(bound) => job = bound,
                Err(error) => warn(format_args!("the ranks are not bound: {error}")),
            }
        }
        match job.run() {
            Ok(outcome) => outcome.exit_code(),
            // As from env(1) and timeout(1).
            Err(error) if error.kind() == ErrorKind::NotFound => complain(error, 127),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => complain(error, 126),
            Err(error) => complain(error, 125),
        }
    }

    fn show_seats(&self) -> Result<()> {
        let machine = self.input.as_ref().map_or_else(Topology::live, Topology::load)?;
        let seats = Job::new("", self.ranks.into()).seats(&machine)?;
        if self.json {
            return output::write(&(serde_json::to_string_pretty(&seats)? + "\n"));
        }
        let name = |id: Option<&String>| {
            let Some(node) = id.and_then(|id| machine.node(id).ok()) else { return "-".into() };
            let known_as = node.names.first().filter(|_| node.kind == Kind::Nic);
            known_as
                .map_or(node.id.clone(), |name| format!("{} ({name})", node.id))
                .escape_debug()
                .to_string()
        };
        let mut table = Table::new(["rank", "gpu", "cpu", "cores", "memory", "nic"]);
        for (rank, seat) in seats.iter().enumerate() {
            let [gpu, cpu, memory, nic] =
                [seat.gpu.as_ref(), Some(&seat.cpu), seat.memory.as_ref(), seat.nic.as_ref()].map(name);
            let cores = format!("{seat}{}", if seat.shares_cores { " (shared)" } else { "" });
            table.row([rank.to_string(), gpu, cpu, cores, memory, nic]);
        }
        let notes: String =
            machine.notes().iter().map(|note| note.replace(char::is_control, " ") + "\n").collect();
        output::write(&format!("{table}{notes}"))
    }
}
