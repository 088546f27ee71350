//! Copies between this process's memory and another's, by the kernel (cross-memory attach).

use std::ops::Range;
use std::{fs, io};

use smallvec::SmallVec;
use streamwire_proto::shape::rects;

use super::card::Process;
use super::peer::Fate;
use crate::buffer::area::Area;
use crate::error::{Error, ErrorKind};
use crate::status::process::lineage;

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
    let read = unsafe {
        copy(
            process.id,
            Area::plain(process.token_address as usize),
            Area::plain(&raw mut token as usize),
            0..8,
            false,
        )
    };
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
    lineage(std::os::unix::process::parent_id()).find(|process| {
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

/// Copies some positions. `to` is in the other process if `outward`, and otherwise `from` is.
///
/// # Safety
/// They are valid for that here, and the other process has lent them there.
pub(crate) unsafe fn copy(
    process: u32,
    from: Area<'_>,
    to: Area<'_>,
    positions: Range<u64>,
    outward: bool,
) -> io::Result<()> {
    /// The kernel takes so many runs, and so many bytes, in one call.
    const RUNS: usize = 1024;
    const BYTES: u64 = 1 << 30;
    let call = if outward { libc::process_vm_writev } else { libc::process_vm_readv };
    let mut at = positions.start;
    while at < positions.end {
        let mut lists: [SmallVec<[libc::iovec; 1]>; 2] = Default::default();
        let pieces = rects(from.shape, to.shape, at..positions.end.min(at + BYTES));
        for (offsets, len) in
            pieces.flat_map(|rect| rect.rows().map(move |row| (row, rect.width as usize))).take(RUNS)
        {
            for (list, address) in lists.iter_mut().zip([from.at(offsets[0]), to.at(offsets[1])]) {
                match list.last_mut().filter(|last| last.iov_base as usize + last.iov_len == address) {
                    Some(last) => last.iov_len += len,
                    None => list.push(libc::iovec { iov_base: address as _, iov_len: len }),
                }
            }
        }
        let (local, remote) = (&lists[usize::from(!outward)], &lists[usize::from(outward)]);
        // SAFETY: the caller vouches for every run.
        match unsafe {
            call(process as i32, local.as_ptr(), local.len() as _, remote.as_ptr(), remote.len() as _, 0)
        } {
            ..=0 => return Err(io::Error::last_os_error()),
            copied => at += copied as u64,
        }
    }
    Ok(())
}
