//! Takes back operations that have not been matched.
//!
//! A receive leaves the board. A send's envelope cannot be recalled, so its slot is marked, and the receiver drops it.

use streamwire_proto::board::Locked;
use streamwire_proto::key::Pattern;
use streamwire_proto::ring::Body;
use streamwire_proto::slot::Slot;
use streamwire_proto::unexpected::Position;

use super::Endpoint;
use super::inbox::Message;
use super::op::{OpId, Role};
use super::state::State;
use crate::error::{Error, ErrorKind};
use crate::failure::Failure;

impl Message {
    /// Its sender's slot, if that is in shared memory.
    fn slot<'a>(&self, endpoint: &'a Endpoint) -> Option<&'a Slot> {
        let Body::Offered(index) = self.envelope.body else { return None };
        Some(endpoint.sender(&self.envelope).memory.as_ref()?.slot(index))
    }
}

impl State {
    /// Fails an operation that is not matched, with nothing to report, and returns the error of that. The rings must
    /// have been drained under `board`.
    pub fn cancel(&mut self, endpoint: &Endpoint, board: Option<&Locked<'_>>, id: OpId) -> Option<Error> {
        let op = self.op(id);
        let offer = op.transfer.as_ref().filter(|transfer| transfer.role == Role::Offer);
        let withdraw =
            || offer.and_then(|offer| offer.own_slot(&endpoint.shared)).is_some_and(Slot::withdraw);
        if !(op.is_live() && (op.posted && board.is_some() || withdraw())) {
            return None;
        }
        // Only a copy to staging may yet touch the buffer.
        if offer.is_none_or(|offer| offer.direct) {
            op.lease = None;
        }
        let error = Error::new(ErrorKind::Cancelled, "it was cancelled").during(op.what);
        self.take_back(endpoint, board, id, error.clone());
        self.advance(endpoint, id, false);
        Some(error)
    }

    /// Takes a receive that is still posted off the board, which is no failure unless somebody waits for it. The
    /// rings must have been drained under `board`.
    pub fn withdraw(&mut self, endpoint: &Endpoint, board: Option<&Locked<'_>>, id: OpId) {
        let op = self.op(id);
        if op.posted && op.is_live() {
            let error = Error::new(ErrorKind::Closed, "the communicator was closed before a message came");
            let error = error.during(op.what);
            self.take_back(endpoint, board, id, error);
        }
    }

    fn take_back(&mut self, endpoint: &Endpoint, board: Option<&Locked<'_>>, id: OpId, error: Error) {
        let root = Failure::new(error.clone());
        root.report();
        self.fail(endpoint, board, id, error, Some(root));
    }

    /// The oldest message that `pattern` accepts and whose send stands. If the caller `takes` it, it can no longer be
    /// cancelled.
    pub fn find_message(
        &mut self,
        endpoint: &Endpoint,
        pattern: Pattern,
        takes: bool,
    ) -> Option<(Position, &Message)> {
        loop {
            let (position, message) = self.unexpected.find(pattern)?;
            if message
                .slot(endpoint)
                .is_none_or(|slot| if takes { slot.take() } else { !slot.is_withdrawn() })
            {
                return Some((position, self.unexpected.get(position)));
            }
            self.drop_cancelled(endpoint, position);
        }
    }

    /// Gives their senders back what the cancelled messages have taken.
    pub fn drop_all_cancelled(&mut self, endpoint: &Endpoint) {
        let all = self.unexpected.iter();
        let cancelled = all.filter(|(.., message)| message.slot(endpoint).is_some_and(Slot::is_withdrawn));
        for position in cancelled.map(|(position, ..)| position).collect::<Vec<_>>() {
            self.drop_cancelled(endpoint, position);
        }
    }

    fn drop_cancelled(&mut self, endpoint: &Endpoint, position: Position) {
        let message = self.unexpected.remove(position);
        self.count_received(endpoint, &message.envelope);
        message.slot(endpoint).inspect(|slot| slot.leave());
    }
}
