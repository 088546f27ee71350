//! Puts, gets and signals that go well.

use cudarc::driver::result::memcpy_dtoh_async;
use streamwire::{Layout, Permission};

use crate::kit::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(puts_and_gets_move_bytes_in_every_order_and_memory).data_path(),
        case!(accesses_follow_random_layouts).data_path(),
        case!(long_accesses_go_in_pieces).data_path(),
        case!(a_signal_never_overtakes_its_data).data_path(),
        case!(signals_of_many_senders_are_all_counted).ranks(4).data_path(),
        case!(threads_and_streams_take_from_one_signal),
        case!(wait_any_tells_which_signal_came).ranks(3),
        case!(a_rank_accesses_its_own_region),
        case!(borrowed_memory_is_put_and_got),
        case!(a_region_is_attached_only_after_its_stream_has_prepared_it),
        case!(a_flush_may_follow_the_regions_closing).data_path(),
        case!(a_region_of_no_bytes_has_signals),
        case!(a_split_numbers_the_owner_afresh).ranks(3).cpu(),
        case!(a_region_is_mapped_whatever_the_limit).gpu().configure(|config| config.mapping_limit = 0),
        case!(reading_behind_a_wait_or_a_get_lets_the_copier_work)
            .gpu()
            .needs(|setup| !setup.is_local() && !setup.threads()),
        case!(a_no_sm_put_finishes_while_every_sm_is_held)
            .gpu()
            .needs(|setup| setup.no_sm() && !setup.takes_turns()),
    ]
}

fn puts_and_gets_move_bytes_in_every_order_and_memory(rank: &Rank) -> Outcome {
    let (room, mut seed) = (LONG + 40, 0);
    for far in rank.region_kinds() {
        let memory = rank.blank(far, room)?;
        let (region, remote) = rank.swap_regions(&memory, 2)?;
        assert_eq!(
            (remote.owner(), remote.nbytes(), remote.signals(), remote.memory()),
            (rank.peer(), room, 2, memory.memory())
        );
        let is_mapped = rank.setup.is_local() && (far != Kind::Vec || rank.setup.single_copy);
        let is_direct = is_mapped && !(far.on_device() && rank.setup.no_sm());
        // Requests that earlier cases have leaked may still have freed memory mapped.
        let is_shadowed = far == Kind::Raw && remote.path() == Path::Staged(Reason::AddressReused);
        assert!(is_shadowed || (remote.path() == Path::Direct) == is_direct, "{far:?}: {}", remote.path());
        for &near in rank.kinds() {
            let [data, back] = [rank.blank(near, LONG)?, rank.blank(near, LONG)?];
            for (&order, (len, offset)) in
                rank.orders().iter().flat_map(|order| [(1, 39), (LONG, 16)].map(|cut| (order, cut)))
            {
                rank.trying((far, near, order, len));
                let (calls, [data, back]) = (rank.ordered(order), [data.slice(..len)?, back.slice(..len)?]);
                seed += 2;
                data.copy_from(&pattern(len, seed + rank.rank() as u32))?;
                memory.copy_from(&vec![BLANK; room])?;
                rank.side.meet()?;
                calls.put(&remote, &data, offset, Some(1))?;
                calls.get(&remote, &back, offset)?;
                calls.wait(&region, 1, 1, rank.peer())?;
                rank.drain(order)?;
                let mut expected = vec![BLANK; room];
                expected[offset..][..len].copy_from_slice(&pattern(len, seed + rank.peer() as u32));
                assert_same(&memory.to_vec()?, &expected);
                assert_holds(&back, seed + rank.rank() as u32)?;
                rank.side.meet()?;
            }
        }
        assert_eq!(region.test_any(&[0, 1], 1, ANY)?, None);
        rank.side.meet()?;
        region.close()?;
    }
    Ok(())
}

fn accesses_follow_random_layouts(rank: &Rank) -> Outcome {
    let mut dice = Dice(6);
    for round in 0..rank.rounds(60).max(12) as u32 {
        let (len, puts, order) = (dice.spread_len(), round % 2 == 0, dice.pick(rank.orders()));
        let (near, far) = (dice.pick(rank.kinds()), dice.pick(&rank.region_kinds()));
        rank.trying((round, len, order, near, far));
        let [source, destination] =
            [Spread::new(rank, &mut dice, len, true)?, Spread::new(rank, &mut dice, len, false)?];
        let (message, is_source) = (source.message(round), rank.leads() == puts);
        let layout = if puts { &destination } else { &source }.layout.clone();
        let laid = if is_source { source } else { destination }
            .place(rank, if rank.leads() { near } else { far })?;
        is_source.then(|| laid.fill(round)).transpose()?;
        let region =
            (!rank.leads()).then(|| rank.register(&laid.whole, Permission::ReadWrite, 1)).transpose()?;
        let key = rank.share_key(1, region.as_ref())?;
        if let Some(region) = region {
            region.wait(0, 1, 0)?;
            region.close()?;
        } else {
            let (remote, calls) = (rank.attach(&key)?, rank.ordered(order));
            match puts {
                true => calls.put(&remote, &laid.selection, &layout, Some(0))?,
                false => {
                    calls.get(&remote, &laid.selection, &layout).and_then(|()| calls.signal(&remote, 0))?
                }
            }
            rank.drain(order)?;
        }
        (!is_source).then(|| laid.assert_holds(&message, false)).transpose()?;
        rank.side.meet()?;
    }
    Ok(())
}

/// Longer than the network's window, than what stops in pinned memory, and than what kernels copy.
fn long_accesses_go_in_pieces(rank: &Rank) -> Outcome {
    let (len, usual) = (if rank.setup.gpu() { 35 << 20 } else { 11 << 20 } + 5, rank.usual_end());
    let backwards = Layout::strided::<u8>(len / 5 * 4, &[5, len / 5], &[-(len as isize / 5), 1])?;
    for (near, far) in [(usual.kind, usual.kind), (Kind::Vec, usual.kind), (usual.kind, Kind::Vec)] {
        rank.trying((near, far));
        let memory = if rank.leads() { rank.filled(near, len, 1)? } else { rank.blank(far, len)? };
        let region = (!rank.leads()).then(|| rank.register(&memory, Permission::ReadWrite, 1)).transpose()?;
        let key = rank.share_key(1, region.as_ref())?;
        if let Some(region) = region {
            region.wait(0, 1, 0)?;
            assert_holds(&memory, 1)?;
            region.close()?;
        } else {
            let (remote, calls) = (rank.attach(&key)?, rank.ordered(usual.order));
            calls.put(&remote, &memory, 0, None)?;
            calls.get(&remote, &memory.slice(..len / 5 * 5)?, &backwards)?;
            calls.signal(&remote, 0)?;
            rank.drain(usual.order)?;
            let expected = pattern(len / 5 * 5, 1).rchunks(len / 5).collect::<Vec<_>>().concat();
            assert_same(&memory.slice(..len / 5 * 5)?.to_vec()?, &expected);
        }
        rank.side.meet()?;
    }
    Ok(())
}

/// The data goes round, and each rank passes on what its stream has just waited for.
fn a_signal_never_overtakes_its_data(rank: &Rank) -> Outcome {
    let End { order, kind, .. } = rank.usual_end();
    for len in [8, 300_000] {
        let (rounds, calls) = (rank.rounds(40), rank.ordered(order));
        let [sources, memory] = [rank.filled(kind, rounds * len, 3)?, rank.blank(kind, rounds * len)?];
        let (region, remote) = rank.swap_regions(&memory, 1)?;
        for round in 0..rounds {
            let part = round * len..(round + 1) * len;
            (!rank.leads()).then(|| calls.wait(&region, 0, 1, 0)).transpose()?;
            let data = if rank.leads() { &sources } else { &memory }.slice(part.clone())?;
            calls.put(&remote, &data, part.start, (round % 2 == 0).then_some(0))?;
            (round % 2 == 1).then(|| calls.signal(&remote, 0)).transpose()?;
            rank.leads().then(|| calls.wait(&region, 0, 1, 1)).transpose()?;
        }
        rank.drain(order)?;
        assert_holds(&memory, 3)?;
        rank.side.meet()?;
    }
    Ok(())
}

fn signals_of_many_senders_are_all_counted(rank: &Rank) -> Outcome {
    let (End { order, kind, .. }, each) = (rank.usual_end(), rank.rounds(150));
    let (memory, data) = (rank.blank(kind, 3 * each)?, rank.filled(kind, 3 * each, 0)?);
    let region = (rank.rank() == 3).then(|| rank.register(&memory, Permission::Write, 1)).transpose()?;
    let key = rank.share_key(3, region.as_ref())?;
    if let Some(region) = region {
        rank.ordered(order).wait(&region, 0, 3 * each as u32 - 1, ANY)?;
        rank.drain(order)?;
        region.wait(0, 1, ANY)?;
        assert_holds(&memory, 0)?;
        assert_eq!(region.test_any(&[0], 1, ANY)?, None);
        return rank.side.meet();
    }
    let remote = rank.attach(&key)?;
    for (at, &order) in (rank.rank() * each..).take(each).zip(rank.orders().iter().cycle()) {
        rank.ordered(order).put(&remote, &data.slice(at..=at)?, at, Some(0))?;
    }
    remote.flush()?;
    rank.side.meet()
}

fn threads_and_streams_take_from_one_signal(rank: &Rank) -> Outcome {
    let (End { order, kind, .. }, each) = (rank.usual_end(), rank.rounds(100));
    let (region, remote) = rank.swap_regions(&rank.blank(kind, 1)?, 1)?;
    if rank.leads() {
        (0..3 * each).try_for_each(|round| {
            rank.ordered(if round % 3 == 0 { Order::Thread } else { order }).signal(&remote, 0)
        })?;
    } else {
        std::thread::scope(|scope| {
            let other = scope.spawn(|| (0..each).try_for_each(|_| region.wait(0, 1, 0)));
            (0..each).try_for_each(|_| rank.ordered(order).wait(&region, 0, 2, 0))?;
            other.join().expect("it does not panic")
        })?;
    }
    rank.drain(order)?;
    assert_eq!(region.test_any(&[0], 1, ANY)?, None);
    rank.side.meet()
}

fn wait_any_tells_which_signal_came(rank: &Rank) -> Outcome {
    let End { order, kind, .. } = rank.usual_end();
    let region = rank
        .leads()
        .then(|| rank.blank(kind, 1).and_then(|memory| Ok(rank.register(&memory, Permission::Read, 3)?)))
        .transpose()?;
    let remote = rank.attach(&rank.share_key(0, region.as_ref())?)?;
    for sender in [2, 1, 2] {
        (rank.rank() == sender).then(|| rank.ordered(order).signal(&remote, sender)).transpose()?;
        if let Some(region) = &region {
            assert_eq!(region.wait_any(&[0, 1, 2], 1, ANY)?, sender);
            assert_eq!(region.test_any(&[0, 1, 2], 1, ANY)?, None);
        }
        rank.side.meet()?;
    }
    Ok(rank.drain(order)?)
}

fn a_rank_accesses_its_own_region(rank: &Rank) -> Outcome {
    for (&order, kind) in
        rank.orders().iter().flat_map(|order| rank.region_kinds().into_iter().map(move |kind| (order, kind)))
    {
        rank.trying((order, kind));
        let (memory, data, calls) =
            (rank.blank(kind, LONG)?, rank.filled(kind, LONG, 5)?, rank.ordered(order));
        let region = rank.register(&memory, Permission::ReadWrite, 1)?;
        calls.put(&rank.attach(region.key())?, &data, 0, Some(0))?;
        calls.wait(&region, 0, 1, rank.rank())?;
        rank.drain(order)?;
        region.close()?;
        assert_holds(&memory, 5)?;
        rank.side.meet()?;
    }
    Ok(())
}

fn borrowed_memory_is_put_and_got(rank: &Rank) -> Outcome {
    let memory = rank.blank(rank.usual_end().kind, EAGER)?;
    let ((_region, remote), mut back) = (rank.swap_regions(&memory, 0)?, vec![0u8; EAGER]);
    remote.put(&pattern(EAGER, rank.rank() as u32), 0)?;
    remote.flush()?;
    rank.side.meet()?;
    assert_holds(&memory, rank.peer() as u32)?;
    remote.get(&mut back, 0)?;
    assert_same(&back, &pattern(EAGER, rank.rank() as u32));
    assert_fails(rank.on(&rank.cpu).put(&remote, &back, 0), &[ErrorKind::Invalid], "outlives the borrow");
    if rank.setup.gpu() {
        let mut slice = rank.gpu().stream.alloc_zeros::<u8>(EAGER)?;
        remote.get(&mut slice, 0)?;
        assert_same(&rank.gpu().stream.clone_dtoh(&slice)?, &back);
    }
    rank.side.meet()
}

fn a_region_is_attached_only_after_its_stream_has_prepared_it(rank: &Rank) -> Outcome {
    let (End { order, kind, .. }, gate) = (rank.usual_end(), Gate::new(rank)?);
    let memory = rank.blank(kind, INLINE)?;
    rank.side.meet()?;
    if !rank.leads() {
        gate.stall(rank, order)?;
        // With work of its own queued, the library frees nothing, which would wait for the gate.
        rank.on(rank.usual_stream()).keep(&memory)?;
    }
    rank.side.meet()?;
    if rank.leads() {
        let key = rank.share_key(1, None)?;
        assert_fails(rank.with_timeout(BRIEF).attach(&key), &[ErrorKind::Timeout], "not ready");
        rank.side.meet()?;
        rank.attach(&key)?.signal(0)?;
    } else {
        let region = rank.on(rank.usual_stream()).register(&memory, Permission::Read, 1)?;
        rank.share_key(1, Some(&region))?;
        rank.side.meet()?;
        gate.open();
        region.wait(0, 1, 0)?;
    }
    Ok(rank.drain(order)?)
}

fn a_flush_may_follow_the_regions_closing(rank: &Rank) -> Outcome {
    for &order in rank.orders() {
        let (memory, calls) = (rank.blank(Kind::Vec, INLINE)?, rank.ordered(order));
        let (region, remote) = rank.swap_regions(&memory, 1)?;
        calls.put(&remote, &rank.filled(Kind::Vec, INLINE, 4)?, 0, Some(0))?;
        // The wait is still queued when the region begins to close.
        calls.wait(&region, 0, 1, rank.peer())?;
        region.close()?;
        rank.side.meet()?;
        calls.flush(&remote)?;
        rank.drain(order)?;
        assert_same(&memory.read()?, &pattern(INLINE, 4));
    }
    Ok(())
}

fn a_region_of_no_bytes_has_signals(rank: &Rank) -> Outcome {
    for kind in rank.region_kinds() {
        let (order, empty) = (rank.usual_end().order, rank.blank(kind, 1)?.slice(..0)?);
        let ((region, remote), calls) = (rank.swap_regions(&empty, 1)?, rank.ordered(order));
        calls.put(&remote, &empty, 0, Some(0))?;
        calls.wait(&region, 0, 0, ANY)?;
        calls.wait(&region, 0, 9, NULL)?;
        calls.wait(&region, 0, 1, ANY)?;
        rank.drain(order)?;
        assert_eq!(region.test_any(&[0], 1, ANY)?, None);
        rank.side.meet()?;
    }
    Ok(())
}

fn a_split_numbers_the_owner_afresh(rank: &Rank) -> Outcome {
    let part = rank.split(Some(u32::from(rank.leads())), -(rank.rank() as i64))?.expect("it has a colour");
    let region = part.register(&rank.blank(Kind::Vec, 1)?, Permission::Read, 1)?;
    let key = rank.share_key(2, Some(&region))?;
    match rank.rank() {
        0 => drop(assert_fails(part.attach(&key), &[ErrorKind::Invalid], "not a rank of this communicator")),
        1 => {
            let remote = part.attach(&key)?;
            assert_eq!(remote.owner(), 0);
            assert_eq!(
                assert_fails(remote.put(&[0u8], 0), &[ErrorKind::Invalid], "put to rank 0").peer(),
                Some(0)
            );
            remote.signal(0)?;
        }
        _ => region.wait(0, 1, 1)?,
    }
    rank.side.meet()
}

fn a_region_is_mapped_whatever_the_limit(rank: &Rank) -> Outcome {
    let (_region, remote) = rank.swap_regions(&rank.blank(Kind::Raw, LONG)?, 0)?;
    assert_ne!(remote.path(), Path::Staged(Reason::MappingLimit));
    rank.side.meet()
}

fn a_no_sm_put_finishes_while_every_sm_is_held(rank: &Rank) -> Outcome {
    const SIDE: usize = 1024;
    let rows = Layout::subarray::<u8>(&[SIDE, 2 * SIDE], &[0..SIDE, SIDE..2 * SIDE])?;
    let (memory, data) = (rank.blank(Kind::Raw, 2 * SIDE * SIDE)?, rank.filled(Kind::Raw, SIDE * SIDE, 1)?);
    let ((region, remote), calls, gate) =
        (rank.swap_regions(&memory, 1)?, rank.ordered(Order::Cuda), Gate::new(rank)?);
    let round = || {
        calls.put(&remote, &data, &rows, Some(0))?;
        calls.wait(&region, 0, 1, rank.peer())?;
        rank.drain(Order::Cuda)?;
        rank.side.meet()
    };
    // A first round pins memory, which is kept out of the time that the gate has.
    round()?;
    data.copy_from(&pattern(SIDE * SIDE, 2))?;
    rank.side.meet()?;
    rank.leads().then(|| gate.hold_every_sm(rank, &rank.gpu().second_stream)).transpose()?;
    rank.side.meet()?;
    round()?;
    gate.open();
    rank.gpu().second_stream.synchronize()?;
    assert_holds(&memory.select(&rows)?, 2)
}

/// A copy to pageable memory keeps other threads from making a stream, and on the legacy stream from copying too.
fn reading_behind_a_wait_or_a_get_lets_the_copier_work(rank: &Rank) -> Outcome {
    let (memory, back) = (rank.blank(Kind::Raw, LONG)?, rank.blank(Kind::Raw, LONG)?);
    let (region, remote) = rank.swap_regions(&memory, 1)?;
    for (seed, stream) in (1..).zip([&rank.gpu().stream, &rank.gpu().context.default_stream()]) {
        rank.trying(seed);
        let read = |buffer: &Buffer<u8>| -> Outcome {
            let mut bytes = vec![0u8; LONG];
            // SAFETY: the buffer is this long, and the copy is over before `bytes` is used.
            unsafe { memcpy_dtoh_async(&mut bytes, buffer.as_ptr() as u64, stream.cu_stream()) }?;
            stream.synchronize()?;
            rank.check()?;
            assert_same(&bytes, &pattern(LONG, seed));
            Ok(())
        };
        for owner in [0, 1] {
            if rank.rank() == owner {
                rank.on(stream).wait_signal(&region, 0, 1, ANY)?;
                read(&memory)?;
            } else {
                std::thread::sleep(BRIEF);
                remote.put_signal(&pattern(LONG, seed), 0, 0)?;
            }
            rank.side.meet()?;
        }
        rank.on(stream).get(&remote, &back, 0)?;
        read(&back)?;
        rank.side.meet()?;
    }
    Ok(())
}
