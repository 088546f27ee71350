//! Transfers among the program's own kernels and driver calls.

use std::thread;

use streamwire::StreamExt;

use crate::harness::setup::{Network, Setup};
use crate::kit::*;

const SLOW: Duration = Duration::from_millis(2);

/// With no RDMA card, `gpudirect` has UCX queue copies, which such a call would hold up.
fn may_block_cuda(setup: &Setup) -> bool {
    !setup.threads() && setup.network != Network::GpuDirect
}

pub fn cases() -> Vec<Case> {
    vec![
        case!(slow_kernels_around_every_transfer).gpu().data_path(),
        case!(no_sm_finishes_while_every_sm_is_held)
            .gpu()
            .needs(|setup| setup.no_sm() && !setup.takes_turns()),
        // A thread that blocks in the driver can keep the other threads of its process out of it.
        case!(freeing_while_a_receive_is_parked).gpu().data_path().needs(may_block_cuda),
        case!(loading_a_module_while_a_receive_is_parked).gpu().data_path().needs(may_block_cuda),
        case!(host_tasks_run_between_kernels).gpu(),
        case!(streams_wait_for_each_other).gpu(),
        case!(a_device_buffer_orders_its_streams).gpu(),
        // Threads of one process share the legacy stream.
        case!(default_streams_carry_transfers).gpu().needs(|setup| !setup.threads()),
    ]
}

/// One buffer serves every round, so a transfer that runs early or late spoils a check. The gate shows that the
/// calls return before any of it runs.
fn slow_kernels_around_every_transfer(rank: &Rank) -> Outcome {
    let Gpu { stream, kernels, .. } = rank.gpu();
    let (on, wrong) = (rank.on(stream), rank.alloc::<u32>(1, Memory::Device)?);
    for (kind, len) in [(Kind::Raw, 16), (Kind::Raw, LONG), (Kind::Pool, LONG)] {
        let (buffer, gate) = (rank.blank(kind, len)?, Gate::new(rank)?);
        // The first pass maps memory and grows pools, which is kept out of the time that the gate has.
        for gate in [None, Some(gate)] {
            rank.trying((kind, len, gate.is_some()));
            rank.side.meet()?;
            gate.iter().try_for_each(|gate| gate.stall(rank, Order::Cuda))?;
            for round in 0..4 {
                let (calls_first, blocking) = (rank.leads() == (round % 2 == 0), round < 2);
                if !calls_first {
                    rank.side.meet()?;
                }
                kernels.fill(stream, &buffer, if rank.leads() { round } else { 99 }, SLOW)?;
                match (rank.leads(), blocking) {
                    (true, true) => on.send(&buffer, 1, round)?,
                    (true, false) => drop(on.isend(&buffer, 1, round)?.wait()?),
                    (false, true) => drop(on.recv(&buffer, 0, round)?),
                    (false, false) => drop(on.irecv(&buffer, 0, round)?.wait()?),
                }
                kernels.verify(stream, &buffer, round, SLOW * (round % 2), &wrong)?;
                if calls_first {
                    rank.side.meet()?;
                }
            }
            gate.into_iter().for_each(Gate::open);
            rank.drain(Order::Cuda)?;
            assert_eq!(wrong.to_vec()?, [0], "kernels saw wrong bytes");
        }
        rank.side.meet()?;
    }
    Ok(())
}

fn no_sm_finishes_while_every_sm_is_held(rank: &Rank) -> Outcome {
    for (len, send_first) in [(16, true), (16, false), (1 << 20, true), (1 << 20, false)] {
        rank.trying((len, send_first));
        let (buffer, gate) = (rank.blank(Kind::Raw, len)?, Gate::new(rank)?);
        rank.side.meet()?;
        // A first transfer maps and pins memory, which is kept out of the time that the gate has.
        rank.transfer(rank.usual_end(), &buffer, 0, send_first)?;
        buffer.copy_from(&pattern(len, rank.rank() as u32))?;
        rank.side.meet()?;
        if rank.leads() {
            gate.hold_every_sm(rank, &rank.gpu().second_stream)?;
        }
        rank.side.meet()?;
        rank.transfer(rank.usual_end(), &buffer, 1, send_first)?;
        rank.side.meet()?;
        gate.open();
        rank.gpu().second_stream.synchronize()?;
        assert_holds(&buffer, 0)?;
    }
    Ok(())
}

/// Rank 1 calls `blocker` with a receive parked. The message must arrive without that thread's help.
fn block_while_parked(rank: &Rank, blocker: impl Fn() -> Outcome) -> Outcome {
    for (kind, len) in [(Kind::Raw, 16), (Kind::Raw, LONG), (Kind::Pool, LONG), (Kind::Vec, LONG)] {
        rank.trying((kind, len));
        let (buffer, end) = (rank.filled(kind, len, rank.rank() as u32)?, End { kind, ..rank.usual_end() });
        if rank.leads() {
            rank.side.meet()?;
            thread::sleep(Duration::from_millis(20));
            rank.at(end).send(&buffer, 1, 0)?.finish()?;
        } else {
            let pending = rank.at(end).recv(&buffer, 0, 0)?;
            rank.side.meet()?;
            blocker()?;
            pending.finish()?;
        }
        assert_holds(&buffer, 0)?;
        rank.side.meet()?;
    }
    Ok(())
}

fn freeing_while_a_receive_is_parked(rank: &Rank) -> Outcome {
    block_while_parked(rank, || rank.gpu().with_allocation(4 << 20, |_| Ok(())))
}

fn loading_a_module_while_a_receive_is_parked(rank: &Rank) -> Outcome {
    let (gpu, scratch) = (rank.gpu(), rank.blank(Kind::Raw, 64)?);
    block_while_parked(rank, || {
        let kernels = Kernels::load(&gpu.context)?;
        kernels.fill(&gpu.second_stream, &scratch, 4, Duration::ZERO)?;
        assert_holds(&scratch, 4)
    })
}

fn host_tasks_run_between_kernels(rank: &Rank) -> Outcome {
    let Gpu { stream, .. } = rank.gpu();
    let (before, after) = (Gate::new(rank)?, Gate::new(rank)?);
    let (started, has_started) = std::sync::mpsc::channel();
    let (finish, may_finish) = std::sync::mpsc::channel::<()>();
    rank.side.meet()?;
    before.stall(rank, Order::Cuda)?;
    stream.host_task(&rank.cpu, (), move |()| {
        started.send(()).expect("the case is listening");
        may_finish.recv().expect_err("nothing is sent");
    })?;
    after.stall(rank, Order::Cuda)?;
    assert!(
        has_started.recv_timeout(10 * SLOW).is_err(),
        "the task ran before the kernel ahead of it was over"
    );
    before.open();
    has_started.recv_timeout(Duration::from_secs(5))?;
    thread::sleep(10 * SLOW);
    assert!(!after.is_reached(), "a kernel ran before the task ahead of it was over");
    drop(finish);
    assert!(eventually(|| after.is_reached()));
    after.open();
    Ok(rank.drain(Order::Cuda)?)
}

fn streams_wait_for_each_other(rank: &Rank) -> Outcome {
    for (leader, follower) in [(Order::Cpu, Order::Cuda), (Order::Cuda, Order::Cpu)] {
        rank.trying((leader, follower));
        let (ahead, behind, cuda) = (Gate::new(rank)?, Gate::new(rank)?, &rank.gpu().stream);
        rank.side.meet()?;
        ahead.stall(rank, leader)?;
        if leader == Order::Cpu { cuda.wait_for(&rank.cpu) } else { rank.cpu.wait_for(cuda) }?;
        behind.stall(rank, follower)?;
        thread::sleep(10 * SLOW);
        assert!(!behind.is_reached(), "the stream did not wait");
        ahead.open();
        assert!(eventually(|| behind.is_reached()));
        behind.open();
        rank.drain(follower)?;
        rank.side.meet()?;
    }
    Ok(())
}

fn a_device_buffer_orders_its_streams(rank: &Rank) -> Outcome {
    let Gpu { stream, second_stream, kernels, .. } = rank.gpu();
    let (buffer, wrong) = (rank.blank(Kind::AllocDevice, LONG)?, rank.alloc::<u32>(1, Memory::Device)?);
    for (seed, &order) in (0..).zip(rank.orders()) {
        rank.trying(order);
        rank.side.meet()?;
        kernels.fill(second_stream, &buffer, if rank.leads() { seed } else { 99 }, SLOW)?;
        let end = End { order, kind: Kind::AllocDevice, blocking: true };
        let pending = if rank.leads() {
            rank.at(end).send(&buffer, 1, 0)?
        } else {
            rank.at(end).recv(&buffer, 0, 0)?
        };
        kernels.verify(second_stream, &buffer, seed, Duration::ZERO, &wrong)?;
        kernels.fill(second_stream, &buffer, 98, Duration::ZERO)?;
        pending.finish()?;
        assert_eq!(wrong.to_vec()?, [0]);
        assert_holds(&buffer, 98)?;
    }
    let _guard = buffer.write_on(stream)?;
    assert_fails(rank.send(&buffer, rank.peer(), 0), &[ErrorKind::Busy], "guard");
    assert_fails(buffer.read(), &[ErrorKind::Invalid], "device memory");
    Ok(())
}

fn default_streams_carry_transfers(rank: &Rank) -> Outcome {
    let (Gpu { context, kernels, .. }, peer) = (rank.gpu(), rank.peer());
    for (stream, len) in [context.default_stream(), context.per_thread_stream()]
        .iter()
        .flat_map(|one| [(one, INLINE), (one, LONG)])
    {
        rank.trying((stream.cu_stream(), len));
        let (data, into) = (rank.blank(Kind::Raw, len)?, rank.blank(Kind::Raw, len)?);
        rank.side.meet()?;
        kernels.fill(stream, &data, rank.rank() as u32, SLOW)?;
        rank.on(stream).exchange([(&data, peer, 0)], [(&into, peer, 0)])?;
        assert_holds(&into, peer as u32)?;
    }
    Ok(())
}
