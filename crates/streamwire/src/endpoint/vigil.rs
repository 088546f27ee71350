//! Notes what the program's threads are blocked on, once that takes more than a moment.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use slab::Slab;

use super::Endpoint;
use super::op::OpId;
use super::pair::End;
use crate::error::Operation;
use crate::group::Traffic;
use crate::status::account::Wait;
use crate::status::this_thread;

/// A thread that other traffic keeps awake is noted after this many passes.
const PASSES: u32 = 1024;

/// What a thread is blocked on.
#[derive(Clone)]
pub(super) enum Subject {
    Operation(OpId),
    /// With the partitions that it waits for.
    Pair(Arc<End>, Range<usize>),
    /// Something that is on no other list.
    Call(Box<Wait>),
    /// The delivery of what this rank has sent, in a call of this name.
    Leaving(&'static str),
}

impl Subject {
    pub fn call(what: &Operation, amend: impl FnOnce(&mut Wait)) -> Vec<Self> {
        let mut wait = Box::new(Wait::of(what));
        amend(&mut wait);
        vec![Self::Call(wait)]
    }

    /// A wait for a message, with no receive posted.
    pub fn message(what: &Operation) -> Vec<Self> {
        Self::call(what, |wait| wait.matched = false)
    }

    /// A wait that is for no transfer.
    pub fn errand(call: &'static str, peer: Option<u32>) -> Vec<Self> {
        Self::call(&errand(call, peer), |_| {})
    }
}

pub(super) fn errand(call: &'static str, peer: Option<u32>) -> Operation {
    let context = Traffic::Access.beside(0);
    Operation { call, sends: false, peer, shown: peer, tag: None, internal: true, context }
}

#[derive(Clone)]
pub(super) struct Sleeper {
    pub since: Instant,
    pub thread: String,
    pub subjects: Vec<Subject>,
}

pub(super) type Sleepers = Mutex<Slab<Sleeper>>;

/// One wait of a thread. It costs a count until the thread sleeps.
pub(super) struct Vigil<'a, F> {
    endpoint: &'a Endpoint,
    about: F,
    passes: u32,
    entry: Option<usize>,
}

impl<'a, F: Fn() -> Vec<Subject>> Vigil<'a, F> {
    pub fn new(endpoint: &'a Endpoint, about: F) -> Self {
        Self { endpoint, about, passes: 0, entry: None }
    }

    pub fn count_pass(&mut self) {
        self.passes = self.passes.wrapping_add(1);
        if self.passes == PASSES {
            self.note();
        }
    }

    #[cold]
    pub fn note(&mut self) {
        if self.entry.is_none() {
            let sleeper = Sleeper { since: Instant::now(), thread: this_thread(), subjects: (self.about)() };
            self.entry = Some(self.endpoint.sleepers.lock().insert(sleeper));
        }
    }
}

impl<F> Drop for Vigil<'_, F> {
    fn drop(&mut self) {
        if let Some(entry) = self.entry {
            // Dropped after the lock.
            let _sleeper = self.endpoint.sleepers.lock().remove(entry);
        }
    }
}
