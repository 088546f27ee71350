//! The communicator's handle.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::time::Duration;

use streamwire::{Comm, OnStream};

use crate::argument::{self, cleared, required};
use crate::error::{Error, Result, entry, sw_result_t};
use crate::stream::sw_stream_t;
use crate::{place, text};

/// One rank's access to its job, or to a part of it.
pub struct sw_comm_t {
    pub(crate) comm: Comm,
    /// Whether the driver has to be asked where a pointer points.
    pub(crate) sees_gpus: bool,
    /// `sw_threads` has lent it, and will close it.
    lent: bool,
}

impl sw_comm_t {
    pub(crate) fn lend(comm: Comm) -> Self {
        Self { sees_gpus: comm.device().is_some() || place::process_has_gpus(), comm, lent: true }
    }

    /// A handle for the program to own.
    pub(crate) fn give(comm: Comm) -> *mut Self {
        Box::into_raw(Box::new(Self { lent: false, ..Self::lend(comm) }))
    }

    /// A handle to another communicator of the same rank, or to the same with another timeout.
    pub(crate) fn beside(&self, comm: Comm) -> Self {
        Self { comm, lent: false, ..*self }
    }

    /// The handle that a request, region, attachment or plan keeps for its calls on streams.
    pub(crate) fn twin(&self) -> Self {
        self.beside(self.comm.clone())
    }

    /// Gives its later calls `seconds`, and returns that for its owner's own calls.
    pub(crate) fn set_timeout(&mut self, seconds: f64) -> Result<Option<Duration>> {
        argument::timeout(seconds).inspect(|&timeout| self.comm = self.comm.with_timeout(timeout))
    }

    /// Makes a call in the form that `stream` asks for.
    ///
    /// # Safety
    /// The C contract.
    pub(crate) unsafe fn call<T>(
        &self,
        stream: sw_stream_t,
        by_thread: impl FnOnce() -> streamwire::Result<T>,
        on_stream: impl FnOnce(OnStream<'_>) -> streamwire::Result<T>,
    ) -> Result<T> {
        // SAFETY: the caller vouches for the stream.
        Ok(match unsafe { stream.order(Some(self)) }?.stream() {
            None => by_thread(),
            Some(stream) => on_stream(self.comm.on(stream)),
        }?)
    }

    /// # Safety
    /// The C contract.
    unsafe fn take(handle: *mut Self) -> Result<Comm> {
        // SAFETY: the caller vouches for the handle.
        if required(unsafe { handle.as_ref() }, "comm")?.lent {
            return Err(Error::invalid("the handle belongs to sw_threads, which closes it"));
        }
        // SAFETY: a handle that is not lent came from `give`.
        Ok(unsafe { Box::from_raw(handle) }.comm)
    }
}

fn number(call: &str, comm: Option<&sw_comm_t>, read: impl FnOnce(&Comm) -> Option<usize>) -> c_int {
    let mut found = None;
    entry(call, || required(comm, "comm").map(|handle| found = read(&handle.comm)));
    found.map_or(-1, |found| found as c_int)
}

/// This rank's number, or -1 if `comm` is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sw_rank(comm: Option<&sw_comm_t>) -> c_int {
    number("rank", comm, |comm| Some(comm.rank()))
}

/// The number of ranks, or -1 if `comm` is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sw_size(comm: Option<&sw_comm_t>) -> c_int {
    number("size", comm, |comm| Some(comm.size()))
}

/// This rank's index among those on its host, or -1 if `comm` is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sw_local_rank(comm: Option<&sw_comm_t>) -> c_int {
    number("local_rank", comm, |comm| Some(comm.local_rank()))
}

/// The ordinal of this rank's GPU, for cudaSetDevice, or -1 if it uses none or `comm` is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sw_device(comm: Option<&sw_comm_t>) -> c_int {
    number("device", comm, |comm| comm.device().map(|context| context.ordinal()))
}

/// The value in force of the setting `name`, spelled as sw_init takes it. The text is never freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_setting(
    comm: Option<&sw_comm_t>,
    name: *const c_char,
    value: Option<&mut MaybeUninit<*const c_char>>,
) -> sw_result_t {
    entry("setting", || {
        let out = required(value, "value")?.write(std::ptr::null());
        // SAFETY: the C contract.
        let name = required(unsafe { text::read(name) }, "name")?;
        let found = required(comm, "comm")?.comm.config().settings().find(|(known, _)| *known == name);
        let (_, value) = found.ok_or_else(|| Error::invalid(format_args!("{name:?} is not a setting")))?;
        *out = text::lasting(value);
        Ok(())
    })
}

/// Makes another handle to the same communicator, whose calls have `seconds` each to complete, also on a stream.
/// Give it up with sw_release.
#[unsafe(no_mangle)]
pub extern "C" fn sw_with_timeout(
    comm: Option<&sw_comm_t>,
    seconds: f64,
    timed: Option<&mut MaybeUninit<*mut sw_comm_t>>,
) -> sw_result_t {
    entry("with_timeout", || {
        let (out, handle) = (cleared(timed, "timed")?, required(comm, "comm")?);
        let comm = handle.comm.with_timeout(argument::timeout(seconds)?);
        *out = Box::into_raw(Box::new(handle.beside(comm)));
        Ok(())
    })
}

/// Returns a failure of a stream-ordered call that has not been reported yet. Call it after synchronising a CUDA
/// stream, before trusting what the stream has computed.
#[unsafe(no_mangle)]
pub extern "C" fn sw_check(comm: Option<&sw_comm_t>) -> sw_result_t {
    entry("check", || Ok(required(comm, "comm")?.comm.check()?))
}

/// Blocks until no transfer that has failed can touch its buffer. Call it after a failure, before reusing or freeing
/// one: a peer that is stopped in the middle of a copy, or a copy engine, can hold it after the failure is reported.
#[unsafe(no_mangle)]
pub extern "C" fn sw_reclaim(comm: Option<&sw_comm_t>) -> sw_result_t {
    entry("reclaim", || Ok(required(comm, "comm")?.comm.reclaim()?))
}

/// Finishes what is queued, leaves the job, and returns the first failure that has not been reported. The handle is
/// gone either way. Other handles to the communicator still have to be released.
///
/// That closes the communicators that are derived from it too. Closing one of those is local, like MPI_Comm_free: what
/// is queued goes on, and the other ranks are not told.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_close(comm: *mut sw_comm_t) -> sw_result_t {
    // SAFETY: the C contract.
    entry("close", || Ok(unsafe { sw_comm_t::take(comm) }?.close()?))
}

/// Leaves the job as a rank that has failed. Any thread may call it: the calls that others are in, and what is queued on
/// streams, fail with SW_ERROR_CLOSED, and peers get SW_ERROR_PEER_LOST. The handle stays, to be released.
///
/// For a derived communicator it only makes later calls fail.
#[unsafe(no_mangle)]
pub extern "C" fn sw_abort(comm: Option<&sw_comm_t>) -> sw_result_t {
    entry("abort", || required(comm, "comm").map(|handle| handle.comm.clone().abort()))
}

/// Gives up a handle, which may be NULL. The job's communicator closes once its handles, those of derived
/// communicators and all persistent requests, regions, attachments and halo plans are gone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_release(comm: *mut sw_comm_t) -> sw_result_t {
    // SAFETY: the C contract.
    entry("release", || if comm.is_null() { Ok(()) } else { unsafe { sw_comm_t::take(comm) }.map(drop) })
}
