//! What every benchmark says about the conditions of its run.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::Serialize;
use streamwire::Comm;

use crate::Result;

#[derive(Serialize)]
pub struct Report<R> {
    #[serde(flatten)]
    pub setup: Setup,
    #[serde(flatten)]
    pub results: R,
}

#[derive(Serialize)]
pub struct Setup {
    benchmark: &'static str,
    version: &'static str,
    ranks: usize,
    threads: bool,
    memory: &'static str,
    gpu: Option<&'static str>,
    mps: bool,
    link: Option<&'static str>,
    engine: Option<&'static str>,
    settings: BTreeMap<&'static str, String>,
}

impl Setup {
    /// As rank 0 sees it.
    pub fn of(benchmark: &'static str, comm: &Comm, threads: bool) -> Result<Self> {
        let gpu = match comm.device() {
            Some(context) => streamwire::gpus()?.get(context.ordinal()),
            None => None,
        };
        let paths = comm.path(1 % comm.size())?;
        Ok(Self {
            benchmark,
            version: env!("CARGO_PKG_VERSION"),
            ranks: comm.size(),
            threads,
            memory: if gpu.is_some() { "cuda" } else { "host" },
            gpu: gpu.map(|gpu| gpu.name.as_str()),
            mps: gpu.is_some_and(|gpu| gpu.mps),
            link: (comm.size() > 1).then(|| paths.link()),
            engine: paths.engine(),
            settings: comm.config().settings().collect(),
        })
    }
}

impl<R: Display> Display for Report<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Setup { benchmark, ranks, threads, memory, gpu, mps, link, engine, .. } = self.setup;
        let noun = match (ranks, threads) {
            (1, _) => "rank",
            (_, true) => "threads",
            (_, false) => "processes",
        };
        write!(f, "{benchmark}: {ranks} {noun}, {memory} memory")?;
        gpu.map_or(Ok(()), |gpu| write!(f, " on {gpu}{}", if mps { " under MPS" } else { "" }))?;
        link.map_or(Ok(()), |link| write!(f, "; link: {link}"))?;
        engine.map_or(Ok(()), |engine| write!(f, "; engine: {engine}"))?;
        write!(f, "\n{}", self.results)
    }
}
