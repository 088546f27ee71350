//! What a call accepts as the memory to send from or receive into.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop,
};

use super::Buffer;
use super::storage::View;
use crate::cuda::memory::Allocation;
use crate::error::Result;

/// Memory to send: a reference to a [`Buffer`], a slice, array or `Vec`, or one of cudarc's slices or views.
///
/// Borrowed host memory cannot be queued on a stream, since the call returns before it is read.
pub struct SendBuf<'a>(pub(crate) Argument<'a>);

/// Memory to receive into: a reference to a [`Buffer`], or a mutable one to anything else that makes a [`SendBuf`].
pub struct RecvBuf<'a>(pub(crate) Argument<'a>);

pub(crate) enum Argument<'a> {
    Borrowed { address: usize, len: usize, borrow: PhantomData<&'a ()> },
    Buffer(View<'a>),
    Slice(&'a dyn Readable),
    SliceMut(&'a mut dyn Writable),
}

impl<'a> Argument<'a> {
    pub fn nbytes(&self) -> usize {
        match self {
            Self::Borrowed { len, .. } => *len,
            Self::Buffer(view) => view.footprint.len(),
            Self::Slice(slice) => slice.size(),
            Self::SliceMut(slice) => slice.size(),
        }
    }

    /// A mutable reference to a trait object keeps the compiler from doing this by itself.
    pub fn shortened<'short>(self) -> Argument<'short>
    where
        'a: 'short,
    {
        match self {
            Self::Borrowed { address, len, borrow } => Argument::Borrowed { address, len, borrow },
            Self::Buffer(view) => Argument::Buffer(view),
            Self::Slice(slice) => Argument::Slice(slice),
            Self::SliceMut(slice) => Argument::SliceMut(slice),
        }
    }
}

/// One of cudarc's slices, whatever its element type. cudarc orders its uses by events, which the guard records.
pub(crate) trait Readable {
    fn home(&self) -> &Arc<CudaStream>;
    fn size(&self) -> usize;
    fn on<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>);
}

pub(crate) trait Writable: Readable {
    fn on_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>);
}

/// The allocation of one of cudarc's slices. An empty one may have none.
pub(crate) fn allocation_of(address: u64, len: usize, home: &CudaStream) -> Result<Allocation> {
    if len > 0 {
        return Allocation::of_device_pointer(address);
    }
    let ordinal = home.context().ordinal();
    Ok(Allocation { base: address, ordinal, ..Allocation::default() })
}

fn borrowed<'a>(address: usize, len: usize) -> Argument<'a> {
    Argument::Borrowed { address, len, borrow: PhantomData }
}

impl<'a, T: Pod> From<&'a Buffer<T>> for SendBuf<'a> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self(Argument::Buffer(buffer.view()))
    }
}

impl<'a, T: Pod> From<&'a Buffer<T>> for RecvBuf<'a> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self(Argument::Buffer(buffer.view()))
    }
}

macro_rules! host_memory {
    ($($type:ty $([$($generics:tt)+])?),+) => {$(
        impl<'a, T: Pod $(, $($generics)+)?> From<&'a $type> for SendBuf<'a> {
            fn from(values: &'a $type) -> Self {
                Self(borrowed(values.as_ptr() as usize, size_of_val(&values[..])))
            }
        }

        impl<'a, T: Pod $(, $($generics)+)?> From<&'a mut $type> for RecvBuf<'a> {
            fn from(values: &'a mut $type) -> Self {
                Self(borrowed(values.as_mut_ptr() as usize, size_of_val(&values[..])))
            }
        }
    )+};
}

host_memory!([T], Vec<T>, [T; N] [const N: usize]);

macro_rules! readable {
    ($($type:ty),+) => {$(
        impl<T> Readable for $type {
            fn home(&self) -> &Arc<CudaStream> {
                DeviceSlice::stream(self)
            }

            fn size(&self) -> usize {
                DeviceSlice::num_bytes(self)
            }

            fn on<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                self.device_ptr(stream)
            }
        }

        impl<'a, T: Pod> From<&'a $type> for SendBuf<'a> {
            fn from(slice: &'a $type) -> Self {
                Self(Argument::Slice(slice))
            }
        }
    )+};
}

macro_rules! writable {
    ($($type:ty),+) => {$(
        impl<T> Writable for $type {
            fn on_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                self.device_ptr_mut(stream)
            }
        }

        impl<'a, T: Pod> From<&'a mut $type> for RecvBuf<'a> {
            fn from(slice: &'a mut $type) -> Self {
                Self(Argument::SliceMut(slice))
            }
        }
    )+};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);
