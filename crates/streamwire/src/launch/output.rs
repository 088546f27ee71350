//! Merges the ranks' output, a whole line at a time, in bounded memory.
//!
//! A line that is too long to buffer, or that looks like a prompt, goes out unfinished. Its source
//! then *holds* the sink, and the others wait for the end of the line. A hold runs out, because the
//! holder may itself be waiting for a rank that is blocked on its output.

use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::fs::fstat;

use super::poller::{Poller, Ready};
use super::sink::Sink;

/// How much of one source is buffered.
const BUFFER: usize = 64 << 10;
/// How long an unfinished line waits for its end before it is taken for a prompt.
const PROMPT_DELAY: Duration = Duration::from_millis(100);
/// How long a hold lasts. Each further `BUFFER` bytes of the line renew it.
const HOLD: Duration = Duration::from_secs(2);
/// C's stdio writes to a pipe in blocks of this size, which end mid-line but are not prompts.
const STDIO_BLOCK: usize = 4096;

#[derive(Default)]
struct Source {
    /// `None` once it has ended.
    pipe: Option<PipeReader>,
    pending: Vec<u8>,
    /// The length of the whole lines at the start of `pending`.
    whole: usize,
    prompt_at: Option<Instant>,
    /// Set while a line is partly out.
    hold_until: Option<Instant>,
    sent_in_hold: usize,
}

impl Source {
    fn read(&mut self, buffer: &mut [u8], last: bool, now: Instant) {
        let Some(pipe) = &mut self.pipe else { return };
        match pipe.read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock && !last => {}
            Ok(0) | Err(_) => self.pipe = None,
            Ok(count) => {
                if let Some(end) = buffer[..count].iter().rposition(|&byte| byte == b'\n') {
                    self.whole = self.pending.len() + end + 1;
                    self.prompt_at = None;
                }
                self.pending.extend_from_slice(&buffer[..count]);
                self.prompt_at =
                    (count % STDIO_BLOCK != 0).then(|| self.prompt_at.unwrap_or(now + PROMPT_DELAY));
            }
        }
    }

    fn has_room(&self) -> bool {
        self.pending.len() < BUFFER
    }

    /// When this source next has something to send.
    fn due(&self, now: Instant) -> Option<Instant> {
        if self.pending.is_empty() {
            None
        } else if self.whole > 0 || self.pipe.is_none() || self.hold_until.is_some() || !self.has_room() {
            Some(now)
        } else {
            self.prompt_at
        }
    }

    fn send(&mut self, sink: &mut Sink, now: Instant) {
        let count = if self.whole > 0 && self.pipe.is_some() { self.whole } else { self.pending.len() };
        sink.push(&self.pending[..count]);
        self.pending.drain(..count);
        self.sent_in_hold += count;
        if self.whole > 0 {
            self.hold_until = None;
        } else if self.hold_until.is_none() || self.sent_in_hold >= BUFFER {
            self.hold_until = Some(now + HOLD);
            self.sent_in_hold = 0;
        }
        self.whole = 0;
        if self.pending.is_empty() {
            self.prompt_at = None;
        }
    }
}

/// A sink and the sources that share it.
struct Merger {
    sink: Sink,
    sources: Vec<Source>,
    /// The source that sent last. Turns go round from it.
    last: usize,
}

impl Merger {
    fn new(sink: Sink) -> Self {
        Self { sink, sources: Vec::new(), last: 0 }
    }

    /// When source `index` may next send.
    fn turn(&self, index: usize, now: Instant) -> Option<Instant> {
        let due = self.sources[index].due(now).filter(|_| !self.sink.is_full())?;
        let holder = &self.sources[self.last];
        let held = index != self.last && (holder.pipe.is_some() || !holder.pending.is_empty());
        Some(holder.hold_until.filter(|_| held).map_or(due, |until| until.max(due)))
    }

    fn pump(&mut self, ready: &Ready, finishing: bool, now: Instant) -> io::Result<()> {
        // Time spent waiting for a slow reader is not the holder's fault.
        if self.sink.is_full()
            && let Some(until) = &mut self.sources[self.last].hold_until
        {
            *until = now + HOLD;
        }
        let written = self.sink.write(ready);
        let mut buffer = [0; BUFFER];
        for source in self.sources.iter_mut().filter(|source| source.has_room()) {
            if source.pipe.as_ref().is_some_and(|pipe| finishing || ready.has(pipe)) {
                source.read(&mut buffer, finishing, now);
            }
        }
        let (first, count) = (self.last + 1, self.sources.len());
        for index in (first..first + count).map(|index| index % count) {
            if self.turn(index, now).is_some_and(|turn| turn <= now) {
                self.sources[index].send(&mut self.sink, now);
                self.last = index;
            }
        }
        written
    }
}

pub(super) struct Output {
    /// Stdout's, then stderr's. There is only one if both are the same file.
    mergers: Vec<Merger>,
    finishing: bool,
}

impl Output {
    pub(super) fn open() -> io::Result<Self> {
        let (stdout, stderr) = (rustix::stdio::stdout(), rustix::stdio::stderr());
        let identity = |fd| fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
        let mut mergers = vec![Merger::new(Sink::open(stdout)?)];
        if identity(stdout)? != identity(stderr)? {
            mergers.push(Merger::new(Sink::open(stderr)?));
        }
        Ok(Self { mergers, finishing: false })
    }

    /// Makes the stdout and the stderr of one rank.
    pub(super) fn pipes(&mut self) -> io::Result<(PipeWriter, PipeWriter)> {
        Ok((self.pipe(0)?, self.pipe(self.stderr())?))
    }

    /// Prints a line of the launcher's own on stderr.
    pub(super) fn say(&mut self, message: &str) {
        let stderr = self.stderr();
        let merger = &mut self.mergers[stderr];
        let mid_line = merger.sources.get(merger.last).is_some_and(|source| source.hold_until.is_some());
        let pending = format!("{}streamwire: {message}\n", if mid_line { "\n" } else { "" }).into_bytes();
        merger.sources.push(Source { whole: pending.len(), pending, ..Source::default() });
    }

    /// From now on an empty pipe has ended, even if a process outside the job keeps it open.
    pub(super) fn finish(&mut self) {
        self.finishing = true;
    }

    pub(super) fn is_finished(&self) -> bool {
        self.mergers.iter().all(|merger| {
            merger.sink.is_empty()
                && merger.sources.iter().all(|source| source.pipe.is_none() && source.pending.is_empty())
        })
    }

    pub(super) fn register<'a>(&'a self, poller: &mut Poller<'a>, now: Instant) {
        for merger in &self.mergers {
            merger.sink.register(poller);
            for (index, source) in merger.sources.iter().enumerate() {
                poller.wake_at(merger.turn(index, now));
                if let Some(pipe) = source.pipe.as_ref().filter(|_| source.has_room()) {
                    poller.add(pipe.as_fd(), PollFlags::IN);
                    poller.wake_at(self.finishing.then_some(now));
                }
            }
        }
    }

    /// Moves what can move. Fails, once, if stdout does; a job can go on without its stderr.
    pub(super) fn pump(&mut self, ready: &Ready, now: Instant) -> io::Result<()> {
        if let Some(stderr) = self.mergers.get_mut(1) {
            let _ = stderr.pump(ready, self.finishing, now);
        }
        self.mergers[0].pump(ready, self.finishing, now)
    }

    fn stderr(&self) -> usize {
        self.mergers.len() - 1
    }

    fn pipe(&mut self, merger: usize) -> io::Result<PipeWriter> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        self.mergers[merger].sources.push(Source { pipe: Some(reader), ..Source::default() });
        Ok(writer)
    }
}
