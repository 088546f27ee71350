//! The protocols of streamwire. Nothing here does I/O.
//!
//! A call is matched ([`ring`], [`board`], [`unexpected`]), given a [`route`], and turned into a [`plan`] of
//! [`step`]s, which the [`schedule`] assigns to queues. The two ends' steps meet in a [`slot`]. A [`collective`]
//! is rounds of such calls. A [`shape`] says where the bytes of a message that is not contiguous are.
//!
//! A persistent request is matched once ([`pairing`]). Each round is then steps at its [`desk`], which the [`relay`]
//! answers [`partition`] by partition.
//!
//! The structures that ranks share are plain atomics with a C layout, valid when zeroed. Their layout, and
//! the meaning of every value in them, is what [`VERSION`] counts.
#![forbid(unsafe_code)]

pub mod bell;
pub mod board;
pub mod collective;
pub mod desk;
pub mod key;
pub mod pairing;
pub mod partition;
pub mod plan;
pub mod relay;
pub mod ring;
pub mod route;
pub mod schedule;
pub mod shape;
pub mod slot;
pub mod step;
mod sync;
pub mod unexpected;

/// Ranks talk to each other only if they agree on this.
pub const VERSION: u32 = 5;
