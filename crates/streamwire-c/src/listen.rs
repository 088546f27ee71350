//! Connections between programs that were started separately.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;

use streamwire::Listener;

use crate::argument::{self, array, cleared, free, required};
use crate::comm::sw_comm_t;
use crate::error::{Result, entry, sw_result_t};
use crate::init::configure;
use crate::text;

/// A port at which peers connect.
pub struct sw_listener_t {
    listener: Listener,
    address: CString,
}

/// # Safety
/// The C contract.
unsafe fn read_secret<'a>(secret: *const c_void, nbytes: usize) -> Result<Option<&'a [u8]>> {
    // SAFETY: the caller vouches for the bytes.
    (!secret.is_null() || nbytes > 0).then(|| unsafe { array(secret.cast(), nbytes, "secret") }).transpose()
}

/// Listens at `address`, which is "HOST:PORT", for programs that call sw_connect with the same secret. With port 0,
/// the system chooses one. `settings` is as for sw_init, and applies to every connection.
///
/// The secret is 1 to 4096 bytes. NULL and 0 mean STREAMWIRE_SECRET, or else the one in ~/.streamwire/secret.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_listen(
    settings: *const c_char,
    address: *const c_char,
    secret: *const c_void,
    secret_nbytes: usize,
    listener: Option<&mut MaybeUninit<*mut sw_listener_t>>,
) -> sw_result_t {
    entry("listen", || {
        let out = cleared(listener, "listener")?;
        // SAFETY: the C contract.
        let (config, address, secret) =
            unsafe { (configure(settings)?, text::read(address), read_secret(secret, secret_nbytes)?) };
        let listener = streamwire::listen_with(&config, &required(address, "address")?, secret)?;
        *out = Box::into_raw(Box::new(sw_listener_t { address: text::owned(listener.address()), listener }));
        Ok(())
    })
}

/// The "HOST:PORT" that it is bound to, or NULL if `listener` is. The text lasts as long as the listener.
#[unsafe(no_mangle)]
pub extern "C" fn sw_listener_address(listener: Option<&sw_listener_t>) -> *const c_char {
    listener.map_or(std::ptr::null(), |handle| handle.address.as_ptr())
}

/// The port that it is bound to, or -1 if `listener` is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sw_listener_port(listener: Option<&sw_listener_t>) -> c_int {
    listener.map_or(-1, |handle| handle.listener.address().port().into())
}

/// Waits `seconds`, or SW_FOREVER, for the next peer, and makes a communicator in which this end is rank 0 and the
/// peer rank 1. A caller that lacks the secret, or that fails or stalls while joining, is dropped, and the wait goes
/// on. With device=auto, the GPU is that of the thread's current CUDA context, or else the first.
#[unsafe(no_mangle)]
pub extern "C" fn sw_accept(
    listener: Option<&sw_listener_t>,
    seconds: f64,
    comm: Option<&mut MaybeUninit<*mut sw_comm_t>>,
) -> sw_result_t {
    entry("accept", || {
        let (out, handle) = (cleared(comm, "comm")?, required(listener, "listener")?);
        let timeout = argument::timeout(seconds)?.unwrap_or(Duration::MAX);
        *out = sw_comm_t::give(handle.listener.accept_timeout(timeout)?);
        Ok(())
    })
}

/// Frees the port, and ends other threads' calls of sw_accept with SW_ERROR_CLOSED. The connections go on, and the
/// handle still has to be freed.
#[unsafe(no_mangle)]
pub extern "C" fn sw_listener_close(listener: Option<&sw_listener_t>) -> sw_result_t {
    entry("listener_close", || required(listener, "listener").map(|handle| handle.listener.close()))
}

/// Closes a listener that no thread is using, which may be NULL, and sets it to NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_listener_free(listener: Option<&mut *mut sw_listener_t>) -> sw_result_t {
    // SAFETY: the C contract. The handle came from `sw_listen`.
    entry("listener_free", || unsafe { free(required(listener, "listener")?) })
}

/// Makes a communicator in which this end is rank 1, and rank 0 is the program that listens at `address`. It waits for
/// that to exist and to accept, for at most the setting init_timeout. The secret is as for sw_listen, and the GPU as
/// for sw_accept.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_connect(
    settings: *const c_char,
    address: *const c_char,
    secret: *const c_void,
    secret_nbytes: usize,
    comm: Option<&mut MaybeUninit<*mut sw_comm_t>>,
) -> sw_result_t {
    entry("connect", || {
        let out = cleared(comm, "comm")?;
        // SAFETY: the C contract.
        let (config, address, secret) =
            unsafe { (configure(settings)?, text::read(address), read_secret(secret, secret_nbytes)?) };
        *out = sw_comm_t::give(streamwire::connect_with(&config, &required(address, "address")?, secret)?);
        Ok(())
    })
}
