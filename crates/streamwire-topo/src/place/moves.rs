//! The small changes by which the search gets from one choice to the next.

use std::rc::Rc;

use fastrand::Rng;

use super::model::{Choice, Model};
use super::seeds::alike;
use super::shape::End;

pub(super) const MAX_LEVEL: u32 = 16;

/// A random neighbour of `choice`, which may be the same.
pub(super) fn neighbour(model: &Model<'_>, choice: &Choice, random: &mut Rng) -> Choice {
    let (mut next, stages) = (choice.clone(), model.stages.len());
    let (stage, other) = (random.usize(..stages), random.usize(..stages));
    let graph = model.spans.partition_point(|span| span.end <= stage);
    let (own, eligible) = (&choice.devices[stage], &model.eligible[stage]);
    let device = eligible[random.usize(..eligible.len())];
    let new: Vec<_> = match random.u8(..8) {
        0..3 if model.stages[stage].split => toggled(own, device),
        3 if model.stages[stage].split => alike(model, eligible.iter().copied(), device),
        4 | 5 => partner(model, graph, stage, random)
            .map_or(vec![device], |partner| choice.devices[partner].to_vec()),
        _ => vec![device],
    };
    match random.u8(..16) {
        0..6 => assign(model, &mut next, stage, &new),
        6..9 => {
            assign(model, &mut next, stage, &choice.devices[other]);
            assign(model, &mut next, other, own);
        }
        9 => {
            assign(model, &mut next, stage, &new);
            assign(model, &mut next, other, own);
        }
        10 => {
            assign(model, &mut next, stage, &new);
            partner(model, graph, stage, random)
                .into_iter()
                .for_each(|partner| assign(model, &mut next, partner, &new));
        }
        11 | 12 => {
            let merged = model.spans[graph].clone().filter(|&merged| choice.devices[merged] == *own);
            merged.for_each(|merged| assign(model, &mut next, merged, &new));
        }
        13 | 14 => next = exchanged(model, choice, own[random.usize(..own.len())], device),
        _ => next.levels[graph] = next.levels[graph].saturating_add_signed(random.i32(-2..=2)).min(MAX_LEVEL),
    }
    // New devices may need other chunks to fit, or to pay.
    if random.u8(..8) == 0 {
        next.levels[graph] = random.u32(..=MAX_LEVEL);
    }
    next
}

/// A set with `device` if it lacks it, and otherwise without.
pub(super) fn toggled(set: &[usize], device: usize) -> Vec<usize> {
    let kept = set.iter().copied().filter(|&kept| kept != device);
    kept.chain((!set.contains(&device)).then_some(device)).collect()
}

/// Moves each of two devices' stages to the other.
pub(super) fn exchanged(model: &Model<'_>, choice: &Choice, a: usize, b: usize) -> Choice {
    let mut next = choice.clone();
    for (stage, set) in
        choice.devices.iter().enumerate().filter(|(_, set)| set.contains(&a) != set.contains(&b))
    {
        let swap = |&device: &usize| if device == a || device == b { a + b - device } else { device };
        assign(model, &mut next, stage, &set.iter().map(swap).collect::<Vec<_>>());
    }
    next
}

/// Gives a stage as much of `devices` as it may have, if that is any.
pub(super) fn assign(model: &Model<'_>, choice: &mut Choice, stage: usize, devices: &[usize]) {
    let most = if model.stages[stage].split {
        model.graphs[model.spans.partition_point(|span| span.end <= stage)].most_chunks
    } else {
        1
    };
    let allowed =
        devices.iter().copied().filter(|device| model.eligible[stage].binary_search(device).is_ok());
    let mut set: Vec<_> = allowed.take(most).collect();
    set.sort_unstable();
    if !set.is_empty() {
        choice.devices[stage] = Rc::from(set);
    }
}

/// A stage at the other end of one of a stage's flows.
fn partner(model: &Model<'_>, graph: usize, stage: usize, random: &mut Rng) -> Option<usize> {
    let (shape, first) = (&model.graphs[graph], model.spans[graph].start);
    let (flows, side) = if random.bool() { (&shape.inputs, 0) } else { (&shape.outputs, 1) };
    match shape.ends[*random.choice(&flows[stage - first])?][side] {
        End::Stage(other) => Some(first + other),
        End::Outside(_) => None,
    }
}
