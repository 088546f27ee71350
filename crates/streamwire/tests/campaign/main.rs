//! The fault campaign, the exits beside a parked stream, and the soak.
//!
//! With no arguments it makes a short run of each, and `--help` tells of long ones. The binary needs nothing but itself:
//! it starts copies of itself as launchers and ranks.

mod faults;
mod heap;
mod job;
mod ledger;
mod options;
mod parked;
mod pattern;
mod program;
mod report;
mod roles;
mod soak;
mod usage;

use std::collections::BTreeSet;
use std::env;
use std::fmt::Display;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use libtest_mimic::{Arguments, Trial};

use self::faults::case::{Case, KINDS, Link};
use self::faults::hosts::Hosts;
use self::options::{Mode, Options};
use self::parked::Run;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The status of a long run that this machine cannot make.
const SKIPPED: u8 = 77;
const NEEDS_UCX: &str = "UCX was not found";
const NEEDS_NAMESPACES: &str = "they need UCX, user namespaces, `unshare`, `nsenter` and `ip`";

fn main() -> ExitCode {
    let arguments = Vec::from_iter(env::args().skip(1));
    let outcome = match &Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["--as", role @ ..] => roles::play(role).map(|()| ExitCode::SUCCESS),
        ["--help"] => {
            println!("{}", options::USAGE);
            Ok(ExitCode::SUCCESS)
        }
        arguments if options::are_ours(arguments) => {
            options::parse(arguments).and_then(|(mode, options)| long_run(mode, &options))
        }
        _ => Ok(short_run()),
    };
    outcome.inspect_err(|failure| eprintln!("{failure}")).unwrap_or(ExitCode::FAILURE)
}

/// Asks a child, so that this process loads neither CUDA nor UCX.
fn has(what: &str) -> bool {
    let probe =
        |binary| Command::new(binary).args(["--as", &format!("{what}-probe")]).stderr(Stdio::null()).status();
    env::current_exe().and_then(probe).expect("the binary can start itself").success()
}

/// Why this machine cannot run cases over each link, if so.
fn lacks() -> impl Fn(Link) -> Option<&'static str> {
    let (ucx, namespaces) = (has("ucx"), std::cell::LazyCell::new(|| Hosts::new(1).is_ok()));
    move |link| match link {
        Link::Memory => None,
        Link::Ucx | Link::Mixed => (!ucx).then_some(NEEDS_UCX),
        Link::Namespaces => (!ucx || !*namespaces).then_some(NEEDS_NAMESPACES),
    }
}

fn first_case(seed: u64) -> u64 {
    seed * 1_000_000
}

fn short_run() -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads = Some(1);
    let trial = |name: &str, can_run: bool, run: Box<dyn FnOnce(&Options) -> Outcome + Send>| {
        Trial::test(name, move || Ok(run(&Options::default())?)).with_ignored_flag(!can_run)
    };
    let lacks = lacks();
    let faults = |name: &str, links: &[Link]| {
        let cases = (first_case(1)..).take(KINDS.len()).map(|number| Case::new(number, false));
        let cases = Vec::from_iter(cases.filter(|case| links.contains(&case.link)));
        trial(name, lacks(links[0]).is_none(), Box::new(move |options| faults::campaign(&cases, options)))
    };
    let exits = |name: &str, gpu: bool| {
        let runs = Vec::from_iter((0..if gpu { 7 } else { 21 }).map(|number| Run::new(number, gpu)));
        trial(
            name,
            !gpu || has("gpu") && !has("mps"),
            Box::new(move |options| parked::campaign(&runs, options)),
        )
    };
    let ucx = lacks(Link::Mixed).is_none();
    let trials = vec![
        faults("faults_on_one_host", &[Link::Memory]),
        faults("faults_over_ucx", &[Link::Ucx, Link::Mixed]),
        faults("cut_links", &[Link::Namespaces]),
        exits("exits_beside_a_parked_cpu_stream", false),
        exits("exits_beside_a_parked_gpu_stream", true),
        trial("soak", true, Box::new(move |options| soak::soak(Duration::from_secs(4), ucx, options))),
    ];
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn long_run(mode: Mode, options: &Options) -> Outcome<ExitCode> {
    match mode {
        Mode::Case { number, calm } => {
            faults::campaign(&vec![Case::new(number, calm); options.repeat], options)?
        }
        Mode::Campaign { count, calm } => {
            let (lacks, mut skipped) = (lacks(), BTreeSet::new());
            let mut can_run = |link| lacks(link).map(|why| skipped.insert((link, why))).is_none();
            let cases = (first_case(options.seed)..first_case(options.seed + 1))
                .map(|number| Case::new(number, calm));
            let cases = choose(cases, |case| can_run(case.link), count, options);
            skipped.iter().for_each(|(link, why)| println!("Cases over {link} are skipped: {why}."));
            faults::campaign(&cases, options)?;
        }
        Mode::Parked { gpu: true, .. } if !has("gpu") => {
            println!("Skipped: there is no GPU.");
            return Ok(SKIPPED.into());
        }
        Mode::Parked { gpu: true, .. } if has("mps") => {
            return Err("this does not run under MPS, where a client that dies can harm the others".into());
        }
        Mode::Parked { count, gpu } => {
            let runs = (0..first_case(1) as usize).map(|number| Run::new(number, gpu));
            parked::campaign(&choose(runs, |_| true, count, options), options)?;
        }
        Mode::Soak(span) => soak::soak(span, has("ucx"), options)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// The first `count` cases that the options ask for and that `can_run`, each as often as they say.
fn choose<C: Display + Clone>(
    all: impl Iterator<Item = C>,
    can_run: impl FnMut(&C) -> bool,
    count: usize,
    options: &Options,
) -> Vec<C> {
    let wanted = all.filter(|case| case.to_string().contains(&options.only)).filter(can_run).take(count);
    wanted.flat_map(|case| std::iter::repeat_n(case, options.repeat)).collect()
}
