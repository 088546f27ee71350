//! Exchanges and barriers.

use std::thread;

use crate::kit::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(exchange_in_a_ring).named("exchange_in_a_pair").data_path(),
        case!(exchange_in_a_ring).ranks(4),
        case!(exchange_with_self_and_null).data_path(),
        case!(exchange_of_many_messages).data_path(),
        case!(barrier_holds_every_order).ranks(4),
        case!(barrier_holds_every_order).named("barrier_of_five").ranks(5).cpu(),
        case!(exchange_in_a_ring).named("exchange_on_one_hardware_queue").gpu().hardware_queues(1),
        case!(blocking_ping_pong).data_path(),
        case!(blocking_ping_pong).named("ping_pong_on_one_hardware_queue").gpu().hardware_queues(1),
    ]
}

type Messages<'a> = [(&'a Buffer<u8>, Option<usize>, u32)];

/// Makes an exchange and waits for it. Returns the source and length of each receive.
fn exchange(
    rank: &Rank,
    order: Order,
    sends: &Messages,
    recvs: &Messages,
) -> Outcome<Vec<(Option<usize>, usize)>> {
    let (sends, recvs) = (sends.iter().copied(), recvs.iter().copied());
    let statuses = match rank.stream(order) {
        None => rank.exchange(sends, recvs)?.to_vec(),
        Some(stream) => {
            let receipts = rank.on(stream).exchange(sends, recvs)?;
            receipts.iter().map(|receipt| receipt.status()).collect::<Result<_, _>>()?
        }
    };
    rank.drain(order)?;
    Ok(statuses.iter().map(|status| (status.source, status.nbytes)).collect())
}

fn exchange_in_a_ring(rank: &Rank) -> Outcome {
    let (own, size) = (rank.rank(), rank.size());
    let (left, right) = (Some((own + size - 1) % size), Some((own + 1) % size));
    for (&order, &kind) in
        rank.orders().iter().flat_map(|order| rank.kinds().iter().map(move |kind| (order, kind)))
    {
        rank.trying((order, kind));
        let (short, long) = (rank.filled(kind, EAGER, own as u32)?, rank.filled(kind, LONG, own as u32)?);
        let (from_right, from_left) = (rank.blank(kind, EAGER)?, rank.blank(kind, LONG)?);
        rank.side.meet()?;
        let sends = [(&long, right, 0), (&short, left, 1)];
        let statuses = exchange(rank, order, &sends, &[(&from_right, right, 1), (&from_left, left, 0)])?;
        assert_eq!(statuses, [(right, EAGER), (left, LONG)]);
        assert_holds(&from_right, ((own + 1) % size) as u32)?;
        assert_holds(&from_left, ((own + size - 1) % size) as u32)?;
        rank.side.meet()?;
    }
    Ok(())
}

fn exchange_with_self_and_null(rank: &Rank) -> Outcome {
    let (own, kind) = (Some(rank.rank()), rank.usual_end().kind);
    for (&order, len) in rank.orders().iter().flat_map(|order| [0, INLINE, LONG].map(|len| (order, len))) {
        rank.trying((order, len));
        let (data, into, unused) = (rank.filled(kind, len, 3)?, rank.blank(kind, len)?, rank.blank(kind, 8)?);
        rank.side.meet()?;
        let statuses = exchange(
            rank,
            order,
            &[(&data, None, 0), (&data, own, 0)],
            &[(&unused, None, 0), (&into, own, 0)],
        )?;
        assert_eq!(statuses, [(None, 0), (own, len)]);
        assert_holds(&into, 3)?;
        assert_blank(&unused)?;
        assert_eq!(exchange(rank, order, &[], &[])?, []);
        rank.side.meet()?;
    }
    Ok(())
}

/// More than one launch holds, and received in the opposite order.
fn exchange_of_many_messages(rank: &Rank) -> Outcome {
    const COUNT: usize = 40;
    const STRIDE: usize = 20_000;
    let (kind, peer) = (rank.usual_end().kind, Some(rank.peer()));
    let range = |index: usize| index * STRIDE..index * STRIDE + [STRIDE, 7, EAGER][index % 3];
    let cut = |buffer: &Buffer<u8>| {
        (0..COUNT).map(|index| buffer.slice(range(index))).collect::<Result<Vec<_>, _>>()
    };
    let (theirs, mut expected) = (pattern(COUNT * STRIDE, rank.peer() as u32), vec![BLANK; COUNT * STRIDE]);
    (0..COUNT).for_each(|index| expected[range(index)].copy_from_slice(&theirs[range(index)]));
    for &order in rank.orders() {
        rank.trying(order);
        let (data, into) =
            (rank.filled(kind, COUNT * STRIDE, rank.rank() as u32)?, rank.blank(kind, COUNT * STRIDE)?);
        let (outgoing, incoming) = (cut(&data)?, cut(&into)?);
        let sends: Vec<_> = outgoing.iter().zip(0..).map(|(part, tag)| (part, peer, tag)).collect();
        let mut recvs: Vec<_> = incoming.iter().zip(0..).map(|(part, tag)| (part, peer, tag)).collect();
        recvs.reverse();
        rank.side.meet()?;
        assert_eq!(exchange(rank, order, &sends, &recvs)?.len(), COUNT);
        assert_same(&into.to_vec()?, &expected);
        rank.side.meet()?;
    }
    Ok(())
}

/// In each round one rank is late, and no other may pass before it has come.
fn barrier_holds_every_order(rank: &Rank) -> Outcome {
    let orders = rank.orders();
    for round in 0..2 * orders.len() {
        let late = round % rank.size();
        let order = orders[(round + if round < orders.len() { 0 } else { rank.rank() }) % orders.len()];
        rank.trying((round, order));
        if rank.rank() == late {
            thread::sleep(Duration::from_millis(10));
            rank.side.arrive();
        }
        match rank.stream(order) {
            None => rank.barrier()?,
            Some(stream) => rank.on(stream).barrier()?,
        }
        rank.drain(order)?;
        if rank.rank() != late {
            assert!(
                rank.side.arrive() <= rank.side.arrivals_of(late),
                "the barrier let a rank through early"
            );
        }
        rank.side.meet()?;
    }
    Ok(())
}

/// Every round is queued before any is waited for, and each passes on what the last one brought.
fn blocking_ping_pong(rank: &Rank) -> Outcome {
    let (end, on) = (rank.usual_end(), rank.on(rank.usual_stream()));
    for len in [16, EAGER, LONG] {
        rank.trying(len);
        let rounds = rank.rounds(50);
        let (stride, first) = (len.next_multiple_of(16), pattern(len, 5));
        let arena = rank.blank(end.kind, stride * (rounds + 1))?;
        let part = |round: usize| arena.slice(round * stride..round * stride + len);
        part(0)?.copy_from(&first)?;
        rank.side.meet()?;
        for round in 0..rounds {
            if rank.leads() {
                on.send(&part(round)?, 1, 0)?;
            }
            on.recv(&part(round + 1)?, rank.peer(), 0)?;
            if !rank.leads() {
                on.send(&part(round + 1)?, 0, 0)?;
            }
        }
        rank.drain(end.order)?;
        assert_same(&part(rounds)?.to_vec()?, &first);
        rank.side.meet()?;
    }
    Ok(())
}
