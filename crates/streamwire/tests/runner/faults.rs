//! Wrong calls and failures, in a pipeline from A on one GPU to B on another.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use streamwire::runner::{Chunk, Outcome, Runner, StageResult};
use streamwire::topo::place::{ComputeGraph, Flow, GraphPlan, Stage};
use streamwire::{Buffer, Comm, ErrorKind, Result};

use crate::kit::{self, SECOND};

const BYTES: usize = 4096;

fn plan(names: &[&str], bytes: usize) -> GraphPlan {
    let stages = names.iter().zip(0..).map(|(&name, gpu)| Stage::new(name, SECOND).on(format!("gpu{gpu}")));
    let flows =
        ["@host"].iter().chain(names).zip(names).map(|(&from, &to)| Flow::new(from, to, bytes as u64));
    let graph = flows.fold(stages.fold(ComputeGraph::new("line"), ComputeGraph::stage), ComputeGraph::flow);
    kit::machine(3, 1 << 20, true).place(&[graph]).unwrap().graphs.remove(0)
}

fn mark(mut chunk: Chunk<'_>) -> StageResult {
    let index = chunk.index as u8;
    chunk.outputs.iter_mut().for_each(|output| output.fill(index));
    Ok(())
}

fn input(len: usize) -> Buffer<u8> {
    vec![0; len].into()
}

fn whole<'a>(comm: &'a Comm, plan: &'a GraphPlan) -> Runner<'a> {
    Runner::new(comm, plan).on_cpu("A", mark).on_cpu("B", mark).data("@host", "A", &input(BYTES))
}

#[track_caller]
fn assert_fails(outcome: Result<Outcome>, kind: ErrorKind, text: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
}

pub fn a_stage_that_fails_fails_every_rank(comm: &Comm) -> Result<()> {
    let plan = plan(&["A", "B"], BYTES);
    for cause in ["it is broken", "it panicked"] {
        let a = move |chunk: Chunk<'_>| match chunk.index {
            5 if cause == "it panicked" => std::panic::resume_unwind(Box::new(())),
            5 => Err(cause.into()),
            _ => mark(chunk),
        };
        let called = Arc::new(AtomicUsize::new(0));
        let seen = Arc::clone(&called);
        let b = move |chunk: Chunk<'_>| {
            seen.fetch_max(chunk.index, Ordering::SeqCst);
            Ok(())
        };
        let texts =
            [&format!(r#"the stage "A" has failed on chunk 5: {cause}"#), "a stage that failed on rank 0"];
        assert_fails(
            whole(comm, &plan).on_cpu("A", a).on_cpu("B", b).run(),
            ErrorKind::Aborted,
            texts[comm.rank()],
        );
        assert!(called.load(Ordering::SeqCst) < 5, "B was given what A had not finished");
    }
    whole(comm, &plan).run().map(|outcome| assert_eq!(outcome.finished.len(), plan.chunks))
}

pub fn what_one_rank_lacks_fails_every_rank(comm: &Comm) -> Result<()> {
    let plan = plan(&["A", "B"], BYTES);
    let bare = || Runner::new(comm, &plan).on_cpu("A", mark);
    for (runner, text) in [
        (Runner::new(comm, &plan), r#"the stage "A" has no function for a CPU"#),
        (bare(), r#"the flow from "@host" to "A" has been given no data"#),
        (bare().data("@host", "A", &input(7)), "has 4096 bytes, and its data 7"),
        (bare().data("A", "B", &input(BYTES)), r#"no flow from "A" to "B" is waiting for data"#),
        (whole(comm, &plan).on_cpu("b", mark), r#"the plan has no stage "b""#),
    ] {
        match comm.rank() {
            0 => assert_fails(runner.run(), ErrorKind::Invalid, text),
            _ => assert_fails(whole(comm, &plan).run(), ErrorKind::Aborted, "could not begin on rank 0"),
        }
    }
    whole(comm, &plan).run().map(|outcome| assert!(!outcome.stopped))
}

pub fn ranks_have_to_fit_the_plan(comm: &Comm) -> Result<()> {
    let own = plan(&["A", "B"], BYTES << comm.rank());
    assert_fails(whole(comm, &own).run(), ErrorKind::Mismatch, "rank 1 has another plan");
    let (two, three) = (plan(&["A", "B"], BYTES), plan(&["A", "B", "C"], BYTES));
    for (runner, text) in [
        (whole(comm, &three), "3 GPUs, which need a rank each, not 2"),
        (whole(comm, &two).assign("gpu2", 0), r#"does not use the device "gpu2""#),
        (whole(comm, &two).assign("gpu0", 2), "there is no rank 2"),
        (whole(comm, &two).assign("gpu0", 1).assign("gpu1", 1), "rank 1 is assigned two GPUs"),
    ] {
        assert_fails(runner.run(), ErrorKind::Invalid, text);
    }
    Ok(())
}

pub fn devices_go_to_the_ranks_that_are_named(comm: &Comm) -> Result<()> {
    let plan = plan(&["A", "B"], BYTES);
    let runner = Runner::new(comm, &plan).assign("gpu0", 2);
    let runner = match comm.rank() {
        0 => runner.on_cpu("B", mark),
        1 => runner,
        _ => runner.on_cpu("A", mark).data("@host", "A", &input(BYTES)),
    };
    assert_eq!(runner.run()?.finished.len(), if comm.rank() == 1 { 0 } else { plan.chunks });

    // A rank with no device can stop the others, here before they begin.
    let runner = whole(comm, &plan);
    if comm.rank() == 2 {
        runner.stop().raise();
    }
    runner.run().map(|outcome| assert!(outcome.stopped && outcome.finished.is_empty()))
}

pub fn a_lost_rank_fails_the_other(comm: &Comm) -> Result<()> {
    let (plan, doomed) = (plan(&["A", "B"], BYTES), comm.clone());
    let (tell, told) = std::sync::mpsc::channel();
    let b = move |chunk: Chunk<'_>| {
        if chunk.index == 5 {
            tell.send(())?;
            while !chunk.stop.may_quit() {
                std::thread::yield_now();
            }
        }
        Ok(())
    };
    let leaver = std::thread::spawn(move || told.recv().map(|()| doomed.abort()));
    let error = whole(comm, &plan).on_cpu("B", b).run().unwrap_err();
    assert!(comm.rank() == 1 || error.peer() == Some(1), "{error:?}");
    assert_eq!(leaver.join().unwrap().is_ok(), comm.rank() == 1);
    // The loss may have failed other transfers too.
    let _ = comm.clone().close();
    Ok(())
}
