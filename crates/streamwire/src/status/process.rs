//! What the system knows of hosts, processes and threads.

use std::fs;

use crate::config::Config;
use crate::link::place;

pub(crate) fn host_name(config: &Config) -> String {
    config.host.clone().unwrap_or_else(place::host_name)
}

/// As a debugger knows it.
pub(crate) fn this_thread() -> String {
    let id = rustix::thread::gettid().as_raw_nonzero();
    match std::thread::current().name() {
        Some(name) => format!("thread {id} ({name})"),
        None => format!("thread {id}"),
    }
}

/// A field of a process's status.
pub(crate) fn field(process: u32, name: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{process}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().into()))
}

/// By a signal, or in a debugger.
pub(crate) fn is_stopped(process: u32) -> bool {
    field(process, "State").is_some_and(|state| state.starts_with(['T', 't']))
}

/// The process, its parent, and so on.
pub(crate) fn lineage(process: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(process), |&child| {
        field(child, "PPid")?.parse().ok().filter(|&parent| parent != 0)
    })
}
