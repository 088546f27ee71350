//! The matching and the rounds of persistent requests.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use smallvec::SmallVec;
use streamwire::{OnStream, Persistent};

use crate::argument::{array, required};
use crate::error::{Error, Result, entry, sw_result_t};
use crate::persistent::sw_persistent_t;
use crate::stream::sw_stream_t;

/// Has room for both directions of the faces of a 3-D block.
type Requests<'a> = SmallVec<[&'a Persistent; 12]>;

/// The requests of a list, and the handle of the first.
///
/// # Safety
/// The C contract, for `'a`.
unsafe fn list<'a>(
    requests: *const *mut sw_persistent_t,
    count: usize,
) -> Result<(Requests<'a>, Option<&'a sw_persistent_t>)> {
    // SAFETY: the caller vouches for the list and its handles, and an optional reference has a pointer's layout.
    let handles = unsafe { array(requests.cast::<Option<&sw_persistent_t>>(), count, "requests") }?;
    let all = handles.iter().enumerate().map(|(index, handle)| {
        handle
            .map(|one| &one.request)
            .ok_or_else(|| Error::invalid(format_args!("requests[{index}] is NULL")))
    });
    Ok((all.collect::<Result<_>>()?, handles.first().copied().flatten()))
}

/// Makes a call on a list, in the form that `stream` asks for.
///
/// # Safety
/// The C contract, for `'a`.
unsafe fn call_all<'a>(
    (requests, count): (*const *mut sw_persistent_t, usize),
    stream: sw_stream_t,
    by_thread: impl FnOnce(Requests<'a>) -> streamwire::Result<()>,
    on_stream: impl FnOnce(OnStream<'_>, Requests<'a>) -> streamwire::Result<()>,
) -> Result<()> {
    // SAFETY: the caller vouches for the list.
    let (all, Some(first)) = (unsafe { list(requests, count) })? else { return Ok(()) };
    // SAFETY: the caller vouches for the stream.
    unsafe { first.handle.call(stream, || by_thread(all.clone()), |on| on_stream(on, all.clone())) }
}

/// Writes the answer of a call that never waits. It is 0 after an error.
fn answer(
    out: Option<&mut MaybeUninit<c_int>>,
    name: &str,
    ask: impl FnOnce() -> Result<bool>,
) -> Result<()> {
    let out = required(out, name)?.write(0);
    ask().map(|yes| *out = yes.into())
}

/// Blocks the thread until the peer has made the request that this one goes with. It is optional: it moves the cost
/// of matching, and its errors, ahead of the first round.
#[unsafe(no_mangle)]
pub extern "C" fn sw_match(request: Option<&sw_persistent_t>) -> sw_result_t {
    entry("match", || Ok(required(request, "request")?.request.r#match()?))
}

/// Like sw_match, for several requests.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_match_all(requests: *const *mut sw_persistent_t, count: usize) -> sw_result_t {
    // SAFETY: the C contract.
    entry("match", || Ok(streamwire::match_all(unsafe { list(requests, count) }?.0)?))
}

/// Like sw_match, but never waits. `matched` becomes 1 if the request is, and otherwise 0.
#[unsafe(no_mangle)]
pub extern "C" fn sw_try_match(
    request: Option<&sw_persistent_t>,
    matched: Option<&mut MaybeUninit<c_int>>,
) -> sw_result_t {
    entry("match", || answer(matched, "matched", || Ok(required(request, "request")?.request.try_match()?)))
}

/// Like sw_try_match, for whether all of several requests are matched.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_try_match_all(
    requests: *const *mut sw_persistent_t,
    count: usize,
    matched: Option<&mut MaybeUninit<c_int>>,
) -> sw_result_t {
    // SAFETY: the C contract.
    let ask = || Ok(streamwire::try_match_all(unsafe { list(requests, count) }?.0)?);
    entry("match", || answer(matched, "matched", ask))
}

/// Begins a round, now or when `stream` gets here. It never waits, and may come before the peer has made its request.
/// From here to the wait the buffer is the request's, but for partitions that are not marked yet or have arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_start(request: Option<&sw_persistent_t>, stream: sw_stream_t) -> sw_result_t {
    entry("start", || {
        let one = required(request, "request")?;
        // SAFETY: the C contract.
        unsafe { one.handle.call(stream, || one.request.start(), |on| on.start(&one.request)) }
    })
}

/// Starts several requests, in one launch. If one cannot be started, none is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_start_all(
    requests: *const *mut sw_persistent_t,
    count: usize,
    stream: sw_stream_t,
) -> sw_result_t {
    // SAFETY: the C contract.
    entry("start", || unsafe {
        call_all((requests, count), stream, streamwire::start_all, |on, all| on.start_all(all))
    })
}

/// For an active send, holds the thread or stream until the receiver has started the same round. Partitions that are
/// marked after it go straight to the receiver's buffer, if that can be mapped. For any other request it only matches.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_prepare(request: Option<&sw_persistent_t>, stream: sw_stream_t) -> sw_result_t {
    entry("prepare", || {
        let one = required(request, "request")?;
        // SAFETY: the C contract.
        unsafe { one.handle.call(stream, || one.request.prepare(), |on| on.prepare(&one.request)) }
    })
}

/// Like sw_prepare, for several requests.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_prepare_all(
    requests: *const *mut sw_persistent_t,
    count: usize,
    stream: sw_stream_t,
) -> sw_result_t {
    // SAFETY: the C contract.
    entry("prepare", || unsafe {
        call_all((requests, count), stream, streamwire::prepare_all, |on, all| on.prepare_all(all))
    })
}

/// Like a thread's sw_prepare, but never waits. `prepared` becomes 1 if it has passed, and otherwise 0.
#[unsafe(no_mangle)]
pub extern "C" fn sw_try_prepare(
    request: Option<&sw_persistent_t>,
    prepared: Option<&mut MaybeUninit<c_int>>,
) -> sw_result_t {
    entry("prepare", || {
        answer(prepared, "prepared", || Ok(required(request, "request")?.request.try_prepare()?))
    })
}

/// Like sw_try_prepare, for several requests. It prepares all of them or none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_try_prepare_all(
    requests: *const *mut sw_persistent_t,
    count: usize,
    prepared: Option<&mut MaybeUninit<c_int>>,
) -> sw_result_t {
    // SAFETY: the C contract.
    let ask = || Ok(streamwire::try_prepare_all(unsafe { list(requests, count) }?.0)?);
    entry("prepare", || answer(prepared, "prepared", ask))
}

/// Holds the thread or stream until the round is over: a receive has all of its bytes, and a send's buffer may be used
/// again. The request may then be started again. One that is not active holds nothing.
///
/// On a stream, every partition of a send has to have been marked by now, unless kernels mark them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_persistent_wait(
    request: Option<&sw_persistent_t>,
    stream: sw_stream_t,
) -> sw_result_t {
    entry("wait", || {
        let one = required(request, "request")?;
        // SAFETY: the C contract.
        unsafe { one.handle.call(stream, || one.request.wait().map(drop), |on| on.wait(&one.request)) }
    })
}

/// Waits for several requests, in one launch, and returns the first failure among them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_persistent_wait_all(
    requests: *const *mut sw_persistent_t,
    count: usize,
    stream: sw_stream_t,
) -> sw_result_t {
    // SAFETY: the C contract.
    entry("wait", || unsafe {
        call_all((requests, count), stream, streamwire::wait_all, |on, all| on.wait_all(all))
    })
}

/// Like a thread's sw_persistent_wait, but never waits for the peer. `over` becomes 1 if the round has finished or
/// failed. Otherwise it becomes 0, and the round stays open.
#[unsafe(no_mangle)]
pub extern "C" fn sw_persistent_test(
    request: Option<&sw_persistent_t>,
    over: Option<&mut MaybeUninit<c_int>>,
) -> sw_result_t {
    entry("test", || {
        let (over, one) = (required(over, "over")?.write(0), required(request, "request")?);
        let outcome = one.request.test();
        *over = (!matches!(outcome, Ok(None))).into();
        Ok(outcome.map(drop)?)
    })
}
