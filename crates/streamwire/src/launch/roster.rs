//! The launchers' meeting, before any of them starts a keeper. It settles which ranks each node has.

use std::io;
use std::iter;
use std::ops::Range;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStringExt;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Job;
use crate::bootstrap::connection::Connection;
use crate::bootstrap::gate::{self, Gate};
use crate::bootstrap::muster::{Muster, answer, refuse};
use crate::bootstrap::secret::{self, Secret};
use crate::comm::assemble::MAX_JOB_RANKS;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};

/// Its number is the version of what keepers say to each other.
const PURPOSE: &str = "streamwire run 2";
/// A keeper may be busy this long, on a crowded host.
const MIN_SILENCE: Duration = Duration::from_secs(2);

/// This node's place among several.
#[derive(Clone, Debug)]
pub(super) struct Spread {
    pub(super) nodes: usize,
    pub(super) node: usize,
    pub(super) rendezvous: String,
}

/// What a node tells node 0.
#[derive(Serialize, Deserialize)]
struct Offer {
    ranks: usize,
    keep_going: bool,
}

/// What node 0 tells a node.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Share {
    pub(super) ranks: Range<usize>,
    pub(super) size: usize,
    /// How long a keeper may be silent before it counts as lost.
    pub(super) silence: Duration,
    /// Whether node 0 writes a timeline.
    pub(super) is_traced: bool,
}

pub(super) struct Roster {
    pub(super) node: usize,
    pub(super) share: Share,
    /// For the ranks, if there are several nodes. It is derived from the user's secret, and does not reveal it.
    pub(super) secret: Option<String>,
    /// On node 0, each node's ranks.
    pub(super) spans: Vec<Range<usize>>,
    /// On node 0, those to the other nodes in order. On another, the one to node 0.
    pub(super) connections: Vec<Connection>,
    pub(super) gate: Option<Gate>,
}

impl Roster {
    /// Returns when every node has come.
    pub(super) fn of(job: &Job) -> io::Result<Self> {
        let is_traced = job.trace.is_some();
        let alone = Self {
            node: 0,
            share: Share { ranks: 0..job.ranks, size: job.ranks, silence: Duration::ZERO, is_traced },
            secret: None,
            spans: iter::once(0..job.ranks).collect(),
            connections: Vec::new(),
            gate: None,
        };
        let Some(spread) = &job.spread else { return Ok(alone) };
        let met = spread.check().and_then(|()| if spread.nodes == 1 { Ok(alone) } else { spread.meet(job) });
        met.map_err(|error| {
            let kind = match error.kind() {
                ErrorKind::Invalid => io::ErrorKind::InvalidInput,
                ErrorKind::Timeout => io::ErrorKind::TimedOut,
                _ => io::ErrorKind::Other,
            };
            io::Error::new(kind, error.to_string())
        })
    }

    /// Lets a forked child keep its descriptors, and lists them.
    pub(super) fn bequeath(&mut self) -> Vec<RawFd> {
        self.connections
            .iter()
            .map(Connection::bequeath)
            .chain(self.gate.as_mut().map(Gate::bequeath))
            .collect()
    }
}

impl Spread {
    fn check(&self) -> Result<()> {
        let Self { nodes, node, rendezvous } = self;
        if !(1..=MAX_JOB_RANKS).contains(nodes) {
            return Err(Error::invalid(format_args!("a job has 1 to {MAX_JOB_RANKS} nodes, not {nodes}")));
        }
        if node >= nodes {
            return Err(Error::invalid(format_args!(
                "there is no node {node} among {nodes}: they count from 0"
            )));
        }
        match gate::split(rendezvous)? {
            (_, 0) => Err(Error::invalid("the rendezvous needs a port other than 0")),
            _ => Ok(()),
        }
    }

    fn meet(&self, job: &Job) -> Result<Roster> {
        let mut config = Config::default();
        let mut inherit = |setting: &str| {
            let value = job.variable(&format!("STREAMWIRE_{}", setting.to_uppercase())).unwrap_or_default();
            match value.to_string_lossy().trim() {
                "" => Ok(()),
                value => config.set(setting, value),
            }
        };
        inherit("init_timeout")?;
        inherit("peer_timeout")?;
        let secret = job.variable(secret::VARIABLE).filter(|value| !value.is_empty());
        let secret = secret.map_or_else(Secret::find, |value| Secret::new(value.into_vec()))?;
        let deadline =
            Instant::now().checked_add(config.init_timeout.min(job.timeout.unwrap_or(Duration::MAX)));
        let muster =
            Muster { noun: "node", number: self.node, count: self.nodes, deadline, may_restart: true };
        let for_ranks = blake3::Hash::from(blake3::derive_key("streamwire ranks 1", secret.bytes()));
        let (node, for_ranks) = (self.node, Some(for_ranks.to_string()));

        if node != 0 {
            let head = gate::dial(&self.rendezvous, &secret, PURPOSE, deadline);
            let mut head = head.map_err(|error| error.in_call("cannot join node 0"))?;
            muster.report(&mut head, Offer { ranks: job.ranks, keep_going: job.keep_going });
            let share = muster.hear(&mut head)?;
            return Ok(Roster {
                node,
                share,
                secret: for_ranks,
                spans: Vec::new(),
                connections: vec![head],
                gate: None,
            });
        }
        let mut gate = Gate::bind(&self.rendezvous, &secret, PURPOSE)?;
        let (mut connections, offers): (Vec<_>, Vec<_>) = muster.call(&mut gate)?.into_iter().unzip();
        let spans = divide(job, &offers)
            .inspect_err(|error| connections.iter_mut().for_each(|one| refuse(one, error)))?;
        // Longer than the ranks take to find a peer lost, so that theirs is the first word of it.
        let silence =
            config.peer_timeout.map_or(Duration::MAX, |limit| limit.saturating_mul(2).max(MIN_SILENCE));
        let share = |node: usize| Share {
            ranks: spans[node].clone(),
            size: spans[self.nodes - 1].end,
            silence,
            is_traced: job.trace.is_some(),
        };
        (1..).zip(&mut connections).for_each(|(node, connection)| connection.queue(&answer(share(node))));
        // The keeper finds out about a node that has gone.
        connections.iter_mut().for_each(|connection| _ = connection.flush());
        Ok(Roster { node, share: share(0), secret: for_ranks, spans, connections, gate: Some(gate) })
    }
}

/// Each node's ranks, from the offers of those after node 0.
fn divide(job: &Job, offers: &[Offer]) -> Result<Vec<Range<usize>>> {
    if let Some(index) = offers.iter().position(|offer| offer.keep_going != job.keep_going) {
        return Err(Error::invalid(format_args!("nodes 0 and {} must agree on --keep-going", index + 1)));
    }
    let mut size = 0;
    let spans = iter::once(job.ranks).chain(offers.iter().map(|offer| offer.ranks)).map(|ranks| {
        size += ranks;
        size - ranks..size
    });
    let spans = spans.collect();
    if size > MAX_JOB_RANKS {
        return Err(Error::invalid(format_args!("a job has at most {MAX_JOB_RANKS} ranks, not {size}")));
    }
    Ok(spans)
}
