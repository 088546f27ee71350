"""The package's exceptions. A wrong argument raises ValueError or TypeError instead."""


class Error(RuntimeError):
    """A failure, with the ``peer`` and ``tag`` that it concerns, or None."""

    peer: int | None = None
    tag: int | None = None


class PeerLost(Error):
    """The peer has died or closed. Other peers are unaffected."""


class Timeout(Error, TimeoutError):
    """The call's time ran out."""


class Truncated(Error):
    """The message is longer than the array. It is dropped, and the array is untouched."""


class Aborted(Error):
    """The other end gave the transfer up, or it was queued behind a failure."""


class Cancelled(Error):
    """The program has cancelled the request before it was matched. No data has moved."""


class Mismatch(Error, ValueError):
    """The ranks' calls do not go together."""


class Limit(Error):
    """A limit is reached, and waiting did not make room. The message names it."""


class Closed(Error, ValueError):
    """The communicator is closed or belongs to the parent of a fork, or the job is being stopped."""


class RankFailed(Error):
    """A rank of ``spawn`` has failed. The message holds its traceback, and ``__cause__`` its exception."""

    rank: int


_KINDS = {kind.__name__: kind for kind in Error.__subclasses__()}
for _kind in (Error, *_KINDS.values()):
    _kind.__module__ = "streamwire"


def new(kind: str, message: str, peer: int | None, tag: int | None) -> Error:
    """Make the exception for one of the library's kinds of error."""
    error = _KINDS.get(kind, Error)(message)
    error.peer, error.tag = peer, tag
    return error
