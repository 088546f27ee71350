//! `streamwire._native`: the library's calls on Python objects. What depends on an array library is in the package's
//! Python files. The doc comments of classes, methods and functions are their docstrings.

mod anchor;
mod argument;
mod array;
mod awaiting;
mod channel;
mod codec;
mod collective;
mod comm;
mod dlpack;
mod error;
mod grid;
mod halo;
mod keep;
mod launch;
mod layout;
mod listen;
mod memory;
mod message;
mod numpy;
mod operand;
mod package;
mod packed;
mod persistent;
mod process;
mod rank;
mod region;
mod remote;
mod report;
mod request;
mod status;
mod stream;
mod strides;
mod topo;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::awaiting::{Wakeups, wait_all, wait_any};
    #[pymodule_export]
    use crate::channel::Channel;
    #[pymodule_export]
    use crate::comm::Comm;
    #[pymodule_export]
    use crate::dlpack::{make_capsule, read_capsule};
    #[pymodule_export]
    use crate::grid::Grid;
    #[pymodule_export]
    use crate::halo::Halo;
    #[pymodule_export]
    use crate::launch::{command, init, join, run_job};
    #[pymodule_export]
    use crate::layout::{Layout, Selection};
    #[pymodule_export]
    use crate::listen::{Listener, connect, listen};
    #[pymodule_export]
    use crate::memory::{Allocation, Allocator, is_on_gpu};
    #[pymodule_export]
    use crate::persistent::{Persistent, match_all, prepare_all, start_all, try_match, try_prepare_all};
    #[pymodule_export]
    use crate::process::finalize;
    #[pymodule_export]
    use crate::region::Region;
    #[pymodule_export]
    use crate::remote::Remote;
    #[pymodule_export]
    use crate::report::{Counter, Report};
    #[pymodule_export]
    use crate::request::Request;
    #[pymodule_export]
    use crate::status::{Paths, Route, Status};
    #[pymodule_export]
    use crate::stream::{CpuStream, follow_default_stream};
    #[pymodule_export]
    use crate::topo::{TopoCompute, TopoGraph, TopoPlan, TopoRoute};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
