//! The protocols of streamwire.
