//! A UCX context: its settings, its transports, and the device memory that is registered with it.

use std::env;
use std::ffi::{CStr, CString};
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use streamwire_sys::ucx as sys;

use super::library::{OLDEST, Ucx};
use crate::config::Config;
use crate::error::{Error, Result};

const LOCAL: [&str; 5] = ["sysv", "posix", "cma", "knem", "xpmem"];
const GPU: [&str; 6] = ["cuda_copy", "cuda_ipc", "gdr_copy", "rocm_copy", "rocm_ipc", "ze_copy"];

/// The transport and device of an entry of [`UcxInfo::transports`], if it can reach another host.
pub(crate) fn network_device(entry: &str) -> Option<(&str, &str)> {
    entry.split_once('/').filter(|(name, _)| *name != "self" && !LOCAL.contains(name) && !GPU.contains(name))
}

pub(crate) fn has_rdma(transports: &[String]) -> bool {
    transports.iter().filter_map(|entry| network_device(entry)).any(|(name, _)| name != "tcp")
}

/// The UCX that ranks load.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UcxInfo {
    /// Its `libucp`.
    pub library: PathBuf,
    /// Such as `1.18.0`.
    pub version: String,
    /// Each transport with its device, such as `tcp/eth0`, `rc_mlx5/mlx5_0:1`, `cuda_copy/cuda` or `gdr_copy/cuda`.
    pub transports: Vec<String>,
}

/// Loads UCX as ranks with these settings would, and tells what it finds on this host.
pub fn ucx(config: &Config) -> Result<UcxInfo> {
    let ucx = Ucx::load(config.ucx_library.as_deref())?;
    let transports = Context::with(ucx, &[], 1)?.transports();
    Ok(UcxInfo {
        library: ucx.path.clone(),
        version: ucx.version.map(|part| part.to_string()).join("."),
        transports,
    })
}

/// What a job wants of a context. A `UCX_` variable overrides each, but for a chosen interface.
pub(crate) struct Wishes {
    pub ranks: usize,
    pub loopback_only: bool,
    pub device_memory: bool,
    /// The longest message that TCP should take in one piece.
    pub segment: usize,
}

pub(crate) struct Context {
    pub(super) ucx: &'static Ucx,
    pub(super) handle: sys::ucp_context_h,
}

// SAFETY: the context is made for several threads, and UCX locks it.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn new(config: &Config, wishes: &Wishes) -> Result<Arc<Self>> {
        let ucx = Ucx::load(config.ucx_library.as_deref())?;
        let present = Self::with(ucx, &[], 1)?.transports();
        // Shared memory would not tell of a peer's death. UCX warns of a name that it does not have.
        let is_unwanted = |name: &&str| LOCAL.contains(name) || !wishes.device_memory && GPU.contains(name);
        let unwanted: Vec<_> =
            present.iter().filter_map(|name| name.split('/').next()).filter(is_unwanted).collect();
        let devices = config.interface.as_deref().or(wishes.loopback_only.then_some("lo"));
        if ucx.version[..2] == [1, 20] && devices == Some("lo") && env::var_os("UCX_NET_DEVICES").is_none() {
            return Err(Error::invalid(
                "UCX 1.20 cannot connect over loopback: use another release, or set STREAMWIRE_INTERFACE",
            ));
        }
        let is_chosen = |entry: &&String| {
            devices.is_none_or(|all| all.split(',').any(|one| entry.ends_with(&format!("/{one}"))))
        };
        let tcp_only = !has_rdma(&present.iter().filter(is_chosen).cloned().collect::<Vec<_>>());
        let transports = if unwanted.is_empty() { "all".into() } else { format!("^{}", unwanted.join(",")) };
        let nearest = crate::launch::seating::nearest_devices(&present);
        let segment = wishes.segment.to_string();
        let defaults = [
            ("TLS", &*transports),
            ("NET_DEVICES", if wishes.loopback_only { "lo" } else { nearest.as_deref().unwrap_or("all") }),
            ("TCP_RX_SEG_SIZE", &segment),
            ("TCP_TX_SEG_SIZE", &segment),
            // TCP sends straight from the caller's memory in any case. A connection that is closed in the middle of its
            // "zero copy" makes UCX use freed memory once the peer closes too.
            ("ZCOPY_THRESH", if tcp_only { "inf" } else { "auto" }),
            // Each send names its protocol, but this also limits those that complete at once.
            ("RNDV_THRESH", &segment),
            // A connect that blocks would hold up all other peers.
            ("TCP_CONN_NB", "y"),
            // A put could land after its connection is closed, and so in a buffer that has been given back.
            ("TCP_PUT_ENABLE", "n"),
        ];
        let mut settings: Vec<_> =
            defaults.into_iter().filter(|(name, _)| env::var_os(format!("UCX_{name}")).is_none()).collect();
        if let Some(chosen) = &config.interface {
            check_interface(chosen, &present)?;
            settings.push(("NET_DEVICES", chosen));
        }
        Self::with(ucx, &settings, wishes.ranks).map(Arc::new)
    }

    fn with(ucx: &'static Ucx, settings: &[(&str, &str)], ranks: usize) -> Result<Self> {
        let params = sys::ucp_params_t {
            field_mask: (sys::UCP_PARAM_FIELD_FEATURES
                | sys::UCP_PARAM_FIELD_MT_WORKERS_SHARED
                | sys::UCP_PARAM_FIELD_ESTIMATED_NUM_EPS)
                .into(),
            features: (sys::UCP_FEATURE_AM | sys::UCP_FEATURE_WAKEUP).into(),
            mt_workers_shared: 1,
            estimated_num_eps: ranks,
            ..Default::default()
        };
        let (api, mut config, mut handle) = (&ucx.api, null_mut(), null_mut());
        // SAFETY: the pointer is to a local.
        ucx.check(unsafe { api.ucp_config_read(null(), null(), &mut config) }, "read its settings")?;
        let set = |&(name, value): &(&str, &str)| {
            // Older releases know a transport's settings only without its prefix.
            let name = name.strip_prefix("TCP_").filter(|_| ucx.version < [1, 17, 0]).unwrap_or(name);
            let text = |text: &str| CString::new(text).map_err(Error::invalid);
            // SAFETY: the configuration is live, and the others are C strings.
            let status =
                unsafe { api.ucp_config_modify(config, text(name)?.as_ptr(), text(value)?.as_ptr()) };
            ucx.check(status, &format!("set {name} to {value}"))
        };
        let started = settings.iter().try_for_each(set).and_then(|()| {
            // SAFETY: as above, and the pointers are to locals.
            let status = unsafe { api.ucp_init_version(OLDEST[0], OLDEST[1], &params, config, &mut handle) };
            ucx.check(status, "start with its UCX_TLS and UCX_NET_DEVICES")
        });
        // SAFETY: it is not used again.
        unsafe { api.ucp_config_release(config) };
        started.map(|()| Self { ucx, handle })
    }

    /// See [`UcxInfo::transports`]. UCX tells them only in print.
    pub fn transports(&self) -> Vec<String> {
        let (mut text, mut len) = (null_mut(), 0);
        // SAFETY: the stream writes to the locals until it is closed, and then leaves a C string to be freed.
        let printed = unsafe {
            let stream = libc::open_memstream(&mut text, &mut len);
            assert!(!stream.is_null(), "out of memory");
            self.ucx.api.ucp_context_print_info(self.handle, stream);
            libc::fclose(stream);
            let printed = CStr::from_ptr(text).to_string_lossy().into_owned();
            libc::free(text.cast());
            printed
        };
        let resources = printed.lines().filter(|line| line.contains(" resource "));
        resources.filter_map(|line| line.split_whitespace().last().map(str::to_owned)).collect()
    }

    /// Registers device memory. Its CUDA context must be current.
    ///
    /// # Safety
    /// The memory outlives the registration.
    pub unsafe fn register(self: &Arc<Self>, address: u64, len: usize) -> Result<Registration> {
        let params = sys::ucp_mem_map_params_t {
            field_mask: (sys::UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | sys::UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | sys::UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE)
                .into(),
            address: address as _,
            length: len,
            memory_type: sys::UCS_MEMORY_TYPE_CUDA,
            ..Default::default()
        };
        let mut handle = null_mut();
        // SAFETY: the caller vouches for the memory, and the pointers are to locals.
        let status = unsafe { self.ucx.api.ucp_mem_map(self.handle, &params, &mut handle) };
        self.ucx.check(status, "register GPU memory")?;
        Ok(Registration { context: Arc::clone(self), handle: handle as usize })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: its workers and registrations, which each hold it, are gone.
        unsafe { self.ucx.api.ucp_cleanup(self.handle) };
    }
}

/// UCX would only warn of a device that it does not have.
fn check_interface(chosen: &str, transports: &[String]) -> Result<()> {
    let mut known: Vec<_> = transports.iter().filter_map(|entry| Some(network_device(entry)?.1)).collect();
    known.dedup();
    chosen.split(',').find(|name| !known.contains(name)).map_or(Ok(()), |name| {
        let cause =
            format!("interface names {name:?}, but UCX finds only these on this host: {}", known.join(", "));
        Err(Error::invalid(cause))
    })
}

/// Device memory that the network card may reach.
pub(crate) struct Registration {
    context: Arc<Context>,
    pub(super) handle: usize,
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: it is of this context, and each transfer that uses it holds it.
        unsafe { self.context.ucx.api.ucp_mem_unmap(self.context.handle, self.handle as _) };
    }
}
