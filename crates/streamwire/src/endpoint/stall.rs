//! What a call does when it cannot go on at once: it grows a pool, waits for room, or fails at a limit.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use streamwire_proto::bell::Urgency;
use streamwire_proto::route::Memory;

use super::Endpoint;
use super::block::Cue;
use super::progress::Guard;
use super::state::State;
use super::stock::{Limit, Stall};
use super::vigil::Subject;
use crate::error::{Error, ErrorKind, Operation, Result};
use crate::interrupt;

/// Enough to outlast a peer's hold on a board. A nudge would cost both ranks a system call.
const QUICK_TRIES: usize = 12;

/// Wakes the peers that a call waits for, which empty their rings and leave finished slots only in a pass.
#[derive(Default)]
pub(super) struct Nudges {
    last: Option<Instant>,
}

impl Nudges {
    const INTERVAL: Duration = Duration::from_millis(1);

    /// For a wait that is usually over before a nudge could help.
    pub fn after_a_moment() -> Self {
        Self { last: Some(Instant::now()) }
    }

    pub fn send(&mut self, state: &State, concerns: impl Fn(u32) -> bool) {
        if self.last.is_none_or(|last| last.elapsed() > Self::INTERVAL) {
            self.last = Some(Instant::now());
            let peers = state.connected.iter().filter(|peer| concerns(peer.rank));
            for memory in peers.filter_map(|peer| peer.memory.as_ref()) {
                memory.control().ring(Some(Urgency::Urgent));
            }
        }
    }
}

impl Endpoint {
    /// Tries until `attempt` no longer stalls. `stalled` is when the call first met a limit.
    ///
    /// Waiting at a limit is safe for a call that is `alone`, with one message, while no request is open: whatever
    /// is in the way was then started by calls that are complete, and needs nothing more of this thread.
    pub(super) fn persist<T>(
        &self,
        what: Operation,
        deadline: Option<Instant>,
        alone: bool,
        stalled: &mut Option<Instant>,
        mut attempt: impl FnMut(&mut State) -> Result<T, Stall>,
    ) -> Result<T> {
        for _ in 0..QUICK_TRIES {
            let outcome = attempt(&mut self.state.lock());
            let is_brief = matches!(outcome, Err(Stall::Peer));
            if let Some(result) = settled(outcome) {
                return result;
            } else if !is_brief {
                break;
            }
            (0..8).for_each(|_| std::hint::spin_loop());
        }
        let (mut warned, mut nudges) = (false, Nudges::default());
        let cause = "its call is at a limit, or its peer is not responding";
        let about = || Subject::call(&what, |wait| wait.cause = Some(cause.into()));
        self.block_for(about, Cue::Anything, deadline, |state| {
            let limit = loop {
                match attempt(state) {
                    Err(Stall::Grow(memory, len)) => match self.grow(state, memory, len) {
                        Ok(()) => continue,
                        // Memory comes back as staged messages are received.
                        Err(_)
                            if state.stock.has_staged()
                                && stalled.is_none_or(|since| since.elapsed() < self.config.patience) =>
                        {
                            break Some(Limit::Staging);
                        }
                        Err(error) => return Some(Err(error)),
                    },
                    Err(Stall::Limit(limit)) => break Some(limit),
                    Err(Stall::Peer) => break None,
                    result => return settled(result),
                }
            };
            let now = Instant::now();
            nudges.send(state, |rank| limit.is_some() || what.peer == Some(rank));
            if limit.is_some() {
                let State { remote, channels, .. } = &mut **state;
                remote.iter().for_each(|peer| channels[peer.rank as usize].ledger.ask(peer));
            }
            let describe =
                || limit.map_or("the peer is not responding".into(), |limit| limit.describe(&self.config));
            if interrupt::is_late(deadline) {
                return Some(Err(Error::new(
                    ErrorKind::Timeout,
                    format_args!("timed out because {}", describe()),
                )));
            }
            if limit.is_none() || now - *stalled.get_or_insert(now) < self.config.patience {
                return None;
            }
            // Only the program can let go of its receipts and requests.
            if !alone
                || matches!(limit, Some(Limit::Operations))
                || self.open_requests.load(Ordering::Relaxed) > 0
            {
                return Some(Err(Error::new(ErrorKind::Limit, describe())));
            }
            if !std::mem::replace(&mut warned, true) {
                eprintln!("streamwire: rank {}: {what} is waiting because {}", self.rank, describe());
            }
            None
        })
    }

    fn grow(&self, state: &mut Guard<'_>, memory: Memory, len: u64) -> Result<()> {
        let limit = self.config.staging_limit;
        match self.gpu.as_ref().filter(|_| memory == Memory::Device) {
            Some(gpu) => {
                let len = state.stock.device.plan_growth(len, limit);
                let arena = MutexGuard::unlocked(state, || {
                    self.tidy();
                    let mut arena = gpu.allocate(len as usize, &self.shared)?;
                    if let Some(network) = self.network.as_ref().filter(|network| network.gpudirect.is_some())
                    {
                        let _current = gpu.device.enter();
                        // SAFETY: the arena drops its registration first, and outlives the transfers that share it.
                        let registration =
                            unsafe { network.context.register(arena.memory.address(), len as usize) }?;
                        arena.registration = Some(Arc::new(registration));
                    }
                    Ok::<_, Error>(arena)
                })?;
                state.stock.device.add(Arc::new(arena), len);
            }
            None => {
                let len = state.stock.host.plan_growth(len, limit);
                state.stock.host.add(self.shared.file.extend(len)?, len);
            }
        }
        Ok(())
    }
}

/// The outcome of an attempt, unless it is worth repeating.
fn settled<T>(attempt: Result<T, Stall>) -> Option<Result<T>> {
    match attempt {
        Ok(value) => Some(Ok(value)),
        Err(Stall::Fail(error)) => Some(Err(error)),
        Err(_) => None,
    }
}
