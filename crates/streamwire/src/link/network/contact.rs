//! A rank's UCX worker before the job has formed, and what the others need to reach it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::PIECE;
use crate::config::{Config, ZeroCopy};
use crate::cuda::device::Device;
use crate::error::{Error, Result};
use crate::link::place::host_name;
use crate::ucx::{Context, Wishes, Worker, has_rdma, network_device};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Contact {
    #[serde(with = "hex")]
    pub(super) address: Vec<u8>,
    /// Its host and interfaces, for messages.
    whereabouts: String,
    pub(super) peer_timeout: Option<Duration>,
}

impl fmt::Display for Contact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.whereabouts)
    }
}

pub(crate) struct Opening {
    pub(super) worker: Worker,
    pub(super) context: Arc<Context>,
    /// The GPU whose memory UCX handles itself.
    pub(super) gpudirect: Option<&'static Device>,
    pub(super) zero_copy_from: Option<u64>,
    pub contact: Contact,
}

impl Opening {
    /// With `loopback_only`, all `ranks` are on one host, and nothing listens beyond it.
    pub fn new(
        config: &Config,
        ranks: usize,
        loopback_only: bool,
        device: Option<&'static Device>,
    ) -> Result<Self> {
        let gpudirect = device.filter(|_| config.gpudirect);
        let _current = gpudirect.map(Device::enter);
        // The rest of a segment is for the headers.
        let wishes =
            Wishes { ranks, loopback_only, device_memory: gpudirect.is_some(), segment: PIECE + 4096 };
        let context = Context::new(config, &wishes)?;
        let transports = context.transports();
        if gpudirect.is_some() && !transports.iter().any(|name| name.starts_with("cuda_copy/")) {
            return Err(Error::invalid(format_args!(
                "gpudirect is on, but this UCX has no CUDA transport, only {}",
                transports.join(", ")
            )));
        }
        if !transports.iter().any(|entry| network_device(entry).is_some()) {
            return Err(Error::invalid(format_args!(
                "UCX_TLS and UCX_NET_DEVICES leave UCX no network, only {}",
                transports.join(", ")
            )));
        }
        let worker = Worker::new(&context)?;
        let whereabouts =
            format!("{} ({})", config.host.clone().unwrap_or_else(host_name), interfaces(&transports));
        let contact = Contact { address: worker.address()?, whereabouts, peer_timeout: config.peer_timeout };
        let zero_copy_from = zero_copy_from(config, has_rdma(&transports), device.is_some());
        Ok(Self { worker, context, gpudirect, zero_copy_from, contact })
    }
}

/// The shortest message that its receiver fetches, if any.
fn zero_copy_from(config: &Config, has_rdma: bool, has_gpu: bool) -> Option<u64> {
    // By `bench tune` over loopback, from host memory. Below it, the handshake costs more than the copy that it saves.
    const OVER_TCP: u64 = 2 << 20;
    match config.zero_copy {
        ZeroCopy::Off => None,
        ZeroCopy::Auto if !has_rdma => (!has_gpu).then(|| config.zero_copy_from.max(OVER_TCP)),
        _ => Some(config.zero_copy_from),
    }
}

/// Names the network devices among `transports`, each with its IP address if it has one.
fn interfaces(transports: &[String]) -> String {
    let addresses = if_addrs::get_if_addrs().unwrap_or_default();
    let devices = transports.iter().filter_map(|entry| Some(network_device(entry)?.1));
    let mut named: Vec<_> = devices
        .map(|device| match addresses.iter().find(|address| address.name == device) {
            Some(address) => format!("{device} {}", address.ip()),
            None => device.into(),
        })
        .collect();
    named.dedup();
    named.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zero_copy_starts_where_it_pays_on_each_network() {
        let from = |zero_copy, threshold, has_rdma, has_gpu| {
            let config = Config { zero_copy, zero_copy_from: threshold, ..Config::default() };
            zero_copy_from(&config, has_rdma, has_gpu)
        };
        assert_eq!(from(ZeroCopy::Auto, 100, true, true), Some(100));
        assert_eq!(from(ZeroCopy::Auto, 100, false, false), Some(2 << 20));
        assert_eq!(from(ZeroCopy::Auto, 8 << 20, false, false), Some(8 << 20));
        assert_eq!(from(ZeroCopy::Auto, 100, false, true), None);
        assert_eq!(from(ZeroCopy::On, 100, false, true), Some(100));
        assert_eq!(from(ZeroCopy::Off, 100, true, false), None);
    }
}
