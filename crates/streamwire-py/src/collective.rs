//! The collectives.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use streamwire::{Bf16, Comm, Elements, ElementsMut, F16, Op, Reducible};

use crate::argument::natural;
use crate::array::Array;
use crate::error::{Result, invalid};
use crate::layout::Selection;
use crate::message::Options;
use crate::operand::{self, Lasts, Operand};
use crate::package;
use crate::packed::Packed;
use crate::process::call;
use crate::stream::Order;

type Reduce = fn(&Comm, &Order, &Operand, Op) -> streamwire::Result<()>;

fn reduce<T: Reducible>(comm: &Comm, order: &Order, data: &Operand, op: Op) -> streamwire::Result<()> {
    match order.stream() {
        Some(stream) => comm.on(stream).allreduce_as::<T>(data.buffer(), op),
        None => comm.allreduce_as::<T>(data.bytes_mut::<ElementsMut<u8>>(), op),
    }
}

fn dtype(array: &Bound<'_, PyAny>) -> PyResult<Option<String>> {
    package::dtype_name(array.py())?.call1((Selection::whole(array),))?.extract()
}

fn reducer(dtype: &str, op: Op) -> PyResult<Reduce> {
    Ok(match dtype {
        "int8" => reduce::<i8>,
        "int16" => reduce::<i16>,
        "int32" => reduce::<i32>,
        "int64" => reduce::<i64>,
        "uint8" => reduce::<u8>,
        "uint16" => reduce::<u16>,
        "uint32" => reduce::<u32>,
        "uint64" => reduce::<u64>,
        "float16" => reduce::<F16>,
        "bfloat16" => reduce::<Bf16>,
        "float32" => reduce::<f32>,
        "float64" => reduce::<f64>,
        "bool" if op != Op::Sum => reduce::<u8>,
        "complex64" if op == Op::Sum => reduce::<f32>,
        "complex128" if op == Op::Sum => reduce::<f64>,
        _ => {
            return Err(PyTypeError::new_err(format!(
                "allreduce has no {} of {dtype}",
                format!("{op:?}").to_lowercase()
            )));
        }
    })
}

impl Options<'_> {
    /// Checks a collective's arguments. If they are wrong, it fails at the other ranks too, which would wait for ever.
    pub fn checked<T: Send>(&self, py: Python<'_>, check: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        check().or_else(|error| call(py, || self.declining(Err(error.into()))))
    }

    fn declining<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|_| self.rank.comm.decline_collective())
    }

    /// An array's contiguous operand, in the order of a call on it alone.
    fn packed(&self, array: Array, lasts: Lasts) -> Result<(Packed, Order)> {
        let (operand, order) = self.alone(array, lasts)?;
        Ok((Packed::new(self, operand, &order)?, order))
    }

    pub fn allreduce(&self, data: &Bound<'_, PyAny>, op: PyResult<String>) -> PyResult<()> {
        let (array, reduce, op) = self.checked(data.py(), || {
            let op = match &*op? {
                "sum" => Op::Sum,
                "min" => Op::Min,
                "max" => Op::Max,
                op => return Err(invalid(format_args!("op is 'sum', 'min' or 'max', not {op:?}"))),
            };
            Ok((self.array(data, true)?, reducer(dtype(data)?.as_deref().unwrap_or("uint8"), op)?, op))
        })?;
        call(data.py(), || {
            let (data, order) = self.declining(self.packed(array, Lasts::ForTheCall))?;
            reduce(&self.rank.begin(self.timeout), &order, &data.operand, op)?;
            data.finish(self, &order, true)
        })
    }

    pub fn broadcast(&self, data: &Bound<'_, PyAny>, root: &Bound<'_, PyAny>) -> PyResult<()> {
        let (array, root, receives) = self.checked(data.py(), || {
            let root = natural(root, "root", "a rank")?;
            let receives = root != self.rank.comm.rank();
            Ok((self.array(data, receives)?, root, receives))
        })?;
        call(data.py(), || {
            // The root's array may be read-only, and so cannot be borrowed as a mutable slice.
            let (data, order) = self.declining(self.packed(array, Lasts::UntilWaitedFor))?;
            let comm = self.rank.begin(self.timeout);
            match order.stream() {
                Some(stream) => comm.on(stream).broadcast(data.operand.buffer(), root),
                None => comm.broadcast(data.operand.buffer(), root),
            }?;
            data.finish(self, &order, receives)
        })
    }

    pub fn allgather(&self, data: &Bound<'_, PyAny>, out: &Bound<'_, PyAny>) -> PyResult<()> {
        let arrays = self.checked(data.py(), || {
            let arrays = [self.array(data, false)?, self.array(out, true)?];
            match (dtype(data)?, dtype(out)?) {
                (Some(own), Some(all)) if own != all => {
                    Err(invalid(format_args!("allgather: the data is {own}, and the output {all}")))
                }
                _ => Ok(arrays),
            }
        })?;
        call(data.py(), || {
            let (comm, job) = (self.rank.begin(self.timeout), &self.rank.job);
            let blocks = operand::blocks_too(&self.stream, arrays.iter());
            let (order, data, out) = self.declining((|| {
                let order = operand::common_order(job, &self.stream, arrays.iter())?;
                // They may overlap, and so cannot be borrowed as slices.
                let [data, out] = arrays.map(|array| {
                    Packed::new(self, self.operand(array, &order, Lasts::UntilWaitedFor)?, &order)
                });
                Ok((order, data?, out?))
            })())?;
            match order.stream() {
                Some(stream) => comm.on(stream).allgather(data.operand.buffer(), out.operand.buffer()),
                None => comm.allgather(data.operand.bytes::<Elements<u8>>(), out.operand.buffer()),
            }?;
            data.finish(self, &order, false).and(out.finish(self, &order, true))?;
            if blocks { Order::Thread.wait_for(&order) } else { Ok(()) }
        })
    }
}
