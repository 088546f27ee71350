//! Selections in every kind of transfer, against plain lists of their bytes.

use ErrorKind::{Busy, Invalid, Truncated};
use streamwire::{Layout, Op};

use crate::kit::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(layouts_in_messages).data_path(),
        case!(layouts_in_exchanges).data_path(),
        case!(layouts_in_persistent_requests).data_path(),
        case!(layouts_in_copies).data_path(),
        case!(layouts_in_channels),
        case!(layouts_go_direct_between_kernels)
            .gpu()
            .needs(|setup| setup.links_kernels() && setup.goes_direct()),
        case!(layouts_conflict_only_where_they_share_a_byte),
        case!(layouts_that_are_wrong_touch_nothing),
    ]
}

/// The seeds of a loop, of which a GPU setup runs `on_gpu`.
fn seeds(rank: &Rank, on_cpu: usize, on_gpu: usize) -> std::ops::Range<u32> {
    0..rank.rounds(if rank.setup.gpu() { on_gpu } else { on_cpu }) as u32
}

/// This rank's end of a message from rank 0 to rank 1, and where the sender has that.
fn own_end(rank: &Rank, dice: &mut Dice, [sent, room]: [usize; 2], kind: Kind) -> Outcome<(Laid, Spread)> {
    let (source, destination) = (Spread::new(rank, dice, sent, true)?, Spread::new(rank, dice, room, false)?);
    Ok((if rank.leads() { source.clone() } else { destination }.place(rank, kind)?, source))
}

fn layouts_in_messages(rank: &Rank) -> Outcome {
    for seed in seeds(rank, 400, 250) {
        let mut dice = Dice(seed.into());
        let (ends, send_first) = ([(); 2].map(|()| dice.pick(&rank.ends())), dice.below(2) == 0);
        let sent = dice.spread_len();
        let room = if dice.below(4) == 0 { dice.spread_len().max(sent + sent / 6) } else { sent };
        rank.trying((seed, ends, send_first, sent, room));
        let end = ends[rank.rank()];
        let (own, source) = own_end(rank, &mut dice, [sent, room], end.kind)?;
        rank.leads().then(|| own.fill(seed)).transpose()?;
        rank.side.meet()?;
        let status = rank.transfer(end, &own.selection, 0, send_first)?;
        assert!(status.is_none_or(|status| status.nbytes == sent), "{status:?}");
        if !rank.leads() {
            own.assert_holds(&source.message(seed), rank.setup.no_sm() && end.kind.on_device())?;
        }
        rank.side.meet()?;
    }
    Ok(())
}

/// Each rank sends some messages to its peer and some to itself, at times more than one launch takes.
fn layouts_in_exchanges(rank: &Rank) -> Outcome {
    for seed in seeds(rank, 40, 30) {
        let mut dice = Dice(seed.into());
        let (order, captures) = (dice.pick(rank.orders()), rank.setup.gpu() && dice.below(3) == 0);
        let count = if rank.setup.no_sm() { 3 } else { dice.pick(&[1, 2, 3, 3, 10]) };
        rank.trying((seed, order, captures, count));
        let mut messages = Vec::new();
        for tag in 0..count {
            let (len, peer) = (dice.spread_len(), dice.pick(&[rank.peer(), rank.peer(), rank.rank()]));
            let [from, into] = [true, false].map(|is_source| {
                Spread::new(rank, &mut dice, len, is_source)?.place(rank, dice.pick(rank.kinds()))
            });
            messages.push((from?, into?, peer, tag));
        }
        let sends = || messages.iter().map(|(from, _, peer, tag)| (&from.selection, *peer, *tag));
        let recvs = || messages.iter().map(|(_, into, peer, tag)| (&into.selection, *peer, *tag));
        let exchange = |order| match rank.stream(order) {
            None => Ok(rank.exchange(sends(), recvs()).map(drop)?),
            Some(stream) => Ok(rank.on(stream).exchange(sends(), recvs()).map(drop)?),
        };
        rank.side.meet()?;
        let repeated = Repeated::new(rank, order, captures, exchange)?;
        for round in 0..if captures { 3 } else { 1 } {
            messages
                .iter()
                .try_for_each(|(from, .., tag)| from.fill(100 * tag + 2 * round + rank.rank() as u32))?;
            repeated.run()?;
            for (from, into, peer, tag) in &messages {
                into.assert_holds(&from.spread.message(100 * tag + 2 * round + *peer as u32), false)?;
            }
        }
        rank.side.meet()?;
    }
    Ok(())
}

/// The rounds go every way that there is: through the CPUs, direct once prepared, and with either end ahead.
fn layouts_in_persistent_requests(rank: &Rank) -> Outcome {
    for seed in seeds(rank, 80, 60) {
        let mut dice = Dice(seed.into());
        let (len, all) =
            (dice.spread_len(), if dice.below(2) == 0 { rank.placings() } else { rank.main_placings() });
        let placings = [(); 2].map(|()| dice.pick(&all));
        let partitions = (dice.below(2) == 0).then(|| [(); 2].map(|()| dice.divisor(len, 1..17)));
        let ((order, kind), captures) = (placings[rank.rank()], dice.below(2) == 0);
        rank.trying((seed, placings, len, partitions, captures));
        let (own, source) = own_end(rank, &mut dice, [len; 2], kind)?;
        let request = rank.pair(&own.selection, partitions, 0)?;
        let driver = rank.drive(order, &request);
        let mut marks: Vec<_> = (0..partitions.map_or(0, |counts| counts[rank.rank()])).collect();
        dice.shuffle(&mut marks);
        let mark = || match rank.leads() {
            true => marks.chunks(5).try_for_each(|some| driver.pready_list(some)),
            false => marks.iter().take(2).try_for_each(|&one| driver.await_partition(one)),
        };
        let whole = |_| Ok(driver.start().and_then(|()| mark()).and_then(|()| driver.wait())?);
        let repeated = Repeated::new(rank, order, captures && order == Order::Cuda, whole)?;
        for round in 0..6 {
            rank.leads().then(|| own.fill(round)).transpose()?;
            rank.side.meet()?;
            if round % 5 == 0 {
                repeated.run()?;
            } else {
                // In round 3 the sender is ahead, and in round 4 the receiver.
                let is_behind = round > 2 && rank.leads() == (round == 4);
                is_behind.then(|| rank.side.meet()).transpose()?;
                driver.start()?;
                (round <= 2).then(|| driver.prepare()).transpose()?;
                rank.leads().then(mark).transpose()?;
                (round > 2 && !is_behind)
                    .then(|| rank.drain(order).map(|()| rank.side.arrive()))
                    .transpose()?;
                (!rank.leads()).then(mark).transpose()?;
                driver.finish()?;
            }
            (!rank.leads()).then(|| own.assert_holds(&source.message(round), false)).transpose()?;
        }
        rank.side.meet()?;
    }
    Ok(())
}

fn layouts_in_copies(rank: &Rank) -> Outcome {
    for seed in seeds(rank, 100, 100) {
        let mut dice = Dice(2 * u64::from(seed) + rank.rank() as u64);
        let (order, len, kinds) =
            (dice.pick(rank.orders()), dice.spread_len(), [(); 2].map(|()| dice.pick(rank.kinds())));
        let captures = order == Order::Cuda && dice.below(2) == 0;
        rank.trying((seed, order, captures, len, kinds));
        let from = Spread::new(rank, &mut dice, len, true)?.place(rank, kinds[0])?;
        let into = Spread::new(rank, &mut dice, len, false)?.place(rank, kinds[1])?;
        let copy = |order| match rank.stream(order) {
            None => Ok(rank.copy(&from.selection, &into.selection)?),
            Some(stream) => Ok(rank.on(stream).copy(&from.selection, &into.selection)?),
        };
        let repeated = Repeated::new(rank, order, captures, copy)?;
        for round in 0..2 {
            from.fill(round)?;
            repeated.run()?;
            into.assert_holds(&from.spread.message(round), false)?;
        }
        let (message, mut borrowed) = (from.spread.message(1), vec![0u8; len]);
        rank.copy(&into.selection, &mut borrowed)?;
        assert_same(&borrowed, &message);
        assert_same(&from.selection.to_vec()?, &message);
        into.selection.copy_from(&pattern(len, 7))?;
        into.assert_holds(&pattern(len, 7), false)?;
        rank.side.meet()?;
    }
    Ok(())
}

fn layouts_in_channels(rank: &Rank) -> Outcome {
    let channel = rank.channel(rank.peer(), 0)?;
    for seed in seeds(rank, 40, 30) {
        let mut dice = Dice(seed.into());
        let (placings, len) = ([(); 2].map(|()| dice.pick(&rank.placings())), dice.spread_len());
        let (order, kind) = placings[rank.rank()];
        rank.trying((seed, placings, len));
        let (own, source) = own_end(rank, &mut dice, [len; 2], kind)?;
        rank.leads().then(|| own.fill(seed)).transpose()?;
        rank.side.meet()?;
        if rank.leads() {
            channel.send(&[], [((&own.selection).into(), rank.stream(order))])?;
        } else {
            channel.recv_part(&mut channel.recv()?, &own.selection, rank.stream(order))?;
            own.assert_holds(&source.message(seed), false)?;
        }
        rank.drain(order)?;
        rank.side.meet()?;
    }
    Ok(())
}

fn layouts_go_direct_between_kernels(rank: &Rank) -> Outcome {
    let (end, len) = (End { kind: Kind::AllocDevice, ..rank.usual_end() }, 400 * 400);
    let layout = Layout::strided::<u64>(0, &[50, 400], if rank.leads() { &[800, 2] } else { &[1, 51] })?;
    let selection = rank.blank(end.kind, 2 * len)?.select(&layout)?;
    for send_first in [true, false] {
        rank.side.meet()?;
        let status = rank.transfer(end, &selection, 0, send_first)?;
        assert!(status.is_none_or(|status| status.path == Path::Direct), "{status:?}");
    }
    let request = rank.pair(&selection, None, 0)?;
    rank.warm_up(end.order, &request, false)?;
    let driver = rank.drive(end.order, &request);
    (!rank.leads()).then(|| driver.start().and(rank.drain(end.order))).transpose()?;
    rank.side.meet()?;
    rank.leads().then(|| driver.start()).transpose()?;
    driver.finish()?;
    assert_eq!(request.status()?.path, Path::Direct);
    Ok(())
}

fn layouts_conflict_only_where_they_share_a_byte(rank: &Rank) -> Outcome {
    let (whole, peer) = (rank.blank(rank.usual_end().kind, 64)?, rank.peer());
    let column = |first| whole.select(&Layout::strided::<u8>(first, &[16], &[4])?);
    let (kept, received) = (column(0)?, column(1)?);
    let request = rank.irecv(&received, peer, 0)?;
    kept.copy_from(&pattern(16, rank.rank() as u32))?;
    assert_fails(whole.slice(4..6)?.to_vec(), &[Busy], "unfinished irecv");
    assert_fails(whole.select(&Layout::blocks::<u8>(&[(2, 3), (61, 1)])?)?.to_vec(), &[Busy], "irecv");
    assert_blank(&whole.select(&Layout::blocks::<u8>(&[(2, 2), (62, 1)])?)?)?;
    rank.side.meet()?;
    rank.send(&kept, peer, 0)?;
    request.wait()?;
    assert_holds(&received, peer as u32)?;
    assert_blank(&column(2)?)
}

fn layouts_that_are_wrong_touch_nothing(rank: &Rank) -> Outcome {
    for (layout, names) in [
        (Layout::strided::<u64>(0, &[1 << 40, 1 << 40], &[0, 0]), "overflows"),
        (Layout::strided::<u64>(0, &[2], &[isize::MAX]), "overflows"),
        (Layout::strided::<u64>(8, &[2], &[isize::MIN]), "overflows"),
        (Layout::strided::<u64>(usize::MAX, &[2], &[2]), "overflows"),
        (Layout::strided::<u8>(3, &[3], &[-2]), "before the start"),
        (Layout::strided::<u8>(0, &[3, 3], &[1]), "2 dimensions, and the strides 1"),
        (Layout::blocks::<u32>(&[(0, 1), (usize::MAX, 2)]), "overflows"),
        (Layout::indexed::<u32>(&[0, 5], usize::MAX), "overflows"),
        (Layout::subarray::<u8>(&[4, 4], &[0..2, 3..5]), "not within"),
    ] {
        assert_fails(layout, &[Invalid], names);
    }
    let (me, peer) = (rank.rank(), rank.peer());
    for &kind in rank.kinds() {
        rank.trying(kind);
        let (whole, data) = (rank.blank(kind, 64)?, rank.filled(kind, 12, 1)?);
        rank.side.meet()?;
        assert_fails(whole.select(&Layout::strided::<u8>(1, &[2], &[63])?), &[Invalid], "ends at byte 65");
        let overlapping = [
            Layout::strided::<u8>(0, &[12], &[0])?,
            Layout::strided::<u8>(0, &[4, 3], &[4, 6])?,
            Layout::blocks::<u8>(&[(20, 7), (16, 5)])?,
            Layout::indexed::<u8>(&[8, 40, 8], 4)?,
        ];
        for layout in &overlapping {
            let (into, names) = (whole.select(layout)?, "overlaps itself");
            for end in rank.ends().into_iter().filter(|end| end.kind == kind) {
                assert_fails(rank.at(end).recv(&into, peer, 0), &[Invalid], names);
            }
            assert_fails(rank.exchange([(&data, me, 0)], [(&into, me, 0)]), &[Invalid], names);
            assert_fails(rank.recv_init(&into, peer, 0), &[Invalid], names);
            assert_fails(rank.copy(&data, &into), &[Invalid], names);
            assert_fails(into.copy_from(&[0; 12]), &[Invalid], names);
        }
        let every = |step, len| whole.select(&Layout::strided::<u8>(0, &[len], &[step])?);
        assert_fails(rank.copy(&every(2, 12)?, &every(3, 12)?), &[Invalid], "overlaps");
        assert_fails(rank.copy(&data, &every(2, 13)?), &[Invalid], "12 bytes and the destination 13");
        assert_fails(rank.allreduce(&every(2, 12)?, Op::Sum), &[Invalid], "contiguous");
        assert_fails(every(2, 12)?.slice(..1), &[Invalid], "not contiguous");
        rank.send(&data, peer, 1)?;
        rank.side.meet()?;
        assert_fails(rank.recv(&every(2, 11)?, peer, 1), &[Truncated], "12 bytes");
        assert_eq!(rank.try_probe(ANY, ANY)?.filter(|status| status.tag == 0), None);
        assert_blank(&whole)?;
        rank.side.meet()?;
    }
    Ok(())
}
