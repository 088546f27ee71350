//! Joining a job, and starting one.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use streamwire::Config;

use crate::argument::Timeout;
use crate::comm::Comm;
use crate::error::{Error, invalid};
use crate::process::{self, call};
use crate::rank::Job;

pub fn configure(settings: &[(String, String)]) -> streamwire::Result<Config> {
    let mut config = Config::from_env()?;
    settings.iter().try_for_each(|(name, value)| config.set(name, value)).map(|()| config)
}

/// See ``streamwire.init``.
#[pyfunction]
pub fn init(py: Python<'_>, settings: Vec<(String, String)>) -> PyResult<Comm> {
    process::check_not_forked()?;
    call(py, || Ok(Job::new(streamwire::init_with(&configure(&settings)?)?))).map(|job| Comm::of(&job))
}

/// See ``streamwire.join``.
#[pyfunction]
pub fn join(
    py: Python<'_>,
    rank: usize,
    size: usize,
    allgather: Py<PyAny>,
    settings: Vec<(String, String)>,
) -> PyResult<Comm> {
    process::check_not_forked()?;
    let gather = |own: &[u8], all: &mut [u8]| {
        Python::attach(|py| {
            let parts = allgather.bind(py).call1((PyBytes::new(py, own),))?;
            let joined = PyBytes::new(py, b"").call_method1("join", (parts,))?.cast_into::<PyBytes>()?;
            if joined.as_bytes().len() != all.len() {
                return Err(invalid(format_args!(
                    "allgather must return the bytes of all {size} ranks, in rank order"
                )));
            }
            all.copy_from_slice(joined.as_bytes());
            Ok(())
        })
    };
    let job = call(py, || {
        let mut raised = None;
        let joined = streamwire::join_with(configure(&settings), rank, size, |own, all| {
            gather(own, all).map_err(|error| raised = Some(error)).map_err(|()| io::ErrorKind::Other.into())
        });
        Ok(Job::new(joined.map_err(|error| raised.map_or(Error::from(error), Error::from))?))
    })?;
    Ok(Comm::of(&job))
}

/// The first rank to fail, with its exit status or negated signal, and whether the time ran out.
type Ending = (Option<(usize, i32)>, bool);

/// Run ``ranks`` copies of a command line.
#[pyfunction]
pub fn run_job(
    py: Python<'_>,
    line: Vec<OsString>,
    ranks: usize,
    env: Vec<(OsString, OsString)>,
    mps: bool,
    timeout: Option<Timeout>,
) -> PyResult<Ending> {
    let (program, arguments) = line.split_first().ok_or_else(|| invalid("the command line is empty"))?;
    let mut job = streamwire::launch::Job::new(program, ranks).args(arguments).mps(mps);
    job = env.into_iter().fold(job, |job, (name, value)| job.env(name, value));
    job = timeout.and_then(|Timeout(limit)| limit).into_iter().fold(job, streamwire::launch::Job::timeout);
    let outcome = call(py, || {
        job.run().map_err(|error| {
            if error.kind() == io::ErrorKind::InvalidInput { invalid(error) } else { error.into() }.into()
        })
    })?;
    let number =
        |status: std::process::ExitStatus| status.code().unwrap_or_else(|| -status.signal().unwrap_or(0));
    Ok((outcome.first_failure.map(|(rank, status)| (rank, number(status))), outcome.timed_out))
}

/// Run the ``streamwire`` command, which ``program`` starts again, and return its exit status.
#[pyfunction]
pub fn command(program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    streamwire_cli::main(program, arguments)
}
