//! The ways to leave a job.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Comm, deadline_after};
use crate::error::Result;
use crate::failure::Failure;

impl Comm {
    /// Finishes what is queued, leaves the job, and returns the first failure that has not been reported.
    ///
    /// Peers can still receive what this rank has sent. A message that is staged on the GPU would go with the
    /// process, so this waits until it is received or its receiver closes.
    ///
    /// That closes every derived communicator too. Closing one of those only makes later calls on its clones fail:
    /// what is queued goes on, and the other ranks are not told.
    pub fn close(self) -> Result<()> {
        let errors: Vec<_> = self.leave(true).iter().map(|failure| failure.report()).collect();
        errors.into_iter().next().map_or(Ok(()), Err)
    }

    /// Like [`Self::close`], where nothing could be done with an error: the process prints it at exit, and its status
    /// is not zero.
    #[doc(hidden)]
    pub fn close_at_exit(self) {
        self.leave(true).iter().for_each(Failure::insist);
    }

    /// Like [`Self::close`], for a rank that has failed: what is queued fails too, and peers take the rank for dead.
    ///
    /// Any thread may call it, which ends the other threads' calls, a `close` among them. For a derived communicator it
    /// only makes later calls fail.
    pub fn abort(self) {
        self.leave(false);
    }

    fn leave(self, in_order: bool) -> Vec<Arc<Failure>> {
        // A collective that another thread is making keeps its memory until the last clone is dropped.
        if let Some(mut kept) = self.series.collectives.try_lock() {
            kept.release();
        }
        if let Some(group) = &self.group {
            group.close();
            return Vec::new();
        }
        self.membership.closed.store(true, Ordering::Release);
        if !in_order {
            self.endpoint().desert();
        }
        let failures = self.endpoint().close(deadline_after(self.timeout));
        drop(self.membership.watch.lock().take());
        self.endpoint().tidy();
        failures
    }
}
