//! Bindings to the C libraries that streamwire loads at run time. `scripts/bindings` generates them, from the oldest
//! release of each that is supported.
#![allow(
    missing_docs,
    nonstandard_style,
    unsafe_op_in_unsafe_fn,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]

pub use libloading;

pub mod hwloc;
pub mod pmix;
pub mod ucx;
