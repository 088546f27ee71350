//! Numbers, peers, tags and timeouts.

use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use streamwire::{Source, TagFilter};

use crate::error::invalid;
use crate::package;

pub type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// An argument of a collective. If it is wrong, the call is still entered, to tell the other ranks.
pub struct Unchecked<T>(pub PyResult<T>);

impl<'py, T: FromPyObjectOwned<'py>> FromPyObject<'_, 'py> for Unchecked<T> {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Ok(Self(value.extract().map_err(Into::into)))
    }
}

impl<T> Unchecked<T> {
    pub fn optional(value: Option<Self>) -> PyResult<Option<T>> {
        value.map(|value| value.0).transpose()
    }
}

/// An integer that is refused with a `ValueError` when it is out of range.
pub fn natural<T: TryFrom<i64>>(value: &Bound<'_, PyAny>, what: &str, expected: &str) -> PyResult<T> {
    let complaint = || format!("{what} must be {expected}, not {value:?}");
    match value.extract::<i64>() {
        Ok(number) => number.try_into().map_err(|_| invalid(complaint())),
        Err(error) if error.is_instance_of::<PyOverflowError>(value.py()) => Err(invalid(complaint())),
        Err(_) => Err(PyTypeError::new_err(complaint())),
    }
}

/// An index or a count.
#[derive(Clone, Copy)]
pub struct Natural(pub usize);

impl FromPyObject<'_, '_> for Natural {
    type Error = PyErr;

    fn extract(number: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        natural(&number, "an index or a count", "an integer from 0 up").map(Self)
    }
}

/// A rank, or the null peer.
pub fn peer(py: Python<'_>, rank: Option<usize>) -> PyResult<Bound<'_, PyAny>> {
    rank.map_or_else(|| package::null(py).cloned(), |rank| rank.into_bound_py_any(py))
}

pub fn source(peer: &Bound<'_, PyAny>) -> PyResult<Source> {
    if peer.is(package::any(peer.py())?) {
        return Ok(Source::Any);
    }
    Ok(destination(peer)?.into())
}

/// `None` is the null peer.
pub fn destination(peer: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
    if peer.is(package::null(peer.py())?) {
        return Ok(None);
    }
    refuse_any(peer, "peer")?;
    natural(peer, "peer", "a rank or streamwire.NULL").map(Some)
}

fn refuse_any(value: &Bound<'_, PyAny>, what: &str) -> PyResult<()> {
    if value.is(package::any(value.py())?) {
        return Err(invalid(format_args!(
            "{what} cannot be the wildcard ANY here: only a receive or a probe takes it"
        )));
    }
    Ok(())
}

#[derive(Clone, Copy)]
pub struct Tag(pub u32);

impl FromPyObject<'_, '_> for Tag {
    type Error = PyErr;

    fn extract(tag: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        refuse_any(&tag, "tag")?;
        natural(&tag, "tag", "an integer from 0 to 2**32 - 1").map(Self)
    }
}

/// A tag, or the wildcard.
pub struct Filter(pub TagFilter);

impl Filter {
    pub fn zero() -> Self {
        Self(0.into())
    }
}

impl FromPyObject<'_, '_> for Filter {
    type Error = PyErr;

    fn extract(tag: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Ok(Self(if tag.is(package::any(tag.py())?) {
            streamwire::ANY.into()
        } else {
            Tag::extract(tag)?.0.into()
        }))
    }
}

/// A call's own timeout. `None` is no limit.
#[derive(Clone, Copy)]
pub struct Timeout(pub Option<Duration>);

impl FromPyObject<'_, '_> for Timeout {
    type Error = PyErr;

    fn extract(seconds: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match seconds.extract::<f64>()? {
            seconds if seconds >= 0.0 => Ok(Self(Duration::try_from_secs_f64(seconds).ok())),
            seconds => {
                Err(invalid(format_args!("timeout must be a number of seconds from 0 up, not {seconds}")))
            }
        }
    }
}
