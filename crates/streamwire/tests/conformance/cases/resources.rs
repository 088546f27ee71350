//! What a job takes of the machine, and what it lets others see.

use std::os::unix::fs::PermissionsExt;
use std::{fs, thread};

use streamwire::launch::Member;

use crate::harness::setup::Setup;
use crate::kit::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(eight_ranks_make_progress).cpu().ranks(8),
        case!(eight_ranks_leave_dev_shm_alone).cpu().ranks(8),
        case!(other_users_are_shut_out).cpu().needs(|setup| !setup.threads()),
        case!(an_idle_rank_sleeps).cpu(),
        case!(small_host_messages_allocate_nothing).cpu().needs(Setup::is_local),
        case!(small_stream_messages_allocate_nothing).needs(Setup::is_local),
    ]
}

/// Ranks that spin for their turn on a core would take a time slice for each hop.
fn eight_ranks_make_progress(rank: &Rank) -> Outcome {
    const LAPS: usize = 500;
    let (own, size, mut hops) = (rank.rank(), rank.size(), [0]);
    let start = std::time::Instant::now();
    for lap in 0..LAPS {
        if !rank.leads() {
            rank.recv(&mut hops, own - 1, 0)?;
        }
        assert_eq!(hops, [lap * size + own]);
        rank.send(&[hops[0] + 1], (own + 1) % size, 0)?;
        if rank.leads() {
            rank.recv(&mut hops, size - 1, 0)?;
        }
    }
    assert!(start.elapsed() < Duration::from_secs(15), "{LAPS} laps took {:?}", start.elapsed());
    Ok(())
}

/// Each open file of this process: its descriptor's path, and what that points to.
fn open_files() -> Outcome<Vec<(std::path::PathBuf, String)>> {
    let paths = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.path());
    Ok(paths
        .filter_map(|path| Some((path.clone(), fs::read_link(path).ok()?.display().to_string())))
        .collect())
}

fn talk_to_everyone(rank: &Rank) -> Outcome {
    let (data, into) = (rank.filled(Kind::AllocHost, LONG, 1)?, rank.blank(Kind::Vec, LONG)?);
    for distance in 1..rank.size() {
        let (to, from) =
            ((rank.rank() + distance) % rank.size(), (rank.rank() + rank.size() - distance) % rank.size());
        rank.exchange([(&data, to, 0)], [(&into, from, 0)])?;
    }
    assert_holds(&into, 1)
}

fn eight_ranks_leave_dev_shm_alone(rank: &Rank) -> Outcome {
    talk_to_everyone(rank)?;
    let maps = fs::read_to_string("/proc/self/maps")?;
    assert!(maps.contains("memfd:streamwire"), "the job's memory is not where it is expected");
    let files = open_files()?;
    let all = maps.lines().chain(files.iter().map(|(_, target)| target.as_str()));
    assert_eq!(all.filter(|name| name.contains("/dev/shm/")).collect::<Vec<_>>(), [""; 0]);
    Ok(())
}

fn other_users_are_shut_out(rank: &Rank) -> Outcome {
    talk_to_everyone(rank)?;
    let folder = Member::from_env()?.ok_or("the launcher has started this process")?.directory().to_owned();
    let files = open_files()?;
    let memory: Vec<_> = files.iter().filter(|(_, target)| target.contains("memfd:streamwire")).collect();
    assert!(!memory.is_empty());
    for path in memory.into_iter().map(|(path, _)| path).chain([&folder]) {
        assert_eq!(
            fs::metadata(path)?.permissions().mode() & 0o077,
            0,
            "{} is open to others",
            path.display()
        );
    }
    // A socket outside the folder, such as an abstract one, does not have its protection.
    for (path, _) in files.iter().filter(|(_, target)| target.starts_with("socket:")) {
        let number = path
            .file_name()
            .and_then(|name| name.to_str()?.parse().ok())
            .ok_or("a descriptor is a number")?;
        // SAFETY: the descriptor is only asked for its address, and the job's sockets stay open during the case.
        let address = rustix::net::getsockname(unsafe { std::os::fd::BorrowedFd::borrow_raw(number) })?;
        if let Ok(address) = std::net::SocketAddr::try_from(address.clone()) {
            assert!(address.ip().is_loopback() && !rank.setup.is_local(), "a socket is at {address}");
            continue;
        }
        let address = rustix::net::SocketAddrUnix::try_from(address)?;
        let name = address.path_bytes().or(address.abstract_name()).unwrap_or_default();
        let inside =
            address.abstract_name().is_none() && name.starts_with(folder.as_os_str().as_encoded_bytes());
        if address.abstract_name().is_some_and(|name| name.starts_with(b"streamwire/")) {
            assert_reports_only_to_its_user(name)?;
            continue;
        }
        assert!(name.is_empty() || inside, "a socket is at {address:?}");
    }
    Ok(())
}

/// The status socket has no folder, and checks its callers itself. Only root can play another user.
fn assert_reports_only_to_its_user(name: &[u8]) -> Outcome {
    use std::io::Read;
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixStream};

    let ask = || {
        let mut text = String::new();
        UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?
            .read_to_string(&mut text)
            .map(|_| text)
    };
    assert!(ask()?.starts_with("{\"job\":"));
    // It changes the user of this one thread, and makes the process undumpable.
    let as_nobody = || rustix::thread::set_thread_uid(rustix::thread::Uid::from_raw(65534)).is_ok().then(ask);
    let told = std::thread::scope(|scope| scope.spawn(as_nobody).join().unwrap());
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::Dumpable)?;
    assert_eq!(told.transpose()?.unwrap_or_default(), "");
    Ok(())
}

/// The CPU time of this process, and how often one of its threads has gone to sleep.
fn usage() -> (Duration, i64) {
    // SAFETY: the structure is plain numbers, and the pointer is to a local.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_SELF, &mut usage), 0);
        usage
    };
    let time = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    (time(usage.ru_utime) + time(usage.ru_stime), usage.ru_nvcsw)
}

/// Rank 0 has nothing to do, and rank 1 waits for its messages in every way at once.
fn an_idle_rank_sleeps(rank: &Rank) -> Outcome {
    const SPAN: Duration = Duration::from_secs(1);
    talk_to_everyone(rank)?;
    let buffers = [rank.blank(Kind::Vec, 1)?, rank.blank(Kind::Vec, 1)?];
    let waits: [&(dyn Fn() -> streamwire::Result<()> + Sync); 4] = [
        &|| rank.on(&rank.cpu).recv(&buffers[0], 0, 0).map(drop),
        &|| rank.recv(&mut [0u8], 0, 1).map(drop),
        &|| rank.probe(0, 2).and_then(|_| rank.recv(&mut [0u8], 0, 2)).map(drop),
        &|| streamwire::wait_any(&mut [rank.irecv(&buffers[1], 0, 3)?]).unwrap().1.map(drop),
    ];
    let (time, naps) = thread::scope(|scope| -> Outcome<_> {
        let waiters: Vec<_> = waits.iter().filter(|_| !rank.leads()).map(|wait| scope.spawn(wait)).collect();
        rank.side.meet()?;
        // A meeting polls, so the measurement keeps clear of both.
        thread::sleep(SPAN / 4);
        let before = usage();
        thread::sleep(SPAN);
        let after = usage();
        thread::sleep(SPAN / 4);
        rank.side.meet()?;
        (0..4).filter(|_| rank.leads()).try_for_each(|tag| rank.send(&[0u8], 1, tag))?;
        waiters.into_iter().try_for_each(|waiter| waiter.join().unwrap())?;
        Ok((after.0 - before.0, after.1 - before.1))
    })?;
    // A thread that polled would take 250 naps. The aim is 1% of a core, and kernels that count in ticks need the slack.
    assert!(naps < 200 && time <= SPAN / 20, "it took {naps} naps and {time:?} in {SPAN:?}");
    Ok(rank.cpu.synchronize()?)
}

/// Asserts that `round` comes to allocate nothing. Tables may grow whenever the ranks meet in a new order, and a
/// thread whose peer has lost its core waits for long enough to be noted for reports. So one long stretch has to be clean.
pub fn assert_steady(rank: &Rank, round: impl Fn() -> Outcome) -> Outcome {
    let mut counts = vec![0; if rank.setup.gpu() { 6 } else { 30 }];
    for count in &mut counts {
        rank.side.meet()?;
        let before = allocations();
        (0..rank.rounds(200)).try_for_each(|_| round())?;
        *count = allocations() - before;
        rank.side.meet()?;
    }
    assert!(counts.contains(&0), "stretches of {} rounds made {counts:?} allocations", rank.rounds(200));
    Ok(())
}

fn small_host_messages_allocate_nothing(rank: &Rank) -> Outcome {
    let (data, into, peer) = (rank.blank(Kind::Vec, EAGER)?, rank.blank(Kind::Vec, EAGER)?, rank.peer());
    assert_steady(rank, || {
        rank.send(&[0u8; 16], peer, 0)?;
        rank.recv(&mut [0u8; 16], peer, 0)?;
        Ok(streamwire::wait_all([rank.irecv(&into, peer, 1)?, rank.isend(&data, peer, 1)?])?)
    })
}

fn small_stream_messages_allocate_nothing(rank: &Rank) -> Outcome {
    let (end, on, peer) = (rank.usual_end(), rank.on(rank.usual_stream()), rank.peer());
    let (data, into) = (rank.blank(end.kind, 16)?, rank.blank(end.kind, 16)?);
    assert_steady(rank, || {
        on.send(&data, peer, 0)?;
        on.recv(&into, peer, 0)?;
        on.exchange([(&data, peer, 1)], [(&into, peer, 1)])?;
        Ok(rank.drain(end.order)?)
    })
}
