//! What fails when an attachment or a wait does: see [`trouble`](crate::endpoint::trouble).

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use parking_lot::Mutex;
use streamwire_proto::desk::gate;

use crate::endpoint::Endpoint;
use crate::endpoint::op::Failed;
use crate::endpoint::reserve::Reserved;
use crate::endpoint::trouble::{Fallible, Flight, Phase, Trouble};
use crate::error::{Error, ErrorKind, Operation, Result};
use crate::failure::{Era, Failure};
use crate::group::{Group, Numbering};
use crate::link::segment::Segment;
use crate::stream::lane::Point;

/// Where its words are, as `streamwire_region.cuh` has them.
const GATE: usize = 0;
const FAULT: usize = 16;
const PARKED: usize = 17;

/// What a kernel has reported.
pub(super) enum Fault {
    /// It has found the gate or the door closed.
    Starved,
    Other(Error),
}

pub(in crate::endpoint) struct Fuse {
    words: Reserved<Segment>,
    pub what: Operation,
    pub group: Option<Arc<Group>>,
    pub trouble: Mutex<Trouble>,
    blown: AtomicBool,
    /// Foreign graphs and handles.
    pub strangers: AtomicUsize,
}

impl Fuse {
    pub fn new(endpoint: &Endpoint, what: Operation, group: &Option<Arc<Group>>) -> Result<Arc<Self>> {
        let (words, group) = (endpoint.reserve_zeros(256)?, group.clone());
        let (trouble, blown, strangers) = Default::default();
        Ok(Arc::new(Self { words, what, group, trouble, blown, strangers }))
    }

    /// For a kernel. A CUDA context must be current.
    pub fn address(&self) -> Result<u64> {
        self.words.memory.pin().map(|()| self.words.address() as u64)
    }

    fn gate(&self) -> &AtomicU64 {
        &self.words.words()[GATE]
    }

    /// Says whether kernels that would have to wait, or to give a signal, are to give up.
    pub fn set_ended(&self, ended: bool) {
        match ended {
            _ if ended == (self.gate().load(Ordering::Relaxed) & gate::ENDED != 0) => {}
            true => _ = self.gate().fetch_or(gate::ENDED, Ordering::SeqCst),
            false => _ = self.gate().fetch_and(!gate::ENDED, Ordering::SeqCst),
        }
    }

    pub(super) fn fault(&self) -> Option<Fault> {
        let misuse = |what| Fault::Other(Error::invalid(format_args!("on the GPU, {what}")));
        Some(match self.words.words()[FAULT].load(Ordering::Acquire) {
            _ if self.has_failed() => return None,
            0 => return None,
            1 => Fault::Starved,
            2 => Fault::Other(super::waits::late()),
            3 => misuse("an access was out of the region's bounds"),
            4 => misuse("an access was made that the key gives no permission for"),
            _ => misuse("a signal was named that the region does not have"),
        })
    }

    /// The signal that a kernel has waited for since the last call, and its place in the line for that.
    pub fn take_parked(&self) -> Option<(usize, u64)> {
        let parked = &self.words.words()[PARKED];
        let word = (parked.load(Ordering::Relaxed) != 0).then(|| parked.swap(0, Ordering::Relaxed))?;
        Some((word as u16 as usize, word >> 16))
    }

    pub fn has_failed(&self) -> bool {
        self.blown.load(Ordering::Acquire)
    }

    /// Its failure, for a call that is about to return it.
    pub fn outcome(&self) -> Result<()> {
        let failure = self.has_failed().then(|| self.trouble.lock().failed.as_ref().map(Failed::report));
        failure.flatten().map_or(Ok(()), Err)
    }

    pub fn has_flights(&self) -> bool {
        !self.trouble.lock().land()
    }

    /// Puts work that begins at `start` on its books, before it is queued. Unless it is `ordered` by the program's
    /// stream, a thread waits for it.
    pub fn fly(self: &Arc<Self>, endpoint: &Endpoint, start: &Point, ordered: bool) {
        let behind = ordered.then(|| start.clone()).into_iter().collect();
        let (start, era) = (start.clone(), Era::now());
        self.take_off(
            endpoint,
            Flight {
                start,
                behind,
                era,
                taints: ordered,
                unattended: ordered,
                deadline: None,
                awaits: Some(0..0),
            },
        );
    }

    pub fn take_off(self: &Arc<Self>, endpoint: &Endpoint, flight: Flight) {
        let spoiler = self.trouble.lock().fly(flight);
        spoiler.inspect(|failure| self.blow(endpoint, failure.consequence(), Some(failure)));
    }

    fn melt(&self, error: Error, root: Option<&Arc<Failure>>, unattended: bool) -> bool {
        let mut trouble = self.trouble.lock();
        if trouble.failed.is_some() {
            return false;
        }
        self.gate().fetch_or(gate::FAILED, Ordering::SeqCst);
        trouble.fail(self.group.error(error).during(self.what), root, unattended);
        self.blown.store(true, Ordering::Release);
        true
    }

    /// Fails it. The endpoint must be unlocked.
    pub fn blow(&self, endpoint: &Endpoint, error: Error, root: Option<&Arc<Failure>>) {
        self.melt(error, root, self.is_foreign()).then(|| endpoint.start_spreading());
    }

    /// The same, for a failure that has to be reported although nothing may be queued.
    pub fn blow_aloud(&self, endpoint: &Endpoint, error: Error) {
        self.melt(error, None, true).then(|| endpoint.start_spreading());
    }

    /// Ends the waits, if it has failed and that has spread. `disarm` first stops what CPUs do for it.
    pub fn try_release(&self, disarm: impl FnOnce()) -> bool {
        let is_due = self.has_failed() && self.trouble.lock().phase == Phase::Spread;
        if is_due {
            disarm();
            self.gate().fetch_or(gate::RELEASED, Ordering::SeqCst);
            self.trouble.lock().phase = Phase::Released;
        }
        is_due
    }

    /// Keeps its words as they are for good, since kernels may go on looking at them.
    pub fn retire(&self) {
        self.words.condemn();
    }

    pub fn is_released(&self) -> bool {
        self.has_failed() && self.trouble.lock().phase == Phase::Released
    }

    /// Makes whatever replays it from now on drain, with no failure to report. For a rank that is leaving.
    pub fn shut(&self) {
        self.trouble
            .lock()
            .shut(Error::new(ErrorKind::Closed, "the communicator is closed").during(self.what));
        self.blown.store(true, Ordering::Release);
        self.gate().fetch_or(gate::FAILED | gate::RELEASED, Ordering::SeqCst);
    }
}

impl Fallible for Fuse {
    fn trouble(&self) -> &Mutex<Trouble> {
        &self.trouble
    }

    fn is_foreign(&self) -> bool {
        self.strangers.load(Ordering::Acquire) > 0
    }

    fn close(self: Arc<Self>, _: &Endpoint, error: Error, root: Option<&Arc<Failure>>) -> bool {
        self.melt(error, root, self.is_foreign())
    }

    fn has_spread(self: Arc<Self>, endpoint: &Endpoint) {
        endpoint.stir_regions();
    }
}
