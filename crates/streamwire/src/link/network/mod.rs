//! The link to ranks that share no memory with this one: frames over UCX, in order, from members only.
//!
//! Any thread that waits [polls](Network::poll) the worker, so that a message wakes nobody. While none does, the
//! network's own thread sleeps on UCX's descriptor. That thread also sends the heartbeats.
//!
//! Frames are delivered with the worker locked, and the recipient then locks the endpoint. So a sender, which may hold
//! the endpoint, never waits for the worker: it leaves its frame in the outbox for whoever has it.
//!
//! With `gpudirect`, UCX may copy on streams of its own, and then wait for as long as any stream is parked. Only the
//! network's thread uses the worker in that case, so that the others can still end the waits.

mod contact;
mod line;
mod lines;
mod packet;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering, fence};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags};

pub(crate) use self::contact::{Contact, Opening};
use self::line::Cargo;
pub(crate) use self::line::Loan;
use self::lines::{Lines, Outgoing};
pub(crate) use self::packet::JobKey;
use super::frame::Frame;
use super::knocker::Knocker;
use crate::cuda::device::Device;
use crate::error::Result;
use crate::idle::Idle;
use crate::ucx::{Context, Extent};

/// Bytes that are copied at both ends go in pieces of this length, which stay in the cache.
const PIECE: usize = 256 << 10;
/// Bytes that their receiver fetches go in pieces of at most this length.
const OFFERED_PIECE: usize = 4 << 20;
/// How many pieces of a message UCX has at a time. It cannot give one back, and other frames wait behind them.
pub(crate) const PIECES_IN_FLIGHT: usize = 4;

/// How many polls a frame waits for another to share its packet, which costs as much as a short message.
const COMPANY: u32 = 128;

/// How long the network's thread keeps out of the way of one that has polled.
const STAND_BACK: Duration = Duration::from_millis(1);
/// A `peer_timeout` is this many heartbeats.
const BEATS: u32 = 8;
/// With `peer_timeout=none`, how long a rank that leaves waits for a silent peer's goodbye.
const FAREWELL: Duration = Duration::from_secs(5);

/// How long it waits although its own time is up.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// What a network tells its rank, from whichever thread polls it.
pub(crate) trait Recipient {
    /// The first packet of `rank` has come.
    fn met(&self, rank: u32);
    fn heard(&self, rank: u32, frame: Frame, payload: &[u8]);
    /// Where the `len` bytes of a frame are to be fetched to. Once they are `overdue`, it cannot be later.
    fn berth(&self, rank: u32, frame: Frame, len: usize, overdue: bool) -> Berth;
    /// Some [`Loan`] has got a piece back.
    fn repaid(&self);
    /// All that `rank` sent has been passed on, and UCX is through with all memory on its account.
    fn parted(&self, rank: u32, ending: Ending, contact: &Contact);
}

pub(crate) enum Berth {
    At(Landing),
    Later,
    Nowhere,
}

pub(crate) struct Landing {
    pub extent: Extent,
    /// Owns the extent, and is told whether the bytes have come.
    pub finish: Box<dyn FnOnce(bool) + Send>,
}

/// How a line has ended, with UCX's words for it.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Goodbye {
        in_order: bool,
    },
    /// UCX sees no route.
    Unreachable(String),
    Broken(String),
    Silent(Duration),
}

/// What the network's thread is doing.
#[derive(Clone, Copy)]
enum Rest {
    Awake,
    StandingBack,
    Asleep,
}

struct Farewell {
    in_order: bool,
    since: Instant,
    deadline: Option<Instant>,
}

pub(crate) struct Network {
    /// `None` once the rank has left.
    lines: Mutex<Option<(Lines, VecDeque<Outgoing>)>>,
    outbox: Mutex<VecDeque<Outgoing>>,
    /// The outbox holds something, which may wait for so many polls, or else must not wait at all.
    has_mail: AtomicBool,
    polls_to_go: AtomicU32,
    is_urgent: AtomicBool,
    attended: AtomicBool,
    rest: AtomicU8,
    leaving: OnceLock<Farewell>,
    wake: Knocker,
    news: RawFd,
    /// The time between heartbeats, which suits the least patient rank.
    beat: Duration,
    peer_timeout: Option<Duration>,
    zero_copy_from: Option<u64>,
    pub context: Arc<Context>,
    /// The GPU whose memory UCX handles itself.
    pub gpudirect: Option<&'static Device>,
}

impl Network {
    pub fn new(
        opening: Opening,
        rank: usize,
        key: JobKey,
        contacts: Vec<Option<Contact>>,
    ) -> Result<Arc<Self>> {
        let Opening { worker, context, gpudirect, zero_copy_from, contact } = opening;
        let timeouts = contacts.iter().flatten().filter_map(|contact| contact.peer_timeout);
        Ok(Arc::new(Self {
            beat: timeouts.fold(FAREWELL, Duration::min) / BEATS,
            peer_timeout: contact.peer_timeout,
            wake: Knocker::new()?,
            news: worker.descriptor()?,
            lines: Mutex::new(Some((Lines::new(worker, rank as u32, key, contacts), VecDeque::new()))),
            outbox: Mutex::default(),
            has_mail: false.into(),
            polls_to_go: COMPANY.into(),
            is_urgent: false.into(),
            attended: false.into(),
            rest: (Rest::Awake as u8).into(),
            leaving: OnceLock::new(),
            zero_copy_from,
            context,
            gpudirect,
        }))
    }

    /// Whether the receiver fetches a message of `len` bytes.
    pub fn offers(&self, len: u64, on_device: bool) -> bool {
        on_device || len > 0 && self.zero_copy_from.is_some_and(|shortest| len >= shortest)
    }

    /// The longest piece of a message.
    pub fn piece(offered: bool) -> usize {
        if offered { OFFERED_PIECE } else { PIECE }
    }

    /// Sends a frame with a copy of `payload`. A peer that is gone misses it.
    pub fn send(&self, rank: u32, frame: Frame, payload: &[u8]) {
        self.put(Outgoing { rank, frame, cargo: Cargo::copied(payload) }, true);
        self.flush();
    }

    /// Takes the next turn to send, if it is free and a message of `len` is best sent in one go. The function that it
    /// returns sends a frame, ahead of all that is left in the outbox meanwhile.
    pub fn take_turn(&self, len: usize) -> Option<impl FnOnce(u32, Frame, &[u8])> {
        let suits = len <= PIECE && !self.offers(len as u64, false) && self.gpudirect.is_none();
        let mut guard = suits.then(|| self.lines.try_lock()).flatten()?;
        if self.has_mail.load(Ordering::Acquire) {
            self.polls_to_go.store(0, Ordering::Relaxed);
            self.work(guard, |_| ());
            self.send_urgent();
            return None;
        }
        Some(move |rank, frame, bytes: &[u8]| {
            guard.iter_mut().for_each(|(lines, _)| lines.send_borrowed(rank, frame, bytes));
            self.work(guard, |_| ());
            self.send_urgent();
        })
    }

    /// Whether the next poll has frames to send.
    pub fn has_mail(&self) -> bool {
        self.has_mail.load(Ordering::Acquire) && self.polls_to_go.load(Ordering::Relaxed) == 0
    }

    /// Leaves a frame for the next flush, or for a poll soon after, so that it can share a packet.
    pub fn queue(&self, rank: u32, frame: Frame) {
        self.put(Outgoing { rank, frame, cargo: Cargo::default() }, false);
    }

    /// Leaves a frame for the next flush or poll, with bytes that are not copied.
    ///
    /// # Safety
    /// They stay valid and unchanged until the loan has nothing out.
    pub unsafe fn lend(&self, rank: u32, frame: Frame, bytes: Extent, offered: bool, loan: &Arc<Loan>) {
        self.put(Outgoing { rank, frame, cargo: Cargo::lent(bytes, offered, loan) }, true);
    }

    fn put(&self, outgoing: Outgoing, is_due: bool) {
        let mut outbox = self.outbox.lock();
        if self.leaving.get().is_none() {
            outbox.push_back(outgoing);
            self.polls_to_go.fetch_min(if is_due { 0 } else { COMPANY }, Ordering::Relaxed);
            self.has_mail.store(true, Ordering::Release);
        }
    }

    /// Has the outbox sent, by this thread or by the one that has the worker.
    pub fn flush(&self) {
        if self.has_mail.load(Ordering::Acquire) {
            self.polls_to_go.store(0, Ordering::Relaxed);
            self.is_urgent.store(true, Ordering::SeqCst);
            if self.gpudirect.is_some() { self.rouse(Rest::Asleep) } else { self.send_urgent() }
        }
    }

    /// Whoever lets go of the worker calls it too, so that of the two at least one sees the other.
    fn send_urgent(&self) {
        fence(Ordering::SeqCst);
        while self.is_urgent.load(Ordering::Relaxed)
            && let Some(guard) = self.lines.try_lock()
        {
            self.is_urgent.swap(false, Ordering::AcqRel);
            self.work(guard, |_| ());
            fence(Ordering::SeqCst);
        }
    }

    /// Runs `action` between two sendings of the outbox.
    fn work<T>(
        &self,
        mut guard: MutexGuard<'_, Option<(Lines, VecDeque<Outgoing>)>>,
        action: impl FnOnce(&mut Lines) -> T,
    ) -> Option<T> {
        let (lines, spare) = guard.as_mut()?;
        let mut send = |lines: &mut Lines| {
            if self.has_mail() {
                let mut outbox = self.outbox.lock();
                self.has_mail.store(false, Ordering::Relaxed);
                self.polls_to_go.store(COMPANY, Ordering::Relaxed);
                std::mem::swap(&mut *outbox, spare);
                drop(outbox);
                lines.send(spare);
            }
        };
        send(lines);
        let value = action(lines);
        send(lines);
        // UCX has no event for some of what it has left to do.
        if lines.is_busy() {
            self.rouse(Rest::Asleep);
        }
        Some(value)
    }

    fn with_lines<T>(&self, action: impl FnOnce(&mut Lines) -> T) -> Option<T> {
        let value = self.work(self.lines.lock(), action);
        self.send_urgent();
        value
    }

    /// Sends and receives what can be, unless another thread is at it. Says whether anything happened. The
    /// endpoint must be unlocked.
    pub fn poll(&self, recipient: &impl Recipient) -> bool {
        self.attended.store(true, Ordering::Relaxed);
        if self.gpudirect.is_some() {
            self.flush();
            return false;
        }
        let Some(guard) = self.lines.try_lock() else { return false };
        if self.has_mail.load(Ordering::Relaxed) {
            let _ = self
                .polls_to_go
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |polls| polls.checked_sub(1));
        }
        let had_mail = self.has_mail();
        let changed = self.work(guard, |lines| lines.progress(recipient) | had_mail);
        self.send_urgent();
        changed == Some(true)
    }

    /// For a thread that has polled and is about to sleep.
    pub fn stand_down(&self) {
        self.flush();
        self.attended.store(false, Ordering::SeqCst);
        self.rouse(Rest::StandingBack);
    }

    fn rouse(&self, from: Rest) {
        if self.rest.load(Ordering::SeqCst) == from as u8
            && self.rest.swap(Rest::Awake as u8, Ordering::AcqRel) != Rest::Awake as u8
        {
            self.wake.knock();
        }
    }

    /// Has [`Self::serve`] end, once each peer has all that was sent to it or is lost, or at `deadline`.
    pub fn leave(&self, in_order: bool, deadline: Option<Instant>) {
        let outbox = self.outbox.lock();
        let since = Instant::now();
        self.leaving.get_or_init(|| Farewell {
            in_order,
            since,
            deadline: deadline.map(|at| at.max(since + LAST_WORDS)),
        });
        drop(outbox);
        self.wake.knock();
    }

    /// How long a rank that leaves waits for a silent peer.
    pub fn patience(&self) -> Duration {
        self.peer_timeout.unwrap_or(FAREWELL)
    }

    /// Whether some thread has the worker just now.
    pub fn is_taken(&self) -> bool {
        self.lines.is_locked()
    }

    /// The network's thread.
    pub fn serve(&self, recipient: &impl Recipient) {
        let _current = self.gpudirect.map(Device::enter);
        let (mut idle, mut next_beat) = (Idle::default(), Instant::now() + self.beat);
        loop {
            let (now, farewell) = (Instant::now(), self.leaving.get());
            let leaving = farewell.is_some();
            if now >= next_beat {
                next_beat = now + self.beat;
                // Beats are counted, and not the time, in which this process may have been suspended itself.
                let timeout = self.peer_timeout.or(leaving.then_some(FAREWELL));
                let limit = timeout.map(|time| (time.div_duration_f64(self.beat) as u32, time));
                self.with_lines(|lines| (lines.progress(recipient), lines.tick(limit)));
            }
            self.rest.store(Rest::StandingBack as u8, Ordering::SeqCst);
            let attended = self.attended.swap(false, Ordering::SeqCst);
            if attended && !leaving && self.gpudirect.is_none() {
                self.sleep(false, STAND_BACK);
                continue;
            }
            self.rest.store(Rest::Awake as u8, Ordering::Relaxed);
            self.polls_to_go.store(0, Ordering::Relaxed);
            let look = |lines: &mut Lines| {
                if let Some(&Farewell { in_order, since, deadline }) = farewell {
                    lines.say_goodbye(in_order, deadline.filter(|&at| now >= at).map(|at| at - since));
                }
                (lines.progress(recipient), lines.is_busy(), leaving && lines.are_over())
            };
            let Some((changed, busy, false)) = self.with_lines(look) else { break };
            if changed || attended {
                idle.reset();
                continue;
            }
            let Some(nap) = (if busy || leaving { idle.pause(1, || false) } else { Some(next_beat - now) })
            else {
                continue;
            };
            let mut lines = self.lines.lock();
            let armed =
                lines.as_mut().is_some_and(|(lines, _)| lines.is_busy() == busy && lines.worker.arm());
            self.rest.store(Rest::Asleep as u8, Ordering::SeqCst);
            drop(lines);
            self.send_urgent();
            if armed {
                self.sleep(true, nap);
            }
        }
        *self.lines.lock() = None;
    }

    fn sleep(&self, for_news: bool, limit: Duration) {
        // SAFETY: the descriptor is the worker's, which only this thread drops.
        let news = unsafe { BorrowedFd::borrow_raw(self.news) };
        let mut fds = [self.wake.as_fd(), news].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        // Whatever ends the wait, the caller looks for news again.
        let _ = rustix::event::poll(&mut fds[..1 + usize::from(for_news)], limit.try_into().ok().as_ref());
        if !fds[0].revents().is_empty() {
            self.wake.answer();
        }
    }
}
