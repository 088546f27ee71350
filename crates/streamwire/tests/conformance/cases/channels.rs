//! Channels: messages that describe themselves, and whose sends do not wait.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use streamwire::{Channel, Path};

use crate::kit::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(both_ends_of_a_channel_send_first).data_path(),
        case!(channels_keep_apart_from_each_other_and_from_wildcards),
        case!(a_dropped_parcel_frees_its_staging).configure(|config| config.staging_limit = LONG as u64),
        case!(a_part_that_fails_leaves_the_channel_in_step),
        case!(a_channel_wakes_its_task),
        case!(a_send_that_gives_up_is_withdrawn).configure(|config| config.staging_limit = LONG as u64),
        case!(a_message_past_the_limit_outlasts_timeouts)
            .configure(|config| config.staging_limit = LONG as u64),
        case!(parts_are_put_back).data_path(),
        case!(a_persistent_request_wakes_its_task).data_path(),
    ]
}

fn send_head(channel: &Channel, head: &[u8]) -> streamwire::Result<()> {
    channel.send(head, [])
}

fn both_ends_of_a_channel_send_first(rank: &Rank) -> Outcome {
    let (channel, end) = (rank.channel(rank.peer(), 0)?, rank.usual_end());
    let (own, theirs, stream) = (rank.rank() as u32, rank.peer() as u32, rank.stream(end.order));
    for head in [0, 1000, 1001, LONG] {
        rank.trying(head);
        let (data, into) = (rank.filled(end.kind, LONG, own)?, rank.blank(end.kind, LONG)?);
        let (slice, mut other) = (pattern(LONG, 2 + own), vec![BLANK; LONG]);
        rank.side.meet()?;
        channel.send(&pattern(head, own), [((&data).into(), stream), ((&slice).into(), None)])?;
        rank.drain(end.order)?;
        data.copy_from(&vec![BLANK; LONG])?;
        rank.side.meet()?;

        let mut parcel = channel.recv()?;
        assert_same(parcel.head(), &pattern(head, theirs));
        assert_eq!(parcel.parts(), 2);
        assert!(matches!(channel.recv_part(&mut parcel, &into, stream)?.status()?.path, Path::Staged(_)));
        channel.recv_part(&mut parcel, &mut other, None)?;
        assert_fails(channel.recv_part(&mut parcel, &mut other, None), &[ErrorKind::Invalid], "no part left");
        rank.drain(end.order)?;
        assert_holds(&into, theirs)?;
        assert_same(&other, &pattern(LONG, 2 + theirs));
        rank.side.meet()?;
    }
    Ok(())
}

fn channels_keep_apart_from_each_other_and_from_wildcards(rank: &Rank) -> Outcome {
    let channels = [rank.channel(rank.peer(), 0)?, rank.channel(rank.peer(), u32::MAX)?];
    (0..6).try_for_each(|index| send_head(&channels[index % 2], &[index as u8]))?;
    rank.barrier()?;
    assert_eq!(rank.try_probe(ANY, ANY)?, None);
    for index in [1, 3, 0, 5, 2, 4] {
        assert_eq!(channels[index % 2].recv()?.head(), [index as u8]);
    }
    assert_fails(channels[0].with_timeout(BRIEF).recv(), &[ErrorKind::Timeout], "channel recv");
    assert_fails(rank.channel(2, 0), &[ErrorKind::Invalid], "no rank 2");
    rank.side.meet()
}

fn a_dropped_parcel_frees_its_staging(rank: &Rank) -> Outcome {
    let channel = rank.channel(rank.peer(), 0)?;
    if rank.leads() {
        for seed in 0..3 {
            let data = pattern(LONG, seed);
            channel.send(&[seed as u8], [((&data).into(), None), ((&data).into(), None)])?;
        }
        return Ok(());
    }
    (0..2).try_for_each(|_| channel.recv().map(drop))?;
    let (mut parcel, mut into) = (channel.recv()?, vec![BLANK; LONG]);
    (0..2).try_for_each(|_| channel.recv_part(&mut parcel, &mut into, None).map(drop))?;
    assert_same(&into, &pattern(LONG, 2));
    Ok(())
}

fn a_part_that_fails_leaves_the_channel_in_step(rank: &Rank) -> Outcome {
    let (channel, buffer) = (rank.channel(rank.peer(), 0)?, rank.filled(Kind::Vec, EAGER, 1)?);
    if rank.leads() {
        let (busy, data) = (buffer.write()?, pattern(EAGER, 2));
        let parts = [((&data).into(), None), ((&buffer).into(), None), ((&data).into(), None)];
        assert_fails(channel.send(b"broken", parts), &[ErrorKind::Busy], "channel send");
        drop(busy);
        return Ok(channel.send(b"whole", [((&buffer).into(), None)])?);
    }
    let mut parcel = channel.recv()?;
    channel.recv_part(&mut parcel, &buffer, None)?;
    assert_holds(&buffer, 2)?;
    assert_fails(channel.recv_part(&mut parcel, &buffer, None), &[ErrorKind::Aborted], "rank 0");
    drop(parcel);
    let mut parcel = channel.recv()?;
    assert_eq!(parcel.head(), b"whole");
    channel.recv_part(&mut parcel, &buffer, None)?;
    assert_holds(&buffer, 1)
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn a_channel_wakes_its_task(rank: &Rank) -> Outcome {
    let (channel, waker) = (rank.channel(rank.peer(), 0)?, Waker::from(Arc::new(Unpark(thread::current()))));
    assert!(!channel.poll(Some(&waker)));
    assert_fails(channel.with_timeout(BRIEF).recv(), &[ErrorKind::Timeout], "channel recv");
    assert!(!channel.poll(Some(&waker)));
    rank.side.meet()?;
    if rank.leads() {
        // Its own receive is still posted when the peer closes, which is no failure.
        return Ok(send_head(&channel, b"news")?);
    }
    while !channel.poll(Some(&waker)) {
        thread::park();
    }
    assert!(channel.poll(None));
    assert_eq!(channel.recv()?.head(), b"news");
    Ok(())
}

fn a_send_that_gives_up_is_withdrawn(rank: &Rank) -> Outcome {
    let (channel, data) = (rank.channel(rank.peer(), 0)?, pattern(LONG, 1));
    rank.barrier()?;
    if rank.leads() {
        let parts = [0; 3].map(|_| ((&data).into(), None));
        assert_fails(
            channel.with_timeout(BRIEF).send(b"ghost", parts),
            &[ErrorKind::Timeout],
            "staging_limit",
        );
        rank.side.meet()?;
        return Ok(channel.send(b"whole", [((&data).into(), None)])?);
    }
    rank.side.meet()?;
    let (mut parcel, mut into) = (channel.recv()?, vec![BLANK; LONG]);
    assert_eq!(parcel.head(), b"whole");
    channel.recv_part(&mut parcel, &mut into, None)?;
    assert_same(&into, &data);
    Ok(())
}

fn a_message_past_the_limit_outlasts_timeouts(rank: &Rank) -> Outcome {
    let (channel, parts) = (rank.channel(rank.peer(), 0)?, [1, 2, 3].map(|seed| pattern(LONG, seed)));
    if rank.leads() {
        let send = |_| channel.send(&parts[0], parts.iter().map(|part| (part.into(), None)));
        return Ok((0..2).try_for_each(send)?);
    }
    let (hasty, waker) =
        (channel.with_timeout(Duration::ZERO), Waker::from(Arc::new(Unpark(thread::current()))));
    for as_a_task in [false, true] {
        let mut parcel = loop {
            while as_a_task && !channel.poll(Some(&waker)) {
                thread::park();
            }
            match hasty.recv() {
                Err(error) if error.kind() == ErrorKind::Timeout && !as_a_task => thread::yield_now(),
                outcome => break outcome?,
            }
        };
        assert_same(parcel.head(), &parts[0]);
        for part in &parts {
            let mut into = vec![BLANK; LONG];
            hasty.recv_part(&mut parcel, &mut into, None)?;
            assert_same(&into, part);
        }
    }
    Ok(())
}

fn parts_are_put_back(rank: &Rank) -> Outcome {
    let (channel, end) = (rank.channel(rank.peer(), 0)?, rank.usual_end());
    let (data, stream) = (rank.filled(end.kind, LONG, rank.rank() as u32)?, rank.stream(end.order));
    let (first, second) = (rank.blank(end.kind, LONG)?, rank.blank(end.kind, LONG)?);
    rank.side.meet()?;
    channel.send(&[], [((&data).into(), stream)])?;
    let (mut parcel, waker) = (channel.recv()?, Waker::from(Arc::new(Unpark(thread::current()))));
    assert_fails(channel.put_back(&mut parcel, &first, stream), &[ErrorKind::Invalid], "no part");
    while !channel.poll_parts(&mut parcel, |_| true, Some(&waker))? {
        thread::park();
    }
    channel.recv_part(&mut parcel, &first, stream)?;
    channel.put_back(&mut parcel, &first, stream)?;
    channel.recv_part(&mut parcel, &second, stream)?;
    rank.drain(end.order)?;
    assert_holds(&second, rank.peer() as u32)?;
    rank.side.meet()
}

fn a_persistent_request_wakes_its_task(rank: &Rank) -> Outcome {
    let (kind, waker) = (rank.usual_end().kind, Waker::from(Arc::new(Unpark(thread::current()))));
    let (data, into) = (rank.filled(kind, LONG, rank.rank() as u32)?, rank.blank(kind, LONG)?);
    let (send, recv) = (rank.send_init(&data, rank.peer(), 0)?, rank.recv_init(&into, rank.peer(), 0)?);
    for _ in 0..4 {
        recv.start()?;
        assert!(recv.poll(&waker)?.is_none());
        rank.side.meet()?;
        send.start()?;
        while send.poll(&waker)?.is_none() | recv.poll(&waker)?.is_none() {
            thread::park();
        }
        assert_holds(&into, rank.peer() as u32)?;
        rank.side.meet()?;
    }
    Ok(())
}
