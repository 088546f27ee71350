//! Messages over a link that shares no memory. The receiver rebuilds each in a private window.

use std::sync::Arc;

use parking_lot::RwLock;
use streamwire_proto::slot::Slot;

use super::frame::{Frame, PAYLOAD};
use super::hub::Socket;

/// A message that is arriving or has arrived. Its slot's `ready` says how much.
pub(crate) struct Inbound {
    pub slot: Slot,
    bytes: RwLock<Vec<u8>>,
}

impl Inbound {
    /// `None` if there is no memory for it.
    pub fn new(len: u64) -> Option<Arc<Self>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len as usize).ok()?;
        Some(Arc::new(Self { slot: Slot::default(), bytes: RwLock::new(bytes) }))
    }

    /// Appends the bytes of a [`Frame::Bytes`]. `false` means that they do not belong there.
    pub fn append(&self, offset: u64, payload: &[u8], ready: u64) -> bool {
        let mut bytes = self.bytes.write();
        let fits = offset == bytes.len() as u64 && payload.len() <= bytes.capacity() - bytes.len();
        if fits {
            // Through the spare capacity, because a receiver may be reading the bytes before it.
            bytes.spare_capacity_mut().iter_mut().zip(payload).for_each(|(to, &from)| _ = to.write(from));
            // SAFETY: those bytes were just written.
            unsafe { bytes.set_len(offset as usize + payload.len()) };
            if ready != 0 {
                self.slot.ready.raise(ready);
            }
        }
        fits
    }

    /// Where the message is. It never moves, and what `ready` covers never changes.
    pub fn address(&self) -> usize {
        self.bytes.read().as_ptr() as usize
    }
}

/// Sends the bytes at `offset` of message `number`, and has `ready` raised after them.
pub(crate) fn transmit(socket: &Socket, number: u64, offset: u64, bytes: &[u8], ready: u64) {
    let packets = bytes.len().div_ceil(PAYLOAD).max(1);
    for index in 0..packets {
        let (start, last) = (index * PAYLOAD, index + 1 == packets);
        let frame =
            Frame::Bytes { number, offset: offset + start as u64, ready: if last { ready } else { 0 } };
        socket.send(frame, &bytes[start..bytes.len().min(start + PAYLOAD)]);
    }
}
