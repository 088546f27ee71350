//! What a call tells of a message.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use streamwire::{Path, Status};

use crate::argument::{SW_NULL, peer_number};
use crate::path::sw_path_t;

/// What is known of a message once it is matched. A pointer to one may be NULL wherever it is an output.
#[repr(C)]
pub struct sw_status_t {
    /// The rank that sent it, or SW_NULL.
    pub source: c_int,
    /// Its tag.
    pub tag: i64,
    /// Its length.
    pub nbytes: usize,
    /// The way that it takes. A receive knows best: a send cannot see a stop that its receiver adds.
    pub path: sw_path_t,
    /// Zeros, kept for later releases.
    pub reserved: [u64; 3],
}

impl sw_status_t {
    /// That of no message.
    pub(crate) fn empty() -> Self {
        Self { source: SW_NULL, tag: 0, nbytes: 0, path: Path::Null.into(), reserved: [0; 3] }
    }
}

impl From<Status> for sw_status_t {
    fn from(status: Status) -> Self {
        Self {
            source: peer_number(status.source),
            tag: status.tag.into(),
            nbytes: status.nbytes,
            path: status.path.into(),
            reserved: [0; 3],
        }
    }
}

/// Writes a status if the caller wants it. `None` is that of no message.
pub(crate) fn report(out: Option<&mut MaybeUninit<sw_status_t>>, status: impl Into<Option<Status>>) {
    if let Some(out) = out {
        out.write(status.into().map_or_else(sw_status_t::empty, Into::into));
    }
}
