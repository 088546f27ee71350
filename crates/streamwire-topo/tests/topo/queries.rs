//! Routes, neighbours and seats.

use serde_json::json;
use streamwire_topo::{Kind, Topology};

use crate::machines::{Sketch, server, sixteen_gpus};

fn nearest<'a>(topology: &'a Topology, from: &str, kind: Kind) -> Vec<&'a str> {
    topology.nearest(from, kind).unwrap().iter().map(|node| &*node.id).collect()
}

#[test]
fn nearest_nodes_come_in_order() {
    let server = server();
    assert_eq!(nearest(&server, "gpu2", Kind::Cpu), ["cpu1", "cpu0"]);
    assert_eq!(nearest(&server, "gpu0", Kind::Nic), ["nic0", "nic1"]);
    assert_eq!(
        nearest(&server, "cpu0", Kind::Memory),
        ["numa2", "numa0"],
        "numa1 is empty, and GPUs' are out of reach"
    );
    assert_eq!(nearest(&server, "gpu2", Kind::Memory)[..2], ["gpu2.mem", "gpu1.mem"]);
}

#[test]
fn no_route_passes_through_a_gpu() {
    let server = server();
    assert_eq!(server.route("gpu0.mem", "gpu1.mem").unwrap().bandwidth, 100e9);
    assert_eq!(server.route("gpu0.mem", "gpu2.mem").unwrap().bandwidth, 16e9);
    assert_eq!(server.route("gpu0", "gpu0").unwrap().links, []);
    assert!(server.route("gpu0", "gpu9").unwrap_err().to_string().contains("gpu9"));
}

#[test]
fn switches_side_by_side_carry_a_route_together() {
    let machine = sixteen_gpus();
    let route = machine.route("gpu0.mem", "gpu9.mem").unwrap();
    assert_eq!((route.bandwidth.round(), route.links.len()), (150e9, 2 + 2 * 6));
}

#[test]
fn shared_links_are_those_in_the_same_direction() {
    let server = server();
    let routes = [("cpu0", "gpu0"), ("gpu0", "cpu0"), ("cpu0", "gpu1")]
        .map(|(from, to)| server.route(from, to).unwrap());
    let [(link, users)] = &server.shared_links(&routes)[..] else { panic!("one link is shared") };
    assert_eq!((server.links()[*link].to, &users[..]), (server.index("bridge0").unwrap(), &[0, 2][..]));
}

/// The bandwidth, and the negated latency, of the best path that goes on from `path`.
fn best_by_trial(
    topology: &Topology,
    path: &mut Vec<usize>,
    to: usize,
    so_far: (f64, f64),
) -> Option<(f64, f64)> {
    let at = *path.last().unwrap();
    if at == to {
        return Some(so_far);
    }
    let mut best = None;
    for link in topology.links().iter().filter(|link| link.from == at) {
        if !path.contains(&link.to) {
            path.push(link.to);
            let found = best_by_trial(
                topology,
                path,
                to,
                (so_far.0.min(link.bandwidth.value), so_far.1 - link.latency.value),
            );
            best = if found > best { found } else { best };
            path.pop();
        }
    }
    best
}

#[test]
fn a_route_is_the_widest_and_then_the_quickest_of_all_paths() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..300 {
        let nodes: Vec<_> = (0..7).map(|id| json!({"id": id.to_string(), "kind": "bridge"})).collect();
        let link = |_| {
            let [from, to] = [(); 2].map(|()| random.u8(..7).to_string());
            json!({"from": from, "to": to, "bandwidth": random.u8(1..4), "latency": random.u8(..5)})
        };
        let links: Vec<_> = (0..16).map(link).collect();
        let topology = Topology::parse(&json!({"nodes": nodes, "links": links}).to_string()).unwrap();
        let found = topology.route("0", "6").ok().map(|route| (route.bandwidth, -route.latency));
        assert_eq!(found, best_by_trial(&topology, &mut vec![0], 6, (f64::INFINITY, 0.0)));
    }
}

#[test]
fn ranks_are_seated_near_their_gpus() {
    let seats = |ranks, gpus: &[&str]| {
        let line = |seat: &streamwire_topo::Seat| {
            let [gpu, memory, nic] =
                [&seat.gpu, &seat.memory, &seat.nic].map(|id| id.as_deref().unwrap_or("-"));
            format!("{gpu} {seat}{} {memory} {nic}", if seat.shares_cores { " shared" } else { "" })
        };
        server().seats(ranks, gpus).unwrap().iter().map(line).collect::<Vec<_>>()
    };
    // The second CPU has no memory of its own, and its NIC has no RDMA.
    assert_eq!(
        seats(3, &["gpu0", "gpu1", "gpu2"]),
        ["gpu0 0-1,4-5 numa0 nic0", "gpu1 2-3,6-7 numa0 nic0", "gpu2 8-10 numa0 nic0"]
    );
    assert_eq!(seats(40, &["gpu2"]), ["gpu2 0-10 shared numa0 nic0"; 40]);
    assert_eq!(seats(40, &[]), ["- 0-10 shared - nic0"; 40]);
    assert_eq!(seats(3, &[]), ["- 0-1,4-5 numa0 nic0", "- 2-3,6-7 numa0 nic0", "- 8-10 numa0 nic0"]);
    assert_eq!(seats(1, &[]), ["- 0-10 - nic0"]);
}

#[test]
fn a_cpu_without_allowed_cores_seats_nobody_and_equal_nics_take_turns() {
    let mut sketch = Sketch::with_gpus(&[]);
    sketch.node(json!({"id": "forbidden", "kind": "cpu"})).link("cpu", "forbidden", "cpu", 40e9).gpu(
        "gpu",
        "forbidden",
        1,
        1.0,
    );
    ["x", "y"]
        .iter()
        .for_each(|nic| _ = sketch.node(json!({"id": nic, "kind": "nic"})).link("cpu", nic, "pcie", 16e9));
    let seats = sketch.build().seats(3, &["gpu"]).unwrap();
    let found: Vec<_> = seats.iter().map(|seat| (&*seat.cpu, seat.nic.as_deref().unwrap())).collect();
    assert_eq!(found, [("cpu", "x"), ("cpu", "y"), ("cpu", "x")]);
}

/// The threads of each rank, on CPUs with these numbers of cores. Each of `gpus` is the number of a GPU's CPU.
fn threads_of_ranks(cores: &[u32], gpus: &[usize], ranks: usize) -> Vec<String> {
    let (mut sketch, mut threads) = (Sketch::default(), 0..);
    for (cpu, &count) in cores.iter().enumerate() {
        let cores: Vec<_> = threads.by_ref().take(count as usize).map(|thread| [thread]).collect();
        sketch.node(json!({"id": format!("cpu{cpu}"), "kind": "cpu", "cores": cores}));
        (0..cpu).for_each(|other| _ = sketch.link(&format!("cpu{other}"), &format!("cpu{cpu}"), "cpu", 40e9));
    }
    let ids: Vec<_> = (0..gpus.len()).map(|gpu| format!("gpu{gpu}")).collect();
    ids.iter().zip(gpus).for_each(|(id, cpu)| _ = sketch.gpu(id, &format!("cpu{cpu}"), 1, 1.0));
    let seats = sketch.build().seats(ranks, &ids.iter().map(|id| &**id).collect::<Vec<_>>()).unwrap();
    seats.iter().map(ToString::to_string).collect()
}

#[test]
fn no_rank_is_held_to_one_core() {
    // Virtual machines often give each core a package of its own.
    assert_eq!(threads_of_ranks(&[1; 4], &[0], 1), ["0-3"]);
    assert_eq!(threads_of_ranks(&[1; 4], &[], 3), ["0-3"; 3]);
    assert_eq!(threads_of_ranks(&[1; 4], &[], 4), ["0-3"; 4]);
    assert_eq!(threads_of_ranks(&[1; 4], &[], 2), ["0-1", "2-3"]);
}

#[test]
fn ranks_are_not_crowded_while_other_cores_are_idle() {
    assert_eq!(threads_of_ranks(&[8, 8], &[0], 16), ["0-15"; 16]);
    // A cpuset has left few cores near the first three GPUs.
    assert_eq!(threads_of_ranks(&[2, 14], &[0, 0, 0, 1], 4), ["0-15"; 4]);
    assert_eq!(threads_of_ranks(&[8, 8], &[0], 4), ["0-1", "2-3", "4-5", "6-7"]);
    assert_eq!(threads_of_ranks(&[2, 2], &[0, 1], 6), ["0-1", "2-3"].repeat(3));
}
