//! Streams that are being captured, and what their graphs keep alive.
//!
//! A [`Graph`](crate::Graph) is launched through the library, which so knows when and where it runs. Any other
//! graph is *foreign*: it owns its recording through the driver, and may be running on any stream at any time.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUstreamCaptureMode as Mode, CUstreamCaptureStatus as Status};
use parking_lot::Mutex;

use super::device::RawStream;
use super::graveyard::Restless;
use super::queue::Memops;
use crate::buffer::storage::{Extent, View};
use crate::buffer::uses::{Dependencies, Lease, User};
use crate::endpoint::access::Tenancy;
use crate::endpoint::pair::{Hold, Request};
use crate::error::{Attempt, Error, Result};
use crate::idle::poll_until;
use crate::stream::lane::Point;
use crate::stream::replay::Standing;

/// By the driver's id of the capture.
static RECORDINGS: Mutex<BTreeMap<u64, Weak<Recording>>> = Mutex::new(BTreeMap::new());

/// While it lives, the thread may allocate and map although it or another thread is capturing.
pub(crate) struct Relaxed(Mode);

impl Relaxed {
    pub fn new() -> Self {
        let mut relaxed = Self(Mode::CU_STREAM_CAPTURE_MODE_RELAXED);
        relaxed.exchange();
        relaxed
    }

    fn exchange(&mut self) {
        // SAFETY: the pointer is to a valid mode. A driver that refuses this refuses the calls that follow too.
        let _ = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        self.exchange();
    }
}

/// What the calls of one capture have used.
#[derive(Default)]
pub(crate) struct Contents {
    /// Each with whether it is written.
    pub uses: Vec<(Extent, bool)>,
    pub holds: Vec<Hold>,
    /// The requests that a [`Graph`](crate::Graph) has started.
    pub started: Vec<Arc<Request>>,
    pub tasks: Vec<Standing>,
    pub tenancies: Vec<Box<dyn Tenancy>>,
}

pub(crate) struct Recording {
    pub id: u64,
    /// The stream on which the capture began, unless it is foreign.
    origin: Option<RawStream>,
    pub contents: Mutex<Contents>,
    _restless: Restless,
}

impl Recording {
    fn register(id: u64, origin: Option<RawStream>, all: &mut BTreeMap<u64, Weak<Self>>) -> Arc<Self> {
        let recording = Arc::new(Self { id, origin, contents: Mutex::default(), _restless: Restless::new() });
        all.retain(|_, other| other.strong_count() > 0);
        all.insert(id, Arc::downgrade(&recording));
        recording
    }

    /// For a capture that the library has just begun on `stream`.
    pub fn begin(stream: RawStream) -> Result<Arc<Self>> {
        Ok(Self::register(identify(stream)?.0, Some(stream), &mut RECORDINGS.lock()))
    }

    fn give_to(self: &Arc<Self>, graph: sys::CUgraph) -> Result<()> {
        unsafe extern "C" fn release(recording: *mut c_void) {
            // SAFETY: it is the reference below, given back once. Dropping a recording makes no CUDA call.
            drop(unsafe { Arc::from_raw(recording.cast::<Recording>().cast_const()) });
        }
        let (mut object, reference) = (null_mut(), Arc::into_raw(Arc::clone(self)).cast_mut().cast());
        let unordered = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let moved = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        // SAFETY: the object owns the reference, and the graph, which is being captured, takes over the object.
        unsafe {
            sys::cuUserObjectCreate(&mut object, reference, Some(release), 1, unordered)
                .to("join a capture")?;
            sys::cuGraphRetainUserObject(graph, object, 1, moved).to("join a capture")
        }
    }
}

fn identify(stream: RawStream) -> Result<(u64, sys::CUgraph)> {
    let (mut status, mut id, mut graph) = (Status::CU_STREAM_CAPTURE_STATUS_NONE, 0, null_mut());
    // SAFETY: the stream is alive, and the pointers are to locals or are optional.
    unsafe {
        sys::cuStreamGetCaptureInfo_v2(stream.0, &mut status, &mut id, &mut graph, null_mut(), null_mut())
    }
    .to("query the capture")?;
    Ok((id, graph))
}

/// A stream that is being captured, with its context current.
pub(crate) struct Capture {
    pub stream: RawStream,
    pub recording: Arc<Recording>,
}

impl Capture {
    pub fn of(stream: RawStream) -> Result<Option<Self>> {
        let mut status = Status::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive, and the pointer is to a local.
        unsafe { sys::cuStreamIsCapturing(stream.0, &mut status) }.to("query the stream")?;
        match status {
            Status::CU_STREAM_CAPTURE_STATUS_NONE => Ok(None),
            Status::CU_STREAM_CAPTURE_STATUS_ACTIVE => Self::join(stream).map(Some),
            _ => Err(Error::invalid(
                "the stream is being captured, and an earlier call has broken the capture",
            )),
        }
    }

    fn join(stream: RawStream) -> Result<Self> {
        let ((id, graph), mut all) = (identify(stream)?, RECORDINGS.lock());
        if let Some(recording) = all.get(&id).and_then(Weak::upgrade) {
            return Ok(Self { stream, recording });
        }
        let recording = Recording::register(id, None, &mut all);
        recording.give_to(graph).map(|()| Self { stream, recording })
    }

    /// The error of a call that cannot be captured.
    pub fn refusal() -> Error {
        Error::invalid(
            "the stream is being captured, and this call cannot be part of a graph: use persistent requests, send, \
             recv, exchange, collectives, one-sided calls or host tasks",
        )
    }

    pub fn is_foreign(&self) -> bool {
        self.recording.origin.is_none()
    }

    /// Makes the graph keep some memory, without checking this use against others.
    pub fn keep(&self, view: &View<'_>, writes: bool) -> Result<()> {
        if view.storage.device.is_none() && !view.storage.unchecked {
            // The program may hold references into it, so its uses have to be in an order that the library knows.
            if self.recording.origin.is_none_or(|origin| origin.0 != self.stream.0) {
                return Err(Error::invalid(
                    "a host buffer can be captured only by Graph::capture, on the stream where the capture began",
                ));
            }
        }
        let (extent, uses) = (view.extent(writes)?, &mut self.recording.contents.lock().uses);
        let is_same = |(other, written): &(Extent, bool)| {
            Arc::ptr_eq(&other.storage, &extent.storage)
                && other.footprint.covers(&extent.footprint)
                && *written == writes
        };
        if !uses.iter().any(is_same) {
            uses.push((extent, writes));
        }
        Ok(())
    }

    /// Makes the graph keep some memory, and holds it against the other calls of the capture.
    pub fn lease(&self, view: &View<'_>, writes: bool, user: User) -> Result<Lease> {
        self.keep(view, writes)?;
        let mut after = Dependencies::new();
        let (lease, _) =
            Lease::claim(view.storage, view.footprint.clone(), (writes, user), None, &mut after)?;
        // A launch through the library waits for them itself.
        for point in after.iter().filter(|point| self.is_foreign() && point.value <= point.lane.issued()) {
            self.follow(point)?;
        }
        Ok(lease)
    }

    /// Makes every replay wait for a point. That is a node for ever, so the capture itself waits a moment first.
    pub fn follow(&self, point: &Point) -> Result<()> {
        let began = Instant::now();
        poll_until(|| point.is_reached() || began.elapsed() > Duration::from_millis(20));
        let mut memops = Memops::for_graph();
        if !point.is_reached() {
            memops.wait(point.lane.clock_address()?, point.value);
        }
        memops.flush(self.stream)
    }
}
