//! What `streamwire.topo` is built on. Nodes, links and plans cross as JSON, of which the package makes its dataclasses.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use streamwire::topo::place::{ComputeGraph, Flow, Plan, Stage};
use streamwire::topo::{self, ErrorKind, Route, Topology};

use crate::array::Array;
use crate::error::{exception, invalid};
use crate::process::guard_thread;

/// Makes a call without the interpreter.
fn call<T: Send>(py: Python<'_>, work: impl FnOnce() -> topo::Result<T> + Send) -> PyResult<T> {
    guard_thread();
    py.detach(work).map_err(|error| match error.kind() {
        ErrorKind::Invalid => invalid(error),
        ErrorKind::System => PyOSError::new_err(error.to_string()),
        ErrorKind::Impossible => {
            let class = py.import("streamwire.topo").and_then(|module| module.getattr("Impossible"));
            class
                .and_then(|class| class.call1((error.to_string(),)))
                .map_or_else(|error| error, PyErr::from_value)
        }
        kind => exception(&format!("{kind:?}"), error, None, None),
    })
}

fn borrowed(ids: &[String]) -> Vec<&str> {
    ids.iter().map(String::as_str).collect()
}

/// The address and the length of an array's bytes.
fn range_of(array: &Array) -> PyResult<(usize, usize)> {
    match array.layout() {
        None => Ok((array.address, array.nbytes)),
        Some(_) => Err(invalid("the array is not contiguous: give the one that it is a view of")),
    }
}

/// A topology. It never changes, so threads may share it.
#[pyclass(frozen, module = "streamwire._native")]
pub struct TopoGraph(Topology);

#[pymethods]
impl TopoGraph {
    #[staticmethod]
    fn live(py: Python<'_>) -> PyResult<Self> {
        call(py, Topology::live).map(Self)
    }

    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        call(py, || Topology::load(path)).map(Self)
    }

    #[staticmethod]
    fn parse(py: Python<'_>, text: String) -> PyResult<Self> {
        call(py, || Topology::parse(&text)).map(Self)
    }

    #[staticmethod]
    fn join(py: Python<'_>, hosts: Vec<(String, Py<Self>)>) -> PyResult<Self> {
        call(py, || Topology::join(hosts.iter().map(|(name, host)| (&**name, &host.get().0)))).map(Self)
    }

    fn refreshed(&self, py: Python<'_>) -> PyResult<Self> {
        let mut graph = self.0.clone();
        call(py, || graph.refresh()).map(|()| Self(graph))
    }

    fn measured(&self, py: Python<'_>) -> PyResult<Self> {
        let mut graph = self.0.clone();
        call(py, || graph.measure()).map(|()| Self(graph))
    }

    fn format(&self, py: Python<'_>, format: String) -> PyResult<String> {
        call(py, || self.0.format(&format))
    }

    fn index(&self, id: String) -> PyResult<usize> {
        self.0.index(&id).map_err(invalid)
    }

    fn nearest(&self, py: Python<'_>, node: String, kind: String) -> PyResult<Vec<String>> {
        call(py, || Ok(self.0.nearest(&node, kind.parse()?)?.iter().map(|node| node.id.clone()).collect()))
    }

    fn route(&self, py: Python<'_>, source: String, target: String) -> PyResult<TopoRoute> {
        call(py, || self.0.route(&source, &target)).map(TopoRoute)
    }

    fn shared_links(&self, routes: Vec<Py<TopoRoute>>) -> Vec<(usize, Vec<usize>)> {
        self.0.shared_links(&routes.iter().map(|route| route.get().0.clone()).collect::<Vec<_>>())
    }

    fn bind(
        &self,
        array: &Bound<'_, PyAny>,
        memories: Vec<String>,
        policy: String,
        migrates: bool,
    ) -> PyResult<()> {
        let (held, bind) =
            (Array::of(array, false, None)?, if migrates { Topology::migrate } else { Topology::bind });
        let (address, len) = range_of(&held)?;
        call(array.py(), || bind(&self.0, address as *const u8, len, &borrowed(&memories), policy.parse()?))
    }

    fn locate(&self, array: &Bound<'_, PyAny>) -> PyResult<Vec<(Option<String>, usize)>> {
        let held = Array::of(array, false, None)?;
        let (address, len) = range_of(&held)?;
        let runs = call(array.py(), || self.0.locate(address as *const u8, len))?;
        Ok(runs.into_iter().map(|(memory, bytes)| (memory.map(|memory| memory.id.clone()), bytes)).collect())
    }

    fn pin(&self, py: Python<'_>, nodes: Vec<String>) -> PyResult<Vec<u32>> {
        call(py, || self.0.pin(&borrowed(&nodes)))
    }

    /// Each graph comes with its predicates, which take a node's id, and their stages.
    fn place(&self, py: Python<'_>, graphs: Vec<(PyRef<'_, TopoCompute>, Predicates)>) -> PyResult<TopoPlan> {
        let (raised, mut all) = (Arc::new(Mutex::new(None)), Vec::new());
        for (compute, predicates) in graphs {
            let mut graph = compute.0.clone();
            for (stage, predicate) in predicates {
                let raised = Arc::clone(&raised);
                let test = move |_: &Topology, node: &topo::Node| {
                    let ask = |py: Python<'_>| predicate.bind(py).call1((&node.id,))?.is_truthy();
                    let is_sound = raised.lock().is_none();
                    is_sound
                        && Python::attach(ask).map_err(|error| *raised.lock() = Some(error)).unwrap_or(false)
                };
                graph.restrict(&stage, test).map_err(invalid)?;
            }
            all.push(graph);
        }
        let plan = call(py, || self.0.place(&all));
        raised.lock().take().map_or(plan.map(TopoPlan), Err)
    }
}

type Predicates = Vec<(String, Py<PyAny>)>;

#[pyclass(frozen, module = "streamwire._native")]
pub struct TopoRoute(Route);

#[pymethods]
impl TopoRoute {
    /// Its nodes, its links with their shares, its bandwidth and its latency.
    fn parts(&self) -> (Vec<usize>, Vec<(usize, f64)>, f64, f64) {
        (self.0.nodes.clone(), self.0.links.clone(), self.0.bandwidth, self.0.latency)
    }
}

#[pyclass(module = "streamwire._native")]
pub struct TopoCompute(ComputeGraph);

#[pymethods]
impl TopoCompute {
    #[new]
    fn new(name: String) -> Self {
        Self(ComputeGraph::new(name))
    }

    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        call(py, || ComputeGraph::load(path)).map(Self)
    }

    #[staticmethod]
    fn parse(py: Python<'_>, text: String) -> PyResult<Self> {
        call(py, || ComputeGraph::parse(&text)).map(Self)
    }

    /// It needs its work and its memory.
    fn stage(
        &mut self,
        name: String,
        needs: (f64, u64),
        requires: Vec<String>,
        on: Vec<String>,
        split: bool,
        chunks: bool,
    ) {
        let stage = Stage::new(name, needs.0).memory(needs.1).split(split).chunks(chunks);
        self.0.stages.push(on.into_iter().fold(requires.into_iter().fold(stage, Stage::requires), Stage::on));
    }

    fn flow(&mut self, source: String, target: String, nbytes: u64, item: u64, per_chunk: bool) {
        self.0.flows.push(Flow::new(source, target, nbytes).item(item).per_chunk(per_chunk));
    }
}

#[pyclass(frozen, module = "streamwire._native")]
pub struct TopoPlan(Plan);

#[pymethods]
impl TopoPlan {
    fn format(&self, py: Python<'_>, graph: &TopoGraph, format: String) -> PyResult<String> {
        call(py, || self.0.format(&graph.0, &format))
    }
}
