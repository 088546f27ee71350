//! What a process holds of the machine.

use std::{fs, io};

#[derive(Debug)]
pub struct Usage {
    pub resident: u64,
    /// The resident bytes that are neither shared nor of a file.
    pub private: u64,
    /// The length and name of each shared mapping.
    pub shared: Vec<(u64, String)>,
    /// What each descriptor refers to.
    pub descriptors: Vec<String>,
    /// The name of each thread.
    pub threads: Vec<String>,
}

impl Usage {
    /// `process` is a process's number, or `self`.
    pub fn of(process: &str) -> io::Result<Self> {
        let path = |name: &str| format!("/proc/{process}/{name}");
        let entries =
            |name| Ok::<_, io::Error>(fs::read_dir(path(name))?.flatten().map(|entry| entry.path()));
        let status = fs::read_to_string(path("status"))?;
        let bytes = |field: &str| {
            let kibibytes =
                status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
            kibibytes
                .and_then(|number| Some(number.parse::<u64>().ok()? << 10))
                .ok_or(io::ErrorKind::NotFound)
        };
        Ok(Self {
            resident: bytes("VmRSS:")?,
            private: bytes("RssAnon:")?,
            shared: fs::read_to_string(path("maps"))?.lines().filter_map(shared_mapping).collect(),
            descriptors: (entries("fd")?.filter_map(|link| fs::read_link(link).ok()))
                .map(|target| target.display().to_string())
                .collect(),
            threads: (entries("task")?.filter_map(|task| fs::read_to_string(task.join("comm")).ok()))
                .map(|name| name.trim().to_owned())
                .collect(),
        })
    }

    /// Shared memory that would outlive the process if it were killed.
    pub fn named_memory(&self) -> Option<&String> {
        let mut names = self.shared.iter().map(|(_, name)| name).chain(&self.descriptors);
        names.find(|name| name.starts_with("/dev/shm/") || name.starts_with("/SYSV"))
    }

    pub fn holds_more_than(&self, other: &Self) -> bool {
        self.shared.len() > other.shared.len()
            || self.descriptors.len() > other.descriptors.len()
            || self.threads.len() > other.threads.len()
    }
}

fn shared_mapping(line: &str) -> Option<(u64, String)> {
    let mut words = line.split_whitespace();
    let (start, end) = words.next()?.split_once('-')?;
    let len = u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?;
    words.next()?.ends_with('s').then(|| (len, words.nth(3).unwrap_or_default().to_owned()))
}
