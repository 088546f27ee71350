//! What is particular to ranks that UCX reaches.

use std::time::Duration;
use std::{fs, thread};

use streamwire::{MemoryKind, Path, Reason};

use crate::harness::setup::{Network, Setup};
use crate::harness::side::eventually;
use crate::kit::*;

const PEER_TIMEOUT: Duration = Duration::from_secs(2);

pub fn cases() -> Vec<Case> {
    let impatient = |config: &mut streamwire::Config| config.peer_timeout = Some(PEER_TIMEOUT);
    let remote = |setup: &Setup| !setup.is_local();
    vec![
        case!(paths_and_local_ranks_follow_the_hosts).ranks(4).needs(|setup| setup.network == Network::Mixed),
        case!(a_silent_peer_is_lost)
            .cpu()
            .configure(impatient)
            .needs(|setup| !setup.is_local() && !setup.threads()),
        case!(timeouts_hold_while_a_peer_is_stopped)
            .cpu()
            .configure(|config| config.peer_timeout = None)
            .needs(|setup| !setup.is_local() && !setup.threads()),
        case!(a_barrier_times_out_while_a_stranger_is_stopped)
            .cpu()
            .configure(|config| config.peer_timeout = None)
            .needs(|setup| !setup.threads()),
        case!(a_channel_times_out_while_its_receiver_is_stopped)
            .cpu()
            .needs(|setup| setup.is_local() && !setup.threads()),
        case!(an_exchange_may_send_more_than_staging_limit)
            .cpu()
            .configure(|config| config.staging_limit = LONG as u64)
            .needs(remote),
        case!(a_rank_that_closes_at_once_fails_no_wildcard).cpu().ranks(3).needs(remote),
        case!(an_idle_peer_is_not_lost).cpu().configure(impatient).needs(|setup| setup.name == "cpu-ucx"),
        case!(a_receive_may_come_at_any_point_of_its_message).data_path().needs(remote),
        case!(a_receive_that_times_out_midway_gets_no_late_write).cpu().needs(remote),
        case!(signal_handlers_are_the_programs).cpu().needs(remote),
        case!(progress_threads_are_pinned)
            .cpu()
            .configure(|config| config.progress_cpus = vec![first_cpu()])
            .needs(|setup| !setup.is_local() && !setup.threads()),
    ]
}

fn paths_and_local_ranks_follow_the_hosts(rank: &Rank) -> Outcome {
    assert_eq!(rank.local_rank(), [0, 0, 1, 0][rank.rank()]);
    for peer in (0..rank.size()).filter(|&peer| peer != rank.rank()) {
        let paths = rank.path(peer)?;
        let path = paths.route(MemoryKind::SharedHost, MemoryKind::SharedHost, LONG).send_first;
        let is_near = peer.div_ceil(2) == rank.rank().div_ceil(2);
        let expected =
            if is_near { ("shared memory", Path::Direct) } else { ("UCX", Path::Staged(Reason::OtherHost)) };
        assert_eq!((paths.link(), path), expected);
    }
    Ok(())
}

/// Lets a process go on when it is dropped.
struct Stopped(i32);

impl Stopped {
    /// Returns in rank 1 once rank 0 has stopped, and in rank 0 once it goes on.
    fn first_rank(rank: &Rank) -> Outcome<Self> {
        let mut pid = [std::process::id() as i32];
        rank.broadcast(&mut pid, 0)?;
        Self::at(rank, pid[0])
    }

    /// The same, with no call to the library.
    fn at(rank: &Rank, pid: i32) -> Outcome<Self> {
        rank.side.meet()?;
        // SAFETY: it has no preconditions.
        rank.leads().then(|| unsafe { libc::raise(libc::SIGSTOP) });
        let is_stopped =
            || fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") T "));
        assert!(rank.leads() || eventually(is_stopped));
        Ok(Self(pid))
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        // SAFETY: it has no preconditions.
        unsafe { libc::kill(self.0, libc::SIGCONT) };
    }
}

/// Rank 0 stops, and rank 1 sends it more than the network holds.
fn a_silent_peer_is_lost(rank: &Rank) -> Outcome {
    let stopped = Stopped::first_rank(rank)?;
    if rank.leads() {
        assert_fails(rank.recv(&mut [0u8], 1, 3), &[ErrorKind::PeerLost], "rank 1");
    } else {
        let outcomes = [rank.send(&vec![0u8; 64 << 20], 0, 0), rank.recv(&mut [0u8], 0, 1).map(drop)];
        drop(stopped);
        for outcome in outcomes {
            assert_fails(outcome, &[ErrorKind::PeerLost], "rank 0 has been silent for peer_timeout (2s)");
        }
    }
    Ok(())
}

fn timeouts_hold_while_a_peer_is_stopped(rank: &Rank) -> Outcome {
    let (data, hasty) = (rank.blank(Kind::Vec, 64 << 20)?, rank.with_timeout(BRIEF));
    let mut request = if rank.leads() { rank.recv_init(&data, 1, 0)? } else { rank.send_init(&data, 0, 0)? };
    streamwire::match_all([&request])?;
    let _stopped = Stopped::first_rank(rank)?;
    if !rank.leads() {
        rank.send(&[1u8], 0, 1)?;
        request.set_timeout(BRIEF);
        assert_fails(request.start().and_then(|()| request.wait()), &[ErrorKind::Timeout], "persistent send");
        assert_fails(hasty.close(), &[ErrorKind::Timeout], "clos");
    }
    Ok(())
}

/// The ranks have never talked, so word of the failure has to wait for their connection.
fn a_barrier_times_out_while_a_stranger_is_stopped(rank: &Rank) -> Outcome {
    let folder = streamwire::launch::Member::from_env()?.ok_or("a launcher")?.directory().to_owned();
    rank.leads().then(|| fs::write(folder.join("pid"), std::process::id().to_string())).transpose()?;
    rank.side.meet()?;
    let stopped = Stopped::at(rank, fs::read_to_string(folder.join("pid"))?.parse()?)?;
    if rank.leads() {
        assert_fails(rank.barrier(), &[ErrorKind::Aborted], "rank 1 gave");
    } else {
        assert_fails(rank.with_timeout(BRIEF).barrier(), &[ErrorKind::Timeout], "rank 0");
    }
    drop(stopped);
    Ok(())
}

/// The ring fills between a message's label and its last part, and has no room for word of that.
fn a_channel_times_out_while_its_receiver_is_stopped(rank: &Rank) -> Outcome {
    let (channel, parts) = (rank.channel(rank.peer(), 0)?, [[7u8]; 1000]);
    let stopped = Stopped::first_rank(rank)?;
    if rank.leads() {
        assert_eq!(channel.recv()?.head(), [2]);
        return Ok(());
    }
    let outcome = channel.with_timeout(BRIEF).send(&[1], parts.iter().map(|part| (part.into(), None)));
    assert_fails(outcome, &[ErrorKind::Timeout], "not responding");
    drop(stopped);
    Ok(channel.send(&[2], [])?)
}

fn an_exchange_may_send_more_than_staging_limit(rank: &Rank) -> Outcome {
    let (data, peer) = (rank.filled(Kind::Vec, LONG, 1)?, rank.peer());
    let into = (0..4).map(|_| rank.blank(Kind::Vec, LONG)).collect::<Outcome<Vec<_>>>()?;
    rank.exchange((0..4).map(|_| (&data, peer, 0)), into.iter().map(|buffer| (buffer, peer, 0)))?;
    into.iter().try_for_each(|buffer| assert_holds(buffer, 1))
}

/// Rank 0 closes while its wildcard's connections are still being made.
fn a_rank_that_closes_at_once_fails_no_wildcard(rank: &Rank) -> Outcome {
    if rank.leads() {
        assert!(rank.try_probe(streamwire::ANY, 0)?.is_none());
        rank.comm.clone().close()?;
    }
    rank.side.meet()?;
    match rank.rank() {
        1 => assert_eq!(rank.recv(&mut [0u8], streamwire::ANY, 0)?.source, Some(2)),
        2 => (thread::sleep(BRIEF), rank.send(&[1u8], 1, 0)).1?,
        _ => {}
    }
    Ok(())
}

fn an_idle_peer_is_not_lost(rank: &Rank) -> Outcome {
    rank.barrier()?;
    thread::sleep(2 * PEER_TIMEOUT);
    Ok(rank.barrier()?)
}

/// What has come by then is staged, and the rest goes straight to its place.
fn a_receive_may_come_at_any_point_of_its_message(rank: &Rank) -> Outcome {
    const LEN: usize = (9 << 20) + 5;
    let mut dice = Dice(5);
    for seed in 0..12 {
        let (end, delay) = (dice.pick(&rank.main_ends()), Duration::from_micros(dice.below(4000) as u64));
        rank.trying((end, delay));
        let buffer =
            if rank.leads() { rank.filled(end.kind, LEN, seed)? } else { rank.blank(end.kind, LEN)? };
        rank.side.meet()?;
        if rank.leads() {
            rank.at(end).send(&buffer, 1, 0)?.finish()?;
        } else {
            thread::sleep(delay);
            rank.at(end).recv(&buffer, 0, 0)?.finish()?;
        }
        assert_holds(&buffer, seed)?;
    }
    Ok(())
}

fn a_receive_that_times_out_midway_gets_no_late_write(rank: &Rank) -> Outcome {
    let mut data = vec![u8::from(rank.leads()); 128 << 20];
    rank.barrier()?;
    if rank.leads() {
        rank.send(&data, 1, 0)?;
    } else {
        rank.probe(0, 0)?;
        // Only a rank that is held up for long finds all of it there.
        match rank.with_timeout(Duration::from_millis(1)).recv(&mut data, 0, 0) {
            Ok(_) => assert!(data.iter().all(|&byte| byte == 1)),
            late => _ = assert_fails(late, &[ErrorKind::Timeout], "tag 0"),
        }
        data.fill(BLANK);
    }
    rank.barrier()?;
    assert!(rank.leads() || data.iter().all(|&byte| byte == BLANK));
    Ok(())
}

fn signal_handlers_are_the_programs(_: &Rank) -> Outcome {
    let status = fs::read_to_string("/proc/self/status")?;
    let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).ok_or("no SigCgt")?;
    let caught = u64::from_str_radix(caught.trim(), 16)?;
    assert!([libc::SIGHUP, libc::SIGILL, libc::SIGFPE].iter().all(|signal| caught >> (signal - 1) & 1 == 0));
    Ok(())
}

fn first_cpu() -> usize {
    let allowed = rustix::thread::sched_getaffinity(None).expect("a thread has CPUs");
    (0..).find(|&cpu| allowed.is_set(cpu)).expect("a thread has CPUs")
}

fn progress_threads_are_pinned(_: &Rank) -> Outcome {
    let field = |status: &str, name| {
        status.lines().find_map(|line| line.strip_prefix(name)).map(|text| text.trim().to_owned())
    };
    let statuses = fs::read_dir("/proc/self/task")?
        .filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok());
    let cpus: Vec<_> = statuses
        .filter(|status| {
            field(status, "Name:")
                .is_some_and(|name| ["sw-progress", "sw-pairs", "sw-network"].contains(&&*name))
        })
        .filter_map(|status| field(&status, "Cpus_allowed_list:"))
        .collect();
    assert_eq!(cpus, vec![first_cpu().to_string(); 3]);
    Ok(())
}
