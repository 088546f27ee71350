//! A search: words go through A, which inverts them, and B, which looks for one. C, on the CPU, reads B's answer.
//!
//! Word `i` of the input is `i`. A and B log each chunk.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, SystemTime};

use bytemuck::{Pod, Zeroable};
use streamwire::cudarc::driver::{CudaFunction, DeviceRepr, PushKernelArg, result};
use streamwire::runner::{Chunk, Launch, Outcome, Runner, StageResult, Stop};
use streamwire::topo::place::{ComputeGraph, Flow, GraphPlan, Stage};
use streamwire::{Buffer, Comm, Memory, Op, Result};

use crate::kit::{self, ONE_BLOCK, SECOND};

/// What a stage takes for a chunk, and what it takes if it is held until something happens.
const BRIEF: Duration = Duration::from_millis(1);
const LONG: Duration = Duration::from_secs(20);

/// What a stage waits for before it does its work.
#[derive(Clone, Copy)]
#[repr(C)]
struct Hold {
    nanoseconds: u64,
    watched: u64,
    awaited: u64,
    quit: u64,
}

// SAFETY: the kernels declare the same struct.
unsafe impl DeviceRepr for Hold {}

/// A stage's account of one chunk. It is all zeros if the stage was not called.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    start: u64,
    end: u64,
    ending: u64,
    wrong: u64,
}

/// How a hold has ended.
const ELAPSED: u64 = 1;
const SEEN: u64 = 2;
const QUIT: u64 = 3;

struct Search {
    plan: GraphPlan,
    /// The number of the word that B looks for, and its chunk.
    wanted: (u64, usize),
    /// Whether C stops the run when it has the answer. A is then held on the next chunk.
    stops: bool,
    is_held: AtomicBool,
    /// For each chunk, A's entry and B's.
    log: Mutex<Vec<[Entry; 2]>>,
    /// The chunks that C has seen, with B's answers.
    answers: Mutex<Vec<(usize, u64)>>,
}

/// What all ranks have seen between them.
struct Report {
    log: Vec<[Entry; 2]>,
    /// The most GPU memory that the run has taken.
    taken: usize,
}

impl Search {
    /// Each rank stands for a GPU that is as large as the input.
    fn new(comm: &Comm, stops: bool) -> Arc<Self> {
        let bytes = if comm.device().is_some() { 512 << 20 } else { 2 << 20 };
        let heavy = |name| Stage::new(name, 4.0 * SECOND).requires("gpu");
        let graph = ComputeGraph::new("search")
            .stage(heavy("A"))
            .stage(heavy("B"))
            .stage(Stage::new("C", 1000.0).requires("cpu"))
            .flow(Flow::new("@host", "A", bytes).item(8))
            .flow(Flow::new("A", "B", bytes).item(8))
            .flow(Flow::new("B", "C", 8).per_chunk(true));
        let plan = kit::machine(comm.size(), bytes, true).place(&[graph]).unwrap().graphs.remove(0);
        assert!(plan.chunks >= 32 && plan.devices.len() == comm.size() + 1, "{plan:?}");
        let (chunk, log) = (plan.chunks / 4, vec![Default::default(); plan.chunks].into());
        let wanted = (plan.flows[0].piece(chunk, plan.chunks).start / 8 + 5, chunk);
        Arc::new(Self { plan, wanted, stops, is_held: false.into(), log, answers: Mutex::default() })
    }

    fn first_word(&self, chunk: usize) -> u64 {
        self.plan.flows[0].piece(chunk, self.plan.chunks).start / 8
    }

    fn time_of_a(&self, chunk: usize) -> Duration {
        let is_held = self.stops && chunk == self.wanted.1 + 1;
        self.is_held.fetch_or(is_held, Ordering::SeqCst);
        if is_held { LONG } else { BRIEF }
    }

    fn a_on_cpu(&self, mut chunk: Chunk<'_>) -> StageResult {
        let entry = linger(self.time_of_a(chunk.index), chunk.stop);
        let words = chunk.input::<u64>(0);
        chunk.output::<u64>(0).iter_mut().zip(words).for_each(|(out, word)| *out = !word);
        self.log.lock().unwrap()[chunk.index][0] = entry;
        Ok(())
    }

    fn b_on_cpu(&self, mut chunk: Chunk<'_>) -> StageResult {
        let entry = linger(BRIEF, chunk.stop);
        let mut words = chunk.input::<u64>(0).iter().zip(self.first_word(chunk.index)..);
        let wrong = words.clone().filter(|&(&word, number)| word != !number).count() as u64;
        chunk.output(0)[0] =
            words.find(|&(&word, _)| word == !self.wanted.0).map_or(0, |(_, number)| number + 1);
        self.log.lock().unwrap()[chunk.index][1] = Entry { wrong, ..entry };
        Ok(())
    }

    fn c(&self, chunk: Chunk<'_>) -> StageResult {
        let answer = chunk.input::<u64>(0)[0];
        self.answers.lock().unwrap().push((chunk.index, answer));
        if answer != 0 && self.stops {
            // A is on this rank too. Its kernel gets the time to start.
            while !self.is_held.load(Ordering::SeqCst) {
                thread::sleep(BRIEF);
            }
            thread::sleep(20 * BRIEF);
            chunk.stop.raise();
        }
        Ok(())
    }

    /// Stage 0 is A, and stage 1 is B.
    fn launch(
        &self,
        kernel: &CudaFunction,
        stage: usize,
        hold: Hold,
        work: &Launch<'_>,
        log: &Buffer<[Entry; 2]>,
    ) -> StageResult {
        let (input, output) = (work.inputs[0].read_on(work.stream)?, work.outputs[0].write_on(work.stream)?);
        let (log, len) =
            (log.slice(work.index..=work.index)?.write_on(work.stream)?, work.inputs[0].len() as u64 / 8);
        let entry = log.ptr() + (stage * size_of::<Entry>()) as u64;
        let (first, wanted) = (self.first_word(work.index), !self.wanted.0);
        let mut launch = work.stream.launch_builder(kernel);
        launch.arg(&input).arg(&output).arg(&len).arg(&hold).arg(&entry);
        if stage == 1 {
            launch.arg(&first).arg(&wanted);
        }
        // SAFETY: these are the kernel's parameters, and it stays within the pieces, its entry and the watched word.
        unsafe { launch.launch(ONE_BLOCK) }?;
        Ok(())
    }

    fn run(self: &Arc<Self>, comm: &Comm) -> Result<Report> {
        let (kernels, chunks) = (kit::kernels(comm, ["invert", "find"])?, self.plan.chunks);
        let on_gpu = kernels.as_ref().map(|_| comm.alloc(chunks, Memory::Device)).transpose()?;
        let free = || result::mem_get_info().unwrap().0;
        let (before, taken, slot) = (kernels.as_ref().map_or(0, |_| free()), Cell::new(0), Cell::new(0));
        let [a, b, c] = [(); 3].map(|()| Arc::clone(self));
        let mut runner = Runner::new(comm, &self.plan)
            .on_cpu("A", move |chunk| a.a_on_cpu(chunk))
            .on_cpu("B", move |chunk| b.b_on_cpu(chunk))
            .on_cpu("C", move |chunk| c.c(chunk));
        if comm.rank() == 0 {
            let input = comm.alloc::<u8>(self.plan.flows[0].bytes as usize, Memory::Host)?;
            bytemuck::cast_slice_mut(&mut input.write()?)
                .iter_mut()
                .zip(0u64..)
                .for_each(|(word, number)| *word = number);
            runner = runner.data("@host", "A", &input);
        }
        if let (Some([invert, find]), Some(log)) = (&kernels, &on_gpu) {
            let hold = |time: Duration, quit| Hold {
                nanoseconds: time.as_nanos() as u64,
                watched: 0,
                awaited: 0,
                quit,
            };
            let (taken, slot) = (&taken, &slot);
            runner = runner.on_gpu("A", move |work| {
                slot.set(work.inputs[0].as_ptr() as u64);
                if work.index == chunks / 2 {
                    taken.set(before.saturating_sub(free()));
                }
                self.launch(invert, 0, hold(self.time_of_a(work.index), work.quit), &work, log)
            });
            runner = runner.on_gpu("B", move |work| {
                // Beside A, it is held until a later chunk is being loaded over the one that A has just read.
                let hold = match slot.get() {
                    watched if watched != 0 && work.index + 2 < chunks => {
                        Hold { watched, awaited: self.first_word(work.index + 2), ..hold(LONG, work.quit) }
                    }
                    _ => hold(BRIEF, work.quit),
                };
                self.launch(find, 1, hold, &work, log)
            });
        }
        let outcome = runner.run()?;
        let mut log = on_gpu.map_or_else(|| Ok(self.log.lock().unwrap().clone()), |log| log.to_vec())?;
        comm.allreduce(bytemuck::cast_slice_mut::<_, u64>(&mut log), Op::Sum)?;
        self.check(comm, &outcome, &log);
        Ok(Report { log, taken: taken.get() })
    }

    fn check(&self, comm: &Comm, outcome: &Outcome, log: &[[Entry; 2]]) {
        let ((word, found), chunks) = (self.wanted, self.plan.chunks);
        let whole = if self.stops { found + 1 } else { chunks };
        assert!(
            log[..whole]
                .iter()
                .flatten()
                .all(|entry| matches!(entry.ending, ELAPSED | SEEN) && entry.wrong == 0),
            "{log:?}"
        );
        if comm.rank() == 0 {
            let expected: Vec<_> =
                (0..whole).map(|chunk| (chunk, if chunk == found { word + 1 } else { 0 })).collect();
            assert_eq!(*self.answers.lock().unwrap(), expected);
        }
        assert_eq!(outcome.stopped, self.stops);
        if self.stops {
            assert_eq!(log[found + 1][0].ending, QUIT, "A was not stopped while it ran");
            assert!(log[chunks / 2..].iter().flatten().all(|entry| entry.ending == 0), "the stages went on");
            assert!(outcome.finished.iter().all(|&chunk| chunk <= found), "{outcome:?}");
        } else {
            assert!(outcome.finished.iter().copied().eq(0..chunks), "{outcome:?}");
        }
    }
}

/// What the kernels' `linger` does.
fn linger(time: Duration, stop: &Stop) -> Entry {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    let start = now();
    while !stop.may_quit() && now().saturating_sub(start) < time.as_nanos() as u64 {
        thread::sleep(BRIEF / 4);
    }
    Entry { start, end: now(), ending: if stop.may_quit() { QUIT } else { ELAPSED }, wrong: 0 }
}

pub fn a_small_gpu_loads_while_it_works(comm: &Comm) -> Result<()> {
    let search = Search::new(comm, false);
    let Report { log, taken } = search.run(comm)?;
    if comm.device().is_some() {
        assert!(log[..log.len() - 2].iter().all(|[_, b]| b.ending == SEEN), "a load waited for B: {log:?}");
        let cap = search.plan.flows[0].bytes as usize;
        assert!(taken > 0 && taken <= cap, "it took {taken} bytes of the GPU, and may take {cap}");
    }
    Ok(())
}

pub fn a_small_gpu_stops_early(comm: &Comm) -> Result<()> {
    Search::new(comm, true).run(comm).map(drop)
}

pub fn one_rank_streams_into_another(comm: &Comm) -> Result<()> {
    let log = Search::new(comm, false).run(comm)?.log;
    let overlaps = |b: &Entry| log.iter().any(|[a, _]| a.start < b.end && b.start < a.end);
    assert!(log.iter().any(|[_, b]| overlaps(b)), "B never ran while A did: {log:?}");
    Ok(())
}

pub fn two_ranks_stop_early(comm: &Comm) -> Result<()> {
    Search::new(comm, true).run(comm).map(drop)
}
