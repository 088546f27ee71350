//! The course of a run. The ranks agree on the plan, and then queue its chunks in step, a few ahead of their streams.
//! Before each round they agree whether to go on, so a stop leaves no transfer without its other end.

use std::collections::HashMap;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use cudarc::driver::sys;

use super::carrier::PARTITIONS;
use super::devices::{self, GpuName, Worker};
use super::pipeline::{self, Pipeline, Setting, Task};
use super::stage::{Chunk, Launch};
use super::{Outcome, Runner, stop};
use crate::buffer::{Buffer, Memory};
use crate::comm::Comm;
use crate::comm::collective::element::Op;
use crate::error::{Error, ErrorKind, Result};
use crate::stream::StreamExt;
use crate::stream::cpu::CpuStream;
use crate::topo::Kind;
use crate::topo::place::GraphPlan;

/// The chunks of a lane that may be queued for each of its devices: one each arriving, at work, and leaving.
const AHEAD: usize = 3;
/// How often a waiting rank looks whether a kernel has crashed.
const INTERVAL: Duration = Duration::from_millis(100);

struct Course<'r, 'a> {
    runner: Runner<'a>,
    comm: &'r Comm,
    quit: sys::CUdeviceptr,
    /// Follows all other streams, and reports each step with the chunks that it has finished.
    tally: CpuStream,
    reports: (Sender<Vec<usize>>, Receiver<Vec<usize>>),
    finished: Vec<usize>,
}

pub(super) fn run(runner: Runner<'_>) -> Result<Outcome> {
    let (comm, plan, stop) = (runner.comm.dup()?, runner.plan, runner.stop());
    let owners = agree_on_plan(&comm, &runner)?;
    let built =
        build(&comm, &runner, &owners).and_then(|lanes| Ok((lanes, stop.open(&comm)?, CpuStream::new()?)));
    agree_on_success(&comm, built.as_ref().err().cloned(), "could not begin")?;
    let (lanes, quit, tally) = built?;
    let mut course =
        Course { runner, comm: &comm, quit, tally, reports: mpsc::channel(), finished: Vec::new() };
    stop::watching(&comm, &stop, || course.follow(plan, &lanes))
}

/// Gives each device's rank.
fn agree_on_plan<'a>(comm: &Comm, runner: &Runner<'a>) -> Result<HashMap<&'a str, usize>> {
    let GraphPlan { chunks, flows, lanes, .. } = runner.plan;
    let transfers = lanes.iter().flat_map(|lane| &lane.transfers);
    let buffers: Vec<_> = transfers.map(|transfer| (&transfer.source, &transfer.target)).collect();
    let lanes: Vec<_> = lanes.iter().map(|lane| (&lane.chunks, &lane.devices)).collect();
    let terms = format!("{chunks} {flows:?} {lanes:?} {buffers:?} {:?}", runner.assigned);
    let own: [GpuName; 2] = [blake3::hash(terms.as_bytes()).into(), devices::own_gpu(comm)];
    let mut all = vec![own; comm.size()];
    comm.allgather(&[own], &mut all)?;
    if let Some(rank) = all.iter().position(|theirs| theirs[0] != all[0][0]) {
        let cause = format_args!("rank {rank} has another plan, or other assignments, than rank 0");
        return Err(Error::new(ErrorKind::Mismatch, cause));
    }
    devices::owners(runner.plan, &runner.assigned, &all.iter().map(|theirs| theirs[1]).collect::<Vec<_>>())
}

/// Fails on every rank if any has a failure.
fn agree_on_success(comm: &Comm, failure: Option<Error>, what: &str) -> Result<()> {
    let mut first = [if failure.is_some() { comm.rank() as u32 } else { u32::MAX }];
    let agreed = comm.allreduce(&mut first, Op::Min);
    match (failure, first) {
        (Some(failure), _) => Err(failure),
        (None, [u32::MAX]) => agreed,
        (None, [rank]) => Err(Error::new(ErrorKind::Aborted, format_args!("the run {what} on rank {rank}"))),
    }
}

fn build<'a>(comm: &Comm, runner: &Runner<'a>, owners: &HashMap<&str, usize>) -> Result<Vec<Pipeline<'a>>> {
    let (plan, mut workers) = (runner.plan, HashMap::new());
    for device in plan.devices.iter().filter(|device| owners[&*device.id] == comm.rank()) {
        let memory = if device.kind == Kind::Gpu { Memory::Device } else { Memory::Host };
        workers.insert(&*device.id, Worker::new(comm, memory)?);
    }
    let mut named = runner.on_cpu.keys().chain(runner.on_gpu.keys());
    if let Some(name) = named.find(|&name| plan.stages.iter().all(|stage| stage.name != *name)) {
        return Err(Error::invalid(format_args!("the plan has no stage {name:?}")));
    }
    for stage in &plan.stages {
        for worker in stage.devices.iter().filter_map(|id| workers.get(&**id)) {
            let (is_given, kind) = match worker {
                Worker::Cpu(_) => (runner.on_cpu.contains_key(&stage.name), "CPU"),
                Worker::Cuda(_) => (runner.on_gpu.contains_key(&stage.name), "GPU"),
            };
            if !is_given {
                return Err(Error::invalid(format_args!(
                    "the stage {:?} has no function for a {kind}",
                    stage.name
                )));
            }
        }
    }
    let setting = Setting { comm, plan, owners, workers: &workers, data: &data_by_flow(runner)? };
    (0..plan.lanes.len()).map(|lane| Pipeline::new(&setting, plan, lane)).collect()
}

fn data_by_flow(Runner { plan, data, .. }: &Runner<'_>) -> Result<Vec<Option<Buffer<u8>>>> {
    let mut found = vec![None; plan.flows.len()];
    for ([from, to], bytes) in data {
        let is_outside = from.starts_with('@') || to.starts_with('@');
        let mut flows = plan.flows.iter().zip(&mut found);
        let Some((flow, place)) =
            flows.find(|(flow, place)| is_outside && (&flow.from, &flow.to) == (from, to) && place.is_none())
        else {
            return Err(Error::invalid(format_args!("no flow from {from:?} to {to:?} is waiting for data")));
        };
        let len = flow.piece(plan.chunks - 1, plan.chunks).end;
        if bytes.len() as u64 != len {
            return Err(pipeline::wrong(flow, format_args!("has {len} bytes, and its data {}", bytes.len())));
        }
        if !bytes.is_contiguous() {
            return Err(pipeline::wrong(flow, "needs data that is contiguous"));
        }
        *place = Some(bytes.clone());
    }
    Ok(found)
}

impl Course<'_, '_> {
    fn follow(&mut self, plan: &GraphPlan, lanes: &[Pipeline<'_>]) -> Result<Outcome> {
        let steps = plan.lanes.iter().map(|lane| lane.chunks.len()).max().unwrap_or(0);
        let ahead = AHEAD * plan.devices.len().min(plan.stages.len()) + PARTITIONS;
        let mut unreported = 0;
        for step in 0..steps {
            if unreported == ahead {
                self.await_report(lanes)?;
                unreported -= 1;
            }
            if step.is_multiple_of(PARTITIONS) && self.agree_on_stop()? {
                break;
            }
            self.queue(lanes, step)?;
            unreported += 1;
        }
        (0..unreported).try_for_each(|_| self.await_report(lanes))?;
        self.tally.synchronize()?;
        agree_on_success(self.comm, self.runner.stop.failure(), "has a stage that failed")?;
        self.finished.sort_unstable();
        Ok(Outcome { stopped: self.agree_on_stop()?, finished: std::mem::take(&mut self.finished) })
    }

    fn agree_on_stop(&self) -> Result<bool> {
        let mut any = [u8::from(self.runner.stop.is_raised())];
        self.comm.allreduce(&mut any, Op::Max).map(|()| any[0] != 0)
    }

    fn await_report(&mut self, lanes: &[Pipeline<'_>]) -> Result<()> {
        loop {
            if let Ok(chunks) = self.reports.1.recv_timeout(INTERVAL) {
                self.finished.extend(chunks);
                return Ok(());
            }
            lanes.iter().flat_map(|lane| lane.workers.iter().flatten()).try_for_each(Worker::check)?;
        }
    }

    fn queue(&mut self, lanes: &[Pipeline<'_>], step: usize) -> Result<()> {
        let (comm, going) = (self.comm, lanes.iter().filter(|pipeline| step < pipeline.lane.chunks.len()));
        let carriers = going.clone().flat_map(Pipeline::carriers);
        carriers.clone().try_for_each(|carrier| carrier.begin(comm, step))?;
        going.clone().try_for_each(|pipeline| pipeline.queue(comm, step, |task| self.call(task)))?;
        carriers.clone().try_for_each(|carrier| self.tally.wait_for(carrier.worker.stream()))?;

        let own = going.filter(|pipeline| pipeline.workers.iter().any(Option::is_some));
        let chunks = own.map(|pipeline| pipeline.lane.chunks.start + step).collect();
        let (stop, reports) = (self.runner.stop(), self.reports.0.clone());
        self.tally.run((), move |()| _ = reports.send(if stop.is_raised() { Vec::new() } else { chunks }))
    }

    fn call(&mut self, Task { stage, index, worker, inputs, outputs }: Task<'_>) -> Result<()> {
        let (stop, name) = (self.runner.stop(), stage.to_owned());
        let failed = move |cause: &dyn Display| {
            Error::new(
                ErrorKind::Aborted,
                format_args!("the stage {name:?} has failed on chunk {index}: {cause}"),
            )
        };
        match (worker, self.runner.on_gpu.get_mut(stage)) {
            _ if stop.may_quit() => return Ok(()),
            (Worker::Cuda(stream), Some(function)) => {
                let launch = Launch { index, stream, inputs: &inputs, outputs: &outputs, quit: self.quit };
                function(launch).unwrap_or_else(|error| stop.fail(failed(&error)));
            }
            (Worker::Cuda(_), None) => unreachable!("`build` has checked the functions"),
            (Worker::Cpu(stream), _) => {
                let function = self.runner.on_cpu[stage].clone();
                let reads: Vec<_> = inputs.iter().map(Buffer::reads).collect();
                let writes: Vec<_> = outputs.iter().map(Buffer::writes).collect();
                stream.run((reads, writes), move |(inputs, outputs)| {
                    if stop.is_raised() {
                        // The inputs may be those of a stage that has quit.
                        stop.await_all();
                    } else {
                        let chunk = Chunk { index, inputs, outputs, stop: &stop };
                        let outcome = catch_unwind(AssertUnwindSafe(|| function(chunk)));
                        let outcome = outcome.unwrap_or_else(|_| Err("it panicked".into()));
                        outcome.unwrap_or_else(|error| stop.fail(failed(&error)));
                    }
                })?;
            }
        }
        // This also marks the stream, so that what waits for the stage's buffers does not wait for the next stage too.
        self.tally.wait_for(worker.stream())
    }
}
