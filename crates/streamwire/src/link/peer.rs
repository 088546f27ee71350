//! A rank that this one has connected to.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};

use streamwire_proto::route::{Path, Reach, Reason};

use super::card::Process;
use super::frame::Frame;
use super::hub::Socket;
use super::network::Network;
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

    /// In words that follow "rank N".
    fn why(self) -> &'static str {
        if self == Self::Died { "has died, or exited without closing" } else { "has closed" }
    }

    /// The error of an operation that needed `rank`.
    pub fn loss(self, rank: u32) -> Error {
        Error::new(ErrorKind::PeerLost, format_args!("rank {rank} {}", self.why()))
    }
}

#[derive(Default)]
pub(crate) struct FateCell(AtomicU8, OnceLock<String>);

impl FateCell {
    pub fn get(&self) -> Fate {
        [Fate::Alive, Fate::Closing, Fate::Closed, Fate::Died][usize::from(self.0.load(Ordering::Acquire))]
    }

    /// Says why the rank is about to be gone, in words that follow "rank N".
    pub fn explain(&self, why: String) {
        self.1.get_or_init(|| why);
    }

    /// The explanation, or else what its fate says.
    pub fn why(&self) -> String {
        self.1.get().map_or(self.get().why(), String::as_str).into()
    }

    /// Like [`Fate::loss`], with the explanation if there is one.
    pub fn loss(&self, rank: u32) -> Error {
        Error::new(ErrorKind::PeerLost, format_args!("rank {rank} {}", self.why()))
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
    /// `None` over the network.
    pub memory: Option<Arc<Shared>>,
    pub way: Way,
}

/// What carries frames to a peer.
pub(crate) enum Way {
    /// It is the rank itself.
    None,
    Socket(Arc<Socket>),
    Network(Arc<Network>),
}

impl Peer {
    pub fn is_gone(&self) -> bool {
        self.fate.get().is_gone()
    }

    /// Its shared memory, for callers that came here by way of it.
    pub fn shared(&self) -> &Shared {
        self.memory.as_ref().expect("the link shares memory")
    }

    pub fn socket(&self) -> Option<&Socket> {
        if let Way::Socket(socket) = &self.way { Some(socket) } else { None }
    }

    /// Its network, for callers that know it to share no memory.
    pub fn network(&self) -> &Network {
        let Way::Network(network) = &self.way else { unreachable!("rank {} shares memory", self.rank) };
        network
    }

    /// The path of every message over the network.
    pub fn staged(&self) -> Path {
        Path::Staged(self.reach.shared.err().unwrap_or(Reason::OtherHost))
    }

    /// Sends a frame, without blocking. A peer that is gone misses it.
    pub fn tell(&self, frame: Frame) {
        self.send(frame, &[]);
    }

    /// Like [`Self::tell`], with bytes after the frame.
    pub fn send(&self, frame: Frame, payload: &[u8]) {
        match &self.way {
            Way::None => {}
            Way::Socket(socket) => socket.send(frame, payload),
            Way::Network(network) => network.send(self.rank, frame, payload),
        }
    }
}
