//! Carries the rounds of a pair over the network, from the sender's image to the receiver's.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use streamwire_proto::bell::Urgency;
use streamwire_proto::desk::gate;
use streamwire_proto::relay::credit;

use super::end::{End, Far};
use crate::endpoint::Endpoint;
use crate::endpoint::cpu::SHORT;
use crate::error::Error;
use crate::link::frame::Frame;
use crate::link::network::{Berth, Landing, Loan, Network, PIECES_IN_FLIGHT};
use crate::link::shared::Shared;
use crate::ucx::Extent;

/// Partitions that are on their way out.
pub(super) struct Shipment {
    pub run: Range<usize>,
    /// Those that the network has not had yet.
    units: Range<u64>,
    offered: bool,
    loan: Arc<Loan>,
}

impl Shipment {
    pub fn is_sent(&self) -> bool {
        self.units.is_empty() && self.loan.is_repaid()
    }
}

fn part(far: &Far, units: &Range<u64>) -> Frame {
    Frame::Part { request: far.profile.id.into(), start: units.start, end: units.end }
}

impl End {
    /// The part of its image that holds `units`.
    fn extent(&self, units: &Range<u64>) -> Extent {
        let bytes = if self.cut.size == 0 { 0..0 } else { units.start as usize..units.end as usize };
        Extent::on_host(self.image() + bytes.start, bytes.len())
    }

    /// Sends partitions that are ready. What is not short is left to [`Self::push`].
    pub(super) fn transmit(&self, far: &Far, run: Range<usize>) -> Shipment {
        let (network, units) = (self.peer.network(), self.cut.units(&run));
        let Extent { address, len, .. } = self.extent(&units);
        let mut shipment =
            Shipment { run, units, offered: network.offers(len as u64, false), loan: Arc::default() };
        if len as u64 <= SHORT {
            // SAFETY: these partitions are ready, and so the relay's to read.
            let bytes = unsafe { std::slice::from_raw_parts(address as *const u8, len) };
            network.send(self.peer.rank, part(far, &shipment.units), bytes);
            shipment.units.start = shipment.units.end;
        }
        shipment
    }

    /// Lends the network what it takes now, oldest first. Returns the next shipment that it is through with.
    pub(super) fn push(&self, shipments: &mut VecDeque<Shipment>) -> Option<Shipment> {
        let (far, stopped) = (self.far.get()?, self.desk().head.has(gate::FAILED) || self.peer.is_gone());
        if let Some(Shipment { units, offered, loan, .. }) =
            shipments.iter_mut().find(|one| !one.units.is_empty())
        {
            let network = self.peer.network();
            while !stopped && !units.is_empty() && loan.out() < PIECES_IN_FLIGHT {
                let piece = units.start..units.end.min(units.start + Network::piece(*offered) as u64);
                units.start = piece.end;
                // SAFETY: as above, and the relay counts as copying while it has the shipment.
                unsafe {
                    network.lend(self.peer.rank, part(far, &piece), self.extent(&piece), *offered, loan)
                };
            }
            network.flush();
        }
        let is_over = shipments.front().is_some_and(|one| one.loan.out() == 0 && (stopped || one.is_sent()));
        is_over.then(|| shipments.pop_front())?
    }

    fn credit(&self, shared: &Shared, units: Range<u64>) {
        credit(self.desk(), self.cut, units);
        shared.control().ring_pairs(Urgency::Routine);
    }
}

impl Endpoint {
    /// The receiver that some units of a round are for. It fails if they do not fit.
    fn receiver(&self, rank: u32, id: u32, units: &Range<u64>, len: usize) -> Option<Arc<End>> {
        let end = self.pairs.get(id).filter(|end| end.peer.rank == rank && !end.direct)?;
        let within = units.start <= units.end && units.end <= end.cut.units(&end.cut.all()).end;
        if within && end.extent(units).len == len {
            return Some(end);
        }
        end.fail(self, Error::invalid(format_args!("rank {rank} has sent bytes past its end")), None);
        None
    }

    pub(in crate::endpoint) fn receive_part(&self, rank: u32, id: u32, units: Range<u64>, payload: &[u8]) {
        let Some(end) = self.receiver(rank, id, &units, payload.len()) else { return };
        if !payload.is_empty() {
            let to = end.extent(&units).address as *mut u8;
            // SAFETY: the range is within the landing, which is open, and is not read before it is credited.
            unsafe { std::ptr::copy_nonoverlapping(payload.as_ptr(), to, payload.len()) };
        }
        end.credit(&self.shared, units);
    }

    pub(in crate::endpoint) fn berth_part(&self, rank: u32, id: u32, units: Range<u64>, len: usize) -> Berth {
        let Some(end) = self.receiver(rank, id, &units, len) else { return Berth::Nowhere };
        let (extent, shared) = (end.extent(&units), Arc::clone(&self.shared));
        let finish = move |has_come: bool| _ = has_come.then(|| end.credit(&shared, units));
        Berth::At(Landing { extent, finish: Box::new(finish) })
    }
}
