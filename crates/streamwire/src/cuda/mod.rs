//! Everything that calls the CUDA driver, which is never done with the endpoint locked. Only the user's own calls
//! queue work.

pub(crate) mod access;
pub(crate) mod capture;
pub(crate) mod device;
pub(crate) mod engine;
pub(crate) mod gpu;
pub(crate) mod graveyard;
pub(crate) mod handover;
pub(crate) mod import;
pub(crate) mod kernels;
pub(crate) mod mappings;
pub(crate) mod memory;
pub(crate) mod queue;
pub(crate) mod reduce;
pub(crate) mod rounds;
pub(crate) mod script;
pub(crate) mod span;
pub(crate) mod submission;
