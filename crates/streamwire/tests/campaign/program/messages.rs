//! Steps of plain messages.

use std::thread;
use std::time::Duration;

use streamwire::{ANY, Buffer, ErrorKind, Permission};
use streamwire::{Receipt, Request, Result, Status, Stream, StreamRequest};

use super::turn::{Slab, Turn};

/// A transfer whose call has returned.
enum Pending {
    Over(Option<Status>),
    Request(Request<'static>),
    StreamRequest(StreamRequest),
    Receipt(Receipt),
    Queued,
}

impl Turn<'_> {
    fn send(&mut self, slab: &Slab, to: usize, tag: u32) -> Result<Pending> {
        let (comm, data) = (self.comm, &slab.view);
        let (borrows, blocks) = (self.borrows() && data.is_contiguous(), self.own.bool());
        match (&self.stream, blocks) {
            (None, true) if borrows => comm.send(&data.read()?[..], to, tag).map(|()| Pending::Over(None)),
            (None, true) => comm.send(data, to, tag).map(|()| Pending::Over(None)),
            (None, false) => comm.isend(data, to, tag).map(Pending::Request),
            (Some(stream), true) => comm.on(stream).send(data, to, tag).map(|()| Pending::Queued),
            (Some(stream), false) => comm.on(stream).isend(data, to, tag).map(Pending::StreamRequest),
        }
    }

    fn recv(&mut self, slab: &Slab, from: usize, tag: u32) -> Result<Pending> {
        let (comm, into, over) = (self.comm, &slab.view, |status| Pending::Over(Some(status)));
        let (borrows, blocks) = (self.borrows() && into.is_contiguous(), self.own.bool());
        match (&self.stream, blocks) {
            (None, true) if borrows => comm.recv(&mut into.write()?[..], from, tag).map(over),
            (None, true) => comm.recv(into, from, tag).map(over),
            (None, false) => comm.irecv(into, from, tag).map(Pending::Request),
            (Some(stream), true) => comm.on(stream).recv(into, from, tag).map(Pending::Receipt),
            (Some(stream), false) => comm.on(stream).irecv(into, from, tag).map(Pending::StreamRequest),
        }
    }

    fn finish(&mut self, pending: Pending) -> Result<Option<Status>> {
        match pending {
            Pending::Over(status) => Ok(status),
            Pending::Request(request) => request.wait().map(Some),
            Pending::StreamRequest(request) if self.own.bool() => request.synchronize().map(Some),
            Pending::StreamRequest(request) => request.wait()?.synchronize().map(Some),
            Pending::Receipt(receipt) => receipt.synchronize().map(Some),
            Pending::Queued => self.settle().map(|()| None),
        }
    }
}

/// A few messages in either direction, all started before any is waited for.
pub fn window(turn: &mut Turn<'_>) -> Result<()> {
    let (peer, one_tag, mut messages) = (turn.peer(), turn.shared.bool(), Vec::new());
    for index in 0..turn.shared.usize(1..5) {
        let (sends, len) = (turn.shared.bool() == turn.leads(), turn.len());
        let spare = if sends { 0 } else { turn.own.usize(..2) * 40 };
        messages.push((sends, len, turn.tag(if one_tag { 0 } else { index }), turn.slab(len + spare)?));
    }
    for round in 0..turn.rounds() {
        let mut started = Vec::new();
        for (index, (sends, _, tag, slab)) in messages.iter().enumerate() {
            started.push(match sends {
                true => turn.fill(slab, 4 * round + index).and_then(|()| turn.send(slab, peer, *tag))?,
                false => turn.recv(slab, peer, *tag)?,
            });
        }
        let mut outcome = Ok(());
        for (index, (pending, (sends, len, _, slab))) in started.into_iter().zip(&messages).enumerate() {
            outcome = outcome.and(turn.finish(pending).and_then(|status| match status {
                Some(status) if !sends => turn.check_message(slab, status, (peer, 4 * round + index), *len),
                _ => Ok(()),
            }));
            // A receive that is withdrawn leaves its message to the next one with its tag.
            if turn.pace.timed {
                outcome.clone()?;
            }
        }
        outcome?;
    }
    turn.settle()
}

/// Many messages just past the inline limit, whose sender does nothing but match them against posted receives.
pub fn flood(turn: &mut Turn<'_>) -> Result<()> {
    const LEN: usize = 1025;
    const COUNT: usize = 300;
    let (comm, peer, bytes) = (turn.comm, turn.peer(), turn.message(turn.cast[0], 0, LEN + COUNT));
    let (tag, go) = (turn.tag(0), turn.tag(1));
    let (data, into) =
        (Buffer::from(bytes.clone()), Vec::from_iter((0..COUNT).map(|_| Buffer::from(vec![0u8; LEN]))));
    turn.buffers.extend([&data, &into[COUNT - 1]].map(|buffer| (buffer.clone(), true)));
    for _ in 0..turn.rounds().div_ceil(15) {
        if turn.leads() {
            comm.recv(&mut [0u8; 0], peer, go)?;
            // On a stream, even these are matched by their sender.
            let stream = turn.any_stream()?;
            (0..COUNT)
                .try_for_each(|index| comm.on(&stream).send(&data.slice(index..index + LEN)?, peer, tag))?;
            turn.settle()?;
            continue;
        }
        let requests = into.iter().map(|buffer| comm.irecv(buffer, peer, tag)).collect::<Result<Vec<_>>>()?;
        comm.send(&[0u8; 0], peer, go)?;
        for (index, (request, buffer)) in requests.into_iter().zip(&into).enumerate() {
            request.wait()?;
            turn.check_bytes(&buffer.read()?, &bytes[index..index + LEN]);
            buffer.write()?.fill(0);
        }
    }
    Ok(())
}

/// A receive that is matched, and may time out while its sender's stream is held up or copying.
pub fn overdue(turn: &mut Turn<'_>) -> Result<()> {
    let (comm, peer, tag, len) = (turn.comm, turn.peer(), turn.tag(0), turn.len());
    let (slab, delay) = (turn.slab(len)?, Duration::from_micros(turn.own.u64(..2000)));
    if turn.leads() {
        turn.fill(&slab, 0)?;
        let stream = turn.any_stream()?;
        stream.run((), move |()| thread::sleep(delay))?;
        let queued = comm.on(&stream).send(&slab.view, peer, tag);
        return excuse(queued.and(turn.settle()), ErrorKind::Aborted);
    }
    comm.probe(peer, tag)?;
    match comm.irecv(&slab.view, peer, tag)?.with_timeout(delay).wait() {
        Ok(status) => turn.check_message(&slab, status, (peer, 0), len),
        Err(error) => excuse(Err(error), ErrorKind::Timeout),
    }
}

/// Nonblocking calls on borrowed memory, after which the message is copied.
pub fn scope(turn: &mut Turn<'_>) -> Result<()> {
    if turn.pace.timed {
        return exchange(turn);
    }
    let (comm, peer, tag, len) = (turn.comm, turn.peer(), turn.tag(0), turn.len());
    let (data, into, copy) = (turn.contiguous(len)?, turn.contiguous(len)?, turn.slab(len)?);
    for round in 0..turn.rounds() {
        turn.fill(&data, round)?;
        let (sent, mut received) = (data.view.read()?, into.view.write()?);
        comm.scope(|scope| {
            let mut requests =
                [scope.irecv(&mut received[..], peer, tag)?, scope.isend(&sent[..], peer, tag)?];
            std::iter::from_fn(|| streamwire::wait_any(&mut requests))
                .try_for_each(|(_, status)| status.map(drop))
        })?;
        comm.copy(&received[..], &copy.view)?;
        turn.check(&copy, &turn.message(peer, round, len))?;
    }
    Ok(())
}

/// The receiver learns the length from a probe.
pub fn probe(turn: &mut Turn<'_>) -> Result<()> {
    let (peer, tag, len) = (turn.peer(), turn.tag(0), turn.len());
    if turn.leads() {
        let slab = turn.slab(len)?;
        let pending = turn.fill(&slab, 0).and_then(|()| turn.send(&slab, peer, tag))?;
        return turn.finish(pending).map(drop);
    }
    let seen = turn.comm.try_probe(peer, tag)?.map_or_else(|| turn.comm.probe(peer, tag), Ok)?;
    assert_eq!((seen.source, seen.tag, seen.nbytes), (Some(peer), tag, len), "a wrong probe");
    let slab = turn.slab(seen.nbytes)?;
    let pending = turn.recv(&slab, peer, tag)?;
    let status = turn.finish(pending)?.expect("a receive has a status");
    turn.check_message(&slab, status, (peer, 0), len)
}

/// Each rank sends to the next and receives from the one before, in one call.
pub fn exchange(turn: &mut Turn<'_>) -> Result<()> {
    let (count, tag, len) = (turn.cast.len(), turn.tag(0), turn.len());
    let [to, from] = [1, count - 1].map(|offset| turn.cast[(turn.place + offset) % count]);
    let (data, into) = (turn.slab(len)?, turn.slab(len)?);
    for round in 0..turn.rounds() {
        turn.fill(&data, round)?;
        let (sends, recvs) = ([(&data.view, to, tag)], [(&into.view, from, tag)]);
        let status = match &turn.stream {
            None => turn.comm.exchange(sends, recvs)?[0],
            Some(stream) => {
                let receipts = turn.comm.on(stream).exchange(sends, recvs)?;
                turn.settle()?;
                receipts[0].status()?
            }
        };
        turn.check_message(&into, status, (from, round), len)?;
    }
    Ok(())
}

/// The same among several, from threads: a stream's send to a rank that has deserted could not be called off.
pub fn ring(turn: &mut Turn<'_>) -> Result<()> {
    turn.stream = None;
    turn.together(exchange)
}

/// All send to the first, which takes as many by wildcard as are sure to come, and the rest by name.
pub fn gather(turn: &mut Turn<'_>) -> Result<()> {
    let (tag, len) = (turn.tag(0), turn.len());
    let slab = turn.slab(len)?;
    if !turn.leads() {
        let pending = turn.fill(&slab, 0).and_then(|()| turn.send(&slab, turn.cast[0], tag))?;
        return turn.finish(pending).map(drop);
    }
    let (mut due, mut outcome) = (turn.cast[1..].to_vec(), Ok(()));
    for _ in 1..turn.companions.len() {
        let slab = turn.slab(len)?;
        outcome = outcome.and(turn.comm.recv(&slab.view, ANY, tag).and_then(|status| {
            let place =
                due.iter().position(|&rank| Some(rank) == status.source).expect("a sender that is due");
            turn.check_message(&slab, status, (due.swap_remove(place), 0), len)
        }));
        if turn.pace.timed {
            outcome.clone()?;
        }
    }
    for sender in due {
        let slab = turn.slab(len)?;
        let status = turn.comm.recv(&slab.view, sender, tag);
        outcome = outcome.and(status.and_then(|status| turn.check_message(&slab, status, (sender, 0), len)));
        if turn.pace.timed {
            outcome.clone()?;
        }
    }
    outcome
}

/// Each rank's stream receives from the rank before it, computes, and sends the result on, with no look by the host.
pub fn relay(turn: &mut Turn<'_>) -> Result<()> {
    let stream = turn.any_stream()?;
    let (on, tag, len, place) = (turn.comm.on(&stream), turn.tag(0), turn.len(), turn.place);
    let (input, output) = (turn.contiguous(len)?, turn.contiguous(len)?);
    let (from, to) =
        (place.checked_sub(1).map(|before| turn.cast[before]), turn.cast.get(place + 1).copied());
    if turn.leads() {
        turn.fill(&input, 0)?;
    }
    let receipt = turn.or_desert(on.recv(&input.view, from, tag))?;
    let computed = stream.run((input.view.reads(), output.view.writes()), |(input, output)| {
        output.iter_mut().zip(input).for_each(|(output, input)| *output = input.wrapping_add(1));
    });
    let sent = turn.or_desert(computed.and_then(|()| on.send(&output.view, to, tag)));
    sent.and(turn.unless_deserted(from.as_slice(), |_| receipt.synchronize()))?;
    let mut expected = turn.message(turn.cast[0], 0, len);
    expected.iter_mut().for_each(|byte| *byte = byte.wrapping_add(place as u8));
    turn.check(&input, &expected)?;
    turn.settle()
}

/// Messages of a head and some parts.
pub fn channel(turn: &mut Turn<'_>) -> Result<()> {
    let (peer, head_len, stream) = (turn.peer(), turn.shared.usize(..2000), turn.stream.clone());
    let (channel, order) = (turn.comm.channel(peer, turn.step as u32)?, stream.as_ref().map(Stream::from));
    let lens: Vec<_> = (0..turn.shared.usize(..4)).map(|_| turn.len()).collect();
    let parts = lens.iter().map(|&len| turn.slab(len)).collect::<Result<Vec<_>>>()?;
    for round in 0..turn.rounds() {
        let head = turn.message(turn.cast[0], 4 * round + 3, head_len);
        if turn.leads() {
            parts.iter().enumerate().try_for_each(|(index, part)| turn.fill(part, 4 * round + index))?;
            channel.send(&head, parts.iter().map(|part| ((&part.view).into(), order)))?;
            turn.settle()?;
            continue;
        }
        let mut parcel = channel.recv()?;
        turn.check_bytes(parcel.head(), &head);
        for (index, (part, &len)) in parts.iter().zip(&lens).enumerate() {
            channel.recv_part(&mut parcel, &part.view, order)?.synchronize()?;
            turn.check(part, &turn.message(peer, 4 * round + index, len))?;
        }
    }
    Ok(())
}

/// Waits that nothing answers, and a send that may time out before it is received.
pub fn lapse(turn: &mut Turn<'_>) -> Result<()> {
    let (peer, len) = (turn.peer(), turn.len());
    let hasty = turn.comm.with_timeout(Duration::from_micros(turn.own.u64(1..1500)));
    let (unanswered, late) = (turn.contiguous(len)?, turn.slab(len)?);
    let (into, tag) = (&unanswered.view, turn.tag(2));
    let waited = match (turn.own.u32(..4), &turn.stream) {
        (0, _) => hasty.probe(peer, tag).map(drop),
        (1, _) => hasty.recv_init(into, peer, tag).and_then(|recv| recv.start().and(recv.wait().map(drop))),
        (2, _) => hasty.register(into, Permission::Write, 1).and_then(|region| region.wait(0, 1, peer)),
        (_, Some(stream)) => hasty.on(stream).recv(into, peer, tag).and_then(|_| stream.synchronize()),
        (_, None) => hasty.recv(into, peer, tag).map(drop),
    };
    excuse(Err(waited.expect_err("nothing answers this wait")), ErrorKind::Timeout)?;

    if turn.leads() {
        turn.fill(&late, 0)?;
        let request = turn.comm.isend(&late.view, peer, turn.tag(0))?;
        excuse(request.with_timeout(Duration::from_micros(300)).wait().map(drop), ErrorKind::Timeout)
    } else {
        match turn.comm.recv(&late.view, peer, turn.tag(0)) {
            Ok(status) => turn.check_message(&late, status, (peer, 0), len),
            Err(error) => excuse(Err(error), ErrorKind::Aborted),
        }
    }
}

/// Each end tries to cancel its half of a message, and makes it again if that works.
pub fn retract(turn: &mut Turn<'_>) -> Result<()> {
    let (peer, len, tag) = (turn.peer(), turn.len(), turn.tag(0));
    let (comm, slab, pause) = (turn.comm, turn.slab(len)?, Duration::from_micros(turn.own.u64(..300)));
    turn.leads().then(|| turn.fill(&slab, 0)).transpose()?;
    let mut request =
        if turn.leads() { comm.isend(&slab.view, peer, tag)? } else { comm.irecv(&slab.view, peer, tag)? };
    thread::sleep(pause);
    let is_cancelled = request.cancel();
    if turn.leads() {
        if is_cancelled {
            let second = turn.slab(len)?;
            turn.fill(&second, 1).and_then(|()| comm.send(&second.view, peer, tag))?;
        } else {
            request.wait()?;
        }
        return comm.send(&[u8::from(is_cancelled)], peer, turn.tag(1));
    }
    let status = match is_cancelled {
        true => turn.check(&slab, &[]).and_then(|()| comm.recv(&slab.view, peer, tag)),
        false => request.wait(),
    }?;
    let mut index = [0u8];
    comm.recv(&mut index, peer, turn.tag(1))?;
    turn.check_message(&slab, status, (peer, index[0].into()), len)
}

fn excuse(outcome: Result<()>, kind: ErrorKind) -> Result<()> {
    outcome.or_else(|error| if error.kind() == kind { Ok(()) } else { Err(error) })
}
