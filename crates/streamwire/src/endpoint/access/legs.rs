//! An access on a CUDA stream: kernels or engine copies where a GPU can reach both ends, and otherwise a CPU's
//! [`Carry`], with pinned memory in between if one end is on a GPU.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use streamwire_proto::route::Memory;

use super::attachment::Attachment;
use super::carry::{Carry, Patch};
use super::note::Grip;
use super::relay::Relay;
use crate::buffer::area::Area;
use crate::buffer::storage::{Location, Storage};
use crate::cuda::access::{Caution, DOOR_LEN, Put, Walked};
use crate::cuda::engine;
use crate::cuda::gpu::Counter;
use crate::cuda::script::Script;
use crate::endpoint::Endpoint;
use crate::endpoint::reserve::{Reserved, Walk};
use crate::error::Result;
use crate::link::segment::Segment;

/// The most bytes that stop in pinned memory at a time.
const BOUNCE: u64 = 16 << 20;
/// Contiguous bytes are the driver's to copy from this length on: to or from host memory, and between GPU memories.
const ENGINE_FROM: [u64; 2] = [64 << 10, 32 << 20];

/// What the accesses on one stream use in turn, or one in a graph by itself.
#[derive(Default)]
pub(super) struct Kit {
    in_graph: bool,
    pub relay: OnceLock<Relay<Carry>>,
    counter: OnceLock<Counter>,
    bounce: Mutex<Option<Arc<Reserved<Segment>>>>,
}

impl Kit {
    pub fn for_graph() -> Self {
        Self { in_graph: true, ..Self::default() }
    }

    fn bounce(&self, endpoint: &Endpoint, len: u64) -> Result<Arc<Reserved<Segment>>> {
        let (len, mut bounce) = (len.min(BOUNCE), self.bounce.lock());
        if let Some(bounce) = bounce.as_ref().filter(|bounce| bounce.len >= len) {
            return Ok(Arc::clone(bounce));
        }
        // Cleared, since copies from it go ahead after a failure.
        let block = endpoint.reserve_zeros(if self.in_graph { len } else { len.next_power_of_two() })?;
        block.memory.pin().map(|()| Arc::clone(bounce.insert(Arc::new(block))))
    }
}

fn get_or_make<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get().map_or_else(|| make().map(|made| cell.get_or_init(|| made)), Ok)
}

/// What an access needs until it is over.
pub(super) struct Kept {
    _storage: Option<Arc<Storage>>,
    pub kit: Arc<Kit>,
    /// Of the near end and the far one.
    walks: [Option<Walk>; 2],
    bounce: Option<Arc<Reserved<Segment>>>,
}

impl Kept {
    pub fn new(storage: Option<Arc<Storage>>, kit: &Arc<Kit>) -> Self {
        Self { _storage: storage, kit: Arc::clone(kit), walks: [None, None], bounce: None }
    }
}

const NEAR: usize = 0;
const FAR: usize = 1;

pub(super) struct Legs<'a> {
    endpoint: &'a Endpoint,
    attachment: &'a Attachment,
    carry: &'a Carry,
    /// Whether a GPU copies to or from each end.
    by_gpu: [bool; 2],
    on_device: [bool; 2],
    /// Kernels go through the region's door.
    door: bool,
    pub kept: Kept,
}

impl<'a> Legs<'a> {
    /// Gets all that may fail to be had. The context must be current.
    pub fn new(
        endpoint: &'a Endpoint,
        attachment: &'a Attachment,
        carry: &'a Carry,
        near: &Location,
        mut kept: Kept,
        door: bool,
    ) -> Result<Self> {
        let (mapping, len) = (attachment.mapping(), carry.positions.end);
        let memories = [near.memory(), mapping.memory.memory()];
        let on_device = memories.map(|memory| memory == Memory::Device && len > 0);
        let by_gpu = memories.map(|memory| memory != Memory::Pageable && on_device.contains(&true));
        if by_gpu[NEAR] != by_gpu[FAR] || on_device[NEAR] && on_device[FAR] && mapping.is_out_of_engines_reach
        {
            kept.bounce = Some(kept.kit.bounce(endpoint, len)?);
        }
        for (end, patch) in [&carry.near, &carry.far].into_iter().enumerate().filter(|&(end, _)| by_gpu[end])
        {
            kept.walks[end] = patch.shape.as_ref().map_or(Ok(None), |shape| endpoint.walk(shape))?;
        }
        if let (Location::Shared(segment), true) = (near, by_gpu[NEAR]) {
            segment.pin()?;
        }
        by_gpu[FAR].then(|| mapping.memory.pin()).transpose()?;
        Ok(Self { endpoint, attachment, carry, by_gpu, on_device, door, kept })
    }

    /// What a foreign graph with these legs can do to a region that has been revoked.
    pub fn grip(&self) -> Grip {
        match (self.door, self.by_gpu[FAR]) {
            (true, _) => Grip::AtTheDoor,
            (_, true) => Grip::Unstoppable,
            _ => Grip::Nothing,
        }
    }

    pub fn write(&self, script: &mut Script<'_>) -> Result<()> {
        let (len, puts) = (self.carry.positions.end, self.carry.what.sends);
        let ends = [NEAR, FAR].map(|end| {
            let area = [&self.carry.near, &self.carry.far][end].area();
            Walked { area, walk: self.kept.walks[end].as_ref().map_or(0, Walk::address) }
        });
        let Some(bounce) = &self.kept.bounce else {
            return match self.by_gpu[NEAR] {
                true => self.copy(script, ends, self.on_device, 0..len, true),
                false if len == 0 && !self.carry.flushes => self.signal(script),
                false => self.hand_over(script, self.carry.clone()),
            };
        };
        for start in (0..len).step_by(BOUNCE as usize) {
            let (positions, stop) = (start..len.min(start + BOUNCE), Area::holding(start, bounce.address()));
            for end in if puts { [NEAR, FAR] } else { [FAR, NEAR] } {
                let is_last = positions.end == len && (end == FAR) == puts;
                if self.by_gpu[end] {
                    let (mut ends, mut on_device) = (ends, self.on_device);
                    (ends[1 - end], on_device[1 - end]) = (Walked::plain(stop), false);
                    self.copy(script, ends, on_device, positions.clone(), is_last)?;
                    continue;
                }
                let signal = self.carry.signal.filter(|_| is_last);
                let mut carry = Carry {
                    positions: positions.clone(),
                    signal,
                    far_is_here: end == NEAR,
                    ..self.carry.clone()
                };
                *(if end == NEAR { &mut carry.far } else { &mut carry.near }) =
                    Patch { address: stop.address, shape: None };
                self.hand_over(script, carry)?;
            }
        }
        Ok(())
    }

    fn hand_over(&self, script: &mut Script<'_>, carry: Carry) -> Result<()> {
        let kit = &self.kept.kit;
        let relay = get_or_make(&kit.relay, || Relay::new(self.endpoint, kit.in_graph))?;
        // A relay that is new may have missed the release.
        self.attachment.fuse.outcome()?;
        relay.hand_over(self.endpoint, script, carry)
    }

    /// Gives the signal, if there is one, after what has been queued.
    fn signal(&self, script: &mut Script<'_>) -> Result<()> {
        match (self.carry.signal, &self.attachment.mapping().link) {
            (None, _) => Ok(()),
            (_, Some(_)) => self.launch(script, Put::default(), true),
            (_, None) => self.hand_over(script, Carry { positions: 0..0, ..self.carry.clone() }),
        }
    }

    /// If it `is_last`, the signal follows.
    fn copy(
        &self,
        script: &mut Script<'_>,
        ends: [Walked<'_>; 2],
        on_device: [bool; 2],
        positions: Range<u64>,
        is_last: bool,
    ) -> Result<()> {
        let [from, to] = if self.carry.what.sends { ends } else { [ends[FAR], ends[NEAR]] };
        let within_gpus = on_device == [true; 2];
        let is_long = positions.end - positions.start >= ENGINE_FROM[usize::from(within_gpus)];
        if !script.gpu.has_kernels() || is_long && !self.door && from.walk | to.walk == 0 {
            script.flush()?;
            // SAFETY: the call has checked the bounds, what it keeps outlasts the stream's work, and the owner keeps
            // the region until the attachment's flights are over.
            unsafe { engine::copy(script.stream, from.area, to.area, positions) }?;
            return if is_last { self.signal(script) } else { Ok(()) };
        }
        let fuses = is_last && (self.carry.signal.is_none() || self.attachment.mapping().link.is_some());
        self.launch(script, Put::copy(from, to, positions, !within_gpus), fuses)?;
        if is_last && !fuses { self.signal(script) } else { Ok(()) }
    }

    /// If it `is_last`, the kernel gives the signal and ends the call.
    fn launch(&self, script: &mut Script<'_>, mut put: Put, is_last: bool) -> Result<()> {
        let (gpu, signal) = (script.gpu, self.carry.signal.filter(|_| is_last));
        put.far |= u64::from(gpu.has_far_peers);
        let counts_blocks = self.door || signal.is_some() || is_last && !script.is_captured();
        let counter =
            counts_blocks.then(|| get_or_make(&self.kept.kit.counter, || gpu.counter())).transpose()?;
        put.blocks_done = counter.map_or(0, Counter::address);
        let link = self.attachment.mapping().link.as_ref().filter(|_| self.door || signal.is_some());
        if let Some(((door, mirrors), counter)) = link.zip(counter) {
            let fuse = &self.attachment.fuse;
            put.caution = Caution::new(gpu, fuse.address()?, counter, self.door || fuse.has_failed());
            put.door = if self.door { *door } else { 0 };
            if let Some(offset) = signal.map(|signal| 8 * signal as u64) {
                (put.counter, put.mirror) = (door + DOOR_LEN + offset, mirrors.address() as u64 + offset);
            }
        }
        script.launch(is_last, |stream, stamp| {
            put.stamp = stamp;
            // SAFETY: as for an engine's copy, and the owner keeps the door and the mirrors until the attachment leaves.
            unsafe { put.launch(gpu, stream) }
        })
    }
}
