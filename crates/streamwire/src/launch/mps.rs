//! A job's private MPS daemon, driven through `nvidia-cuda-mps-control`.

use std::fs;
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};

use super::{Job, context, signals};

const CONTROL: &str = "nvidia-cuda-mps-control";
/// How long one run of the control program may take.
const COMMAND_LIMIT: Duration = Duration::from_secs(10);

pub(super) struct Mps<'a> {
    job: &'a Job,
    directory: PathBuf,
}

impl<'a> Mps<'a> {
    /// The daemon of `job`, started or not, if the job asks for one.
    pub(super) fn of(job: &'a Job, job_directory: &Path) -> Option<Self> {
        job.mps.then(|| Self { job, directory: job_directory.join("mps") })
    }

    pub(super) fn start(&self) -> io::Result<()> {
        fs::create_dir(&self.directory)?;
        self.control(&["-d"], "").map(drop).map_err(|error| match error.kind() {
            ErrorKind::NotFound => io::Error::new(
                ErrorKind::Unsupported,
                format!("MPS needs {CONTROL}, which comes with the NVIDIA driver, and it is not on PATH"),
            ),
            _ => io::Error::other(format!("cannot start the MPS daemon: {error}")),
        })
    }

    /// Makes `command` a client of this daemon.
    pub(super) fn enrol(&self, command: &mut Command) {
        // The daemon applies this list and renumbers the GPUs. A client must not apply it again.
        self.point(command.env_remove("CUDA_VISIBLE_DEVICES"));
    }

    /// Has MPS end the GPU work of every client, after which they are safe to kill.
    pub(super) fn terminate_clients(&self) -> io::Result<()> {
        let mut result = Ok(());
        for server in self.pids("get_server_list\n")? {
            for client in self.pids(&format!("get_client_list {server}\n"))? {
                match self.control(&[], &format!("terminate_client {server} {client}\n")) {
                    // A stuck daemon would take as long over each of the others.
                    Err(error) if error.kind() == ErrorKind::TimedOut => return Err(error),
                    answer => result = result.and(answer.map(drop)),
                }
            }
        }
        result
    }

    pub(super) fn quit(&self) -> io::Result<()> {
        self.control(&[], "quit\n").map(drop).map_err(|error| context(error, "cannot quit the MPS daemon"))
    }

    fn point(&self, command: &mut Command) {
        command
            .env("CUDA_MPS_PIPE_DIRECTORY", &self.directory)
            .env("CUDA_MPS_LOG_DIRECTORY", &self.directory);
    }

    fn pids(&self, query: &str) -> io::Result<Vec<u32>> {
        Ok(self.control(&[], query)?.lines().filter_map(|line| line.trim().parse().ok()).collect())
    }

    /// Runs the control program, and gives what it printed.
    fn control(&self, args: &[&str], input: &str) -> io::Result<String> {
        let (stdin, mut writer) = io::pipe()?;
        writer.write_all(input.as_bytes())?;
        drop(writer);
        // Not a pipe, which the daemon could inherit and keep open.
        let mut printed = fs::File::from(memfd_create(CONTROL, MemfdFlags::CLOEXEC)?);
        let mut command = Command::new(CONTROL);
        command.args(args).envs(self.job.env.iter().cloned());
        command.stdin(stdin).stdout(printed.try_clone()?).stderr(printed.try_clone()?);
        self.point(&mut command);
        signals::unblock_in(&mut command);

        let mut child = command.spawn()?;
        let deadline = Instant::now() + COMMAND_LIMIT;
        let status = loop {
            match child.try_wait()? {
                Some(status) => break status,
                None if Instant::now() < deadline => thread::sleep(Duration::from_millis(5)),
                None => {
                    child.kill()?;
                    child.wait()?;
                    let message = format!("{CONTROL} did not finish within {COMMAND_LIMIT:?}");
                    return Err(io::Error::new(ErrorKind::TimedOut, message));
                }
            }
        };
        let mut bytes = Vec::new();
        printed.rewind()?;
        printed.read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes).trim().to_owned();
        if status.success() {
            Ok(text)
        } else {
            Err(io::Error::other(format!("{CONTROL} failed ({status}): {text}")))
        }
    }
}
