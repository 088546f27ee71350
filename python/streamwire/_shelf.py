"""Values that ``spawn`` and its ranks leave each other, in a file that has no name and goes with them."""

import fcntl
import mmap
import os
import struct
import tempfile
from typing import Any

import cloudpickle

# The file begins with where each slot's pickle starts and ends.
_SPAN = struct.Struct("QQ")


class Shelf:
    def __init__(self, descriptor: int) -> None:
        self.file = os.fdopen(descriptor, "r+b")

    @classmethod
    def create(cls, slots: int) -> "Shelf":
        """Child processes inherit its descriptor, which is never one of the standard streams."""
        with tempfile.TemporaryFile() as file:
            file.truncate(slots * _SPAN.size)
            return cls(fcntl.fcntl(file, fcntl.F_DUPFD, 3))

    def put(self, slot: int, value: object) -> None:
        """A process may be killed at any moment, so the span is written last."""
        pickled = cloudpickle.dumps(value)
        # All processes share the file's position.
        fcntl.lockf(self.file, fcntl.LOCK_EX)
        try:
            start = self.file.seek(0, os.SEEK_END)
            self.file.write(pickled)
            self.file.flush()
            os.pwrite(self.file.fileno(), _SPAN.pack(start, start + len(pickled)), slot * _SPAN.size)
        finally:
            fcntl.lockf(self.file, fcntl.LOCK_UN)

    def get(self, slot: int) -> Any:
        """``None`` if nothing has been put there."""
        with mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            start, end = _SPAN.unpack_from(content, slot * _SPAN.size)
            return cloudpickle.loads(content[start:end]) if end else None

    def close(self) -> None:
        self.file.close()
