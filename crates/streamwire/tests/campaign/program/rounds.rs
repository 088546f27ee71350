//! Steps of persistent requests and halo plans.

use streamwire::{Border, Comm, Field, Halo, Persistent, Result, Stencil};

use super::turn::Turn;
use crate::ledger::until;

impl Turn<'_> {
    fn start(&self, request: &Persistent) -> Result<()> {
        self.stream.as_ref().map_or_else(|| request.start(), |stream| self.comm.on(stream).start(request))
    }

    fn wait(&self, request: &Persistent) -> Result<()> {
        match &self.stream {
            Some(stream) => self.comm.on(stream).wait(request).and_then(|()| self.settle()),
            None => request.wait().map(drop),
        }
    }

    /// One round of a plan.
    fn swap(&self, comm: &Comm, halo: &Halo, may_queue: bool) -> Result<()> {
        match self.stream.as_ref().filter(|_| may_queue).map(|stream| comm.on(stream)) {
            Some(on) => on.start_all(halo).and_then(|()| on.wait_all(halo)).and_then(|()| self.settle()),
            None => halo.start().and_then(|()| halo.wait()),
        }
    }
}

/// A persistent request in each direction.
pub fn persistent(turn: &mut Turn<'_>) -> Result<()> {
    let (peer, tag, len) = (turn.peer(), turn.tag(0), turn.len());
    let (data, into) = (turn.slab(len)?, turn.slab(len)?);
    let (send, recv) =
        (turn.comm.send_init(&data.view, peer, tag)?, turn.comm.recv_init(&into.view, peer, tag)?);
    if turn.own.bool() {
        streamwire::match_all([&send, &recv])?;
    }
    for round in 0..turn.rounds() {
        turn.fill(&data, round)?;
        turn.start(&recv)?;
        turn.start(&send)?;
        turn.wait(&recv)?;
        turn.check(&into, &turn.message(peer, round, len))?;
        turn.wait(&send)?;
    }
    Ok(())
}

/// The ends have different numbers of partitions, which are marked in any order and checked as they arrive.
pub fn partitioned(turn: &mut Turn<'_>) -> Result<()> {
    let (peer, tag, len) = (turn.peer(), turn.tag(0), turn.len().next_multiple_of(12));
    let (slab, count) = (turn.contiguous(len)?, [1, 2, 3, 4, 6, 12][turn.own.usize(..6)]);
    let request = match turn.leads() {
        true => turn.comm.psend_init(&slab.view, count, peer, tag)?,
        false => turn.comm.precv_init(&slab.view, count, peer, tag)?,
    };
    let (stream, mut order) = (turn.stream.clone(), Vec::from_iter(0..count));
    let on = stream.as_ref().map(|stream| turn.comm.on(stream));
    for round in 0..turn.rounds() {
        let message = turn.message(turn.cast[0], round, len);
        turn.own.shuffle(&mut order);
        if turn.leads() {
            slab.view.copy_from(&message)?;
            turn.start(&request)?;
            if turn.own.bool() {
                on.map_or_else(|| request.prepare(), |on| on.prepare(&request))?;
            }
            for &partition in &order {
                on.map_or_else(|| request.pready(partition), |on| on.pready(&request, partition))?;
            }
            turn.wait(&request)?;
            continue;
        }
        turn.start(&request)?;
        // Polling has no timeout.
        if on.is_some() || !turn.pace.timed {
            match on {
                Some(on) => on.parrived(&request, order[0]).and_then(|()| turn.settle())?,
                None => {
                    let mut arrived = Ok(false);
                    until(|| {
                        arrived = request.parrived(order[0]);
                        !matches!(arrived, Ok(false))
                    });
                    arrived?;
                }
            }
            let part = order[0] * len / count..(order[0] + 1) * len / count;
            turn.check_bytes(&slab.view.slice(part.clone())?.to_vec()?, &message[part]);
        }
        turn.wait(&request)?;
        turn.check(&slab, &message)?;
    }
    Ok(())
}

/// A halo plan with one neighbour.
pub fn border(turn: &mut Turn<'_>) -> Result<()> {
    let (peer, tag, len) = (turn.peer(), turn.tag(0), turn.len());
    let (data, into) = (turn.slab(len)?, turn.slab(len)?);
    let halo = turn.comm.halo_of([Border::new(peer).send(&data.view, tag).recv(&into.view, tag)])?;
    for round in 0..turn.rounds() {
        turn.fill(&data, round)?;
        turn.swap(turn.comm, &halo, true)?;
        turn.check(&into, &turn.message(peer, round, len))?;
    }
    Ok(())
}

/// A periodic grid of all ranks, each of which has a square of bytes.
pub fn halo(turn: &mut Turn<'_>) -> Result<()> {
    turn.together(on_a_grid)
}

fn on_a_grid(turn: &mut Turn<'_>) -> Result<()> {
    let (inner, width) = (turn.shared.usize(8..200), turn.shared.usize(1..8));
    let side = inner + 2 * width;
    // Plans meet in the order in which they are made, which one that has failed would upset.
    let (comm, field) = (turn.comm.dup()?, turn.allocate(side * side)?);
    let grid = comm.grid(&[0, 0], true)?;
    let halo = comm.halo(&[Field::new(&field, &[side, side])?], &grid, width, Stencil::Corners)?;
    // Where an index along an axis is at home: at which offset in the grid, and at which index there.
    let home = |index: usize| match index {
        _ if index < width => (-1, index + inner),
        _ if index < width + inner => (0, index),
        _ => (1, index - inner),
    };
    for round in 0..=turn.rounds() {
        let blocks: Vec<_> = (0..comm.size()).map(|rank| turn.message(rank, round, side * side)).collect();
        field.copy_from(&blocks[comm.rank()])?;
        // Only once the plans have met does a neighbour that drops its own end a stream's wait.
        turn.swap(&comm, &halo, round > 0)?;
        let mut expected = Vec::with_capacity(side * side);
        for (down, row) in (0..side).map(home) {
            for (start, len) in [(0, width), (width, inner), (width + inner, width)] {
                let (right, column) = home(start);
                let owner = grid.neighbour(&[down, right])?.expect("the grid is periodic");
                expected.extend_from_slice(&blocks[owner][row * side + column..][..len]);
            }
        }
        turn.check_bytes(&field.to_vec()?, &expected);
    }
    Ok(())
}
