//! One rank, as a case sees it.

use std::fmt::Debug;
use std::ops::Deref;
use std::panic::resume_unwind;

use parking_lot::Mutex;
use streamwire::{Comm, CpuStream};

use super::{Gpu, Outcome};
use crate::harness::setup::Setup;
use crate::harness::side::Side;

/// What a rank unwinds with in order to die.
pub struct Died;

/// What it unwinds with in order to exit.
pub struct Exited;

/// It dereferences to its communicator.
pub struct Rank<'a> {
    pub comm: &'a Comm,
    pub setup: &'static Setup,
    pub side: Side,
    pub cpu: CpuStream,
    gpu: Option<Gpu>,
    activity: Mutex<String>,
}

impl Deref for Rank<'_> {
    type Target = Comm;

    fn deref(&self) -> &Comm {
        self.comm
    }
}

impl<'a> Rank<'a> {
    pub fn new(comm: &'a Comm, setup: &'static Setup, side: Side) -> Outcome<Self> {
        assert_eq!(comm.device().is_some(), setup.gpu(), "the rank's device is not the setup's");
        let gpu = comm.device().map(|context| Gpu::new(context, comm.rank())).transpose()?;
        Ok(Self { comm, setup, side, cpu: CpuStream::new()?, gpu, activity: Mutex::default() })
    }

    pub fn gpu(&self) -> &Gpu {
        self.gpu.as_ref().expect("the case is declared to need a GPU")
    }

    /// Whether this is rank 0, which is the sender in most cases.
    pub fn leads(&self) -> bool {
        self.rank() == 0
    }

    /// The other one of two ranks.
    pub fn peer(&self) -> usize {
        1 - self.rank()
    }

    /// Scales a loop down where messages are slow.
    pub fn rounds(&self, rounds: usize) -> usize {
        if self.setup.takes_turns() { rounds.div_ceil(10) } else { rounds }
    }

    /// Notes which turn of a loop this is, for the report of a failure.
    pub fn trying(&self, what: impl Debug) {
        *self.activity.lock() = format!("\n    while trying {what:?}");
    }

    pub fn activity(&self) -> String {
        self.activity.lock().clone()
    }

    /// Has a process killed, and a thread drop its communicator in a panic.
    pub fn die(&self) -> ! {
        resume_unwind(Box::new(Died))
    }

    /// Has a process exit with its communicator open.
    pub fn exit(&self) -> ! {
        resume_unwind(Box::new(Exited))
    }

    pub fn free_raw_memory(&self) -> Outcome {
        self.gpu.as_ref().map_or(Ok(()), Gpu::free_raw_memory)
    }
}
