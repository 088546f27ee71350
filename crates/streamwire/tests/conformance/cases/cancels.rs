//! Taking back requests that are not matched.

use ErrorKind::Cancelled;

use crate::harness::setup::Setup;
use crate::kit::*;

pub fn cases() -> Vec<Case> {
    // Under no-sm a send within one GPU is staged, and so is complete without its receiver.
    let sends_wait = |setup: &Setup| setup.goes_direct() && !setup.no_sm();
    vec![
        case!(a_cancelled_receive_leaves_the_message_to_the_next).data_path(),
        case!(a_cancelled_send_is_never_received).needs(sends_wait),
        case!(a_matched_request_goes_on).data_path(),
        case!(of_a_cancel_and_a_match_exactly_one_wins).needs(sends_wait),
        case!(cancelled_sends_give_their_room_back)
            .configure(|config| config.unreceived_limit = 4)
            .needs(sends_wait),
        case!(another_thread_can_abort_every_wait),
        case!(another_thread_can_abort_a_close),
        case!(an_abort_is_a_death_to_a_stranger_too)
            .cpu()
            .needs(|setup| setup.is_local() && !setup.threads()),
    ]
}

/// Starts rank 0's send or rank 1's receive, tries to cancel it `after` something, and sees it through.
fn attempt(rank: &Rank, end: End, buffer: &Buffer<u8>, after: impl FnOnce() -> Outcome) -> Outcome<bool> {
    let (is_cancelled, outcome) = match rank.stream(end.order).map(|stream| rank.on(stream)) {
        None => {
            let mut request = if rank.leads() { rank.isend(buffer, 1, 7) } else { rank.irecv(buffer, 0, 7) }?;
            after()?;
            (request.cancel(), request.wait().map(drop))
        }
        Some(on) => {
            let mut request = if rank.leads() { on.isend(buffer, 1, 7) } else { on.irecv(buffer, 0, 7) }?;
            after()?;
            (request.cancel(), request.wait().map(drop))
        }
    };
    if is_cancelled {
        assert_fails(outcome, &[Cancelled], "with tag 7");
    } else {
        outcome?;
    }
    // A cancellation is no failure of its stream.
    rank.drain(end.order)?;
    Ok(is_cancelled)
}

fn a_cancelled_receive_leaves_the_message_to_the_next(rank: &Rank) -> Outcome {
    for (end, len) in rank.main_ends().into_iter().flat_map(|end| [(end, INLINE), (end, LONG)]) {
        rank.trying((end, len));
        let first = rank.blank(end.kind, len)?;
        let second = if rank.leads() { rank.filled(end.kind, len, 1)? } else { rank.blank(end.kind, len)? };
        rank.side.meet()?;
        assert!(rank.leads() || attempt(rank, end, &first, || Ok(()))?);
        rank.side.meet()?;
        rank.transfer(end, &second, 7, true)?;
        assert_holds(&second, 1)?;
        assert_blank(&first)?;
    }
    Ok(())
}

fn a_cancelled_send_is_never_received(rank: &Rank) -> Outcome {
    for end in [End { order: Order::Thread, kind: Kind::AllocHost, blocking: false }, rank.usual_end()] {
        rank.trying(end);
        let first = rank.filled(end.kind, LONG, 1)?;
        let second = if rank.leads() { rank.filled(end.kind, LONG, 2)? } else { rank.blank(end.kind, LONG)? };
        rank.side.meet()?;
        if rank.leads() {
            assert!(attempt(rank, end, &first, || rank.side.meet().and_then(|()| rank.side.meet()))?);
        } else {
            rank.side.meet()?;
            assert_eq!(rank.probe(0, 7)?.nbytes, LONG);
            rank.side.meet()?;
        }
        rank.side.meet()?;
        assert!(rank.try_probe(ANY, ANY)?.is_none());
        rank.side.meet()?;
        rank.transfer(end, &second, 7, true)?;
        assert_holds(&second, 2)?;
    }
    Ok(())
}

fn a_matched_request_goes_on(rank: &Rank) -> Outcome {
    for (end, first) in rank.main_ends().into_iter().flat_map(|end| [(end, 0), (end, 1)]) {
        rank.trying((end, first));
        let buffer = if rank.leads() { rank.filled(end.kind, LONG, 1)? } else { rank.blank(end.kind, LONG)? };
        rank.side.meet()?;
        let goes_first = rank.rank() == first;
        (!goes_first).then(|| rank.side.meet()).transpose()?;
        // Messages keep their order, so the barrier's come after the envelope.
        let both_have_called = || goes_first.then(|| rank.side.meet()).transpose().and(Ok(rank.barrier()?));
        assert!(!attempt(rank, end, &buffer, both_have_called)?);
        assert_holds(&buffer, 1)?;
    }
    Ok(())
}

fn of_a_cancel_and_a_match_exactly_one_wins(rank: &Rank) -> Outcome {
    let (end, mut dice) = (rank.usual_end(), Dice(rank.rank() as u64 + 1));
    let buffer = rank.blank(end.kind, LONG)?;
    for round in 0..rank.rounds(300) as u32 {
        rank.trying(round);
        buffer.copy_from(&if rank.leads() { pattern(LONG, round) } else { vec![BLANK; LONG] })?;
        rank.side.meet()?;
        let mut dawdle = || (0..dice.below(4)).for_each(|_| std::thread::yield_now());
        dawdle();
        let is_cancelled = attempt(rank, end, &buffer, || {
            dawdle();
            Ok(())
        })?;
        let mut theirs = [0u8];
        rank.exchange([(&[u8::from(is_cancelled)], rank.peer(), 1)], [(&mut theirs, rank.peer(), 1)])?;
        assert_eq!(theirs == [1], is_cancelled);
        if is_cancelled && !rank.leads() { assert_blank(&buffer) } else { assert_holds(&buffer, round) }?;
    }
    Ok(())
}

fn cancelled_sends_give_their_room_back(rank: &Rank) -> Outcome {
    let end = rank.usual_end();
    let buffer = rank.filled(end.kind, LONG, 1)?;
    rank.side.meet()?;
    for _ in 0..if rank.leads() { 20 } else { 0 } {
        assert!(attempt(rank, end, &buffer, || Ok(()))?);
    }
    Ok(())
}

fn another_thread_can_abort_every_wait(rank: &Rank) -> Outcome {
    let end = rank.usual_end();
    let buffers = [rank.blank(end.kind, LONG)?, rank.blank(Kind::Vec, LONG)?, rank.blank(Kind::Vec, 8)?];
    let (region, _remote) = rank.swap_regions(&buffers[2], 1)?;
    let request = rank.pair(&buffers[1], None, 0)?;
    rank.side.meet()?;
    if rank.leads() {
        assert_fails(rank.recv(&mut [0u8], 1, 0), &[ErrorKind::PeerLost], "rank 1");
        return Ok(());
    }
    let (comm, receipt) = (rank.comm, rank.on(rank.usual_stream()).recv(&buffers[0], 0, 1)?);
    let waits: [&(dyn Fn() -> streamwire::Result<()> + Sync); 5] = [
        &|| comm.recv(&mut [0u8], 0, 2).map(drop),
        &|| comm.probe(ANY, ANY).map(drop),
        &|| comm.barrier(),
        &|| request.start().and_then(|()| request.wait().map(drop)),
        &|| region.wait(0, 1, 0),
    ];
    std::thread::scope(|scope| {
        let threads = waits.map(|wait| scope.spawn(wait));
        let waiting = || comm.report().map_or(0, |report| report.to_json().matches("\"waiting\"").count());
        assert!(eventually(|| waiting() >= waits.len() + 2), "{}", comm.report().unwrap());
        scope.spawn(|| comm.clone().abort());
        for thread in threads {
            assert_fails(thread.join().unwrap(), &[ErrorKind::Closed], "left the job");
        }
    });
    assert_fails(receipt.synchronize(), &[ErrorKind::Closed], "left the job");
    Ok(rank.drain(end.order)?)
}

fn another_thread_can_abort_a_close(rank: &Rank) -> Outcome {
    let (comm, buffer) = (rank.comm, rank.blank(rank.usual_end().kind, LONG)?);
    rank.side.meet()?;
    if rank.leads() {
        rank.on(rank.usual_stream()).recv(&buffer, 1, 0)?;
        std::thread::scope(|scope| {
            let closing = scope.spawn(|| comm.clone().close());
            assert!(eventually(|| comm
                .report()
                .is_ok_and(|report| report.to_string().contains("the end of close"))));
            comm.clone().abort();
            assert_fails(closing.join().unwrap(), &[ErrorKind::Closed], "left the job");
        });
    }
    Ok(())
}

fn an_abort_is_a_death_to_a_stranger_too(rank: &Rank) -> Outcome {
    rank.leads().then(|| rank.comm.clone().abort());
    rank.side.meet()?;
    if !rank.leads() {
        assert_fails(rank.recv(&mut [0u8], 0, 0), &[ErrorKind::PeerLost], "rank 0 has died");
    }
    Ok(())
}
