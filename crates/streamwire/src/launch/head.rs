//! What node 0's keeper decides for the whole job, without its I/O: the answers to joins, the blame, and the end.
//!
//! Every keeper, node 0's too, sends it [`Report`]s and carries out its [`Order`]s.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::blame::Blame;
use super::ranks::describe;
use super::rounds::{Rounds, Ticket};
use crate::bootstrap::batches;

/// How long after a failure the signs of an earlier one may still be on their way from another node.
const NEWS_DELAY: Duration = Duration::from_millis(100);

/// Ranks have their numbers in the whole job, and statuses are raw.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    Join {
        ticket: Ticket,
        timeout: Duration,
        card: String,
    },
    Withdraw(Ticket),
    Connected(usize),
    /// The rank's last connection closed.
    HungUp(usize),
    Exiting(usize),
    Exited(usize, i32),
    /// The node is stopping its ranks for a reason of its own.
    Stopping(String),
    /// The next piece of one of the node's files of records.
    Records {
        file: usize,
        text: String,
    },
    /// The node's processes are all gone, and it has no more to tell.
    Done,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Order {
    /// A part of what the next [`Order::Answer`] hands out.
    Lines(String),
    Answer(Vec<Ticket>),
    /// A rank has failed, though perhaps not first.
    Failure(String),
    Verdict(usize, i32),
    /// A node has stopped, or is lost.
    Dropout(usize, String),
    /// Has node 0 keep what a node has reported.
    Records {
        node: usize,
        file: usize,
        text: String,
    },
    /// Answers [`Report::Done`].
    Noted,
    /// Every node is done.
    End,
}

pub(super) struct Head {
    /// Each node's ranks.
    spans: Vec<Range<usize>>,
    done: Vec<bool>,
    unfinished: usize,
    rounds: Rounds,
    blame: Blame,
    /// Whether it is too late for a failure to be the first.
    troubled: bool,
    /// The time of the first failure, until its suspects are fixed.
    failed_at: Option<Instant>,
    ended: bool,
    /// Each with the nodes that it is for.
    pub(super) orders: Vec<(Vec<usize>, Order)>,
}

impl Head {
    pub(super) fn new(spans: Vec<Range<usize>>) -> Self {
        let size = spans.last().map_or(0, |span| span.end);
        Self {
            done: vec![false; spans.len()],
            unfinished: spans.len(),
            spans,
            rounds: Rounds::new(size),
            blame: Blame::new(size),
            troubled: false,
            failed_at: None,
            ended: false,
            orders: Vec::new(),
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.ended
    }

    pub(super) fn handle(&mut self, node: usize, report: Report, now: Instant) {
        match report {
            Report::Join { ticket, timeout, card } => self.rounds.join(ticket, card, timeout, now),
            Report::Withdraw(ticket) => self.rounds.withdraw(ticket),
            Report::Connected(rank) => self.blame.connected(rank),
            Report::HungUp(rank) => self.blame.hung_up(rank, now),
            Report::Exiting(rank) => self.blame.exiting(rank, now),
            Report::Exited(rank, status) => {
                let status = ExitStatus::from_raw(status);
                self.blame.ended(rank, status, now);
                self.rounds.rank_exited(rank, describe(status));
                if !status.success() && !self.troubled {
                    (self.troubled, self.failed_at) = (true, Some(now));
                    // Joins hear the more exact reason first.
                    self.answer_joins(now);
                    self.tell_all(Order::Failure(format!("rank {rank} {}", describe(status))));
                }
            }
            Report::Stopping(why) => {
                self.troubled = true;
                self.tell_all(Order::Dropout(node, format!("node {node} has stopped: {why}")));
            }
            Report::Records { file, text } => {
                self.orders.push((vec![0], Order::Records { node, file, text }))
            }
            Report::Done => {
                self.orders.push((vec![node], Order::Noted));
                self.finish(node);
            }
        }
    }

    /// The connection to `node` has ended.
    pub(super) fn lose(&mut self, node: usize, why: String) {
        if !self.done[node] {
            self.troubled = true;
            self.spans[node].clone().for_each(|rank| self.rounds.rank_exited(rank, "was lost".into()));
            self.tell_all(Order::Dropout(node, why));
            self.finish(node);
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        [self.rounds.deadline(), self.blame.deadline(), self.case_opens()].into_iter().flatten().min()
    }

    /// Gives the orders that time brings, and those that wait until node 0 has carried out all others.
    pub(super) fn conclude(&mut self, now: Instant) {
        self.answer_joins(now);
        if self.case_opens().is_some_and(|time| time <= now) {
            self.failed_at.take().inspect(|&failed_at| self.blame.open_case(failed_at));
        }
        if let Some((rank, status)) = self.blame.verdict(now) {
            self.tell_all(Order::Verdict(rank, status.into_raw()));
        }
        if self.unfinished == 0 && self.failed_at.is_none() && !self.ended {
            self.ended = true;
            self.tell_all(Order::End);
        }
    }

    fn case_opens(&self) -> Option<Instant> {
        self.failed_at.map(|time| if self.spans.len() > 1 { time + NEWS_DELAY } else { time })
    }

    fn finish(&mut self, node: usize) {
        self.unfinished -= usize::from(!std::mem::replace(&mut self.done[node], true));
        self.blame.give_up_on(self.spans[node].clone());
    }

    fn answer_joins(&mut self, now: Instant) {
        while let Some((tickets, lines)) = self.rounds.answer(now) {
            let mut by_node = BTreeMap::<_, Vec<_>>::new();
            for ticket in tickets {
                by_node
                    .entry(self.spans.partition_point(|span| span.end <= ticket.rank))
                    .or_default()
                    .push(ticket);
            }
            let nodes: Vec<_> = by_node.keys().copied().collect();
            self.orders.extend(batches(&lines).map(|lines| (nodes.clone(), Order::Lines(lines.concat()))));
            self.orders
                .extend(by_node.into_iter().map(|(node, tickets)| (vec![node], Order::Answer(tickets))));
        }
    }

    fn tell_all(&mut self, order: Order) {
        self.orders.push(((0..self.spans.len()).collect(), order));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(head: &mut Head, now: Instant) -> Option<usize> {
        head.conclude(now);
        head.orders
            .iter()
            .find_map(|(_, order)| if let Order::Verdict(rank, _) = order { Some(*rank) } else { None })
    }

    #[test]
    fn a_crash_whose_news_comes_second_is_still_first() {
        let (mut head, start) = (Head::new(vec![0..1, 1..2]), Instant::now());
        head.handle(0, Report::Exited(0, 1 << 8), start);
        assert_eq!(verdict(&mut head, start), None);
        head.handle(1, Report::Exiting(1), start + Duration::from_millis(5));
        assert_eq!(verdict(&mut head, start + 20 * NEWS_DELAY), None);
        head.handle(1, Report::Exited(1, libc::SIGSEGV), start + 30 * NEWS_DELAY);
        assert_eq!(verdict(&mut head, start + 30 * NEWS_DELAY), Some(1));
    }

    #[test]
    fn the_verdict_does_not_wait_for_a_lost_node() {
        let (mut head, start) = (Head::new(vec![0..1, 1..2]), Instant::now());
        head.handle(1, Report::Exiting(1), start);
        head.handle(0, Report::Exited(0, 1 << 8), start);
        assert_eq!(verdict(&mut head, start + NEWS_DELAY), None);
        head.lose(1, "gone".into());
        assert_eq!(verdict(&mut head, start + NEWS_DELAY), Some(0));
    }
}
