//! Each wrong argument or setting gives an error that names the cause, and harms nothing.

use streamwire::launch::Member;
use streamwire::{Config, Link, Progress};

use crate::kit::*;

const INVALID: &[ErrorKind] = &[ErrorKind::Invalid];

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_wrong_rank),
        case!(a_read_only_receive_buffer),
        case!(overlapping_receive_buffers),
        case!(memory_that_cannot_be_used),
        case!(a_bad_setting).cpu(),
        case!(settings_that_disagree).cpu().needs(|setup| !setup.threads()),
        case!(another_protocol_version).cpu().needs(|setup| !setup.threads()),
    ]
}

/// Asserts that the calls which failed have sent and posted nothing, and that a message still gets through.
fn assert_usable(rank: &Rank) -> Outcome {
    let buffer = rank.filled(rank.usual_end().kind, LONG, rank.rank() as u32)?;
    rank.barrier()?;
    assert_eq!(rank.try_probe(ANY, ANY)?, None);
    rank.side.meet()?;
    rank.transfer(rank.usual_end(), &buffer, 0, true)?;
    assert_holds(&buffer, 0)
}

fn a_wrong_rank(rank: &Rank) -> Outcome {
    for (end, wrong) in
        rank.main_ends().into_iter().flat_map(|end| [2, 1 << 32, usize::MAX].map(|wrong| (end, wrong)))
    {
        let (buffer, cause) = (rank.blank(end.kind, 8)?, format!("no rank {wrong}"));
        assert_fails(rank.at(end).send(&buffer, wrong, 0), INVALID, &cause);
        assert_fails(rank.at(end).recv(&buffer, wrong, 0), INVALID, &cause);
        assert_fails(rank.send(&[0u8], wrong, 0), INVALID, &cause);
        assert_fails(rank.probe(wrong, ANY), INVALID, &cause);
        assert_fails(rank.path(wrong), INVALID, &cause);
        assert_fails(rank.exchange([(&[0u8], rank.peer(), 0)], [(&buffer, wrong, 0)]), INVALID, &cause);
    }
    assert_usable(rank)
}

fn a_read_only_receive_buffer(rank: &Rank) -> Outcome {
    for end in rank.main_ends() {
        let buffer = rank.filled(end.kind, EAGER, rank.rank() as u32)?;
        let view = buffer.read_only();
        assert_fails(rank.at(end).recv(&view.slice(1..)?, rank.peer(), 0), INVALID, "read-only");
        assert_fails(view.copy_from(&pattern(EAGER, 9)), INVALID, "read-only");
        rank.side.meet()?;
        rank.transfer(end, if rank.leads() { &view } else { &buffer }, 0, true)?;
        assert_holds(&view, 0)?;
    }
    assert_usable(rank)
}

fn overlapping_receive_buffers(rank: &Rank) -> Outcome {
    let (buffer, peer) = (rank.blank(rank.usual_end().kind, 24)?, rank.peer());
    let (front, middle, back) = (buffer.slice(..8)?, buffer.slice(7..16)?, buffer.slice(16..)?);
    for (data, into) in [(&front, [&back, &middle]), (&back, [&front, &middle]), (&front, [&back, &back])] {
        let (sends, recvs) = ([(data, peer, 0)], into.map(|into| (into, peer, 0)));
        assert_fails(rank.exchange(sends, recvs), INVALID, "overlaps");
        assert_fails(rank.on(rank.usual_stream()).exchange(sends, recvs), INVALID, "overlaps");
    }
    let request = rank.irecv(&front, peer, 1)?;
    assert_fails(rank.irecv(&middle, peer, 2), &[ErrorKind::Busy], "overlaps");
    drop(request);
    assert_usable(rank)?;
    assert_blank(&buffer)
}

fn memory_that_cannot_be_used(rank: &Rank) -> Outcome {
    let (on, peer) = (rank.on(rank.usual_stream()), rank.peer());
    assert_fails(on.send(&[0u8], peer, 0), INVALID, "use a Buffer");
    assert_fails(on.recv(&mut [0u8], peer, 0), INVALID, "use a Buffer");
    assert_fails(rank.blank(Kind::Vec, 8)?.slice(4..9), INVALID, "4..9");
    assert_fails(rank.alloc::<u64>(usize::MAX, Memory::Host), INVALID, "cannot be addressed");
    // SAFETY: a null pointer is refused before it is used.
    assert_fails(unsafe { Buffer::from_raw(std::ptr::null_mut::<u8>(), 1) }, INVALID, "null");
    if !rank.setup.gpu() {
        assert_fails(rank.alloc::<u8>(1, Memory::Device), INVALID, "no GPU");
    }
    assert_usable(rank)
}

fn a_bad_setting(rank: &Rank) -> Outcome {
    let mut config = rank.config().clone();
    assert_fails(config.set("engine", "steam"), INVALID, "engine must be one of auto, kernels, no-sm");
    assert_fails(config.set("eager_limt", "1K"), INVALID, "eager_limt");
    let start = |ranks, config: &Config| streamwire::threads(ranks, config, |_| streamwire::Result::Ok(()));
    assert_fails(start(0, &config), INVALID, "ranks");
    config.unreceived_limit = 0;
    assert_fails(start(1, &config), INVALID, "unreceived_limit");
    assert_usable(rank)
}

/// Asserts that the ranks can still form a job, after joins that have failed.
fn assert_joinable(config: &Config) -> Outcome {
    let comm = streamwire::init_with(config)?;
    comm.barrier()?;
    Ok(comm.close()?)
}

fn settings_that_disagree(rank: &Rank) -> Outcome {
    rank.comm.clone().close()?;
    for name in ["eager_limit", "progress", "link"] {
        let mut config = rank.config().clone();
        match name {
            _ if rank.leads() => {}
            "eager_limit" => config.eager_limit += 1,
            "progress" => config.progress = Progress::Strict,
            _ => config.link = if config.link == Link::Auto { Link::Ucx } else { Link::Auto },
        }
        assert_fails(streamwire::init_with(&config), INVALID, &format!("agree on {name}"));
    }
    assert_joinable(rank.config())
}

fn another_protocol_version(rank: &Rank) -> Outcome {
    rank.comm.clone().close()?;
    if rank.leads() {
        assert_fails(streamwire::init_with(rank.config()), INVALID, "rank 1 speaks protocol version 999");
    } else {
        let mut member = Member::from_env()?.ok_or("the launcher has started this process")?;
        member.allgather(r#"{"version":999}"#, rank.config().init_timeout)?;
    }
    assert_joinable(rank.config())
}
