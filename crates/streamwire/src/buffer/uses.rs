//! Who is using which bytes of a buffer, and until when.
//!
//! A use is either *held*, with no end in sight, or *settled*: it ends at a point of a stream. A new use that
//! conflicts with a held one is refused. One that conflicts with a settled one runs after it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use smallvec::SmallVec;

use super::storage::Storage;
use crate::cuda::queue::Queue;
use crate::error::{Error, ErrorKind, Operation, Result};
use crate::stream::cpu;
use crate::stream::lane::{Lane, Point};

/// Points that a use has to wait for.
pub(crate) type Dependencies = SmallVec<[Point; 1]>;
pub(crate) type Leases = SmallVec<[Lease; 4]>;

#[derive(Clone, Copy)]
pub(crate) enum User {
    Transfer(Operation),
    Guard,
    Closure,
}

impl fmt::Display for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transfer(operation) => write!(f, "an unfinished {operation}"),
            Self::Guard => f.write_str("a guard that has not been dropped"),
            Self::Closure => f.write_str("another buffer of the same closure"),
        }
    }
}

enum Until {
    Released(u64, User),
    /// With the stream, if the point is one that it announces only when it gets more of the library's work.
    Reached(Point, Option<Arc<CudaStream>>),
}

struct Use {
    bytes: Range<usize>,
    writes: bool,
    until: Until,
}

#[derive(Default)]
pub(crate) struct Uses {
    all: Vec<Use>,
    leases: u64,
}

impl Uses {
    /// The streams that may still be using the memory, although no operation holds it.
    pub fn unfinished_streams(&self) -> impl Iterator<Item = &Arc<CudaStream>> {
        self.all.iter().filter_map(|one| match &one.until {
            Until::Reached(point, stream) if !point.is_reached() => stream.as_ref(),
            _ => None,
        })
    }
}

/// A held use. It keeps the memory alive, and dropping it ends the use unless that has been settled.
pub(crate) struct Lease {
    storage: Arc<Storage>,
    id: Option<u64>,
}

impl Lease {
    /// Adds to `after` what the use must wait for. Earlier work on its own `lane` needs no waiting.
    pub fn take(
        storage: &Arc<Storage>,
        bytes: Range<usize>,
        (writes, user): (bool, User),
        lane: Option<&Arc<Lane>>,
        after: &mut Dependencies,
    ) -> Result<Self> {
        let mut unannounced = SmallVec::<[(Point, Arc<CudaStream>); 1]>::new();
        let mut uses = storage.uses.lock();
        let is_foreign = |point: &Point| lane.is_none_or(|own| !Arc::ptr_eq(own, &point.lane));
        // Not this lane's, whose clock a GPU may be writing: settling replaces those.
        uses.all.retain(
            |one| !matches!(&one.until, Until::Reached(at, _) if is_foreign(at) && at.is_behind_us()),
        );
        let overlaps = |one: &&Use| one.bytes.start.max(bytes.start) < one.bytes.end.min(bytes.end);
        for one in uses.all.iter().filter(overlaps).filter(|one| writes || one.writes) {
            match &one.until {
                Until::Released(_, holder) => {
                    return Err(Error::new(
                        ErrorKind::Busy,
                        format_args!("the buffer overlaps one in use by {holder}"),
                    ));
                }
                Until::Reached(point, _) if cpu::is_running(&point.lane) && !point.is_reached() => {
                    let cause = "the buffer is in use by this closure or by later work on its stream";
                    return Err(Error::new(ErrorKind::Busy, cause));
                }
                Until::Reached(point, stream) if is_foreign(point) => {
                    after.push(point.clone());
                    unannounced.extend(stream.clone().map(|stream| (point.clone(), stream)));
                }
                Until::Reached(..) => {}
            }
        }
        uses.leases += 1;
        let id = uses.leases;
        uses.all.push(Use { bytes, writes, until: Until::Released(id, user) });
        drop(uses);

        let lease = Self { storage: Arc::clone(storage), id: Some(id) };
        for (_, stream) in unannounced.iter().filter(|(point, _)| point.lane.issued() < point.value) {
            Queue::of(stream)?.mark()?;
        }
        Ok(lease)
    }

    pub fn is_held(&self) -> bool {
        self.id.is_some()
    }

    /// Lets the use end at `point`. `stream` is for a point that may not have been issued yet.
    pub fn settle(&mut self, point: Point, stream: Option<Arc<CudaStream>>) {
        let mut uses = self.storage.uses.lock();
        let Some(index) = self.id.take().and_then(|id| uses.position(id)) else { return };
        let Use { bytes, writes, .. } = uses.all.swap_remove(index);
        let full = uses.all.len() + 1 == uses.all.capacity();
        // Whatever would wait for a use that this one covers will wait for this one.
        uses.all.retain(|one| {
            let Until::Reached(earlier, _) = &one.until else { return true };
            let covered =
                bytes.start <= one.bytes.start && one.bytes.end <= bytes.end && (writes || !one.writes);
            !(covered && Arc::ptr_eq(&earlier.lane, &point.lane) && earlier.value <= point.value
                || full && earlier.is_behind_us())
        });
        uses.all.push(Use { bytes, writes, until: Until::Reached(point, stream) });
    }
}

impl Uses {
    fn position(&self, id: u64) -> Option<usize> {
        self.all.iter().position(|one| matches!(one.until, Until::Released(held, _) if held == id))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            let mut uses = self.storage.uses.lock();
            if let Some(index) = uses.position(id) {
                uses.all.swap_remove(index);
            }
        }
    }
}
