//! Sockets that can be dialled though their names are gone, so that a job which is killed leaves no file.
//!
//! A rank opens its roommates' socket files while they have names, and reaches them through `/proc` from then on.
//! Nobody else can. A socket's file outlasts its rank, and its mode tells whether that has closed.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, Mode, OFlags};

use crate::error::{Attempt, Result};
use crate::open_files::make_room;

/// No new socket has it, whatever the umask.
const CLOSED: Mode = Mode::SVTX;

/// By the names that they had.
pub(crate) struct Handles(HashMap<String, OwnedFd>);

impl Handles {
    pub fn open<'a>(folder: &Path, names: impl ExactSizeIterator<Item = &'a str>) -> Result<Self> {
        make_room(names.len());
        let open = |name: &str| {
            let path = folder.join(name);
            let handle = fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
            Ok((name.into(), handle.to(format_args!("open {}", path.display()))?))
        };
        names.map(open).collect::<Result<_>>().map(Self)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/thread-self/fd/{}", self.0[name].as_raw_fd()).into()
    }

    pub fn mark_closed(&self, name: &str) {
        // Without the mark, a peer that has yet to dial takes the rank for dead.
        let _ = fs::chmod(self.path(name), Mode::RWXU | CLOSED);
    }

    /// Of a rank that is not a roommate, nothing is known here.
    pub fn is_unclosed(&self, name: &str) -> bool {
        let found = self.0.get(name).and_then(|handle| fs::fstat(handle).ok());
        found.is_some_and(|found| !Mode::from_raw_mode(found.st_mode).contains(CLOSED))
    }
}
