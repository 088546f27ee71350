//! What the two ends of a pair tell each other. Each note names the pair by the sender's number for it.

use serde::{Deserialize, Serialize};
use streamwire_proto::partition::Cut;
use streamwire_proto::slot::Window;

use super::{Endpoint, Event};
use crate::link::frame::Frame;
use crate::link::peer::Peer;

/// What a request is matched by, beside its sender's rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Label {
    Tag {
        context: u32,
        tag: u32,
        partitioned: bool,
    },
    /// A captured message, which has been matched already, by its sender's number.
    Captured(u32),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Place([u64; 5]);

impl From<Window> for Place {
    fn from(window: Window) -> Self {
        Self(window.words())
    }
}

impl Place {
    pub fn window(self) -> Window {
        Window::from_words(self.0)
    }
}

/// What one end tells the other of itself.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Profile {
    pub id: u32,
    pub partitions: usize,
    pub size: u64,
    pub on_device: bool,
    pub desk: Place,
    /// A sender's host image, or a receiver's window.
    pub image: Place,
    /// The window is the receiver's own buffer.
    pub direct: bool,
    pub is_contiguous: bool,
    /// Its state in device memory, if its kernels could deal with the other end's.
    pub state: Option<Place>,
}

impl Profile {
    pub fn cut(&self) -> Cut {
        Cut { count: self.partitions, size: self.size }
    }
}

/// A receiver's device memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Targets {
    pub state: Place,
    pub landings: Place,
    pub buffer: Option<Place>,
    /// The code of the path through the landings.
    pub path: u8,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Note {
    // To the receiver.
    Offer(Label, Profile),
    Engaged(u32),
    /// It is freed without ever having started.
    Withdrawn(u32),
    SendFailed(u32, String),
    /// Nothing of the sender's will touch the receiver's memory again.
    SendFreed(u32),

    // To the sender.
    /// The length of the receive that is in line for it, if one is.
    Across(u32, Option<u64>),
    /// The pair is final. The last part is the code of the relay's path.
    Accept(u32, Profile, u8),
    /// The receiver has mapped the sender's state, or else cannot.
    Link(u32, Option<Targets>),
    /// Over the network.
    Stage(u32, u64),
    ReceiveFailed(u32, String),
    /// The two calls do not go together.
    Refused(u32, String),
    ReceiveFreed(u32),
}

impl Endpoint {
    pub(super) fn tell(&self, peer: &Peer, note: Note) {
        if peer.rank == self.rank {
            self.post(Event::Note(peer.rank, note));
        } else {
            peer.send(Frame::Note {}, &serde_json::to_vec(&note).expect("a note is plain data"));
        }
    }

    pub(in crate::endpoint) fn receive_note(&self, rank: u32, text: &[u8]) {
        serde_json::from_slice(text).into_iter().for_each(|note| self.post(Event::Note(rank, note)));
    }
}
