use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::super::record::{FORMAT, Record, Strand};
use super::*;

const EPOCH: u64 = 1_800_000_000_000_000_000;

/// The records of a rank of two.
struct Rank {
    rank: u32,
    name: String,
    records: Vec<Record>,
}

impl Rank {
    fn new(rank: u32) -> Self {
        Self::of("a", rank, 0, EPOCH)
    }

    fn of(job: &str, rank: u32, machine: u32, epoch: u64) -> Self {
        let (name, host) = (format!("{job}-{rank}.jsonl"), format!("host{machine}"));
        let (job, process) = (job.into(), 100 + rank);
        let heading = Record::Rank { format: FORMAT, job, rank, size: 2, host, machine, process, epoch };
        Self { rank, name, records: vec![heading] }
    }

    fn queue(&mut self, id: u64, call: &'static str, at: u64) -> &mut Self {
        let (sends, peer) = (call == "send", Some(1 - self.rank).filter(|_| call == "send"));
        let (call, place) = (call.into(), "main".into());
        self.add(Record::Queued { id, at, call, sends, peer, tag: None, bytes: 999, place })
    }

    /// A message of as many bytes as its id.
    fn matched(&mut self, id: u64, call: &'static str, tag: u32, at: u64) -> &mut Self {
        let (peer, from) = (1 - self.rank, if call == "send" { self.rank } else { 1 - self.rank });
        let strand = Some(Strand::Messages { from, to: 1 - from, context: 0, tag });
        let matched = Record::Matched { id, peer, tag: Some(tag), bytes: id, path: "direct".into(), strand };
        self.queue(id, call, at).add(matched)
    }

    fn message(&mut self, id: u64, call: &'static str, tag: u32, [queued, ready, at]: [u64; 3]) -> &mut Self {
        self.matched(id, call, tag, queued)
            .add(Record::Finished { id, at })
            .add(Record::Ready { id, at: ready })
    }

    fn add(&mut self, record: Record) -> &mut Self {
        self.records.push(record);
        self
    }

    fn text(&self) -> String {
        self.records.iter().map(|record| serde_json::to_string(record).unwrap() + "\n").collect()
    }
}

struct Folder(TempDir);

impl Folder {
    fn of(ranks: &[&Rank]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        ranks.iter().for_each(|rank| folder.put(&rank.name, rank.text()));
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn put(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    fn refusal(&self, file: &str) -> String {
        merge(&self.0, self.path(file)).unwrap_err().to_string()
    }

    fn merge(&self) -> Trace {
        let summary = merge(&self.0, self.path("out")).unwrap();
        let mut all: Value = serde_json::from_slice(&fs::read(self.path("out")).unwrap()).unwrap();
        let trace = Trace { summary, events: serde_json::from_value(all["traceEvents"].take()).unwrap() };
        trace.assert_nesting();
        trace
    }
}

struct Trace {
    summary: Summary,
    events: Vec<Value>,
}

fn span(event: &Value) -> (u64, u64) {
    let [start, length] = ["ts", "dur"].map(|key| (event[key].as_f64().unwrap_or(0.0) * 1e3).round() as u64);
    (start, start + length)
}

impl Trace {
    fn with(&self, key: &str, value: impl Into<Value>) -> impl Iterator<Item = &Value> {
        let value = value.into();
        self.events.iter().filter(move |event| event[key] == value)
    }

    fn names(&self, kind: &str) -> Vec<&str> {
        self.with("name", kind).map(|event| event["args"]["name"].as_str().unwrap()).collect()
    }

    fn slices(&self, pid: u32) -> Vec<(&str, (u64, u64))> {
        let slices = self.with("ph", "X").filter(|slice| slice["pid"] == pid);
        slices.map(|slice| (slice["name"].as_str().unwrap(), span(slice))).collect()
    }

    fn assert_nesting(&self) {
        let mut stacks = BTreeMap::<_, Vec<u64>>::new();
        let mut slices: Vec<_> = self.with("ph", "X").collect();
        slices.sort_by_key(|slice| span(slice).0);
        for slice in slices {
            let (stack, (start, end)) = (stacks.entry(slice["tid"].as_u64()).or_default(), span(slice));
            stack.retain(|&open| open > start);
            assert!(stack.last().is_none_or(|&open| end <= open), "{slice} sticks out");
            assert_eq!(stack.is_empty(), slice["args"].is_object(), "{slice} is at the wrong depth");
            stack.push(end);
        }
    }

    /// When the send of each arrow was queued, and when its receive ended.
    fn arrows(&self) -> Vec<(u64, u64)> {
        assert_eq!(self.with("flow_in", true).count(), self.with("flow_out", true).count());
        let arrow = |tail: &Value| {
            let head = self.with("flow_in", true).find(|head| head["bind_id"] == tail["bind_id"]).unwrap();
            assert!(span(tail).0 < span(head).0, "Perfetto would drop the arrow from {tail}");
            (span(tail).0, span(head).1)
        };
        self.with("flow_out", true).map(arrow).collect()
    }
}

#[test]
fn a_message_has_its_phases_and_an_arrow_though_its_receive_came_first() {
    let trace = Folder::of(&[
        Rank::new(0).message(8, "send", 5, [1500, 1600, 1700]),
        Rank::new(1).message(8, "recv", 5, [1000, 1100, 3000]).add(Record::Finished { id: 8, at: 2000 }),
    ])
    .merge();
    assert_eq!(
        trace.names("process_name"),
        ["rank 0 on host0 (process 100)", "rank 1 on host0 (process 101)"]
    );
    assert_eq!(
        trace.slices(1),
        [("send to 1", (500, 700)), ("queued", (500, 600)), ("ready: direct", (600, 700))]
    );
    assert_eq!(
        trace.slices(2),
        [
            ("recv from 0", (0, 2000)),
            ("queued", (0, 100)),
            ("ready: direct", (100, 2000)),
            ("received", (1999, 2000))
        ]
    );
    let receive = trace.with("name", "recv from 0").next().unwrap();
    assert_eq!(receive["args"], json!({"peer": 0, "tag": 5, "bytes": 8, "path": "direct"}));
    assert_eq!(trace.arrows(), [(500, 2000)]);
    assert_eq!(trace.summary, Summary { ranks: 2, transfers: 2, ..Summary::default() });
}

#[test]
fn arrows_go_by_strand_and_id_and_pass_over_what_was_withdrawn() {
    let failure = |id, at, withdrawn| Record::Failed { id, at, error: "late".into(), withdrawn };
    let (mut sender, mut receiver) = (Rank::new(0), Rank::new(1));
    sender.message(3, "send", 1, [30, 30, 31]).message(1, "send", 1, [0, 0, 1]);
    sender.message(2, "send", 2, [20, 20, 21]).message(4, "send", 0, [40, 40, 41]);
    sender.matched(5, "send", 1, 50).add(failure(5, 51, false)).message(6, "send", 1, [60, 60, 61]);
    receiver.matched(1, "recv", 1, 5).add(failure(1, 90, true)).message(2, "recv", 2, [100, 100, 200]);
    receiver.message(4, "recv", 1, [100, 100, 300]).message(3, "recv", 1, [100, 100, 400]);
    receiver.matched(5, "recv", 1, 100).add(failure(5, 500, false)).message(6, "recv", 1, [100, 100, 600]);
    for (rank, call) in [(&mut sender, "send"), (&mut receiver, "recv")] {
        let (id, strand) = (7, Some(Strand::Rounds { from: 0, request: 1 }));
        let matched =
            Record::Matched { id, peer: 1 - rank.rank, tag: None, bytes: 0, path: "".into(), strand };
        rank.queue(id, call, 70).add(matched).add(Record::Finished { id, at: 700 });
    }
    let arrows = Folder::of(&[&sender, &receiver]).merge().arrows();
    assert_eq!(arrows, [(0, 400), (20, 200), (30, 300), (50, 500), (60, 600), (70, 700)]);
}

#[test]
fn transfers_that_overlap_take_as_few_tracks_as_they_can() {
    let (mut random, mut rank, mut spans) = (fastrand::Rng::with_seed(1), Rank::new(0), Vec::new());
    for id in 0..500 {
        let (queued, length) = (random.u64(..3000), random.u64(..60));
        rank.message(id, "send", 0, [queued, random.u64(..3000), queued + length]);
        spans.push(queued..queued + length.max(1));
    }
    let depth = (0..3100).map(|at| spans.iter().filter(|span| span.contains(&at)).count()).max().unwrap();
    let expected: Vec<_> = (1..=depth).map(|lane| format!("main #{lane:02}")).collect();
    assert_eq!(Folder::of(&[&rank]).merge().names("thread_name"), expected);
}

#[test]
fn what_never_finished_runs_past_the_last_record_and_says_so() {
    let mut rank = Rank::new(0);
    rank.queue(1, "recv", 0).add(Record::Ready { id: 1, at: 10 }).queue(2, "send", 100_000);
    let folder = Folder::of(&[]);
    folder.put(&rank.name, rank.text() + r#"{"finished":{"id":1,"at":5"#);
    let trace = folder.merge();
    assert_eq!(
        trace.slices(1),
        [
            ("UNFINISHED recv from any", (0, 105_000)),
            ("queued", (0, 10)),
            ("ready", (10, 105_000)),
            ("UNFINISHED send to 1", (100_000, 105_000)),
            ("queued", (100_000, 105_000)),
        ]
    );
    assert_eq!(trace.events.iter().filter(|event| event["args"]["unfinished"] == true).count(), 2);
    assert_eq!(trace.summary.unfinished, 2);
    assert_eq!(trace.summary.warnings, ["there are no records of rank 1"]);
}

#[test]
fn counters_add_up_what_succeeded_in_the_order_of_finishing() {
    let mut rank = Rank::new(0);
    rank.message(1, "send", 0, [0, 0, 50]).message(2, "send", 1, [0, 0, 20]).message(
        4,
        "recv",
        0,
        [0, 0, 60],
    );
    rank.matched(8, "send", 0, 0).message(16, "send", 0, [0, 0, 30]);
    rank.add(Record::Failed { id: 16, at: 30, error: "lost".into(), withdrawn: false });
    let trace = Folder::of(&[&rank]).merge();
    let samples: Vec<_> =
        trace.with("ph", "C").map(|one| json!([span(one).0, one["name"], one["args"]])).collect();
    assert_eq!(
        samples,
        [
            json!([20, "to 1, direct:", {"bytes": 2, "messages": 1}]),
            json!([50, "to 1, direct:", {"bytes": 3, "messages": 2}]),
            json!([60, "from 1, direct:", {"bytes": 4, "messages": 1}]),
        ]
    );
}

#[test]
fn machines_go_by_their_epochs_unless_a_message_would_arrive_before_it_left() {
    let arrows = |machine, epoch| {
        let (mut first, mut second) = (Rank::new(0), Rank::of("a", 1, machine, epoch));
        first.message(1, "send", 0, [5000, 5000, 5010]).message(2, "recv", 0, [5010, 5010, 5900]);
        second.message(1, "recv", 0, [6000, 6000, 6000]).message(2, "send", 0, [6100, 6100, 6110]);
        let trace = Folder::of(&[&first, &second]).merge();
        (trace.arrows(), trace.summary.warnings.len())
    };
    assert_eq!(arrows(1, EPOCH - 700), (vec![(0, 301), (400, 900)], 0));
    assert_eq!(arrows(1, EPOCH - 1_000_000), (vec![(0, 3), (102, 900)], 0));
    assert_eq!(arrows(1, EPOCH + 1_000_000), (vec![(0, 799), (898, 900)], 0));
    // One machine has one clock, whatever its ranks read as its epoch, so there the send was noted late.
    assert_eq!(arrows(0, EPOCH - 700), (vec![(0, 1001), (898, 900)], 0));
}

#[test]
fn an_arrow_that_no_shift_can_turn_forward_is_left_out_with_a_warning() {
    let (mut first, mut second) = (Rank::new(0), Rank::of("a", 1, 1, EPOCH));
    first.message(1, "send", 0, [0, 0, 10]).message(2, "recv", 0, [10, 10, 50]);
    second.message(1, "recv", 0, [0, 0, 10]).message(2, "send", 0, [500, 500, 510]);
    let trace = Folder::of(&[&first, &second]).merge();
    assert_eq!(trace.arrows().len(), 1);
    assert!(trace.summary.warnings[0].ends_with("drift apart: 1"), "{:?}", trace.summary);
}

#[test]
fn jobs_keep_their_arrows_apart_and_a_process_keeps_its_clock() {
    let job = |name, epoch, start: u64| {
        let [mut sender, mut receiver] = [0, 1].map(|rank| Rank::of(name, rank, 0, epoch));
        sender.message(1, "send", 0, [start, start, start + 10]);
        receiver.message(1, "recv", 0, [start, start, 2000 - start]);
        [sender, receiver]
    };
    let ([a, b], [c, d]) = (job("z", EPOCH, 0), job("y", EPOCH + 77, 100));
    let trace = Folder::of(&[&a, &b, &c, &d]).merge();
    assert_eq!(trace.arrows(), [(0, 2000), (100, 1900)]);
    assert_eq!(trace.names("process_name")[2], "job 2: rank 0 on host0 (process 100)");
}

#[test]
fn a_users_text_stays_text() {
    let (text, mut rank) = ("\"}]\\\n\0</script>\u{2028}é", Rank::new(0));
    rank.queue(1, "send", 0).add(Record::Failed { id: 1, at: 9, error: text.into(), withdrawn: true });
    for record in &mut rank.records {
        if let Record::Rank { host: name, .. } | Record::Queued { place: name, .. } = record {
            *name = text.into();
        }
    }
    let trace = Folder::of(&[&rank]).merge();
    assert_eq!(trace.names("process_name"), [format!("rank 0 on {text} (process 100)")]);
    assert_eq!(trace.names("thread_name"), [text]);
    assert_eq!(trace.with("name", "FAILED send to 1").next().unwrap()["args"]["error"], text);
}

#[test]
fn what_is_left_out_is_named() {
    let (mut first, mut second) = (Rank::new(0), Rank::new(1));
    first.message(1, "send", 0, [0, 0, 9]).add(Record::Full { at: 9 });
    second.message(1, "recv", 0, [0, 0, 9]).add(Record::Ready { id: 77, at: 0 });
    let folder = Folder::of(&[&first]);
    folder.put(&second.name, second.text().replacen('\n', "\n{\n\n", 1));
    folder.put("copy.jsonl", first.text());
    folder.put("empty.jsonl", "");
    folder.put("foreign.jsonl", b"{\"rank\": 3}\n\xff");
    folder.put("notes.txt", "unseen");
    fs::create_dir(folder.path("folder.jsonl")).unwrap();
    let trace = folder.merge();
    let expected = [
        "a-1.jsonl\" has lines that are left out: 2, from line 2 on",
        "copy.jsonl\" is left out: another file has rank 0",
        "empty.jsonl\" is left out",
        "foreign.jsonl\" is left out",
        "rank 0 stopped recording",
    ];
    let warnings = &trace.summary.warnings;
    assert_eq!(warnings.len(), expected.len(), "{warnings:?}");
    assert!(warnings.iter().zip(expected).all(|(warning, words)| warning.contains(words)), "{warnings:?}");
    assert_eq!((trace.summary.transfers, trace.with("ph", "i").count()), (2, 1));
}

#[test]
fn absurd_numbers_do_not_overflow() {
    let (mut first, mut second) = (Rank::of("a", 0, 0, 0), Rank::of("a", 1, 1, u64::MAX));
    first.message(u64::MAX, "send", 0, [0, u64::MAX, 9]).message(7, "send", 0, [u64::MAX - 1, 0, 0]);
    second.message(1, "recv", 0, [u64::MAX, 0, u64::MAX - 1]).message(2, "recv", 0, [0, 0, 0]);
    let folder = Folder::of(&[&first, &second]);
    assert_eq!(merge(&folder.0, folder.path("out")).unwrap().transfers, 4);
}

#[test]
fn a_merge_that_fails_keeps_the_old_file() {
    let folder = Folder::of(&[]);
    folder.put("out", "old");
    assert!(folder.refusal("out").contains("has no records"));
    assert!(merge(folder.path("absent"), folder.path("out")).unwrap_err().to_string().contains("absent"));
    folder.put("a-0.jsonl", r#"{"rank":{"format":99}}"#);
    assert!(folder.refusal("out").contains("a-0.jsonl\": its records have format 99"));
    let destination = Destination::check(&folder.path("out")).unwrap();
    destination.write(|_| Err(ErrorKind::StorageFull.into())).unwrap_err();
    assert_eq!(fs::read(folder.path("out")).unwrap(), b"old");
    assert_eq!(fs::read_dir(&folder.0).unwrap().count(), 2);
}

#[test]
fn only_a_regular_file_is_replaced_and_a_link_to_one_is_followed() {
    let folder = Folder::of(&[&Rank::new(0)]);
    rustix::fs::mkfifoat(rustix::fs::CWD, folder.path("pipe"), 0o600.into()).unwrap();
    for file in ["pipe", ".", "absent/out", "absent/", "a-0.jsonl/out"] {
        assert!(folder.refusal(file).starts_with("cannot write the trace to"), "{file}");
    }
    folder.put("target", "old");
    let mode = || fs::metadata(folder.path("target")).unwrap().permissions().mode();
    let usual = mode();
    symlink("target", folder.path("out")).unwrap();
    assert_eq!(folder.merge().summary.ranks, 1);
    assert!(folder.path("out").is_symlink());
    assert_eq!(mode(), usual);
}
