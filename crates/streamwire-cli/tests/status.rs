//! `streamwire status`, the report of a long wait, and NVTX ranges. The ranks are this program.

mod support;

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use libtest_mimic::{Arguments, Trial};
use rustix::process::Signal;
use serde_json::{Value, json};
use support::{Running, Scene, eventually, kill};

const NEAR_MISS: &str = "- rank 0 waits for tag 3 from rank 1, which has sent tag 4\n";

fn main() {
    if env::args().nth(1).as_deref() == Some("--rank") {
        return hang_until_told().unwrap();
    }
    macro_rules! tests {
        ($($name:ident),*) => { vec![$(Trial::test(stringify!($name), || { $name(); Ok(()) })),*] };
    }
    let tests = tests![
        a_job_is_found_by_its_launcher_a_rank_or_its_id,
        a_stopped_rank_is_named_and_stays_a_member,
        a_long_wait_is_reported_once,
        each_transfer_is_an_nvtx_range,
        a_trace_folder_that_cannot_be_made_fails_init
    ];
    libtest_mimic::run(&Arguments::from_args(), tests).exit()
}

/// Rank 0 waits for a tag that rank 1 sends only once the file `go` appears. The others wait for rank 0.
fn hang_until_told() -> streamwire::Result<()> {
    let comm = streamwire::init()?;
    fs::write(format!("pid.{}", comm.rank()), format!("{}\n", std::process::id())).unwrap();
    match comm.rank() {
        0 => [3, 4].into_iter().try_for_each(|tag| comm.recv(&mut [0u8; 8], 1, tag).map(drop))?,
        1 => {
            comm.send(&[0u8; 8], 0, 4)?;
            eventually(|| Path::new("go").exists().then_some(()));
            comm.send(&[0u8; 8], 0, 3)?;
        }
        _ => {}
    }
    comm.barrier()?;
    comm.close()
}

fn start(scene: &Scene, variables: &str, ranks: usize) -> Running {
    scene.start(&format!("{variables} @ run -n {ranks} -- {} --rank", env::current_exe().unwrap().display()))
}

fn process_of(scene: &Scene, rank: usize) -> u32 {
    eventually(|| {
        fs::read_to_string(scene.path().join(format!("pid.{rank}"))).ok()?.strip_suffix('\n')?.parse().ok()
    })
}

/// Asks until the text has these words.
fn status_with(scene: &Scene, arguments: &str, words: &str) -> String {
    eventually(|| {
        Some(scene.start(&format!("@ status {arguments}")).ends(0, &[])).filter(|text| text.contains(words))
    })
}

fn a_job_is_found_by_its_launcher_a_rank_or_its_id() {
    let scene = Scene::new();
    let job = start(&scene, "", 3);
    let ranks = [0, 1, 2].map(|rank| process_of(&scene, rank));
    let text = status_with(&scene, &job.id().to_string(), NEAR_MISS);
    assert!(
        text.contains("holds          tag 4 from rank 1 (8 B)") && !text.contains("sent 1 (8 B)"),
        "{text}"
    );

    let report: Value = scene.start(&format!("@ status {} --json", ranks[2])).report();
    assert_eq!(
        [0, 1, 2].map(|rank| report["ranks"][rank]["process"].clone()),
        ranks.map(|process| json!(process))
    );
    assert_eq!(report["ranks"][0]["waits"][0]["tag"], 3);
    let id = report["job"].as_str().unwrap();
    status_with(
        &scene,
        &format!("{} --counters", id.to_uppercase()),
        "sent 1 (8 B), received 0 (0 B): inline",
    );
    scene.start("@ status nonsense").ends(1, &["\"nonsense\" names none of your jobs", id]);

    scene.go();
    job.ends(0, &[]);
    scene.start(&format!("@ status {id}")).ends(1, &["job"]);
}

fn a_stopped_rank_is_named_and_stays_a_member() {
    let scene = Scene::new();
    let job = start(&scene, "", 3);
    let (ranks, launcher) = ([0, 1, 2].map(|rank| process_of(&scene, rank)), job.id().to_string());
    status_with(&scene, &launcher, NEAR_MISS);
    kill(ranks[0], Signal::STOP);
    let stopped = format!("- rank 0 is stopped, by a signal or in a debugger (process {})", ranks[0]);
    status_with(&scene, &launcher, &stopped);
    ranks.iter().for_each(|&rank| kill(rank, Signal::STOP));
    thread::sleep(Duration::from_millis(100));
    scene.start(&format!("@ status {launcher}")).ends(1, &["do not answer"]);
    ranks.iter().for_each(|&rank| kill(rank, Signal::CONT));
    scene.go();
    job.ends(0, &[]);
}

fn a_long_wait_is_reported_once() {
    let scene = Scene::new();
    let job = start(&scene, "STREAMWIRE_REPORT_AFTER=1.5", 6);
    eventually(|| job.stderr().contains(NEAR_MISS).then_some(()));
    thread::sleep(Duration::from_secs(4));
    let text = job.stderr();
    assert_eq!(text.matches("has waited for over report_after (1.5s)").count(), 1, "{text}");
    assert!(
        text.contains("for rank 1, which is in no long wait itself") && text.contains("rank 5, process"),
        "{text}"
    );
    scene.go();
    job.ends(0, &[]);
}

fn each_transfer_is_an_nvtx_range() {
    const LIBRARY: &str = r#"
        #include <stdio.h>
        static _Atomic unsigned long long ranges;
        unsigned long long nvtxRangeStartA(const char *name) {
          unsigned long long range = ++ranges;
          return dprintf(2, "start %llu: %s\n", range, name), range;
        }
        void nvtxRangeEnd(unsigned long long range) { dprintf(2, "end %llu\n", range); }
    "#;
    let scene = Scene::new();
    fs::write(scene.path().join("nvtx.c"), LIBRARY).unwrap();
    let arguments = "-shared -fPIC nvtx.c -o libnvtx3interop.so.1".split(' ');
    assert!(Command::new("cc").args(arguments).current_dir(scene.path()).status().unwrap().success());
    scene.go();
    let mut job = start(&scene, &format!("STREAMWIRE_NVTX=on LD_LIBRARY_PATH={}", scene.path().display()), 2);
    eventually(|| job.has_ended().then_some(()));
    let text = job.stderr();
    assert_eq!(
        [text.matches("start ").count(), text.matches("end 1\n").count(), text.matches("\nend ").count()],
        [8, 2, 8]
    );
    job.ends(
        0,
        &["start 1: recv from rank 1 with tag 3", "start 1: send to rank 0 with tag 4", "barrier to rank 0"],
    );
}

fn a_trace_folder_that_cannot_be_made_fails_init() {
    let scene = Scene::new();
    scene.go();
    start(&scene, "STREAMWIRE_TRACE=go/traces", 2).ends(101, &["cannot write the trace to go/traces/"]);
}
