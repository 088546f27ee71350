//! Carries reports to node 0's keeper and orders from it, and notices a keeper that is lost.
//!
//! A job on one node is node 0 with no others. An empty message is a heartbeat.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::head::{Head, Order, Report};
use super::poller::{Poller, Ready};
use super::roster::Roster;
use crate::bootstrap::connection::Connection;
use crate::bootstrap::gate::Gate;
use crate::bootstrap::muster::{encode, refuse};
use crate::error::Error;

/// How many heartbeats fall within the time that a keeper may be silent.
const BEATS: u32 = 5;
/// A keeper is silent while it starts its MPS daemon and its ranks.
const START_ALLOWANCE: Duration = Duration::from_secs(60);
/// The most messages that are taken from a link at a time, so that a node's records do not hold up heartbeats.
const BATCH: usize = 16;

struct Link {
    connection: Connection,
    /// Shared, because all nodes get the same cards.
    outbox: VecDeque<Rc<[u8]>>,
    lost_at: Option<Instant>,
}

impl Link {
    fn send(&mut self, message: Rc<[u8]>) {
        self.outbox.push_back(message);
        self.flush();
    }

    fn flush(&mut self) {
        // After an error, reading tells that the other end is gone.
        while self.connection.flush().is_ok_and(|flushed| flushed)
            && let Some(message) = self.outbox.pop_front()
        {
            self.connection.queue(&message);
        }
    }

    /// Passes on the messages that have come. Fails if the other end is lost.
    fn serve<T: DeserializeOwned>(
        &mut self,
        ready: &Ready,
        silence: Duration,
        now: Instant,
        mut hear: impl FnMut(T),
    ) -> io::Result<()> {
        let is_late = |link: &Self| link.lost_at.is_some_and(|time| time <= now);
        if ready.has(&self.connection) || is_late(self) {
            for _ in 0..BATCH {
                let Some(message) = self.connection.try_recv()? else { break };
                self.lost_at = now.checked_add(silence);
                if !message.is_empty() {
                    hear(serde_json::from_slice(&message)?);
                }
            }
            self.flush();
        }
        if is_late(self) {
            Err(io::Error::other(format!("it has been silent for {silence:?}")))
        } else {
            Ok(())
        }
    }
}

pub(super) struct Nodes {
    /// On node 0.
    head: Option<Head>,
    /// By the node at the other end.
    links: BTreeMap<usize, Link>,
    /// It stays open to tell a node too many why it cannot join.
    gate: Option<Gate>,
    silence: Duration,
    next_beat: Option<Instant>,
    /// For this node.
    orders: VecDeque<Order>,
}

impl Nodes {
    pub(super) fn new(roster: Roster, now: Instant) -> Self {
        let silence = roster.share.silence;
        let lost_at = now.checked_add(silence.saturating_add(START_ALLOWANCE));
        let links = roster.connections.into_iter().map(|connection| Link {
            connection,
            outbox: VecDeque::new(),
            lost_at,
        });
        Self {
            head: (roster.node == 0).then(|| Head::new(roster.spans)),
            links: (usize::from(roster.node == 0)..).zip(links).collect(),
            gate: roster.gate,
            silence,
            next_beat: Some(now),
            orders: VecDeque::new(),
        }
    }

    pub(super) fn register<'a>(&'a self, poller: &mut Poller<'a>) {
        for link in self.links.values() {
            let (fd, flags) = link.connection.interest();
            poller.add(fd, flags);
            poller.wake_at(link.lost_at);
            poller.wake_at(self.next_beat);
        }
        self.gate.iter().flat_map(Gate::interests).for_each(|(fd, flags)| poller.add(fd, flags));
        poller.wake_at(self.gate.as_ref().and_then(Gate::next_call));
        poller.wake_at(self.head.as_ref().and_then(Head::deadline));
    }

    pub(super) fn serve(&mut self, ready: &Ready, now: Instant) {
        let beat = self.next_beat.is_some_and(|time| time <= now);
        if beat {
            self.next_beat = now.checked_add(self.silence / BEATS);
        }
        self.links.retain(|&node, link| {
            let served = match &mut self.head {
                Some(head) => link.serve(ready, self.silence, now, |report| head.handle(node, report, now)),
                None => link.serve(ready, self.silence, now, |order| self.orders.push_back(order)),
            };
            let Err(error) = served else {
                if beat && link.outbox.is_empty() {
                    link.send(Rc::default());
                }
                return true;
            };
            let why = format!("lost node {node} at {}: {error}", link.connection.peer());
            match &mut self.head {
                Some(head) => head.lose(node, why),
                None if matches!(self.orders.back(), Some(Order::End)) => {}
                None => self.orders.push_back(Order::Dropout(0, why)),
            }
            false
        });
        while let Some(mut latecomer) = self.gate.as_mut().and_then(Gate::try_accept) {
            let why = "the job at this rendezvous has all its nodes: another node has this one's number, or it is \
                       another job";
            refuse(&mut latecomer, &Error::invalid(why));
        }
    }

    pub(super) fn report(&mut self, report: Report, now: Instant) {
        match (&mut self.head, self.links.get_mut(&0)) {
            (Some(head), _) => head.handle(0, report, now),
            (None, Some(link)) => link.send(encode(&report).into()),
            (None, None) => {}
        }
    }

    /// Whether a report would go out without waiting behind others. The poller wakes when that changes.
    pub(super) fn has_room(&self) -> bool {
        self.head.is_some() || self.links.get(&0).is_some_and(|link| link.outbox.is_empty())
    }

    /// Call it until it gives `None` before each wait.
    pub(super) fn next_order(&mut self, now: Instant) -> Option<Order> {
        if let Some(head) = self.head.as_mut().filter(|_| self.orders.is_empty()) {
            if !head.orders.iter().any(|(nodes, _)| nodes.first() == Some(&0)) {
                head.conclude(now);
            }
            if head.has_ended() {
                // Before any node goes on, perhaps to another job at this rendezvous.
                self.gate = None;
            }
            for (nodes, order) in head.orders.drain(..) {
                let mut message = None;
                for node in &nodes {
                    if let Some(link) = self.links.get_mut(node) {
                        link.send(Rc::clone(message.get_or_insert_with(|| encode(&order).into())));
                    }
                }
                self.orders.extend(nodes.contains(&0).then_some(order));
            }
        }
        let order = self.orders.pop_front()?;
        if self.head.is_none() && matches!(order, Order::End) {
            self.links.clear();
        }
        Some(order)
    }

    pub(super) fn has_company(&self) -> bool {
        !self.links.is_empty()
    }

    /// Whether this node has no more to hear or to tell. Node 0 waits for the others to hang up.
    pub(super) fn is_finished(&self) -> bool {
        self.links.is_empty() && self.head.as_ref().is_none_or(Head::has_ended)
    }
}
