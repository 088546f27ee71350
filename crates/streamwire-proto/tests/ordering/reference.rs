//! What a program should do, worked out without the code under test.
//!
//! A rank's calls count as one sequence, whichever streams they are on: streams may share a hardware queue.

use crate::program::{Message, Op, Program, Rank, Verb};

/// Advances ranks for as long as `passes(rank, positions)`, and says whether all get to their `ends`.
fn all_finish(ends: &[usize], passes: impl Fn(usize, &[usize]) -> bool) -> bool {
    let mut at = vec![0; ends.len()];
    while let Some(rank) = (0..ends.len()).find(|&rank| at[rank] < ends[rank] && passes(rank, &at)) {
        at[rank] += 1;
    }
    at == ends
}

/// Each blocking call, exchange, and run of nonblocking calls.
fn groups(rank: &Rank) -> Vec<Vec<Op>> {
    rank.calls
        .chunk_by(|one, next| matches!((&one.verb, &next.verb), (Verb::Start(_), Verb::Start(_))))
        .map(|calls| calls.iter().flat_map(|call| call.starts()).copied().collect())
        .collect()
}

/// Whether the program finishes if each group blocks until all groups that messages link it to, transitively,
/// have been reached. A `buffered` message links its receiver to its sender, but not the other way round.
pub fn finishes_in_groups(program: &Program, buffered: impl Fn(usize) -> bool) -> bool {
    let groups: Vec<_> = program.ranks.iter().map(groups).collect();
    let mut group_of = vec![(0, 0); 2 * program.messages.len()];
    for (rank, groups) in groups.iter().enumerate() {
        for (position, ops) in groups.iter().enumerate() {
            ops.iter().for_each(|op| group_of[op.index()] = (rank, position));
        }
    }
    all_finish(&groups.iter().map(Vec::len).collect::<Vec<_>>(), |rank, at| {
        let mut linked = vec![(rank, at[rank])];
        let mut visited = 0;
        while let Some(&(rank, position)) = linked.get(visited) {
            visited += 1;
            for op in groups[rank][position].iter().filter(|op| !(op.is_send() && buffered(op.message()))) {
                let group = group_of[op.other_end().index()];
                if !linked.contains(&group) {
                    linked.push(group);
                }
            }
        }
        linked.iter().all(|&(rank, position)| position <= at[rank])
    })
}

/// Whether the program finishes under MPI, where an operation completes once its other end has been started.
/// A program is safe if it does so with no send `buffered`.
pub fn finishes_under_mpi(program: &Program, buffered: bool) -> bool {
    let mut started_by = vec![0; 2 * program.messages.len()];
    for (position, call) in program.ranks.iter().flat_map(|rank| rank.calls.iter().enumerate()) {
        call.starts().iter().for_each(|op| started_by[op.index()] = position);
    }
    all_finish(&program.ranks.iter().map(|rank| rank.calls.len()).collect::<Vec<_>>(), |rank, at| {
        program.ranks[rank].calls[at[rank]].awaits().iter().all(|op| {
            let other = op.other_end();
            (buffered && op.is_send()) || started_by[other.index()] <= at[program.rank_of(other)]
        })
    })
}

/// Whether every receive of `rank` gets its own message, however the ranks are timed.
pub fn matches_as_written(program: &Program, rank: usize) -> bool {
    let started = |rank: usize| program.ranks[rank].calls.iter().flat_map(|call| call.starts());
    let mut unmatched: Vec<(usize, &Message)> = (0..program.ranks.len())
        .flat_map(started)
        .filter(|op| op.is_send())
        .map(|op| (op.message(), &program.messages[op.message()]))
        .filter(|(_, message)| message.to == rank)
        .collect();
    started(rank).filter(|op| !op.is_send()).all(|op| {
        let Message { from, pattern, .. } = program.messages[op.message()];
        let racy = unmatched.iter().any(|(_, other)| other.from != from && pattern.accepts(other.key));
        let oldest = unmatched.iter().position(|(_, other)| pattern.accepts(other.key));
        !racy && oldest.is_some_and(|oldest| unmatched.remove(oldest).0 == op.message())
    })
}
