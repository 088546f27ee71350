//! What a job waits for, and what a rank has moved.

use pyo3::prelude::*;

/// The waits and the unmatched messages of all ranks of a job. ``str`` gives them as text.
#[pyclass(frozen, module = "streamwire")]
pub struct Report(pub streamwire::status::Report);

#[pymethods]
impl Report {
    /// Sentences about near misses, wait cycles, and the ranks that hold others up.
    #[getter]
    fn findings(&self) -> Vec<String> {
        self.0.findings().into()
    }

    /// All of it, as one line of JSON.
    fn to_json(&self) -> String {
        self.0.to_json()
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}

/// The messages, rounds, puts and gets that a rank has made with one rank of the job, by one path.
///
/// Puts from inside kernels and the replays of graphs are left out.
#[pyclass(frozen, get_all, module = "streamwire")]
pub struct Counter {
    peer: usize,
    path: String,
    sent: u64,
    sent_bytes: u64,
    received: u64,
    received_bytes: u64,
}

impl From<streamwire::status::Counter> for Counter {
    fn from(counter: streamwire::status::Counter) -> Self {
        let streamwire::status::Counter { peer, path, sent, sent_bytes, received, received_bytes, .. } =
            counter;
        Self { peer, path: path.to_string(), sent, sent_bytes, received, received_bytes }
    }
}

#[pymethods]
impl Counter {
    fn __repr__(&self) -> String {
        let Self { peer, path, sent, sent_bytes, received, received_bytes } = self;
        format!(
            "Counter(peer={peer}, path={path:?}, sent={sent}, sent_bytes={sent_bytes}, received={received}, \
             received_bytes={received_bytes})"
        )
    }
}
