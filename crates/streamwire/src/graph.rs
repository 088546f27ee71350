//! CUDA graphs whose launches the library knows of.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::{CudaStream, result, sys};

use crate::buffer::uses::{Dependencies, User};
use crate::cuda::capture::{Contents, Recording};
use crate::cuda::device::{Device, RawStream};
use crate::cuda::graveyard;
use crate::cuda::queue::{Memops, Queue};
use crate::error::{Attempt, Error, Result};

/// Work that has been captured from a CUDA stream, to be replayed any number of times.
///
/// It keeps the buffers, requests and host tasks that it uses alive, and each launch is ordered with their other
/// uses like any call on a stream.
///
/// ```no_run
/// # use streamwire::{Graph, Memory};
/// let comm = streamwire::init()?;
/// let stream = comm.device().expect("a GPU").new_stream()?;
/// let (mine, theirs) = (comm.alloc::<f32>(64, Memory::Device)?, comm.alloc::<f32>(64, Memory::Device)?);
/// let peer = comm.rank() ^ 1;
/// let (send, recv) = (comm.send_init(&mine, peer, 0)?, comm.recv_init(&theirs, peer, 0)?);
///
/// let graph = Graph::capture(&stream, || {
///     comm.on(&stream).start_all([&recv, &send])?;
///     comm.on(&stream).wait_all([&recv, &send])
/// })?;
/// for _ in 0..1000 {
///     graph.launch(&stream)?;
/// }
/// # Ok::<(), streamwire::Error>(())
/// ```
pub struct Graph {
    executable: Executable,
    device: &'static Device,
    contents: Contents,
}

#[derive(Clone, Copy)]
struct Executable(sys::CUgraphExec);

// SAFETY: the driver's handles may be used from any thread, though one graph by only one at a time. `Graph` is not
// `Sync`, and nothing else uses the handle until it is dropped.
unsafe impl Send for Executable {}

/// Ends a capture, even in a panic.
struct Capturing {
    stream: RawStream,
    recording: Option<Arc<Recording>>,
}

impl Capturing {
    fn finish(&mut self) -> Result<(Executable, Contents)> {
        let recording = self.recording.take();
        let mut contents =
            recording.as_ref().map(|one| std::mem::take(&mut *one.contents.lock())).unwrap_or_default();
        let whole = contents.started.drain(..).map(|request| request.end_capture()).fold(Ok(()), Result::and);
        let (mut executable, stream) =
            (null_mut(), std::mem::replace(&mut self.stream, RawStream(null_mut())));
        // SAFETY: the stream is alive, and the graph is used only here.
        unsafe {
            let graph = result::stream::end_capture(stream.0).to("end the capture")?;
            let made = whole.and_then(|()| {
                sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).to("instantiate the graph")
            });
            result::graph::destroy(graph).to("destroy a graph").and(made)?;
        }
        Ok((Executable(executable), contents))
    }
}

impl Drop for Capturing {
    fn drop(&mut self) {
        if let Some(Ok((executable, _))) = (!self.stream.0.is_null()).then(|| self.finish()) {
            // SAFETY: it has never been launched.
            let _ = unsafe { result::graph::exec_destroy(executable.0) };
        }
    }
}

impl Graph {
    /// Captures what `body` queues on `stream`, and on the streams that [wait](crate::StreamExt::wait_for) for it.
    /// None of that runs now. A request that `body` starts must also be waited for in it.
    pub fn capture<E: From<Error>>(
        stream: &Arc<CudaStream>,
        body: impl FnOnce() -> Result<(), E>,
    ) -> Result<Self, E> {
        let device = Device::open(stream.context().ordinal())?;
        // It cannot announce the end of earlier work while it is being captured.
        let queue = Queue::of(stream)?;
        queue.mark()?;
        stream
            .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)
            .to("begin a capture")?;
        let mut capturing = Capturing { stream: queue.stream, recording: None };
        capturing.recording = Some(Recording::begin(queue.stream)?);
        body()?;
        let (executable, contents) = capturing.finish()?;
        Ok(Self { executable, device, contents })
    }

    /// Queues one replay on `stream`.
    ///
    /// It fails if one of the graph's requests is active or has failed, or if a guard holds one of its buffers.
    pub fn launch(&self, stream: &Arc<CudaStream>) -> Result<()> {
        static LAUNCHES: AtomicU64 = AtomicU64::new(0);
        let Contents { uses, holds, tasks, tenancies, .. } = &self.contents;
        let (user, lane) = (User::Launch(LAUNCHES.fetch_add(1, Ordering::Relaxed)), Queue::of(stream)?.lane);
        holds.iter().try_for_each(|hold| hold.check())?;
        let _admitted = tenancies.iter().map(|tenancy| tenancy.admit()).collect::<Result<Vec<_>>>()?;
        let mut after = Dependencies::new();
        let leases =
            uses.iter().map(|(extent, writes)| extent.view().lease(*writes, user, Some(&lane), &mut after));
        let leases = leases.collect::<Result<Vec<_>>>()?;
        // Taking the leases may have made another stream's context current.
        let queue = Queue::of(stream)?;
        after.iter().try_for_each(|point| queue.follow(point))?;

        let (clock, mut memops, mut turn) = (lane.clock_address()?, Memops::default(), lane.turn());
        let _queueing = graveyard::disturb();
        let start = lane.at(turn.issue());
        let end = lane.at(start.value + 1);
        holds.iter().for_each(|hold| hold.launched(&start));
        tasks.iter().for_each(|task| task.launched(&start));
        tenancies.iter().for_each(|tenancy| tenancy.launched(&start));
        let launch = |memops: &mut Memops| {
            if let Some(failure) = start.failure() {
                return Err(failure.report());
            }
            memops.write(clock, start.value);
            memops.flush(queue.stream)?;
            // SAFETY: all that the library's nodes use is kept until the point that is written next.
            unsafe { result::graph::launch(self.executable.0, queue.stream.0) }.to("launch the graph")
        };
        let launched = launch(&mut memops);
        // Even after an error, or whatever waits for this lane would hang.
        memops.write(clock, end.value);
        leases.into_iter().for_each(|mut lease| lease.settle(end.clone(), None));
        launched.and(memops.flush(queue.stream))
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // Requests outlast the launches by themselves. The rest waits until no launch is running.
        self.contents.holds.clear();
        let (executable, contents) = (self.executable, std::mem::take(&mut self.contents));
        graveyard::bury(self.device, move || {
            let (executable, _contents) = (executable, contents);
            // SAFETY: nothing else has the handle.
            let _ = unsafe { result::graph::exec_destroy(executable.0) };
        });
        graveyard::reap();
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Graph").finish_non_exhaustive()
    }
}
