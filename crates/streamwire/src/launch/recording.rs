//! The records of a traced job: where its ranks put them, their way to node 0, and the timeline at the end.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::head::Report;
use super::{Job, context};
use crate::bootstrap::connection::MAX_MESSAGE;
use crate::trace::destination::Destination;
use crate::trace::merge::{self, Timeline};
use crate::trace::record::EXTENSION;

pub(super) const VARIABLE: &str = "STREAMWIRE_TRACE";
/// JSON takes up to six bytes for one.
const PIECE: usize = MAX_MESSAGE / 8;

pub(super) struct Recording {
    pub(super) folder: PathBuf,
    /// Where this node writes a timeline, unless node 0 has taken its records.
    file: Option<PathBuf>,
    node: usize,
    /// Whether node 0 wants this node's records, and has yet to say that it has them.
    is_owed: bool,
    /// The files that are yet to go, once the ranks have ended, and how much of the first has gone.
    unsent: Option<(VecDeque<PathBuf>, u64)>,
    /// Why records have stopped going or coming.
    trouble: Option<io::Error>,
}

impl Recording {
    /// `None` if neither this node nor node 0 traces the job.
    pub(super) fn of(job: &Job, node: usize, head_traces: bool, directory: &Path) -> Option<Self> {
        // Nodes that run one command on one file system must not overwrite node 0's file.
        let own = |file: &PathBuf| match node {
            0 => file.clone(),
            _ => file.with_extension(format!("node-{node}.json")),
        };
        (job.trace.is_some() || head_traces).then(|| Self {
            folder: directory.join("trace"),
            file: job.trace.as_ref().map(own),
            node,
            is_owed: head_traces && node != 0,
            unsent: None,
            trouble: None,
        })
    }

    pub(super) fn prepare(&self) -> io::Result<()> {
        fs::create_dir(&self.folder)
            .map_err(|error| io::Error::other(format!("cannot make {}: {error}", self.folder.display())))
    }

    pub(super) fn is_owed(&self) -> bool {
        self.is_owed
    }

    /// The next piece for node 0. Call it only when the ranks have ended.
    pub(super) fn next_piece(&mut self) -> Option<Report> {
        if !self.is_owed || self.trouble.is_some() {
            return None;
        }
        self.read_piece()
            .map_err(|error| self.trouble = Some(context(error, "cannot send the records")))
            .ok()?
    }

    fn read_piece(&mut self) -> io::Result<Option<Report>> {
        let (files, sent) = match &mut self.unsent {
            Some(unsent) => unsent,
            none => none.insert((merge::files(&self.folder)?.into(), 0)),
        };
        while let Some(path) = files.front() {
            let mut piece = vec![0; PIECE];
            let count = File::open(path)?.read_at(&mut piece, *sent)?;
            // A character that is cut in two goes with the next piece.
            let count = match str::from_utf8(&piece[..count]) {
                Err(error) if error.error_len().is_none() && count == PIECE => error.valid_up_to(),
                _ => count,
            };
            if count > 0 {
                *sent += count as u64;
                let text = String::from_utf8_lossy(&piece[..count]).into();
                return Ok(Some(Report::Records { file: files.len(), text }));
            }
            files.pop_front();
            *sent = 0;
        }
        Ok(None)
    }

    /// Node 0 has all that this node has sent.
    pub(super) fn note_receipt(&mut self) {
        if std::mem::take(&mut self.is_owed) && self.trouble.is_none() {
            self.file = None;
        }
    }

    /// Keeps a piece from another node. After one that is lost it keeps none, since a gap would misplace arrows.
    pub(super) fn add(&mut self, node: usize, file: usize, text: &str) {
        if self.trouble.is_none() {
            let path = self.folder.join(format!("node.{node}.{file}.{EXTENSION}"));
            let file = File::options().create(true).append(true).open(path);
            let added = file.and_then(|mut file| file.write_all(text.as_bytes()));
            self.trouble = added.err().map(|error| context(error, "cannot keep the other nodes' records"));
        }
    }

    /// Writes the timeline, if this node has one to write. An empty one is written only if the program `has_run`.
    pub(super) fn finish(self, has_run: bool, mut say: impl FnMut(&str)) -> io::Result<()> {
        self.trouble.inspect(|trouble| say(&format!("trace: {trouble}")));
        let Some(file) = self.file else { return Ok(()) };
        let timeline = Timeline::read(&self.folder)
            .map_err(|error| io::Error::other(format!("cannot make the trace: {error}")))?;
        if timeline.is_empty() {
            if !has_run {
                return Ok(());
            }
            say("trace: it is empty, because no rank has completed `init`");
        }
        let summary = timeline.write(&Destination::check(&file)?)?;
        summary.warnings.iter().for_each(|warning| say(&format!("trace: {warning}")));
        if self.node != 0 {
            say(&format!("trace: node 0 has not taken this node's records, so their timeline is {file:?}"));
        }
        Ok(())
    }
}
