//! What the members of a job know, and strangers do not.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::{env, fmt};

use rustix::rand::{GetRandomFlags, getrandom};

use crate::error::{Attempt, Error, Result};

pub(crate) const VARIABLE: &str = "STREAMWIRE_SECRET";
/// Under the home directory.
const FILE: &str = ".streamwire/secret";
const MAX_LEN: usize = 4096;

#[derive(Clone)]
pub(crate) struct Secret(Vec<u8>);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

impl Secret {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        Self::checked(bytes.into(), "a secret")
    }

    /// The variable's value, or else the contents of the user's file, which is made if there is none.
    pub fn find() -> Result<Self> {
        if let Some(value) = env::var_os(VARIABLE) {
            return Self::checked(value.into_vec(), VARIABLE);
        }
        let home = env::home_dir().filter(|home| home.is_absolute()).ok_or_else(|| {
            Error::invalid(format_args!("there is no home directory to keep a secret in: set {VARIABLE}"))
        })?;
        Self::from_file(&home.join(FILE))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn checked(bytes: Vec<u8>, origin: impl fmt::Display) -> Result<Self> {
        if !(1..=MAX_LEN).contains(&bytes.len()) {
            return Err(Error::invalid(format_args!("{origin} must have 1 to {MAX_LEN} bytes")));
        }
        Ok(Self(bytes))
    }

    pub(crate) fn from_file(path: &Path) -> Result<Self> {
        let shown = path.display();
        if !path.exists() {
            create(path).to(format_args!("make {shown}, which is needed unless {VARIABLE} is set"))?;
        }
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| {
            (&file).take(MAX_LEN as u64 + 3).read_to_end(&mut bytes)?;
            file.metadata()
        });
        let found = read.to(format_args!("read the secret in {shown}"))?;
        if found.uid() != rustix::process::geteuid().as_raw() {
            return Err(Error::invalid(format_args!("the secret in {shown} belongs to another user")));
        }
        if found.mode() & 0o077 != 0 {
            return Err(Error::invalid(format_args!(
                "other users have access to the secret in {shown}: remove it, or `chmod 600` it"
            )));
        }
        let line = bytes.strip_suffix(b"\r\n").or(bytes.strip_suffix(b"\n")).unwrap_or(&bytes);
        Self::checked(line.into(), format_args!("the secret in {shown}"))
    }
}

pub(crate) fn random_bytes() -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    // The kernel never cuts so small a request short.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(bytes)
}

/// The file appears whole or not at all, and of several hosts that share it, the first wins.
fn create(path: &Path) -> io::Result<()> {
    let folder = path.parent().ok_or(ErrorKind::InvalidInput)?;
    DirBuilder::new().mode(0o700).recursive(true).create(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(draft, "{}", blake3::Hash::from(random_bytes()?).to_hex())?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(lost) if lost.error.kind() != ErrorKind::AlreadyExists => Err(lost.error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;
    use std::thread;

    use super::*;

    #[test]
    fn racing_first_uses_agree_on_one_private_file() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join(FILE);
        let secrets = thread::scope(|scope| {
            [(); 8].map(|()| scope.spawn(|| Secret::from_file(&path).unwrap())).map(|one| one.join().unwrap())
        });
        assert!(secrets.iter().all(|secret| secret.bytes() == secrets[0].bytes() && secret.0.len() == 64));
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
        assert_eq!(format!("{:?}", secrets[0]), "Secret(..)");
    }

    #[test]
    fn a_file_is_one_private_line() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |text: &str| fs::write(&file, text).map(|()| Secret::from_file(file.path())).unwrap();
        for text in ["swordfish", "swordfish\n", "swordfish\r\n"] {
            assert_eq!(read(text).unwrap().bytes(), b"swordfish");
        }
        for text in ["\n", &"x".repeat(2 * MAX_LEN)] {
            assert!(read(text).unwrap_err().to_string().contains("1 to 4096 bytes"));
        }
        fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
        let refusal = read("swordfish").unwrap_err().to_string();
        assert!(refusal.contains("chmod 600") && !refusal.contains("swordfish"), "{refusal}");
    }
}
