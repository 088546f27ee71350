//! Times a CPU's way to a memory.

use std::hint::black_box;
use std::thread;

use memmap2::MmapMut;

use super::{Timing, best_of};
use crate::bind::Policy;
use crate::error::{Error, Result};
use crate::graph::Topology;
use crate::node::{Kind, LinkKind};

/// Larger than the caches of one NUMA node.
const BYTES: usize = 512 << 20;
const HOPS: usize = 1 << 16;

/// Every core of the CPU reads and then writes its part of a buffer, and one follows a chain through it.
pub(super) fn time(topology: &Topology, cpu: usize, memory: usize, kind: LinkKind) -> Result<Vec<Timing>> {
    let nodes = &topology.nodes;
    let bytes = nodes[memory]
        .room()
        .map_or(BYTES, |room| BYTES.min(room as usize / 8).next_power_of_two())
        .max(64 * HOPS);
    topology.pin(&[&nodes[cpu].id])?;
    let mut map = MmapMut::map_anon(bytes).map_err(|error| Error::system("map a buffer", error))?;
    // Without huge pages, the chain would time the walks of page tables.
    let _ = map.advise(memmap2::Advice::HugePage);
    if topology.all(Kind::Memory).filter(|memory| memory.numa.is_some()).count() > 1 {
        topology.bind(map.as_ptr(), bytes, &[&nodes[memory].id], Policy::Preferred)?;
    }
    // SAFETY: any bits are a `usize`, and a mapping is aligned for one.
    let (_, words, _) = unsafe { map.align_to_mut::<usize>() };

    let share = words.len().div_ceil(nodes[cpu].cores.len());
    let mut sweep = |work: fn(&mut [usize])| {
        let seconds = best_of(|| {
            thread::scope(|scope| {
                words.chunks_mut(share).try_for_each(|part| {
                    thread::Builder::new().spawn_scoped(scope, move || work(part)).map(drop)
                })
            })
        });
        seconds.map(|seconds| bytes as f64 / seconds).map_err(|error| Error::system("start a thread", error))
    };
    // These are the C library's loops, so they are as fast however this crate is compiled.
    let write = sweep(|part| {
        // SAFETY: it writes only the part, and any bits are a `usize`.
        black_box(unsafe { libc::memset(part.as_mut_ptr().cast(), 1, size_of_val(part)) });
    })?;
    let read = sweep(|part| {
        // SAFETY: it reads only the part.
        black_box(unsafe { libc::memchr(part.as_ptr().cast(), 0, size_of_val(part)) });
    })?;

    // This generator visits every cache line once, in an order that no prefetcher follows.
    let lines = words.len() / 8;
    (0..lines).for_each(|line| {
        words[8 * line] = (line.wrapping_mul(1_664_525).wrapping_add(1_013_904_223)) % lines
    });
    let mut line = 0;
    let chain = best_of(|| {
        (0..HOPS).for_each(|_| line = black_box(words[8 * line]));
        Ok::<_, Error>(())
    })?;
    // A load goes there and back.
    let latency = Some(chain / HOPS as f64 / 2.0);
    Ok(vec![
        Timing { from: cpu, to: memory, link: (kind, true), bandwidth: write, latency },
        Timing { from: memory, to: cpu, link: (kind, true), bandwidth: read, latency },
    ])
}
