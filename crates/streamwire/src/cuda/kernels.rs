//! Loads the kernels, and launches those of `kernels/moves.cu`, whose structures are repeated here and explained there.

use std::ffi::CStr;
use std::ptr::null_mut;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys;
use streamwire_proto::shape::WALK_HEAD;

use super::access;
use super::device::{GpuInfo, RawStream, driver_version};
use super::rounds::Functions;
use crate::error::{Attempt, Result};

pub(crate) const TAKES_LEASE: u32 = 1;
pub(crate) const GAVE_LEASE: u32 = 2;
pub(crate) const DELIVERS: u32 = 4;
pub(crate) const FAR: u32 = 8;
pub(crate) const PASSES_VERDICT: u32 = 16;

/// The most moves in one launch.
pub(crate) const MANY: usize = 32;
/// The same if any of them has a [`Lay`].
pub(crate) const MANY_LAID: usize = 8;

/// The bytes that a block copies in one pass, in a batch and in a bulk launch.
pub(crate) const TILE: u64 = 256 * 4 * 16;
pub(crate) const BULK_TILE: u64 = 512 * 8 * 16;
/// Memory that is not contiguous is often copied in shorter words, each from a line of its own.
pub(crate) const LAID_TILE: u64 = 256 * 2 * 8;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Move {
    pub flag: u64,
    pub flag_mirror: u64,
    pub awaited: u64,
    pub ticket: u64,
    pub busy: u64,
    pub from: u64,
    pub from_host_landing: u64,
    pub to: u64,
    pub len: u64,
    pub raise: u64,
    pub raise_mirror: u64,
    pub raised: u64,
    pub raised_mirror: u64,
    pub scratch: u64,
    pub blocks: u32,
    pub options: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Launch {
    pub clock: u64,
    pub reached: u64,
    pub finished: u64,
    pub failure_seen: u64,
    pub number: u64,
    pub scratch: u64,
    pub moves: u32,
    pub moves_with_blocks: u32,
    pub wary: u32,
    pub unused: u32,
}

/// The heads of a copy's two walks, as a kernel's argument.
pub(crate) type Walks = [[u64; WALK_HEAD]; 2];

/// # Safety
/// Each is zero, or the address of the head of a walk in host memory.
pub(crate) unsafe fn read_walks(heads: [u64; 2]) -> Walks {
    /// The word that has the length of the tail, and for a kernel its address.
    const TAIL: usize = 5;
    heads.map(|address| {
        // SAFETY: the caller's promise.
        let mut head = unsafe { (address as *const [u64; WALK_HEAD]).as_ref() }.copied().unwrap_or_default();
        head[TAIL] = address - 8 * head[TAIL];
        head
    })
}

/// The walks of a move, by their heads in host memory, and its first position.
#[derive(Clone, Copy, Default)]
pub(crate) struct Lay {
    pub from: u64,
    pub to: u64,
    pub first: u64,
}

impl Lay {
    pub fn is_some(&self) -> bool {
        self.from | self.to != 0
    }
}

/// It has a lay for each move, or none.
#[repr(C)]
struct Batch<const N: usize, const LAYS: usize> {
    launch: Launch,
    moves: [Move; N],
    lays: [Laid; LAYS],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Laid(Walks, u64);

/// A slot's words in device memory.
#[derive(Clone, Copy)]
pub(crate) struct Mirror(pub u64);

impl Mirror {
    pub const SIZE: u64 = 64;
    const TICKET_SHIFT: u32 = 26;
    const TARGET_SHIFT: u32 = 24;

    pub fn ready(self) -> u64 {
        self.0
    }

    pub fn done(self) -> u64 {
        self.0 + 8
    }

    pub fn scratch(self) -> u64 {
        self.0 + 32
    }

    /// A slot's ticket, as kernels compare it.
    pub fn ticket(ticket: u64) -> u64 {
        ticket << Self::TICKET_SHIFT
    }

    /// What stands for a flag's final `value` in its mirror.
    pub fn value(ticket: u64, value: u64) -> u64 {
        let (target, len) = (value >> 56 & 3, value & ((1 << 56) - 1));
        let code = match len >> Self::TARGET_SHIFT {
            _ if target == 0 => 0,
            0 => target << Self::TARGET_SHIFT | len,
            _ => 3 << Self::TARGET_SHIFT,
        };
        Self::ticket(ticket) | code
    }
}

macro_rules! ptx {
    ($name:literal) => {
        concat!(include_str!(concat!("../../ptx/", $name, ".ptx")), "\0")
    };
}

/// The kernels, loaded on one GPU.
pub(crate) struct Kernels {
    one: sys::CUfunction,
    two: sys::CUfunction,
    many: sys::CUfunction,
    bulk: sys::CUfunction,
    laid: sys::CUfunction,
    laid_bulk: sys::CUfunction,
    pub(super) reduce: sys::CUfunction,
    pub(super) rounds: Functions,
    pub(super) access: access::Functions,
    /// The GPU can set a kernel up while the one ahead of it is ending.
    overlaps: bool,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Kernels {}
// SAFETY: as above.
unsafe impl Sync for Kernels {}

impl Kernels {
    /// Loads them into the current context now, because a load blocks while any stream is parked.
    pub fn load(info: &GpuInfo) -> Result<Self> {
        // Drivers before CUDA 12.3 cannot capture such a launch.
        let overlaps = info.capability.0 >= 9 && driver_version()? >= 12030;
        let [moves, reduce, rounds, access] = match overlaps {
            true => [ptx!("moves.sm_90"), ptx!("reduce.sm_90"), ptx!("rounds.sm_90"), ptx!("access.sm_90")],
            false => [ptx!("moves.sm_70"), ptx!("reduce.sm_70"), ptx!("rounds.sm_70"), ptx!("access.sm_70")],
        };
        let load = |ptx: &str| {
            let mut module = null_mut();
            // SAFETY: the text ends in a NUL, and the pointer is to a local.
            unsafe { sys::cuModuleLoadData(&mut module, ptx.as_ptr().cast()) }
                .to("load streamwire's kernels")
                .map(|()| module)
        };
        let find = |module, name: &CStr| {
            let mut function = null_mut();
            // SAFETY: the module is never unloaded. Asking for a function also ends its lazy loading.
            unsafe { sys::cuModuleGetFunction(&mut function, module, name.as_ptr()) }
                .to("load streamwire's kernels")
                .map(|()| function)
        };
        let (moves, rounds, access) = (load(moves)?, load(rounds)?, load(access)?);
        Ok(Self {
            one: find(moves, c"sw_one_move")?,
            two: find(moves, c"sw_two_moves")?,
            many: find(moves, c"sw_many_moves")?,
            bulk: find(moves, c"sw_bulk_move")?,
            laid: find(moves, c"sw_laid_moves")?,
            laid_bulk: find(moves, c"sw_laid_bulk_move")?,
            reduce: find(load(reduce)?, c"sw_reduce")?,
            rounds: Functions {
                tiny: find(rounds, c"sw_tiny_rounds")?,
                short: find(rounds, c"sw_short_rounds")?,
                sliced: find(rounds, c"sw_sliced_rounds")?,
                laid: find(rounds, c"sw_laid_rounds")?,
                any: find(rounds, c"sw_rounds")?,
                copies: find(rounds, c"sw_round_copies")?,
            },
            access: access::Functions {
                put: find(access, c"sw_put")?,
                laid_put: find(access, c"sw_laid_put")?,
                wait: find(access, c"sw_take_signal")?,
                shut: find(access, c"sw_shut_door")?,
            },
            overlaps,
        })
    }

    /// Runs up to [`MANY`] moves side by side.
    ///
    /// # Safety
    /// Every address in `launch` and `moves` stays valid until the kernel has ended.
    pub unsafe fn run(&self, stream: RawStream, mut launch: Launch, moves: &[(Move, Lay)]) -> Result<()> {
        let mut with_blocks = moves.iter().map(|(one, _)| one).filter(|one| one.blocks > 0);
        launch.moves = moves.len() as u32;
        launch.moves_with_blocks = with_blocks.clone().count() as u32;
        launch.scratch = with_blocks.next().map_or(0, |first| first.scratch);
        // SAFETY: the caller vouches for the addresses, and each batch has the size that its kernel takes.
        unsafe {
            match moves.len() {
                _ if moves.iter().any(|(_, lay)| lay.is_some()) => {
                    self.launch::<MANY_LAID, MANY_LAID>(self.laid, 256, stream, launch, moves)
                }
                1 => self.launch::<1, 0>(self.one, 256, stream, launch, moves),
                2 => self.launch::<2, 0>(self.two, 256, stream, launch, moves),
                _ => self.launch::<MANY, 0>(self.many, 256, stream, launch, moves),
            }
        }
    }

    /// Runs one long copy.
    ///
    /// # Safety
    /// As for [`Self::run`].
    pub unsafe fn run_bulk(&self, stream: RawStream, launch: Launch, bulk: (Move, Lay)) -> Result<()> {
        // SAFETY: the caller vouches for the addresses, and both kernels take a batch of one.
        unsafe {
            match bulk.1.is_some() {
                true => self.launch::<1, 1>(self.laid_bulk, 512, stream, launch, &[bulk]),
                false => self.launch::<1, 0>(self.bulk, 512, stream, launch, &[bulk]),
            }
        }
    }

    /// # Safety
    /// As for [`Self::run`], and `function` takes a batch of these sizes.
    unsafe fn launch<const N: usize, const LAYS: usize>(
        &self,
        function: sys::CUfunction,
        threads: u32,
        stream: RawStream,
        launch: Launch,
        moves: &[(Move, Lay)],
    ) -> Result<()> {
        let mut batch = Batch { launch, moves: [Move::default(); N], lays: [Laid::default(); LAYS] };
        batch.moves[..moves.len()].iter_mut().zip(moves).for_each(|(place, &(one, _))| *place = one);
        for (place, (_, lay)) in batch.lays.iter_mut().zip(moves) {
            // SAFETY: the caller vouches for these addresses too.
            *place = Laid(unsafe { read_walks([lay.from, lay.to]) }, lay.first);
        }
        let blocks = moves.iter().map(|(one, _)| one.blocks).sum::<u32>().max(1);
        // SAFETY: the caller vouches that the kernel takes this batch, and for its addresses.
        unsafe { self.start(function, (blocks, threads), stream, &mut batch) }
    }

    /// Launches a kernel that awaits its predecessor itself.
    ///
    /// # Safety
    /// `argument` is the kernel's only one, and every address in it stays valid until the kernel has ended.
    pub(super) unsafe fn start<T>(
        &self,
        function: sys::CUfunction,
        (blocks, threads): (u32, u32),
        stream: RawStream,
        argument: &mut T,
    ) -> Result<()> {
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: stream.0,
            attrs: &mut overlap,
            numAttrs: self.overlaps.into(),
        };
        let mut arguments = [std::ptr::from_mut(argument).cast()];
        // SAFETY: the driver copies the one argument before it returns. The rest is the caller's promise.
        unsafe { sys::cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), null_mut()) }
            .to("launch a kernel")
    }
}
