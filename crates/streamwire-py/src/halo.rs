//! Halo plans.

use parking_lot::RwLock;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use streamwire::{Border, Neighbour, PerAxis, Persistent, Stencil};

use crate::anchor::Anchor;
use crate::argument::{self, Object, Tag, Timeout, natural};
use crate::array::Array;
use crate::error::{Result, invalid};
use crate::grid::{self, Grid};
use crate::layout::Selection;
use crate::package;
use crate::persistent::call_in;
use crate::process::{Owned, call};
use crate::rank::Rank;
use crate::stream::{Named, Order};

/// An exchange with some neighbours that is set up once and runs in rounds. See ``Comm.halo`` and ``Comm.halo_of``.
///
/// Its calls are ordered like an ``exchange`` of its arrays, and can be captured in a graph. Each is for all
/// neighbours, or for one: an index into ``peers``, or on a grid a direction such as ``(0, -1)``. A direction past an
/// edge has nothing to do. A failure, a timeout included, is final at both ends.
#[pyclass(frozen, module = "streamwire")]
pub struct Halo {
    rank: Owned<Rank>,
    /// Written only to free it.
    core: Owned<RwLock<streamwire::Halo>>,
    arrays: Arrays,
    /// The peer and the direction of each.
    neighbours: Vec<(Option<usize>, Vec<isize>)>,
    /// How many axes its grid has, and how many of them a direction may cross.
    axes: (usize, usize),
}

#[derive(Default)]
struct Arrays {
    anchor: Anchor,
    some_on_host: bool,
}

impl Arrays {
    fn read(&mut self, object: Object, writes: bool) -> PyResult<Array> {
        let array = Array::of(object, writes, None)?;
        self.some_on_host |= array.producer.is_none() && array.nbytes > 0;
        self.anchor.add(object, &array, writes).map(|()| array)
    }

    /// A list of messages, or one. Each is an array, or a tuple of that and a tag.
    fn messages(&mut self, some: Object, writes: bool) -> PyResult<Vec<(Array, u32)>> {
        let all = some.cast::<PyList>().map_or_else(|_| vec![some.clone()], |list| list.iter().collect());
        let read = |message: Bound<'_, PyAny>| {
            let (array, tag) =
                if message.is_instance_of::<PyTuple>() { message.extract()? } else { (message, Tag(0)) };
            Ok((self.read(&array, writes)?, tag.0))
        };
        all.into_iter().map(read).collect()
    }
}

fn requests(halo: &streamwire::Halo, which: std::ops::Range<usize>) -> Vec<&Persistent> {
    halo.neighbours()[which].iter().flatten().collect()
}

impl Halo {
    fn new(rank: &Rank, core: streamwire::Halo, arrays: Arrays, axes: (usize, usize)) -> Self {
        let describe = |one: &Neighbour| (one.peer(), one.direction().into());
        let neighbours = core.neighbours().iter().map(describe).collect();
        Self { rank: Owned::new(rank.clone()), core: Owned::new(RwLock::new(core)), arrays, neighbours, axes }
    }

    pub fn on_grid(
        rank: &Rank,
        fields: Object,
        grid: &Grid,
        width: Option<Object>,
        corners: bool,
    ) -> PyResult<Self> {
        let read = |width: Object| natural::<usize>(width, "width", "an integer from 0 up");
        let width = width.map_or(Ok(PerAxis::from(1)), |width| grid::per_axis(width, read))?;
        let is_list = fields.is_instance_of::<PyList>() || fields.is_instance_of::<PyTuple>();
        let (py, mut arrays, mut shaped) = (fields.py(), Arrays::default(), Vec::new());
        for object in if is_list { fields.extract()? } else { vec![fields.clone()] } {
            if object.is_exact_instance_of::<Selection>() {
                return Err(PyTypeError::new_err("a field is an array with a shape, and not a selection"));
            }
            let array = arrays.read(&object, true)?;
            shaped.push((array, package::form_of(py)?.call1((object,))?.get_item(1)?.extract()?));
        }
        let (axes, stencil) = (grid.0.dims().len(), if corners { Stencil::Corners } else { Stencil::Faces });
        let core = call(py, || {
            let fields = shaped.into_iter().map(|(array, shape)| array.into_field(shape));
            Ok(rank.comm.halo(&fields.collect::<Result<Vec<_>>>()?, &grid.0, width, stencil)?)
        })?;
        Ok(Self::new(rank, core, arrays, (axes, if corners { axes } else { 1 })))
    }

    pub fn of(rank: &Rank, borders: Object) -> PyResult<Self> {
        let (mut arrays, mut listed) = (Arrays::default(), Vec::new());
        for border in borders.try_iter()? {
            let malformed = |_| PyTypeError::new_err("each border is a tuple (peer, sends, recvs)");
            let (peer, sends, recvs): (Bound<PyAny>, Bound<PyAny>, Bound<PyAny>) =
                border?.extract().map_err(malformed)?;
            listed.push((
                argument::destination(&peer)?,
                arrays.messages(&sends, false)?,
                arrays.messages(&recvs, true)?,
            ));
        }
        let core = call(borders.py(), || {
            let mut borders = Vec::new();
            for (peer, sends, recvs) in listed {
                let mut border = Border::new(peer);
                for (array, tag) in sends {
                    border = border.send(&array.into_buffer()?, tag);
                }
                for (array, tag) in recvs {
                    border = border.recv(&array.into_buffer()?, tag);
                }
                borders.push(border);
            }
            Ok(rank.comm.halo_of(borders)?)
        })?;
        Ok(Self::new(rank, core, arrays, (0, 0)))
    }

    /// The indices of the neighbours that a call is for.
    fn which(&self, neighbour: Option<Object>) -> PyResult<std::ops::Range<usize>> {
        let (count, (axes, most)) = (self.neighbours.len(), self.axes);
        let Some(neighbour) = neighbour else { return Ok(0..count) };
        if neighbour.try_iter().is_err() {
            return match natural(neighbour, "neighbour", "an index or a direction")? {
                index if index < count => Ok(index..index + 1),
                index => Err(invalid(format_args!("there is no neighbour {index}: the plan has {count}"))),
            };
        }
        let direction = grid::steps(neighbour)?;
        let crossed = direction.iter().filter(|&&step| step != 0).count();
        if direction.len() != axes
            || !(1..=most).contains(&crossed)
            || direction.iter().any(|step| !(-1..=1).contains(step))
        {
            return Err(invalid(format_args!(
                "{neighbour} is not a direction of this plan, which has {axes} axes and crosses {most} at a time"
            )));
        }
        Ok(self
            .neighbours
            .iter()
            .position(|(_, own)| *own == direction)
            .map_or(0..0, |index| index..index + 1))
    }
}

#[pymethods]
impl Halo {
    /// The rank of each neighbour, or ``NULL``.
    #[getter]
    fn peers<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.neighbours.iter().map(|&(peer, _)| argument::peer(py, peer)).collect()
    }

    /// Where each neighbour lies: -1, 0 or 1 along each axis of the grid, if there is one.
    #[getter]
    fn directions<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyTuple>>> {
        self.neighbours.iter().map(|(_, direction)| PyTuple::new(py, direction)).collect()
    }

    /// Whether ``start`` has been called for any neighbour, and its wait has not.
    #[getter]
    fn is_active(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, || Ok(self.core.get()?.read_recursive().is_active()))
    }

    /// Begin a round. It never waits. Until its wait, only read what it sends, and leave what it fills alone.
    #[pyo3(signature = (neighbour = None, *, stream = None, timeout = None))]
    fn start(
        &self,
        py: Python<'_>,
        neighbour: Option<Object>,
        stream: Option<Named>,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        let (rank, core, which) = (self.rank.get()?, self.core.get()?, self.which(neighbour)?);
        let producers = self.arrays.anchor.producers(py, &stream)?;
        self.arrays.anchor.mark_written(py)?;
        call(py, || {
            let (core, order) = (core.read_recursive(), producers.order(&rank.job, &stream)?);
            producers.lead(&rank.job, &order)?;
            call_in(
                rank,
                &order,
                timeout,
                requests(&core, which),
                |all| streamwire::start_all(all),
                |on, all| on.start_all(all),
            )
        })
    }

    /// End the round, as far as it has been started: make the stream wait until it is over, or block the thread.
    #[pyo3(signature = (neighbour = None, *, stream = None, timeout = None))]
    fn wait(
        &self,
        py: Python<'_>,
        neighbour: Option<Object>,
        stream: Option<Named>,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        let (rank, core, which) = (self.rank.get()?, self.core.get()?, self.which(neighbour)?);
        let producers = self.arrays.anchor.producers(py, &stream)?;
        call(py, || {
            let (core, order) = (core.read_recursive(), producers.order(&rank.job, &stream)?);
            call_in(
                rank,
                &order,
                timeout,
                requests(&core, which),
                |all| streamwire::wait_all(all),
                |on, all| on.wait_all(all),
            )?;
            producers.follow(&rank.job, &order, &stream)?;
            if self.arrays.some_on_host && stream.is_none() { Order::Thread.wait_for(&order) } else { Ok(()) }
        })
    }

    /// End the round if it is over by now, whatever memory it is in, and say whether it is. It never waits.
    #[pyo3(signature = (neighbour = None))]
    fn test(&self, py: Python<'_>, neighbour: Option<Object>) -> PyResult<bool> {
        let (core, which) = (self.core.get()?, self.which(neighbour)?);
        call(py, || {
            let core = core.read_recursive();
            Ok(match &core.neighbours()[which] {
                [] => Ok(true),
                [one] => one.test(),
                _ => core.test(),
            }?)
        })
    }

    /// Let go of the arrays, or raise if a round is active. Rounds that are queued finish first.
    fn free(&self, py: Python<'_>) -> PyResult<()> {
        let (core, busy) = (self.core.get()?, || invalid("free: another thread is in a call on the plan"));
        call(py, || Ok(core.try_write().ok_or_else(busy)?.free()?)).map(|()| self.arrays.anchor.release())
    }

    fn __repr__(&self) -> String {
        format!("<Halo with {} neighbours>", self.neighbours.len())
    }
}
