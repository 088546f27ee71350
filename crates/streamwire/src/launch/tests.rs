//! Jobs whose ranks are this test program, each running the test that started it.

use std::io::{ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Command};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, thread};

use super::{Job, Member, Outcome, wire};

const LONG: Duration = Duration::from_secs(60);

fn member() -> Member {
    Member::from_env().unwrap().unwrap()
}

fn this_test() -> [String; 4] {
    let program = env::current_exe().unwrap().into_os_string().into_string().unwrap();
    [program, "--exact".into(), "--nocapture".into(), thread::current().name().unwrap().into()]
}

/// In a rank, runs `body` and exits. Otherwise runs the job that `job` makes of `script`, in which
/// `"$@"` is such a rank.
fn launch(ranks: usize, script: &str, job: impl FnOnce(Job) -> Job, body: impl FnOnce(Member)) -> Outcome {
    if let Some(member) = Member::from_env().unwrap() {
        body(member);
        process::exit(0);
    }
    let script = format!("exec >/dev/null; {script}");
    job(Job::new("sh", ranks).args(["-c", &script, "sh"]).args(this_test()).timeout(LONG)).run().unwrap()
}

fn succeeds(ranks: usize, body: impl FnOnce(Member)) {
    assert_eq!(launch(ranks, r#"exec "$@""#, |job| job, body).exit_code(), 0);
}

fn await_file(member: &Member, name: &str) {
    assert!(super::stop::wait_until(LONG, || member.directory().join(name).exists()));
}

#[test]
fn rounds_gather_every_card_in_rank_order() {
    succeeds(4, |first| {
        let card = |round: usize, rank: usize| {
            format!("{round} {rank} é\r").repeat([0, 1, wire::MAX_CARD / 7][round])
        };
        let mut watches = Vec::new();
        for round in 0..3 {
            let mut member = member();
            let cards = member.allgather(&card(round, first.rank()), Duration::MAX).unwrap();
            assert_eq!(cards, (0..4).map(|rank| card(round, rank)).collect::<Vec<_>>());
            assert_eq!(member.launcher_pid(), Some(std::os::unix::process::parent_id()));
            watches.push(member.watch(|_| process::exit(9)).unwrap());
        }
    });
}

#[test]
fn programs_that_follow_each_other_can_each_join() {
    let body = |mut member: Member| assert_eq!(member.allgather("x", LONG).unwrap().len(), 3);
    assert_eq!(launch(3, r#""$@" && "$@""#, |job| job, body).exit_code(), 0);
}

#[test]
fn a_rank_that_exits_without_joining_is_named() {
    succeeds(3, |mut member| {
        if member.rank() != 1 {
            let error = member.allgather("", LONG).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionAborted);
            assert_eq!(error.to_string(), "rank 1 exited with status 0 without joining");
        }
    });
}

#[test]
fn a_timeout_names_the_missing_ranks_and_can_be_retried() {
    succeeds(3, |mut member| {
        if member.rank() == 1 {
            let error = member.allgather("early", Duration::from_millis(50)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            assert_eq!(error.to_string(), "ranks 0, 2 did not join within 50ms");
            fs::write(member.directory().join("go"), "").unwrap();
        }
        await_file(&member, "go");
        assert_eq!(member.allgather("late", LONG).unwrap(), ["late"; 3]);
    });
}

#[test]
fn a_second_process_with_one_rank_number_is_refused() {
    succeeds(1, |mut member| {
        let result = member.allgather("", LONG);
        if env::var_os("SECOND").is_some() {
            assert!(result.unwrap_err().to_string().contains("both claim rank 0"));
        } else {
            let [program, args @ ..] = this_test();
            assert!(Command::new(program).args(args).env("SECOND", "1").status().unwrap().success());
        }
    });
}

#[test]
fn bad_cards_and_stray_bytes_harm_nothing() {
    succeeds(2, |mut member| {
        let long = vec![b'x'; 1 << 20];
        let strays: [&[u8]; 6] =
            [b"", b"\xff\0\n", b"join 1 x\n", b"streamwire 1 99\n", b"streamwire 0 0\n", &long];
        let _open = strays.map(|bytes| {
            let mut stream = UnixStream::connect(member.directory().join(wire::SOCKET)).unwrap();
            let _ = stream.write_all(bytes);
            stream
        });
        for card in ["two\nlines", &"x".repeat(wire::MAX_CARD + 1)] {
            assert_eq!(member.allgather(card, LONG).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        assert_eq!(member.allgather("x", LONG).unwrap(), ["x"; 2]);
    });
}

#[test]
fn bad_variables_are_named() {
    if env::var_os(wire::JOB_DIR).is_some() {
        return print!("{}", Member::from_env().unwrap_err());
    }
    assert!(Member::from_env().unwrap().is_none());
    for (name, value) in [(wire::RANK, "2"), (wire::SIZE, "two"), (wire::JOB_DIR, "")] {
        let [program, args @ ..] = this_test();
        let good = [(wire::RANK, "0"), (wire::SIZE, "2"), (wire::JOB_DIR, "unused")];
        let output = Command::new(program).args(args).envs(good).env(name, value).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains(name), "{output:?}");
    }
}

#[test]
fn survivors_get_the_stop_notice() {
    let body = |mut member: Member| {
        member.allgather("", LONG).unwrap();
        if member.rank() == 1 {
            process::exit(7);
        }
        let (sender, receiver) = mpsc::channel();
        let _watch = member.watch(move |reason| sender.send(reason.to_owned()).unwrap()).unwrap();
        assert_eq!(receiver.recv().unwrap(), "rank 1 exited with status 7");
    };
    let outcome = launch(2, r#"trap '' TERM; exec "$@""#, |job| job, body);
    assert_eq!(outcome.statuses.iter().map(|status| status.code()).collect::<Vec<_>>(), [Some(0), Some(7)]);
    assert_eq!(outcome.first_failure, Some((1, outcome.statuses[1])));
}

#[test]
fn the_rank_that_hung_up_first_is_blamed_though_it_exits_last() {
    let body = |mut leaver: Member| {
        leaver.allgather("", LONG).unwrap();
        if leaver.rank() == 0 {
            await_file(&leaver, "left");
            thread::sleep(Duration::from_millis(300));
            process::exit(1);
        }
        let (directory, keeper) = (leaver.directory().to_owned(), leaver.launcher_pid().unwrap());
        let children =
            || fs::read_to_string(format!("/proc/{keeper}/task/{keeper}/children")).unwrap_or_default();
        drop(leaver);
        fs::write(directory.join("left"), "").unwrap();
        super::stop::wait_until(LONG, || children().split_whitespace().count() < 2);
        process::exit(5);
    };
    assert_eq!(launch(2, r#"exec "$@""#, |job| job, body).exit_code(), 5);
}

#[test]
fn mps_clients_drain_before_they_are_terminated_and_signalled() {
    let body = |mut member: Member| {
        member.allgather("", LONG).unwrap();
        if member.rank() == 1 {
            process::exit(3);
        }
        let _watch = member.watch(|_| {
            // Longer than the grace, which must not start until the answer.
            thread::sleep(Duration::from_secs(2));
            fs::write(env::var_os("LOG").unwrap(), "drained\n").unwrap();
        });
        thread::sleep(LONG);
    };
    let mut mock = None;
    let with_mock = |job: Job| {
        let bin = mock.insert(tempfile::tempdir().unwrap()).path();
        let script = r#"#!/bin/sh
            read -r line || exit 0
            case $line in get_*) echo 7;; *) echo "$line" >>"$LOG";; esac"#;
        // A shell writes it, since a descriptor of ours could leak into a fork and make it busy.
        let install = r#"printf '%s\n' "$0" >nvidia-cuda-mps-control && chmod +x nvidia-cuda-mps-control"#;
        assert!(
            Command::new("sh").args(["-c", install, script]).current_dir(bin).status().unwrap().success()
        );
        let path = format!("{}:{}", bin.display(), env::var("PATH").unwrap());
        job.mps(true).env("PATH", path).env("LOG", bin.join("log"))
    };
    let outcome = launch(2, r#"exec "$@""#, with_mock, body);
    assert_eq!((outcome.exit_code(), outcome.statuses[0].signal()), (3, Some(libc::SIGTERM)));
    let log = fs::read_to_string(mock.unwrap().path().join("log")).unwrap();
    assert_eq!(log, "drained\nterminate_client 7 7\nquit\n");
}

#[test]
fn a_timeout_stops_the_job() {
    let outcome = Job::new("sleep", 2).args(["600"]).timeout(Duration::from_millis(100)).run().unwrap();
    assert_eq!((outcome.timed_out, outcome.first_failure, outcome.exit_code()), (true, None, 124));
    assert!(outcome.statuses.iter().all(|status| status.signal() == Some(libc::SIGTERM)));
}
