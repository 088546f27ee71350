//! Failing operations while a sender that is stopped holds this rank's board.
//!
//! A receive that fails meanwhile stays on the board, as a *stale* entry, until the next drain. No sender finds it any
//! more. One that had found it has matched it, and its message goes as after any timeout of a matched receive.

use std::sync::Arc;
use std::time::{Duration, Instant};

use streamwire_proto::board::Locked;
use streamwire_proto::ring::{Body, Envelope};

use super::Endpoint;
use super::fail::Why;
use super::inbox::{Message, Payload};
use super::op::OpId;
use super::state::State;
use crate::link::peer::{Fate, Peer};

/// A sender that runs holds the board for microseconds.
const PATIENCE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Lockout {
    /// When the board was first found held, if no chores have had it since.
    since: Option<Instant>,
    pub stale: Vec<OpId>,
}

impl Lockout {
    pub fn has_begun(&self) -> bool {
        self.since.is_some()
    }
}

impl State {
    /// After a vain try for the board: whether it is time to do without.
    pub fn is_locked_out(&mut self) -> bool {
        self.lockout.since.get_or_insert_with(Instant::now).elapsed() > PATIENCE
    }

    /// Whether every rank that is closing or gone has had all its messages taken in, so that no drain is needed to tell
    /// which receives are hopeless.
    pub fn has_last_words(&self, endpoint: &Endpoint) -> bool {
        let is_heard = |peer: &Arc<Peer>| {
            self.channels[peer.rank as usize].fate == Fate::Alive
                || endpoint.shared.ring_from(peer.rank).is_empty()
        };
        self.arrivals.is_empty() && self.connected.iter().all(is_heard)
    }

    /// Does the chores that need no board, once that has been held for long. Says whether there were any.
    pub fn do_chores_locked_out(&mut self, endpoint: &Endpoint) -> bool {
        let is_due = self.is_locked_out() && self.has_new_chores(endpoint);
        if is_due {
            self.do_chores(endpoint, None);
        }
        is_due
    }

    /// For chores that have the board. Says whether some may have been done without.
    pub fn end_lockout(&mut self) -> bool {
        self.lockout.since.take().is_some_and(|since| since.elapsed() > PATIENCE)
    }

    /// Keeps the entry and the slot of a receive that could not be taken off the board.
    pub fn leave_stale(&mut self, endpoint: &Endpoint, id: OpId) {
        endpoint.shared.control().board.revoke(id);
        self.lockout.stale.push(id);
        self.op(id).holders += 1;
        self.posted_receives += 1;
    }

    /// Ahead of a drain.
    pub fn remove_stale(&self, board: &Locked<'_>) {
        self.lockout.stale.iter().for_each(|&id| board.remove(id));
    }

    /// Drops a message that has claimed a stale receive. Its send fails, unless it is complete without its receiver.
    pub fn receive_stale(&mut self, endpoint: &Endpoint, id: OpId, envelope: Envelope) {
        self.count_received(endpoint, &envelope);
        if let Some(transfer) = self.op(id).transfer.as_mut().filter(|_| envelope.body == Body::Pushed) {
            transfer.welcome(endpoint.sender(&envelope));
        }
        self.turn_away(endpoint, &Message { envelope, payload: Payload::None }, Some(Why::Timeout));
    }

    /// After a drain.
    pub fn forget_stale(&mut self, endpoint: &Endpoint) {
        while let Some(id) = self.lockout.stale.pop() {
            self.posted_receives -= 1;
            let op = self.op(id);
            op.holders -= 1;
            if let Some(transfer) = op.transfer.take_if(|_| op.over) {
                self.dismantle(endpoint, transfer);
            }
            self.remove_if_unused(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;
    use crate::idle::poll_until;
    use crate::{Buffer, Comm, Config, CpuStream, Device, Error, ErrorKind, Result};

    const BRIEF: Duration = Duration::from_millis(50);

    /// Runs rank 0 and the others, which all start on their turn.
    fn job(
        ranks: usize,
        first: impl Fn(&Comm, &Barrier) -> Result<()> + Sync,
        other: impl Fn(&Comm) -> Result<()> + Sync,
    ) {
        let config =
            Config { device: Device::None, timeout: Some(Duration::from_secs(20)), ..Config::default() };
        let turn = Barrier::new(ranks);
        let body = |comm: &Comm| {
            if comm.rank() == 0 {
                first(comm, &turn)
            } else {
                turn.wait();
                other(comm)
            }
        };
        crate::threads(ranks, &config, body).unwrap();
    }

    /// Holds the board as a rank 1 that is stopped would.
    fn hold_board(comm: &Comm) -> Option<Locked<'_>> {
        std::iter::repeat_with(|| comm.endpoint().shared.control().board.try_lock(1)).flatten().next()
    }

    #[test]
    fn receives_time_out_and_later_ones_get_the_messages_in_order() {
        const LONG: usize = 1 << 20;
        let receive = |comm: &Comm, turn: &Barrier| {
            let (stream, buffers) = (CpuStream::new()?, [0; 3].map(|_| Buffer::from(vec![0u8; LONG])));
            let mut borrowed = vec![0u8; LONG];
            let (board, outcome, patient) = comm.scope(|scope| {
                let request = scope.irecv(&mut borrowed[..], 1, 3)?;
                comm.with_timeout(10 * BRIEF).on(&stream).recv(&buffers[0], 1, 3)?;
                let patient = comm.irecv(&buffers[1], 1, 3)?;
                Ok::<_, Error>((hold_board(comm), request.with_timeout(BRIEF).wait(), patient))
            })?;
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Timeout);
            assert_eq!(stream.synchronize().unwrap_err().kind(), ErrorKind::Timeout);

            // With the rank's own threads kept out, the sender comes upon the stale entries.
            let (state, ring) = (comm.endpoint().state.lock(), comm.endpoint().shared.ring_from(1));
            drop(board);
            turn.wait();
            poll_until(|| !ring.is_empty());
            std::thread::sleep(BRIEF);
            drop(state);
            assert_eq!([patient.wait()?.nbytes, comm.recv(&buffers[2], 1, 3)?.nbytes], [4, LONG]);
            assert_eq!(
                [borrowed, buffers[0].to_vec()?, buffers[2].to_vec()?],
                [0, 0, 7].map(|byte| vec![byte; LONG])
            );
            Ok(())
        };
        job(2, receive, |comm| {
            [4, LONG].into_iter().try_for_each(|len| comm.send(&vec![7u8; len][..], 0, 3))
        });
    }

    #[test]
    fn a_death_is_noticed_and_the_rank_can_close() {
        let survive = |comm: &Comm, turn: &Barrier| {
            let buffers = [0; 2].map(|_| Buffer::from(vec![0u8]));
            let (doomed, mut open) = (comm.irecv(&buffers[0], 2, 0)?, comm.irecv(&buffers[1], 1, 0)?);
            let _board = hold_board(comm);
            turn.wait();
            assert_eq!(doomed.wait().unwrap_err().kind(), ErrorKind::PeerLost);
            assert!(!crate::interruptible(|| true, || open.cancel()));
            comm.clone().close()
        };
        job(3, survive, |comm| {
            match comm.rank() {
                1 => assert_eq!(comm.recv(&mut [0u8], 0, 0).unwrap_err().kind(), ErrorKind::PeerLost),
                _ => comm.clone().abort(),
            }
            Ok(())
        });
    }
}
