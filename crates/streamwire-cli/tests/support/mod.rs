//! Starts processes of the program, and looks at what they do.

#![allow(dead_code, reason = "each test program uses a part")]

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_streamwire");
pub const JACOBI: &str = "bench jacobi --size 24x22x26 --iterations 15 --json";
/// Far longer than any test.
pub const ENDLESS: &str = "bench latency --sizes 16 --rounds 100000000";

/// The home, the `TMPDIR` and the working directory of a test's processes.
pub struct Scene(TempDir);

impl Scene {
    pub fn new() -> Self {
        Self(tempfile::tempdir_in("/tmp").unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// A command line that may begin with variables, and in which `@` is the program. It sees no GPU, and nothing of
    /// a launcher that the tests themselves run under.
    pub fn command(&self, line: &str) -> Command {
        let mut words =
            line.split_whitespace().map(|word| if word == "@" { PROGRAM } else { word }).peekable();
        let variables: Vec<_> =
            std::iter::from_fn(|| words.next_if(|word| word.contains('='))?.split_once('=')).collect();
        let mut command = Command::new(words.next().unwrap());
        let kept = ["PATH", "LD_LIBRARY_PATH", "STREAMWIRE_UCX_LIBRARY"];
        command
            .args(words)
            .env_clear()
            .envs(env::vars_os().filter(|(name, _)| kept.iter().any(|kept| name == kept)));
        command.env("HOME", self.path()).env("TMPDIR", self.path()).env("CUDA_VISIBLE_DEVICES", "");
        command.envs(variables).current_dir(self.path()).stdin(Stdio::null());
        command
    }

    pub fn start(&self, line: &str) -> Running {
        Running::start(&mut self.command(line))
    }

    /// `line` with a shell script as its program. There `$R` is the rank, and `idle` waits for the file `go`, after it
    /// has written the keeper's pid to `keeper.$R`.
    pub fn start_script(&self, line: &str, script: &str) -> Running {
        let prelude =
            "R=$STREAMWIRE_RANK; idle() { echo $PPID >keeper.$R; until [ -e go ]; do sleep 0.05; done; }";
        Running::start(self.command(line).args(["--", "sh", "-c", &format!("{prelude}; {script}"), PROGRAM]))
    }

    /// Waits until the rank idles.
    pub fn keeper_of(&self, rank: usize) -> u32 {
        let path = self.path().join(format!("keeper.{rank}"));
        eventually(|| fs::read_to_string(&path).ok()?.strip_suffix('\n')?.parse().ok())
    }

    pub fn go(&self) {
        File::create(self.path().join("go")).unwrap();
    }

    /// What the library has made in `TMPDIR`.
    pub fn folders(&self) -> Vec<PathBuf> {
        let is_ours =
            |path: &PathBuf| path.file_name().unwrap().as_encoded_bytes().starts_with(b"streamwire");
        entries(self.path().display().to_string()).filter(is_ours).collect()
    }

    #[track_caller]
    pub fn assert_no_folder(&self) {
        assert_eq!(self.folders(), Vec::<PathBuf>::new());
    }

    /// The checksum of [`JACOBI`] on one rank.
    pub fn checksum(&self) -> Value {
        self.start(&format!("@ {JACOBI} -n 1")).report()["checksum"].clone()
    }
}

/// A process that is killed if the test ends first.
pub struct Running {
    child: Child,
    output: [NamedTempFile; 2],
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let output = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let [stdout, stderr] = output.each_ref().map(|file| file.as_file().try_clone().unwrap());
        Self { child: command.stdout(stdout).stderr(stderr).spawn().unwrap(), output }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.output[1]).unwrap()
    }

    /// Waits for it to end with `code`, having said all of `words` on stderr. Gives its stdout.
    #[track_caller]
    pub fn ends(mut self, code: i32, words: &[&str]) -> String {
        let status = eventually(|| self.child.try_wait().unwrap());
        let stderr = self.stderr();
        assert_eq!(status.code(), Some(code), "{stderr}");
        assert!(words.iter().all(|word| stderr.contains(word)), "not all of {words:?} are in: {stderr}");
        fs::read_to_string(&self.output[0]).unwrap()
    }

    #[track_caller]
    pub fn report(self) -> Value {
        serde_json::from_str(&self.ends(0, &[])).unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// A loopback port that only a listener with `SO_REUSEADDR`, such as ours, can take.
pub struct Port {
    pub address: SocketAddr,
    _holder: OwnedFd,
}

impl Port {
    pub fn reserve() -> Self {
        let holder =
            net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
        net::sockopt::set_socket_reuseaddr(&holder, true).unwrap();
        net::bind(&holder, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
        Self { address: net::getsockname(&holder).unwrap().try_into().unwrap(), _holder: holder }
    }
}

#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "the condition never held");
        thread::sleep(Duration::from_millis(20));
    }
}

pub fn kill(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// Whether it has ended, though perhaps nobody has reaped it.
pub fn is_gone(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).ok().is_none_or(|stat| stat.contains(") Z "))
}

fn entries(folder: String) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// A process and its descendants.
pub fn family(pid: u32) -> Vec<u32> {
    let is_child = |path: &PathBuf| {
        fs::read_to_string(path.join("status"))
            .is_ok_and(|status| status.contains(&format!("\nPPid:\t{pid}\n")))
    };
    let children =
        entries("/proc".into()).filter(is_child).filter_map(|path| path.file_name()?.to_str()?.parse().ok());
    std::iter::once(pid).chain(children.flat_map(family)).collect()
}

/// How many of a process and its descendants have a thread of this name.
pub fn count_with_thread(pid: u32, name: &str) -> usize {
    let is_it = |task: PathBuf| fs::read_to_string(task.join("comm")).is_ok_and(|found| found.trim() == name);
    family(pid).iter().filter(|pid| entries(format!("/proc/{pid}/task")).any(is_it)).count()
}

/// The TCP addresses at which a process and its descendants listen.
pub fn listeners(pid: u32) -> Vec<SocketAddr> {
    const LISTEN: &str = "0A";
    let descriptors = family(pid).into_iter().flat_map(|pid| entries(format!("/proc/{pid}/fd")));
    let open: Vec<_> = descriptors.filter_map(|path| fs::read_link(path).ok()).collect();
    let tables = ["tcp", "tcp6"]
        .map(|table| fs::read_to_string(format!("/proc/{pid}/net/{table}")).unwrap_or_default());
    let rows = tables.iter().flat_map(|table| table.lines().skip(1));
    let rows = rows.map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[3] == LISTEN && open.contains(&format!("socket:[{}]", row[9]).into()))
        .map(|row| parse_address(row[1]))
        .collect()
}

/// The kernel prints an address as 32-bit words.
fn parse_address(text: &str) -> SocketAddr {
    let (ip, port) = text.split_once(':').unwrap();
    let word = |start: usize| u32::from_str_radix(&ip[start..start + 8], 16).unwrap().to_ne_bytes();
    let ip = match ip.len() {
        8 => IpAddr::from(word(0)),
        _ => IpAddr::from(<[u8; 16]>::try_from([0, 8, 16, 24].map(word).as_flattened()).unwrap()),
    };
    SocketAddr::new(ip, u16::from_str_radix(port, 16).unwrap())
}
