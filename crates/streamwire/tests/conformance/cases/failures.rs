//! Timeouts, deaths and closes: waits end, streams drain, and nothing wrong passes for a message.

use std::thread;

use ErrorKind::{Aborted, Busy, Closed, PeerLost, Timeout};

use crate::harness::setup::Setup;
use crate::kit::*;

pub fn cases() -> Vec<Case> {
    // Each death costs processes a job, and each job on a GPU costs seconds.
    let cheap = |setup: &Setup| !setup.gpu() || setup.threads();
    vec![
        case!(a_timeout_names_its_call_and_spoils_nothing).data_path(),
        case!(a_timeout_fails_the_chain_behind_it).ranks(4),
        case!(a_timeout_fails_the_chain_behind_it)
            .named("a_timeout_fails_a_chain_of_three")
            .ranks(3)
            .needs(cheap),
        case!(a_death_fails_the_chain_behind_it).ranks(4).ending(Ending::Death),
        case!(a_death_fails_the_chain_behind_it)
            .named("a_death_fails_a_chain_of_three")
            .ranks(3)
            .ending(Ending::Death)
            .needs(cheap),
        case!(a_timed_out_buffer_gets_no_late_write).needs(|setup| !setup.no_sm()),
        case!(a_queued_engine_copy_keeps_its_source).gpu().needs(|setup| setup.no_sm() && setup.is_local()),
        case!(a_death_ends_every_wait).ending(Ending::Death),
        case!(a_death_leaves_other_peers_alone).ranks(3).ending(Ending::Death).needs(cheap),
        case!(what_was_sent_outlives_a_close).data_path(),
        case!(what_was_sent_outlives_an_exit)
            .data_path()
            .ending(Ending::Exit)
            .needs(|setup| !setup.threads()),
        case!(close_raises_an_unseen_failure),
        case!(an_unseen_failure_fails_the_process)
            .cpu()
            .ending(Ending::Unreported)
            .needs(|setup| !setup.threads()),
    ]
}

fn a_timeout_names_its_call_and_spoils_nothing(rank: &Rank) -> Outcome {
    for end in rank.main_ends() {
        rank.trying(end);
        let buffer = if rank.leads() { rank.filled(end.kind, LONG, 1)? } else { rank.blank(end.kind, LONG)? };
        rank.side.meet()?;
        if !rank.leads() {
            let outcome =
                rank.at(end).within(BRIEF).recv(&buffer, 0, 42).and_then(|pending| pending.finish());
            let error = assert_fails(outcome, &[Timeout], "recv from rank 0 with tag 42");
            assert_eq!((error.peer(), error.tag()), (Some(0), Some(42)));
        }
        rank.side.meet()?;
        rank.transfer(end, &buffer, 42, true)?;
        assert_holds(&buffer, 1)?;
    }
    assert_fails(rank.with_timeout(BRIEF).probe(ANY, ANY), &[Timeout], "probe");
    Ok(())
}

/// Each rank after 0 queues a receive from the rank before it, and then passes the buffer on. `trigger` runs when
/// all is queued. Nothing ever comes from rank 0, so every rank must get an error rather than stale bytes.
fn chain(
    rank: &Rank,
    lengths: &[usize],
    send_first: bool,
    patience: Duration,
    trigger: impl Fn(),
) -> Outcome {
    let (own, end) = (rank.rank(), rank.usual_end());
    let buffers = lengths.iter().map(|&len| rank.blank(end.kind, len)).collect::<Outcome<Vec<_>>>()?;
    let (on, mut receipts) = (rank.on(rank.usual_stream()), Vec::new());
    // The first call to a peer connects to it, which must not eat into the timeout.
    (0..rank.size()).try_for_each(|peer| rank.path(peer).map(drop))?;
    rank.side.meet()?;
    let mut queue = || -> streamwire::Result<()> {
        let first = if own == 1 { rank.with_timeout(patience) } else { rank.comm.clone() };
        for buffer in &buffers {
            receipts.push(first.on(rank.usual_stream()).recv(buffer, own - 1, 0)?);
        }
        let next = Some(own + 1).filter(|&next| next < rank.size());
        buffers.iter().try_for_each(|buffer| on.send(buffer, next, 0))
    };
    for turn in 1..rank.size() {
        if own == if send_first { turn } else { rank.size() - turn } {
            // On a slow machine the failure may come before the calls, which then return it.
            if let Err(error) = queue() {
                assert_fails(Err::<(), _>(error), &[Timeout, Aborted], "");
            }
        }
        rank.side.meet()?;
    }
    trigger();
    for receipt in receipts {
        let kinds: &[_] = if own == 1 { &[Timeout, PeerLost, Aborted] } else { &[Aborted] };
        assert_fails(receipt.synchronize(), kinds, "rank");
    }
    let drained = (0..=2 * lengths.len()).any(|_| rank.drain(end.order).is_ok());
    assert!(drained, "the failures keep coming");
    rank.side.meet()
}

fn a_timeout_fails_the_chain_behind_it(rank: &Rank) -> Outcome {
    for (len, send_first) in [(EAGER, true), (EAGER, false), (LONG, true), (LONG, false)] {
        rank.trying((len, send_first));
        chain(rank, &[len], send_first, 2 * BRIEF, || {})?;
    }
    Ok(())
}

fn a_death_fails_the_chain_behind_it(rank: &Rank) -> Outcome {
    chain(rank, &[LONG, EAGER], rank.size() == 3, Duration::from_secs(60), || {
        if rank.leads() {
            rank.die()
        }
    })
}

/// The receive is matched, and times out while the sender's stream is stalled ahead of the copy.
fn a_timed_out_buffer_gets_no_late_write(rank: &Rank) -> Outcome {
    let end = rank.usual_end();
    for (len, send_first) in [(EAGER, true), (EAGER, false), (LONG, true), (LONG, false)] {
        rank.trying((len, send_first));
        let (buffer, gate) = (rank.blank(end.kind, len)?, Gate::new(rank)?);
        rank.side.meet()?;
        rank.transfer(end, &buffer, 0, send_first)?;
        if rank.leads() {
            buffer.copy_from(&pattern(len, 1))?;
            rank.side.meet()?;
            gate.stall(rank, end.order)?;
            if !send_first {
                rank.side.meet()?;
            }
            let pending = rank.at(end).send(&buffer, 1, 1)?;
            rank.side.meet()?;
            gate.open();
            // A staged send is over without its receiver, and may never hear of the timeout.
            if let Err(error) = pending.finish() {
                assert_eq!(error.kind(), Aborted, "{error}");
            }
            rank.side.meet()?;
        } else {
            rank.side.meet()?;
            if send_first {
                rank.probe(0, 1)?;
            }
            let pending = rank.at(end).within(2 * BRIEF).recv(&buffer, 0, 1)?;
            if !send_first {
                rank.side.meet()?;
            }
            assert_fails(pending.finish(), &[Timeout], "did not arrive");
            rank.side.meet()?;
            rank.side.meet()?;
            thread::sleep(Duration::from_millis(5));
            assert_blank(&buffer)?;
        }
        rank.side.meet()?;
    }
    Ok(())
}

/// A copy engine cannot be called off, so the timeout is reported at once and the buffer is given back later.
fn a_queued_engine_copy_keeps_its_source(rank: &Rank) -> Outcome {
    let end = if rank.leads() {
        End { order: Order::Thread, kind: Kind::AllocHost, blocking: false }
    } else {
        rank.usual_end()
    };
    let (buffer, gate) = (rank.filled(end.kind, LONG, rank.rank() as u32)?, Gate::new(rank)?);
    rank.side.meet()?;
    // A first transfer maps and pins memory, which is kept out of the time that the gate has.
    let status = rank.transfer(end, &buffer, 0, true)?;
    assert_eq!(status.map(|status| status.path), Some(Path::Direct));
    rank.side.meet()?;
    if rank.leads() {
        let request = rank.isend(&buffer, 1, 1)?;
        rank.side.meet()?;
        assert_fails(request.with_timeout(BRIEF).wait(), &[Timeout], "isend to rank 1");
        assert_fails(buffer.write(), &[Busy], "isend");
        assert_fails(rank.with_timeout(BRIEF).reclaim(), &[Timeout], "its buffer is still in use");
        rank.side.meet()?;
        rank.reclaim()?;
        buffer.write()?;
    } else {
        rank.probe(0, 1)?;
        gate.stall(rank, Order::Cuda)?;
        let pending = rank.at(end).recv(&buffer, 0, 1)?;
        rank.side.meet()?;
        rank.side.meet()?;
        gate.open();
        assert_fails(pending.finish(), &[Aborted], "timed out");
    }
    Ok(())
}

fn a_death_ends_every_wait(rank: &Rank) -> Outcome {
    let ends = rank
        .ends()
        .into_iter()
        .filter(|end| !end.blocks_thread() && matches!(end.kind, Kind::Vec | Kind::Raw));
    let buffers = ends.map(|end| Ok((end, rank.blank(end.kind, LONG)?))).collect::<Outcome<Vec<_>>>()?;
    let long = rank.blank(Kind::AllocHost, LONG)?;
    rank.barrier()?;
    rank.side.meet()?;
    if rank.leads() {
        rank.side.meet()?;
        thread::sleep(Duration::from_millis(20));
        rank.die();
    }
    let (wildcard, send) = (rank.irecv(&Buffer::from(vec![0u8]), ANY, 9)?, rank.isend(&long, 0, 0)?);
    let mut pending = Vec::new();
    for (end, buffer) in &buffers {
        pending.push((end, rank.at(*end).recv(buffer, 0, 0)?));
    }
    rank.side.meet()?;
    assert_eq!(assert_fails(rank.recv(&mut [0u8], 0, 1), &[PeerLost], "rank 0").peer(), Some(0));
    assert_fails(wildcard.wait(), &[PeerLost], "rank 0");
    match send.wait() {
        Ok(status) => assert_ne!(status.path, Path::Direct),
        lost => drop(assert_fails(lost, &[PeerLost], "rank 0")),
    }
    for (end, pending) in pending {
        rank.trying(end);
        assert_fails(pending.finish(), &[PeerLost, Aborted], "rank 0");
    }
    assert_fails(rank.send(&[0u8], 0, 0), &[PeerLost], "rank 0");
    assert_fails(rank.probe(0, ANY), &[PeerLost], "rank 0");
    assert_fails(rank.barrier(), &[PeerLost], "rank 0");
    Ok(())
}

fn a_death_leaves_other_peers_alone(rank: &Rank) -> Outcome {
    let (own, end) = (rank.rank(), rank.usual_end());
    let (data, into) = (rank.filled(end.kind, LONG, own as u32)?, rank.blank(end.kind, LONG)?);
    rank.side.meet()?;
    if rank.leads() {
        rank.die();
    }
    // Neither has ever talked to rank 0.
    assert_fails(rank.recv(&mut [0u8], 0, 0), &[PeerLost], "rank 0");
    rank.on(rank.usual_stream()).exchange([(&data, 3 - own, 0)], [(&into, 3 - own, 0)])?;
    rank.drain(end.order)?;
    assert_holds(&into, 3 - own as u32)
}

fn what_was_sent_outlives_a_close(rank: &Rank) -> Outcome {
    let end = rank.usual_end();
    let buffer = rank.filled(end.kind, LONG, rank.rank() as u32)?;
    rank.side.meet()?;
    if rank.leads() {
        rank.send(&pattern(INLINE, 1), 1, 1)?;
        rank.send(&pattern(EAGER, 2), 1, 2)?;
        rank.at(end).send(&buffer, 1, 0)?;
        rank.comm.clone().close()?;
        assert_fails(rank.send(&[0u8], 1, 0), &[Closed], "closed");
        return rank.side.meet();
    }
    thread::sleep(Duration::from_millis(20));
    rank.at(end).recv(&buffer, 0, 0)?.finish()?;
    assert_holds(&buffer, 0)?;
    rank.side.meet()?;
    for (tag, len) in [(2, EAGER), (1, INLINE)] {
        let mut into = vec![BLANK; len];
        rank.recv(&mut into, 0, tag)?;
        assert_same(&into, &pattern(len, tag));
    }
    assert_fails(rank.recv(&mut [0u8], 0, 3), &[PeerLost], "closed");
    assert_fails(rank.recv(&mut [0u8], ANY, ANY), &[PeerLost], "closed");
    Ok(())
}

/// Rank 0 queues a receive that times out, and never asks how it went.
fn fail_unseen(rank: &Rank) -> Outcome {
    let buffer = rank.blank(rank.usual_end().kind, EAGER)?;
    rank.side.meet()?;
    if rank.leads() {
        rank.at(rank.usual_end()).within(BRIEF).recv(&buffer, 1, 5)?;
        thread::sleep(2 * BRIEF);
    }
    Ok(())
}

fn what_was_sent_outlives_an_exit(rank: &Rank) -> Outcome {
    // The longest is more than the kernel's socket buffers hold.
    let lengths: &[_] = if rank.setup.goes_direct() { &[INLINE, EAGER] } else { &[INLINE, EAGER, 24 << 20] };
    let messages =
        || (0..).zip(rank.main_ends().into_iter().flat_map(|end| lengths.iter().map(move |&len| (end, len))));
    if rank.leads() {
        let buffers = messages().map(|(tag, (end, len))| rank.filled(end.kind, len, tag));
        for (buffer, (tag, (end, _))) in buffers.collect::<Outcome<Vec<_>>>()?.iter().zip(messages()) {
            rank.at(end).send(buffer, 1, tag)?.finish()?;
        }
        rank.exit();
    }
    assert_fails(rank.recv(&mut [0u8], 0, 99), &[PeerLost], "rank 0");
    for (tag, (end, len)) in messages() {
        rank.trying((end, len));
        let buffer = rank.blank(end.kind, len)?;
        rank.at(end).recv(&buffer, 0, tag)?.finish()?;
        assert_holds(&buffer, tag)?;
    }
    Ok(())
}

fn close_raises_an_unseen_failure(rank: &Rank) -> Outcome {
    fail_unseen(rank)?;
    if rank.leads() {
        assert_fails(rank.comm.clone().close(), &[Timeout], "tag 5");
    }
    Ok(())
}

/// The harness asserts the exit status.
fn an_unseen_failure_fails_the_process(rank: &Rank) -> Outcome {
    fail_unseen(rank)
}
