//! Access to a buffer's contents: from the calling thread, or from work on a CUDA stream.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaStream, LaunchArgs, PushKernelArg, sys};

use super::Buffer;
use super::area::{self, Area};
use super::uses::{Dependencies, Lease, User};
use crate::cuda::memory::copy_and_wait;
use crate::cuda::queue::Queue;
use crate::error::{Error, Result};
use crate::idle::poll_until;

/// The contents of a host buffer, for reading. See [`Buffer::read`].
pub struct ReadGuard<'a, T> {
    values: *const [T],
    _lease: Lease,
    buffer: PhantomData<&'a [T]>,
}

/// The contents of a host buffer, for writing. See [`Buffer::write`].
pub struct WriteGuard<'a, T> {
    values: *mut [T],
    _lease: Lease,
    buffer: PhantomData<&'a mut [T]>,
}

impl<T> Deref for ReadGuard<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the lease keeps the memory alive and every writer away.
        unsafe { &*self.values }
    }
}

impl<T> Deref for WriteGuard<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the lease keeps the memory alive and every other use away.
        unsafe { &*self.values }
    }
}

impl<T> DerefMut for WriteGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.values }
    }
}

/// Lends a device buffer to the work that is queued on one CUDA stream while the guard lives.
///
/// A reference to it is a kernel argument for cudarc's `launch_builder`. Dropping it does not block: later uses of
/// the buffer are ordered after that work.
pub struct StreamGuard<'a> {
    pointer: sys::CUdeviceptr,
    stream: &'a Arc<CudaStream>,
    /// `None` while the stream is being captured.
    queue: Option<Queue>,
    lease: Lease,
}

impl StreamGuard<'_> {
    /// The address of the buffer's first element, or of the lowest byte of a selection.
    pub fn ptr(&self) -> sys::CUdeviceptr {
        self.pointer
    }
}

impl Drop for StreamGuard<'_> {
    fn drop(&mut self) {
        let Some(queue) = &self.queue else { return };
        // Another thread could not mark this thread's own stream later. If it cannot be marked, it has failed.
        match queue.is_per_thread().then(|| queue.mark().ok()).flatten() {
            Some(point) => self.lease.settle(point, None),
            None => self.lease.settle(queue.lane.next(), Some(Arc::clone(self.stream))),
        }
    }
}

// SAFETY: the argument is a device pointer, borrowed from the guard for as long as the launch is being built.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b StreamGuard<'_>> for LaunchArgs<'a> {
    fn arg(&mut self, guard: &'b StreamGuard<'_>) -> &mut Self {
        self.arg(&guard.pointer)
    }
}

impl<T: Pod> Buffer<T> {
    /// Waits for queued work that writes a host buffer, and lends its contents.
    ///
    /// Like every access from the host, it fails if that work came after a failure that has not been reported.
    pub fn read(&self) -> Result<ReadGuard<'_, T>> {
        self.require_host()?;
        Ok(ReadGuard {
            _lease: self.lease_now(false, User::Guard)?,
            values: self.values(),
            buffer: PhantomData,
        })
    }

    /// Waits for queued work that uses a host buffer, and lends its contents.
    pub fn write(&self) -> Result<WriteGuard<'_, T>> {
        self.require_host()?;
        Ok(WriteGuard {
            _lease: self.lease_now(true, User::Guard)?,
            values: self.values(),
            buffer: PhantomData,
        })
    }

    /// Waits for queued work that writes it, and copies it from host or device memory.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let (_lease, mut values) = (self.lease_now(false, User::Copy)?, vec![T::zeroed(); self.len]);
        // SAFETY: the buffer is leased, and the vector is as long.
        unsafe { self.copy_now(self.view().bytes().area(), Area::plain(values.as_mut_ptr() as usize)) }?;
        Ok(values)
    }

    /// Waits for queued work that uses it, and overwrites it, in host or device memory.
    pub fn copy_from(&self, values: &[T]) -> Result<()> {
        if values.len() != self.len {
            return Err(Error::invalid(format_args!(
                "{} values do not fill a buffer of {}",
                values.len(),
                self.len
            )));
        }
        let _lease = self.lease_now(true, User::Copy)?;
        // SAFETY: the buffer is leased, and the slice is as long.
        unsafe { self.copy_now(Area::plain(values.as_ptr() as usize), self.view().bytes().area()) }
    }

    /// # Safety
    /// One is the buffer, which is leased, and the other is host memory of its length.
    unsafe fn copy_now(&self, from: Area<'_>, to: Area<'_>) -> Result<()> {
        let len = self.footprint.len() as u64;
        // SAFETY: the caller's promise.
        unsafe {
            match self.storage.0.device {
                Some(device) => copy_and_wait(device, from, to, len)?,
                None => area::copy(from, to, 0..len),
            }
        }
        Ok(())
    }

    /// Lends a device buffer to kernels on `stream` that read it.
    pub fn read_on<'a>(&self, stream: &'a Arc<CudaStream>) -> Result<StreamGuard<'a>> {
        self.lend(stream, false)
    }

    /// Lends a device buffer to kernels on `stream` that write it.
    pub fn write_on<'a>(&self, stream: &'a Arc<CudaStream>) -> Result<StreamGuard<'a>> {
        self.lend(stream, true)
    }

    fn values(&self) -> *mut [T] {
        std::ptr::slice_from_raw_parts_mut(self.address() as *mut T, self.len)
    }

    fn lease_now(&self, writes: bool, user: User) -> Result<Lease> {
        let mut after = Dependencies::new();
        let lease = self.view().lease(writes, user, None, &mut after)?;
        poll_until(|| after.iter().all(|point| point.is_reached() || point.failure().is_some()));
        if let Some(failure) = after.iter().find_map(|point| point.failure()) {
            return Err(failure.report());
        }
        // Another thread may have been told of the failure just now.
        poll_until(|| after.iter().all(|point| point.is_reached()));
        Ok(lease)
    }

    fn lend<'a>(&self, stream: &'a Arc<CudaStream>, writes: bool) -> Result<StreamGuard<'a>> {
        if self.storage.0.device.is_none() {
            return Err(Error::invalid("the buffer is in host memory, and kernels take device memory"));
        }
        let (pointer, mut after) = (self.address() as u64, Dependencies::new());
        let queue = match Queue::or_capture(stream)? {
            Ok(queue) => queue,
            Err(capture) => {
                let lease = capture.lease(&self.view(), writes, User::Guard)?;
                return Ok(StreamGuard { pointer, stream, queue: None, lease });
            }
        };
        let lease = self.view().lease(writes, User::Guard, Some(&queue.lane), &mut after)?;
        for point in &after {
            // Taking the lease may have made another stream's context current.
            Queue::of(stream)?.follow(point)?;
        }
        Ok(StreamGuard { pointer, stream, queue: Some(queue), lease })
    }
}
