//! The ways to wait for a transfer, from any thread.

use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;

use streamwire::{CpuStream, wait_all, wait_any};

use crate::kit::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(test_alone_completes_a_request).data_path(),
        case!(wait_any_gives_each_request_once),
        case!(wait_all_returns_the_failure_after_the_rest),
        case!(requests_are_futures).data_path(),
        case!(a_scope_waits_for_its_transfers).data_path(),
        case!(a_scope_that_fails_withdraws_its_receives),
        case!(a_dropped_request_withdraws_only_a_receive),
        case!(calls_come_from_many_threads).data_path(),
    ]
}

fn test_alone_completes_a_request(rank: &Rank) -> Outcome {
    for (&kind, len) in rank.kinds().iter().flat_map(|kind| [(kind, INLINE), (kind, LONG)]) {
        rank.trying((kind, len));
        let buffer = rank.filled(kind, len, rank.rank() as u32)?;
        let mut request = if rank.leads() {
            rank.side.meet()?;
            rank.isend(&buffer, 1, 0)?
        } else {
            let mut request = rank.irecv(&buffer, 0, 0)?;
            assert_eq!(request.test()?, None);
            rank.side.meet()?;
            request
        };
        assert!(eventually(|| !matches!(request.test(), Ok(None))));
        assert_eq!(request.test()?.map(|status| status.nbytes), Some(len));
        assert_holds(&buffer, 0)?;
        rank.side.meet()?;
    }
    Ok(())
}

fn wait_any_gives_each_request_once(rank: &Rank) -> Outcome {
    let (kind, order) = (rank.usual_end().kind, [2, 0, 1]);
    let seed = |tag| if rank.leads() { tag } else { 9 };
    let buffers = (0..3).map(|tag| rank.filled(kind, LONG, seed(tag))).collect::<Outcome<Vec<_>>>()?;
    rank.side.meet()?;
    if rank.leads() {
        return order.into_iter().try_for_each(|tag| {
            rank.side.meet()?;
            Ok(rank.send(&buffers[tag], 1, tag as u32)?)
        });
    }
    let mut requests =
        buffers.iter().zip(0..).map(|(into, tag)| rank.irecv(into, 0, tag)).collect::<Result<Vec<_>, _>>()?;
    for tag in order {
        rank.side.meet()?;
        let (index, status) = wait_any(&mut requests).ok_or("a request is still open")?;
        assert_eq!((index, status?.tag), (tag, tag as u32));
    }
    assert!(wait_any(&mut requests).is_none());
    buffers.iter().zip(0..).try_for_each(|(buffer, tag)| assert_holds(buffer, tag))
}

fn wait_all_returns_the_failure_after_the_rest(rank: &Rank) -> Outcome {
    if rank.leads() {
        rank.side.meet()?;
        return Ok([1, 2].into_iter().try_for_each(|tag| rank.send(&pattern(EAGER, tag), 1, tag))?);
    }
    let (short, fitting) = (rank.blank(Kind::Vec, 1)?, rank.blank(Kind::Vec, EAGER)?);
    let requests = [rank.irecv(&short, 0, 1)?, rank.irecv(&fitting, 0, 2)?];
    rank.side.meet()?;
    assert_fails(wait_all(requests), &[ErrorKind::Truncated], "tag 1");
    assert_holds(&fitting, 2)
}

struct Bell(Sender<()>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        // A wake may come after the future is done.
        let _ = self.0.send(());
    }
}

/// Polls only when it is woken, so that a lost wake fails.
fn block_on<T>(future: impl Future<Output = T>) -> Outcome<T> {
    let (bell, rings) = channel();
    let (waker, mut future) = (Waker::from(Arc::new(Bell(bell))), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return Ok(value),
            Poll::Pending => {
                rings.recv_timeout(Duration::from_secs(4)).map_err(|_| "the future was never woken")?
            }
        }
    }
}

fn requests_are_futures(rank: &Rank) -> Outcome {
    for (round, end) in rank.main_ends().into_iter().enumerate() {
        for (len, late) in [(INLINE, 0), (LONG, 0), (LONG, 1)] {
            // Every other round awaits a thread's request instead of a stream's.
            let on = (round % 2 == 0).then(|| rank.on(rank.usual_stream()));
            rank.trying((end.kind, on.is_some(), len, late));
            let buffer = rank.filled(end.kind, len, rank.rank() as u32)?;
            rank.side.meet()?;
            if rank.rank() == late {
                thread::sleep(Duration::from_millis(3));
            }
            let status = block_on(async {
                match (on, rank.leads()) {
                    (Some(on), true) => on.isend(&buffer, 1, 0)?.await,
                    (Some(on), false) => on.irecv(&buffer, 0, 0)?.await,
                    (None, true) => rank.isend(&buffer, 1, 0)?.await,
                    (None, false) => rank.irecv(&buffer, 0, 0)?.await,
                }
            })??;
            assert_eq!(status.nbytes, len);
            assert_holds(&buffer, 0)?;
            rank.side.meet()?;
        }
    }
    let hopeless = rank.irecv(&rank.blank(Kind::Vec, 1)?, rank.peer(), 1)?.with_timeout(BRIEF);
    assert_fails(block_on(hopeless)?, &[ErrorKind::Timeout], "irecv");
    Ok(())
}

fn a_scope_waits_for_its_transfers(rank: &Rank) -> Outcome {
    let (data, mut into) = (pattern(LONG, rank.rank() as u32), vec![BLANK; LONG]);
    rank.scope(|scope| {
        std::mem::forget(scope.irecv(&mut into, rank.peer(), 0)?);
        scope.isend(&data, rank.peer(), 0).map(drop)
    })?;
    assert_same(&into, &pattern(LONG, rank.peer() as u32));
    Ok(())
}

fn a_scope_that_fails_withdraws_its_receives(rank: &Rank) -> Outcome {
    let (mut first, mut second) = ([0u8], [0u8]);
    let outcome = rank.scope(|scope| {
        let _request = scope.irecv(&mut first, rank.peer(), 0)?;
        scope.isend(&[0u8], rank.size(), 0).map(drop)
    });
    assert_fails(outcome, &[ErrorKind::Invalid], "no rank 2");
    rank.side.meet()?;
    rank.exchange([(&[7u8], rank.peer(), 0)], [(&mut second, rank.peer(), 0)])?;
    assert_eq!((first, second), ([0], [7]));
    Ok(())
}

fn a_dropped_request_withdraws_only_a_receive(rank: &Rank) -> Outcome {
    let kind = rank.usual_end().kind;
    if rank.leads() {
        let data = rank.filled(kind, LONG, 1)?;
        rank.side.meet()?;
        drop((rank.isend(&data, 1, 0)?, data));
        return Ok(());
    }
    let (withdrawn, into) = (rank.blank(kind, LONG)?, rank.blank(kind, LONG)?);
    drop(rank.irecv(&withdrawn, 0, 0)?);
    rank.side.meet()?;
    rank.recv(&into, 0, 0)?;
    assert_blank(&withdrawn)?;
    assert_holds(&into, 1)
}

fn calls_come_from_many_threads(rank: &Rank) -> Outcome {
    let converse = |tag: u32| -> Outcome {
        let (peer, stream) = (rank.peer(), CpuStream::new()?);
        for (round, len) in (0..rank.rounds(60) as u32).zip([INLINE, EAGER, LONG].into_iter().cycle()) {
            let (data, into) = (rank.filled(Kind::Vec, len, tag + round)?, rank.blank(Kind::Vec, len)?);
            match tag % 2 {
                0 => drop(rank.exchange([(&data, peer, tag)], [(&into, peer, tag)])?),
                _ => drop(rank.on(&stream).exchange([(&data, peer, tag)], [(&into, peer, tag)])?),
            }
            assert_holds(&into, tag + round)?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..4).map(|tag| scope.spawn(move || converse(tag))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| "a thread panicked")?)
    })?;

    // A CUDA stream is used from a thread that has never had a context.
    let end = rank.usual_end();
    let buffer = rank.filled(end.kind, LONG, rank.rank() as u32)?;
    rank.side.meet()?;
    thread::scope(|scope| scope.spawn(|| rank.transfer(end, &buffer, 9, true)).join())
        .map_err(|_| "a thread panicked")??;
    assert_holds(&buffer, 0)
}
