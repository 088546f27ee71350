//! Draws programs. Many can deadlock: the reference sorts those out.

use streamwire_proto::ring::INLINE_LIMIT;
use streamwire_proto::route::{Local, Memory, Policy, Reach, Reason};

use crate::program::{Call, Lane, MAX_RANKS, MEMORIES, Message, Op, Program, Rank, Verb};
use crate::reference::matches_as_written;
use crate::rng::Rng;

const LANES: [Lane; 4] = [Lane::Host, Lane::Cpu, Lane::Cuda(0), Lane::Cuda(1)];

/// How often, in percent, a program departs from long messages between plain device buffers on one stream.
/// Those park the most queues, and would hardly ever meet in one program if every choice were uniform.
struct Variety {
    links: usize,
    engines: usize,
    lanes: usize,
    buffers: usize,
    lengths: usize,
}

pub fn program(rng: &mut Rng, strict: bool) -> Program {
    let [links, engines, lanes, buffers, lengths] = std::array::from_fn(|_| rng.pick(&[0, 25, 60, 100]));
    let mut variety = Variety { links, engines, lanes, buffers, lengths };
    // An inline message takes several rare choices at once.
    let mostly_host = rng.percent(15);
    if mostly_host {
        (variety.buffers, variety.lengths) = (100, 100);
    }
    let plain_lane = if mostly_host { Lane::Host } else { Lane::Cuda(0) };
    let size = 2 + rng.below(MAX_RANKS - 1);
    let mut program = Program {
        policy: Policy::new(rng.pick(&[0, 64, 8192, 8192, 1 << 20]), strict),
        ranks: (0..size).map(|_| Rank { no_sm: rng.percent(variety.engines / 2), calls: vec![] }).collect(),
        links: draw_links(rng, size, &variety),
        messages: vec![],
    };
    let usual_lanes: Vec<_> =
        (0..size).map(|_| if rng.percent(variety.lanes) { rng.pick(&LANES) } else { plain_lane }).collect();
    for _ in 0..1 + rng.below(4) {
        let first = program.messages.len();
        for _ in 0..1 + rng.below(5) {
            let message = draw_message(rng, &program, &variety);
            program.messages.push(message);
        }
        for (rank, &usual) in usual_lanes.iter().enumerate() {
            let ops =
                program.ops().filter(|&op| op.message() >= first && program.rank_of(op) == rank).collect();
            let lane = |rng: &mut Rng| if rng.percent(variety.lanes / 2) { rng.pick(&LANES) } else { usual };
            add_round(rng, &mut program.ranks[rank].calls, ops, lane);
        }
    }
    program.ranks.iter_mut().for_each(|rank| put_off_waits(rng, &mut rank.calls));
    loosen_matching(rng, &mut program);
    program
}

fn draw_links(rng: &mut Rng, size: usize, variety: &Variety) -> Vec<Vec<Reach>> {
    let hosts: Vec<_> = (0..size).map(|_| rng.percent(variety.links / 4)).collect();
    let mut link = |owner: usize, peer: usize| {
        if hosts[owner] != hosts[peer] {
            return Reach::none(Reason::OtherHost);
        }
        let mut lacks =
            |reason| if owner != peer && rng.percent(variety.links / 3) { Err(reason) } else { Ok(()) };
        let (pageable, device_read) = (lacks(Reason::NoSingleCopy), lacks(Reason::NoPeerAccess));
        Reach {
            shared: Ok(()),
            pageable,
            device_read,
            device_write: device_read.and(lacks(Reason::NoPeerAccess)),
        }
    };
    (0..size).map(|owner| (0..size).map(|peer| link(owner, peer)).collect()).collect()
}

fn draw_message(rng: &mut Rng, program: &Program, variety: &Variety) -> Message {
    let size = program.ranks.len();
    let from = rng.below(size);
    let to = if rng.percent(6) { from } else { (from + 1 + rng.below(size - 1)) % size };
    let (eager, inline) = (program.policy.eager_limit, INLINE_LIMIT as u64);
    let len = match rng.percent(variety.lengths).then(|| rng.below(10)) {
        None => eager + 1,
        Some(0..3) => rng.pick(&[0, 1, 16, inline, inline + 1]),
        Some(3..7) => rng.pick(&[eager.saturating_sub(1), eager, eager, eager + 1]),
        Some(7..9) => rng.pick(&[512 << 10, (512 << 10) + 1, 1 << 20, (1 << 20) + 4097]),
        Some(_) => rng.pick(&[3 << 20, (9 << 20) + 5]),
    };
    let spare = if rng.percent(30) { rng.pick(&[1, eager + 1, 2 << 20, 11 << 20]) } else { 0 };
    let mut buffer = |len| Local {
        memory: if rng.percent(variety.buffers) { rng.pick(&MEMORIES) } else { Memory::Device },
        len,
        lendable: if rng.percent(variety.buffers / 4) {
            Err(rng.pick(&[Reason::NotExportable, Reason::MappingLimit]))
        } else {
            Ok(())
        },
    };
    Message::new(from, to, program.messages.len() as u32, buffer(len), buffer(len + spare))
}

/// Appends calls for one rank's share of a few messages.
fn add_round(rng: &mut Rng, calls: &mut Vec<Call>, mut ops: Vec<Op>, lane: impl Fn(&mut Rng) -> Lane) {
    let style = rng.below(10);
    // Blocking calls are safe if all ranks take the messages in one order, so that order is mostly kept.
    if style < 7 || rng.percent(25) {
        rng.shuffle(&mut ops);
    }
    if style < 3 && !ops.is_empty() {
        ops.sort_by_key(|op| !op.is_send());
        calls.push(Call { lane: lane(rng), verb: Verb::Exchange(ops) });
        return;
    }
    let mut waits = vec![];
    for op in ops {
        let lane = lane(rng);
        if style < 6 || (style < 8 && rng.percent(60)) {
            calls.push(Call { lane, verb: Verb::Start(op) });
            waits.push(Call { lane, verb: Verb::Wait(op) });
        } else {
            calls.push(Call { lane, verb: Verb::Blocking(op) });
        }
    }
    rng.shuffle(&mut waits);
    calls.append(&mut waits);
}

/// Moves some waits past later calls, so that rounds overlap.
fn put_off_waits(rng: &mut Rng, calls: &mut [Call]) {
    let chance = rng.pick(&[0, 20, 70]);
    for position in (0..calls.len()).rev() {
        if matches!(calls[position].verb, Verb::Wait(_)) && rng.percent(chance) {
            let end = position + rng.below(calls.len() - position);
            calls[position..=end].rotate_left(1);
        }
    }
}

/// Reuses tags and adds wildcards, wherever that leaves every receive with the same message.
fn loosen_matching(rng: &mut Rng, program: &mut Program) {
    for index in 0..program.messages.len() {
        let before = program.messages[index];
        let message = &mut program.messages[index];
        if rng.percent(50) {
            (message.key.context, message.key.tag) = (rng.below(2) as u32, 0);
            (message.pattern.context, message.pattern.tag) = (message.key.context, Some(0));
        }
        message.pattern.source.take_if(|_| rng.percent(25));
        message.pattern.tag.take_if(|_| rng.percent(25));
        if !matches_as_written(program, before.to) {
            program.messages[index] = before;
        }
    }
}
