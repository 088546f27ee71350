//! Checks the plain arguments of a call.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;

use streamwire::{ANY, Destination, NULL, Source, TagFilter};

use crate::error::{Error, Result};
use crate::layout;

/// The wildcard source or tag of a receive. A peer is otherwise a rank or SW_NULL, and a tag is 0 to UINT32_MAX.
pub const SW_ANY: c_int = -1000001;
/// The null peer: a transfer with it completes at once and moves nothing.
pub const SW_NULL: c_int = -1000002;
/// The timeout that never runs out.
pub const SW_FOREVER: f64 = 1e300;

/// What the program wants passed to its callback.
#[derive(Clone, Copy)]
pub(crate) struct UserData(pub *mut c_void);

// SAFETY: the library only hands it back, and the header says on which threads.
unsafe impl Send for UserData {}
// SAFETY: as above.
unsafe impl Sync for UserData {}

impl UserData {
    /// Makes a closure capture the whole wrapper, as naming the field would not.
    pub fn get(self) -> *mut c_void {
        self.0
    }
}

pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| Error::invalid(format_args!("{name} is NULL")))
}

/// The place for a pointer that the call gives out. It holds null if the call fails.
pub(crate) fn cleared<'a, T>(out: Option<&'a mut MaybeUninit<*mut T>>, name: &str) -> Result<&'a mut *mut T> {
    Ok(required(out, name)?.write(std::ptr::null_mut()))
}

/// # Safety
/// `first` is null, or valid for reading `count` elements for `'a`.
pub(crate) unsafe fn array<'a, T>(first: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    // SAFETY: the caller vouches for a pointer that passes the check.
    check_array(first, count, name).map(|first| unsafe { std::slice::from_raw_parts(first, count) })
}

/// # Safety
/// `first` is null, or valid for reading and writing `count` elements for `'a`.
pub(crate) unsafe fn array_mut<'a, T>(first: *mut T, count: usize, name: &str) -> Result<&'a mut [T]> {
    // SAFETY: the caller vouches for a pointer that passes the check.
    check_array(first, count, name).map(|first| unsafe { std::slice::from_raw_parts_mut(first, count) })
}

/// # Safety
/// `first` is null, or valid for writing as many elements as there are values.
pub(crate) unsafe fn write_array<T: Copy>(first: *mut T, values: &[T], name: &str) -> Result<()> {
    // SAFETY: the caller vouches for a pointer that passes the check, and the values are the library's.
    check_array(first, values.len(), name)
        .map(|first| unsafe { first.copy_from(values.as_ptr(), values.len()) })
}

/// Writes as many values as there is room for, and says how many there are.
///
/// # Safety
/// `out` is null, or valid for writing `capacity` values.
pub(crate) unsafe fn fill<T>(
    values: Vec<T>,
    (out, capacity, name): (*mut T, usize, &str),
    count: Option<&mut MaybeUninit<usize>>,
) -> Result<()> {
    // SAFETY: the caller vouches for that many.
    let room = unsafe { array_mut(out.cast::<MaybeUninit<T>>(), capacity, name) }?;
    required(count, "count")?.write(values.len());
    room.iter_mut().zip(values).for_each(|(out, value)| _ = out.write(value));
    Ok(())
}

/// Frees a handle, which may be null, and sets it to null.
///
/// # Safety
/// The C contract, for a handle that came from a `Box`.
pub(crate) unsafe fn free<T>(slot: &mut *mut T) -> Result<()> {
    // SAFETY: the caller's promise is the same.
    unsafe { free_after(slot, |_| Ok(())) }
}

/// Like [`free`], unless `prepare` fails.
///
/// # Safety
/// As for [`free`].
pub(crate) unsafe fn free_after<T>(
    slot: &mut *mut T,
    prepare: impl FnOnce(&mut T) -> Result<()>,
) -> Result<()> {
    // SAFETY: the caller vouches for the handle.
    let Some(handle) = (unsafe { slot.as_mut() }) else { return Ok(()) };
    prepare(handle)?;
    // SAFETY: it came from a `Box`, and the program loses it here.
    drop(unsafe { Box::from_raw(std::mem::take(slot)) });
    Ok(())
}

/// Gives a pointer that a slice may have.
pub(crate) fn check_array<T>(first: *const T, count: usize, name: &str) -> Result<*mut T> {
    if count == 0 {
        Ok(std::ptr::dangling_mut())
    } else if first.is_null() {
        Err(Error::invalid(format_args!("{name} is NULL, but its length is {count}")))
    } else if count >= (1 << 48) / size_of::<T>() {
        Err(Error::invalid(format_args!("{name} cannot have a length of {count}")))
    } else {
        Ok(first.cast_mut())
    }
}

/// Fills as much of a struct that begins with its size as the caller knows of, and says how much that was.
///
/// # Safety
/// `T` begins with a `usize`, and `out` is null or valid for as many bytes as that says.
pub(crate) unsafe fn write_sized<T>(out: *mut T, value: T, name: &str) -> Result<()> {
    // SAFETY: the caller vouches for the first field.
    let size = *required(unsafe { out.cast::<usize>().as_ref() }, name)?;
    if size <= size_of::<usize>() {
        return Err(Error::invalid(format_args!(
            "{name}->struct_size is {size}: set it to the struct's size"
        )));
    }
    let known = size.min(size_of::<T>());
    // SAFETY: both structs have that many bytes, and `value` is a local.
    unsafe {
        out.cast::<u8>().copy_from_nonoverlapping((&raw const value).cast(), known);
        out.cast::<usize>().write(known);
    }
    Ok(())
}

pub(crate) fn natural(value: c_int, name: &str) -> Result<usize> {
    value.try_into().map_err(|_| Error::invalid(format_args!("{name} cannot be {value}")))
}

pub(crate) fn destination(peer: c_int) -> Result<Destination> {
    match peer {
        SW_NULL => Ok(NULL.into()),
        SW_ANY => Err(Error::invalid("a message cannot be sent to SW_ANY")),
        _ => natural(peer, "the peer").map(Into::into),
    }
}

pub(crate) fn source(peer: c_int) -> Result<Source> {
    match peer {
        SW_NULL => Ok(Source::Null),
        SW_ANY => Ok(Source::Any),
        _ => natural(peer, "the peer").map(Source::Rank),
    }
}

/// A transfer with the null peer has no buffer, so its pointer may be anything.
pub(crate) fn length(nbytes: usize, peer: c_int) -> usize {
    if peer == SW_NULL { 0 } else { nbytes }
}

/// For a buffer that cannot have a layout.
pub(crate) fn plain(nbytes: usize) -> Result<usize> {
    let refusal = || Error::invalid("it takes a number of bytes, and not sw_select's layout");
    (!layout::is_ticket(nbytes)).then_some(nbytes).ok_or_else(refusal)
}

pub(crate) fn peer_number(peer: Option<usize>) -> c_int {
    peer.map_or(SW_NULL, |peer| peer as c_int)
}

pub(crate) fn tag(tag: i64) -> Result<u32> {
    tag.try_into().map_err(|_| {
        if tag == i64::from(SW_ANY) {
            Error::invalid("a message cannot be sent with the tag SW_ANY")
        } else {
            Error::invalid(format_args!("a tag is 0 to {}, not {tag}", u32::MAX))
        }
    })
}

pub(crate) fn tag_filter(filter: i64) -> Result<TagFilter> {
    if filter == i64::from(SW_ANY) { Ok(ANY.into()) } else { tag(filter).map(Into::into) }
}

pub(crate) fn timeout(seconds: f64) -> Result<Option<Duration>> {
    match seconds {
        SW_FOREVER.. => Ok(None),
        0.0.. => Ok(Duration::try_from_secs_f64(seconds).ok()),
        _ => Err(Error::invalid(format_args!("a timeout is SW_FOREVER or 0 seconds or more, not {seconds}"))),
    }
}
