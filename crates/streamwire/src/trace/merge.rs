//! Makes one timeline of the records in a folder.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use super::arrows::{self, Arrow};
use super::chrome::{self, extent};
use super::clocks::{Axis, MIN_FLIGHT, backdate};
use super::destination::Destination;
use super::log::Log;
use super::record::{EXTENSION, MAX_TRANSFERS};
use crate::bootstrap::listing;

/// What a timeline holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The ranks that have left records, in all jobs.
    pub ranks: usize,
    /// Their transfers. A message is one at each end.
    pub transfers: usize,
    /// The transfers that neither finished nor failed.
    pub unfinished: usize,
    /// What the timeline lacks and why, in a line each.
    pub warnings: Vec<String>,
}

/// Writes a timeline that [Perfetto](https://ui.perfetto.dev) opens to `file`, from the records that ranks have left
/// in `folder` under `STREAMWIRE_TRACE`. Their job may have been killed, or still be running.
///
/// ```no_run
/// let summary = streamwire::trace::merge("records", "trace.json")?;
/// summary.warnings.iter().for_each(|warning| eprintln!("{warning}"));
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// # Errors
///
/// The folder cannot be read, has no records, or has some of another release's format; or `file` cannot be written.
/// An existing `file` then stays as it was.
pub fn merge(folder: impl AsRef<Path>, file: impl AsRef<Path>) -> io::Result<Summary> {
    let (folder, destination) = (folder.as_ref(), Destination::check(file.as_ref())?);
    let timeline = Timeline::read(folder)?;
    if timeline.is_empty() {
        let advice =
            format!("{folder:?} has no records: ranks write them there if STREAMWIRE_TRACE names it");
        let lines: Vec<_> = [advice].into_iter().chain(timeline.warnings).collect();
        return Err(io::Error::new(ErrorKind::InvalidInput, lines.join("; ")));
    }
    timeline.write(&destination)
}

/// The files in `folder` that may be records, in the order of their names.
pub(crate) fn files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = paths.map_err(|error| unreadable(folder, &error))?;
    paths.retain(|path| path.extension().is_some_and(|found| found == EXTENSION) && path.is_file());
    paths.sort();
    Ok(paths)
}

fn unreadable(path: &Path, cause: &io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("cannot read {path:?}: {cause}"))
}

pub(crate) struct Timeline {
    /// By job, in the order of their first transfers, and then by rank.
    logs: Vec<Log>,
    warnings: Vec<String>,
}

impl Timeline {
    pub fn read(folder: &Path) -> io::Result<Self> {
        let (mut jobs, mut warnings) = (BTreeMap::<_, BTreeMap<_, _>>::new(), Vec::new());
        for path in files(folder)? {
            let Some(log) = Log::read(&path).map_err(|error| unreadable(&path, &error))? else {
                warnings.push(format!("{path:?} is left out: it does not begin as a rank's records do"));
                continue;
            };
            let ranks = jobs.entry(log.job.clone()).or_default();
            if ranks.contains_key(&log.rank) {
                warnings.push(format!("{path:?} is left out: another file has rank {} of its job", log.rank));
                continue;
            }
            if let Some((first, count)) = log.damage {
                warnings.push(format!("{path:?} has lines that are left out: {count}, from line {first} on"));
            }
            ranks.insert(log.rank, log);
        }
        let mut jobs: Vec<_> = jobs.into_values().collect();
        let start = |log: &Log| Some(log.epoch.saturating_add(log.transfers.first()?.queued));
        jobs.sort_by_cached_key(|ranks| ranks.values().filter_map(start).min().unwrap_or(u64::MAX));
        for (number, ranks) in (1..).zip(&jobs) {
            let job = if jobs.len() > 1 { format!(" of job {number}") } else { String::new() };
            let name = |ranks: Vec<u32>| {
                (!ranks.is_empty()).then(|| listing("rank", ranks.iter().map(|&rank| rank as usize)) + &job)
            };
            let size = ranks.values().map(|log| log.size).max().unwrap_or(0);
            let missing = name((0..size).filter(|rank| !ranks.contains_key(rank)).collect());
            warnings.extend(missing.map(|ranks| format!("there are no records of {ranks}")));
            let full = name(ranks.values().filter(|log| log.full_at.is_some()).map(|log| log.rank).collect());
            warnings.extend(
                full.map(|ranks| format!("{ranks} stopped recording after {MAX_TRANSFERS} transfers")),
            );
        }
        Ok(Self { logs: jobs.into_iter().flat_map(BTreeMap::into_values).collect(), warnings })
    }

    pub fn is_empty(&self) -> bool {
        self.logs.is_empty()
    }

    pub fn write(mut self, destination: &Destination) -> io::Result<Summary> {
        let arrows = arrows::find(&self.logs);
        backdate(&mut self.logs, &arrows);
        let axis = Axis::new(&self.logs, &arrows);
        self.attach(arrows, &axis);
        destination.write(|out| chrome::write(out, &self.logs, &axis))?;
        let transfers = || self.logs.iter().flat_map(|log| &log.transfers);
        Ok(Summary {
            ranks: self.logs.len(),
            transfers: transfers().count(),
            unfinished: transfers().filter(|transfer| transfer.ended().is_none()).count(),
            warnings: self.warnings,
        })
    }

    /// Gives both ends of each arrow its number, unless it would point back in time.
    fn attach(&mut self, arrows: Vec<Arrow>, axis: &Axis) {
        let mut backwards = 0;
        for (number, Arrow { send, receive }) in (1..).zip(arrows) {
            let [sent, received] =
                [send, receive].map(|end| extent(axis, end.log as usize, end.of(&self.logs)));
            if sent.start + MIN_FLIGHT > received.end {
                // A receive can well fail before its message is sent.
                backwards += usize::from(receive.of(&self.logs).has_succeeded());
                continue;
            }
            for end in [send, receive] {
                self.logs[end.log as usize].transfers[end.index as usize].arrow = NonZeroU32::new(number);
            }
        }
        if backwards > 0 {
            self.warnings.push(format!(
                "arrows that would point back in time are left out, as happens when machines' clocks drift apart: \
                 {backwards}"
            ));
        }
    }
}

#[cfg(test)]
mod tests;
