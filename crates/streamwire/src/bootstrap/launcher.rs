//! Tells from the environment what has started this process, if `streamwire run` has not.
//!
//! Launchers nest, and a process inherits the variables of them all. So those that are usually started by others are
//! looked for first.

use std::fmt::Display;
use std::os::unix::fs::MetadataExt;
use std::str::FromStr;
use std::{env, fs};

use super::gate;
use super::star::Invitation;
use crate::comm::assemble::MAX_JOB_RANKS;
use crate::error::{Error, Result};

/// `PORT` or `HOST:PORT`, in place of rank 0's address as the launcher implies it.
pub(super) const RENDEZVOUS: &str = "STREAMWIRE_RENDEZVOUS";
/// Ports are chosen from here, below torchrun's default and those that Linux and Kubernetes hand out.
const FIRST_PORT: u64 = 20_000;
const PORTS: u64 = 9_000;
/// From here on, Slurm's step numbers stand for a batch script, the shell of salloc and the like.
const FIRST_PSEUDO_STEP: u64 = 0xffff_fff0;

/// A launcher that gives its ranks no way to meet: its name, a variable that marks them, and one that counts them.
type Foreign = (&'static str, &'static str, &'static str);

/// Its proxies may have been started through PMIx, whose variables its ranks then inherit.
const HYDRA: Foreign = ("Hydra, the mpiexec of MPICH and Intel MPI", "MPI_LOCALRANKID", "PMI_SIZE");
const FOREIGN: [Foreign; 6] = [
    ("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("PALS", "PALS_RANKID", "PMI_SIZE"),
    ("aprun", "ALPS_APP_PE", "PMI_SIZE"),
    ("an mpirun without PMIx", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MVAPICH's mpirun_rsh", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
];
/// These count only outside a step of srun, which sets the first itself with `--mpi=pmi2`.
const VAGUE: [Foreign; 3] = [
    ("a launcher that speaks PMI", "PMI_RANK", "PMI_SIZE"),
    ("a launcher that speaks PMI", "PMI_ID", "PMI_SIZE"),
    ("a launcher that sets RANK and WORLD_SIZE but no MASTER_ADDR", "RANK", "WORLD_SIZE"),
];

#[derive(Debug, PartialEq)]
pub(crate) enum Launcher {
    /// There is none, or it has started only this process.
    None,
    Pmix,
    /// torchrun or srun.
    Plain(Invitation),
}

impl Launcher {
    /// Fails under a launcher that is of no use.
    pub fn find() -> Result<Self> {
        Variables(|name: &str| env::var(name).ok()).launcher().map_err(|error| error.in_call("init"))
    }
}

struct Variables<F>(F);

impl<F: Fn(&str) -> Option<String>> Variables<F> {
    fn launcher(&self) -> Result<Launcher> {
        if self.has_all(&["RANK", "WORLD_SIZE", "MASTER_ADDR"]) {
            return self.torchrun();
        }
        if let Some(verdict) = self.foreign(&[HYDRA]) {
            return verdict;
        }
        let is_step = self.has_all(&["SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"])
            && self.number("SLURM_STEP_ID", 0..FIRST_PSEUDO_STEP).is_ok();
        if self.has_all(&["PMIX_NAMESPACE", "PMIX_RANK"]) {
            let is_sruns = is_step && self.require("PMIX_NAMESPACE")?.starts_with("slurm.");
            let is_alone = is_sruns && self.require("SLURM_STEP_NUM_TASKS")? == "1";
            return Ok(if is_alone { Launcher::None } else { Launcher::Pmix });
        }
        let unusable = self.foreign(&FOREIGN).or_else(|| is_step.then(|| self.srun()));
        unusable.or_else(|| self.foreign(&VAGUE)).unwrap_or(Ok(Launcher::None))
    }

    fn foreign(&self, launchers: &[Foreign]) -> Option<Result<Launcher>> {
        // Alone, a variable of so common a name may mean anything.
        let is_marked =
            |&&(_, mark, size): &&Foreign| self.has_all(&[mark]) && (mark != "RANK" || self.has_all(&[size]));
        let &(name, mark, size) = launchers.iter().find(is_marked)?;
        Some(match self.get(size).as_deref() {
            Some("1") => Ok(Launcher::None),
            _ => Err(Error::invalid(format_args!(
                "{mark} shows that this process was started by {name}, through which its ranks cannot meet. Call \
                 `join` with an allgather, such as MPI's, or start it with `streamwire run`, torchrun, srun or Open \
                 MPI's mpirun. To run it alone, unset {mark}"
            ))),
        })
    }

    fn torchrun(&self) -> Result<Launcher> {
        self.plain("RANK", "WORLD_SIZE", |size| {
            let port = self.number("MASTER_PORT", 0..1 << 16)?;
            let [run, restarts] = ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"]
                .map(|name| self.get(name).unwrap_or_default());
            let mut identity = format!("torchrun {run} {restarts} {port}");
            let is_local = self.get("LOCAL_WORLD_SIZE") == Some(size.to_string());
            // The store has `MASTER_PORT`, and the ports beside it are often those of other jobs' stores.
            let address = self.address(is_local, self.require("MASTER_ADDR")?, FIRST_PORT + port % PORTS)?;
            if address.is_none() {
                // Containers can share a `/tmp` and each have that port.
                identity += &format!(" {}", fs::metadata("/proc/self/ns/net").map_or(0, |found| found.ino()));
            }
            Ok((identity, address))
        })
    }

    fn srun(&self) -> Result<Launcher> {
        self.plain("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", |_| {
            let job = self.number("SLURM_JOB_ID", 0..1 << 32)?;
            let step = self.number("SLURM_STEP_ID", 0..FIRST_PSEUDO_STEP)?;
            let restarts = self.get("SLURM_RESTART_COUNT").unwrap_or_default();
            let list = self.require("SLURM_STEP_NODELIST")?;
            let (host, is_only) = first_host(&list).ok_or_else(|| {
                Error::invalid(format_args!("SLURM_STEP_NODELIST must be a list of hosts, not {list:?}"))
            })?;
            let reserved = self.get("SLURM_STEP_RESV_PORTS");
            let reserved = reserved.and_then(|ports| ports.split(['-', ',']).next()?.parse().ok());
            // Steps of one job, and jobs that follow each other, get different ports.
            let port = reserved.unwrap_or(FIRST_PORT + (101 * job + step) % PORTS);
            Ok((format!("srun {job} {step} {restarts}"), self.address(is_only, host, port)?))
        })
    }

    /// `meeting` gives the identity and address of a job of that size.
    fn plain(
        &self,
        rank: &str,
        size: &str,
        meeting: impl FnOnce(usize) -> Result<(String, Option<String>)>,
    ) -> Result<Launcher> {
        let size = self.number(size, 1..MAX_JOB_RANKS + 1)?;
        let rank = self.number(rank, 0..size)?;
        if size == 1 {
            return Ok(Launcher::None);
        }
        let (identity, address) = meeting(size)?;
        Ok(Launcher::Plain(Invitation { rank, size, identity, address }))
    }

    fn address(&self, is_local: bool, host: String, mut port: u64) -> Result<Option<String>> {
        match self.get(RENDEZVOUS) {
            Some(address) if address.contains(':') => {
                gate::split(&address).map_err(|error| error.in_call(RENDEZVOUS))?;
                return Ok(Some(address));
            }
            Some(_) => port = self.number(RENDEZVOUS, 1..1 << 16)?,
            None => {}
        }
        let host = if host.contains(':') && !host.starts_with('[') { format!("[{host}]") } else { host };
        Ok((!is_local).then(|| format!("{host}:{port}")))
    }

    fn get(&self, name: &str) -> Option<String> {
        self.0(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn has_all(&self, names: &[&str]) -> bool {
        names.iter().all(|name| self.get(name).is_some())
    }

    fn require(&self, name: &str) -> Result<String> {
        self.get(name).ok_or_else(|| {
            Error::invalid(format_args!(
                "{name} has no value, though other variables of its launcher are set"
            ))
        })
    }

    fn number<T>(&self, name: &str, range: std::ops::Range<T>) -> Result<T>
    where
        T: FromStr + PartialOrd + Display,
    {
        let value = self.require(name)?;
        value.parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
            let (start, end) = (&range.start, &range.end);
            Error::invalid(format_args!("{name} must be at least {start} and under {end}, not {value:?}"))
        })
    }
}

/// The first host of a list such as `r[1-2]n[01-04,07],login`, and whether it is the only one.
fn first_host(mut list: &str) -> Option<(String, bool)> {
    let (mut host, mut is_only) = (String::new(), true);
    loop {
        let (plain, rest) = list.split_at(list.find(['[', ']', ',']).unwrap_or(list.len()));
        host += plain;
        let Some(rest) = rest.strip_prefix('[') else {
            return (!host.is_empty() && !rest.starts_with(']'))
                .then_some((host, is_only && rest.is_empty()));
        };
        let numbers;
        (numbers, list) = rest.split_once(']')?;
        let first = numbers.split(['-', ',']).next().filter(|first| first.parse::<u64>().is_ok())?;
        host += first;
        is_only &= first == numbers;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: &str =
        "SLURM_JOB_ID=7 SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_STEP_NODELIST=n[08-09]";
    const TORCH: &str = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=elm MASTER_PORT=29500";

    /// Of two values for a name, the later counts.
    fn find(line: &str) -> Result<Launcher> {
        let pairs = || line.split(' ').rev().filter_map(|word| word.split_once('='));
        Variables(|name: &str| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into())).launcher()
    }

    fn invitation(line: &str) -> Invitation {
        match find(line).unwrap() {
            Launcher::Plain(invitation) => invitation,
            other => panic!("{line}: {other:?}"),
        }
    }

    #[test]
    fn each_launcher_implies_a_rank_and_an_address() {
        for (line, rank, address) in [
            (TORCH.into(), 1, Some("elm:22500")),
            (format!("{TORCH} MASTER_ADDR=fd00::1"), 1, Some("[fd00::1]:22500")),
            (format!("{TORCH} {RENDEZVOUS}=7000"), 1, Some("elm:7000")),
            (format!("{TORCH} LOCAL_WORLD_SIZE=2 {RENDEZVOUS}=7000"), 1, None),
            (format!("{TORCH} LOCAL_WORLD_SIZE=2 {RENDEZVOUS}=oak:7000"), 1, Some("oak:7000")),
            (format!("{STEP} {TORCH} PMIX_NAMESPACE=slurm.pmix.7.2 PMIX_RANK=3"), 1, Some("elm:22500")),
            (STEP.into(), 3, Some("n08:20709")),
            (format!("{STEP} PMI_RANK=3 PMI_SIZE=4 SLURM_STEP_RESV_PORTS=12000-12004"), 3, Some("n08:12000")),
            (format!("{STEP} SLURM_STEP_NODELIST=n08"), 3, None),
        ] {
            let found = invitation(&line);
            assert_eq!((found.rank, found.address.as_deref()), (rank, address), "{line}");
        }
        assert_ne!(invitation(TORCH), invitation(&format!("{TORCH} TORCHELASTIC_RESTART_COUNT=1")));
        assert_eq!(
            find(&format!("{STEP} PMIX_NAMESPACE=slurm.pmix.7.2 PMIX_RANK=3")).unwrap(),
            Launcher::Pmix
        );
    }

    #[test]
    fn a_script_or_a_lone_task_is_one_rank() {
        for line in [
            "",
            "RANK=3",
            "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4 WORLD_SIZE=4 MASTER_ADDR=elm",
            &format!("{STEP} SLURM_STEP_ID=4294967290"),
            &format!(
                "{STEP} SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 PMIX_NAMESPACE=slurm.pmix.7.2 PMIX_RANK=0"
            ),
            "MPI_LOCALRANKID=0 PMI_RANK=0 PMI_SIZE=1",
        ] {
            assert_eq!(find(line).unwrap(), Launcher::None, "{line}");
        }
    }

    #[test]
    fn useless_launchers_and_bad_values_are_named() {
        for (line, words) in [
            (&*format!("{STEP} PMIX_NAMESPACE=x PMIX_RANK=0 MPI_LOCALRANKID=0 PMI_SIZE=8"), "Hydra"),
            (&format!("{STEP} FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2"), "Flux"),
            ("PALS_RANKID=0", "Call `join` with an allgather"),
            ("PMI_RANK=0 PMI_SIZE=2", "speaks PMI"),
            ("RANK=0 WORLD_SIZE=2", "no MASTER_ADDR"),
            (&format!("{TORCH} RANK=2"), "RANK must be at least 0 and under 2"),
            (&format!("{TORCH} MASTER_PORT="), "MASTER_PORT has no value"),
            (&format!("{TORCH} {RENDEZVOUS}=elm"), RENDEZVOUS),
            (&format!("{TORCH} {RENDEZVOUS}=elm:"), RENDEZVOUS),
            (&format!("{STEP} SLURM_STEP_NODELIST=n[1"), "SLURM_STEP_NODELIST"),
        ] {
            let error = find(line).unwrap_err().to_string();
            assert!(error.contains(words), "{line}: {error}");
        }
    }

    #[test]
    fn node_lists_give_their_first_host() {
        for (list, host, is_only) in [
            ("gpu-a", "gpu-a", true),
            ("n[007]", "n007", true),
            ("elm,oak[1-2]", "elm", false),
            ("n[3,5-9]-ib", "n3-ib", false),
            ("r[1-2]n[01-04,07],login", "r1n01", false),
        ] {
            assert_eq!(first_host(list), Some((host.into(), is_only)));
        }
        assert!(["", ",a", "n[", "n[]", "n]", "n[a-b]"].iter().all(|list| first_host(list).is_none()));
    }
}
