//! Finds where the places and flags of an operation's steps are, for its GPU.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use streamwire_proto::route::Memory;
use streamwire_proto::schedule::{Form, Order};
use streamwire_proto::slot::{Flag, Slot, Window};
use streamwire_proto::step::{Place, Step};

use super::Endpoint;
use super::op::{Op, Role, Spot, Transfer, Visit};
use super::reserve::Walk;
use crate::buffer::storage::Location;
use crate::cuda::gpu::{Gpu, Waits};
use crate::cuda::import::Import;
use crate::cuda::kernels::{GAVE_LEASE, Mirror, TAKES_LEASE};
use crate::cuda::submission::Bindings;
use crate::error::Result;
use crate::link::peer::Peer;
use crate::link::segment::Segment;

/// What the bindings lack until a call has pinned or mapped it. In the steady state that is nothing.
#[derive(Default)]
pub(super) struct Unbound {
    pins: Vec<Arc<Segment>>,
    peer: u32,
    window: Option<Window>,
    /// The walk of that window, in the peer's shared memory.
    walk: Option<Window>,
    /// The peer's mirrors. Until they are mapped, the bindings hold offsets into them, plus one.
    mirrors: Option<Window>,
}

impl Unbound {
    pub fn is_empty(&self) -> bool {
        self.pins.is_empty() && self.window.is_none() && self.walk.is_none() && self.mirrors.is_none()
    }

    fn pin(&mut self, segment: &Arc<Segment>) {
        if !segment.is_pinned() {
            self.pins.push(Arc::clone(segment));
        }
    }

    /// Makes the CUDA calls. The context must be current.
    pub fn resolve(
        self,
        endpoint: &Endpoint,
        gpu: &Gpu,
        bindings: &mut Bindings,
        import: &mut Option<Arc<Import>>,
    ) -> Result<()> {
        self.pins.iter().try_for_each(|segment| segment.pin())?;
        let Some(peer) = endpoint.peer(self.peer) else { return Ok(()) };
        if let Some(window) = self.window {
            (bindings.places[Place::Window as usize], *import) = gpu.mappings.import(peer, window)?;
        }
        if let Some(Spot::Mapped(address, segment)) =
            self.walk.map(|walk| Spot::of(walk, peer)).transpose()?
        {
            // It stays mapped until its owner gives it up, and is then unpinned only at a quiet moment.
            segment.pin()?;
            bindings.walks[Place::Window as usize] = address as u64;
        }
        if let Some(table) = self.mirrors {
            let mapped = gpu.mappings.import(peer, table)?;
            let (base, _) = endpoint.mirrors_of(peer.rank).get_or_init(|| mapped);
            bindings.mirrors =
                bindings.mirrors.map(|offset| offset.checked_sub(1).map_or(0, |offset| base + offset));
        }
        Ok(())
    }
}

fn address(flag: &Flag) -> u64 {
    std::ptr::from_ref(flag) as u64
}

impl Endpoint {
    fn polls_with(&self, peer: Option<&Arc<Peer>>) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| gpu.waits == Waits::InKernels)
            && peer.map_or(self.network.is_none(), |peer| peer.shares_mirrors)
    }

    /// Whether the first end raises `ready` in its mirror. On its own buffer that is a lease, which only a kernel
    /// of the same call can revoke.
    pub(super) fn mirrors_ready(&self, form: Form, peer: Option<&Arc<Peer>>, direct: bool) -> bool {
        self.polls_with(peer) && form.order == Order::CudaStream && (form.blocking || !direct)
    }

    /// Fills in the transfer's bindings as far as that takes no CUDA call.
    pub(super) fn bind(&self, op: &Op, transfer: &mut Transfer) -> Unbound {
        let mut unbound = Unbound::default();
        let (Some(gpu), Some(index)) = (&self.gpu, transfer.kit.slot) else { return unbound };
        let (own, own_mirror) = (self.shared.slot(index), gpu.mirror(index));
        let (host_block, device_block) = (transfer.kit.host.as_ref(), transfer.kit.device.as_ref());
        let on_host = |place| match place {
            Place::Buffer => op.bytes.location.memory() != Memory::Device,
            Place::Window => transfer.window.memory() != Memory::Device,
            Place::Bounce => true,
        };
        let (mut has_steps, mut over_the_bus) = (false, false);
        transfer.plan.gpu_steps().for_each(|step| {
            has_steps = true;
            over_the_bus |= match *step {
                Step::Copy { from, to, .. } => on_host(from) || on_host(to),
                Step::Deliver(_) => device_block.is_none(),
                _ => false,
            };
        });
        let place = |place| transfer.address_of(place, &op.bytes) as u64;
        let mut bindings = Bindings {
            places: [place(Place::Buffer), place(Place::Window), place(Place::Bounce)],
            walks: [transfer.kit.walk.as_ref().map_or(0, Walk::address), 0, 0],
            over_the_bus,
            flags: [address(&own.ready), address(&own.done), address(&own.relay), address(&own.finished)],
            own_gate: address(&own.done),
            scratch: own_mirror.map_or(0, Mirror::scratch),
            device_landing: device_block.map_or(0, |block| block.address()),
            ..Bindings::default()
        };
        if has_steps {
            host_block.inspect(|block| unbound.pin(&block.memory));
            if let Location::Shared(segment) = &op.bytes.location {
                unbound.pin(segment);
            }
            match (&transfer.visit, own_mirror) {
                (Some(Visit::Shared(..)), _) => {
                    transfer.import = self.bind_visitor(gpu, transfer, &mut bindings, &mut unbound)
                }
                (_, Some(mirror)) => self.bind_owner(op, transfer, (own, mirror), &mut bindings),
                (_, None) => {}
            }
        }
        transfer.bindings = bindings;
        unbound
    }

    fn bind_owner(
        &self,
        op: &Op,
        transfer: &Transfer,
        (slot, mirror): (&Slot, Mirror),
        bindings: &mut Bindings,
    ) {
        let terms = slot.terms();
        let peer = op.what.peer.and_then(|rank| self.peer(rank));
        // A CPU that delivers raises no mirror. A lease needs one, to learn that its taker is through.
        let likely = transfer.role == Role::Expect
            && !terms.mirrors_ready
            && peer.is_some_and(|peer| peer.sends_by_cpu.load(Ordering::Relaxed));
        let by_cpu = likely || transfer.payload.is_some() || transfer.visit.is_some();
        let done = !by_cpu && self.polls_with(peer);
        bindings.mirrors =
            [if terms.mirrors_ready { mirror.ready() } else { 0 }, if done { mirror.done() } else { 0 }];
        bindings.ticket = terms.ticket;
        bindings.lease = if terms.mirrors_ready && transfer.direct { GAVE_LEASE } else { 0 };
    }

    /// Returns what keeps the window mapped, if it is mapped already.
    fn bind_visitor(
        &self,
        gpu: &Gpu,
        transfer: &Transfer,
        bindings: &mut Bindings,
        unbound: &mut Unbound,
    ) -> Option<Arc<Import>> {
        let (Some(Visit::Shared(memory, index)), Some(peer)) = (&transfer.visit, &transfer.peer) else {
            return None;
        };
        let (slot, by_kernel) = (memory.slot(*index), transfer.enters_by_kernel(self));
        let terms = slot.terms();
        (unbound.peer, unbound.walk) =
            (peer.rank, (terms.has_walk && transfer.direct).then(|| slot.walk.get()).flatten());
        unbound.pin(&memory.slots);
        bindings.flags[..2].copy_from_slice(&[address(&slot.ready), address(&slot.done)]);
        (bindings.own_gate, bindings.ticket) = (address(&slot.ready), terms.ticket);
        bindings.busy = if by_kernel { slot.visitor_busy().as_ptr() as u64 } else { 0 };

        let known = self.mirrors_of(peer.rank).get().map(|&(base, _)| base);
        if known.is_none() && self.polls_with(Some(peer)) {
            unbound.mirrors = memory.control().mirrors.get();
        }
        if let Some(base) = known.or(unbound.mirrors.map(|_| 1)) {
            let mirror = Mirror(base + u64::from(*index) * Mirror::SIZE);
            let ready = terms.mirrors_ready && (by_kernel || !transfer.direct);
            bindings.mirrors = [if ready { mirror.ready() } else { 0 }, mirror.done()];
            bindings.lease = if ready && by_kernel { TAKES_LEASE } else { 0 };
        }

        match transfer.window {
            Spot::Mapped(_, ref segment) => unbound.pin(segment),
            Spot::Exported(window) => match gpu.mappings.imported(peer, window) {
                Some((address, import)) => {
                    bindings.places[Place::Window as usize] = address;
                    return import;
                }
                None => unbound.window = Some(window),
            },
            _ => {}
        }
        None
    }
}
