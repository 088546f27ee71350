//! One rank's part in one step: its choices, its buffers, and the checks of what it receives.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fastrand::Rng;
use streamwire::{Buffer, Comm, CpuStream, Layout, Memory, Result, Status};

use super::{Pace, vigil};
use crate::ledger::{Page, Row, until};
use crate::pattern::{assert_same, pattern};

/// What a buffer holds before it is received into.
const BLANK: u8 = 0xa5;
/// The bytes on either side of a buffer, which no transfer may touch.
const MARGIN: usize = 24;
const TAGS_PER_STEP: u64 = 8;

/// The bytes that a transfer is given, and the allocation around them.
pub struct Slab {
    pub view: Buffer<u8>,
    whole: Buffer<u8>,
}

pub struct Turn<'a> {
    pub comm: &'a Comm,
    pub ledger: &'static Page,
    pub step: u64,
    pub pace: Pace,
    /// The ranks that take part, and this rank's index among them.
    pub cast: &'a [usize],
    pub place: usize,
    /// Which of the cast this rank will never lose.
    pub companions: Vec<usize>,
    /// All of the cast have to draw from it alike.
    pub shared: Rng,
    pub own: Rng,
    /// Where this rank queues its calls, if not on its thread.
    pub stream: Option<CpuStream>,
    /// Each with whether it is on the heap.
    pub buffers: Vec<(Buffer<u8>, bool)>,
}

impl Turn<'_> {
    fn row(&self) -> &'static Row {
        &self.ledger.rows[self.comm.rank()]
    }

    pub fn leads(&self) -> bool {
        self.place == 0
    }

    /// The other one of two.
    pub fn peer(&self) -> usize {
        self.cast[1 - self.place]
    }

    /// A tag that no other step uses.
    pub fn tag(&self, index: usize) -> u32 {
        (self.step * TAGS_PER_STEP + index as u64 % TAGS_PER_STEP) as u32
    }

    /// The bytes of what `sender` sends as its `index`-th message of this step.
    pub fn message(&self, sender: usize, index: usize, len: usize) -> Vec<u8> {
        pattern(len, self.step << 24 | (index as u64) << 4 | sender as u64)
    }

    /// An inline, eager or long length, or one at the edge between them.
    pub fn len(&mut self) -> usize {
        match self.shared.u32(..if self.pace.tight { 15 } else { 20 }) {
            0..6 => self.shared.usize(1..=1024),
            6..10 => self.shared.usize(1025..=16 << 10),
            10..13 => [1, 1024, 1025, 16 << 10, (16 << 10) + 1][self.shared.usize(..5)],
            13..15 => self.shared.usize(16 << 10..40 << 10),
            15..19 => self.shared.usize(40 << 10..300 << 10),
            _ => self.shared.usize(1 << 20..3 << 20),
        }
    }

    pub fn rounds(&mut self) -> usize {
        if self.pace.tight { 150 } else { self.shared.usize(1..4) }
    }

    /// For a step that needs a stream.
    pub fn any_stream(&mut self) -> Result<CpuStream> {
        let stream = self.stream.take().map_or_else(CpuStream::new, Ok)?;
        Ok(self.stream.insert(stream).clone())
    }

    /// Whether to make a call on borrowed memory. That cannot time out while a stopped peer is copying.
    pub fn borrows(&mut self) -> bool {
        !self.pace.timed && self.stream.is_none() && self.own.bool()
    }

    /// A blank buffer in ordinary or shared memory.
    pub fn allocate(&mut self, len: usize) -> Result<Buffer<u8>> {
        let on_heap = self.own.bool();
        let buffer = if on_heap { vec![0; len].into() } else { self.comm.alloc(len, Memory::Host)? };
        buffer.write()?.fill(BLANK);
        self.buffers.push((buffer.clone(), on_heap));
        Ok(buffer)
    }

    pub fn contiguous(&mut self, len: usize) -> Result<Slab> {
        let whole = self.allocate(len + 2 * MARGIN)?;
        Ok(Slab { view: whole.slice(MARGIN..MARGIN + len)?, whole })
    }

    /// A slab that may be strided, or a list of blocks.
    pub fn slab(&mut self, len: usize) -> Result<Slab> {
        let run = (8..200).rev().find(|&run| len.is_multiple_of(run));
        let (layout, extent) = match (self.own.u32(..6), run) {
            (0, Some(run)) => {
                let rows = len / run;
                (Layout::strided::<u8>(MARGIN, &[rows, run], &[run as isize + 3, 1])?, len + 3 * rows)
            }
            (1, _) if len > 1 => {
                let cut = self.own.usize(1..len);
                (Layout::blocks::<u8>(&[(2 * MARGIN + cut, len - cut), (MARGIN, cut)])?, len + MARGIN)
            }
            _ => return self.contiguous(len),
        };
        let whole = self.allocate(extent + 2 * MARGIN)?;
        Ok(Slab { view: whole.select(&layout)?, whole })
    }

    /// Makes `slab` this rank's `index`-th message.
    pub fn fill(&self, slab: &Slab, index: usize) -> Result<()> {
        slab.view.copy_from(&self.message(self.comm.rank(), index, slab.view.len()))
    }

    #[track_caller]
    pub fn check_bytes(&self, actual: &[u8], expected: &[u8]) {
        assert_same(actual, expected, "a wrong byte");
        self.row().checked.add(actual.len() as u64);
    }

    /// Checks that `slab` begins with `expected` and that all else is blank, and leaves it blank.
    #[track_caller]
    pub fn check(&self, slab: &Slab, expected: &[u8]) -> Result<()> {
        let mut bytes = slab.view.to_vec()?;
        self.check_bytes(&bytes[..expected.len()], expected);
        bytes[..expected.len()].fill(BLANK);
        slab.view.copy_from(&bytes)?;
        assert_same(&slab.whole.to_vec()?, &vec![BLANK; slab.whole.len()], "a write beside the message");
        Ok(())
    }

    /// Checks a receive that has succeeded against the `index`-th message of `sender`.
    #[track_caller]
    pub fn check_message(&self, slab: &Slab, status: Status, from: (usize, usize), len: usize) -> Result<()> {
        let (sender, index) = from;
        assert_eq!((status.source, status.nbytes), (Some(sender), len), "a wrong status");
        self.check(slab, &self.message(sender, index, len))
    }

    /// Waits for what is queued on the stream, if there is one.
    pub fn settle(&self) -> Result<()> {
        let Some(stream) = &self.stream else { return Ok(()) };
        if self.pace.timed {
            // A stream stays parked while a stopped peer is in one of its buffers, but the failure is due at once.
            let (through, mut outcome) = (Arc::new(AtomicBool::new(false)), Ok(()));
            let flag = Arc::clone(&through);
            stream.run((), move |()| flag.store(true, Ordering::Release))?;
            until(|| {
                outcome = self.comm.check();
                outcome.is_err() || through.load(Ordering::Acquire)
            });
            outcome?;
        }
        stream.synchronize()
    }

    /// Owns up to calls that this rank will not make because of a failure.
    pub fn or_desert<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|_| self.row().desert(self.step))
    }

    /// Runs `calls` until one of `ranks` deserts. That never ends a wait for a rank that is lost, nor one with a timeout.
    pub fn unless_deserted<T>(&mut self, ranks: &[usize], calls: impl FnOnce(&mut Self) -> T) -> T {
        let watched = ranks.iter().filter(|rank| self.companions.contains(rank) && !self.pace.timed);
        let rows = watched.map(|&rank| &self.ledger.rows[rank]).collect();
        vigil::keep(rows, self.step, || calls(self))
    }

    /// Runs calls that the whole cast gives up if any does.
    pub fn together(&mut self, calls: fn(&mut Self) -> Result<()>) -> Result<()> {
        let outcome = self.unless_deserted(self.cast, calls);
        self.or_desert(outcome)
    }
}
