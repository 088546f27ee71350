//! The launcher's socket: it serves the start-up allgather and carries the stop notice.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::net::sockopt::socket_peercred;
use rustix::process::Pid;

use super::context;
use super::poller::{Poller, Ready};
use super::wire::{self, Reply, Request};

/// A listener that is out of descriptors stays readable, so without a pause the loop would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A change in a rank's connections.
pub(super) enum Event {
    Connected(usize),
    /// The rank's last connection closed.
    HungUp(usize),
}

struct Join {
    card: String,
    timeout: Duration,
    since: Instant,
}

impl Join {
    fn deadline(&self) -> Option<Instant> {
        self.since.checked_add(self.timeout)
    }
}

struct Client {
    stream: UnixStream,
    pid: Option<Pid>,
    /// `None` until a valid hello.
    rank: Option<usize>,
    /// Set once the hello has been refused. The client stays, so that it can read why.
    refused: bool,
    join: Option<Join>,
    drained: bool,
    inbox: Vec<u8>,
    /// Shared, because all ranks get the same cards: up to 64 MiB of them.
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
    size: usize,
    /// Oldest first, so a rank's joins fall into rounds in order, and an old connection's end is
    /// seen before the hello of the process that follows it.
    clients: Vec<Client>,
    /// Ranks that have exited, and how, in order.
    exits: Vec<(usize, String)>,
    stop_reason: Option<String>,
}

impl Rendezvous {
    pub(super) fn bind(directory: &Path, size: usize) -> io::Result<Self> {
        let path = directory.join(wire::SOCKET);
        let listener = UnixListener::bind(&path)
            .map_err(|error| context(error, format_args!("cannot listen on {}", path.display())))?;
        listener.set_nonblocking(true)?;
        Ok(Self {
            listener,
            paused_until: None,
            size,
            clients: Vec::new(),
            exits: Vec::new(),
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
            poller.wake_at(client.join.as_ref().and_then(Join::deadline));
        }
    }

    pub(super) fn serve(&mut self, ready: &Ready, now: Instant) -> Vec<Event> {
        let mut events = Vec::new();
        let mut index = 0;
        while index < self.clients.len() {
            if !ready.has(&self.clients[index].stream) || self.exchange(index, now, &mut events).is_some() {
                index += 1;
            } else if let Some(rank) = self.clients.remove(index).rank
                && self.clients.iter().all(|client| client.rank != Some(rank))
            {
                events.push(Event::HungUp(rank));
            }
        }
        self.paused_until.take_if(|until| *until <= now);
        if ready.has(&self.listener) {
            self.accept(now);
        }
        self.answer_joins(now);
        events
    }

    /// Fails every join that needs `rank`, now and later.
    pub(super) fn rank_exited(&mut self, rank: usize, how: String, now: Instant) {
        self.exits.push((rank, how));
        self.answer_joins(now);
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
    fn exchange(&mut self, index: usize, now: Instant, events: &mut Vec<Event>) -> Option<()> {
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
                (Request::Hello { version, rank }, None) => events.extend(self.greet(index, version, rank)),
                (Request::Join { timeout, card }, Some(_))
                    if client.join.is_none() && card.len() <= wire::MAX_CARD =>
                {
                    // After a stop, the notice is the answer.
                    client.join =
                        self.stop_reason.is_none().then(|| Join { card: card.into(), timeout, since: now });
                }
                (Request::Drained, Some(_)) => client.drained = true,
                _ => return None,
            }
        }
        (self.clients[index].inbox.len() <= wire::MAX_LINE).then_some(())
    }

    fn greet(&mut self, index: usize, version: u32, rank: usize) -> Option<Event> {
        let refusal = if version != wire::VERSION {
            format!(
                "this rank speaks launch protocol {version}, but `streamwire run` speaks {}",
                wire::VERSION
            )
        } else if rank >= self.size {
            format!("there is no rank {rank} in a job of {}", self.size)
        } else if let Some(refusal) = self.refuse_duplicate(index, rank) {
            refusal
        } else {
            let absentee = self.absentee();
            let client = &mut self.clients[index];
            client.rank = Some(rank);
            if let Some(reason) = &self.stop_reason {
                // A latecomer's join reads the first line; a watch skips to the second.
                if let Some(why) = absentee {
                    client.send(&Reply::Aborted(&why));
                }
                client.send(&Reply::Stop(reason));
            }
            return Some(Event::Connected(rank));
        };
        let client = &mut self.clients[index];
        client.send(&Reply::Refused(&refusal));
        client.refused = true;
        client.inbox.clear();
        None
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

    /// For each rank, the client with its oldest join.
    fn round(&self) -> Vec<Option<usize>> {
        let mut round = vec![None; self.size];
        for (index, client) in self.clients.iter().enumerate() {
            if let (Some(rank), Some(_)) = (client.rank, &client.join) {
                round[rank].get_or_insert(index);
            }
        }
        round
    }

    /// Names the first rank whose exit keeps the round from ever completing.
    fn absentee(&self) -> Option<String> {
        let round = self.round();
        let (rank, how) = self.exits.iter().find(|(rank, _)| round[*rank].is_none())?;
        Some(format!("rank {rank} {how} without joining"))
    }

    fn answer_joins(&mut self, now: Instant) {
        while let Some(round) = self.round().into_iter().collect::<Option<Vec<_>>>() {
            let joins = round.iter().filter_map(|&index| self.clients[index].join.take());
            let cards: Rc<str> =
                joins.map(|join| Reply::Card(&join.card).encode()).collect::<String>().into();
            for index in round {
                self.clients[index].outbox.push_back(Rc::clone(&cards));
            }
        }
        if let Some(why) = self.absentee() {
            self.fail_joins(&Reply::Aborted(&why));
        }
        let round = self.round();
        for client in &mut self.clients {
            if let Some(join) =
                client.join.take_if(|join| join.deadline().is_some_and(|deadline| deadline <= now))
            {
                let missing: Vec<_> = (0..self.size)
                    .filter(|&rank| round[rank].is_none())
                    .map(|rank| rank.to_string())
                    .collect();
                let noun = if missing.len() == 1 { "rank" } else { "ranks" };
                let why = format!("{noun} {} did not join within {:?}", missing.join(", "), join.timeout);
                client.send(&Reply::TimedOut(&why));
            }
        }
    }

    fn fail_joins(&mut self, reply: &Reply) {
        for client in &mut self.clients {
            if client.join.take().is_some() {
                client.send(reply);
            }
        }
    }
}
