//! The owner's side of accesses that come as frames. Nothing in a frame is trusted.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytemuck::{Pod, Zeroable};
use streamwire_proto::shape::Rect;

use super::exposure::{Exposure, Seat};
use super::note::{Complaint, Grip, Note, Tie};
use super::signals::{self, check_signal};
use crate::buffer::area;
use crate::buffer::storage::Location;
use crate::endpoint::Endpoint;
use crate::error::{Error, Result};
use crate::failure::Failure;
use crate::link::frame::Frame;

/// The bits of a frame's kind.
pub(super) const PUTS: u64 = 1;
pub(super) const ASKS: u64 = 2;

/// The most pieces in a frame, the length of their table, and the most bytes in them.
pub(super) const PIECES: usize = 256;
pub(super) const TABLE: u64 = (PIECES * size_of::<Piece>()) as u64;
pub(super) const LONGEST: u64 = (256 << 10) - TABLE;

/// Rows of a region. Their bytes follow those of the piece before.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Piece {
    offset: u64,
    pitch: i64,
    width: u64,
    height: u64,
}

impl Piece {
    /// The destination of `rect`, whose offsets count from `base`.
    pub fn of(rect: Rect, base: u64) -> Self {
        Self {
            offset: base + rect.offsets[1],
            pitch: rect.pitches[1],
            width: rect.width,
            height: rect.height,
        }
    }

    fn fits(self, len: usize) -> bool {
        let first = i128::from(self.offset);
        let last = first + (i128::from(self.height) - 1) * i128::from(self.pitch);
        let sizes = 1..=LONGEST;
        sizes.contains(&self.width)
            && sizes.contains(&self.height)
            && first.min(last) >= 0
            && first.max(last) + i128::from(self.width) <= len as i128
    }
}

/// A frame that has been checked. The region is kept while it lives.
pub(super) struct Request {
    pub exposure: Arc<Exposure>,
    pub seat: Arc<Seat>,
    pub puts: bool,
    /// Between the region and a row of `len` bytes, in the direction of the copy.
    pub rects: Vec<Rect>,
    pub len: usize,
    signal: Option<usize>,
    answer: Option<u64>,
}

impl Drop for Request {
    fn drop(&mut self) {
        self.seat.backlog.fetch_sub(1, Ordering::AcqRel);
    }
}

impl Request {
    fn read<'a>(&mut self, payload: &'a [u8], table: usize) -> Result<&'a [u8]> {
        let damaged = || Error::invalid("an access has come that is damaged or out of the region's bounds");
        let (table, bytes) = payload
            .split_at_checked(table)
            .filter(|_| table.is_multiple_of(size_of::<Piece>()))
            .ok_or_else(damaged)?;
        for piece in table.chunks(size_of::<Piece>()).map(bytemuck::pod_read_unaligned::<Piece>) {
            let Piece { offset, pitch, width, height } = piece;
            self.exposure.permission.check(self.puts)?;
            if !piece.fits(self.exposure.bytes.len) || self.len as u64 + width * height > LONGEST {
                return Err(damaged());
            }
            let mut rect =
                Rect { offsets: [self.len as u64, offset], pitches: [width as i64, pitch], width, height };
            if !self.puts {
                rect.offsets.reverse();
                rect.pitches.reverse();
            }
            self.rects.push(rect);
            self.len += (width * height) as usize;
        }
        self.signal.map_or(Ok(()), |signal| check_signal(signal, self.exposure.signals))?;
        (bytes.len() == if self.puts { self.len } else { 0 }).then_some(bytes).ok_or_else(damaged)
    }

    /// The addresses of the copy's source and destination, if the row is at `row`.
    pub fn ends(&self, row: usize) -> (usize, usize) {
        let region = self.exposure.bytes.address;
        if self.puts { (row, region) } else { (region, row) }
    }

    /// For once its bytes have been copied. `brought` are those of a get.
    pub fn conclude(self, endpoint: &Endpoint, brought: &[u8]) {
        if let Some(signal) = self.signal {
            // SAFETY: the signal has been checked, and these are its region's tallies.
            unsafe { signals::give(self.exposure.tallies.block.address(), signal) };
            endpoint.shared.control().ring_regions();
        }
        if let Some(number) = self.answer {
            endpoint.convey(
                &self.seat.peer,
                Frame::Answer { attachment: self.seat.tie.attachment, number },
                brought,
            );
        }
    }
}

impl Exposure {
    /// Serves no more accesses of an attachment, and tells both ranks why.
    pub(super) fn turn_out(&self, endpoint: &Endpoint, seat: &Seat, error: &Error) {
        if !seat.has_failed.swap(true, Ordering::AcqRel) {
            self.books.lock().griefs.push((seat.peer.rank, Failure::new(error.clone())));
            endpoint.confide(&seat.peer, seat.tie, Note::Failed(Complaint::of(error)));
            endpoint.shared.control().ring(None);
            endpoint.stir_regions();
        }
    }
}

impl Endpoint {
    pub(super) fn serve_access(&self, rank: u32, frame: Frame, payload: &[u8]) {
        let Frame::Access { region, attachment, number, kind, signal, table } = frame else { return };
        let Some((exposure, seat)) = self.admit_access(rank, Tie { region, attachment }) else { return };
        let (signal, answer) =
            (signal.checked_sub(1).map(|signal| signal as usize), (kind & ASKS != 0).then_some(number));
        let mut request =
            Request { exposure, seat, puts: kind & PUTS != 0, rects: Vec::new(), len: 0, signal, answer };
        let bytes = match request.read(payload, table as usize) {
            Ok(bytes) => bytes,
            Err(error) => return request.exposure.turn_out(self, &request.seat, &error),
        };
        if matches!(request.exposure.bytes.location, Location::Device(_)) {
            return self.regions.copier.submit(request, bytes.to_vec());
        }
        let mut brought = vec![0; if request.puts { 0 } else { request.len }];
        let (from, to) =
            request.ends(if request.puts { bytes.as_ptr() } else { brought.as_mut_ptr() } as usize);
        // SAFETY: each piece is within the row and the region, which the request keeps and the program has lent.
        request.rects.iter().for_each(|&rect| unsafe { area::copy_rect(from, to, rect) });
        request.conclude(self, &brought);
    }

    /// Adds to the seat's backlog.
    fn admit_access(&self, rank: u32, tie: Tie) -> Option<(Arc<Exposure>, Arc<Seat>)> {
        let exposure = self.regions.exposures.lock().get(&tie.region).cloned()?;
        let books = exposure.books.lock();
        let place = books
            .places
            .get(&(rank, tie.attachment))
            .filter(|place| place.is_granted && place.grip >= Grip::Finishing)?;
        let seat = (books.held.is_some() && !place.seat.has_failed.load(Ordering::Acquire))
            .then(|| Arc::clone(&place.seat))?;
        seat.backlog.fetch_add(1, Ordering::AcqRel);
        drop(books);
        Some((exposure, seat))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_fits_only_with_all_of_its_rows() {
        let fits = |offset, pitch, width, height| Piece { offset, pitch, width, height }.fits(100);
        assert!(fits(0, 10, 10, 10) && fits(90, -10, 10, 10) && fits(99, 0, 1, 5));
        assert!(!fits(1, 10, 10, 10) && !fits(89, -10, 10, 10) && !fits(100, 0, 1, 1));
        assert!(
            !fits(0, 0, 1, 0)
                && !fits(u64::MAX, 1, 1, 2)
                && !fits(0, i64::MIN, 1, 3)
                && !fits(0, 0, u64::MAX, 1)
        );
    }
}
