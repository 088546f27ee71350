//! Jobs across hosts, which are network namespaces inside a user namespace of each test's own.
//!
//! Nothing here can reach the machine's network, and the namespaces end with the test's processes.

#[allow(dead_code, reason = "the fault campaign shares this file")]
#[path = "../../streamwire/tests/campaign/faults/hosts.rs"]
mod hosts;
mod support;

use std::io::{self, Write};
use std::net::TcpStream;
use std::path::Path;
use std::{array, env, fs, process};

use hosts::Hosts;
use libtest_mimic::{Arguments, Trial};
use support::{JACOBI, Running, Scene, eventually, listeners};

const HOSTS: usize = 3;
const RENDEZVOUS: &str = "10.0.0.1:7000";

fn main() {
    match env::args().nth(1).as_deref() {
        Some("--rank") => return converse(),
        Some("--stray") => return send_strays(env::args().skip(2)),
        _ => {}
    }
    macro_rules! tests {
        ($($name:ident),*) => { [$((stringify!($name), $name as fn(&Network))),*] };
    }
    let tests = tests![
        jacobi_gives_the_bits_of_one_host,
        ranks_that_have_only_variables_meet_too,
        a_cut_link_is_a_lost_peer,
        status_on_one_host_covers_all,
        a_silent_launcher_is_lost,
        a_wrong_interface_is_named,
        an_unreachable_rendezvous_is_named,
        stray_bytes_on_every_port_harm_no_job
    ];
    let lack = Network::new().err().map(|error| error.to_string());
    lack.iter()
        .for_each(|why| eprintln!("these tests need user namespaces, `unshare`, `nsenter` and `ip`: {why}"));
    let trial = |(name, test): (&str, fn(&Network))| {
        Trial::test(name, move || Ok(Network::new().map(|network| test(&network))?))
            .with_ignored_flag(lack.is_some())
    };
    libtest_mimic::run(&Arguments::from_args(), tests.map(trial).into()).exit()
}

struct Network {
    scene: Scene,
    hosts: Hosts,
}

impl Network {
    fn new() -> io::Result<Self> {
        Ok(Self { hosts: Hosts::new(HOSTS)?, scene: Scene::new() })
    }

    /// The start of a command line that runs on `host`.
    fn on(&self, host: usize, variables: &str) -> String {
        format!("{variables} {} env -C {}", self.hosts.on(host), self.scene.path().display())
    }

    fn launcher(&self, host: usize, variables: &str) -> String {
        format!(
            "{} @ run --nodes {HOSTS} --node-rank {host} --rendezvous {RENDEZVOUS}",
            self.on(host, variables)
        )
    }

    fn run(&self, variables: &str, options: &str, script: &str) -> [Running; HOSTS] {
        array::from_fn(|host| {
            self.scene.start_script(&format!("{} {options}", self.launcher(host, variables)), script)
        })
    }

    /// Starts a job of [`converse`], and waits until all its ranks have heard from each other.
    fn converse(&self, variables: &str, ranks: usize, options: &str) -> [Running; HOSTS] {
        let mut nodes =
            self.run(variables, &format!("-n {ranks} {options}"), &format!("exec {} --rank", this_program()));
        for rank in 0..HOSTS * ranks {
            self.await_file(&format!("talking.{rank}"), &mut nodes[0]);
        }
        nodes
    }

    fn await_file(&self, name: &str, writer: &mut Running) {
        eventually(|| {
            assert!(!writer.has_ended(), "{}", writer.stderr());
            self.scene.path().join(name).exists().then_some(())
        });
    }
}

fn this_program() -> String {
    env::current_exe().unwrap().display().to_string()
}

/// Is a rank that exchanges long messages with every other, and checks them, until the file `go` appears.
fn converse() {
    let comm = streamwire::init().unwrap();
    let (rank, size) = (comm.rank(), comm.size());
    let round = |number: usize| -> streamwire::Result<bool> {
        let mut heard = vec![0; 5000];
        for distance in 1..size {
            let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
            comm.exchange([(&vec![number + rank; 5000][..], to, 0)], [(&mut heard[..], from, 0)])?;
            assert!(heard.iter().all(|&value| value == number + from));
        }
        let mut votes = [u32::from(Path::new("go").exists())];
        comm.allreduce(&mut votes[..], streamwire::Op::Sum).map(|()| votes[0] == 0)
    };
    for number in 0.. {
        match round(number) {
            Ok(true) if number == 0 => fs::write(format!("talking.{rank}"), "").unwrap(),
            Ok(true) => {}
            Ok(false) => return comm.close().unwrap(),
            Err(error) => {
                eprintln!("{error:?}");
                process::exit(1)
            }
        }
    }
}

/// Sends several kinds of noise to each address, and keeps the connections until the file `go` appears.
fn send_strays(addresses: impl Iterator<Item = String>) {
    let jumble: Vec<_> = (0..100_000u32).map(|index| (index.wrapping_mul(0x9e37_79b9) >> 24) as u8).collect();
    let noises: [&[u8]; 6] = [b"", b"x", b"GET / HTTP/1.0\r\n\r\n", &[0; 4096], &[0xff; 4096], &jumble];
    let mut open = Vec::new();
    for address in addresses {
        for (noise, hangs_up) in noises.iter().flat_map(|noise| [(noise, false), (noise, true)]) {
            let mut stream = TcpStream::connect(&address).unwrap();
            // The listener may hang up first.
            let _ = stream.set_nonblocking(true).and_then(|()| stream.write_all(noise));
            open.extend((!hangs_up).then_some(stream));
        }
    }
    fs::write("strayed", "").unwrap();
    eventually(|| Path::new("go").exists().then_some(()));
}

fn jacobi_gives_the_bits_of_one_host(network: &Network) {
    for (ranks, calls) in [(1, "exchange"), (2, "exchange"), (2, "persistent")] {
        let [head, others @ ..] =
            network.run("", &format!("-n {ranks}"), &format!("exec $0 {JACOBI} --calls {calls}"));
        let report = head.report();
        assert_eq!(
            (&report["ranks"], &report["checksum"]),
            (&(HOSTS * ranks).into(), &network.scene.checksum())
        );
        others.into_iter().for_each(|node| assert_eq!(node.ends(0, &[]), ""));
    }
}

fn ranks_that_have_only_variables_meet_too(network: &Network) {
    let torchrun = "WORLD_SIZE=3 LOCAL_WORLD_SIZE=1 MASTER_ADDR=10.0.0.1 MASTER_PORT=29500 RANK";
    let srun =
        "SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=10.0.0.[1-3] SLURM_STEP_NUM_TASKS=3 SLURM_PROCID";
    for launcher in [torchrun, srun] {
        let start = |host| {
            network.scene.start(&format!("{} @ {JACOBI}", network.on(host, &format!("{launcher}={host}"))))
        };
        let [first, others @ ..] = [0, 1, 2].map(start);
        assert_eq!(first.report()["checksum"], network.scene.checksum());
        others.into_iter().for_each(|rank| _ = rank.ends(0, &[]));
    }
}

/// Calls have no timeout, and the launchers stop nothing, so only the ranks themselves can end it.
fn a_cut_link_is_a_lost_peer(network: &Network) {
    let [first, second, third] = network.converse("STREAMWIRE_PEER_TIMEOUT=2", 1, "--keep-going");
    network.hosts.cut(2).unwrap();
    eventually(|| {
        [&first, &second].iter().any(|node| node.stderr().contains("peer_timeout (2s)")).then_some(())
    });
    first.ends(1, &["PeerLost", "lost node 2"]);
    second.ends(1, &["PeerLost"]);
    third.ends(1, &["PeerLost", "peer_timeout (2s)"]);
}

fn status_on_one_host_covers_all(network: &Network) {
    let status = || network.scene.start(&format!("{} @ status --json", network.on(1, "")));
    status().ends(1, &["you have no job on this host"]);
    let nodes = network.converse("", 2, "");
    let report = status().report();
    let has_talked = |rank: &serde_json::Value| {
        rank["silence"].is_null() && rank["counters"][0]["sent"].as_u64() > Some(0)
    };
    assert_eq!(
        report["ranks"].as_array().unwrap().iter().filter(|rank| has_talked(rank)).count(),
        2 * HOSTS,
        "{report}"
    );
    network.scene.go();
    nodes.into_iter().for_each(|node| _ = node.ends(0, &[]));
}

fn packets_from(node: &Running) -> u64 {
    let table = fs::read_to_string(format!("/proc/{}/net/dev", node.id())).unwrap();
    let row = table.lines().find_map(|line| line.trim().strip_prefix("eth0:")).unwrap();
    row.split_whitespace().nth(9).unwrap().parse().unwrap()
}

fn a_silent_launcher_is_lost(network: &Network) {
    let [first, second, third] = network.run("STREAMWIRE_PEER_TIMEOUT=1.5", "-n 1", "idle");
    (0..HOSTS).for_each(|rank| _ = network.scene.keeper_of(rank));
    // The keepers' first heartbeats end their allowance for starting.
    let sent = packets_from(&third);
    eventually(|| (packets_from(&third) > sent + 6).then_some(()));
    network.hosts.cut(2).unwrap();
    first.ends(125, &["lost node 2 at 10.0.0.3:", "silent for 3s"]);
    second.ends(125, &["lost node 2"]);
    third.ends(125, &["lost node 0 at 10.0.0.1:7000", "silent"]);
}

fn a_wrong_interface_is_named(network: &Network) {
    let script = format!("[ $R = 1 ] && export STREAMWIRE_INTERFACE=eth7; exec $0 {JACOBI}");
    network.run("", "-n 1", &script).into_iter().for_each(|node| _ = node.ends(1, &["eth7"]));
}

fn an_unreachable_rendezvous_is_named(network: &Network) {
    let join = |node: usize, address: &str, words: &str| {
        let options = format!("-n 1 --nodes 2 --node-rank {node} --rendezvous {address}");
        let line = format!("{} @ run {options} true", network.on(1, "STREAMWIRE_INIT_TIMEOUT=0.5"));
        network.scene.start(&line).ends(125, &[address, words]);
    };
    network.hosts.cut(0).unwrap();
    join(1, RENDEZVOUS, "it did not answer");
    join(1, "10.9.9.9:7000", "unreachable");
    join(0, RENDEZVOUS, "Cannot assign requested address");
}

fn stray_bytes_on_every_port_harm_no_job(network: &Network) {
    let nodes = network.converse("", 2, "");
    let mut strays = Vec::new();
    for (host, node) in nodes.iter().enumerate() {
        let addresses: Vec<_> = listeners(node.id()).iter().map(ToString::to_string).collect();
        // At least one of UCX's for each rank.
        assert!(
            addresses.len() >= 2 && addresses.contains(&RENDEZVOUS.into()) == (host == 0),
            "{addresses:?}"
        );
        let line = format!("{} {} --stray {}", network.on(host, ""), this_program(), addresses.join(" "));
        strays.push(network.scene.start(&line));
        network.await_file("strayed", &mut strays[host]);
        fs::remove_file(network.scene.path().join("strayed")).unwrap();
    }
    network.scene.go();
    nodes.into_iter().chain(strays).for_each(|process| _ = process.ends(0, &[]));
}
