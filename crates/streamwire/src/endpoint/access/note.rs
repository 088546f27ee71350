//! What a region and its attachments tell each other. A note is acted on by the thread that receives it, which for a
//! rank's own is the one that sends it: so none is sent with a lock held that its handler takes.

use serde::{Deserialize, Serialize};
use streamwire_proto::slot::Window;

use super::Permission;
use super::key::Secret;
use crate::endpoint::Endpoint;
use crate::error::{Error, ErrorKind};
use crate::link::frame::Frame;
use crate::link::peer::Peer;

/// Names an attachment, by its number at its own rank, and its region.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tie {
    pub region: u64,
    pub attachment: u64,
}

/// The words of a [`Window`].
type Place = [u64; 5];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Grant {
    pub len: u64,
    pub signals: usize,
    pub permission: Permission,
    pub on_device: bool,
    /// The memory and the tallies, or else the code of the path by which the owner serves them.
    pub mapped: Result<(Place, Place), u8>,
    /// The attachment's rank may still have freed memory mapped at the same address.
    pub is_shadowed: bool,
    /// The door and the attachment's mirrors, if its kernels may give signals.
    pub linked: Option<(Place, Place)>,
}

pub(super) fn windows((first, second): (Place, Place)) -> [Window; 2] {
    [first, second].map(Window::from_words)
}

/// What an attachment may still do to a region that has been revoked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Grip {
    Nothing,
    /// Whatever gets through the door.
    AtTheDoor,
    /// The calls that it has made.
    Finishing,
    /// Copies in a foreign graph, which cannot be called off.
    Unstoppable,
}

/// An error, as it travels.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Complaint(usize, String);

impl Complaint {
    const KINDS: [ErrorKind; 4] =
        [ErrorKind::Aborted, ErrorKind::Invalid, ErrorKind::Closed, ErrorKind::Timeout];

    pub fn of(error: &Error) -> Self {
        Self(Self::KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0), error.to_string())
    }

    fn error(&self) -> Error {
        Error::new(Self::KINDS[self.0 % Self::KINDS.len()], &self.1)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Note {
    // To the owner.
    /// With whether the rank has kernels.
    Attach(Secret, bool),
    /// It makes no more calls.
    Quiet(Grip),
    /// Signals that it was to give are lost.
    GaveUp(String),
    /// Nothing of it will touch the owner's memory again.
    Left,

    // To the attachment.
    Granted(Grant),
    Revoked,
    Failed(Complaint),
}

pub(super) fn revoked(owner: u32) -> Error {
    Error::new(ErrorKind::Closed, format_args!("rank {owner} has closed the region, which revokes its key"))
}

impl Endpoint {
    pub(super) fn confide(&self, peer: &Peer, tie: Tie, note: Note) {
        if peer.rank == self.rank {
            self.heed(peer.rank, tie, note);
        } else {
            let frame = Frame::RegionNote { region: tie.region, attachment: tie.attachment };
            peer.send(frame, &serde_json::to_vec(&note).expect("a note is plain data"));
        }
    }

    fn heed(&self, rank: u32, tie: Tie, note: Note) {
        let Some(peer) = self.peer(rank) else { return };
        let exposure = || self.regions.exposures.lock().get(&tie.region).cloned();
        let attachment = || self.attachment(rank, tie.attachment);
        match note {
            Note::Attach(secret, has_kernels) => match exposure() {
                Some(exposure) => exposure.seat(self, peer, tie, (secret, has_kernels)),
                None => self.confide(peer, tie, Note::Revoked),
            },
            Note::Quiet(_) | Note::GaveUp(_) | Note::Left => {
                exposure().inspect(|exposure| exposure.hear((rank, tie.attachment), note));
            }
            Note::Granted(grant) => _ = attachment().map(|one| one.grant.set(grant).is_ok()),
            Note::Revoked => _ = attachment().inspect(|one| one.refuse(revoked(rank))),
            Note::Failed(complaint) => {
                _ = attachment().inspect(|one| one.fail_unasked(self, complaint.error()))
            }
        }
        self.shared.control().ring(None);
        self.stir_regions();
    }

    /// Acts on a frame about a region.
    pub(in crate::endpoint) fn receive_for_regions(&self, rank: u32, frame: Frame, payload: &[u8]) {
        match frame {
            Frame::RegionNote { region, attachment } => {
                let note = serde_json::from_slice(payload);
                note.into_iter().for_each(|note| self.heed(rank, Tie { region, attachment }, note));
            }
            Frame::Answer { attachment, number } => {
                self.attachment(rank, attachment).inspect(|one| one.wire.lock().take_answer(number, payload));
                self.shared.control().ring_regions();
            }
            _ => self.serve_access(rank, frame, payload),
        }
    }

    /// Sends an access or an answer.
    pub(super) fn convey(&self, peer: &Peer, frame: Frame, payload: &[u8]) {
        if peer.rank == self.rank {
            self.receive_for_regions(peer.rank, frame, payload);
        } else {
            peer.send(frame, payload);
        }
    }
}
