//! Descriptors that a forked child does not keep.
//!
//! A rank's death is noticed by its sockets' closing. A child that outlived it with copies, as a data loader's worker
//! may, would keep its peers waiting.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

/// A bit for each descriptor up to Linux's usual ceiling. A lock could be held at the fork.
static OPEN: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];

pub(crate) struct Private(OwnedFd);

impl Private {
    /// Lets forked children keep it after all.
    pub fn bequeath(&self) -> RawFd {
        self.bit().inspect(|(word, bit)| _ = word.fetch_and(!bit, Ordering::SeqCst));
        self.0.as_raw_fd()
    }

    fn bit(&self) -> Option<(&'static AtomicU64, u64)> {
        let number = self.0.as_raw_fd() as usize;
        Some((OPEN.get(number / 64)?, 1 << (number % 64)))
    }
}

impl From<OwnedFd> for Private {
    fn from(fd: OwnedFd) -> Self {
        static HOOK: Once = Once::new();
        // SAFETY: the hook is a plain function, which makes only calls that are safe in the child of a threaded process.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(blank_all)) });
        let private = Self(fd);
        private.bit().inspect(|(word, bit)| _ = word.fetch_or(*bit, Ordering::SeqCst));
        private
    }
}

impl AsFd for Private {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        self.bequeath();
    }
}

/// Points them at `/dev/null`. Closed, their numbers could come to mean the child's own files.
extern "C" fn blank_all() {
    // SAFETY: the path is a C string.
    let null = unsafe { libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC) };
    for (index, word) in OPEN.iter().enumerate() {
        let mut bits = word.load(Ordering::Relaxed);
        if bits != 0 {
            // The child may close them and fork again, as a job's keeper does.
            word.store(0, Ordering::Relaxed);
        }
        while bits != 0 {
            // SAFETY: the descriptor stays open, and its owner's threads do not exist in this process.
            unsafe { libc::dup3(null, (index * 64) as i32 + bits.trailing_zeros() as i32, libc::O_CLOEXEC) };
            bits &= bits - 1;
        }
    }
    // SAFETY: it was opened above.
    unsafe { libc::close(null) };
}
