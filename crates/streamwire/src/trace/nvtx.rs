//! NVTX ranges, which a profiler shows beside the kernels.

use std::ffi::{CString, c_char};
use std::sync::OnceLock;

use streamwire_sys::libloading::{self, Library};

use crate::error::{Error, ErrorKind, Result};

/// CUDA 13's, and that of the releases before it.
const NAMES: [&str; 2] = ["libnvtx3interop.so.1", "libnvToolsExt.so.1"];

pub(super) struct Nvtx {
    start: unsafe extern "C" fn(*const c_char) -> u64,
    end: unsafe extern "C" fn(u64),
    _library: Library,
}

impl Nvtx {
    pub fn load() -> Result<&'static Self> {
        static LOADED: OnceLock<Option<Nvtx>> = OnceLock::new();
        let missing = || {
            let [new, old] = NAMES;
            let cause = format_args!(
                "nvtx is on, and neither {new} nor {old} can be loaded: put the CUDA toolkit's lib64, or the lib of \
                 PyPI's nvidia-nvtx, on LD_LIBRARY_PATH"
            );
            Error::new(ErrorKind::System, cause)
        };
        LOADED
            .get_or_init(|| NAMES.into_iter().find_map(|name| Self::open(name).ok()))
            .as_ref()
            .ok_or_else(missing)
    }

    fn open(name: &str) -> Result<Self, libloading::Error> {
        // SAFETY: NVTX's initialisers are sound to run, these are its functions' types, and it is never unloaded.
        unsafe {
            let library = Library::new(name)?;
            Ok(Self {
                start: *library.get(b"nvtxRangeStartA")?,
                end: *library.get(b"nvtxRangeEnd")?,
                _library: library,
            })
        }
    }

    pub fn start(&self, name: String) -> u64 {
        let name = CString::new(name).unwrap_or_default();
        // SAFETY: it is a C string, which NVTX copies.
        unsafe { (self.start)(name.as_ptr()) }
    }

    /// Any thread may end a range.
    pub fn end(&self, range: u64) {
        // SAFETY: it takes any number.
        unsafe { (self.end)(range) }
    }
}
