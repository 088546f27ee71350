//! The library's errors as exceptions.

use pyo3::exceptions::{PySystemExit, PyValueError};
use pyo3::prelude::*;
use streamwire::ErrorKind;

use crate::{package, process};

/// What a call can fail with while it has let go of the interpreter.
pub enum Error {
    Library(streamwire::Error),
    Python(PyErr),
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<streamwire::Error> for Error {
    fn from(error: streamwire::Error) -> Self {
        Self::Library(error)
    }
}

impl From<streamwire::cudarc::driver::DriverError> for Error {
    fn from(error: streamwire::cudarc::driver::DriverError) -> Self {
        Self::Library(error.into())
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        match error {
            Error::Python(error) => error,
            // That ends a daemon thread without a traceback, in the middle of which the interpreter would abort.
            Error::Library(error) if process::is_left_behind() => PySystemExit::new_err(error.to_string()),
            Error::Library(error) if matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Busy) => {
                invalid(error)
            }
            Error::Library(error) => {
                exception(&format!("{:?}", error.kind()), &error, error.peer(), error.tag())
            }
        }
    }
}

pub fn invalid(cause: impl std::fmt::Display) -> PyErr {
    PyValueError::new_err(cause.to_string())
}

/// One of the package's own, by the name of its kind.
pub fn exception(kind: &str, cause: impl std::fmt::Display, peer: Option<usize>, tag: Option<u32>) -> PyErr {
    Python::attach(|py| {
        let made = package::new_error(py).and_then(|new| new.call1((kind, cause.to_string(), peer, tag)));
        made.map_or_else(|error| error, PyErr::from_value)
    })
}
