//! `streamwire bench`, `streamwire info` and the examples, on host memory.

use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};

const PROGRAM: &str = env!("CARGO_BIN_EXE_streamwire");

/// Runs a command line that may begin with variables, and in which `@` is the program. GPUs are hidden from it, so
/// the tests mean the same on every machine.
fn streamwire(line: &str) -> Output {
    let mut command = Command::new(PROGRAM);
    let is_setting = |name: &str| name.starts_with("STREAMWIRE_") && name != "STREAMWIRE_UCX_LIBRARY";
    for (name, _) in std::env::vars_os().filter(|(name, _)| is_setting(&name.to_string_lossy())) {
        command.env_remove(name);
    }
    command.env("CUDA_VISIBLE_DEVICES", "");
    for word in line.split_whitespace() {
        match word.split_once('=') {
            Some((name, value)) => command.env(name, value),
            None => command.arg(if word == "@" { PROGRAM } else { word }),
        };
    }
    command.output().unwrap()
}

fn text(line: &str) -> String {
    let output = streamwire(line);
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn document(line: &str) -> Value {
    serde_json::from_str(&text(&format!("{line} --json"))).unwrap()
}

fn column(rows: &Value, key: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

fn all_positive(rows: &Value, key: &str) -> bool {
    rows.as_array().unwrap().iter().all(|row| row[key].as_f64().unwrap() > 0.0)
}

fn finding<'a>(info: &'a Value, name: &str) -> &'a Value {
    info["findings"].as_array().unwrap().iter().find(|finding| finding["name"] == name).unwrap()
}

#[test]
fn latency_reports_its_conditions_and_each_size() {
    let report = document("bench latency --sizes 0,16,100001 --rounds 10 --engine no-sm");
    assert_eq!(report["benchmark"], "latency");
    assert_eq!((&report["ranks"], &report["memory"]), (&json!(2), &json!("host")));
    assert_eq!((&report["link"], &report["allocator"]), (&json!("shared memory"), &json!("plain")));
    assert_eq!(report["settings"]["engine"], "no-sm");
    assert_eq!(report["settings"]["timeout"], "60 s");
    assert_eq!(column(&report["results"], "bytes"), json!([0, 16, 100001]));
    assert_eq!(report["results"][1]["path"], "inline");
    assert!(
        all_positive(&report["results"], "hop_us") && all_positive(&report["results"], "host_us_per_round")
    );
}

#[test]
fn latency_has_fewer_rounds_above_one_mebibyte() {
    assert_eq!(column(&document("bench latency --sizes 16,1025K")["results"], "rounds"), json!([2000, 4]));
}

#[test]
fn the_users_settings_decide_the_path_and_the_timeout() {
    let line = "STREAMWIRE_SINGLE_COPY=off STREAMWIRE_TIMEOUT=none bench latency --memory host --sizes 1M --rounds 2";
    let plain = document(line);
    assert_eq!(
        (&plain["settings"]["timeout"], &plain["settings"]["device"]),
        (&json!("none"), &json!("none"))
    );
    assert_eq!(plain["results"][0]["path"], "staged");
    assert!(plain["results"][0]["reason"].as_str().unwrap().contains("single_copy"));
    assert_eq!(document(&format!("{line} --allocator alloc"))["results"][0]["path"], "direct");
}

#[test]
fn every_pair_benchmark_runs_in_every_arrangement() {
    for benchmark in ["latency", "bandwidth", "rate"] {
        for (how, ranks, link) in [
            ("-n 4", 4, "shared memory"),
            ("--allocator alloc", 2, "shared memory"),
            ("--threads -n 4", 4, "same process"),
            ("STREAMWIRE_LINK=ucx", 2, "UCX"),
        ] {
            let report = document(&format!("bench {benchmark} {how} --sizes 1,33K --rounds 2"));
            assert_eq!(
                (&report["ranks"], &report["link"]),
                (&json!(ranks), &json!(link)),
                "{benchmark} {how}"
            );
            assert_eq!(column(&report["results"], "bytes"), json!([1, 33 << 10]));
        }
    }
}

#[test]
fn latency_runs_with_every_kind_of_call() {
    for calls in ["plain", "exchange", "persistent"] {
        for how in ["--rounds 1", "--rounds 3 --allocator alloc", "--rounds 2 --threads -n 4"] {
            let report = document(&format!("bench latency --calls {calls} --sizes 0,16,1M {how}"));
            assert_eq!((&report["calls"], &report["graph"]), (&json!(calls), &json!(false)));
            assert!(all_positive(&report["results"], "hop_us"), "{calls} {how}");
            if how != "--rounds 1" {
                assert_eq!(report["results"][2]["path"], "direct", "{calls} {how}");
            }
        }
    }
}

#[test]
fn staggered_partitions_keep_their_schedule_in_every_arrangement() {
    for (how, path) in [
        ("STREAMWIRE_SINGLE_COPY=off", "staged"),
        ("--allocator alloc -n 4", "direct"),
        ("--threads", "direct"),
        ("STREAMWIRE_LINK=ucx", "staged"),
    ] {
        let report = document(&format!(
            "bench partitioned --partitions 5 --size 100001 --stagger 300 --rounds 2 {how}"
        ));
        assert_eq!((&report["partitions"], &report["bytes"]), (&json!(5), &json!(100001)));
        assert_eq!((&report["stagger_us"], &report["path"]), (&json!(300), &json!(path)), "{how}");
        let [tail, round] = ["tail_us", "round_us"].map(|key| report[key].as_f64().unwrap());
        assert!(tail > 0.0 && round > 1499.0 + tail, "{how}: {report}");
    }
    assert_eq!(document("bench partitioned --size 0 --stagger 0")["partitions"], 64);
}

#[test]
fn allreduce_runs_on_any_number_of_ranks() {
    for ranks in [1, 2, 3, 9] {
        let report = document(&format!("bench allreduce -n {ranks} --sizes 0,8,80000 --rounds 3"));
        assert_eq!((&report["ranks"], &report["graph"]), (&json!(ranks), &json!(false)));
        assert_eq!(column(&report["results"], "bytes"), json!([0, 8, 80000]));
        assert!(all_positive(&report["results"], "us_per_sum"));
    }
}

#[test]
fn windows_report_both_rates() {
    for benchmark in ["bandwidth", "rate"] {
        let results = &document(&format!("bench {benchmark} --sizes 1000 --window 5 --rounds 3"))["results"];
        assert_eq!((&results[0]["window"], &results[0]["rounds"]), (&json!(5), &json!(3)));
        let [bytes, messages] = ["gb_per_s", "messages_per_s"].map(|key| results[0][key].as_f64().unwrap());
        assert!((bytes * 1e9 / messages - 1000.0).abs() < 1e-6);
    }
}

#[test]
fn several_threads_of_a_rank_each_move_a_window() {
    for how in ["", "--threads", "STREAMWIRE_LINK=ucx"] {
        let report =
            document(&format!("bench rate --callers 8 --sizes 16,5000,40K --window 70 --rounds 2 {how}"));
        assert_eq!(report["callers"], 8);
        assert!(all_positive(&report["results"], "messages_per_s"), "{how}");
    }
}

#[test]
fn matching_has_each_kind_of_wait_at_each_depth() {
    let results = &document("bench matching --depths 3,500 --rounds 2")["results"];
    assert_eq!(column(results, "depth"), json!([3, 500].repeat(4)));
    assert_eq!(column(results, "any_source"), json!([false, false, true, true].repeat(2)));
    assert_eq!(column(results, "waiting"), json!([["receives"; 4], ["messages"; 4]].concat()));
    assert!(all_positive(results, "us_per_message"));
}

#[test]
fn tune_fits_the_thresholds_that_matter_on_the_path() {
    for (how, settings) in [
        ("", json!(["inline_limit", "direct_from_host", "direct_from_alloc"])),
        ("--threads", json!(["inline_limit", "direct_from_alloc"])),
        ("STREAMWIRE_SINGLE_COPY=off", json!(["inline_limit", "direct_from_alloc"])),
        ("STREAMWIRE_LINK=ucx", json!(["zero_copy_from"])),
        ("STREAMWIRE_PROGRESS=strict STREAMWIRE_EAGER_LIMIT=0", json!([])),
    ] {
        let report = document(&format!("bench tune --largest 64K --rounds 3 {how}"));
        assert_eq!(column(&report["results"], "setting"), settings, "{how}");
    }
}

#[test]
fn what_tune_prints_sets_the_thresholds() {
    let printed = text("bench tune --largest 64K --rounds 3");
    let variables: Vec<_> = printed.lines().filter_map(|line| line.strip_prefix("export ")).collect();
    assert_eq!(variables.len(), 3, "{printed}");
    let report = document(&format!("{} bench latency --sizes 16 --rounds 1", variables.join(" ")));
    for (name, value) in variables.iter().filter_map(|variable| variable.split_once('=')) {
        let setting = &report["settings"][name.trim_start_matches("STREAMWIRE_").to_lowercase()];
        assert_eq!(setting.as_str().unwrap().replace(' ', ""), value);
    }
}

#[test]
fn jacobi_gives_the_same_bits_however_it_is_run() {
    let run = |how: &str| document(&format!("bench jacobi --size 13x11x14 --iterations 15 {how}"));
    let alone = run("-n 1");
    assert_eq!((&alone["exact"], &alone["halos"]), (&json!(true), &json!([])));
    for (how, grid) in [
        ("-n 2", [1, 1, 2]),
        ("-n 3", [1, 1, 3]),
        ("-n 4", [2, 1, 2]),
        ("-n 8", [2, 2, 2]),
        ("-n 4 --host-sync", [2, 1, 2]),
        ("-n 1 --calls exchange", [1, 1, 1]),
        ("-n 4 --calls exchange", [2, 1, 2]),
        ("-n 8 --calls exchange STREAMWIRE_LINK=ucx", [2, 2, 2]),
        ("-n 8 --threads", [2, 2, 2]),
        ("-n 4 STREAMWIRE_LINK=ucx", [2, 1, 2]),
        ("-n 4 STREAMWIRE_PROGRESS=strict", [2, 1, 2]),
        ("-n 8 STREAMWIRE_EAGER_LIMIT=0", [2, 2, 2]),
    ] {
        let report = run(how);
        assert_eq!((&report["grid"], &report["checksum"]), (&json!(grid), &alone["checksum"]), "{how}");
        assert_eq!(
            report["calls"],
            if how.contains("--calls") || how.contains("--host-sync") { "exchange" } else { "persistent" }
        );
        assert_eq!(report["host_sync"], how.contains("--host-sync"));
        assert_eq!(
            report["halos"].as_array().unwrap().len(),
            grid.iter().filter(|&&ranks| ranks > 1).count()
        );
    }
    assert_ne!(document("bench jacobi --size 13x11x14 --iterations 16")["checksum"], alone["checksum"]);
}

#[test]
fn halo_compares_the_last_rank_with_itself_alone() {
    for (how, grid, from) in [
        ("--size 100K", json!([2, 2, 2]), json!([4, 4, 2, 2, 1, 1])),
        ("--size 0 -n 3 --threads", json!([3, 1, 1]), json!([2, 1])),
        ("--size 1K -n 6 --axes 2", json!([3, 2]), json!([4, 2, 1, 1])),
        ("--size 100K -n 2 --axes 1 STREAMWIRE_LINK=ucx", json!([2]), json!([1, 1])),
    ] {
        let report = document(&format!("bench halo --skew 4 --rounds 2 {how}"));
        assert_eq!((&report["grid"], column(&report["halos"], "from")), (&grid, from), "{how}");
        let [tail, alone, ratio] = ["tail_us", "alone_us", "ratio"].map(|key| report[key].as_f64().unwrap());
        assert!(
            report["skew_ms"] == 4 && alone > 0.0 && (ratio * alone / tail - 1.0).abs() < 1e-9,
            "{report}"
        );
    }
}

#[test]
fn faces_compares_each_orientation_with_packing() {
    for how in
        ["--size 1", "--size 70", "--size 70 --calls exchange --threads", "--size 9 STREAMWIRE_LINK=ucx"]
    {
        let report = document(&format!("bench faces --rounds 2 {how}"));
        assert_eq!(column(&report["results"], "axis"), json!([0, 1, 2]), "{how}");
        assert_eq!(report["calls"], if how.contains("exchange") { "exchange" } else { "persistent" });
        assert!(["layout_us", "packed_us", "ratio"].iter().all(|key| all_positive(&report["results"], key)));
    }
}

#[test]
fn inside_a_job_a_benchmark_is_one_of_its_ranks() {
    assert_eq!(document("run -n 3 -- @ bench jacobi --size 6 --iterations 2")["ranks"], 3);
}

#[test]
fn people_get_tables() {
    for (line, expected) in [
        ("bench latency --sizes 16 --rounds 2", "µs/hop"),
        ("bench bandwidth --sizes 64K --rounds 2", "64 KiB"),
        ("bench rate --rounds 2", "messages/s"),
        ("bench jacobi --size 8 --iterations 2", "every bit matches"),
        ("bench partitioned --size 1K --rounds 1", "µs after the last"),
        ("bench allreduce --rounds 2", "µs/sum"),
        ("bench halo -n 2 --size 1K --skew 0 --rounds 1", "its own transfers alone"),
        ("bench faces --size 4 --rounds 1", "µs by layout"),
        ("STREAMWIRE_SINGLE_COPY=off info", "] single_copy is off"),
    ] {
        let text = text(line);
        assert!(text.contains(expected), "{line}: {text}");
    }
}

#[test]
fn bad_input_is_refused_once_and_by_name() {
    for (line, cause) in [
        ("bench jacobi -n 0", "1..=1024"),
        ("bench latency -n 1", "even number of ranks, not 1"),
        ("bench rate -n 3", "even number of ranks, not 3"),
        ("bench jacobi -n 9 --size 2", "no grid of 9 ranks"),
        ("bench jacobi --size 0", "one side or three"),
        ("bench jacobi --size 4x4", "one side or three"),
        ("bench jacobi --size 99999999999999999999", "one side or three"),
        ("bench jacobi --size 65536", "GiB of host memory"),
        ("bench jacobi --iterations 0", "invalid value '0'"),
        ("bench latency --sizes 1000T", "GiB of host memory"),
        ("bench bandwidth --sizes 8000T --window 1024", "GiB of host memory"),
        ("bench latency --sizes 16,big", "a size such as"),
        ("bench rate --window 0", "1..=16384"),
        ("bench rate --callers 65", "1..=64"),
        ("bench matching --depths 30001", "1..=30000"),
        ("bench matching --memory cuda", "matching runs on the host"),
        ("bench tune -n 4", "between 2 ranks, not 4"),
        ("bench tune --largest 100", "at least 1 KiB"),
        ("bench tune --largest 1000T", "GiB of host memory"),
        ("bench latency --engine warp", "one of auto, kernels, no-sm"),
        ("bench latency --memory cuda", "--memory cuda needs a GPU"),
        ("bench jacobi --memory cuda --threads", "--memory cuda needs a GPU"),
        ("STREAMWIRE_DEVICE=none bench rate --memory cuda", "STREAMWIRE_DEVICE is none"),
        ("bench latency --graph", "--graph needs a GPU"),
        ("bench jacobi --graph --memory host", "--graph needs a GPU"),
        ("bench allreduce --graph --threads", "--graph needs a GPU"),
        ("bench host-task", "this benchmark needs a GPU"),
        ("bench host-task -n 2", "one rank, not 2"),
        ("bench latency --replays 3", "required arguments"),
        ("bench latency --graph --rounds 10001", "at most 10000 rounds"),
        ("bench jacobi --graph --per-graph 7", "an even number"),
        ("bench jacobi --graph --host-sync", "cannot be used with"),
        ("bench halo -n 1", "at least 2 ranks"),
        ("bench halo --size 1000T", "GiB of host memory"),
        ("bench halo --skew 10001", "invalid value '10001'"),
        ("bench faces -n 4", "two ranks, not 4"),
        ("bench faces --size 65536", "GiB of host memory"),
        ("bench faces --size 4 --graph", "--graph needs a GPU"),
        ("bench partitioned -n 3", "even number of ranks, not 3"),
        ("bench partitioned --partitions 0", "invalid value '0'"),
        ("bench partitioned --size 1000T", "GiB of host memory"),
        ("bench allreduce --sizes 12", "a multiple of 8 bytes"),
        ("bench allreduce --sizes 1000T", "GiB of host memory"),
        ("bench latency --allocator pool", "pool is GPU memory"),
        ("bench latency --threads --mps", "cannot be used with"),
        ("STREAMWIRE_EAGER_LIMIT=lots bench latency", "STREAMWIRE_EAGER_LIMIT must be"),
        ("STREAMWIRE_ENGINE=warp info --json", "STREAMWIRE_ENGINE must be"),
        ("run -n 3 -- @ bench latency", "even number of ranks, not 3"),
        ("run -n 1 -- @ bench jacobi -n 2", "-n is 2, but"),
        ("run -n 1 -- @ bench jacobi --threads", "do not apply inside a job"),
    ] {
        let output = streamwire(line);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            matches!(output.status.code(), Some(1 | 2)) && output.stdout.is_empty(),
            "{line}: {output:?}"
        );
        assert_eq!(stderr.matches(cause).count(), 1, "{line}: {stderr}");
    }
}

#[test]
fn info_reports_findings_settings_and_paths() {
    let info = document("STREAMWIRE_SINGLE_COPY=off info");
    assert_eq!(info["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(info["protocol_version"], streamwire::PROTOCOL_VERSION);
    assert_eq!(
        column(&info["findings"], "name"),
        json!(["driver", "gpu", "mps-control", "ucx", "ucx-rdma", "ucx-cuda", "ucx-gdrcopy", "single-copy"])
    );
    assert_eq!((&finding(&info, "gpu")["found"], &info["gpus"]), (&json!(false), &json!([])));
    assert_eq!(finding(&info, "single-copy")["detail"], "STREAMWIRE_SINGLE_COPY is off");
    assert_eq!(info["settings"]["single_copy"], "off");

    let routes = info["transfers"]["routes"].as_array().unwrap();
    let path = |kind: &str, bytes: usize| {
        let route = routes
            .iter()
            .find(|route| route["from"] == kind && route["to"] == kind && route["bytes"] == bytes);
        route.unwrap()["send_first"]["path"].clone()
    };
    assert_eq!(
        [path("host", 16), path("host", 16 << 20), path("alloc host", 16 << 20)],
        ["inline", "staged", "direct"]
    );
    assert_eq!(document("STREAMWIRE_LINK=ucx info")["transfers"]["link"], "UCX");
}

#[test]
fn info_still_answers_where_no_job_can_start() {
    let info = document("PATH=/nonexistent info --mps");
    assert_eq!((&finding(&info, "mps-control")["found"], &info["transfers"]), (&json!(false), &Value::Null));
    assert!(finding(&info, "job")["detail"].as_str().unwrap().contains("nvidia-cuda-mps-control"));
}

/// The lines that three ranks of an example print, sorted.
fn example(name: &str) -> Vec<String> {
    let example = Path::new(PROGRAM).with_file_name("examples").join(name);
    // `cargo test` builds the examples, unless it is told to run only some targets.
    if !example.exists() {
        let profile = example.ancestors().nth(2).and_then(Path::file_name).filter(|&name| name != "debug");
        let mut build = Command::new(env!("CARGO"));
        build.args(["build", "--example", name, "--profile"]).arg(profile.unwrap_or("dev".as_ref()));
        assert!(build.status().unwrap().success());
    }
    let mut launcher = Command::new(PROGRAM);
    let output = launcher
        .args(["run", "-n", "3", "--"])
        .arg(example)
        .env("STREAMWIRE_DEVICE", "none")
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let mut lines: Vec<_> = str::from_utf8(&output.stdout).unwrap().lines().map(String::from).collect();
    lines.sort();
    lines
}

#[test]
fn the_ring_example_gathers_at_every_rank() {
    let line = |rank| format!("rank {rank} of 3 gathered 30000 values on a CPU stream");
    assert_eq!(example("ring"), [0, 1, 2].map(line));
}

#[test]
fn the_staggered_example_fills_every_halo() {
    let line = |rank| format!("rank {rank} of 3 has both halos after 3 rounds in Host memory");
    assert_eq!(example("staggered"), [0, 1, 2].map(line));
}

#[test]
fn info_lists_the_transports_of_ucx_or_says_how_to_get_it() {
    let found = document("info");
    assert!(finding(&found, "ucx")["detail"].as_str().unwrap().contains("tcp/lo"), "{found}");
    ["ucx-rdma", "ucx-cuda", "ucx-gdrcopy"]
        .iter()
        .for_each(|name| assert!(finding(&found, name)["found"].is_boolean()));
    let missing = document("STREAMWIRE_UCX_LIBRARY=/nowhere/libucp.so info");
    assert_eq!(finding(&missing, "ucx")["found"], false);
    assert_eq!(missing["transfers"]["link"], "shared memory");
}

#[test]
fn a_network_that_cannot_start_says_why() {
    for (setting, cause) in [
        ("UCX_LIBRARY=/nowhere/libucp.so", "/nowhere/libucp.so: cannot open shared object file"),
        ("UCX_LIBRARY=/nowhere/libucp.so", "pip install streamwire[ucx]"),
        ("UCX_LIBRARY=libm.so.6", "undefined symbol"),
        ("INTERFACE=lo,eth99", "interface names \"eth99\", but UCX finds only these on this host"),
        ("INTERFACE=lo UCX_TLS=self,posix", "UCX finds only these"),
        ("HOST=elm UCX_TLS=self,posix", "leave UCX no network"),
        ("PROGRESS_CPUS=1023", "progress_cpus names CPU 1023"),
    ] {
        let output = streamwire(&format!(
            "STREAMWIRE_LINK=ucx STREAMWIRE_{setting} bench latency --sizes 1 --rounds 1"
        ));
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(cause), "{setting}: {said}");
    }
}

#[test]
fn latency_measures_puts() {
    let report = document("bench latency --calls put --sizes 0,100001 --rounds 5 --allocator alloc");
    assert_eq!(
        (&report["calls"], column(&report["results"], "path")),
        (&json!("put"), json!(["direct", "direct"]))
    );
    assert!(all_positive(&report["results"], "hop_us"));
}

#[test]
fn scatter_compares_a_put_with_a_copy() {
    let report = document("bench scatter --blocks 3000 --block-size 100");
    let [put, copy, ratio] = ["put_ms", "copy_ms", "ratio"].map(|key| report[key].as_f64().unwrap());
    assert!(copy > 0.0 && (ratio * copy / put - 1.0).abs() < 1e-9);
    assert_eq!((&report["blocks"], &report["block_size"]), (&json!(3000), &json!(100)));
    assert!(!streamwire("bench scatter --block-size 0").status.success());
}
