//! Floods meet back-pressure at the stated limits, and lengths have none.

use std::thread;

use streamwire::{Config, Progress};

use crate::kit::*;

const UNRECEIVED: usize = 50;
/// How many long messages fit in the staging limit.
const STAGED: usize = 5;

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_flood_stops_at_unreceived_limit).configure(tight),
        case!(a_flood_stops_at_staging_limit).configure(tight),
        case!(a_blocking_flood_waits_for_its_receiver).configure(tight),
        case!(a_host_message_over_4_gib)
            .cpu()
            .configure(|config| config.timeout = Some(Duration::from_secs(80)))
            .needs(|setup| ["cpu-processes", "cpu-ucx"].contains(&setup.name)),
        case!(a_device_message_over_4_gib).gpu().needs(|setup| setup.name == "gpu-kernels-mps"),
    ]
}

fn tight(config: &mut Config) {
    (config.unreceived_limit, config.staging_limit) = (UNRECEIVED as u64, (STAGED * LONG) as u64);
    (config.progress, config.patience) = (Progress::Strict, BRIEF);
}

/// Exactly `fitting` sends are accepted, and all of them arrive. An open request makes waiting unsafe, since its
/// wait may be what the receiver needs.
fn flood(rank: &Rank, len: usize, fitting: usize, setting: &str) -> Outcome {
    let kind = if len == INLINE { Kind::Vec } else { rank.usual_end().kind };
    let buffer = rank.filled(kind, len, rank.rank() as u32)?;
    rank.side.meet()?;
    if rank.leads() {
        let requests = (0..fitting).map(|_| rank.isend(&buffer, 1, 0)).collect::<Result<Vec<_>, _>>()?;
        assert_fails(rank.isend(&buffer, 1, 0), &[ErrorKind::Limit], setting);
        rank.side.meet()?;
        streamwire::wait_all(requests)?;
        return Ok(rank.send(&buffer, 1, 1)?);
    }
    rank.side.meet()?;
    for index in 0..=fitting {
        assert_eq!(rank.recv(&buffer, 0, ANY)?.tag, u32::from(index == fitting));
        assert_holds(&buffer, 0)?;
        buffer.copy_from(&vec![BLANK; len])?;
    }
    Ok(())
}

fn a_flood_stops_at_unreceived_limit(rank: &Rank) -> Outcome {
    flood(rank, INLINE, UNRECEIVED, "unreceived_limit")
}

fn a_flood_stops_at_staging_limit(rank: &Rank) -> Outcome {
    flood(rank, LONG, STAGED, "staging_limit")
}

fn a_blocking_flood_waits_for_its_receiver(rank: &Rank) -> Outcome {
    for (len, fitting) in [(INLINE, UNRECEIVED), (LONG, STAGED)] {
        let count = 3 * fitting as u32;
        rank.side.meet()?;
        if rank.leads() {
            (0..count).try_for_each(|tag| rank.send(&pattern(len, tag), 1, tag))?;
            continue;
        }
        thread::sleep(BRIEF / 2);
        assert_eq!(rank.try_probe(0, fitting as u32)?, None, "a message past the limit was let in");
        for tag in 0..count {
            let mut into = vec![BLANK; len];
            assert_eq!(rank.recv(&mut into, 0, ANY)?.tag, tag);
            assert_same(&into, &pattern(len, tag));
        }
    }
    Ok(())
}

const WINDOW: usize = 16 << 20;
const HUGE: usize = (4 << 30) + WINDOW;

/// Sends `HUGE` bytes, and checks marks at the start, on both sides of 4 GiB, and at the end.
fn send_huge(rank: &Rank, end: End, buffer: &Buffer<u8>) -> Outcome {
    let marks = [(1, 0), (2, (4 << 30) - 500), (3, HUGE - 1000)];
    for (seed, at) in marks.into_iter().filter(|_| rank.leads()) {
        buffer.slice(at..at + 1000)?.copy_from(&pattern(1000, seed))?;
    }
    rank.side.meet()?;
    let status = rank.transfer(end, buffer, 0, true)?;
    assert_eq!(status.map(|status| status.nbytes), Some(HUGE));
    marks.into_iter().try_for_each(|(seed, at)| assert_holds(&buffer.slice(at..at + 1000)?, seed))
}

/// To spare memory, all of each buffer but its first and last windows is the same pages over and over.
fn a_host_message_over_4_gib(rank: &Rank) -> Outcome {
    use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
    let pages = std::fs::File::from(rustix::fs::memfd_create("pages", rustix::fs::MemfdFlags::CLOEXEC)?);
    pages.set_len(WINDOW as u64)?;
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the fixed mappings are within the first one, which is unmapped after the transfer is over.
    unsafe {
        let start =
            mmap_anonymous(std::ptr::null_mut(), HUGE, access, MapFlags::PRIVATE | MapFlags::NORESERVE)?;
        for offset in (WINDOW..HUGE - 2 * WINDOW).step_by(WINDOW) {
            mmap(start.byte_add(offset), WINDOW, access, MapFlags::SHARED | MapFlags::FIXED, &pages, 0)?;
        }
        let end = End { order: Order::Thread, kind: Kind::Vec, blocking: false };
        send_huge(rank, end, &Buffer::from_raw(start.cast(), HUGE)?)?;
        Ok(munmap(start, HUGE)?)
    }
}

fn a_device_message_over_4_gib(rank: &Rank) -> Outcome {
    send_huge(rank, End { blocking: false, ..rank.usual_end() }, &rank.gpu().raw(HUGE)?)
}
