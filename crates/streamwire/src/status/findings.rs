//! Works out from the ranks' accounts why a job stands still.

use std::collections::{BTreeMap, BTreeSet};

use super::account::{Account, Kind, Stage, Topic, Wait};
use crate::bootstrap::listing;

/// The most findings of one sort, and the most links that are shown of a cycle.
const MAX_FINDINGS: usize = 16;
const MAX_LINKS: usize = 8;

pub(super) fn of(ranks: &[Account]) -> Vec<String> {
    let mut findings = limited(near_misses(ranks), "near misses");
    findings.extend(limited(unmarked_partitions(ranks), "partitions that are not ready"));
    let cycles = cycles(ranks);
    let is_open_ended = cycles.is_empty() && ranks.iter().all(waits_for_others);
    findings.extend(limited(cycles.iter().map(|cycle| describe_cycle(cycle)), "wait cycles"));
    findings.extend(is_open_ended.then(|| "every rank waits".into()));
    findings.extend(limited(culprits(ranks), "ranks that hold others up"));
    let mut blocking = ranks.iter().filter(|rank| rank.launch_blocking && waits_for_others(rank)).peekable();
    if blocking.peek().is_some() {
        let ranks = listing("rank", blocking.map(|rank| rank.rank as usize));
        findings.push(format!(
            "CUDA_LAUNCH_BLOCKING=1 is set for {ranks}: a launch behind a wait blocks its thread too"
        ));
    }
    findings
}

fn limited(mut all: impl Iterator<Item = String>, sort: &str) -> Vec<String> {
    let mut shown = Vec::new();
    while shown.len() < MAX_FINDINGS
        && let Some(next) = all.next()
    {
        if !shown.contains(&next) {
            shown.push(next);
        }
    }
    if all.any(|next| !shown.contains(&next)) {
        shown.push(format!("there are more {sort}"));
    }
    shown
}

fn waits(rank: u32, wait: &Wait) -> String {
    format!("rank {rank} waits for {}", wait.object())
}

/// A send that has met no receive.
struct Offer {
    from: u32,
    to: u32,
    topic: Topic,
    /// Its sender waits for it.
    is_stuck: bool,
}

/// The one way in which an offer fails to fit a receive, likeliest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Miss {
    Tag,
    Kind,
    Communicator,
    Receiver,
    Sender,
}

impl Offer {
    fn misses(&self, rank: u32, receive: &Wait) -> Option<Miss> {
        let (ours, theirs) = (receive.topic, self.topic);
        let checks = [
            (Miss::Tag, ours.tag.is_some_and(|tag| Some(tag) != theirs.tag)),
            (Miss::Kind, ours.kind != theirs.kind),
            (Miss::Communicator, ours.communicator != theirs.communicator),
            (Miss::Receiver, rank != self.to),
            (Miss::Sender, receive.peer.is_some_and(|peer| peer != self.from)),
        ];
        let mut misses = checks.into_iter().filter_map(|(miss, differs)| differs.then_some(miss));
        misses.next().filter(|_| misses.next().is_none())
    }
}

fn near_misses(ranks: &[Account]) -> impl Iterator<Item = String> {
    let is_addressed = |topic: Topic| {
        matches!(topic.kind, Kind::Message | Kind::Persistent | Kind::Partitioned | Kind::Channel)
    };
    let mut offers = Vec::new();
    for rank in ranks {
        let held = rank.held.iter().map(|held| (held.one.peer, rank.rank, held.one.topic, false));
        let sends = rank.waits().filter(|wait| wait.sends && !wait.matched);
        let sends = sends.filter_map(|send| Some((rank.rank, send.peer?, send.topic, send.is_stuck())));
        let all = held.chain(sends).map(|(from, to, topic, is_stuck)| Offer { from, to, topic, is_stuck });
        offers.extend(all.filter(|offer| is_addressed(offer.topic)));
    }
    let mut by_rank = vec![Vec::new(); ranks.len()];
    for (index, offer) in offers.iter().enumerate() {
        [offer.from, offer.to].into_iter().for_each(|rank| by_rank[rank as usize].push(index));
    }

    let receives = ranks.iter().flat_map(|rank| rank.waits().map(move |wait| (rank.rank, wait)));
    let receives = receives.filter(move |(_, wait)| !wait.sends && !wait.matched && is_addressed(wait.topic));
    receives.filter_map(move |(rank, receive)| {
        let near = [Some(rank), receive.peer].into_iter().flatten().flat_map(|rank| &by_rank[rank as usize]);
        let near = near.map(|&index| &offers[index]).filter(|offer| receive.is_stuck() || offer.is_stuck);
        let near: Vec<_> = near.filter_map(|offer| Some((offer.misses(rank, receive)?, offer))).collect();
        let &(miss, offer) = near.iter().min_by_key(|(miss, _)| *miss)?;
        let who = match receive.peer {
            Some(peer) if peer == offer.from => "which".into(),
            _ => format!("and rank {}", offer.from),
        };
        let what = match miss {
            Miss::Tag => {
                let alike =
                    near.iter().filter(|(miss, other)| *miss == Miss::Tag && other.from == offer.from);
                let tags: BTreeSet<_> = alike.filter_map(|(_, other)| other.topic.tag).collect();
                let (verb, noun) = offer.topic.kind.words();
                format!("{verb} {}", listing(noun, tags.into_iter().map(|tag| tag as usize)))
            }
            Miss::Kind => offer.topic.deed(),
            Miss::Communicator => format!("{} on {}", offer.topic.deed(), offer.topic.communicator_name()),
            Miss::Receiver => format!("{} to rank {}", offer.topic.deed(), offer.to),
            Miss::Sender => format!("{} to it", offer.topic.deed()),
        };
        Some(format!("{}, {who} {what}", waits(rank, receive)))
    })
}

/// Whether a send waits for its own rank.
fn is_unmarked(wait: &Wait) -> bool {
    wait.sends && wait.partition.is_some()
}

fn unmarked_partitions(ranks: &[Account]) -> impl Iterator<Item = String> {
    let stuck = ranks.iter().flat_map(|rank| rank.stuck().map(move |wait| (rank.rank, wait)));
    stuck.filter(|(_, wait)| wait.topic.kind == Kind::Partitioned && wait.matched).filter_map(
        |(rank, wait)| {
            let is_its_send =
                |send: &&Wait| is_unmarked(send) && (send.peer, send.topic) == (Some(rank), wait.topic);
            let (who, send) = match wait.sends {
                true => ("and", wait),
                false => ("which", ranks[wait.peer? as usize].waits().find(is_its_send)?),
            };
            Some(format!("{}, {who} has not marked partition {} ready", waits(rank, wait), send.partition?))
        },
    )
}

fn waits_for_others(rank: &Account) -> bool {
    rank.stuck().any(|wait| wait.peer.is_some() || wait.topic.kind != Kind::Other)
}

/// The ranks that `rank` cannot go on without.
fn edges(rank: &Account) -> impl Iterator<Item = (u32, &Wait)> {
    rank.stuck().filter(|wait| !is_unmarked(wait)).filter_map(|wait| Some((wait.peer?, wait)))
}

/// Cycles that share no rank, by a depth-first search.
fn cycles(ranks: &[Account]) -> Vec<Vec<(u32, &Wait)>> {
    let (mut seen, mut depths, mut cycles) = (vec![false; ranks.len()], vec![None; ranks.len()], Vec::new());
    for root in 0..ranks.len() {
        if std::mem::replace(&mut seen[root], true) {
            continue;
        }
        // Each rank on the way, with the edge that the search has taken from it and those that are left.
        let mut way = vec![(root, None, edges(&ranks[root]))];
        depths[root] = Some(0);
        while let Some((rank, taken, rest)) = way.last_mut() {
            let Some((peer, wait)) = rest.next() else {
                depths[*rank] = None;
                way.pop();
                continue;
            };
            *taken = Some(wait);
            if let Some(depth) = depths[peer as usize] {
                let links = way.drain(depth..).inspect(|(rank, ..)| depths[*rank] = None);
                cycles.push(links.filter_map(|(rank, taken, _)| Some((rank as u32, taken?))).collect());
            } else if !std::mem::replace(&mut seen[peer as usize], true) {
                depths[peer as usize] = Some(way.len());
                way.push((peer as usize, None, edges(&ranks[peer as usize])));
            }
        }
    }
    cycles
}

fn describe_cycle(cycle: &[(u32, &Wait)]) -> String {
    let mut links: Vec<_> = cycle.iter().take(MAX_LINKS).map(|&(rank, wait)| waits(rank, wait)).collect();
    links.extend((cycle.len() > MAX_LINKS).then(|| format!("and so on, through {} ranks", cycle.len())));
    format!("wait cycle: {}", links.join("; "))
}

/// The ranks that do not answer, and those that are waited for but do not wait themselves.
fn culprits(ranks: &[Account]) -> impl Iterator<Item = String> {
    let silent = ranks.iter().filter(|rank| rank.silence.is_some());
    let mut waiters: BTreeMap<_, BTreeSet<_>> = silent.map(|rank| (rank.rank, BTreeSet::new())).collect();
    for rank in ranks {
        for (peer, _) in edges(rank).filter(|&(peer, _)| !waits_for_others(&ranks[peer as usize])) {
            waiters.entry(peer).or_default().insert(rank.rank);
        }
    }
    waiters.into_iter().map(|(rank, waiters)| {
        let account = &ranks[rank as usize];
        let is_due = |wait: &&Wait| {
            wait.state == Stage::Queued && wait.peer.is_some_and(|peer| waiters.contains(&peer))
        };
        let queued = account.waits().find(is_due).and_then(|wait| Some((&wait.call, wait.place.as_ref()?)));
        let why = match (&account.silence, queued) {
            (Some(silence), _) => silence.clone(),
            (_, Some((call, place))) => format!("has its {call} queued behind other work on {place}"),
            _ => "is in no long wait itself: it is busy, or stuck outside streamwire".into(),
        };
        match waiters.len() {
            0 => format!("rank {rank} {why}"),
            count => {
                let all = listing("rank", waiters.into_iter().map(|rank| rank as usize));
                format!("{all} wait{} for rank {rank}, which {why}", if count == 1 { "s" } else { "" })
            }
        }
    })
}
