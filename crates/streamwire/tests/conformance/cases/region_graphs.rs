//! One-sided calls in graphs, and in the program's kernels.

use ErrorKind::{Busy, Closed, Invalid, PeerLost, Timeout};
use cudarc::driver::{LaunchConfig, PushKernelArg};
use streamwire::{Region, Remote};

use super::graphs::{foreign, replay};
use crate::harness::setup::Setup;
use crate::kit::*;

pub fn cases() -> Vec<Case> {
    let links = |setup: &Setup| setup.is_local() && !setup.no_sm();
    let cases = [
        case!(a_graph_puts_gets_and_waits_at_each_replay).data_path(),
        case!(a_wait_in_a_graph_ends_with_its_timeout),
        case!(a_wait_in_a_graph_ends_with_its_peer).ending(Ending::Death),
        case!(a_graph_cannot_touch_a_closed_region),
        case!(kernels_put_get_and_wait).needs(links),
        case!(a_kernels_wrong_access_touches_nothing).needs(links),
        case!(a_kernels_wait_for_a_signal_ends_with_its_timeout).needs(links),
        case!(a_kernels_wait_for_a_signal_ends_with_its_peer).needs(links).ending(Ending::Death),
        case!(a_kernel_cannot_touch_a_closed_region).needs(links),
        case!(kernels_get_no_handle_for_what_they_cannot_reach),
    ];
    cases.map(Case::gpu).into()
}

/// Each rank writes a new pattern, puts it, checks the peer's, and gets its own back to check that too.
fn a_graph_puts_gets_and_waits_at_each_replay(rank: &Rank) -> Outcome {
    let (Gpu { stream, kernels, .. }, calls) = (rank.gpu(), rank.ordered(Order::Cuda));
    for (len, is_foreign) in [(16, false), (16, true), (70_000, false), (70_000, true)] {
        rank.trying((len, is_foreign));
        let [memory, data, back] = [(); 3].map(|()| rank.blank(Kind::Raw, len));
        let (memory, data, back, tallies) =
            (memory?, data?, back?, [rank.tally()?, rank.tally()?, rank.tally()?]);
        let ((region, remote), replays) = (rank.swap_regions(&memory, 2)?, rank.rounds(100));
        let round = || {
            kernels.step(stream, &data, true, &tallies[0])?;
            calls.put(&remote, &data, 0, Some(0))?;
            calls.wait(&region, 0, 1, rank.peer())?;
            kernels.step(stream, &memory, false, &tallies[1])?;
            calls.get(&remote, &back, 0)?;
            kernels.step(stream, &back, false, &tallies[2])?;
            calls.signal(&remote, 1)?;
            calls.flush(&remote)?;
            Outcome::Ok(calls.wait(&region, 1, 1, ANY)?)
        };
        if is_foreign {
            let graph = foreign(rank, round)?;
            rank.side.meet()?;
            replay(rank, replays, || Ok(graph.launch()?))?;
            rank.drain(Order::Cuda)?;
            rank.side.meet()?;
        } else {
            let graph = Graph::capture(stream, round)?;
            rank.side.meet()?;
            replay(rank, replays, || Ok(graph.launch(stream)?))?;
            rank.drain(Order::Cuda)?;
            rank.side.meet()?;
        }
        tallies
            .iter()
            .try_for_each(|tally| tally.to_vec().map(|tally| assert_eq!(tally[..2], [replays as u32, 0])))?;
        rank.side.meet()?;
    }
    Ok(())
}

fn a_wait_in_a_graph_ends_with_its_timeout(rank: &Rank) -> Outcome {
    let (stream, (region, _remote)) = (&rank.gpu().stream, rank.swap_regions(&rank.blank(Kind::Raw, 1)?, 1)?);
    let wait = || Outcome::Ok(rank.ordered(Order::Cuda).within(BRIEF).wait(&region, 0, 1, ANY)?);
    let graph = Graph::capture(stream, wait)?;
    rank.side.meet()?;
    assert_fails(graph.launch(stream).and(rank.drain(Order::Cuda)), &[Timeout], "was not given in time");
    assert_fails(graph.launch(stream), &[Timeout], "was not given in time");
    rank.side.meet()?;
    let graph = foreign(rank, wait)?;
    rank.side.meet()?;
    graph.launch()?;
    assert_fails(rank.drain(Order::Cuda), &[Timeout], "was not given in time");
    rank.side.meet()
}

fn a_wait_in_a_graph_ends_with_its_peer(rank: &Rank) -> Outcome {
    let both = outliving_a_death(rank.swap_regions(&rank.blank(Kind::Raw, 1)?, 1)?);
    die_after_meeting(rank)?;
    let graph = foreign(rank, || Ok(rank.ordered(Order::Cuda).wait(&both.0, 0, 1, 0)?))?;
    graph.launch()?;
    rank.side.meet()?;
    assert_fails(rank.drain(Order::Cuda), &[PeerLost], "rank 0");
    Ok(())
}

/// Rank 0 leaves its peer time to park.
fn die_after_meeting(rank: &Rank) -> Outcome {
    if rank.leads() {
        rank.side.meet()?;
        std::thread::sleep(BRIEF);
        rank.die();
    }
    Ok(())
}

fn a_graph_cannot_touch_a_closed_region(rank: &Rank) -> Outcome {
    let (stream, memory, data) =
        (&rank.gpu().stream, rank.blank(Kind::AllocDevice, LONG)?, rank.filled(Kind::AllocDevice, LONG, 0)?);
    let (region, remote) = rank.swap_regions(&memory, 1)?;
    let put = || Outcome::Ok(rank.ordered(Order::Cuda).put(&remote, &data, 0, Some(0))?);
    let (ours, theirs) = (Graph::capture(stream, put)?, foreign(rank, put)?);
    rank.side.meet()?;
    if rank.setup.no_sm() && rank.setup.is_local() {
        assert_fails(region.close(), &[Busy], "has a graph whose copies cannot be called off");
        rank.side.meet()?;
        drop(theirs);
        assert!(eventually(|| region.close().is_ok()));
        rank.side.meet()?;
        assert_fails(ours.launch(stream), &[Closed], "revokes its key");
    } else {
        region.close()?;
        rank.side.meet()?;
        assert_fails(ours.launch(stream), &[Closed], "revokes its key");
        theirs.launch()?;
        assert_fails(rank.drain(Order::Cuda), &[Closed], "revokes its key");
        rank.side.meet()?;
    }
    rank.side.meet()?;
    assert_blank(&memory)
}

/// What `use_region` of the suite's kernels does, in each thread, warp or block.
struct Plan {
    width: u32,
    groups: u32,
    /// Of each group's share.
    len: u64,
    offset: u64,
    puts: bool,
    waits: bool,
}

/// Returns the wrong bytes, the calls that have failed, and those that were invalid, once both ranks' kernels are over.
fn run(rank: &Rank, both: &(Region, Remote), buffers: [&Buffer<u8>; 2], plan: &Plan) -> Outcome<Vec<u32>> {
    let counts = run_alone(rank, both, buffers, plan)?;
    rank.side.meet().map(|()| counts)
}

/// The ranks meet only before the launch.
fn run_alone(
    rank: &Rank,
    (region, remote): &(Region, Remote),
    [data, memory]: [&Buffer<u8>; 2],
    plan: &Plan,
) -> Outcome<Vec<u32>> {
    let (Gpu { stream, kernels, .. }, tally) = (rank.gpu(), rank.tally()?);
    let (remote, region) = (
        remote.device_handle()?,
        if plan.waits { region.device_handle()? } else { bytemuck::Zeroable::zeroed() },
    );
    let threads = plan.width * plan.groups;
    let shape = LaunchConfig {
        grid_dim: (threads.div_ceil(256), 1, 1),
        block_dim: (threads.min(256), 1, 1),
        shared_mem_bytes: 0,
    };
    let (data, memory, counts) = (data.write_on(stream)?, memory.read_on(stream)?, tally.write_on(stream)?);
    let (mut launch, acts) =
        (stream.launch_builder(&kernels.use_region), u32::from(plan.puts) | u32::from(plan.waits) << 1);
    launch
        .arg(&remote)
        .arg(&region)
        .arg(&data)
        .arg(&memory)
        .arg(&plan.len)
        .arg(&plan.offset)
        .arg(&plan.width)
        .arg(&acts)
        .arg(&counts);
    rank.side.meet()?;
    // SAFETY: these are the kernel's parameters, and each group stays within its share and three counters.
    unsafe { launch.launch(shape) }?;
    drop(counts);
    stream.synchronize()?;
    let mut counts = vec![0; 3];
    // SAFETY: the kernel is over. The buffer's own copy would report the failure that some cases are about to ask for.
    unsafe { cudarc::driver::result::memcpy_dtoh_sync(&mut counts, tally.as_ptr() as u64) }?;
    Ok(counts)
}

const ONE_PUT: Plan = Plan { width: 32, groups: 1, len: 64, offset: 0, puts: true, waits: false };

fn kernels_put_get_and_wait(rank: &Rank) -> Outcome {
    for (width, groups, len) in [(1, 40, 13), (32, 16, 1000), (256, 6, 70_000)] {
        rank.trying(width);
        let [data, memory] = [(); 2].map(|()| rank.blank(Kind::AllocDevice, groups * len));
        let (data, memory) = (data?, memory?);
        let both = rank.swap_regions(&memory, groups)?;
        let plan = Plan { width, groups: groups as u32, len: len as u64, waits: true, ..ONE_PUT };
        assert_eq!(run(rank, &both, [&data, &memory], &plan)?, [0; 3]);
        assert_holds(&memory, 9)?;
        // Each group has given its signal twice, and taken it once.
        (0..groups).try_for_each(|signal| both.0.wait(signal, 1, ANY))?;
        assert_eq!(both.0.test_any(&[0, groups - 1], 1, ANY)?, None);
        rank.side.meet()?;
    }
    Ok(rank.check()?)
}

fn a_kernels_wrong_access_touches_nothing(rank: &Rank) -> Outcome {
    let [data, memory] = [rank.blank(Kind::AllocDevice, 64)?, rank.blank(Kind::AllocDevice, 64)?];
    let both = rank.swap_regions(&memory, 1)?;
    assert_eq!(run(rank, &both, [&data, &memory], &Plan { offset: 1, ..ONE_PUT })?, [0, 0, 1]);
    assert_fails(rank.check(), &[Invalid], "out of the region's bounds");
    assert_blank(&memory)
}

fn a_kernels_wait_for_a_signal_ends_with_its_timeout(rank: &Rank) -> Outcome {
    let memory = rank.blank(Kind::AllocDevice, 64)?;
    let (region, remote) = rank.swap_regions(&memory, 1)?;
    let plan = Plan { puts: false, waits: rank.leads(), ..ONE_PUT };
    let counts = run(
        rank,
        &(region.with_timeout(BRIEF * 4), remote),
        [&rank.blank(Kind::AllocDevice, 64)?, &memory],
        &plan,
    )?;
    assert_eq!(counts, [0, rank.leads().into(), 0]);
    if rank.leads() {
        assert_fails(rank.check(), &[Timeout], "wait in a kernel");
    }
    rank.side.meet()
}

fn a_kernels_wait_for_a_signal_ends_with_its_peer(rank: &Rank) -> Outcome {
    let [data, memory] = [rank.blank(Kind::AllocDevice, 64)?, rank.blank(Kind::AllocDevice, 64)?];
    let both = outliving_a_death(rank.swap_regions(&memory, 1)?);
    die_after_meeting(rank)?;
    let plan = Plan { puts: false, waits: true, ..ONE_PUT };
    assert_eq!(run_alone(rank, &both, [&data, &memory], &plan)?, [0, 1, 0]);
    assert_fails(rank.check(), &[PeerLost], "rank 0");
    Ok(())
}

fn a_kernel_cannot_touch_a_closed_region(rank: &Rank) -> Outcome {
    let (stream, data, memory) =
        (&rank.gpu().stream, rank.blank(Kind::AllocDevice, 64)?, rank.blank(Kind::AllocDevice, 64)?);
    let ((region, remote), tally) = (rank.swap_regions(&memory, 1)?, rank.tally()?);
    let handle = remote.device_handle()?;
    rank.side.meet()?;
    region.close()?;
    rank.side.meet()?;
    let (none, pointers) = ([0u64; 8], [data.as_ptr() as u64, memory.as_ptr() as u64, tally.as_ptr() as u64]);
    let mut launch = stream.launch_builder(&rank.gpu().kernels.use_region);
    let none: streamwire::RegionHandle = bytemuck::cast(none);
    launch
        .arg(&handle)
        .arg(&none)
        .arg(&pointers[0])
        .arg(&pointers[1])
        .arg(&64u64)
        .arg(&0u64)
        .arg(&1u32)
        .arg(&1u32)
        .arg(&pointers[2]);
    // SAFETY: these are the kernel's parameters, and its one thread stays within the buffers.
    unsafe {
        launch.launch(LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 })
    }?;
    assert_fails(rank.drain(Order::Cuda), &[Closed], "revokes its key");
    rank.side.meet()?;
    assert_eq!(tally.to_vec()?, [0, 1, 0]);
    assert_blank(&memory)
}

fn kernels_get_no_handle_for_what_they_cannot_reach(rank: &Rank) -> Outcome {
    let (region, remote) = rank.swap_regions(&rank.blank(Kind::AllocHost, 1)?, 1)?;
    assert_fails(region.device_handle(), &[Invalid], "only at a region in device memory");
    assert_fails(remote.device_handle(), &[Invalid], "only device memory that is mapped");
    rank.side.meet()
}
