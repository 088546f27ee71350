//! Failing operations while a sender that is stopped holds this rank's board.
//!
//! A receive that fails meanwhile stays on the board, as a *stale* entry, until the next drain. Its slot is closed, so
//! nothing is written to its buffer, and a message that has claimed it is matched afresh.

use std::time::{Duration, Instant};

use streamwire_proto::board::Locked;
use streamwire_proto::ring::Envelope;

use super::Endpoint;
use super::op::OpId;
use super::state::State;

/// A sender that runs holds the board for microseconds.
const PATIENCE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Lockout {
    /// When chores first found the board held.
    since: Option<Instant>,
    /// Chores have been done without the board, and are to be done again with it.
    pub has_arrears: bool,
    pub stale: Vec<OpId>,
}

impl State {
    /// Does the chores that need no board, once that has been held for long. Says whether there were any.
    pub fn do_chores_locked_out(&mut self, endpoint: &Endpoint) -> bool {
        let is_due = self.lockout.since.get_or_insert_with(Instant::now).elapsed() > PATIENCE
            && self.has_new_chores(endpoint);
        if is_due {
            self.lockout.has_arrears = true;
            self.do_chores(endpoint, None);
        }
        is_due
    }

    /// For chores that have the board. Says whether some have been done without.
    pub fn end_lockout(&mut self) -> bool {
        self.lockout.since = None;
        std::mem::take(&mut self.lockout.has_arrears)
    }

    /// Keeps the entry and the slot of a receive that could not be taken off the board.
    pub fn leave_stale(&mut self, id: OpId) {
        self.lockout.stale.push(id);
        self.op(id).holders += 1;
        self.posted_receives += 1;
    }

    /// Ahead of a drain.
    pub fn remove_stale(&self, board: &Locked<'_>) {
        self.lockout.stale.iter().for_each(|&id| board.remove(id));
    }

    /// Takes in the envelope of a send that has come to the closed slot of a stale receive, and so fails.
    pub fn receive_stale(&mut self, endpoint: &Endpoint, id: OpId, envelope: &Envelope) {
        self.count_received(endpoint, envelope);
        self.op(id).transfer.iter_mut().for_each(|transfer| transfer.welcome(endpoint.sender(envelope)));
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
    use super::*;
    use crate::{Buffer, Config, CpuStream, Device, ErrorKind};

    const BRIEF: Duration = Duration::from_millis(50);

    #[test]
    fn receives_time_out_while_a_sender_holds_the_board_and_lose_no_message() {
        let config =
            Config { device: Device::None, timeout: Some(Duration::from_secs(20)), ..Config::default() };
        for len in [4, 1 << 20] {
            let turns = std::sync::Barrier::new(2);
            crate::threads(2, &config, |comm| {
                if comm.rank() == 1 {
                    turns.wait();
                    return comm.send(&vec![7u8; len][..], 0, 3);
                }
                let (stream, buffers) = (CpuStream::new()?, [0, 1].map(|_| Buffer::from(vec![0u8; len])));
                let mut borrowed = vec![0u8; len];
                let (board, outcome) = comm.scope(|scope| {
                    let request = scope.irecv(&mut borrowed[..], 1, 3).unwrap();
                    comm.with_timeout(4 * BRIEF).on(&stream).recv(&buffers[0], 1, 3).unwrap();
                    let control = comm.endpoint().shared.control();
                    let board = std::iter::repeat_with(|| control.board.try_lock(1)).flatten().next();
                    Ok::<_, crate::Error>((board, request.with_timeout(BRIEF).wait()))
                })?;
                assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Timeout);
                assert_eq!(stream.synchronize().unwrap_err().kind(), ErrorKind::Timeout);

                // With the rank's own threads kept out, the sender finds the stale entries.
                let state = comm.endpoint().state.lock();
                drop(board);
                turns.wait();
                crate::idle::poll_until(|| state.has_mail(comm.endpoint()));
                drop(state);
                comm.recv(&buffers[1], 1, 3)?;
                assert_eq!(
                    [borrowed, buffers[0].to_vec()?, buffers[1].to_vec()?],
                    [0, 0, 7].map(|byte| vec![byte; len])
                );
                Ok(())
            })
            .unwrap();
        }
    }
}
