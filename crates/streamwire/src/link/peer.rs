//! A rank that this one has connected to.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use streamwire_proto::route::Reach;

use super::card::Process;
use super::frame::Frame;
use super::hub::Socket;
use super::shared::Shared;
use crate::error::{Error, ErrorKind};

/// What has become of a rank. It only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fate {
    Alive,
    /// It makes no more calls, but is finishing those that it has made.
    Closing,
    Closed,
    Died,
}

impl Fate {
    pub fn is_gone(self) -> bool {
        self >= Self::Closed
    }

    /// The error of an operation that needed `rank`.
    pub fn loss(self, rank: u32) -> Error {
        let what = if self == Self::Died { "has died, or exited without closing" } else { "has closed" };
        Error::new(ErrorKind::PeerLost, format_args!("rank {rank} {what}"))
    }
}

#[derive(Default)]
pub(crate) struct FateCell(AtomicU8);

impl FateCell {
    pub fn get(&self) -> Fate {
        [Fate::Alive, Fate::Closing, Fate::Closed, Fate::Died][usize::from(self.0.load(Ordering::Acquire))]
    }

    pub fn advance(&self, fate: Fate) {
        self.0.fetch_max(fate as u8, Ordering::AcqRel);
    }
}

pub(crate) struct Peer {
    pub rank: u32,
    pub process: Process,
    pub same_process: bool,
    pub reach: Reach,
    /// Each rank's kernels may poll and raise the other's mirrors.
    pub shares_mirrors: bool,
    /// Its last message to a GPU came by way of a CPU, which raises no mirror. The next one probably will too.
    pub sends_by_cpu: AtomicBool,
    pub fate: Arc<FateCell>,
    /// `None` over a link that shares no memory.
    pub memory: Option<Arc<Shared>>,
    /// `None` for the rank itself.
    pub socket: Option<Arc<Socket>>,
}

impl Peer {
    pub fn is_gone(&self) -> bool {
        self.fate.get().is_gone()
    }

    /// Its shared memory, for callers that came here by way of it.
    pub fn shared(&self) -> &Shared {
        self.memory.as_ref().expect("the link shares memory")
    }

    /// Sends a frame, without blocking. A peer that is gone misses it.
    pub fn tell(&self, frame: Frame) {
        if let Some(socket) = &self.socket {
            socket.send(frame, &[]);
        }
    }
}
