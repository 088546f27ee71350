//! Finds and loads UCX.

use std::error::Error as _;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use parking_lot::Mutex;
use streamwire_sys::libloading::os::unix::{Library, RTLD_LAZY};
use streamwire_sys::ucx::{self as sys, Ucp};

use crate::error::{Error, ErrorKind, Result};

const NAME: &str = "libucp.so.0";
pub(super) const OLDEST: [u32; 2] = [1, 13];

pub(super) struct Ucx {
    pub api: Ucp,
    pub path: PathBuf,
    pub version: [u32; 3],
}

impl Ucx {
    /// Loads `chosen`, which is the library or a folder with it. Without one, it is the system's or else the wheel's.
    /// One that the process has loaded already, as an MPI may have, comes before all: two would share their parts.
    pub fn load(chosen: Option<&Path>) -> Result<&'static Self> {
        static LOADED: Mutex<Option<&Ucx>> = Mutex::new(None);
        let mut loaded = LOADED.lock();
        if let Some(ucx) = *loaded {
            return Ok(ucx);
        }
        let candidates = match chosen {
            _ if is_loaded(NAME) => vec![NAME.into()],
            Some(folder) if folder.is_dir() => vec![folder.join(NAME)],
            Some(file) => vec![file.into()],
            None => [NAME.into()].into_iter().chain(wheels()).collect(),
        };
        let mut causes = Vec::new();
        // On a thread of its own, whose signal stack UCX may replace.
        let open =
            |path| thread::scope(|scope| scope.spawn(|| Self::open(path)).join().expect("it does not panic"));
        let found =
            candidates.into_iter().find_map(|path| open(path).map_err(|cause| causes.push(cause)).ok());
        let missing = || {
            let cause = format!(
                "ranks that share no memory need UCX, which cannot be loaded ({}): install the system's package, or \
                 `pip install streamwire[ucx]`, or set STREAMWIRE_UCX_LIBRARY to its {NAME}",
                causes.join("; ")
            );
            Error::new(ErrorKind::System, cause)
        };
        Ok(loaded.insert(Box::leak(Box::new(found.ok_or_else(missing)?))))
    }

    fn open(path: PathBuf) -> Result<Self, String> {
        let describe =
            |error: streamwire_sys::libloading::Error| error.source().unwrap_or(&error).to_string();
        let was_loaded = is_loaded("libucs.so.0");
        // SAFETY: UCX's initialisers are sound to run, and it is never unloaded.
        let library =
            unsafe { Library::open(Some(&path), RTLD_LAZY | libc::RTLD_NODELETE) }.map_err(describe)?;
        // SAFETY: that is the function's type. It puts back the handlers that loading has replaced.
        unsafe {
            let restore = library.get::<unsafe extern "C" fn()>(b"ucs_debug_disable_signals\0");
            restore.iter().filter(|_| !was_loaded).for_each(|restore| restore());
        }
        // SAFETY: the bindings are those of UCX's stable interface.
        let api = unsafe { Ucp::from_library(library) }.map_err(describe)?;
        let mut version = [0; 3];
        let [major, minor, release] = &mut version;
        // SAFETY: the pointers are to locals.
        unsafe { api.ucp_get_version(major, minor, release) };
        let path = file_of(api.ucp_get_version as _).unwrap_or(path);
        if version[..2] < OLDEST[..] {
            return Err(format!("{} is UCX {}.{}, older than 1.13", path.display(), version[0], version[1]));
        }
        Ok(Self { api, path, version })
    }

    pub fn describe(&self, status: sys::ucs_status_t) -> String {
        // SAFETY: every status has a C string.
        unsafe { CStr::from_ptr(self.api.ucs_status_string(status)) }.to_string_lossy().to_lowercase()
    }

    pub fn check(&self, status: sys::ucs_status_t, attempt: &str) -> Result<()> {
        let refusal =
            || Error::new(ErrorKind::System, format_args!("UCX cannot {attempt}: {}", self.describe(status)));
        if status == sys::UCS_OK { Ok(()) } else { Err(refusal()) }
    }
}

fn is_loaded(name: &str) -> bool {
    // SAFETY: this loads nothing.
    unsafe { Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok()
}

/// The file that holds the code at `address`.
fn file_of(address: *const libc::c_void) -> Option<PathBuf> {
    // SAFETY: zeros are a valid `Dl_info`, whose name is a C string after a call that succeeds.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0)
            .then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

/// The copies of PyPI's `libucx`: beside the Python package, and in the active virtual environment.
fn wheels() -> impl Iterator<Item = PathBuf> {
    let beside = file_of(wheels as _).and_then(|module| Some(module.parent()?.parent()?.to_owned()));
    let pythons = env::var_os("VIRTUAL_ENV").and_then(|root| fs::read_dir(Path::new(&root).join("lib")).ok());
    let sites = pythons.into_iter().flatten().flatten().map(|python| python.path().join("site-packages"));
    beside
        .into_iter()
        .chain(sites)
        .map(|site| site.join("libucx/lib").join(NAME))
        .filter(|path| path.exists())
}
