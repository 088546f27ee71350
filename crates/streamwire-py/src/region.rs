//! Arrays that other ranks put into and get from.

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use streamwire::{KEY_LEN, Permission, Source};

use crate::anchor::Anchor;
use crate::argument::{self, Natural, Object, Timeout, natural};
use crate::array::Array;
use crate::error::{Result, exception, invalid};
use crate::message::Options;
use crate::operand::Lasts;
use crate::package;
use crate::process::{Owned, call};
use crate::rank::Rank;
use crate::stream::Named;

/// An array that ranks with its ``key`` put into and get from, with no call by its owner. See ``Comm.register``.
///
/// Dropping it closes it in the background, and the array lives until that is done.
#[pyclass(frozen, module = "streamwire")]
pub struct Region {
    rank: Owned<Rank>,
    /// `None` once it is closed.
    core: Owned<Mutex<Option<streamwire::Region>>>,
    anchor: Anchor,
    key: [u8; KEY_LEN],
    /// Its length in bytes.
    #[pyo3(get)]
    nbytes: usize,
    /// How many signals it has.
    #[pyo3(get)]
    signals: usize,
    /// What its key allows: ``"r"``, ``"w"`` or ``"rw"``.
    #[pyo3(get)]
    permission: &'static str,
}

pub fn spell(permission: Permission) -> &'static str {
    match permission {
        Permission::Read => "r",
        Permission::Write => "w",
        Permission::ReadWrite => "rw",
    }
}

/// The `take` and `peer` of a wait.
fn terms(take: Option<Object>, peer: Option<Object>) -> PyResult<(u32, Source)> {
    let take = take.map_or(Ok(1), |take| natural(take, "take", "an integer from 0 to 2**32 - 1"))?;
    Ok((take, peer.map_or(Ok(Source::Any), argument::source)?))
}

impl Region {
    pub fn new(options: &Options<'_>, object: Object, signals: usize, permission: &str) -> PyResult<Self> {
        let all = [Permission::Read, Permission::Write, Permission::ReadWrite];
        let unknown = || invalid(format_args!("permission is 'r', 'w' or 'rw', not {permission:?}"));
        let permission = all.into_iter().find(|&one| spell(one) == permission).ok_or_else(unknown)?;
        let (writes, look) = (permission != Permission::Read, Array::of(object, false, None)?);
        if writes && look.is_read_only() {
            return Err(invalid("register: the array is read-only, and so takes only permission='r'"));
        }
        let (array, mut anchor) = (options.array(object, writes)?, Anchor::default());
        if array.address != look.address && array.nbytes > 0 {
            return Err(invalid("register: the array exports only a copy of itself"));
        }
        anchor.add(object, &array, writes)?;
        drop(look);
        let rank = options.rank;
        let core = call(object.py(), || {
            let (memory, order) = options.alone(array, Lasts::UntilWaitedFor)?;
            Ok(match order.stream() {
                Some(stream) => rank.comm.on(stream).register(memory.buffer(), permission, signals),
                None => rank.comm.register(memory.buffer(), permission, signals),
            }?)
        })?;
        Ok(Self {
            rank: Owned::new(rank.clone()),
            anchor,
            key: *core.key(),
            nbytes: core.nbytes(),
            signals,
            permission: spell(permission),
            core: Owned::new(Mutex::new(Some(core))),
        })
    }

    fn open(&self, timeout: Option<Timeout>) -> Result<streamwire::Region> {
        let core = self.core.get()?.lock().clone();
        let core = core.ok_or_else(|| exception("Closed", "the region is closed", None, None))?;
        Ok(if let Some(Timeout(limit)) = timeout { core.with_timeout(limit) } else { core })
    }

    /// Every signal, unless some are listed.
    fn among(&self, signals: Option<Object>) -> PyResult<Vec<usize>> {
        let Some(signals) = signals else { return Ok((0..self.signals).collect()) };
        signals.try_iter()?.map(|signal| natural(&signal?, "a signal", "an integer from 0 up")).collect()
    }

    fn look(
        &self,
        py: Python<'_>,
        signals: &[usize],
        (take, peer): (u32, Source),
    ) -> PyResult<Option<usize>> {
        let found = call(py, || Ok(self.open(None)?.test_any(signals, take, peer)?))?;
        found.map(|signal| self.anchor.mark_written(py).map(|()| signal)).transpose()
    }

    fn forget(&self, py: Python<'_>) -> PyResult<()> {
        let core = self.core.get()?.lock().take();
        call(py, || {
            drop(core);
            Ok(())
        })?;
        self.anchor.release();
        Ok(())
    }
}

#[pymethods]
impl Region {
    /// What ``Comm.attach`` takes. It can be sent by any means, and works in this job until the region is closed.
    #[getter]
    fn key<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.key)
    }

    /// Wait until a signal has been given ``take`` times, by any ranks, and consume those. Their data is then there.
    ///
    /// It is ordered like a transfer of the array: by the current stream, by the thread, or by ``stream``. It fails
    /// rather than waits if ``peer`` is gone or its attachment has failed. With None, that is any rank that has attached.
    #[pyo3(signature = (signal = Natural(0), take = None, peer = None, *, stream = None, timeout = None))]
    #[pyo3(text_signature = "($self, signal=0, take=1, peer=None, *, stream=None, timeout=None)")]
    fn wait(
        &self,
        py: Python<'_>,
        signal: Natural,
        take: Option<Object>,
        peer: Option<Object>,
        stream: Option<Named>,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        let (rank, (take, peer)) = (self.rank.get()?, terms(take, peer)?);
        let producers = self.anchor.producers(py, &stream)?;
        call(py, || {
            let (core, order) = (self.open(timeout)?, producers.order(&rank.job, &stream)?);
            match order.stream() {
                Some(stream) => rank.begin(timeout).on(stream).wait_signal(&core, signal.0, take, peer),
                None => core.wait(signal.0, take, peer),
            }?;
            producers.follow(&rank.job, &order, &stream)
        })?;
        self.anchor.mark_written(py)
    }

    /// Like ``wait``, for the first of some signals, or of all, which it returns. It blocks the thread for any memory.
    #[pyo3(signature = (signals = None, take = None, peer = None, *, timeout = None))]
    #[pyo3(text_signature = "($self, signals=None, take=1, peer=None, *, timeout=None)")]
    fn wait_any(
        &self,
        py: Python<'_>,
        signals: Option<Object>,
        take: Option<Object>,
        peer: Option<Object>,
        timeout: Option<Timeout>,
    ) -> PyResult<usize> {
        let (signals, (take, peer)) = (self.among(signals)?, terms(take, peer)?);
        let signal = call(py, || Ok(self.open(timeout)?.wait_any(&signals, take, peer)?))?;
        self.anchor.mark_written(py).map(|()| signal)
    }

    /// Consume ``take`` of a signal if that many have come by now, and say whether they have. It never waits.
    #[pyo3(signature = (signal = Natural(0), take = None, peer = None))]
    #[pyo3(text_signature = "($self, signal=0, take=1, peer=None)")]
    fn test(
        &self,
        py: Python<'_>,
        signal: Natural,
        take: Option<Object>,
        peer: Option<Object>,
    ) -> PyResult<bool> {
        Ok(self.look(py, &[signal.0], terms(take, peer)?)?.is_some())
    }

    /// Like ``wait_any``, but return None instead of waiting.
    #[pyo3(signature = (signals = None, take = None, peer = None))]
    #[pyo3(text_signature = "($self, signals=None, take=1, peer=None)")]
    fn test_any(
        &self,
        py: Python<'_>,
        signals: Option<Object>,
        take: Option<Object>,
        peer: Option<Object>,
    ) -> PyResult<Option<usize>> {
        self.look(py, &self.among(signals)?, terms(take, peer)?)
    }

    /// What a kernel needs to wait for signals: a NumPy array to pass as an ``sw_region_handle`` argument.
    ///
    /// Each such wait has ``timeout``. Kernels that take it have to finish before the region is closed.
    #[pyo3(signature = (*, timeout = None))]
    fn device_handle<'py>(&self, py: Python<'py>, timeout: Option<Timeout>) -> PyResult<Bound<'py, PyAny>> {
        let handle = call(py, || Ok(self.open(timeout)?.device_handle()?))?;
        package::handle_argument(py)?.call1((PyBytes::new(py, bytemuck::bytes_of(&handle)),))
    }

    /// Revoke the key, and block until no other rank can touch the array. It may be called again.
    ///
    /// Queued waits finish first, and then the accesses that others have called. After an error the array may still be
    /// accessed, and the region goes on closing in the background.
    #[pyo3(signature = (*, timeout = None))]
    fn close(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        self.core.get()?;
        call(py, || self.open(timeout).map_or(Ok(()), |core| Ok(core.close()?)))?;
        self.forget(py)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// Close. After an exception, that goes on in the background.
    #[pyo3(signature = (_kind, error, _traceback, /))]
    fn __exit__(&self, _kind: Object, error: Object, _traceback: Object) -> PyResult<()> {
        match error.py() {
            _ if self.core.get().is_err() => Ok(()),
            py if error.is_none() => self.close(py, None),
            py => self.forget(py),
        }
    }

    fn __repr__(&self) -> String {
        format!("<Region of {} bytes, {} signals, permission {}>", self.nbytes, self.signals, self.permission)
    }
}
