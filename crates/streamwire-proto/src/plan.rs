//! The steps of each end of a routed message.

use crate::route::{Landings, Memory, Offer, Path, Target, needs_bounce};
use crate::slot::UP;
use crate::step::Place::{Bounce, Buffer, Window};
use crate::step::Signal::{Done, Ready, Relay};
use crate::step::Step::{Deliver, Raise, Share, Transmit, Wait};
use crate::step::{Place, Span, Step, Steps, chunks, delivered, slices};

/// The processor that touches an operation's own buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Worker {
    #[default]
    Cpu,
    Gpu,
}

/// Everything that one end does for one message. The [schedule](crate::schedule) says where and when.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Its steps start only once the operation's stream has reached it.
    pub worker: Worker,
    /// CPU steps. They run beside those of other operations and never hold them up.
    pub cpu: Steps,
    /// GPU steps that wait for nothing.
    pub announce: Steps,
    /// GPU steps that wait, and that something else waits for.
    pub moves: Steps,
    /// GPU steps that wait, and that nothing but the operation's completion waits for.
    pub finish: Steps,
}

fn copy(from: Place, to: Place, span: Span) -> Step {
    Step::Copy { from, to, span }
}

/// Chunks overlap the two trips over the bus that a stop in host memory takes. Device memory needs none.
fn spans(via: Memory, len: u64, whole: u64) -> impl Iterator<Item = (Span, u64)> {
    let single = (via == Memory::Device).then_some((Span { offset: 0, len }, UP));
    single.into_iter().chain(chunks(len, whole).take_while(move |_| single.is_none()))
}

/// How `worker` cuts a staged message that it copies to or from a window in `via`.
fn staged(worker: Worker, via: Memory, len: u64) -> impl Iterator<Item = (Span, u64)> {
    let is_fine = worker == Worker::Cpu && via == Memory::Shared;
    let (fine, coarse) = (is_fine.then(|| slices(len)), (!is_fine).then(|| spans(via, len, len)));
    fine.into_iter().flatten().chain(coarse.into_iter().flatten())
}

impl Plan {
    fn by(worker: Worker) -> Self {
        Self { worker, ..Self::default() }
    }

    /// A plan for the processor that copies between `own` memory and the next stop on the way to `window`.
    fn between(own: Memory, window: Memory) -> Self {
        let gpu = own == Memory::Device || (own == Memory::Shared && window == Memory::Device);
        Self::by(if gpu { Worker::Gpu } else { Worker::Cpu })
    }

    /// Every GPU step, in the order of the phases.
    pub fn gpu_steps(&self) -> impl Iterator<Item = &Step> {
        self.announce.iter().chain(&self.moves).chain(&self.finish)
    }

    /// The worker's list for steps that wait for nothing.
    fn outbound(&mut self) -> &mut Steps {
        if self.worker == Worker::Gpu { &mut self.announce } else { &mut self.cpu }
    }

    /// A send that opens a window for its receiver to fetch from.
    pub fn offer(own: Memory, len: u64, offer: Offer) -> Self {
        let mut plan = Self::between(own, offer.memory);
        match (offer.path, plan.worker) {
            (Path::Direct, Worker::Cpu) => plan.cpu.extend_from_slice(&[Raise(Ready, UP), Share(len)]),
            (Path::Direct, Worker::Gpu) => {
                plan.announce.push(Raise(Ready, UP));
                plan.finish.push(Wait(Done, UP));
            }
            _ => {
                for (span, value) in staged(plan.worker, offer.memory, len) {
                    plan.outbound().extend_from_slice(&[copy(Buffer, Window, span), Raise(Ready, value)]);
                }
            }
        }
        plan
    }

    /// A send over a link that shares no memory. Its receiver fetches from a pageable, staged window.
    pub fn transmit(own: Memory, len: u64) -> Self {
        let mut plan = Self::between(own, Memory::Shared);
        for (span, value) in chunks(len, len) {
            if plan.worker == Worker::Gpu {
                plan.announce.extend_from_slice(&[copy(Buffer, Bounce, span), Raise(Relay, value)]);
                plan.cpu.extend_from_slice(&[Wait(Relay, value), Transmit(Bounce, span, value)]);
            } else {
                plan.cpu.push(Transmit(Buffer, span, value));
            }
        }
        plan
    }

    /// The same for a host buffer that is not contiguous.
    pub fn pack_and_transmit(len: u64) -> Self {
        let mut plan = Self::by(Worker::Cpu);
        for (span, value) in chunks(len, len) {
            plan.cpu.extend_from_slice(&[copy(Buffer, Bounce, span), Transmit(Bounce, span, value)]);
        }
        plan
    }

    /// A receive that fetches from its sender's window.
    pub fn fetch(own: Memory, len: u64, offer: Offer) -> Self {
        let mut plan = Self::between(own, offer.memory);
        let direct = offer.path == Path::Direct;
        if needs_bounce(own, offer.memory) {
            let (first, second) = match plan.worker {
                Worker::Gpu => (&mut plan.cpu, &mut plan.finish),
                Worker::Cpu => (&mut plan.moves, &mut plan.cpu),
            };
            for (span, value) in chunks(len, len) {
                let ready = if direct || offer.memory == Memory::Device { UP } else { value };
                first.extend_from_slice(&[
                    Wait(Ready, ready),
                    copy(Window, Bounce, span),
                    Raise(Relay, value),
                ]);
                second.extend_from_slice(&[Wait(Relay, value), copy(Bounce, Buffer, span)]);
            }
            first.extend(direct.then_some(Raise(Done, UP)));
        } else if !direct {
            let steps = if plan.worker == Worker::Gpu { &mut plan.finish } else { &mut plan.cpu };
            for (span, value) in staged(plan.worker, offer.memory, len) {
                steps.extend_from_slice(&[Wait(Ready, value), copy(Window, Buffer, span)]);
            }
        } else if plan.worker == Worker::Gpu {
            plan.moves.extend_from_slice(&[
                Wait(Ready, UP),
                copy(Window, Buffer, Span { offset: 0, len }),
                Raise(Done, UP),
            ]);
        } else {
            plan.cpu.extend_from_slice(&[Wait(Ready, UP), Share(len)]);
        }
        plan
    }

    /// A receive into device memory that comes first, with kernels to run its steps.
    pub fn expect(landings: Landings) -> Self {
        let mut plan = Self::by(Worker::Gpu);
        plan.announce.extend((landings.path == Path::Direct).then_some(Raise(Ready, UP)));
        let (via, len) = landings
            .device
            .map_or((Memory::Shared, landings.host), |len| (Memory::Device, len.max(landings.host)));
        for (span, value) in spans(via, len, len) {
            plan.finish.extend_from_slice(&[Wait(Done, value), Deliver(span)]);
        }
        plan
    }

    /// The same without kernels. It has only a host landing, of length `capacity`, and copies `len` bytes of it:
    /// all of them, unless the message's length is known by the time that these steps are queued.
    pub fn expect_in_host_landing(len: u64, capacity: u64) -> Self {
        let mut plan = Self::by(Worker::Gpu);
        for (span, value) in chunks(len, capacity) {
            plan.finish.extend_from_slice(&[Wait(Done, value), copy(Bounce, Buffer, span)]);
        }
        plan
    }

    /// A send that delivers to a window, of length `capacity`, of a receive that came first.
    pub fn push(own: Memory, len: u64, target: Target, capacity: u64) -> Self {
        let mut plan = Self::between(own, target.memory());
        let last = Raise(Done, delivered(target, len));
        if target == Target::Buffer {
            plan.moves.push(Wait(Ready, UP));
        }
        if needs_bounce(own, target.memory()) {
            for (span, value) in chunks(len, len) {
                plan.cpu.extend_from_slice(&[copy(Buffer, Bounce, span), Raise(Relay, value)]);
                plan.moves.extend_from_slice(&[Wait(Relay, value), copy(Bounce, Window, span)]);
            }
            plan.moves.push(last);
        } else {
            let steps = if target == Target::Buffer { &mut plan.moves } else { plan.outbound() };
            for (span, value) in spans(target.memory(), len, capacity) {
                steps.extend_from_slice(&[
                    copy(Buffer, Window, span),
                    if value == UP { last } else { Raise(Done, value) },
                ]);
            }
        }
        plan
    }

    /// The CPU steps that bring a [transmitted](Self::transmit) message to a landing, of length `capacity`, of a
    /// receive that came first. `Ready` is the message's flag, and `Done` the receive's.
    pub fn forward(len: u64, target: Target, capacity: u64) -> Steps {
        let mut steps = Steps::new();
        for (span, value) in spans(target.memory(), len, capacity) {
            let covers = |(chunk, _): &(Span, u64)| chunk.range().end >= span.range().end;
            steps.extend_from_slice(&[
                Wait(Ready, chunks(len, len).find(covers).map_or(UP, |(_, ready)| ready)),
                copy(Window, Bounce, span),
                Raise(Done, if value == UP { delivered(target, len) } else { value }),
            ]);
        }
        steps
    }

    /// A receive into host memory of a message that has wholly arrived in its window.
    pub fn unpack(len: u64) -> Self {
        let mut plan = Self::by(Worker::Cpu);
        plan.cpu.push(copy(Window, Buffer, Span { offset: 0, len }));
        plan
    }
}
