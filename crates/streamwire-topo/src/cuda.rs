//! Finds the graph's GPUs in CUDA.

use std::ffi::CString;
use std::sync::Arc;

use cudarc::driver::{CudaContext, DriverError, result, sys};

use crate::error::{Error, Result};
use crate::node::Node;

/// Whether the process has loaded the driver. One that has not has no device memory.
pub(crate) fn is_loaded() -> bool {
    // SAFETY: with this flag nothing is loaded, and the handle is only given back.
    unsafe {
        let handle = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        !handle.is_null() && libc::dlclose(handle) == 0
    }
}

/// A GPU's number in this process, if CUDA sees it. This starts CUDA.
pub(crate) fn ordinal(gpu: &Node) -> Option<i32> {
    // SAFETY: this only tries to load the driver's library, whose initialisers are sound to run.
    (unsafe { sys::is_culib_present() } && result::init().is_ok()).then_some(())?;
    let by_uuid = (0..result::device::get_count().ok()?).find(|&ordinal| {
        let own = result::device::get_uuid(ordinal)
            .map(|uuid| u128::from_be_bytes(uuid.bytes.map(|byte| byte as u8)));
        own.is_ok_and(|own| {
            gpu.uuid.as_ref().is_some_and(|uuid| uuid.replace('-', "") == format!("GPU{own:032x}"))
        })
    });
    by_uuid.or_else(|| {
        let (address, mut ordinal) = (CString::new(gpu.pci.as_deref()?).ok()?, 0);
        // SAFETY: both pointers are to locals.
        unsafe { sys::cuDeviceGetByPCIBusId(&mut ordinal, address.as_ptr()) }.result().ok().map(|()| ordinal)
    })
}

pub(crate) fn open(ordinal: i32) -> Result<Arc<CudaContext>> {
    CudaContext::new(ordinal as usize).map_err(refused("open a GPU"))
}

pub(crate) fn refused(attempt: &str) -> impl Fn(DriverError) -> Error + Copy {
    move |error| Error::system(attempt, format_args!("{:?}", error.0))
}

/// Gives the calling thread its context back when it is dropped. The driver must be loaded.
pub(crate) struct KeepContext(Option<sys::CUcontext>);

impl KeepContext {
    pub fn new() -> Self {
        Self(result::ctx::get_current().ok().flatten())
    }
}

impl Drop for KeepContext {
    fn drop(&mut self) {
        // SAFETY: it is the context that the thread had, or none.
        let _ = unsafe { sys::cuCtxSetCurrent(self.0.unwrap_or(std::ptr::null_mut())) };
    }
}
