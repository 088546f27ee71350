//! The library's memory that counts against no limit, because it is held for long or is small: what persistent
//! requests and regions need, and the walks of layouts.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use streamwire_proto::shape::{Shape, WALK_HEAD};
use streamwire_proto::slot::Window;

use super::Endpoint;
use super::pool::{Block, Pool};
use crate::cuda::gpu::{Exported, Gpu};
use crate::error::Result;
use crate::link::segment::Segment;

/// Hands out blocks of one kind of memory.
pub(super) struct Reserve<M> {
    pool: Mutex<Pool<M>>,
    /// The rank has left, and cannot learn when its peers are through with a block.
    sealed: AtomicBool,
}

impl<M> Default for Reserve<M> {
    fn default() -> Self {
        Self { pool: Mutex::default(), sealed: AtomicBool::new(false) }
    }
}

impl<M> Reserve<M> {
    pub fn seal(&self) {
        self.sealed.store(true, Ordering::Release);
    }

    /// The pool is unlocked while it grows, since that may call CUDA.
    fn take(self: &Arc<Self>, len: u64, grow: impl Fn(u64) -> Result<Arc<M>>) -> Result<Reserved<M>> {
        loop {
            if let Some(block) = self.pool.lock().take(len) {
                let (reserve, condemned) = (Arc::clone(self), AtomicBool::new(false));
                return Ok(Reserved { block: Some(block), reserve, condemned });
            }
            let arena = self.pool.lock().plan_growth(len, u64::MAX);
            let memory = grow(arena)?;
            self.pool.lock().add(memory, arena);
        }
    }
}

/// A block, with whatever it last held. Dropping it gives it back, and makes no CUDA call.
pub(super) struct Reserved<M> {
    /// Taken only on drop.
    block: Option<Block<M>>,
    reserve: Arc<Reserve<M>>,
    condemned: AtomicBool,
}

impl<M> Reserved<M> {
    /// Keeps it from being used again, because something may yet write to it.
    pub fn condemn(&self) {
        self.condemned.store(true, Ordering::Release);
    }
}

impl Reserved<Segment> {
    /// For a block that is only ever used as such words.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the block is aligned, this long and mapped for as long as `self` lives.
        unsafe { std::slice::from_raw_parts(self.address() as *const AtomicU64, self.len as usize / 8) }
    }
}

impl<M> std::ops::Deref for Reserved<M> {
    type Target = Block<M>;

    fn deref(&self) -> &Block<M> {
        self.block.as_ref().expect("it is taken only on drop")
    }
}

impl<M> Drop for Reserved<M> {
    fn drop(&mut self) {
        let is_free = !*self.condemned.get_mut() && !self.reserve.sealed.load(Ordering::Acquire);
        if let Some(block) = self.block.take().filter(|_| is_free) {
            let mut pool = self.reserve.pool.lock();
            pool.give_back(block);
            pool.trim(0);
        }
    }
}

/// A shape as kernels read it, in pinned memory.
pub(super) struct Walk(pub Reserved<Segment>);

impl Walk {
    /// That of its head.
    pub fn address(&self) -> u64 {
        self.0.address() as u64 + self.0.len - 8 * WALK_HEAD as u64
    }

    pub fn window(&self) -> Window {
        self.0.memory.window(self.address() as usize, 0)
    }
}

impl Endpoint {
    pub(super) fn reserve_host(&self, len: u64) -> Result<Reserved<Segment>> {
        self.host_reserve.take(len, |len| self.shared.file.extend(len))
    }

    pub(super) fn reserve_zeros(&self, len: u64) -> Result<Reserved<Segment>> {
        let block = self.reserve_host(len)?;
        // SAFETY: the block is this long, and nothing else has it.
        unsafe { std::ptr::write_bytes(block.address() as *mut u8, 0, len as usize) };
        Ok(block)
    }

    pub(super) fn reserve_device(&self, gpu: &Gpu, len: u64) -> Result<Reserved<Exported>> {
        self.device_reserve.take(len, |len| gpu.allocate(len as usize, &self.shared).map(Arc::new))
    }

    /// `None` if the rank has no kernels to read it.
    pub(super) fn walk(&self, shape: &Shape) -> Result<Option<Walk>> {
        let Some(gpu) = self.gpu.as_ref().filter(|gpu| gpu.has_kernels()) else { return Ok(None) };
        let block = self.reserve_host(8 * shape.walk_len() as u64)?;
        if !block.memory.is_pinned() {
            gpu.device.bind().and_then(|()| block.memory.pin())?;
        }
        // SAFETY: the block is aligned and this long, and nothing else has it.
        shape.write_walk(unsafe {
            std::slice::from_raw_parts_mut(block.address() as *mut u64, shape.walk_len())
        });
        Ok(Some(Walk(block)))
    }
}
