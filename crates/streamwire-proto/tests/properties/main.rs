//! Properties of the protocol's parts, on seeded random inputs. `PROPTEST_CASES` sets how many.
#![cfg(not(loom))]

mod collectives;
mod matching;
mod pairing;
mod partitions;
mod routes;
mod shapes;
mod tiling;

use proptest::test_runner::{Config, RngSeed};

/// The seed is fixed, so a failure repeats without a regression file.
fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() }
}
