//! Closures on CPU streams, and the rules that keep the uses of a buffer apart.

use std::sync::mpsc::channel;
use std::thread;

use streamwire::{CpuStream, StreamExt};

use crate::kit::*;

const SLOW: Duration = Duration::from_millis(5);

pub fn cases() -> Vec<Case> {
    vec![
        case!(closures_and_transfers_run_in_order).cpu().data_path(),
        case!(a_panic_fails_what_is_queued_behind_it).cpu().data_path(),
        case!(cpu_streams_wait_for_each_other).cpu(),
        case!(a_host_buffer_orders_its_streams).cpu(),
        case!(a_buffer_in_use_is_busy).cpu(),
        case!(a_forgotten_request_keeps_its_memory).cpu(),
    ]
}

fn closures_and_transfers_run_in_order(rank: &Rank) -> Outcome {
    for len in [1, LONG] {
        let (values, on, gate) = (Buffer::from(vec![0u32; len]), rank.on(&rank.cpu), Gate::new(rank)?);
        gate.stall(rank, Order::Cpu)?;
        let step = rank.rank() as u32 + 1;
        for _ in 0..5 {
            if !rank.leads() {
                on.recv(&values, 0, 0)?;
            }
            rank.cpu.run(values.writes(), move |values| {
                values.iter_mut().for_each(|value| *value = *value * 4 + step)
            })?;
            on.send(&values, rank.peer(), 0)?;
            if rank.leads() {
                on.recv(&values, 1, 0)?;
            }
        }
        gate.open();
        assert!(values.read()?.iter().all(|&value| value == 0x66666));
    }
    Ok(())
}

fn a_panic_fails_what_is_queued_behind_it(rank: &Rank) -> Outcome {
    for len in [INLINE, LONG] {
        let (buffer, gate) = (rank.filled(Kind::Vec, len, rank.rank() as u32)?, Gate::new(rank)?);
        if rank.leads() {
            gate.stall(rank, Order::Cpu)?;
            // Unlike `panic!`, this prints nothing.
            rank.cpu.run(buffer.writes(), |_| std::panic::resume_unwind(Box::new("on purpose")))?;
            rank.on(&rank.cpu).send(&buffer, 1, 0)?;
            gate.open();
            assert_fails(rank.cpu.synchronize(), &[ErrorKind::Aborted], "on purpose");
        } else {
            assert_fails(rank.recv(&buffer, 0, 0), &[ErrorKind::Aborted], "rank 0");
            assert_holds(&buffer, 1)?;
        }
        rank.transfer(End { kind: Kind::Vec, ..rank.usual_end() }, &buffer, 1, false)?;
        assert_holds(&buffer, 0)?;
    }
    Ok(())
}

fn cpu_streams_wait_for_each_other(rank: &Rank) -> Outcome {
    let (other, (log, steps)) = (CpuStream::new()?, channel());
    let step = |number: u64| {
        let log = log.clone();
        move |()| {
            // Steps that did not wait for each other would finish in reverse.
            thread::sleep(SLOW * (5 - number as u32));
            log.send(number).expect("the case is listening");
        }
    };
    rank.cpu.run((), step(0))?;
    rank.cpu.host_task(&other, (), step(1))?;
    rank.cpu.run((), step(2))?;
    other.wait_for(&rank.cpu)?;
    other.run((), step(3))?;
    other.synchronize()?;
    assert_eq!(steps.try_iter().collect::<Vec<_>>(), [0, 1, 2, 3]);
    Ok(())
}

fn a_host_buffer_orders_its_streams(rank: &Rank) -> Outcome {
    let (other, seed) = (CpuStream::new()?, rank.rank() as u32);
    for (end, len) in rank.main_ends().into_iter().flat_map(|end| [(end, INLINE), (end, LONG)]) {
        rank.trying((end, len));
        let (buffer, copy) = (rank.blank(end.kind, len)?, rank.blank(Kind::Vec, len)?);
        other.run(buffer.writes(), move |bytes| {
            thread::sleep(SLOW);
            bytes.copy_from_slice(&pattern(len, seed));
        })?;
        let pending = if rank.leads() {
            rank.at(end).send(&buffer, 1, 0)?
        } else {
            rank.at(end).recv(&buffer, 0, 0)?
        };
        let unfinished = if end.blocking { Some(pending) } else { pending.finish().map(|_| None)? };
        other.run((buffer.writes(), copy.writes()), |(bytes, copy)| bytes.swap_with_slice(copy))?;
        assert_holds(&copy, 0)?;
        unfinished.map(|pending| pending.finish()).transpose()?;
    }
    Ok(())
}

fn a_buffer_in_use_is_busy(rank: &Rank) -> Outcome {
    const BUSY: &[ErrorKind] = &[ErrorKind::Busy];
    let (buffer, peer) = (rank.blank(Kind::Vec, 16)?, rank.peer());
    let (front, back) = (buffer.slice(..8)?, buffer.slice(8..)?);
    let guard = front.read()?;
    assert_fails(rank.irecv(&buffer, peer, 0), BUSY, "guard");
    assert_fails(rank.cpu.run(front.writes(), |_| {}), BUSY, "guard");
    assert_eq!(buffer.read()?[0], guard[0]);
    drop(guard);
    assert_fails(rank.cpu.run((front.reads(), buffer.writes()), |_| {}), BUSY, "closure");

    let request = rank.irecv(&front, peer, 0)?;
    assert_fails(buffer.read(), BUSY, "irecv");
    assert_fails(rank.on(&rank.cpu).send(&buffer.slice(7..9)?, peer, 0), BUSY, "irecv");
    back.write()?.fill(3);
    rank.side.meet()?;
    rank.send(&back, peer, 0)?;
    request.wait()?;
    assert_eq!(buffer.to_vec()?, [3; 16]);
    Ok(())
}

/// The memory would be used again at once if it were freed.
fn a_forgotten_request_keeps_its_memory(rank: &Rank) -> Outcome {
    let (peer, data) = (rank.peer(), rank.filled(Kind::Vec, LONG, 1)?);
    let into = rank.blank(Kind::Vec, LONG)?;
    std::mem::forget(rank.irecv(&into, peer, 0)?);
    assert_fails(into.read(), &[ErrorKind::Busy], "irecv");
    drop(into);
    let bystander = rank.blank(Kind::Vec, LONG)?;
    rank.side.meet()?;
    rank.send(&data, peer, 0)?;
    rank.barrier()?;
    assert_blank(&bystander)
}
