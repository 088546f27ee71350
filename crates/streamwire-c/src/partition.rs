//! Marking and awaiting the partitions of a round.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ops::RangeInclusive;

use streamwire::DeviceHandle;

use crate::argument::{array, required};
use crate::error::{Error, Result, entry, sw_result_t};
use crate::persistent::sw_persistent_t;
use crate::stream::{SW_STREAM_THREAD, sw_stream_t};

/// `cbindgen.toml` has its definition in C.
pub type sw_device_handle = DeviceHandle;

const _: () = assert!(size_of::<sw_device_handle>() == size_of::<[u64; 8]>());

fn range(first: usize, last: usize) -> Result<RangeInclusive<usize>> {
    if first > last {
        return Err(Error::invalid(format_args!("the range of partitions {first} to {last} runs backwards")));
    }
    Ok(first..=last)
}

/// Lets a partition of an active send travel, now or when `stream` gets here. It never waits for the receiver. Each
/// partition is marked once in a round.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_pready(
    request: Option<&sw_persistent_t>,
    partition: usize,
    stream: sw_stream_t,
) -> sw_result_t {
    entry("pready", || {
        let one = required(request, "request")?;
        // SAFETY: the C contract.
        unsafe {
            one.handle.call(stream, || one.request.pready(partition), |on| on.pready(&one.request, partition))
        }
    })
}

/// Marks the partitions from `first` to `last`, both included.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_pready_range(
    request: Option<&sw_persistent_t>,
    first: usize,
    last: usize,
    stream: sw_stream_t,
) -> sw_result_t {
    entry("pready", || {
        let (one, range) = (required(request, "request")?, range(first, last)?);
        let by_thread = || one.request.pready_range(range.clone());
        // SAFETY: the C contract.
        unsafe { one.handle.call(stream, by_thread, |on| on.pready_range(&one.request, range.clone())) }
    })
}

/// Marks `count` partitions, in any order. The list is read during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_pready_list(
    request: Option<&sw_persistent_t>,
    partitions: *const usize,
    count: usize,
    stream: sw_stream_t,
) -> sw_result_t {
    entry("pready", || {
        let one = required(request, "request")?;
        // SAFETY: the C contract.
        unsafe {
            let list = array(partitions, count, "partitions")?;
            one.handle.call(stream, || one.request.pready_list(list), |on| on.pready_list(&one.request, list))
        }
    })
}

/// From a thread it is a test: `arrived` becomes 1 if the partition has arrived, and so may be used, and otherwise 0.
/// A stream waits until it has, and `arrived`, which may then be NULL, becomes 1 at once. Between rounds every
/// partition has arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_parrived(
    request: Option<&sw_persistent_t>,
    partition: usize,
    stream: sw_stream_t,
    arrived: Option<&mut MaybeUninit<c_int>>,
) -> sw_result_t {
    // SAFETY: the C contract.
    unsafe { sw_parrived_range(request, partition, partition, stream, arrived) }
}

/// Like sw_parrived, for all of the partitions from `first` to `last`, both included.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_parrived_range(
    request: Option<&sw_persistent_t>,
    first: usize,
    last: usize,
    stream: sw_stream_t,
    arrived: Option<&mut MaybeUninit<c_int>>,
) -> sw_result_t {
    entry("parrived", || {
        let mut unwanted = MaybeUninit::uninit();
        let arrived = arrived.or((stream.kind != SW_STREAM_THREAD).then_some(&mut unwanted));
        let out = required(arrived, "arrived")?.write(0);
        let (one, range) = (required(request, "request")?, range(first, last)?);
        // From the last, so that a range which is too long always fails.
        let test =
            || range.clone().try_rfold(true, |all, partition| Ok(all && one.request.parrived(partition)?));
        // SAFETY: the C contract.
        *out = unsafe {
            one.handle.call(stream, test, |on| on.parrived_range(&one.request, range.clone()).map(|()| true))
        }?
        .into();
        Ok(())
    })
}

/// Gives what the functions of streamwire_device.cuh take, for a partitioned request on device memory. It stays the
/// same, and the first call has to come before the request is started or captured. A kernel that takes it has to run
/// after a start, and finish before that round's wait does.
#[unsafe(no_mangle)]
pub extern "C" fn sw_persistent_device_handle(
    request: Option<&sw_persistent_t>,
    handle: Option<&mut MaybeUninit<sw_device_handle>>,
) -> sw_result_t {
    entry("device_handle", || {
        let out = required(handle, "handle")?.write(DeviceHandle::default());
        *out = required(request, "request")?.request.device_handle()?;
        Ok(())
    })
}
