//! Reads one rank's records, and folds them into its transfers.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::num::NonZeroU32;
use std::path::Path;

use serde_json::Value;

use super::record::{FORMAT, Record, Strand};
use crate::comm::assemble::MAX_JOB_RANKS;

/// Far more than a first line has, and little of a foreign file that has no lines.
const MAX_HEADING: u64 = 64 << 10;
/// The time of what has not happened.
const NEVER: u64 = u64::MAX;

/// A string in [`Texts`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Text(NonZeroU32);

/// Keeps each of a rank's strings once, escaped for JSON.
#[derive(Default)]
pub(super) struct Texts {
    known: HashMap<String, Text>,
    escaped: Vec<String>,
}

impl Texts {
    fn add(&mut self, text: &str) -> Text {
        self.known.get(text).copied().unwrap_or_else(|| {
            let added = Text(NonZeroU32::MIN.saturating_add(self.escaped.len() as u32));
            self.escaped.push(escape(text));
            self.known.insert(text.into(), added);
            added
        })
    }

    pub fn escaped(&self, text: Text) -> &str {
        &self.escaped[text.0.get() as usize - 1]
    }
}

/// What stands for `text` between the quotes of a JSON string.
pub(super) fn escape(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

/// Its times are those of its rank's clock.
pub(super) struct Transfer {
    pub id: u64,
    pub queued: u64,
    ready: u64,
    ended: u64,
    pub call: Text,
    pub place: Text,
    pub sends: bool,
    pub peer: Option<u32>,
    pub tag: Option<u32>,
    pub bytes: u64,
    pub path: Option<Text>,
    pub error: Option<Text>,
    pub strand: Option<Strand>,
    pub is_withdrawn: bool,
    /// The same at its other end.
    pub arrow: Option<NonZeroU32>,
}

impl Transfer {
    /// One that has succeeded with no word of being ready was so from the start.
    pub fn ready(&self) -> Option<u64> {
        let said = (self.ready != NEVER).then_some(self.ready);
        said.or(self.has_succeeded().then_some(self.queued))
    }

    pub fn ended(&self) -> Option<u64> {
        (self.ended != NEVER).then_some(self.ended)
    }

    pub fn has_succeeded(&self) -> bool {
        self.ended != NEVER && self.error.is_none()
    }

    fn end(&mut self, at: u64) {
        self.ended = self.ended().unwrap_or(self.queued).max(at);
    }
}

pub(super) struct Log {
    pub job: String,
    pub rank: u32,
    pub size: u32,
    pub host: String,
    pub machine: u32,
    pub process: u32,
    pub epoch: u64,
    /// By id.
    pub transfers: Vec<Transfer>,
    pub texts: Texts,
    /// When the rank stopped recording.
    pub full_at: Option<u64>,
    /// The number of the first line that cannot be read, and how many there are.
    pub damage: Option<(usize, usize)>,
}

impl Log {
    /// `None` means that the file does not begin as a rank's does.
    pub fn read(path: &Path) -> io::Result<Option<Self>> {
        let (mut file, mut line) = (BufReader::with_capacity(1 << 16, File::open(path)?), Vec::new());
        file.by_ref().take(MAX_HEADING).read_until(b'\n', &mut line)?;
        let Some(mut log) = Self::begin(&line)? else { return Ok(None) };
        let mut indices = HashMap::new();
        for number in 2.. {
            line.clear();
            file.read_until(b'\n', &mut line)?;
            let record = str::from_utf8(&line).ok().and_then(|line| serde_json::from_str(line).ok());
            match record {
                Some(record) => log.add(record, &mut indices),
                // The end, or the line that the rank was writing when it was killed.
                None if !line.ends_with(b"\n") => break,
                None => log.damage.get_or_insert((number, 0)).1 += 1,
            }
        }
        log.transfers.sort_unstable_by_key(|transfer| transfer.id);
        log.transfers.shrink_to_fit();
        Ok(Some(log))
    }

    fn begin(line: &[u8]) -> io::Result<Option<Self>> {
        let heading: Value = serde_json::from_slice(line).unwrap_or_default();
        if let Some(format) = heading["rank"]["format"].as_u64().filter(|&format| format != u64::from(FORMAT))
        {
            let message = format!(
                "its records have format {format}, and this release of streamwire reads format {FORMAT}: merge them \
                 with the release that the ranks ran"
            );
            return Err(io::Error::new(ErrorKind::InvalidData, message));
        }
        Ok(match serde_json::from_value(heading) {
            Ok(Record::Rank { job, rank, size, host, machine, process, epoch, format: _ })
                if rank < size && size as usize <= MAX_JOB_RANKS =>
            {
                let (transfers, texts, full_at, damage) = Default::default();
                Some(Self {
                    job,
                    rank,
                    size,
                    host,
                    machine,
                    process,
                    epoch,
                    transfers,
                    texts,
                    full_at,
                    damage,
                })
            }
            _ => None,
        })
    }

    /// `indices` tells where the transfer with each id is.
    fn add(&mut self, record: Record, indices: &mut HashMap<u64, usize>) {
        let texts = &mut self.texts;
        let id = match record {
            Record::Queued { id, at, call, sends, peer, tag, bytes, place } => {
                indices.insert(id, self.transfers.len());
                return self.transfers.push(Transfer {
                    id,
                    queued: at,
                    ready: NEVER,
                    ended: NEVER,
                    call: texts.add(&call),
                    place: texts.add(&place),
                    sends,
                    peer,
                    tag,
                    bytes,
                    path: None,
                    error: None,
                    strand: None,
                    is_withdrawn: false,
                    arrow: None,
                });
            }
            Record::Full { at } => return self.full_at = Some(at),
            Record::Rank { .. } => return,
            Record::Ready { id, .. }
            | Record::Matched { id, .. }
            | Record::Finished { id, .. }
            | Record::Failed { id, .. } => id,
        };
        let Some(transfer) = indices.get(&id).map(|&index| &mut self.transfers[index]) else { return };
        match record {
            Record::Ready { at, .. } => transfer.ready = transfer.ready.min(at),
            Record::Matched { peer, tag, bytes, path, strand, .. } => {
                (transfer.peer, transfer.tag, transfer.bytes) = (Some(peer), tag, bytes);
                (transfer.path, transfer.strand) = (Some(texts.add(&path)), strand);
            }
            Record::Finished { at, .. } => transfer.end(at),
            Record::Failed { at, error, withdrawn, .. } => {
                transfer.end(at);
                transfer.error.get_or_insert_with(|| texts.add(&error));
                transfer.is_withdrawn |= withdrawn;
            }
            Record::Rank { .. } | Record::Queued { .. } | Record::Full { .. } => {}
        }
    }

    /// The times of all its records.
    pub fn times(&self) -> impl Iterator<Item = u64> {
        let of = |transfer: &Transfer| [Some(transfer.queued), transfer.ready(), transfer.ended()];
        self.transfers.iter().flat_map(of).flatten().chain(self.full_at)
    }
}
