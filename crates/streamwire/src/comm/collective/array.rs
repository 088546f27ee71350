//! What a collective accepts as its memory.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

use crate::buffer::argument::Argument;
use crate::buffer::storage::View;
use crate::buffer::{Buffer, Memory};
use crate::error::{Error, Result};

/// Elements that a collective reads: a reference to a [`Buffer`], a slice, an array or a `Vec`.
pub struct Elements<'a, T>(pub(super) Home<'a, T>);

/// Elements that a collective writes: a reference to a [`Buffer`], or a mutable one to a slice, an array or a `Vec`.
pub struct ElementsMut<'a, T>(pub(super) Elements<'a, T>);

pub(super) enum Home<'a, T> {
    Buffer(&'a Buffer<T>),
    Borrowed { address: usize, len: usize },
}

/// The same, whatever the element type.
pub(super) struct Array<'a> {
    pub start: usize,
    pub len: usize,
    /// `None` for borrowed memory.
    view: Option<View<'a>>,
}

impl<'a> Array<'a> {
    pub fn argument(&self, range: Range<usize>) -> Argument<'a> {
        assert!(range.start <= range.end && range.end <= self.len);
        match &self.view {
            Some(view) => {
                let start = view.footprint.range.start;
                Argument::Buffer(View {
                    footprint: (start + range.start..start + range.end).into(),
                    ..view.clone()
                })
            }
            None => Argument::Borrowed {
                address: self.start + range.start,
                len: range.len(),
                borrow: PhantomData,
            },
        }
    }
}

impl<'a, T: Pod> Elements<'a, T> {
    pub(super) fn len(&self) -> usize {
        match self.0 {
            Home::Buffer(buffer) => buffer.len(),
            Home::Borrowed { len, .. } => len,
        }
    }

    pub(super) fn nbytes(&self) -> usize {
        self.len() * size_of::<T>()
    }

    pub(super) fn memory(&self) -> Memory {
        if let Home::Buffer(buffer) = self.0 { buffer.memory() } else { Memory::Host }
    }

    pub(super) fn bytes(&self) -> Array<'a> {
        let (start, view) = match self.0 {
            Home::Buffer(buffer) => (buffer.address(), Some(buffer.view())),
            Home::Borrowed { address, .. } => (address, None),
        };
        Array { start, len: self.nbytes(), view }
    }

    /// Fails unless its bytes are whole, aligned values of `Element`.
    pub(super) fn check_holds<Element>(&self, call: &str) -> Result<()> {
        let (Array { start, len, .. }, size) = (self.bytes(), size_of::<Element>());
        if len == 0 || len.is_multiple_of(size) && start.is_multiple_of(align_of::<Element>()) {
            return Ok(());
        }
        Err(Error::invalid(format_args!(
            "{call}: {len} bytes at {start:#x} are not whole, aligned elements of {size} bytes"
        )))
    }

    pub(super) fn check_contiguous(&self, call: &str) -> Result<()> {
        let Home::Buffer(buffer) = self.0 else { return Ok(()) };
        buffer
            .require_contiguous("part of a collective: copy it to one that is")
            .map_err(|error| error.in_call(call))
    }

    pub(super) fn check_writable(&self, call: &str) -> Result<()> {
        match self.0 {
            Home::Buffer(buffer) if buffer.view().read_only => {
                Err(Error::invalid(format_args!("{call}: the buffer is read-only")))
            }
            _ => Ok(()),
        }
    }
}

impl<'a, T: Pod> From<&'a Buffer<T>> for Elements<'a, T> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self(Home::Buffer(buffer))
    }
}

impl<'a, T: Pod> From<&'a Buffer<T>> for ElementsMut<'a, T> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self(buffer.into())
    }
}

macro_rules! host_memory {
    ($($type:ty $([$($generics:tt)+])?),+) => {$(
        impl<'a, T: Pod $(, $($generics)+)?> From<&'a $type> for Elements<'a, T> {
            fn from(values: &'a $type) -> Self {
                Self(Home::Borrowed { address: values.as_ptr() as usize, len: values.len() })
            }
        }

        impl<'a, T: Pod $(, $($generics)+)?> From<&'a mut $type> for ElementsMut<'a, T> {
            fn from(values: &'a mut $type) -> Self {
                Self(Elements(Home::Borrowed { address: values.as_mut_ptr() as usize, len: values.len() }))
            }
        }
    )+};
}

host_memory!([T], Vec<T>, [T; N] [const N: usize]);
