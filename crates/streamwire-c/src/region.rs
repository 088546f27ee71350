//! A region, as its owner sees it.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use streamwire::{KEY_LEN, Permission, Region, RegionHandle};

use crate::argument::{self, array, cleared, free, plain, required};
use crate::comm::sw_comm_t;
use crate::error::{Error, Result, entry, sw_result_t};
use crate::place::Held;
use crate::stream::sw_stream_t;

/// Memory of this rank that others put into and get from, with its signals. It lasts until sw_region_free. Any number
/// of threads may use it at once, except to free it or set its timeout.
pub struct sw_region_t {
    region: Region,
    /// Has the region's timeout, for its calls on streams.
    handle: sw_comm_t,
}

/// What the holders of a key may do with the region's memory. All of them may give signals.
pub type sw_permission_t = c_int;

/// Get.
pub const SW_READ: sw_permission_t = 129;
/// Put.
pub const SW_WRITE: sw_permission_t = 130;
/// Both.
pub const SW_READ_WRITE: sw_permission_t = 131;

/// The length of a region's key.
pub const SW_KEY_LEN: usize = 48;

/// What sw_attach takes. It can be sent by any means, and works in this job until the region is closed.
#[repr(C)]
pub struct sw_key_t {
    pub bytes: [u8; SW_KEY_LEN],
}

/// `cbindgen.toml` has its definition in C.
pub type sw_region_handle = RegionHandle;

const _: () = assert!(SW_KEY_LEN == KEY_LEN && size_of::<sw_region_handle>() == size_of::<[u64; 8]>());

fn permission_of(code: sw_permission_t) -> Result<Permission> {
    match code {
        SW_READ => Ok(Permission::Read),
        SW_WRITE => Ok(Permission::Write),
        SW_READ_WRITE => Ok(Permission::ReadWrite),
        _ => {
            Err(Error::invalid(format_args!("permission is SW_READ, SW_WRITE or SW_READ_WRITE, not {code}")))
        }
    }
}

/// Lets the ranks that are given its key access a buffer, and give `signals` signals, numbered from 0. No other rank
/// takes part in the call. On a stream, which cannot be captured, no rank can attach it until the stream has got here.
///
/// Accesses are ordered with this rank's own uses of the buffer only by signals and messages. The buffer has to stay
/// valid until sw_region_close succeeds. Device memory that cannot be exported, such as a pool's, is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_register(
    comm: Option<&sw_comm_t>,
    data: *mut c_void,
    nbytes: usize,
    permission: sw_permission_t,
    signals: usize,
    stream: sw_stream_t,
    region: Option<&mut MaybeUninit<*mut sw_region_t>>,
) -> sw_result_t {
    entry("register", || {
        let (out, handle) = (cleared(region, "region")?, required(comm, "comm")?);
        let permission = permission_of(permission)?;
        // SAFETY: the C contract. The wrapper stays with the region.
        let region = unsafe {
            let Held { buffer, .. } = &Held::new(handle, data, plain(nbytes)?, sw_stream_t::THREAD)?;
            let by_thread = || handle.comm.register(buffer, permission, signals);
            handle.call(stream, by_thread, |on| on.register(buffer, permission, signals))
        }?;
        *out = Box::into_raw(Box::new(sw_region_t { region, handle: handle.twin() }));
        Ok(())
    })
}

/// Gives a region's key.
#[unsafe(no_mangle)]
pub extern "C" fn sw_region_key(
    region: Option<&sw_region_t>,
    key: Option<&mut MaybeUninit<sw_key_t>>,
) -> sw_result_t {
    entry("region_key", || {
        required(key, "key")?.write(sw_key_t { bytes: *required(region, "region")?.region.key() });
        Ok(())
    })
}

/// Holds the thread or stream until a signal has been given `take` times, by any ranks, and consumes those. What was
/// put before them is then there.
///
/// `peer` is the rank that it depends on: rather than wait, it fails if that rank is gone, or if its attachment has
/// failed. With SW_ANY it fails if any rank that has attached the region dies or fails in that way, and once no other
/// rank is left. With SW_NULL it passes at once. A wait that fails consumes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_region_wait(
    region: Option<&sw_region_t>,
    signal: usize,
    take: u32,
    peer: c_int,
    stream: sw_stream_t,
) -> sw_result_t {
    entry("wait for a signal", || {
        let (sw_region_t { region, handle }, peer) = (required(region, "region")?, argument::source(peer)?);
        let by_thread = || region.wait(signal, take, peer);
        // SAFETY: the C contract.
        unsafe { handle.call(stream, by_thread, |on| on.wait_signal(region, signal, take, peer)) }
    })
}

/// Like a thread's sw_region_wait, for whichever of `count` signals comes first, whose number `signal` becomes. If
/// several have come, that is the first of them in the list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_region_wait_any(
    region: Option<&sw_region_t>,
    signals: *const usize,
    count: usize,
    take: u32,
    peer: c_int,
    signal: Option<&mut MaybeUninit<usize>>,
) -> sw_result_t {
    entry("wait for a signal", || {
        let (out, one) = (required(signal, "signal")?, required(region, "region")?);
        // SAFETY: the C contract.
        let signals = unsafe { array(signals, count, "signals") }?;
        out.write(one.region.wait_any(signals, take, argument::source(peer)?)?);
        Ok(())
    })
}

/// Like sw_region_wait_any, but never waits. `found` becomes 1 if it has consumed a signal, and otherwise 0. `signal`
/// may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_region_test_any(
    region: Option<&sw_region_t>,
    signals: *const usize,
    count: usize,
    take: u32,
    peer: c_int,
    found: Option<&mut MaybeUninit<c_int>>,
    signal: Option<&mut MaybeUninit<usize>>,
) -> sw_result_t {
    entry("test for a signal", || {
        let (found, one) = (required(found, "found")?.write(0), required(region, "region")?);
        // SAFETY: the C contract.
        let signals = unsafe { array(signals, count, "signals") }?;
        let came = one.region.test_any(signals, take, argument::source(peer)?)?;
        *found = came.is_some().into();
        if let Some((out, came)) = signal.zip(came) {
            out.write(came);
        }
        Ok(())
    })
}

/// Gives what the sw_wait_signal_ functions of streamwire_region.cuh take, for a region in device memory. Each such
/// wait has the region's timeout, and depends on every rank that has attached it. After a failure, take a new handle.
///
/// Kernels that use it have to finish before sw_region_free. Until then, the library frees no GPU memory.
#[unsafe(no_mangle)]
pub extern "C" fn sw_region_device_handle(
    region: Option<&sw_region_t>,
    handle: Option<&mut MaybeUninit<sw_region_handle>>,
) -> sw_result_t {
    entry("device_handle", || {
        required(handle, "handle")?.write(required(region, "region")?.region.device_handle()?);
        Ok(())
    })
}

/// Gives each later call on a region `seconds`, in place of its communicator's timeout.
#[unsafe(no_mangle)]
pub extern "C" fn sw_region_set_timeout(region: Option<&mut sw_region_t>, seconds: f64) -> sw_result_t {
    entry("region_set_timeout", || {
        let one = required(region, "region")?;
        one.region = one.region.with_timeout(one.handle.set_timeout(seconds)?);
        Ok(())
    })
}

/// Revokes the key, and blocks until no other rank can touch the memory, which may then be freed. The waits that this
/// rank has queued finish first, and then the accesses that others have called. It may be called again, and leaves the
/// handle to be freed.
///
/// After an error the memory may still be accessed, and the region goes on closing in the background.
#[unsafe(no_mangle)]
pub extern "C" fn sw_region_close(region: Option<&sw_region_t>) -> sw_result_t {
    entry("region_close", || Ok(required(region, "region")?.region.close()?))
}

/// Frees a region's handle, which may be NULL, and sets it to NULL. It never blocks. One that is still open closes in
/// the background, so its memory has to be from sw_alloc or never be freed: only sw_region_close tells when it may be.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_region_free(region: Option<&mut *mut sw_region_t>) -> sw_result_t {
    // SAFETY: the C contract. The handle came from `sw_register`.
    entry("region_free", || unsafe { free(required(region, "region")?) })
}
