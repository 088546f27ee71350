//! Where an array's bytes are, and which stream they are ordered on.

use std::ffi::CStr;
use std::sync::atomic::{AtomicPtr, Ordering};

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict};
use streamwire::{Buffer, Field, Layout, Whereabouts};

use crate::error::{Result, invalid};
use crate::keep::{Keep, Reference, View};
use crate::layout::Selection;
use crate::memory::Allocation;
use crate::strides::Strides;
use crate::{numpy, package};

/// The bits of `streamwire._arrays.Facts`, which explains them.
const DEVICE: u32 = 1;
const READ_ONLY: u32 = 2;
const BOTH_WAYS: u32 = 4;
const FREES: u32 = 8;
const CURRENT: u32 = 16;
const GPU: u32 = 32;

/// An array that has been looked at, and is kept alive.
pub struct Array {
    /// Of its lowest byte, or of the array that it is selected from.
    pub address: usize,
    pub nbytes: usize,
    spread: Spread,
    /// The handle of the stream that a device array is ordered on.
    pub producer: Option<usize>,
    flags: u32,
    holder: Holder,
}

/// How its bytes lie from that address on.
enum Spread {
    /// In row-major order.
    Contiguous,
    Strided(Box<(Strides, Layout)>),
    Selected(Layout),
}

enum Holder {
    Python(Keep),
    /// Memory of `Comm.alloc`.
    Library(Buffer<u8>),
}

/// A shape, its strides in bytes, and the size of an element.
type Form = (Vec<isize>, Vec<isize>, isize);

impl Array {
    /// `stream` is the handle of the CUDA stream that the call names.
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>, writes: bool, stream: Option<usize>) -> PyResult<Self> {
        let Some((address, nbytes)) = numpy::plain(object)? else { return Self::ask(object, writes, stream) };
        let holder = Holder::Python(Keep::new(Reference::Object(object.clone().unbind()), nbytes));
        Ok(Self { address, nbytes, spread: Spread::Contiguous, producer: None, flags: 0, holder })
    }

    /// Goes through the buffer protocol, or the reader of its library.
    fn ask(object: &Bound<'_, PyAny>, writes: bool, stream: Option<usize>) -> PyResult<Self> {
        let py = object.py();
        let reader = package::readers(py)?.cast::<PyDict>()?.get_item(object.get_type())?;
        let array = match &reader {
            Some(is_numpy) if is_numpy.is_exact_instance_of::<PyBool>() => {
                Self::of_buffer(object, is_numpy.is_truthy()?)
            }
            _ => {
                if let Ok(selection) = object.cast_exact::<Selection>() {
                    return selection.get().read(py, writes, stream);
                }
                let facts =
                    reader.as_ref().map_or_else(|| package::read(py), Ok)?.call1((object, writes, stream))?;
                match facts.cast_exact::<PyBool>() {
                    Ok(is_numpy) => Self::of_buffer(object, is_numpy.is_true()),
                    Err(_) => Self::of_facts(&facts),
                }
            }
        }?;
        if array.address == 0 && array.nbytes > 0 {
            return Err(invalid(format_args!("this {} has no memory", object.get_type().name()?)));
        }
        if writes && array.is_read_only() {
            return Err(invalid(format_args!(
                "cannot receive into a read-only {}",
                object.get_type().name()?
            )));
        }
        if writes && matches!(&array.spread, Spread::Strided(both) if both.0.repeats()) {
            return Err(invalid("cannot receive into a broadcast array, whose elements share memory"));
        }
        Ok(array)
    }

    fn of_facts(facts: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (address, nbytes, flags, stream, strides, owner): (
            usize,
            usize,
            u32,
            usize,
            Option<Form>,
            Bound<PyAny>,
        ) = facts.extract()?;
        let holder = match owner.cast_exact::<Allocation>() {
            Ok(allocation) => Holder::Library(allocation.get().0.get()?.clone()),
            Err(_) if flags & FREES != 0 => {
                Holder::Python(Keep::new(Reference::Freeing(owner.unbind()), nbytes))
            }
            Err(_) => Holder::Python(Keep::new(Reference::Object(owner.unbind()), nbytes)),
        };
        let strides =
            strides.map_or(Ok(None), |(shape, strides, item)| Strides::of(&shape, &strides, item))?;
        let producer = (flags & DEVICE != 0).then_some(stream);
        Ok(Self { address, nbytes, spread: Spread::Contiguous, producer, flags, holder }.with(strides))
    }

    /// For one that has the address of its first element so far.
    #[inline]
    fn with(self, strides: Option<Box<(Strides, Layout)>>) -> Self {
        let Some(both) = strides else { return self };
        let address = if self.address == 0 { 0 } else { self.address.wrapping_sub(both.0.first) };
        Self { address, spread: Spread::Strided(both), ..self }
    }

    fn of_buffer(object: &Bound<'_, PyAny>, is_numpy: bool) -> PyResult<Self> {
        let of_objects =
            || PyTypeError::new_err("an array of Python objects is not plain bytes: use a channel");
        if is_numpy && holds_objects(object)? {
            return Err(of_objects());
        }
        let view = View::of(object, !is_numpy)?;
        let View { address, nbytes, itemsize, read_only, ndim, format, shape, strides, .. } = *view;
        let holder = Holder::Python(Keep::new(Reference::View(view), nbytes as usize));
        // SAFETY: a format is a C string that lives as long as its view.
        if !format.is_null() && unsafe { CStr::from_ptr(format) }.to_bytes().ends_with(b"O") {
            return Err(of_objects());
        }
        let strides = if ndim == 0 || strides.is_null() {
            None
        } else {
            // SAFETY: both have an entry for each dimension, and live as long as the view.
            let [shape, strides] =
                [shape, strides].map(|list| unsafe { std::slice::from_raw_parts(list, ndim as usize) });
            Strides::of(shape, strides, itemsize)?
        };
        let flags = if read_only == 0 { 0 } else { READ_ONLY };
        let (address, nbytes) = (address as usize, nbytes as usize);
        Ok(Self { address, nbytes, spread: Spread::Contiguous, producer: None, flags, holder }.with(strides))
    }

    pub fn select(self, layout: &Layout) -> PyResult<Self> {
        let (end, len) = (layout.bounds().end, self.nbytes);
        match self.spread {
            Spread::Contiguous if end <= len => {
                Ok(Self { nbytes: layout.nbytes(), spread: Spread::Selected(layout.clone()), ..self })
            }
            Spread::Contiguous => {
                Err(invalid(format_args!("the layout ends at byte {end}, and the array has {len}")))
            }
            _ => Err(invalid("a layout selects only from an array that is contiguous, in row-major order")),
        }
    }

    pub fn layout(&self) -> Option<&Layout> {
        match &self.spread {
            Spread::Contiguous => None,
            Spread::Strided(both) => Some(&both.1),
            Spread::Selected(layout) => Some(layout),
        }
    }

    pub fn is_read_only(&self) -> bool {
        self.flags & READ_ONLY != 0
    }

    /// Whether its stream is that of every device array of its type.
    pub fn is_on_current_stream(&self) -> bool {
        self.flags & CURRENT != 0
    }

    /// Whether its producer has to wait for a transfer that is on another stream.
    pub fn orders_both_ways(&self) -> bool {
        self.flags & BOTH_WAYS != 0
    }

    pub fn order_both_ways(&mut self) {
        self.flags |= BOTH_WAYS;
    }

    /// Its bytes, if they are contiguous in ordinary host memory.
    pub fn as_slice(&self) -> Option<*mut [u8]> {
        let plain = self.flags & DEVICE == 0
            && matches!(self.holder, Holder::Python(_))
            && self.layout().is_none()
            && self.nbytes > 0;
        plain.then(|| std::ptr::slice_from_raw_parts_mut(self.address as *mut u8, self.nbytes))
    }

    /// Lets go of it at once, as dropping it cannot.
    #[inline]
    pub fn release(self, py: Python<'_>) {
        if let Holder::Python(keep) = self.holder {
            keep.release(py);
        }
    }

    /// Its bytes, in order, as a buffer that keeps it alive.
    pub fn into_buffer(self) -> Result<Buffer<u8>> {
        match self.layout().cloned() {
            Some(layout) => Ok(self.into_memory()?.select(&layout)?),
            None => self.into_memory(),
        }
    }

    /// For one that is not a selection, and has this shape.
    pub fn into_field(self, shape: Vec<usize>) -> Result<Field> {
        let strides = match &self.spread {
            Spread::Strided(both) => both.0.clone(),
            _ => Strides::row_major(shape, self.nbytes),
        };
        strides.field(&self.into_memory()?)
    }

    /// From its address to its highest byte.
    fn into_memory(self) -> Result<Buffer<u8>> {
        let (start, len) = (self.address, self.layout().map_or(self.nbytes, |layout| layout.bounds().end));
        let buffer = match self.holder {
            Holder::Library(whole) => {
                let offset = start.wrapping_sub(whole.as_ptr() as usize);
                // SAFETY: as with any array, the program orders its other uses.
                unsafe { whole.alias() }.slice(offset..offset.saturating_add(len))?
            }
            Holder::Python(keep) => {
                let memory = match (self.flags / GPU).checked_sub(1) {
                    Some(ordinal) => Whereabouts::Gpu(ordinal as usize),
                    None if self.flags & DEVICE == 0 => Whereabouts::Host,
                    None => Whereabouts::Unknown,
                };
                // SAFETY: the array's library says that these bytes are its own while the owner lives. The program
                // orders its other uses, by streams or by waiting.
                unsafe { Buffer::from_owner(start as *mut u8, len, memory, keep) }?
            }
        };
        Ok(if self.flags & READ_ONLY == 0 { buffer } else { buffer.read_only() })
    }
}

/// Whether a NumPy array's elements are, or contain, references.
fn holds_objects(array: &Bound<'_, PyAny>) -> PyResult<bool> {
    /// The last type that had none. It is kept alive, so that no other comes to have its address.
    static PLAIN: AtomicPtr<pyo3::ffi::PyObject> = AtomicPtr::new(std::ptr::null_mut());
    let (py, dtype) = (array.py(), array.getattr(intern!(array.py(), "dtype"))?);
    if dtype.as_ptr() == PLAIN.load(Ordering::Relaxed) {
        return Ok(false);
    }
    let holds = dtype.getattr(intern!(py, "hasobject"))?.is_truthy()?;
    if !holds {
        // SAFETY: what is stored there is null or a reference of its own.
        drop(unsafe { Bound::from_owned_ptr_or_opt(py, PLAIN.swap(dtype.into_ptr(), Ordering::Relaxed)) });
    }
    Ok(holds)
}
