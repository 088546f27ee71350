//! Sends, receives, exchanges and copies.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use streamwire::{Source, TagFilter};

use crate::argument::{self, Filter, Tag, Timeout};
use crate::array::Array;
use crate::error::Result;
use crate::operand::{self, Lasts, Operand};
use crate::process::call;
use crate::rank::Rank;
use crate::request::{Pending, Request};
use crate::status::Status;
use crate::stream::{Named, Order};

/// The arguments that every transfer takes.
pub struct Options<'a> {
    pub rank: &'a Rank,
    pub stream: Option<Named>,
    pub timeout: Option<Timeout>,
}

impl Options<'_> {
    pub fn array(&self, object: &Bound<'_, PyAny>, writes: bool) -> PyResult<Array> {
        Array::of(object, writes, Named::handle(&self.stream))
    }

    pub fn operand(&self, array: Array, order: &Order, lasts: Lasts) -> Result<Operand> {
        Operand::new(&self.rank.job, array, order, &self.stream, lasts)
    }

    /// An array's operand, in the order of a call on it alone.
    #[inline(always)]
    pub fn alone(&self, array: Array, lasts: Lasts) -> Result<(Operand, Order)> {
        let order = Order::of(&self.rank.job, &self.stream, array.producer)?;
        Ok((self.operand(array, &order, lasts)?, order))
    }

    /// The bytes of an array that a thread's blocking call can use as they are. That is the short way for a message.
    #[inline(always)]
    fn bytes(&self, array: &Array) -> Option<*mut [u8]> {
        array.as_slice().filter(|_| self.stream.is_none())
    }

    pub fn send(&self, data: &Bound<'_, PyAny>, peer: Option<usize>, tag: u32) -> PyResult<()> {
        let array = self.array(data, false)?;
        // SAFETY: the array is kept until the call is over, and the program leaves it alone until then.
        if let Some(bytes) = self.bytes(&array).map(|bytes| unsafe { &*bytes }) {
            let sent = call(data.py(), || Ok(self.rank.begin(self.timeout).send(bytes, peer, tag)?));
            array.release(data.py());
            return sent;
        }
        call(data.py(), || {
            let (comm, (data, order)) =
                (self.rank.begin(self.timeout), self.alone(array, Lasts::ForTheCall)?);
            match order.stream() {
                Some(stream) => comm.on(stream).send(data.source(), peer, tag),
                None => comm.send(data.source(), peer, tag),
            }?;
            data.finish(&order)
        })
    }

    pub fn recv(&self, out: &Bound<'_, PyAny>, peer: Source, tag: TagFilter) -> PyResult<Status> {
        let array = self.array(out, true)?;
        // SAFETY: as for a send, and the array is writable.
        if let Some(bytes) = self.bytes(&array).map(|bytes| unsafe { &mut *bytes }) {
            let status = call(out.py(), || Ok(self.rank.begin(self.timeout).recv(bytes, peer, tag)?));
            array.release(out.py());
            return status.map(Status::from);
        }
        call(out.py(), || {
            let (comm, (out, order)) = (self.rank.begin(self.timeout), self.alone(array, Lasts::ForTheCall)?);
            let status = match order.stream() {
                Some(stream) => comm.on(stream).recv(out.target(), peer, tag)?.into(),
                None => comm.recv(out.target(), peer, tag)?.into(),
            };
            out.finish(&order).map(|()| status)
        })
    }

    pub fn isend(&self, data: &Bound<'_, PyAny>, peer: Option<usize>, tag: u32) -> PyResult<Request> {
        let array = self.array(data, false)?;
        call(data.py(), || {
            let (comm, (data, order)) =
                (self.rank.begin(self.timeout), self.alone(array, Lasts::UntilWaitedFor)?);
            let pending = match order.stream() {
                Some(stream) => Pending::Stream(comm.on(stream).isend(data.buffer(), peer, tag)?),
                None => Pending::Thread(comm.isend(data.buffer(), peer, tag)?),
            };
            Ok(Request::new(&self.rank.job, pending, data, order))
        })
    }

    pub fn irecv(&self, out: &Bound<'_, PyAny>, peer: Source, tag: TagFilter) -> PyResult<Request> {
        let array = self.array(out, true)?;
        call(out.py(), || {
            let (comm, (out, order)) =
                (self.rank.begin(self.timeout), self.alone(array, Lasts::UntilWaitedFor)?);
            let pending = match order.stream() {
                Some(stream) => Pending::Stream(comm.on(stream).irecv(out.buffer(), peer, tag)?),
                None => Pending::Thread(comm.irecv(out.buffer(), peer, tag)?),
            };
            Ok(Request::new(&self.rank.job, pending, out, order))
        })
    }

    pub fn copy(&self, from: &Bound<'_, PyAny>, into: &Bound<'_, PyAny>) -> PyResult<()> {
        let arrays = [self.array(from, false)?, self.array(into, true)?];
        call(from.py(), || {
            let (comm, blocks) =
                (self.rank.begin(self.timeout), operand::blocks_too(&self.stream, arrays.iter()));
            let order = operand::common_order(&self.rank.job, &self.stream, arrays.iter())?;
            // They may overlap, and so cannot be borrowed as slices.
            let [from, into] = arrays.map(|array| self.operand(array, &order, Lasts::UntilWaitedFor));
            let (from, into) = (from?, into?);
            match order.stream() {
                Some(stream) => comm.on(stream).copy(from.buffer(), into.buffer()),
                None => comm.copy(from.buffer(), into.buffer()),
            }?;
            from.finish(&order).and(into.finish(&order))?;
            if blocks { Order::Thread.wait_for(&order) } else { Ok(()) }
        })
    }

    pub fn exchange<'py>(
        &self,
        py: Python<'py>,
        sends: Option<&Bound<'py, PyAny>>,
        recvs: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Vec<Status>> {
        let (mut arrays, mut to, mut from) = (Vec::new(), Vec::new(), Vec::new());
        for (data, peer, tag) in messages(sends)? {
            to.push((argument::destination(&peer)?, tag.map_or(Ok(Tag(0)), |tag| tag.extract())?.0));
            arrays.push(self.array(&data, false)?);
        }
        for (out, peer, tag) in messages(recvs)? {
            from.push((argument::source(&peer)?, tag.map_or(Ok(Filter::zero()), |tag| tag.extract())?.0));
            arrays.push(self.array(&out, true)?);
        }
        call(py, || {
            let (comm, job) = (self.rank.begin(self.timeout), &self.rank.job);
            let order = operand::common_order(job, &self.stream, arrays.iter())?;
            let blocks = operand::blocks_too(&self.stream, arrays.iter());
            let operands = arrays.into_iter().map(|array| self.operand(array, &order, Lasts::ForTheCall));
            let operands = operands.collect::<Result<Vec<_>>>()?;
            let sends = operands.iter().zip(&to).map(|(data, &(peer, tag))| (data.source(), peer, tag));
            let recvs =
                operands[to.len()..].iter().zip(&from).map(|(out, &(peer, tag))| (out.target(), peer, tag));
            let statuses = match order.stream() {
                Some(stream) => {
                    comm.on(stream).exchange(sends, recvs)?.into_iter().map(Status::from).collect()
                }
                None => comm.exchange(sends, recvs)?.into_iter().map(Status::from).collect(),
            };
            operands.into_iter().try_for_each(|operand| operand.finish(&order))?;
            if blocks {
                Order::Thread.wait_for(&order)?;
            }
            Ok(statuses)
        })
    }
}

type Message<'py> = (Bound<'py, PyAny>, Bound<'py, PyAny>, Option<Bound<'py, PyAny>>);

fn messages<'py>(list: Option<&Bound<'py, PyAny>>) -> PyResult<Vec<Message<'py>>> {
    let read = |message: PyResult<Bound<'py, PyAny>>| match message?.cast_into::<PyTuple>() {
        Ok(fields) if matches!(fields.len(), 2 | 3) => {
            Ok((fields.get_item(0)?, fields.get_item(1)?, fields.iter().nth(2)))
        }
        _ => Err(PyTypeError::new_err(
            "each message of an exchange is a tuple (array, peer) or (array, peer, tag)",
        )),
    };
    list.map_or(Ok(Vec::new()), |list| list.try_iter()?.map(read).collect())
}
