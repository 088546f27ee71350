//! Carries the rounds of a pair over the network, from the sender's image to the receiver's.

use std::ops::Range;
use std::sync::Arc;

use streamwire_proto::bell::Urgency;
use streamwire_proto::desk::gate;
use streamwire_proto::relay::credit;

use super::end::{End, Far};
use crate::endpoint::Endpoint;
use crate::endpoint::cpu::SHORT;
use crate::error::Error;
use crate::idle::Idle;
use crate::link::frame::Frame;
use crate::link::network::{Berth, Landing, Loan, Network, PIECES_IN_FLIGHT};
use crate::link::shared::Shared;
use crate::ucx::Extent;

impl End {
    /// The part of its image that holds `units`.
    fn extent(&self, units: &Range<u64>) -> Extent {
        let bytes = if self.cut.size == 0 { 0..0 } else { units.start as usize..units.end as usize };
        Extent::on_host(self.image() + bytes.start, bytes.len())
    }

    /// Sends units that are ready, and returns when their memory is free again. `false` means that the pair or the
    /// line has failed.
    pub(super) fn transmit(&self, endpoint: &Endpoint, far: &Far, units: Range<u64>) -> bool {
        let (network, rank) = (self.peer.network(), self.peer.rank);
        let frame = |units: &Range<u64>| Frame::Part {
            request: far.profile.id.into(),
            start: units.start,
            end: units.end,
        };
        let Extent { address, len, .. } = self.extent(&units);
        if len as u64 <= SHORT {
            // SAFETY: these partitions are ready, and so the relay's to read.
            network
                .send(rank, frame(&units), unsafe { std::slice::from_raw_parts(address as *const u8, len) });
            return true;
        }
        let (loan, offered) = (Arc::<Loan>::default(), network.offers(len as u64, false));
        let wait_for = |most: usize| {
            let mut idle = Idle::default();
            while loan.out() > most {
                if endpoint.poll_network() {
                    idle.reset();
                } else if let Some(nap) = idle.pause(1, || false) {
                    endpoint.leave_network_alone();
                    std::thread::sleep(nap);
                }
            }
        };
        let (piece, has_failed) = (Network::piece(offered), || self.desk().head.has(gate::FAILED));
        let mut handed = units.start;
        while handed < units.end && !has_failed() && !self.peer.is_gone() {
            let units = handed..units.end.min(handed + piece as u64);
            handed = units.end;
            // SAFETY: as above, and the loan is waited for below.
            unsafe { network.lend(rank, frame(&units), self.extent(&units), offered, &loan) };
            wait_for(PIECES_IN_FLIGHT - 1);
        }
        wait_for(0);
        loan.is_repaid() && !has_failed() && handed == units.end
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
