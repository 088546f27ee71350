//! The arrays of something that outlasts its call, whose libraries have a part in each later call.

use parking_lot::Mutex;
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::array::Array;
use crate::error::Result;
use crate::layout::Selection;
use crate::rank::Job;
use crate::stream::{Named, Order};
use crate::{operand, package};

#[derive(Default)]
pub struct Anchor {
    /// Device arrays, whose libraries are asked for their current streams.
    arrays: Mutex<Vec<Py<PyAny>>>,
    /// Each tells a library that keeps count of a write to its array.
    write_markers: Mutex<Vec<Py<PyAny>>>,
}

/// The arrays' own streams at one call, each with whether it waits for the call's.
#[derive(Default)]
pub struct Producers(SmallVec<[(usize, bool); 1]>);

fn held<'py>(py: Python<'py>, list: &Mutex<Vec<Py<PyAny>>>) -> SmallVec<[Bound<'py, PyAny>; 2]> {
    list.lock().iter().map(|object| object.bind(py).clone()).collect()
}

impl Anchor {
    /// `array` is what has been read of `object`.
    pub fn add(&mut self, object: &Bound<'_, PyAny>, array: &Array, writes: bool) -> PyResult<()> {
        let (py, object, arrays) = (object.py(), Selection::whole(object), self.arrays.get_mut());
        let is_alike = |other: &Py<PyAny>| other.bind(py).get_type().is(object.get_type());
        if array.producer.is_some() && !(array.is_on_current_stream() && arrays.iter().any(is_alike)) {
            arrays.push(object.clone().unbind());
        }
        if writes {
            let marker: Option<Py<PyAny>> = package::write_marker(py)?.call1((object,))?.extract()?;
            self.write_markers.get_mut().extend(marker);
        }
        Ok(())
    }

    pub fn producers(&self, py: Python<'_>, named: &Option<Named>) -> PyResult<Producers> {
        let mut producers = Producers::default();
        for object in held(py, &self.arrays) {
            let array = Array::of(&object, false, Named::handle(named))?;
            producers.0.extend(array.producer.map(|stream| (stream, array.orders_both_ways())));
        }
        Ok(producers)
    }

    pub fn mark_written(&self, py: Python<'_>) -> PyResult<()> {
        held(py, &self.write_markers).iter().try_for_each(|marker| marker.call0().map(drop))
    }

    pub fn release(&self) {
        drop([&self.arrays, &self.write_markers].map(|list| std::mem::take(&mut *list.lock())));
    }
}

impl Producers {
    /// The stream that is named, or else the first device array's.
    pub fn order(&self, job: &Job, named: &Option<Named>) -> Result<Order> {
        Order::of(job, named, self.0.first().map(|&(stream, _)| stream))
    }

    /// Makes `order` wait for them.
    pub fn lead(&self, job: &Job, order: &Order) -> Result<()> {
        self.0.iter().try_for_each(|&(stream, _)| operand::follow(job, Some(stream), order).map(drop))
    }

    /// Makes those wait for `order` that have to: all of them, unless the call has named it.
    pub fn follow(&self, job: &Job, order: &Order, named: &Option<Named>) -> Result<()> {
        for &(stream, _) in self.0.iter().filter(|&&(_, both_ways)| both_ways || named.is_none()) {
            let own = Order::Cuda(job.stream(stream)?);
            if !own.is(order) && !order.is_captured()? {
                own.wait_for(order)?;
            }
        }
        Ok(())
    }
}
