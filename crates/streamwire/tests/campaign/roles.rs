//! What a copy of the binary does as a probe, a launcher or a rank.

use std::fmt::Display;
use std::path::PathBuf;
use std::{env, fs, panic, process, thread};

use streamwire::Config;

use crate::faults::case::Case;
use crate::faults::{hosts, rank};
use crate::ledger::{Ledger, now};
use crate::parked::{self, Run};
use crate::{Outcome, job, options};

pub fn play(role: &[&str]) -> Outcome {
    match role {
        ["ucx-probe"] => Ok(streamwire::ucx(&Config::from_env()?).map(drop)?),
        ["gpu-probe"] => Ok(streamwire::gpus().map(drop)?),
        ["mps-probe"] => streamwire::gpus()?.iter().any(|gpu| gpu.mps).then_some(()).ok_or("no MPS".into()),
        ["launcher", ranks, role @ ..] => job::launch(open_ledger()?, ranks.parse()?, role),
        _ => be_rank(role),
    }
}

fn open_ledger() -> Outcome<&'static Ledger> {
    static LEDGER: std::sync::OnceLock<Ledger> = std::sync::OnceLock::new();
    let ledger = Ledger::open(&PathBuf::from(env::var(job::FOLDER)?))?;
    Ok(LEDGER.get_or_init(|| ledger))
}

fn be_rank(role: &[&str]) -> Outcome {
    let (ledger, own): (_, usize) = (open_ledger()?, env::var("STREAMWIRE_RANK")?.parse()?);
    ledger.rows[own].pid.set(process::id().into());
    // A panic in one of the library's threads fails the case too.
    panic::set_hook(Box::new(move |panic| complain(ledger, own, panic)));
    let outcome = match role {
        [name @ ("fault" | "calm"), number, slack, doors @ ..] => {
            let case = Case::new(number.parse()?, *name == "calm");
            let entered = doors.get(case.host(own)).map_or(Ok(()), |door| hosts::enter(door));
            entered.and_then(|()| rank::live(case, ledger, own, options::time(slack)?))
        }
        [name @ ("gpu" | "cpu"), number] => parked::live(Run::new(number.parse()?, *name == "gpu"), ledger),
        _ => Err(format!("{role:?} is no role").into()),
    };
    outcome.inspect_err(|error| complain(ledger, own, format_args!("{error:?}")))
}

/// Only the first complaint is kept, since the rest follow from it.
fn complain(ledger: &Ledger, own: usize, what: impl Display) {
    if ledger.alarm.get().is_none() {
        let (row, thread) = (&ledger.rows[own], thread::current());
        let (stage, step, thread) = (row.stage(), row.step.get().unwrap_or(0), thread.name().unwrap_or("?"));
        // Not to stderr, which the launcher might not pass on before it is killed.
        let text = format!("rank {own} ({stage:?}, step {step}, thread {thread}): {what}\n");
        let _ = env::var_os(job::FOLDER)
            .map(|folder| fs::write(PathBuf::from(folder).join(job::COMPLAINT), text));
        ledger.alarm.set_time(now());
    }
}
