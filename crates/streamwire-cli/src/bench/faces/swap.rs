//! Two ranks swap the faces at which their arrays meet.

use streamwire::{Border, Buffer, Field, Graph, Halo, Layout, Path, Stencil, Stream};

use super::Faces;
use super::packer::{Face, Packer};
use crate::Result;
use crate::bench::pairs::{Batch, DATA, Pair, Trial};
use crate::bench::pattern::Pattern;
use crate::bench::{Calls, memory, synchronize};

const WORD: usize = 8;

pub struct Swap<'a> {
    pair: Pair<'a>,
    packer: &'a Packer,
    array: &'a Buffer<u8>,
    /// Each pair is for what is sent and what is received.
    faces: [Face; 2],
    /// Selections of the array, or else where its faces are packed.
    messages: [Buffer<u8>; 2],
    packs: bool,
    halo: Option<Halo>,
    graph: Option<Graph>,
    rounds: u32,
    /// What the array was last filled with.
    own: Pattern,
}

impl<'a> Swap<'a> {
    /// `array` is a cube with a halo of one word.
    pub fn new(
        options: &Faces,
        pair: Pair<'a>,
        packer: &'a Packer,
        array: &'a Buffer<u8>,
        (axis, packs): (usize, bool),
    ) -> Result<Self> {
        let (Pair { comm, peer, leads }, side) = (pair, options.size as usize);
        let mut strides = vec![(side + 2).pow(2), side + 2, 1];
        let (corner, across) = (strides.iter().sum::<usize>(), strides.remove(axis));
        let faces = if leads { [side, side + 1] } else { [1, 0] }.map(|layer| Face {
            first: corner - across + layer * across,
            strides: [strides[0], strides[1]],
            side,
        });
        let [data, into] = faces.map(|Face { first, strides, side }| match packs {
            true => comm.alloc(side * side * WORD, array.memory()),
            false => {
                array.select(&Layout::strided::<u64>(first, &[side; 2], &strides.map(|one| one as isize))?)
            }
        });
        let (data, into) = (data?, into?);
        if let Stream::Cuda(stream) = packer.stream() {
            // The packer's kernels declare nothing, so this puts them behind the clearing of new memory.
            [array, &data, &into].iter().try_for_each(|buffer| buffer.write_on(stream).map(drop))?;
        }
        let halo = match options.calls {
            Calls::Exchange => None,
            Calls::Persistent if packs => {
                Some(comm.halo_of([Border::new(peer).send(&data, DATA).recv(&into, DATA)])?)
            }
            Calls::Persistent => {
                let grid = comm.grid(&[0, 1, 2].map(|other| if other == axis { 2 } else { 1 }), false)?;
                let field = Field::new(array, &[side + 2, side + 2, side + 2, WORD])?;
                Some(comm.halo(&[field], &grid, 1, Stencil::Faces)?)
            }
        };
        let (messages, rounds, own) = ([data, into], options.rounds, Pattern::new(0, 0));
        let mut swap = Self { pair, packer, array, faces, messages, packs, halo, graph: None, rounds, own };
        if let (Stream::Cuda(stream), true) = (packer.stream(), options.graph) {
            swap.graph = Some(Graph::capture(stream, || swap.queue().map(drop))?);
        }
        Ok(swap)
    }

    /// Queues a batch. Without a plan, it returns the path of the last message.
    fn queue(&self) -> Result<Path> {
        let (Self { packer, array, faces, messages: [data, into], .. }, peer) = (self, self.pair.peer);
        let (on, mut last) = (self.pair.comm.on(packer.stream()), None);
        for _ in 0..self.rounds {
            // SAFETY: the face is within the array, and fills the message. Each batch is synchronised, on this stream.
            self.packs.then(|| unsafe { packer.copy(faces[0], array, data, false) }).transpose()?;
            match &self.halo {
                Some(halo) => on.start_all(halo).and_then(|()| on.wait_all(halo))?,
                None => last = Some(on.exchange([(data, peer, DATA)], [(into, peer, DATA)])?),
            }
            // SAFETY: as above.
            self.packs.then(|| unsafe { packer.copy(faces[1], into, array, true) }).transpose()?;
        }
        last.map_or(Ok(Path::Null), |receipts| Ok(receipts[0].status()?.path))
    }
}

impl Trial for Swap<'_> {
    fn fill(&mut self, pattern: Pattern) -> Result<()> {
        self.own = pattern;
        memory::fill(self.array, pattern)
    }

    fn batch(&mut self) -> Result<Batch> {
        let path = match (&self.graph, self.packer.stream()) {
            (Some(graph), Stream::Cuda(stream)) => graph.launch(stream).map(|()| Path::Replayed)?,
            _ => self.queue()?,
        };
        synchronize(self.packer.stream())?;
        let planned = self.halo.iter().flat_map(Halo::recvs).next().map(|request| request.status());
        Ok(Batch { queued: None, path: planned.transpose()?.map_or(path, |status| status.path) })
    }

    /// The halo has the peer's face, and nothing else has changed.
    fn check(&self, pattern: Pattern, _: u32) -> Result<()> {
        let [sent, halo] = self.faces;
        // The peer's face is as far from its own end of the array as this rank's is from the other.
        let (across, mut cells) = (halo.first.abs_diff(sent.first) * halo.side, halo.cells().peekable());
        memory::scan(self.array, |first, bytes| {
            let words = bytes.as_chunks_mut().0;
            let end = first + words.len();
            while let Some(cell) = cells.next_if(|&cell| cell < end) {
                let theirs = if self.pair.leads { cell - across } else { cell + across };
                if std::mem::replace(&mut words[cell - first], self.own.word(cell)) != pattern.word(theirs) {
                    return Err(format!(
                        "wrong data: word {cell} of the array is not the peer's word {theirs}"
                    )
                    .into());
                }
            }
            self.own.check_from(first, bytes, 0)
        })
    }
}
