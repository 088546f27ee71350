//! How a rank reaches its peers.
//!
//! Two ranks on one host connect by a Unix socket when they first talk. It carries their shared memory files, a few
//! rare notices, and by closing, the news that one has gone. Messages then go through shared memory. Between all
//! other ranks, everything goes over the [`network`].

pub(crate) mod card;
pub(crate) mod frame;
pub(crate) mod handles;
pub(crate) mod hub;
pub(crate) mod inbound;
pub(crate) mod knocker;
pub(crate) mod network;
pub(crate) mod peer;
pub(crate) mod place;
pub(crate) mod prefetch;
pub(crate) mod private;
pub(crate) mod segment;
pub(crate) mod shared;
pub(crate) mod single_copy;
pub(crate) mod tenancy;
