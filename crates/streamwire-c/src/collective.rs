//! Allreduce, broadcast and allgather.

use std::ffi::{c_int, c_void};

use streamwire::{Bf16, Comm, F16, Op, Reducible, Stream};

use crate::argument::{natural, plain, required};
use crate::comm::sw_comm_t;
use crate::error::{Error, Result, entry, sw_result_t};
use crate::place::Place;
use crate::stream::sw_stream_t;

/// The type of the elements that sw_allreduce combines.
pub type sw_type_t = c_int;

/// int8_t.
pub const SW_INT8: sw_type_t = 16;
/// int16_t.
pub const SW_INT16: sw_type_t = 17;
/// int32_t.
pub const SW_INT32: sw_type_t = 18;
/// int64_t.
pub const SW_INT64: sw_type_t = 19;
/// uint8_t.
pub const SW_UINT8: sw_type_t = 20;
/// uint16_t.
pub const SW_UINT16: sw_type_t = 21;
/// uint32_t.
pub const SW_UINT32: sw_type_t = 22;
/// uint64_t.
pub const SW_UINT64: sw_type_t = 23;
/// IEEE half precision, as in CUDA's __half.
pub const SW_FLOAT16: sw_type_t = 24;
/// The upper half of a float, as in CUDA's __nv_bfloat16.
pub const SW_BFLOAT16: sw_type_t = 25;
/// float.
pub const SW_FLOAT32: sw_type_t = 26;
/// double.
pub const SW_FLOAT64: sw_type_t = 27;

/// How sw_allreduce combines elements. A NaN in any rank's element makes the result NaN.
pub type sw_op_t = c_int;

/// The sum. Integers wrap.
pub const SW_SUM: sw_op_t = 64;
/// The least.
pub const SW_MIN: sw_op_t = 65;
/// The greatest.
pub const SW_MAX: sw_op_t = 66;

/// Checks the arguments of a collective. After a wrong one, the other ranks must not wait for this one.
pub(crate) fn checked<T>(comm: &Comm, check: impl FnOnce() -> Result<T>) -> Result<T> {
    check().inspect_err(|_| comm.decline_collective())
}

type Allreduce = fn(&Comm, Option<Stream<'_>>, &mut Place, Op) -> streamwire::Result<()>;

/// The size of an element, and its allreduce.
fn element(element_type: sw_type_t) -> Result<(usize, Allreduce)> {
    fn of<T: Reducible>() -> (usize, Allreduce) {
        (size_of::<T>(), |comm, stream, place, op| match stream {
            None => comm.allreduce_as::<T>(place.elements_mut(), op),
            Some(stream) => comm.on(stream).allreduce_as::<T>(place.buffer(), op),
        })
    }
    Ok(match element_type {
        SW_INT8 => of::<i8>(),
        SW_INT16 => of::<i16>(),
        SW_INT32 => of::<i32>(),
        SW_INT64 => of::<i64>(),
        SW_UINT8 => of::<u8>(),
        SW_UINT16 => of::<u16>(),
        SW_UINT32 => of::<u32>(),
        SW_UINT64 => of::<u64>(),
        SW_FLOAT16 => of::<F16>(),
        SW_BFLOAT16 => of::<Bf16>(),
        SW_FLOAT32 => of::<f32>(),
        SW_FLOAT64 => of::<f64>(),
        _ => return Err(Error::invalid(format_args!("{element_type} is not a type of element"))),
    })
}

fn operation(op: sw_op_t) -> Result<Op> {
    match op {
        SW_SUM => Ok(Op::Sum),
        SW_MIN => Ok(Op::Min),
        SW_MAX => Ok(Op::Max),
        _ => Err(Error::invalid(format_args!("op is SW_SUM, SW_MIN or SW_MAX, not {op}"))),
    }
}

/// Replaces each of `count` elements by the sum, least or greatest of those at its index on all ranks. Every rank gets
/// the same bits.
///
/// All ranks make a communicator's collectives in the same order, with the same length, type, operation and root. Each
/// may use any memory, from its thread or on any stream. A wrong argument on one rank fails the call on all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_allreduce(
    comm: Option<&sw_comm_t>,
    data: *mut c_void,
    count: usize,
    element_type: sw_type_t,
    op: sw_op_t,
    stream: sw_stream_t,
) -> sw_result_t {
    entry("allreduce", || {
        let handle = required(comm, "comm")?;
        let (allreduce, op, order, mut place) = checked(&handle.comm, || {
            let ((size, allreduce), op) = (element(element_type)?, operation(op)?);
            // SAFETY: the C contract.
            unsafe {
                Ok((
                    allreduce,
                    op,
                    stream.order(comm)?,
                    Place::new(handle, data, plain(count)?.saturating_mul(size), stream)?,
                ))
            }
        })?;
        allreduce(&handle.comm, order.stream(), &mut place, op)?;
        place.recycle();
        Ok(())
    })
}

/// Gives every rank the bytes of `root`, whose own are only read. It is a collective, like sw_allreduce.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_broadcast(
    comm: Option<&sw_comm_t>,
    data: *mut c_void,
    nbytes: usize,
    root: c_int,
    stream: sw_stream_t,
) -> sw_result_t {
    entry("broadcast", || {
        let handle = required(comm, "comm")?;
        // SAFETY: the C contract.
        let (root, order, mut place) = checked(&handle.comm, || unsafe {
            Ok((
                natural(root, "root")?,
                stream.order(comm)?,
                Place::new(handle, data, plain(nbytes)?, stream)?,
            ))
        })?;
        match order.stream() {
            None => handle.comm.broadcast(place.elements_mut(), root)?,
            Some(stream) => handle.comm.on(stream).broadcast(place.buffer(), root)?,
        }
        place.recycle();
        Ok(())
    })
}

/// Fills `out` with the `nbytes` at `data` of every rank, in rank order. `data` may be this rank's own part of `out`.
/// It is a collective, like sw_allreduce.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_allgather(
    comm: Option<&sw_comm_t>,
    data: *const c_void,
    nbytes: usize,
    out: *mut c_void,
    stream: sw_stream_t,
) -> sw_result_t {
    entry("allgather", || {
        let handle = required(comm, "comm")?;
        let total = nbytes.saturating_mul(handle.comm.size());
        // SAFETY: the C contract.
        let (order, own, mut all) = checked(&handle.comm, || unsafe {
            let own = Place::new(handle, data, plain(nbytes)?, stream)?;
            Ok((stream.order(comm)?, own, Place::new(handle, out, total, stream)?))
        })?;
        match order.stream() {
            None => handle.comm.allgather(own.elements(), all.elements_mut())?,
            Some(stream) => handle.comm.on(stream).allgather(own.buffer(), all.buffer())?,
        }
        own.recycle();
        all.recycle();
        Ok(())
    })
}
