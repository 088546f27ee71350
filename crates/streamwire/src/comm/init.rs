//! Joining a job.

use std::io;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;

use super::Comm;
use super::assemble::{Seat, assemble, in_this_process};
use crate::bootstrap::launcher::Launcher;
use crate::bootstrap::{pmix, star};
use crate::config::Config;
use crate::error::{Attempt, Error, ErrorKind, Result};
use crate::launch::{MAX_RANKS, Member};
use crate::link::single_copy;

/// Joins the job that this process is a rank of, with the settings of the environment. The launcher may be
/// `streamwire run`, torchrun, srun, or one with PMIx. Under another that is known, this fails, and
/// [`join`](crate::join) serves. Without a launcher, the process is rank 0 of 1.
///
/// It returns once every rank has called it.
pub fn init() -> Result<Comm> {
    init_with(&Config::from_env()?)
}

/// Like [`init`], with these settings.
pub fn init_with(config: &Config) -> Result<Comm> {
    if let Some(member) = Member::from_env().map_err(launcher_error)? {
        return under_keeper(config, member);
    }
    match Launcher::find()? {
        Launcher::None => Ok(in_this_process(1, config)?.remove(0)),
        Launcher::Pmix => pmix::join(config),
        Launcher::Plain(invitation) => {
            let (seat, gather) = star::enter(invitation, config.init_timeout)?;
            assemble(Ok(config.clone()), seat, gather)
        }
    }
}

fn under_keeper(config: &Config, mut member: Member) -> Result<Comm> {
    let secret = member.secret(config.init_timeout).map_err(launcher_error)?;
    let seat =
        Seat { secret, folder: Some(member.directory().into()), ..Seat::new(member.rank(), member.size()) };
    let gather = |mine: &str| {
        let all = member.allgather(mine, config.init_timeout).map_err(launcher_error)?;
        member.launcher_pid().inspect(|&launcher| single_copy::admit_descendants_of(launcher));
        Ok(all)
    };
    let comm = assemble(Ok(config.clone()), seat, gather)?;
    let endpoint = Arc::clone(comm.endpoint());
    let stop = move |why: &str| {
        endpoint.abort(&Error::new(ErrorKind::Closed, format_args!("the job is being stopped: {why}")))
    };
    *comm.membership.watch.lock() = Some(member.watch(stop).map_err(launcher_error)?);
    Ok(comm)
}

/// Runs `body` as each of `ranks` threads of this process, and returns the results in rank order, or else the error
/// that came first.
///
/// Threads that share a GPU also share its hardware queues, so set `CUDA_DEVICE_MAX_CONNECTIONS` to at least four
/// for each. With fewer, stream-ordered calls wait for their peers on the host.
pub fn threads<T: Send, E: From<Error> + Send>(
    ranks: usize,
    config: &Config,
    body: impl Fn(&Comm) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    if !(1..=MAX_RANKS).contains(&ranks) {
        return Err(Error::invalid(format_args!("a job has 1 to {MAX_RANKS} ranks, not {ranks}")).into());
    }
    let first_error = parking_lot::Mutex::new(None);
    let run = |comm: Comm| {
        let keep = |error: E| _ = first_error.lock().get_or_insert(error);
        // The error is kept before its peers can fail for it.
        let value = body(&comm).map_err(keep).ok();
        comm.close().map_err(|error| keep(error.into())).ok().and(value)
    };
    let comms = in_this_process(ranks, config)?;
    let values = thread::scope(|scope| {
        let spawn = |comm: Comm| {
            thread::Builder::new().name(format!("rank {}", comm.rank())).spawn_scoped(scope, || run(comm))
        };
        let threads =
            comms.into_iter().map(spawn).collect::<io::Result<Vec<_>>>().to("start a rank's thread")?;
        let ends: Vec<_> = threads.into_iter().map(|thread| thread.join()).collect();
        Ok::<_, Error>(
            ends.into_iter().filter_map(|end| end.unwrap_or_else(|panic| resume_unwind(panic))).collect(),
        )
    })?;
    first_error.into_inner().map_or(Ok(values), Err)
}

fn launcher_error(error: io::Error) -> Error {
    let kind = match error.kind() {
        io::ErrorKind::TimedOut => ErrorKind::Timeout,
        io::ErrorKind::ConnectionAborted => ErrorKind::PeerLost,
        io::ErrorKind::InvalidInput => ErrorKind::Invalid,
        _ => ErrorKind::System,
    };
    Error::new(kind, format_args!("init: {error}"))
}
