//! A step of puts, gets and signals.

use streamwire::{KEY_LEN, Permission, Result};

use super::turn::Turn;

/// In each round the guest gets the first half of the owner's region and puts the second, and the owner says when it has
/// checked that and written the first half anew.
pub fn region(turn: &mut Turn<'_>) -> Result<()> {
    let (len, rounds) = (turn.len(), turn.rounds());
    if turn.leads() { own(turn, len, rounds) } else { visit(turn, len, rounds) }
}

fn own(turn: &mut Turn<'_>, len: usize, rounds: usize) -> Result<()> {
    let (comm, guest, memory) = (turn.comm, turn.peer(), turn.allocate(2 * len)?);
    let region = comm.register(&memory, Permission::ReadWrite, 2)?;
    for round in 0..rounds {
        memory.slice(..len)?.copy_from(&turn.message(comm.rank(), round, len))?;
        comm.send(region.key(), guest, turn.tag(0))?;
        match &turn.stream {
            None => region.wait(round % 2, 1, guest)?,
            Some(stream) => comm.on(stream).wait_signal(&region, round % 2, 1, guest)?,
        }
        turn.settle()?;
        turn.check_bytes(&memory.slice(len..)?.to_vec()?, &turn.message(guest, round, len));
    }
    // The guest's last flush comes before this.
    comm.recv(&mut [0u8; 0], guest, turn.tag(1))?;
    region.close()
}

fn visit(turn: &mut Turn<'_>, len: usize, rounds: usize) -> Result<()> {
    let (comm, owner, mut key) = (turn.comm, turn.peer(), [0; KEY_LEN]);
    let (data, into) = (turn.slab(len)?, turn.slab(len)?);
    comm.recv(&mut key, owner, turn.tag(0))?;
    let remote = comm.attach(&key)?;
    for round in 0..rounds {
        if round > 0 {
            comm.recv(&mut key, owner, turn.tag(0))?;
        }
        turn.fill(&data, round)?;
        let (signal, apart) = (round % 2, turn.own.bool());
        match turn.stream.as_ref().map(|stream| comm.on(stream)) {
            None => {
                remote.get(&into.view, 0)?;
                match apart {
                    true => remote.put(&data.view, len).and_then(|()| remote.signal(signal))?,
                    false => remote.put_signal(&data.view, len, signal)?,
                }
            }
            Some(on) => {
                on.get(&remote, &into.view, 0)?;
                match apart {
                    true => on.put(&remote, &data.view, len).and_then(|()| on.signal(&remote, signal))?,
                    false => on.put_signal(&remote, &data.view, len, signal)?,
                }
            }
        }
        turn.settle()?;
        turn.check(&into, &turn.message(owner, round, len))?;
    }
    remote.flush()?;
    comm.send(&[0u8; 0], owner, turn.tag(1))
}
