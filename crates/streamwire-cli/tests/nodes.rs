//! `streamwire run` on several nodes, which are all on this host and meet over loopback.

mod support;

use std::fs;
use std::io::Write;
use std::net::{TcpListener, TcpStream};

use rustix::process::Signal;
use support::{
    ENDLESS, JACOBI, Port, Running, Scene, count_with_thread, eventually, family, kill, listeners,
};

struct Cluster {
    scene: Scene,
    port: Port,
}

impl Cluster {
    fn new() -> Self {
        Self { scene: Scene::new(), port: Port::reserve() }
    }

    /// `extras` are variables and options.
    fn node(&self, node: usize, nodes: usize, extras: &str, script: &str) -> Running {
        let (variables, options): (Vec<_>, Vec<_>) = extras.split(' ').partition(|word| word.contains('='));
        let (variables, options, address) = (variables.join(" "), options.join(" "), self.port.address);
        let line =
            format!("{variables} @ run --nodes {nodes} --node-rank {node} --rendezvous {address} {options}");
        self.scene.start_script(&line, script)
    }

    fn all<const N: usize>(&self, extras: &str, script: &str) -> [Running; N] {
        std::array::from_fn(|node| self.node(node, N, extras, script))
    }
}

#[test]
fn ranks_are_numbered_in_the_order_of_their_nodes() {
    let cluster = Cluster::new();
    let script = "echo $R $STREAMWIRE_SIZE $STREAMWIRE_LOCAL_RANK $STREAMWIRE_LOCAL_SIZE; env >env.$R";
    let nodes =
        [(2, "-n 1"), (1, "-n 2"), (0, "-n 1")].map(|(node, ranks)| cluster.node(node, 3, ranks, script));
    let output = nodes.map(|node| node.ends(0, &[])).concat();
    let mut lines: Vec<_> = output.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["0 4 0 1", "1 4 0 2", "2 4 1 2", "3 4 0 1"]);
    let read = |name| fs::read_to_string(cluster.scene.path().join(name)).unwrap();
    assert!(!read("env.0").contains(read(".streamwire/secret").trim()));
}

#[test]
fn a_failure_stops_every_node_and_each_names_it() {
    for culprit in [0, 3] {
        let cluster = Cluster::new();
        for node in cluster.all::<3>("-n 2", &format!("[ $R = {culprit} ] && exit 7; idle")) {
            node.ends(7, &[&format!("rank {culprit} failed first: it exited with status 7")]);
        }
    }
}

#[test]
fn a_node_whose_ranks_have_ended_waits_for_the_outcome() {
    let cluster = Cluster::new();
    let nodes = cluster.all::<3>("-n 1", "[ $R = 1 ] || exit 0; idle; exit 4");
    cluster.scene.keeper_of(1);
    cluster.scene.go();
    nodes.into_iter().for_each(|node| _ = node.ends(4, &["rank 1 failed first"]));

    let cluster = Cluster::new();
    let [head, other] = cluster.all("-n 1", "[ $R = 0 ] && idle; echo $PPID >keeper.$R");
    cluster.scene.keeper_of(1);
    // The launcher, its keeper, and no rank.
    eventually(|| (family(other.id()).len() == 2).then_some(()));
    kill(other.id(), Signal::INT);
    other.ends(130, &[]);
    head.ends(125, &["node 1 has stopped: the launcher received SIGINT"]);
}

#[test]
fn keep_going_outlasts_a_failed_rank_and_a_lost_node() {
    for lost in [0, 2] {
        let cluster = Cluster::new();
        let script = "[ $R = 3 ] && exit 5; idle; echo finished";
        let [first, second, third] = cluster.all("-n 2 --keep-going", script);
        eventually(|| {
            [&first, &second, &third].iter().all(|node| node.stderr().contains("rank 3")).then_some(())
        });
        let keepers = [0, 2, 4].map(|rank| cluster.scene.keeper_of(rank));
        kill(keepers[lost], Signal::KILL);
        eventually(|| second.stderr().contains(&format!("lost node {lost} at 127.0.0.1:")).then_some(()));
        cluster.scene.go();
        assert_eq!(second.ends(5, &[]), "finished\n");
        assert_eq!(if lost == 0 { third } else { first }.ends(5, &[]), "finished\nfinished\n");
    }
}

#[test]
fn a_killed_launcher_or_keeper_stops_the_other_nodes() {
    for victim in [0, 1] {
        for keeper in [false, true] {
            let cluster = Cluster::new();
            let mut nodes = Vec::from(cluster.all::<3>("-n 1", "idle"));
            let keepers = [0, 1, 2].map(|rank| cluster.scene.keeper_of(rank));
            let victims = nodes.remove(victim);
            kill(if keeper { keepers[victim] } else { victims.id() }, Signal::KILL);
            let words =
                if keeper { format!("lost node {victim}") } else { format!("node {victim} has stopped") };
            nodes.into_iter().for_each(|node| _ = node.ends(125, &[&words]));
        }
    }
}

#[test]
fn a_program_that_one_node_lacks_stops_the_others() {
    let cluster = Cluster::new();
    let head = cluster.node(0, 2, "-n 1", "idle");
    let line = format!("@ run -n 1 --nodes 2 --node-rank 1 --rendezvous {} ./absent", cluster.port.address);
    cluster.scene.start(&line).ends(127, &["as rank 1"]);
    head.ends(125, &["node 1 has stopped: cannot start \"./absent\""]);
}

#[test]
fn ranks_that_never_join_are_named_on_other_nodes() {
    let cluster = Cluster::new();
    let script = format!("[ $R = 2 ] || idle; STREAMWIRE_INIT_TIMEOUT=0.2 exec $0 {JACOBI}");
    let [_head, other] = cluster.all("-n 2", &script);
    other.ends(1, &["ranks 0-1, 3 did not join within 200ms"]);

    let cluster = Cluster::new();
    let [head, _other] = cluster.all("-n 1", &format!("[ $R = 1 ] || exec $0 {JACOBI}"));
    head.ends(1, &["rank 1 exited with status 0 without joining"]);
}

#[test]
fn nodes_that_disagree_all_say_why() {
    let meet = |nodes: &[(usize, usize, &str)], words| {
        let cluster = Cluster::new();
        let started =
            nodes.iter().map(|&(node, nodes, extras)| cluster.node(node, nodes, extras, "echo ran"));
        started.collect::<Vec<_>>().into_iter().for_each(|node| assert_eq!(node.ends(125, &[words]), ""));
    };
    meet(&[(0, 3, "-n 1"), (1, 3, "-n 1"), (1, 3, "-n 1")], "both claim node 1");
    meet(&[(0, 3, "-n 1"), (1, 2, "-n 1")], "node 0 counts 3 nodes, but node 1");
    meet(&[(0, 2, "-n 1"), (1, 2, "-n 1 --keep-going")], "must agree on --keep-going");
    meet(&[(0, 5, "-n 1"), (2, 5, "-n 1 STREAMWIRE_INIT_TIMEOUT=5")], "nodes 1, 3-4 did not join in time");
    meet(&[(2, 2, "-n 1")], "no node 2 among 2");
}

#[test]
fn a_wrong_secret_keeps_only_its_own_node_out() {
    let cluster = Cluster::new();
    let head = cluster.node(0, 2, "-n 1 STREAMWIRE_SECRET=right", "true");
    cluster.node(1, 2, "-n 1 STREAMWIRE_SECRET=wrong", "true").ends(125, &["it has a different secret"]);
    cluster.node(1, 2, "-n 1 STREAMWIRE_SECRET=right", "true").ends(0, &[]);
    head.ends(0, &["turned away, because it has a different secret"]);
}

#[test]
fn a_bad_rendezvous_is_named() {
    let cluster = Cluster::new();
    let tried = format!("tried {}: Connection refused", cluster.port.address);
    cluster.node(1, 2, "-n 1 STREAMWIRE_INIT_TIMEOUT=0.3", "true").ends(125, &["node 0", &tried]);
    let _occupant = TcpListener::bind(cluster.port.address).unwrap();
    cluster.node(0, 2, "-n 1", "true").ends(125, &[&cluster.port.address.to_string(), "in use"]);
    cluster.node(1, 2, "-n 1 STREAMWIRE_INIT_TIMEOUT=0.3", "true").ends(125, &["it did not answer"]);
    cluster
        .scene
        .start("@ run -n 1 --nodes 2 --node-rank 0 --rendezvous 7000 true")
        .ends(125, &["HOST:PORT"]);
    cluster.scene.start("@ run -n 1 --nodes 2 true").ends(2, &["--node-rank", "--rendezvous"]);
}

#[test]
fn strays_and_latecomers_do_not_disturb_a_job() {
    let cluster = Cluster::new();
    let head = cluster.node(0, 2, "-n 1", "idle");
    let stray = |noise: &[u8]| {
        let mut stream = eventually(|| TcpStream::connect(cluster.port.address).ok());
        let _ = stream.write_all(noise);
        stream
    };
    let noises: [&[u8]; 4] = [b"", b"sw-gate1", &[0xff; 5000], b"GET / HTTP/1.0\r\n\r\n"];
    let _early = noises.map(stray);
    let other = cluster.node(1, 2, "-n 1", "idle");
    cluster.scene.keeper_of(0);
    let _late = noises.map(stray);
    cluster.node(1, 2, "-n 1", "true").ends(125, &["another node has this one's number"]);
    cluster.scene.go();
    head.ends(0, &[]);
    other.ends(0, &[]);
}

#[test]
fn a_job_on_one_node_listens_on_no_port() {
    let cluster = Cluster::new();
    let job = cluster.node(0, 1, "-n 2", &format!("exec $0 {ENDLESS}"));
    eventually(|| (count_with_thread(job.id(), "sw-watch") == 2).then_some(()));
    assert_eq!(listeners(job.id()), []);
    assert!(!cluster.scene.path().join(".streamwire").exists());
    kill(job.id(), Signal::TERM);
    job.ends(143, &[]);

    let waiting = cluster.node(0, 2, "-n 1", "true");
    eventually(|| (listeners(waiting.id()) == [cluster.port.address]).then_some(()));
}
