//! One piece of the library's work on a CUDA stream or in a graph, which is queued step by step.

use super::capture::Capture;
use super::device::RawStream;
use super::gpu::{Gpu, Waits};
use super::graveyard;
use super::queue::{Memops, Queue};
use super::rounds::Stamp;
use crate::error::{Error, Result};
use crate::idle::poll_until;
use crate::stream::lane::Point;

pub(crate) struct Script<'a> {
    pub gpu: &'a Gpu,
    pub stream: RawStream,
    pub memops: Memops,
    /// What has yet to be stored in the stream's clock. A graph has none.
    pub stamp: Stamp,
    has_unwatched_wait: bool,
}

impl<'a> Script<'a> {
    /// Queues what `body` does, and returns where that is over. `before` gets the point at which it starts.
    pub fn submit(
        gpu: &'a Gpu,
        queue: &Queue,
        before: impl FnOnce(&Point),
        body: impl FnOnce(&mut Self) -> Result<()>,
    ) -> (Point, Result<()>) {
        let (clock, mut turn) = (queue.lane.clock_address(), queue.lane.turn());
        let clock = match clock {
            Ok(clock) => clock,
            Err(error) => return (queue.lane.at(queue.lane.issued()), Err(error)),
        };
        before(&queue.lane.next());
        let _queueing = graveyard::disturb();
        let reached = turn.issue();
        let stamp = Stamp { clock, reached, finished: reached + 1 };
        let mut script =
            Self { gpu, stream: queue.stream, memops: Memops::default(), stamp, has_unwatched_wait: false };
        if gpu.is_traced {
            script.mark();
        }
        let queued = body(&mut script);
        if script.has_unwatched_wait {
            *turn.unwatched_until = reached + 1;
        }
        // Even after an error, or whatever waits for the stream would hang.
        if script.stamp.finished != 0 {
            script.memops.write(clock, script.stamp.finished);
        }
        (queue.lane.at(reached + 1), script.flush().and(queued))
    }

    /// Fails if this rank's waits cannot be part of a graph.
    pub fn check_capture(gpu: &Gpu) -> Result<()> {
        match gpu.waits {
            Waits::OnTheHost => Err(Error::invalid(
                "ranks that are threads need four hardware queues each to be in a graph: raise CUDA_DEVICE_MAX_CONNECTIONS",
            )),
            _ => Ok(()),
        }
    }

    /// Adds what `body` does to a graph.
    pub fn capture(
        gpu: &'a Gpu,
        capture: &Capture,
        body: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let (memops, stamp) = (Memops::for_graph(), Stamp::default());
        let mut script = Self { gpu, stream: capture.stream, memops, stamp, has_unwatched_wait: false };
        let queued = body(&mut script);
        script.flush().and(queued)
    }

    pub fn is_captured(&self) -> bool {
        self.stamp.clock == 0
    }

    /// Must come before anything else is queued on the stream.
    pub fn flush(&mut self) -> Result<()> {
        self.memops.flush(self.stream)
    }

    /// Tells the host and other streams, once, that the stream has got here.
    fn mark(&mut self) {
        if self.stamp.reached != 0 {
            self.memops.write(self.stamp.clock, std::mem::take(&mut self.stamp.reached));
        }
    }

    /// Makes the stream, or this thread in its place, wait until a word of host memory is at least `value`.
    pub fn wait(&mut self, address: u64, value: u64, is_over: impl Fn() -> bool) -> Result<()> {
        self.mark();
        self.has_unwatched_wait = true;
        if self.gpu.waits != Waits::OnTheHost {
            self.memops.wait(address, value);
            return Ok(());
        }
        self.flush().map(|()| poll_until(is_over))
    }

    pub fn follow(&mut self, point: &Point) -> Result<()> {
        if point.is_reached() {
            Ok(())
        } else {
            self.wait(point.lane.clock_address()?, point.value, || point.is_reached())
        }
    }

    /// Launches a kernel that keeps the clock. Nothing follows it if it `is_last`.
    pub fn launch(
        &mut self,
        is_last: bool,
        launch: impl FnOnce(RawStream, Stamp) -> Result<()>,
    ) -> Result<()> {
        self.flush()?;
        let finished = if is_last { self.stamp.finished } else { 0 };
        launch(self.stream, Stamp { finished, ..self.stamp })?;
        self.stamp.finished -= finished;
        Ok(())
    }
}
