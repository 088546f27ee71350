//! Which way a message goes, and why.
//!
//! The end that calls first opens a window: its own buffer if it can, or else staging memory. The second end
//! copies between that window and its own buffer.

use std::fmt;

/// Where bytes live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// Ordinary host memory, which CUDA never sees.
    Pageable,
    /// The library's host memory, which peers and GPUs can map.
    Shared,
    /// GPU memory.
    Device,
}

/// Why a message is staged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// It is within `eager_limit`.
    Eager,
    /// `progress` is `strict`.
    Strict,
    /// The ranks are on different hosts.
    OtherHost,
    /// One process may not read the other's memory.
    NoSingleCopy,
    /// The ranks cannot map each other's GPU memory.
    NoPeerAccess,
    /// One end uses the `no-sm` engine.
    NoSm,
    /// The device memory has neither an IPC handle nor descriptors.
    NotExportable,
    /// `mapping_limit` is reached.
    MappingLimit,
    /// One end is in host memory and the other on a GPU.
    MixedMemory,
    /// A rank makes a blocking send to itself before the receive.
    ToSelf,
    /// A peer has yet to unmap freed memory at the same address.
    AddressReused,
    /// A persistent send set out before its receive had started.
    Unprepared,
    /// The ranks were still mapping each other's memory for a new persistent pair.
    NewPair,
    /// The kernels of one rank cannot wait for the other's.
    NoPolling,
    /// It is a channel's.
    Channel,
    /// The ranks are on one host, but cannot reach each other's sockets.
    Separated,
    /// `link` is `ucx`.
    ForcedUcx,
    /// The buffer is not contiguous, and the other end cannot follow its layout.
    Layout,
    /// It is shorter than the `direct_from` setting of its memory.
    Threshold,
}

impl Reason {
    const ALL: [(Self, &str); 19] = [
        (Self::Eager, "the message is within eager_limit"),
        (Self::Strict, "progress is strict"),
        (Self::OtherHost, "the ranks are on different hosts"),
        (Self::NoSingleCopy, "single_copy is off, or the kernel forbids reading another process's memory"),
        (Self::NoPeerAccess, "the ranks cannot map each other's GPU memory"),
        (Self::NoSm, "the no-sm engine goes through pinned host memory here"),
        (Self::NotExportable, "pool and managed memory cannot be shared; alloc gives memory that can"),
        (Self::MappingLimit, "mapping_limit is reached"),
        (Self::MixedMemory, "one end is in host memory and the other on a GPU"),
        (Self::ToSelf, "a blocking send to oneself came before its receive"),
        (Self::AddressReused, "a peer has yet to unmap freed memory at the same address"),
        (Self::Unprepared, "the receive had not started yet; prepare waits for that"),
        (Self::NewPair, "the ranks were still mapping each other's memory; prepare waits for that"),
        (
            Self::NoPolling,
            "the ranks take turns on a GPU, lack hardware queues or have no atomics between GPUs",
        ),
        (Self::Channel, "a channel's sender does not wait for its receiver"),
        (
            Self::Separated,
            "the ranks share no memory: their launchers, users, network namespaces or temporary folders differ",
        ),
        (Self::ForcedUcx, "link is ucx"),
        (Self::Layout, "the buffer is not contiguous, and the other end cannot follow its layout"),
        (Self::Threshold, "the message is shorter than the direct_from setting of its memory"),
    ];
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::ALL[*self as usize].1)
    }
}

/// The way that a message takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Path {
    /// Nothing moves, because the peer is the null peer.
    Null,
    /// Inside its envelope.
    Inline,
    /// From buffer to buffer, in one copy.
    Direct,
    /// Through the library's memory.
    Staged(Reason),
    /// In a graph, by whichever way each replay finds.
    Replayed,
}

impl Path {
    /// The path as ranks tell it to each other.
    #[doc(hidden)]
    pub fn code(self) -> u8 {
        match self {
            Self::Null => 0,
            Self::Inline => 1,
            Self::Direct => 2,
            Self::Replayed => u8::MAX,
            Self::Staged(reason) => 3 + reason as u8,
        }
    }

    /// Undoes [`Self::code`].
    #[doc(hidden)]
    pub fn from_code(code: u8) -> Self {
        match code {
            0 => Self::Null,
            1 => Self::Inline,
            2 => Self::Direct,
            u8::MAX => Self::Replayed,
            _ => {
                Reason::ALL.get(usize::from(code - 3)).map_or(Self::Null, |&(reason, _)| Self::Staged(reason))
            }
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("none"),
            Self::Inline => f.write_str("inline"),
            Self::Direct => f.write_str("direct"),
            Self::Replayed => f.write_str("replayed"),
            Self::Staged(reason) => write!(f, "staged ({reason})"),
        }
    }
}

/// The settings that choose paths. All ranks of a job agree on the first two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    /// A send of at most this many bytes never waits for its receiver.
    pub eager_limit: u64,
    /// No send waits for its receiver, and no nonblocking call parks a stream.
    pub strict: bool,
    /// A host message of at most this many bytes travels in its envelope, if it fits and is within the eager limit.
    pub inline_limit: u64,
    /// For each kind of [`Memory`], the length from which going direct is faster than staging.
    pub direct_from: [u64; 3],
}

/// What a peer can do with this rank's memory. Each error says why it cannot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach {
    /// Map its shared host memory.
    pub shared: Result<(), Reason>,
    /// Read and write its pageable memory.
    pub pageable: Result<(), Reason>,
    /// Read its device memory.
    pub device_read: Result<(), Reason>,
    /// Write its device memory, by a kernel that can be called off.
    pub device_write: Result<(), Reason>,
}

impl Reach {
    /// Nothing is out of reach.
    pub const FULL: Self = Self::uniform(Ok(()));
    /// Everything is.
    pub const fn none(why: Reason) -> Self {
        Self::uniform(Err(why))
    }

    const fn uniform(all: Result<(), Reason>) -> Self {
        Self { shared: all, pageable: all, device_read: all, device_write: all }
    }

    /// What both of two peers can do.
    pub fn and(self, other: Self) -> Self {
        Self {
            shared: self.shared.and(other.shared),
            pageable: self.pageable.and(other.pageable),
            device_read: self.device_read.and(other.device_read),
            device_write: self.device_write.and(other.device_write),
        }
    }
}

/// The caller's own buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Local {
    /// Where it lives.
    pub memory: Memory,
    /// Its length in bytes.
    pub len: u64,
    /// Whether it may serve as a window.
    pub lendable: Result<(), Reason>,
}

/// The window of a send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// Where the window lives.
    pub memory: Memory,
    /// Direct if the window is the sender's own buffer.
    pub path: Path,
}

/// The windows of a receive into device memory that comes first.
///
/// It cannot know how its message will come. A short one must not wait for the receiver's stream, so there are
/// always landings, from which a last step delivers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Landings {
    /// The path of a message past the eager limit. If it is direct, the buffer itself is a window too.
    pub path: Path,
    /// The length of the landing in device memory.
    pub device: Option<u64>,
    /// The length of the landing in shared host memory.
    pub host: u64,
}

/// The window of a receive that a sender delivers to. Kernels know these values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// The receiver's own buffer.
    Buffer = 0,
    /// Its landing in device memory.
    DeviceLanding = 1,
    /// Its landing in host memory.
    HostLanding = 2,
}

impl Target {
    /// Where the window lives.
    pub fn memory(self) -> Memory {
        if self == Self::HostLanding { Memory::Shared } else { Memory::Device }
    }
}

impl Policy {
    /// A policy that sends inline and direct wherever it can.
    pub const fn new(eager_limit: u64, strict: bool) -> Self {
        Self { eager_limit, strict, inline_limit: u64::MAX, direct_from: [0; 3] }
    }

    /// The buffer as one that is not to be lent, if staging it is faster. Within a process, pageable memory is
    /// reached with no system call, as shared memory is.
    pub fn preferred(self, local: Local, same_process: bool) -> Local {
        let memory =
            if same_process && local.memory == Memory::Pageable { Memory::Shared } else { local.memory };
        let is_short = local.len < self.direct_from[memory as usize];
        Local {
            lendable: local.lendable.and(if is_short { Err(Reason::Threshold) } else { Ok(()) }),
            ..local
        }
    }

    /// Whether a host message that is ready when its call is made travels in its envelope.
    pub fn inlines(self, reach: Reach, len: u64) -> bool {
        reach.shared.is_ok()
            && len <= self.eager_limit.min(self.inline_limit).min(crate::ring::INLINE_LIMIT as u64)
    }

    /// Whether a buffer of this length could ever be a window, and so is worth exporting.
    pub fn may_lend(self, len: u64) -> bool {
        !self.strict && len > self.eager_limit
    }

    fn host_only(self, reach: Reach) -> Result<(), Reason> {
        reach.shared.and(if self.strict { Err(Reason::Strict) } else { Ok(()) })
    }

    fn long(self, len: u64) -> Result<(), Reason> {
        if len > self.eager_limit { Ok(()) } else { Err(Reason::Eager) }
    }

    /// The window of a send whose receiver fetches it. `posted` says that the receive came first, and so can
    /// fetch only with its CPU.
    pub fn offer(self, reach: Reach, local: Local, posted: bool) -> Offer {
        let window = match local.memory {
            Memory::Pageable => reach.pageable,
            Memory::Shared => Ok(()),
            Memory::Device if posted => Err(Reason::MixedMemory),
            Memory::Device => reach.device_read,
        };
        let on_device = local.memory == Memory::Device && self.host_only(reach).and(window).is_ok();
        match self.host_only(reach).and(self.long(local.len)).and(window).and(local.lendable) {
            Ok(()) => Offer { memory: local.memory, path: Path::Direct },
            Err(reason) => Offer {
                memory: if on_device { Memory::Device } else { Memory::Shared },
                path: Path::Staged(reason),
            },
        }
    }

    /// The windows of a receive into device memory. `reach` covers every rank that may send to it.
    pub fn landings(self, reach: Reach, local: Local) -> Landings {
        let short = local.len.min(self.eager_limit);
        if let Err(reason) = self.host_only(reach).and(reach.device_write) {
            return Landings { path: Path::Staged(reason), device: None, host: local.len };
        }
        match self.long(local.len).and(local.lendable) {
            Ok(()) => Landings { path: Path::Direct, device: Some(short), host: short },
            Err(reason) => Landings { path: Path::Staged(reason), device: Some(local.len), host: short },
        }
    }

    /// Where a sender delivers a message that fits its receive.
    pub fn target(self, local: Local, landings: Landings) -> (Target, Path) {
        let fits = |landing: u64| local.len <= landing;
        let target = match landings.device {
            None => Target::HostLanding,
            Some(_) if local.memory != Memory::Device && fits(landings.host) => Target::HostLanding,
            Some(device) if fits(device) => Target::DeviceLanding,
            Some(_) => Target::Buffer,
        };
        let path = match self.long(local.len) {
            Err(reason) if !self.strict => Path::Staged(reason),
            _ => through(landings.path, local.memory, target.memory()),
        };
        (target, path)
    }
}

/// Whether a copy between two memories needs a stop in shared memory, because no one processor reaches both.
pub fn needs_bounce(one: Memory, other: Memory) -> bool {
    matches!((one, other), (Memory::Pageable, Memory::Device) | (Memory::Device, Memory::Pageable))
}

/// The path of a message whose window was opened as `opened`, once the second end's memory is known.
pub fn through(opened: Path, own: Memory, window: Memory) -> Path {
    if opened == Path::Direct && needs_bounce(own, window) {
        Path::Staged(Reason::MixedMemory)
    } else {
        opened
    }
}
