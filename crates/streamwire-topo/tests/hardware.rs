//! The tests that need hwloc, NUMA calls or a GPU. Each shows as ignored where that is missing.

use cudarc::driver::{CudaContext, result, sys};
use libtest_mimic::{Arguments, Trial};
use memmap2::MmapMut;
use serde_json::json;
use streamwire_topo::{Kind, LinkKind, Node, Policy, Source, Topology};

const MIB: usize = 1 << 20;

fn main() {
    let has_hwloc = !live().notes().iter().any(|note| note.contains("shown flat"));
    // SAFETY: with no pages and no pointers, the calls only tell whether they are allowed.
    let has_numa = unsafe {
        libc::syscall(libc::SYS_move_pages, 0, 0, 0, 0, 0, 0) == 0
            && libc::syscall(libc::SYS_get_mempolicy, 0, 0, 0, 0, 0) == 0
    };
    // SAFETY: this only tries to load the driver's library.
    let has_gpu =
        unsafe { sys::is_culib_present() } && CudaContext::device_count().is_ok_and(|count| count > 0);
    let trial = |name: &str, can_run: bool, test: fn()| {
        let run = move || {
            test();
            Ok(())
        };
        Trial::test(name, run).with_ignored_flag(!can_run)
    };
    let trials = vec![
        trial("hwloc_gives_the_numa_nodes", has_hwloc, hwloc_gives_the_numa_nodes),
        trial("pages_go_where_they_are_bound", has_numa, pages_go_where_they_are_bound),
        trial("nodes_outside_the_cpuset_are_passed_over", has_numa, nodes_outside_the_cpuset_are_passed_over),
        trial("measured_figures_outlast_a_refresh", true, measured_figures_outlast_a_refresh),
        trial("gpu_is_what_cuda_sees", has_gpu, gpu_is_what_cuda_sees),
        trial("gpu_takes_managed_memory", has_gpu, gpu_takes_managed_memory),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn live() -> Topology {
    Topology::live().unwrap()
}

fn own_memory(live: &Topology) -> &Node {
    let cpu = live.all(Kind::Cpu).find(|cpu| !cpu.cores.is_empty()).unwrap();
    live.nearest(&cpu.id, Kind::Memory).unwrap().into_iter().find(|memory| memory.numa.is_some()).unwrap()
}

fn runs(topology: &Topology, address: *const u8, len: usize) -> Vec<(&str, usize)> {
    topology
        .locate(address, len)
        .unwrap()
        .into_iter()
        .map(|(memory, bytes)| (memory.map_or("none", |memory| &memory.id), bytes))
        .collect()
}

/// The kernel's own account of a mapping's policy.
fn policy_of(map: &MmapMut) -> i32 {
    const MPOL_F_ADDR: usize = 2;
    let mut mode = -1;
    // SAFETY: the pointer is to a local, and no mask is asked for.
    unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, 0usize, 0usize, map.as_ptr(), MPOL_F_ADDR)
    };
    mode
}

fn hwloc_gives_the_numa_nodes() {
    let live = live();
    for number in live.all(Kind::Memory).filter_map(|memory| memory.numa).filter(|&number| number > 0) {
        assert!(std::path::Path::new(&format!("/sys/devices/system/node/node{number}")).exists());
    }
    assert!(
        own_memory(&live).capacity.is_some_and(|bytes| bytes.value > 0 && bytes.source == Source::Reported)
    );
}

fn pages_go_where_they_are_bound() {
    let live = live();
    let id = &*own_memory(&live).id;
    for (policy, mode) in [
        (Policy::Strict, libc::MPOL_BIND),
        (Policy::Preferred, libc::MPOL_PREFERRED),
        (Policy::Interleaved, libc::MPOL_INTERLEAVE),
    ] {
        let mut map = MmapMut::map_anon(2 * MIB).unwrap();
        map.advise(memmap2::Advice::NoHugePage).ok();
        live.bind(map[1..].as_ptr(), map.len() - 2, &[id, id], policy).unwrap();
        assert_eq!(policy_of(&map), mode);
        map[..MIB].fill(7);
        live.migrate(map.as_ptr(), map.len(), &[id], policy).unwrap();
        assert_eq!(runs(&live, map[5..].as_ptr(), map.len() - 8), [(id, MIB - 5), ("none", MIB - 3)]);
        assert!(map[..MIB].iter().all(|&byte| byte == 7));
    }
    assert_eq!(runs(&live, std::ptr::null(), 0), []);
    let errors = [
        live.locate(std::ptr::null(), 1).unwrap_err(),
        live.bind(std::ptr::null(), 1, &[id], Policy::Strict).unwrap_err(),
    ];
    assert!(errors.iter().all(|error| error.to_string().contains("not all mapped")), "{errors:?}");
}

fn nodes_outside_the_cpuset_are_passed_over() {
    let nodes = json!([
        {"id": "absent", "kind": "memory", "numa": 1000},
        {"id": "here", "kind": "memory", "numa": own_memory(&live()).numa},
        {"id": "gpu.mem", "kind": "memory", "memory": "device"},
    ]);
    let machine = Topology::parse(&json!({"nodes": nodes, "links": []}).to_string()).unwrap();
    let mut map = MmapMut::map_anon(MIB).unwrap();
    let bind = |memories: &[&str]| {
        machine.bind(map.as_ptr(), MIB, memories, Policy::Strict).map_err(|error| error.to_string())
    };
    assert!(bind(&["absent"]).unwrap_err().contains("no memory that this process is allowed"));
    assert!(bind(&["gpu.mem"]).unwrap_err().contains("only managed memory"));
    bind(&["absent", "here"]).unwrap();
    map.fill(1);
    assert_eq!(runs(&machine, map.as_ptr(), MIB), [("here", MIB)]);
}

fn measured_figures_outlast_a_refresh() {
    let mut live = live();
    live.measure().unwrap();
    let measured = |live: &Topology| {
        live.links()
            .iter()
            .filter(|link| link.bandwidth.source == Source::Measured)
            .cloned()
            .collect::<Vec<_>>()
    };
    let before = measured(&live);
    assert!(
        before.iter().any(|link| link.kind == LinkKind::Memory && link.latency.source == Source::Measured),
        "{live}"
    );
    live.refresh().unwrap();
    assert_eq!(measured(&live), before);
}

/// The node of the GPU that is CUDA's first.
fn first_gpu<'a>(live: &'a Topology, context: &CudaContext) -> &'a Node {
    let digits: String =
        context.uuid().unwrap().bytes.iter().map(|&byte| format!("{:02x}", byte as u8)).collect();
    let is_it = |gpu: &&Node| gpu.uuid.as_ref().is_some_and(|uuid| uuid.replace('-', "").ends_with(&digits));
    live.all(Kind::Gpu).find(is_it).unwrap_or_else(|| panic!("GPU {digits} is not in:\n{}", live.to_json()))
}

fn gpu_is_what_cuda_sees() {
    let (live, context) = (live(), CudaContext::new(0).unwrap());
    let memory = live.nearest(&first_gpu(&live, &context).id, Kind::Memory).unwrap()[0];
    let (ours, theirs) = (memory.capacity.unwrap().value, result::mem_get_info().unwrap().1 as u64);
    assert!(ours.abs_diff(theirs) < theirs / 20, "{ours} and {theirs}");
}

fn gpu_takes_managed_memory() {
    const LEN: usize = 8 * MIB;
    let (live, context) = (live(), CudaContext::new(0).unwrap());
    let (on_gpu, on_host) = (format!("{}.mem", first_gpu(&live, &context).id), &*own_memory(&live).id);
    // SAFETY: the context is current, and the process ends before the memory is missed.
    let [managed, plain] = unsafe {
        [result::malloc_managed(LEN, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL), result::malloc_sync(LEN)]
    };
    let [managed, plain] = [managed, plain].map(|address| address.unwrap() as *mut u8);
    // SAFETY: the CPU can address managed memory, and no kernel uses it.
    let data = unsafe { std::slice::from_raw_parts_mut(managed, LEN) };
    data.fill(7);
    let is_on_gpu =
        || runs(&live, managed, LEN).iter().map(|&(id, bytes)| (id == on_gpu, bytes)).collect::<Vec<_>>();

    live.bind(managed, LEN, &[&on_gpu], Policy::Preferred).unwrap();
    let (mut preferred, which) = (-2, sys::CUmem_range_attribute::CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION);
    // SAFETY: the attribute is a 32-bit number.
    unsafe { sys::cuMemRangeGetAttribute((&raw mut preferred).cast(), 4, which, managed as u64, LEN) }
        .result()
        .unwrap();
    assert_eq!((preferred, runs(&live, managed, LEN)), (0, vec![("none", LEN)]));
    live.migrate(managed, LEN, &[&on_gpu, on_host], Policy::Strict).unwrap();
    assert_eq!(is_on_gpu(), [(true, LEN)]);
    live.migrate(managed, LEN, &[&on_gpu, on_host], Policy::Interleaved).unwrap();
    assert_eq!(is_on_gpu(), [true, false, true, false].map(|side| (side, 2 * MIB)));
    live.migrate(managed, LEN, &[on_host], Policy::Preferred).unwrap();
    assert_eq!(is_on_gpu(), [(false, LEN)]);
    assert!(data.iter().all(|&byte| byte == 7));

    assert_eq!(runs(&live, plain, LEN), [(&*on_gpu, LEN)]);
    assert!(
        live.bind(plain, LEN, &[on_host], Policy::Strict)
            .unwrap_err()
            .to_string()
            .contains("stays on its GPU")
    );
}
