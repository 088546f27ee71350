//! The cases, by topic.

mod data_path;
mod device_memory;
mod exchange;
mod failures;
mod kernels;

use crate::kit::Case;

pub fn all() -> Vec<Case> {
    [data_path::cases, exchange::cases, device_memory::cases, kernels::cases, failures::cases]
        .into_iter()
        .flat_map(|cases| cases())
        .collect()
}
