"""Layouts, selections and copies, against NumPy's indexing."""

import random

import numpy as np
import pytest

import streamwire as sw
from cases.regions import SHAREABLE, link
from harness import assert_same, case, values

COUNT = 4096


def random_view(dice, kit):
    """Return a function that takes a view of a flat array of COUNT elements."""
    shape = dice.choice([(4096,), (64, 64), (8, 16, 32), (4, 8, 2, 64)])
    steps = [1, 1, 2, 3, *[-1, -2] * kit.reverses]
    cuts = tuple(slice(dice.randrange(n), None, dice.choice(steps)) for n in shape)
    axes = dice.randrange(len(shape)), dice.randrange(len(shape))
    return lambda flat: flat.reshape(shape)[cuts].swapaxes(*axes)


def random_layout(dice, count, itemsize):
    """Return a layout of ``count`` of twice COUNT items, none of them twice, and their indices."""
    kind = dice.choice(["strided", "blocks", "indexed"])
    run = dice.choice([n for n in (1, 2, 3, 8) if count % n == 0])
    if kind == "strided":
        step = dice.choice([-2, -1, 1, 2]) * run
        first = max(0, -step * (count // run - 1))
        layout = sw.Layout.strided((run, count // run), (1, step), first, itemsize=itemsize)
        return layout, (first + np.arange(run)[:, None] + step * np.arange(count // run)).ravel()
    if kind == "indexed":
        starts = run * np.array(dice.sample(range(2 * COUNT // run), count // run), "int32")
        return sw.Layout.indexed(starts, run, itemsize=itemsize), (starts[:, None] + np.arange(run)).ravel()
    lengths = np.diff([0, *sorted(dice.choices(range(count), k=5)), count])
    starts = np.cumsum(lengths + [dice.randrange(3) for _ in lengths]) - lengths
    starts, lengths = starts[::-1], lengths[::-1]
    indices = np.concatenate([np.arange(start, start + n) for start, n in zip(starts, lengths, strict=True)])
    return sw.Layout.blocks(starts, lengths, itemsize=itemsize), indices


def trials(kit, count):
    """Yield a source, a view to take of it, a layout for the view's elements, and the array that it makes."""
    dice = random.Random(6)
    for _ in range(count):
        source = values(COUNT, dice.choice(["u1", "i2", "f4", "f8", "c16"]), dice.randrange(99))
        take, placed = random_view(dice, kit), np.zeros(2 * COUNT, source.dtype)
        layout, indices = random_layout(dice, take(source).size, source.itemsize)
        placed[indices] = take(source).ravel()
        assert layout.nbytes == take(source).nbytes
        yield source, take, layout, placed


def only(take, source):
    kept = np.zeros_like(source)
    take(kept)[...] = take(source)
    return kept


@case(*SHAREABLE)
def puts_and_gets_follow_a_layout_at_each_end(comm, kit):
    zeros = np.zeros(16 + 32 * COUNT, "uint8")
    region, remote = link(comm, board := kit.put(zeros))
    for source, take, layout, placed in trials(kit, 30):
        remote.put(zeros)
        remote.put(take(kit.put(source)), 16, 0, layout=layout)
        region.wait()
        assert_same(kit.get(board)[16:][: placed.nbytes].view(placed.dtype), placed)
        remote.get(take(back := kit.put(source * 0)), 16, layout=layout)
        assert_same(kit.get(back), only(take, source))
        comm.barrier()


@case(*SHAREABLE)
def messages_and_copies_take_selections(comm, kit):
    peer = 1 - comm.rank

    def exchange(data, out):
        comm.exchange([(data, peer)], [(out, peer)])

    def rounds(data, out):
        requests = [comm.recv_init(out, peer), comm.send_init(data, peer)]
        sw.start_all(requests)
        sw.wait_all(requests)

    for number, (source, take, layout, placed) in enumerate(trials(kit, 30)):
        move, out, back = [exchange, rounds, comm.copy][number % 3], kit.put(placed * 0), kit.put(source * 0)
        move(take(kit.put(source)), layout.select(out))
        assert_same(kit.get(out), placed)
        move(layout.select(out), take(back))
        assert_same(kit.get(back), only(take, source))


@case(*SHAREABLE)
def a_hundred_thousand_blocks_go_in_one_call(comm, kit):
    rows, order = values((100_000, 8)), np.random.default_rng(0).permutation(100_000)
    region, remote = link(comm, board := kit.put(rows * 0))
    scattered, backwards = (sw.Layout.indexed(starts, itemsize=32) for starts in (order, order[::-1]))
    remote.put(backwards.select(kit.put(rows)), signal=0, layout=scattered)
    region.wait()
    assert_same(kit.get(board)[order], rows[order[::-1]])
    remote.flush()
    comm.barrier()


@case(*SHAREABLE)
def a_collective_takes_a_selection(comm, kit):
    data = kit.put(np.arange(6.0))
    comm.allreduce(sw.Layout.indexed([4, 1], itemsize=8).select(data))
    assert kit.get(data).tolist() == [0, 2, 2, 3, 8, 5]


@case("cpu-numpy")
def a_wrong_layout_touches_no_memory(comm, kit):
    out, twice = np.zeros(8, "uint8"), sw.Layout.blocks([0, 2], [3, 1])
    assert (twice.nbytes, twice.bounds, sw.Layout.indexed([]).nbytes) == (4, (0, 3), 0)
    sliding = np.lib.stride_tricks.as_strided(out, (2, 2), (1, 1))
    wrong = [
        ("overflows", lambda: sw.Layout.strided([2**40, 2**40], [1, 1])),
        ("overflows", lambda: sw.Layout.strided([3], [2**62], itemsize=8)),
        ("overflows", lambda: sw.Layout.indexed([2**62], itemsize=8)),
        ("overflows", lambda: sw.Layout.blocks([1], [2**63 - 1])),
        ("before the start", lambda: sw.Layout.strided([3], [-1], 1)),
        ("dimensions", lambda: sw.Layout.strided([3, 2], [1])),
        ("from 0", lambda: sw.Layout.strided([-3], [1])),
        ("from 0", lambda: sw.Layout.indexed([3, -1])),
        ("from 0", lambda: sw.Layout.blocks([0], np.uint64([2**63]))),
        ("2 starts and 1 lengths", lambda: sw.Layout.blocks([0, 4], [1])),
        ("one dimension", lambda: sw.Layout.indexed([[0, 1]])),
        ("itemsize", lambda: sw.Layout.indexed([0], itemsize=0)),
        ("ends at byte 9", lambda: sw.Layout.indexed([8]).select(out)),
        ("contiguous", lambda: twice.select(out[::2])),
        ("read-only", lambda: comm.copy(b"a", sw.Layout.indexed([0]).select(b"b"))),
        ("must agree", lambda: comm.copy(b"abc", out)),
        ("overlaps", lambda: comm.copy(out[:4], out[2:6])),
    ]
    for target in (twice.select(out), sliding):
        calls = [comm.recv, comm.irecv, comm.recv_init, lambda into, _: comm.copy(b"abcd", into)]
        wrong += [("overlaps itself", lambda call=call, into=target: call(into, comm.rank)) for call in calls]
    for names, call in wrong:
        with pytest.raises(ValueError, match=names):
            call()
    for call in (lambda: sw.Layout.indexed([0.5]), lambda: twice.select(twice.select(out)), sw.Layout):
        with pytest.raises(TypeError):
            call()
    assert not out.any()
    comm.copy(twice.select(b"abc"), out[::2])
    assert out.tobytes() == b"a\0b\0c\0c\0"
