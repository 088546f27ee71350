//! Error codes, each thread's last error, and the boundary that no panic crosses.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use streamwire::ErrorKind;
use streamwire::cudarc::driver::DriverError;

use crate::argument::{SW_NULL, peer_number};
use crate::text;

/// SW_OK or an error code. Later releases may add codes.
pub type sw_result_t = c_int;

/// Success.
pub const SW_OK: sw_result_t = 0;
/// The peer has died or closed. Other peers are unaffected.
pub const SW_ERROR_PEER_LOST: sw_result_t = 1;
/// The call's time ran out.
pub const SW_ERROR_TIMEOUT: sw_result_t = 2;
/// The message is longer than the receive buffer. It is dropped, and the buffer is untouched.
pub const SW_ERROR_TRUNCATED: sw_result_t = 3;
/// The operation was given up because of another failure: at the other end, or ahead of it in its stream.
pub const SW_ERROR_ABORTED: sw_result_t = 4;
/// An argument or a setting is wrong. Nothing was done.
pub const SW_ERROR_INVALID: sw_result_t = 5;
/// The buffer is in use by something that is not ordered with this call. Nothing was done.
pub const SW_ERROR_BUSY: sw_result_t = 6;
/// A limit is reached, and waiting did not make room. The message names it.
pub const SW_ERROR_LIMIT: sw_result_t = 7;
/// The communicator is closed, or the job is being stopped.
pub const SW_ERROR_CLOSED: sw_result_t = 8;
/// The CUDA driver is missing or has refused a call.
pub const SW_ERROR_CUDA: sw_result_t = 9;
/// The operating system has refused a call.
pub const SW_ERROR_SYSTEM: sw_result_t = 10;
/// A bug in the library.
pub const SW_ERROR_INTERNAL: sw_result_t = 11;
/// The ranks have called a collective with different arguments.
pub const SW_ERROR_MISMATCH: sw_result_t = 12;
/// No placement meets the constraints. See streamwire_topo.h.
pub const SW_ERROR_IMPOSSIBLE: sw_result_t = 13;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure as C sees it.
pub(crate) struct Error(Box<Details>);

struct Details {
    code: sw_result_t,
    message: CString,
    peer: Option<usize>,
    tag: Option<u32>,
    /// The message does not say yet which call failed.
    anonymous: bool,
}

thread_local! {
    static LAST: RefCell<Option<Error>> = const { RefCell::new(None) };
}

impl Error {
    #[cold]
    pub fn new(code: sw_result_t, cause: impl Display) -> Self {
        Self(Box::new(Details { code, message: text::owned(cause), peer: None, tag: None, anonymous: true }))
    }

    pub fn invalid(cause: impl Display) -> Self {
        Self::new(SW_ERROR_INVALID, cause)
    }

    /// The calling thread's last error, if it has this code.
    pub fn take_last(code: sw_result_t) -> Option<Self> {
        LAST.with_borrow_mut(|last| last.take_if(|last| last.0.code == code))
    }

    #[cold]
    fn record(mut self, call: &str) -> sw_result_t {
        if std::mem::take(&mut self.0.anonymous) {
            self.0.message = text::owned(format_args!("{call}: {}", self.0.message.to_string_lossy()));
        }
        let code = self.0.code;
        // A thread that is exiting has nowhere to keep it.
        let _ = LAST.try_with(|last| last.replace(Some(self)));
        code
    }
}

impl From<streamwire::Error> for Error {
    #[cold]
    fn from(error: streamwire::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::PeerLost => SW_ERROR_PEER_LOST,
            ErrorKind::Timeout => SW_ERROR_TIMEOUT,
            ErrorKind::Truncated => SW_ERROR_TRUNCATED,
            ErrorKind::Aborted => SW_ERROR_ABORTED,
            ErrorKind::Invalid => SW_ERROR_INVALID,
            ErrorKind::Mismatch => SW_ERROR_MISMATCH,
            ErrorKind::Busy => SW_ERROR_BUSY,
            ErrorKind::Limit => SW_ERROR_LIMIT,
            ErrorKind::Closed => SW_ERROR_CLOSED,
            ErrorKind::Cuda => SW_ERROR_CUDA,
            ErrorKind::System => SW_ERROR_SYSTEM,
            _ => SW_ERROR_INTERNAL,
        };
        let (peer, tag) = (error.peer(), error.tag());
        Self(Box::new(Details { code, message: text::owned(error), peer, tag, anonymous: false }))
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::new(SW_ERROR_CUDA, streamwire::Error::from(error))
    }
}

/// Runs the body of the function named `call`.
#[inline]
pub(crate) fn entry(call: &str, body: impl FnOnce() -> Result<()>) -> sw_result_t {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => SW_OK,
        Ok(Err(error)) => error.record(call),
        Err(panic) => {
            let text =
                panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Error::new(SW_ERROR_INTERNAL, text.unwrap_or("the library panicked")).record(call)
        }
    }
}

fn last<T>(read: impl FnOnce(&Details) -> Option<T>) -> Option<T> {
    LAST.try_with(|last| read(&last.borrow().as_ref()?.0)).ok()?
}

/// The operation, peer, tag and cause of this thread's last error, or "" if it has had none. The text lasts until the
/// thread's next error.
#[unsafe(no_mangle)]
pub extern "C" fn sw_last_error_message() -> *const c_char {
    last(|error| Some(error.message.as_ptr())).unwrap_or(c"".as_ptr())
}

/// The peer that this thread's last error concerns, or SW_NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sw_last_error_peer() -> c_int {
    peer_number(last(|error| error.peer))
}

/// The tag that this thread's last error concerns, or SW_NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sw_last_error_tag() -> i64 {
    last(|error| error.tag).map_or(SW_NULL.into(), i64::from)
}

/// Makes `result` and `message` this thread's last error, and returns `result`. It is for code that builds on the
/// library, such as the body of sw_threads.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_set_last_error(result: sw_result_t, message: *const c_char) -> sw_result_t {
    entry("set_last_error", || {
        // SAFETY: the C contract.
        let mut error = Error::new(result, unsafe { text::read(message) }.unwrap_or_default());
        error.0.anonymous = false;
        Err(error)
    })
}

/// The name of a code, such as "SW_ERROR_TIMEOUT".
#[unsafe(no_mangle)]
pub extern "C" fn sw_result_name(result: sw_result_t) -> *const c_char {
    let name: &CStr = match result {
        SW_OK => c"SW_OK",
        SW_ERROR_PEER_LOST => c"SW_ERROR_PEER_LOST",
        SW_ERROR_TIMEOUT => c"SW_ERROR_TIMEOUT",
        SW_ERROR_TRUNCATED => c"SW_ERROR_TRUNCATED",
        SW_ERROR_ABORTED => c"SW_ERROR_ABORTED",
        SW_ERROR_INVALID => c"SW_ERROR_INVALID",
        SW_ERROR_BUSY => c"SW_ERROR_BUSY",
        SW_ERROR_LIMIT => c"SW_ERROR_LIMIT",
        SW_ERROR_CLOSED => c"SW_ERROR_CLOSED",
        SW_ERROR_CUDA => c"SW_ERROR_CUDA",
        SW_ERROR_SYSTEM => c"SW_ERROR_SYSTEM",
        SW_ERROR_INTERNAL => c"SW_ERROR_INTERNAL",
        SW_ERROR_MISMATCH => c"SW_ERROR_MISMATCH",
        SW_ERROR_IMPOSSIBLE => c"SW_ERROR_IMPOSSIBLE",
        _ => c"an unknown result",
    };
    name.as_ptr()
}
