//! Reads a plain NumPy array from its own fields, which takes a fraction of the buffer protocol's time.

use std::ffi::{c_int, c_void};

use pyo3::ffi;
use pyo3::prelude::*;

use crate::package;

const C_CONTIGUOUS: c_int = 0x1;
const WRITEABLE: c_int = 0x400;
/// The views of `broadcast_arrays` have it, and are read-only to the buffer protocol.
const WARN_ON_WRITE: c_int = 1 << 31;

/// How `PyArrayObject` begins, in NumPy 1 and 2.
#[repr(C)]
struct Fields {
    head: ffi::PyObject,
    data: *mut c_void,
    ndim: c_int,
    shape: *const usize,
    strides: *const isize,
    base: *mut ffi::PyObject,
    dtype: *const Dtype,
    flags: c_int,
}

/// How `PyArray_Descr` begins. The two versions differ from here on.
#[repr(C)]
struct Dtype {
    head: ffi::PyObject,
    scalar: *mut ffi::PyTypeObject,
    letters: [u8; 4],
    number: c_int,
}

/// The size of a boolean or a number, by its place in `enum NPY_TYPES`.
fn itemsize(number: c_int) -> Option<usize> {
    match number {
        0..=2 => Some(1),
        3 | 4 | 23 => Some(2),
        5 | 6 | 11 => Some(4),
        7..=10 | 12 | 14 => Some(8),
        15 => Some(16),
        _ => None,
    }
}

/// The address and the bytes of a writable and contiguous `ndarray` of numbers. Anything else gives `None`.
#[inline]
pub fn plain(object: &Bound<'_, PyAny>) -> PyResult<Option<(usize, usize)>> {
    if object.get_type_ptr().cast() != package::ndarray(object.py())?.as_ptr() {
        return Ok(None);
    }
    // SAFETY: it is an array of NumPy 1 or 2, whose headers compile these fields into every extension. It has a type,
    // and a length for each dimension, and none of them changes while this thread has the interpreter.
    unsafe {
        let &Fields { data, ndim, shape, dtype, flags, .. } = &*object.as_ptr().cast::<Fields>();
        let is_plain =
            flags & (C_CONTIGUOUS | WRITEABLE | WARN_ON_WRITE) == C_CONTIGUOUS | WRITEABLE && !data.is_null();
        let nbytes =
            |item| (0..ndim as usize).fold(item, |nbytes: usize, axis| nbytes.wrapping_mul(*shape.add(axis)));
        Ok(itemsize((*dtype).number).filter(|_| is_plain).map(|item| (data as usize, nbytes(item))))
    }
}
