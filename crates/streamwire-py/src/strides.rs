//! Where the elements of an array lie, as its library tells it.

use pyo3::PyResult;
use streamwire::{Buffer, Field, Layout};

use crate::error::{Error, Result};

/// All in bytes, but for the shape.
#[derive(Clone)]
pub struct Strides {
    item: usize,
    /// From the array's lowest byte to its first element.
    pub first: usize,
    shape: Vec<usize>,
    steps: Vec<isize>,
}

impl Strides {
    /// `None` if the elements are contiguous, in row-major order.
    pub fn of(shape: &[isize], steps: &[isize], item: isize) -> PyResult<Option<Box<(Self, Layout)>>> {
        // The usual case is told apart without building anything.
        let extend =
            |run: isize, (&len, &step): (&isize, &isize)| run.checked_mul(len).filter(|_| step == run);
        if shape.iter().zip(steps).rev().try_fold(item, extend).is_some() {
            return Ok(None);
        }
        Self::of_strided(shape, steps, item)
    }

    #[cold]
    fn of_strided(shape: &[isize], steps: &[isize], item: isize) -> PyResult<Option<Box<(Self, Layout)>>> {
        let (item, shape): (_, Vec<_>) = (item as usize, shape.iter().map(|&len| len as usize).collect());
        let below =
            |(len, &step): (&usize, &isize)| len.saturating_sub(1).saturating_mul(step.min(0).unsigned_abs());
        let first = shape.iter().zip(steps).map(below).fold(0, usize::saturating_add);
        let layout = Layout::of_bytes(item, first, &shape, steps).map_err(Error::from)?;
        Ok((!layout.is_contiguous())
            .then(|| Box::new((Self { item, first, shape, steps: steps.into() }, layout))))
    }

    /// Those of a contiguous array.
    pub fn row_major(shape: Vec<usize>, nbytes: usize) -> Self {
        let item = nbytes.checked_div(shape.iter().product()).unwrap_or(0);
        let steps = (1..=shape.len()).map(|axis| (item * shape[axis..].iter().product::<usize>()) as isize);
        Self { item, first: 0, steps: steps.collect(), shape }
    }

    /// Whether it has a stride of zero.
    pub fn repeats(&self) -> bool {
        self.shape.iter().zip(&self.steps).any(|(&len, &step)| len > 1 && step == 0)
    }

    /// `memory` goes from the array's lowest byte to its highest.
    pub fn field(&self, memory: &Buffer<u8>) -> Result<Field> {
        Ok(Field::of_bytes(memory, self.item, self.first, &self.shape, &self.steps)?)
    }
}
