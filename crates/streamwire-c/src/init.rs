//! The three ways to join a job.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;

use streamwire::Config;

use crate::argument::{UserData, cleared, natural, required};
use crate::comm::sw_comm_t;
use crate::error::{Error, SW_OK, entry, sw_result_t};
use crate::text;

/// The work of one rank of sw_threads. The handle is lent: do not close it.
pub type sw_rank_fn = Option<unsafe extern "C" fn(comm: *mut sw_comm_t, data: *mut c_void) -> sw_result_t>;

/// Fills `all` with the `nbytes` at `mine` of every rank, in rank order. Returns 0 if it has.
pub type sw_allgather_fn = Option<
    unsafe extern "C" fn(mine: *const c_void, all: *mut c_void, nbytes: usize, data: *mut c_void) -> c_int,
>;

/// # Safety
/// The C contract.
pub(crate) unsafe fn configure(settings: *const c_char) -> streamwire::Result<Config> {
    // SAFETY: the caller vouches for the string.
    let (settings, mut config) = (unsafe { text::read(settings) }.unwrap_or_default(), Config::from_env()?);
    for setting in settings.split(',').filter(|setting| !setting.trim().is_empty()) {
        let (name, value) = setting.split_once('=').unwrap_or((setting, ""));
        config.set(name.trim(), value)?;
    }
    Ok(config)
}

/// Joins the job that `streamwire run`, Open MPI's mpirun, srun or torchrun started, and returns once every rank has.
/// Without a launcher, the process is rank 0 of 1. `settings` is NULL, or a list such as "device=none,timeout=30" that
/// overrides the environment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_init(
    settings: *const c_char,
    comm: Option<&mut MaybeUninit<*mut sw_comm_t>>,
) -> sw_result_t {
    entry("init", || {
        let out = cleared(comm, "comm")?;
        // SAFETY: the C contract.
        *out = sw_comm_t::give(streamwire::init_with(&unsafe { configure(settings) }?)?);
        Ok(())
    })
}

/// Makes a communicator of `size` ranks that can already talk, on one host or several. Every rank calls it, and it
/// calls `allgather` a few times on the calling thread. That carries the job's key, so strangers must not be able to
/// read it. A failure on one rank fails the call on all, unless it is `allgather` that fails. For MPI, see
/// streamwire_mpi.h.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_join(
    settings: *const c_char,
    rank: c_int,
    size: c_int,
    allgather: sw_allgather_fn,
    data: *mut c_void,
    comm: Option<&mut MaybeUninit<*mut sw_comm_t>>,
) -> sw_result_t {
    entry("join", || {
        let (out, rank) = (cleared(comm, "comm"), natural(rank, "rank"));
        let (size, allgather) = (natural(size, "size")?, required(allgather, "allgather")?);
        let gather = |mine: &[u8], all: &mut [u8]| {
            // SAFETY: the C contract. `all` has room for `mine` of every rank.
            match unsafe { allgather(mine.as_ptr().cast(), all.as_mut_ptr().cast(), mine.len(), data) } {
                0 => Ok(()),
                code => Err(io::Error::other(format!("the allgather function returned {code}"))),
            }
        };
        // A rank with a wrong argument still takes part, so that the others do not wait for it.
        let claimed = *rank.as_ref().unwrap_or(&size);
        // SAFETY: the C contract.
        let joined = streamwire::join_with(unsafe { configure(settings) }, claimed, size, gather);
        let (out, _) = (out?, rank?);
        *out = sw_comm_t::give(joined?);
        Ok(())
    })
}

/// Runs `body` as each of `ranks` threads of this process, and closes their communicators. Returns the first result
/// that is not SW_OK, with that thread's message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sw_threads(
    settings: *const c_char,
    ranks: c_int,
    body: sw_rank_fn,
    data: *mut c_void,
) -> sw_result_t {
    entry("threads", || {
        let (ranks, body, data) = (natural(ranks, "ranks")?, required(body, "body")?, UserData(data));
        // SAFETY: the C contract.
        let config = unsafe { configure(settings) }?;
        let results = streamwire::threads(ranks, &config, |comm| {
            let mut handle = sw_comm_t::lend(comm.clone());
            // SAFETY: the C contract. The handle outlives the call.
            match unsafe { body(&mut handle, data.get()) } {
                SW_OK => Ok(()),
                code => Err(Error::take_last(code).unwrap_or_else(|| {
                    Error::new(code, format_args!("rank {} returned {code}", comm.rank()))
                })),
            }
        });
        results.map(drop)
    })
}
