//! The ways in which ranks are launched and configured.

use std::time::Duration;

use streamwire::{Config, Device, Engine, Link, Progress, ZeroCopy};

#[derive(Clone, Copy, PartialEq)]
pub enum Launch {
    Threads,
    Processes,
    Mps,
}

/// What goes over UCX, and how.
#[derive(Clone, Copy, PartialEq)]
pub enum Network {
    None,
    All,
    ZeroCopy,
    GpuDirect,
    /// Rank 0 has a host to itself, and the others share theirs two by two.
    Mixed,
}

#[derive(Clone, Copy)]
pub struct Setup {
    pub name: &'static str,
    pub launch: Launch,
    /// `None` uses no GPU.
    pub engine: Option<Engine>,
    pub network: Network,
    pub progress: Progress,
    pub single_copy: bool,
    /// It differs from another setup only in how data moves, and so runs only the cases about that.
    pub data_path_only: bool,
}

const fn setup(name: &'static str, launch: Launch, engine: Option<Engine>) -> Setup {
    let (network, progress) = (Network::None, Progress::Fast);
    Setup { name, launch, engine, network, progress, single_copy: true, data_path_only: false }
}

const fn variant(name: &'static str, launch: Launch, engine: Option<Engine>) -> Setup {
    Setup { data_path_only: true, ..setup(name, launch, engine) }
}

pub static SETUPS: [Setup; 21] = [
    setup("cpu-threads", Launch::Threads, None),
    setup("cpu-processes", Launch::Processes, None),
    Setup { network: Network::All, ..setup("cpu-ucx", Launch::Processes, None) },
    Setup { network: Network::ZeroCopy, ..setup("cpu-ucx-zero-copy", Launch::Processes, None) },
    Setup { network: Network::Mixed, ..setup("cpu-ucx-mixed", Launch::Processes, None) },
    Setup { network: Network::All, ..setup("cpu-ucx-threads", Launch::Threads, None) },
    Setup { single_copy: false, ..variant("cpu-no-single-copy", Launch::Processes, None) },
    Setup { progress: Progress::Strict, ..variant("cpu-strict", Launch::Processes, None) },
    setup("gpu-kernels-threads", Launch::Threads, Some(Engine::Kernels)),
    setup("gpu-no-sm-threads", Launch::Threads, Some(Engine::NoSm)),
    setup("gpu-auto-processes", Launch::Processes, Some(Engine::Auto)),
    setup("gpu-no-sm-processes", Launch::Processes, Some(Engine::NoSm)),
    setup("gpu-kernels-mps", Launch::Mps, Some(Engine::Kernels)),
    setup("gpu-no-sm-mps", Launch::Mps, Some(Engine::NoSm)),
    Setup { network: Network::All, ..setup("gpu-ucx-kernels-mps", Launch::Mps, Some(Engine::Kernels)) },
    Setup { network: Network::All, ..setup("gpu-ucx-auto-processes", Launch::Processes, Some(Engine::Auto)) },
    Setup { network: Network::ZeroCopy, ..setup("gpu-ucx-no-sm-mps", Launch::Mps, Some(Engine::NoSm)) },
    Setup { network: Network::Mixed, ..setup("gpu-ucx-mixed-mps", Launch::Mps, Some(Engine::Kernels)) },
    Setup { network: Network::All, ..variant("gpu-ucx-threads", Launch::Threads, Some(Engine::Kernels)) },
    Setup {
        network: Network::GpuDirect,
        ..variant("gpu-ucx-gpudirect-mps", Launch::Mps, Some(Engine::Kernels))
    },
    Setup { progress: Progress::Strict, ..variant("gpu-strict", Launch::Threads, Some(Engine::Kernels)) },
];

impl Setup {
    pub fn config(&self, rank: usize) -> Config {
        let mut config = Config::default();
        config.ucx_library = Config::from_env().expect("the settings are valid").ucx_library;
        config.device = if self.gpu() { Device::Auto } else { Device::None };
        config.engine = self.engine.unwrap_or(Engine::Auto);
        (config.progress, config.single_copy) = (self.progress, self.single_copy);
        // So that the cases reach the direct path with short messages.
        (config.direct_from_host, config.direct_from_alloc) = (0, 0);
        match self.network {
            Network::None => {}
            Network::All => config.link = Link::Ucx,
            Network::ZeroCopy => (config.link, config.zero_copy) = (Link::Ucx, ZeroCopy::On),
            Network::GpuDirect => (config.link, config.gpudirect) = (Link::Ucx, true),
            Network::Mixed => config.host = Some(format!("host {}", rank.div_ceil(2))),
        }
        config.timeout = Some(Duration::from_secs(if self.gpu() { 5 } else { 10 }));
        config.init_timeout = Duration::from_secs(30);
        config
    }

    /// The value of `CUDA_DEVICE_MAX_CONNECTIONS`, where the driver's default is too few: threads share their
    /// queues, and under MPS a transfer would queue up behind a kernel that holds every SM.
    pub fn hardware_queues(&self) -> Option<u32> {
        let copies_aside = self.no_sm() || !self.is_local();
        self.threads().then_some(32).or((self.launch == Launch::Mps && copies_aside).then_some(16))
    }

    pub fn gpu(&self) -> bool {
        self.engine.is_some()
    }

    /// Whether all ranks share memory.
    pub fn is_local(&self) -> bool {
        self.network == Network::None
    }

    pub fn no_sm(&self) -> bool {
        self.engine == Some(Engine::NoSm)
    }

    pub fn threads(&self) -> bool {
        self.launch == Launch::Threads
    }

    /// Whether ranks take turns on the GPU, at up to milliseconds a message.
    pub fn takes_turns(&self) -> bool {
        self.gpu() && self.launch == Launch::Processes
    }

    /// Whether the kernels of a persistent pair on device memory deal with each other directly.
    pub fn links_kernels(&self) -> bool {
        self.engine == Some(Engine::Kernels) && self.is_local()
    }

    /// Whether a long message can go from buffer to buffer, so that its sender waits for its receiver.
    pub fn goes_direct(&self) -> bool {
        self.is_local() && self.progress == Progress::Fast
    }
}
