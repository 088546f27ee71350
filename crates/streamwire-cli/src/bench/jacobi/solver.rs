//! The solver: a halo exchange and a sweep in each iteration, both queued on one stream.

use streamwire::{Border, Buffer, Comm, Halo, List, Memory, Path, Persistent, Receipt, Stream};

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

/// The messages as halo plans. Iterations take turns with two plans and two arrays to receive into, so that a receive
/// starts an iteration ahead and its sender can write straight to it.
struct Plans {
    /// This iteration's first.
    halos: [Halo; 2],
    other_incoming: Buffer<f64>,
}

pub struct Solver<'a, B> {
    comm: &'a Comm,
    backend: &'a B,
    block: Block,
    arrays: Arrays,
    sends: Vec<Message>,
    recvs: Vec<Message>,
    plans: Option<Plans>,
    /// Of the last exchange that was queued.
    receipts: Option<List<Receipt>>,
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
        Ok(Self { comm, backend, block, arrays, sends, recvs, plans: None, receipts: None })
    }

    /// Sets the messages up once, for all steps from now on.
    pub fn plan(&mut self) -> Result<()> {
        let other_incoming = self.comm.alloc(self.arrays.incoming.len(), B::MEMORY)?;
        let plan = |incoming: &Buffer<f64>| {
            let border = |((data, peer, face), range): (&Message, _)| {
                Ok(Border::new(*peer).send(data, *face).recv(&incoming.slice(range)?, face ^ 1))
            };
            let borders = self.sends.iter().zip(self.block.faces()).map(border);
            self.comm.halo_of(borders.collect::<streamwire::Result<Vec<_>>>()?)
        };
        self.plans =
            Some(Plans { halos: [plan(&self.arrays.incoming)?, plan(&other_incoming)?], other_incoming });
        Ok(())
    }

    /// Sets each cell from its global position, in both arrays, since a graph may begin with either.
    pub fn load(&self, value: impl Fn([usize; 3]) -> f64) -> Result<()> {
        let values = |block: Block| block.cells().map(&value).collect::<Vec<_>>();
        let field = values(self.block);
        self.arrays.field.copy_from(&field)?;
        self.arrays.next.copy_from(&field)?;
        for (face, (buffer, ..)) in self.sends.iter().enumerate() {
            buffer.copy_from(&values(self.block.layer(face)))?;
        }
        Ok(())
    }

    /// Queues some iterations, and returns without waiting for the stream or for any peer.
    pub fn steps(&mut self, count: u32) -> Result<()> {
        let on = self.comm.on(self.backend.stream());
        for step in 0..count {
            if let Some(Plans { halos: [now, next], .. }) = &self.plans {
                let (late, early) =
                    (now.recvs().filter(|_| step == 0), next.recvs().filter(|_| step + 1 < count));
                on.start_all(now.sends().chain(late).chain(early))?;
                on.wait_all(now)?;
            } else {
                self.receipts = Some(on.exchange(borrow(&self.sends), borrow(&self.recvs))?);
            }
            self.sweep()?;
        }
        Ok(())
    }

    /// One iteration as it is with a library that knows nothing of streams: the host waits twice.
    pub fn step_through_the_host(&mut self) -> Result<()> {
        self.backend.synchronize()?;
        self.comm.exchange(borrow(&self.sends), borrow(&self.recvs))?;
        self.sweep()
    }

    fn sweep(&mut self) -> Result<()> {
        self.backend.sweep(&self.block, &self.arrays)?;
        std::mem::swap(&mut self.arrays.field, &mut self.arrays.next);
        if let Some(Plans { halos, other_incoming }) = &mut self.plans {
            halos.reverse();
            std::mem::swap(&mut self.arrays.incoming, other_incoming);
        }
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

    /// Each halo's sender, bytes and path in the last step. The host exchanges them once more, which changes no result.
    pub fn trace_halos(&self, through_the_host: bool) -> Result<Vec<(usize, usize, Path)>> {
        let statuses: Vec<_> = match &self.plans {
            _ if through_the_host => {
                self.comm.exchange(borrow(&self.sends), borrow(&self.recvs)).map(|all| all.to_vec())
            }
            Some(Plans { halos: [_, last], .. }) => last.recvs().map(Persistent::status).collect(),
            None => self.receipts.as_deref().unwrap_or_default().iter().map(Receipt::status).collect(),
        }?;
        Ok(statuses.iter().filter_map(|status| Some((status.source?, status.nbytes, status.path))).collect())
    }
}

fn borrow(messages: &[Message]) -> impl Iterator<Item = (&Buffer<f64>, Option<usize>, u32)> {
    messages.iter().map(|(buffer, peer, tag)| (buffer, *peer, *tag))
}
