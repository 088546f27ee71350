//! Linux's calls for the CPUs of threads and the NUMA nodes of pages.

use std::ffi::{c_int, c_long, c_ulong};
use std::ops::Range;
use std::{fs, io, ptr};

const BITS: u32 = c_ulong::BITS;
/// The most CPUs that Linux can be built for, which is more than its most NUMA nodes.
const MEMBERS: u32 = 8192;
const MPOL_MF_STRICT: c_ulong = 1;
const MPOL_MF_MOVE: c_ulong = 2;
const MPOL_F_MEMS_ALLOWED: c_ulong = 4;

/// A set of CPUs or NUMA nodes.
pub(crate) struct Mask([c_ulong; (MEMBERS / BITS) as usize]);

impl Mask {
    pub fn of(members: impl IntoIterator<Item = u32>) -> Self {
        let mut mask = Self([0; _]);
        for member in members.into_iter().filter(|&member| member < MEMBERS) {
            mask.0[(member / BITS) as usize] |= 1 << (member % BITS);
        }
        mask
    }

    fn members(&self) -> Vec<u32> {
        (0..MEMBERS).filter(|member| self.0[(member / BITS) as usize] >> (member % BITS) & 1 == 1).collect()
    }
}

/// The kernel reads or writes at most this many bits of a mask of nodes.
const NODE_BITS: c_ulong = 1025;

fn check(status: c_long) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The CPUs that the calling thread may run on.
pub(crate) fn affinity() -> io::Result<Vec<u32>> {
    let mut mask = Mask::of([]);
    // SAFETY: the mask is as long as it is said to be.
    check(unsafe { libc::syscall(libc::SYS_sched_getaffinity, 0, size_of::<Mask>(), mask.0.as_mut_ptr()) })?;
    Ok(mask.members())
}

/// Moves the calling thread to those of `cpus` that its cpuset has.
pub(crate) fn set_affinity(cpus: &Mask) -> io::Result<()> {
    // SAFETY: the mask is as long as it is said to be.
    check(unsafe { libc::syscall(libc::SYS_sched_setaffinity, 0, size_of::<Mask>(), cpus.0.as_ptr()) })
}

/// The calling thread's policy, and the nodes that `flags` ask for.
fn policy(flags: c_ulong) -> io::Result<(c_int, Mask)> {
    let (mut mode, mut mask) = (0, Mask::of([]));
    // SAFETY: both pointers are to locals, and the mask has more bits than it is said to have.
    check(unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, mask.0.as_mut_ptr(), NODE_BITS, 0usize, flags)
    })?;
    Ok((mode, mask))
}

/// The nodes that have memory, and are in the process's cpuset.
pub(crate) fn allowed_nodes() -> io::Result<Vec<u32>> {
    policy(MPOL_F_MEMS_ALLOWED).map(|(_, mask)| mask.members())
}

/// Has the calling thread take new pages from `node` first, unless it has been given a policy already.
pub(crate) fn prefer_node(node: u32) -> io::Result<()> {
    if policy(0)?.0 != libc::MPOL_DEFAULT {
        return Ok(());
    }
    let mask = Mask::of([node]);
    // SAFETY: the mask has more bits than it is said to have.
    check(unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_PREFERRED, mask.0.as_ptr(), NODE_BITS) })
}

/// Sets the policy of whole pages. With `migrate`, those that exist are moved.
pub(crate) fn bind(pages: &Range<usize>, mode: c_int, nodes: &Mask, migrate: bool) -> io::Result<()> {
    let must_obey = if mode == libc::MPOL_BIND { MPOL_MF_STRICT } else { 0 };
    let flags = if migrate { MPOL_MF_MOVE | must_obey } else { 0 };
    // SAFETY: the kernel checks the range, whose contents stay as they are. The mask is long enough.
    check(unsafe {
        libc::syscall(libc::SYS_mbind, pages.start, pages.len(), mode, nodes.0.as_ptr(), NODE_BITS, flags)
    })
}

/// Says which of the nodes that pages are bound to comes first. Before Linux 5.17 it fails, and the nearest does.
pub(crate) fn set_home(pages: &Range<usize>, node: u32) -> io::Result<()> {
    const SET_MEMPOLICY_HOME_NODE: c_long = 450;
    // SAFETY: the kernel checks the range, whose contents stay as they are.
    check(unsafe {
        libc::syscall(SET_MEMPOLICY_HOME_NODE, pages.start, pages.len(), node as c_ulong, 0usize)
    })
}

/// The node of each page, or `None` for one that has not been written to.
pub(crate) fn nodes_of(pages: &[usize]) -> io::Result<Vec<Option<u32>>> {
    let mut nodes: Vec<c_int> = vec![0; pages.len()];
    // SAFETY: both arrays have that many entries. With no targets, nothing is moved.
    check(unsafe {
        libc::syscall(
            libc::SYS_move_pages,
            0,
            pages.len(),
            pages.as_ptr(),
            ptr::null::<c_int>(),
            nodes.as_mut_ptr(),
            0,
        )
    })?;
    Ok(nodes.into_iter().map(|node| node.try_into().ok()).collect())
}

/// Fails unless all of the pages are mapped.
pub(crate) fn check_mapped(pages: &Range<usize>) -> io::Result<()> {
    // SAFETY: the kernel checks the range, and has done nothing else for this flag since Linux 2.6.19.
    check(unsafe { libc::msync(pages.start as *mut _, pages.len(), libc::MS_ASYNC) }.into())
}

/// The bytes of a node that are free, or hold only files' cached contents.
pub(crate) fn available(node: u32) -> Option<usize> {
    let text = fs::read_to_string(format!("/sys/devices/system/node/node{node}/meminfo")).ok()?;
    let kibibytes = |key| text.split_once(key)?.1.split_whitespace().next()?.parse::<usize>().ok();
    Some((kibibytes("MemFree:")? + kibibytes("Inactive(file):").unwrap_or(0)) << 10)
}
