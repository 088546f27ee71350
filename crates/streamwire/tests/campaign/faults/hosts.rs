//! Hosts on a switch, all of them network namespaces inside a user namespace of their own.
//!
//! Nothing in them can reach the machine's network, and they end with the processes that hold them.

use std::error::Error;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

/// A shell that keeps namespaces alive until its stdin closes.
struct Holder(Child);

impl Holder {
    fn start(prefix: &str, setup: &str) -> io::Result<Self> {
        let script =
            format!("PATH=$PATH:/usr/sbin:/sbin exec {prefix} sh -c 'set -e; {setup}; echo; read -r _'");
        let mut shell = Command::new("sh");
        let mut holder =
            Self(shell.args(["-c", &script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
        let ready = holder.0.stdout.take().expect("it is piped").read_exact(&mut [0]);
        ready.map(|()| holder).map_err(|_| io::Error::other(format!("`{script}` failed")))
    }

    /// The start of a command line that runs in its namespaces.
    fn enter(&self) -> String {
        format!("nsenter --target {} --user --net --mount --preserve-credentials", self.0.id())
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        // This closes its stdin first.
        let _ = self.0.wait();
    }
}

/// They are 10.0.0.1 and up, each with its `eth0` on the switch.
pub struct Hosts {
    switch: Holder,
    hosts: Vec<Holder>,
}

impl Hosts {
    pub fn new(count: usize) -> io::Result<Self> {
        let bridge = "ip link add name switch type bridge; ip link set switch up";
        let switch = Holder::start("unshare --user --map-root-user --net --mount", bridge)?;
        let host = |host: usize| {
            let setup = [
                // UCX finds interfaces there.
                "mount -t sysfs sysfs /sys".into(),
                format!("ip link add name eth0 type veth peer name port{host} netns {}", switch.0.id()),
                format!("nsenter --target {} --net ip link set port{host} master switch up", switch.0.id()),
                format!("ip address add 10.0.0.{}/24 dev eth0", host + 1),
                "ip link set lo up; ip link set eth0 up".into(),
                "until grep -q up /sys/class/net/eth0/operstate; do sleep 0.05; done".into(),
            ];
            Holder::start(&format!("{} unshare --net --mount", switch.enter()), &setup.join("; "))
        };
        Ok(Self { hosts: (0..count).map(host).collect::<io::Result<_>>()?, switch })
    }

    /// The start of a command line that runs on `host`.
    #[allow(dead_code, reason = "the command's tests share this file")]
    pub fn on(&self, host: usize) -> String {
        self.hosts[host].enter()
    }

    /// For each host, what [`enter`] takes.
    pub fn doors(&self) -> impl Iterator<Item = String> {
        self.hosts.iter().map(|holder| holder.0.id().to_string())
    }

    /// Packets to and from `host` vanish, and neither end is told.
    pub fn cut(&self, host: usize) -> io::Result<()> {
        Holder::start(&self.switch.enter(), &format!("ip link set port{host} nomaster")).map(drop)
    }

    pub fn mend(&self, host: usize) -> io::Result<()> {
        Holder::start(&self.switch.enter(), &format!("ip link set port{host} master switch")).map(drop)
    }
}

/// Moves this process, which must have one thread, to a host.
pub fn enter(door: &str) -> Result<(), Box<dyn Error + Send + Sync>> {
    let holder = pidfd_open(Pid::from_raw(door.parse()?).ok_or("a door is a process")?, PidfdFlags::empty())?;
    let spaces = ThreadNameSpaceType::USER | ThreadNameSpaceType::NETWORK | ThreadNameSpaceType::MOUNT;
    Ok(move_into_thread_name_spaces(holder.as_fd(), spaces)?)
}
