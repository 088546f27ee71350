"""Waiting in asyncio's event loop, which the library's thread wakes through a descriptor."""

import asyncio
import itertools
import weakref
from typing import Any

from ._errors import Timeout
from ._native import Channel, Persistent, Request, Status, Wakeups


class _Waiters:
    """The tasks of one loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.wakeups, self.tokens = Wakeups(), itertools.count()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.wakeups.fileno(), self.wake)

    def wake(self) -> None:
        for token in self.wakeups.take():
            future = self.futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_LOOPS: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters] = weakref.WeakKeyDictionary()


async def _until_ready(source: Request | Persistent | Channel, deadline: float | None = None) -> bool:
    """Wait until a call on ``source`` would not block. Return False at the loop's ``deadline``."""
    loop = asyncio.get_running_loop()
    waiters = _LOOPS.get(loop) or _LOOPS.setdefault(loop, _Waiters(loop))
    token = next(waiters.tokens)
    try:
        while not source._poll(waiters.wakeups, token):
            future = waiters.futures[token] = loop.create_future()
            if deadline is None:
                await future
            elif not (await asyncio.wait([future], timeout=deadline - loop.time()))[0]:
                return False
    finally:
        waiters.futures.pop(token, None)
    return True


async def finish(request: Request) -> Status:
    """Await a request."""
    await _until_ready(request)
    return request.synchronize()


def _deadline(limit: float | None) -> float | None:
    return None if limit is None else asyncio.get_running_loop().time() + limit


async def finish_round(request: Persistent, limit: float | None) -> Status:
    """Await a persistent request, which fails after ``limit`` seconds as it would in a thread's wait."""
    return request.status if await _until_ready(request, _deadline(limit)) else request.synchronize(timeout=0)


async def receive(
    channel: Channel, out: tuple[Any, ...], stream: Any, timeout: float | None, limit: float | None
) -> Any:
    """Await a channel's next message for ``limit`` seconds. ``timeout`` is the call's own argument."""
    deadline = _deadline(limit)
    # Another thread may take the message, or a host array may have to wait for the sender's stream.
    while await _until_ready(channel, deadline):
        if received := channel._try_recv(out, stream, timeout):
            return received[0]
    raise Timeout(f"channel recv from rank {channel.peer}: no whole message came in time")
