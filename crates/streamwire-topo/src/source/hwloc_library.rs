//! Asks hwloc, loaded at run time, to describe this machine.

use std::env;
use std::ffi::{CStr, c_int};
use std::io;
use std::ptr::null_mut;
use std::sync::OnceLock;

use streamwire_sys::hwloc::{self as sys, Hwloc};

/// They would start CUDA or another runtime, which must not come before a fork or an MPS daemon.
const UNWANTED: [&CStr; 6] = [c"cuda", c"opencl", c"nvml", c"rsmi", c"levelzero", c"gl"];

/// The machine in hwloc's XML, or why that cannot be had.
pub(super) fn export() -> Result<String, String> {
    static LIBRARY: OnceLock<Result<Hwloc, String>> = OnceLock::new();
    let hwloc = LIBRARY.get_or_init(load).as_ref()?;
    let check = |status: c_int| match status {
        0 => Ok(()),
        _ => Err(format!("hwloc has failed ({})", io::Error::last_os_error())),
    };
    let (mut topology, mut buffer, mut len) = (null_mut(), null_mut(), 0);
    // SAFETY: the pointers are to locals. The topology is used only between its creation and its end, and the buffer
    // is a C string until it is freed.
    unsafe {
        check(hwloc.hwloc_topology_init(&mut topology))?;
        for component in UNWANTED {
            // It fails for a component that is not installed.
            let flags = sys::HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST.into();
            hwloc.hwloc_topology_set_components(topology, flags, component.as_ptr());
        }
        let text =
            check(hwloc.hwloc_topology_set_io_types_filter(topology, sys::HWLOC_TYPE_FILTER_KEEP_IMPORTANT))
                .and_then(|()| check(hwloc.hwloc_topology_load(topology)))
                .and_then(|()| {
                    check(hwloc.hwloc_topology_export_xmlbuffer(topology, &mut buffer, &mut len, 0))
                })
                .map(|()| CStr::from_ptr(buffer).to_string_lossy().into_owned())
                .inspect(|_| hwloc.hwloc_free_xmlbuffer(topology, buffer));
        hwloc.hwloc_topology_destroy(topology);
        text
    }
}

fn load() -> Result<Hwloc, String> {
    let named = env::var_os("STREAMWIRE_HWLOC_LIBRARY").filter(|name| !name.is_empty());
    let name = named.unwrap_or_else(|| "libhwloc.so.15".into());
    // SAFETY: hwloc's initialisers are sound to run, and the user vouches for a library that they name.
    unsafe { Hwloc::new(&name) }.map_err(|_| {
        format!("hwloc 2.1 or later was not found as {} (Debian's package is libhwloc15)", name.display())
    })
}
