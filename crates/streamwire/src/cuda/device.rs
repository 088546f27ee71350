//! The machine's GPUs, and what the process keeps for each one that it uses.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{CudaContext, result};
use parking_lot::Mutex;

use super::capture::Relaxed;
use super::kernels::Kernels;
use super::memory::DeviceMemory;
use crate::error::{Attempt, Error, ErrorKind, Result};

/// The first driver that loads the committed PTX: CUDA 12.1.
const OLDEST_DRIVER: i32 = 12010;

/// A GPU that this process can see.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuInfo {
    /// Its number in this process.
    pub ordinal: usize,
    /// Its model.
    pub name: String,
    /// What identifies it to other processes, spelled as `nvidia-smi` does.
    pub uuid: String,
    /// Its compute capability.
    pub capability: (u32, u32),
    /// Its number of multiprocessors.
    pub sms: u32,
    /// Its memory in bytes.
    pub memory: usize,
    /// Whether this process shares it through MPS.
    pub mps: bool,
    /// The ordinals of the other GPUs whose memory it can map.
    pub peers: Vec<usize>,
}

/// The GPUs that this process can see. If there is none, the error says what is missing.
pub fn gpus() -> Result<&'static [GpuInfo]> {
    static FOUND: OnceLock<Result<Vec<GpuInfo>>> = OnceLock::new();
    FOUND.get_or_init(discover).as_deref().map_err(Error::clone)
}

fn discover() -> Result<Vec<GpuInfo>> {
    let missing = |cause: &str| Err(Error::new(ErrorKind::Cuda, cause));
    // SAFETY: this only tries to load the driver's library, whose initialisers are sound to run.
    if !unsafe { sys::is_culib_present() } {
        return missing("libcuda.so.1 was not found: install the NVIDIA driver to use a GPU");
    }
    if driver_version()? < OLDEST_DRIVER {
        return missing("the NVIDIA driver is too old: install one for CUDA 12.1 or later (version 530)");
    }
    result::init().to("start the CUDA driver")?;
    match result::device::get_count().to("count the GPUs")? {
        0 => missing("the CUDA driver sees no GPU"),
        count => (0..count).map(|device| describe(device, count).to("query a GPU")).collect(),
    }
}

/// The driver's library must be present.
pub(crate) fn driver_version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: the pointer is to a local.
    unsafe { sys::cuDriverGetVersion(&mut version) }.to("read the driver's version").map(|()| version)
}

fn attribute(device: sys::CUdevice, attribute: Attribute) -> u32 {
    // SAFETY: any ordinal may be asked about. An attribute that the driver does not know counts as zero.
    unsafe { result::device::get_attribute(device, attribute) }.unwrap_or(0) as u32
}

fn describe(device: sys::CUdevice, count: i32) -> Result<GpuInfo, cudarc::driver::DriverError> {
    let (mut uuid, mut peers) = (sys::CUuuid { bytes: [0; 16] }, Vec::new());
    // SAFETY: the pointer is to a local. This version tells MIG instances apart.
    unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, device) }.result()?;
    for other in (0..count).filter(|&other| other != device) {
        let mut can = 0;
        // SAFETY: both ordinals exist, and the pointer is to a local.
        unsafe { sys::cuDeviceCanAccessPeer(&mut can, device, other) }.result()?;
        peers.extend((can != 0).then_some(other as usize));
    }
    let hex = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(uuid.bytes)));
    Ok(GpuInfo {
        ordinal: device as usize,
        name: result::device::get_name(device)?,
        uuid: ["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"),
        capability: (
            attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
            attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
        ),
        sms: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
        // SAFETY: the ordinal exists.
        memory: unsafe { result::device::total_mem(device) }?,
        mps: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED) != 0,
        peers,
    })
}

/// Whether kernels on one GPU can use atomics on the other's memory.
pub(crate) fn has_atomics(from: usize, to: usize) -> bool {
    let (mut supported, which) =
        (0, sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED);
    // SAFETY: the pointer is to a local, which stays zero if the driver refuses.
    let _ = unsafe { sys::cuDeviceGetP2PAttribute(&mut supported, which, from as i32, to as i32) };
    supported != 0
}

/// A stream of the library's own.
#[derive(Clone, Copy)]
pub(crate) struct RawStream(pub sys::CUstream);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for RawStream {}
// SAFETY: as above.
unsafe impl Sync for RawStream {}

/// A GPU in use. It is kept for the life of the process, and with it the primary context: pinned pages and loaded
/// kernels outlive any one communicator.
pub(crate) struct Device {
    pub info: &'static GpuInfo,
    pub context: Arc<CudaContext>,
    pub kernels: Kernels,
    /// For copies that the calling thread waits for.
    pub utility: RawStream,
    /// The streams of closed communicators.
    pub spare_streams: Mutex<Vec<RawStream>>,
    /// See [`Self::unwatched`].
    unwatched: OnceLock<DeviceMemory>,
}

/// By ordinal.
static OPEN: [OnceLock<&Device>; 64] = [const { OnceLock::new() }; 64];

impl Device {
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        OPEN.get(ordinal).and_then(OnceLock::get).map_or_else(|| Self::load(ordinal), |&device| Ok(device))
    }

    fn load(ordinal: usize) -> Result<&'static Self> {
        static OPENING: Mutex<()> = Mutex::new(());
        let _opening = OPENING.lock();
        if let Some(device) = OPEN.get(ordinal).and_then(OnceLock::get) {
            return Ok(device);
        }
        let all = gpus()?;
        let info = all.get(ordinal).filter(|_| ordinal < OPEN.len()).ok_or_else(|| {
            Error::invalid(format_args!("device is {ordinal}, but the last GPU is number {}", all.len() - 1))
        })?;
        let needs = [
            Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS,
            Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
        ];
        if info.capability.0 < 7 || needs.iter().any(|&need| attribute(ordinal as i32, need) == 0) {
            let cause = format!(
                "GPU {ordinal} ({}) lacks compute capability 7.0, 64-bit stream memory operations or mapped host \
                 memory: set STREAMWIRE_DEVICE=none to run without it",
                info.name
            );
            return Err(Error::new(ErrorKind::Cuda, cause));
        }
        let context = CudaContext::new(ordinal).to(format_args!("open GPU {ordinal}"))?;
        let (kernels, utility) = (Kernels::load(info)?, new_stream()?);
        let (spare_streams, unwatched) = Default::default();
        let device = Box::leak(Box::new(Self { info, context, kernels, utility, spare_streams, unwatched }));
        Ok(OPEN[ordinal].get_or_init(|| device))
    }

    /// The open GPU whose context is the calling thread's.
    pub fn current() -> Option<&'static Self> {
        let context = result::ctx::get_current().ok()??;
        OPEN.iter().filter_map(OnceLock::get).copied().find(|device| device.context.cu_ctx() == context)
    }

    /// The address of a word that streams change after each wait by memory operations, once there are kernels that
    /// have to know of those.
    pub fn unwatched(&self) -> Option<u64> {
        self.unwatched.get().map(DeviceMemory::address)
    }

    /// Has streams keep that word from now on. It is zero once the utility stream has been synchronised.
    pub fn track_unwatched_waits(&'static self) -> Result<()> {
        if self.unwatched.get().is_none() {
            let word = DeviceMemory::new(self, size_of::<u64>())?;
            word.clear(self.utility.0)?;
            self.unwatched.get_or_init(|| word);
        }
        Ok(())
    }

    /// Makes the GPU's context the calling thread's.
    pub fn bind(&self) -> Result<()> {
        self.context.bind_to_thread().to("use the GPU")
    }

    /// The same for a while, for another library's CUDA calls, which must not spoil a capture either.
    pub fn enter(&self) -> Entered {
        // SAFETY: the context lives as long as the process.
        let pushed = unsafe { sys::cuCtxPushCurrent_v2(self.context.cu_ctx()) }.result().is_ok();
        Entered { pushed, _relaxed: Relaxed::new() }
    }

    /// Makes what a network card has written to the GPU's memory visible to its kernels. The context must be current.
    pub fn flush_remote_writes(&self) -> Result<()> {
        let options = attribute(
            self.info.ordinal as i32,
            Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS,
        );
        if options
            & sys::CUflushGPUDirectRDMAWritesOptions::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST as u32
            == 0
        {
            return Ok(());
        }
        let target =
            sys::CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
        let scope = sys::CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER;
        // SAFETY: it takes no memory.
        unsafe { sys::cuFlushGPUDirectRDMAWrites(target, scope) }.to("flush a network card's writes")
    }
}

/// See [`Device::enter`].
pub(crate) struct Entered {
    pushed: bool,
    _relaxed: Relaxed,
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this thread has pushed it, and the pointer is to a temporary.
        let _ = self.pushed.then(|| unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) });
    }
}

/// A stream in the current context. Its priority lets a transfer's blocks overtake a long kernel's.
pub(crate) fn new_stream() -> Result<RawStream> {
    let (mut stream, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
    // SAFETY: the pointer is to a local, and the driver clamps the priority to its highest.
    unsafe { sys::cuStreamCreateWithPriority(&mut stream, flags, -100) }.to("create a stream")?;
    Ok(RawStream(stream))
}

/// Whether anything in this process has loaded the driver.
pub(crate) fn is_loaded() -> bool {
    static LOADED: AtomicBool = AtomicBool::new(false);
    if !LOADED.load(Ordering::Relaxed) {
        // SAFETY: this loads nothing. The reference that it takes on a loaded driver is kept.
        let driver = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        LOADED.fetch_or(!driver.is_null(), Ordering::Relaxed);
    }
    LOADED.load(Ordering::Relaxed)
}
