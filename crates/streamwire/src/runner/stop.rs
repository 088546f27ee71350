//! Ends a run early, on all ranks.
//!
//! It takes two steps, so that work which is cut short never passes for a result. A rank that learns of a stop tells
//! all the others, and from then on calls no stage and counts no chunk as finished. Only a rank that has heard from all
//! of them lets its running stages quit.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use cudarc::driver::sys;

use crate::buffer::Buffer;
use crate::comm::Comm;
use crate::comm::request::{Request, wait_all};
use crate::error::{Attempt, Error, Result};
use crate::idle::poll_until;
use crate::link::segment::{Segment, SharedFile};

/// That of the ranks' one message to each other. The transfers have the others.
pub(super) const TAG: u32 = u32::MAX;
const INTERVAL: Duration = Duration::from_micros(200);

/// The flag that ends a run early. Clones are the same flag.
#[derive(Clone, Default)]
pub struct Stop(Arc<State>);

#[derive(Default)]
struct State {
    raised: AtomicBool,
    /// Begins with the word that running stages poll.
    page: OnceLock<Arc<Segment>>,
    failure: OnceLock<Error>,
}

impl Stop {
    /// Ends the run on all ranks: no more stages are called, and those that are running [may quit](Self::may_quit).
    pub fn raise(&self) {
        self.0.raised.store(true, Ordering::SeqCst);
    }

    /// Whether a stage may return with its outputs unfinished. That is so soon after any rank has raised the flag.
    pub fn may_quit(&self) -> bool {
        self.word().is_some_and(|word| word.load(Ordering::SeqCst) != 0)
    }

    pub(super) fn is_raised(&self) -> bool {
        self.0.raised.load(Ordering::SeqCst)
    }

    /// Holds a stage that leaves its outputs unfinished, until no rank would take them for results.
    pub(super) fn await_all(&self) {
        poll_until(|| self.may_quit());
    }

    /// Raises it because a stage has failed, and [holds](Self::await_all) that stage.
    pub(super) fn fail(&self, error: Error) {
        let _ = self.0.failure.set(error);
        self.raise();
        self.await_all();
    }

    pub(super) fn failure(&self) -> Option<Error> {
        self.0.failure.get().cloned()
    }

    /// Makes the word, and gives its address for the kernels of the rank's GPU.
    pub(super) fn open(&self, comm: &Comm) -> Result<sys::CUdeviceptr> {
        let page = SharedFile::create()?.extend(size_of::<u32>() as u64)?;
        if let Some(gpu) = comm.device() {
            gpu.bind_to_thread()?;
            page.pin()?;
        }
        Ok(self.0.page.get_or_init(|| page).address as u64)
    }

    fn word(&self) -> Option<&AtomicU32> {
        // SAFETY: the page is aligned, lives as long as `self`, and is only accessed by whole words.
        self.0.page.get().map(|page| unsafe { AtomicU32::from_ptr(page.address as *mut u32) })
    }

    fn let_quit(&self) {
        self.raise();
        self.word().inspect(|word| word.store(1, Ordering::SeqCst));
    }
}

impl std::fmt::Debug for Stop {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stop").field("raised", &self.is_raised()).finish_non_exhaustive()
    }
}

/// Each rank sends every other one empty message: when it learns of a stop, or else when the run is over.
struct Herald<'a> {
    comm: &'a Comm,
    stop: &'a Stop,
    awaited: Vec<Request<'static>>,
    has_told: bool,
}

impl Herald<'_> {
    fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.comm.size()).filter(|&rank| rank != self.comm.rank())
    }

    fn tell(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.has_told, true) {
            return Ok(());
        }
        self.peers().map(|peer| self.comm.send(&[0u8; 0], peer, TAG)).fold(Ok(()), Result::and)
    }

    fn watch(&mut self, is_over: &AtomicBool) -> Result<()> {
        while !is_over.load(Ordering::Acquire) {
            for position in (0..self.awaited.len()).rev() {
                if self.awaited[position].test()?.is_some() {
                    drop(self.awaited.swap_remove(position));
                    self.stop.raise();
                }
            }
            if self.stop.is_raised() {
                self.tell()?;
                if self.awaited.is_empty() {
                    self.stop.let_quit();
                    break;
                }
            }
            thread::park_timeout(INTERVAL);
        }
        Ok(())
    }
}

/// Ends the watch, also in a panic.
struct Ending<'a>(&'a AtomicBool, &'a Stop);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Release);
        if thread::panicking() {
            self.1.let_quit();
        }
    }
}

/// Passes stops between the ranks while `work` runs. That has to end in a collective, after which a stop has no effect.
pub(super) fn watching<T>(comm: &Comm, stop: &Stop, work: impl FnOnce() -> Result<T>) -> Result<T> {
    // These receives last as long as the run, however long a transfer may take.
    let comm = &comm.with_timeout(None);
    let mut herald = Herald { comm, stop, awaited: Vec::new(), has_told: false };
    let listen = |peer| comm.irecv(&Buffer::from(Vec::<u8>::new()), peer, TAG);
    herald.awaited = herald.peers().map(listen).collect::<Result<_>>()?;
    let (is_over, mut watched) = (AtomicBool::new(false), Ok(()));
    let outcome = thread::scope(|scope| {
        let watch = || watched = herald.watch(&is_over).inspect_err(|_| stop.let_quit());
        let builder = thread::Builder::new().name("sw-stop".into());
        builder.spawn_scoped(scope, watch).to("start a thread")?;
        let _ending = Ending(&is_over, stop);
        work()
    });
    let told = herald.tell();
    let value = outcome.inspect_err(|_| stop.let_quit())?;
    watched.and(told).and_then(|()| wait_all(herald.awaited)).map(|()| value)
}
