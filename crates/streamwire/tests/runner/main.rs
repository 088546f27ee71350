//! Runs plans: on CPU streams everywhere, and on CUDA streams where there is a GPU. All ranks share that one.

mod faults;
mod graphs;
mod kit;
mod search;

use std::env;
use std::time::Duration;

use libtest_mimic::{Arguments, Failed, Trial};
use streamwire::launch::Job;
use streamwire::{Comm, Config};

/// Makes this program a rank of the case that it names.
const CASE: &str = "STREAMWIRE_TEST_CASE";
const PATIENCE: Duration = Duration::from_secs(120);

type Body = fn(&Comm) -> streamwire::Result<()>;

/// Each with its ranks, and the setups that it runs in.
const CASES: [(&str, usize, Body, &[&str]); 11] = {
    const ALONE: &[&str] = &["cpu-threads", "gpu-threads"];
    const ALL: &[&str] = &["cpu-threads", "cpu-processes", "gpu-threads", "gpu-processes"];
    const CPU: &[&str] = &["cpu-threads"];
    [
        ("a_small_gpu_loads_while_it_works", 1, search::a_small_gpu_loads_while_it_works, ALONE),
        ("a_small_gpu_stops_early", 1, search::a_small_gpu_stops_early, ALONE),
        ("one_rank_streams_into_another", 2, search::one_rank_streams_into_another, ALL),
        ("two_ranks_stop_early", 2, search::two_ranks_stop_early, ALL),
        (
            "random_graphs_give_their_results",
            3,
            graphs::random_graphs_give_their_results,
            &["cpu-threads", "gpu-processes"],
        ),
        ("a_stop_leaves_only_whole_results", 3, graphs::a_stop_leaves_only_whole_results, CPU),
        ("a_stage_that_fails_fails_every_rank", 2, faults::a_stage_that_fails_fails_every_rank, CPU),
        ("what_one_rank_lacks_fails_every_rank", 2, faults::what_one_rank_lacks_fails_every_rank, CPU),
        ("ranks_have_to_fit_the_plan", 2, faults::ranks_have_to_fit_the_plan, CPU),
        ("devices_go_to_the_ranks_that_are_named", 3, faults::devices_go_to_the_ranks_that_are_named, CPU),
        ("a_lost_rank_fails_the_other", 2, faults::a_lost_rank_fails_the_other, CPU),
    ]
};

fn main() {
    // SAFETY: there is no other thread yet.
    unsafe { env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    if let Ok(name) = env::var(CASE) {
        let (.., body, _) = CASES.into_iter().find(|case| case.0 == name).unwrap();
        let comm = streamwire::init().unwrap();
        return body(&comm).and_then(|()| comm.close()).unwrap();
    }
    let has_gpu = streamwire::gpus().is_ok();
    let trials = CASES.into_iter().flat_map(|(name, ranks, body, setups)| {
        setups.iter().map(move |&setup| {
            Trial::test(format!("{setup}::{name}"), move || run(setup, name, ranks, body))
                .with_ignored_flag(setup.starts_with("gpu") && !has_gpu)
        })
    });
    // A case that frees GPU memory would hold up the others.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials.collect()).exit();
}

fn run(setup: &str, name: &str, ranks: usize, body: Body) -> Result<(), Failed> {
    let device = if setup.starts_with("gpu") { "0" } else { "none" };
    if setup.ends_with("threads") {
        let mut config = Config::from_env()?;
        config.timeout = Some(PATIENCE);
        config.set("device", device)?;
        return Ok(streamwire::threads(ranks, &config, body).map(drop)?);
    }
    let job = Job::new(env::current_exe()?, ranks).env(CASE, name).env("STREAMWIRE_DEVICE", device);
    let outcome = job.timeout(PATIENCE).run()?;
    if outcome.exit_code() == 0 { Ok(()) } else { Err(format!("{outcome:?}").into()) }
}
