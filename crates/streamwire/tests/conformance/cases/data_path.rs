//! The right bytes arrive, and no others change, between any two ends.

use streamwire::Config;

use crate::kit::*;

/// Lengths on both sides of the inline and eager limits, and of the widths that copies use.
const SHORT_LENGTHS: [usize; 11] = [0, 1, 15, 16, 1023, 1024, 1025, 4099, 16383, 16384, 8];
const LONG_LENGTHS: [usize; 4] = [16385, 32768, 65537, LONG];
const HUGE_LENGTHS: [usize; 4] = [(2 << 20) - 1, 2 << 20, (2 << 20) + 1, (9 << 20) + 13];
/// The bytes on each side of a buffer that must not change.
const MARGIN: usize = 64;

pub fn cases() -> Vec<Case> {
    vec![
        case!(short_messages_between_all_ends).data_path(),
        case!(long_messages_between_all_ends).data_path(),
        case!(messages_of_many_chunks).data_path(),
        case!(a_shorter_message_leaves_the_rest).data_path(),
        case!(a_message_may_end_in_any_chunk_of_its_receive).data_path(),
        case!(an_overlong_message_is_refused).data_path(),
        case!(statuses_tell_the_predicted_path).data_path(),
        case!(a_receive_takes_whatever_comes).data_path(),
        case!(small_sends_may_be_received_in_reverse).data_path(),
        case!(an_isend_moves_before_its_wait).data_path(),
        case!(all_lengths).named("thresholds_may_be_the_defaults").configure(default_thresholds),
        case!(all_lengths).named("thresholds_may_be_zero").configure(thresholds::<0>),
        case!(all_lengths).named("thresholds_may_be_anywhere").configure(thresholds::<32768>),
        case!(all_lengths).named("thresholds_may_be_huge").configure(thresholds::<{ 1 << 50 }>),
        case!(a_threshold_gives_way_to_staging_limit)
            .configure(|config| (config.direct_from_alloc, config.staging_limit) = (1 << 50, 4 * LONG as u64))
            .needs(|setup| setup.goes_direct()),
    ]
}

fn thresholds<const BYTES: u64>(config: &mut Config) {
    (config.direct_from_host, config.direct_from_alloc, config.direct_from_device) = (BYTES, BYTES, BYTES);
    (config.inline_limit, config.zero_copy_from) = (BYTES, BYTES);
}

fn default_thresholds(config: &mut Config) {
    let Config { direct_from_host, direct_from_alloc, .. } = Config::default();
    (config.direct_from_host, config.direct_from_alloc) = (direct_from_host, direct_from_alloc);
}

fn all_lengths(rank: &Rank) -> Outcome {
    travel(rank, &trips(rank, &[&SHORT_LENGTHS[..], &LONG_LENGTHS].concat(), 100))?;
    check_predictions(rank)
}

/// Many more sends than `staging_limit` holds are started before any receive, as they could be with no threshold.
fn a_threshold_gives_way_to_staging_limit(rank: &Rank) -> Outcome {
    let buffer = rank.filled(Kind::AllocHost, LONG, rank.rank() as u32)?;
    if rank.leads() {
        let requests = (0..20).map(|_| rank.isend(&buffer, 1, 0)).collect::<Result<Vec<_>, _>>()?;
        rank.side.meet()?;
        return Ok(streamwire::wait_all(requests).map(drop)?);
    }
    rank.side.meet()?;
    for index in 0..20 {
        let expected = if index < 2 { Path::Staged(Reason::Threshold) } else { Path::Direct };
        assert_eq!(rank.recv(&buffer, 0, 0)?.path, expected, "message {index}");
        assert_holds(&buffer, 0)?;
    }
    Ok(())
}

/// One message from rank 0 to rank 1.
#[derive(Clone, Copy, Debug)]
struct Trip {
    ends: [End; 2],
    send_first: bool,
    len: usize,
    /// The length of the receive buffer.
    room: usize,
    offsets: [usize; 2],
}

/// A trip for each pair of ends and order of calls, or a sample of `most` of them.
fn trips(rank: &Rank, lengths: &[usize], most: usize) -> Vec<Trip> {
    let (ends, mut dice, mut trips) = (rank.ends(), Dice(lengths[0] as u64), Vec::new());
    for (&sender, &receiver) in
        ends.iter().flat_map(|sender| ends.iter().map(move |receiver| (sender, receiver)))
    {
        for send_first in [true, false] {
            let (len, offsets) = (dice.pick(lengths), [(); 2].map(|()| dice.pick(&[0, 0, 1, 4, 13])));
            trips.push(Trip { ends: [sender, receiver], send_first, len, room: len, offsets });
        }
    }
    while trips.len() > most {
        trips.swap_remove(dice.below(trips.len()));
    }
    trips
}

fn travel(rank: &Rank, trips: &[Trip]) -> Outcome {
    let longest = trips.iter().map(|trip| trip.len.max(trip.room)).max().unwrap_or(0) + 3 * MARGIN;
    let arenas = rank.kinds().iter().map(|&kind| rank.blank(kind, longest)).collect::<Outcome<Vec<_>>>()?;
    rank.side.meet()?;
    for (tag, trip) in (0..).zip(trips) {
        rank.trying(trip);
        let (end, start) = (trip.ends[rank.rank()], MARGIN + trip.offsets[rank.rank()]);
        let (arena, message) = (&arenas[end.kind as usize], pattern(trip.len, tag));
        if rank.leads() {
            let data = arena.slice(start..start + trip.len)?;
            data.copy_from(&message)?;
            rank.transfer(end, &data, tag, trip.send_first).map(drop).or_else(|error| {
                // Whether the sender hears of a message that does not fit depends on its path.
                if trip.len > trip.room && error.kind() == ErrorKind::Aborted { Ok(()) } else { Err(error) }
            })?;
        } else {
            let surroundings = arena.slice(..start + trip.room + MARGIN)?;
            let mut expected = vec![BLANK; surroundings.len()];
            surroundings.copy_from(&expected)?;
            let outcome = rank.transfer(end, &arena.slice(start..start + trip.room)?, tag, trip.send_first);
            let mut actual = surroundings.to_vec()?;
            if trip.len > trip.room {
                let error = assert_fails(outcome, &[ErrorKind::Truncated], &trip.len.to_string());
                assert_eq!((error.peer(), error.tag()), (Some(0), Some(tag)));
            } else {
                let status = outcome?.ok_or("a receive has a status")?;
                assert_eq!((status.source, status.tag, status.nbytes), (Some(0), tag, trip.len));
                expected[start..][..trip.len].copy_from_slice(&message);
            }
            if has_frozen_length(rank, end) {
                let rest = start + if trip.len > trip.room { 0 } else { trip.len }..start + trip.room;
                actual[rest].iter_mut().filter(|byte| **byte == 0).for_each(|byte| *byte = BLANK);
            }
            assert_same(&actual, &expected);
        }
        rank.side.meet()?;
    }
    Ok(())
}

/// Whether the end's copy is queued before its length is known. Such a receive may clear the rest of its buffer,
/// but must not put another message's bytes there.
fn has_frozen_length(rank: &Rank, end: End) -> bool {
    rank.setup.no_sm() && end.kind.on_device() && end.order != Order::Thread
}

fn short_messages_between_all_ends(rank: &Rank) -> Outcome {
    travel(rank, &trips(rank, &SHORT_LENGTHS, rank.rounds(1800)))?;
    if !rank.setup.gpu() {
        SHORT_LENGTHS.iter().try_for_each(|&len| travel(rank, &trips(rank, &[len], usize::MAX)))?;
    }
    Ok(())
}

fn long_messages_between_all_ends(rank: &Rank) -> Outcome {
    travel(rank, &trips(rank, &LONG_LENGTHS, rank.rounds(1800)))
}

fn messages_of_many_chunks(rank: &Rank) -> Outcome {
    let mut trips = trips(rank, &HUGE_LENGTHS, 20);
    for (len, send_first) in
        [((2 << 20) + 1, true), (2 << 20, false), ((17 << 20) + 5, true), (17 << 20, false)]
    {
        trips.push(Trip { ends: [rank.usual_end(); 2], send_first, len, room: len, offsets: [13, 0] });
    }
    travel(rank, &trips)
}

fn a_shorter_message_leaves_the_rest(rank: &Rank) -> Outcome {
    let (mut trips, mut dice) = (trips(rank, &[0, 3, INLINE, EAGER, 20_001], rank.rounds(400)), Dice(1));
    trips.iter_mut().for_each(|trip| trip.room += dice.pick(&[1, 2000, 40_000]));
    travel(rank, &trips)
}

fn a_message_may_end_in_any_chunk_of_its_receive(rank: &Rank) -> Outcome {
    let lengths = [1, (512 << 10) - 1, 512 << 10, (512 << 10) + 1, 640 << 10, (1 << 20) + 7, 3 << 20];
    let (ends, offsets) = ([rank.usual_end(); 2], [0, 4]);
    let trips = [3 << 20, 10 << 20]
        .map(|room| lengths.map(|len| Trip { ends, send_first: false, len, room, offsets }));
    travel(rank, trips.as_flattened())
}

fn an_overlong_message_is_refused(rank: &Rank) -> Outcome {
    let (mut trips, mut dice) = (trips(rank, &[INLINE, EAGER, 40_000], rank.rounds(300)), Dice(2));
    // One in four fits, to show that the communicator and its streams are still usable.
    trips.iter_mut().for_each(|trip| trip.room = dice.pick(&[0, trip.len / 3, trip.len - 1, trip.len]));
    travel(rank, &trips)
}

fn statuses_tell_the_predicted_path(rank: &Rank) -> Outcome {
    let kind = if rank.setup.no_sm() { Kind::AllocHost } else { rank.usual_end().kind }.for_routes();
    let path = rank.path(rank.peer())?.route(kind, kind, LONG).send_first;
    assert_eq!(path == Path::Direct, rank.setup.goes_direct());
    check_predictions(rank)
}

fn check_predictions(rank: &Rank) -> Outcome {
    let paths = rank.path(rank.peer())?;
    let arenas = rank.kinds().iter().map(|&kind| rank.blank(kind, LONG)).collect::<Outcome<Vec<_>>>()?;
    for (&from, &to) in rank.kinds().iter().flat_map(|from| rank.kinds().iter().map(move |to| (from, to))) {
        for (len, send_first) in [INLINE, EAGER, LONG].into_iter().flat_map(|len| [(len, true), (len, false)])
        {
            rank.trying((from, to, len, send_first));
            let end =
                End { order: Order::Thread, kind: if rank.leads() { from } else { to }, blocking: false };
            let status = rank.transfer(end, &arenas[end.kind as usize].slice(..len)?, 0, send_first)?;
            let route = paths.route(from.for_routes(), to.for_routes(), len);
            if !rank.leads() {
                let predicted = if send_first { route.send_first } else { route.receive_first };
                assert_eq!(status.map(|status| status.path), Some(predicted));
            }
            rank.side.meet()?;
        }
    }
    Ok(())
}

/// A wildcard receive that is queued first cannot know the length, memory or path of its message.
fn a_receive_takes_whatever_comes(rank: &Rank) -> Outcome {
    let into = rank.blank(rank.usual_end().kind, LONG)?;
    for (tag, (&kind, len)) in
        (0..).zip(rank.kinds().iter().flat_map(|kind| [0, INLINE, EAGER, LONG].map(|len| (kind, len))))
    {
        rank.trying((kind, len));
        let data = rank.filled(kind, LONG, tag)?.slice(..len)?;
        rank.side.meet()?;
        if rank.leads() {
            rank.side.meet()?;
            rank.send(&data, 1, tag)?;
        } else {
            let pending = rank.at(rank.usual_end()).recv(&into, ANY, ANY)?;
            rank.side.meet()?;
            let status = pending.finish()?.ok_or("a receive has a status")?;
            assert_eq!((status.source, status.tag, status.nbytes), (Some(0), tag, len));
            assert_holds(&into.slice(..len)?, tag)?;
        }
        rank.side.meet()?;
    }
    Ok(())
}

/// The first send must not wait for its receive, which is queued behind the second's.
fn small_sends_may_be_received_in_reverse(rank: &Rank) -> Outcome {
    let receiver = rank.usual_end();
    for (sender, len) in
        rank.ends().into_iter().filter(|end| end.blocking).zip([8, 16384].into_iter().cycle())
    {
        rank.trying((sender, len));
        if rank.leads() {
            let data = [rank.filled(sender.kind, len, 1)?, rank.filled(sender.kind, len, 2)?];
            rank.side.meet()?;
            rank.side.meet()?;
            rank.at(sender).send(&data[0], 1, 1)?;
            rank.at(sender).send(&data[1], 1, 2)?.finish()?;
        } else {
            let into = [rank.blank(receiver.kind, LONG)?, rank.blank(receiver.kind, len)?];
            rank.side.meet()?;
            rank.at(receiver).recv(&into[1], 0, 2)?;
            let last = rank.at(receiver).recv(&into[0], 0, 1)?;
            rank.side.meet()?;
            last.finish()?;
            assert_holds(&into[0].slice(..len)?, 1)?;
            assert_holds(&into[1], 2)?;
        }
        rank.side.meet()?;
    }
    Ok(())
}

fn an_isend_moves_before_its_wait(rank: &Rank) -> Outcome {
    let [receiver, on_stream, _, on_thread] = rank.main_ends();
    for (sender, len) in [on_stream, on_thread].into_iter().flat_map(|end| [(end, EAGER), (end, LONG)]) {
        for send_first in [true, false] {
            rank.trying((sender, len, send_first));
            let buffer = if rank.leads() {
                rank.filled(sender.kind, len, 7)?
            } else {
                rank.blank(receiver.kind, len)?
            };
            rank.side.meet()?;
            if rank.leads() != send_first {
                rank.side.meet()?;
            }
            let pending = match rank.leads() {
                true => rank.at(sender).send(&buffer, 1, 0)?,
                false => rank.at(receiver).recv(&buffer, 0, 0)?,
            };
            if rank.leads() == send_first {
                rank.side.meet()?;
            }
            // The sender makes no call until the receiver has the data.
            if rank.leads() {
                rank.side.meet()?;
                pending.finish()?;
            } else {
                pending.finish()?;
                rank.side.meet()?;
                assert_holds(&buffer, 7)?;
            }
            rank.side.meet()?;
        }
    }
    Ok(())
}
