//! Collectives: their results in every order and memory, and what happens when ranks disagree or fail.

use std::fmt::Debug;

use ErrorKind::{Aborted, Invalid, Mismatch, PeerLost, Timeout};
use streamwire::{Bf16, Comm, F16, Op, Pod, Reducible, Result};

use crate::harness::setup::Setup;
use crate::kit::*;

/// A number of `u32`s that is cut into pieces, and not evenly.
const CUT: usize = 50_003;
const OPS: [Op; 3] = [Op::Sum, Op::Min, Op::Max];

pub fn cases() -> Vec<Case> {
    vec![
        case!(collectives_take_any_order_and_memory).ranks(4).data_path(),
        case!(collectives_take_any_number_of_ranks).cpu().ranks(13),
        case!(every_type_reduces_to_the_same_bits).ranks(4),
        case!(nans_and_zeros_reduce_as_defined),
        case!(collectives_take_plain_slices).cpu().ranks(4),
        case!(collectives_queue_up_behind_a_stalled_stream),
        case!(an_allreduce_is_ordered_with_kernels).gpu(),
        case!(ranks_that_disagree_all_fail).ranks(4),
        case!(ranks_that_disagree_all_fail).named("many_ranks_that_disagree_all_fail").cpu().ranks(13),
        case!(lengths_that_share_a_label_are_told_apart).cpu(),
        case!(a_refused_collective_holds_nobody).cpu().ranks(13),
        case!(a_late_rank_does_not_wait_for_one_that_gave_up).cpu(),
        case!(a_death_fails_a_collective_everywhere).cpu().ranks(13).ending(Ending::Death),
        case!(collectives_allocate_nothing).cpu().needs(Setup::is_local),
        case!(collectives_outlast_their_numbers).cpu().needs(|setup| setup.name == "cpu-threads"),
    ]
}

/// An order and a memory for a rank to make collectives with.
#[derive(Clone, Copy, Debug)]
struct Way(Order, Kind);

fn ways(rank: &Rank) -> Vec<Way> {
    let kinds = rank.kinds().iter().filter(|kind| !matches!(kind, Kind::Raw | Kind::Pool));
    kinds.flat_map(|&kind| rank.orders().iter().map(move |&order| Way(order, kind))).collect()
}

fn usual_way(rank: &Rank) -> Way {
    Way(rank.usual_end().order, if rank.setup.gpu() { Kind::AllocDevice } else { Kind::AllocHost })
}

impl Way {
    /// On odd ranks it is aligned only for its elements.
    fn buffer<T: Pod + Send + Sync>(self, rank: &Rank, values: &[T]) -> Outcome<Buffer<T>> {
        let offset = rank.rank() % 2;
        let whole = match self.1 {
            Kind::Vec => vec![T::zeroed(); offset + values.len()].into(),
            Kind::AllocHost => rank.alloc(offset + values.len(), Memory::Host)?,
            _ => rank.alloc(offset + values.len(), Memory::Device)?,
        };
        let buffer = whole.slice(offset..)?;
        buffer.copy_from(values)?;
        Ok(buffer)
    }

    fn allreduce<T: Reducible>(self, rank: &Rank, comm: &Comm, data: &Buffer<T>, op: Op) -> Result<()> {
        rank.stream(self.0).map_or_else(|| comm.allreduce(data, op), |on| comm.on(on).allreduce(data, op))
    }

    fn broadcast<T: Pod>(self, rank: &Rank, comm: &Comm, data: &Buffer<T>, root: usize) -> Result<()> {
        rank.stream(self.0).map_or_else(|| comm.broadcast(data, root), |on| comm.on(on).broadcast(data, root))
    }

    fn allgather<T: Pod>(self, rank: &Rank, comm: &Comm, data: &Buffer<T>, out: &Buffer<T>) -> Result<()> {
        rank.stream(self.0).map_or_else(|| comm.allgather(data, out), |on| comm.on(on).allgather(data, out))
    }

    /// Drains the stream of every failure, and returns the call's or else the first.
    fn settle(self, rank: &Rank, call: Result<()>) -> Result<()> {
        let failures: Vec<_> = std::iter::from_fn(|| rank.drain(self.0).err()).take(1000).collect();
        call.and(failures.into_iter().next().map_or(Ok(()), Err))
    }
}

/// Random bits, which for floating-point types include NaNs, infinities and subnormal numbers.
fn values<T: Pod>(len: usize, seed: usize) -> Vec<T> {
    let mut dice = Dice(seed as u64);
    bytemuck::pod_collect_to_vec(
        &(0..len * size_of::<T>()).map(|_| dice.below(256) as u8).collect::<Vec<_>>(),
    )
}

/// The values of `size` ranks, folded in rank order.
fn folded<T: Pod>(len: usize, size: usize, combine: impl Fn(T, T) -> T) -> Vec<T> {
    let fold =
        |left: Vec<T>, rank| left.into_iter().zip(values(len, rank)).map(|(a, b)| combine(a, b)).collect();
    (1..size).fold(values(len, 0), fold)
}

#[track_caller]
fn assert_bits<T: Pod>(buffer: &Buffer<T>, due: &[T]) -> Outcome {
    assert_same(bytemuck::cast_slice(&buffer.to_vec()?), bytemuck::cast_slice(due));
    Ok(())
}

/// Makes each collective once, with nothing in between, and checks them all. Every rank of the job comes here.
fn try_all(rank: &Rank, comm: &Comm, way: Way, len: usize, root: usize) -> Outcome {
    let (own, size, short) = (comm.rank(), comm.size(), len.min(CUT / 8));
    let mine = values::<u32>(len, own);
    let [sum, copy] = [way.buffer(rank, &mine)?, way.buffer(rank, &mine)?];
    let (part, all) =
        (way.buffer(rank, &mine[..short])?.read_only(), way.buffer(rank, &vec![0; size * short])?);
    let in_place = way.buffer(rank, &mine[..short].repeat(size))?;
    rank.side.meet()?;
    way.allreduce(rank, comm, &sum, Op::Sum)?;
    way.broadcast(rank, comm, &if own == root { copy.read_only() } else { copy.clone() }, root)?;
    way.allgather(rank, comm, &part, &all)?;
    way.allgather(rank, comm, &in_place.slice(own * short..(own + 1) * short)?, &in_place)?;
    rank.drain(way.0)?;
    rank.side.meet()?;
    assert_bits(&sum, &folded(len, size, u32::wrapping_add))?;
    assert_bits(&copy, &values(len, root))?;
    let gathered: Vec<u32> = (0..size).flat_map(|rank| values(short, rank)).collect();
    assert_bits(&all, &gathered)?;
    assert_bits(&in_place, &gathered)
}

fn collectives_take_any_order_and_memory(rank: &Rank) -> Outcome {
    let (ways, own) = (ways(rank), rank.rank());
    let mixed = (0..ways.len()).map(|turn| ways[(turn + own * (1 + turn / 2)) % ways.len()]);
    let turns =
        [usual_way(rank)].into_iter().chain(mixed).take(if rank.setup.takes_turns() { 4 } else { 10 });
    for (turn, way) in turns.enumerate() {
        for len in [[1, 0, 1500][turn % 3], CUT] {
            rank.trying((turn, way, len));
            try_all(rank, rank, way, len, turn % rank.size())?;
        }
    }
    Ok(())
}

fn collectives_take_any_number_of_ranks(rank: &Rank) -> Outcome {
    let ways = ways(rank);
    for first in [13, 12, 11, 10, 9, 8, 7] {
        let color = u32::from(rank.rank() < first);
        let comm = rank.split(color, -(rank.rank() as i64))?.ok_or("it has a color")?;
        for (len, root) in [(3, first), (CUT / 2, first + 1)] {
            let way = ways[(rank.rank() + root) % ways.len()];
            rank.trying((comm.size(), way, len));
            try_all(rank, &comm, way, len, root % comm.size())?;
        }
    }
    Ok(())
}

/// Reduces with each operation, and compares with `combine` in rank order.
fn try_type<T: Reducible>(rank: &Rank, way: Way, len: usize, combine: impl Fn(T, T, Op) -> T) -> Outcome {
    rank.trying((std::any::type_name::<T>(), way, len));
    let all = way.buffer(rank, &values::<T>(len, rank.rank()).repeat(OPS.len()))?;
    let part = |index: usize| all.slice(index * len..(index + 1) * len);
    rank.side.meet()?;
    for (index, op) in OPS.into_iter().enumerate() {
        way.allreduce(rank, rank, &part(index)?, op)?;
    }
    rank.drain(way.0)?;
    rank.side.meet()?;
    assert_bits(&all, &OPS.map(|op| folded(len, rank.size(), |a, b| combine(a, b, op))).concat())
}

fn every_type_reduces_to_the_same_bits(rank: &Rank) -> Outcome {
    // With a GPU, ranks 0 and 1 reduce by kernels, and 2 and 3 by their CPUs.
    let way = if rank.rank() < 2 { usual_way(rank) } else { Way(Order::Thread, Kind::Vec) };
    macro_rules! integers {
        ($($type:ty),+) => {$(
            try_type(rank, way, 1003, |a: $type, b, op| [a.wrapping_add(b), a.min(b), a.max(b)][op as usize])?;
        )+};
    }
    macro_rules! float {
        ($type:ty, $nan:literal) => {
            |a: $type, b: $type, op: Op| {
                let ordered = if a.total_cmp(&b).is_le() { [a, b] } else { [b, a] };
                let result = [a + b, ordered[0], ordered[1]][op as usize];
                if [a, b, result].into_iter().any(<$type>::is_nan) {
                    <$type>::from_bits($nan)
                } else {
                    result
                }
            }
        };
    }
    integers!(i8, i16, i32, i64, u8, u16, u32, u64);
    let single = float!(f32, 0x7fc0_0000);
    try_type(rank, way, 5003, single)?;
    try_type(rank, way, CUT, single)?;
    try_type(rank, way, 5003, float!(f64, 0x7ff8_0000_0000_0000))?;
    try_type(rank, way, 20_003, |a: F16, b, op| F16::from_f32(single(a.to_f32(), b.to_f32(), op)))?;
    try_type(rank, way, 20_003, |a: Bf16, b, op| Bf16::from_f32(single(a.to_f32(), b.to_f32(), op)))
}

fn nans_and_zeros_reduce_as_defined(rank: &Rank) -> Outcome {
    fn check<T: Reducible + Debug>(rank: &Rank, make: fn(f32) -> T, odd_nan: T, nan: T) -> Outcome {
        let [zero, minus_zero, one, high, low] = [0.0, -0.0, 1.0, f32::INFINITY, f32::NEG_INFINITY].map(make);
        // Rank 0's element and rank 1's, then their sum, least and greatest.
        let table = [
            [zero, minus_zero, zero, minus_zero, zero],
            [minus_zero, zero, zero, minus_zero, zero],
            [minus_zero; 5],
            [high, low, nan, low, high],
            [odd_nan, one, nan, nan, nan],
            [low, odd_nan, nan, nan, nan],
        ];
        for way in [usual_way(rank), Way(Order::Thread, Kind::Vec)] {
            for (index, op) in OPS.into_iter().enumerate() {
                rank.trying((nan, way, op));
                let data = way.buffer(rank, &table.map(|row| row[rank.rank()]))?;
                rank.side.meet()?;
                way.allreduce(rank, rank, &data, op)?;
                rank.drain(way.0)?;
                assert_bits(&data, &table.map(|row| row[2 + index]))?;
            }
        }
        Ok(())
    }
    check(rank, |value| value, f32::from_bits(0xff80_0123), f32::from_bits(0x7fc0_0000))?;
    check(rank, f64::from, f64::from_bits(u64::MAX), f64::from_bits(0x7ff8 << 48))?;
    check(rank, F16::from_f32, F16(0xfc01), F16(0x7e00))?;
    check(rank, Bf16::from_f32, Bf16(0xffff), Bf16(0x7fc0))
}

fn collectives_take_plain_slices(rank: &Rank) -> Outcome {
    for len in [2, CUT] {
        let (mut least, mut copy) = (values::<i32>(len, rank.rank()), values::<i32>(len, rank.rank()));
        let mut all = vec![0; 4 * len];
        rank.allgather(&least, &mut all)?;
        rank.allreduce(&mut least, Op::Min)?;
        rank.broadcast(&mut copy[..], 3)?;
        assert!(all == (0..4).flat_map(|rank| values::<i32>(len, rank)).collect::<Vec<_>>());
        assert!(least == folded(len, 4, i32::min) && copy == values::<i32>(len, 3));
    }
    Ok(())
}

/// No call waits for the stream, and each finds the scratch memory as the one before has left it.
fn collectives_queue_up_behind_a_stalled_stream(rank: &Rank) -> Outcome {
    let (usual, rounds) = (usual_way(rank), rank.rounds(20));
    for way in [usual, Way(usual.0, Kind::AllocHost)] {
        rank.trying(way);
        let (data, gate) = (way.buffer(rank, &[1u64; 300])?, Gate::new(rank)?);
        rank.side.meet()?;
        way.allreduce(rank, rank, &data, Op::Sum)?;
        rank.drain(way.0)?;
        rank.side.meet()?;
        if rank.leads() {
            gate.stall(rank, way.0)?;
        }
        (1..rounds).try_for_each(|_| way.allreduce(rank, rank, &data, Op::Sum))?;
        rank.side.meet()?;
        gate.open();
        rank.drain(way.0)?;
        assert_bits(&data, &[1 << rounds; 300])?;
        rank.side.meet()?;
    }
    Ok(())
}

/// Rank 0's data comes from a slow kernel, and another stream's kernel reads the result. Rank 1 adds zeros.
fn an_allreduce_is_ordered_with_kernels(rank: &Rank) -> Outcome {
    let Gpu { stream, second_stream, kernels, .. } = rank.gpu();
    let wrong = rank.alloc::<u32>(1, Memory::Device)?;
    let ends = [
        (Order::Cuda, Kind::Raw),
        (Order::Cuda, Kind::Pool),
        (Order::Cpu, Kind::Raw),
        (Order::Thread, Kind::Raw),
    ];
    for (seed, (order, kind)) in (1..).zip(ends) {
        rank.trying((order, kind));
        let data = rank.buffer(kind, &vec![0; LONG])?;
        rank.side.meet()?;
        if rank.leads() {
            kernels.fill(stream, &data, seed, Duration::from_millis(2))?;
        }
        Way(order, kind).allreduce(rank, rank, &data, Op::Sum)?;
        kernels.verify(second_stream, &data, seed, Duration::ZERO, &wrong)?;
        assert_eq!(wrong.to_vec()?, [0]);
        rank.drain(order)?;
        rank.side.meet()?;
    }
    Ok(())
}

/// Asserts that the communicator works, and that nothing of an earlier collective passes for this one's.
fn assert_recovers(rank: &Rank) -> Outcome {
    let mut count = [1];
    rank.side.meet()?;
    rank.allreduce(&mut count, Op::Sum)?;
    assert_eq!(count, [rank.size()].map(|size| size as i32));
    Ok(())
}

fn ranks_that_disagree_all_fail(rank: &Rank) -> Outcome {
    let (odd, size) = (rank.rank() == 1, rank.size());
    let all_ways = [usual_way(rank), Way(Order::Thread, Kind::Vec)];
    for way in all_ways.into_iter().take(if rank.setup.takes_turns() { 1 } else { 2 }) {
        let (data, floats) = (way.buffer(rank, &vec![1u32; CUT])?, way.buffer(rank, &[1f32; 4])?);
        let (short, shorter, out) = (data.slice(..4)?, data.slice(..3)?, data.slice(4..4 + 4 * size)?);
        let differences = ["length", "cut", "long", "type", "op", "root", "own root", "collective"];
        for (turn, difference) in differences.into_iter().enumerate() {
            rank.trying((way, difference));
            rank.side.meet()?;
            // The rank that differs comes first in some turns, and last in the others.
            std::thread::sleep(Duration::from_millis(if odd == (turn % 2 == 0) { 2 } else { 0 }));
            let call = match (difference, odd) {
                ("length", true) => way.allreduce(rank, rank, &shorter, Op::Sum),
                ("cut", true) | ("long", false) => way.allreduce(rank, rank, &data, Op::Sum),
                ("long", true) => way.allreduce(rank, rank, &data.slice(1..)?, Op::Sum),
                ("type", true) => way.allreduce(rank, rank, &floats, Op::Sum),
                ("op", true) => way.allreduce(rank, rank, &short, Op::Max),
                ("root", _) => way.broadcast(rank, rank, &short, usize::from(!odd)),
                ("own root", _) => way.broadcast(rank, rank, &data, usize::from(odd)),
                ("collective", true) => way.allgather(rank, rank, &short, &out),
                _ => way.allreduce(rank, rank, &short, Op::Sum),
            };
            let error = assert_fails(way.settle(rank, call), &[Mismatch, Aborted], "rank");
            let mut told = [u8::from(error.kind() == Mismatch && error.to_string().contains("differ"))];
            rank.side.meet()?;
            rank.allreduce(&mut told, Op::Max)?;
            assert_eq!(told, [1], "no rank was told what is wrong");
        }
    }
    assert_recovers(rank)
}

fn lengths_that_share_a_label_are_told_apart(rank: &Rank) -> Outcome {
    let mut data = vec![0u8; 8 + 65_521 * rank.rank()];
    assert_fails(rank.allreduce(&mut data, Op::Sum), &[Mismatch], "length");
    assert_recovers(rank)
}

fn a_refused_collective_holds_nobody(rank: &Rank) -> Outcome {
    let (data, size) = (Buffer::from(vec![1u32; CUT]), rank.size());
    let (part, out) = (data.slice(..2)?, Buffer::from(vec![0; 2 * size]));
    let wrongs = ["read-only", "there is no rank 13", "not 2 for each of 13 ranks", "overlaps"];
    for (culprit, wrong) in [0, 3, 12, 4].into_iter().zip(wrongs) {
        rank.trying(wrong);
        let errs = rank.rank() == culprit;
        let call = match wrong {
            "read-only" => rank.allreduce(&if errs { data.read_only() } else { data.clone() }, Op::Sum),
            "there is no rank 13" => rank.broadcast(&data, if errs { size } else { 0 }),
            "overlaps" => rank.allgather(&if errs { out.slice(1..3)? } else { part.clone() }, &out),
            _ => rank.allgather(&part, &out.slice(usize::from(errs)..)?),
        };
        assert_fails(
            call,
            if errs { &[Invalid] } else { &[Aborted, Mismatch] },
            if errs { wrong } else { "rank" },
        );
        assert_recovers(rank)?;
    }
    Ok(())
}

fn a_late_rank_does_not_wait_for_one_that_gave_up(rank: &Rank) -> Outcome {
    assert_recovers(rank)?;
    for way in [usual_way(rank), Way(Order::Thread, Kind::Vec)] {
        rank.trying(way);
        // Rank 1's message is long, and so may wait to be received. Rank 0's is empty, and complete.
        let data = way.buffer(rank, &vec![0u32; CUT])?;
        if rank.leads() {
            let call = way.broadcast(rank, &rank.with_timeout(BRIEF), &data, 1);
            assert_fails(way.settle(rank, call), &[Timeout], "broadcast from rank 1");
        }
        rank.side.meet()?;
        if let Some(Err(error)) =
            (!rank.leads()).then(|| way.settle(rank, way.broadcast(rank, rank, &data, 1)))
        {
            assert_eq!(error.kind(), Aborted, "{error}");
        }
        assert_recovers(rank)?;
    }
    Ok(())
}

fn a_death_fails_a_collective_everywhere(rank: &Rank) -> Outcome {
    let (way, survivors) = (ways(rank)[rank.rank() % 4], rank.split(u32::from(rank.leads()), 0)?);
    let data = way.buffer(rank, &vec![1u32; CUT])?;
    rank.side.meet()?;
    if rank.leads() {
        std::thread::sleep(Duration::from_millis(20));
        rank.die();
    }
    assert_fails(way.settle(rank, way.allreduce(rank, rank, &data, Op::Sum)), &[PeerLost, Aborted], "rank");
    let mut count = [1];
    survivors.ok_or("it has a color")?.allreduce(&mut count, Op::Sum)?;
    assert_eq!(count, [12]);
    Ok(())
}

fn collectives_allocate_nothing(rank: &Rank) -> Outcome {
    let (comm, data) = (rank.dup()?, Buffer::from(vec![1.0; 1000]));
    super::resources::assert_steady(rank, || {
        comm.allreduce(&mut [1.0], Op::Sum)?;
        comm.allreduce(&data, Op::Max)?;
        comm.broadcast(&data, 1)?;
        Ok(comm.allgather(&[1u8], &mut [0; 2])?)
    })
}

/// Collectives are numbered in 16 bits, and the number of one that has failed comes round again.
fn collectives_outlast_their_numbers(rank: &Rank) -> Outcome {
    assert_fails(rank.broadcast(&mut [0u8], rank.rank()), &[Mismatch], "root");
    for round in 0..66_000 {
        let mut sum = [round];
        rank.allreduce(&mut sum, Op::Sum)?;
        assert_eq!(sum, [2 * round]);
    }
    Ok(())
}
