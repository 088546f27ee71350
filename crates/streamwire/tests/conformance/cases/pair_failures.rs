//! Persistent pairs that time out, lose their peer or are given up.

use std::thread;

use ErrorKind::{Aborted, Closed, Mismatch, PeerLost, Timeout};

use crate::harness::setup::Setup;
use crate::kit::*;

pub fn cases() -> Vec<Case> {
    let cheap = |setup: &Setup| !setup.gpu() || setup.threads();
    vec![
        case!(a_timeout_is_final_at_both_ends).data_path(),
        case!(a_receive_that_never_matched_leaves_its_place),
        case!(a_timed_out_round_gets_no_late_write),
        case!(a_failed_receive_fails_the_send_behind_it).ranks(3),
        case!(a_freed_request_ends_its_peers_wait),
        case!(a_dropped_request_finishes_or_fails),
        case!(a_close_ends_the_rounds_that_wait_for_it),
        case!(a_death_ends_every_round).ending(Ending::Death).needs(cheap),
        case!(a_drop_that_ends_a_streams_wait_is_reported).cpu(),
        case!(a_send_that_failed_before_its_drop_is_reported).cpu(),
    ]
}

fn start_and_finish(rank: &Rank, order: Order, request: &Persistent) -> streamwire::Result<()> {
    let driver = rank.drive(order, request);
    driver.start().and(driver.finish())
}

/// A receive on `request` that is meant to run out.
fn time_out(rank: &Rank, order: Order, request: &mut Persistent) -> streamwire::Result<()> {
    request.set_timeout(BRIEF);
    let hasty = rank.with_timeout(BRIEF);
    let waited =
        rank.stream(order).map_or_else(|| request.wait().map(drop), |stream| hasty.on(stream).wait(request));
    waited.and(rank.drain(order))
}

fn a_timeout_is_final_at_both_ends(rank: &Rank) -> Outcome {
    for (order, kind) in rank.main_placings() {
        rank.trying((order, kind));
        let mut request = rank.pair(&rank.blank(kind, LONG)?, None, 42)?;
        rank.warm_up(order, &request, false)?;
        if !rank.leads() {
            rank.drive(order, &request).start()?;
            let error = assert_fails(
                time_out(rank, order, &mut request),
                &[Timeout],
                "persistent receive from rank 0 with tag 42",
            );
            assert_eq!((error.peer(), error.tag()), (Some(0), Some(42)));
            assert_fails(request.start(), &[Timeout], "did not arrive");
        }
        rank.side.meet()?;
        if rank.leads() {
            // Over a network, the round that the receiver has room for may leave before the news comes.
            let rounds = if rank.setup.is_local() { 1 } else { 2 };
            assert_fails(
                (0..rounds).try_for_each(|_| start_and_finish(rank, order, &request)),
                &[Aborted],
                "rank 1 gave the request up",
            );
        }
        request.free()?;
        rank.drain(order)?;
    }
    Ok(())
}

fn a_receive_that_never_matched_leaves_its_place(rank: &Rank) -> Outcome {
    let end = rank.usual_end();
    let buffer = rank.filled(end.kind, LONG, rank.rank() as u32)?;
    if !rank.leads() {
        let mut request = rank.pair(&buffer, None, 0)?;
        request.start()?;
        assert_fails(time_out(rank, end.order, &mut request), &[Timeout], "no request to match it");
    }
    rank.side.meet()?;
    start_and_finish(rank, end.order, &rank.pair(&buffer, None, 0)?)?;
    assert_holds(&buffer, 0)
}

/// The sender is prepared, and its stream is stalled ahead of its marks.
fn a_timed_out_round_gets_no_late_write(rank: &Rank) -> Outcome {
    let (end, gate) = (rank.usual_end(), Gate::new(rank)?);
    let buffer = rank.blank(end.kind, 2 * LONG)?;
    let mut request = rank.pair(&buffer, Some([2, 2]), 0)?;
    rank.warm_up(end.order, &request, true)?;
    rank.leads().then(|| buffer.copy_from(&pattern(2 * LONG, 1))).transpose()?;
    let driver = rank.drive(end.order, &request);
    driver.start()?;
    if rank.leads() {
        driver.prepare()?;
        gate.stall(rank, end.order)?;
        driver.pready(0..2)?;
        driver.wait()?;
        assert!(eventually(|| gate.is_reached()));
        rank.side.meet()?;
        rank.side.meet()?;
        gate.open();
        assert_fails(rank.drain(end.order), &[Aborted], "gave the request up");
        return rank.side.meet();
    }
    rank.side.meet()?;
    assert_fails(time_out(rank, end.order, &mut request), &[Timeout], "did not arrive");
    rank.side.meet()?;
    rank.side.meet()?;
    thread::sleep(Duration::from_millis(5));
    assert_blank(&buffer)
}

/// Rank 1 passes on what it never gets from rank 0, by persistent requests or plain calls.
fn a_failed_receive_fails_the_send_behind_it(rank: &Rank) -> Outcome {
    let (end, own, on) = (rank.usual_end(), rank.rank(), rank.on(rank.usual_stream()));
    for (first, second) in [(true, true), (true, false), (false, true)] {
        rank.trying((first, second));
        let buffer = rank.blank(end.kind, LONG)?;
        let recv = (own > 0).then(|| rank.recv_init(&buffer, own - 1, 0)).transpose()?;
        let send = (own < 2).then(|| rank.send_init(&buffer, own + 1, 0)).transpose()?;
        for request in [&recv, &send, &recv, &send, &recv, &send].into_iter().flatten() {
            on.start(request).and_then(|()| on.prepare(request)).and_then(|()| on.wait(request))?;
        }
        rank.drain(end.order)?;
        rank.side.meet()?;
        let receive = |persistent: bool, timeout| {
            let comm = rank.with_timeout(timeout);
            match recv.as_ref().filter(|_| persistent) {
                Some(recv) => on.start(recv).and_then(|()| comm.on(rank.usual_stream()).wait(recv)),
                None => comm.on(rank.usual_stream()).recv(&buffer, own - 1, 1).map(drop),
            }
        };
        if own == 1 {
            receive(first, 2 * BRIEF)?;
            let sent = match send.as_ref().filter(|_| second) {
                Some(send) => on.start(send).and(on.wait(send)),
                None => on.send(&buffer, 2, 1),
            };
            assert_fails(sent.and(rank.drain(end.order)), &[Timeout, Aborted], "from rank 0");
        } else if own == 2 {
            assert_fails(
                receive(second, Duration::from_secs(4)).and(rank.drain(end.order)),
                &[Aborted],
                "rank 1 gave",
            );
        }
        rank.side.meet()?;
    }
    Ok(())
}

fn a_freed_request_ends_its_peers_wait(rank: &Rank) -> Outcome {
    for ((order, kind), leaver) in
        rank.main_placings().into_iter().flat_map(|placing| [(placing, 0), (placing, 1)])
    {
        rank.trying((order, kind, leaver));
        let buffer = rank.filled(kind, LONG, rank.rank() as u32)?;
        let mut request = rank.pair(&buffer, None, 0)?;
        rank.warm_up(order, &request, false)?;
        // A last round still arrives, however soon its sender frees.
        rank.leads().then(|| buffer.copy_from(&pattern(LONG, 5))).transpose()?;
        start_and_finish(rank, order, &request)?;
        assert_holds(&buffer, 5)?;
        if rank.rank() == leaver {
            request.free()?;
        } else {
            let mut outcomes = (0..3).map(|_| start_and_finish(rank, order, &request));
            assert_fails(
                outcomes.find(Result::is_err).unwrap_or(Ok(())),
                &[Aborted],
                "has freed its request",
            );
            rank.drain(order)?;
        }
        rank.side.meet()?;
    }
    Ok(())
}

fn a_dropped_request_finishes_or_fails(rank: &Rank) -> Outcome {
    for ((_, kind), marked) in
        rank.main_placings().into_iter().flat_map(|placing| [(placing, 2), (placing, 1)])
    {
        rank.trying((kind, marked));
        let buffer = rank.filled(kind, 2 * LONG, rank.rank() as u32)?;
        let request = rank.pair(&buffer, Some([2, 2]), 0)?;
        if rank.leads() {
            request.start()?;
            request.pready_range(..marked)?;
            drop(request);
            rank.side.meet()?;
            buffer.copy_from(&pattern(2 * LONG, 9))?;
        } else {
            rank.side.meet()?;
            let outcome = start_and_finish(rank, Order::Thread, &request);
            match marked {
                2 => outcome.map_err(Into::into).and_then(|()| assert_holds(&buffer, 0))?,
                _ => _ = assert_fails(outcome, &[Aborted], "dropped or closed while it was active"),
            }
        }
        rank.side.meet()?;
    }
    Ok(())
}

/// Rank 1 waits for a matched receive, an unmatched one and an unmatched send, in each placing.
fn outlive(rank: &Rank, leave: impl FnOnce(Vec<Persistent>) -> Outcome) -> Outcome {
    let mut requests = Vec::new();
    for (order, kind) in rank.main_placings() {
        let matched = rank.pair(&rank.blank(kind, LONG)?, None, 0)?;
        rank.warm_up(order, &matched, false)?;
        requests.push((order, matched));
        if !rank.leads() {
            requests.push((order, rank.recv_init(&rank.blank(kind, LONG)?, 0, 1)?));
            requests.push((order, rank.send_init(&rank.blank(kind, LONG)?, 0, 2)?));
        }
    }
    if rank.leads() {
        rank.side.meet()?;
        return leave(requests.into_iter().map(|(_, request)| request).collect());
    }
    requests.iter().try_for_each(|(order, request)| rank.drive(*order, request).start())?;
    rank.side.meet()?;
    for (index, (order, request)) in requests.iter().enumerate() {
        rank.trying(index);
        assert_fails(rank.drive(*order, request).finish(), &[PeerLost], "rank 0 has");
    }
    Ok(())
}

fn a_close_ends_the_rounds_that_wait_for_it(rank: &Rank) -> Outcome {
    outlive(rank, |requests| {
        rank.comm.clone().close()?;
        requests.iter().for_each(|request| _ = assert_fails(request.start(), &[Closed], "closed"));
        Ok(())
    })
}

fn a_death_ends_every_round(rank: &Rank) -> Outcome {
    outlive(rank, |requests| {
        let _requests = outliving_a_death(requests);
        rank.die()
    })
}

/// The closure runs although its partition never comes.
fn a_drop_that_ends_a_streams_wait_is_reported(rank: &Rank) -> Outcome {
    let (buffer, result) = (rank.blank(Kind::Vec, INLINE)?, rank.blank(Kind::Vec, INLINE)?);
    let request = rank.pair(&buffer, Some([1, 1]), 0)?;
    request.r#match()?;
    rank.side.meet()?;
    if !rank.leads() {
        rank.on(&rank.cpu).start(&request)?;
        rank.on(&rank.cpu).parrived(&request, 0)?;
        rank.cpu.run((buffer.reads(), result.writes()), |(from, to)| to.copy_from_slice(from))?;
        drop(request);
        let outcome = rank.cpu.synchronize().and(result.to_vec()).and(rank.check());
        assert_fails(outcome, &[Closed], "while it was active");
    }
    rank.side.meet()
}

fn a_send_that_failed_before_its_drop_is_reported(rank: &Rank) -> Outcome {
    let request = rank.pair(&rank.blank(Kind::Vec, INLINE + rank.rank())?, None, 0)?;
    if rank.leads() {
        request.start()?;
        rank.side.meet()?;
        rank.side.meet()?;
        thread::sleep(BRIEF);
        drop(request);
        thread::sleep(BRIEF);
        assert_fails(rank.check(), &[Mismatch], "must agree");
    } else {
        rank.side.meet()?;
        assert_fails(request.start().and(request.wait()), &[Mismatch], "must agree");
        rank.side.meet()?;
    }
    Ok(())
}
