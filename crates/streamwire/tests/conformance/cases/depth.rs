//! Thousands of transfers are open at once, in parts of one buffer, and end in any order.

use streamwire::{Source, TagFilter};

use crate::kit::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(receives_of_every_kind_are_found_among_thousands).cpu(),
        case!(long_transfers_end_in_any_order).cpu().data_path(),
        case!(one_part_among_thousands_is_busy).cpu().needs(|setup| setup.name == "cpu-threads"),
    ]
}

fn parts(whole: &Buffer<u8>, len: usize) -> Outcome<Vec<Buffer<u8>>> {
    (0..whole.len() / len).map(|index| Ok(whole.slice(index * len..(index + 1) * len)?)).collect()
}

fn shuffled(count: usize, seed: u64) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    Dice(seed).shuffle(&mut order);
    order
}

/// Receives that name their tag come first, in any order. Those that do not then get the rest, in the order sent.
fn receives_of_every_kind_are_found_among_thousands(rank: &Rank) -> Outcome {
    const COUNT: usize = 10_000;
    let named = shuffled(COUNT, 1).into_iter().filter(|index| index % 4 > 0);
    let sent = shuffled(COUNT, 2);
    let posted: Vec<_> = named.chain(sent.iter().copied().filter(|index| index % 4 == 0)).collect();
    for first in 0..2 {
        let whole = rank.filled(Kind::Vec, COUNT * 8, rank.rank() as u32)?;
        let parts = parts(&whole, 8)?;
        let receive = |&index: &usize| {
            let source = if index % 3 == 0 { Source::Any } else { Source::Rank(0) };
            let tag: TagFilter = if index % 4 == 0 { ANY.into() } else { (index as u32).into() };
            rank.irecv(&parts[index], source, tag)
        };
        if rank.rank() != first {
            rank.barrier()?;
        }
        let requests = if rank.leads() {
            sent.iter()
                .map(|&index| rank.isend(&parts[index], 1, index as u32))
                .collect::<Result<Vec<_>, _>>()
        } else {
            posted.iter().map(receive).collect()
        }?;
        if rank.rank() == first {
            rank.barrier()?;
        }
        streamwire::wait_all(requests)?;
        assert_holds(&whole, 0)?;
    }
    Ok(())
}

/// Each end starts them in an order of its own, and waits for them in a third.
fn long_transfers_end_in_any_order(rank: &Rank) -> Outcome {
    const COUNT: usize = 400;
    const LEN: usize = 20_000;
    for order in [Order::Thread, Order::Cpu] {
        let whole = rank.filled(Kind::Vec, COUNT * LEN, rank.rank() as u32)?;
        let (parts, caller) = (parts(&whole, LEN)?, rank.at(End { order, kind: Kind::Vec, blocking: false }));
        let start = |index: usize| match rank.leads() {
            true => caller.send(&parts[index], 1, index as u32),
            false => caller.recv(&parts[index], 0, index as u32),
        };
        let mut pending =
            shuffled(COUNT, rank.rank() as u64).into_iter().map(start).collect::<Result<Vec<_>, _>>()?;
        Dice(7).shuffle(&mut pending);
        pending.into_iter().try_for_each(|pending| pending.wait())?;
        rank.drain(order)?;
        assert_holds(&whole, 0)?;
    }
    Ok(())
}

fn one_part_among_thousands_is_busy(rank: &Rank) -> Outcome {
    let whole = rank.blank(Kind::Vec, 5000 * 8)?;
    let parts = parts(&whole, 8)?;
    let open = parts.iter().step_by(2).map(|part| rank.irecv(part, rank.peer(), 1));
    let open = open.collect::<Result<Vec<_>, _>>()?;
    for (index, part) in parts.iter().enumerate() {
        assert_eq!(part.write().is_ok(), index % 2 == 1, "part {index}");
    }
    assert_fails(rank.send(&whole.slice(3999..4001)?, rank.peer(), 0), &[ErrorKind::Busy], "irecv");
    drop(open);
    whole.write()?.fill(0);
    rank.side.meet()
}
