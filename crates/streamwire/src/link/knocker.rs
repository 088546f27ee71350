//! Wakes a thread that is polling descriptors.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

use crate::error::{Attempt, Result};

/// It is readable from a knock until that is answered.
pub(crate) struct Knocker(OwnedFd);

impl Knocker {
    pub fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map(Self).to("create an eventfd")
    }

    pub fn knock(&self) {
        // It fails only when the thread is due to wake already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn answer(&self) {
        // It fails only when nobody has knocked.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Knocker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
