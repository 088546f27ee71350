//! Who is using which bytes of a buffer, and until when.
//!
//! A use is either *held*, with no end in sight, or *settled*: it ends at a point of a stream. A new use that
//! conflicts with a held one is refused. One that conflicts with a settled one runs after it.

mod intervals;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::CudaStream;
use smallvec::SmallVec;

use self::intervals::{Intervals, Key};
use super::storage::{Footprint, Storage};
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
    /// A copy that the calling thread makes, with no reference into the memory.
    Copy,
    /// The launch with this number, whose uses do not conflict with each other.
    Launch(u64),
    /// Other ranks, at any time.
    Region,
}

impl User {
    /// Whether the two may hold the same bytes. A region's accesses are the program's to order, but must not race with
    /// a reference.
    fn tolerates(self, other: Self, storage: &Storage) -> bool {
        match (self, other) {
            (Self::Launch(ours), Self::Launch(theirs)) => ours == theirs,
            (Self::Region, user) | (user, Self::Region) => {
                storage.device.is_some()
                    || storage.unchecked
                    || matches!(user, Self::Transfer(_) | Self::Copy | Self::Region)
            }
            _ => false,
        }
    }
}

impl fmt::Display for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transfer(operation) => write!(f, "an unfinished {operation}"),
            Self::Guard => f.write_str("a guard that has not been dropped"),
            Self::Copy => f.write_str("another thread's copy"),
            Self::Closure => f.write_str("another buffer of the same closure"),
            Self::Region => f.write_str("a region, which other ranks may access at any time"),
            Self::Launch(_) => f.write_str("a graph that is being launched"),
        }
    }
}

enum Until {
    Released(User),
    /// With the stream, if the point is one that it announces only when it gets more of the library's work.
    Reached(Point, Option<Arc<CudaStream>>),
}

/// The partitions of a buffer that a request holds at the moment.
pub(crate) struct Parts {
    start: usize,
    size: usize,
    /// For a buffer that is not contiguous: from the lowest byte of each to its highest.
    bounds: Vec<Range<usize>>,
    held: Box<[AtomicBool]>,
}

impl Parts {
    /// `count` partitions of these bytes, none of them held.
    pub fn new(bytes: &Footprint, count: usize) -> Arc<Self> {
        let (start, size, mut bounds) = (bytes.range.start, bytes.len() / count, Vec::new());
        if let Some(shape) = bytes.shape.as_ref().filter(|_| count > 1) {
            let each =
                (0..count).map(|index| shape.bounds((index * size) as u64..((index + 1) * size) as u64));
            bounds.extend(each.map(|within| start + within.start as usize..start + within.end as usize));
        }
        bounds.extend(bytes.shape.as_ref().filter(|_| count == 1).map(|_| bytes.range.clone()));
        Arc::new(Self { start, size, bounds, held: (0..count).map(|_| AtomicBool::new(false)).collect() })
    }

    pub fn hold(&self, partitions: Range<usize>, held: bool) {
        self.held[partitions].iter().for_each(|one| one.store(held, Ordering::Release));
    }

    /// Bytes among which are those of some partitions of `whole`.
    pub fn footprint(&self, whole: &Footprint, partitions: &Range<usize>) -> Footprint {
        match whole.shape {
            None => {
                (self.start + partitions.start * self.size..self.start + partitions.end * self.size).into()
            }
            Some(_) => whole.clone(),
        }
    }

    /// The bytes are within the buffer, and not none.
    fn holds_any(&self, bytes: Range<usize>) -> bool {
        let is_held = |one: &AtomicBool| one.load(Ordering::Acquire);
        if !self.bounds.is_empty() {
            let meets = |bounds: &Range<usize>| bounds.start < bytes.end && bytes.start < bounds.end;
            return self.bounds.iter().zip(&self.held).any(|(bounds, one)| meets(bounds) && is_held(one));
        }
        let partitions = (bytes.start - self.start) / self.size..(bytes.end - self.start).div_ceil(self.size);
        self.held[partitions].iter().any(is_held)
    }
}

struct Use {
    bytes: Footprint,
    /// Narrows `bytes`.
    only: Option<Arc<Parts>>,
    until: Until,
}

impl Use {
    fn overlaps(&self, bytes: &Footprint) -> bool {
        let (ours, theirs) = (&self.bytes.range, &bytes.range);
        let both = ours.start.max(theirs.start)..ours.end.min(theirs.end);
        self.bytes.overlaps(bytes) && self.only.as_ref().is_none_or(|parts| parts.holds_any(both))
    }

    fn end(&self) -> Option<&Point> {
        match &self.until {
            Until::Reached(point, _) => Some(point),
            Until::Released(_) => None,
        }
    }
}

/// Points that their streams announce only when they get more of the library's work.
type Unannounced = SmallVec<[(Point, Arc<CudaStream>); 1]>;

#[derive(Default)]
pub(crate) struct Uses {
    /// Those that read, and those that write. A new read looks at no other.
    by_kind: [Intervals<Use>; 2],
    /// How many were left when those that had ended were last dropped.
    swept: usize,
}

/// Whether a use writes, and its key among those of its kind.
type UseId = (bool, Key);

impl Uses {
    /// The streams that may still be using the memory, although no operation holds it.
    pub fn unfinished_streams(&self) -> impl Iterator<Item = &Arc<CudaStream>> {
        self.by_kind.iter().flat_map(Intervals::iter).filter_map(|one| match &one.until {
            Until::Reached(point, stream) if !point.is_reached() => stream.as_ref(),
            _ => None,
        })
    }
}

/// A held use. It keeps the memory alive, and dropping it ends the use unless that has been settled.
pub(crate) struct Lease {
    storage: Arc<Storage>,
    id: Option<UseId>,
}

impl Lease {
    /// Adds to `after` what the use must wait for. Earlier work on its own `lane` needs no waiting.
    pub fn take(
        storage: &Arc<Storage>,
        bytes: Footprint,
        (writes, user): (bool, User),
        lane: Option<&Arc<Lane>>,
        after: &mut Dependencies,
    ) -> Result<Self> {
        let (lease, unannounced) = Self::claim(storage, bytes, (writes, user), lane, after)?;
        for (_, stream) in unannounced.iter().filter(|(point, _)| point.lane.issued() < point.value) {
            Queue::of(stream)?.mark()?;
        }
        Ok(lease)
    }

    /// Like [`Self::take`], with no CUDA call. A stream may never announce the points that it returns.
    pub fn claim(
        storage: &Arc<Storage>,
        bytes: Footprint,
        (writes, user): (bool, User),
        lane: Option<&Arc<Lane>>,
        after: &mut Dependencies,
    ) -> Result<(Self, Unannounced)> {
        let mut unannounced = Unannounced::new();
        let mut uses = storage.uses.lock();
        let is_foreign = |point: &Point| lane.is_none_or(|own| !Arc::ptr_eq(own, &point.lane));
        for rivals in &mut uses.by_kind[usize::from(!writes)..] {
            for key in rivals.near(&bytes.range) {
                let one = &rivals[key];
                match &one.until {
                    // This lane's clock is not read, since a GPU may be writing it. Settling replaces its uses.
                    Until::Reached(point, _) if !is_foreign(point) && !cpu::is_running(&point.lane) => {}
                    Until::Reached(point, _) if point.is_behind_us() => _ = rivals.remove(key),
                    _ if !one.overlaps(&bytes) => {}
                    Until::Released(holder) if holder.tolerates(user, storage) => {}
                    Until::Released(holder) => {
                        let cause = format_args!("the buffer overlaps one in use by {holder}");
                        return Err(Error::new(ErrorKind::Busy, cause));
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
        }
        let id = uses.hold(bytes, None, writes, user);
        Ok((Self { storage: Arc::clone(storage), id: Some(id) }, unannounced))
    }

    /// Holds whichever of `parts` are held at any moment. It checks nothing: that is for whoever holds one more.
    pub fn of_parts(
        storage: &Arc<Storage>,
        bytes: Footprint,
        parts: &Arc<Parts>,
        (writes, user): (bool, User),
    ) -> Self {
        let id = storage.uses.lock().hold(bytes, Some(Arc::clone(parts)), writes, user);
        Self { storage: Arc::clone(storage), id: Some(id) }
    }

    pub fn is_held(&self) -> bool {
        self.id.is_some()
    }

    /// Lets the use end at `point`. `stream` is for a point that may not have been issued yet.
    pub fn settle(&mut self, point: Point, stream: Option<Arc<CudaStream>>) {
        let Some(id @ (writes, _)) = self.id.take() else { return };
        let mut uses = self.storage.uses.lock();
        let Use { bytes, .. } = uses.remove(id);
        uses.add_settled(bytes, writes, point, stream);
    }
}

impl Uses {
    fn add(&mut self, writes: bool, one: Use) -> UseId {
        (writes, self.by_kind[usize::from(writes)].insert(one.bytes.range.clone(), one))
    }

    fn remove(&mut self, (writes, key): UseId) -> Use {
        self.by_kind[usize::from(writes)].remove(key)
    }

    fn hold(&mut self, bytes: Footprint, only: Option<Arc<Parts>>, writes: bool, user: User) -> UseId {
        self.add(writes, Use { bytes, only, until: Until::Released(user) })
    }

    /// Adds a use, of bytes that the caller holds, which ends at `point`.
    pub fn add_settled(
        &mut self,
        bytes: Footprint,
        writes: bool,
        point: Point,
        stream: Option<Arc<CudaStream>>,
    ) {
        // Whatever would wait for a use that this one covers will wait for this one.
        let precedes = |end: &Point| Arc::ptr_eq(&end.lane, &point.lane) && end.value <= point.value;
        for others in &mut self.by_kind[..=usize::from(writes)] {
            for key in others.near(&bytes.range) {
                if others[key].end().is_some_and(precedes) && bytes.covers(&others[key].bytes) {
                    others.remove(key);
                }
            }
        }
        self.sweep();
        self.add(writes, Use { bytes, only: None, until: Until::Reached(point, stream) });
    }

    /// Drops the uses that have ended, each time that there have come to be twice as many.
    fn sweep(&mut self) {
        let count = |uses: &Self| uses.by_kind.iter().map(Intervals::len).sum::<usize>();
        if count(self) < 2 * self.swept + 4 {
            return;
        }
        for uses in &mut self.by_kind {
            uses.retain(|one| !one.end().is_some_and(Point::is_behind_us));
        }
        self.swept = count(self);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.storage.uses.lock().remove(id);
        }
    }
}
