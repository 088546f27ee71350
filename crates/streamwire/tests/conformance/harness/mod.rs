//! Runs cases as jobs, and reports them as trials.

pub mod case;
mod jobs;
pub mod setup;
pub mod side;
pub mod trials;
pub mod worker;
