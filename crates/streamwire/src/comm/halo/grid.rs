//! A communicator's ranks as a Cartesian grid.

use crate::comm::Comm;
use crate::error::{Error, Result};

/// The most axes that a [`Grid`] has.
pub const MAX_AXES: usize = 8;

/// One value for all axes of a [`Grid`], or an array, slice or `Vec` with one for each.
#[derive(Clone, Debug)]
pub struct PerAxis<T>(Result<Vec<T>, T>);

impl<T> From<T> for PerAxis<T> {
    fn from(all: T) -> Self {
        Self(Err(all))
    }
}

impl<T> From<Vec<T>> for PerAxis<T> {
    fn from(each: Vec<T>) -> Self {
        Self(Ok(each))
    }
}

impl<T: Clone> From<&[T]> for PerAxis<T> {
    fn from(each: &[T]) -> Self {
        Self(Ok(each.into()))
    }
}

impl<T, const N: usize> From<[T; N]> for PerAxis<T> {
    fn from(each: [T; N]) -> Self {
        Self(Ok(each.into()))
    }
}

impl<T: Clone> PerAxis<T> {
    pub(super) fn spread(self, name: &str, axes: usize) -> Result<Vec<T>> {
        let each = self.0.unwrap_or_else(|all| vec![all; axes]);
        match each.len() {
            len if len == axes => Ok(each),
            len => Err(Error::invalid(format_args!("the grid has {axes} axes, and `{name}` is for {len}"))),
        }
    }
}

/// The ranks of a communicator in row-major order, as one of them sees them. See [`Comm::grid`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grid {
    dims: Vec<usize>,
    periodic: Vec<bool>,
    coords: Vec<usize>,
}

/// `count` factors of `product`, none above `most`, with the largest first and as small as they can be.
fn factors(product: usize, count: usize, most: usize) -> Option<Vec<usize>> {
    if count == 0 {
        return (product == 1).then(Vec::new);
    }
    let mut divisors = (1..=most.min(product)).filter(|&first| product.is_multiple_of(first));
    divisors.find_map(|first| Some([vec![first], factors(product / first, count - 1, first)?].concat()))
}

impl Comm {
    /// Arranges the ranks along axes of these lengths, which multiply to their number. Those that are 0 are chosen,
    /// as evenly as can be and the longest first. It is a local call.
    pub fn grid(&self, dims: &[usize], periodic: impl Into<PerAxis<bool>>) -> Result<Grid> {
        Grid::new(self.rank(), self.size(), dims, periodic.into()).map_err(|error| error.in_call("grid"))
    }
}

impl Grid {
    fn new(rank: usize, size: usize, dims: &[usize], periodic: PerAxis<bool>) -> Result<Self> {
        let axes = dims.len();
        if !(1..=MAX_AXES).contains(&axes) {
            return Err(Error::invalid(format_args!("a grid has 1 to {MAX_AXES} axes, not {axes}")));
        }
        let free = dims.iter().filter(|&&len| len == 0).count();
        let divide = |left: usize, &len: &usize| left.is_multiple_of(len).then(|| left / len);
        let left = dims.iter().filter(|&&len| len > 0).try_fold(size, divide);
        let misfit = || Error::invalid(format_args!("{dims:?} does not multiply to the {size} ranks"));
        let mut chosen = left.and_then(|left| factors(left, free, left)).ok_or_else(misfit)?.into_iter();
        let dims = dims.iter().flat_map(|&len| if len == 0 { chosen.next() } else { Some(len) }).collect();
        let grid = Self { dims, periodic: periodic.spread("periodic", axes)?, coords: Vec::new() };
        Ok(Self { coords: grid.coords_of(rank).expect("the rank is one of them"), ..grid })
    }

    /// The number of ranks along each axis.
    pub fn dims(&self) -> &[usize] {
        &self.dims
    }

    /// Whether each axis wraps round.
    pub fn periodic(&self) -> &[bool] {
        &self.periodic
    }

    /// This rank's place.
    pub fn coords(&self) -> &[usize] {
        &self.coords
    }

    /// The place of a rank, if there is one of that number.
    pub fn coords_of(&self, mut rank: usize) -> Option<Vec<usize>> {
        let mut coords = self.dims.clone();
        coords.iter_mut().rev().for_each(|len| (*len, rank) = (rank % *len, rank / *len));
        (rank == 0).then_some(coords)
    }

    /// The rank that is this far away along each axis. Past an edge that does not wrap round it is `None`, which as a
    /// peer is the null peer.
    pub fn neighbour(&self, offset: &[isize]) -> Result<Option<usize>> {
        let offset = PerAxis::<isize>::from(offset).spread("offset", self.dims.len())?;
        Ok(offset.into_iter().enumerate().try_fold(0, |rank, (axis, step)| {
            let (len, at) = (self.dims[axis] as i128, self.coords[axis] as i128 + step as i128);
            let exists = self.periodic[axis] || (0..len).contains(&at);
            exists.then(|| rank * len as usize + at.rem_euclid(len) as usize)
        }))
    }

    /// Whether `comm` could have made it.
    pub(super) fn is_of(&self, comm: &Comm) -> bool {
        self.dims.iter().product::<usize>() == comm.size()
            && self.coords_of(comm.rank()).as_ref() == Some(&self.coords)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn free_axes_share_the_ranks_evenly() {
        let dims = |size, dims: &[usize]| Grid::new(0, size, dims, false.into()).map(|grid| grid.dims).ok();
        assert_eq!(dims(8, &[0; 3]), Some(vec![2, 2, 2]));
        assert_eq!(dims(72, &[0; 2]), Some(vec![9, 8]));
        assert_eq!(dims(7, &[0; 3]), Some(vec![7, 1, 1]));
        assert_eq!(dims(24, &[0, 4, 0]), Some(vec![3, 4, 2]));
        assert_eq!(dims(1 << 20, &[0; 8]), Some(vec![8, 8, 8, 8, 4, 4, 4, 4]));
        assert_eq!([dims(6, &[4, 0]), dims(6, &[3, 1]), dims(6, &[usize::MAX; 2])], [None, None, None]);
    }

    #[test]
    fn neighbours_wrap_round_only_where_they_are_meant_to() -> Result<()> {
        let grid = Grid::new(5, 6, &[2, 3], [false, true].into())?;
        assert_eq!(
            (grid.coords(), grid.coords_of(3), grid.coords_of(6)),
            (&[1, 2][..], Some(vec![1, 0]), None)
        );
        let found = [[1, 0], [-1, 0], [0, 1], [-1, -7], [0, isize::MAX]].map(|at| grid.neighbour(&at).ok());
        assert_eq!(found, [None, Some(2), Some(3), Some(1), Some(3)].map(Some));
        Ok(())
    }
}
