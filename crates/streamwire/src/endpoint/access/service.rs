//! The thread that does the CPU's part for streams, and sees regions and attachments to their ends. It touches only
//! host memory.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::fuse::Fuse;
use super::note::Note;
use super::relay::Step;
use crate::endpoint::Endpoint;
use crate::endpoint::block::{Cue, GPU_CHECK};
use crate::endpoint::vigil::Subject;
use crate::error::{Error, ErrorKind, Operation, Result};
use crate::idle::Servant;

/// How often it looks at everything, for deadlines and for kernels that have given up.
const TICK: Duration = Duration::from_millis(20);
/// How long it sleeps when there is nothing to look at.
const DORMANT: Duration = Duration::from_secs(60);

impl Endpoint {
    /// Makes passes until `ready`, which is called with the endpoint unlocked, gives a value. `what` is the
    /// call of a thread of the program's.
    pub(super) fn attend<T>(
        &self,
        what: Option<&Operation>,
        deadline: Option<Instant>,
        mut ready: impl FnMut() -> Option<T>,
    ) -> T {
        if let Some(value) = ready() {
            return value;
        }
        let mut checked = Instant::now();
        let mut look = || {
            if let Some(gpu) = self.gpu.as_ref().filter(|_| checked.elapsed() > GPU_CHECK) {
                checked = Instant::now();
                gpu.check_context().unwrap_or_else(|error| self.write_off_regions(&error));
            }
            ready()
        };
        let about = || what.map(|what| Subject::call(what, |_| {})).unwrap_or_default();
        self.block_for(about, Cue::Anything, deadline, |state| MutexGuard::unlocked(state, &mut look))
    }

    /// Takes the steps of a job until it is done, or its fuse has blown.
    pub(super) fn see_through(
        &self,
        fuse: &Fuse,
        what: Option<&Operation>,
        deadline: Option<Instant>,
        mut step: impl FnMut() -> Result<Step>,
    ) {
        let mut advance = || match step() {
            Ok(Step::Stuck) => fuse.has_failed().then_some(Step::Done),
            Ok(step) => Some(step),
            Err(error) => {
                fuse.blow(self, error, None);
                Some(Step::Done)
            }
        };
        while self.attend(what, deadline, &mut advance) != Step::Done {}
    }

    /// One look at what may be due. Says whether anything happened, and whether to keep polling.
    fn tend_regions(&self, thoroughly: bool, now: Instant) -> (bool, bool) {
        let (mut moved, mut polls, mut at_rest) = (false, false, Vec::new());
        if thoroughly {
            at_rest.extend(self.state.lock().channels.iter().map(|channel| channel.is_at_rest()));
            self.regions.copier.mind_timeout(self, now);
        }
        let mut polls_network = false;
        for attachment in self.regions.attachments() {
            moved |= attachment.tend(self);
            thoroughly.then(|| attachment.land(Some(now)));
            let is_needy = attachment.needs_service();
            (polls, polls_network) =
                (polls | is_needy, polls_network | is_needy & attachment.peer.memory.is_none());
        }
        for exposure in self.regions.exposures() {
            let is_restless = thoroughly || exposure.is_restless.load(Ordering::Relaxed);
            polls |= is_restless && exposure.tend(self, &at_rest);
            let (watches, has_more) =
                if thoroughly { (exposure.watches(), false) } else { exposure.current_watches() };
            polls |= has_more;
            for watch in watches {
                thoroughly.then(|| watch.reconsider(self, &exposure, now));
                moved |= watch.tend(self, &exposure);
                polls |= watch.needs_service();
            }
        }
        (moved | (polls_network && self.poll_network()), polls)
    }

    pub(super) fn serve_regions(&self) {
        let (regions, mut servant, mut ticked) =
            (&self.regions, Servant::new(&self.shared.control().regions), Instant::now());
        while !regions.stopped.load(Ordering::Acquire) {
            let now = Instant::now();
            let thoroughly = regions.stirred.swap(false, Ordering::AcqRel) || now - ticked >= TICK;
            ticked = if thoroughly { now } else { ticked };
            let (moved, polls) = self.tend_regions(thoroughly, now);
            if moved || thoroughly {
                self.shared.control().ring(None);
            }
            if moved {
                servant.reset();
                continue;
            }
            let is_empty = || regions.exposures.lock().is_empty() && regions.attachments.lock().is_empty();
            servant.pause(polls, || if is_empty() { DORMANT } else { TICK }, || self.leave_network_alone());
        }
        self.dismantle_regions();
    }

    /// Whatever has not drained by now, and other ranks that have not let go, may yet use their memory.
    fn dismantle_regions(&self) {
        self.regions.copier.stop();
        self.regions.fuses().iter().for_each(|fuse| fuse.shut());
        for exposure in self.regions.exposures() {
            // After an abort it is still open. One that nothing is attached to gives its memory back.
            exposure.start_closing(self);
            exposure.tend(self, &[]);
            exposure.watches().iter().for_each(|watch| watch.disarm());
            std::mem::forget(exposure.books.lock().held.take());
        }
        self.regions.exposures.lock().clear();
        for attachment in std::mem::take(&mut *self.regions.attachments.lock()).into_values() {
            attachment.disarm();
            attachment.land(None);
            if attachment.fuse.has_flights() {
                std::mem::forget(attachment);
            }
        }
    }

    /// Has what is queued finish, and then every region revoked.
    pub(in crate::endpoint) fn close_regions(&self) {
        let closed = Error::new(ErrorKind::Closed, "the communicator is closed");
        self.regions.attachments().iter().for_each(|attachment| attachment.refuse(closed.clone()));
        self.regions.exposures().iter().for_each(|exposure| exposure.start_closing(self));
        self.regions.closing.store(true, Ordering::Release);
        self.stir_regions();
    }

    /// Whether nothing is left on any stream.
    pub(in crate::endpoint) fn regions_are_drained(&self) -> bool {
        !self.regions.fuses().iter().any(|fuse| fuse.has_flights())
    }

    /// Whether this rank and the others have let go of each other's memory, as far as they can.
    pub(in crate::endpoint) fn regions_are_settled(&self) -> bool {
        self.regions.attachments().iter().all(|attachment| attachment.is_settled())
            && self.regions.exposures().iter().all(|exposure| exposure.is_settled())
    }

    /// Tells owners of the accesses that are about to be aborted, by a rank that will then leave in good order.
    pub(in crate::endpoint) fn give_accesses_up(&self, error: &Error) {
        for attachment in self.regions.attachments().iter().filter(|one| one.fuse.has_flights()) {
            self.confide(&attachment.peer, attachment.tie, Note::GaveUp(error.to_string()));
        }
    }

    pub(in crate::endpoint) fn abort_regions(&self, error: &Error) {
        // Its peers learn more from its end than from the failure of each attachment.
        self.regions.attachments().iter().for_each(|attachment| attachment.keep_quiet());
        let is_in_use =
            |fuse: &&std::sync::Arc<Fuse>| fuse.has_flights() || fuse.strangers.load(Ordering::Acquire) > 0;
        self.regions.attachments().iter().for_each(|attachment| attachment.refuse(error.clone()));
        self.regions.fuses().iter().filter(is_in_use).for_each(|fuse| fuse.blow(self, error.clone(), None));
    }

    /// Fails what is queued on a GPU whose context has crashed, since its streams will never finish that.
    pub(in crate::endpoint) fn write_off_regions(&self, error: &Error) {
        for fuse in self.regions.fuses().iter().filter(|fuse| fuse.has_flights()) {
            fuse.blow(self, error.clone(), None);
            fuse.trouble.lock().write_off_flights();
        }
    }

    /// Lets go of the memory of finished accesses.
    pub(in crate::endpoint) fn catch_up_with_regions(&self) {
        self.regions.attachments().iter().for_each(|attachment| attachment.land(None));
    }

    pub(in crate::endpoint) fn stop_regions(&self) {
        self.regions.stopped.store(true, Ordering::Release);
        self.wake_regions();
    }
}
