//! Contiguous copies of arrays, for the collectives, which follow no layout.

use streamwire::{Buffer, Comm};

use crate::error::Result;
use crate::message::Options;
use crate::operand::Operand;
use crate::stream::Order;

/// An operand whose bytes are contiguous.
pub struct Packed {
    pub operand: Operand,
    /// The array that it is a copy of, if that is not.
    original: Option<Buffer<u8>>,
    /// All of the memory that the copy begins, if it can be used again after the call.
    scratch: Option<Buffer<u8>>,
}

fn copy(comm: &Comm, order: &Order, from: &Buffer<u8>, into: &Buffer<u8>) -> Result<()> {
    Ok(order.stream().map_or_else(|| comm.copy(from, into), |stream| comm.on(stream).copy(from, into))?)
}

impl Packed {
    pub fn new(options: &Options<'_>, mut operand: Operand, order: &Order) -> Result<Self> {
        let Some(array) = operand.strided() else {
            return Ok(Self { operand, original: None, scratch: None });
        };
        let (job, nbytes, memory) = (&options.rank.job, array.len(), array.memory());
        let scratch = (!order.is_captured()?).then(|| job.take_scratch(nbytes, memory, order)).transpose()?;
        let packed = scratch.clone().map_or_else(|| job.allocate(nbytes, memory), Ok)?.slice(..nbytes)?;
        copy(&options.rank.begin(options.timeout), order, array, &packed)?;
        let original = Some(std::mem::replace(array, packed));
        Ok(Self { operand, original, scratch })
    }

    /// Queues what follows the collective in `order`.
    pub fn finish(self, options: &Options<'_>, order: &Order, received: bool) -> Result<()> {
        if let Some(original) = self.original.filter(|_| received) {
            copy(&options.rank.begin(options.timeout), order, self.operand.buffer(), &original)?;
        }
        self.scratch.into_iter().for_each(|scratch| options.rank.job.give_scratch(order, scratch));
        self.operand.finish(order)
    }
}
