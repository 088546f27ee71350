//! The C ABI. `scripts/header` makes `include/streamwire.h` of it, so the doc comments of public items address C
//! programmers.
//!
//! Each function is one `error::entry`, which turns failures and panics into codes. A pointer to one value is an
//! `Option` of a reference, so that null has to be handled.
//!
//! # Safety
//!
//! Every `unsafe` function has one contract, which its safety comments call *the C contract*: a pointer is null or
//! valid for what the header says of it, a handle has not been given up, and a buffer or CUDA stream stays valid,
//! and a buffer free of conflicting use, until its transfers are over.

#![allow(non_camel_case_types, reason = "types have the names that they have in the header")]

// The header declares functions in this order.
mod init;
mod listen;

mod comm;
mod error;
mod memory;
mod stream;

mod message;

mod exchange;
mod request;
mod wait;

mod persistent;
mod round;

mod partition;

mod layout;

mod copy;
mod region;
mod remote;

mod grid;
mod plan;

mod halo;

mod collective;
mod split;

mod receipt;
mod task;

mod info;
mod path;
mod report;

/// cbindgen:ignore
mod topo;

mod argument;
mod place;
mod status;
mod text;
mod wrappers;
