//! The tests that need nothing but their own files.

mod bad_input;
mod binding;
mod cases;
mod machines;
mod pictures;
mod placement;
mod queries;
mod sources;
