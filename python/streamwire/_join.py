"""Joining a job, and leaving it at exit."""

import atexit
import math
import sys
from collections.abc import Callable, Iterable

from . import _native

Setting = str | int | float | bool | None


def init(device: object = None, **settings: Setting) -> _native.Comm:
    """Join the job that started this process, once every rank has called it. Alone, it is rank 0 of 1.

    ``device`` is a GPU, such as ``0`` or ``"cuda:0"``, or ``"cpu"`` for none. By default it is the local rank
    modulo the number of GPUs, if there are any. It becomes the thread's current device.

    Settings, such as ``timeout=30`` or ``pickle=False``, override their ``STREAMWIRE_`` variables.
    """
    return _native.init(_spell(device, settings))


def join(
    rank: int,
    size: int,
    allgather: Callable[[bytes], Iterable[bytes]],
    *,
    device: object = None,
    **settings: Setting,
) -> _native.Comm:
    """Like ``init``, for ranks that something else has started.

    ``allgather`` takes this rank's bytes and returns those of every rank, as mpi4py's ``comm.allgather``
    does. The default device is the thread's current one, if it has used one.
    """
    if not 0 <= rank < size:
        raise ValueError(f"there is no rank {rank} among {size}")
    return _native.join(rank, size, allgather, _spell(device, settings))


def _spell(device: object, settings: dict[str, Setting]) -> list[tuple[str, str]]:
    def spell(value: Setting) -> str:
        if isinstance(value, bool):
            return "on" if value else "off"
        if value is None or value == math.inf:
            return "none"
        return f"{value:.9f}" if isinstance(value, float) else str(value)

    if device is not None:
        name = str(device).removeprefix("cuda:")
        settings["device"] = {"cpu": "none", "cuda": "auto"}.get(name, name)
    return [(name, spell(value)) for name, value in settings.items()]


@atexit.register
def _leave() -> None:
    # After an uncaught exception, what is queued may wait for calls that will never be made.
    _native.finalize(failed=hasattr(sys, "last_value") and not hasattr(sys, "ps1"))
