"""Connections between programs that were started separately."""

from . import _native
from ._join import Setting, _spell

# In seconds. It stands for no limit, which the setting init_timeout cannot be.
_AGES = 1e9


def listen(
    address: str, *, secret: str | bytes | None = None, device: object = None, **settings: Setting
) -> _native.Listener:
    """Listen on ``"HOST:PORT"`` for programs that ``connect`` with the same secret.

    With port 0, the system chooses one. The default secret is ``STREAMWIRE_SECRET``, or else the one in
    ``~/.streamwire/secret``, which is made if need be.

    ``device`` and the settings are as for ``init``, and apply to every connection. The default device is the
    accepting thread's current one, if it has used one, or else GPU 0.
    """
    return _native.listen(address, _encode(secret), _spell(device, settings))


def connect(
    address: str,
    *,
    secret: str | bytes | None = None,
    device: object = None,
    timeout: float | None = None,
    **settings: Setting,
) -> _native.Comm:
    """Return a communicator in which this end is rank 1, and rank 0 is the program that listens there.

    It waits for that to exist and to accept, for at most the setting ``init_timeout``. As with a socket,
    ``timeout`` limits both this call and the communicator's later ones. The rest is as for ``listen``.
    """
    if timeout is not None:
        settings = {"timeout": timeout, "init_timeout": min(timeout, _AGES), **settings}
    return _native.connect(address, _encode(secret), _spell(device, settings))


def _encode(secret: str | bytes | None) -> bytes | None:
    return secret.encode(errors="surrogateescape") if isinstance(secret, str) else secret
