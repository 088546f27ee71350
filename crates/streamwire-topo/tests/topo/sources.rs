//! What the readers make of their files.

use streamwire_topo::{Kind, MemoryKind, Source, Topology};

use crate::machines::{NCCL, SERVER, server, sixteen_gpus};

fn ids(topology: &Topology, kind: Kind) -> Vec<&str> {
    topology.all(kind).map(|node| &*node.id).collect()
}

fn bandwidth(topology: &Topology, from: &str, to: &str) -> (f64, Source) {
    let ends = (topology.index(from).unwrap(), topology.index(to).unwrap());
    let link = topology.links().iter().find(|link| (link.from, link.to) == ends).unwrap();
    (link.bandwidth.value, link.bandwidth.source)
}

#[test]
fn hwloc_gives_devices_with_their_figures() {
    let server = server();
    let node = |id| server.node(id).unwrap();
    assert_eq!(
        [Kind::Cpu, Kind::Gpu, Kind::Nic, Kind::Bridge].map(|kind| server.all(kind).count()),
        [2, 3, 2, 1]
    );
    assert_eq!(node("gpu0").names, ["cuda0", "opencl0d0", "nvml0"]);
    assert_eq!(node("nic0").names, ["mlx5_0", "ib0"]);
    assert_eq!(node("cpu1").cores, [vec![8, 10], vec![9]], "thread 11 is not allowed");
    assert_eq!(node("numa2").memory, Some(MemoryKind::Hbm));
    let sizes = ["gpu0.mem", "gpu1.mem", "gpu2.mem"]
        .map(|id| node(id).capacity.map(|bytes| (bytes.value, bytes.source)));
    assert_eq!(
        sizes,
        [Some((1_024_000_000, Source::Reported)), Some((40_000_000_000, Source::Assumed)), None]
    );

    assert_eq!(
        bandwidth(&server, "cpu0", "bridge0"),
        (16e9, Source::Reported),
        "the root port is the narrower"
    );
    assert_eq!(bandwidth(&server, "bridge0", "nic0").1, Source::Assumed);
    assert_eq!(bandwidth(&server, "gpu2", "gpu1"), (50e9, Source::Reported));
    assert_eq!(bandwidth(&server, "numa0", "cpu0"), (128.0 * 2f64.powi(30), Source::Reported));
    assert!((server.route("cpu0", "cpu1").unwrap().latency - 200e-9).abs() < 1e-12);
}

#[test]
fn devices_reach_the_memories_that_the_buses_allow() {
    let server = server();
    let reaches = |device| {
        ["numa1", "gpu0.mem", "gpu1.mem", "gpu2.mem"]
            .map(|memory| server.node(device).unwrap().can_reach(server.node(memory).unwrap()))
    };
    assert_eq!(reaches("cpu0"), [true, false, false, false]);
    assert_eq!(reaches("gpu2"), [true, false, true, true]);
    assert_eq!(reaches("nic0"), [true, true, true, false]);
    assert_eq!(reaches("nic1"), [true, false, false, false]);
}

#[test]
fn each_version_of_hwloc_is_read_in_its_own_terms() {
    let third =
        SERVER.replace(r#""2.0">"#, r#""3.0">"#).replacen(r#"osdev_type="2""#, r#"osdev_type="16""#, 2);
    let third = third
        .replace(r#"pci_link_speed="3.0""#, r#"pci_link_speed="2.0""#)
        .replace(r#"osdev_type="3""#, r#"osdev_type="48""#);
    assert_eq!(Topology::parse(&third).unwrap(), server());

    let first = r#"<topology><object type="Machine" cpuset="0x3" local_memory="4096">
        <object type="Socket"><object type="PU" os_index="0"/></object>
        <object type="Socket"><object type="PU" os_index="1"/></object>
        <object type="OSDev" name="cuda0" osdev_type="5"/><object type="OSDev" name="nvml0" osdev_type="1"/>
        <object type="OSDev" name="cuda1" osdev_type="5"/><object type="OSDev" name="card0" osdev_type="1"/>
    </object></topology>"#;
    let first = Topology::parse(first).unwrap();
    assert_eq!(ids(&first, Kind::Cpu), ["cpu0", "cpu1"]);
    assert_eq!(ids(&first, Kind::Gpu), ["gpu0", "gpu1"]);
    assert_eq!(first.nearest("cpu1", Kind::Memory).unwrap()[0].capacity.unwrap().value, 4096);
}

#[test]
fn nccl_gives_its_tree_and_one_fabric() {
    let machine = Topology::parse(NCCL).unwrap();
    assert_eq!(machine.node("cpu0").unwrap().cores.concat(), [0, 1, 2, 3, 32]);
    assert_eq!(ids(&machine, Kind::Memory), ["numa0", "gpu0.mem", "gpu1.mem"]);
    assert_eq!(machine.route("gpu0", "gpu1").unwrap().bandwidth, 300e9);
    assert_eq!(bandwidth(&machine, "bridge0", "gpu0"), (15_753_846_154.0, Source::Reported));
    assert_eq!(bandwidth(&machine, "cpu0", "gpu1").1, Source::Assumed);
    assert_eq!(machine.node("nic0").unwrap().speed.unwrap().value, 25e9);
    assert!(machine.links().iter().all(|link| link.from != link.to));
    assert!(machine.notes().iter().any(|note| note.contains("their own GPU")));
}

#[test]
fn nccl_gives_a_gpus_compute_capability_as_a_feature() {
    let machine = Topology::parse(&NCCL.replacen("sm=\"80\"", "sm=\"90\"", 1)).unwrap();
    assert_eq!(machine.all(Kind::Gpu).map(|gpu| gpu.has("sm_90")).collect::<Vec<_>>(), [true, false]);
}

#[test]
fn json_gives_the_same_graph_back() {
    let (nccl, live) = (Topology::parse(NCCL).unwrap(), Topology::live().unwrap());
    let cluster = Topology::join([("a", &server()), ("b \"\\", &nccl)]).unwrap();
    for topology in [server(), nccl, live, cluster, sixteen_gpus(), Topology::default()] {
        let again = Topology::parse(&topology.to_json()).unwrap();
        assert_eq!((&again, again.to_json()), (&topology, topology.to_json()));
    }
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let extra = r#"<!-- <object type="PU" os_index="99"/> --><future><object type="PU" os_index="98"/><cpu/><pci/></future>"#;
    for (clean, closing) in [(SERVER, "</object>"), (NCCL, "</cpu>"), (&server().to_json(), "<none>")] {
        let cluttered = windows(
            &clean.replace(closing, &format!("{extra}{closing}")).replace("100000 0 ", "100000 <!-- x -->0 "),
        );
        assert_eq!(Topology::parse(&cluttered).unwrap(), Topology::parse(clean).unwrap());
    }
    let commented = format!("// mine\n{}", server().to_json().replace("\"links\"", "/* a\nb */ \"links\""));
    assert_eq!(Topology::parse(&windows(&commented)).unwrap(), server());
    let wrong = Topology::parse("/* a\nb */ {\"nodes\": [],\n\"links\": [3]}").unwrap_err();
    assert_eq!(wrong.line(), Some(3));
    let graph = include_str!("../../../../examples/search.toml");
    let plan =
        |text: &str| server().place(&[streamwire_topo::place::ComputeGraph::parse(text).unwrap()]).unwrap();
    assert_eq!(plan(&windows(graph)), plan(graph));
}

#[test]
fn hosts_join_through_their_nics() {
    let lonely = Topology::parse(r#"{"nodes": [{"id": "cpu", "kind": "cpu"}], "links": []}"#).unwrap();
    let cluster = Topology::join([("a", &server()), ("b", &server()), ("c", &lonely)]).unwrap();
    let route = cluster.route("a/gpu0", "b/gpu1").unwrap();
    let ids: Vec<_> = route.nodes.iter().map(|&node| &*cluster.nodes()[node].id).collect();
    assert_eq!(ids, ["a/gpu0", "a/bridge0", "a/nic0", "network", "b/nic0", "b/bridge0", "b/gpu1"]);
    assert!(cluster.notes()[0].starts_with("c: It has no NIC"));
    assert_eq!(cluster.nearest("b/gpu0", Kind::Nic).unwrap().len(), 2);
    assert!(Topology::join([("a", &lonely), ("a", &lonely)]).unwrap_err().to_string().contains("two hosts"));
    assert!(Topology::join([("a", &cluster)]).unwrap_err().to_string().contains("a cluster already"));
}
