//! Failures at awkward moments: while they are being reported, halfway through a call, and at the edges of a job.

use std::thread;

use streamwire::{Config, CpuStream, Device, Error, Progress};

use crate::kit::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(an_early_report_still_fails_what_is_behind).cpu(),
        case!(a_refused_barrier_holds_nobody),
        case!(an_exchange_at_a_limit_ends_at_both_ranks).configure(|config| {
            (config.progress, config.staging_limit, config.patience) = (Progress::Strict, LONG as u64, BRIEF);
        }),
        case!(a_failed_scope_withdraws_its_receives).cpu(),
        case!(a_scope_may_run_for_ever).cpu().needs(|setup| setup.name == "cpu-threads"),
        case!(a_lone_rank_closes_with_a_wildcard_queued).cpu().needs(|setup| setup.threads()),
        case!(an_abort_leaves_its_failures_to_be_found).cpu().needs(|setup| setup.name == "cpu-threads"),
        case!(a_message_survives_a_close_during_the_first_connection).cpu().needs(|setup| setup.threads()),
    ]
}

fn without_gpu() -> Config {
    let mut config = Config::default();
    (config.device, config.timeout) = (Device::None, Some(Duration::from_secs(10)));
    config
}

/// A thread that waits for the buffer hears of the failure while the sends behind it are still being failed.
fn an_early_report_still_fails_what_is_behind(rank: &Rank) -> Outcome {
    const BEHIND: u32 = 3000;
    for round in 0..10 {
        rank.trying(round);
        if rank.leads() {
            let stale = Buffer::from(vec![BLANK; 4]);
            rank.on(&rank.cpu).recv(&stale, 1, BEHIND)?;
            (0..BEHIND).try_for_each(|tag| rank.on(&rank.cpu).send(&stale, 1, tag))?;
            rank.side.meet()?;
            assert_fails(stale.to_vec(), &[ErrorKind::Truncated], "8 bytes");
            rank.drain(Order::Cpu)?;
            continue;
        }
        rank.side.meet()?;
        rank.send(&[1u8; 8], 0, BEHIND)?;
        for tag in 0..BEHIND {
            assert_fails(rank.recv(&mut [0u8; 4], 0, tag), &[ErrorKind::Aborted], "behind a failure");
        }
    }
    Ok(())
}

fn a_refused_barrier_holds_nobody(rank: &Rank) -> Outcome {
    let buffer = rank.blank(Kind::Vec, INLINE)?;
    rank.barrier()?;
    rank.side.meet()?;
    rank.with_timeout(BRIEF).on(&rank.cpu).recv(&buffer, rank.peer(), 9)?;
    thread::sleep(5 * BRIEF);
    assert_fails(rank.barrier(), &[ErrorKind::Timeout], "tag 9");
    Ok(rank.barrier()?)
}

fn an_exchange_at_a_limit_ends_at_both_ranks(rank: &Rank) -> Outcome {
    let [first, second, third, fourth] = [(); 4].map(|()| rank.blank(Kind::Vec, LONG));
    let (first, second, third, fourth, peer) = (first?, second?, third?, fourth?, rank.peer());
    rank.side.meet()?;
    let on = rank.on(&rank.cpu);
    let queued =
        on.exchange([(&first, peer, 0), (&second, peer, 1)], [(&third, peer, 0), (&fourth, peer, 1)]);
    // The other rank may have got as far as its receives, and made room.
    if let Err(error) = &queued {
        assert!([ErrorKind::Limit, ErrorKind::Aborted].contains(&error.kind()), "{error}");
    }
    let drained = rank.cpu.synchronize();
    let mut later = std::iter::from_fn(|| rank.check().err()).chain(drained.err());
    assert!(later.all(|error| error.kind() == ErrorKind::Aborted));
    Ok(rank.barrier()?)
}

fn a_failed_scope_withdraws_its_receives(rank: &Rank) -> Outcome {
    let (buffer, own) = (rank.blank(Kind::Vec, 1)?, rank.rank());
    let failed = rank.scope(|scope| {
        let _request = scope.irecv(&buffer, own, 7)?;
        scope.isend(&[1u8], 99, 0)?.wait()
    });
    assert_fails(failed, &[ErrorKind::Invalid], "rank 99");
    let mut received = [0u8];
    rank.send(&[42u8], own, 7)?;
    rank.recv(&mut received, own, 7)?;
    assert_eq!(received, [42]);
    assert_blank(&buffer)
}

fn a_scope_may_run_for_ever(rank: &Rank) -> Outcome {
    let (data, mut received) = (pattern(2000, 1), vec![BLANK; 2000]);
    rank.scope(|scope| {
        for _ in 0..if rank.leads() { 140_000 } else { 1 } {
            scope.isend(&data, rank.rank(), 0)?.wait()?;
            rank.recv(&mut received, rank.rank(), 0)?;
        }
        Ok::<_, Error>(())
    })?;
    assert_same(&received, &data);
    Ok(())
}

fn a_lone_rank_closes_with_a_wildcard_queued(_: &Rank) -> Outcome {
    let queue = |comm: &streamwire::Comm| {
        comm.on(&CpuStream::new()?).recv(&Buffer::from(vec![0u8]), ANY, 0).map(drop)
    };
    assert_fails(streamwire::threads(1, &without_gpu(), queue), &[ErrorKind::PeerLost], "closed");
    Ok(())
}

/// Whoever aborts is told of no failure, so a thread that goes on must not take its buffer for received.
fn an_abort_leaves_its_failures_to_be_found(_: &Rank) -> Outcome {
    for looks_at_stream in [true, false] {
        streamwire::threads(1, &without_gpu(), |comm| {
            let stream = CpuStream::new()?;
            comm.on(&stream).recv(&Buffer::from(vec![0u8]), 0, 0)?;
            comm.clone().abort();
            let outcome = if looks_at_stream { stream.synchronize() } else { comm.check() };
            assert_fails(outcome, &[ErrorKind::Closed], "has left the job");
            Ok::<_, Error>(())
        })?;
    }
    Ok(())
}

fn a_message_survives_a_close_during_the_first_connection(rank: &Rank) -> Outcome {
    for round in 0..400 {
        rank.trying(round);
        let received = streamwire::threads(2, &without_gpu(), |comm| {
            let mut value = [round];
            if comm.rank() == 0 {
                comm.send(&[round + 1], 1, 0)?;
            } else {
                thread::sleep(Duration::from_micros(round % 40 * 25));
                comm.recv(&mut value, 0, 0)?;
            }
            Ok::<_, Error>(value[0])
        })?;
        assert_eq!(received, [round, round + 1]);
    }
    Ok(())
}
