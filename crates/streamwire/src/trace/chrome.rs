//! Writes a timeline in Chrome's JSON trace format, as Perfetto reads it.
//!
//! Perfetto drops a slice that overlaps another of its track without nesting, and an arrow whose head is on a slice
//! that begins before its tail's. So a transfer has a track to itself while it lasts, and an arrow points at a slice
//! of its own, in the last nanosecond of the receive.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::fmt::{self, Display};
use std::io::{self, Write};
use std::ops::Range;

use super::clocks::Axis;
use super::log::{Log, Transfer, escape};
use super::record::MAX_TRANSFERS;

/// Nanoseconds, shown as the format's microseconds.
struct Micros(u64);

impl Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

/// When a transfer of the log with this index is drawn. It is never empty.
pub(super) fn extent(axis: &Axis, log: usize, transfer: &Transfer) -> Range<u64> {
    let start = axis.at(log, transfer.queued);
    start..transfer.ended().map_or(axis.end, |ended| axis.at(log, ended)).max(start + 1)
}

/// The logs of a job are next to each other.
pub(super) fn write(out: &mut impl Write, logs: &[Log], axis: &Axis) -> io::Result<()> {
    let jobs = || logs.chunk_by(|one, next| one.job == next.job);
    let numbered = (1..).zip(jobs()).flat_map(|(number, job)| job.iter().map(move |log| (number, log)));
    let (has_several, mut last_track) = (jobs().count() > 1, logs.len());
    out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    for (index, (job, log)) in numbered.enumerate() {
        let job = if has_several { format!("job {job}: ") } else { String::new() };
        let name = escape(&format!("{job}rank {} on {} (process {})", log.rank, log.host, log.process));
        let (comma, pid) = (if index == 0 { "" } else { "," }, index + 1);
        writeln!(out, "{comma}")?;
        write!(out, r#"{{"ph":"M","pid":{pid},"name":"process_name","args":{{"name":"{name}"}}}}"#)?;
        let mut process = Process { out, axis, log, index, pid };
        process.transfers(&mut last_track)?;
        process.counters()?;
        process.limit()?;
    }
    out.write_all(b"\n]}\n")
}

/// The tracks of one place.
#[derive(Default)]
struct Lanes {
    count: usize,
    free: BinaryHeap<Reverse<usize>>,
    /// Each with the time until which it is taken.
    taken: BinaryHeap<Reverse<(u64, usize)>>,
}

impl Lanes {
    /// The first that is free. Calls come in the order of their starts.
    fn take(&mut self, extent: &Range<u64>) -> usize {
        while let Some(&Reverse((_, lane))) = self.taken.peek().filter(|next| next.0.0 <= extent.start) {
            self.taken.pop();
            self.free.push(Reverse(lane));
        }
        let lane = self.free.pop().map_or(self.count, |Reverse(lane)| lane);
        self.count = self.count.max(lane + 1);
        self.taken.push(Reverse((extent.end, lane)));
        lane
    }
}

/// One rank's part of the output. Its `pid` is made up, because real ones repeat across hosts, jobs and threads.
struct Process<'a, W> {
    out: &'a mut W,
    axis: &'a Axis,
    log: &'a Log,
    index: usize,
    pid: usize,
}

impl<W: Write> Process<'_, W> {
    /// Begins an event, and leaves it open.
    fn event(&mut self, phase: char) -> io::Result<()> {
        write!(self.out, ",\n{{\"ph\":\"{phase}\",\"pid\":{}", self.pid)
    }

    /// Begins a slice, and leaves it open inside its name.
    fn slice(&mut self, track: usize, extent: Range<u64>) -> io::Result<()> {
        self.event('X')?;
        let (start, length) = (Micros(extent.start), Micros(extent.end - extent.start));
        write!(self.out, r#","tid":{track},"ts":{start},"dur":{length},"name":""#)
    }

    fn transfers(&mut self, last_track: &mut usize) -> io::Result<()> {
        let mut transfers: Vec<_> = self.log.transfers.iter().collect();
        transfers.sort_by_key(|transfer| (transfer.place, transfer.queued));
        for neighbours in transfers.chunk_by(|one, next| one.place == next.place) {
            let (first, mut lanes) = (*last_track + 1, Lanes::default());
            for transfer in neighbours {
                let extent = extent(self.axis, self.index, transfer);
                self.transfer(transfer, first + lanes.take(&extent), extent)?;
            }
            // Tracks are shown in the order of their names.
            let (place, width) = (self.log.texts.escaped(neighbours[0].place), lanes.count.to_string().len());
            for lane in 0..lanes.count {
                let suffix = if lanes.count == 1 { String::new() } else { format!(" #{:0width$}", lane + 1) };
                self.event('M')?;
                let track = first + lane;
                write!(
                    self.out,
                    r#","tid":{track},"name":"thread_name","args":{{"name":"{place}{suffix}"}}}}"#
                )?;
            }
            *last_track += lanes.count;
        }
        Ok(())
    }

    fn transfer(&mut self, transfer: &Transfer, track: usize, extent: Range<u64>) -> io::Result<()> {
        let (texts, Range { start, end }) = (&self.log.texts, extent);
        let (mark, ending) = match (transfer.ended(), transfer.error) {
            (None, _) => ("UNFINISHED ", "not received"),
            (_, Some(_)) => ("FAILED ", "not received"),
            _ => ("", "received"),
        };
        self.slice(track, start..end)?;
        let way = if transfer.sends { "to" } else { "from" };
        write!(self.out, "{mark}{} {way} ", texts.escaped(transfer.call))?;
        match transfer.peer {
            Some(peer) => write!(self.out, r#"{peer}","args":{{"peer":{peer},"#)?,
            None => write!(self.out, r#"any","args":{{"#)?,
        }
        if let Some(tag) = transfer.tag {
            write!(self.out, r#""tag":{tag},"#)?;
        }
        for (name, text) in [("path", transfer.path), ("error", transfer.error)] {
            if let Some(text) = text {
                write!(self.out, r#""{name}":"{}","#, texts.escaped(text))?;
            }
        }
        if transfer.ended().is_none() {
            self.out.write_all(br#""unfinished":true,"#)?;
        }
        write!(self.out, r#""bytes":{}}}"#, transfer.bytes)?;
        if let Some(arrow) = transfer.arrow.filter(|_| transfer.sends) {
            write!(self.out, r#","bind_id":{arrow},"flow_out":true"#)?;
        }
        self.out.write_all(b"}")?;

        let ready = transfer.ready().map_or(end, |at| self.axis.at(self.index, at).clamp(start, end - 1));
        if start < ready {
            self.slice(track, start..ready)?;
            self.out.write_all(br#"queued"}"#)?;
        }
        if ready < end {
            self.slice(track, ready..end)?;
            match transfer.path {
                Some(path) => write!(self.out, r#"ready: {}"}}"#, texts.escaped(path))?,
                None => self.out.write_all(br#"ready"}"#)?,
            }
        }
        if let Some(arrow) = transfer.arrow.filter(|_| !transfer.sends) {
            self.slice(track, end - 1..end)?;
            write!(self.out, r#"{ending}","bind_id":{arrow},"flow_in":true}}"#)?;
        }
        Ok(())
    }

    /// Each argument of a counter's events becomes a track.
    fn counters(&mut self) -> io::Result<()> {
        let mut done: Vec<_> =
            self.log.transfers.iter().filter(|transfer| transfer.has_succeeded()).collect();
        done.sort_by_key(|transfer| transfer.ended());
        let mut totals = BTreeMap::<_, (u64, u64)>::new();
        for transfer in done {
            let (Some(peer), Some(path)) = (transfer.peer, transfer.path) else { continue };
            let (bytes, messages) = totals.entry((transfer.sends, peer, path)).or_default();
            (*bytes, *messages) = (bytes.saturating_add(transfer.bytes), *messages + 1);
            let at = Micros(extent(self.axis, self.index, transfer).end);
            let (way, path) = (if transfer.sends { "to" } else { "from" }, self.log.texts.escaped(path));
            self.event('C')?;
            write!(
                self.out,
                r#","ts":{at},"name":"{way} {peer}, {path}:","args":{{"bytes":{bytes},"messages":{messages}}}}}"#
            )?;
        }
        Ok(())
    }

    fn limit(&mut self) -> io::Result<()> {
        let Some(at) = self.log.full_at else { return Ok(()) };
        self.event('i')?;
        let at = Micros(self.axis.at(self.index, at));
        write!(self.out, r#","s":"p","ts":{at},"name":"recording stops after {MAX_TRANSFERS} transfers"}}"#)
    }
}
