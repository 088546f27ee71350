//! The live machine, and what binding refuses.

use std::thread;

use serde_json::json;
use streamwire_topo::{Kind, Policy, Topology};

use crate::machines::{Sketch, server};

fn allowed() -> Vec<u32> {
    let set = rustix::thread::sched_getaffinity(None).unwrap();
    (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).map(|cpu| cpu as u32).collect()
}

#[test]
fn the_live_graph_has_the_allowed_cores_and_can_be_refreshed() {
    let mut live = Topology::live().unwrap();
    let threads = |live: &Topology| {
        let mut threads: Vec<_> = live.all(Kind::Cpu).flat_map(|cpu| cpu.cores.concat()).collect();
        threads.sort_unstable();
        threads
    };
    assert_eq!(threads(&live), allowed());
    live.refresh().unwrap();
    assert_eq!(threads(&live), allowed());
    assert!(server().refresh().unwrap_err().to_string().contains("only the live graph"));
    assert!(server().measure().unwrap_err().to_string().contains("only the live graph"));
}

#[test]
fn pinning_stays_inside_the_allowed_cores() {
    let (all, last) = (allowed(), *allowed().last().unwrap());
    let mut sketch = Sketch::default();
    sketch
        .node(json!({"id": "partly", "kind": "cpu", "cores": [[last, 8000]]}))
        .node(json!({"id": "outside", "kind": "cpu", "cores": [[8001]]}));
    sketch
        .node(json!({"id": "coreless", "kind": "cpu"}))
        .link("coreless", "partly", "cpu", 1e9)
        .gpu("gpu", "coreless", 1, 1.0);
    let machine = sketch.build();
    let pinned = move || {
        assert!(
            machine
                .pin(&["outside", "coreless"])
                .unwrap_err()
                .to_string()
                .contains("no core that this process is allowed")
        );
        assert_eq!(allowed(), all);
        assert_eq!((machine.pin(&["gpu"]).unwrap(), allowed()), (vec![last], vec![last]));
    };
    thread::spawn(pinned).join().unwrap();
}

#[test]
fn what_is_not_a_memory_of_this_host_is_refused() {
    let (machine, data) = (Sketch::with_gpus(&[1]).build(), [0u8; 8]);
    let refusal = |machine: &Topology, len, memories: &[&str]| {
        machine.bind(data.as_ptr(), len, memories, Policy::Strict).unwrap_err().to_string()
    };
    assert!(refusal(&machine, 8, &[]).contains("is empty"));
    assert!(refusal(&machine, 8, &["gpu0"]).contains("is a gpu, not a memory"));
    assert!(refusal(&machine, usize::MAX, &["dram"]).contains("past the end"));
    assert!(refusal(&server(), 8, &["numa0"]).contains("not in this one"));
}
