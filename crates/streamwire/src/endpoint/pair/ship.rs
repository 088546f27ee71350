//! Copies a sender's partitions to a receiver on its host, whose CPU may take a share of that.

use std::ops::Range;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use streamwire_proto::desk::{Desk, gate};
use streamwire_proto::pairing::Side;
use streamwire_proto::relay::credit;

use super::end::{End, Far};
use super::relay::{Engine, Relay};
use crate::buffer::area::{self, Area};
use crate::endpoint::op::Spot;
use crate::error::Result;
use crate::idle::poll_until;
use crate::link::single_copy;

/// A copy cannot be interrupted, so this bounds how long a failure waits for one.
const STRIDE: u64 = 4 << 20;
/// Below this, a second system call costs more than the receiver's CPU saves.
const SHARED_FROM: u64 = 64 << 10;
/// How long a thread waits for the receiver's share of a copy before it turns to other things.
const SHARE_PATIENCE: Duration = Duration::from_millis(10);

/// Partitions of which the receiver's CPU is taking long to copy its share, as when it is stopped.
pub(super) struct Lent {
    run: Range<usize>,
    /// The stride that the share is part of. Those after it have yet to be shipped.
    units: Range<u64>,
}

/// What has come of shipping.
enum Shipped {
    Whole,
    Lent(Range<u64>),
    /// The pair has failed.
    Not,
}

/// Copies between `local` and a window of the other end, at the same offsets.
///
/// # Safety
/// Both are valid for `bytes`, and nothing else uses those in a conflicting way.
unsafe fn copy(end: &End, window: &Spot, bytes: Range<u64>) -> Result<()> {
    let (local, remote) = (Area::plain(end.image()), Area::plain(window.address()));
    let outward = end.side == Side::Send;
    let (from, to) = if outward { (local, remote) } else { (remote, local) };
    // SAFETY: the caller's promise.
    unsafe {
        match *window {
            Spot::Remote(_, process) => single_copy::copy(process, from, to, bytes, outward)
                .map_err(|error| single_copy::blame(end.peer.rank, &error))?,
            _ => area::copy(from, to, bytes),
        }
    }
    Ok(())
}

impl End {
    /// Ships the units of `run` from `first` on.
    pub(super) fn ship_from(
        &self,
        relay: &mut MutexGuard<'_, Relay>,
        far: &Far,
        receiver: Desk<'_>,
        run: Range<usize>,
        first: u64,
    ) -> Result<()> {
        let shipped = self.unlocked(relay, || self.ship(far, receiver, first..self.cut.units(&run).end));
        match (shipped?, &mut relay.engine) {
            (Shipped::Whole, Engine::Sender(sender)) => sender.shipped(self.desk(), &run),
            (Shipped::Lent(units), _) => relay.lent = Some(Lent { run, units }),
            _ => {}
        }
        Ok(())
    }

    /// Goes on with what is lent if the receiver is through with its share, or gone. Says whether it is.
    pub(super) fn collect(&self, relay: &mut MutexGuard<'_, Relay>) -> Result<bool> {
        let Some((far, receiver)) = self.far.get().and_then(|far| Some((far, far.desk()?))) else {
            return Ok(false);
        };
        let is_back = self.desk().head.counter.collect();
        let Some(Lent { run, units }) = relay.lent.take_if(|_| is_back || self.peer.is_gone()) else {
            return Ok(false);
        };
        if is_back && !receiver.head.has(gate::FAILED) && !self.desk().head.has(gate::FAILED) {
            credit(receiver, far.profile.cut(), units.clone());
            self.ring_peer();
            self.ship_from(relay, far, receiver, run, units.end)?;
        }
        Ok(true)
    }

    fn ship(&self, far: &Far, desk: Desk<'_>, all: Range<u64>) -> Result<Shipped> {
        for start in all.clone().step_by(STRIDE as usize) {
            let units = start..all.end.min(start + STRIDE);
            if self.desk().head.has(gate::FAILED) || !desk.head.enter() {
                return Ok(Shipped::Not);
            }
            let copied =
                self.copy_with_help(far, desk, if self.cut.size == 0 { 0..0 } else { units.clone() });
            desk.head.exit();
            match copied? {
                Shipped::Whole => credit(desk, far.profile.cut(), units),
                other => return Ok(other),
            }
            self.ring_peer();
        }
        Ok(Shipped::Whole)
    }

    fn copy_with_help(&self, far: &Far, receiver: Desk<'_>, bytes: Range<u64>) -> Result<Shipped> {
        let (counter, middle) = (&self.desk().head.counter, bytes.start.midpoint(bytes.end) & !4095);
        let reachable = !self.direct || self.bytes.location.is_shared() || self.peer.reach.pageable.is_ok();
        let shares =
            bytes.end - bytes.start >= SHARED_FROM && reachable && counter.offer(&(middle..bytes.end));
        // SAFETY: the partitions are ready, the receiver's window is open and entered, and each byte is copied once.
        let copy = |bytes| unsafe { copy(self, &far.image, bytes) };
        if !shares {
            return copy(bytes).map(|()| Shipped::Whole);
        }
        let front = copy(bytes.start..middle);
        if counter.retract() {
            return front.and_then(|()| copy(middle..bytes.end)).map(|()| Shipped::Whole);
        }
        let (began, mut collected) = (Instant::now(), false);
        let is_left = || front.is_ok() && began.elapsed() > SHARE_PATIENCE;
        poll_until(|| {
            collected = counter.collect();
            collected || self.peer.is_gone() || is_left()
        });
        front.map(|()| match collected {
            true if !receiver.head.has(gate::FAILED) => Shipped::Whole,
            false if !self.peer.is_gone() => Shipped::Lent(bytes),
            _ => Shipped::Not,
        })
    }

    /// For a receiver: copies the share that its sender has on offer.
    pub(super) fn help(&self, relay: &mut MutexGuard<'_, Relay>) -> Result<bool> {
        let Some(far) = self.far.get().filter(|_| self.side == Side::Receive && relay.is_open()) else {
            return Ok(false);
        };
        let Some((sender, bytes)) = far.desk().and_then(|desk| Some((desk, desk.head.counter.take()?)))
        else {
            return Ok(false);
        };
        // SAFETY: the sender holds these bytes of its image, and of this end's window, until they are handed back.
        let copied = self.unlocked(relay, || unsafe { copy(self, &far.image, bytes) });
        if copied.is_err() {
            self.desk().head.set(gate::FAILED);
        }
        sender.head.counter.hand_back();
        copied.map(|()| true)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;
    use crate::{Buffer, Config, Device, Error, ErrorKind};

    const LEN: usize = 3 * STRIDE as usize;

    /// For a receiver that has started a round: takes a share, if it gets one in this round, and sits on it as a process
    /// that is stopped would.
    fn sit_on_a_share(end: &End, round: u64, until: impl FnMut() -> bool) -> bool {
        let (far, mut share) = (end.far.get().unwrap(), None);
        let counter = &far.desk().unwrap().head.counter;
        while share.is_none() && end.desk().tallies[0].load(Ordering::Acquire) < round * LEN as u64 {
            share = counter.take();
        }
        let Some(bytes) = share else { return false };
        std::thread::sleep(5 * SHARE_PATIENCE);
        poll_until(until);
        // SAFETY: the share is this thread's until it is handed back.
        unsafe { copy(end, &far.image, bytes) }.unwrap();
        counter.hand_back();
        true
    }

    #[test]
    fn a_share_that_comes_back_late_completes_its_round_and_lets_the_sender_time_out() {
        let config =
            Config { device: Device::None, timeout: Some(Duration::from_secs(20)), ..Config::default() };
        for times_out in [false, true] {
            let (turn, has_sat) = (Barrier::new(2), AtomicBool::new(false));
            crate::threads(2, &config, |comm| {
                let (buffer, sends) = (Buffer::from(vec![0u8; LEN]), comm.rank() == 0);
                let request =
                    if sends { comm.send_init(&buffer, 1, 0) } else { comm.recv_init(&buffer, 0, 0) }?;
                request.start().and_then(|()| request.wait())?;
                let end = comm.endpoint().pairs.all().remove(0);
                for round in 2.. {
                    sends.then(|| buffer.copy_from(&vec![round as u8; LEN])).transpose()?;
                    turn.wait();
                    request.start()?;
                    if !sends
                        && sit_on_a_share(&end, round, || !times_out || end.desk().head.has(gate::FAILED))
                    {
                        has_sat.store(true, Ordering::SeqCst);
                    }
                    let outcome =
                        request.with_timeout(Duration::from_secs(if times_out { 2 } else { 20 })).wait();
                    turn.wait();
                    match (outcome, has_sat.load(Ordering::SeqCst)) {
                        (Err(error), true) if times_out => {
                            assert_eq!(
                                error.kind(),
                                if sends { ErrorKind::Timeout } else { ErrorKind::Aborted }
                            );
                            break;
                        }
                        (outcome, has_sat) => {
                            assert!(
                                outcome.is_ok()
                                    && !(has_sat && times_out)
                                    && buffer.to_vec()? == vec![round as u8; LEN]
                            );
                            if has_sat {
                                break;
                            }
                        }
                    }
                }
                Ok::<_, Error>(())
            })
            .unwrap();
        }
    }
}
