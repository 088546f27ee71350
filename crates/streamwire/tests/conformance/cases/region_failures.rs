//! One-sided calls that are wrong, run out of time, or lose their region or their peer.

use std::thread;

use ErrorKind::{Aborted, Busy, Closed, Invalid, PeerLost, Timeout};
use streamwire::{KEY_LEN, Layout, MAX_SIGNALS, Permission, Region, Remote};

use crate::harness::setup::Setup;
use crate::kit::*;

pub fn cases() -> Vec<Case> {
    let cheap = |setup: &Setup| !setup.gpu() || setup.threads();
    vec![
        case!(a_wrong_access_touches_nothing).data_path(),
        case!(a_key_allows_only_what_it_was_made_for),
        case!(a_damaged_or_revoked_key_is_refused),
        case!(a_host_region_is_not_lent_as_a_slice).cpu(),
        case!(device_memory_that_cannot_be_shared_is_refused).gpu(),
        case!(a_wait_that_times_out_takes_nothing).data_path(),
        case!(closing_waits_for_the_puts_in_flight).data_path(),
        case!(a_dropped_region_outlives_its_accesses),
        case!(a_signal_behind_a_failure_fails_its_wait).ranks(3),
        case!(a_failed_wait_fails_the_send_behind_it),
        case!(a_close_ends_the_waits_for_its_signals),
        case!(a_close_ends_the_ranks_waits_for_itself).ranks(1),
        case!(a_close_that_times_out_fails_the_wait_for_its_signal).ranks(3).cpu(),
        case!(a_death_after_detaching_ends_the_waits_for_any).ranks(3).cpu().ending(Ending::Death),
        case!(a_death_ends_waits_and_accesses).ending(Ending::Death).needs(cheap),
        case!(a_copier_that_is_held_up_times_out)
            .gpu()
            .needs(|setup| !setup.is_local() && !setup.threads())
            .configure(|config| config.copier_timeout = Some(Duration::from_millis(300))),
    ]
}

fn a_wrong_access_touches_nothing(rank: &Rank) -> Outcome {
    let kind = rank.usual_end().kind;
    let (memory, data) = (rank.blank(kind, 100)?, rank.blank(kind, 10)?);
    let ((region, remote), filled) = (rank.swap_regions(&memory, 2)?, rank.filled(kind, 10, 0)?);
    let twice = Layout::indexed::<u8>(&[0, 4], 5)?;
    for calls in rank.orders().iter().map(|&order| rank.ordered(order)) {
        for offset in [91, 101, usize::MAX - 5, usize::MAX] {
            assert_fails(
                calls.put(&remote, &filled, offset, Some(0)),
                &[Invalid],
                "out of bounds: the region has 100",
            );
            assert_fails(calls.get(&remote, &data, offset), &[Invalid], "out of bounds");
        }
        assert_fails(
            calls.put(&remote, &filled, &Layout::indexed::<u8>(&[0, 96], 5)?, None),
            &[Invalid],
            "out of bounds",
        );
        assert_fails(calls.put(&remote, &filled, (usize::MAX, &twice), None), &[Invalid], "out of bounds");
        assert_fails(calls.put(&remote, &filled, &twice, None), &[Invalid], "overlaps itself");
        assert_fails(calls.get(&remote, &data.select(&twice)?, 0), &[Invalid], "overlaps itself");
        assert_fails(
            calls.put(&remote, &filled, &Layout::indexed::<u8>(&[0], 9)?, None),
            &[Invalid],
            "layout 9",
        );
        assert_fails(calls.get(&remote, &data.read_only(), 0), &[Invalid], "read-only");
        assert_fails(calls.put(&remote, &filled, 0, Some(2)), &[Invalid], "no signal 2: the region has 2");
        assert_fails(calls.signal(&remote, usize::MAX), &[Invalid], "no signal");
        assert_fails(calls.wait(&region, 2, 1, ANY), &[Invalid], "no signal 2");
        assert_fails(calls.wait(&region, 0, 1, 2), &[Invalid], "no rank 2");
    }
    assert_fails(region.wait_any(&[], 1, ANY), &[Invalid], "empty");
    assert_fails(rank.register(&memory, Permission::Read, MAX_SIGNALS + 1), &[Invalid], "65536 signals");
    assert_fails(rank.register(&memory.select(&twice)?, Permission::Read, 0), &[Invalid], "not contiguous");
    remote.signal(1)?;
    assert_eq!(region.wait_any(&[0, 1], 1, ANY)?, 1);
    assert_blank(&memory).and(assert_blank(&data)).and(rank.side.meet())
}

fn a_key_allows_only_what_it_was_made_for(rank: &Rank) -> Outcome {
    let memory = rank.filled(rank.usual_end().kind, INLINE, 1)?;
    assert_fails(rank.register(&memory.read_only(), Permission::Write, 0), &[Invalid], "read-only");
    let regions = [
        rank.register(&memory.read_only(), Permission::Read, 0)?,
        rank.register(&memory, Permission::Write, 0)?,
    ];
    let [reader, writer] =
        [0, 1].map(|index| rank.share_key(1, Some(&regions[index])).and_then(|key| Ok(rank.attach(&key)?)));
    let (reader, writer, mut bytes) = (reader?, writer?, [0u8; INLINE]);
    assert_eq!([reader.permission(), writer.permission()], [Permission::Read, Permission::Write]);
    assert_fails(reader.put(&bytes, 0), &[Invalid], "no permission to write");
    assert_fails(writer.get(&mut bytes, 0), &[Invalid], "no permission to read");
    assert_eq!(bytes, [0; INLINE]);
    reader.get(&mut bytes, 0)?;
    assert_same(&bytes, &pattern(INLINE, 1));
    rank.side.meet()
}

fn a_damaged_or_revoked_key_is_refused(rank: &Rank) -> Outcome {
    let (End { order, kind, .. }, mut key) = (rank.usual_end(), [0; KEY_LEN]);
    let (memory, data) = (rank.blank(kind, INLINE)?, rank.filled(kind, INLINE, 0)?);
    let (region, remote) = rank.swap_regions(&memory, 1)?;
    rank.exchange([(region.key(), rank.peer(), 0)], [(&mut key, rank.peer(), 0)])?;
    for bit in 0..8 * KEY_LEN {
        let mut damaged = key;
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert_fails(rank.attach(&damaged), &[Invalid], "attach: the key is damaged");
    }
    [&[][..], &key[1..], &[&key[..], &[0]].concat()]
        .iter()
        .for_each(|key| drop(assert_fails(rank.attach(key), &[Invalid], "damaged")));

    // Whoever guesses a key can get its checksum right, but not its secret.
    let mut guess = key;
    guess[24] ^= 1;
    guess[KEY_LEN - 8..].fill(0);
    let checksum = blake3::hash(&guess);
    guess[KEY_LEN - 8..].copy_from_slice(&checksum.as_bytes()[..8]);
    assert_fails(rank.attach(&guess), &[Invalid], "not that of any region");

    rank.side.meet()?;
    region.close().and_then(|()| region.close())?;
    rank.side.meet()?;
    assert_fails(rank.attach(&key), &[Closed], "revokes its key");
    assert_fails(rank.ordered(order).put(&remote, &data, 0, None), &[Closed], "revokes its key");
    assert_fails(remote.signal(0), &[Closed], "revokes its key");
    assert_fails(rank.ordered(order).wait(&region, 0, 1, ANY), &[Closed], "the region is closed");
    rank.side.meet()?;
    assert_blank(&memory)
}

fn a_host_region_is_not_lent_as_a_slice(rank: &Rank) -> Outcome {
    let memory = rank.blank(Kind::Vec, INLINE)?;
    let guard = memory.read()?;
    assert_fails(rank.register(&memory, Permission::Write, 0), &[Busy], "a guard");
    let readable = rank.register(&memory, Permission::Read, 0)?;
    drop(guard);
    assert_fails(memory.write(), &[Busy], "a region");
    drop(readable);
    let region = rank.register(&memory.slice(..10)?, Permission::Write, 0)?;
    assert_fails(memory.read(), &[Busy], "a region");
    assert_fails(rank.cpu.run(memory.reads(), |_| ()), &[Busy], "a region");
    memory.slice(10..)?.write()?.fill(BLANK);
    region.close()?;
    assert_eq!(memory.read()?[0], BLANK);
    Ok(())
}

fn device_memory_that_cannot_be_shared_is_refused(rank: &Rank) -> Outcome {
    let error = assert_fails(
        rank.register(&rank.blank(Kind::Pool, LONG)?, Permission::Read, 0),
        &[Invalid],
        "cudaMallocAsync",
    );
    assert!(error.to_string().contains("use alloc"), "{error}");
    Ok(())
}

fn a_wait_that_times_out_takes_nothing(rank: &Rank) -> Outcome {
    let (region, remote) = rank.swap_regions(&rank.blank(rank.usual_end().kind, 1)?, 1)?;
    for &order in rank.orders() {
        rank.trying(order);
        let calls = rank.ordered(order);
        calls.signal(&remote, 0)?;
        let waited =
            rank.ordered(order).within(BRIEF).wait(&region, 0, 2, rank.peer()).and(rank.drain(order));
        assert_eq!(assert_fails(waited, &[Timeout], "wait for a signal from rank").peer(), Some(rank.peer()));
        rank.side.meet()?;
        calls.signal(&remote, 0)?;
        calls.wait(&region, 0, 2, rank.peer())?;
        rank.drain(order)?;
        rank.side.meet()?;
    }
    Ok(())
}

fn closing_waits_for_the_puts_in_flight(rank: &Rank) -> Outcome {
    let (End { order, kind, .. }, gate) = (rank.usual_end(), Gate::new(rank)?);
    let (memory, data) = (rank.blank(kind, LONG)?, rank.filled(kind, LONG, 1)?);
    let (region, remote) = rank.swap_regions(&memory, 0)?;
    if rank.leads() {
        gate.stall(rank, order)?;
        rank.ordered(order).put(&remote, &data, 0, None)?;
        rank.side.meet()?;
        rank.side.meet()?;
        assert!(eventually(|| remote.put(&[0u8; 0], 0).is_err()));
        gate.open();
        return Ok(rank.drain(order)?);
    }
    rank.side.meet()?;
    assert_fails(region.with_timeout(BRIEF).close(), &[Timeout], "rank 0 did not finish its accesses");
    rank.side.meet()?;
    region.close()?;
    assert_holds(&memory, 1)
}

fn a_dropped_region_outlives_its_accesses(rank: &Rank) -> Outcome {
    let End { order, kind, .. } = rank.usual_end();
    let kind = if kind == Kind::Raw { Kind::AllocDevice } else { Kind::Vec };
    let (into, gate) = (rank.blank(kind, LONG)?, Gate::new(rank)?);
    let (region, remote) = rank.swap_regions(&rank.filled(kind, LONG, rank.rank() as u32)?, 0)?;
    gate.stall(rank, order)?;
    rank.ordered(order).get(&remote, &into, 0)?;
    drop(remote);
    rank.side.meet()?;
    drop(region);
    thread::sleep(Duration::from_millis(30));
    rank.side.meet()?;
    gate.open();
    rank.drain(order)?;
    assert_holds(&into, rank.peer() as u32)
}

/// Rank 1 passes on to rank 2 what it never gets from rank 0.
fn a_signal_behind_a_failure_fails_its_wait(rank: &Rank) -> Outcome {
    let End { order, kind, .. } = rank.usual_end();
    let memory = rank.blank(kind, LONG)?;
    let region = (rank.rank() == 2).then(|| rank.register(&memory, Permission::Write, 1)).transpose()?;
    let key = rank.share_key(2, region.as_ref())?;
    for &waiter in rank.orders() {
        rank.trying(waiter);
        let remote = (rank.rank() == 1).then(|| rank.attach(&key)).transpose()?;
        rank.side.meet()?;
        if let Some(remote) = remote {
            rank.with_timeout(BRIEF).on(rank.usual_stream()).recv(&memory, 0, 0)?;
            assert_fails(
                rank.ordered(order).put(&remote, &memory, 0, Some(0)).and(rank.drain(order)),
                &[Timeout, Aborted],
                "recv from rank 0",
            );
            assert_fails(remote.signal(0), &[Aborted], "behind a failure");
        } else if let Some(region) = &region {
            assert_fails(
                rank.ordered(waiter).wait(region, 0, 1, ANY).and(rank.drain(waiter)),
                &[Aborted],
                "rank 1 gave its attachment up",
            );
            assert_eq!(region.test_any(&[0], 1, ANY)?, None);
        }
        rank.side.meet()?;
    }
    Ok(())
}

fn a_failed_wait_fails_the_send_behind_it(rank: &Rank) -> Outcome {
    let end = rank.usual_end();
    let memory = rank.blank(end.kind, LONG)?;
    let (region, _remote) = rank.swap_regions(&memory, 1)?;
    if rank.leads() {
        rank.ordered(end.order).within(BRIEF).wait(&region, 0, 1, 1)?;
        assert_fails(
            rank.at(end).send(&memory, 1, 0).and_then(|send| send.finish()),
            &[Timeout],
            "was not given in time",
        );
    } else {
        assert_fails(rank.at(end).recv(&memory, 0, 0).and_then(|recv| recv.finish()), &[Aborted], "rank 0");
    }
    rank.side.meet()
}

fn a_close_ends_the_waits_for_its_signals(rank: &Rank) -> Outcome {
    let End { order, kind, .. } = rank.usual_end();
    let ((region, remote), calls) = (rank.swap_regions(&rank.blank(kind, 1)?, 1)?, rank.ordered(order));
    if rank.leads() {
        calls.signal(&remote, 0)?;
        return Ok(rank.comm.clone().close()?);
    }
    calls.wait(&region, 0, 1, 0)?;
    rank.drain(order)?;
    assert_fails(calls.wait(&region, 0, 1, 0).and(rank.drain(order)), &[PeerLost], "rank 0 has closed");
    assert_fails(region.wait(0, 1, ANY), &[PeerLost], "rank 0 has closed");
    assert_fails(remote.signal(0), &[PeerLost, Closed], "rank 0 has closed");
    Ok(())
}

fn a_death_ends_waits_and_accesses(rank: &Rank) -> Outcome {
    let End { order, kind, .. } = rank.usual_end();
    let memory = rank.blank(kind, LONG)?;
    let both = outliving_a_death(rank.swap_regions(&memory, 1)?);
    let (region, remote) = &*both;
    if rank.leads() {
        rank.side.meet()?;
        rank.die();
    }
    rank.ordered(order).wait(region, 0, 1, ANY)?;
    rank.side.meet()?;
    // If the stream's wait has failed by now, this call is the one that reports it.
    if assert_fails(region.wait(0, 1, 0), &[PeerLost], "rank 0").to_string().contains("from any rank") {
        rank.drain(order)?;
        assert_fails(region.wait(0, 1, 0), &[PeerLost], "from rank 0");
    } else {
        assert_fails(rank.drain(order), &[PeerLost], "rank 0");
    }
    assert_fails(remote.get(&memory, 0), &[PeerLost], "rank 0");
    Ok(region.close()?)
}

/// The owner frees memory while its stream waits for the very put that its copier is asked for.
fn a_copier_that_is_held_up_times_out(rank: &Rank) -> Outcome {
    let (region, remote) = rank.swap_regions(&rank.blank(Kind::Raw, LONG)?, 1)?;
    if rank.leads() {
        rank.side.meet()?;
        thread::sleep(Duration::from_millis(100));
        let put = remote.put_signal(&pattern(LONG, 0), 0, 0).and_then(|()| remote.flush());
        assert_fails(put, &[Timeout], "copier_timeout");
    } else {
        rank.ordered(Order::Cuda).wait(&region, 0, 1, 0)?;
        rank.gpu().with_allocation(4 << 20, |_| rank.side.meet())?;
        assert_fails(rank.drain(Order::Cuda), &[Timeout], "copier_timeout");
    }
    rank.side.meet()
}

fn a_close_ends_the_ranks_waits_for_itself(rank: &Rank) -> Outcome {
    let End { order, kind, .. } = rank.usual_end();
    let region = rank.register(&rank.blank(kind, 1)?, Permission::Write, 1)?;
    let remote = rank.attach(region.key())?;
    remote.signal(0)?;
    rank.ordered(order).wait(&region, 0, 2, ANY)?;
    assert_fails(rank.comm.clone().close(), &[PeerLost], "rank 0 has closed");
    Ok(remote.flush()?)
}

/// Rank 0 attaches rank 1's region. Rank 2 only keeps a wait for any rank from being hopeless.
fn attached_by_the_first(rank: &Rank) -> Outcome<(Option<Region>, Option<Remote>)> {
    let region =
        (rank.rank() == 1).then(|| rank.register(&vec![0u8].into(), Permission::Write, 1)).transpose()?;
    let key = rank.share_key(1, region.as_ref())?;
    Ok((region, rank.leads().then(|| rank.attach(&key)).transpose()?))
}

fn a_close_that_times_out_fails_the_wait_for_its_signal(rank: &Rank) -> Outcome {
    let ((region, remote), gate) = (attached_by_the_first(rank)?, Gate::new(rank)?);
    if let Some(remote) = remote {
        gate.stall(rank, Order::Cpu)?;
        rank.on(&rank.cpu).signal(&remote, 0)?;
        return thread::scope(|scope| {
            let opener = scope.spawn(|| rank.side.meet().map(|()| gate.open()));
            assert_fails(rank.with_timeout(BRIEF).close(), &[Timeout], "not delivered in time");
            opener.join().expect("it does not panic")
        });
    }
    region.inspect(|region| {
        _ = assert_fails(region.wait(0, 1, ANY), &[Aborted], "rank 0 gave its attachment up")
    });
    rank.side.meet()
}

fn a_death_after_detaching_ends_the_waits_for_any(rank: &Rank) -> Outcome {
    let (region, remote) = attached_by_the_first(rank)?;
    if remote.map(drop).is_some() {
        thread::sleep(Duration::from_millis(50));
        rank.die();
    }
    region.inspect(|region| _ = assert_fails(region.wait(0, 1, ANY), &[PeerLost], "rank 0"));
    rank.side.meet()
}
