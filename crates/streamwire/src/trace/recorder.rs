//! Turns the events of a rank's transfers into [records](super::record) and NVTX ranges.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path as FilePath, PathBuf};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use streamwire_proto::route::Path;

use super::nvtx::Nvtx;
use super::record::{EXTENSION, FORMAT, MAX_TRANSFERS, Record, Strand};
use crate::config::Config;
use crate::error::{Attempt, Error, Operation, Result};
use crate::link::card::Card;
use crate::status::{JobId, host_name};

/// Names a transfer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Span(u64);

/// A transfer that is not over.
struct Open {
    is_ready: bool,
    range: Option<u64>,
}

#[derive(Default)]
struct Book {
    begun: u64,
    open: HashMap<Span, Open>,
    /// Those that have yet to be written, or `None` if none are wanted.
    records: Option<Vec<Record>>,
}

impl Book {
    fn note(&mut self, Span(id): Span, record: impl FnOnce(u64) -> Record) {
        if let Some(records) = self.records.as_mut().filter(|_| id < MAX_TRANSFERS) {
            records.push(record(id));
        }
    }
}

pub(crate) struct Recorder {
    book: Mutex<Book>,
    file: Mutex<Option<(BufWriter<File>, PathBuf)>>,
    nvtx: Option<&'static Nvtx>,
}

fn nanoseconds(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub(crate) fn now() -> u64 {
    nanoseconds(ClockId::Monotonic)
}

impl Recorder {
    pub fn new(config: &Config, job: JobId, rank: usize, cards: &[Card]) -> Result<Self> {
        let create = |folder: &FilePath| {
            let path = folder.join(format!("{job}-{rank}.{EXTENSION}"));
            let file = fs::create_dir_all(folder).and_then(|()| File::create_new(&path));
            file.to(format_args!("write the trace to {}", path.display()))
                .map(|file| (BufWriter::new(file), path))
        };
        let nvtx = config.nvtx.then(Nvtx::load).transpose()?;
        let file = config.trace.as_deref().map(create).transpose()?;
        let first = Record::Rank {
            format: FORMAT,
            job: job.to_string(),
            rank: rank as u32,
            size: cards.len() as u32,
            host: host_name(config),
            machine: cards[rank].site.machine,
            process: std::process::id(),
            epoch: nanoseconds(ClockId::Realtime).saturating_sub(now()),
        };
        let book = Book { records: file.is_some().then(|| vec![first]), ..Book::default() };
        let recorder = Self { book: Mutex::new(book), file: Mutex::new(file), nvtx };
        recorder.flush();
        Ok(recorder)
    }

    /// `place` is the stream or the thread that orders it, and `at` the time of its call.
    pub fn begin(&self, what: &Operation, bytes: u64, place: String, at: u64) -> Span {
        let (range, mut book) = (self.nvtx.map(|nvtx| nvtx.start(what.to_string())), self.book.lock());
        let span = Span(book.begun);
        book.begun += 1;
        book.open.insert(span, Open { is_ready: false, range });
        let (call, Operation { sends, peer, .. }) = (what.call.into(), *what);
        book.note(span, |id| Record::Queued { id, at, call, sends, peer, tag: what.own_tag(), bytes, place });
        book.records
            .iter_mut()
            .filter(|_| span.0 == MAX_TRANSFERS)
            .for_each(|all| all.push(Record::Full { at }));
        span
    }

    pub fn ready(&self, span: Span) {
        let mut book = self.book.lock();
        if book.open.get_mut(&span).is_some_and(|open| !std::mem::replace(&mut open.is_ready, true)) {
            book.note(span, |id| Record::Ready { id, at: now() });
        }
    }

    /// `what` has its peer by now.
    pub fn matched(&self, span: Span, what: &Operation, bytes: u64, path: Path, strand: Option<Strand>) {
        let (peer, tag, path) = (what.peer.unwrap_or_default(), what.own_tag(), path.to_string().into());
        self.book.lock().note(span, |id| Record::Matched { id, peer, tag, bytes, path, strand });
    }

    pub fn finish(&self, span: Span) {
        self.ready(span);
        self.end(span, |id| Record::Finished { id, at: now() });
    }

    /// If it is `withdrawn`, no other rank has seen it.
    pub fn fail(&self, span: Span, error: &Error, withdrawn: bool) {
        self.end(span, |id| Record::Failed { id, at: now(), error: error.to_string(), withdrawn });
    }

    fn end(&self, span: Span, record: impl FnOnce(u64) -> Record) {
        let mut book = self.book.lock();
        let Some(Open { range, .. }) = book.open.remove(&span) else { return };
        book.note(span, record);
        drop(book);
        self.nvtx.zip(range).inspect(|(nvtx, range)| nvtx.end(*range));
    }

    /// Writes what has been recorded. A trace that cannot be written ends, and the job goes on.
    pub fn flush(&self) {
        let mut file = self.file.lock();
        let Some((writer, path)) = &mut *file else { return };
        let records = self.book.lock().records.as_mut().map(std::mem::take).unwrap_or_default();
        let mut write = || -> io::Result<()> {
            for record in &records {
                serde_json::to_writer(&mut *writer, record)?;
                writer.write_all(b"\n")?;
            }
            writer.flush()
        };
        if let Err(error) = write() {
            let _ = writeln!(io::stderr(), "streamwire: the trace in {} ends here: {error}", path.display());
            (*file, self.book.lock().records) = (None, None);
        }
    }
}
