//! An array as the library's calls take it: ordered after its producer.

use streamwire::{Buffer, RecvBuf, SendBuf};

use crate::array::Array;
use crate::error::Result;
use crate::rank::Job;
use crate::stream::{Named, Order};

/// An array, and the order of a call on it.
pub struct Operand {
    place: Place,
    /// The array's own stream, if that is not the call's and has to wait for it.
    follower: Option<Order>,
}

enum Place {
    /// For a call that is over when it returns.
    Borrowed(Array),
    Held(Buffer<u8>),
}

/// When a call is through with its memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Lasts {
    ForTheCall,
    UntilWaitedFor,
}

impl Operand {
    /// Queues the wait for the array's producer.
    #[inline]
    pub fn new(job: &Job, array: Array, order: &Order, named: &Option<Named>, lasts: Lasts) -> Result<Self> {
        if lasts == Lasts::ForTheCall && matches!(order, Order::Thread) && array.as_slice().is_some() {
            return Ok(Self { place: Place::Borrowed(array), follower: None });
        }
        Self::held(job, array, order, named)
    }

    fn held(job: &Job, array: Array, order: &Order, named: &Option<Named>) -> Result<Self> {
        job.tidy();
        let producer = follow(job, array.producer, order)?;
        let follower = producer.filter(|_| named.is_none() || array.orders_both_ways());
        Ok(Self { place: Place::Held(array.into_buffer()?), follower })
    }

    /// Unless it is borrowed.
    pub fn buffer(&self) -> &Buffer<u8> {
        match &self.place {
            Place::Borrowed(_) => unreachable!("only a thread's blocking call borrows"),
            Place::Held(buffer) => buffer,
        }
    }

    /// Its bytes, as a slice or as a buffer.
    pub fn bytes<'a, T: From<&'a [u8]> + From<&'a Buffer<u8>>>(&'a self) -> T {
        match self.slice() {
            // SAFETY: the array is kept alive, and the program leaves it alone during the call.
            Some(bytes) => unsafe { &*bytes }.into(),
            None => self.buffer().into(),
        }
    }

    /// For an array that is writable.
    pub fn bytes_mut<'a, T: From<&'a mut [u8]> + From<&'a Buffer<u8>>>(&'a self) -> T {
        match self.slice() {
            // SAFETY: as above. The library keeps only the address and length, and checks for overlaps.
            Some(bytes) => unsafe { &mut *bytes }.into(),
            None => self.buffer().into(),
        }
    }

    pub fn source(&self) -> SendBuf<'_> {
        self.bytes()
    }

    pub fn target(&self) -> RecvBuf<'_> {
        self.bytes_mut()
    }

    fn slice(&self) -> Option<*mut [u8]> {
        if let Place::Borrowed(array) = &self.place { array.as_slice() } else { None }
    }

    /// Its buffer, if that is not contiguous.
    pub fn strided(&mut self) -> Option<&mut Buffer<u8>> {
        match &mut self.place {
            Place::Held(buffer) if !buffer.is_contiguous() => Some(buffer),
            _ => None,
        }
    }

    /// Queues what follows the transfer in `order`.
    pub fn finish(self, order: &Order) -> Result<()> {
        self.follower.map_or(Ok(()), |follower| follower.wait_for(order))
    }
}

/// Makes `order` wait for an array's own stream. Returns that, if it is another.
pub fn follow(job: &Job, producer: Option<usize>, order: &Order) -> Result<Option<Order>> {
    let Some(producer) = producer.map(|handle| job.stream(handle)).transpose()?.map(Order::Cuda) else {
        return Ok(None);
    };
    // A graph cannot depend on a stream that is not part of its capture.
    if producer.is(order) || order.is_captured()? && !producer.is_captured().unwrap_or(false) {
        return Ok(None);
    }
    order.wait_for(&producer).map(|()| Some(producer))
}

/// The order of a call on several arrays: the named stream, or the first device array's.
pub fn common_order<'a>(
    job: &Job,
    named: &Option<Named>,
    mut arrays: impl Iterator<Item = &'a Array>,
) -> Result<Order> {
    Order::of(job, named, arrays.find_map(|array| array.producer))
}

/// Whether the thread has to wait for such a call, because it has host arrays that no named stream orders.
pub fn blocks_too<'a>(named: &Option<Named>, mut arrays: impl Iterator<Item = &'a Array>) -> bool {
    named.is_none() && arrays.any(|array| array.producer.is_none() && array.nbytes > 0)
}
