//! Puts the times of all ranks on one axis.

use std::collections::{BTreeMap, BTreeSet};

use super::arrows::Arrow;
use super::log::Log;

/// The least time from a send's being queued to the end of its receive that can be drawn, in nanoseconds.
pub(super) const MIN_FLIGHT: u64 = 2;
/// How far two readings of one machine's epoch may be apart.
const SAME_EPOCH: u64 = 1_000_000_000;
/// What has not finished goes on past the last record, by the trace's length divided by this.
const OVERHANG: u64 = 20;
const MIN_OVERHANG: u64 = 1000;

/// Nanoseconds since the first record.
pub(super) struct Axis {
    /// By log.
    offsets: Vec<i128>,
    pub end: u64,
}

impl Axis {
    pub fn new(logs: &[Log], arrows: &[Arrow]) -> Self {
        let (clock_of, mut epochs) = clocks(logs);
        shift(&mut epochs, &clock_of, logs, arrows);
        let offsets: Vec<_> = clock_of.iter().map(|&clock| epochs[clock]).collect();
        let times = logs
            .iter()
            .zip(&offsets)
            .flat_map(|(log, offset)| log.times().map(move |at| offset + at as i128));
        let span = times.map(|at| (at, at)).reduce(|all, one| (all.0.min(one.0), all.1.max(one.1)));
        let (first, last) = span.unwrap_or_default();
        let length = bounded(last - first);
        Self {
            offsets: offsets.iter().map(|offset| offset - first).collect(),
            end: length + (length / OVERHANG).max(MIN_OVERHANG),
        }
    }

    pub fn at(&self, log: usize, time: u64) -> u64 {
        bounded(self.offsets[log] + time as i128)
    }
}

/// Moves the start of a send that was noted only after it had been received, by the same clock. A send that is over
/// in its call is noted at the end of that, and its thread may have been held up in between.
pub(super) fn backdate(logs: &mut [Log], arrows: &[Arrow]) {
    for Arrow { send, receive } in arrows {
        let (from, received) = (send.log as usize, receive.of(logs));
        let is_comparable = logs[from].machine == logs[receive.log as usize].machine;
        if let Some(ended) = received.ended().filter(|_| is_comparable && received.has_succeeded()) {
            let queued = &mut logs[from].transfers[send.index as usize].queued;
            *queued = ended.saturating_sub(MIN_FLIGHT).min(*queued);
        }
    }
}

/// Leaves room for sums, whatever a damaged file says.
fn bounded(time: i128) -> u64 {
    time.clamp(0, 1 << 62) as u64
}

/// Each log's clock, and each clock's epoch.
///
/// Ranks read the epoch at different moments, so one reading stands for a whole machine. A job numbers its machines
/// by itself, and a process that is in two jobs tells which are the same.
fn clocks(logs: &[Log]) -> (Vec<usize>, Vec<i128>) {
    let (mut clock_of, mut epochs) = (Vec::new(), Vec::new());
    let mut processes = BTreeMap::<_, (usize, u64)>::new();
    for job in logs.chunk_by(|one, next| one.job == next.job) {
        let (mut machines, mut taken) = (BTreeMap::new(), BTreeSet::new());
        for log in job {
            if let Some(&(clock, epoch)) = processes.get(&(&log.host, log.process))
                && epoch.abs_diff(log.epoch) < SAME_EPOCH
                && !machines.contains_key(&log.machine)
                && taken.insert(clock)
            {
                machines.insert(log.machine, clock);
            }
        }
        for log in job {
            let clock = *machines.entry(log.machine).or_insert_with(|| {
                epochs.push(log.epoch.into());
                epochs.len() - 1
            });
            processes.insert((&log.host, log.process), (clock, log.epoch));
            clock_of.push(clock);
        }
    }
    (clock_of, epochs)
}

/// Puts clocks forward, as little as it takes for no message to arrive before it was queued. Clocks that run at
/// different rates can make that impossible.
fn shift(epochs: &mut [i128], clock_of: &[usize], logs: &[Log], arrows: &[Arrow]) {
    // By sender and receiver: the least that the receiver's epoch must exceed the sender's by.
    let mut leads = BTreeMap::new();
    for Arrow { send, receive } in arrows {
        let (from, to, received) =
            (clock_of[send.log as usize], clock_of[receive.log as usize], receive.of(logs));
        if let Some(ended) = received.ended().filter(|_| from != to && received.has_succeeded()) {
            let lead = send.of(logs).queued as i128 + MIN_FLIGHT as i128 - ended as i128;
            leads.entry((from, to)).and_modify(|most: &mut i128| *most = lead.max(*most)).or_insert(lead);
        }
    }
    // Bellman and Ford's algorithm.
    for _ in 0..epochs.len() {
        let mut is_settled = true;
        for (&(from, to), lead) in &leads {
            if epochs[to] < epochs[from] + lead {
                (epochs[to], is_settled) = (epochs[from] + lead, false);
            }
        }
        if is_settled {
            break;
        }
    }
}
