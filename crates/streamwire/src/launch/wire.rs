//! What a rank and its launcher agree on: environment variables, and lines of text on a socket.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::{SendFlags, send};

use crate::comm::assemble::MAX_SAYING;

pub(super) const RANK: &str = "STREAMWIRE_RANK";
pub(super) const SIZE: &str = "STREAMWIRE_SIZE";
pub(super) const LOCAL_RANK: &str = "STREAMWIRE_LOCAL_RANK";
pub(super) const LOCAL_SIZE: &str = "STREAMWIRE_LOCAL_SIZE";
pub(super) const JOB_DIR: &str = "STREAMWIRE_JOB_DIR";

/// The name of the launcher's socket in the job directory.
pub(super) const SOCKET: &str = "launcher";
pub(super) const VERSION: u32 = 2;
pub(super) const MAX_CARD: usize = MAX_SAYING;
/// A card, with room for the words before it.
pub(super) const MAX_LINE: usize = MAX_CARD + 64;

/// A line from a rank.
pub(super) enum Request<'a> {
    /// Opens every connection. Its form is the same in all versions.
    Hello {
        version: u32,
        rank: usize,
    },
    Join {
        timeout: Duration,
        card: &'a str,
    },
    /// Asks for the job's secret, which comes as a [`Reply::Card`]. That is empty in a job on one node.
    Secret,
    /// Answers [`Reply::Stop`].
    Drained,
}

impl<'a> Request<'a> {
    pub(super) fn encode(&self) -> String {
        match self {
            Self::Hello { version, rank } => format!("streamwire {version} {rank}\n"),
            Self::Join { timeout, card } => {
                format!("join {} {card}\n", u64::try_from(timeout.as_millis()).unwrap_or(u64::MAX))
            }
            Self::Secret => "secret\n".into(),
            Self::Drained => "drained\n".into(),
        }
    }

    pub(super) fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.splitn(3, ' ');
        Some(match (words.next()?, words.next(), words.next()) {
            ("streamwire", Some(version), Some(rank)) => {
                Self::Hello { version: version.parse().ok()?, rank: rank.parse().ok()? }
            }
            ("join", Some(millis), Some(card)) => {
                Self::Join { timeout: Duration::from_millis(millis.parse().ok()?), card }
            }
            ("secret", None, None) => Self::Secret,
            ("drained", None, None) => Self::Drained,
            _ => return None,
        })
    }
}

/// A line from the launcher.
pub(super) enum Reply<'a> {
    /// One for each rank, in rank order, answers [`Request::Join`].
    Card(&'a str),
    TimedOut(&'a str),
    Aborted(&'a str),
    Refused(&'a str),
    /// The stop notice, with its reason.
    Stop(&'a str),
}

impl<'a> Reply<'a> {
    pub(super) fn encode(&self) -> String {
        let (word, text) = match self {
            Self::Card(text) => ("card", text),
            Self::TimedOut(text) => ("timed-out", text),
            Self::Aborted(text) => ("aborted", text),
            Self::Refused(text) => ("refused", text),
            Self::Stop(text) => ("stop", text),
        };
        format!("{word} {}\n", text.replace('\n', " "))
    }

    pub(super) fn parse(line: &'a str) -> Option<Self> {
        Some(match line.split_once(' ')? {
            ("card", text) => Self::Card(text),
            ("timed-out", text) => Self::TimedOut(text),
            ("aborted", text) => Self::Aborted(text),
            ("refused", text) => Self::Refused(text),
            ("stop", text) => Self::Stop(text),
            _ => return None,
        })
    }
}

/// Like `write_all`, but raises no SIGPIPE, which a host program in C may not ignore.
pub(super) fn send_all(stream: &UnixStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let sent = rustix::io::retry_on_intr(|| send(stream, bytes, SendFlags::NOSIGNAL))?;
        bytes = &bytes[sent..];
    }
    Ok(())
}
