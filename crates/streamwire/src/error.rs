//! The library's one error type.

use std::fmt;
use std::io;
use std::sync::Arc;

use cudarc::driver::DriverError;

use crate::group::Traffic;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in the terms that recovery depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The peer has died or closed. Other peers are unaffected.
    PeerLost,
    /// The call's time ran out.
    Timeout,
    /// The message is longer than the receive buffer. It is dropped, and the buffer is untouched.
    Truncated,
    /// The operation was given up because of another failure: at the other end, or ahead of it in its stream.
    Aborted,
    /// The program has cancelled the request before it was matched. No data has moved.
    Cancelled,
    /// An argument or a setting is wrong. Nothing was done.
    Invalid,
    /// The ranks' calls do not go together: the arguments of a collective, the lengths of a persistent pair, or a
    /// message that only one end has captured.
    Mismatch,
    /// The buffer is in use by something that is not ordered with this call. Nothing was done.
    Busy,
    /// A limit is reached, and waiting did not make room. The message names it.
    Limit,
    /// The communicator or the region is closed, or the job is being stopped.
    Closed,
    /// The CUDA driver is missing or has refused a call.
    Cuda,
    /// The operating system has refused a call.
    System,
}

/// A failure, with the operation, peer and tag that it concerns.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    operation: Option<Operation>,
    cause: String,
}

/// Names a transfer in messages. `None` is a wildcard.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operation {
    /// The name of the user's call.
    pub call: &'static str,
    pub sends: bool,
    /// Its rank in the job.
    pub peer: Option<u32>,
    /// Its rank in the communicator, which is the one that the user sees.
    pub shown: Option<u32>,
    pub tag: Option<u32>,
    /// The tag is the library's, and means nothing to the user.
    pub internal: bool,
    pub context: u32,
}

impl Operation {
    /// The tag, if it is the user's.
    pub fn own_tag(&self) -> Option<u32> {
        self.tag.filter(|_| !self.internal)
    }

    /// Whether `error` may be of the same communicator and peer.
    pub fn shares_peer_with(&self, error: &Error) -> bool {
        error.0.operation.is_none_or(|other| {
            Traffic::User.beside(self.context) == Traffic::User.beside(other.context)
                && self.peer.zip(other.peer).is_none_or(|(ours, theirs)| ours == theirs)
        })
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} ", self.call, if self.sends { "to" } else { "from" })?;
        match self.shown {
            Some(peer) => write!(f, "rank {peer}")?,
            None => f.write_str("any rank")?,
        }
        match self.tag {
            _ if self.internal => Ok(()),
            Some(tag) => write!(f, " with tag {tag}"),
            None => f.write_str(" with any tag"),
        }
    }
}

impl Error {
    #[cold]
    #[inline(never)]
    pub(crate) fn new(kind: ErrorKind, cause: impl fmt::Display) -> Self {
        Self(Arc::new(Details { kind, operation: None, cause: cause.to_string() }))
    }

    pub(crate) fn invalid(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, cause)
    }

    pub(crate) fn truncated(len: u64, capacity: u64) -> Self {
        Self::new(
            ErrorKind::Truncated,
            format_args!("the message has {len} bytes, and the buffer only {capacity}"),
        )
    }

    /// Names the call on a persistent request, unless the error names its operation already.
    #[cold]
    pub(crate) fn in_call(self, call: &str) -> Self {
        if self.0.operation.is_some() {
            self
        } else {
            Self::new(self.kind(), format_args!("{call}: {}", self.0.cause))
        }
    }

    /// Names the operation, unless the error names one already.
    #[cold]
    pub(crate) fn during(mut self, operation: Operation) -> Self {
        if self.0.operation.is_none() {
            Arc::make_mut(&mut self.0).operation = Some(operation);
        }
        self
    }

    /// For a failure that is returned before its transfer has let go of the buffer.
    #[cold]
    pub(crate) fn with_buffer_in_use(mut self) -> Self {
        Arc::make_mut(&mut self.0).cause += ". Its buffer is still in use: call reclaim before you touch it";
        self
    }

    /// Renumbers the rank that the cause blames, unless the error names its operation already.
    ///
    /// A cause blames the rank that it begins with, or the one that a system call was about. Any other is part of a
    /// quotation, which is left alone.
    #[cold]
    pub(crate) fn renumbered(mut self, number: impl FnOnce(u32) -> Option<u32>) -> Self {
        if self.0.operation.is_none()
            && let Some((before, rest)) = self.0.cause.split_once("rank ")
            && (before.is_empty() || self.kind() == ErrorKind::System)
            && let after = rest.trim_start_matches(|digit: char| digit.is_ascii_digit())
            && let Some(rank) = rest[..rest.len() - after.len()].parse().ok().and_then(number)
        {
            Arc::make_mut(&mut self.0).cause = format!("{before}rank {rank}{after}");
        }
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The peer of the operation that failed, if it had one, as a rank of that operation's communicator.
    pub fn peer(&self) -> Option<usize> {
        Some(self.0.operation?.shown? as usize)
    }

    /// The tag of the operation that failed, if it had one.
    pub fn tag(&self) -> Option<u32> {
        self.0.operation?.own_tag()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(operation) = self.0.operation {
            write!(f, "{operation}: ")?;
        }
        f.write_str(&self.0.cause)
    }
}

/// Readable, because this is what `unwrap` and a `main` that returns the error print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        let text = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
        Self::new(ErrorKind::Cuda, format_args!("{text} ({:?})", error.0))
    }
}

/// Says what was being attempted when a lower layer failed.
pub(crate) trait Attempt<T> {
    fn to(self, attempt: impl fmt::Display) -> Result<T>;
}

impl<T> Attempt<T> for Result<T, DriverError> {
    fn to(self, attempt: impl fmt::Display) -> Result<T> {
        self.map_err(|error| {
            Error::new(ErrorKind::Cuda, format_args!("cannot {attempt}: {}", Error::from(error)))
        })
    }
}

impl Attempt<()> for cudarc::driver::sys::CUresult {
    fn to(self, attempt: impl fmt::Display) -> Result<()> {
        self.result().to(attempt)
    }
}

impl<T> Attempt<T> for io::Result<T> {
    fn to(self, attempt: impl fmt::Display) -> Result<T> {
        self.map_err(|error| Error::new(ErrorKind::System, format_args!("cannot {attempt}: {error}")))
    }
}

impl<T> Attempt<T> for rustix::io::Result<T> {
    fn to(self, attempt: impl fmt::Display) -> Result<T> {
        self.map_err(io::Error::from).to(attempt)
    }
}
