//! Jobs that Open MPI's mpirun or `srun --mpi=pmix` has started.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};
use std::{env, fs, process, ptr, thread};

use parking_lot::Mutex;
use streamwire_sys::libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use streamwire_sys::pmix::{self as sys, Pmix, pmix_info_t, pmix_proc_t, pmix_status_t, pmix_value_t};

use super::listing;
use crate::comm::Comm;
use crate::comm::assemble::{Seat, assemble};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::interrupt;
use crate::link::single_copy;

const LIBRARY: &str = "libpmix";
const LIBRARY_VARIABLE: &str = "STREAMWIRE_PMIX_LIBRARY";
/// `PMIX_RANK_WILDCARD`, which bindgen cannot evaluate. It names the whole job.
const EVERY_RANK: u32 = u32::MAX - 1;
const SUCCESS: pmix_status_t = sys::PMIX_SUCCESS as pmix_status_t;
/// `PMIX_ERR_PARTIAL_SUCCESS`, with which a fence ends if a rank has disconnected. The bindings lack it, as PMIx 3 does.
const PARTIAL_SUCCESS: pmix_status_t = -52;
/// A server drops a rank that disconnects from any fence that another has begun. Ranks that have no other way to tell
/// when all have disconnected give each other this long.
const SETTLING: Duration = Duration::from_secs(1);

/// With the process that it belongs to.
static CLIENT: OnceLock<(u32, Result<Mutex<Client>>)> = OnceLock::new();

/// Joins the job. Only its ranks can read what PMIx carries, so it needs no secret.
///
/// PMIx stays connected until the process exits, because Open MPI 4 cannot start after it has been finalised. Open MPI
/// 5 cannot start while it is connected, so where that may yet start, PMIx is connected only during this call.
pub(crate) fn join(config: &Config) -> Result<Comm> {
    let (process, client) = CLIENT.get_or_init(|| (process::id(), Client::load().map(Mutex::new)));
    if *process != process::id() {
        return Err(Error::invalid("init: this process is a fork of a rank, and not a rank itself"));
    }
    let mut client = client.as_ref().map_err(Error::clone)?.lock();
    // SAFETY: it may be called at any time.
    let is_idle = unsafe { client.pmix.PMIx_Initialized() } == 0;
    let mpi_is_over = is_idle && mpi_is_finalised();
    if mpi_is_over {
        thread::sleep(SETTLING);
    }
    let leaves = is_idle && !mpi_is_over && expects_open_mpi_5(matches!(client.rounds, Ok(0)));
    let mut any_leaves = false;
    let joined = client.connect().and_then(|()| {
        let seat = Seat::new(client.own.rank as usize, client.size as usize);
        let mut gather = |mine: &str| client.gather(mine, config.init_timeout);
        any_leaves = gather(&leaves.to_string())?.iter().any(|said| said == "true");
        assemble(Ok(config.clone()), seat, gather)
    });
    if leaves {
        client.disconnect();
    }
    // No rank may begin another fence until all have disconnected.
    match &joined {
        // A peer that is lost here is reported by the program's first call with it.
        Ok(comm) if any_leaves => _ = comm.with_timeout(Some(config.init_timeout)).barrier(),
        Err(_) if any_leaves => thread::sleep(SETTLING),
        _ => {}
    }
    joined
}

/// Whether it is loaded in this process or has launched it. Earlier releases have ORTE where it has PRRTE.
///
/// Each disconnection is a risk, so the launcher alone is reason enough only in the first call: if PRRTE's server sees
/// the socket close before its main thread has noted the goodbye, it counts one rank too few in all later fences.
fn expects_open_mpi_5(is_first_call: bool) -> bool {
    let has = |library| mapped_by(process::id(), library).is_some();
    !has("libopen-rte") && (has("libopen-pal") || is_first_call && env::var_os("PRTE_LAUNCHED").is_some())
}

fn mpi_is_finalised() -> bool {
    let mut flag = 0;
    // SAFETY: the library is loaded already. The standard gives the function this type, and allows it at any time.
    let _ = mapped_by(process::id(), "libmpi").map(|path| unsafe {
        let mpi = Library::open(Some(path), RTLD_LAZY | libc::RTLD_NOLOAD)?;
        mpi.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"MPI_Finalized").map(|ask| ask(&mut flag))
    });
    flag != 0
}

struct Client {
    pmix: Pmix,
    path: PathBuf,
    /// It holds one of the references that `PMIx_Init` counts.
    connected: bool,
    own: pmix_proc_t,
    size: u32,
    /// How many allgathers there have been, or why there can be no more. Each has a key of its own.
    rounds: Result<u64>,
}

enum Value {
    Number(u32),
    Text(String),
}

impl Client {
    fn load() -> Result<Self> {
        let (pmix, path) = open_library()?;
        // SAFETY: the hook is a plain function, which glibc runs before it unloads this library.
        unsafe { libc::atexit(finalise) };
        Ok(Self { pmix, path, connected: false, own: pmix_proc_t::default(), size: 0, rounds: Ok(0) })
    }

    fn connect(&mut self) -> Result<()> {
        self.rounds.clone()?;
        if !self.connected {
            // SAFETY: it writes one `pmix_proc_t`, and is given no options.
            let status = unsafe { self.pmix.PMIx_Init(&mut self.own, ptr::null_mut(), 0) };
            if let Err(error) = self.check(status, "reach the launcher") {
                let advice = format!("if {} is not its library, set {LIBRARY_VARIABLE}", self.path.display());
                // A second attempt would succeed, as a job of one rank.
                self.rounds = Err(Error::new(error.kind(), format_args!("{error}; {advice}")));
                self.rounds.clone()?;
            }
            self.connected = true;
        }
        let Some(Value::Number(size)) = self.get(EVERY_RANK, sys::PMIX_JOB_SIZE, &[]) else {
            return Err(Error::new(ErrorKind::System, "init: PMIx does not know the size of the job"));
        };
        self.size = size;
        Ok(())
    }

    fn disconnect(&mut self) {
        if std::mem::take(&mut self.connected) {
            // SAFETY: it balances a `PMIx_Init`.
            unsafe { self.pmix.PMIx_Finalize(ptr::null(), 0) };
        }
    }

    fn check(&self, status: pmix_status_t, attempt: &str) -> Result<()> {
        if [SUCCESS, sys::PMIX_OPERATION_SUCCEEDED].contains(&status) {
            return Ok(());
        }
        // SAFETY: every status has a static string.
        let cause = unsafe { CStr::from_ptr(self.pmix.PMIx_Error_string(status)) }.to_string_lossy();
        Err(Error::new(ErrorKind::System, format_args!("init: cannot {attempt} through PMIx: {cause}")))
    }

    fn gather(&mut self, mine: &str, timeout: Duration) -> Result<Vec<String>> {
        let round = self.rounds.clone()?;
        let all = self.exchange(round, mine, timeout);
        // A fence cannot be withdrawn, so the next would be taken for the one that failed.
        self.rounds = all.as_ref().map(|_| round + 1).map_err(|error| {
            Error::new(ErrorKind::Aborted, format_args!("init: an earlier call has failed ({error})"))
        });
        all
    }

    fn exchange(&self, round: u64, mine: &str, timeout: Duration) -> Result<Vec<String>> {
        let text = |text: &str| CString::new(text).map_err(Error::invalid);
        let key = text(&format!("streamwire.{round}"))?;
        self.publish(&key, &text(mine)?)?;
        let Some(status) = self.fence(timeout) else {
            let missing = self.absentees(&key);
            return Err(Error::new(
                ErrorKind::Timeout,
                format_args!("init: {missing} did not join within {} s", timeout.as_secs_f64()),
            ));
        };
        if status == PARTIAL_SUCCESS {
            let cause = "init: a rank has died or given up, and PMIx does not say which";
            return Err(Error::new(ErrorKind::PeerLost, cause));
        }
        self.check(status, "wait for the other ranks")?;
        let read = |rank| match self.get(rank, &key, &[]) {
            Some(Value::Text(line)) => Ok(line),
            _ => Err(Error::invalid(format_args!(
                "init: rank {rank} has not called it: all ranks must make their calls of init and MPI_Init in one order"
            ))),
        };
        (0..self.size).map(read).collect()
    }

    fn publish(&self, key: &CStr, text: &CStr) -> Result<()> {
        let mut value = pmix_value_t { type_: sys::PMIX_STRING as _, ..Default::default() };
        value.data.string = text.as_ptr().cast_mut();
        // SAFETY: PMIx is connected, and only copies the key and the value.
        let status = unsafe { self.pmix.PMIx_Put(sys::PMIX_GLOBAL as _, key.as_ptr(), &mut value) };
        self.check(status, "describe this rank")?;
        // SAFETY: PMIx is connected.
        self.check(unsafe { self.pmix.PMIx_Commit() }, "describe this rank")
    }

    /// Waits for every rank, and fetches what they have published. `None` means that time ran out. The time is kept
    /// here, because not every server honours `PMIX_TIMEOUT`.
    fn fence(&self, timeout: Duration) -> Option<pmix_status_t> {
        /// What has to last until PMIx calls back.
        struct Fence(pmix_proc_t, pmix_info_t, mpsc::Sender<pmix_status_t>);

        unsafe extern "C" fn over(status: pmix_status_t, fence: *mut c_void) {
            // SAFETY: it is the box below, and this is called once.
            let _ = unsafe { Box::from_raw(fence.cast::<Fence>()) }.2.send(status);
        }

        let (deadline, (sender, outcome)) = (Instant::now().checked_add(timeout), mpsc::channel());
        let job = pmix_proc_t { rank: EVERY_RANK, ..self.own };
        let fence = Box::into_raw(Box::new(Fence(job, switch(sys::PMIX_COLLECT_DATA), sender)));
        // SAFETY: the box lasts until it is freed by `over`, or here if PMIx says that it will not call that.
        unsafe {
            let (job, collect) = (&raw const (*fence).0, &raw const (*fence).1);
            let status = self.pmix.PMIx_Fence_nb(job, 1, collect, 1, Some(over), fence.cast());
            if status != SUCCESS {
                over(status, fence.cast());
            }
        }
        loop {
            match outcome.recv_timeout(interrupt::INTERVAL) {
                Ok(status) => return Some(status),
                Err(_) if interrupt::is_late(deadline) => return None,
                Err(_) => interrupt::look(Instant::now()),
            }
        }
    }

    /// The ranks that have not published `key`. Before a fence is over, the server knows that only of its own host.
    fn absentees(&self, key: &CStr) -> String {
        let Some(Value::Text(neighbours)) = self.get(EVERY_RANK, sys::PMIX_LOCAL_PEERS, &[]) else {
            return "some ranks".into();
        };
        let is_absent = |&rank: &u32| self.get(rank, key, &[switch(sys::PMIX_IMMEDIATE)]).is_none();
        let mut absent: Vec<_> = neighbours.split(',').flat_map(str::parse).filter(is_absent).collect();
        absent.sort_unstable();
        match absent[..] {
            [] if neighbours.split(',').count() < self.size as usize => "ranks on other hosts".into(),
            [] => "some ranks".into(),
            _ => listing("rank", absent.into_iter().map(|rank| rank as usize)),
        }
    }

    fn get(&self, rank: u32, key: &CStr, options: &[pmix_info_t]) -> Option<Value> {
        let (owner, mut found) = (pmix_proc_t { rank, ..self.own }, ptr::null_mut());
        let first = options.first().map_or(ptr::null(), |_| options.as_ptr());
        // SAFETY: PMIx is connected, and the pointers are valid for the call.
        let status = unsafe { self.pmix.PMIx_Get(&owner, key.as_ptr(), first, options.len(), &mut found) };
        if status != SUCCESS || found.is_null() {
            return None;
        }
        // SAFETY: the type says which field of the union is set. The value and its string are the caller's, and
        // come from malloc.
        unsafe {
            let pmix_value_t { type_, data } = found.read();
            libc::free(found.cast());
            match type_.into() {
                sys::PMIX_UINT32 => Some(Value::Number(data.uint32)),
                sys::PMIX_STRING if !data.string.is_null() => {
                    let text = CStr::from_ptr(data.string).to_string_lossy().into_owned();
                    libc::free(data.string.cast());
                    Some(Value::Text(text))
                }
                _ => None,
            }
        }
    }
}

/// An option that is on.
fn switch(key: &CStr) -> pmix_info_t {
    let mut option = pmix_info_t::default();
    option.key.iter_mut().zip(key.to_bytes()).for_each(|(to, &from)| *to = from as c_char);
    (option.value.type_, option.value.data.flag) = (sys::PMIX_BOOL as _, true);
    option
}

/// mpirun takes a rank that exits without this for one that has failed.
extern "C" fn finalise() {
    if let Some((process, Ok(client))) = CLIENT.get()
        && *process == process::id()
        && let Some(mut client) = client.try_lock()
    {
        client.disconnect();
    }
}

/// A server admits a rank once, so a library that an MPI has loaded must be shared, whatever the variable says.
fn open_library() -> Result<(Pmix, PathBuf)> {
    let named = || env::var_os(LIBRARY_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
    let paths = match mapped_by(process::id(), LIBRARY).or_else(named) {
        Some(path) => vec![path],
        None => launchers_copies().chain(["libpmix.so.2".into()]).collect(),
    };
    let mut causes = Vec::new();
    for path in paths {
        // SAFETY: the bindings fit every release of libpmix that has the functions. It is never unloaded, and its
        // plug-ins may need its symbols.
        let opened = unsafe {
            Library::open(Some(&path), RTLD_LAZY | RTLD_GLOBAL | libc::RTLD_NODELETE)
                .and_then(|library| Pmix::from_library(library))
        };
        match opened {
            Ok(pmix) => return Ok((pmix, path)),
            Err(cause) => causes.push(cause.to_string()),
        }
    }
    Err(Error::new(
        ErrorKind::System,
        format_args!(
            "init: the launcher speaks PMIx, but libpmix cannot be loaded ({}): set {LIBRARY_VARIABLE} to the path \
             of the launcher's copy, or install PMIx 3 or later",
            causes.join("; ")
        ),
    ))
}

/// The library that the launcher runs on, and those in the folders that Open MPI tells its ranks of.
fn launchers_copies() -> impl Iterator<Item = PathBuf> {
    let prefixes = ["PMIX_PREFIX", "OPAL_PREFIX"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let folders = prefixes.flat_map(|prefix| [prefix.join("lib"), prefix.join("lib64")]);
    let folders = folders.chain(env::var_os("OMPI_LIBDIR_LOC").map(PathBuf::from));
    let files = folders
        .flat_map(|folder| [folder.join("openmpi"), folder])
        .flat_map(|folder| fs::read_dir(folder).into_iter().flatten().flatten())
        .map(|entry| entry.path());
    let in_use = single_copy::launcher().and_then(|launcher| mapped_by(launcher, LIBRARY));
    in_use.into_iter().chain(files.filter(|path| is_copy_of(path, LIBRARY)))
}

fn mapped_by(process: u32, library: &str) -> Option<PathBuf> {
    let maps = fs::read(format!("/proc/{process}/maps")).ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let mut paths = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    paths.find(|path| is_copy_of(path, library) && path.exists()).map(Into::into)
}

/// A wheel's copy may have a hash in its name.
fn is_copy_of(path: &Path, library: &str) -> bool {
    let rest = path.file_name().and_then(|name| name.to_str()?.strip_prefix(library));
    rest.is_some_and(|rest| rest.starts_with(['.', '-']) && rest.contains(".so"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_library_is_told_from_its_neighbours() {
        for path in ["/usr/lib/libpmix.so.2.6.2", "/my env/openmpi.libs/libpmix-1a2b3c4d.so.2"] {
            assert!(is_copy_of(path.as_ref(), LIBRARY), "{path}");
        }
        for path in ["/lib/libpmix.la", "/lib/libpmi.so", "/lib/libpmix_test.so", "/libpmix.so/mca_pmix.so"] {
            assert!(!is_copy_of(path.as_ref(), LIBRARY), "{path}");
        }
    }
}
