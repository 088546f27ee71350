//! CUDA graphs: the library's own, and those that the program captures by other means.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use ErrorKind::{Aborted, Busy, Invalid, Mismatch, PeerLost, Timeout, Truncated};
use cudarc::driver::{CudaGraph, sys};
use streamwire::{Op, StreamExt};

use crate::kit::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_hundred_thousand_replays_bring_changing_data).gpu(),
        case!(one_end_replays_while_the_other_calls).gpu().data_path(),
        case!(plain_messages_are_captured_at_both_ends).gpu().data_path(),
        case!(capture_at_one_end_says_what_to_use).gpu(),
        case!(what_cannot_be_captured_is_refused).gpu(),
        case!(host_tasks_run_at_each_replay).gpu(),
        case!(a_foreign_graph_keeps_what_it_needs).gpu(),
        case!(collectives_are_captured).gpu().ranks(3),
        case!(a_stuck_replay_times_out).gpu(),
        case!(a_failure_ahead_of_a_graph_fails_its_peer).gpu(),
        case!(replays_drain_when_their_peer_dies).gpu().ending(Ending::Death),
        case!(replays_of_every_length_and_alignment).gpu(),
        case!(a_discarded_capture_fails_its_peers_graph).gpu(),
        case!(a_replay_after_close_drains).gpu(),
    ]
}

/// Queues a round of a request, after the kernel that writes it or before the one that checks it.
fn checked_round(rank: &Rank, request: &Persistent, buffer: &Buffer<u8>, tally: &Buffer<u32>) -> Outcome {
    let (gpu, on) = (rank.gpu(), rank.on(&rank.gpu().stream));
    rank.leads().then(|| gpu.kernels.step(&gpu.stream, buffer, true, tally)).transpose()?;
    on.start(request)?;
    (rank.leads() && request.partitions() > 1).then(|| on.pready_range(request, ..)).transpose()?;
    (!rank.leads() && request.partitions() > 1).then(|| on.parrived(request, 1)).transpose()?;
    on.wait(request)?;
    (!rank.leads()).then(|| gpu.kernels.step(&gpu.stream, buffer, false, tally)).transpose().map(drop)
}

#[track_caller]
fn assert_counted(rank: &Rank, tally: &Buffer<u32>, rounds: usize) -> Outcome {
    rank.drain(Order::Cuda)?;
    assert_eq!(tally.to_vec()?, [rounds as u32, 0, 0], "rounds, wrong bytes");
    Ok(())
}

/// A thread that blocks at a full queue could hold up the launches of other ranks in its process.
pub fn replay(rank: &Rank, replays: usize, launch: impl Fn() -> Outcome) -> Outcome {
    for replay in 1..=replays {
        launch()?;
        (replay % 50 == 0).then(|| rank.gpu().stream.synchronize()).transpose()?;
    }
    Ok(())
}

/// Captures as a program that knows nothing of [`Graph`] does, in the strictest mode that its ranks allow.
pub fn foreign(rank: &Rank, body: impl FnOnce() -> Outcome) -> Outcome<CudaGraph> {
    use sys::CUstreamCaptureMode::{CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL};
    let stream = &rank.gpu().stream;
    stream.begin_capture(if rank.setup.threads() {
        CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    } else {
        CU_STREAM_CAPTURE_MODE_GLOBAL
    })?;
    let (outcome, graph) = (body(), stream.end_capture(sys::CUgraphInstantiate_flags(0)));
    outcome.and(Ok(graph?.expect("a capture gives a graph")))
}

fn a_hundred_thousand_replays_bring_changing_data(rank: &Rank) -> Outcome {
    let (stream, replays) = (&rank.gpu().stream, if rank.setup.takes_turns() { 1000 } else { 100_000 });
    let (buffer, tally) = (rank.blank(Kind::AllocDevice, 1024)?, rank.tally()?);
    let request = rank.pair(&buffer, None, 0)?;
    let graph = Graph::capture(stream, || checked_round(rank, &request, &buffer, &tally))?;
    replay(rank, replays, || Ok(graph.launch(stream)?))?;
    assert_counted(rank, &tally, replays)
}

fn one_end_replays_while_the_other_calls(rank: &Rank) -> Outcome {
    let (stream, rounds) = (&rank.gpu().stream, rank.rounds(100));
    for (replayer, partitions, len) in
        [(0, None, 16), (1, None, 400_000), (0, Some([33, 17]), 561 * 400), (1, Some([17, 33]), 561)]
    {
        rank.trying((replayer, partitions, len));
        let (buffer, tally) = (rank.blank(Kind::Raw, len)?, rank.tally()?);
        // The graph is complete before the peer has made its request.
        (rank.rank() != replayer).then(|| rank.side.meet()).transpose()?;
        let request = rank.pair(&buffer, partitions, 0)?;
        let round = || checked_round(rank, &request, &buffer, &tally);
        let graph = (rank.rank() == replayer).then(|| Graph::capture(stream, round)).transpose()?;
        graph.as_ref().map(|_| rank.side.meet()).transpose()?;
        for index in 0..rounds {
            match graph.as_ref().filter(|_| index % 7 != 3) {
                Some(graph) => graph.launch(stream)?,
                None => round()?,
            }
        }
        assert_counted(rank, &tally, rounds)?;
        rank.side.meet()?;
    }
    Ok(())
}

fn plain_messages_are_captured_at_both_ends(rank: &Rank) -> Outcome {
    let (gpu, on, peer, replays) = (rank.gpu(), rank.on(&rank.gpu().stream), rank.peer(), rank.rounds(200));
    for len in [16, 4096, EAGER, 300_000] {
        rank.trying(len);
        let (data, roomy) = (rank.blank(Kind::AllocDevice, len)?, rank.blank(Kind::Pool, len + 9)?);
        let (into, sent, seen) = (roomy.slice(..len)?, rank.tally()?, rank.tally()?);
        let (fill, verify) = (
            || gpu.kernels.step(&gpu.stream, &data, true, &sent),
            || gpu.kernels.step(&gpu.stream, &into, false, &seen),
        );
        let graph = Graph::capture(&gpu.stream, || -> Outcome {
            fill()?;
            on.exchange([(&data, peer, 1)], [(&into, peer, 1)])?;
            verify()?;
            fill()?;
            // Both send first, which a long message too allows in a graph.
            on.send(&data, peer, 2)?;
            let status = on.recv(&roomy, ANY, ANY)?.status()?;
            assert_eq!(
                (status.source, status.tag, status.nbytes, status.path),
                (Some(peer), 2, len, Path::Replayed)
            );
            on.send(&data, NULL, 0)?;
            on.barrier()?;
            verify()
        })?;
        replay(rank, replays, || Ok(graph.launch(&gpu.stream)?))?;
        assert_counted(rank, &seen, 2 * replays)?;
        assert_blank(&roomy.slice(len..)?)?;
        rank.side.meet()?;
    }
    Ok(())
}

fn capture_at_one_end_says_what_to_use(rank: &Rank) -> Outcome {
    let (stream, buffer) = (&rank.gpu().stream, rank.filled(Kind::Raw, INLINE, rank.rank() as u32)?);
    let advice = "capture it at both ends, or use send_init and recv_init";
    if rank.leads() {
        let graph = Graph::capture(stream, || rank.on(stream).send(&buffer, 1, 0))?;
        assert_fails(graph.launch(stream).and(rank.drain(Order::Cuda)), &[Mismatch], advice);
        rank.send(&buffer, 1, 1)?;
        let graph = Graph::capture(stream, || rank.on(stream).send(&buffer, 1, 2))?;
        assert_fails(graph.launch(stream).and(rank.drain(Order::Cuda)), &[Aborted], "the buffer only 5");
    } else {
        assert_fails(rank.recv(&buffer, 0, 0), &[Mismatch], advice);
        assert_fails(
            Graph::capture(stream, || rank.on(stream).recv(&buffer, 0, 1).map(drop)),
            &[Mismatch],
            advice,
        );
        rank.recv(&buffer, 0, 1)?;
        let short = buffer.slice(..5)?;
        assert_fails(
            Graph::capture(stream, || rank.on(stream).recv(&short, 0, 2).map(drop)),
            &[Truncated],
            "100 bytes",
        );
    }
    assert_holds(&buffer, 0)
}

fn what_cannot_be_captured_is_refused(rank: &Rank) -> Outcome {
    let (stream, own) = (&rank.gpu().stream, rank.rank());
    let (on, data, into) = (rank.on(stream), rank.filled(Kind::Raw, 64, 1)?, rank.blank(Kind::Vec, 64)?);
    let (send, recv) = (rank.send_init(&data, own, 0)?, rank.recv_init(&into, own, 0)?);
    let refused = |body: &dyn Fn() -> streamwire::Result<()>, kind, says| {
        _ = assert_fails(Graph::capture(stream, body), &[kind], says)
    };
    refused(&|| on.isend(&data, own, 0).map(drop), Invalid, "use persistent requests");
    refused(&|| rank.cpu.wait_for(stream), Invalid, "cannot be part of a graph");
    refused(&|| on.start(&send), Invalid, "without a wait");
    refused(
        &|| on.start(&recv).and_then(|()| stream.host_task(&rank.cpu, into.reads(), |_| {})),
        Busy,
        "persistent receive",
    );

    let unordered = foreign(rank, || {
        assert_fails(on.start(&recv), &[Invalid], "only by Graph::capture");
        Ok(())
    });
    drop(unordered?);

    // None of that has harmed the requests.
    let graph =
        Graph::capture(stream, || on.start_all([&send, &recv]).and_then(|()| on.wait_all([&send, &recv])))?;
    let guard = into.read()?;
    assert_fails(graph.launch(stream), &[Busy], "guard");
    drop(guard);
    graph.launch(stream)?;
    assert_holds(&into, 1)?;
    Ok(rank.drain(Order::Cuda)?)
}

/// Rank 0's task writes host memory, which the same graph sends to the GPU of rank 1.
fn host_tasks_run_at_each_replay(rank: &Rank) -> Outcome {
    let (gpu, replays, mut seed) = (rank.gpu(), rank.rounds(300), 0);
    let (buffer, tally) =
        (rank.blank(if rank.leads() { Kind::Vec } else { Kind::Raw }, EAGER)?, rank.tally()?);
    let (on, alive) = (rank.on(&gpu.stream), Arc::new(()));
    let kept = Arc::clone(&alive);
    let write = move |data: &mut [u8]| {
        seed += u32::from(Arc::strong_count(&kept) > 0);
        data.copy_from_slice(&pattern(EAGER, seed));
    };
    let graph = Graph::capture(&gpu.stream, || -> Outcome {
        if rank.leads() {
            gpu.stream.host_task(&rank.cpu, buffer.writes(), write)?;
            return Ok(on.send(&buffer, 1, 0)?);
        }
        drop(write);
        on.recv(&buffer, 0, 0)?;
        gpu.kernels.step(&gpu.stream, &buffer, false, &tally)
    })?;
    replay(rank, replays, || Ok(graph.launch(&gpu.stream)?))?;
    drop(graph);
    assert_holds(&buffer, replays as u32)?;
    assert_counted(rank, &tally, if rank.leads() { 0 } else { replays })?;
    rank.side.meet()?;
    assert!(
        eventually(|| rank.check().is_ok() && Arc::strong_count(&alive) == 1),
        "the task outlives its graph"
    );

    let graph = Graph::capture(&gpu.stream, || {
        gpu.stream.host_task(&rank.cpu, (), |()| std::panic::resume_unwind(Box::new("on purpose")))
    })?;
    graph.launch(&gpu.stream)?;
    gpu.stream.synchronize()?;
    assert_fails(graph.launch(&gpu.stream), &[Aborted], "on purpose");
    Ok(())
}

fn a_foreign_graph_keeps_what_it_needs(rank: &Rank) -> Outcome {
    let (gpu, replays, runs) = (rank.gpu(), rank.rounds(200), Arc::new(AtomicU32::new(0)));
    let (tally, counter) = (rank.tally()?, Arc::clone(&runs));
    let graph = foreign(rank, || {
        // Made, used and dropped while the stream is being captured.
        let buffer = rank.alloc(LONG, Memory::Device)?;
        let mut request = rank.pair(&buffer, None, 0)?;
        checked_round(rank, &request, &buffer, &tally)?;
        gpu.stream.host_task(&rank.cpu, (), move |()| _ = counter.fetch_add(1, Ordering::Relaxed))?;
        rank.on(&gpu.stream).barrier()?;
        Ok(request.free()?)
    })?;
    // Whatever had been freed would be handed out again here.
    let others = (0..4).map(|_| rank.blank(Kind::AllocDevice, LONG)).collect::<Outcome<Vec<_>>>()?;
    rank.side.meet()?;
    replay(rank, replays, || Ok(graph.launch()?))?;
    assert_counted(rank, &tally, replays)?;
    assert_eq!(runs.load(Ordering::Relaxed), replays as u32);
    others.iter().try_for_each(assert_blank)?;
    rank.side.meet()?;
    drop(graph);
    assert!(eventually(|| Arc::strong_count(&runs) == 1), "the task outlives its graph");
    Ok(())
}

fn collectives_are_captured(rank: &Rank) -> Outcome {
    let (stream, size) = (&rank.gpu().stream, rank.size());
    for (memory, len) in [(Memory::Device, 1), (Memory::Device, 50_000), (Memory::Host, 3)] {
        let (sum, word) = (rank.alloc::<f64>(len, memory)?, rank.alloc::<u32>(1, memory)?);
        let (all, on) = (rank.alloc::<u32>(size, memory)?, rank.on(stream));
        let graph = Graph::capture(stream, || {
            on.allreduce(&sum, Op::Sum)?;
            on.allgather(&word, &all)?;
            on.broadcast(&word, 2)
        })?;
        for replay in 0..rank.rounds(30) {
            rank.trying((memory, len, replay));
            sum.copy_from(&vec![(replay + rank.rank()) as f64; len])?;
            word.copy_from(&[(10 * replay + rank.rank()) as u32])?;
            rank.side.meet()?;
            graph.launch(stream)?;
            assert_eq!(sum.to_vec()?, vec![(3 * replay + 3) as f64; len]);
            assert_eq!(
                (all.to_vec()?, word.to_vec()?),
                ([0, 1, 2].map(|rank| 10 * replay as u32 + rank).to_vec(), vec![10 * replay as u32 + 2])
            );
        }
        rank.side.meet()?;
    }
    Ok(rank.drain(Order::Cuda)?)
}

/// A graph of either kind.
type Launcher<'a> = Box<dyn Fn() -> Outcome + 'a>;

fn launcher<'a>(rank: &'a Rank, is_foreign: bool, body: impl FnOnce() -> Outcome) -> Outcome<Launcher<'a>> {
    let stream = &rank.gpu().stream;
    Ok(match is_foreign {
        true => foreign(rank, body).map(|graph| Box::new(move || Ok(graph.launch()?)) as Launcher)?,
        false => Graph::capture(stream, body)
            .map(|graph| Box::new(move || Ok(graph.launch(stream)?)) as Launcher)?,
    })
}

/// After some good replays, the sender makes no more.
fn starve(
    rank: &Rank,
    is_foreign: bool,
    timeout: Duration,
    meanwhile: impl Fn(),
    kind: ErrorKind,
) -> Outcome {
    let (stream, buffer) =
        (&rank.gpu().stream, rank.blank(Kind::AllocDevice, if is_foreign { 64 } else { LONG })?);
    let (request, comm) = (outliving_a_death(rank.pair(&buffer, None, 0)?), rank.with_timeout(timeout));
    rank.warm_up(Order::Cuda, &request, false)?;
    let launch = launcher(rank, is_foreign, || {
        Ok(comm.on(stream).start(&request).and_then(|()| comm.on(stream).wait(&request))?)
    })?;
    rank.side.meet()?;
    (0..if rank.leads() { 3 } else { 30 }).try_for_each(|_| launch())?;
    rank.leads().then(|| rank.drain(Order::Cuda)).transpose()?;
    rank.side.meet()?;
    meanwhile();
    if !rank.leads() {
        assert_fails(rank.drain(Order::Cuda), &[kind], "persistent receive from rank 0");
        assert_fails(request.start(), &[kind], "");
    }
    rank.side.meet()?;
    // A foreign graph may be running for all that its rank knows, so it hears of its peer's failure.
    assert!(eventually(|| !rank.leads() || request.test().is_err()));
    Ok(rank.check()?)
}

fn a_stuck_replay_times_out(rank: &Rank) -> Outcome {
    [false, true].into_iter().try_for_each(|is_foreign| starve(rank, is_foreign, 4 * BRIEF, || {}, Timeout))
}

fn replays_drain_when_their_peer_dies(rank: &Rank) -> Outcome {
    starve(rank, true, Duration::from_secs(60), || _ = rank.leads().then(|| rank.die()), PeerLost)
}

/// Rank 0 queues a receive that times out, and behind it a graph that passes the buffer on.
fn a_failure_ahead_of_a_graph_fails_its_peer(rank: &Rank) -> Outcome {
    let stream = &rank.gpu().stream;
    // Host memory comes first: no kernel watches its wait, and none has given up yet.
    for (is_foreign, ahead) in [(true, Kind::Vec), (false, Kind::Vec), (false, Kind::Raw), (true, Kind::Raw)]
    {
        rank.trying((is_foreign, ahead));
        let (buffer, ahead) = (rank.blank(Kind::AllocDevice, 64)?, rank.blank(ahead, 64)?);
        let request = rank.pair(&buffer, None, 0)?;
        rank.warm_up(Order::Cuda, &request, false)?;
        let launch = launcher(rank, is_foreign, || {
            Ok(rank.on(stream).start(&request).and_then(|()| rank.on(stream).wait(&request))?)
        })?;
        rank.side.meet()?;
        rank.leads().then(|| rank.with_timeout(2 * BRIEF).on(stream).recv(&ahead, 1, 99)).transpose()?;
        launch()?;
        assert_fails(rank.drain(Order::Cuda), &[if rank.leads() { Timeout } else { Aborted }], "tag 99");
        rank.side.meet()?;
    }
    Ok(())
}

/// The lengths are at the edges between the library's kernels, which also differ by the alignment of either buffer.
fn replays_of_every_length_and_alignment(rank: &Rank) -> Outcome {
    let stream = &rank.gpu().stream;
    let aligned =
        [0, 4, 8, 16, 512, 516, 528, 4096, 32_768, 32_784, 100_000, 2 << 20, (2 << 20) + 16, 9 << 20]
            .map(|len| (len, [0, 0]));
    let skewed =
        [(16, [4, 0]), (64, [0, 4]), (64, [0, 3]), (4096, [0, 4]), (4096, [8, 0]), (1 << 20, [1, 2])];
    for (len, offsets) in aligned.into_iter().chain(skewed) {
        rank.trying((len, offsets));
        let (whole, tally, start) =
            (rank.blank(Kind::AllocDevice, len + 32)?, rank.tally()?, offsets[rank.rank()]);
        let buffer = whole.slice(start..start + len)?;
        let request = rank.pair(&buffer, None, 0)?;
        rank.warm_up(Order::Cuda, &request, false)?;
        let graph = Graph::capture(stream, || checked_round(rank, &request, &buffer, &tally))?;
        // Each rank in turn is late, so that rounds go both ways.
        for late in [0, 1, 1, 0] {
            (rank.rank() == late).then(|| std::thread::sleep(Duration::from_millis(2)));
            graph.launch(stream)?;
            stream.synchronize()?;
            rank.side.meet()?;
        }
        let replays = if len < LONG { rank.rounds(100) } else { 2 };
        replay(rank, replays, || Ok(graph.launch(stream)?))?;
        assert_counted(rank, &tally, 4 + replays)?;
        assert_blank(&whole.slice(..start)?)?;
        assert_blank(&whole.slice(start + len..)?)?;
        rank.side.meet()?;
    }
    Ok(())
}

fn a_discarded_capture_fails_its_peers_graph(rank: &Rank) -> Outcome {
    let (stream, buffer) = (&rank.gpu().stream, rank.blank(Kind::AllocDevice, 64)?);
    let call = || {
        if rank.leads() {
            rank.on(stream).send(&buffer, 1, 0)
        } else {
            rank.on(stream).recv(&buffer, 0, 0).map(drop)
        }
    };
    for discards in [0, 1].map(|side| side == rank.rank()) {
        let graph = Some(Graph::capture(stream, call)?).filter(|_| !discards);
        rank.side.meet()?;
        if let Some(graph) = graph {
            let outcome = (0..3).try_for_each(|_| graph.launch(stream)).and(rank.drain(Order::Cuda));
            assert_fails(outcome, &[Aborted], "rank");
        }
        rank.side.meet()?;
    }
    Ok(())
}

fn a_replay_after_close_drains(rank: &Rank) -> Outcome {
    let (buffer, tally) = (rank.blank(Kind::AllocDevice, 64)?, rank.tally()?);
    let request = rank.pair(&buffer, None, 0)?;
    rank.warm_up(Order::Cuda, &request, false)?;
    let graph = foreign(rank, || checked_round(rank, &request, &buffer, &tally))?;
    rank.side.meet()?;
    rank.comm.clone().close()?;
    rank.side.meet()?;
    replay(rank, 10, || Ok(graph.launch()?))?;
    rank.gpu().stream.synchronize()?;
    assert_eq!(tally.to_vec()?[0], 10);
    Ok(())
}
