//! CUDA IPC: the allocations that this rank has exported, and those of its peers that it has mapped.
//!
//! A peer's mapping keeps an allocation's memory alive after the program has freed it. So the exporter keeps the
//! books: it counts an allocation against `mapping_limit` from its export until every peer that was sent to it has
//! confirmed that it is unmapped. Exports go by the driver's allocation id, never by address.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use cudarc::driver::sys;
use parking_lot::Mutex;
use smallvec::SmallVec;
use streamwire_proto::route::Reason;
use streamwire_proto::slot::{Region, Window};

use super::device::Device;
use super::handover::{Descriptors, Handover};
use super::import::{Import, enable_access};
use super::memory::{Allocation, FREES};
use super::span::Span;
use crate::config::Config;
use crate::error::{Attempt, Error, ErrorKind, Result};
use crate::link::frame::Frame;
use crate::link::peer::Peer;
use crate::link::shared::{EXPORTS, ExportRecord, Shared};

/// Rows of the export table that the program's allocations leave to the library's.
const RESERVED_ROWS: usize = 256;

/// The exports with a handle, of every communicator in the process.
static ALL_EXPORTS: Mutex<Vec<Weak<Export>>> = Mutex::new(Vec::new());

/// Whether a peer may still have freed memory mapped where `allocation` now is. The driver would then refuse it
/// the new mapping.
pub(crate) fn is_shadowed(allocation: &Allocation) -> bool {
    let end = |allocation: &Allocation| allocation.base + allocation.len;
    let mut all = ALL_EXPORTS.lock();
    all.retain(|export| export.strong_count() > 0);
    all.iter().filter_map(Weak::upgrade).any(|export| {
        let old = &export.allocation;
        // Beyond its table and this search, an operation holds it, whose peer may not be recorded yet.
        let mapped = || Arc::strong_count(&export) > 2 || !export.is_unmapped();
        old.id != allocation.id && old.base < end(allocation) && allocation.base < end(old) && mapped()
    })
}

/// An allocation that peers may map. An operation holds a reference while its window is open.
pub(crate) struct Export {
    id: u64,
    row: u32,
    allocation: Allocation,
    /// It was made for a region, and so counts against no limit.
    for_region: bool,
    /// A peer may still have had freed memory mapped at its address, and then cannot map this.
    pub was_shadowed: bool,
    /// For a span.
    descriptors: Option<Descriptors>,
    last_use: AtomicU64,
    importers: Mutex<SmallVec<[Arc<Peer>; 2]>>,
}

impl Export {
    pub fn window(&self, address: u64, len: u64) -> Window {
        let region = Region::Device { id: self.id, row: self.row.into() };
        Window { region, offset: address - self.allocation.base, len }
    }

    /// Records that `peer` may map it.
    pub fn lend(&self, peer: &Arc<Peer>) {
        let mut importers = self.importers.lock();
        if !peer.same_process && !importers.iter().any(|known| Arc::ptr_eq(known, peer)) {
            importers.push(Arc::clone(peer));
        }
    }

    fn counted_bytes(&self) -> u64 {
        if self.allocation.ours || self.for_region { 0 } else { self.allocation.len }
    }

    fn is_unmapped(&self) -> bool {
        self.importers.lock().iter().all(|peer| peer.is_gone())
    }

    fn is_freed(&self) -> bool {
        let Allocation { id, base, len, ordinal, .. } = self.allocation;
        let now = match self.descriptors {
            Some(_) => Span::under(base, len, ordinal).map(|span| span.allocation),
            None => Allocation::at(base).ok().flatten(),
        };
        now.is_none_or(|now| now.id != id)
    }

    fn files(&self) -> usize {
        self.descriptors.as_ref().map_or(0, |all| all.len())
    }
}

/// The address of a peer's window, and what keeps it mapped if anything has to.
pub(crate) type Mapped = (u64, Option<Arc<Import>>);

/// What a peer, or a thread of the library's, has said about a mapping.
pub(crate) enum Notice {
    /// It wants its export unmapped.
    Unmap(Arc<Peer>, u64),
    /// It has unmapped one of ours.
    Unmapped(u32, u64),
    /// It is gone.
    Gone(u32),
    /// A region of this rank's no longer needs the export of this allocation.
    Released(u64),
}

#[derive(Default)]
struct Tables {
    /// By allocation id.
    exports: BTreeMap<u64, Arc<Export>>,
    /// Withdrawn, but still mapped by the importers that they list.
    withdrawn: Vec<Arc<Export>>,
    imports: BTreeMap<(u32, u64), Arc<Import>>,
    counted_bytes: u64,
    /// The descriptors of all spans, with those that two of them share counted twice.
    files: usize,
    free_rows: Vec<u32>,
    /// Ticks with each use, and so also makes the exports' ids.
    clock: u64,
}

pub(crate) struct Mappings {
    device: &'static Device,
    limit: u64,
    timeout: Option<Duration>,
    pub handover: Handover,
    /// Held across CUDA calls, so the library's threads never wait for it. They leave notices.
    tables: Mutex<Tables>,
    notices: Mutex<Vec<Notice>>,
    has_notices: AtomicBool,
    frees_seen: AtomicU64,
}

impl Mappings {
    pub fn new(device: &'static Device, config: &Config) -> Self {
        let tables =
            Mutex::new(Tables { free_rows: (0..EXPORTS as u32).rev().collect(), ..Tables::default() });
        let (handover, notices, has_notices, frees_seen) = Default::default();
        let (limit, timeout) = (config.mapping_limit, config.timeout);
        Self { device, limit, timeout, handover, tables, notices, has_notices, frees_seen }
    }

    pub fn notify(&self, notice: Notice) {
        let mut notices = self.notices.lock();
        notices.push(notice);
        self.has_notices.store(true, Ordering::Relaxed);
    }

    /// Acts on notices, and withdraws the exports of memory that the library has freed.
    pub fn tidy(&self) {
        let frees = FREES.load(Ordering::Relaxed);
        if self.frees_seen.load(Ordering::Relaxed) != frees {
            self.frees_seen.store(frees, Ordering::Relaxed);
            self.tables.lock().withdraw_freed();
        }
        if !self.has_notices.load(Ordering::Relaxed) {
            return;
        }
        let mut tables = self.tables.lock();
        let notices = {
            let mut notices = self.notices.lock();
            self.has_notices.store(false, Ordering::Relaxed);
            std::mem::take(&mut *notices)
        };
        for notice in notices {
            match notice {
                // The import's last holder confirms.
                Notice::Unmap(peer, id) if tables.imports.remove(&(peer.rank, id)).is_some() => {}
                Notice::Unmap(peer, id) => peer.tell(Frame::Unmapped { id }),
                Notice::Unmapped(rank, id) => {
                    let export = tables.withdrawn.iter().find(|export| export.id == id);
                    export.inspect(|export| export.importers.lock().retain(|peer| peer.rank != rank));
                }
                Notice::Gone(rank) => tables.imports.retain(|(owner, _), _| *owner != rank),
                Notice::Released(id)
                    if tables.exports.get(&id).is_some_and(|export| Arc::strong_count(export) == 1) =>
                {
                    tables.withdraw(id)
                }
                Notice::Released(_) => {}
            }
        }
        tables.forget_unmapped();
    }

    /// Exports the memory of `len` bytes at `address` in `allocation`, or says why they have to be staged.
    pub fn export(
        &self,
        allocation: &Allocation,
        bytes: (usize, usize),
        shared: &Shared,
    ) -> Result<Arc<Export>, Reason> {
        self.export_for(false, allocation, bytes, shared)
    }

    /// The same for a region, whatever `mapping_limit` is.
    pub fn export_region(
        &self,
        allocation: &Allocation,
        bytes: (usize, usize),
        shared: &Shared,
    ) -> Result<Arc<Export>, Reason> {
        self.export_for(true, allocation, bytes, shared)
    }

    /// Has the export of a region that is closed withdrawn, unless it is of the library's own memory. Makes no CUDA call.
    pub fn release_region(&self, export: Arc<Export>) {
        let uncounted = (export.for_region && !export.allocation.ours).then_some(export.allocation.id);
        drop(export);
        uncounted.inspect(|&id| self.notify(Notice::Released(id)));
    }

    fn export_for(
        &self,
        for_region: bool,
        allocation: &Allocation,
        (address, len): (usize, usize),
        shared: &Shared,
    ) -> Result<Arc<Export>, Reason> {
        let identify = || Allocation::at(address as u64).ok().flatten().ok_or(Reason::NotExportable);
        let allocation = &if allocation.id == 0 { identify()? } else { *allocation };
        // Looked up each time, since any of its chunks may have been replaced while the first has stayed.
        let span = (!allocation.exportable)
            .then(|| Span::under(address as u64, len as u64, allocation.ordinal).ok_or(Reason::NotExportable))
            .transpose()?;
        let allocation = span.as_ref().map_or(allocation, |span| &span.allocation);
        let mut tables = self.tables.lock();
        tables.clock += 1;
        if let Some(export) = tables.exports.get(&allocation.id) {
            export.last_use.store(tables.clock, Ordering::Relaxed);
            let is_refused = export.was_shadowed && !for_region && is_shadowed(allocation);
            return if is_refused { Err(Reason::AddressReused) } else { Ok(Arc::clone(export)) };
        }
        self.device.bind().map_err(|_| Reason::NotExportable)?;
        tables.withdraw_freed();
        if span.is_none() && !for_region && is_shadowed(allocation) {
            return Err(Reason::AddressReused);
        }
        let files = span.as_ref().map_or(0, |span| span.chunks.len());
        if !tables.make_room(
            if allocation.ours || for_region { 0 } else { allocation.len },
            files,
            self.limit,
        ) {
            return Err(Reason::MappingLimit);
        }
        tables
            .add((allocation, for_region), span.as_ref().map(|span| (span, &self.handover)), shared)
            .map_err(|_| Reason::NotExportable)
    }

    /// Lets go of peers' memory, for a rank that has left: the program's requests may keep its endpoint for long.
    pub fn forget_imports(&self) {
        self.tables.lock().imports.clear();
    }

    /// Exports memory without which the library cannot work. The context must be current.
    pub fn export_own(&self, allocation: &Allocation, shared: &Shared) -> Result<Arc<Export>> {
        self.tables.lock().add((allocation, false), None, shared)
    }

    /// A window in an export of `peer`, if it can be had with no CUDA call and no wait.
    pub fn imported(&self, peer: &Peer, window: Window) -> Option<Mapped> {
        let Region::Device { id, row } = window.region else { return None };
        if peer.same_process {
            let here = |record: &ExportRecord| record.ordinal as usize == self.device.info.ordinal;
            return peer
                .shared()
                .export(row, id)
                .filter(here)
                .map(|record| (record.base + window.offset, None));
        }
        let import = Arc::clone(self.tables.try_lock()?.imports.get(&(peer.rank, id))?);
        Some((import.base + window.offset, Some(import)))
    }

    /// Maps a window in an export of `peer`. The context must be current.
    pub fn import(&self, peer: &Arc<Peer>, window: Window) -> Result<Mapped> {
        let Region::Device { id, row } = window.region else { unreachable!("{window:?} is not on a device") };
        let withdrawn =
            || Error::new(ErrorKind::Aborted, format_args!("rank {} has withdrawn its buffer", peer.rank));
        let record = || peer.shared().export(row, id).ok_or_else(withdrawn);
        if peer.same_process {
            let record = record()?;
            return enable_access(self.device, &record).map(|()| (record.base + window.offset, None));
        }
        let mut tables = self.tables.lock();
        let import = match tables.imports.entry((peer.rank, id)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(Arc::new(Import::open(
                self.device,
                &self.handover,
                self.timeout,
                peer,
                id,
                &record()?,
            )?)),
        };
        Ok((import.base + window.offset, Some(Arc::clone(import))))
    }
}

impl Tables {
    fn add(
        &mut self,
        (allocation, for_region): (&Allocation, bool),
        span: Option<(&Span, &Handover)>,
        shared: &Shared,
    ) -> Result<Arc<Export>> {
        self.clock += 1;
        let (id, mut handle) = (self.clock, sys::CUipcMemHandle { reserved: [0; 64] });
        let descriptors = span.map(|(span, handover)| handover.offer(id, span)).transpose()?;
        if descriptors.is_none() {
            // SAFETY: the pointer is to a local, and the driver checks the address.
            unsafe { sys::cuIpcGetMemHandle(&mut handle, allocation.base) }.to("export GPU memory")?;
        }
        let full =
            || Error::new(ErrorKind::Limit, format_args!("a rank can export {EXPORTS} GPU allocations"));
        let row = self.free_rows.pop().ok_or_else(full)?;
        let export = Arc::new(Export {
            id,
            row,
            allocation: *allocation,
            for_region,
            was_shadowed: for_region && span.is_none() && is_shadowed(allocation),
            descriptors,
            last_use: id.into(),
            importers: Mutex::default(),
        });
        let Allocation { base, len, ordinal, .. } = *allocation;
        let (chunks, handle) = (export.files() as u64, bytemuck::cast(handle.reserved));
        shared.publish_export(row, id, ExportRecord { base, len, ordinal: ordinal as u64, chunks, handle });
        self.counted_bytes += export.counted_bytes();
        self.files += export.files();
        if chunks == 0 {
            ALL_EXPORTS.lock().push(Arc::downgrade(&export));
        }
        self.exports.insert(allocation.id, Arc::clone(&export));
        Ok(export)
    }

    /// Whether `bytes` more may be exported now, with `files` descriptors. If not, starts to withdraw the exports
    /// that were used longest ago.
    fn make_room(&mut self, bytes: u64, files: usize, limit: u64) -> bool {
        let allowance = Handover::allowance();
        if bytes > limit || files > allowance {
            return false;
        }
        // What is short, if the exports that are `leaving` are counted as gone.
        let shortage = |tables: &Self, leaving: &[Arc<Export>]| {
            let counted =
                tables.counted_bytes - leaving.iter().map(|export| export.counted_bytes()).sum::<u64>();
            let open = tables.files - leaving.iter().map(|export| export.files()).sum::<usize>();
            [
                tables.free_rows.len() + leaving.len() <= RESERVED_ROWS,
                counted + bytes > limit,
                open + files > allowance,
            ]
        };
        loop {
            let [rows, bytes, files] = shortage(self, &self.withdrawn);
            let idle = self.exports.iter().filter(|(_, export)| Arc::strong_count(export) == 1);
            let useful = idle.filter(|(_, export)| {
                rows || bytes && export.counted_bytes() > 0 || files && export.files() > 0
            });
            let Some((&oldest, _)) = useful.min_by_key(|(_, export)| export.last_use.load(Ordering::Relaxed))
            else {
                break;
            };
            self.withdraw(oldest);
        }
        self.forget_unmapped();
        shortage(self, &[]) == [false; 3]
    }

    fn withdraw_freed(&mut self) {
        let freed =
            self.exports.iter().filter(|(_, export)| Arc::strong_count(export) == 1 && export.is_freed());
        for allocation in freed.map(|(&allocation, _)| allocation).collect::<Vec<_>>() {
            self.withdraw(allocation);
        }
        self.forget_unmapped();
    }

    fn withdraw(&mut self, allocation: u64) {
        if let Some(export) = self.exports.remove(&allocation) {
            export.importers.lock().iter().for_each(|peer| peer.tell(Frame::Unmap { id: export.id }));
            self.withdrawn.push(export);
        }
    }

    fn forget_unmapped(&mut self) {
        for export in self.withdrawn.extract_if(.., |export| export.is_unmapped()) {
            self.counted_bytes -= export.counted_bytes();
            self.files -= export.files();
            self.free_rows.push(export.row);
        }
    }
}
