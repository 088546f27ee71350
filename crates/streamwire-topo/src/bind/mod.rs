//! Binds memory and threads to nodes of the graph.

pub(crate) mod kernel;
mod managed;

use std::io;
use std::ops::Range;

use self::kernel::Mask;
use self::managed::Managed;
use crate::error::{Error, Result};
use crate::graph::Topology;
use crate::named::named;
use crate::node::{Kind, MemoryKind, Node};
use crate::source::host_name;

named! {
    /// How a range is spread over a list of memories.
    Policy {
        /// Each is filled in turn, and no other is used.
        Strict = "strict",
        /// Each is filled in turn, and then any other.
        Preferred = "preferred",
        /// Pages go to each in turn.
        Interleaved = "interleaved",
    }
}

impl Topology {
    /// Says where the pages of a range are to come from when they are first written. It covers every page that the
    /// range touches.
    ///
    /// Memories that are empty or outside the process's cpuset are passed over, and it fails if that leaves none. Only
    /// CUDA's managed memory can be bound to a GPU's memory, and for it every policy is advice to the driver.
    pub fn bind(&self, address: *const u8, len: usize, memories: &[&str], policy: Policy) -> Result<()> {
        self.set_policy(address, len, memories, policy, false)
    }

    /// Like [`Self::bind`], and also moves the pages that exist. Their contents stay as they are.
    pub fn migrate(&self, address: *const u8, len: usize, memories: &[&str], policy: Policy) -> Result<()> {
        self.set_policy(address, len, memories, policy, true)
    }

    /// Where a range is: runs of bytes in order, each with its memory, or `None` if its pages do not exist yet.
    ///
    /// For managed memory, the driver tells only where it was last migrated to.
    pub fn locate(&self, address: *const u8, len: usize) -> Result<Vec<(Option<&Node>, usize)>> {
        let (page, range) = (rustix::param::page_size(), span(address, len)?);
        let mut runs: Vec<(Option<&Node>, usize)> = Vec::new();
        let mut add = |memory, block: Range<usize>| {
            let bytes = block.end.min(range.end) - block.start.max(range.start);
            match runs.last_mut() {
                Some((last, total))
                    if last.map(|node| &node.id) == Option::map(memory, |node: &Node| &node.id) =>
                {
                    *total += bytes
                }
                _ => runs.push((memory, bytes)),
            }
        };
        if let Some(managed) = Managed::at(&range)? {
            managed.locate(self)?.into_iter().for_each(|(memory, block)| add(memory, block));
            return Ok(runs);
        }
        let (failed, pages) = (|error| Error::system("ask where the pages are", error), whole_pages(&range));
        kernel::check_mapped(&pages).map_err(|_| unmapped(&range))?;
        let local: Vec<_> = self.local(Kind::Memory).filter(|memory| memory.numa.is_some()).collect();
        for batch in blocks(&pages, page << 12) {
            let starts: Vec<_> = batch.step_by(page).collect();
            for (number, start) in kernel::nodes_of(&starts).map_err(failed)?.into_iter().zip(starts) {
                let missing = |number| {
                    Error::invalid(format_args!("a page is on NUMA node {number}, which the graph lacks"))
                };
                let find = |number| {
                    local
                        .iter()
                        .copied()
                        .find(|memory| memory.numa == Some(number))
                        .ok_or_else(|| missing(number))
                };
                add(number.map(find).transpose()?, start..start + page);
            }
        }
        Ok(runs)
    }

    /// Pins the calling thread, and the threads that it starts later, to the cores of some CPUs. Any other node stands
    /// for the nearest CPU that has allowed cores. Gives the numbers of the hardware threads that it now runs on.
    pub fn pin(&self, nodes: &[&str]) -> Result<Vec<u32>> {
        let mut threads = Vec::new();
        for id in nodes {
            let node = self.local_node(id)?;
            let near = if node.kind == Kind::Cpu { vec![node] } else { self.nearest(id, Kind::Cpu)? };
            threads.extend(
                near.into_iter().find(|cpu| !cpu.cores.is_empty()).iter().flat_map(|cpu| cpu.cores.concat()),
            );
        }
        match kernel::set_affinity(&Mask::of(threads)).and_then(|()| kernel::affinity()) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                Err(Error::invalid(format_args!("{nodes:?} have no core that this process is allowed")))
            }
            result => result.map_err(|error| Error::system("pin the thread", error)),
        }
    }

    fn set_policy(
        &self,
        address: *const u8,
        len: usize,
        ids: &[&str],
        policy: Policy,
        migrate: bool,
    ) -> Result<()> {
        let range = span(address, len)?;
        let memories = ids.iter().map(|id| self.local_node(id)).collect::<Result<Vec<_>>>()?;
        if let Some(other) = memories.iter().find(|node| node.kind != Kind::Memory) {
            return Err(Error::invalid(format_args!("{:?} is a {}, not a memory", other.id, other.kind)));
        } else if memories.is_empty() {
            return Err(Error::invalid("the list of memories is empty"));
        } else if let Some(managed) = Managed::at(&range)? {
            return managed.bind(self, &memories, policy, migrate);
        }
        let failed = |error| Error::system(format_args!("bind the range to {ids:?}"), error);
        let (mut nodes, allowed) = (Vec::new(), kernel::allowed_nodes().map_err(failed)?);
        for memory in memories {
            let why = match memory.memory {
                Some(MemoryKind::Device) => "only managed memory can be bound to a GPU's",
                _ => "the system does not manage it as a NUMA node",
            };
            let number = memory
                .numa
                .ok_or_else(|| Error::invalid(format_args!("cannot bind to {:?}: {why}", memory.id)))?;
            nodes.extend(Some(number).filter(|number| allowed.contains(number) && !nodes.contains(number)));
        }
        if nodes.is_empty() {
            return Err(Error::invalid(format_args!("{ids:?} have no memory that this process is allowed")));
        }
        let (pages, all) = (whole_pages(&range), Mask::of(nodes.iter().copied()));
        kernel::check_mapped(&pages).map_err(|_| unmapped(&range))?;
        if policy == Policy::Interleaved {
            return kernel::bind(&pages, libc::MPOL_INTERLEAVE, &all, migrate).map_err(failed);
        }
        // The kernel takes a set of nodes, not a list. So each node gets its own part of the range.
        let room = nodes.iter().map(|&node| kernel::available(node).unwrap_or(usize::MAX));
        for (part, &node) in fill(&pages, room, rustix::param::page_size()).iter().zip(&nodes) {
            kernel::bind(part, libc::MPOL_PREFERRED, &Mask::of([node]), migrate).map_err(failed)?;
            if policy == Policy::Strict {
                kernel::bind(part, libc::MPOL_BIND, &all, migrate).map_err(failed)?;
                let _ = kernel::set_home(part, node);
            }
        }
        Ok(())
    }

    /// The nodes of one kind that are in this machine, or in none that has a name.
    fn local(&self, kind: Kind) -> impl Iterator<Item = &Node> {
        let here = host_name();
        self.all(kind).filter(move |node| node.host.as_ref().is_none_or(|host| *host == here))
    }

    fn local_node(&self, id: &str) -> Result<&Node> {
        let node = self.node(id)?;
        match node.host.as_ref().filter(|&host| *host != host_name()) {
            Some(host) => {
                Err(Error::invalid(format_args!("{id:?} is in the host {host:?}, not in this one")))
            }
            None => Ok(node),
        }
    }
}

fn span(address: *const u8, len: usize) -> Result<Range<usize>> {
    let end = address.addr().checked_add(len).filter(|&end| end <= isize::MAX as usize);
    let wrong = || Error::invalid(format_args!("{len} bytes at {address:p} are past the end of memory"));
    end.map(|end| address.addr()..end).ok_or_else(wrong)
}

fn unmapped(range: &Range<usize>) -> Error {
    Error::invalid(format_args!("the {} bytes at {:#x} are not all mapped", range.len(), range.start))
}

fn whole_pages(range: &Range<usize>) -> Range<usize> {
    let page = rustix::param::page_size();
    if range.is_empty() { 0..0 } else { range.start / page * page..range.end.next_multiple_of(page) }
}

/// Cuts a range at the multiples of `size`.
fn blocks(range: &Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let Range { start, end } = *range;
    (start / size..end.div_ceil(size)).map(move |block| start.max(block * size)..end.min((block + 1) * size))
}

/// Cuts a range into a part for each memory: as many whole `unit`s as it has room for. The last takes the rest.
fn fill(range: &Range<usize>, room: impl ExactSizeIterator<Item = usize>, unit: usize) -> Vec<Range<usize>> {
    let (last, mut start) = (room.len() - 1, range.start);
    let part = |(position, room): (usize, usize)| {
        let end = if position == last {
            range.end
        } else {
            range.end.min(start.saturating_add(room / unit * unit))
        };
        std::mem::replace(&mut start, end)..end
    };
    room.enumerate().map(part).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memories_are_filled_in_their_order() {
        let parts = |room: [usize; 3]| fill(&(100..200), room.into_iter(), 10);
        assert_eq!(parts([35, 0, 20]), [100..130, 130..130, 130..200]);
        assert_eq!(parts([usize::MAX, 50, 50]), [100..200, 200..200, 200..200]);
        assert_eq!(blocks(&(5..25), 10).collect::<Vec<_>>(), [5..10, 10..20, 20..25]);
    }
}
