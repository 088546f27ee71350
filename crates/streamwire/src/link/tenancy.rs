//! A private folder that goes with the last process that needs it.
//!
//! Each holds a shared lock on the folder, which the kernel releases if the process dies. Whoever can lock it alone
//! removes it: the last to leave or, if none left in good order, the user's next job.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use super::place;
use crate::error::{Attempt, Error, Result};
use crate::launch::directory;

/// A process that dies can be missed at its sockets this long before its lock is released.
const LINGER: Duration = Duration::from_millis(500);

/// One process's hold on the folder.
pub(crate) struct Tenancy {
    pub path: PathBuf,
    folder: File,
}

impl Tenancy {
    /// Makes a folder with a new name.
    pub fn create() -> Result<Self> {
        Self::found(directory::create().to("join the job")?.keep())
    }

    /// Is the first to hold the folder at `path`, and removes those beside it that jobs have left behind.
    pub fn found(path: PathBuf) -> Result<Self> {
        Self::enter(path)?.marked()
    }

    /// Joins those who hold the folder at `path`.
    pub fn enter(path: PathBuf) -> Result<Self> {
        let folder =
            lock(&path).to(format_args!("enter {}, which every rank must be able to", path.display()))?;
        Ok(Self { path, folder })
    }

    /// Joins those who hold the folder at `path`, or makes it. Anyone may know its name.
    pub fn share(path: PathBuf) -> Result<Self> {
        loop {
            let is_new = match DirBuilder::new().mode(0o700).create(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => false,
                made => made.map(|()| true).to(format_args!("make {}", path.display()))?,
            };
            // A stranger's folder is not even locked, since that could wait for ever.
            let locked = fs::symlink_metadata(&path)
                .and_then(|found| is_private(&found).then(|| lock(&path)).transpose());
            match locked {
                Ok(None) => {
                    return Err(Error::invalid(format_args!(
                        "{} is not a private directory of this user: remove it, or set TMPDIR",
                        path.display()
                    )));
                }
                Ok(Some(folder))
                    if is_at(&path, &folder) && folder.metadata().is_ok_and(|open| is_private(&open)) =>
                {
                    let tenancy = Self { path, folder };
                    return if is_new { tenancy.marked() } else { Ok(tenancy) };
                }
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    return Err(error).to(format_args!("enter {}", path.display()));
                }
                // Its last tenant has just removed it.
                _ => {}
            }
        }
    }

    /// Gives the hold up without waiting.
    pub fn leave(&self) {
        // Unlocked first, or two ranks that leave at once would each leave the folder to the other.
        let _ = self.folder.unlock();
        remove_if_vacant(&self.path, &self.folder);
    }

    /// Only a locked folder gets the mark. It names the machine, because locks may not reach across machines.
    fn marked(self) -> Result<Self> {
        let mark = format!("host-{}", place::machine());
        File::create(self.path.join(&mark)).to(format_args!("write to {}", self.path.display()))?;
        self.path.parent().inspect(|parent| sweep(parent, &mark));
        Ok(self)
    }
}

/// Sees the folder go, if the others leave it or die soon.
impl Drop for Tenancy {
    fn drop(&mut self) {
        let limit = Instant::now() + LINGER;
        self.leave();
        while is_at(&self.path, &self.folder) && Instant::now() < limit {
            thread::sleep(LINGER / 100);
            self.leave();
        }
    }
}

fn lock(path: &Path) -> io::Result<File> {
    File::open(path).and_then(|folder| folder.lock_shared().map(|()| folder))
}

fn is_private(found: &fs::Metadata) -> bool {
    found.is_dir() && found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o077 == 0
}

/// A folder that was removed after it was opened may have a successor of the same name.
fn is_at(path: &Path, folder: &File) -> bool {
    let (Ok(named), Ok(open)) = (fs::symlink_metadata(path), folder.metadata()) else { return false };
    (named.dev(), named.ino()) == (open.dev(), open.ino())
}

fn remove_if_vacant(path: &Path, folder: &File) {
    if folder.try_lock().is_ok() {
        if is_at(path, folder) {
            // What stays is swept by a later job.
            let _ = fs::remove_dir_all(path);
        }
        // A fork may have a copy of the descriptor.
        let _ = folder.unlock();
    }
}

fn sweep(parent: &Path, mark: &str) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let path = entry.path();
        if entry.file_name().as_encoded_bytes().starts_with(directory::PREFIX.as_bytes())
            && entry.metadata().is_ok_and(|found| is_private(&found))
            && path.join(mark).exists()
            && let Ok(folder) = File::open(&path)
        {
            remove_if_vacant(&path, &folder);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_to_leave_removes_the_folder() {
        let first = Tenancy::create().unwrap();
        let (path, second) = (first.path.clone(), Tenancy::enter(first.path.clone()).unwrap());
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o700);
        File::create(path.join("socket of a dead rank")).unwrap();
        first.leave();
        assert!(path.exists());
        second.leave();
        assert!(!path.exists());
    }

    #[test]
    fn one_that_has_left_removes_the_folder_after_one_that_dies() {
        let survivor = Tenancy::create().unwrap();
        let (path, victim) = (survivor.path.clone(), lock(&survivor.path).unwrap());
        survivor.leave();
        thread::spawn(move || {
            thread::sleep(LINGER / 20);
            victim.unlock()
        });
        drop(survivor);
        assert!(!path.exists());
    }

    #[test]
    fn a_shared_folder_stays_while_it_is_held_however_others_come_and_go() {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("streamwire-shared");
        let visit = |visitor: usize| {
            for _ in 0..200 {
                let own = Tenancy::share(path.clone()).unwrap();
                File::create(own.path.join(visitor.to_string())).unwrap();
                thread::yield_now();
                fs::remove_file(own.path.join(visitor.to_string())).unwrap();
            }
        };
        thread::scope(|scope| (0..3).for_each(|visitor| _ = scope.spawn(move || visit(visitor))));
        assert!(!path.exists());

        DirBuilder::new().mode(0o750).create(&path).unwrap();
        fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o750)).unwrap();
        let link = parent.path().join("link");
        std::os::unix::fs::symlink(parent.path(), &link).unwrap();
        for path in [path, link] {
            assert!(
                Tenancy::share(path.clone()).err().unwrap().to_string().contains("not a private directory")
            );
            assert!(path.exists());
        }
    }

    #[test]
    fn a_sweep_takes_only_vacant_folders_with_this_hosts_mark() {
        let parent = tempfile::tempdir().unwrap();
        let folder = |name: &str, mark: &str| {
            let path = parent.path().join(name);
            DirBuilder::new().mode(0o700).create(&path).and_then(|()| File::create(path.join(mark))).unwrap();
            path
        };
        let vacant = folder("streamwire-a", "here");
        let kept = [folder("streamwire-b", "here"), folder("streamwire-c", "there"), folder("other", "here")];
        let _tenant = Tenancy::enter(kept[0].clone()).unwrap();
        sweep(parent.path(), "here");
        assert!(!vacant.exists());
        assert!(kept.iter().all(|path| path.exists()));
    }
}
