//! What a rank that is traced records of each kind of transfer.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fs, thread};

use serde_json::{Map, Value, json};
use streamwire::Config;

use crate::kit::*;

/// Far longer than a transfer takes.
const DELAY: Duration = Duration::from_millis(150);

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_message_is_queued_ready_and_finished_in_turn).configure(traced),
        case!(rounds_accesses_and_signals_are_recorded).configure(traced),
        case!(each_launch_of_a_graph_is_recorded).configure(traced).gpu(),
        case!(failures_are_recorded).configure(traced),
    ]
}

fn traced(config: &mut Config) {
    config.trace = env::var_os("STREAMWIRE_JOB_DIR").map(|folder| PathBuf::from(folder).join("trace"));
}

/// The fields of all records of a transfer. Each record's time is under its name.
type Transfer = Map<String, Value>;

/// The rank's transfers by calls of that name, once `count` of them have ended.
#[track_caller]
fn recorded(rank: &Rank, call: &str, count: usize) -> Vec<Transfer> {
    let job = serde_json::from_str::<Value>(&rank.report().unwrap().to_json()).unwrap()["job"].take();
    let name = format!("{}-{}.jsonl", job.as_str().unwrap(), rank.rank());
    let read = || {
        let (text, mut transfers) =
            (fs::read_to_string(rank.config().trace.as_ref()?.join(&name)).ok()?, BTreeMap::new());
        for line in text.lines().skip(1) {
            let (kind, mut fields) =
                serde_json::from_str::<BTreeMap<String, Transfer>>(line).ok()?.pop_first()?;
            let time = fields.remove("at");
            fields.extend(time.map(|time| (kind, time)));
            transfers.entry(fields["id"].as_u64()).or_insert_with(Transfer::new).extend(fields);
        }
        let has_ended = |one: &Transfer| one.contains_key("finished") || one.contains_key("failed");
        Some(transfers.into_values().filter(|one| one["call"] == call && has_ended(one)).collect::<Vec<_>>())
    };
    assert!(
        eventually(|| read().is_some_and(|all| all.len() == count)),
        "not {count} of {call}: {:?}",
        read()
    );
    read().unwrap()
}

/// From its call to its being ready, and from then to its end.
fn phases(transfer: &Transfer) -> [Duration; 2] {
    let [queued, ready, finished] =
        ["queued", "ready", "finished"].map(|name| transfer[name].as_u64().unwrap());
    [ready - queued, finished - ready].map(Duration::from_nanos)
}

fn a_message_is_queued_ready_and_finished_in_turn(rank: &Rank) -> Outcome {
    let end = rank.usual_end();
    for (tag, len) in [(0, INLINE), (1, LONG)] {
        let (buffer, gate) = (rank.blank(end.kind, len)?, Gate::new(rank)?);
        // This connects, and frees what earlier cases have left, which would otherwise wait for the gate.
        rank.path(rank.peer()).and_then(|_| rank.check())?;
        rank.side.meet()?;
        let pending = match rank.leads() {
            true => gate.stall(rank, end.order).and(Ok(rank.at(end).send(&buffer, 1, tag)?))?,
            false => rank.at(end).recv(&buffer, ANY, ANY)?,
        };
        rank.side.meet()?;
        thread::sleep(DELAY);
        gate.open();
        let status = pending.finish()?;

        let transfer =
            recorded(rank, if rank.leads() { "send" } else { "recv" }, tag as usize + 1).remove(tag as usize);
        let [behind, under_way] = phases(&transfer);
        // The send is behind the gate. The receive is ready at once, and waits for it.
        assert!(if rank.leads() { behind >= DELAY } else { under_way >= DELAY / 2 }, "{transfer:?}");
        assert_eq!(
            [&transfer["peer"], &transfer["tag"], &transfer["bytes"]],
            [rank.peer(), tag as usize, len]
        );
        assert_eq!(transfer["strand"], json!({"messages": {"from": 0, "to": 1, "context": 0, "tag": tag}}));
        assert!(transfer["place"].as_str().is_some_and(|place| place.contains("stream")));
        assert!(status.is_none_or(|status| transfer["path"] == status.path.to_string()));
    }
    Ok(())
}

fn rounds_accesses_and_signals_are_recorded(rank: &Rank) -> Outcome {
    for (turn, (order, kind)) in (1..).zip(rank.main_placings()) {
        rank.trying((order, kind));
        let (buffer, window) = (rank.blank(kind, EAGER)?, rank.blank(kind, EAGER)?);
        let (request, (region, remote)) = (rank.pair(&buffer, None, 0)?, rank.swap_regions(&window, 1)?);
        rank.warm_up(order, &request, false)?;
        let rounds =
            recorded(rank, if rank.leads() { "persistent send" } else { "persistent receive" }, 3 * turn);
        for round in &rounds[3 * turn - 3..] {
            phases(round);
            assert_eq!(round["strand"], json!({"rounds": {"from": 0, "request": turn - 1}}));
        }
        rank.side.meet()?;
        if rank.leads() {
            rank.side.meet()?;
            thread::sleep(DELAY);
            rank.ordered(order).put(&remote, &buffer, 0, Some(0))?;
            let put = recorded(rank, "put", turn).remove(turn - 1);
            assert_eq!((&put["bytes"], &put["path"]), (&json!(EAGER), &json!(remote.path().to_string())));
        } else {
            rank.side.arrive();
            rank.ordered(order).wait(&region, 0, 1, 0)?;
            let wait = recorded(rank, "wait for a signal", turn).remove(turn - 1);
            assert!(phases(&wait)[1] >= DELAY / 3, "{wait:?}");
        }
        rank.drain(order)?;
        rank.side.meet()?;
    }
    Ok(())
}

fn each_launch_of_a_graph_is_recorded(rank: &Rank) -> Outcome {
    let buffer = rank.blank(Kind::Raw, EAGER)?;
    let request = rank.pair(&buffer, None, 0)?;
    let driver = rank.drive(Order::Cuda, &request);
    let rounds = |_| Ok((0..2).try_for_each(|_| driver.start().and_then(|()| driver.wait()))?);
    let graph = Repeated::new(rank, Order::Cuda, true, rounds)?;
    (0..3).try_for_each(|_| graph.run())?;
    let rounds = recorded(rank, if rank.leads() { "persistent send" } else { "persistent receive" }, 6);
    assert!(rounds.iter().all(|round| round["strand"] == json!({"rounds": {"from": 0, "request": 0}})));
    assert_eq!(rank.counters().iter().map(|counter| counter.sent + counter.received).sum::<u64>(), 6);
    Ok(())
}

fn failures_are_recorded(rank: &Rank) -> Outcome {
    if rank.leads() {
        rank.side.meet()?;
        return Ok(rank.send(&[0u8; 9], 1, 0)?);
    }
    assert_fails(rank.with_timeout(BRIEF).recv(&mut [0u8], 0, 0), &[ErrorKind::Timeout], "");
    rank.side.meet()?;
    assert_fails(rank.recv(&mut [0u8], 0, 0), &[ErrorKind::Truncated], "");
    let failures = recorded(rank, "recv", 2);
    // Only the second has taken a message, so the sender's arrow is its.
    for (failure, (withdrawn, words)) in failures.iter().zip([(true, "in time"), (false, "9 bytes")]) {
        assert_eq!((&failure["withdrawn"], failure.contains_key("strand")), (&json!(withdrawn), !withdrawn));
        assert!(failure["error"].as_str().is_some_and(|error| error.contains(words)), "{failure:?}");
    }
    Ok(())
}
