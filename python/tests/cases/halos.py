"""Grids and halo plans, against NumPy's padding."""

import gc
import random
import weakref

import numpy as np
import pytest

import streamwire as sw
from cases.gpu import STREAMED, warm
from cases.rounds import WRITABLE
from harness import BRIEF, assert_same, case, eventually, values


def blocks(grid, whole, widths, corners=True):
    """Return this rank's block of an array with a halo of zeros, and the same after an exchange."""
    padded, own, crossed = whole, [], np.zeros((), int)
    for axis, width in enumerate(widths):
        pads = [(width, width) if other == axis else (0, 0) for other in range(whole.ndim)]
        padded = np.pad(padded, pads, "wrap" if grid.periodic[axis] else "constant")
        size = whole.shape[axis] // grid.dims[axis]
        own.append(slice(grid.coords[axis] * size, (grid.coords[axis] + 1) * size + 2 * width))
        crossed = np.add.outer(crossed, np.pad(np.zeros(size, int), width, constant_values=1))
    before, after = padded[tuple(own)].copy(), padded[tuple(own)].copy()
    before[crossed > 0] = 0
    after[crossed > (len(widths) if corners else 1)] = 0
    return before, after


def spread(kit, block, form):
    """Return an array of the kit's that is equal to a block, and lies in memory in one of four ways."""
    if form == 1:
        return kit.put(block.swapaxes(0, -1).copy()).swapaxes(0, -1)
    if form == 2:
        return kit.put(np.repeat(block, 2, -1))[..., ::2]
    return kit.put(block[::-1].copy())[::-1] if form == 3 and kit.reverses else kit.put(block)


@case(*WRITABLE)
def random_halos_are_filled_as_numpy_pads(comm, kit):
    dice = random.Random(3)
    for number in range(12 if kit.gpu else 40):
        axes, corners = dice.randint(1, 3), dice.random() < 0.5
        dims = dice.sample([2, 1, 1][:axes], axes)
        grid = comm.grid(dims, [dice.random() < 0.7 for _ in dims])
        widths, pairs = [dice.choice([0, 1, 1, 2]) for _ in dims], []
        shape = [ranks * dice.randint(2, 5) for ranks in dims]
        for seed in range(dice.randint(1, 2)):
            whole = values(shape + dice.choice([[], [3]]), dice.choice(["u1", "f4", "f8"]), seed)
            before, after = blocks(grid, whole, widths, corners)
            pairs.append((spread(kit, before, dice.randrange(4)), after))
        halo = comm.halo([field for field, _ in pairs], grid, widths, corners=corners)
        for call in (halo.start, halo.wait):
            for neighbour in [[None], halo.directions, range(len(halo.peers))][number % 3]:
                call(neighbour)
        assert not halo.is_active
        for field, after in pairs:
            assert_same(kit.get(field), after)
        halo.free()


@case(*WRITABLE)
def one_neighbour_does_not_wait_for_another(comm, kit):
    grid, peer = comm.grid([0]), 1 - comm.rank
    before, after = blocks(grid, values((8, 5000)), [1])
    halo = comm.halo(field := kit.put(before), grid)
    assert (halo.peers, halo.directions) == ([peer, peer], [(-1,), (1,)])
    early, late = [(1,), (-1,)][comm.rank], [(-1,), (1,)][comm.rank]
    halo.start(early)
    halo.wait(early)
    assert kit.get(field).any(1).tolist() == [bool(comm.rank), *[True] * 4, not comm.rank]
    if comm.rank == 0:
        halo.start(late)
        assert halo.is_active and halo.test(early) and not halo.test(late) and not halo.test()
        for call in (halo.start, halo.free):
            with pytest.raises(ValueError, match="active"):
                call()
    comm.barrier()
    if comm.rank == 1:
        halo.start(late)
    halo.wait()
    assert_same(kit.get(field), after)


@case(*WRITABLE)
def a_plan_is_made_of_listed_neighbours(comm, kit):
    mesh, host = kit.put(np.int32([10, 11, 12, 13, 0, 0, 0, 0]) * (comm.rank + 1)), np.zeros(2, "int32")
    shared, peer = sw.Layout.indexed([3, 1], itemsize=4).select(mesh), 1 - comm.rank
    halo = comm.halo_of(
        [
            (peer, [shared, (mesh[:2], 7)], [(host, 7), mesh[4:6]]),
            (comm.rank, mesh[2:3], mesh[6:7]),
            (sw.NULL, [], mesh[7:]),
        ]
    )
    assert halo.peers == [peer, comm.rank, sw.NULL]
    halo.start()
    halo.wait()
    assert host.tolist() == [10 * (peer + 1), 11 * (peer + 1)]
    assert kit.get(mesh)[4:].tolist() == [13 * (peer + 1), 11 * (peer + 1), 12 * (comm.rank + 1), 0]


@case("cpu-numpy")
def a_plan_runs_on_a_cpu_stream_and_keeps_its_fields(comm, kit):
    grid, stream = comm.grid([2], periodic=False), sw.CpuStream()
    field = np.full(4, comm.rank + 1.0)
    halo, alive = comm.halo([field], grid), weakref.ref(field)
    for _ in range(3):
        stream.run(np.multiply, field[1:3], 2, field[1:3])
        for call in (halo.start, halo.wait):
            for direction in ([-1], [1]):
                call(direction, stream=stream)
    stream.synchronize()
    assert field.tolist() == [[1, 8, 8, 16], [8, 16, 16, 2]][comm.rank]
    del field
    gc.collect()
    assert alive() is not None
    halo.free()
    eventually(lambda: comm.check() or alive() is None)
    with pytest.raises(ValueError, match="freed"):
        halo.start()


@case("cpu-numpy")
def a_wrong_plan_is_refused(comm, kit):
    grid, field, peer = comm.grid((0, 0), (False, True)), np.zeros((6, 6)), 1 - comm.rank
    assert (grid.dims, grid.periodic, grid.coords) == ((2, 1), (False, True), (comm.rank, 0))
    assert [grid.neighbour(step) for step in ([1, 0], [0, 5])] == [[1, sw.NULL][comm.rank], comm.rank]
    assert grid.coords_of(1) == (1, 0)
    halo = comm.halo([field], grid)
    wrong = [
        ("multiply", lambda: comm.grid([3])),
        ("from 0 up", lambda: comm.grid([-2])),
        ("axes", lambda: comm.grid([2], [True, True])),
        ("no rank 2", lambda: grid.coords_of(2)),
        ("interior", lambda: comm.halo([field], grid, 3)),
        ("width", lambda: comm.halo([field], grid, -1)),
        ("axes", lambda: comm.halo([field], grid, [1])),
        ("axes", lambda: comm.halo([field[0]], grid)),
        ("overlaps", lambda: comm.halo([field, field], grid)),
        ("read-only", lambda: comm.halo([np.broadcast_to(field, (6, 6))], grid)),
        ("overlaps", lambda: comm.halo_of([(peer, field, field[0])])),
        ("rank", lambda: comm.halo_of([(2, field, [])])),
        ("no neighbour 3", lambda: halo.start(3)),
        *[("direction", lambda at=at: halo.start(at)) for at in ([1], [0, 0], [1, 1], [2, 0])],
    ]
    for names, call in wrong:
        with pytest.raises(ValueError, match=names):
            call()
    selection = sw.Layout.indexed([0]).select(field)
    for call in (
        lambda: comm.halo([field], [2, 1]),
        lambda: comm.halo([selection], grid),
        lambda: comm.halo_of([(peer, field)]),
        lambda: comm.grid([2], "yes"),
    ):
        with pytest.raises(TypeError):
            call()
    if comm.rank == 0:
        halo.start()
        with pytest.raises(sw.Timeout):
            halo.wait(timeout=BRIEF)
    comm.barrier()


@case(*STREAMED)
def a_halo_exchange_is_captured(comm, kit):
    grid, whole = comm.grid([2, 1]), values((64, 48))
    before, after = blocks(grid, whole, [1, 1])
    field, other = warm(kit, kit.put(before)), kit.stream()
    halo = comm.halo([field], grid, corners=True)

    def body():
        field.__iadd__(1)
        halo.start()
        halo.wait()

    replay = kit.capture(body)
    comm.barrier()
    for _ in range(5):
        replay()
    assert_same(kit.get(field), after + 5)
    kit.delay(0.1)
    field += 1
    halo.start(stream=other)
    halo.wait(stream=other)
    other.synchronize()
    assert_same(kit.get(field), after + 6)
