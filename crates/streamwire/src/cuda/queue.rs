//! CUDA streams as lanes, and the stream memory operations that need no SM.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use cudarc::driver::{CudaStream, sys};
use parking_lot::Mutex;

use super::capture::Capture;
use super::device::{Device, RawStream};
use super::graveyard;
use crate::error::{Attempt, Result};
use crate::scratch::{Scratch, spare};
use crate::stream::lane::{Lane, Name, Point};

/// By the driver's stream id, which unlike a handle is never used twice.
static LANES: Mutex<BTreeMap<u64, Arc<Lane>>> = Mutex::new(BTreeMap::new());

static IN_A_GRAPH: AtomicBool = AtomicBool::new(false);

/// Whether some graph has a wait whose failure no kernel would notice. It may be ahead in any stream.
pub(crate) fn any_wait_in_a_graph() -> bool {
    IN_A_GRAPH.load(Ordering::Relaxed)
}

/// Whether none of the library's work is on any CUDA stream.
pub(crate) fn all_idle() -> bool {
    LANES.lock().values().all(|lane| lane.is_idle())
}

/// A CUDA stream and its lane. Whoever makes one keeps the stream alive and its context current.
#[derive(Clone)]
pub(crate) struct Queue {
    pub lane: Arc<Lane>,
    pub stream: RawStream,
}

impl Queue {
    /// Makes the stream's context current.
    pub fn of(stream: &CudaStream) -> Result<Self> {
        Self::or_capture(stream)?.map_err(|_| Capture::refusal())
    }

    /// Like [`Self::of`], for a call that can be part of a graph.
    pub fn or_capture(stream: &CudaStream) -> Result<Result<Self, Capture>> {
        stream.context().bind_to_thread().to("use the stream's GPU")?;
        let stream = RawStream(stream.cu_stream());
        match Capture::of(stream)? {
            Some(capture) => Ok(Err(capture)),
            None => Self::of_raw(stream).map(Ok),
        }
    }

    pub fn of_raw(stream: RawStream) -> Result<Self> {
        let mut id = 0;
        // SAFETY: the stream is alive, and the pointer is to a local.
        unsafe { sys::cuStreamGetId(stream.0, &mut id) }.to("identify the stream")?;
        let mut lanes = LANES.lock();
        if !lanes.contains_key(&id) {
            // Streams end without notice. A lane that says nothing is as good as a new one.
            lanes.retain(|_, lane| {
                Arc::strong_count(lane) > 1 || !lane.is_idle() || lane.next().failure().is_some()
            });
        }
        Ok(Self { lane: Arc::clone(lanes.entry(id).or_insert_with(|| Lane::new(Name::Cuda(id)))), stream })
    }

    pub fn context(&self) -> Result<sys::CUcontext> {
        let mut context = null_mut();
        // SAFETY: the stream is alive, and the pointer is to a local.
        unsafe { sys::cuStreamGetCtx(self.stream.0, &mut context) }.to("query the stream")?;
        Ok(context)
    }

    pub fn is_legacy(&self) -> bool {
        self.stream.0 as usize <= 1
    }

    /// Whether the handle means another stream in each thread.
    pub fn is_per_thread(&self) -> bool {
        self.stream.0 as usize == 2
    }

    /// The point that the stream reaches when everything queued so far is done.
    pub fn mark(&self) -> Result<Point> {
        self.wait_and_mark(None)
    }

    /// Makes the stream wait for a point, which must have been [published](Self::mark).
    pub fn follow(&self, point: &Point) -> Result<()> {
        self.wait_and_mark(Some(point)).map(drop)
    }

    fn wait_and_mark(&self, point: Option<&Point>) -> Result<Point> {
        let clock = self.lane.clock_address()?;
        let awaited =
            point.map(|point| point.lane.clock_address().map(|address| (point, address))).transpose()?;
        let mut turn = self.lane.turn();
        let _queueing = graveyard::disturb();
        let reached = turn.issue();
        let mut memops = Memops::default();
        if let Some((point, address)) = awaited {
            point.lead(self.lane.at(reached));
            *turn.unwatched_until = reached + 1;
            memops.write(clock, reached);
            memops.wait(address, point.value);
        }
        memops.write(clock, reached + 1);
        memops.flush(self.stream)?;
        Ok(self.lane.at(reached + 1))
    }
}

/// Waits and writes that go to the driver in one call.
pub(crate) struct Memops {
    list: Scratch<sys::CUstreamBatchMemOpParams>,
    waits: bool,
    in_graph: bool,
}

spare!(MEMOPS: sys::CUstreamBatchMemOpParams);

impl Default for Memops {
    fn default() -> Self {
        Self { list: Scratch::borrow(&MEMOPS), waits: false, in_graph: false }
    }
}

impl Memops {
    /// The driver takes fewer than 256 at a time.
    const BATCH: usize = 255;

    /// For a stream that is being captured.
    pub fn for_graph() -> Self {
        Self { in_graph: true, ..Self::default() }
    }

    /// Waits until the word, as a signed number, is at least `value`.
    pub fn wait(&mut self, address: u64, value: u64) {
        self.waits = true;
        self.push(sys::CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WAIT_VALUE_64, address, value);
    }

    /// Writes the word, after everything before it in the stream is visible.
    pub fn write(&mut self, address: u64, value: u64) {
        self.push(sys::CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_64, address, value);
    }

    /// Like [`Self::write`], for the low half of the word.
    pub fn write_half(&mut self, address: u64, value: u32) {
        self.push(sys::CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_32, address, value.into());
    }

    fn push(&mut self, operation: sys::CUstreamBatchMemOpType, address: u64, value: u64) {
        // A wait has the layout of a write, and zero flags mean "at least" and "with a fence".
        let mut memop = sys::CUstreamBatchMemOpParams { pad: [0; 6] };
        memop.writeValue.operation = operation;
        memop.writeValue.address = address;
        memop.writeValue.__bindgen_anon_1.value64 = value;
        self.list.push(memop);
    }

    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// No kernel sees whether a wait has ended in failure, so those behind it are told that there was one.
    fn leave_mark(&mut self) {
        /// The mark of every wait in a graph is 1. Kernels know that.
        static WAITS: AtomicU64 = AtomicU64::new(2);
        if self.in_graph {
            IN_A_GRAPH.store(true, Ordering::Relaxed);
        }
        if let Some(word) = Device::current().and_then(Device::unwatched) {
            self.write(word, if self.in_graph { 1 } else { WAITS.fetch_add(1, Ordering::Relaxed) });
        }
    }

    pub fn flush(&mut self, stream: RawStream) -> Result<()> {
        if std::mem::take(&mut self.waits) {
            self.leave_mark();
        }
        let queued = self.list.chunks_mut(Self::BATCH).try_for_each(|batch| {
            // SAFETY: every address is of a pinned word that outlives the stream's use of it.
            unsafe { sys::cuStreamBatchMemOp_v2(stream.0, batch.len() as u32, batch.as_mut_ptr(), 0) }
                .to("queue stream memory operations")
        });
        self.list.clear();
        queued
    }
}
