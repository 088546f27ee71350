//! The comings and goings at a region, and its closing.
//!
//! Each attachment finishes the calls that it has made, and then says what grip it still has. Kernels that may run
//! at any time go through a door, which the owner's GPU shuts.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::process::{Pid, test_kill_process};

use super::exposure::{Books, Exposure, Place, Stage};
use super::note::{Grip, Note};
use super::waits::{Runs, Wanted, Watch};
use crate::cuda::access;
use crate::cuda::script::Script;
use crate::endpoint::vigil::errand;
use crate::endpoint::{Call, Endpoint};
use crate::error::{Error, ErrorKind, Result};
use crate::failure::Failure;
use crate::interrupt;
use crate::link::peer::Fate;
use crate::stream::lane::Point;

/// A grief that has been reported still ends the waits that were called before, so the latest are kept.
const OLD_GRIEFS: usize = 1024;

impl Place {
    fn is_served(&self) -> bool {
        self.seat.backlog.load(Ordering::Acquire) > 0
    }

    /// Whether more of its signals may come.
    pub fn is_active(&self) -> bool {
        self.is_served() || self.grip >= Grip::Finishing && !self.seat.peer.is_gone()
    }

    /// Whether its rank has closed without letting go, in a process whose graphs and kernels may go on running.
    fn lingers(&self) -> bool {
        let peer = &self.seat.peer;
        let exists = || Pid::from_raw(peer.process.id as i32).is_some_and(|id| test_kill_process(id).is_ok());
        peer.fate.get() == Fate::Closed && peer.memory.is_some() && exists()
    }
}

impl Books {
    /// The rank that holds on hardest, and how.
    fn grip(&self) -> (Grip, u32) {
        let grip = |place: &Place| match place.grip {
            grip if place.is_served() => grip.max(Grip::Finishing),
            Grip::AtTheDoor if self.door_is_shut => Grip::Nothing,
            grip => grip,
        };
        self.places.iter().map(|(&(rank, _), place)| (grip(place), rank)).max().unwrap_or((Grip::Nothing, 0))
    }

    /// Mourns the ranks that have died, and clears the places of attachments that can do no more.
    fn clear_places(&mut self, endpoint: &Endpoint, at_rest: &[bool]) {
        let Self { places, mirrored, griefs, guests, .. } = self;
        guests.retain(|&rank| {
            let is_served = || places.range((rank, 0)..=(rank, u64::MAX)).any(|(_, place)| place.is_served());
            let has_died = endpoint.fate_of(rank).get() == Fate::Died && !is_served();
            griefs.extend(has_died.then(|| (rank, Failure::new(endpoint.fate_of(rank).loss(rank)))));
            !has_died
        });
        let recent = griefs.len().saturating_sub(OLD_GRIEFS);
        griefs.extract_if(..recent, |(_, grief)| grief.is_seen()).for_each(drop);
        places.retain(|&(rank, _), place| {
            let is_over = place.has_left || at_rest.get(rank as usize) == Some(&true) && !place.lingers();
            let stays = place.is_served() || !is_over;
            for mirrors in place.seat.mirrors.iter().filter(|_| !stays) {
                let values = mirrors.words().iter().map(|word| word.load(Ordering::Acquire));
                mirrored.iter_mut().zip(values).for_each(|(known, value)| *known = value.max(*known));
            }
            stays
        });
    }
}

impl Exposure {
    /// Does what is due, and says whether something that rings no bell is going to be. `at_rest` tells that of each rank.
    pub(super) fn tend(&self, endpoint: &Endpoint, at_rest: &[bool]) -> bool {
        let (_tending, mut notes) = (self.tending.lock(), Vec::new());
        let is_ready = self.ready.iter().all(Point::is_reached);
        let mut guard = self.books.lock();
        let books = &mut *guard;
        books.clear_places(endpoint, at_rest);
        books.watches.retain(|watch| Arc::strong_count(watch) > 1 || watch.fuse.has_flights());
        if let Some((_, export)) = books.held.as_ref().filter(|_| is_ready && books.stage < Stage::Revoked) {
            for place in books.places.values_mut().filter(|place| !place.is_granted) {
                place.is_granted = true;
                notes.push((Arc::clone(&place.seat), self.grant(&place.seat, export)));
            }
        }
        if books.stage == Stage::Closing && !books.watches.iter().any(|watch| watch.fuse.has_flights()) {
            books.stage = Stage::Revoked;
            notes.extend(books.places.values().map(|place| (Arc::clone(&place.seat), Note::Revoked)));
        }
        let is_revoked = books.stage == Stage::Revoked;
        let is_free = is_revoked && books.grip().0 == Grip::Nothing;
        let held = books.held.take_if(|_| is_free);
        if is_free {
            books.stage = Stage::Closed;
            endpoint.shared.control().ring(None);
        }
        let is_forgotten =
            books.stage == Stage::Closed && books.places.is_empty() && books.watches.is_empty();
        let polls = books.stage == Stage::Closing
            || books.places.values().any(|place| !place.is_granted || is_revoked && place.is_served());
        self.is_restless.store(polls, Ordering::Relaxed);
        drop(guard);
        if let (Some((_, Ok(export))), Some(gpu)) = (held, &endpoint.gpu) {
            gpu.mappings.release_region(export);
        }
        if is_forgotten && self.counters.as_ref().is_none_or(|(_, cleared)| cleared.is_reached()) {
            endpoint.regions.exposures.lock().remove(&self.key.region);
        }
        notes.into_iter().for_each(|(seat, note)| endpoint.confide(&seat.peer, seat.tie, note));
        polls
    }

    /// Has it closed in the background.
    pub(super) fn start_closing(&self, endpoint: &Endpoint) {
        let mut books = self.books.lock();
        books.stage = if books.stage == Stage::Open { Stage::Closing } else { books.stage };
        drop(books);
        endpoint.stir_regions();
    }

    /// For when the program has let go of it. One that nothing is attached to is closed at once.
    pub fn abandon(&self, endpoint: &Endpoint) {
        self.handle.lock().take();
        self.start_closing(endpoint);
        self.tend(endpoint, &[]);
    }

    /// Whether waiting would not make its memory any safer to free.
    pub(super) fn is_settled(&self) -> bool {
        let books = self.books.lock();
        let finishes = |place: &Place| {
            place.is_served() || place.grip == Grip::Finishing && place.seat.peer.fate.get() != Fate::Closed
        };
        books.stage >= Stage::Revoked && !books.places.values().any(finishes)
    }

    /// Returns once no other rank can touch the memory.
    pub fn close(&self, endpoint: &Endpoint, call: &Call<'_>) -> Result<()> {
        self.start_closing(endpoint);
        let mut shutting: Option<(Arc<Watch>, Point)> = None;
        let what = errand("a region's close", None);
        let outcome = endpoint.attend(Some(&what), call.deadline, || {
            self.tend(endpoint, &[]);
            let mut books = self.books.lock();
            books.door_is_shut |=
                shutting.as_ref().is_some_and(|(watch, over)| over.is_reached() && !watch.fuse.has_failed());
            let (stage, (grip, rank)) = (books.stage, books.grip());
            drop(books);
            let failure = |kind, cause: std::fmt::Arguments<'_>| {
                Some(Err(Error::new(kind, format_args!("{cause}, so the memory may yet be accessed"))))
            };
            match (stage, grip) {
                (Stage::Closed, _) => Some(Ok(())),
                _ if endpoint.regions.stopped.load(Ordering::Acquire) => failure(
                    ErrorKind::Closed,
                    format_args!("rank {rank} was attached when the communicator was closed"),
                ),
                (Stage::Revoked, Grip::Unstoppable) => failure(
                    ErrorKind::Busy,
                    format_args!(
                        "rank {rank} has a graph whose copies cannot be called off, until it is destroyed"
                    ),
                ),
                (Stage::Revoked, Grip::AtTheDoor) if shutting.is_none() => {
                    self.shut_door(endpoint, call).map(|started| shutting = Some(started)).err().map(Err)
                }
                _ if !interrupt::is_late(call.deadline) => None,
                (Stage::Closing, _) => failure(
                    ErrorKind::Timeout,
                    format_args!("the waits that are queued on the region did not end in time"),
                ),
                _ => failure(
                    ErrorKind::Timeout,
                    format_args!("rank {rank} did not finish its accesses in time"),
                ),
            }
        });
        shutting.inspect(|(watch, _)| watch.fuse.set_ended(true));
        outcome
    }

    fn shut_door(&self, endpoint: &Endpoint, call: &Call<'_>) -> Result<(Arc<Watch>, Point)> {
        let (Some(gpu), Some((counters, _))) = (&endpoint.gpu, &self.counters) else {
            unreachable!("only a region with counters has a door")
        };
        gpu.device.bind()?;
        let what = call.operation(&self.group, false, None, None);
        let watch = Watch::new(endpoint, self, what, Wanted::NOTHING, Runs::Once(None), false)?;
        let fuse = watch.fuse.address()?;
        self.books.lock().watches.push(Arc::clone(&watch));
        let before = |start: &Point| watch.fuse.fly(endpoint, start, false);
        // SAFETY: the region keeps its counters and its watches until their flights are over.
        let shut = |script: &mut Script<'_>| unsafe {
            access::shut_door(gpu, script.stream, counters.address(), fuse)
        };
        let (over, queued) = Script::submit(gpu, &gpu.side()?, before, shut);
        queued.map(|()| (watch, over))
    }
}
