//! `streamwire status`.

use clap::Args;
use streamwire::status::{self, LiveJob};

use crate::{Result, output};

#[derive(Args)]
pub struct Status {
    /// A job's id, or the process id of one of its ranks or of its launcher [default: all your jobs on this host]
    job: Option<String>,
    /// Print a line of JSON for each job
    #[arg(long)]
    json: bool,
    /// Show each rank's transfers so far, by peer and path
    #[arg(long)]
    counters: bool,
}

impl Status {
    fn names(&self, job: &LiveJob) -> bool {
        self.job.as_deref().is_none_or(|name| {
            job.id().eq_ignore_ascii_case(name)
                || name.parse().is_ok_and(|process| job.descends_from(process))
        })
    }

    pub fn execute(self) -> Result<u8> {
        let (named, others): (Vec<_>, Vec<_>) = status::jobs()?.into_iter().partition(|job| self.names(job));
        if let (Some(name), [], [_, ..]) = (&self.job, &named[..], &others[..]) {
            let ids: Vec<_> = others.iter().map(LiveJob::id).collect();
            return Err(format!(
                "{name:?} names none of your jobs on this host, which are {}",
                ids.join(", ")
            )
            .into());
        }
        if named.is_empty() {
            return Err("you have no job on this host whose ranks are past init".into());
        }
        let mut code = 0;
        for job in named {
            match job.report() {
                Ok(report) if self.json => output::write(&(report.to_json() + "\n"))?,
                Ok(report) if self.counters => output::write(&format!("{report:#}"))?,
                Ok(report) => output::write(&report.to_string())?,
                Err(error) => code = crate::complain(error, 1),
            }
        }
        Ok(code)
    }
}
