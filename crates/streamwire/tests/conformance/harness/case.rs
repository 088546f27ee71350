//! A case, and what it declares about where it runs.

use std::ffi::OsStr;
use std::fmt::Display;
use std::panic::Location;
use std::path::Path;

use streamwire::Config;

use super::setup::{Launch, Network, Setup};
use crate::kit::Rank;

/// Why a case failed, and at which line.
#[derive(Debug)]
pub struct Failure(pub String);

pub type Outcome<T = ()> = Result<T, Failure>;

impl<E: Display> From<E> for Failure {
    #[track_caller]
    fn from(error: E) -> Self {
        Self(format!("{error} (at {})", Location::caller()))
    }
}

/// How the processes of a case end. A job can go on to another case only after a clean ending.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Clean,
    /// Rank 0 dies.
    Death,
    /// Rank 0 exits with status 0, and does not close its communicator.
    Exit,
    /// No rank closes its communicator, and rank 0 must exit with a failure.
    Unreported,
}

#[derive(Clone, Copy)]
pub struct Case {
    pub name: &'static str,
    /// The file of cases that lists it.
    pub topic: &'static str,
    pub body: fn(&Rank) -> Outcome,
    pub ranks: usize,
    pub ending: Ending,
    pub configure: fn(&mut Config),
    /// A value for `CUDA_DEVICE_MAX_CONNECTIONS`.
    pub hardware_queues: Option<u32>,
    data_path: bool,
    /// Whether it is about setups with a GPU or without, if not both.
    gpu: Option<bool>,
    needs: fn(&Setup) -> bool,
}

/// A case of two ranks, named after its function.
macro_rules! case {
    ($body:ident) => {
        $crate::harness::case::Case::new(stringify!($body), $body)
    };
}
pub(crate) use case;

impl Case {
    #[track_caller]
    pub fn new(name: &'static str, body: fn(&Rank) -> Outcome) -> Self {
        let file = Path::new(Location::caller().file()).file_stem();
        Self {
            name,
            topic: file.and_then(OsStr::to_str).unwrap_or_default(),
            body,
            ranks: 2,
            ending: Ending::Clean,
            configure: |_| {},
            hardware_queues: None,
            data_path: false,
            gpu: None,
            needs: |_| true,
        }
    }

    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    pub fn ranks(self, ranks: usize) -> Self {
        Self { ranks, ..self }
    }

    pub fn ending(self, ending: Ending) -> Self {
        Self { ending, ..self }
    }

    pub fn configure(self, configure: fn(&mut Config)) -> Self {
        Self { configure, ..self }
    }

    pub fn hardware_queues(self, queues: u32) -> Self {
        Self { hardware_queues: Some(queues), ..self }
    }

    /// Also runs it in the setups that only change how data moves.
    pub fn data_path(self) -> Self {
        Self { data_path: true, ..self }
    }

    pub fn gpu(self) -> Self {
        Self { gpu: Some(true), ..self }
    }

    pub fn cpu(self) -> Self {
        Self { gpu: Some(false), ..self }
    }

    /// Has it reported as ignored in other setups.
    pub fn needs(self, needs: fn(&Setup) -> bool) -> Self {
        Self { needs, ..self }
    }

    pub fn is_listed_in(&self, setup: &Setup) -> bool {
        (setup.network != Network::Mixed || self.ranks > 2)
            && self.gpu.is_none_or(|gpu| gpu == setup.gpu())
            && (self.data_path || !setup.data_path_only)
    }

    pub fn can_run_in(&self, setup: &Setup) -> bool {
        // A client that is killed can leave the MPS server, and with it the GPU, unusable.
        (self.needs)(setup) && !(setup.launch == Launch::Mps && self.ending != Ending::Clean)
    }
}
