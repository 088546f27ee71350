//! Every kind of device memory, and the mappings that peers hold of it.

use std::sync::Arc;

use cudarc::driver::{CudaContext, result, sys};
use streamwire::Reason;

use crate::harness::setup::Setup;
use crate::kit::*;

const MAPPING_LIMIT: usize = 32 << 20;
const BLOCK: usize = 4 << 20;

pub fn cases() -> Vec<Case> {
    fn maps(setup: &Setup) -> bool {
        setup.is_local() && !setup.no_sm()
    }
    let limited = |config: &mut streamwire::Config| config.mapping_limit = MAPPING_LIMIT as u64;
    vec![
        case!(cudarc_slices_and_views).gpu().data_path(),
        case!(managed_memory).gpu().data_path(),
        case!(virtual_memory).gpu().data_path(),
        case!(shareable_chunks_go_direct_and_may_be_replaced).gpu().needs(maps),
        case!(a_reused_address_gives_fresh_data).gpu(),
        case!(freed_memory_stays_within_mapping_limit).gpu().configure(limited).needs(|setup| !setup.no_sm()),
        case!(past_mapping_limit_messages_are_staged)
            .gpu()
            .configure(|config| config.mapping_limit = 1 << 20)
            .needs(|setup| maps(setup) && !setup.threads()),
        case!(a_rank_that_is_always_parked_gets_staged_messages)
            .gpu()
            .configure(limited)
            .needs(|setup| maps(setup) && !setup.threads()),
        case!(a_stream_of_another_context_is_refused).gpu().needs(|setup| setup.threads()),
    ]
}

fn cudarc_slices_and_views(rank: &Rank) -> Outcome {
    let (stream, peer) = (&rank.gpu().stream, rank.peer());
    for len in [INLINE, LONG] {
        rank.trying(len);
        let (data, theirs) =
            (stream.clone_htod(&pattern(len, rank.rank() as u32))?, pattern(len, peer as u32));
        let (mut whole, mut parts) = (stream.alloc_zeros::<u8>(len)?, stream.alloc_zeros::<u8>(len)?);
        stream.synchronize()?;
        rank.side.meet()?;
        rank.on(stream).exchange([(&data, peer, 0)], [(&mut whole, peer, 0)])?;
        rank.on(stream).exchange([(&data.slice(..7), peer, 1)], [(&mut parts.slice_mut(..7), peer, 1)])?;
        rank.exchange([(&data.slice(7..), peer, 2)], [(&mut parts.slice_mut(7..), peer, 2)])?;
        rank.drain(Order::Cuda)?;
        rank.side.meet()?;
        assert_same(&stream.clone_dtoh(&whole)?, &theirs);
        assert_same(&stream.clone_dtoh(&parts)?, &theirs);
        assert_fails(rank.on(&rank.cpu).send(&data, peer, 3), &[ErrorKind::Invalid], "Buffer");
        rank.side.meet()?;
    }
    Ok(())
}

/// Sends and receives through `LONG` bytes of device memory at `address`, which nothing uses afterwards.
fn use_foreign_memory(rank: &Rank, address: u64) -> Outcome {
    // SAFETY: the callers keep that many bytes mapped until this returns, and every transfer is waited for.
    let buffer = unsafe { Buffer::from_raw(address as *mut u8, LONG) }?;
    assert_eq!(buffer.memory(), Memory::Device);
    let trips = [(INLINE, true), (EAGER, false), (LONG, true), (LONG, false)];
    for (tag, (len, send_first)) in (0..).zip(trips) {
        rank.trying((len, send_first));
        let part = buffer.slice(..len)?;
        part.copy_from(&if rank.leads() { pattern(len, tag) } else { vec![BLANK; len] })?;
        rank.side.meet()?;
        rank.transfer(rank.usual_end(), &part, tag, send_first)?;
        rank.side.meet()?;
        assert_holds(&part, tag)?;
    }
    rank.side.meet()
}

fn managed_memory(rank: &Rank) -> Outcome {
    // SAFETY: the rank's context is current.
    let address = unsafe { result::malloc_managed(LONG, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL) }?;
    use_foreign_memory(rank, address)?;
    // SAFETY: nothing uses it any more.
    Ok(unsafe { result::free_sync(address) }?)
}

/// A row of two chunks of the virtual memory API.
struct Chunks {
    address: u64,
    /// Of one.
    len: usize,
    properties: sys::CUmemAllocationProp,
}

impl Chunks {
    fn new(rank: &Rank, shareable: bool) -> Outcome<Self> {
        let (mut len, mut address) = (0, 0);
        // SAFETY: this plain structure may be zero, and the pointers are to locals.
        let properties = unsafe {
            let mut properties: sys::CUmemAllocationProp = std::mem::zeroed();
            properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
            properties.location.id = rank.gpu().context.ordinal() as i32;
            if shareable {
                properties.requestedHandleTypes =
                    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
            }
            let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
            sys::cuMemGetAllocationGranularity(&mut len, &properties, minimum).result()?;
            sys::cuMemAddressReserve(&mut address, 2 * len, 0, 0, 0).result()?;
            properties
        };
        let chunks = Self { address, len, properties };
        (0..2).try_for_each(|index| chunks.map(index)).map(|()| chunks)
    }

    fn map(&self, index: u64) -> Outcome {
        let (mut handle, at) = (0, self.address + index * self.len as u64);
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: self.properties.location, flags };
        // SAFETY: the pointers are to locals, and the range is reserved.
        unsafe {
            sys::cuMemCreate(&mut handle, self.len, &self.properties, 0).result()?;
            sys::cuMemMap(at, self.len, 0, handle, 0).result()?;
            sys::cuMemRelease(handle).result()?;
            Ok(sys::cuMemSetAccess(at, self.len, &access, 1).result()?)
        }
    }

    fn unmap(&self, index: u64) -> Outcome {
        // SAFETY: the cases call it when no transfer is under way.
        Ok(unsafe { sys::cuMemUnmap(self.address + index * self.len as u64, self.len) }.result()?)
    }

    /// Where `LONG` bytes lie in both chunks.
    fn seam(&self) -> u64 {
        self.address + (self.len - LONG / 2) as u64
    }

    fn free(self) -> Outcome {
        (0..2).try_for_each(|index| self.unmap(index))?;
        // SAFETY: nothing is mapped in the range any more.
        Ok(unsafe { sys::cuMemAddressFree(self.address, 2 * self.len) }.result()?)
    }
}

fn virtual_memory(rank: &Rank) -> Outcome {
    for shareable in [false, true] {
        let chunks = Chunks::new(rank, shareable)?;
        use_foreign_memory(rank, chunks.seam())?;
        chunks.free()?;
    }
    Ok(())
}

fn shareable_chunks_go_direct_and_may_be_replaced(rank: &Rank) -> Outcome {
    let chunks = Chunks::new(rank, true)?;
    // SAFETY: the range is mapped whenever a transfer uses it.
    let buffer = unsafe { Buffer::from_raw(chunks.seam() as *mut u8, LONG) }?;
    for tag in 0..6 {
        rank.trying(tag);
        buffer.copy_from(&if rank.leads() { pattern(LONG, tag) } else { vec![BLANK; LONG] })?;
        rank.side.meet()?;
        let status = rank.transfer(rank.usual_end(), &buffer, tag, tag < 3)?;
        rank.side.meet()?;
        assert!(status.is_none_or(|status| status.path == streamwire::Path::Direct), "{status:?}");
        assert_holds(&buffer, tag)?;
        rank.side.meet()?;
        chunks.unmap(1)?;
        chunks.map(1)?;
    }
    rank.side.meet()?;
    chunks.free()
}

/// Allocates, sends or receives a message of `round`'s, and frees.
fn use_once(rank: &Rank, round: u32, send_first: bool) -> Outcome {
    let gpu = rank.gpu();
    gpu.with_allocation(BLOCK, |block| {
        let part = block.slice(..20_000)?;
        if rank.leads() {
            gpu.kernels.fill(&gpu.stream, &part, round, Duration::ZERO)?;
        }
        rank.side.meet()?;
        rank.transfer(rank.usual_end(), &part, round, send_first)?;
        if !rank.leads() {
            assert_holds(&part, round)?;
        }
        rank.side.meet()
    })
}

/// The driver gives the address that was just freed to the next allocation of that size.
fn a_reused_address_gives_fresh_data(rank: &Rank) -> Outcome {
    (0..12).try_for_each(|round| {
        rank.trying(round);
        use_once(rank, round, round % 4 < 2)
    })
}

fn freed_memory_stays_within_mapping_limit(rank: &Rank) -> Outcome {
    // The first rounds make the library's own pools.
    (0..2).try_for_each(|round| use_once(rank, round, round == 0))?;
    let free = || rank.gpu().context.mem_get_info().map(|(free, _)| free);
    rank.side.meet()?;
    let before = free()?;
    for round in 0..rank.rounds(1000) as u32 {
        rank.trying(round);
        use_once(rank, round, round % 2 == 0)?;
        if round % 20 == 19 {
            // Each rank has its own limit, a block in use, and pools that staging may grow.
            let taken = before.saturating_sub(free()?);
            assert!(taken <= 2 * (MAPPING_LIMIT + BLOCK + (32 << 20)), "{} MiB are taken", taken >> 20);
        }
    }
    Ok(())
}

fn past_mapping_limit_messages_are_staged(rank: &Rank) -> Outcome {
    for (kind, path) in [(Kind::Raw, Path::Staged(Reason::MappingLimit)), (Kind::AllocDevice, Path::Direct)] {
        for send_first in [true, false] {
            rank.trying((kind, send_first));
            let buffer = rank.filled(kind, BLOCK, rank.rank() as u32)?.slice(..LONG)?;
            rank.side.meet()?;
            let status = rank.transfer(End { kind, ..rank.usual_end() }, &buffer, 0, send_first)?;
            assert_holds(&buffer, 0)?;
            assert_eq!(status.map(|status| status.path), (!rank.leads()).then_some(path));
        }
    }
    Ok(())
}

/// Rank 1 has no quiet moment in which to unmap what rank 0 frees: each of its receives of a tick ends only when
/// the next is queued.
fn a_rank_that_is_always_parked_gets_staged_messages(rank: &Rank) -> Outcome {
    const ROUNDS: u32 = 2 * (MAPPING_LIMIT / BLOCK) as u32;
    const TICK: u32 = ROUNDS;
    let (gpu, mut paths) = (rank.gpu(), Vec::new());
    if rank.leads() {
        for round in 0..ROUNDS {
            gpu.with_allocation(BLOCK, |block| {
                let part = block.slice(..LONG)?;
                part.copy_from(&pattern(LONG, round))?;
                let request = rank.isend(&part, 1, round)?;
                rank.side.meet()?;
                rank.send(&[0u8], 1, TICK)?;
                Ok(request.wait().map(drop)?)
            })?;
        }
        return Ok(rank.send(&[0u8], 1, TICK)?);
    }
    let (into, tick) = (rank.blank(Kind::AllocDevice, LONG)?, rank.blank(Kind::Vec, 1)?);
    let (on, wrong) = (rank.on(&gpu.stream), rank.alloc::<u32>(1, Memory::Device)?);
    on.recv(&tick, 0, TICK)?;
    for round in 0..ROUNDS {
        rank.trying(round);
        rank.probe(0, round)?;
        paths.push(on.recv(&into, 0, round)?.status()?.path);
        gpu.kernels.verify(&gpu.stream, &into, round, Duration::ZERO, &wrong)?;
        on.recv(&tick, 0, TICK)?;
        rank.side.meet()?;
    }
    rank.drain(Order::Cuda)?;
    assert_eq!(wrong.to_vec()?, [0]);
    // Which blocks get an address that is still mapped, and so are staged before the limit, is the driver's choice.
    let (direct, staged): (Vec<Path>, Vec<Path>) = paths.iter().partition(|&&path| path == Path::Direct);
    assert!(paths[0] == Path::Direct && direct.len() <= MAPPING_LIMIT / BLOCK, "{paths:?}");
    let still_mapped = [Reason::MappingLimit, Reason::AddressReused].map(Path::Staged);
    assert!(staged.iter().all(|path| still_mapped.contains(path)), "{paths:?}");
    Ok(())
}

fn a_stream_of_another_context_is_refused(rank: &Rank) -> Outcome {
    let (own, buffer) = (&rank.gpu().context, rank.filled(Kind::Raw, EAGER, rank.rank() as u32)?);
    if rank.leads() {
        let other: Arc<CudaContext> = CudaContext::new_non_primary(own.ordinal(), 0)?;
        let stream = other.new_stream()?;
        assert_fails(rank.on(&stream).send(&buffer, 1, 0), &[ErrorKind::Invalid], "context");
        assert_fails(rank.on(&stream).barrier(), &[ErrorKind::Invalid], "context");
    }
    own.bind_to_thread()?;
    rank.side.meet()?;
    rank.transfer(rank.usual_end(), &buffer, 0, true)?;
    assert_holds(&buffer, 0)
}
