//! Where each rank runs, and so which ranks can share memory.

use std::collections::HashMap;
use std::fs;
use std::hash::Hash;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::config::Config;

/// What a rank knows of its surroundings.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Place {
    machine: String,
    /// The `host` setting.
    host: Option<String>,
    network_namespace: u64,
    user: u32,
    /// The device and inode of the folder that its sockets go in or under.
    folder: (u64, u64),
}

/// How near ranks are to each other. Each field is the lowest rank that has the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Site {
    pub machine: u32,
    /// Ranks on one machine are on different hosts only if the `host` setting says so.
    pub host: u32,
    /// Its ranks reach each other's loopback addresses.
    pub loopback: u32,
    /// Its ranks reach each other's Unix sockets, and so can share memory.
    pub room: u32,
}

impl Place {
    pub fn here(config: &Config, folder: &Path) -> Self {
        let identity = |path: &Path| fs::metadata(path).map_or((0, 0), |found| (found.dev(), found.ino()));
        Self {
            machine: machine(),
            host: config.host.clone(),
            network_namespace: identity("/proc/thread-self/ns/net".as_ref()).1,
            user: rustix::process::geteuid().as_raw(),
            folder: identity(folder),
        }
    }
}

/// The same for every process under one kernel, whatever its container calls the host.
pub(crate) fn machine() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").map_or_else(|_| host_name(), |id| id.trim().into())
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

fn firsts<'a, K: Eq + Hash>(places: &'a [Place], key: impl Fn(&'a Place) -> K) -> Vec<u32> {
    let mut seen = HashMap::new();
    (0..).zip(places).map(|(rank, place)| *seen.entry(key(place)).or_insert(rank)).collect()
}

impl Site {
    pub fn of_all(places: &[Place]) -> Vec<Self> {
        let machines = firsts(places, |at| &at.machine);
        let hosts = firsts(places, |at| (&at.machine, &at.host));
        let loopbacks = firsts(places, |at| (&at.machine, at.network_namespace));
        let rooms = firsts(places, |at| (&at.machine, &at.host, at.network_namespace, at.user, at.folder));
        let site = |rank: usize| Self {
            machine: machines[rank],
            host: hosts[rank],
            loopback: loopbacks[rank],
            room: rooms[rank],
        };
        (0..places.len()).map(site).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_share_a_room_only_if_nothing_sets_them_apart() {
        let here = Place::here(&Config::default(), "/".as_ref());
        let places = [
            here.clone(),
            Place { machine: "elm".into(), ..here.clone() },
            Place { host: Some("elm".into()), ..here.clone() },
            Place { network_namespace: 1, ..here.clone() },
            Place { user: here.user + 1, ..here.clone() },
            Place::here(&Config::default(), "/proc".as_ref()),
            Place { machine: "elm".into(), ..here.clone() },
            here,
        ];
        let sites = Site::of_all(&places);
        let column = |field: fn(&Site) -> u32| sites.iter().map(field).collect::<Vec<_>>();
        assert_eq!(column(|site| site.machine), [0, 1, 0, 0, 0, 0, 1, 0]);
        assert_eq!(column(|site| site.host), [0, 1, 2, 0, 0, 0, 1, 0]);
        assert_eq!(column(|site| site.loopback), [0, 1, 0, 3, 0, 0, 1, 0]);
        assert_eq!(column(|site| site.room), [0, 1, 2, 3, 4, 5, 1, 0]);
    }
}
