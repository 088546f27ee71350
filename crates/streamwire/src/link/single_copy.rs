//! Copies between this process's memory and another's, by the kernel (cross-memory attach).

use std::{fs, io};

use super::card::Process;
use super::peer::Fate;
use crate::error::{Error, ErrorKind};

/// Processes that start the ranks of one job on a host, and nothing else.
const LAUNCHERS: [&str; 10] = [
    "hydra_pmi_proxy",
    "mpiexec",
    "mpirun",
    "orted",
    "orterun",
    "prted",
    "prterun",
    "pt_elastic",
    "slurmstepd",
    "sw-keeper",
];

/// Whether this process may read the other's memory. Sandboxes and ptrace rules often forbid it.
pub(crate) fn probe(process: Process) -> bool {
    let mut token = 0u64;
    // SAFETY: the local range is `token`.
    let read = unsafe { copy(process.id, &raw mut token as usize, process.token_address as usize, 8, false) };
    read.is_ok() && token == process.token
}

/// Lets the job's other ranks reach this process where Yama allows that only to ancestors. `ancestor` is the
/// parent of them all.
pub(crate) fn admit_descendants_of(ancestor: u32) {
    use rustix::process::{PTracer, Pid, set_ptracer};
    // Without Yama this fails, and is not needed.
    let _ = Pid::from_raw(ancestor as i32).map(|pid| set_ptracer(PTracer::ProcessID(pid)));
}

/// The nearest ancestor that is a launcher. Any other, such as a shell, has descendants that are no part of the job.
pub(crate) fn launcher() -> Option<u32> {
    let parent_of = |process: &u32| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent_of).find(|process| {
        fs::read_to_string(format!("/proc/{process}/comm")).is_ok_and(|name| LAUNCHERS.contains(&name.trim()))
    })
}

/// What a failed copy to or from the memory of `rank` means.
pub(crate) fn blame(rank: u32, error: &io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::ESRCH) => Fate::Died.loss(rank),
        _ => Error::new(
            ErrorKind::System,
            format_args!("cannot copy to or from the memory of rank {rank}: {error}"),
        ),
    }
}

/// Copies `len` bytes from `local` to `remote` if `outward`, and otherwise the other way.
///
/// # Safety
/// `local` is valid for that, and the other process has lent `remote`.
pub(crate) unsafe fn copy(
    process: u32,
    local: usize,
    remote: usize,
    len: usize,
    outward: bool,
) -> io::Result<()> {
    let call = if outward { libc::process_vm_writev } else { libc::process_vm_readv };
    let mut done = 0;
    while done < len {
        let [local, remote] =
            [local, remote].map(|at| libc::iovec { iov_base: (at + done) as _, iov_len: len - done });
        // SAFETY: the caller vouches for both ranges.
        match unsafe { call(process as i32, &local, 1, &remote, 1, 0) } {
            ..=0 => return Err(io::Error::last_os_error()),
            copied => done += copied as usize,
        }
    }
    Ok(())
}
