//! The cases, by topic.

mod bad_input;
mod buffers;
mod channels;
mod collectives;
mod data_path;
mod device_memory;
mod exchange;
mod failures;
mod graphs;
mod groups;
mod halos;
mod in_kernels;
mod interrupts;
mod kernels;
mod layouts;
mod limits;
mod matching;
mod network;
mod pair_failures;
mod pair_matching;
mod partitions;
mod persistent;
mod programs;
mod recovery;
mod requests;
mod resources;

use crate::kit::Case;

pub fn all() -> Vec<Case> {
    let topics = [
        data_path::cases,
        matching::cases,
        requests::cases,
        exchange::cases,
        programs::cases,
        groups::cases,
        collectives::cases,
        channels::cases,
        persistent::cases,
        partitions::cases,
        in_kernels::cases,
        graphs::cases,
        layouts::cases,
        halos::cases,
        buffers::cases,
        device_memory::cases,
        kernels::cases,
        bad_input::cases,
        limits::cases,
        resources::cases,
        failures::cases,
        recovery::cases,
        interrupts::cases,
        pair_failures::cases,
        pair_matching::cases,
        network::cases,
    ];
    topics.into_iter().flat_map(|cases| cases()).collect()
}
