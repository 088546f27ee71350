//! How the descriptors of a [span](super::span) get to a peer: it asks over the socket, and the exporter's socket
//! thread answers without a CUDA call.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use super::span::{Chunk, Span};
use crate::error::{Error, ErrorKind, Result};
use crate::idle::poll_until;
use crate::interrupt;
use crate::link::frame::Frame;
use crate::link::peer::Peer;
use crate::link::private::Private;

/// The descriptor and length of each chunk of a span.
type Chunks = [(Arc<Private>, u64)];
pub(crate) type Descriptors = Arc<Chunks>;

#[derive(Default)]
struct Answer {
    request: u64,
    /// `None` for a chunk that came without its descriptor.
    chunks: Vec<Option<(Private, u64)>>,
}

#[derive(Default)]
pub(crate) struct Handover {
    /// By the chunk's id. Spans that overlap share descriptors, of which a process may have few.
    chunks: Mutex<BTreeMap<u64, Weak<Private>>>,
    /// By the export's id.
    offered: Mutex<BTreeMap<u64, Weak<Chunks>>>,
    answer: Mutex<Answer>,
}

impl Handover {
    /// How many descriptors spans may have open: a quarter of the process's limit.
    pub fn allowance() -> usize {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        limit.map_or(usize::MAX, |limit| limit as usize / 4)
    }

    /// Lets peers ask for `span` as export `id`, while the result lives. The context must be current.
    pub fn offer(&self, id: u64, span: &Span) -> Result<Descriptors> {
        let mut chunks = self.chunks.lock();
        chunks.retain(|_, fd| fd.strong_count() > 0);
        let mut share = |chunk: &Chunk| {
            let known = chunks.get(&chunk.id).and_then(Weak::upgrade);
            let fd = known.map_or_else(|| chunk.share().map(Arc::new), Ok)?;
            chunks.insert(chunk.id, Arc::downgrade(&fd));
            Ok((fd, chunk.len))
        };
        let descriptors = span.chunks.iter().map(&mut share).collect::<Result<Descriptors>>()?;
        let mut offered = self.offered.lock();
        offered.retain(|_, span| span.strong_count() > 0);
        offered.insert(id, Arc::downgrade(&descriptors));
        Ok(descriptors)
    }

    /// Answers [`Frame::WantChunks`].
    pub fn send(&self, peer: &Peer, id: u64, request: u64) {
        let descriptors = self.offered.lock().get(&id).and_then(Weak::upgrade);
        let Some((descriptors, socket)) = descriptors.zip(peer.socket()) else {
            return peer.tell(Frame::Chunk { request, len: 0 });
        };
        for (fd, len) in descriptors.iter() {
            socket.send_descriptor(Frame::Chunk { request, len: *len }, Arc::clone(fd));
        }
    }

    /// Takes in [`Frame::Chunk`].
    pub fn receive(&self, request: u64, len: u64, fd: Option<OwnedFd>) {
        let mut answer = self.answer.lock();
        if answer.request == request {
            answer.chunks.push(fd.map(|fd| (fd.into(), len)));
        }
    }

    /// Gets the `count` chunks of export `id` of `peer`. Only one thread may call this at a time.
    pub fn fetch(
        &self,
        peer: &Peer,
        id: u64,
        count: usize,
        deadline: Option<Instant>,
    ) -> Result<Vec<(Private, u64)>> {
        let renew = || {
            let mut answer = self.answer.lock();
            answer.request += 1;
            (answer.request, std::mem::take(&mut answer.chunks))
        };
        peer.tell(Frame::WantChunks { id, request: renew().0 });
        poll_until(|| {
            let chunks = &self.answer.lock().chunks;
            chunks.len() == count
                || chunks.iter().any(Option::is_none)
                || peer.is_gone()
                || interrupt::is_late(deadline)
        });
        let (rank, chunks) = (peer.rank, renew().1.into_iter().collect::<Option<Vec<_>>>());
        match chunks {
            Some(chunks) if chunks.len() == count => Ok(chunks),
            _ if peer.is_gone() => Err(peer.fate.get().loss(rank)),
            Some(_) => Err(Error::new(
                ErrorKind::Timeout,
                format_args!("rank {rank} did not share its buffer in time"),
            )),
            None => Err(Error::new(
                ErrorKind::Aborted,
                format_args!("rank {rank} has withdrawn its buffer, or this process may open no more files"),
            )),
        }
    }
}
