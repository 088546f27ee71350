//! Reads the files of real machines, from the folder that `STREAMWIRE_TEST_TOPOLOGIES` names.

use std::path::{Path, PathBuf};

use libtest_mimic::{Arguments, Trial};
use streamwire_topo::place::{ComputeGraph, Flow, Stage};
use streamwire_topo::{Kind, MemoryKind, Topology};

/// CPUs, hardware threads, GPUs, NICs, NICs with RDMA and switches, and then DRAM, HBM, CXL and persistent memories.
type Counts = ([usize; 6], [usize; 4]);

/// Each file, with its counts and the GB/s from its first GPU's memory to its last one's.
const FILES: [(&str, Counts, Option<f64>); 8] = [
    ("hwloc-v1-knl-mcdram.xml", ([4, 272, 0, 4, 1, 0], [4, 4, 0, 0]), None),
    ("hwloc-v2-aws-g4dn-metal.xml", ([2, 96, 8, 2, 1, 0], [2, 0, 0, 0]), Some(16.0)),
    ("hwloc-v2-cxl-dax.xml", ([1, 4, 0, 1, 0, 0], [2, 0, 4, 0]), None),
    ("hwloc-v2-power8-nvlink.xml", ([2, 16, 4, 0, 0, 0], [2, 0, 0, 0]), Some(40.0)),
    ("hwloc-v3-dgx2.xml", ([2, 4, 16, 0, 0, 12], [2, 0, 0, 0]), Some(150.0)),
    ("hwloc-v3-nvdimm-dax.xml", ([2, 16, 0, 3, 1, 0], [2, 0, 0, 2]), None),
    ("nccl-aws-p4d.xml", ([2, 96, 8, 4, 4, 0], [2, 0, 0, 0]), Some(16.0)),
    ("nccl-azure-ncv4.xml", ([4, 96, 4, 1, 0, 0], [4, 0, 0, 0]), Some(16.0)),
];

fn main() {
    let folder =
        std::env::var_os("STREAMWIRE_TEST_TOPOLOGIES").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let trial = |name: &str, test: Box<dyn FnOnce(&Path) + Send>| {
        let (is_missing, folder) = (folder.is_none(), folder.clone());
        Trial::test(name, move || folder.map(|folder| test(&folder)).ok_or("the folder is not named".into()))
            .with_ignored_flag(is_missing)
    };
    let files = FILES.map(|(name, counts, rate)| {
        trial(name, Box::new(move |folder| check(&folder.join(name), counts, rate)))
    });
    let trials = files.into_iter().chain([trial("every_file_is_listed", Box::new(every_file_is_listed))]);
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}

fn check(path: &Path, expected: Counts, rate: Option<f64>) {
    let machine = Topology::load(path).unwrap();
    let [cpus, gpus, nics, switches] =
        [Kind::Cpu, Kind::Gpu, Kind::Nic, Kind::Switch].map(|kind| machine.all(kind).count());
    let threads = machine.all(Kind::Cpu).map(|cpu| cpu.cores.concat().len()).sum();
    let rdma = machine.all(Kind::Nic).filter(|nic| nic.has("rdma")).count();
    let memories = |kind| machine.all(Kind::Memory).filter(|memory| memory.memory == Some(kind)).count();
    let on_host = [MemoryKind::Dram, MemoryKind::Hbm, MemoryKind::Cxl, MemoryKind::Persistent].map(memories);
    assert_eq!(([cpus, threads, gpus, nics, rdma, switches], on_host), expected);
    assert_eq!(memories(MemoryKind::Device), gpus);

    let across =
        gpus.checked_sub(1).map(|last| machine.route("gpu0.mem", &format!("gpu{last}.mem")).unwrap());
    assert_eq!(across.map(|route| (route.bandwidth / 1e9).round()), rate);
    assert!(
        machine
            .nodes()
            .iter()
            .all(|node| node.kind == Kind::Switch || machine.route("cpu0", &node.id).is_ok())
    );
    assert_eq!(Topology::parse(&machine.to_json()).unwrap(), machine);

    let stage = Stage::new("work", 1e15).requires(if gpus > 0 { "gpu" } else { "cpu" }).split(true);
    let plan = machine
        .place(&[ComputeGraph::new("all").stage(stage).flow(Flow::new("@host", "work", 1 << 30))])
        .unwrap();
    assert_eq!(plan.graphs[0].devices.len(), if gpus > 0 { gpus } else { cpus }, "{plan}");
}

fn every_file_is_listed(folder: &Path) {
    let names = folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut found: Vec<_> = names.filter(|name| name.ends_with(".xml")).collect();
    found.sort();
    assert_eq!(found, FILES.map(|(name, ..)| name));
}
