//! `streamwire run --trace` and `streamwire trace`. Ranks that are shell scripts copy records that the tests make.

mod support;

use std::time::Duration;
use std::{env, fs};

use rustix::process::Signal;
use serde_json::{Value, json};
use streamwire::launch::Job;
use support::{JACOBI, Port, Running, Scene, eventually, family, is_gone, kill};

const RECORD: &str = "cp records/$R.jsonl $STREAMWIRE_TRACE";
/// Its characters take several bytes, so that some are cut in two between nodes.
const PLACE: &str = "東京東京東京東京東京東京東京東京東京東京東京東京東京東京東京東京";

/// In `records`, each rank has begun so many sends.
fn scene(size: u32, sends: u32) -> Scene {
    let scene = Scene::new();
    fs::create_dir(scene.path().join("records")).unwrap();
    for rank in 0..size {
        let heading = json!({"rank": {
            "format": 1, "job": "a", "rank": rank, "size": size, "host": "elm", "machine": 0, "process": 9, "epoch": 0
        }});
        let send = |id| json!({"queued": {"id": id, "at": id, "call": "send", "sends": true, "peer": 0, "bytes": 1, "place": PLACE}});
        let lines: String =
            [heading].into_iter().chain((0..sends).map(send)).map(|line| format!("{line}\n")).collect();
        fs::write(scene.path().join(format!("records/{rank}.jsonl")), lines).unwrap();
    }
    scene
}

fn events(scene: &Scene, file: &str) -> Vec<Value> {
    let mut trace: Value = serde_json::from_slice(&fs::read(scene.path().join(file)).unwrap()).unwrap();
    serde_json::from_value(trace["traceEvents"].take()).unwrap()
}

fn names<'a>(events: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a str> {
    events
        .iter()
        .filter(move |event| event["name"] == kind)
        .map(|event| event["args"]["name"].as_str().unwrap())
}

fn ranks(scene: &Scene, file: &str) -> Vec<u32> {
    let events = events(scene, file);
    names(&events, "process_name").map(|name| name.split(' ').nth(1).unwrap().parse().unwrap()).collect()
}

fn nodes<const N: usize>(scene: &Scene, port: &Port, options: [&str; N], script: &str) -> [Running; N] {
    std::array::from_fn(|node| {
        let line = format!("@ run -n 1 --nodes {N} --node-rank {node} --rendezvous {}", port.address);
        scene.start_script(&format!("{line} {}", options[node]), &format!("{RECORD}; {script}"))
    })
}

#[test]
fn the_file_is_written_however_the_job_ends() {
    for (script, code) in [("true", 0), ("idle; exit 3", 3), ("idle; kill -9 $$", 137)] {
        let scene = scene(2, 1);
        let job = scene.start_script("@ run -n 2 --keep-going --trace out", &format!("{RECORD}; {script}"));
        scene.go();
        job.ends(code, &[]);
        assert_eq!(ranks(&scene, "out"), [0, 1]);
        scene.assert_no_folder();
    }
    for (signal, to_keeper) in [(Signal::INT, false), (Signal::KILL, false), (Signal::KILL, true)] {
        let scene = scene(2, 1);
        fs::write(scene.path().join("out"), "old").unwrap();
        let job = scene.start_script("@ run -n 2 --trace out", &format!("{RECORD}; idle"));
        let keeper = [0, 1].map(|rank| scene.keeper_of(rank))[0];
        assert_eq!(fs::read(scene.path().join("out")).unwrap(), b"old");
        kill(if to_keeper { keeper } else { job.id() }, signal);
        eventually(|| (is_gone(keeper) && is_gone(job.id())).then_some(()));
        assert_eq!(ranks(&scene, "out"), [0, 1]);
        scene.assert_no_folder();
    }
}

#[test]
fn the_file_is_written_after_a_timeout() {
    let scene = scene(1, 1);
    let script = format!("cd {}; R=0; {RECORD}; exec sleep 600", scene.path().display());
    let job = Job::new("sh", 1).args(["-c", &script]).timeout(Duration::from_secs(1));
    assert!(job.trace(scene.path().join("out")).run().unwrap().timed_out);
    assert_eq!(ranks(&scene, "out"), [0]);
}

#[test]
fn a_file_that_cannot_be_written_is_refused_before_any_rank_starts() {
    let scene = scene(1, 1);
    for file in ["absent/out", "records", "records/0.jsonl/out"] {
        let job = scene.start(&format!("@ run -n 1 --trace {file} echo ran"));
        assert_eq!(job.ends(125, &["cannot write the trace to", file]), "");
    }
}

#[test]
fn a_trace_that_cannot_be_made_keeps_the_old_file_and_fails_a_job_that_has_not() {
    let scene = scene(1, 1);
    fs::write(scene.path().join("out"), "old").unwrap();
    scene.start("@ run -n 1 --trace out ./absent").ends(127, &["cannot start"]);
    for (exit, code) in [(0, 125), (3, 3)] {
        let script = format!(r#"echo '{{"rank":{{"format":99}}}}' >$STREAMWIRE_TRACE/a.jsonl; exit {exit}"#);
        scene.start_script("@ run -n 1 --trace out", &script).ends(code, &["format 99"]);
    }
    assert_eq!(fs::read(scene.path().join("out")).unwrap(), b"old");
    scene.start("@ run -n 1 --trace out true").ends(0, &["trace: it is empty"]);
    assert_eq!(events(&scene, "out").len(), 0);
    scene.assert_no_folder();
}

#[test]
fn node_0s_file_has_every_node_whether_or_not_they_ask_for_one() {
    let (scene, port) = (scene(3, 20_000), Port::reserve());
    for node in nodes(&scene, &port, ["--trace out.json", "--trace out.json", ""], "[ $R != 2 ]") {
        node.ends(1, &["rank 2 failed first"]);
    }
    let events = events(&scene, "out.json");
    assert_eq!(names(&events, "thread_name").filter(|name| name.starts_with(PLACE)).count(), 60_000);
    assert!(!scene.path().join("out.node-1.json").exists());
    scene.assert_no_folder();
}

#[test]
fn a_node_whose_launcher_is_killed_still_sends_its_records() {
    let (scene, port) = (scene(2, 20_000), Port::reserve());
    let [head, other] = nodes(&scene, &port, ["--keep-going --trace out", "--keep-going"], "idle");
    let keeper = scene.keeper_of(1);
    kill(other.id(), Signal::KILL);
    eventually(|| is_gone(keeper).then_some(()));
    scene.go();
    head.ends(125, &["node 1 has stopped"]);
    assert_eq!(names(&events(&scene, "out"), "thread_name").count(), 40_000);
}

#[test]
fn nodes_that_lose_each_other_each_write_what_they_have() {
    for victim in [0, 1] {
        let (scene, port) = (scene(2, 1), Port::reserve());
        let [head, other] = nodes(&scene, &port, ["--trace out.json"; 2], "idle");
        kill([0, 1].map(|rank| scene.keeper_of(rank))[victim], Signal::KILL);
        head.ends(125, &["there are no records of rank 1"]);
        other.ends(125, &["out.node-1.json"]);
        assert_eq!([ranks(&scene, "out.json"), ranks(&scene, "out.node-1.json")], [[0], [1]]);
    }
}

#[test]
fn the_command_merges_a_folder_and_says_what_is_missing() {
    let scene = scene(3, 2);
    fs::remove_file(scene.path().join("records/1.jsonl")).unwrap();
    let said = scene.start("@ trace records -o out").ends(0, &["there are no records of rank 1"]);
    assert_eq!(
        (said.as_str(), ranks(&scene, "out")),
        ("ranks: 2, transfers: 4, unfinished: 4\n", vec![0, 2])
    );
    scene.start("@ trace . -o out").ends(1, &["has no records", "STREAMWIRE_TRACE"]);
    scene.start("@ trace absent -o out").ends(1, &["cannot read \"absent\""]);
    scene.start("@ trace records -o records").ends(1, &["not a regular file"]);
    scene.start("@ trace records").ends(2, &["--output"]);
}

/// Every send has an arrow to a receive of another rank with its tag, and each arrow goes forward in time.
fn assert_all_sends_arrive(events: &[Value]) {
    let sends: Vec<_> = events
        .iter()
        .filter(|event| event["ph"] == "X" && event["name"].as_str().unwrap().contains(" to "))
        .collect();
    assert!(sends.len() >= 30, "{} sends", sends.len());
    for send in sends {
        let head =
            events.iter().position(|event| event["flow_in"] == true && event["bind_id"] == send["bind_id"]);
        let head = head.unwrap_or_else(|| panic!("{send} has no arrow"));
        let receive = events[..head].iter().rfind(|event| event["args"].is_object()).unwrap();
        assert!(send["ts"].as_f64() < events[head]["ts"].as_f64(), "{send} {receive}");
        assert_eq!(send["args"]["peer"], receive["pid"].as_u64().unwrap() - 1, "{send} {receive}");
        assert_eq!(
            ["tag", "bytes"].map(|key| &send["args"][key]),
            ["tag", "bytes"].map(|key| &receive["args"][key])
        );
    }
}

#[test]
fn every_message_of_a_solver_has_its_arrow() {
    let scene = Scene::new();
    for calls in ["persistent", "exchange"] {
        let job = scene.start(&format!("@ run -n 3 --trace out @ {JACOBI} --calls {calls}"));
        assert_eq!(job.report()["exact"], true);
        assert_eq!(ranks(&scene, "out"), [0, 1, 2]);
        assert_all_sends_arrive(&events(&scene, "out"));
        scene.assert_no_folder();
    }
}

#[test]
fn ranks_of_another_launcher_record_into_a_folder() {
    let scene = Scene::new();
    let torchrun = "WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500";
    let start = |rank| scene.start(&format!("RANK={rank} {torchrun} STREAMWIRE_TRACE=records @ {JACOBI}"));
    [0, 1].map(start).into_iter().for_each(|rank| _ = rank.ends(0, &[]));
    assert!(scene.start("@ trace records -o out").ends(0, &[]).ends_with("unfinished: 0\n"));
    assert_all_sends_arrive(&events(&scene, "out"));
}

#[test]
fn the_trace_of_a_deadlock_that_is_killed_shows_what_each_rank_waited_for() {
    const NAME: &str = "the_trace_of_a_deadlock_that_is_killed_shows_what_each_rank_waited_for";
    if env::var_os("AS_RANK").is_some() {
        let comm = streamwire::init().unwrap();
        comm.recv(&mut [0u8; 3], 1 - comm.rank(), 7).unwrap();
        return;
    }
    let (scene, program) = (Scene::new(), env::current_exe().unwrap());
    let job = scene.start(&format!("AS_RANK=1 @ run -n 2 --trace out {} --exact {NAME}", program.display()));
    eventually(|| {
        let files = fs::read_dir(scene.folders().first()?.join("trace")).ok()?.flatten();
        let waiting = files.filter(|file| fs::read_to_string(file.path()).unwrap().contains("queued"));
        (waiting.count() == 2).then_some(())
    });
    let ranks = family(job.id()).split_off(2);
    for signal in [Signal::STOP, Signal::KILL] {
        ranks.iter().for_each(|&rank| kill(rank, signal));
    }
    job.ends(137, &["failed first"]);
    let events = events(&scene, "out");
    let stuck = events.iter().filter(|event| event["args"]["unfinished"] == true);
    assert_eq!(
        stuck
            .map(|event| json!([event["name"], event["args"]["tag"], event["args"]["bytes"]]))
            .collect::<Vec<_>>(),
        [json!(["UNFINISHED recv from 1", 7, 3]), json!(["UNFINISHED recv from 0", 7, 3])]
    );
}
