//! The launcher's socket: it takes the joins of this node's ranks, and carries their answers and the stop notice.

use std::collections::{BTreeSet, VecDeque};
use std::io::{self, ErrorKind, Read, Write};
use std::mem;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::net::sockopt::socket_peercred;
use rustix::process::Pid;

use super::context;
use super::head::Report;
use super::poller::{Poller, Ready};
use super::rounds::Ticket;
use super::wire::{self, Reply, Request};

/// A listener that is out of descriptors stays readable, so without a pause the loop would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

struct Client {
    stream: UnixStream,
    pid: Option<Pid>,
    /// `None` until a valid hello.
    rank: Option<usize>,
    /// Set once the hello has been refused. The client stays, so that it can read why.
    refused: bool,
    join: Option<Ticket>,
    drained: bool,
    inbox: Vec<u8>,
    /// Shared, because all ranks get the same cards: up to 64 KiB for each.
    outbox: VecDeque<Rc<str>>,
    sent: usize,
}

impl Client {
    fn send(&mut self, reply: &Reply) {
        self.outbox.push_back(reply.encode().into());
    }

    fn flush(&mut self) {
        while let Some(message) = self.outbox.front() {
            match self.stream.write(&message.as_bytes()[self.sent..]) {
                Ok(count) if self.sent + count < message.len() => self.sent += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // After an error, reading tells whether the client is gone.
                Ok(_) | Err(_) => {
                    self.outbox.pop_front();
                    self.sent = 0;
                }
            }
        }
    }
}

pub(super) struct Rendezvous {
    listener: UnixListener,
    paused_until: Option<Instant>,
    ranks: Range<usize>,
    secret: String,
    /// Oldest first, so an old connection's end is seen before the hello of the process that follows it.
    clients: Vec<Client>,
    joins: u64,
    /// What the next [`answer`](Self::answer) hands out.
    lines: String,
    reports: Vec<Report>,
    /// Says which rank was the first here to exit.
    absentee: Option<String>,
    /// Why no join can be answered any more.
    closure: Option<String>,
    stop_reason: Option<String>,
}

impl Rendezvous {
    pub(super) fn bind(directory: &Path, ranks: Range<usize>, secret: String) -> io::Result<Self> {
        let path = directory.join(wire::SOCKET);
        let listener = UnixListener::bind(&path)
            .map_err(|error| context(error, format_args!("cannot listen on {}", path.display())))?;
        listener.set_nonblocking(true)?;
        Ok(Self {
            listener,
            paused_until: None,
            ranks,
            secret,
            clients: Vec::new(),
            joins: 0,
            lines: String::new(),
            reports: Vec::new(),
            absentee: None,
            closure: None,
            stop_reason: None,
        })
    }

    pub(super) fn register<'a>(&'a self, poller: &mut Poller<'a>) {
        match self.paused_until {
            None => poller.add(self.listener.as_fd(), PollFlags::IN),
            until => poller.wake_at(until),
        }
        for client in &self.clients {
            // A client is read only once it has taken its answers, which bounds the outbox.
            poller.add(
                client.stream.as_fd(),
                if client.outbox.is_empty() { PollFlags::IN } else { PollFlags::OUT },
            );
        }
    }

    pub(super) fn serve(&mut self, ready: &Ready, now: Instant) -> Vec<Report> {
        let mut index = 0;
        while index < self.clients.len() {
            if !ready.has(&self.clients[index].stream) || self.exchange(index).is_some() {
                index += 1;
                continue;
            }
            let Client { rank, join, .. } = self.clients.remove(index);
            self.reports.extend(join.map(Report::Withdraw));
            if self.clients.iter().all(|client| client.rank != rank) {
                self.reports.extend(rank.map(Report::HungUp));
            }
        }
        self.paused_until.take_if(|until| *until <= now);
        if ready.has(&self.listener) {
            self.accept(now);
        }
        mem::take(&mut self.reports)
    }

    pub(super) fn add_lines(&mut self, lines: &str) {
        self.lines += lines;
    }

    /// Hands the lines that have been added to those of these joins that still wait.
    pub(super) fn answer(&mut self, tickets: Vec<Ticket>) {
        let (lines, tickets) = (Rc::from(mem::take(&mut self.lines)), BTreeSet::from_iter(tickets));
        for client in &mut self.clients {
            if client.join.take_if(|ticket| tickets.contains(ticket)).is_some() {
                client.outbox.push_back(Rc::clone(&lines));
            }
        }
    }

    /// Fails every join, now and later.
    pub(super) fn fail_from_now_on(&mut self, why: &str) {
        self.fail_joins(&Reply::Aborted(why));
        self.closure = Some(why.into());
    }

    pub(super) fn rank_exited(&mut self, rank: usize, how: &str) {
        self.absentee.get_or_insert_with(|| format!("rank {rank} {how} without joining"));
    }

    /// Sends the stop notice to every rank that is connected, or connects later.
    pub(super) fn announce_stop(&mut self, reason: &str) {
        for client in self.clients.iter_mut().filter(|client| client.rank.is_some()) {
            client.join = None;
            client.send(&Reply::Stop(reason));
            client.flush();
        }
        self.stop_reason = Some(reason.into());
    }

    /// Whether every rank has answered the stop notice or has no connection.
    pub(super) fn drained(&self) -> bool {
        self.clients.iter().all(|client| client.rank.is_none() || client.drained)
    }

    fn accept(&mut self, now: Instant) {
        loop {
            match self.listener.accept().and_then(|(stream, _)| stream.set_nonblocking(true).map(|()| stream))
            {
                Ok(stream) => self.clients.push(Client {
                    pid: socket_peercred(&stream).ok().map(|peer| peer.pid),
                    stream,
                    rank: None,
                    refused: false,
                    join: None,
                    drained: false,
                    inbox: Vec::new(),
                    outbox: VecDeque::new(),
                    sent: 0,
                }),
                Err(error) => {
                    self.paused_until = (error.kind() != ErrorKind::WouldBlock).then(|| now + ACCEPT_PAUSE);
                    return;
                }
            }
        }
    }

    /// Gives `None` if the client is gone or does not speak the protocol.
    fn exchange(&mut self, index: usize) -> Option<()> {
        let client = &mut self.clients[index];
        client.flush();
        if !client.outbox.is_empty() {
            return Some(());
        }
        let mut buffer = [0; 16 << 10];
        match client.stream.read(&mut buffer) {
            Ok(0) => return None,
            Ok(_) if client.refused => {}
            Ok(count) => client.inbox.extend_from_slice(&buffer[..count]),
            Err(error) => return (error.kind() == ErrorKind::WouldBlock).then_some(()),
        }
        while let Some(end) = self.clients[index].inbox.iter().position(|&byte| byte == b'\n') {
            let line: Vec<u8> = self.clients[index].inbox.drain(..=end).collect();
            let client = &mut self.clients[index];
            match (Request::parse(str::from_utf8(&line[..end]).ok()?)?, client.rank) {
                (Request::Hello { version, rank }, None) => self.greet(index, version, rank),
                // After a stop, the notice is the answer.
                (Request::Join { .. } | Request::Secret, Some(_)) if self.stop_reason.is_some() => {}
                (Request::Join { timeout, card }, Some(rank))
                    if client.join.is_none() && card.len() <= wire::MAX_CARD =>
                {
                    if let Some(why) = &self.closure {
                        client.send(&Reply::Aborted(why));
                        continue;
                    }
                    self.joins += 1;
                    let ticket = *client.join.insert(Ticket { rank, serial: self.joins });
                    self.reports.push(Report::Join { ticket, timeout, card: card.into() });
                }
                (Request::Secret, Some(_)) => client.send(&Reply::Card(&self.secret)),
                (Request::Drained, Some(_)) => client.drained = true,
                _ => return None,
            }
        }
        (self.clients[index].inbox.len() <= wire::MAX_LINE).then_some(())
    }

    fn greet(&mut self, index: usize, version: u32, rank: usize) {
        let refusal = if version != wire::VERSION {
            format!(
                "this rank speaks launch protocol {version}, but `streamwire run` speaks {}",
                wire::VERSION
            )
        } else if !self.ranks.contains(&rank) {
            format!(
                "this launcher has ranks {} to {}, and no rank {rank}",
                self.ranks.start,
                self.ranks.end - 1
            )
        } else if let Some(refusal) = self.refuse_duplicate(index, rank) {
            refusal
        } else {
            let client = &mut self.clients[index];
            client.rank = Some(rank);
            if let Some(reason) = &self.stop_reason {
                // A latecomer's join reads the first line; a watch skips to the second.
                if let Some(why) = &self.absentee {
                    client.send(&Reply::Aborted(why));
                }
                client.send(&Reply::Stop(reason));
            }
            return self.reports.push(Report::Connected(rank));
        };
        let client = &mut self.clients[index];
        client.send(&Reply::Refused(&refusal));
        client.refused = true;
        client.inbox.clear();
    }

    /// If another process holds `rank`, says so, and fails the round that it is waiting in.
    fn refuse_duplicate(&mut self, index: usize, rank: usize) -> Option<String> {
        let pid = self.clients[index].pid;
        let holder = self.clients.iter().find(|client| client.rank == Some(rank) && client.pid != pid)?;
        let why = format!(
            "two processes, {} and {}, both claim rank {rank}",
            Pid::as_raw(holder.pid),
            Pid::as_raw(pid)
        );
        if holder.join.is_some() {
            self.fail_joins(&Reply::Refused(&why));
        }
        Some(why)
    }

    fn fail_joins(&mut self, reply: &Reply) {
        for client in &mut self.clients {
            if let Some(ticket) = client.join.take() {
                self.reports.push(Report::Withdraw(ticket));
                client.send(reply);
            }
        }
    }
}
