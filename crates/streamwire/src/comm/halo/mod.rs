//! Halo plans: persistent requests, grouped by neighbour.

pub(crate) mod field;
pub(crate) mod grid;
pub(crate) mod plan;

use std::iter::Flatten;
use std::slice::Iter;
use std::time::Duration;

use super::persistent::{self, Persistent, start_all};
use crate::error::Result;

/// An exchange with some neighbours that is set up once and runs in rounds, with all of them or with each by itself.
/// See [`Comm::halo`](crate::Comm::halo) and [`Comm::halo_of`](crate::Comm::halo_of).
///
/// A reference to it, or to one [`Neighbour`], iterates over its [`Persistent`] requests, whose rules it follows. So
/// [`OnStream::start_all`](crate::OnStream::start_all) and [`OnStream::wait_all`](crate::OnStream::wait_all) take it.
///
/// ```
/// # let comm = streamwire::init()?;
/// use streamwire::{Buffer, CpuStream, Field, Stencil};
///
/// let (ring, stream) = (Buffer::from(vec![0, 1, 2, 3, 0]), CpuStream::new()?);
/// let halo = comm.halo(&[Field::new(&ring, &[5])?], &comm.grid(&[0], true)?, 1, Stencil::Faces)?;
/// comm.on(&stream).start_all(&halo)?;
/// comm.on(&stream).wait_all(&halo)?;
/// assert_eq!(ring.to_vec()?, [3, 1, 2, 3, 1]);
/// # Ok::<(), streamwire::Error>(())
/// ```
#[derive(Debug)]
pub struct Halo {
    neighbours: Vec<Neighbour>,
}

/// The part of a [`Halo`] that concerns one neighbour. Its round needs only the peer's round for the same border.
#[derive(Debug)]
pub struct Neighbour {
    peer: Option<usize>,
    direction: Vec<isize>,
    /// How many of the requests, from the first, are sends.
    sends: usize,
    requests: Vec<Persistent>,
}

impl Halo {
    /// In the order of their borders. On a grid that is the row-major order of their directions, without those that
    /// have no rank or no width.
    pub fn neighbours(&self) -> &[Neighbour] {
        &self.neighbours
    }

    /// The neighbour in a [direction](Neighbour::direction), if the plan has one there.
    pub fn towards(&self, direction: &[isize]) -> Option<&Neighbour> {
        self.neighbours.iter().find(|one| !direction.is_empty() && one.direction == direction)
    }

    /// The sends to all neighbours.
    pub fn sends(&self) -> impl Iterator<Item = &Persistent> + Clone {
        self.neighbours.iter().flat_map(Neighbour::sends)
    }

    /// The receives from all neighbours. Starting them early lets senders write straight to the halo.
    pub fn recvs(&self) -> impl Iterator<Item = &Persistent> + Clone {
        self.neighbours.iter().flat_map(Neighbour::recvs)
    }

    /// Sets [the timeout](Persistent::set_timeout) of a thread's waits for it.
    pub fn set_timeout(&mut self, timeout: impl Into<Option<Duration>>) {
        let (timeout, all) = (timeout.into(), self.neighbours.iter_mut().flat_map(|one| &mut one.requests));
        all.for_each(|request| request.set_timeout(timeout));
    }

    /// [Frees](Persistent::free) all of its requests, or none if one is active. Dropping it frees them too.
    pub fn free(&mut self) -> Result<()> {
        self.into_iter().try_for_each(Persistent::check_free)?;
        self.neighbours.iter_mut().flat_map(|one| &mut one.requests).try_for_each(Persistent::free)
    }
}

impl Neighbour {
    /// Its rank, or `None` for the null peer.
    pub fn peer(&self) -> Option<usize> {
        self.peer
    }

    /// Where it lies: -1, 0 or 1 along each axis of the grid. It is empty in a plan that has no grid.
    pub fn direction(&self) -> &[isize] {
        &self.direction
    }

    /// The sends to it, one for each field.
    pub fn sends(&self) -> &[Persistent] {
        &self.requests[..self.sends]
    }

    /// The receives from it, one for each field.
    pub fn recvs(&self) -> &[Persistent] {
        &self.requests[self.sends..]
    }
}

macro_rules! from_a_thread {
    ($($type:ty),+) => {$(
        impl $type {
            /// Begins a round, and never waits. Until its wait, what it sends may only be read, and what it receives
            /// into may not be used.
            pub fn start(&self) -> Result<()> {
                start_all(self)
            }

            /// Blocks until what has been started of it is over.
            pub fn wait(&self) -> Result<()> {
                persistent::wait_for(self)
            }

            /// Like [`Self::wait`], but gives `false`, and leaves the round open, instead of waiting.
            pub fn test(&self) -> Result<bool> {
                persistent::test_all(self)
            }

            /// Whether any of its requests [is active](Persistent::is_active).
            pub fn is_active(&self) -> bool {
                self.into_iter().any(Persistent::is_active)
            }
        }
    )+};
}

from_a_thread!(Halo, Neighbour);

impl<'a> IntoIterator for &'a Halo {
    type Item = &'a Persistent;
    type IntoIter = Flatten<Iter<'a, Neighbour>>;

    fn into_iter(self) -> Self::IntoIter {
        self.neighbours.iter().flatten()
    }
}

impl<'a> IntoIterator for &'a Neighbour {
    type Item = &'a Persistent;
    type IntoIter = Iter<'a, Persistent>;

    fn into_iter(self) -> Self::IntoIter {
        self.requests.iter()
    }
}
