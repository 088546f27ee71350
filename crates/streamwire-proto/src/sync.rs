//! Atomics, which `--cfg loom` swaps for the model checker's.

#[cfg(loom)]
pub use loom::sync::atomic::{AtomicI64, AtomicU32, AtomicU64, fence};
#[cfg(not(loom))]
pub use std::sync::atomic::{AtomicI64, AtomicU32, AtomicU64, fence};

pub use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

/// `full` normally, and `model` under the model checker, which tracks every atomic that exists.
pub const fn sized(full: usize, model: usize) -> usize {
    if cfg!(loom) { model } else { full }
}

/// An array of default values, of any length.
pub fn defaults<T: Default, const N: usize>() -> [T; N] {
    std::array::from_fn(|_| T::default())
}
