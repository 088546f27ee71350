//! The ping-pong, in each way of expressing its messages.

use std::time::Instant;

use clap::ValueEnum;
use serde::Serialize;
use streamwire::{Buffer, Graph, List, Path, Persistent, Receipt, Region, Remote, start_all, wait_all};

use crate::Result;
use crate::bench::kernels::Touch;
use crate::bench::memory;
use crate::bench::pairs::{Batch, DATA, Pair, Trial};
use crate::bench::pattern::Pattern;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Calls {
    /// A send and a recv
    Plain,
    /// One exchange, of a message and the answer to it
    Exchange,
    /// The same two as persistent requests, with start_all and wait_all
    Persistent,
    /// A put with a signal, and a wait for the signal
    Put,
}

/// What a rank does at once. A receive that goes with a send is of the answer to it.
#[derive(Clone, Copy)]
struct Turn {
    sends: bool,
    receives: bool,
}

impl Pair<'_> {
    /// Plays `rounds` of ping-pong, and returns what the last turn with a receive did.
    fn rally<R>(
        self,
        rounds: u32,
        mut play: impl FnMut(Turn) -> streamwire::Result<R>,
    ) -> streamwire::Result<R> {
        let mut last = play(Turn { sends: self.leads, receives: true })?;
        for _ in 1..rounds {
            last = play(Turn { sends: true, receives: true })?;
        }
        if !self.leads {
            play(Turn { sends: true, receives: false })?;
        }
        Ok(last)
    }
}

/// Blocking calls on borrowed host memory.
pub struct OnSlices<'a> {
    pub pair: Pair<'a>,
    pub rounds: u32,
    pub outgoing: &'a mut [u8],
    pub incoming: &'a mut [u8],
}

impl Trial for OnSlices<'_> {
    fn fill(&mut self, pattern: Pattern) -> Result<()> {
        pattern.fill(self.outgoing);
        Ok(())
    }

    fn batch(&mut self) -> Result<Batch> {
        let Pair { comm, peer, .. } = self.pair;
        let status = self.pair.rally(self.rounds, |turn| {
            turn.sends.then(|| comm.send(&*self.outgoing, peer, DATA)).transpose()?;
            turn.receives.then(|| comm.recv(&mut *self.incoming, peer, DATA)).transpose()
        })?;
        Ok(Batch { queued: None, path: status.map_or(Path::Null, |status| status.path) })
    }

    fn check(&self, pattern: Pattern, _: u32) -> Result<()> {
        pattern.check(self.incoming, 0)
    }
}

enum Messages {
    Plain,
    Exchange,
    Persistent { send: Persistent, recv: Persistent },
    Put { region: Region, remote: Remote },
}

/// What the calls of a turn return.
enum Receipts {
    One(Receipt),
    List(List<Receipt>),
    None,
}

impl Receipts {
    fn first(&self) -> Option<&Receipt> {
        match self {
            Self::One(receipt) => Some(receipt),
            Self::List(receipts) => receipts.first(),
            Self::None => None,
        }
    }
}

/// The rounds as a graph.
struct Captured {
    graph: Graph,
    /// In a batch.
    replays: u32,
    last: Receipts,
}

/// Stream-ordered calls with a kernel before each send, or without a GPU, blocking calls.
pub struct OnBuffers<'a> {
    pair: Pair<'a>,
    rounds: u32,
    outgoing: Buffer<u8>,
    incoming: Buffer<u8>,
    messages: Messages,
    gpu: Option<&'a Touch>,
    captured: Option<Captured>,
}

impl<'a> OnBuffers<'a> {
    pub fn new(
        pair: Pair<'a>,
        rounds: u32,
        calls: Calls,
        [outgoing, incoming]: [Buffer<u8>; 2],
        gpu: Option<&'a Touch>,
    ) -> Result<Self> {
        let messages = match calls {
            Calls::Plain => Messages::Plain,
            Calls::Exchange => Messages::Exchange,
            Calls::Persistent => Messages::Persistent {
                send: pair.comm.send_init(&outgoing, pair.peer, DATA)?,
                recv: pair.comm.recv_init(&incoming, pair.peer, DATA)?,
            },
            Calls::Put => {
                // SAFETY: the benchmark checks the buffer only after barriers that follow the last put.
                let (region, remote) = pair.share(&unsafe { incoming.alias() })?;
                Messages::Put { region, remote }
            }
        };
        Ok(Self { pair, rounds, outgoing, incoming, messages, gpu, captured: None })
    }

    /// Makes each batch from now on `replays` launches of a graph of the rounds.
    pub fn capture(&mut self, gpu: &Touch, replays: u32) -> Result<()> {
        let mut last = Receipts::None;
        let graph = Graph::capture(&gpu.stream, || self.queue(gpu).map(|receipts| last = receipts))?;
        self.captured = Some(Captured { graph, replays, last });
        Ok(())
    }

    /// Queues the rounds, and returns the receipt of the last receive unless that is persistent.
    fn queue(&self, gpu: &Touch) -> streamwire::Result<Receipts> {
        let Self { pair: Pair { comm, peer, .. }, ref outgoing, ref incoming, .. } = *self;
        let on = comm.on(&gpu.stream);
        gpu.stream.context().bind_to_thread()?;
        self.pair.rally(self.rounds, |Turn { sends, receives }| {
            sends.then(|| gpu.launch()).transpose()?;
            match &self.messages {
                Messages::Plain => {
                    sends.then(|| on.send(outgoing, peer, DATA)).transpose()?;
                    if receives {
                        on.recv(incoming, peer, DATA).map(Receipts::One)
                    } else {
                        Ok(Receipts::None)
                    }
                }
                Messages::Exchange => {
                    let [send, recv] = [outgoing, incoming].map(|buffer| (buffer, peer, DATA));
                    on.exchange(sends.then_some(send), receives.then_some(recv)).map(Receipts::List)
                }
                Messages::Persistent { send, recv } => {
                    let requests = || receives.then_some(recv).into_iter().chain(sends.then_some(send));
                    on.start_all(requests())?;
                    on.wait_all(requests()).map(|()| Receipts::None)
                }
                Messages::Put { region, remote } => {
                    sends.then(|| on.put_signal(remote, outgoing, 0, 0)).transpose()?;
                    receives.then(|| on.wait_signal(region, 0, 1, peer)).transpose().map(|_| Receipts::None)
                }
            }
        })
    }

    /// Like [`Self::queue`], in blocking calls.
    fn play(&self) -> streamwire::Result<Option<Path>> {
        let Self { pair: Pair { comm, peer, .. }, ref outgoing, ref incoming, .. } = *self;
        let status = self.pair.rally(self.rounds, |Turn { sends, receives }| match &self.messages {
            Messages::Plain => {
                sends.then(|| comm.send(outgoing, peer, DATA)).transpose()?;
                receives.then(|| comm.recv(incoming, peer, DATA)).transpose()
            }
            Messages::Exchange => {
                let [send, recv] = [outgoing, incoming].map(|buffer| (buffer, peer, DATA));
                Ok(comm.exchange(sends.then_some(send), receives.then_some(recv))?.first().copied())
            }
            Messages::Persistent { send, recv } => {
                let requests = || receives.then_some(recv).into_iter().chain(sends.then_some(send));
                start_all(requests())?;
                wait_all(requests()).map(|()| None)
            }
            Messages::Put { region, remote } => {
                sends.then(|| remote.put_signal(outgoing, 0, 0)).transpose()?;
                receives.then(|| region.wait(0, 1, peer)).transpose().map(|_| None)
            }
        })?;
        Ok(status.map(|status| status.path))
    }

    /// The path of the last receive, given what its call has told.
    fn path(&self, told: Option<Path>) -> Result<Path> {
        Ok(match &self.messages {
            Messages::Persistent { recv, .. } => recv.status()?.path,
            Messages::Put { remote, .. } => remote.path(),
            _ => told.unwrap_or(Path::Null),
        })
    }

    /// Waits for a batch that has been queued.
    fn finish(&self, gpu: &Touch, last: &Receipts) -> Result<Batch> {
        let queued = Some(Instant::now());
        gpu.stream.synchronize()?;
        let status = last.first().map(Receipt::status).transpose()?;
        Ok(Batch { queued, path: self.path(status.map(|status| status.path))? })
    }
}

impl Trial for OnBuffers<'_> {
    fn fill(&mut self, pattern: Pattern) -> Result<()> {
        memory::fill(&self.outgoing, pattern)
    }

    fn batch(&mut self) -> Result<Batch> {
        match (self.gpu, &self.captured) {
            (None, _) => Ok(Batch { queued: None, path: self.path(self.play()?)? }),
            (Some(gpu), None) => self.finish(gpu, &self.queue(gpu)?),
            (Some(gpu), Some(Captured { graph, replays, last })) => {
                (0..*replays).try_for_each(|_| graph.launch(&gpu.stream))?;
                self.finish(gpu, last)
            }
        }
    }

    fn check(&self, pattern: Pattern, batches: u32) -> Result<()> {
        let replays = self.captured.as_ref().map_or(1, |captured| captured.replays);
        memory::check(&self.incoming, pattern, self.gpu.map_or(0, |_| batches * replays * self.rounds))
    }
}
