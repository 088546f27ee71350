//! Small programs of two ranks, over every combination of memory, order and engine.

use streamwire_proto::route::{Local, Memory, Path, Policy, Reach, Reason};

use crate::program::Op::{Recv, Send};
use crate::program::Verb::{Blocking, Start, Wait};
use crate::program::{Call, Lane, MEMORIES, Message, Program, Rank, Verb};
use crate::reference::{finishes_in_groups, finishes_under_mpi};
use crate::world::{Actor, Fabric, Outcome, Queues, World};

const EAGER: u64 = 8192;
const LONG: u64 = (1 << 20) + 1;

/// How one rank makes all its calls.
#[derive(Clone, Copy)]
struct Setup {
    memory: Memory,
    lane: Lane,
    no_sm: bool,
}

const ON_STREAM: Setup = Setup { memory: Memory::Device, lane: Lane::Cuda(0), no_sm: false };

fn setups() -> impl Iterator<Item = [Setup; 2]> {
    let one = || {
        let lanes = |memory| [Lane::Host, Lane::Cpu, Lane::Cuda(0)].map(|lane| (memory, lane));
        let engines = |(memory, lane)| [false, true].map(|no_sm| Setup { memory, lane, no_sm });
        MEMORIES.into_iter().flat_map(lanes).flat_map(engines)
    };
    one().flat_map(move |first| one().map(move |second| [first, second]))
}

/// Each message is given as its sender, its receiver and its length. Its tag is its index.
fn program(setups: [Setup; 2], messages: &[(usize, usize, u64)], verbs: [&[Verb]; 2]) -> Program {
    let local = |rank: usize, len| Local { memory: setups[rank].memory, len, lendable: Ok(()) };
    let rank = |(Setup { lane, no_sm, .. }, verbs): (Setup, &[Verb])| Rank {
        no_sm,
        calls: verbs.iter().map(|verb| Call { lane, verb: verb.clone() }).collect(),
    };
    let message = |(&(from, to, len), tag)| Message::new(from, to, tag, local(from, len), local(to, len));
    Program {
        policy: Policy::new(EAGER, false),
        ranks: setups.into_iter().zip(verbs).map(rank).collect(),
        links: vec![vec![Reach::FULL; 2]; 2],
        messages: messages.iter().zip(0..).map(message).collect(),
    }
}

/// Whether any of a few orderings hangs. None may fault.
fn can_hang(fabric: &mut Fabric, program: &Program, queues: Queues) -> bool {
    (0..32).any(|seed| match World::new(fabric, program, queues, seed).run() {
        Outcome::Faulted(fault) => panic!("{fault}\n{program}"),
        outcome => outcome == Outcome::Hung,
    })
}

fn crossed_tags(setups: [Setup; 2], len: u64) -> Program {
    let (sends, receives) = ([Blocking(Send(0)), Blocking(Send(1))], [Blocking(Recv(1)), Blocking(Recv(0))]);
    program(setups, &[(0, 1, len), (0, 1, len)], [&sends, &receives])
}

#[test]
fn eager_sends_finish_while_their_receiver_stands_still() {
    let mut fabric = Fabric::new();
    let no_ipc = Err(Reason::NoPeerAccess);
    let reaches = [
        Reach::FULL,
        Reach::none(Reason::OtherHost),
        Reach { device_read: no_ipc, device_write: no_ipc, ..Reach::FULL },
    ];
    let sizes = [(0, 0), (16, LONG), (EAGER, EAGER), (EAGER, LONG)];
    for (setups, reach) in setups().flat_map(|setups| reaches.map(|reach| (setups, reach))) {
        for ((len, capacity), receiver_calls) in
            sizes.into_iter().flat_map(|size| [(size, false), (size, true)])
        {
            let mut program = crossed_tags(setups, len);
            (program.links[0][1], program.links[1][0]) = (reach, reach);
            program.messages.iter_mut().for_each(|message| message.recv.len = capacity);
            let mut world = World::new(&mut fabric, &program, Queues::One, len);
            world.run_only(|rank, actor| receiver_calls && (rank, actor) == (1, Actor::Host)).unwrap();
            world.run_only(|rank, _| rank == 0).unwrap();
            assert!(world.is_through(0), "{}", world.report());
            assert_eq!(world.run(), Outcome::Finished, "{}", world.report());
        }
    }
}

#[test]
fn a_direct_pair_moves_its_data_before_either_wait() {
    let mut fabric = Fabric::new();
    for (setups, first) in setups().flat_map(|setups| [(setups, 0), (setups, 1)]) {
        // The receiver's GPU cannot be called on later, nor be written to without kernels at both ends.
        let direct = match setups.map(|setup| setup.memory) {
            [Memory::Pageable, Memory::Device] | [Memory::Device, Memory::Pageable] => false,
            [_, Memory::Device] => first == 0 || !setups.iter().any(|setup| setup.no_sm),
            [Memory::Device, Memory::Shared] => first == 0,
            _ => true,
        };
        let program = program(setups, &[(0, 1, LONG)], [&[Start(Send(0))], &[Start(Recv(0))]]);
        let mut waited = program.clone();
        for (rank, op) in waited.ranks.iter_mut().zip([Send(0), Recv(0)]) {
            rank.calls.push(Call { lane: rank.calls[0].lane, verb: Wait(op) });
        }
        for queues in Queues::ALL {
            let mut world = World::new(&mut fabric, &program, queues, 0);
            world.run_only(|rank, actor| (rank, actor) == (first, Actor::Host)).unwrap();
            world.run_only(|_, _| true).unwrap();
            let transfer = &world.transfers[0];
            assert_eq!(transfer.path == Some(Path::Direct), direct, "{}", world.report());
            assert!(!direct || transfer.data.has_arrived(), "{}", world.report());
            world.program = &waited;
            assert_eq!(world.run(), Outcome::Finished, "{}", world.report());
        }
    }
}

#[test]
fn a_rank_can_send_to_itself_in_any_order() {
    let mut fabric = Fabric::new();
    let orders: [&[Verb]; 3] = [
        &[Blocking(Send(0)), Blocking(Recv(0))],
        &[Start(Send(0)), Blocking(Recv(0)), Wait(Send(0))],
        &[Start(Recv(0)), Blocking(Send(0)), Wait(Recv(0))],
    ];
    for ([sender, receiver], verbs) in setups().flat_map(|setups| orders.map(|verbs| (setups, verbs))) {
        let mut program = program([sender; 2], &[(0, 0, LONG)], [verbs, &[]]);
        program.messages[0].recv.memory = receiver.memory;
        for call in &mut program.ranks[0].calls {
            if matches!(call.verb, Blocking(Recv(_)) | Start(Recv(_)) | Wait(Recv(_))) {
                call.lane = receiver.lane;
            }
        }
        for (queues, seed) in Queues::ALL.into_iter().zip(0..) {
            let mut world = World::new(&mut fabric, &program, queues, seed);
            assert_eq!(world.run(), Outcome::Finished, "{}", world.report());
        }
    }
}

#[test]
fn crossed_tags_hang_just_past_the_eager_limit() {
    let mut fabric = Fabric::new();
    for queues in Queues::ALL {
        assert!(!can_hang(&mut fabric, &crossed_tags([ON_STREAM; 2], EAGER), queues));
        assert!(can_hang(&mut fabric, &crossed_tags([ON_STREAM; 2], EAGER + 1), queues));
    }
}

/// Rank 1 calls second, so its `irecv` parks the queue until rank 0 gets past a receive that is stuck behind it.
#[test]
fn a_program_that_is_safe_under_mpi_can_need_strict() {
    let mut fabric = Fabric::new();
    let first = [Blocking(Recv(1)), Blocking(Send(0))];
    let second = [Start(Recv(0)), Blocking(Send(1)), Wait(Recv(0))];
    let mut program = program([ON_STREAM; 2], &[(0, 1, LONG), (1, 0, LONG)], [&first, &second]);
    assert!(finishes_under_mpi(&program, false) && !finishes_in_groups(&program, |_| false));
    assert!(can_hang(&mut fabric, &program, Queues::One));
    assert!(!can_hang(&mut fabric, &program, Queues::Separate));
    program.policy.strict = true;
    assert!(!can_hang(&mut fabric, &program, Queues::One));
}

#[test]
fn not_even_strict_makes_the_streams_of_a_rank_independent() {
    let mut fabric = Fabric::new();
    let verbs = [[Blocking(Recv(1)), Blocking(Send(0))], [Blocking(Recv(0)), Blocking(Send(1))]];
    let mut program = program([ON_STREAM; 2], &[(0, 1, 16), (1, 0, 16)], [&verbs[0], &verbs[1]]);
    program.policy.strict = true;
    program.ranks.iter_mut().for_each(|rank| rank.calls[1].lane = Lane::Cuda(1));
    assert!(!can_hang(&mut fabric, &program, Queues::Separate));
    assert!(can_hang(&mut fabric, &program, Queues::One));
}
