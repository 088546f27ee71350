//! The two CUDA executors: they turn the steps of one call into as few driver calls as they can.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLockReadGuard;
use streamwire_proto::plan::Plan;
use streamwire_proto::shape::Shape;
use streamwire_proto::slot::{Flag, UP};
use streamwire_proto::step::{Place, Signal, Span, Step};

use super::gpu::{Gpu, Waits};
use super::kernels::{self, BULK_TILE, LAID_TILE, Launch, Lay, MANY, MANY_LAID, Mirror, Move, TILE};
use super::queue::{Memops, Queue};
use super::{engine, graveyard};
use crate::buffer::area::Area;
use crate::error::Result;
use crate::idle::poll_until;
use crate::scratch::{Scratch, spare};
use crate::stream::lane::{Point, Turn};

spare!(MOVES: (Move, Lay));

/// Past this, a copy is worth a launch of its own, on the whole GPU.
const BULK_FROM: u64 = 2 << 20;
/// Enough blocks to fill the bus to host memory.
const BLOCKS_OVER_THE_BUS: u64 = 32;

/// Where the names in an operation's steps are, for a GPU. Zero is "nowhere".
#[derive(Clone, Copy, Default)]
pub(crate) struct Bindings {
    /// By [`Place`].
    pub places: [u64; 3],
    /// By [`Place`]: the walks of those that are not contiguous.
    pub walks: [u64; 3],
    /// Whether the buffer or the window is host memory.
    pub over_the_bus: bool,
    /// By [`Signal`].
    pub flags: [u64; 4],
    /// The flag whose gate says whether this end has failed.
    pub own_gate: u64,
    /// The mirrors of `Ready` and `Done` that this end raises or may wait on, and their ticket.
    pub mirrors: [u64; 2],
    pub ticket: u64,
    /// [`kernels::TAKES_LEASE`], [`kernels::GAVE_LEASE`] or nothing.
    pub lease: u32,
    /// Set if a kernel has to enter the slot before it copies.
    pub busy: u64,
    pub scratch: u64,
    /// Of a receive that came first.
    pub device_landing: u64,
}

impl Bindings {
    fn flag(&self, signal: Signal) -> u64 {
        self.flags[signal as usize]
    }

    fn mirror(&self, signal: Signal) -> u64 {
        self.mirrors.get(signal as usize).copied().unwrap_or(0)
    }

    fn lay(&self, from: Place, to: Place, span: Span) -> Lay {
        Lay { from: self.walks[from as usize], to: self.walks[to as usize], first: span.offset }
    }
}

/// The GPU steps of a plan that one launch can run: an announcement and one more move at most.
pub(crate) struct Fused {
    moves: [(Move, Lay); 2],
    len: usize,
    over_the_bus: bool,
}

impl Fused {
    pub fn of(plan: &Plan, bindings: &Bindings) -> Option<Self> {
        let mut fused = Self { moves: Default::default(), len: 0, over_the_bus: bindings.over_the_bus };
        for mut steps in
            [&plan.announce[..], &plan.moves, &plan.finish].into_iter().filter(|steps| !steps.is_empty())
        {
            *fused.moves.get_mut(fused.len)? = fuse(&mut steps, bindings);
            fused.len += steps.is_empty().then_some(1)?;
        }
        Some(fused)
    }
}

/// One call's work on one stream. It takes two values of the lane's clock, and [`Self::finish`] must end it.
pub(crate) struct Submission<'a> {
    gpu: &'a Gpu,
    queue: &'a Queue,
    waits: Waits,
    /// Keeps the endpoint going while this thread waits in place of the stream.
    meanwhile: &'a dyn Fn(),
    launch: Launch,
    has_marked: bool,
    has_finished: bool,
    /// A wait is queued whose failure no kernel would notice.
    has_unwatched_wait: bool,
    // What is not queued yet. At most one of the three holds anything.
    memops: Memops,
    moves: Scratch<(Move, Lay)>,
    bulk: Option<(Move, Lay)>,
    _queueing: RwLockReadGuard<'static, ()>,
}

impl<'a> Submission<'a> {
    /// `wary` says that a failure ahead in the stream might have escaped its kernels.
    pub fn begin(
        gpu: &'a Gpu,
        queue: &'a Queue,
        turn: &mut Turn<'_>,
        waits: Waits,
        wary: bool,
        meanwhile: &'a dyn Fn(),
    ) -> Result<Self> {
        let clock = queue.lane.clock_address()?;
        let _queueing = graveyard::disturb();
        let launch = Launch {
            clock,
            reached: turn.issue(),
            failure_seen: gpu.failure_seen(),
            wary: (wary || waits != Waits::InKernels).into(),
            ..Launch::default()
        };
        let (mut memops, moves) = (Memops::default(), Scratch::borrow(&MOVES));
        let (has_marked, has_unwatched_wait) = (gpu.is_traced, false);
        if has_marked {
            memops.write(clock, launch.reached);
        }
        Ok(Self {
            gpu,
            queue,
            waits,
            meanwhile,
            launch,
            has_marked,
            has_finished: false,
            has_unwatched_wait,
            memops,
            moves,
            bulk: None,
            _queueing,
        })
    }

    /// Tells the host and other streams, once, that the stream has got here.
    pub fn mark(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.has_marked, true) {
            let Launch { clock, reached, .. } = self.launch;
            self.memops()?.write(clock, reached);
        }
        Ok(())
    }

    /// Waits for a point of another stream. The operation answers for that stream's failures.
    pub fn follow(&mut self, point: &Point) -> Result<()> {
        if point.is_reached() {
            return Ok(());
        }
        if self.waits == Waits::OnTheHost {
            return self.wait_on_the_host(&|| point.is_reached());
        }
        let clock = point.lane.clock_address()?;
        self.park()?.wait(clock, point.value);
        Ok(())
    }

    /// Queues one list of steps. It may run beside the lists before it. `shape` is that of the buffer.
    ///
    /// # Safety
    /// Every address in `bindings` that the steps name stays valid until the point that [`Self::finish`] returns.
    pub unsafe fn run(&mut self, steps: &[Step], bindings: &Bindings, shape: Option<&Shape>) -> Result<()> {
        if self.gpu.has_kernels() {
            self.run_with_kernels(steps, bindings)
        } else {
            self.run_without_sms(steps, bindings, shape)
        }
    }

    /// Queues what has gathered, ahead of work on another stream.
    pub fn flush(&mut self) -> Result<()> {
        self.flush_kernels()?;
        self.memops.flush(self.queue.stream)
    }

    /// Like [`Self::run`].
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn run_fused(&mut self, fused: &Fused) -> Result<()> {
        fused.moves[..fused.len].iter().try_for_each(|&next| self.add(next, fused.over_the_bus))
    }

    /// Launches the kernel that ends the submission, if it ends with one.
    pub fn launch_last(&mut self) -> Result<()> {
        if self.bulk.is_some() || !self.moves.is_empty() {
            self.launch.finished = self.launch.reached + 1;
            self.flush_kernels()?;
            self.has_finished = true;
        }
        Ok(())
    }

    /// Queues whatever is left, and returns the point at which all of it is done.
    pub fn finish(&mut self, turn: &mut Turn<'_>) -> Result<Point> {
        let finished = self.launch.reached + 1;
        if self.has_unwatched_wait {
            *turn.unwatched_until = finished;
        }
        let launched = self.launch_last();
        // Even after an error, or whatever waits for this lane would hang.
        if !self.has_finished {
            self.memops.write(self.launch.clock, finished);
            self.memops.flush(self.queue.stream)?;
        }
        launched.map(|()| self.queue.lane.at(finished))
    }

    fn run_without_sms(&mut self, steps: &[Step], bindings: &Bindings, shape: Option<&Shape>) -> Result<()> {
        for &step in steps {
            match step {
                Step::Wait(signal, value) => self.wait_without_sms(bindings.flag(signal), value)?,
                Step::Raise(signal, value) => self.memops.write(bindings.flag(signal), value),
                Step::Copy { span, .. } if span.len == 0 => {}
                Step::Copy { from, to, span } => {
                    self.memops.flush(self.queue.stream)?;
                    let [from, to] = [from, to].map(|place| Area {
                        address: bindings.places[place as usize] as usize,
                        shape: shape.filter(|_| place == Place::Buffer),
                    });
                    // SAFETY: the caller of `run` vouches for both.
                    unsafe { engine::copy(self.queue.stream, from, to, span.positions()) }?;
                }
                Step::Deliver(_) | Step::Share(_) | Step::Transmit(..) => {
                    unreachable!("{step:?} in a no-sm plan")
                }
            }
        }
        Ok(())
    }

    fn run_with_kernels(&mut self, mut steps: &[Step], bindings: &Bindings) -> Result<()> {
        while !steps.is_empty() {
            let next = fuse(&mut steps, bindings);
            self.add(next, bindings.over_the_bus)?;
            if !steps.is_empty() {
                // The next move depends on this one.
                self.flush_kernels()?;
            }
        }
        Ok(())
    }

    /// A `narrow` move goes over the bus, which a few blocks fill.
    fn add(&mut self, (mut next, lay): (Move, Lay), narrow: bool) -> Result<()> {
        let (waits, copies) = (next.awaited != 0, next.blocks > 0);
        // With no mirror to poll and nothing to copy, a kernel would only hold an SM.
        let in_kernel = self.waits == Waits::InKernels && (copies || !waits || next.flag_mirror != 0);
        if !in_kernel {
            if waits {
                self.wait_without_sms(next.flag, next.awaited)?;
            }
            if !copies {
                if next.raise != 0 {
                    self.memops()?.write(next.raise, next.raised);
                }
                return Ok(());
            }
        }
        let has_lays = || lay.is_some() || self.moves.iter().any(|(_, lay)| lay.is_some());
        if self.bulk.is_some() || self.moves.len() == MANY || self.moves.len() >= MANY_LAID && has_lays() {
            self.flush_kernels()?;
        }
        self.memops.flush(self.queue.stream)?;
        next.options |= if self.gpu.has_far_peers { kernels::FAR } else { 0 };

        let tiles =
            next.len.div_ceil(if lay.is_some() { LAID_TILE } else { TILE }).max(u64::from(waits || copies));
        let tiles = if narrow { tiles.min(BLOCKS_OVER_THE_BUS) } else { tiles };
        let parks_widely = waits && in_kernel && tiles > 2;
        if (narrow || next.len <= BULK_FROM) && (!parks_widely || self.gpu.may_park_widely(&self.queue.lane))
        {
            self.moves.push((Move { blocks: tiles as u32, ..next }, lay));
            return Ok(());
        }
        if waits {
            let options = next.options | kernels::PASSES_VERDICT;
            self.moves.push((Move { len: 0, raise: 0, blocks: 1, options, ..next }, Lay::default()));
        }
        self.flush_kernels()?;
        let wide =
            if lay.is_some() { self.gpu.blocks_to_walk(next.len) } else { next.len.div_ceil(BULK_TILE) };
        let blocks = if narrow { tiles } else { wide.min(1 << 20) };
        self.bulk = Some((Move { blocks: blocks as u32, ..next }, lay));
        Ok(())
    }

    fn flush_kernels(&mut self) -> Result<()> {
        static LAUNCHES: AtomicU64 = AtomicU64::new(1);
        let (kernels, stream) = (&self.gpu.device.kernels, self.queue.stream);
        if let Some(bulk) = self.bulk.take() {
            // SAFETY: the caller of `run` vouches for the addresses.
            return unsafe { kernels.run_bulk(stream, self.launch, bulk) };
        }
        if self.moves.is_empty() {
            return Ok(());
        }
        // Parked blocks hold their SMs, which the kernels that would release them may need.
        let parked: u32 =
            self.moves.iter().filter(|(one, _)| one.awaited != 0).map(|(one, _)| one.blocks).sum();
        if parked > self.gpu.parked_blocks {
            for (one, _) in self.moves.iter_mut().filter(|(one, _)| one.awaited != 0) {
                one.blocks = (one.blocks * self.gpu.parked_blocks / parked).max(1);
            }
        }
        self.launch.number = LAUNCHES.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller of `run` vouches for the addresses.
        let launched = unsafe { kernels.run(stream, self.launch, &self.moves) };
        self.moves.clear();
        launched
    }

    fn memops(&mut self) -> Result<&mut Memops> {
        self.flush_kernels()?;
        Ok(&mut self.memops)
    }

    fn park(&mut self) -> Result<&mut Memops> {
        self.mark()?;
        self.has_unwatched_wait = true;
        self.launch.wary = 1;
        self.memops()
    }

    fn wait_without_sms(&mut self, flag: u64, value: u64) -> Result<()> {
        if self.waits == Waits::OnTheHost {
            // SAFETY: the caller of `run` vouches that this is a live flag, and flags are in host memory.
            let flag = unsafe { &*(flag as *const Flag) };
            return self.wait_on_the_host(&|| flag.lets_through(value));
        }
        let memops = self.park()?;
        memops.wait(flag, value);
        memops.wait(flag + Flag::GATE_OFFSET as u64, 0);
        Ok(())
    }

    fn wait_on_the_host(&mut self, over: &dyn Fn() -> bool) -> Result<()> {
        let stream = self.queue.stream;
        self.park()?.flush(stream)?;
        poll_until(|| {
            (self.meanwhile)();
            over()
        });
        Ok(())
    }
}

/// Takes a wait, a copy and a raise off the front of `steps`, as far as they are there. `blocks` only says whether
/// the move copies.
fn fuse(steps: &mut &[Step], bindings: &Bindings) -> (Move, Lay) {
    let ticket = Mirror::ticket(bindings.ticket);
    let mut fused = Move { flag: bindings.own_gate, ticket, scratch: bindings.scratch, ..Move::default() };
    if let [Step::Wait(signal, value), rest @ ..] = *steps {
        fused = Move { flag: bindings.flag(*signal), awaited: *value, busy: bindings.busy, ..fused };
        fused.flag_mirror = if *value == UP { bindings.mirror(*signal) } else { 0 };
        fused.options = if fused.flag_mirror != 0 { bindings.lease } else { 0 };
        *steps = rest;
    }
    let mut lay = Lay::default();
    if let [copy @ (Step::Copy { span, .. } | Step::Deliver(span)), rest @ ..] = *steps {
        let (from, to) =
            if let Step::Copy { from, to, .. } = *copy { (from, to) } else { (Place::Bounce, Place::Buffer) };
        lay = bindings.lay(from, to, *span);
        let offset = if lay.is_some() { 0 } else { span.offset };
        [fused.from, fused.to] = [from, to].map(|place| bindings.places[place as usize] + offset);
        if let Step::Deliver(_) = copy {
            (fused.from_host_landing, fused.from) = (fused.from, bindings.device_landing + offset);
            fused.raised = span.offset;
            fused.options |= kernels::DELIVERS;
        }
        fused.len = span.len;
        fused.blocks = 1;
        fused.options |= if bindings.over_the_bus { kernels::FAR } else { 0 };
        *steps = rest;
    }
    if let [Step::Raise(signal, value), rest @ ..] = *steps {
        (fused.raise, fused.raised) = (bindings.flag(*signal), *value);
        fused.raise_mirror = if *value >= UP { bindings.mirror(*signal) } else { 0 };
        fused.raised_mirror = Mirror::value(bindings.ticket, *value);
        *steps = rest;
    }
    (fused, lay)
}

#[cfg(test)]
mod tests {
    use streamwire_proto::route::{Memory, Target};

    use super::*;

    #[test]
    fn a_direct_push_is_one_move() {
        let plan = Plan::push(Memory::Device, 4096, Target::Buffer, 8192);
        let bindings = Bindings {
            places: [100, 200, 0],
            flags: [1, 2, 3, 4],
            mirrors: [5, 6],
            ticket: 7,
            ..Bindings::default()
        };
        let mut steps = &plan.moves[..];
        let (fused, _) = fuse(&mut steps, &bindings);
        assert!(steps.is_empty());
        assert_eq!((fused.flag, fused.flag_mirror, fused.awaited), (1, 5, UP));
        assert_eq!((fused.from, fused.to, fused.len), (100, 200, 4096));
        assert_eq!((fused.raise, fused.raise_mirror, fused.raised_mirror), (2, 6, 7 << 26));
    }
}
