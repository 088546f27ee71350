//! What the machine has, and how to get what it lacks.

use std::fmt::{self, Display};
use std::os::unix::fs::PermissionsExt;
use std::{env, fs};

use serde::Serialize;
use streamwire::cudarc::driver::sys;
use streamwire::{Config, GpuInfo, Link, UcxInfo};

use super::probe::Transfers;

const MPS_CONTROL: &str = "nvidia-cuda-mps-control";

#[derive(Serialize)]
pub struct Finding {
    pub name: &'static str,
    pub found: bool,
    /// What was found, or what to do about its absence.
    pub detail: String,
}

type Outcome = Result<String, String>;

pub fn all(config: &Config, transfers: Result<&Transfers, &String>) -> Vec<Finding> {
    let mut all = vec![("driver", driver()), ("gpu", gpu()), ("mps-control", mps_control())];
    all.extend(network(config));
    match transfers {
        Ok(transfers) => {
            all.extend(transfers.engine.is_some().then(|| ("mps", mps(transfers))));
            all.push(("single-copy", single_copy(config, transfers)));
        }
        Err(error) => {
            all.push(("job", Err(format!("two ranks did not start, so no path is known: {error}"))))
        }
    }
    let finding = |(name, outcome): (_, Outcome)| Finding {
        name,
        found: outcome.is_ok(),
        detail: outcome.unwrap_or_else(|advice| advice),
    };
    all.into_iter().map(finding).collect()
}

fn driver() -> Outcome {
    let mut version = 0;
    // SAFETY: the driver's initialisers are sound to run, it is called only if it is present, and the pointer is to a
    // local.
    if unsafe { sys::is_culib_present() && sys::cuDriverGetVersion(&mut version).result().is_ok() } {
        Ok(format!("for CUDA {}.{}", version / 1000, version % 1000 / 10))
    } else {
        Err("install the NVIDIA driver, version 530 or later; no CUDA toolkit is needed".into())
    }
}

fn gpu() -> Outcome {
    match streamwire::gpus() {
        Ok(gpus) => Ok(format!("{} visible", gpus.len())),
        Err(error) => Err(format!("{error}; host memory and CPU streams work without one")),
    }
}

fn mps_control() -> Outcome {
    let runs = |file: fs::Metadata| file.is_file() && file.permissions().mode() & 0o111 != 0;
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .map(|folder| folder.join(MPS_CONTROL))
        .find(|path| fs::metadata(path).is_ok_and(runs))
        .map(|path| path.display().to_string())
        .ok_or_else(|| format!("--mps needs {MPS_CONTROL} on PATH; it comes with the NVIDIA driver"))
}

/// UCX, and which of its transports that matter it has here.
fn network(config: &Config) -> Vec<(&'static str, Outcome)> {
    let UcxInfo { library, version, transports, .. } = match streamwire::ucx(config) {
        Ok(ucx) => ucx,
        Err(error) => return vec![("ucx", Err(error.to_string()))],
    };
    let among = |prefixes: &[&str], advice: &str| {
        let is_wanted = |name: &&str| prefixes.iter().any(|prefix| name.starts_with(prefix));
        let found: Vec<_> = transports.iter().map(String::as_str).filter(is_wanted).collect();
        if found.is_empty() { Err(advice.into()) } else { Ok(found.join(", ")) }
    };
    vec![
        ("ucx", Ok(format!("{version} at {}: {}", library.display(), transports.join(", ")))),
        (
            "ucx-rdma",
            among(
                &["rc_", "dc_", "ud_", "srd"],
                "hosts talk by TCP: there is no RDMA device, or this UCX has no support for it",
            ),
        ),
        ("ucx-cuda", among(&["cuda_"], "only gpudirect needs UCX's CUDA transports")),
        ("ucx-gdrcopy", among(&["gdr_copy"], "only gpudirect could use it")),
    ]
}

fn mps(transfers: &Transfers) -> Outcome {
    if transfers.mps {
        Ok("processes that share a GPU run at the same time".into())
    } else {
        Err("processes that share a GPU take turns on it; start the job with --mps".into())
    }
}

fn single_copy(config: &Config, transfers: &Transfers) -> Outcome {
    let cause = match transfers.single_copy {
        Some(true) => return Ok("large host messages go straight from one process to another".into()),
        _ if !config.single_copy => "STREAMWIRE_SINGLE_COPY is off",
        _ if config.link == Link::Ucx => "STREAMWIRE_LINK is ucx",
        None => "the settings stage every host message",
        Some(false) => {
            "the kernel forbids process_vm_readv: use Comm::alloc memory, or allow it with \
             kernel.yama.ptrace_scope at most 1 and, in a container, --cap-add SYS_PTRACE"
        }
    };
    Err(cause.into())
}

#[derive(Serialize)]
pub struct Gpu {
    ordinal: usize,
    name: String,
    uuid: String,
    capability: String,
    sms: u32,
    memory_bytes: usize,
    /// The ordinals of the GPUs whose memory it can map.
    peer_access: Vec<usize>,
}

impl From<&GpuInfo> for Gpu {
    fn from(gpu: &GpuInfo) -> Self {
        let GpuInfo { ordinal, name, uuid, capability: (major, minor), sms, memory, peers, .. } = gpu.clone();
        Self {
            ordinal,
            name,
            uuid,
            capability: format!("{major}.{minor}"),
            sms,
            memory_bytes: memory,
            peer_access: peers,
        }
    }
}

impl Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ordinal, name, uuid, capability, sms, memory_bytes, peer_access } = self;
        writeln!(
            f,
            "GPU {ordinal}: {name}, compute capability {capability}, {sms} SMs, {} MiB",
            memory_bytes >> 20
        )?;
        if peer_access.is_empty() {
            writeln!(f, "  {uuid}, peer access to no other GPU")
        } else {
            writeln!(f, "  {uuid}, peer access to GPUs {peer_access:?}")
        }
    }
}
