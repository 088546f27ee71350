//! Values on their way to and from C.

use std::any::Any;
use std::ffi::{CStr, c_char};
use std::fmt::Display;

use crate::argument::{array, free, required};
use crate::error::{Error, Result};
use crate::text;

/// Owns what the structs that C is given point to.
#[derive(Default)]
pub(super) struct Kept(Vec<Box<dyn Any>>);

impl Kept {
    /// The address of a list's first element, or null if it has none.
    pub fn list<T: 'static>(&mut self, values: Vec<T>) -> *const T {
        let first = if values.is_empty() { std::ptr::null() } else { values.as_ptr() };
        self.0.push(Box::new(values));
        first
    }

    pub fn text(&mut self, text: impl Display) -> *const c_char {
        self.list(text::owned(text).into_bytes_with_nul()).cast()
    }

    pub fn optional(&mut self, text: Option<impl Display>) -> *const c_char {
        text.map_or(std::ptr::null(), |text| self.text(text))
    }

    /// A list that ends in null.
    pub fn texts(&mut self, texts: &[String]) -> *const *const c_char {
        let all = texts.iter().map(|text| self.text(text)).chain([std::ptr::null()]).collect();
        self.list(all)
    }
}

/// A struct for C, followed by the value that it shows.
#[repr(C)]
pub(super) struct Shown<V, T> {
    view: V,
    value: T,
    kept: Kept,
}

impl<V, T> Shown<V, T> {
    pub fn give(view: V, value: T, kept: Kept) -> *mut V {
        Box::into_raw(Box::new(Self { view, value, kept })).cast()
    }

    /// # Safety
    /// `view` is null, or is from [`Self::give`] and is not freed during `'a`.
    pub unsafe fn value<'a>(view: *const V, name: &str) -> Result<&'a T>
    where
        V: 'a,
    {
        // SAFETY: the caller vouches for it, and the view comes first.
        required(unsafe { view.cast::<Self>().as_ref() }, name).map(|shown| &shown.value)
    }

    /// # Safety
    /// As for [`Self::value`], and no copy of `view` is used again.
    pub unsafe fn free(view: &mut *mut V) -> Result<()> {
        // SAFETY: the caller gives the box back, and the view comes first in it.
        unsafe { free(&mut std::mem::take(view).cast::<Self>()) }
    }
}

/// # Safety
/// `text` is null, or a C string that lasts for `'a`.
pub(super) unsafe fn c_string<'a>(text: *const c_char, name: &str) -> Result<&'a CStr> {
    // SAFETY: the caller vouches for a pointer that is not null.
    required((!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }), name)
}

/// # Safety
/// As for [`c_string`].
pub(super) unsafe fn string<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise is the same.
    unsafe { c_string(text, name) }?.to_str().map_err(|_| Error::invalid(format_args!("{name} is not UTF-8")))
}

/// # Safety
/// As for [`c_string`].
pub(super) unsafe fn path<'a>(text: *const c_char) -> Result<&'a std::ffi::OsStr> {
    // SAFETY: the caller's promise is the same.
    unsafe { c_string(text, "path") }.map(|path| std::os::unix::ffi::OsStrExt::from_bytes(path.to_bytes()))
}

/// # Safety
/// `first` is null, or valid for `count` pointers, each as for [`c_string`].
pub(super) unsafe fn strings<'a>(
    first: *const *const c_char,
    count: usize,
    name: &str,
) -> Result<Vec<&'a str>> {
    // SAFETY: the caller vouches for the list and for its entries.
    unsafe { array(first, count, name)?.iter().map(|&text| string(text, name)).collect() }
}
