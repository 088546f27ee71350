//! The thread that copies to and from device memory for the ranks that cannot map it.
//!
//! It is the only one of the library's that queues GPU work, and the driver may hold it up for good: while the program
//! frees memory or loads a module, or behind a parked stream. So nothing waits for it without a limit.

use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Instant;

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::serve::{LONGEST, Request};
use crate::cuda::capture::Relaxed;
use crate::cuda::device::{RawStream, new_stream};
use crate::cuda::engine;
use crate::cuda::gpu::Gpu;
use crate::endpoint::Endpoint;
use crate::endpoint::reserve::Reserved;
use crate::error::{Attempt, Error, ErrorKind, Result};
use crate::link::segment::Segment;

/// With the bytes of a put.
type Job = (Request, Vec<u8>);

#[derive(Default)]
pub(super) struct Copier {
    jobs: Mutex<Option<Sender<Job>>>,
    busy_since: Mutex<Option<Instant>>,
}

impl Copier {
    pub fn submit(&self, endpoint: &Endpoint, request: Request, bytes: Vec<u8>) {
        let mut jobs = self.jobs.lock();
        if jobs.is_none() && !endpoint.regions.stopped.load(Ordering::Acquire) {
            let (sender, receiver) = mpsc::channel();
            let owner =
                endpoint.regions.endpoint.get().and_then(|owner| owner.clone().ok()).unwrap_or_default();
            match thread::Builder::new()
                .name("sw-copier".into())
                .spawn(move || work(&owner, &receiver))
                .to("start a thread")
            {
                Ok(_) => *jobs = Some(sender),
                Err(error) => return request.exposure.turn_out(endpoint, &request.seat, &error),
            }
        }
        jobs.iter().zip([(request, bytes)]).for_each(|(jobs, job)| _ = jobs.send(job));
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
            "the region's owner could not copy its GPU memory within copier_timeout ({limit:?}): its program is freeing \
             memory or loading a module while a stream waits, or has too few CUDA_DEVICE_MAX_CONNECTIONS"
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

fn work(owner: &Weak<Endpoint>, jobs: &Receiver<Job>) {
    let mut tools = None;
    for (request, bytes) in jobs {
        let Some(endpoint) = owner.upgrade() else { continue };
        let has_failed = || request.seat.has_failed.load(Ordering::Acquire);
        let Some(gpu) = endpoint.gpu.as_ref().filter(|_| !has_failed()) else { continue };
        *endpoint.regions.copier.busy_since.lock() = Some(Instant::now());
        let copied = if request.len == 0 {
            Ok(Vec::new())
        } else {
            copy(&endpoint, gpu, &mut tools, &request, &bytes)
        };
        *endpoint.regions.copier.busy_since.lock() = None;
        match copied {
            Ok(brought) if !has_failed() => request.conclude(&endpoint, &brought),
            Ok(_) => {}
            Err(error) => request.exposure.turn_out(&endpoint, &request.seat, &error),
        }
    }
    if let Some((stream, _, spare)) = tools {
        spare.lock().push(stream);
    }
}

/// A stream, pinned memory, and where the stream goes afterwards.
type Tools = (RawStream, Reserved<Segment>, &'static Mutex<Vec<RawStream>>);

/// Returns the bytes of a get.
fn copy(
    endpoint: &Endpoint,
    gpu: &Gpu,
    tools: &mut Option<Tools>,
    request: &Request,
    bytes: &[u8],
) -> Result<Vec<u8>> {
    gpu.device.bind()?;
    let _relaxed = Relaxed::new();
    let (stream, row, _) = match tools {
        Some(tools) => tools,
        None => {
            let (row, spare) = (endpoint.reserve_host(LONGEST)?, gpu.device.spare_streams.lock().pop());
            row.memory.pin()?;
            tools.insert((spare.map_or_else(new_stream, Ok)?, row, &gpu.device.spare_streams))
        }
    };
    let (from, to) = request.ends(row.address());
    // SAFETY: the row is this thread's, and as long as any request. Each piece is within it and within the region,
    // which the request keeps until the stream is past the copies.
    unsafe {
        std::ptr::copy_nonoverlapping(bytes.as_ptr(), row.address() as *mut u8, bytes.len());
        let queued = request.rects.iter().try_for_each(|&rect| engine::copy_rect(*stream, from, to, rect));
        sys::cuStreamSynchronize(stream.0).to("copy GPU memory").and(queued)?;
        Ok(std::slice::from_raw_parts(row.address() as *const u8, request.len - bytes.len()).to_vec())
    }
}
