//! How processes that share no memory yet find each other, and tell members from strangers.

#![allow(dead_code)]

pub(crate) mod connection;
pub(crate) mod gate;
pub(crate) mod pmix;
pub(crate) mod secret;
mod session;
