//! One-sided access.
//!
//! The owner of a region keeps an [`Exposure`], with a seat for each [`Attachment`] that another rank has made with
//! its [`key`]. The two tell each other [`note`]s. A put or a get is [`dispatch`]ed as [`legs`] that a GPU does and
//! [`carry`]s that a CPU does, which a CUDA stream asks for through a [`relay`]. Memory that cannot be mapped is
//! [`serve`]d by its owner's threads. [`signals`] are counted at the owner, where [`waits`] take them.

mod attachment;
mod carry;
mod census;
mod copier;
mod dispatch;
mod exposure;
mod fuse;
mod key;
mod legs;
mod note;
mod relay;
mod revocation;
mod serve;
mod service;
mod signals;
mod waits;

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use streamwire_proto::bell::Urgency;

pub(crate) use self::attachment::Attachment;
use self::copier::Copier;
pub(crate) use self::dispatch::{Access, Far};
pub(crate) use self::exposure::Exposure;
use self::fuse::Fuse;
pub use self::key::KEY_LEN;
pub use self::signals::MAX_SIGNALS;
pub(crate) use self::waits::Wanted;
use super::Endpoint;
use crate::error::{Error, Result};
use crate::idle;
use crate::stream::lane::Point;

/// What the holders of a region's key may do with its memory. All of them may give signals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Permission {
    /// Get.
    Read = 1,
    /// Put.
    Write = 2,
    /// Both.
    ReadWrite = 3,
}

impl Permission {
    fn allows(self, puts: bool) -> bool {
        self != if puts { Self::Read } else { Self::Write }
    }

    fn check(self, puts: bool) -> Result<()> {
        let refusal = || {
            Error::invalid(format_args!(
                "the key gives no permission to {}",
                if puts { "write" } else { "read" }
            ))
        };
        self.allows(puts).then_some(()).ok_or_else(refusal)
    }
}

/// A graph's part in an attachment or in a wait.
pub(crate) trait Tenancy: Send + Sync {
    /// Fails if the graph cannot be launched. The result is kept until the launch has been noted.
    fn admit(&self) -> Result<Option<Box<dyn Any>>>;
    fn launched(&self, start: &Point);
}

/// A rank's regions and attachments, each by its number until no other rank has to do with it.
#[derive(Default)]
pub(super) struct Regions {
    exposures: Mutex<BTreeMap<u64, Arc<Exposure>>>,
    attachments: Mutex<BTreeMap<u64, Arc<Attachment>>>,
    made: AtomicU64,
    /// Set once the service thread runs.
    endpoint: OnceLock<Result<Weak<Endpoint>>>,
    copier: Copier,
    /// The service thread should look at everything, because something other than a stream has changed.
    stirred: AtomicBool,
    closing: AtomicBool,
    stopped: AtomicBool,
}

impl Regions {
    fn exposures(&self) -> Vec<Arc<Exposure>> {
        self.exposures.lock().values().cloned().collect()
    }

    fn attachments(&self) -> Vec<Arc<Attachment>> {
        self.attachments.lock().values().cloned().collect()
    }

    pub(in crate::endpoint) fn fuses(&self) -> Vec<Arc<Fuse>> {
        let watches = self.exposures().into_iter().flat_map(|exposure| exposure.watches());
        let of_attachments = self.attachments().into_iter().map(|one| Arc::clone(&one.fuse));
        watches.map(|watch| Arc::clone(&watch.fuse)).chain(of_attachments).collect()
    }
}

impl Endpoint {
    /// Has the service thread poll what streams may be about to ask for.
    fn wake_regions(&self) {
        streamwire_proto::bell::publish();
        idle::ring(&self.shared.control().regions, Urgency::Urgent);
    }

    pub(super) fn stir_regions(&self) {
        self.regions.stirred.store(true, Ordering::Release);
        self.wake_regions();
    }

    /// Numbers a new region or attachment, and starts the service thread for the first.
    fn next_region_number(self: &Arc<Self>) -> Result<u64> {
        let start = || {
            self.spawn("sw-regions", self.progress_cpu(), Self::serve_regions).map(|()| Arc::downgrade(self))
        };
        self.state.lock().refusal.clone().map_or(Ok(()), Err)?;
        self.regions.endpoint.get_or_init(start).as_ref().map_err(Error::clone)?;
        Ok(self.regions.made.fetch_add(1, Ordering::Relaxed))
    }
}
