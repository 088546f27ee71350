//! Finds the send of each receive.

use super::log::{Log, Transfer};
use super::record::Strand;

/// Where a transfer is among the logs.
#[derive(Clone, Copy)]
pub(super) struct End {
    pub log: u32,
    pub index: u32,
}

impl End {
    pub fn of(self, logs: &[Log]) -> &Transfer {
        &logs[self.log as usize].transfers[self.index as usize]
    }
}

pub(super) struct Arrow {
    pub send: End,
    pub receive: End,
}

/// Pairs the n-th send of each strand with its n-th receive. The logs of a job are next to each other.
pub(super) fn find(logs: &[Log]) -> Vec<Arrow> {
    let (mut arrows, mut first) = (Vec::new(), 0);
    for job in logs.chunk_by(|one, next| one.job == next.job) {
        let key = |end: &End| end.of(logs).strand.map(order);
        let [sends, receives] = [true, false].map(|sends| {
            let counts = |end: &End| {
                let transfer = end.of(logs);
                transfer.sends == sends && transfer.strand.is_some() && !transfer.is_withdrawn
            };
            let all = (first..)
                .zip(job)
                .flat_map(|(log, its)| (0..its.transfers.len() as u32).map(move |index| End { log, index }));
            let mut ends: Vec<_> = all.filter(counts).collect();
            // It is stable, so each strand stays in the order of its ids.
            ends.sort_by_key(key);
            ends
        });
        let mut sends = sends.into_iter().peekable();
        for receive in receives {
            while sends.next_if(|send| key(send) < key(&receive)).is_some() {}
            arrows
                .extend(sends.next_if(|send| key(send) == key(&receive)).map(|send| Arrow { send, receive }));
        }
        first += job.len() as u32;
    }
    arrows
}

fn order(strand: Strand) -> (u32, Option<u32>, u32, u32) {
    match strand {
        Strand::Messages { from, to, context, tag } => (from, Some(to), context, tag),
        Strand::Rounds { from, request } => (from, None, request, 0),
    }
}
