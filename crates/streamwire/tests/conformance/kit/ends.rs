//! One end of a transfer in any order, memory and form, so that a case can loop over them all.

use std::time::Duration;

use streamwire::{
    Buffer, Comm, Memory, MemoryKind, Receipt, Request, Result, Source, Status, Stream, StreamRequest,
    TagFilter,
};

use super::{BLANK, Outcome, Rank, pattern};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Thread,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Vec,
    AllocHost,
    AllocDevice,
    /// A part of an allocation of `cuMemAlloc`'s.
    Raw,
    /// One of cudarc's slices.
    Pool,
}

impl Kind {
    pub fn on_device(self) -> bool {
        !matches!(self, Self::Vec | Self::AllocHost)
    }

    pub fn for_routes(self) -> MemoryKind {
        match self {
            Self::Vec => MemoryKind::Host,
            Self::AllocHost => MemoryKind::SharedHost,
            Self::AllocDevice | Self::Raw => MemoryKind::Device,
            Self::Pool => MemoryKind::DevicePool,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct End {
    pub order: Order,
    pub kind: Kind,
    pub blocking: bool,
}

impl End {
    /// Whether its call returns only when the transfer is over.
    pub fn blocks_thread(self) -> bool {
        self.blocking && self.order == Order::Thread
    }
}

/// Makes the calls of one end.
pub struct Caller<'a> {
    rank: &'a Rank<'a>,
    comm: Comm,
    end: End,
}

/// A call that has returned.
pub struct Pending<'a> {
    rank: &'a Rank<'a>,
    order: Order,
    left: Left,
}

enum Left {
    Status(Option<Status>),
    Request(Request<'static>),
    StreamRequest(StreamRequest),
    Receipt(Receipt),
}

impl Rank<'_> {
    pub fn orders(&self) -> &'static [Order] {
        &[Order::Thread, Order::Cpu, Order::Cuda][..if self.setup.gpu() { 3 } else { 2 }]
    }

    pub fn kinds(&self) -> &'static [Kind] {
        let all = &[Kind::Vec, Kind::AllocHost, Kind::AllocDevice, Kind::Raw, Kind::Pool];
        &all[..if self.setup.gpu() { 5 } else { 2 }]
    }

    /// Every end that this setup has.
    pub fn ends(&self) -> Vec<End> {
        let pairs =
            self.orders().iter().flat_map(|&order| self.kinds().iter().map(move |&kind| (order, kind)));
        pairs.flat_map(|(order, kind)| [true, false].map(|blocking| End { order, kind, blocking })).collect()
    }

    /// The blocking end that the setup is about: its kind of stream, on the memory that suits it best.
    pub fn usual_end(&self) -> End {
        match self.setup.gpu() {
            true => End { order: Order::Cuda, kind: Kind::Raw, blocking: true },
            false => End { order: Order::Cpu, kind: Kind::AllocHost, blocking: true },
        }
    }

    /// The usual end and a thread's, each in both forms.
    pub fn main_ends(&self) -> [End; 4] {
        let (stream, thread) =
            (self.usual_end(), End { order: Order::Thread, kind: Kind::Vec, blocking: true });
        [stream, End { blocking: false, ..stream }, thread, End { blocking: false, ..thread }]
    }

    pub fn stream(&self, order: Order) -> Option<Stream<'_>> {
        match order {
            Order::Thread => None,
            Order::Cpu => Some((&self.cpu).into()),
            Order::Cuda => Some((&self.gpu().stream).into()),
        }
    }

    /// The stream of the usual end.
    pub fn usual_stream(&self) -> Stream<'_> {
        self.stream(self.usual_end().order).expect("the usual end is a stream's")
    }

    /// Waits for the stream of that order, and returns a failure that has not been reported.
    pub fn drain(&self, order: Order) -> Result<()> {
        match order {
            Order::Thread => {}
            Order::Cpu => self.cpu.synchronize()?,
            Order::Cuda => self.gpu().stream.synchronize()?,
        }
        self.check()
    }

    pub fn buffer(&self, kind: Kind, contents: &[u8]) -> Outcome<Buffer<u8>> {
        let buffer = match kind {
            Kind::Vec => return Ok(contents.to_vec().into()),
            Kind::AllocHost => self.alloc(contents.len(), Memory::Host)?,
            Kind::AllocDevice => self.alloc(contents.len(), Memory::Device)?,
            Kind::Raw => self.gpu().raw(contents.len())?,
            Kind::Pool => self.gpu().stream.alloc_zeros::<u8>(contents.len())?.try_into()?,
        };
        buffer.copy_from(contents)?;
        Ok(buffer)
    }

    pub fn filled(&self, kind: Kind, len: usize, seed: u32) -> Outcome<Buffer<u8>> {
        self.buffer(kind, &pattern(len, seed))
    }

    pub fn blank(&self, kind: Kind, len: usize) -> Outcome<Buffer<u8>> {
        self.buffer(kind, &vec![BLANK; len])
    }

    pub fn at(&self, end: End) -> Caller<'_> {
        Caller { rank: self, comm: self.comm.clone(), end }
    }

    /// Sends a message from rank 0 to rank 1, with the calls in that order. Each rank passes its own end.
    pub fn transfer(
        &self,
        end: End,
        buffer: &Buffer<u8>,
        tag: u32,
        send_first: bool,
    ) -> Result<Option<Status>> {
        let meet = || self.side.meet().unwrap_or_else(|failure| panic!("{}", failure.0));
        match (self.leads(), send_first) {
            (true, true) => self.at(end).send(buffer, 1, tag)?.finish(),
            (false, true) => {
                self.probe(0, tag)?;
                self.at(end).recv(buffer, 0, tag)?.finish()
            }
            (true, false) => {
                meet();
                self.at(end).send(buffer, 1, tag)?.finish()
            }
            // Its thread cannot tell when the call has been made, so another gives the call a head start.
            (false, false) if end.blocks_thread() => std::thread::scope(|scope| {
                scope.spawn(|| {
                    std::thread::sleep(Duration::from_micros(100));
                    self.side.arrive();
                });
                self.at(end).recv(buffer, 0, tag)?.finish()
            }),
            (false, false) => {
                let pending = self.at(end).recv(buffer, 0, tag)?;
                self.side.arrive();
                pending.finish()
            }
        }
    }
}

impl<'a> Caller<'a> {
    pub fn within(self, timeout: Duration) -> Self {
        Self { comm: self.comm.with_timeout(timeout), ..self }
    }

    pub fn send(&self, data: &Buffer<u8>, to: usize, tag: u32) -> Result<Pending<'a>> {
        let Self { rank, ref comm, end } = *self;
        let left = match (rank.stream(end.order), end.blocking) {
            (None, true) => comm.send(data, to, tag).map(|()| Left::Status(None))?,
            (None, false) => Left::Request(comm.isend(data, to, tag)?),
            (Some(stream), true) => comm.on(stream).send(data, to, tag).map(|()| Left::Status(None))?,
            (Some(stream), false) => Left::StreamRequest(comm.on(stream).isend(data, to, tag)?),
        };
        Ok(Pending { rank, order: end.order, left })
    }

    pub fn recv(
        &self,
        into: &Buffer<u8>,
        from: impl Into<Source>,
        tag: impl Into<TagFilter>,
    ) -> Result<Pending<'a>> {
        let Self { rank, ref comm, end } = *self;
        let left = match (rank.stream(end.order), end.blocking) {
            (None, true) => Left::Status(Some(comm.recv(into, from, tag)?)),
            (None, false) => Left::Request(comm.irecv(into, from, tag)?),
            (Some(stream), true) => Left::Receipt(comm.on(stream).recv(into, from, tag)?),
            (Some(stream), false) => Left::StreamRequest(comm.on(stream).irecv(into, from, tag)?),
        };
        Ok(Pending { rank, order: end.order, left })
    }
}

impl Pending<'_> {
    /// Makes whatever ordered the call wait for it, which blocks the thread only if that was the thread.
    pub fn wait(self) -> Result<()> {
        match self.left {
            Left::Request(request) => request.wait().map(drop),
            Left::StreamRequest(request) => request.wait().map(drop),
            Left::Status(_) | Left::Receipt(_) => Ok(()),
        }
    }

    /// Sees the transfer through and drains its stream. Only a blocking send has no status.
    pub fn finish(self) -> Result<Option<Status>> {
        let status = match self.left {
            Left::Status(status) => Ok(status),
            Left::Request(request) => request.wait().map(Some),
            Left::StreamRequest(request) => request.wait().and_then(Receipt::synchronize).map(Some),
            Left::Receipt(receipt) => receipt.synchronize().map(Some),
        };
        let drained = self.rank.drain(self.order);
        status.and_then(|status| drained.map(|()| status))
    }
}
