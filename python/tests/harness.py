"""Cases that run on two ranks. All of one library's run in one job, since importing it takes seconds."""

import importlib
import pkgutil
import selectors
import time
import traceback
from pathlib import Path

import numpy as np

import streamwire as sw

# Bytes past the eager limit.
LONG = 100_000
# The timeout of a call that is meant to run out.
BRIEF = 0.05


def case(*libraries, where=lambda kit: True):
    """Declare a function of a communicator and a kit as a case, for kits whose names begin like these."""

    def declare(function):
        function.suits = lambda name, kit: name.startswith(libraries or "") and where(kit)
        return function

    return declare


def all_cases():
    folder = str(Path(__file__).with_name("cases"))
    modules = [importlib.import_module(f"cases.{module.name}") for module in pkgutil.iter_modules([folder])]
    return {
        name: value for module in modules for name, value in vars(module).items() if hasattr(value, "suits")
    }


def run_cases(name, titles):
    """Be one rank. Return each case's traceback, or None."""
    from kits import KITS

    kit, outcomes = KITS[name], {}
    importlib.import_module(kit.library)
    world = sw.init(device=None if kit.gpu else "cpu", timeout=10)
    for title, function in all_cases().items():
        if title in titles:
            comm = world.dup(timeout=60)
            try:
                function(comm, kit)
                kit.synchronize()
                comm.check()
                outcomes[title] = None
            except BaseException:
                outcomes[title] = f"rank {comm.rank}: {traceback.format_exc()}"
                outcomes[title] += "".join(f"Unreported: {error!r}\n" for error in settle(comm, kit))
    world.close()
    return outcomes


def settle(comm, kit):
    """Take the failures that a case left behind, so that the next does not get them."""
    kit.synchronize()
    errors = []
    while True:
        try:
            comm.check()
            return errors
        except sw.Error as error:
            errors.append(error)


def values(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).integers(1, 100, shape).astype(dtype)


def assert_same(actual, expected):
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (actual.dtype, actual.shape)
    assert actual.tobytes() == expected.tobytes(), f"{actual!r}\nis not\n{expected!r}"


def eventually(condition):
    """Wait for something that no call of the library's brings about."""
    deadline = time.monotonic() + 5
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.01)


class CountingSelector(selectors.DefaultSelector):
    selects = 0

    def select(self, timeout=None):
        self.selects += 1
        return super().select(timeout)
