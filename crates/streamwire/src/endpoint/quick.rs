//! The commonest GPU call, in one turn at the lock: a blocking transfer on a CUDA stream, all of whose steps fit one
//! launch, with nothing left to pin or map. A small hop is bound by the host's time for this.

use streamwire_proto::schedule::{Form, Order};

use super::Endpoint;
use super::op::{Failed, OpId};
use super::state::State;
use super::submit::{Held, Target};
use crate::cuda::gpu::Waits;
use crate::cuda::submission::{Fused, Submission};
use crate::error::Result;

/// An operation that is in the books as if it had been submitted.
pub(super) struct Quick {
    id: OpId,
    fused: Fused,
}

impl State {
    /// Takes the steps of an operation that is alone in its call, if it qualifies.
    pub fn take_quick(&mut self, endpoint: &Endpoint, id: OpId, quick: &mut Option<Quick>) {
        let op = &mut self.ops[id as usize];
        let suits = op.is_live() && op.form == Form { order: Order::CudaStream, blocking: true };
        let in_kernels = endpoint.gpu.as_ref().is_some_and(|gpu| gpu.waits == Waits::InKernels);
        let Some(mut transfer) = op.transfer.take_if(|transfer| {
            let is_remote = transfer.peer.as_ref().is_some_and(|peer| peer.memory.is_none());
            suits && in_kernels && !transfer.by_cpu() && (is_remote || transfer.plan.cpu.is_empty())
        }) else {
            return;
        };
        if endpoint.bind(op, &mut transfer).is_empty() {
            *quick = Fused::of(&transfer.plan, &transfer.bindings).map(|fused| Quick { id, fused });
        }
        op.transfer = Some(transfer);
        let Some(end) =
            op.ordered.as_ref().filter(|_| quick.is_some()).map(|start| start.lane.at(start.value + 1))
        else {
            return;
        };
        (op.submitting, op.has_waiter) = (false, false);
        self.add_flight(id, &end);
        if let Some(lease) = &mut self.op(id).lease {
            lease.settle(end, None);
        }
        // It comes while the kernel is being launched.
        self.stock.prefetch_slot(&endpoint.shared);
    }
}

impl Endpoint {
    /// The call's turn on the stream has been held since its operation was made.
    pub(super) fn submit_quick(&self, quick: &Quick, target: &Target<'_>, held: &mut Held<'_>) -> Result<()> {
        let (Some(gpu), Target::Cuda(queue), Some(turn)) = (&self.gpu, target, &mut held.turn) else {
            unreachable!("a quick operation is on a CUDA stream");
        };
        let mut submission = Submission::begin(gpu, queue, turn, gpu.waits, held.wary, &|| ())?;
        // SAFETY: the operation keeps all that its bindings name until its flight has landed.
        let queued = unsafe { submission.run_fused(&quick.fused) };
        let launched = queued.and_then(|()| submission.launch_last());
        if let Err(error) = &launched {
            // Before the flight is ended, or the operation would pass for a success.
            let mut state = self.state.lock();
            state.doom(quick.id, error.clone(), None);
            state.tend(self);
            state.op(quick.id).failed.as_ref().map(Failed::report);
            self.hand_over(&state);
        }
        launched.and(submission.finish(turn).map(drop))
    }
}
