//! Turns a pointer and a length, or a layout, into memory that the library's calls take.

use std::ffi::c_void;

use streamwire::cudarc::driver::sys::{self, CUpointer_attribute as Attribute};
use streamwire::{Buffer, Elements, ElementsMut, RecvBuf, SendBuf};
use streamwire_proto::ring::INLINE_LIMIT;

use crate::argument::check_array;
use crate::comm::sw_comm_t;
use crate::error::{Error, Result};
use crate::layout::{self, Anchored};
use crate::memory;
use crate::stream::{SW_STREAM_THREAD, sw_stream_t};
use crate::wrappers::{self, Key};

/// The memory of a blocking call.
pub(crate) enum Place {
    /// Host memory that the thread is done with when the call returns.
    Borrowed(*mut [u8]),
    Held(Held),
}

/// Memory that a transfer may hold after its call has returned.
pub(crate) struct Held {
    pub buffer: Buffer<u8>,
    /// What it is kept under afterwards, unless it is from `sw_alloc`.
    key: Option<Key>,
    /// What is kept, if the buffer is a selection of it.
    whole: Option<Buffer<u8>>,
}

/// Whether the process has loaded the driver, and so may have device pointers.
pub(crate) fn process_has_gpus() -> bool {
    // SAFETY: this loads nothing. The reference that it takes on a loaded driver is kept.
    let driver = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    !driver.is_null() && streamwire::gpus().is_ok()
}

/// The driver's id for the allocation, if these bytes are device or managed memory. Legal during a capture.
fn device_allocation(comm: &sw_comm_t, bytes: *mut [u8]) -> Result<Option<u64>> {
    if !comm.sees_gpus || bytes.is_empty() {
        return Ok(None);
    }
    let mut attributes = [
        Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
        Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID,
    ];
    let mut values = [0u64; 3];
    let mut outputs = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
    // SAFETY: the driver is running, each output has room for its attribute, and any address may be asked about.
    unsafe {
        sys::cuPointerGetAttributes(3, attributes.as_mut_ptr(), outputs.as_mut_ptr(), bytes.addr() as u64)
    }
    .result()?;
    let [kind, managed, id] = values;
    Ok((kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u64 || managed != 0).then_some(id))
}

fn checked(data: *const c_void, nbytes: usize) -> Result<*mut [u8]> {
    Ok(std::ptr::slice_from_raw_parts_mut(check_array(data.cast(), nbytes, "the buffer")?, nbytes))
}

impl Held {
    /// # Safety
    /// The C contract.
    pub unsafe fn new(
        comm: &sw_comm_t,
        data: *const c_void,
        nbytes: usize,
        stream: sw_stream_t,
    ) -> Result<Self> {
        if layout::is_ticket(nbytes) {
            let anchored = layout::redeem(nbytes)?;
            // SAFETY: the caller vouches for the bytes that are selected, and no others are used.
            let Self { buffer, key, .. } = unsafe { Self::around(comm, data, &anchored, stream) }?;
            return Ok(Self { buffer: buffer.select(&anchored.layout)?, key, whole: Some(buffer) });
        }
        let bytes = checked(data, nbytes)?;
        // SAFETY: the caller vouches for the bytes.
        match unsafe { Self::allocated(bytes) }? {
            Some(held) => Ok(held),
            // SAFETY: the caller vouches for the bytes.
            None => unsafe { Self::wrap(bytes, device_allocation(comm, bytes)?, stream) },
        }
    }

    /// The memory that a layout selects from, when its anchor is at `data`.
    ///
    /// # Safety
    /// The C contract, for the bytes that are selected. No others may be used.
    pub unsafe fn around(
        comm: &sw_comm_t,
        data: *const c_void,
        &Anchored { ref layout, anchor }: &Anchored,
        stream: sw_stream_t,
    ) -> Result<Self> {
        let (low, end) = (data.wrapping_byte_sub(anchor), layout.bounds().end);
        checked(data, layout.nbytes())?;
        let on_device = |at| Ok::<_, Error>(device_allocation(comm, checked(at, 1)?)?.is_some());
        let room = || memory::offset_of(data.addr()).unwrap_or(data.addr() - 1);
        if anchor > 0 && (anchor > room() || on_device(data)? != on_device(low)?) {
            return Err(Error::invalid(format_args!(
                "the layout reaches {anchor} bytes below {data:p}, which is before the start of its allocation"
            )));
        }
        // SAFETY: the caller vouches for the bytes that are used.
        unsafe { Self::new(comm, low, end, stream) }
    }

    /// # Safety
    /// The C contract.
    unsafe fn allocated(bytes: *mut [u8]) -> Result<Option<Self>> {
        // SAFETY: the caller vouches for the bytes.
        Ok(unsafe { memory::find(bytes.addr(), bytes.len()) }?.map(|buffer| Self {
            buffer,
            key: None,
            whole: None,
        }))
    }

    /// # Safety
    /// The C contract.
    unsafe fn wrap(bytes: *mut [u8], allocation: Option<u64>, stream: sw_stream_t) -> Result<Self> {
        let key = Key { address: bytes.cast::<u8>() as usize, nbytes: bytes.len(), allocation, stream };
        // SAFETY: the caller vouches for the bytes.
        Ok(Self { buffer: unsafe { wrappers::take(key) }?, key: Some(key), whole: None })
    }

    /// Lets a later call reuse it. After a failure it is dropped instead, since the transfer may still hold it.
    pub fn recycle(self) {
        if let Some(key) = self.key {
            wrappers::put_back(key, self.whole.unwrap_or(self.buffer));
        }
    }
}

impl Place {
    /// # Safety
    /// The C contract.
    #[inline]
    pub unsafe fn new(
        comm: &sw_comm_t,
        data: *const c_void,
        nbytes: usize,
        stream: sw_stream_t,
    ) -> Result<Self> {
        if stream.kind != SW_STREAM_THREAD || layout::is_ticket(nbytes) {
            // SAFETY: the caller vouches for the bytes.
            return unsafe { Held::new(comm, data, nbytes, stream) }.map(Self::Held);
        }
        let bytes = checked(data, nbytes)?;
        // A message this short is copied whatever host memory it is in.
        if nbytes <= INLINE_LIMIT && device_allocation(comm, bytes)?.is_none() {
            return Ok(Self::Borrowed(bytes));
        }
        // SAFETY: the caller vouches for the bytes.
        if let Some(held) = unsafe { Held::allocated(bytes) }? {
            return Ok(Self::Held(held));
        }
        match device_allocation(comm, bytes)? {
            None => Ok(Self::Borrowed(bytes)),
            // SAFETY: the caller vouches for the bytes.
            allocation => unsafe { Held::wrap(bytes, allocation, stream) }.map(Self::Held),
        }
    }

    pub fn send_buf(&self) -> SendBuf<'_> {
        match self {
            // SAFETY: whoever made the place has vouched for the bytes, which are in host memory.
            Self::Borrowed(bytes) => unsafe { &**bytes }.into(),
            Self::Held(held) => (&held.buffer).into(),
        }
    }

    pub fn recv_buf(&mut self) -> RecvBuf<'_> {
        match self {
            // SAFETY: as for `send_buf`. Only the address and length are kept, and the call checks for overlaps.
            Self::Borrowed(bytes) => unsafe { &mut **bytes }.into(),
            Self::Held(held) => (&held.buffer).into(),
        }
    }

    pub fn elements(&self) -> Elements<'_, u8> {
        match self {
            // SAFETY: as for `send_buf`.
            Self::Borrowed(bytes) => unsafe { &**bytes }.into(),
            Self::Held(held) => (&held.buffer).into(),
        }
    }

    pub fn elements_mut(&mut self) -> ElementsMut<'_, u8> {
        match self {
            // SAFETY: as for `recv_buf`.
            Self::Borrowed(bytes) => unsafe { &mut **bytes }.into(),
            Self::Held(held) => (&held.buffer).into(),
        }
    }

    /// For a place that was made for a stream.
    pub fn buffer(&self) -> &Buffer<u8> {
        match self {
            Self::Borrowed(_) => unreachable!("a stream borrows no memory"),
            Self::Held(held) => &held.buffer,
        }
    }

    /// See [`Held::recycle`].
    pub fn recycle(self) {
        if let Self::Held(held) = self {
            held.recycle();
        }
    }
}
