//! A message that is coming over the network.
//!
//! Its pieces are staged until its receive is ready for them, and from then on go straight to their place. The link
//! owns its slot: it raises `ready` as the sender would, and enters the slot to write to the receive's memory.

use std::mem::MaybeUninit;
use std::sync::Arc;

use parking_lot::Mutex;
use streamwire_proto::slot::{End, Slot};
use streamwire_proto::step::{Span, chunks_in};

use crate::ucx::Extent;

pub(crate) struct Inbound {
    pub slot: Slot,
    pub len: u64,
    /// Its bytes are fetched, and so could go to device memory.
    pub offered: bool,
    pieces: Mutex<Pieces>,
}

#[derive(Default)]
struct Pieces {
    staging: Vec<MaybeUninit<u8>>,
    target: Option<Extent>,
    /// Where the pieces end that have gone to staging, that have a place, and that have come.
    staged: u64,
    placed: u64,
    arrived: u64,
    /// How many are being written to the target.
    writing: usize,
}

/// The place of one piece, until it is [there](Inbound::land).
pub(crate) struct Place {
    pub extent: Extent,
    direct: bool,
}

/// Why a piece has no place.
pub(crate) enum Refusal {
    /// It is not the next, or the message has failed.
    Unwanted,
    NoMemory,
}

impl Inbound {
    pub fn new(len: u64, offered: bool) -> Arc<Self> {
        Arc::new(Self { slot: Slot::default(), len, offered, pieces: Mutex::default() })
    }

    pub fn is_untouched(&self) -> bool {
        self.pieces.lock().placed == 0
    }

    pub fn has_target(&self) -> bool {
        self.pieces.lock().target.is_some()
    }

    /// Has the pieces that are still to come written to their places in `target`.
    ///
    /// # Safety
    /// It is valid for that until the message has come, or until the slot is closed and no longer held.
    pub unsafe fn aim(&self, target: Extent) {
        assert_eq!(target.len as u64, self.len);
        self.pieces.lock().target.get_or_insert(target);
    }

    /// The part of a span that has gone to staging, and the address of that. It never moves or changes.
    pub fn staged(&self, span: Span) -> (usize, u64) {
        let pieces = self.pieces.lock();
        (
            pieces.staging.as_ptr() as usize + span.offset as usize,
            pieces.staged.saturating_sub(span.offset).min(span.len),
        )
    }

    pub fn place(&self, offset: u64, len: usize) -> Result<Place, Refusal> {
        let mut pieces = self.pieces.lock();
        if offset != pieces.placed || len as u64 > self.len - offset || self.slot.cause().is_some() {
            return Err(Refusal::Unwanted);
        }
        pieces.placed += len as u64;
        if let Some(extent) = pieces.target.as_ref().map(|target| target.part(offset as usize, len)) {
            if pieces.writing == 0 && !self.slot.enter(End::Owner) {
                return Err(Refusal::Unwanted);
            }
            pieces.writing += 1;
            return Ok(Place { extent, direct: true });
        }
        pieces.staging.try_reserve_exact(self.len as usize).map_err(|_| Refusal::NoMemory)?;
        pieces.staged = pieces.placed;
        let extent = Extent::on_host(pieces.staging.as_mut_ptr() as usize + offset as usize, len);
        Ok(Place { extent, direct: false })
    }

    /// Ends the writing of the oldest piece, which has come or has failed. Says whether `ready` has risen.
    pub fn land(&self, place: &Place, has_come: bool) -> bool {
        let mut pieces = self.pieces.lock();
        pieces.writing -= usize::from(place.direct);
        if place.direct && pieces.writing == 0 {
            self.slot.exit(End::Owner);
        }
        pieces.arrived += if has_come { place.extent.len as u64 } else { 0 };
        let ready = chunks_in(pieces.arrived, self.len);
        let rises = has_come && ready > self.slot.ready.value();
        rises.then(|| self.slot.ready.raise(ready)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use streamwire_proto::slot::UP;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        /// Each piece is the next one, or else claims some other place.
        #[test]
        fn whatever_pieces_come_the_message_is_whole_or_not_ready(
            len in 0..400usize,
            pieces in prop::collection::vec((0..200usize, prop::option::weighted(0.2, any::<u64>())), 1..12),
            aimed_at in 0..12usize,
        ) {
            let (inbound, mut target) = (Inbound::new(len as u64, false), vec![0xffu8; len]);
            let (message, mut sent): (Vec<_>, _) = ((0..len).map(|at| (at % 251) as u8).collect(), 0);
            for (index, (size, stray)) in pieces.into_iter().enumerate() {
                if index == aimed_at {
                    // SAFETY: the target outlives every write.
                    unsafe { inbound.aim(Extent::on_host(target.as_mut_ptr() as usize, len)) };
                }
                let size = if stray.is_none() && index % 2 == 0 { size.min(len - sent) } else { size };
                let place = inbound.place(stray.unwrap_or(sent as u64), size);
                prop_assert_eq!(place.is_ok(), stray.is_none() && sent + size <= len);
                if let Ok(place) = place {
                    // SAFETY: the place is as long as the piece.
                    unsafe { std::ptr::copy(message[sent..].as_ptr(), place.extent.address as *mut u8, size) };
                    inbound.land(&place, true);
                    sent += size;
                    prop_assert_eq!(inbound.slot.ready.value() == UP, sent == len);
                }
            }
            let (address, staged) = inbound.staged(Span { offset: 0, len: len as u64 });
            // SAFETY: that many bytes have been staged, and the target has room for the whole message.
            unsafe { std::ptr::copy(address as *const u8, target.as_mut_ptr(), staged as usize) };
            prop_assert_eq!(&target[..sent], &message[..sent]);
            prop_assert!(target[sent..].iter().all(|&byte| byte == 0xff));
        }
    }

    #[test]
    fn a_receive_that_fails_keeps_its_buffer_only_for_the_pieces_under_way() {
        let (inbound, mut target) = (Inbound::new(8, true), [0u8; 8]);
        // SAFETY: nothing is written.
        unsafe { inbound.aim(Extent::on_host(target.as_mut_ptr() as usize, 8)) };
        let places = [0, 2].map(|offset| inbound.place(offset, 2).ok().unwrap());
        inbound.slot.close(1);
        assert!(inbound.place(4, 2).is_err());
        for place in &places {
            assert!(inbound.slot.is_held(End::Visitor));
            inbound.land(place, true);
        }
        assert!(!inbound.slot.is_held(End::Visitor));
    }
}
