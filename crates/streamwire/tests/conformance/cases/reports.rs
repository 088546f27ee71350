//! What a job says of itself while it stands still.

use serde_json::{Value, json};

use crate::kit::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_wrong_tag_is_a_near_miss),
        case!(streams_that_wait_for_each_other_are_a_cycle).ranks(3),
        case!(a_stream_that_is_busy_is_named),
        case!(a_partition_that_is_not_ready_is_named),
        case!(a_request_of_another_kind_is_a_near_miss),
        case!(collectives_on_different_communicators_are_a_cycle).cpu(),
        case!(a_signal_that_is_not_given_is_named),
        case!(graphs_that_are_parked_are_found).gpu(),
        case!(a_rank_that_is_stuck_in_cuda_answers).gpu(),
        case!(a_rank_that_has_died_is_named).ranks(3).cpu().ending(Ending::Death),
        case!(thousands_of_waits_are_grouped_and_bounded).cpu(),
        case!(counters_add_up_by_peer_and_path).data_path(),
    ]
}

/// Waits until the job's report has a finding with these words, and returns it as JSON.
#[track_caller]
fn finds(comm: &streamwire::Comm, words: &str) -> Value {
    let mut report = comm.report().unwrap();
    let found = eventually(|| {
        report = comm.report().unwrap();
        report.findings().iter().any(|finding| finding.contains(words))
    });
    assert!(found && report.to_string().contains(words), "no {words:?} in {report}");
    serde_json::from_str(&report.to_json()).unwrap()
}

#[track_caller]
fn assert_has(entry: &Value, fields: Value) {
    let has = |(name, value): (&String, &Value)| entry[name] == *value;
    assert!(fields.as_object().unwrap().iter().all(has), "{entry} lacks some of {fields}");
}

fn a_wrong_tag_is_a_near_miss(rank: &Rank) -> Outcome {
    let host = End { order: Order::Thread, kind: Kind::Vec, blocking: true };
    for end in [host, rank.usual_end()] {
        rank.trying(end);
        let buffer = rank.filled(end.kind, EAGER, 1)?;
        rank.side.meet()?;
        if rank.leads() {
            rank.at(end).recv(&buffer, 1, 3)?.finish()?;
            rank.recv(&mut [0u8; 8], 1, 4)?;
            continue;
        }
        rank.send(&[0u8; 8], 0, 4)?;
        let report = finds(rank, "rank 0 waits for tag 3 from rank 1, which has sent tag 4");
        let (wait, held) = (&report["ranks"][0]["waits"][0], &report["ranks"][0]["held"][0]);
        assert_has(
            wait,
            json!({"state": "waiting", "call": "recv", "peer": 1, "tag": 3, "bytes": EAGER, "matched": false}),
        );
        assert_has(held, json!({"peer": 1, "tag": 4, "bytes": 8, "count": 1}));
        assert!(wait["seconds"].as_f64() >= Some(0.5));
        let place = match end.order {
            Order::Thread => "thread ",
            Order::Cpu => "CPU stream ",
            Order::Cuda => "CUDA stream ",
        };
        assert!(wait["place"].as_str().is_some_and(|name| name.starts_with(place)), "{wait}");
        rank.at(end).send(&buffer, 0, 3)?.finish()?;
    }
    rank.side.meet()?;
    assert_eq!(rank.report()?.findings(), [""; 0]);
    Ok(())
}

fn streams_that_wait_for_each_other_are_a_cycle(rank: &Rank) -> Outcome {
    let (own, end) = (rank.rank(), rank.usual_end());
    let buffer = rank.filled(end.kind, EAGER, 1)?;
    rank.side.meet()?;
    let receipt = rank.on(rank.usual_stream()).recv(&buffer, (own + 1) % 3, own as u32)?;
    rank.side.meet()?;
    let cycle = "rank 0 waits for tag 0 from rank 1; rank 1 waits for tag 1 from rank 2; rank 2 waits for tag 2 from rank 0";
    finds(rank, &format!("wait cycle: {cycle}"));
    rank.side.meet()?;
    rank.send(&pattern(EAGER, 1)[..], (own + 2) % 3, (own as u32 + 2) % 3)?;
    Ok(receipt.synchronize().map(drop)?)
}

fn a_stream_that_is_busy_is_named(rank: &Rank) -> Outcome {
    let end = rank.usual_end();
    let (buffer, gate) = (rank.filled(end.kind, LONG, 1)?, Gate::new(rank)?);
    // A first call may free what earlier cases have left, which would wait for the gate.
    rank.transfer(end, &buffer, 0, true)?;
    rank.side.meet()?;
    if !rank.leads() {
        return Ok(rank.at(end).recv(&buffer, 0, 0)?.finish().map(drop)?);
    }
    gate.stall(rank, end.order)?;
    let pending = rank.at(end).send(&buffer, 1, 0)?;
    let report = finds(rank, "rank 1 waits for rank 0, which has its send queued behind other work on C");
    assert_has(&report["ranks"][0]["waits"][0], json!({"state": "queued", "sends": true, "bytes": LONG}));
    gate.open();
    Ok(pending.finish().map(drop)?)
}

fn a_partition_that_is_not_ready_is_named(rank: &Rank) -> Outcome {
    for (tag, (order, kind)) in (0..).zip(rank.main_placings()) {
        rank.trying((order, kind));
        let buffer = rank.blank(kind, 4096)?;
        let request = rank.pair(&buffer, Some([4, 4]), tag)?;
        rank.warm_up(order, &request, true)?;
        let driver = rank.drive(order, &request);
        driver.start()?;
        if rank.leads() {
            driver.pready_list(&[0, 1, 3])?;
            let finding = format!(
                "rank 1 waits for partition 2 of tag {tag} from rank 0, which has not marked partition 2"
            );
            finds(rank, &finding);
            driver.pready(2..3)?;
        } else if order != Order::Thread {
            driver.await_partition(2)?;
        }
        driver.finish()?;
        rank.side.meet()?;
    }
    Ok(())
}

fn a_request_of_another_kind_is_a_near_miss(rank: &Rank) -> Outcome {
    let buffer = rank.blank(Kind::Vec, 8)?;
    let request = (!rank.leads()).then(|| rank.pair(&buffer, None, 5)).transpose()?;
    if let Some(request) = request {
        rank.drive(Order::Thread, &request).start()?;
        rank.drive(Order::Thread, &request).finish()?;
        return Ok(rank.recv(&buffer, 0, 5).map(drop)?);
    }
    rank.send(&buffer, 1, 5)?;
    finds(rank, "rank 1 waits for a persistent send with tag 5 from rank 0, which has sent tag 5");
    let request = rank.pair(&buffer, None, 5)?;
    rank.drive(Order::Thread, &request).start()?;
    Ok(rank.drive(Order::Thread, &request).finish()?)
}

fn collectives_on_different_communicators_are_a_cycle(rank: &Rank) -> Outcome {
    let (comm, other) = (rank.comm, rank.dup()?);
    let calls: [&(dyn Fn() -> streamwire::Result<()> + Sync); 2] =
        [&|| comm.barrier(), &|| other.allreduce(&mut [1u32][..], streamwire::Op::Sum)];
    std::thread::scope(|scope| {
        let first = scope.spawn(calls[comm.rank()]);
        finds(
            comm,
            "wait cycle: rank 0 waits for rank 1 in barrier; rank 1 waits for rank 0 in allreduce on communicator",
        );
        rank.side.meet()?;
        Ok(calls[rank.peer()]().and(first.join().unwrap())?)
    })
}

fn a_signal_that_is_not_given_is_named(rank: &Rank) -> Outcome {
    for (order, kind) in rank.main_placings() {
        rank.trying((order, kind));
        let buffer = rank.blank(kind, 64)?;
        let (region, remote) = rank.swap_regions(&buffer, 3)?;
        if rank.leads() {
            let report = finds(rank, "rank 1 waits for rank 0, which is in no long wait itself");
            assert_has(&report["ranks"][1]["waits"][0], json!({"kind": "signal", "signal": 2, "peer": 0}));
            rank.ordered(order).signal(&remote, 2)?;
        } else {
            rank.ordered(order).wait(&region, 2, 1, 0)?;
        }
        rank.drain(order)?;
        rank.side.meet()?;
    }
    Ok(())
}

fn graphs_that_are_parked_are_found(rank: &Rank) -> Outcome {
    let (buffer, window) = (rank.blank(Kind::Raw, LONG)?, rank.blank(Kind::Raw, 64)?);
    let (request, (region, remote)) = (rank.pair(&buffer, None, 6)?, rank.swap_regions(&window, 3)?);
    rank.warm_up(Order::Cuda, &request, false)?;
    let (driver, stream) = (rank.drive(Order::Cuda, &request), &rank.gpu().stream);
    let round = || driver.start().and_then(|()| driver.wait());
    let signal = || match rank.leads() {
        true => rank.ordered(Order::Cuda).signal(&remote, 2),
        false => rank.ordered(Order::Cuda).wait(&region, 2, 1, 0),
    };
    let graphs = [Graph::capture(stream, round)?, Graph::capture(stream, signal)?];
    for (graph, wait) in
        graphs.iter().zip([json!({"kind": "persistent", "tag": 6}), json!({"kind": "signal", "signal": 2})])
    {
        rank.trying(&wait);
        assert!(eventually(|| rank.report().is_ok_and(|report| report.findings().is_empty())));
        rank.side.meet()?;
        if rank.leads() {
            let report = finds(rank, "rank 1 waits for rank 0");
            assert_has(&report["ranks"][1]["waits"][0], wait);
            assert!(
                report["ranks"][1]["waits"][0]["place"].as_str().is_some_and(|place| place.contains("graph"))
            );
        }
        graph.launch(stream)?;
        rank.drain(Order::Cuda)?;
    }
    Ok(())
}

fn a_rank_that_is_stuck_in_cuda_answers(rank: &Rank) -> Outcome {
    let buffer = rank.filled(Kind::Raw, EAGER, 1)?;
    if rank.leads() {
        rank.side.meet()?;
        finds(rank, "rank 1 waits for rank 0");
        return Ok(rank.send(&pattern(EAGER, 2)[..], 1, 0)?);
    }
    // Freeing the allocation blocks until the stream has passed the receive.
    rank.gpu().with_allocation(1 << 20, |_| {
        rank.side.meet()?;
        Ok(rank.on(&rank.gpu().stream).recv(&buffer, 0, 0).map(drop)?)
    })?;
    rank.drain(Order::Cuda)?;
    assert_holds(&buffer, 2)
}

fn a_rank_that_has_died_is_named(rank: &Rank) -> Outcome {
    rank.barrier()?;
    rank.path(0)?;
    rank.side.meet()?;
    if rank.leads() {
        rank.die();
    }
    assert!(finds(rank, "rank 0 has died")["ranks"][0]["silence"].is_string());
    Ok(())
}

fn thousands_of_waits_are_grouped_and_bounded(rank: &Rank) -> Outcome {
    let tags = || std::iter::repeat_n(0, 500).chain(1..1500);
    let buffers: Vec<_> = tags().map(|_| Buffer::from(vec![0u8])).collect();
    let post = |(tag, buffer)| rank.irecv(buffer, 1, tag);
    let requests = tags().zip(&buffers).filter(|_| rank.leads()).map(post).collect::<Result<Vec<_>, _>>()?;
    rank.side.meet()?;
    let report = rank.report()?;
    let account = &serde_json::from_str::<Value>(&report.to_json())?["ranks"][0];
    assert_has(&account["waits"][0], json!({"state": "open", "tag": 0, "count": 500}));
    assert_eq!((account["waits"].as_array().map(Vec::len), &account["omitted"]), (Some(1000), &json!(500)));
    assert!(
        report.to_string().contains("and 1488 more") && report.to_string().lines().count() < 20,
        "{report}"
    );
    rank.side.meet()?;
    drop(requests);
    Ok(())
}

fn counters_add_up_by_peer_and_path(rank: &Rank) -> Outcome {
    let end = rank.usual_end();
    let buffers = [rank.blank(end.kind, LONG)?, rank.blank(end.kind, EAGER)?, rank.blank(Kind::Vec, 64)?];
    let (_region, remote) = rank.swap_regions(&buffers[2], 0)?;
    let request = rank.pair(&buffers[1], None, 0)?;
    let totals = || {
        let counters = rank.counters().into_iter().filter(|counter| counter.peer == rank.peer());
        let add = |sum: [u64; 4], one: streamwire::status::Counter| {
            [sum[0] + one.sent, sum[1] + one.sent_bytes, sum[2] + one.received, sum[3] + one.received_bytes]
        };
        counters.fold([0; 4], add)
    };
    let before = totals();
    rank.transfer(end, &buffers[0], 0, true)?;
    rank.warm_up(end.order, &request, false)?;
    for _ in 0..10 {
        if rank.leads() { rank.send(&[0u8; 3], 1, 0) } else { rank.recv(&mut [0u8; 9], 0, 0).map(drop) }?;
    }
    if rank.leads() { remote.put(&[0u8; 5], 0) } else { remote.get(&mut [0u8; 5], 0) }?;
    let (count, bytes) = (1 + 3 + 10 + 1, (LONG + 3 * EAGER + 30 + 5) as u64);
    let expected = if rank.leads() { [count, bytes, 0, 0] } else { [0, 0, count, bytes] };
    let gained = || std::array::from_fn::<_, 4, _>(|index| totals()[index] - before[index]);
    assert!(eventually(|| gained() == expected), "{:?}", rank.counters());
    let paths: Vec<_> = rank.counters().iter().map(|counter| counter.path).collect();
    assert!(
        paths.contains(&remote.path()) && paths.contains(&Path::Inline) == rank.setup.is_local(),
        "{paths:?}"
    );
    rank.side.meet()
}
