//! Binds each rank to the cores, memory and NIC that are nearest to its GPU.

use std::os::unix::process::CommandExt;
use std::process::Command;

use streamwire_topo::{Kind, Node, Result, Seat, Topology};

use super::Job;
use crate::ucx::network_device;

/// What the system calls the rank's nearest NIC.
const NIC: &str = "STREAMWIRE_LOCAL_NIC";

/// Each rank's seat, with the name of its NIC.
#[derive(Clone, Debug)]
pub(super) struct Seating(Vec<(Seat, Option<String>)>);

impl Job {
    /// The GPU that each rank of this node would take by default, and what is nearest to it.
    ///
    /// On the live machine, that follows `CUDA_VISIBLE_DEVICES`, `CUDA_DEVICE_ORDER` and `STREAMWIRE_DEVICE`.
    pub fn seats(&self, machine: &Topology) -> Result<Vec<Seat>> {
        let variable = |name: &str| {
            Some(self.variable(name).filter(|_| machine.is_live())?.to_string_lossy().into_owned())
        };
        let gpus = visible_gpus(machine, variable);
        machine.seats(self.ranks, &gpus.iter().map(|gpu| &*gpu.id).collect::<Vec<_>>())
    }

    /// Starts each rank on the cores of its [seat](Self::seats), preferring its memory and its NIC.
    pub fn bind(mut self, machine: &Topology) -> Result<Self> {
        let with_nic = |seat: Seat| {
            let name = seat.nic.as_ref().and_then(|id| machine.node(id).ok()?.names.first().cloned());
            (seat, name)
        };
        self.seating = Some(Seating(self.seats(machine)?.into_iter().map(with_nic).collect()));
        Ok(self)
    }
}

impl Seating {
    pub(super) fn apply(&self, local_rank: usize, command: &mut Command) {
        let (seat, nic) = self.0[local_rank].clone();
        command.env_remove(NIC).envs(nic.map(|nic| (NIC, nic)));
        // SAFETY: the closure only makes system calls, and does not allocate.
        unsafe {
            // A rank whose cores have been taken away since still has to run.
            command.pre_exec(move || seat.take().or(Ok(())))
        };
    }
}

/// The GPUs that the ranks take in turn, numbered as CUDA will. CUDA itself must not start before the ranks do.
fn visible_gpus(machine: &Topology, variable: impl Fn(&str) -> Option<String>) -> Vec<&Node> {
    let mut gpus: Vec<_> = machine.all(Kind::Gpu).filter(|gpu| !gpu.has("down")).collect();
    if machine.is_live() || gpus.iter().any(|gpu| gpu.has("cuda")) {
        gpus.retain(|gpu| gpu.has("cuda"));
    }
    gpus.sort_by_key(|gpu| &gpu.pci);
    if variable("CUDA_DEVICE_ORDER").as_deref() != Some("PCI_BUS_ID") {
        gpus.sort_by_key(|gpu| std::cmp::Reverse(gpu.speed.map(|speed| speed.value.to_bits())));
    }
    if let Some(list) = variable("CUDA_VISIBLE_DEVICES") {
        let by_uuid = |entry: &str| {
            gpus.iter().find(|gpu| {
                !entry.is_empty() && gpu.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(entry))
            })
        };
        // CUDA stops at the first entry that names no GPU.
        let named = list
            .split(',')
            .map(str::trim)
            .map_while(|entry| entry.parse().map_or(by_uuid(entry), |index: usize| gpus.get(index)));
        gpus = named.copied().collect();
    }
    match variable("STREAMWIRE_DEVICE").as_deref().map(str::trim) {
        Some(word) if word.eq_ignore_ascii_case("none") => Vec::new(),
        word => {
            word.and_then(|word| gpus.get(word.parse::<usize>().ok()?)).map_or(gpus.clone(), |&gpu| vec![gpu])
        }
    }
}

/// Those of UCX's network devices that a bound rank should use: see [`without_far_rdma`].
pub(crate) fn nearest_devices(transports: &[String]) -> Option<String> {
    without_far_rdma(transports, &std::env::var(NIC).ok()?)
}

/// The ports of `nic`, and every device of TCP. `None` if UCX has no RDMA on that NIC, and so has to choose by itself.
fn without_far_rdma(transports: &[String], nic: &str) -> Option<String> {
    let all = transports.iter().filter_map(|entry| network_device(entry));
    let is_near =
        |&(transport, device): &(&str, &str)| transport != "tcp" && device.split(':').next() == Some(nic);
    let kept = all.clone().filter(|entry| entry.0 == "tcp" || is_near(entry)).map(|(_, device)| device);
    let kept: std::collections::BTreeSet<_> = kept.collect();
    all.clone().any(|entry| is_near(&entry)).then(|| Vec::from_iter(kept).join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_numbered_as_cuda_does() {
        let gpu = |id, bus, speed| {
            format!(
                r#"{{"id": "{id}", "kind": "gpu", "pci": "0000:{bus}:00.0", "uuid": "GPU-{id}1", "speed": {speed}}}"#
            )
        };
        let nodes = [gpu("c", "c0", 1), gpu("a", "0a", 1), gpu("b", "1b", 2)].join(",");
        let machine = Topology::parse(&format!(r#"{{"nodes": [{nodes}], "links": []}}"#)).unwrap();
        let order = |variables: &[(&str, &str)]| {
            let variable =
                |name: &str| variables.iter().find(|(own, _)| *own == name).map(|(_, value)| (*value).into());
            visible_gpus(&machine, variable).iter().map(|gpu| &*gpu.id).collect::<String>()
        };
        assert_eq!(order(&[]), "bac");
        assert_eq!(order(&[("CUDA_DEVICE_ORDER", "PCI_BUS_ID")]), "abc");
        assert_eq!(order(&[("CUDA_VISIBLE_DEVICES", "2, GPU-b,7,1")]), "cb");
        assert_eq!(order(&[("CUDA_VISIBLE_DEVICES", "")]), "");
        assert_eq!(order(&[("CUDA_VISIBLE_DEVICES", "2,1"), ("STREAMWIRE_DEVICE", "1")]), "a");
        assert_eq!(order(&[("STREAMWIRE_DEVICE", "none")]), "");
    }

    #[test]
    fn only_rdma_on_other_nics_is_left_out() {
        let transports =
            ["self/memory", "tcp/eth0", "rc_mlx5/mlx5_1:1", "ud_mlx5/mlx5_1:1", "rc_mlx5/mlx5_10:1"]
                .map(String::from);
        assert_eq!(without_far_rdma(&transports, "mlx5_1").as_deref(), Some("eth0,mlx5_1:1"));
        assert_eq!(without_far_rdma(&transports, "eth0"), None);
        assert_eq!(without_far_rdma(&transports[..2], "mlx5_1"), None);
    }
}
