//! Statuses that are asked for later.

use std::mem::MaybeUninit;
use std::sync::Arc;

use streamwire::{List, Receipt, Status};

use crate::argument::{free, required};
use crate::error::{Result, entry, sw_result_t};
use crate::status::{self, sw_status_t};

/// Tells of a transfer that its stream waits for, for a program that cannot wait for the match in the call.
pub struct sw_receipt_t(Outcome);

/// What a call knows of a transfer when it returns.
pub(crate) enum Outcome {
    /// `None` is no message.
    Over(Option<Status>),
    Queued(Receipt),
    /// One receive of an exchange.
    Listed(Arc<List<Receipt>>, usize),
}

impl Outcome {
    /// Blocks until the match, but only if the caller wants the status.
    pub fn report(&self, out: Option<&mut MaybeUninit<sw_status_t>>) -> Result<()> {
        let Some(out) = out else { return Ok(()) };
        let known = match self {
            Self::Over(known) => *known,
            Self::Queued(receipt) => Some(receipt.status()?),
            Self::Listed(list, index) => Some(list[*index].status()?),
        };
        status::report(Some(out), known);
        Ok(())
    }

    /// A handle for the program to own.
    pub fn give(self) -> *mut sw_receipt_t {
        Box::into_raw(Box::new(sw_receipt_t(self)))
    }
}

/// Blocks until the message is matched, which takes the other end's call but not its stream.
#[unsafe(no_mangle)]
pub extern "C" fn sw_receipt_status(
    receipt: Option<&sw_receipt_t>,
    status: Option<&mut MaybeUninit<sw_status_t>>,
) -> sw_result_t {
    entry("receipt_status", || {
        required(receipt, "receipt")?.0.report(status.or(Some(&mut MaybeUninit::uninit())))
    })
}

/// Frees a receipt at any time, and sets it to NULL. The transfer goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_receipt_free(receipt: Option<&mut *mut sw_receipt_t>) -> sw_result_t {
    // SAFETY: the C contract. The handle came from `give`.
    entry("receipt_free", || unsafe { free(required(receipt, "receipt")?) })
}
