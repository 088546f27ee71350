//! The slots and staging memory that operations borrow.

use std::sync::Arc;

use streamwire_proto::route::Memory;
use streamwire_proto::slot::Window;

use super::pool::{Block, Pool};
use super::reserve::Walk;
use crate::config::{Config, show_size};
use crate::cuda::gpu::Exported;
use crate::cuda::mappings::Export;
use crate::error::Error;
use crate::link::prefetch::prefetch;
use crate::link::segment::Segment;
use crate::link::shared::{SLOTS, Shared};
use crate::ucx::Extent;

/// Why a call cannot go on just now.
pub(super) enum Stall {
    /// Another rank holds a board, or has yet to empty a ring. That passes without this rank's help.
    Peer,
    /// A pool needs another arena for a block of this length.
    Grow(Memory, u64),
    Limit(Limit),
    /// It never will.
    Fail(Error),
}

impl From<Error> for Stall {
    fn from(error: Error) -> Self {
        Self::Fail(error)
    }
}

#[derive(Clone, Copy)]
pub(super) enum Limit {
    Staging,
    Unreceived,
    Slots,
    Operations,
}

impl Limit {
    pub fn describe(self, config: &Config) -> String {
        match self {
            Self::Staging => format!(
                "staging_limit ({}) is reached by messages that are not received yet",
                show_size(&config.staging_limit)
            ),
            Self::Unreceived => format!("unreceived_limit ({} messages) is reached", config.unreceived_limit),
            Self::Slots => format!("the limit of {SLOTS} unfinished or unreceived transfers is reached"),
            Self::Operations => {
                format!("the limit of {} open operations is reached", streamwire_proto::board::ENTRIES)
            }
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Needs {
    pub slot: bool,
    pub host: Option<u64>,
    pub device: Option<u64>,
}

impl Needs {
    /// With its block in device memory instead of host memory.
    pub fn on_device_if(self, on_device: bool) -> Self {
        if on_device { Self { host: None, device: self.host, ..self } } else { self }
    }
}

/// What one operation has borrowed.
#[derive(Default)]
pub(super) struct Kit {
    pub slot: Option<u32>,
    pub host: Option<Block<Segment>>,
    pub device: Option<Block<Exported>>,
    /// Keeps the export of the operation's own buffer from being withdrawn.
    pub export: Option<Arc<Export>>,
    /// That of the operation's own buffer.
    pub walk: Option<Walk>,
    /// Its share of `staging_limit`.
    staged: u64,
}

impl Block<Segment> {
    pub fn address(&self) -> usize {
        self.memory.address + self.offset as usize
    }

    pub fn window(&self) -> Window {
        self.memory.window(self.address(), self.len)
    }
}

impl Block<Exported> {
    pub fn address(&self) -> u64 {
        self.memory.memory.address() + self.offset
    }

    pub fn window(&self) -> Window {
        self.memory.export.window(self.address(), self.len)
    }

    /// Its first `len` bytes, for the network.
    pub fn extent(&self, len: u64) -> Extent {
        let registration =
            Some(Arc::clone(self.memory.registration.as_ref().expect("gpudirect registers staging")));
        Extent { address: self.address() as usize, len: len as usize, registration }
    }
}

#[derive(Default)]
pub(super) struct Stock {
    pub host: Pool<Segment>,
    pub device: Pool<Exported>,
    free_slots: Vec<u32>,
    slots_used: u32,
    staged: u64,
}

impl Stock {
    /// The share of `staging_limit` that a message or block takes, if there is room for it. Short ones are bounded
    /// by their number instead, so that a long message never keeps them out.
    pub fn admit(&self, len: u64, config: &Config) -> Result<u64, Stall> {
        let share = if len > config.eager_limit { len } else { 0 };
        let fits = share == 0 || self.staged == 0 || self.staged + share <= config.staging_limit;
        if fits { Ok(share) } else { Err(Stall::Limit(Limit::Staging)) }
    }

    /// Whether a message that need not be staged may be. Half of `staging_limit` is kept for those that must.
    pub fn can_spare(&self, len: u64, config: &Config) -> bool {
        self.staged + len <= config.staging_limit / 2
    }

    /// Counts a share that is staged at the other end of a link.
    pub fn charge(&mut self, share: u64) {
        self.staged += share;
    }

    pub fn refund(&mut self, share: u64) {
        self.staged -= share;
    }

    pub fn has_staged(&self) -> bool {
        self.staged > 0
    }

    /// Takes all that is needed, or nothing.
    pub fn take(&mut self, needs: Needs, config: &Config, shared: &Shared) -> Result<Kit, Stall> {
        let mut kit =
            Kit { staged: self.admit(needs.host.max(needs.device).unwrap_or(0), config)?, ..Kit::default() };
        self.charge(kit.staged);
        match self.fill(&mut kit, needs) {
            Ok(()) => {
                kit.slot.inspect(|&slot| _ = shared.slot(slot).reset());
                Ok(kit)
            }
            Err(stall) => {
                self.give_back(kit);
                Err(stall)
            }
        }
    }

    /// Fetches the slot that will be taken next, from the cache of the peer that last visited it.
    pub fn prefetch_slot(&self, shared: &Shared) {
        self.free_slots.last().inspect(|&&slot| prefetch::<true, _>(shared.slot(slot)));
    }

    fn fill(&mut self, kit: &mut Kit, needs: Needs) -> Result<(), Stall> {
        if needs.slot {
            let fresh =
                || ((self.slots_used as usize) < SLOTS).then(|| (self.slots_used, self.slots_used += 1).0);
            kit.slot = Some(self.free_slots.pop().or_else(fresh).ok_or(Stall::Limit(Limit::Slots))?);
        }
        kit.host =
            needs.host.map(|len| self.host.take(len).ok_or(Stall::Grow(Memory::Shared, len))).transpose()?;
        kit.device = needs
            .device
            .map(|len| self.device.take(len).ok_or(Stall::Grow(Memory::Device, len)))
            .transpose()?;
        Ok(())
    }

    pub fn give_back(&mut self, kit: Kit) {
        self.refund(kit.staged);
        self.free_slots.extend(kit.slot);
        kit.host.into_iter().for_each(|block| self.host.give_back(block));
        kit.device.into_iter().for_each(|block| self.device.give_back(block));
    }
}
