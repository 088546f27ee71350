//! One rank's share of a job: its operations, and everything that moves them along.
//!
//! A call goes through [`entry`] (checks), [`send`] or [`recv`] (matching) and [`submit`] (GPU steps). From then on
//! its operations advance in passes of [`progress`], which any waiting thread makes, or else the progress thread.
//!
//! All of that state is behind one lock, which is never held across a CUDA call, a long copy or a wait. Persistent
//! requests, and messages in graphs, are [`pair`]s, which come to that lock only to fail. So does one-sided
//! [`access`].

pub(crate) mod access;
mod agenda;
mod bind;
mod block;
mod call;
mod cancel;
mod census;
mod close;
mod collectives;
mod counters;
mod cpu;
mod entry;
mod exit;
mod fail;
mod handle;
mod inbox;
mod lockout;
mod op;
pub(crate) mod pair;
mod peers;
mod pool;
mod progress;
mod quick;
mod reclaim;
mod recv;
mod remote;
mod reserve;
mod send;
mod shortcut;
mod stall;
mod state;
mod stock;
mod submit;
mod survey;
mod tracer;
mod trouble;
mod vigil;

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use rustix::thread::{CpuSet, sched_setaffinity};
use streamwire_proto::route::{Policy, Reach};

use self::access::Regions;
pub(crate) use self::call::{Call, Item, Ticket};
pub(crate) use self::exit::deliver_at_exit;
pub(crate) use self::handle::{Errand, Handle, wait_any};
use self::pair::Pairs;
use self::peers::Rank;
use self::reserve::Reserve;
use self::state::State;
use self::survey::Surveys;
use self::tracer::Tracing;
use self::vigil::Sleepers;
use crate::config::Config;
use crate::cuda::device::Device;
use crate::cuda::gpu::{Exported, Gpu};
use crate::cuda::graveyard;
use crate::error::{Attempt, Error, Result};
use crate::failure::Failure;
use crate::link::card::Card;
use crate::link::hub::Hub;
use crate::link::network::Network;
use crate::link::segment::Segment;
use crate::link::shared::Shared;
use crate::status::JobId;
use crate::trace::recorder::Recorder;

static ALL: Mutex<Vec<Weak<Endpoint>>> = Mutex::new(Vec::new());

/// Fails the operations that are queued behind a failure which no endpoint has caused.
pub(crate) fn fail_spoiled_everywhere(failure: &Arc<Failure>) {
    let all: Vec<_> = ALL.lock().iter().filter_map(Weak::upgrade).collect();
    all.iter().for_each(|endpoint| endpoint.fail_spoiled(failure));
}

pub(crate) struct Endpoint {
    pub rank: u32,
    pub config: Config,
    pub policy: Policy,
    pub cards: Vec<Card>,
    pub shared: Arc<Shared>,
    pub gpu: Option<Gpu>,
    /// Nonblocking calls that the program has yet to wait for.
    pub open_requests: AtomicUsize,
    hub: Hub,
    /// Reaches the ranks that share no memory with this one, if there are any.
    network: Option<Arc<Network>>,
    pairs: Pairs,
    regions: Regions,
    host_reserve: Arc<Reserve<Segment>>,
    device_reserve: Arc<Reserve<Exported>>,
    ranks: Vec<Rank>,
    /// What every rank can do with this one's memory.
    reach_of_all: OnceLock<Reach>,
    state: Mutex<State>,
    sleepers: Sleepers,
    surveys: Surveys,
    tracer: Tracing,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Endpoint {
    pub fn new(
        job: JobId,
        rank: usize,
        config: Config,
        cards: Vec<Card>,
        hub: Hub,
        network: Option<Arc<Network>>,
        device: Option<&'static Device>,
    ) -> Result<Arc<Self>> {
        let shared = Shared::create(cards.len())?;
        let gpu =
            device.map(|device| Gpu::new(device, &config, &cards[rank], &cards, &shared)).transpose()?;
        let (host_reserve, device_reserve): (Arc<_>, Arc<_>) = Default::default();
        let mirrors = gpu.as_ref().and_then(|gpu| gpu.mirrors.clone());
        hub.door
            .lasting
            .get_or_init(|| Box::new((mirrors, Arc::clone(&host_reserve), Arc::clone(&device_reserve))));
        crate::idle::expect_ranks(cards[rank].ranks_on_own_cpus(&cards));
        let ranks: Vec<_> = cards.iter().map(|_| Rank::default()).collect();
        let recorder = config.is_traced().then(|| Recorder::new(&config, job, rank, &cards)).transpose()?;
        let tracer = Tracing::new(rank as u32, recorder);
        let endpoint = Arc::new(Self {
            rank: rank as u32,
            policy: config.policy(),
            state: Mutex::new(State::new(ranks.iter().map(|rank| Arc::clone(&rank.fate)), tracer.clone())),
            sleepers: Sleepers::default(),
            surveys: Surveys::new(job, rank as u32)?,
            tracer,
            ranks,
            open_requests: AtomicUsize::new(0),
            reach_of_all: OnceLock::new(),
            threads: Mutex::default(),
            config,
            cards,
            shared,
            gpu,
            hub,
            network,
            pairs: Pairs::default(),
            regions: Regions::default(),
            host_reserve,
            device_reserve,
        });
        endpoint.connect_to_self();
        if let Err(error) = endpoint.start_threads() {
            endpoint.stop_threads(false, None);
            return Err(error);
        }
        crate::exit::install();
        let mut all = ALL.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&endpoint));
        Ok(endpoint)
    }

    fn start_threads(self: &Arc<Self>) -> Result<()> {
        let cpu = self.progress_cpu();
        self.spawn("sw-progress", cpu, Self::serve)?;
        self.spawn("sw-pairs", cpu, Self::serve_pairs)?;
        self.spawn("sw-sockets", None, |endpoint| endpoint.hub.serve(endpoint.size(), endpoint))?;
        self.spawn("sw-status", None, Self::serve_surveys)?;
        self.network.iter().try_for_each(|_| self.spawn("sw-network", cpu, Self::serve_network))?;
        self.tracer.get().iter().try_for_each(|_| self.spawn("sw-trace", None, Self::serve_tracer))
    }

    fn progress_cpu(&self) -> Option<usize> {
        let (cpus, rank) = (&self.config.progress_cpus, self.rank as usize);
        let before =
            self.cards[..rank].iter().filter(|card| card.site.room == self.cards[rank].site.room).count();
        before.checked_rem(cpus.len()).map(|index| cpus[index])
    }

    fn spawn(self: &Arc<Self>, name: &str, cpu: Option<usize>, body: fn(&Self)) -> Result<()> {
        let (endpoint, (report, pinned)) = (Arc::clone(self), mpsc::channel());
        let run = move || {
            let pin = |cpu| {
                let mut cpus = CpuSet::new();
                cpus.set(cpu);
                sched_setaffinity(None, &cpus)
            };
            // The caller is waiting for it.
            let _ = report.send(cpu.map_or(Ok(()), pin));
            body(&endpoint);
        };
        self.threads.lock().push(thread::Builder::new().name(name.into()).spawn(run).to("start a thread")?);
        let refused = |cpu| {
            Error::invalid(format_args!("progress_cpus names CPU {cpu}, which this process may not use"))
        };
        cpu.filter(|_| !matches!(pinned.recv(), Ok(Ok(())))).map_or(Ok(()), |cpu| Err(refused(cpu)))
    }

    pub fn size(&self) -> usize {
        self.cards.len()
    }

    /// Does the CUDA housekeeping that only the user's own calls may do.
    pub fn tidy(&self) {
        if let Some(gpu) = &self.gpu {
            gpu.mappings.tidy();
        }
        graveyard::reap();
    }
}
