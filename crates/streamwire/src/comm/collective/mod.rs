//! The collectives: their calls, and the checks of their arguments.

pub(crate) mod array;
pub(crate) mod element;
pub(crate) mod half;
mod local;
pub(super) mod rounds;

use bytemuck::Pod;
use streamwire_proto::collective::Kind;

use self::array::{Elements, ElementsMut};
use self::element::{Op, Reducible};
use self::rounds::Run;
use super::Comm;
use super::on_stream::OnStream;
use crate::buffer::Buffer;
use crate::error::{Error, Result};
use crate::stream::Stream;

/// Every rank makes a communicator's collectives in the same order, and with the same length, element type,
/// operation and root. Each may use any memory, from its thread or on any stream.
impl Comm {
    /// Replaces each element by the sum, least or greatest of those at its index on all ranks.
    ///
    /// Every rank gets the same bits. They depend on the values and the number of ranks, and on nothing else.
    pub fn allreduce<'a, T: Reducible>(&self, data: impl Into<ElementsMut<'a, T>>, op: Op) -> Result<()> {
        self.reduce::<T, T>(None, data.into(), op)
    }

    /// Like [`Self::allreduce`], for bytes that hold whole, aligned elements of `T`. It is for bindings to languages
    /// that name the type at run time.
    #[doc(hidden)]
    pub fn allreduce_as<'a, T: Reducible>(
        &self,
        bytes: impl Into<ElementsMut<'a, u8>>,
        op: Op,
    ) -> Result<()> {
        self.reduce::<T, u8>(None, bytes.into(), op)
    }

    /// Gives every rank the elements of `root`, whose own are only read.
    pub fn broadcast<'a, T: Pod>(&self, data: impl Into<ElementsMut<'a, T>>, root: usize) -> Result<()> {
        self.spread(None, data.into(), root)
    }

    /// Fills `out` with the `data` of all ranks, in rank order. `data` may be this rank's own range of `out`.
    pub fn allgather<'a, T: Pod>(
        &self,
        data: impl Into<Elements<'a, T>>,
        out: impl Into<ElementsMut<'a, T>>,
    ) -> Result<()> {
        self.gather("allgather", None, data.into(), out.into())
    }

    /// Takes the place of this rank's next collective, and fails that at the other ranks. It is for bindings that
    /// have found a wrong argument themselves.
    #[doc(hidden)]
    pub fn decline_collective(&self) {
        let declined = Error::invalid("the rank has declined the collective");
        // No element has this size, so the other ranks find that the calls differ.
        let _ =
            Run::new(self, "collective", None, Kind::Allgather, 0, usize::MAX).see_through(|_| Err(declined));
    }

    /// The memory is an array of `Unit`, which is `T` or bytes.
    fn reduce<T: Reducible, Unit: Pod>(
        &self,
        stream: Option<Stream<'_>>,
        data: ElementsMut<'_, Unit>,
        op: Op,
    ) -> Result<()> {
        let (name, data) = ("allreduce", data.0);
        let element = (T::TYPE as usize) << 2 | op as usize;
        Run::new(self, name, stream, Kind::Allreduce, data.nbytes(), element).see_through(|run| {
            data.check_contiguous(name).and(data.check_writable(name))?;
            data.check_holds::<T>(name)?;
            let scratch = run.scratch(data.memory())?;
            let scratch_bytes = scratch.as_ref().map(|scratch| Elements::from(scratch).bytes());
            run.rounds([Some(data.bytes()), None, scratch_bytes], &|run, reduction| {
                let scratch = scratch.as_ref().expect("a collective that reduces has scratch memory");
                local::reduce::<T, Unit>(run, &data, scratch, reduction, op)
            })
        })
    }

    fn spread<T: Pod>(
        &self,
        stream: Option<Stream<'_>>,
        data: ElementsMut<'_, T>,
        root: usize,
    ) -> Result<()> {
        let (name, data) = ("broadcast", data.0);
        // With a wrong root too, the other ranks have to be told.
        let kind = Kind::Broadcast { root: root.min(self.size() - 1) };
        Run::new(self, name, stream, kind, data.nbytes(), size_of::<T>()).see_through(|run| {
            self.job_rank(name, root).and(data.check_contiguous(name))?;
            if root != self.rank() {
                data.check_writable(name)?;
            }
            run.rounds([Some(data.bytes()), None, None], &|_, _| unreachable!("a broadcast reduces nothing"))
        })
    }

    pub(super) fn gather<T: Pod>(
        &self,
        name: &'static str,
        stream: Option<Stream<'_>>,
        data: Elements<'_, T>,
        out: ElementsMut<'_, T>,
    ) -> Result<()> {
        let (out, size) = (out.0, self.size());
        Run::new(self, name, stream, Kind::Allgather, data.nbytes(), size_of::<T>()).see_through(|run| {
            data.check_contiguous(name).and(out.check_contiguous(name)).and(out.check_writable(name))?;
            if data.len().checked_mul(size) != Some(out.len()) {
                return Err(Error::invalid(format_args!(
                    "{name}: the output has {} elements, and not {} for each of {size} ranks",
                    out.len(),
                    data.len()
                )));
            }
            let (own, all) = (data.bytes(), out.bytes());
            let in_place = own.start == all.start + self.rank() * own.len;
            if !in_place && own.start < all.start + all.len && all.start < own.start + own.len {
                let cause = "the data overlaps the output, and is not this rank's own range of it";
                return Err(Error::invalid(format_args!("{name}: {cause}")));
            }
            run.rounds([Some(all), Some(own), None], &|_, _| unreachable!("an allgather reduces nothing"))
        })
    }
}

impl OnStream<'_> {
    /// Queues [`Comm::allreduce`].
    pub fn allreduce<T: Reducible>(self, data: &Buffer<T>, op: Op) -> Result<()> {
        self.comm.reduce::<T, T>(Some(self.stream), data.into(), op)
    }

    /// Queues [`Comm::allreduce_as`].
    #[doc(hidden)]
    pub fn allreduce_as<T: Reducible>(self, bytes: &Buffer<u8>, op: Op) -> Result<()> {
        self.comm.reduce::<T, u8>(Some(self.stream), bytes.into(), op)
    }

    /// Queues [`Comm::broadcast`].
    pub fn broadcast<T: Pod>(self, data: &Buffer<T>, root: usize) -> Result<()> {
        self.comm.spread(Some(self.stream), data.into(), root)
    }

    /// Queues [`Comm::allgather`].
    pub fn allgather<T: Pod>(self, data: &Buffer<T>, out: &Buffer<T>) -> Result<()> {
        self.comm.gather("allgather", Some(self.stream), data.into(), out.into())
    }
}
