"""Communication as a GPU stream operation.

    import streamwire as sw

    comm = sw.init()
    channel = comm.channel(1 - comm.rank)
    channel.send(tensor, {"step": 7})
    theirs, meta = channel.recv()

Start the ranks with ``streamwire run -n 2 -- python program.py``, or with ``spawn``.
"""

from pathlib import Path as _Path

from . import topo
from ._buffer import Buffer
from ._constants import ANY, NULL
from ._errors import (
    Aborted,
    Cancelled,
    Closed,
    Error,
    Limit,
    Mismatch,
    PeerLost,
    RankFailed,
    Timeout,
    Truncated,
)
from ._join import init, join
from ._listen import connect, listen
from ._native import VERSION as __version__
from ._native import (
    Channel,
    Comm,
    Counter,
    CpuStream,
    Grid,
    Halo,
    Layout,
    Listener,
    Paths,
    Persistent,
    Region,
    Remote,
    Report,
    Request,
    Route,
    Selection,
    Status,
    match,
    prepare_all,
    start_all,
    try_match,
    try_prepare_all,
    wait_all,
    wait_any,
)
from ._spawn import spawn

__all__ = [
    "ANY",
    "NULL",
    "Aborted",
    "Buffer",
    "Cancelled",
    "Channel",
    "Closed",
    "Comm",
    "Counter",
    "CpuStream",
    "Error",
    "Grid",
    "Halo",
    "Layout",
    "Limit",
    "Listener",
    "Mismatch",
    "Paths",
    "PeerLost",
    "Persistent",
    "RankFailed",
    "Region",
    "Remote",
    "Report",
    "Request",
    "Route",
    "Selection",
    "Status",
    "Timeout",
    "Truncated",
    "__version__",
    "connect",
    "get_include",
    "init",
    "join",
    "listen",
    "match",
    "prepare_all",
    "spawn",
    "start_all",
    "topo",
    "try_match",
    "try_prepare_all",
    "wait_all",
    "wait_any",
]


def get_include() -> str:
    """Return the folder of the device headers, for a kernel compiler's ``-I`` option."""
    return str(_Path(__file__).with_name("include"))
