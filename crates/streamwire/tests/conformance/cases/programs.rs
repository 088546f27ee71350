//! Under `progress=strict`, every program that is safe under MPI finishes.

use streamwire::{Config, Progress};

use crate::kit::*;

const MESSAGES: usize = 16;

pub fn cases() -> Vec<Case> {
    let strict = |config: &mut Config| config.progress = Progress::Strict;
    vec![case!(random_safe_programs_finish).ranks(4).configure(strict)]
}

#[derive(Clone, Copy, Debug)]
struct Message {
    /// The sender and the receiver.
    ranks: [usize; 2],
    ends: [End; 2],
    /// For each end that is nonblocking, how many later messages start before its wait.
    lags: [usize; 2],
    tag: u32,
    len: usize,
}

/// Each rank makes its calls in the order of this list, and waits for a message only after starting it. So the
/// oldest unfinished message is always started at both ends, and the program needs no buffering.
fn program(rank: &Rank, seed: u64) -> Vec<Message> {
    let (mut dice, size) = (Dice(seed), rank.size());
    let orders: Vec<_> = (0..size).map(|_| dice.pick(rank.orders())).collect();
    let message = |_| {
        let sender = dice.below(size);
        let ranks = [sender, (sender + 1 + dice.below(size - 1)) % size];
        Message {
            ranks,
            ends: ranks.map(|own| End {
                order: orders[own],
                kind: dice.pick(rank.kinds()),
                blocking: dice.below(3) == 0,
            }),
            lags: ranks.map(|_| dice.below(6)),
            tag: dice.below(2) as u32,
            len: dice.pick(&[1, INLINE, EAGER, 20_000, LONG]),
        }
    };
    (0..MESSAGES).map(message).collect()
}

fn random_safe_programs_finish(rank: &Rank) -> Outcome {
    for seed in 0..rank.rounds(if rank.setup.gpu() { 30 } else { 100 }) as u64 {
        let mut parts = Vec::new();
        for (index, message) in program(rank, seed).into_iter().enumerate() {
            let Some(side) = message.ranks.iter().position(|&own| own == rank.rank()) else { continue };
            let buffer =
                rank.filled(message.ends[side].kind, message.len, (index + side * MESSAGES) as u32)?;
            parts.push((index, message, side, buffer));
        }
        rank.trying((seed, parts.iter().map(|part| part.1).collect::<Vec<_>>()));
        rank.side.meet()?;
        let mut open = Vec::new();
        for (index, Message { ranks, ends, lags, tag, .. }, side, buffer) in &parts {
            let caller = rank.at(ends[*side]);
            let pending = if *side == 0 {
                caller.send(buffer, ranks[1], *tag)?
            } else {
                caller.recv(buffer, ranks[0], *tag)?
            };
            open.push((index + lags[*side], pending));
            open.extract_if(.., |(due, _)| *due <= *index).try_for_each(|(_, pending)| pending.wait())?;
        }
        open.into_iter().try_for_each(|(_, pending)| pending.wait())?;
        rank.orders().iter().try_for_each(|&order| rank.drain(order))?;
        parts.iter().try_for_each(|(index, _, _, buffer)| assert_holds(buffer, *index as u32))?;
        rank.side.meet()?;
    }
    Ok(())
}
