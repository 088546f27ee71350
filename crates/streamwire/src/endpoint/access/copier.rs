//! The thread that copies to and from device memory for the ranks that cannot map it.
//!
//! It is the only one of the library's that queues GPU work, and the driver may hold it up for good: while the program
//! frees memory, loads a module or copies on the legacy default stream, or behind a parked stream. So nothing waits for it without a limit.

use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Instant;

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::exposure::Exposure;
use super::fuse::Fuse;
use super::serve::{LONGEST, Request};
use crate::buffer::storage::Location;
use crate::cuda::capture::Relaxed;
use crate::cuda::device::{Device, RawStream, new_stream};
use crate::cuda::engine;
use crate::cuda::gpu::Gpu;
use crate::cuda::queue::Queue;
use crate::endpoint::Endpoint;
use crate::endpoint::reserve::Reserved;
use crate::error::{Attempt, Error, ErrorKind, Result};
use crate::interrupt;
use crate::link::segment::Segment;
use crate::stream::lane::Point;

/// With the bytes of a put.
type Job = (Request, Vec<u8>);

#[derive(Default)]
pub(super) struct Copier {
    jobs: Mutex<Option<Sender<Job>>>,
    busy_since: Mutex<Option<Instant>>,
}

impl Copier {
    /// Starts the thread, in the call that registers device memory. Later, any copy of the program's to or from pageable
    /// memory could keep it from making a stream or pinning memory. The context must be current.
    pub fn start(&self, endpoint: &Arc<Endpoint>, gpu: &Gpu) -> Result<()> {
        if self.jobs.lock().is_some() {
            return Ok(());
        }
        // Made before the lock is taken, which the thread that ends waits must never find held by a call to the driver.
        let (tools, mut jobs) = (Tools::new(endpoint, gpu.device)?, self.jobs.lock());
        if jobs.is_none() && !endpoint.regions.stopped.load(Ordering::Acquire) {
            let (owner, (sender, receiver)) = (Arc::downgrade(endpoint), mpsc::channel());
            let work = move || work(&owner, &tools, &receiver);
            thread::Builder::new().name("sw-copier".into()).spawn(work).to("start a thread")?;
            *jobs = Some(sender);
        }
        Ok(())
    }

    pub fn submit(&self, request: Request, bytes: Vec<u8>) {
        if let Some(jobs) = &*self.jobs.lock() {
            _ = jobs.send((request, bytes));
        }
    }

    /// Fails the attachments that are waiting for it, if it is stuck.
    pub fn mind_timeout(&self, endpoint: &Endpoint, now: Instant) {
        let busy_since = *self.busy_since.lock();
        let Some(limit) = endpoint
            .config
            .copier_timeout
            .filter(|&limit| busy_since.is_some_and(|since| now - since > limit))
        else {
            return;
        };
        let cause = format!(
            "the region's owner could not copy its GPU memory within copier_timeout ({limit:?}): while a stream waits, its \
             program is freeing memory, loading a module or copying to the host on the default stream, or it has too few CUDA_DEVICE_MAX_CONNECTIONS"
        );
        for exposure in endpoint.regions.exposures() {
            let seats: Vec<_> =
                exposure.books.lock().places.values().map(|place| Arc::clone(&place.seat)).collect();
            for seat in seats.iter().filter(|seat| seat.backlog.load(Ordering::Acquire) > 0) {
                exposure.turn_out(endpoint, seat, &Error::new(ErrorKind::Timeout, &cause));
            }
        }
    }

    pub fn stop(&self) {
        self.jobs.lock().take();
    }
}

impl Endpoint {
    /// Blocks a call on the legacy default stream until that is `over`, if this rank's copier may be needed meanwhile.
    /// A copy to or from pageable memory that waited behind it would keep every other thread from copying.
    pub(super) fn spare_copier(&self, queue: &Queue, over: &Point, fuse: &Fuse, deadline: Option<Instant>) {
        let on_device = |exposure: &Arc<Exposure>| matches!(exposure.bytes.location, Location::Device(_));
        if queue.is_legacy() && self.regions.exposures.lock().values().any(on_device) {
            let may_go_on = || over.is_reached() || fuse.is_released() || interrupt::is_late(deadline);
            self.attend(None, deadline, || may_go_on().then_some(()));
        }
    }
}

fn work(owner: &Weak<Endpoint>, tools: &Tools, jobs: &Receiver<Job>) {
    for (request, bytes) in jobs {
        let Some(endpoint) = owner.upgrade() else { continue };
        let has_failed = || request.seat.has_failed.load(Ordering::Acquire);
        if has_failed() {
            continue;
        }
        *endpoint.regions.copier.busy_since.lock() = Some(Instant::now());
        let copied = if request.len == 0 { Ok(Vec::new()) } else { tools.copy(&request, &bytes) };
        *endpoint.regions.copier.busy_since.lock() = None;
        match copied {
            Ok(brought) if !has_failed() => request.conclude(&endpoint, &brought),
            Ok(_) => {}
            Err(error) => request.exposure.turn_out(&endpoint, &request.seat, &error),
        }
    }
}

struct Tools {
    device: &'static Device,
    stream: RawStream,
    /// Pinned, and as long as any request.
    row: Reserved<Segment>,
}

impl Tools {
    /// The context must be current.
    fn new(endpoint: &Endpoint, device: &'static Device) -> Result<Self> {
        let (row, _relaxed) = (endpoint.reserve_host(LONGEST)?, Relaxed::new());
        row.memory.pin()?;
        let spare = device.spare_streams.lock().pop();
        Ok(Self { device, stream: spare.map_or_else(new_stream, Ok)?, row })
    }

    /// Returns the bytes of a get.
    fn copy(&self, request: &Request, bytes: &[u8]) -> Result<Vec<u8>> {
        self.device.bind()?;
        let (row, _relaxed) = (self.row.address(), Relaxed::new());
        let (from, to) = request.ends(row);
        // SAFETY: the row is this thread's. Each piece is within it and within the region, which the request keeps
        // until the stream is past the copies.
        unsafe {
            std::ptr::copy_nonoverlapping(bytes.as_ptr(), row as *mut u8, bytes.len());
            let queued =
                request.rects.iter().try_for_each(|&rect| engine::copy_rect(self.stream, from, to, rect));
            sys::cuStreamSynchronize(self.stream.0).to("copy GPU memory").and(queued)?;
            Ok(std::slice::from_raw_parts(row as *const u8, request.len - bytes.len()).to_vec())
        }
    }
}

impl Drop for Tools {
    fn drop(&mut self) {
        self.device.spare_streams.lock().push(self.stream);
    }
}
