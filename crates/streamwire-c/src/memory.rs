//! The memory of `sw_alloc`, and the way back from a pointer to its buffer.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use parking_lot::RwLock;
use streamwire::{Buffer, Memory};

use crate::argument::{cleared, required};
use crate::comm::sw_comm_t;
use crate::error::{Error, Result, entry, sw_result_t};

/// Where sw_alloc puts memory.
pub type sw_memory_t = c_int;

/// Shared host memory, which peers and GPUs reach with no system call.
pub const SW_HOST: sw_memory_t = 0;
/// Memory of the rank's GPU, which peers map whatever mapping_limit says.
pub const SW_DEVICE: sw_memory_t = 1;

/// By their addresses.
static ALLOCATIONS: RwLock<BTreeMap<usize, Buffer<u8>>> = RwLock::new(BTreeMap::new());

/// Gives `read` the memory of `sw_alloc` that an address is in, if there is any, and how far into it that is.
fn around<T>(address: usize, read: impl FnOnce(&Buffer<u8>, usize) -> T) -> Option<T> {
    let all = ALLOCATIONS.read();
    let (base, whole) = all.range(..=address).next_back()?;
    (address - base < whole.len()).then(|| read(whole, address - base))
}

/// How far an address is into memory of `sw_alloc`, if it is in any.
pub(crate) fn offset_of(address: usize) -> Option<usize> {
    around(address, |_, offset| offset)
}

/// The buffer of these bytes, if they begin in memory of `sw_alloc`. It keeps all of that alive.
///
/// # Safety
/// The C contract.
pub(crate) unsafe fn find(address: usize, nbytes: usize) -> Result<Option<Buffer<u8>>> {
    let part = around(address, |whole, offset| {
        if nbytes > whole.len() - offset {
            return Err(Error::invalid(format_args!(
                "{nbytes} bytes at {address:#x} run past the end of their allocation"
            )));
        }
        // SAFETY: the zeroing is over, and the program orders every other use.
        Ok(unsafe { whole.alias() }.slice(offset..offset + nbytes)?)
    });
    part.transpose()
}

/// Allocates zeros that the peers of `comm` can always map, so that no limit or kernel setting makes them go through
/// staging. They last until sw_free, even past sw_close. Like cudaMalloc, it may block. It may be called during a
/// capture, and is no part of the graph.
#[unsafe(no_mangle)]
pub extern "C" fn sw_alloc(
    comm: Option<&sw_comm_t>,
    nbytes: usize,
    memory: sw_memory_t,
    pointer: Option<&mut MaybeUninit<*mut c_void>>,
) -> sw_result_t {
    entry("alloc", || {
        let (out, comm) = (cleared(pointer, "pointer")?, &required(comm, "comm")?.comm);
        let memory = match memory {
            SW_HOST => Memory::Host,
            SW_DEVICE => Memory::Device,
            _ => return Err(Error::invalid(format_args!("memory is SW_HOST or SW_DEVICE, not {memory}"))),
        };
        let buffer = comm.alloc::<u8>(nbytes.max(1), memory)?;
        // A read waits for the zeroing, which the program's kernels would not.
        buffer.slice(..1)?.to_vec()?;
        *out = buffer.as_ptr().cast();
        ALLOCATIONS.write().insert(out.addr(), buffer);
        Ok(())
    })
}

/// Frees what sw_alloc gave, or nothing if `pointer` is NULL. It does not wait for streams: the memory goes once the
/// transfers that use it are over, and the requests and graphs that have such transfers are gone.
#[unsafe(no_mangle)]
pub extern "C" fn sw_free(pointer: *mut c_void) -> sw_result_t {
    entry("free", || {
        let freed = ALLOCATIONS.write().remove(&(pointer as usize));
        if freed.is_none() && !pointer.is_null() {
            return Err(Error::invalid(format_args!(
                "{pointer:p} is not from sw_alloc, or is freed already"
            )));
        }
        Ok(())
    })
}
