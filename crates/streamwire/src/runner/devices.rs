//! Which rank runs each device of a plan, and the streams that stand for this rank's.

use std::collections::HashMap;
use std::sync::Arc;

use cudarc::driver::{CudaStream, sys};

use crate::buffer::Memory;
use crate::comm::Comm;
use crate::cuda::device::gpus;
use crate::error::{Attempt, Error, Result};
use crate::stream::Stream;
use crate::stream::cpu::CpuStream;
use crate::topo::Kind;
use crate::topo::place::GraphPlan;

/// A stream of either kind.
#[derive(Clone)]
pub(super) enum Worker {
    Cpu(CpuStream),
    Cuda(Arc<CudaStream>),
}

impl Worker {
    /// A stream for work on `memory`.
    pub fn new(comm: &Comm, memory: Memory) -> Result<Self> {
        match comm.device().filter(|_| memory == Memory::Device) {
            Some(gpu) => Ok(Self::Cuda(gpu.new_stream()?)),
            None => CpuStream::new().map(Self::Cpu),
        }
    }

    pub fn stream(&self) -> Stream<'_> {
        match self {
            Self::Cpu(stream) => stream.into(),
            Self::Cuda(stream) => stream.into(),
        }
    }

    pub fn memory(&self) -> Memory {
        if matches!(self, Self::Cpu(_)) { Memory::Host } else { Memory::Device }
    }

    /// Fails if a kernel has crashed, after which the stream never gets any further.
    pub fn check(&self) -> Result<()> {
        let Self::Cuda(stream) = self else { return Ok(()) };
        stream.context().bind_to_thread()?;
        // SAFETY: the stream is alive.
        match unsafe { sys::cuStreamQuery(stream.cu_stream()) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(()),
            other => other.to("run a stage's kernels"),
        }
    }
}

/// Stands for a GPU's UUID in a message.
pub(super) type GpuName = [u8; 32];

fn name_of(uuid: &str) -> GpuName {
    blake3::hash(uuid.as_bytes()).into()
}

pub(super) fn own_gpu(comm: &Comm) -> GpuName {
    let gpu = comm.device().and_then(|context| gpus().ok()?.get(context.ordinal()));
    gpu.map_or_else(GpuName::default, |gpu| name_of(&gpu.uuid))
}

/// The rank of each device, by its id. `gpus` has each rank's GPU.
pub(super) fn owners<'a>(
    plan: &'a GraphPlan,
    assigned: &[(String, usize)],
    gpus: &[GpuName],
) -> Result<HashMap<&'a str, usize>> {
    let (mut owners, mut has_gpu) = (HashMap::new(), vec![false; gpus.len()]);
    for (id, rank) in assigned {
        let unknown = || Error::invalid(format_args!("the plan does not use the device {id:?}"));
        let device = plan.devices.iter().find(|device| device.id == *id).ok_or_else(unknown)?;
        crate::group::check_rank("assign", *rank, gpus.len())?;
        if device.kind == Kind::Gpu && std::mem::replace(&mut has_gpu[*rank], true) {
            return Err(Error::invalid(format_args!("rank {rank} is assigned two GPUs")));
        }
        owners.insert(&*device.id, *rank);
    }
    let wanted = || plan.devices.iter().filter(|device| device.kind == Kind::Gpu);
    for must_match in [true, false] {
        for gpu in wanted() {
            let name = gpu.uuid.as_deref().map(name_of);
            let fits = |&rank: &usize| !has_gpu[rank] && (!must_match || Some(gpus[rank]) == name);
            if let Some(rank) = (0..gpus.len()).find(fits).filter(|_| !owners.contains_key(&*gpu.id)) {
                has_gpu[rank] = true;
                owners.insert(&gpu.id, rank);
            }
        }
    }
    if wanted().any(|gpu| !owners.contains_key(&*gpu.id)) {
        let (count, ranks) = (wanted().count(), gpus.len());
        return Err(Error::invalid(format_args!(
            "the plan has {count} GPUs, which need a rank each, not {ranks}"
        )));
    }
    for cpu in plan.devices.iter().filter(|device| device.kind != Kind::Gpu) {
        let beside = wanted().find(|gpu| gpu.host == cpu.host).map_or(0, |gpu| owners[&*gpu.id]);
        owners.entry(&cpu.id).or_insert(beside);
    }
    Ok(owners)
}
