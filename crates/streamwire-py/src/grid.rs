//! A communicator's ranks as a Cartesian grid.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use streamwire::PerAxis;

use crate::argument::{self, Natural};
use crate::error::{Error, invalid};

/// The ranks of a communicator in row-major order, as one of them sees them. Get one from ``Comm.grid``.
#[pyclass(frozen, module = "streamwire")]
pub struct Grid(pub streamwire::Grid);

/// One value for all axes, or a sequence with one for each.
pub fn per_axis<'py, T>(
    value: &Bound<'py, PyAny>,
    read: impl Fn(&Bound<'py, PyAny>) -> PyResult<T>,
) -> PyResult<PerAxis<T>> {
    match value.try_iter() {
        Ok(each) => each.map(|one| read(&one?)).collect::<PyResult<Vec<_>>>().map(PerAxis::from),
        Err(_) => read(value).map(PerAxis::from),
    }
}

/// A step along each axis.
pub fn steps(list: &Bound<'_, PyAny>) -> PyResult<Vec<isize>> {
    list.try_iter()?.map(|step| argument::natural(&step?, "a step", "an integer of 64 bits")).collect()
}

#[pymethods]
impl Grid {
    /// The number of ranks along each axis.
    #[getter]
    fn dims<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.dims())
    }

    /// Whether each axis wraps round.
    #[getter]
    fn periodic<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.periodic())
    }

    /// This rank's place.
    #[getter]
    fn coords<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.coords())
    }

    /// The place of a rank.
    fn coords_of<'py>(&self, py: Python<'py>, rank: Natural) -> PyResult<Bound<'py, PyTuple>> {
        let absent = || invalid(format_args!("the grid has no rank {}", rank.0));
        PyTuple::new(py, self.0.coords_of(rank.0).ok_or_else(absent)?)
    }

    /// The rank that is this far away along each axis, or ``NULL`` past an edge that does not wrap round.
    fn neighbour<'py>(&self, offset: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        argument::peer(offset.py(), self.0.neighbour(&steps(offset)?).map_err(Error::from)?)
    }

    fn __repr__(&self) -> String {
        format!("<Grid of {:?} ranks, this one at {:?}>", self.0.dims(), self.0.coords())
    }
}
