//! Communication as a stream operation.

pub mod launch;
