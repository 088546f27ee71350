//! `streamwire run`, with shell scripts as ranks.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, ptr, thread};

use tempfile::TempDir;

const MOCK_MPS: &str = r#"#!/bin/sh
if [ "$1" = -d ]; then
    echo start >>log
    { until grep -q quit log || [ ! -d "$CUDA_MPS_LOG_DIRECTORY" ]; do sleep 0.05; done; echo daemon exits >>log; } &
    echo $! >pid.daemon
    exit
fi
read -r line
echo "$line" >>log
case $line in
    get_server_list) echo 77;;
    get_client_list*) cat pid.0 pid.1;;
    terminate_client*) echo 0;;
esac
"#;

/// A working directory for the ranks, with a `tmp` of its own. Ranks write `pid.*` files in it.
struct Scene(TempDir);

impl Scene {
    fn new() -> Self {
        let scene = Self(tempfile::tempdir_in("/tmp").unwrap());
        fs::create_dir(scene.path().join("tmp")).unwrap();
        scene
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn streamwire(&self, options: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_streamwire"));
        command
            .arg("run")
            .args(options.split(' '))
            .current_dir(self.path())
            .env("TMPDIR", self.path().join("tmp"));
        command.env_remove("CUDA_DEVICE_MAX_CONNECTIONS");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// In `script`, `$R` is the rank, and `idle` records the rank's pid and waits for ever.
    fn run(&self, options: &str, script: &str) -> Command {
        let prelude = "R=$STREAMWIRE_RANK; idle() { echo $$ >pid.$R; while :; do sleep 0.1; done; }";
        let mut command = self.streamwire(options);
        command.args(["--", "sh", "-c", &format!("{prelude}; {script}")]);
        command
    }

    fn run_with_mps(&self, script: &str) -> Command {
        // A shell writes it, since a descriptor of ours could leak into a fork and make it busy.
        let install = r#"printf %s "$0" >nvidia-cuda-mps-control && chmod +x nvidia-cuda-mps-control"#;
        assert!(
            Command::new("sh")
                .args(["-c", install, MOCK_MPS])
                .current_dir(self.path())
                .status()
                .unwrap()
                .success()
        );
        let mut command = self.run("-n 2 --mps", script);
        command.env("PATH", format!("{}:{}", self.path().display(), env::var("PATH").unwrap()));
        command
    }

    /// Starts a job of two ranks, and waits until both idle.
    fn start(&self, command: &mut Command) -> Child {
        let child = command.spawn().unwrap();
        eventually(|| self.read("pid.0").ends_with('\n') && self.read("pid.1").ends_with('\n'));
        child
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path().join(name)).unwrap_or_default()
    }

    /// Field `index` of `/proc/PID/stat`, counted from the state, for the pid in file `name`.
    fn stat(&self, name: &str, index: usize) -> Option<String> {
        let stat =
            fs::read_to_string(format!("/proc/{}/stat", self.read(name).trim().parse::<u32>().ok()?)).ok()?;
        stat.rsplit_once(") ")?.1.split(' ').nth(index).map(String::from)
    }

    fn assert_nothing_left(&self) {
        assert_eq!(fs::read_dir(self.path().join("tmp")).unwrap().count(), 0);
        for name in
            fs::read_dir(self.path()).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap())
        {
            if name.starts_with("pid.") {
                eventually(|| self.stat(&name, 0).is_none_or(|state| state == "Z"));
            }
        }
    }
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never held");
        thread::sleep(Duration::from_millis(20));
    }
}

fn kill(pid: u32, signal: i32) {
    // SAFETY: kill touches no memory.
    assert_eq!(unsafe { libc::kill(pid as i32, signal) }, 0);
}

fn sorted_lines(bytes: &[u8]) -> Vec<&str> {
    let mut lines: Vec<_> = str::from_utf8(bytes).unwrap().lines().collect();
    lines.sort_unstable();
    lines
}

#[track_caller]
fn assert_fails(output: &Output, code: i32, message: &str) {
    assert_eq!(output.status.code(), Some(code), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains(message), "{output:?}");
}

#[test]
fn ranks_learn_their_place() {
    let scene = Scene::new();
    let script = "echo $R $STREAMWIRE_LOCAL_RANK $STREAMWIRE_SIZE $CUDA_DEVICE_MAX_CONNECTIONS \
        $(stat -c %a $STREAMWIRE_JOB_DIR)";
    let output = scene.run("-n 2", script).output().unwrap();
    assert!(output.status.success());
    assert_eq!(sorted_lines(&output.stdout), ["0 0 2 32 700", "1 1 2 32 700"]);
    let output = scene.run("-n 1", script).env("CUDA_DEVICE_MAX_CONNECTIONS", "1").output().unwrap();
    assert_eq!(output.stdout, b"0 0 1 1 700\n");
    scene.assert_nothing_left();
}

#[test]
fn ranks_share_the_queues_of_a_daemon_that_is_running_already() {
    let scene = Scene::new();
    std::fs::write(scene.path().join("control"), "").unwrap();
    let mut command = scene.run("-n 16", "echo $CUDA_DEVICE_MAX_CONNECTIONS");
    let output = command.env("CUDA_MPS_PIPE_DIRECTORY", scene.path()).output().unwrap();
    assert_eq!(sorted_lines(&output.stdout), ["4"; 16]);
}

#[test]
fn socket_paths_fit_under_a_long_tmpdir() {
    let scene = Scene::new();
    for length in [62, 63, 200] {
        let parent = scene.path().join("x".repeat(length - scene.path().as_os_str().len() - 1));
        fs::create_dir(&parent).unwrap();
        let output =
            scene.run("-n 1", "printf %s $STREAMWIRE_JOB_DIR").env("TMPDIR", &parent).output().unwrap();
        assert!(output.status.success() && output.stdout.len() + 1 + 24 < 108, "{output:?}");
    }
}

#[test]
fn bad_requests_are_explained() {
    let scene = Scene::new();
    for options in ["-n 0 true", "-n 1025 true"] {
        assert_fails(&scene.streamwire(options).output().unwrap(), 2, "1..=1024");
    }
    assert_fails(&scene.streamwire("-n 2 no-such-program").output().unwrap(), 127, "no-such-program");
    let output = scene.streamwire("-n 2 --mps /bin/true").env("PATH", scene.path()).output().unwrap();
    assert_fails(&output, 125, "nvidia-cuda-mps-control");
    let full = File::options().write(true).open("/dev/full").unwrap();
    assert_fails(&scene.run("-n 1", "echo x").stdout(full).output().unwrap(), 125, "cannot write to stdout");
    scene.assert_nothing_left();
}

#[test]
fn bytes_pass_unchanged_on_their_own_stream() {
    let output = Scene::new().run("-n 1", r"printf 'a\377\0\r\nb'; printf 'c\376' >&2").output().unwrap();
    assert_eq!((&output.stdout[..], &output.stderr[..]), (&b"a\xff\0\r\nb"[..], &b"c\xfe"[..]));
}

#[test]
fn lines_never_interleave() {
    let script = r"for i in 1 2 3; do
        printf $R; sleep 0.15; echo $R; head -c 2000000 /dev/zero | tr '\0' $R; echo; yes $R$R$R | head -n 9000
    done >&$((R % 2 + 1))";
    let scene = Scene::new();
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut child =
        scene.run("-n 4", script).stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    assert!(child.wait().unwrap().success());
    assert_eq!(text.lines().count(), 4 * 3 * 9002);
    for line in text.lines().map(str::as_bytes) {
        assert!([2, 3, 2_000_000].contains(&line.len()) && line.iter().all(|&byte| byte == line[0]));
    }
}

#[test]
fn an_unfinished_line_does_not_block_other_ranks_for_ever() {
    let script = "if [ $R = 0 ]; then printf x; sleep 0.3; touch go; until [ -e done ]; do sleep 0.1; done
        else until [ -e go ]; do sleep 0.1; done; yes | head -c 1000000; touch done; fi";
    assert_eq!(Scene::new().run("-n 2", script).output().unwrap().stdout.len(), 1_000_001);
}

#[test]
fn a_closed_stdout_ends_the_job() {
    let scene = Scene::new();
    let mut child = scene.run("-n 2", "echo $$ >pid.$R; exec yes").spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 2]).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(141));
    scene.assert_nothing_left();
}

#[test]
fn a_stdout_that_nobody_reads_does_not_hold_up_a_signal() {
    let scene = Scene::new();
    let mut child = scene.start(&mut scene.run("-n 2", "yes | head -c 100000; yes & idle"));
    kill(child.id(), libc::SIGTERM);
    assert_eq!(child.wait().unwrap().code(), Some(143));
    scene.assert_nothing_left();
}

#[test]
fn rank_0_prompts_on_a_terminal_and_ctrl_c_ends_the_job() {
    let (mut master, mut slave) = (0, 0);
    // SAFETY: openpty fills in two new descriptors, and takes null for the rest.
    let (mut master, slave) = unsafe {
        assert_eq!(libc::openpty(&mut master, &mut slave, ptr::null_mut(), ptr::null(), ptr::null()), 0);
        (File::from_raw_fd(master), File::from_raw_fd(slave))
    };
    let scene = Scene::new();
    let mut command =
        scene.run("-n 2", "[ $R = 1 ] || printf 'name? '; read name; echo $name >name.$R; idle");
    command.stdin(slave.try_clone().unwrap()).stdout(slave);
    // SAFETY: The closure only makes system calls.
    unsafe {
        command.pre_exec(|| match (libc::setsid(), libc::ioctl(0, libc::TIOCSCTTY, 0)) {
            (1.., 0) => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        })
    };
    let mut child = command.spawn().unwrap();
    let mut prompt = [0; 6];
    master.read_exact(&mut prompt).unwrap();
    assert_eq!(&prompt, b"name? ");
    master.write_all(b"ada\n").unwrap();
    eventually(|| scene.read("name.0") == "ada\n" && scene.read("name.1") == "\n");
    master.write_all(b"\x03").unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(130));
}

#[test]
fn signals_are_forwarded_once_each() {
    let scene = Scene::new();
    let script = r#"for s in INT TERM HUP QUIT USR1 USR2; do trap "echo $s >>got.$R" $s; done
        ulimit -c 0; echo $$ >pid.$R; until [ -e end ]; do sleep 0.1; done"#;
    let mut command = scene.run("-n 2", script);
    // SAFETY: signal is async-signal-safe. It undoes a `nohup` around the tests.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGHUP, libc::SIG_DFL);
            Ok(())
        })
    };
    let mut child = scene.start(&mut command);
    let signals = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2];
    for (sent, signal) in signals.into_iter().enumerate() {
        kill(child.id(), signal);
        eventually(|| ["got.0", "got.1"].iter().all(|name| scene.read(name).lines().count() > sent));
    }
    fs::write(scene.path().join("end"), "").unwrap();
    assert!(child.wait().unwrap().success());
    assert_eq!([scene.read("got.0"), scene.read("got.1")], ["INT\nTERM\nHUP\nQUIT\nUSR1\nUSR2\n"; 2]);
}

#[test]
fn suspending_the_launcher_suspends_the_ranks() {
    let scene = Scene::new();
    let mut child = scene.start(&mut scene.run("-n 2", "echo $$ >pid.$R; exec sleep 600"));
    fs::write(scene.path().join("launcher"), child.id().to_string()).unwrap();
    for (signal, state) in [(libc::SIGTSTP, "T"), (libc::SIGCONT, "S")] {
        kill(child.id(), signal);
        eventually(|| {
            ["launcher", "pid.0", "pid.1"].iter().all(|name| scene.stat(name, 0).unwrap() == state)
        });
    }
    kill(child.id(), libc::SIGTERM);
    assert_eq!(child.wait().unwrap().code(), Some(143));
}

#[test]
fn the_first_failure_stops_even_ranks_that_ignore_sigterm() {
    let scene = Scene::new();
    let script = "[ $R = 1 ] || { trap 'echo term >got' TERM; idle; }; until [ -e pid.0 ]; do sleep 0.1; done; kill -9 $$";
    assert_fails(
        &scene.run("-n 2", script).output().unwrap(),
        137,
        "rank 1 failed first: it was killed by SIGKILL",
    );
    assert_eq!(scene.read("got"), "term\n");
    scene.assert_nothing_left();
}

#[test]
fn keep_going_spares_the_survivors() {
    let output = Scene::new()
        .run("-n 2 --keep-going", "[ $R = 0 ] || exit 3; sleep 2; echo on; exit 4")
        .output()
        .unwrap();
    assert_fails(&output, 3, "rank 1 failed first: it exited with status 3");
    assert_eq!(output.stdout, b"on\n");
}

#[test]
fn daemons_that_ranks_start_end_with_the_job() {
    let scene = Scene::new();
    let output = scene.run("-n 2", "env -i setsid sleep 600 & echo $! >pid.$R").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    scene.assert_nothing_left();
}

#[test]
fn nothing_outlives_a_killed_launcher() {
    let scene = Scene::new();
    let child =
        scene.start(&mut scene.run("-n 2", "trap '' TERM; env -i setsid sleep 600 & echo $! >pid.d$R; idle"));
    kill(child.id(), libc::SIGKILL);
    child.wait_with_output().unwrap();
    scene.assert_nothing_left();
}

#[test]
fn nothing_outlives_a_killed_keeper() {
    let scene = Scene::new();
    let child = scene.start(&mut scene.run("-n 2", "setsid sleep 600 & echo $! >pid.d$R; idle"));
    kill(scene.stat("pid.0", 1).unwrap().parse().unwrap(), libc::SIGKILL);
    assert_fails(&child.wait_with_output().unwrap(), 125, "keeper process died");
    scene.assert_nothing_left();
}

#[test]
fn an_idle_job_costs_no_cpu() {
    let scene = Scene::new();
    let mut child = scene.start(&mut scene.run("-n 2", "echo $PPID >keeper; printf x; exec 2>&-; idle"));
    thread::sleep(Duration::from_secs(1));
    let ticks: u64 =
        [11, 12].iter().map(|&field| scene.stat("keeper", field).unwrap().parse::<u64>().unwrap()).sum();
    kill(child.id(), libc::SIGTERM);
    child.wait().unwrap();
    assert!(ticks < 20, "{ticks} ticks");
}

#[test]
fn mps_runs_privately_for_the_length_of_the_job() {
    let scene = Scene::new();
    let script =
        r#"[ "$CUDA_MPS_PIPE_DIRECTORY" = "$STREAMWIRE_JOB_DIR/mps" ] && echo $CUDA_DEVICE_MAX_CONNECTIONS"#;
    assert_eq!(scene.run_with_mps(script).output().unwrap().stdout, b"8\n8\n");
    assert_eq!(scene.read("log"), "start\nquit\ndaemon exits\n");
    scene.assert_nothing_left();
}

#[test]
fn mps_terminates_its_clients_before_a_signal_reaches_them() {
    for (signal, passed_on) in [(libc::SIGINT, "INT"), (libc::SIGKILL, "TERM")] {
        let scene = Scene::new();
        let script = format!("trap 'echo signalled >>log; exit 1' {passed_on}; idle");
        let child = scene.start(&mut scene.run_with_mps(&script));
        kill(child.id(), signal);
        let status = child.wait_with_output().unwrap().status;
        assert_eq!(status.code(), (signal == libc::SIGINT).then_some(130));
        let (first, second) = (scene.read("pid.0"), scene.read("pid.1"));
        let expected = format!(
            "start\nget_server_list\nget_client_list 77\nterminate_client 77 {first}terminate_client 77 {second}\
             signalled\nsignalled\nquit\ndaemon exits\n"
        );
        assert_eq!(scene.read("log"), expected);
        scene.assert_nothing_left();
    }
}

#[test]
fn under_mps_a_user_signal_stops_the_job_only_if_it_would_kill_a_rank() {
    let scene = Scene::new();
    let mut child = scene.start(&mut scene.run_with_mps("trap 'echo caught >>log' USR1; idle"));
    kill(child.id(), libc::SIGUSR1);
    eventually(|| scene.read("log") == "start\ncaught\ncaught\n");
    kill(child.id(), libc::SIGUSR2);
    assert_eq!(child.wait().unwrap().code(), Some(128 + libc::SIGUSR2));
    assert!(scene.read("log").contains("terminate_client"));
}
