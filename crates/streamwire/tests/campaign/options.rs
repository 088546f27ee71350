//! The command line of a long run.

use std::time::Duration;

use crate::Outcome;

pub const USAGE: &str = "\
With none of these, a short run of each kind, with the usual options of a test binary.

  --faults N       N cases of the fault campaign
  --case NUMBER    One case, as a failure names it. Its timing differs each time
  --calm N         N programs without a fault
  --calm-case NUMBER
  --gpu-runs N     N jobs in which a rank exits while its peer's CUDA stream is parked
  --cpu-runs N     The same on CPU streams
  --soak TIME      One job without end, whose memory and descriptors must stay flat

  --seed S         Which cases (1)
  --only TEXT      Only cases with this in their description, such as SIGSTOP or UCX
  --repeat N       Each case this often (1)
  --jobs N         Cases at a time (2)
  --slack TIME     What a failure may take beyond its promise (5s)
  --patience TIME  How long a rank may stand still before it has hung (60s)";

#[derive(Clone, Copy)]
pub enum Mode {
    Campaign { count: usize, calm: bool },
    Case { number: u64, calm: bool },
    Parked { count: usize, gpu: bool },
    Soak(Duration),
}

pub struct Options {
    pub seed: u64,
    pub only: String,
    pub repeat: usize,
    pub jobs: usize,
    pub slack: Duration,
    pub patience: Duration,
}

impl Default for Options {
    fn default() -> Self {
        let (slack, patience) = (Duration::from_secs(5), Duration::from_secs(60));
        Self { seed: 1, only: String::new(), repeat: 1, jobs: 2, slack, patience }
    }
}

/// Whether the arguments are for a long run, and not a test harness's.
pub fn are_ours(arguments: &[&str]) -> bool {
    let names = USAGE.lines().filter_map(|line| line.split_whitespace().next());
    names.filter(|name| name.starts_with("--")).any(|name| arguments.contains(&name))
}

pub fn parse(arguments: &[&str]) -> Outcome<(Mode, Options)> {
    let (mut mode, mut options) = (None, Options::default());

    for pair in arguments.chunks(2) {
        let &[name, value] = pair else { return Err(format!("{} needs a value", pair[0]).into()) };
        match name {
            "--faults" | "--calm" => {
                mode = Some(Mode::Campaign { count: value.parse()?, calm: name == "--calm" })
            }
            "--case" | "--calm-case" => {
                mode = Some(Mode::Case { number: value.parse()?, calm: name != "--case" })
            }
            "--gpu-runs" | "--cpu-runs" => {
                mode = Some(Mode::Parked { count: value.parse()?, gpu: name == "--gpu-runs" });
            }
            "--soak" => mode = Some(Mode::Soak(time(value)?)),
            "--seed" => options.seed = value.parse::<u32>()?.into(),
            "--only" => options.only = value.into(),
            "--repeat" => options.repeat = value.parse()?,
            "--jobs" => options.jobs = value.parse()?,
            "--slack" => options.slack = time(value)?,
            "--patience" => options.patience = time(value)?,
            _ => return Err(format!("{name} is no option").into()),
        }
    }
    Ok((mode.ok_or("there is nothing to run")?, options))
}

/// Reads `30`, `30s`, `100ms` or `10min`.
pub fn time(text: &str) -> Outcome<Duration> {
    let units = [("ms", 1e-3), ("min", 60.0), ("s", 1.0)];
    let split = units.iter().find_map(|&(unit, seconds)| Some((text.strip_suffix(unit)?, seconds)));
    let (number, seconds) = split.unwrap_or((text, 1.0));
    Ok(Duration::try_from_secs_f64(number.parse::<f64>()? * seconds)?)
}
