//! Steps of all ranks: collectives, and derived communicators.

use streamwire::{ANY, Comm, CpuStream, Op, Result};

use super::turn::Turn;

/// One collective, which has to end on every rank whatever happens to any.
pub fn collective(turn: &mut Turn<'_>) -> Result<()> {
    let (members, stream) = (Vec::from_iter(0..turn.comm.size()), turn.stream.clone());
    run_one(turn, turn.comm, &members, stream.as_ref())
}

/// `members` are the job's ranks that `comm` has, in its order.
fn run_one(turn: &mut Turn<'_>, comm: &Comm, members: &[usize], stream: Option<&CpuStream>) -> Result<()> {
    let (kind, len, root) = (turn.shared.u32(..4), turn.len().min(400_000), turn.shared.usize(..60));
    let (on, root) = (stream.map(|stream| comm.on(stream)), root % members.len());
    let (mine, all) = (turn.contiguous(len)?, turn.contiguous(len * members.len())?);
    let inputs: Vec<_> = members.iter().map(|&rank| turn.message(rank, 0, len)).collect();
    turn.fill(&mine, 0)?;
    let data = &mine.view;
    let (result, expected) = match kind {
        0 => {
            on.map_or_else(|| comm.allreduce(data, Op::Sum), |on| on.allreduce(data, Op::Sum))?;
            let sum = |index: usize| inputs.iter().fold(0u8, |sum, input| sum.wrapping_add(input[index]));
            (&mine, (0..len).map(sum).collect())
        }
        1 => {
            on.map_or_else(|| comm.broadcast(data, root), |on| on.broadcast(data, root))?;
            (&mine, inputs[root].clone())
        }
        2 => {
            on.map_or_else(|| comm.allgather(data, &all.view), |on| on.allgather(data, &all.view))?;
            (&all, inputs.concat())
        }
        _ => {
            on.map_or_else(|| comm.barrier(), |on| on.barrier())?;
            (&all, Vec::new())
        }
    };
    turn.settle()?;
    turn.check(result, &expected)
}

/// Makes a communicator, and runs a collective and a ring of wildcards on it.
pub fn derive(turn: &mut Turn<'_>) -> Result<()> {
    turn.stream = None;
    turn.together(on_derived)
}

fn on_derived(turn: &mut Turn<'_>) -> Result<()> {
    let (own, colors, len) = (turn.comm.rank(), turn.shared.usize(..3), turn.len());
    let (derived, members): (_, Vec<_>) = match colors {
        0 => (turn.comm.dup()?, (0..turn.comm.size()).collect()),
        _ => (
            turn.comm.split((own % colors) as u32, turn.place as i64)?.expect("every rank has a color"),
            turn.cast.iter().copied().filter(|rank| rank % colors == own % colors).collect(),
        ),
    };
    let (place, count) = (derived.rank(), derived.size());
    assert_eq!((members[place], members.len()), (own, count), "a wrong communicator");
    run_one(turn, &derived, &members, None)?;

    let (data, into, from) = (turn.slab(len)?, turn.slab(len)?, (place + count - 1) % count);
    turn.fill(&data, 1)?;
    let status = derived.exchange([(&data.view, (place + 1) % count, 7)], [(&into.view, ANY, ANY)])?[0];
    assert_eq!((status.source, status.tag, status.nbytes), (Some(from), 7, len), "a wrong status");
    turn.check(&into, &turn.message(members[from], 1, len))?;
    derived.close()
}
