//! Connections between programs that were started separately.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::argument::Timeout;
use crate::comm::Comm;
use crate::launch::configure;
use crate::process::{self, Owned, call};
use crate::rank::Job;

/// A port at which peers connect. Get one from ``listen``. Its connections outlive it.
#[pyclass(frozen, module = "streamwire")]
pub struct Listener(Owned<streamwire::Listener>);

#[pymethods]
impl Listener {
    /// The ``"HOST:PORT"`` that it is bound to.
    #[getter]
    fn address(&self) -> String {
        self.0.peek().address().to_string()
    }

    /// The port that it is bound to, which the system has chosen if it was given as 0.
    #[getter]
    fn port(&self) -> u16 {
        self.0.peek().address().port()
    }

    /// Wait for the next peer, and return a communicator in which this end is rank 0 and the peer rank 1. It stays open
    /// until you close it or the program exits.
    ///
    /// A caller that lacks the secret, or that fails or stalls while joining, is dropped, and the wait goes on. The
    /// timeout is in seconds. None is the ``timeout`` setting, and ``math.inf`` is no limit.
    #[pyo3(signature = (*, timeout = None))]
    fn accept(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Comm> {
        let listener = self.0.get()?;
        let accept = || match timeout {
            Some(Timeout(limit)) => listener.accept_timeout(limit.unwrap_or(Duration::MAX)),
            None => listener.accept(),
        };
        call(py, || Ok(Job::new(accept()?))).map(|job| Comm::of(&job))
    }

    /// Free the port. A call of ``accept``, in any thread, raises ``Closed``.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let listener = self.0.get()?;
        py.detach(|| listener.close());
        Ok(())
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }

    fn __repr__(&self) -> String {
        format!("<streamwire.Listener at {}>", self.address())
    }
}

/// See ``streamwire.listen``.
#[pyfunction]
pub fn listen(
    py: Python<'_>,
    address: &str,
    secret: Option<&[u8]>,
    settings: Vec<(String, String)>,
) -> PyResult<Listener> {
    process::check_not_forked()?;
    let listener = call(py, || Ok(streamwire::listen_with(&configure(&settings)?, address, secret)?))?;
    Ok(Listener(Owned::new(listener)))
}

/// See ``streamwire.connect``.
#[pyfunction]
pub fn connect(
    py: Python<'_>,
    address: &str,
    secret: Option<&[u8]>,
    settings: Vec<(String, String)>,
) -> PyResult<Comm> {
    process::check_not_forked()?;
    let job = call(py, || Ok(Job::new(streamwire::connect_with(&configure(&settings)?, address, secret)?)))?;
    Ok(Comm::of(&job))
}
