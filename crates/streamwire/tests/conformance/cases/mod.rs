//! The cases, by topic.

mod bad_input;
mod buffers;
mod cancels;
mod channels;
mod collectives;
mod data_path;
mod depth;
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
mod region_failures;
mod region_graphs;
mod regions;
mod reports;
mod requests;
mod resources;
mod traces;

use crate::kit::Case;

pub fn all() -> Vec<Case> {
    let topics = [
        data_path::cases,
        matching::cases,
        depth::cases,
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
        regions::cases,
        region_graphs::cases,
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
        region_failures::cases,
        network::cases,
        cancels::cases,
        reports::cases,
        traces::cases,
    ];
    topics.into_iter().flat_map(|cases| cases()).collect()
}
