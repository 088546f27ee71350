//! Tells which way messages to a peer would go.

use std::fmt;

use streamwire_proto::route::{self, Local, Memory, Path, Policy, Reach, Reason};

use super::{Comm, deadline_after};
use crate::cuda::gpu::Waits;
use crate::error::Result;
use crate::group::Numbering;

/// The kinds of memory that paths depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary host memory.
    Host,
    /// Host memory from [`Comm::alloc`].
    SharedHost,
    /// Device memory from `cuMemAlloc` or [`Comm::alloc`], or VMM memory that can be shared by descriptor.
    Device,
    /// Pool, managed or other VMM memory. cudarc's slices are pool memory.
    DevicePool,
}

impl MemoryKind {
    fn local(self, len: u64) -> Local {
        let memory = match self {
            Self::Host => Memory::Pageable,
            Self::SharedHost => Memory::Shared,
            Self::Device | Self::DevicePool => Memory::Device,
        };
        Local {
            memory,
            len,
            lendable: if self == Self::DevicePool { Err(Reason::NotExportable) } else { Ok(()) },
        }
    }
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Host => "host",
            Self::SharedHost => "alloc host",
            Self::Device => "device",
            Self::DevicePool => "device pool",
        })
    }
}

/// The path of one kind of message, which depends on which end calls first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Route {
    pub send_first: Path,
    pub receive_first: Path,
}

/// How this rank reaches one peer. See [`Comm::path`].
#[derive(Clone, Copy, Debug)]
pub struct Paths {
    policy: Policy,
    reach: Reach,
    same_process: bool,
    /// For a rank with a GPU: whether it has kernels, and what waits.
    engine: Option<(bool, Waits)>,
}

impl Comm {
    /// How messages to `peer` would go, within the limits. [`Status::path`](crate::Status::path) tells how one went.
    pub fn path(&self, peer: usize) -> Result<Paths> {
        let endpoint = self.endpoint();
        let rank = self.job_rank("path", peer)?;
        let peer =
            endpoint.require(rank, deadline_after(self.timeout)).map_err(|error| self.group.error(error))?;
        let engine = endpoint.gpu.as_ref().map(|gpu| (gpu.has_kernels(), gpu.waits));
        Ok(Paths { policy: endpoint.policy, reach: peer.reach, same_process: peer.same_process, engine })
    }
}

impl Paths {
    /// The link between the two ranks, in words.
    pub fn link(&self) -> &'static str {
        match (self.reach.shared, self.same_process) {
            (Err(_), _) => "UCX",
            (Ok(()), true) => "same process",
            (Ok(()), false) => "shared memory",
        }
    }

    /// What runs this rank's GPU steps, in words, if it has a GPU.
    pub fn engine(&self) -> Option<&'static str> {
        self.engine.map(|engine| match engine {
            (true, Waits::InKernels) => "kernels",
            (true, Waits::InTheStream) => "kernels, after waits by stream memory operations",
            (true, Waits::OnTheHost) => "kernels, after waits on the host",
            (false, Waits::OnTheHost) => "copy engines, after waits on the host",
            (false, _) => "copy engines and stream memory operations",
        })
    }

    /// The path of a message of `nbytes` that a thread sends to a receive of the same length. On a stream, what
    /// would be inline is staged.
    pub fn route(&self, from: MemoryKind, to: MemoryKind, nbytes: usize) -> Route {
        let Self { policy, reach, same_process, .. } = *self;
        let [sender, receiver] =
            [from, to].map(|kind| policy.preferred(kind.local(nbytes as u64), same_process));
        if sender.memory != Memory::Device && policy.inlines(reach, sender.len) {
            return Route { send_first: Path::Inline, receive_first: Path::Inline };
        }
        let fetched = |posted| {
            let offer = policy.offer(reach, sender, posted);
            route::through(offer.path, receiver.memory, offer.memory)
        };
        let pushed = receiver.memory == Memory::Device && reach.shared.is_ok();
        let receive_first =
            if pushed { policy.target(sender, policy.landings(reach, receiver)).1 } else { fetched(true) };
        Route { send_first: fetched(false), receive_first }
    }
}
