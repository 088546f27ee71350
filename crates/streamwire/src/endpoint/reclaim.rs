//! The wait for the buffers of failed transfers, which a peer or a stream may hold for longer than their calls wait.

use std::time::Instant;

use super::Endpoint;
use super::block::Cue;
use super::state::State;
use super::vigil::Subject;
use crate::error::{Error, ErrorKind, Operation, Result};
use crate::interrupt;

impl Endpoint {
    /// Blocks until no failed transfer can touch its buffer.
    pub fn reclaim(&self, deadline: Option<Instant>) -> Result<()> {
        self.heed_kernels();
        let about = || Subject::errand("reclaim", None);
        self.block_for(about, Cue::Anything, deadline, |state| {
            let Some(what) = self.tenant(state) else { return Some(Ok(())) };
            let (kind, cause) = match state.stopped {
                true => (ErrorKind::Closed, "it has failed, and this rank has left with its buffer in use"),
                false => (ErrorKind::Timeout, "it has failed, and its buffer is still in use"),
            };
            (state.stopped || interrupt::is_late(deadline)).then(|| Err(Error::new(kind, cause).during(what)))
        })
    }

    /// A transfer that has failed, and still has its buffer.
    fn tenant(&self, state: &State) -> Option<Operation> {
        let message = state.ops.iter().find(|(_, op)| !op.over && !op.is_live()).map(|(_, op)| op.what);
        message.or_else(|| self.pairs.winding_up()).or_else(|| {
            let fuses = self.regions.fuses();
            fuses.iter().find(|fuse| fuse.has_failed() && fuse.has_flights()).map(|fuse| fuse.what)
        })
    }
}
