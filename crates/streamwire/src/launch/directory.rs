//! The private directory that holds a job's sockets.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, PathBuf};

use tempfile::TempDir;

pub(crate) const PREFIX: &str = "streamwire-";
const RANDOM_BYTES: usize = 8;
/// `sun_path` holds 108 bytes, of which the last is a NUL.
const MAX_SOCKET_PATH: usize = 107;
/// The longest name that a rank may give a socket in the directory.
const MAX_SOCKET_NAME: usize = 24;
const MAX_PARENT: usize = MAX_SOCKET_PATH - (1 + PREFIX.len() + RANDOM_BYTES) - (1 + MAX_SOCKET_NAME);

/// `TMPDIR`, or `/tmp` if socket paths would not fit there.
pub(crate) fn parent() -> PathBuf {
    // Absolute, because ranks may change their working directory.
    let preferred = path::absolute(std::env::temp_dir()).ok();
    preferred.filter(|path| path.as_os_str().len() <= MAX_PARENT).unwrap_or_else(|| "/tmp".into())
}

/// Makes the directory under [`parent`].
pub(crate) fn create() -> io::Result<TempDir> {
    let parent = parent();
    tempfile::Builder::new()
        .prefix(PREFIX)
        .rand_bytes(RANDOM_BYTES)
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(&parent)
        .map_err(|error| {
            io::Error::other(format!("cannot make the job directory in {}: {error}", parent.display()))
        })
}
