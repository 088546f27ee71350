//! Halo plans, against the global array that they stand for.

use ErrorKind::{Busy, Invalid, Mismatch, Timeout};
use streamwire::{Border, Field, Halo, Layout, Stencil, Stream};

use crate::kit::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(long_halos_that_have_landed_do_not_wait_for_the_last)
            .gpu()
            .needs(|setup| setup.links_kernels()),
        case!(halos_on_random_grids).ranks(4).data_path(),
        case!(halos_on_random_grids).named("halos_on_random_grids_of_three").ranks(3),
        case!(halos_from_random_lists).ranks(3).data_path(),
        case!(halos_do_not_wait_for_a_slow_neighbour).ranks(3).data_path(),
        case!(halos_of_a_split_communicator_stay_apart).ranks(3),
        case!(halos_that_are_wrong_are_refused),
    ]
}

/// Runs four rounds in the ways that the dice choose, with `before` and `after` around each.
fn run_rounds(
    rank: &Rank,
    dice: &mut Dice,
    plans: &[Halo],
    before: impl Fn(u32) -> Outcome,
    after: impl Fn(u32) -> Outcome,
) -> Outcome {
    let all = || plans.iter().flatten();
    let mut streams: Vec<Option<Stream>> = rank.orders().iter().map(|&order| rank.stream(order)).collect();
    streams.extend(rank.setup.gpu().then(|| Some((&rank.gpu().second_stream).into())));
    let together = |order| match rank.stream(order) {
        None => {
            Ok(plans.iter().try_for_each(Halo::start).and_then(|()| plans.iter().try_for_each(Halo::wait))?)
        }
        Some(stream) => {
            Ok(rank.on(stream).start_all(all()).and_then(|()| rank.on(stream).wait_all(all()))?)
        }
    };
    let repeated =
        Repeated::new(rank, dice.pick(rank.orders()), rank.setup.gpu() && dice.below(2) == 0, together)?;
    for round in 0..4 {
        before(round)?;
        if round % 2 == 0 {
            repeated.run()?;
        } else {
            rank.side.meet()?;
            let mut neighbours: Vec<_> = plans.iter().flat_map(Halo::neighbours).collect();
            dice.shuffle(&mut neighbours);
            for &one in &neighbours {
                dice.pick(&streams).map_or_else(|| one.start(), |stream| rank.on(stream).start_all(one))?;
            }
            // Kernels have handed over by the end of this, if they can.
            if round == 1 {
                streamwire::prepare_all(plans.iter().flat_map(Halo::sends))?;
            }
            dice.shuffle(&mut neighbours);
            for &one in &neighbours {
                dice.pick(&streams).map_or_else(|| one.wait(), |stream| rank.on(stream).wait_all(one))?;
            }
            rank.setup.gpu().then(|| rank.gpu().second_stream.synchronize()).transpose()?;
            rank.orders().iter().try_for_each(|&order| rank.drain(order))?;
            rank.side.meet()?;
        }
        after(round)?;
    }
    rank.side.meet()
}

/// One axis of a global array. Each rank has one more cell along it than the rank before.
#[derive(Debug)]
struct Axis {
    ranks: usize,
    coord: usize,
    periodic: bool,
    width: usize,
    least: usize,
}

impl Axis {
    fn start_of(&self, coord: usize) -> usize {
        (0..coord).map(|before| self.least + before).sum()
    }

    fn interior(&self) -> usize {
        self.least + self.coord
    }

    /// The global cell that a local one stands for, and whether that is in the halo.
    fn locate(&self, local: usize) -> Option<(usize, bool)> {
        let (at, len) =
            ((self.start_of(self.coord) + local) as isize - self.width as isize, self.start_of(self.ranks));
        let is_outside = !(self.width..self.width + self.interior()).contains(&local);
        (self.periodic || (0..len as isize).contains(&at))
            .then(|| (at.rem_euclid(len as isize) as usize, is_outside))
    }
}

/// One rank's part of a field.
struct Array {
    buffer: Buffer<u8>,
    item: usize,
    /// Each element's offset, a number that is its own in the whole job, and how many axes it is outside along.
    cells: Vec<(usize, u32, usize)>,
}

impl Array {
    /// `own` dice are this rank's, since the ranks' arrays need not lie alike in memory.
    fn new(
        rank: &Rank,
        axes: &[Axis],
        number: u32,
        dice: &mut Dice,
        own: &mut Dice,
    ) -> Outcome<(Self, Field)> {
        let item = dice.pick(&[1, 3, 4, 8, 8, 16, 2400]);
        let mut shape: Vec<_> = axes.iter().map(|axis| axis.interior() + 2 * axis.width).collect();
        shape.extend((dice.below(3) == 0 && !rank.setup.no_sm()).then_some(2));
        let (first, strides, room) = own.strides(&shape, item, 1 << item.trailing_zeros());
        let library = if rank.setup.gpu() { Kind::AllocDevice } else { Kind::AllocHost };
        let buffer = rank.blank(if own.below(2) == 0 { library } else { own.pick(rank.kinds()) }, room)?;
        let cell = |index: Vec<usize>| {
            let (mut name, mut outside) = (number, 0);
            for (dimension, &local) in index.iter().enumerate() {
                let (global, is_outside) =
                    axes.get(dimension).map_or(Some((local, false)), |axis| axis.locate(local))?;
                (name, outside) = (32 * name + global as u32, outside + usize::from(is_outside));
            }
            Some((offset_of(&index, first, &strides), name, outside))
        };
        let (cells, field) = (
            indices(&shape).filter_map(cell).collect(),
            Field::of_bytes(&buffer, item, first, &shape, &strides)?,
        );
        Ok((Self { buffer, item, cells }, field))
    }

    /// Its memory with those cells filled in that are outside along at most so many axes.
    fn image(&self, round: u32, outside: usize) -> Vec<u8> {
        let mut bytes = vec![BLANK; self.buffer.len()];
        for &(offset, name, _) in self.cells.iter().filter(|cell| cell.2 <= outside) {
            bytes[offset..offset + self.item].copy_from_slice(&pattern(self.item, 4 * name + round));
        }
        bytes
    }
}

fn halos_on_random_grids(rank: &Rank) -> Outcome {
    for seed in 0..rank.rounds(if rank.setup.gpu() { 20 } else { 30 }) as u64 {
        let (mut dice, mut own) = (Dice(seed), Dice(1000 * (seed + 1) + rank.rank() as u64));
        let (mut axes, mut left, count) = (Vec::new(), rank.size(), 1 + seed as usize % 3);
        for index in 0..count {
            let ranks = if index + 1 == count { left } else { dice.divisor(left, 1..left + 1) };
            left /= ranks;
            let (coord, width) = (rank.rank() / left % ranks, dice.pick(&[0, 1, 1, 1, 2]));
            axes.push(Axis {
                ranks,
                coord,
                periodic: dice.below(3) > 0,
                width,
                least: width.max(1) + dice.below(2),
            });
        }
        let (stencil, fields) = (dice.pick(&[Stencil::Faces, Stencil::Corners]), 1 + dice.below(3) as u32);
        let fields = if rank.setup.no_sm() { 1 } else { fields };
        rank.trying((seed, &axes, stencil, fields));
        let mut dims: Vec<_> = axes.iter().map(|axis| axis.ranks).collect();
        dims[dice.below(count)] = 0;
        let grid = rank.grid(&dims, axes.iter().map(|axis| axis.periodic).collect::<Vec<_>>())?;
        assert!(grid.coords().iter().eq(axes.iter().map(|axis| &axis.coord)), "{grid:?}");

        let made = (0..fields).map(|number| Array::new(rank, &axes, number, &mut dice, &mut own));
        let (arrays, fields): (Vec<_>, Vec<_>) = made.collect::<Outcome<_>>()?;
        let widths: Vec<_> = axes.iter().map(|axis| axis.width).collect();
        let plans = fields.chunks(2).map(|some| rank.halo(some, &grid, &widths[..], stencil));
        let before =
            |round| arrays.iter().try_for_each(|array| Ok(array.buffer.copy_from(&array.image(round, 0))?));
        let after = |round| {
            let outside = if stencil == Stencil::Faces { 1 } else { count };
            arrays.iter().try_for_each(|array| {
                Ok(array.buffer.to_vec().map(|actual| assert_same(&actual, &array.image(round, outside)))?)
            })
        };
        run_rounds(rank, &mut own, &plans.collect::<Result<Vec<_>, _>>()?, before, after)?;
    }
    Ok(())
}

/// Messages between any two ranks, of which many have the same tag.
fn halos_from_random_lists(rank: &Rank) -> Outcome {
    for seed in 0..rank.rounds(if rank.setup.gpu() { 10 } else { 20 }) as u64 {
        let (mut dice, me) = (Dice(seed), rank.rank());
        rank.trying(seed);
        let unsent = rank.blank(Kind::Vec, 8)?;
        let mut borders: Vec<_> = (0..rank.size()).map(Border::new).collect();
        borders.push(Border::new(NULL).send(&unsent, 0).recv(&unsent, 0));
        let (mut sent, mut received) = (Vec::new(), Vec::new());
        for number in 0..8 {
            let ([from, to], tag, len) =
                ([(); 2].map(|()| dice.below(rank.size())), dice.below(2) as u32, dice.spread_len());
            let (source, destination) =
                (Spread::new(rank, &mut dice, len, true)?, Spread::new(rank, &mut dice, len, false)?);
            let kinds = [(); 2].map(|()| dice.pick(rank.kinds()));
            if from == me {
                let own = source.clone().place(rank, kinds[0])?;
                borders[to] = borders[to].clone().send(&own.selection, tag);
                sent.push((own, 4 * number));
            }
            if to == me {
                let own = destination.place(rank, kinds[1])?;
                borders[from] = borders[from].clone().recv(&own.selection, tag);
                received.push((own, source, 4 * number));
            }
        }
        let halo = rank.halo_of(borders)?;
        assert!(halo.neighbours().iter().map(|one| one.peer()).eq((0..rank.size()).map(Some).chain([None])));
        let before = |round| sent.iter().try_for_each(|(own, seed)| own.fill(seed + round));
        let after = |round| {
            received
                .iter()
                .try_for_each(|(own, source, seed)| own.assert_holds(&source.message(seed + round), false))
        };
        run_rounds(rank, &mut Dice(1000 * (seed + 1) + me as u64), &[halo], before, after)?;
        assert_blank(&unsent)?;
    }
    Ok(())
}

/// In a ring of three, rank 2 starts only when the other two have finished with each other.
fn halos_do_not_wait_for_a_slow_neighbour(rank: &Rank) -> Outcome {
    for ((order, kind), item) in rank.main_placings().into_iter().flat_map(|one| [(one, 8), (one, LONG)]) {
        rank.trying((order, kind, item));
        // Three rows of five elements, split along the columns.
        let (whole, me) = (rank.blank(kind, 15 * item)?, rank.rank());
        let column = |at| whole.select(&Layout::subarray::<u8>(&[3, 5, item], &[0..3, at..at + 1, 0..item])?);
        let grid = rank.grid(&[1, 0], true)?;
        let halo = rank.halo(&[Field::new(&whole, &[3, 5, item])?], &grid, [0, 1], Stencil::Faces)?;
        let wait = |one| match rank.stream(order) {
            None => streamwire::wait_all(one),
            Some(stream) => rank.on(stream).wait_all(one).and_then(|()| rank.drain(order)),
        };
        let check = |step: isize, round: u32| {
            let peer = (me + 3).wrapping_add_signed(step) % 3;
            let one = halo.towards(&[0, step]).expect("a ring has both neighbours");
            assert_eq!(one.peer(), Some(peer));
            wait(one)?;
            assert_holds(
                &column((2 + 2 * step) as usize)?,
                100 * round + 10 * peer as u32 + (2 - step) as u32,
            )
        };
        for round in 0..3 {
            for at in [1, 3] {
                column(at)?.copy_from(&pattern(3 * item, 100 * round + (10 * me + at) as u32))?;
            }
            rank.side.meet()?;
            let start =
                || rank.stream(order).map_or_else(|| halo.start(), |stream| rank.on(stream).start_all(&halo));
            if me < 2 {
                let prompt = 1 - 2 * me as isize;
                start()?;
                check(prompt, round)?;
                column(2)?.copy_from(&pattern(3 * item, round))?;
                assert!(halo.is_active() && !halo.test()?);
                assert_fails(column((2 - 2 * prompt) as usize)?.to_vec(), &[Busy], "halo from rank 2");
                assert_fails(
                    column((2 - prompt) as usize)?.copy_from(&pattern(3 * item, 0)),
                    &[Busy],
                    "halo to rank 2",
                );
            }
            rank.side.meet()?;
            (me == 2).then(start).transpose()?;
            [-1, 1].into_iter().try_for_each(|step| check(step, round))?;
            assert!(!halo.is_active());
            rank.side.meet()?;
        }
    }
    Ok(())
}

/// Plans of two communicators, and the program's own requests, are made in another order at each rank.
fn halos_of_a_split_communicator_stay_apart(rank: &Rank) -> Outcome {
    let (me, reversed) = (rank.rank(), rank.split(0, -(rank.rank() as i64))?.expect("it has a color"));
    let [right, left] = [1, 2].map(|step| (me + step) % 3);
    let rings = [0, 10, 20].map(|base| Buffer::from(vec![0, base + me, 0]));
    let (mut plans, mut own) = (Vec::new(), Vec::new());
    for turn in (me..me + 3).map(|turn| turn % 3) {
        match [rank.comm, &reversed].get(turn) {
            Some(comm) => plans.push(comm.halo(
                &[Field::new(&rings[turn], &[3])?],
                &comm.grid(&[0], true)?,
                1,
                Stencil::Faces,
            )?),
            None => own.extend([
                rank.send_init(&rings[2].slice(1..2)?, right, 2)?,
                rank.recv_init(&rings[2].slice(..1)?, left, 2)?,
            ]),
        }
    }
    streamwire::start_all(plans.iter().flatten().chain(&own))?;
    streamwire::wait_all(plans.iter().flatten().chain(&own))?;
    let expected = [[left, me, right], [10 + right, 10 + me, 10 + left], [20 + left, 20 + me, 0]];
    assert_eq!(rings.iter().map(Buffer::to_vec).collect::<Result<Vec<_>, _>>()?, expected);
    assert!(me == 1 || rank.halo(&[], &reversed.grid(&[3], true)?, 1, Stencil::Faces).is_err());
    Ok(())
}

fn halos_that_are_wrong_are_refused(rank: &Rank) -> Outcome {
    for (dims, names) in
        [(&[3][..], "[3] does not multiply to the 2 ranks"), (&[1, 1], "multiply"), (&[], "1 to 8 axes")]
    {
        assert_fails(rank.grid(dims, true), &[Invalid], names);
    }
    assert_fails(rank.grid(&[usize::MAX, 0, usize::MAX], true), &[Invalid], "multiply");
    assert_fails(rank.grid(&[2, 1], [true]), &[Invalid], "`periodic` is for 1");
    let (grid, whole, peer) =
        (rank.grid(&[2, 1], true)?, rank.blank(rank.usual_end().kind, 30)?, rank.peer());
    assert_fails(grid.neighbour(&[1]), &[Invalid], "2 axes");
    for (field, names) in [
        (Field::new(&whole, &[4, 6]), "does not fill a buffer of 30"),
        (Field::new(&whole, &[usize::MAX, 2]), "overflows"),
        (Field::new(&whole.read_only(), &[5, 6]), "read-only"),
        (Field::strided(&whole, 1, &[5, 6], &[6, 1]), "ends at byte 31"),
        (Field::strided(&whole, 0, &[5, 6], &[-6, 1]), "before the start"),
        (Field::strided(&whole, 0, &[5, 6], &[4, 1]), "overlaps itself"),
        (Field::strided(&whole, 0, &[5, 6], &[isize::MAX, 1]), "overflows"),
    ] {
        assert_fails(field, &[Invalid], names);
    }
    let field = Field::new(&whole, &[5, 6])?;
    let plan = |fields: &[Field], width: &[usize]| rank.halo(fields, &grid, width, Stencil::Corners);
    let (once, part) = (std::slice::from_ref(&field), whole.slice(..8)?);
    for (refused, names) in [
        (plan(once, &[2, 2]), "axis 0, the width 2 is larger than the interior of 1"),
        (plan(once, &[1, usize::MAX]), "axis 1"),
        (plan(once, &[1]), "`width` is for 1"),
        (plan(&[Field::new(&whole, &[30])?], &[1, 1]), "a field of shape [30]"),
        (plan(&[field.clone(), field.clone()], &[1, 1]), "overlaps another message"),
        (rank.halo_of([Border::new(peer).send(&part, 0), Border::new(2)]), "no rank 2"),
        (
            rank.halo_of([Border::new(peer).send(&whole, 0), Border::new(peer).recv(&part, 0)]),
            "from neighbour 1",
        ),
        (
            rank.halo_of([Border::new(peer).send(&whole.slice(8..)?, 0).recv(&part.read_only(), 0)]),
            "read-only",
        ),
    ] {
        assert_fails(refused, &[Invalid], names);
    }
    assert_blank(&whole)?;

    // None of those has left a request in line.
    let mut halo = plan(once, &[1, 2])?;
    halo.start()?;
    assert_fails(halo.neighbours()[0].start(), &[Invalid], "active already");
    assert_fails(halo.free(), &[Invalid], "wait for it first");
    halo.wait().and_then(|()| halo.free())?;
    assert_fails(halo.start(), &[Invalid], "freed");

    let unequal = plan(once, &[1, 1 + rank.rank()])?;
    assert_fails(unequal.start().and(unequal.wait()), &[Mismatch], "must agree");
    let mut lonely = rank.halo_of([Border::new(peer).recv(&rank.blank(Kind::Vec, 8)?, 99)])?;
    lonely.set_timeout(BRIEF);
    assert_fails(lonely.start().and_then(|()| lonely.wait()), &[Timeout], &format!("halo from rank {peer}"));
    rank.side.meet()
}

/// Rank 0 sends one long halo before rank 1 has started, and the other only once the first is in its place.
fn long_halos_that_have_landed_do_not_wait_for_the_last(rank: &Rank) -> Outcome {
    let (len, on) = (9 << 20, rank.on(&rank.gpu().stream));
    let buffers = [rank.blank(Kind::AllocDevice, len)?, rank.blank(Kind::AllocDevice, len)?];
    let requests = [rank.pair(&buffers[0], None, 0)?, rank.pair(&buffers[1], None, 1)?];
    requests.iter().try_for_each(|request| rank.warm_up(Order::Cuda, request, false))?;
    // SAFETY: it is only read, by a copy, and what that finds while the round is open is only compared.
    let end_of_first = unsafe { buffers[0].alias() }.slice(len - 64..)?;
    for seed in [1, 2, 3] {
        if rank.leads() {
            buffers.iter().try_for_each(|buffer| buffer.copy_from(&pattern(len, seed)))?;
            on.start(&requests[0])?;
            rank.drain(Order::Cuda)?;
            rank.side.meet()?;
            rank.side.meet()?;
            on.start(&requests[1])?;
            on.wait_all(&requests)?;
        } else {
            let expected = pattern(len, seed).split_off(len - 64);
            rank.side.meet()?;
            on.start_all(&requests).and_then(|()| on.wait_all(&requests))?;
            assert!(eventually(|| end_of_first.to_vec().is_ok_and(|found| found == expected)));
            rank.side.meet()?;
        }
        rank.drain(Order::Cuda)?;
        buffers.iter().try_for_each(|buffer| assert_holds(buffer, seed))?;
        rank.side.meet()?;
    }
    Ok(())
}
