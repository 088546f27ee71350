"""Running a function as the ranks of a job."""

import contextlib
import inspect
import json
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import cloudpickle

from . import _native
from ._errors import RankFailed, Timeout
from ._join import init
from ._shelf import Shelf

Result = TypeVar("Result")

# The caller's path comes first, since it may be how this package and the function's module are found.
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import streamwire._spawn as s; s.run_rank()"
)


class _Failure(NamedTuple):
    time: float
    rank: int
    traceback: str
    pickled: bytes


def spawn(
    function: Callable[..., Result],
    n: int,
    args: Sequence[Any] = (),
    *,
    mps: bool = False,
    timeout: float | None = None,
    env: Mapping[str, str] | None = None,
) -> list[Result]:
    """Run ``function(comm, *args)`` in ``n`` new processes, and return their results in rank order.

    The communicator comes first whenever the function can take it, even if that pushes ``args`` on to
    parameters with defaults. Otherwise the function is called without it, and may call ``init`` itself.

    It may be defined in a script or a notebook: it, its arguments and its results go through cloudpickle.

    If a rank fails, the others are stopped, and ``RankFailed`` gives its traceback. ``mps`` runs a private
    MPS daemon, for ranks that share a GPU. ``timeout`` limits the whole job, in seconds. ``env`` adds
    environment variables, such as settings.
    """
    if not callable(function):
        raise TypeError(f"{function!r} is not callable")
    if n < 1:
        raise ValueError(f"the number of ranks must be at least 1, not {n}")
    # Each rank's slot gets its pickled result or its failure, and the last has the call.
    with contextlib.closing(Shelf.create(n + 1)) as shelf:
        shelf.put(n, (function, tuple(args)))
        path = json.dumps([str(entry) for entry in sys.path])
        line = [sys.executable, "-u", "-c", _PROGRAM, path, str(shelf.file.fileno())]
        first, timed_out = _native.run_job(line, n, list((env or {}).items()), mps, timeout)
        if timed_out and first is None:
            raise Timeout(f"spawn: the job ran past its timeout of {timeout} s")
        answers = [shelf.get(rank) for rank in range(n)]
    if first is None and None in answers:
        first = answers.index(None), 0
    if first is not None:
        raise _blame(answers, *first)
    return [pickle.loads(answer) for answer in answers]


def _blame(answers: list[Any], rank: int, status: int) -> RankFailed:
    """Describe the first failure. A rank that raises because its peer has may be the first to exit."""
    if isinstance(answers[rank], _Failure):
        first = min(answer for answer in answers if isinstance(answer, _Failure))
        rank, error = first.rank, RankFailed(f"rank {first.rank} raised an exception:\n\n{first.traceback}")
        # The traceback says it all if the exception's class cannot be made here.
        with contextlib.suppress(Exception):
            error.__cause__ = pickle.loads(first.pickled)
    elif status < 0:
        error = RankFailed(f"rank {rank} was killed by signal {-status} ({signal.strsignal(-status)})")
    else:
        error = RankFailed(
            f"rank {rank} exited with status {status}" + (" and no result" if status == 0 else "")
        )
    error.rank = rank
    return error


def _takes_comm(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    try:
        inspect.signature(function).bind(None, *args)
    except TypeError:
        return False
    except ValueError:
        # It is built in, and has no signature.
        pass
    return True


def run_rank() -> None:
    """Be one rank of ``spawn``."""
    shelf, rank = Shelf(int(sys.argv[2])), int(os.environ["STREAMWIRE_RANK"])
    os.set_inheritable(shelf.file.fileno(), False)
    del sys.argv[1:]
    try:
        function, args = shelf.get(int(os.environ["STREAMWIRE_SIZE"]))
        if _takes_comm(function, args):
            comm = init()
            result = function(comm, *args)
            comm.close()
        else:
            result = function(*args)
        shelf.put(rank, cloudpickle.dumps(result))
    except SystemExit:
        raise
    except BaseException as error:
        now, pickled = time.monotonic(), b""
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error)
        shelf.put(rank, _Failure(now, rank, traceback.format_exc(), pickled))
        _native.finalize(failed=True)
        sys.exit(1)
    finally:
        shelf.close()
