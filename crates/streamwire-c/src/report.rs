//! What a job waits for, and what a rank has moved.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;

use crate::argument::{fill, required};
use crate::comm::sw_comm_t;
use crate::error::{entry, sw_result_t};
use crate::path::sw_path_t;
use crate::text;

/// The transfers that a rank has made with one peer by one path.
#[repr(C)]
pub struct sw_counter_t {
    /// The peer's rank in the job.
    pub peer: c_int,
    /// The way that they took.
    pub path: sw_path_t,
    /// Messages, rounds and puts.
    pub sent: u64,
    /// Their bytes.
    pub sent_bytes: u64,
    /// Messages, rounds and gets.
    pub received: u64,
    /// Their bytes.
    pub received_bytes: u64,
    /// Zeros, kept for later releases.
    pub reserved: [u64; 5],
}

thread_local! {
    static LAST: RefCell<CString> = RefCell::default();
}

/// Asks every rank of the job what it waits for and what it holds unmatched, as `streamwire status` does. Their programs
/// take no part. `report` is JSON unless `json` is 0, and lasts until this thread's next sw_report.
#[unsafe(no_mangle)]
pub extern "C" fn sw_report(
    comm: Option<&sw_comm_t>,
    json: c_int,
    report: Option<&mut MaybeUninit<*const c_char>>,
) -> sw_result_t {
    entry("report", || {
        let out = required(report, "report")?.write(std::ptr::null());
        let report = required(comm, "comm")?.comm.report()?;
        LAST.set(text::owned(if json == 0 { report.to_string() } else { report.to_json() }));
        *out = LAST.with_borrow(|last| last.as_ptr());
        Ok(())
    })
}

/// Tells of this rank's transfers so far, on all its communicators. It sets `count` to the number of counters, and fills
/// in the first `capacity` of them. Puts from inside kernels and the replays of graphs are left out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_counters(
    comm: Option<&sw_comm_t>,
    counters: *mut sw_counter_t,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> sw_result_t {
    entry("counters", || {
        let all = required(comm, "comm")?.comm.counters().into_iter().map(|one| sw_counter_t {
            peer: one.peer as c_int,
            path: one.path.into(),
            sent: one.sent,
            sent_bytes: one.sent_bytes,
            received: one.received,
            received_bytes: one.received_bytes,
            reserved: [0; 5],
        });
        // SAFETY: the C contract.
        unsafe { fill(all.collect(), (counters, capacity, "counters"), count) }
    })
}
