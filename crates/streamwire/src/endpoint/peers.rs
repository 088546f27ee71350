//! Connecting to peers, and hearing from their sockets.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use streamwire_proto::bell::Urgency;
use streamwire_proto::route::{Reach, Reason};

use super::Endpoint;
use super::block::Cue;
use super::vigil::Subject;
use crate::cuda::mappings::{Mapped, Notice};
use crate::error::{Error, ErrorKind, Result};
use crate::group::Group;
use crate::interrupt;
use crate::link::frame::Frame;
use crate::link::hub::{Listener, Socket};
use crate::link::peer::{Fate, FateCell, Peer, Way};
use crate::link::shared::Shared;
use crate::link::single_copy;

/// What may be read of a rank without the lock.
#[derive(Default)]
pub(super) struct Rank {
    peer: OnceLock<Arc<Peer>>,
    pub fate: Arc<FateCell>,
    dialled: AtomicBool,
    /// Held from answering its hello until it is attached, in which time it may send and be gone.
    greeting: Mutex<()>,
    mirrors: OnceLock<Mapped>,
}

impl Endpoint {
    /// The peer, if it is connected.
    pub(super) fn peer(&self, rank: u32) -> Option<&Arc<Peer>> {
        self.ranks.get(rank as usize)?.peer.get()
    }

    /// Where a peer's mirrors are, once this rank has mapped them.
    pub(super) fn mirrors_of(&self, rank: u32) -> &OnceLock<Mapped> {
        &self.ranks[rank as usize].mirrors
    }

    /// The peer, connected now if need be. `None` means that it went before that.
    pub fn connect(&self, rank: u32, deadline: Option<Instant>) -> Result<Option<&Arc<Peer>>> {
        let known = &self.ranks[rank as usize];
        if known.peer.get().is_none() {
            self.dial(rank)?;
            let about = || Subject::errand("connect", Some(rank));
            self.block_for(about, Cue::Anything, deadline, |state| {
                if known.peer.get().is_some() || state.channel(rank).fate.is_gone() {
                    return Some(Ok(()));
                }

                let silent = || {
                    Error::new(
                        ErrorKind::Timeout,
                        format_args!("rank {rank} did not accept a connection in time"),
                    )
                };
                state.refusal.clone().or(interrupt::is_late(deadline).then(silent)).map(Err)
            })?;
        }
        Ok(known.peer.get())
    }

    /// The ranks in the job of the members of `group`.
    pub(super) fn members(&self, group: &Option<Arc<Group>>) -> impl Iterator<Item = u32> + Clone {
        let size = group.as_ref().map_or(self.size(), |group| group.members.len());
        (0..size).map(|rank| group.as_ref().map_or(rank as u32, |group| group.members[rank]))
    }

    /// What the possible senders of a receive can do with this rank's memory. It connects to them, so that their end
    /// is noticed, but waits only for those on this host.
    pub fn reach_of(
        &self,
        group: &Option<Arc<Group>>,
        source: Option<u32>,
        deadline: Option<Instant>,
    ) -> Result<Reach> {
        let of = |rank| {
            // UCX's CUDA transports cannot connect while a stream is parked.
            let may_go_ahead = self.peer(rank).is_none() && !self.config.gpudirect;
            if let Some(why) = may_go_ahead.then(|| self.apart_from(rank)).flatten() {
                return self.dial(rank).map(|()| Reach::none(why));
            }
            Ok(self.connect(rank, deadline)?.map_or(Reach::FULL, |peer| peer.reach))
        };
        let known = group.as_ref().map_or(&self.reach_of_all, |group| &group.reach);
        match (source, known.get()) {
            (Some(rank), _) => of(rank),
            (None, Some(&reach)) => Ok(reach),
            (None, None) => {
                let mut all = self.members(group);
                all.clone().filter(|&rank| self.peer(rank).is_none()).try_for_each(|rank| self.dial(rank))?;
                let reach = all.try_fold(Reach::FULL, |reach, rank| of(rank).map(|one| reach.and(one)))?;
                Ok(*known.get_or_init(|| reach))
            }
        }
    }

    pub(super) fn dial(&self, rank: u32) -> Result<()> {
        let refusal = self.state.lock().refusal.clone();
        refusal.map_or_else(|| self.dial_regardless(rank), Err)
    }

    /// Begins to connect, even if this rank is closing.
    pub(super) fn dial_regardless(&self, rank: u32) -> Result<()> {
        let known = &self.ranks[rank as usize];
        if known.dialled.swap(true, Ordering::AcqRel) {
            return Ok(());
        }
        if let Some(network) = self.network.as_ref().filter(|_| self.apart_from(rank).is_some()) {
            network.send(rank, Frame::Beat {}, &[]);
            return Ok(());
        }
        let answered =
            self.hub.dial(rank, &self.cards[rank as usize].name, self.hello(rank), self.shared.file.fd());
        known.dialled.store(answered.is_ok(), Ordering::Release);
        let _greeted = known.greeting.lock();
        if !answered? && known.peer.get().is_none() {
            self.disconnected(rank);
        }
        Ok(())
    }

    pub(super) fn apart_from(&self, rank: u32) -> Option<Reason> {
        self.cards[self.rank as usize].apart_from(&self.cards[rank as usize])
    }

    pub(super) fn fate_of(&self, rank: u32) -> &FateCell {
        &self.ranks[rank as usize].fate
    }

    /// Like [`Self::connect`], for callers that cannot do without the peer.
    pub fn require(&self, rank: u32, deadline: Option<Instant>) -> Result<&Arc<Peer>> {
        self.connect(rank, deadline)?.ok_or_else(|| self.fate_of(rank).loss(rank))
    }

    fn can_read(&self, rank: u32) -> bool {
        self.config.single_copy && single_copy::probe(self.cards[rank as usize].process)
    }

    fn hello(&self, rank: u32) -> Frame {
        Frame::Hello { rank: self.rank.into(), can_read: self.can_read(rank).into() }
    }

    pub(super) fn connect_to_self(&self) {
        self.attach(self.rank, true, Some(Arc::clone(&self.shared)), Way::None);
    }

    pub(super) fn attach_remote(&self, rank: u32) {
        self.network
            .iter()
            .for_each(|network| self.attach(rank, false, None, Way::Network(Arc::clone(network))));
    }

    fn attach(&self, rank: u32, single_copy: bool, memory: Option<Arc<Shared>>, way: Way) {
        let (ours, theirs) = (&self.cards[self.rank as usize], &self.cards[rank as usize]);
        let known = &self.ranks[rank as usize];
        let peer = Arc::new(Peer {
            rank,
            process: theirs.process,
            same_process: ours.process == theirs.process,
            reach: ours.reach(theirs, single_copy),
            shares_mirrors: memory.is_some() && ours.shares_mirrors_with(theirs),
            sends_by_cpu: AtomicBool::new(false),
            fate: Arc::clone(&known.fate),
            memory,
            way,
        });
        let mut state = self.state.lock();
        if state.closing {
            peer.tell(Frame::Closing {});
        }
        if peer.memory.is_some() { &mut state.connected } else { &mut state.remote }.push(Arc::clone(&peer));
        state.tell_untold(self, &peer);
        known.peer.get_or_init(|| peer);
        self.shared.control().ring(None);
    }

    pub(super) fn seal_fate(&self, rank: u32, fate: Fate) {
        self.fate_of(rank).advance(fate);
        let mut state = self.state.lock();
        let channel = state.channel(rank);
        channel.fate = channel.fate.max(fate);
        state.chores = true;
        self.shared.control().ring(Some(Urgency::Urgent));
        self.stir_pairs();
        self.stir_regions();
    }

    fn notify_gpu(&self, notice: Notice) {
        self.gpu.as_ref().inspect(|gpu| gpu.mappings.notify(notice));
    }
}

impl Listener for Endpoint {
    fn connected(
        &self,
        rank: u32,
        can_read: bool,
        memory: Option<OwnedFd>,
        socket: &Arc<Socket>,
    ) -> Result<()> {
        // The answer has to be the first frame, so it goes before other threads learn of the peer.
        let answer =
            || socket.dialled.is_none().then(|| socket.greet(self.hello(rank), self.shared.file.fd()));
        if self.peer(rank).is_some() {
            answer();
            return Ok(());
        }
        let _greeting = self.ranks[rank as usize].greeting.lock();
        let memory = memory.ok_or_else(|| {
            Error::new(ErrorKind::System, "its shared memory did not come: too many files are open")
        })?;
        let memory = Some(Shared::attach(memory, self.size())?);
        answer();
        self.attach(rank, can_read && self.can_read(rank), memory, Way::Socket(Arc::clone(socket)));
        Ok(())
    }

    fn received(&self, rank: u32, frame: Frame, payload: &[u8], fd: Option<OwnedFd>) {
        let Some(peer) = self.peer(rank) else { return };
        match frame {
            Frame::Closing {} => self.seal_fate(rank, Fate::Closing),
            Frame::Unmap { id } => self.notify_gpu(Notice::Unmap(Arc::clone(peer), id)),
            Frame::Unmapped { id } => self.notify_gpu(Notice::Unmapped(rank, id)),
            Frame::WantChunks { id, request } => {
                _ = self.gpu.as_ref().inspect(|gpu| gpu.mappings.handover.send(peer, id, request))
            }
            Frame::Chunk { request, len } => {
                _ = self.gpu.as_ref().map(|gpu| gpu.mappings.handover.receive(request, len, fd))
            }
            Frame::Released { start } => {
                _ = peer.memory.as_ref().inspect(|memory| memory.forget_segment(start))
            }
            Frame::Note {} => self.receive_note(rank, payload),
            Frame::RegionNote { .. } | Frame::Access { .. } | Frame::Answer { .. } => {
                self.receive_for_regions(rank, frame, payload)
            }
            Frame::Survey { .. } | Frame::Account { .. } => self.surveys.receive(rank, frame, payload),
            _ => {}
        }
    }

    fn disconnected(&self, rank: u32) {
        let closed = match self.peer(rank) {
            Some(peer) => peer.fate.get() == Fate::Closing,
            None => !self.hub.was_abandoned(&self.cards[rank as usize].name),
        };
        self.shared.control().board.break_lock(rank);
        self.notify_gpu(Notice::Gone(rank));
        self.seal_fate(rank, if closed { Fate::Closed } else { Fate::Died });
    }
}
