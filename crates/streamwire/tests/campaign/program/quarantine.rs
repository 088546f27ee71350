//! Keeps the buffers of past steps, to see that nothing touches them any more.
//!
//! A buffer is overwritten as soon as the library gives it back. So a late write shows here, and a late read shows as a
//! wrong message at its receiver.

use std::collections::VecDeque;
use std::time::Duration;

use streamwire::{Buffer, Error, ErrorKind};

use crate::ledger::within;
use crate::pattern::assert_same;

const SEAL: u8 = 0x3c;
const PATIENCE: Duration = Duration::from_secs(20);

struct Inmate {
    buffer: Buffer<u8>,
    on_heap: bool,
    step: u64,
    sealed: bool,
}

pub struct Quarantine {
    inmates: VecDeque<Inmate>,
    room: usize,
}

impl Inmate {
    /// Says whether the buffer has been given back.
    fn seal(&mut self) -> bool {
        self.sealed = self.sealed || self.buffer.write().map(|mut bytes| bytes.fill(SEAL)).is_ok();
        self.sealed
    }

    fn inspect(&self) {
        let what = format!("a late write to a buffer of step {}", self.step);
        assert_same(&self.buffer.read().expect(&what), &vec![SEAL; self.buffer.len()], &what);
    }
}

impl Quarantine {
    /// It keeps the last `room` buffers, and any that have not been given back.
    pub fn new(room: usize) -> Self {
        Self { inmates: VecDeque::new(), room }
    }

    pub fn admit(&mut self, step: u64, buffers: Vec<(Buffer<u8>, bool)>) {
        self.inmates.extend(buffers.into_iter().map(|(buffer, on_heap)| Inmate {
            buffer,
            on_heap,
            step,
            sealed: false,
        }));
        self.inmates.iter_mut().for_each(|inmate| _ = inmate.seal());
        while self.inmates.len() > self.room
            && let Some(oldest) = self.inmates.iter().position(|inmate| inmate.sealed)
        {
            self.inmates.remove(oldest).inspect(Inmate::inspect);
        }
    }

    /// Waits until every buffer has been given back.
    pub fn seal_all(&mut self) {
        within(PATIENCE, || self.inmates.iter_mut().all(Inmate::seal));
        for Inmate { buffer, step, .. } in self.inmates.iter().filter(|inmate| !inmate.sealed) {
            let failed = |error| panic!("a buffer of step {step} was never given back: {error:?}");
            buffer.write().unwrap_or_else(failed).fill(SEAL);
        }
    }

    pub fn forget_regions(&mut self) -> usize {
        let is_region =
            |error: Error| error.kind() == ErrorKind::Busy && error.to_string().contains("a region");
        let before = self.inmates.len();
        self.inmates.retain(|inmate| !inmate.buffer.write().is_err_and(is_region));
        before - self.inmates.len()
    }

    /// The bytes of the heap that it keeps in use. A buffer that has not been given back is the library's to answer for.
    pub fn heap(&self) -> u64 {
        let kept = self.inmates.iter().filter(|inmate| inmate.on_heap && inmate.sealed);
        kept.map(|inmate| inmate.buffer.len() as u64).sum()
    }

    pub fn inspect_all(&self) {
        self.inmates.iter().for_each(Inmate::inspect);
    }
}
