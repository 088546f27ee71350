//! The file that a timeline goes to, which is replaced whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, linkat};

pub(crate) struct Destination {
    /// Absolute, and not a link to a file.
    path: PathBuf,
}

impl Destination {
    /// Fails if the file could not be written now, and changes nothing.
    pub fn check(path: &Path) -> io::Result<Self> {
        let check = || {
            let resolved = match fs::canonicalize(path) {
                // Renaming over a device, such as /dev/null, would replace it.
                Ok(found) if !found.is_file() => return Err(io::Error::other("it is not a regular file")),
                Ok(found) => rustix::fs::access(&found, Access::WRITE_OK).map(|()| found)?,
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                Err(error) if path.as_os_str().as_bytes().ends_with(b"/") => return Err(error),
                Err(_) => path::absolute(path)?,
            };
            let this = Self { path: resolved };
            tempfile::tempfile_in(this.folder()).map(|_| this)
        };
        check().map_err(|error| refusal(path, &error))
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// The draft has no name until it is complete, so a process that is killed meanwhile leaves nothing.
    pub fn write(&self, fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> io::Result<()> {
        let write = || {
            let mut draft = BufWriter::with_capacity(1 << 18, tempfile::tempfile_in(self.folder())?);
            fill(&mut draft)?;
            let mut draft = draft.into_inner()?;
            let named = tempfile::Builder::new().make_in(self.folder(), |name| {
                let source = format!("/proc/self/fd/{}", draft.as_raw_fd());
                // NFS, for one, cannot give a name to a file that has none.
                linkat(CWD, source, CWD, name, AtFlags::SYMLINK_FOLLOW).or_else(|_| {
                    let mut copy = File::create_new(name)?;
                    let copied = draft.rewind().and_then(|()| io::copy(&mut draft, &mut copy));
                    copied.and_then(|_| copy.sync_all()).inspect_err(|_| _ = fs::remove_file(name))
                })
            })?;
            Ok(named.persist(&self.path)?)
        };
        write().map_err(|error| refusal(&self.path, &error))
    }
}

/// Its kind is never one that a launcher would take for its program's being missing or forbidden.
fn refusal(path: &Path, cause: &io::Error) -> io::Error {
    io::Error::other(format!("cannot write the trace to {path:?}: {cause}"))
}
