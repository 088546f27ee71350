//! Launches the kernels of `kernels/rounds.cu`, whose structures are repeated here and explained there and in the
//! device header.

use cudarc::driver::{DeviceRepr, sys};

use super::device::RawStream;
use super::gpu::Gpu;
use super::kernels::LAID_TILE;
use crate::error::Result;

/// Flags of a handle.
pub(crate) const SENDS: u64 = 1;
pub(crate) const MAY_LINK: u64 = 2;
pub(crate) const FAR: u64 = 4;
pub(crate) const PARTITIONED: u64 = 8;
pub(crate) const NULL_PEER: u64 = 16;
pub(crate) const WARY: u64 = 32;
pub(crate) const LAID: u64 = 64;

/// Acts of a task.
pub(crate) const START: u32 = 1;
pub(crate) const PREPARE: u32 = 2;
pub(crate) const ENTER: u32 = 4;
pub(crate) const COPY: u32 = 8;
pub(crate) const LEAVE: u32 = 16;
pub(crate) const CLOSE: u32 = 32;
pub(crate) const TEST: u32 = 64;
const PEEK: u32 = 128;

/// The most tasks in one launch.
pub(crate) const MANY: usize = 32;
/// The same for the kernels of short messages.
const FEW: usize = 16;
const THREADS: u32 = 512;
/// What one block copies of a buffer that several share.
const SLICE: u64 = 16 << 10;
/// What one warp copies at a time in a long copy.
const TILE: u64 = 8 << 10;
/// One block copies this much in the time that two more launches would take.
const LONG_FROM: u64 = 128 << 10;
/// The most blocks that wait together for a receive, and what they copy in that time.
const PARKED_BLOCKS: u32 = 32;
const SHARED_LONG_FROM: u64 = 2 << 20;
/// A message that has landed is worth two more launches to copy in while others are awaited.
const PEEK_FROM: u64 = 8 << 20;
const MOST_BLOCKS: u32 = 1 << 20;

/// Where in an end's state a word is that its kernels may use in place of their rank's.
pub(crate) const SPARE: u64 = 88;

/// The bytes of device memory that an end's state takes, with its cells.
pub(crate) fn state_len(partitions: usize) -> u64 {
    (256 + 48 * partitions as u64).next_multiple_of(256)
}

/// The bytes of a receiver's two landings.
pub(crate) fn landings_len(total: u64) -> u64 {
    2 * total.next_multiple_of(256)
}

/// What a kernel needs to mark or await the partitions of one request. Pass it by value, as the `sw_device_handle`
/// of `streamwire_device.cuh`. See [`Persistent::device_handle`](crate::Persistent::device_handle).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::NoUninit)]
#[repr(C)]
pub struct DeviceHandle {
    pub(crate) state: u64,
    pub(crate) desk: u64,
    pub(crate) data: u64,
    pub(crate) failure_seen: u64,
    pub(crate) unwatched: u64,
    pub(crate) size: u64,
    pub(crate) count: u64,
    pub(crate) flags: u64,
}

// SAFETY: it is plain words, in the layout that kernels expect.
unsafe impl DeviceRepr for DeviceHandle {}

/// Some acts on some partitions of one end.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Task {
    pub handle: DeviceHandle,
    pub acts: u32,
    pub first: u32,
    pub last: u32,
    pub blocks: u32,
}

impl Task {
    fn is(&self, flag: u64) -> bool {
        self.handle.flags & flag != 0
    }

    /// The bytes that it copies.
    fn len(&self) -> u64 {
        if self.acts & (COPY | TEST) == COPY {
            u64::from(self.last - self.first) * self.handle.size
        } else {
            0
        }
    }

    /// What one block copies of it, if several share it.
    fn slice(&self) -> u64 {
        if self.is(LAID) { LAID_TILE } else { SLICE }
    }

    /// How many turns of a warp a long copy takes.
    fn tiles(&self) -> u64 {
        match self.is(PARTITIONED) && !self.is(SENDS) && self.len() > 0 {
            true => u64::from(self.last - self.first) * self.handle.size.div_ceil(TILE),
            false => self.len().div_ceil(TILE),
        }
    }

    /// Whether its copy is worth a launch of its own. The blocks of a whole buffer's send never wait, so there may be
    /// any number of them.
    pub fn is_long(&self) -> bool {
        match self.is(PARTITIONED) {
            true => self.len() > LONG_FROM || self.tiles() > 64,
            false => !self.is(SENDS) && self.len() > SHARED_LONG_FROM,
        }
    }

    /// Whether it suits a kernel that takes whole rounds of up to `limit` bytes, in words of this size.
    fn is_short(&self, word: u64, limit: u64) -> bool {
        let DeviceHandle { data, size, .. } = self.handle;
        let is_plain = self.is(MAY_LINK) && !self.is(PARTITIONED) && self.acts & (PREPARE | TEST | PEEK) == 0;
        let is_whole = self.acts & (ENTER | LEAVE) == 0 || self.acts & COPY != 0;
        is_plain && is_whole && self.acts != 0 && size <= limit && (data | size).is_multiple_of(word)
    }
}

/// The stream's clock, and the values that a launch stores there. Zero is none.
#[derive(Clone, Copy, Default, bytemuck::NoUninit)]
#[repr(C)]
pub(crate) struct Stamp {
    pub clock: u64,
    pub reached: u64,
    pub finished: u64,
}

#[repr(C)]
struct Batch<const N: usize> {
    stamp: Stamp,
    count: u64,
    tasks: [Task; N],
}

/// The kernels, loaded on one GPU.
pub(super) struct Functions {
    pub tiny: sys::CUfunction,
    pub short: sys::CUfunction,
    pub sliced: sys::CUfunction,
    pub laid: sys::CUfunction,
    pub any: sys::CUfunction,
    pub copies: sys::CUfunction,
}

impl<const N: usize> Batch<N> {
    /// With the number of its blocks.
    fn of(stamp: Stamp, tasks: impl Iterator<Item = Task>) -> (Self, u32) {
        let (mut batch, mut blocks) = (Self { stamp, count: 0, tasks: [Task::default(); N] }, 0);
        for (place, task) in batch.tasks.iter_mut().zip(tasks) {
            (*place, batch.count, blocks) = (task, batch.count + 1, blocks + task.blocks);
        }
        (batch, blocks)
    }
}

/// One launch of tasks whose copies are not long.
///
/// # Safety
/// As for [`run`].
unsafe fn launch(
    gpu: &Gpu,
    stream: RawStream,
    tasks: impl Iterator<Item = Task> + Clone,
    stamp: Stamp,
) -> Result<()> {
    let (kernels, longest) = (&gpu.device.kernels, tasks.clone().map(|task| task.len()).max().unwrap_or(0));
    let threads = |each: u64| longest.div_ceil(each).next_multiple_of(32).clamp(32, THREADS.into()) as u32;
    let parks = |task: &Task| !task.is(SENDS) && task.len() > task.slice();
    let parked = PARKED_BLOCKS.min(gpu.parked_blocks) / tasks.clone().filter(parks).count().max(1) as u32;
    let shared = tasks.clone().map(|task| {
        let most = if task.is(PARTITIONED) {
            1
        } else if task.is(SENDS) && task.is(LAID) {
            gpu.blocks_to_walk(task.len()) as u32
        } else if task.is(SENDS) {
            MOST_BLOCKS
        } else {
            parked
        };
        Task { blocks: task.len().div_ceil(task.slice()).min(most.into()).max(1) as u32, ..task }
    });
    let all_suit =
        |word, limit| tasks.clone().count() <= FEW && tasks.clone().all(|task| task.is_short(word, limit));
    // A thread holds one word of 4 bytes in the first, and four of 16 in the others.
    let short = if tasks.clone().any(|task| task.is(LAID)) {
        all_suit(1, u64::MAX).then(|| (kernels.rounds.laid, THREADS / 2, Batch::of(stamp, shared.clone())))
    } else if all_suit(4, 128 * 4) {
        Some((kernels.rounds.tiny, threads(4), Batch::<FEW>::of(stamp, tasks.clone())))
    } else if all_suit(16, u64::from(THREADS) * 64) {
        Some((kernels.rounds.short, threads(64), Batch::of(stamp, tasks.clone())))
    } else {
        let sliced = || (kernels.rounds.sliced, (SLICE / 64) as u32, Batch::of(stamp, shared.clone()));
        all_suit(16, u64::from(MOST_BLOCKS) * SLICE).then(sliced)
    };
    if let Some((kernel, threads, (mut batch, blocks))) = short {
        // SAFETY: it is the batch that all four kernels take. The rest is the caller's promise.
        return unsafe { kernels.start(kernel, (blocks, threads), stream, &mut batch) };
    }
    let threads = if tasks
        .clone()
        .any(|task| task.is(PARTITIONED) && task.len() > 1024 || task.last - task.first > 4)
    {
        THREADS
    } else {
        threads(16).min(THREADS / 2)
    };
    let (mut batch, blocks) = Batch::<MANY>::of(stamp, shared);
    // SAFETY: as above.
    unsafe { kernels.start(kernels.rounds.any, (blocks, threads), stream, &mut batch) }
}

/// Runs up to [`MANY`] tasks side by side. With `stamp.finished`, no other launch that has it may run at the same
/// time with the same first end, unless one of them has only one block.
///
/// # Safety
/// Every address in the handles and the stamp stays valid until the kernels have ended.
pub(crate) unsafe fn run(gpu: &Gpu, stream: RawStream, tasks: &[Task], stamp: Stamp) -> Result<()> {
    let long = || tasks.iter().copied().filter(Task::is_long);
    // A block of the long copies has twice the threads of one that walks in any other kernel.
    let wanted = |task: Task| match task.is(LAID) {
        true => gpu.blocks_to_walk(task.len()).div_ceil(2),
        false => task.tiles().div_ceil((THREADS / 32).into()),
    };
    let Some(blocks) = long().map(wanted).max() else {
        // SAFETY: the caller's promise.
        return unsafe { launch(gpu, stream, tasks.iter().copied(), stamp) };
    };
    let before = |&task: &Task| Task { acts: task.acts & if task.is_long() { COPY - 1 } else { !0 }, ..task };
    let after = |task: Task| Task { acts: task.acts & (LEAVE | CLOSE), ..task };
    let blocks = blocks.min((4 * gpu.device.info.sms).into()) as u32;
    let copy = |tasks: &mut dyn Iterator<Item = Task>| {
        let (mut copies, blocks) =
            Batch::<MANY>::of(Stamp::default(), tasks.map(|task| Task { blocks, ..task }));
        let kernels = &gpu.device.kernels;
        // SAFETY: the batch is the one that the kernel takes. The rest is the caller's promise.
        unsafe { kernels.start(kernels.rounds.copies, (blocks, THREADS), stream, &mut copies) }
    };
    let peeks = |task: &Task| {
        task.is(MAY_LINK) && !task.is(PARTITIONED) && task.acts & START == 0 && task.len() >= PEEK_FROM
    };
    let early = || long().filter(peeks).map(|task| Task { acts: PEEK, ..task });
    // SAFETY: the caller's promise.
    unsafe {
        if early().next().is_some() && tasks.iter().filter(|task| !task.is(SENDS)).count() > 1 {
            launch(gpu, stream, early(), Stamp::default())?;
            copy(&mut early())?;
        }
        launch(gpu, stream, tasks.iter().map(before), Stamp { finished: 0, ..stamp })?;
        copy(&mut long())?;
        launch(gpu, stream, long().map(after), Stamp { reached: 0, ..stamp })
    }
}
