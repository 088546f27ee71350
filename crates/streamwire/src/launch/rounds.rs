//! The job's allgathers, without their I/O. The oldest waiting join of each rank belongs to the next round.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::wire::Reply;
use crate::bootstrap::listing;

/// Names a join.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Ticket {
    pub(super) rank: usize,
    pub(super) serial: u64,
}

struct Join {
    ticket: Ticket,
    card: String,
    timeout: Duration,
    deadline: Option<Instant>,
}

/// Joins, and the lines that each of them gets.
pub(super) type Answer = (Vec<Ticket>, Vec<String>);

pub(super) struct Rounds {
    size: usize,
    /// By rank. No queue is empty.
    waiting: BTreeMap<usize, VecDeque<Join>>,
    deadlines: BTreeSet<(Instant, Ticket)>,
    /// Ranks that have gone, and how, in order.
    exits: Vec<(usize, String)>,
}

impl Rounds {
    pub(super) fn new(size: usize) -> Self {
        Self { size, waiting: BTreeMap::new(), deadlines: BTreeSet::new(), exits: Vec::new() }
    }

    pub(super) fn join(&mut self, ticket: Ticket, card: String, timeout: Duration, now: Instant) {
        let deadline = now.checked_add(timeout);
        self.deadlines.extend(deadline.map(|deadline| (deadline, ticket)));
        self.waiting.entry(ticket.rank).or_default().push_back(Join { ticket, card, timeout, deadline });
    }

    pub(super) fn withdraw(&mut self, ticket: Ticket) {
        self.take(ticket);
    }

    /// Fails every join that needs `rank`, now and later.
    pub(super) fn rank_exited(&mut self, rank: usize, how: String) {
        self.exits.push((rank, how));
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// Gives an answer that is due.
    pub(super) fn answer(&mut self, now: Instant) -> Option<Answer> {
        if self.waiting.len() == self.size {
            let tickets: Vec<_> = self.waiting.values().map(|joins| joins[0].ticket).collect();
            let joins = tickets.iter().filter_map(|&ticket| self.take(ticket));
            let lines = joins.map(|join| Reply::Card(&join.card).encode()).collect();
            return Some((tickets, lines));
        }
        self.waiting.first_key_value()?;
        let (tickets, line): (Vec<_>, _) =
            if let Some((rank, how)) = self.exits.iter().find(|(rank, _)| !self.waiting.contains_key(rank)) {
                let all = self.waiting.values().flatten().map(|join| join.ticket);
                (all.collect(), Reply::Aborted(&format!("rank {rank} {how} without joining")).encode())
            } else {
                let due = self.deadlines.iter().take_while(|(deadline, _)| *deadline <= now);
                let tickets: Vec<_> = due.map(|&(_, ticket)| ticket).collect();
                let first = tickets.first()?;
                let timeout = self.waiting[&first.rank].iter().find(|join| join.ticket == *first)?.timeout;
                let missing = listing("rank", (0..self.size).filter(|rank| !self.waiting.contains_key(rank)));
                (tickets, Reply::TimedOut(&format!("{missing} did not join within {timeout:?}")).encode())
            };
        tickets.iter().for_each(|&ticket| self.withdraw(ticket));
        Some((tickets, vec![line]))
    }

    fn take(&mut self, ticket: Ticket) -> Option<Join> {
        let joins = self.waiting.get_mut(&ticket.rank)?;
        let join = joins.remove(joins.iter().position(|join| join.ticket == ticket)?)?;
        if joins.is_empty() {
            self.waiting.remove(&ticket.rank);
        }
        join.deadline.inspect(|&deadline| _ = self.deadlines.remove(&(deadline, ticket)));
        Some(join)
    }
}
