//! Persistent pairs.
//!
//! A [`Request`] checks the program's calls and orders them. It is one [`End`] of a pair, whose acts a thread, a
//! CPU stream or the GPU does at the end's desk, with no knowledge of the other end. So they can be queued, and
//! captured, before the pair is matched. The ends then find each other through [`note`]s, which one thread acts on
//! ([`service`]), and their CPUs [`relay`] the rounds until kernels take over, if they can.

mod calls;
mod captured;
mod census;
mod end;
mod fail;
mod gpu;
mod home;
mod link;
mod matching;
mod note;
mod relay;
mod remote;
mod request;
mod service;
mod share;
mod ship;
mod waits;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use parking_lot::Mutex;
use streamwire_proto::bell::Urgency;

pub(crate) use self::calls::Verb;
pub(super) use self::end::End;
pub(crate) use self::end::Hold;
use self::note::Note;
pub(crate) use self::request::{Request, Terms};
use super::Endpoint;
use crate::idle;

/// What the service thread acts on.
enum Event {
    /// From this rank.
    Note(u32, Note),
    Made(Arc<End>),
    Engaged(Arc<End>),
    Withdrawn(Arc<End>),
    Failed(Arc<End>),
}

/// A rank's ends.
#[derive(Default)]
pub(super) struct Pairs {
    /// By number, until the other end can no longer touch their memory.
    ends: Mutex<BTreeMap<u32, Arc<End>>>,
    made: AtomicU32,
    events: Mutex<Vec<Event>>,
    /// Ends that the service thread has yet to start polling.
    unwatched: Mutex<Vec<Arc<End>>>,
    /// The service thread should look at every end.
    stirred: AtomicBool,
    closing: AtomicBool,
    /// The rank is about to go, which tells its peers more than the failure of each pair would.
    aborted: AtomicBool,
    stopped: AtomicBool,
}

impl Pairs {
    fn all(&self) -> Vec<Arc<End>> {
        self.ends.lock().values().cloned().collect()
    }

    fn get(&self, id: u32) -> Option<Arc<End>> {
        self.ends.lock().get(&id).cloned()
    }

    fn is_closing(&self) -> bool {
        self.closing.load(Ordering::Acquire)
    }
}

impl Endpoint {
    fn post(&self, event: Event) {
        self.pairs.events.lock().push(event);
        self.wake_pairs();
    }

    fn wake_pairs(&self) {
        streamwire_proto::bell::publish();
        idle::ring(&self.shared.control().pairs, Urgency::Urgent);
    }

    /// Has every end looked at, because a peer's fate or an end's holders have changed.
    pub(super) fn stir_pairs(&self) {
        self.pairs.stirred.store(true, Ordering::Release);
        self.wake_pairs();
    }

    /// Gives up the rounds that the program has left open. Each end retires once what is queued for it is over.
    pub(super) fn close_pairs(&self) {
        self.pairs
            .all()
            .iter()
            .filter_map(|end| end.request.get()?.upgrade())
            .for_each(|request| request.abandon());
        self.pairs.closing.store(true, Ordering::Release);
        self.stir_pairs();
    }

    /// Whether nothing is queued for any end, and each has either retired or failed.
    pub(super) fn pairs_are_drained(&self) -> bool {
        self.pairs.ends.lock().values().all(|end| end.retired.load(Ordering::Acquire) || end.is_wound_up())
    }

    pub(super) fn stop_pairs(&self) {
        self.pairs.stopped.store(true, Ordering::Release);
        self.wake_pairs();
    }
}
