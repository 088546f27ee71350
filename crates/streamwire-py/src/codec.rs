//! The head of a channel's message: the descriptions of its arrays, and then its items with the arrays left out.
//!
//! None, booleans, integers, floats, text, bytes, lists, tuples, dicts and ordered dicts have a form of their own, which
//! is faster than pickle and runs no code. Of a named tuple only the class is pickled, and anything else is pickled by
//! itself. An object other than an array that appears twice arrives as one.

use std::collections::HashMap;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::error::invalid;
use crate::package;

/// Deeper containers are left to pickle.
const MAX_DEPTH: usize = 100;

const NONE: u8 = 0;
const FALSE: u8 = 1;
const TRUE: u8 = 2;
const INT: u8 = 3;
const LONG_INT: u8 = 4;
const FLOAT: u8 = 5;
const TEXT: u8 = 6;
const BYTES: u8 = 7;
const ORDERED_DICT: u8 = 8;
const LIST: u8 = 9;
const TUPLE: u8 = 10;
const DICT: u8 = 11;
const PICKLE: u8 = 12;
const ARRAY: u8 = 13;
/// An earlier object, by its number among the containers and pickles.
const AGAIN: u8 = 14;
const NAMED_TUPLE: u8 = 15;

/// A head begins with where its descriptions are, and then says whether a pickled object has arrays in it.
const PICKLED_ARRAYS: usize = 8;
const ITEMS: usize = 9;

type Object<'py> = Bound<'py, PyAny>;

/// Encodes a message's items. Returns the head and the arrays.
pub fn encode<'py>(items: &Bound<'py, PyTuple>, may_pickle: bool) -> PyResult<(Vec<u8>, Bound<'py, PyList>)> {
    let py = items.py();
    let (arrays, descriptions) = (PyList::empty(py), PyList::empty(py));
    let mut encoder = Encoder {
        bytes: Vec::with_capacity(256),
        seen: Vec::new(),
        numbers: HashMap::new(),
        arrays,
        descriptions,
        may_pickle,
    };
    encoder.bytes.extend([0; ITEMS]);
    encoder.sequence(TUPLE, items, 0)?;
    // The descriptions are known last and needed first, so the head begins with where they are.
    let (at, descriptions) = (encoder.bytes.len() as u64, encoder.descriptions.to_tuple());
    encoder.bytes[..8].copy_from_slice(&at.to_le_bytes());
    (encoder.seen, encoder.numbers) = Default::default();
    encoder.sequence(TUPLE, &descriptions, 0)?;
    Ok((encoder.bytes, encoder.arrays))
}

struct Encoder<'py> {
    bytes: Vec<u8>,
    /// By their numbers. They are kept, so that no other object comes to have their addresses.
    seen: Vec<Object<'py>>,
    /// By their addresses, once there are too many to search.
    numbers: HashMap<usize, usize>,
    arrays: Bound<'py, PyList>,
    descriptions: Bound<'py, PyList>,
    may_pickle: bool,
}

impl<'py> Encoder<'py> {
    const SEARCHED: usize = 16;

    fn number(&mut self, kind: u8, number: u64) {
        self.bytes.push(kind);
        self.bytes.extend(number.to_le_bytes());
    }

    fn blob(&mut self, kind: u8, bytes: &[u8]) {
        self.number(kind, bytes.len() as u64);
        self.bytes.extend_from_slice(bytes);
    }

    fn remember(&mut self, object: &Object<'py>) {
        if self.seen.len() >= Self::SEARCHED {
            self.numbers.insert(object.as_ptr() as usize, self.seen.len());
        }
        self.seen.push(object.clone());
    }

    fn sequence(&mut self, kind: u8, items: &Bound<'py, PyTuple>, depth: usize) -> PyResult<()> {
        self.number(kind, items.len() as u64);
        items.iter().try_for_each(|item| self.encode(&item, depth + 1))
    }

    fn encode(&mut self, object: &Object<'py>, depth: usize) -> PyResult<()> {
        if object.is_none() {
            self.bytes.push(NONE);
        } else if let Ok(truth) = object.cast_exact::<PyBool>() {
            self.bytes.push(if truth.is_true() { TRUE } else { FALSE });
        } else if object.is_exact_instance_of::<PyInt>() {
            match object.extract::<i64>() {
                Ok(number) => self.number(INT, number as u64),
                Err(_) => self.blob(
                    LONG_INT,
                    object.call_method1("__format__", ("x",))?.cast::<PyString>()?.to_str()?.as_bytes(),
                ),
            }
        } else if let Ok(number) = object.cast_exact::<PyFloat>() {
            self.number(FLOAT, number.value().to_bits());
        } else if let Some(text) = object.cast_exact::<PyString>().ok().and_then(|text| text.to_str().ok()) {
            self.blob(TEXT, text.as_bytes());
        } else if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            self.blob(BYTES, bytes.as_bytes());
        } else {
            let near = self.seen.iter().take(Self::SEARCHED).position(|seen| seen.is(object));
            match near.or_else(|| self.numbers.get(&(object.as_ptr() as usize)).copied()) {
                Some(number) => self.number(AGAIN, number as u64),
                None => self.encode_once(object, depth)?,
            }
        }
        Ok(())
    }

    /// Containers are copied first, since pickling runs code that may change them.
    fn encode_once(&mut self, object: &Object<'py>, depth: usize) -> PyResult<()> {
        let (py, shallow) = (object.py(), depth < MAX_DEPTH);
        // Lists and dicts get their numbers before their items, which may lead back to them.
        if let Some(list) = object.cast_exact::<PyList>().ok().filter(|_| shallow) {
            self.remember(object);
            return self.sequence(LIST, &list.to_tuple(), depth);
        }
        if let Some(dict) = object.cast_exact::<PyDict>().ok().filter(|_| shallow) {
            self.remember(object);
            let dict = dict.copy()?;
            self.number(DICT, dict.len() as u64);
            return dict.iter().try_for_each(|(key, value)| {
                self.encode(&key, depth + 1).and_then(|()| self.encode(&value, depth + 1))
            });
        }
        if shallow && object.get_type().is(package::ordered_dict(py)?) {
            self.remember(object);
            // PyTorch keeps the versions of a state dict's modules in an attribute.
            let attributes = object.getattr("__dict__")?.cast_into::<PyDict>()?.copy()?;
            let entries = object.call_method0("items")?.try_iter()?;
            let entries =
                entries.map(|entry| entry?.extract()).collect::<PyResult<Vec<(Object, Object)>>>()?;
            self.number(ORDERED_DICT, entries.len() as u64);
            let mut all = entries.iter().flat_map(|(key, value)| [key, value]).chain([attributes.as_any()]);
            return all.try_for_each(|item| self.encode(item, depth + 1));
        }
        if let Some(tuple) = object.cast_exact::<PyTuple>().ok().filter(|_| shallow) {
            self.sequence(TUPLE, tuple, depth)?;
        } else if let Some(tuple) = object.cast::<PyTuple>().ok().filter(|_| shallow && self.may_pickle)
            && package::is_named_tuple(py)?.call1((object,))?.is_truthy()?
        {
            self.sequence(NAMED_TUPLE, tuple, depth)?;
            self.encode(&object.get_type(), depth + 1)?;
        } else if let description = package::describe(py)?.call1((object,))?
            && !description.is_none()
        {
            self.number(ARRAY, self.arrays.len() as u64);
            self.arrays.append(object)?;
            return self.descriptions.append(description);
        } else {
            let before = self.arrays.len();
            let pickled =
                package::dumps(py)?.call1((object, &self.arrays, &self.descriptions, self.may_pickle))?;
            self.blob(PICKLE, pickled.cast::<PyBytes>()?.as_bytes());
            self.bytes[PICKLED_ARRAYS] |= u8::from(self.arrays.len() > before);
        }
        self.remember(object);
        Ok(())
    }
}

/// What becomes of the pickled objects of a message.
#[derive(Clone, Copy, PartialEq)]
pub enum Pickles {
    Load,
    Refuse,
    /// They are None, and named tuples are plain ones.
    Outline,
}

/// The descriptions of a message's arrays.
pub fn descriptions<'py>(py: Python<'py>, head: &[u8]) -> PyResult<Object<'py>> {
    let mut decoder = Decoder {
        bytes: head,
        seen: Vec::new(),
        arrays: &py.None().into_bound(py),
        pickles: Pickles::Refuse,
    };
    let at = decoder.number()? as usize;
    decoder.bytes = head.get(at..).ok_or_else(malformed)?;
    decoder.decode(0)
}

/// Whether [`decode`] may run code that reads the message's arrays.
pub fn has_pickled_arrays(head: &[u8]) -> bool {
    head.get(PICKLED_ARRAYS).is_some_and(|&flag| flag != 0)
}

/// A message's items, with these arrays in them.
pub fn decode<'py>(head: &[u8], arrays: &Object<'py>, pickles: Pickles) -> PyResult<Bound<'py, PyTuple>> {
    let bytes = head.get(ITEMS..).ok_or_else(malformed)?;
    Ok(Decoder { bytes, seen: Vec::new(), arrays, pickles }.decode(0)?.cast_into()?)
}

fn malformed() -> PyErr {
    invalid("the message is not from a Python channel of this version")
}

struct Decoder<'a, 'py> {
    bytes: &'a [u8],
    seen: Vec<Object<'py>>,
    arrays: &'a Object<'py>,
    pickles: Pickles,
}

impl<'a, 'py> Decoder<'a, 'py> {
    fn take(&mut self, len: usize) -> PyResult<&'a [u8]> {
        self.bytes.split_off(..len).ok_or_else(malformed)
    }

    fn number(&mut self) -> PyResult<u64> {
        Ok(u64::from_le(bytemuck::pod_read_unaligned(self.take(8)?)))
    }

    fn blob(&mut self) -> PyResult<&'a [u8]> {
        self.number().and_then(|len| self.take(len as usize))
    }

    fn decode(&mut self, depth: usize) -> PyResult<Object<'py>> {
        let py = self.arrays.py();
        let object = match self.take(1)?[0] {
            _ if depth > MAX_DEPTH => return Err(malformed()),
            NONE => return Ok(py.None().into_bound(py)),
            kind @ (FALSE | TRUE) => return (kind == TRUE).into_bound_py_any(py),
            INT => return (self.number()? as i64).into_bound_py_any(py),
            LONG_INT => return py.get_type::<PyInt>().call1((PyBytes::new(py, self.blob()?), 16)),
            FLOAT => return f64::from_bits(self.number()?).into_bound_py_any(py),
            TEXT => return PyString::from_bytes(py, self.blob()?).map(Bound::into_any),
            BYTES => return Ok(PyBytes::new(py, self.blob()?).into_any()),
            AGAIN => {
                return self
                    .number()
                    .and_then(|number| self.seen.get(number as usize).cloned().ok_or_else(malformed));
            }
            LIST => {
                let list = PyList::empty(py);
                self.seen.push(list.clone().into_any());
                (0..self.number()?).try_for_each(|_| list.append(self.decode(depth + 1)?))?;
                return Ok(list.into_any());
            }
            DICT => {
                let dict = PyDict::new(py);
                self.seen.push(dict.clone().into_any());
                (0..self.number()?)
                    .try_for_each(|_| dict.set_item(self.decode(depth + 1)?, self.decode(depth + 1)?))?;
                return Ok(dict.into_any());
            }
            ORDERED_DICT => {
                let dict = package::ordered_dict(py)?.call0()?;
                self.seen.push(dict.clone());
                (0..self.number()?)
                    .try_for_each(|_| dict.set_item(self.decode(depth + 1)?, self.decode(depth + 1)?))?;
                dict.getattr("__dict__")?.call_method1("update", (self.decode(depth + 1)?,))?;
                return Ok(dict);
            }
            kind @ (TUPLE | NAMED_TUPLE) => {
                let items = (0..self.number()?).map(|_| self.decode(depth + 1));
                let tuple = PyTuple::new(py, items.collect::<PyResult<smallvec::SmallVec<[_; 8]>>>()?)?;
                match (kind == NAMED_TUPLE).then(|| self.decode(depth + 1)).transpose()? {
                    Some(class) if self.pickles == Pickles::Load => class.call_method1("_make", (tuple,))?,
                    _ => tuple.into_any(),
                }
            }
            ARRAY => return self.number().and_then(|index| self.arrays.get_item(index)),
            PICKLE => match (self.blob()?, self.pickles) {
                (_, Pickles::Outline) => py.None().into_bound(py),
                (bytes, pickles) => package::loads(py)?.call1((
                    PyBytes::new(py, bytes),
                    self.arrays,
                    pickles == Pickles::Load,
                ))?,
            },
            _ => return Err(malformed()),
        };
        self.seen.push(object.clone());
        Ok(object)
    }
}
