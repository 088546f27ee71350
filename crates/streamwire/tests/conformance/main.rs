//! The conformance suite: every case, on every way of launching ranks and moving their data.
//!
//! Trials are named `<setup>::<case>`, so `cpu-`, `gpu-kernels-mps` or `::barrier` select a part of them. The
//! binary needs nothing but itself: it starts copies of itself as the ranks.

mod cases;
mod harness;
mod kit;

use std::process::ExitCode;

fn main() -> ExitCode {
    match harness::worker::Assignment::from_env() {
        Some(assignment) => assignment.run(),
        None => harness::trials::run(),
    }
}
