//! A rank's worker with all its lines, for the one thread that is using them.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::contact::Contact;
use super::line::{Cargo, Line};
use super::packet::{FRAMES, Frames, JobKey, Packet};
use super::{Ending, Recipient};
use crate::link::frame::Frame;
use crate::ucx::Worker;

pub(super) struct Outgoing {
    pub rank: u32,
    pub frame: Frame,
    pub cargo: Cargo,
}

pub(super) struct Lines {
    rank: u32,
    key: JobKey,
    contacts: Vec<Option<Contact>>,
    /// Those that have been used. One that is over stays, so that it is never opened again.
    lines: BTreeMap<u32, Line>,
    busy: Vec<u32>,
    /// After the lines, whose requests it owns.
    pub worker: Worker,
}

// SAFETY: the worker may be used by one thread after another, and all that refers to it is in here.
unsafe impl Send for Lines {}

impl Lines {
    pub fn new(worker: Worker, rank: u32, key: JobKey, contacts: Vec<Option<Contact>>) -> Self {
        Self { rank, key, contacts, lines: BTreeMap::new(), busy: Vec::new(), worker }
    }

    pub fn is_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    pub fn are_over(&self) -> bool {
        self.lines.values().all(Line::is_over)
    }

    /// Sends frames in order. Those without bytes share the packet of the next one to the same rank.
    pub fn send(&mut self, queue: &mut VecDeque<Outgoing>) {
        let mut frames = Frames::new();
        while let Some(Outgoing { rank, frame, cargo }) = queue.pop_front() {
            frames.push(frame);
            if cargo.is_none() && frames.len() < FRAMES && queue.front().is_some_and(|next| next.rank == rank)
            {
                continue;
            }
            let line = self.lines.entry(rank).or_insert_with(|| Line::new(&self.key, self.rank, rank));
            line.send(&mut self.worker, contact(&self.contacts, rank), std::mem::take(&mut frames), cargo);
            note(&mut self.busy, rank, line);
        }
    }

    pub fn send_borrowed(&mut self, rank: u32, frame: Frame, bytes: &[u8]) {
        let line = self.lines.entry(rank).or_insert_with(|| Line::new(&self.key, self.rank, rank));
        line.send_borrowed(&mut self.worker, contact(&self.contacts, rank), frame, bytes);
        note(&mut self.busy, rank, line);
    }

    /// Takes in what has come, and moves the lines along. Says whether anything happened.
    pub fn progress(&mut self, recipient: &impl Recipient) -> bool {
        let Self { rank: own, key, contacts, lines, busy, worker } = self;
        let mut changed = worker.progress(&mut |header, arrival| {
            let Some(packet) = Packet::decode(header) else { return };
            let rank = packet.source;
            // A stranger gets no line, and no answer.
            let is_member = || {
                contacts.get(rank as usize).is_some_and(Option::is_some)
                    && packet.token == key.token(rank, *own)
            };
            if !lines.contains_key(&rank) && is_member() {
                lines.insert(rank, Line::new(key, *own, rank));
            }
            if let Some(line) = lines.get_mut(&rank).filter(|line| line.admits(&packet)) {
                line.take(packet, arrival, recipient);
                note(busy, rank, line);
            }
        });
        while let Some((connection, cause)) = worker.take_broken() {
            let broken = lines.iter_mut().find(|(_, line)| line.connection.as_ref() == Some(&connection));
            if let Some((&rank, line)) = broken {
                line.fail(Ending::Broken(cause));
                note(busy, rank, line);
            }
        }
        busy.retain(|rank| {
            let Some(line) = lines.get_mut(rank) else { return false };
            changed |= line.tend(worker, contact(contacts, *rank), recipient);
            line.is_busy()
        });
        changed
    }

    pub fn tick(&mut self, limit: Option<(u32, Duration)>) {
        for (&rank, line) in self.lines.iter_mut().filter(|(_, line)| !line.is_over()) {
            line.tick(&mut self.worker, contact(&self.contacts, rank), limit);
            note(&mut self.busy, rank, line);
        }
    }

    /// With `overdue`, for so long, it no longer waits for the answers.
    pub fn say_goodbye(&mut self, in_order: bool, overdue: Option<Duration>) {
        for (&rank, line) in self.lines.iter_mut().filter(|(_, line)| !line.is_over()) {
            line.say_goodbye(&mut self.worker, contact(&self.contacts, rank), in_order);
            overdue.inspect(|&time| line.fail(Ending::Silent(time)));
            note(&mut self.busy, rank, line);
        }
    }
}

fn contact(contacts: &[Option<Contact>], rank: u32) -> &Contact {
    contacts[rank as usize].as_ref().expect("a rank that is reached by UCX has said where")
}

fn note(busy: &mut Vec<u32>, rank: u32, line: &Line) {
    if line.is_busy() && !busy.contains(&rank) {
        busy.push(rank);
    }
}
