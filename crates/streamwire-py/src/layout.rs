//! Layouts that a program makes, and what they select of an array.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::argument::{Natural, Object, natural};
use crate::array::Array;
use crate::error::{Error, invalid};
use crate::keep::{self, View};
use crate::package;

/// Which bytes of a region or an array a transfer moves, and in what order. It can be used any number of times.
///
/// Every offset, length and stride counts items of ``itemsize`` bytes, and so bytes unless that is given.
#[pyclass(frozen, module = "streamwire")]
pub struct Layout(pub streamwire::Layout);

/// Some bytes of an array, which a transfer takes in its place. Get one from ``Layout.select``.
#[pyclass(frozen, module = "streamwire")]
pub struct Selection {
    /// What it selects from.
    #[pyo3(get)]
    array: Py<PyAny>,
    layout: streamwire::Layout,
}

impl Selection {
    pub fn read(&self, py: Python<'_>, writes: bool, stream: Option<usize>) -> PyResult<Array> {
        Array::of(self.array.bind(py), writes, stream)?.select(&self.layout)
    }

    /// The array of a selection, or else the object itself.
    pub fn whole<'py>(object: Object<'_, 'py>) -> Bound<'py, PyAny> {
        object.cast_exact::<Self>().map_or(object, |this| this.get().array.bind(object.py())).clone()
    }
}

/// Lends a list of integers from 0 up.
fn with_naturals<T>(list: Object, what: &str, body: impl FnOnce(&[usize]) -> PyResult<T>) -> PyResult<T> {
    let array = package::integers(list.py())?.call1((list, what))?;
    let view = View::of(&array, false)?;
    let (address, len) = (view.address.cast::<usize>(), view.nbytes as usize / size_of::<usize>());
    view.release(list.py());
    // SAFETY: `array` is alive, and is aligned and contiguous words. NumPy does not resize one that is referred to.
    let words = if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(address, len) } };
    if (words.iter().fold(0, |all, word| all | word) as isize) < 0 {
        return Err(invalid(format_args!("{what} must be from 0 to 2**63 - 1")));
    }
    body(words)
}

fn size(itemsize: Option<Object>) -> PyResult<usize> {
    match itemsize.map_or(Ok(1), |size| natural(size, "itemsize", "a positive integer"))? {
        0 => Err(invalid("itemsize must be a positive integer, not 0")),
        size => Ok(size),
    }
}

impl Layout {
    fn new(layout: streamwire::Result<streamwire::Layout>) -> PyResult<Self> {
        Ok(Self(layout.map_err(Error::from)?))
    }
}

#[pymethods]
impl Layout {
    /// An array whose first item is at ``offset``, in row-major order.
    ///
    /// Strides may be negative, in any order, and for a source zero.
    #[staticmethod]
    #[pyo3(signature = (shape, strides, offset = None, *, itemsize = None))]
    #[pyo3(text_signature = "(shape, strides, offset=0, *, itemsize=1)")]
    fn strided(
        shape: Vec<Natural>,
        strides: Object,
        offset: Option<Object>,
        itemsize: Option<Object>,
    ) -> PyResult<Self> {
        let (item, shape): (_, Vec<_>) = (size(itemsize)?, shape.iter().map(|len| len.0).collect());
        let step = |stride: PyResult<Bound<PyAny>>| {
            natural(&stride?, "a stride", "an integer of 64 bits")
                .map(|step: isize| step.saturating_mul(item as isize))
        };
        let strides = strides.try_iter()?.map(step).collect::<PyResult<Vec<_>>>()?;
        let first: usize =
            offset.map_or(Ok(0), |offset| natural(offset, "offset", "an integer from 0 up"))?;
        Self::new(streamwire::Layout::of_bytes(item, first.saturating_mul(item), &shape, &strides))
    }

    /// Blocks that begin at ``starts`` and have ``lengths``, both NumPy arrays or lists. Neighbours move as one.
    #[staticmethod]
    #[pyo3(signature = (starts, lengths, *, itemsize = None))]
    #[pyo3(text_signature = "(starts, lengths, *, itemsize=1)")]
    fn blocks(starts: Object, lengths: Object, itemsize: Option<Object>) -> PyResult<Self> {
        let item = size(itemsize)?;
        with_naturals(starts, "starts", |starts| {
            with_naturals(lengths, "lengths", |lengths| {
                if lengths.len() != starts.len() {
                    return Err(invalid(format_args!(
                        "there are {} starts and {} lengths",
                        starts.len(),
                        lengths.len()
                    )));
                }
                Self::new(streamwire::Layout::blocks_of(
                    item,
                    starts.iter().copied().zip(lengths.iter().copied()),
                ))
            })
        })
    }

    /// Blocks of one ``length`` that begin at ``starts``. With a row's size as ``itemsize``, those are rows' numbers.
    #[staticmethod]
    #[pyo3(signature = (starts, length = None, *, itemsize = None))]
    #[pyo3(text_signature = "(starts, length=1, *, itemsize=1)")]
    fn indexed(starts: Object, length: Option<Object>, itemsize: Option<Object>) -> PyResult<Self> {
        let item = size(itemsize)?;
        let len: usize = length.map_or(Ok(1), |len| natural(len, "length", "an integer from 0 up"))?;
        with_naturals(starts, "starts", |starts| Self::new(streamwire::Layout::indexed_of(item, starts, len)))
    }

    /// How many bytes it selects.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.nbytes()
    }

    /// The lowest byte that it selects, and the end of the highest.
    #[getter]
    fn bounds(&self) -> (usize, usize) {
        (self.0.bounds().start, self.0.bounds().end)
    }

    /// These bytes of a contiguous array, without a copy. Every call but a channel's takes them as an array.
    fn select(&self, array: Object) -> PyResult<Selection> {
        if array.is_exact_instance_of::<Selection>() {
            return Err(PyTypeError::new_err("a layout selects from an array, and not from a selection"));
        }
        let selection = Selection { array: array.clone().unbind(), layout: self.0.clone() };
        keep::releasing(array.py(), || selection.read(array.py(), false, None).map(drop)).map(|()| selection)
    }

    fn __repr__(&self) -> String {
        format!("<Layout of {} bytes within {:?}>", self.nbytes(), self.0.bounds())
    }
}
