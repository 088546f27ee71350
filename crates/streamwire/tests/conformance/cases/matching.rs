//! Which message a receive or a probe gets.

use crate::kit::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(tags_select_messages).data_path(),
        case!(messages_never_overtake).data_path(),
        case!(wildcards_take_each_sender_in_order).ranks(4),
        case!(the_oldest_receive_wins).data_path(),
        case!(a_rank_can_send_to_itself).data_path(),
        case!(the_null_peer_moves_nothing),
        case!(a_probe_describes_and_leaves_its_message),
        case!(a_send_is_seen_when_it_is_called).data_path(),
    ]
}

fn tags_select_messages(rank: &Rank) -> Outcome {
    let tags = [0, 1, 1 << 31, u32::MAX];
    if rank.leads() {
        tags.iter().try_for_each(|&tag| rank.send(&[tag], 1, tag))?;
    }
    // The barrier's own messages must not be taken for any of these.
    rank.barrier()?;
    for &tag in tags.iter().rev().filter(|_| !rank.leads()) {
        let mut value = [7];
        let status = rank.recv(&mut value, 0, tag)?;
        assert_eq!((value, status.tag, status.nbytes), ([tag], tag, 4));
    }
    assert_eq!(rank.try_probe(ANY, ANY)?, None);
    Ok(())
}

/// A short message on a quick path follows a long one on a slow path, with the same tag.
fn messages_never_overtake(rank: &Rank) -> Outcome {
    let lengths = [LONG, 1, EAGER, INLINE, LONG + 1, 0];
    let ends: Vec<_> = rank.ends().into_iter().filter(|end| !end.blocking).collect();
    let mut dice = Dice(rank.rank() as u64);
    for round in 0..6 {
        let chosen = lengths.map(|_| dice.pick(&ends));
        rank.trying((round, chosen));
        let (mut buffers, mut pending) = (Vec::new(), Vec::new());
        for (seed, (end, len)) in (0..).zip(chosen.iter().zip(lengths)) {
            buffers.push(match rank.leads() {
                true => rank.filled(end.kind, LONG + 1, seed)?.slice(..len)?,
                false => rank.blank(end.kind, LONG + 1)?,
            });
        }
        rank.side.meet()?;
        for caller in [round % 2, 1 - round % 2] {
            for (&end, buffer) in chosen.iter().zip(&buffers).filter(|_| caller == rank.rank()) {
                pending.push(if rank.leads() {
                    rank.at(end).send(buffer, 1, 0)?
                } else {
                    rank.at(end).recv(buffer, 0, ANY)?
                });
            }
            rank.side.meet()?;
        }
        let statuses = pending.into_iter().map(|pending| pending.finish()).collect::<Result<Vec<_>, _>>()?;
        for (index, len) in lengths.into_iter().enumerate() {
            assert_eq!(statuses[index].map(|status| status.nbytes), Some(len));
            assert_holds(&buffers[index].slice(..len)?, index as u32)?;
        }
        rank.side.meet()?;
    }
    Ok(())
}

fn wildcards_take_each_sender_in_order(rank: &Rank) -> Outcome {
    let (end, lengths) = (rank.usual_end(), [INLINE, LONG, EAGER, LONG]);
    let seed = |source: usize, tag: u32| source as u32 * 10 + tag;
    let count = if rank.leads() { lengths.len() * (rank.size() - 1) } else { lengths.len() };
    let buffers = (0..count as u32).map(|tag| rank.filled(end.kind, LONG, seed(rank.rank(), tag)));
    let buffers = buffers.collect::<Outcome<Vec<_>>>()?;
    rank.side.meet()?;
    if !rank.leads() {
        for (tag, (buffer, len)) in (0..).zip(buffers.iter().zip(lengths)) {
            rank.at(end).send(&buffer.slice(..len)?, 0, tag)?;
        }
        return Ok(rank.drain(end.order)?);
    }
    let pending =
        buffers.iter().map(|buffer| rank.at(end).recv(buffer, ANY, ANY)).collect::<Result<Vec<_>, _>>()?;
    let mut next_tags = vec![0; rank.size()];
    for (buffer, pending) in buffers.iter().zip(pending) {
        let status = pending.finish()?.ok_or("a receive has a status")?;
        let source = status.source.ok_or("a message has a source")?;
        assert_eq!((status.tag, status.nbytes), (next_tags[source], lengths[status.tag as usize]));
        assert_holds(&buffer.slice(..status.nbytes)?, seed(source, status.tag))?;
        next_tags[source] += 1;
    }
    Ok(())
}

fn the_oldest_receive_wins(rank: &Rank) -> Outcome {
    if rank.leads() {
        rank.side.meet()?;
        return Ok([5, 5, 5, 6]
            .into_iter()
            .zip(0u32..)
            .try_for_each(|(tag, value)| rank.send(&[value], 1, tag))?);
    }
    let into = Buffer::from(vec![9u32; 4]);
    let requests = [
        rank.irecv(&into.slice(0..1)?, 0, 6)?,
        rank.irecv(&into.slice(1..2)?, ANY, ANY)?,
        rank.irecv(&into.slice(2..3)?, 0, 5)?,
        rank.irecv(&into.slice(3..4)?, ANY, 5)?,
    ];
    rank.side.meet()?;
    streamwire::wait_all(requests)?;
    assert_eq!(into.to_vec()?, [3, 0, 1, 2]);
    Ok(())
}

fn a_rank_can_send_to_itself(rank: &Rank) -> Outcome {
    let own = rank.rank();
    for (end, len) in rank.main_ends().into_iter().flat_map(|end| [INLINE, LONG].map(|len| (end, len))) {
        for send_first in [true, false] {
            rank.trying((end, len, send_first));
            let (data, into) = (rank.filled(end.kind, len, 1)?, rank.blank(end.kind, len)?);
            rank.side.meet()?;
            let (first, second) = match send_first {
                true => (rank.at(end).send(&data, own, 0)?, rank.at(end).recv(&into, own, 0)?),
                false => (
                    rank.at(End { blocking: false, ..end }).recv(&into, own, 0)?,
                    rank.at(end).send(&data, own, 0)?,
                ),
            };
            second.finish()?;
            first.finish()?;
            assert_holds(&into, 1)?;
            rank.side.meet()?;
        }
    }
    Ok(())
}

fn the_null_peer_moves_nothing(rank: &Rank) -> Outcome {
    for end in rank.main_ends() {
        let into = rank.blank(end.kind, 8)?;
        let status = rank.at(end).recv(&into, NULL, 3)?.finish()?.ok_or("a receive has a status")?;
        assert_eq!((status.source, status.nbytes, status.path), (None, 0, Path::Null));
        assert_blank(&into)?;
        rank.send(&into, NULL, 3)?;
        rank.on(rank.usual_stream()).send(&into, None, 3)?;
    }
    assert_eq!(rank.probe(NULL, ANY)?.source, None);
    rank.barrier()?;
    assert_eq!(rank.try_probe(ANY, ANY)?, None);
    Ok(())
}

fn a_probe_describes_and_leaves_its_message(rank: &Rank) -> Outcome {
    for len in [0, INLINE, EAGER, LONG] {
        assert_eq!(rank.try_probe(ANY, ANY)?, None);
        rank.side.meet()?;
        if rank.leads() {
            rank.send(&pattern(len, 1), 1, 8)?;
        } else {
            let status = rank.probe(ANY, ANY)?;
            assert_eq!((status.source, status.tag, status.nbytes), (Some(0), 8, len));
            assert_eq!((rank.try_probe(0, 8)?, rank.try_probe(0, 9)?), (Some(status), None));
            let mut into = vec![BLANK; status.nbytes];
            rank.recv(&mut into, 0, 8)?;
            assert_same(&into, &pattern(len, 1));
        }
    }
    Ok(())
}

/// A send on a stalled stream is matched ahead of a later one that is ready.
fn a_send_is_seen_when_it_is_called(rank: &Rank) -> Outcome {
    let (end, gate) = (rank.usual_end(), Gate::new(rank)?);
    let buffer = rank.blank(end.kind, LONG)?;
    rank.side.meet()?;
    // A first transfer maps and pins memory, which is kept out of the time that the gate has.
    rank.transfer(end, &buffer, 0, true)?;
    buffer.copy_from(&pattern(LONG, rank.rank() as u32))?;
    rank.side.meet()?;
    if rank.leads() {
        gate.stall(rank, end.order)?;
        let pending = rank.at(end).send(&buffer, 1, 1)?;
        rank.send(&[0u8], 1, 2)?;
        rank.side.meet()?;
        gate.open();
        pending.finish()?;
    } else {
        assert_eq!((rank.probe(0, 2)?.tag, rank.probe(ANY, ANY)?.tag), (2, 1));
        let receipt = rank.on(rank.usual_stream()).recv(&buffer, ANY, ANY)?;
        assert_eq!((receipt.status()?.tag, rank.recv(&mut [0u8], ANY, ANY)?.tag), (1, 2));
        rank.side.meet()?;
        receipt.synchronize()?;
    }
    assert_holds(&buffer, 0)
}
