//! Finds a job's processes in `/proc`.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};

use super::wire;
use crate::status::process::field;

/// The kernel's flag for a task that has begun to exit.
const PF_EXITING: u32 = 0x4;
/// The kernel keeps 15 bytes of a name, so this is both the MPS daemon and its servers.
const MPS_NAME: &str = "nvidia-cuda-mps";

/// Whether a search takes in the MPS daemon and what it started.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    WithoutMps,
    Everything,
}

struct Process {
    pid: Pid,
    parent: i32,
    session: i32,
    is_mps: bool,
    exiting: bool,
}

impl Process {
    fn read(pid: Pid) -> Option<Self> {
        let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<_> = fields.split(' ').take(7).collect();
        Some(Self {
            pid,
            parent: fields.get(1)?.parse().ok()?,
            session: fields.get(3)?.parse().ok()?,
            is_mps: name == MPS_NAME,
            exiting: fields.get(6)?.parse::<u32>().ok()? & PF_EXITING != 0,
        })
    }
}

/// The processes that `is_root` picks, and their descendants, parents first.
fn family(scope: Scope, is_root: impl Fn(&Process) -> bool) -> Vec<Process> {
    let (mut found, others): (Vec<_>, Vec<_>) = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .filter_map(|entry| Process::read(Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?)?))
        .filter(|process| scope == Scope::Everything || !process.is_mps)
        .partition(is_root);
    let mut children = BTreeMap::<_, Vec<_>>::new();
    for process in others {
        children.entry(process.parent).or_default().push(process);
    }
    let mut next = 0;
    while let Some(parent) = found.get(next).map(|process| process.pid.as_raw_pid()) {
        found.extend(children.remove(&parent).unwrap_or_default());
        next += 1;
    }
    found
}

/// The descendants of this process. In the keeper, which adopts orphans, that is the whole job.
pub(super) fn descendants(scope: Scope) -> Vec<Pid> {
    let this = rustix::process::getpid().as_raw_pid();
    family(scope, |process| process.parent == this).iter().map(|process| process.pid).collect()
}

/// The live processes of a job whose keeper is dead: those in its session, or with its directory
/// in their environment.
pub(super) fn orphans(keeper: Pid, directory: &Path, scope: Scope) -> Vec<Pid> {
    let mark = [wire::JOB_DIR.as_bytes(), b"=", directory.as_os_str().as_bytes()].concat();
    let marked = |pid: Pid| {
        fs::read(format!("/proc/{}/environ", pid.as_raw_pid()))
            .is_ok_and(|environment| environment.split(|&byte| byte == 0).any(|entry| entry == mark))
    };
    let found = family(scope, |process| process.session == keeper.as_raw_pid() || marked(process.pid));
    found.iter().filter(|process| !process.exiting).map(|process| process.pid).collect()
}

pub(super) fn signal_all(pids: &[Pid], signal: Signal) {
    for &pid in pids {
        // It may have exited since it was found.
        let _ = kill_process(pid, signal);
    }
}

/// Whether `pid` has begun to exit. Freeing a GPU context can keep it in that state for a while.
pub(super) fn is_exiting(pid: Pid) -> bool {
    Process::read(pid).is_some_and(|process| process.exiting)
}

/// Whether `pid` catches or ignores `signal`.
pub(super) fn handles(pid: Pid, signal: Signal) -> bool {
    ["SigCgt", "SigIgn"]
        .into_iter()
        .filter_map(|name| u128::from_str_radix(&field(pid.as_raw_pid() as u32, name)?, 16).ok())
        .any(|mask| mask & (1 << (signal.as_raw() - 1)) != 0)
}
