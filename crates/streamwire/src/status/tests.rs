//! Findings from accounts that are made up.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::account::{Account, Held, Kind, Stage, Topic, Wait};
use super::{JobId, Report};
use crate::error::Operation;

/// A receive that has waited for long.
fn receive(peer: impl Into<Option<u32>>, tag: impl Into<Option<u32>>) -> Wait {
    let (peer, tag) = (peer.into(), tag.into());
    let what = Operation { call: "recv", sends: false, peer, shown: peer, tag, internal: false, context: 0 };
    Wait { state: Stage::Waiting, seconds: 9.0, matched: false, ..Wait::of(&what) }
}

fn held(peer: u32, tag: u32, communicator: u32) -> Held {
    Held { peer, topic: Topic { kind: Kind::Message, tag: Some(tag), communicator }, bytes: 8 }
}

fn report(ranks: impl IntoIterator<Item = (Vec<Wait>, Vec<Held>)>) -> Report {
    let account = |(rank, (waits, held))| {
        let mut account = Account { rank, ..Account::default() };
        account.list(waits, held);
        account
    };
    Report::new(JobId(1), (0..).zip(ranks).map(account).collect())
}

#[test]
fn each_kind_of_near_miss_has_its_words() {
    let first = |wait: Wait, here: Vec<Held>, there: Vec<Held>| {
        report([(vec![wait], here), (vec![], vec![]), (vec![], there)])
            .findings
            .into_iter()
            .next()
            .unwrap_or_default()
    };
    let cases = [
        (
            first(receive(1, 3), vec![held(1, 4, 0), held(1, 9, 0), held(2, 3, 0)], vec![]),
            "rank 1, which has sent tags 4, 9",
        ),
        (first(receive(None, 3), vec![held(2, 4, 0)], vec![]), "any rank, and rank 2 has sent tag 4"),
        (first(receive(1, 3), vec![held(1, 3, 5)], vec![]), "rank 1, which has sent tag 3 on communicator 5"),
        (first(receive(1, 3), vec![], vec![held(1, 3, 0)]), "rank 1, which has sent tag 3 to rank 2"),
        (first(receive(1, 3), vec![held(2, 3, 0)], vec![]), "rank 1, and rank 2 has sent tag 3 to it"),
    ];
    cases
        .iter()
        .for_each(|(finding, end)| assert_eq!(*finding, format!("rank 0 waits for tag 3 from {end}")));
    // Two differences are no near miss, and a short wait is no finding at all.
    assert!(
        first(receive(1, 3), vec![held(2, 4, 0)], vec![])
            .starts_with("rank 0 waits for rank 1, which is in no long")
    );
    assert_eq!(first(Wait { seconds: 0.1, ..receive(1, 3) }, vec![held(1, 4, 0)], vec![]), "");
}

#[test]
fn a_transfer_that_only_takes_long_is_no_cycle() {
    let ends = |matched| {
        [(1, false), (0, true)]
            .map(|(peer, sends)| (vec![Wait { matched, sends, ..receive(peer, 0) }], vec![]))
    };
    assert_eq!(report(ends(true)).findings, [""; 0]);
    assert!(report(ends(false)).findings[0].starts_with("wait cycle"));
}

#[test]
fn wildcards_that_all_wait_are_a_finding() {
    assert_eq!(report([0, 1].map(|_| (vec![receive(None, None)], vec![]))).findings, ["every rank waits"]);
}

#[test]
fn launch_blocking_is_named_for_the_ranks_that_wait() {
    let account = |(rank, waits)| {
        let mut account = Account { rank, launch_blocking: true, ..Account::default() };
        account.list(waits, vec![]);
        account
    };
    let findings = |waits| Report::new(JobId(1), [(0, vec![]), (1, waits)].map(account).into()).findings;
    assert!(findings(vec![]).is_empty());
    let last = findings(vec![receive(0, 3)]).pop().unwrap_or_default();
    assert!(last.starts_with("CUDA_LAUNCH_BLOCKING=1 is set for rank 1:"), "{last}");
}

#[test]
fn the_report_of_the_largest_ring_is_short() {
    let size = 1 << 16;
    let report = report((0..size).map(|rank| (vec![receive((rank + 1) % size, 0)], vec![])));
    assert!(report.findings.len() == 1 && report.findings[0].ends_with("and so on, through 65536 ranks"));
    assert!(report.to_string().ends_with("ranks 64-65535: not shown\n"));
}

#[test]
fn a_threads_name_stays_on_its_line() {
    let report =
        report([(vec![Wait { place: Some("thread 1 (a\n\x1b[2J\"b)".into()), ..receive(0, 0) }], vec![])]);
    assert!(report.to_string().contains("thread 1 (a  [2J\"b)"));
    assert_eq!(serde_json::from_str::<Report>(&report.to_json()).unwrap().to_string(), report.to_string());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_cycles_are_real_and_none_is_left_without_them(edges in vec(vec(0..8u32, 0..3), 8)) {
        let waits = |peers: &Vec<u32>| (peers.iter().map(|&peer| receive(peer, 0)).collect(), vec![]);
        let mut rest: BTreeSet<u32> = (0..8).collect();
        for cycle in report(edges.iter().map(waits)).findings.iter().filter_map(|one| one.strip_prefix("wait cycle: ")) {
            let ends = |link: &str| [1, 8].map(|word| link.split(' ').nth(word).unwrap().parse::<u32>().unwrap());
            let links: Vec<_> = cycle.split("; ").map(ends).collect();
            for (&[rank, peer], &[next, _]) in links.iter().zip(links.iter().cycle().skip(1)) {
                prop_assert!(edges[rank as usize].contains(&peer) && peer == next && rest.remove(&rank));
            }
        }
        // Ranks that wait for none of the rest can go, and so in the end must all.
        while let Some(&free) = rest.iter().find(|&&rank| edges[rank as usize].iter().all(|peer| !rest.contains(peer))) {
            rest.remove(&free);
        }
        prop_assert!(rest.is_empty());
    }
}
