//! The process's limit on open files.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// What a process may have open besides a descriptor for each peer.
const SPARE_FILES: u64 = 512;

/// Raises the limit on open files, if it is too low for a descriptor for each of so many peers.
pub(crate) fn make_room(peers: usize) {
    let (limit, needed) = (getrlimit(Resource::Nofile), peers as u64 + SPARE_FILES);
    if let Some(current) = limit.current.filter(|&current| current < needed) {
        let raised = (current + peers as u64).min(limit.maximum.unwrap_or(u64::MAX));
        // If that is not enough, the call that opens one too many says so.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(raised), ..limit });
    }
}
