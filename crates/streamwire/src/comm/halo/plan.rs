//! Makes halo plans: a grid and its fields become borders, and those become persistent requests.

use bytemuck::Pod;

use super::field::Field;
use super::grid::{Grid, PerAxis};
use super::{Halo, Neighbour};
use crate::address::Destination;
use crate::buffer::Buffer;
use crate::comm::Comm;
use crate::error::{Error, Result};
use crate::group::Traffic;

/// Which neighbours on a grid a rank exchanges with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stencil {
    /// The two along each axis. The edges and corners of the halo stay as they are.
    Faces,
    /// Those across edges and corners too.
    Corners,
}

/// What a rank exchanges with one neighbour, for [`Comm::halo_of`].
#[derive(Clone, Debug)]
pub struct Border {
    peer: Option<usize>,
    direction: Vec<isize>,
    /// With their tags.
    sends: Vec<(Buffer<u8>, u32)>,
    recvs: Vec<(Buffer<u8>, u32)>,
}

impl Border {
    /// One with nothing to exchange yet. The peer may be this rank, the null peer, or that of another border.
    pub fn new(peer: impl Into<Destination>) -> Self {
        Self { peer: peer.into().0, direction: Vec::new(), sends: Vec::new(), recvs: Vec::new() }
    }

    /// Adds a send. Those with one peer and tag meet the peer's receives in order.
    #[must_use]
    pub fn send<T: Pod>(mut self, data: &Buffer<T>, tag: u32) -> Self {
        self.sends.push((data.as_bytes(), tag));
        self
    }

    /// Adds a receive, which is as long as its send.
    #[must_use]
    pub fn recv<T: Pod>(mut self, into: &Buffer<T>, tag: u32) -> Self {
        self.recvs.push((into.as_bytes(), tag));
        self
    }
}

/// The borders of some fields, in row-major order of their directions. A message's tag is the number of the direction
/// in which it travels, so it tells apart two neighbours that are one rank.
fn borders(fields: &[Field], grid: &Grid, width: PerAxis<usize>, stencil: Stencil) -> Result<Vec<Border>> {
    let axes = grid.dims().len() as u32;
    let (widths, last) = (width.spread("width", axes as usize)?, 3u32.pow(axes) - 1);
    fields.iter().try_for_each(|field| field.check(&widths))?;
    let mut borders = Vec::new();
    for tag in 0..=last {
        let direction: Vec<_> =
            (0..axes).rev().map(|place| (tag / 3u32.pow(place) % 3) as isize - 1).collect();
        let crossed = || direction.iter().zip(&widths).filter(|&(&step, _)| step != 0);
        let most = if stencil == Stencil::Faces { 1 } else { widths.len() };
        let has_halo = (1..=most).contains(&crossed().count()) && crossed().all(|(_, &width)| width > 0);
        let Some(peer) = grid.neighbour(&direction)?.filter(|_| has_halo) else { continue };
        let border = fields.iter().try_fold(Border::new(peer), |border, field| {
            field
                .boxes(&direction, &widths)
                .map(|[inner, outer]| border.send(&inner, tag).recv(&outer, last - tag))
        })?;
        borders.push(Border { direction, ..border });
    }
    Ok(borders)
}

/// Fails if a receive shares a byte with any other message, since the two could then not run side by side.
fn check_apart(borders: &[Border]) -> Result<()> {
    let mut all = Vec::new();
    for (index, border) in borders.iter().enumerate().filter(|(_, border)| border.peer.is_some()) {
        for (messages, receives) in [(&border.sends, false), (&border.recvs, true)] {
            all.extend(
                messages.iter().map(|(buffer, _)| (buffer.view().bytes().footprint(), receives, index)),
            );
        }
    }
    all.sort_by_key(|(bytes, ..)| bytes.range.start);
    for (place, (bytes, receives, index)) in all.iter().enumerate() {
        let mut near = all[place + 1..].iter().take_while(|(other, ..)| other.range.start < bytes.range.end);
        if let Some((.., other)) = near.find(|(other, too, _)| (receives | too) && bytes.overlaps(other)) {
            let (into, of) = if *receives { (index, other) } else { (other, index) };
            return Err(Error::invalid(format_args!(
                "a receive from neighbour {into} overlaps another message, of neighbour {of}"
            )));
        }
    }
    Ok(())
}

impl Comm {
    /// Plans the exchange that fills the outer `width` layers of each field from the neighbours on a grid. At an edge
    /// of the grid that does not wrap round, they stay as they are.
    ///
    /// It does not wait for any peer. Ranks make the plans of one communicator in the same order.
    pub fn halo(
        &self,
        fields: &[Field],
        grid: &Grid,
        width: impl Into<PerAxis<usize>>,
        stencil: Stencil,
    ) -> Result<Halo> {
        if !grid.is_of(self) {
            return Err(Error::invalid("halo: the grid is of another communicator or rank"));
        }
        self.halo_of(borders(fields, grid, width.into(), stencil).map_err(|error| error.in_call("halo"))?)
    }

    /// Like [`Self::halo`], with a neighbour for each border. No receive may overlap another message.
    pub fn halo_of(&self, borders: impl IntoIterator<Item = Border>) -> Result<Halo> {
        let borders: Vec<_> = borders.into_iter().collect();
        self.check_open("halo")?;
        borders
            .iter()
            .flat_map(|border| border.peer)
            .try_for_each(|peer| self.job_rank("halo", peer).map(drop))?;
        check_apart(&borders).map_err(|error| error.in_call("halo"))?;
        let comm = Self { context: Traffic::Halo.beside(self.context), ..self.clone() };
        let neighbour = |Border { peer, direction, sends, recvs }| {
            let make = |sends| {
                let comm = &comm;
                move |(buffer, tag): &_| {
                    comm.persistent("halo", buffer, None, (sends, peer.into(), Some(*tag)))
                }
            };
            let requests = sends.iter().map(make(true)).chain(recvs.iter().map(make(false)));
            Ok(Neighbour { peer, direction, sends: sends.len(), requests: requests.collect::<Result<_>>()? })
        };
        Ok(Halo { neighbours: borders.into_iter().map(neighbour).collect::<Result<_>>()? })
    }
}
