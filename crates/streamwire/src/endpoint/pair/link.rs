//! Maps the device memory of a pair's other end, so that their kernels can deal with each other.
//!
//! A graph may be replayed for ever with no further call, so a thread of the library's does this. It queues no work,
//! and rounds go on by the relay for as long as the driver holds it up.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use streamwire_proto::route::{Path, Reason};

use super::end::{End, Far};
use super::note::{Note, Place, Targets};
use crate::cuda::rounds;
use crate::endpoint::Endpoint;

/// An end, and what it is to map of the other.
pub(super) enum Errand {
    /// The receiver goes first, so that it can stop its sender whenever that may write to it.
    Sender(Arc<End>, Place),
    Receiver(Arc<End>, Option<Targets>),
}

impl Errand {
    pub fn run(self, endpoint: &Endpoint) {
        let (Self::Sender(end, _) | Self::Receiver(end, _)) = &self;
        let (Some(far), Some(gpu)) = (end.far.get(), &endpoint.gpu) else { return };
        let map = |place: Place| {
            let (address, import) =
                gpu.device.bind().and_then(|()| gpu.mappings.import(&end.peer, place.window())).ok()?;
            far.imports.lock().extend(import);
            Some(address)
        };
        let linked = match self {
            Self::Sender(_, state) => {
                let targets =
                    map(state).and_then(|state| end.link([state, 0, 0, 0])).and_then(|()| end.targets(far));
                endpoint.tell(&end.peer, Note::Link(far.profile.id, targets));
                targets.is_some()
            }
            Self::Receiver(_, targets) => {
                let link = |targets: Targets| {
                    far.paths[1].store(targets.path, Ordering::Relaxed);
                    let (state, landings) = (map(targets.state)?, map(targets.landings)?);
                    end.link([
                        state,
                        targets.buffer.and_then(map).unwrap_or(0),
                        landings,
                        far.profile.cut().tally(0).1,
                    ])
                };
                targets.and_then(link).is_some()
            }
        };
        if !linked {
            far.paths[0].store(Path::Staged(Reason::NoPeerAccess).code(), Ordering::Relaxed);
        }
        far.settled.store(true, Ordering::Release);
        end.watch(endpoint);
        endpoint.shared.control().ring(None);
    }
}

impl End {
    /// Hands the addresses to its kernels, unless they may have given up without them.
    fn link(&self, words: [u64; 4]) -> Option<()> {
        let (orders, trouble) = (&self.desk().head.orders, self.trouble.lock());
        trouble.failed.is_none().then(|| {
            orders.link.iter().zip(words).for_each(|(word, value)| word.store(value, Ordering::Relaxed));
            orders.linked.raise();
        })
    }

    fn targets(&self, far: &Far) -> Option<Targets> {
        // A sender's kernels were chosen by its own buffer, perhaps before it knew of this one.
        let is_followed =
            self.bytes.shape.as_ref().is_none_or(|shape| !far.profile.is_contiguous && !shape.is_sparse());
        let buffer = if is_followed { &self.export } else { &Err(Reason::Layout) }.as_ref().map(|export| {
            export.lend(&self.peer);
            export.window(self.bytes.address as u64, self.cut.total()).into()
        });
        let path = Path::Staged(buffer.err().copied().unwrap_or(Reason::Unprepared)).code();
        far.paths[1].store(path, Ordering::Relaxed);
        let (state, landings) = (self.lend(0)?.into(), self.lend(rounds::state_len(self.cut.count))?.into());
        Some(Targets { state, landings, buffer: buffer.ok(), path })
    }
}
