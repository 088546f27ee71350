//! A rank exits while its peer's stream is parked, on a GPU or on CPU streams. The stream must drain and tell why.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{process, thread};

use streamwire::cudarc::driver::{CudaStream, sys};
use streamwire::{Buffer, Comm, Config, CpuStream, Device, Engine, ErrorKind, Graph, KEY_LEN};
use streamwire::{Memory, OnStream, Permission};

use crate::job::Job;
use crate::ledger::{Page, Stage, now, until};
use crate::options::Options;
use crate::pattern::{assert_same, pattern};
use crate::{Outcome, report};

const VICTIM: usize = 0;
const SURVIVOR: usize = 1;
const PROMISE: Duration = Duration::from_secs(1);
/// The rounds that both ranks make, which also give them time to map each other's memory.
const GOOD_ROUNDS: u64 = 4;
/// The rounds that only the survivor queues.
const STARVED_ROUNDS: usize = 3;
const PARTITIONS: usize = 4;

/// What the survivor's stream is parked in.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Wait {
    Receive,
    /// Or in the receive of the reply, where the send is staged.
    Send,
    Persistent,
    /// The sender's wait for its receiver.
    Prepare,
    Partition,
    Signal,
    /// Replays of a round in both directions. A CPU stream is given the same calls each time.
    Graph,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Exit {
    Normal,
    Immediate,
    Killed,
}

const WAITS: [Wait; 7] =
    [Wait::Receive, Wait::Graph, Wait::Send, Wait::Persistent, Wait::Prepare, Wait::Partition, Wait::Signal];
const ENGINES: [Engine; 3] = [Engine::Kernels, Engine::NoSm, Engine::Auto];
const EXITS: [Exit; 3] = [Exit::Normal, Exit::Immediate, Exit::Killed];

#[derive(Clone, Copy)]
pub struct Run {
    number: usize,
    /// `None` uses no GPU.
    engine: Option<Engine>,
    wait: Wait,
    exit: Exit,
    len: usize,
}

impl Run {
    /// Any 21 in a row have each wait under each engine, and any 63 each of those with each exit.
    pub fn new(number: usize, gpu: bool) -> Self {
        let exit = EXITS[(number + number / 3 + number / 21) % 3];
        let len = if number.is_multiple_of(2) { 1 << 20 } else { 64 };
        Self { number, engine: gpu.then_some(ENGINES[number % 3]), wait: WAITS[number % 7], exit, len }
    }

    fn executor(&self) -> String {
        self.engine.map_or("CPU stream".into(), |engine| engine.to_string())
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, wait, exit, len, .. } = self;
        write!(f, "run {number} ({}, {wait:?} of {len} bytes, {exit:?} exit)", self.executor())
    }
}

/// Makes the runs, prints their summary, and fails if any has.
pub fn campaign(runs: &[Run], options: &Options) -> Outcome {
    let times = report::run_all(runs, options.jobs, |run| conduct(run, options));
    let row = |name: &str, belongs: &dyn Fn(&Run) -> bool| {
        let times = runs.iter().zip(&times).filter(|(run, _)| belongs(run)).filter_map(|(_, time)| *time);
        let times = Vec::from_iter(times);
        if !times.is_empty() {
            println!("| {name} | {} | {} |", times.len(), report::median_and_worst(times));
        }
    };
    println!("\n| Runs | Drained | Median | Worst |\n|---|---|---|---|");
    row("All", &|_| true);
    ENGINES.iter().for_each(|&engine| row(&format!("Engine {engine}"), &|run| run.engine == Some(engine)));
    WAITS.iter().for_each(|&wait| row(&format!("{wait:?}"), &|run| run.wait == wait));
    EXITS.iter().for_each(|&exit| row(&format!("{exit:?} exit"), &|run| run.exit == exit));
    report::verdict(&times)
}

/// Gives the time from the exit to the drained stream.
fn conduct(run: &Run, options: &Options) -> Outcome<Duration> {
    let role = [if run.engine.is_some() { "gpu" } else { "cpu" }.into(), run.number.to_string()];
    Job::run(2, &role, options.patience, |job| {
        job.await_ranks(&[SURVIVOR], "drained", |row| row.detection.get().is_some())?;
        let statuses = job.finish()?;
        let time = job.rows()[SURVIVOR].detection.time().expect("it has drained");
        let as_due = match run.exit {
            Exit::Killed => statuses[VICTIM].signal() == Some(libc::SIGKILL),
            _ => statuses[VICTIM].success(),
        };
        if !as_due || !statuses[SURVIVOR].success() {
            return Err("a rank has ended with the wrong status".into());
        }
        if time > PROMISE + options.slack { Err(format!("draining took {time:?}").into()) } else { Ok(time) }
    })
}

enum Queue {
    Cpu(CpuStream),
    Cuda(Arc<CudaStream>),
}

struct Rank<'a> {
    run: Run,
    ledger: &'a Page,
    comm: &'a Comm,
    queue: Queue,
    data: Buffer<u8>,
    into: Buffer<u8>,
}

pub fn live(run: Run, ledger: &Page) -> Outcome {
    let mut config = Config::default();
    (config.device, config.engine) =
        run.engine.map_or((Device::None, Engine::Auto), |one| (Device::Ordinal(0), one));
    if run.engine.is_some() && streamwire::gpus()?[0].mps {
        return Err("under MPS, a client that dies can harm the others".into());
    }
    let comm = streamwire::init_with(&config)?;
    let (queue, memory) = match comm.device() {
        Some(context) => {
            context.bind_to_thread()?;
            (Queue::Cuda(context.new_stream()?), Memory::Device)
        }
        None => (Queue::Cpu(CpuStream::new()?), Memory::Host),
    };
    let (data, into) = (comm.alloc(run.len, memory)?, comm.alloc(run.len, memory)?);
    let row = &ledger.rows[comm.rank()];
    row.enter(Stage::Running);
    Rank { run, ledger, comm: &comm, queue, data, into }.take_part()?;
    row.enter(Stage::Closing);
    // A request that was dropped may have failed since the stream drained.
    comm.close().or_else(|error| if error.kind() == ErrorKind::PeerLost { Ok(()) } else { Err(error) })?;
    row.enter(Stage::Done);
    Ok(())
}

impl Rank<'_> {
    fn on(&self) -> OnStream<'_> {
        match &self.queue {
            Queue::Cpu(stream) => self.comm.on(stream),
            Queue::Cuda(stream) => self.comm.on(stream),
        }
    }

    /// Sets up what a round needs, and plays the rounds.
    fn take_part(&self) -> Outcome {
        let (comm, on, data, into) = (self.comm, self.on(), &self.data, &self.into);
        let (peer, survives) = (1 - comm.rank(), comm.rank() == SURVIVOR);
        let reply = || on.recv(into, peer, 0).and_then(|_| on.send(data, peer, 0));
        match self.run.wait {
            Wait::Receive | Wait::Send if survives == (self.run.wait == Wait::Receive) => {
                self.play(true, reply)
            }
            Wait::Receive | Wait::Send => {
                self.play(true, || on.send(data, peer, 0).and_then(|()| on.recv(into, peer, 0).map(drop)))
            }
            Wait::Persistent | Wait::Graph => {
                let pair = [comm.recv_init(into, peer, 0)?, comm.send_init(data, peer, 0)?];
                let round = || on.start_all(&pair).and_then(|()| on.wait_all(&pair));
                // Preparing waits until kernels that can deal with each other directly do.
                on.start_all(&pair)?;
                on.prepare(&pair[1])?;
                on.wait_all(&pair)?;
                self.drain()??;
                match &self.queue {
                    Queue::Cuda(stream) if self.run.wait == Wait::Graph => {
                        let graph = Graph::capture(stream, round)?;
                        self.play(true, || graph.launch(stream))
                    }
                    _ => self.play(true, round),
                }
            }
            Wait::Prepare | Wait::Partition if survives == (self.run.wait == Wait::Prepare) => {
                let send = comm.psend_init(data, PARTITIONS, peer, 0)?;
                self.play(false, || {
                    on.start(&send)?;
                    on.prepare(&send)?;
                    on.pready_range(&send, ..)?;
                    on.wait(&send)
                })
            }
            Wait::Prepare | Wait::Partition => {
                let recv = comm.precv_init(into, PARTITIONS, peer, 0)?;
                self.play(true, || {
                    on.start(&recv).and_then(|()| on.parrived(&recv, 1)).and_then(|()| on.wait(&recv))
                })
            }
            Wait::Signal if survives => {
                let region = comm.register(into, Permission::Write, 1)?;
                comm.send(region.key(), peer, 0)?;
                self.play(true, || on.wait_signal(&region, 0, 1, peer))
            }
            Wait::Signal => {
                let mut key = [0; KEY_LEN];
                comm.recv(&mut key, peer, 0)?;
                let remote = comm.attach(&key)?;
                self.play(false, || on.put_signal(&remote, data, 0, 0).and_then(|()| on.flush(&remote)))
            }
        }
    }

    /// Both ranks queue some rounds, one at a time, and then the survivor queues more.
    fn play(&self, receives: bool, round: impl Fn() -> streamwire::Result<()>) -> Outcome {
        let (own, rows) = (self.comm.rank(), &self.ledger.rows);
        let message = |rank: usize, number: u64| pattern(self.run.len, number << 1 | rank as u64);
        for number in 0..GOOD_ROUNDS {
            self.data.copy_from(&message(own, number))?;
            round()?;
            self.drain()??;
            if receives {
                assert_same(&self.into.to_vec()?, &message(1 - own, number), "a wrong byte");
            }
            rows[own].step.set(number);
            until(|| rows[1 - own].step.get() >= Some(number));
        }
        if own == VICTIM {
            until(|| self.ledger.cue.get().is_some());
            self.ledger.struck.set_time(now());
            self.exit();
        }
        (0..STARVED_ROUNDS).try_for_each(|_| round())?;
        assert!(self.stays_parked()?, "the stream has not waited for its peer");
        self.ledger.cue.set_time(now());
        let error = self.drain()?.expect_err("the peer has not made these rounds");
        let time = now() - self.ledger.struck.time().expect("the stream drains only after the exit");
        assert_eq!(error.kind(), ErrorKind::PeerLost, "{error:?}");
        rows[own].detection.set_time(time);
        // A request in each direction may fail by itself.
        while let Err(error) = self.drain()? {
            assert!(matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Aborted), "{error:?}");
        }
        Ok(())
    }

    /// The outer error is the driver's, and the inner one the failure of a transfer.
    fn drain(&self) -> Outcome<streamwire::Result<()>> {
        match &self.queue {
            Queue::Cpu(stream) => Ok(stream.synchronize().and_then(|()| self.comm.check())),
            Queue::Cuda(stream) => Ok(stream.synchronize().map(|()| self.comm.check())?),
        }
    }

    fn stays_parked(&self) -> Outcome<bool> {
        let through = Arc::new(AtomicBool::new(false));
        if let (Queue::Cpu(stream), flag) = (&self.queue, Arc::clone(&through)) {
            stream.run((), move |()| flag.store(true, Ordering::Release))?;
        }
        thread::sleep(Duration::from_millis(100));
        Ok(match &self.queue {
            Queue::Cpu(_) => !through.load(Ordering::Acquire),
            Queue::Cuda(stream) => {
                // SAFETY: the stream is alive, and its context is current.
                let state = unsafe { sys::cuStreamQuery(stream.cu_stream()) };
                state == sys::CUresult::CUDA_ERROR_NOT_READY
            }
        })
    }

    fn exit(&self) -> ! {
        match self.run.exit {
            Exit::Normal => process::exit(0),
            // SAFETY: it has no preconditions.
            Exit::Immediate => unsafe { libc::_exit(0) },
            // SAFETY: it has no preconditions.
            Exit::Killed => unreachable!("SIGKILL has returned {}", unsafe { libc::raise(libc::SIGKILL) }),
        }
    }
}
