//! What is known of a message, and of the ways to a peer.

use std::sync::Arc;

use pyo3::prelude::*;
use streamwire::{MemoryKind, Receipt};

use crate::argument;
use crate::error::invalid;
use crate::process::{Owned, call};

enum Known {
    Now(streamwire::Status),
    OnceMatched(Owned<Arc<Receipt>>),
}

/// What is known of a message. For a receive on a stream, reading it blocks until the sender has called.
#[pyclass(frozen, module = "streamwire")]
pub struct Status(Known);

impl From<streamwire::Status> for Status {
    fn from(status: streamwire::Status) -> Self {
        Self(Known::Now(status))
    }
}

impl From<Receipt> for Status {
    fn from(receipt: Receipt) -> Self {
        Arc::new(receipt).into()
    }
}

impl From<Arc<Receipt>> for Status {
    fn from(receipt: Arc<Receipt>) -> Self {
        Self(Known::OnceMatched(Owned::new(receipt)))
    }
}

impl Status {
    fn matched(&self, py: Python<'_>) -> PyResult<streamwire::Status> {
        match &self.0 {
            Known::Now(status) => Ok(*status),
            Known::OnceMatched(receipt) => call(py, || Ok(receipt.get()?.status()?)),
        }
    }
}

#[pymethods]
impl Status {
    /// The rank that sent it, or ``NULL``.
    #[getter]
    fn source<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        argument::peer(py, self.matched(py)?.source)
    }

    /// Its tag.
    #[getter]
    fn tag(&self, py: Python<'_>) -> PyResult<u32> {
        Ok(self.matched(py)?.tag)
    }

    /// Its length in bytes.
    #[getter]
    fn nbytes(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.matched(py)?.nbytes)
    }

    /// The way that it takes: ``"inline"``, ``"direct"``, ``"staged (why)"``, ``"replayed"`` or ``"none"``.
    #[getter]
    fn path(&self, py: Python<'_>) -> PyResult<String> {
        Ok(self.matched(py)?.path.to_string())
    }

    fn __repr__(&self) -> String {
        let Known::Now(streamwire::Status { source, tag, nbytes, path, .. }) = self.0 else {
            return "<Status of a transfer on a stream>".into();
        };
        let source = source.map_or("NULL".into(), |rank| rank.to_string());
        format!("Status(source={source}, tag={tag}, nbytes={nbytes}, path='{path}')")
    }
}

/// The paths of one kind of message, spelled as ``Status.path`` is.
#[pyclass(frozen, get_all, module = "streamwire")]
pub struct Route {
    /// The path if the send is called first.
    send_first: String,
    /// The path if the receive is.
    receive_first: String,
}

#[pymethods]
impl Route {
    fn __repr__(&self) -> String {
        format!("Route(send_first='{}', receive_first='{}')", self.send_first, self.receive_first)
    }
}

/// How this rank reaches one peer.
#[pyclass(frozen, module = "streamwire")]
pub struct Paths(pub streamwire::Paths);

fn kind(name: &str) -> PyResult<MemoryKind> {
    let kinds = [MemoryKind::Host, MemoryKind::SharedHost, MemoryKind::Device, MemoryKind::DevicePool];
    let unknown =
        || invalid(format_args!("memory is one of {:?}, not {name:?}", kinds.map(|kind| kind.to_string())));
    kinds.into_iter().find(|kind| kind.to_string() == name).ok_or_else(unknown)
}

#[pymethods]
impl Paths {
    /// The link between the two ranks, in words.
    #[getter]
    fn link(&self) -> &'static str {
        self.0.link()
    }

    /// What runs this rank's GPU steps, in words, or None without a GPU.
    #[getter]
    fn engine(&self) -> Option<&'static str> {
        self.0.engine()
    }

    /// How a message of ``nbytes`` would go from one kind of memory to another.
    ///
    /// The kinds of memory are ``"host"``, ``"alloc host"``, ``"device"`` and ``"device pool"``.
    fn route(&self, source: &str, target: &str, nbytes: usize) -> PyResult<Route> {
        let route = self.0.route(kind(source)?, kind(target)?, nbytes);
        Ok(Route { send_first: route.send_first.to_string(), receive_first: route.receive_first.to_string() })
    }

    fn __repr__(&self) -> String {
        let long = |kind| self.0.route(kind, kind, 1 << 30).send_first;
        let gpu = self
            .engine()
            .map(|engine| format!("; long device messages: {}, by {engine}", long(MemoryKind::Device)));
        format!(
            "<Paths by {}; long host messages: {}{}>",
            self.link(),
            long(MemoryKind::Host),
            gpu.unwrap_or_default()
        )
    }
}
