//! Communication as a stream operation.
