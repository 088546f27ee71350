//! The solver: a halo exchange and a sweep in each iteration, both queued on one stream.

use streamwire::{Buffer, Comm, Memory, Path, Stream};

use super::grid::{Block, FACES};
use crate::Result;

/// A stream, and the stencil that runs on it.
pub trait Backend {
    const MEMORY: Memory;

    fn stream(&self) -> Stream<'_>;

    /// Queues the work that computes `next` and `outgoing` from `field` and `incoming`.
    fn sweep(&self, block: &Block, arrays: &Arrays) -> Result<()>;

    fn synchronize(&self) -> Result<()>;
}

pub struct Arrays {
    pub field: Buffer<f64>,
    pub next: Buffer<f64>,
    /// The cells just outside each face, laid out by [`Block::faces`]. At the edge of the domain they stay zero.
    pub incoming: Buffer<f64>,
    /// The cells just inside each face.
    pub outgoing: Buffer<f64>,
}

/// A face's part of a buffer, the rank beyond it, and a tag. `None` is the null peer, with which nothing moves.
type Message = (Buffer<f64>, Option<usize>, u32);

pub struct Solver<'a, B> {
    comm: &'a Comm,
    backend: &'a B,
    block: Block,
    arrays: Arrays,
    sends: Vec<Message>,
    recvs: Vec<Message>,
}

impl<'a, B: Backend> Solver<'a, B> {
    /// A solver whose field is zero.
    pub fn new(comm: &'a Comm, backend: &'a B, block: Block) -> Result<Self> {
        let (faces, zeros) = (block.faces(), |len| comm.alloc(len, B::MEMORY));
        let arrays = Arrays {
            field: zeros(block.len())?,
            next: zeros(block.len())?,
            incoming: zeros(faces[FACES - 1].end)?,
            outgoing: zeros(faces[FACES - 1].end)?,
        };
        let (mut sends, mut recvs) = (Vec::new(), Vec::new());
        for ((range, peer), face) in faces.into_iter().zip(block.neighbours).zip(0..) {
            // The tag is the sender's face, which is opposite the receiver's.
            sends.push((arrays.outgoing.slice(range.clone())?, peer, face));
            recvs.push((arrays.incoming.slice(range)?, peer, face ^ 1));
        }
        Ok(Self { comm, backend, block, arrays, sends, recvs })
    }

    /// Sets each cell from its global position.
    pub fn load(&self, value: impl Fn([usize; 3]) -> f64) -> Result<()> {
        let values = |block: Block| block.cells().map(&value).collect::<Vec<_>>();
        self.arrays.field.copy_from(&values(self.block))?;
        for (face, (buffer, ..)) in self.sends.iter().enumerate() {
            buffer.copy_from(&values(self.block.layer(face)))?;
        }
        Ok(())
    }

    /// Queues one iteration, and returns without waiting for the stream or for any peer.
    pub fn step(&mut self) -> Result<()> {
        self.comm.on(self.backend.stream()).exchange(borrow(&self.sends), borrow(&self.recvs))?;
        self.sweep()
    }

    /// The same iteration for a library that knows nothing of streams: the host waits twice.
    pub fn step_through_the_host(&mut self) -> Result<()> {
        self.backend.synchronize()?;
        self.comm.exchange(borrow(&self.sends), borrow(&self.recvs))?;
        self.sweep()
    }

    fn sweep(&mut self) -> Result<()> {
        self.backend.sweep(&self.block, &self.arrays)?;
        std::mem::swap(&mut self.arrays.field, &mut self.arrays.next);
        Ok(())
    }

    /// Waits for what is queued, and reports any transfer in it that failed.
    pub fn finish(&self) -> Result<()> {
        self.backend.synchronize()?;
        Ok(self.comm.check()?)
    }

    pub fn field(&self) -> Result<Vec<f64>> {
        Ok(self.arrays.field.to_vec()?)
    }

    /// Exchanges the halos once more, which changes no result, and gives each one's sender, bytes and path.
    pub fn trace_halos(&self, through_the_host: bool) -> Result<Vec<(usize, usize, Path)>> {
        let (sends, recvs) = (borrow(&self.sends), borrow(&self.recvs));
        let statuses = if through_the_host {
            self.comm.exchange(sends, recvs)?.to_vec()
        } else {
            let receipts = self.comm.on(self.backend.stream()).exchange(sends, recvs)?;
            receipts.iter().map(|receipt| receipt.status()).collect::<streamwire::Result<_>>()?
        };
        self.finish()?;
        Ok(statuses.iter().filter_map(|status| Some((status.source?, status.nbytes, status.path))).collect())
    }
}

fn borrow(messages: &[Message]) -> impl Iterator<Item = (&Buffer<f64>, Option<usize>, u32)> {
    messages.iter().map(|(buffer, peer, tag)| (buffer, *peer, *tag))
}
