//! What the calls of a communicator, and of its requests and channels, have in common.

use std::borrow::Cow;
use std::sync::Arc;

use parking_lot::Mutex;
use streamwire::cudarc::driver::CudaStream;
use streamwire::{Buffer, Comm, Memory};

use crate::argument::Timeout;
use crate::error::{Result, invalid};
use crate::keep::Keep;
use crate::stream::Order;

/// How many wrappers of CUDA streams, and how many scratch arrays, are kept.
const KEPT: usize = 16;

/// This process's part in a job.
pub struct Job {
    /// The job's own communicator.
    pub comm: Comm,
    streams: Mutex<Vec<Arc<CudaStream>>>,
    /// Each with the stream that used it last, on which it is free at once. The oldest is first.
    scratch: Mutex<Vec<(Order, Buffer<u8>)>>,
}

/// One communicator.
#[derive(Clone)]
pub struct Rank {
    pub comm: Comm,
    pub job: Arc<Job>,
}

impl Rank {
    /// The communicator for one call.
    pub fn begin(&self, timeout: Option<Timeout>) -> Cow<'_, Comm> {
        timeout.map_or(Cow::Borrowed(&self.comm), |Timeout(limit)| Cow::Owned(self.comm.with_timeout(limit)))
    }
}

impl Job {
    pub fn new(comm: Comm) -> Arc<Self> {
        Arc::new(Self { comm, streams: Mutex::default(), scratch: Mutex::default() })
    }

    /// Lets go of large arrays whose transfers are over, so that the program can use their memory again.
    pub fn tidy(&self) {
        if Keep::any_large() {
            self.comm.tidy();
        }
    }

    /// A wrapper holds only the handle and the context, so it suits any stream that has had that handle.
    pub fn stream(&self, handle: usize) -> Result<Arc<CudaStream>> {
        // Both mean the legacy default stream.
        let handle = if handle == 1 { 0 } else { handle };
        let mut streams = self.streams.lock();
        if let Some(known) = streams.iter().find(|known| known.cu_stream() as usize == handle) {
            return Ok(Arc::clone(known));
        }
        let context = self
            .comm
            .device()
            .ok_or_else(|| invalid("the array or stream is on a GPU, and this rank uses none"))?;
        // SAFETY: a program keeps the streams that it names alive for their transfers, which check their context.
        let stream = unsafe { context.wrap_borrowed_stream(handle as _) };
        streams.truncate(KEPT - 1);
        streams.insert(0, Arc::clone(&stream));
        Ok(stream)
    }

    /// Memory that the program orders, and whose zeroing is over.
    pub fn allocate(&self, nbytes: usize, memory: Memory) -> Result<Buffer<u8>> {
        let buffer = self.comm.alloc::<u8>(nbytes.max(1), memory)?;
        buffer.slice(..1)?.to_vec()?;
        // SAFETY: nothing else refers to it.
        Ok(unsafe { buffer.alias() })
    }

    /// At least `nbytes`, for a packed array that is used in `order`.
    pub fn take_scratch(&self, nbytes: usize, memory: Memory, order: &Order) -> Result<Buffer<u8>> {
        let mut spare = self.scratch.lock();
        let suits = |(last, buffer): &(Order, Buffer<u8>)| {
            last.is(order)
                && buffer.memory() == memory
                && (nbytes..=4 * nbytes.max(1024)).contains(&buffer.len())
        };
        if let Some(index) = spare.iter().rposition(suits) {
            return Ok(spare.remove(index).1);
        }
        drop(spare);
        let len = nbytes.next_power_of_two().min(nbytes.next_multiple_of(1 << 20));
        Ok(self.comm.alloc(len, memory)?)
    }

    /// Its last use has been queued in `order`.
    pub fn give_scratch(&self, order: &Order, buffer: Buffer<u8>) {
        let mut spare = self.scratch.lock();
        spare.push((order.clone(), buffer));
        let oldest = (spare.len() > KEPT).then(|| spare.remove(0));
        drop((spare, oldest));
    }

    pub fn free_scratch(&self) {
        drop(std::mem::take(&mut *self.scratch.lock()));
    }
}
