"""The heat equation on a torus, in CuPy on a halo plan, or in NumPy where there is no GPU.

Each rank updates the inside of its block while the halo travels, and the rim once that has come. The host
never waits for the GPU until the end, when each rank compares its block with the whole problem solved alone.

    streamwire run -n 4 --mps -- python heat.py
"""

import importlib
from typing import Any

import numpy as np

import streamwire as sw

BLOCK, STEPS, RATE = 128, 100, 0.2


def relax(old: Any, new: Any, rows: range, columns: range) -> None:
    """Advance a box of cells by one step."""

    def box(down: int = 0, right: int = 0) -> tuple[slice, slice]:
        return slice(rows.start + down, rows.stop + down), slice(columns.start + right, columns.stop + right)

    around = old[box(-1)] + old[box(1)] + old[box(0, -1)] + old[box(0, 1)]
    new[box()] = old[box()] + RATE * (around - 4 * old[box()])


comm = sw.init()
xp = importlib.import_module("numpy" if comm.device is None else "cupy")
grid = comm.grid([0, 0], periodic=True)
whole = np.random.default_rng(0).random([BLOCK * ranks for ranks in grid.dims])
own = tuple(slice(BLOCK * at, BLOCK * (at + 1)) for at in grid.coords)

fields = [xp.asarray(np.pad(whole[own], 1)) for _ in range(2)]
halos = [comm.halo([field], grid, width=1) for field in fields]
every, inner, ends = range(1, BLOCK + 1), range(2, BLOCK), [range(1, 2), range(BLOCK, BLOCK + 1)]

for step in range(STEPS):
    old, new, halo = fields[step % 2], fields[1 - step % 2], halos[step % 2]
    halo.start()
    relax(old, new, inner, inner)
    halo.wait()
    for end in ends:
        relax(old, new, end, every)
        relax(old, new, inner, end)

block = fields[STEPS % 2][1:-1, 1:-1]
block = block if comm.device is None else block.get()
comm.check()

for _ in range(STEPS):
    whole += RATE * (sum(np.roll(whole, by, axis) for axis in (0, 1) for by in (1, -1)) - 4 * whole)
np.testing.assert_allclose(block, whole[own], rtol=1e-12)
print(f"rank {comm.rank} at {grid.coords}, in {xp.__name__}: after {STEPS} steps, the block is right")
