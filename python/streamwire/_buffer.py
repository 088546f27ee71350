"""Memory that belongs to no array library."""

import copy
import math
import operator
from collections.abc import Sequence
from typing import Any

from . import _native


class Buffer:
    """``nbytes`` of memory at ``pointer``, which every call takes as an array.

    ``device`` is the ordinal of its GPU, or None or ``"cpu"`` for host memory. Calls on device memory go on
    the legacy default stream unless they name another. The memory has to stay valid until its transfers are
    over, or for as long as ``owner`` lives.

    Array libraries take it without a copy, through DLPack, the CUDA Array Interface or NumPy's.
    """

    __module__ = "streamwire"

    def __init__(self, pointer: int, nbytes: int, device: object = None, *, owner: object = None) -> None:
        self.pointer, self.nbytes = operator.index(pointer), operator.index(nbytes)
        if not (0 <= self.pointer < 1 << 64 and 0 <= self.nbytes < 1 << 48) or (
            self.nbytes and not self.pointer
        ):
            raise ValueError(f"there is no memory of {nbytes} bytes at {pointer:#x}")
        self.device, self.owner = _ordinal(device), owner
        if self.device is None and _native.is_on_gpu(self.pointer):
            raise ValueError(f"{pointer:#x} is in device memory: give its GPU as device")
        self.dtype = "uint8"
        self.shape: tuple[int, ...] = (self.nbytes,)

    def view(self, dtype: object, shape: Sequence[int] | None = None) -> "Buffer":
        """Return the same memory as a row-major array, of a NumPy type or one such as ``"bfloat16"``."""
        from . import _dtypes

        name = _dtypes.spell(dtype)
        if name is None:
            raise TypeError(f"elements of {dtype} are not plain bytes")
        size, view = _dtypes.itemsize(name), copy.copy(self)
        view.dtype, view.shape = name, (self.nbytes // max(size, 1),) if shape is None else tuple(shape)
        if min(view.shape, default=0) < 0 or math.prod(view.shape) * size != self.nbytes:
            raise ValueError(f"{self.nbytes} bytes are not {name} of shape {view.shape}")
        return view

    def _interface(self, on_device: bool) -> dict[str, Any]:
        from . import _dtypes

        if on_device != (self.device is not None):
            raise AttributeError(
                "the buffer is on a GPU" if self.device is not None else "it is in host memory"
            )
        dtype = _dtypes.from_name(self.dtype)
        return {
            "shape": self.shape,
            "typestr": dtype.str,
            "descr": dtype.descr,
            "data": (self.pointer, False),
            "version": 3,
        }

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self._interface(on_device=False)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._interface(on_device=True) | {"stream": 1}

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0) if self.device is None else (2, self.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        from . import _dtypes

        device = self.__dlpack_device__()
        if copy or dl_device not in (None, device) or self.dtype not in _dtypes.DLPACK:
            raise BufferError("a Buffer is exported only where it is, and with one of DLPack's element types")
        if self.device is not None and stream is not None and stream > 1:
            _native.follow_default_stream(self.device, stream)
        versioned = max_version is not None and max_version[0] >= 1
        return _native.make_capsule(
            self, self.pointer, device, _dtypes.DLPACK[self.dtype], self.shape, versioned
        )

    def __copy__(self) -> "Buffer":
        twin = Buffer.__new__(Buffer)
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Buffer cannot be pickled: its pointer means nothing in another process")

    def __repr__(self) -> str:
        return f"<Buffer of {self.dtype} {self.shape} at {self.pointer:#x}, device {self.device}>"


def _ordinal(device: object) -> int | None:
    name = str(device).removeprefix("cuda:")
    if name in ("None", "False", "cpu"):
        return None
    if name in ("cuda", "True") or name.isdecimal():
        return int(name) if name.isdecimal() else 0
    raise ValueError(f"device is a GPU's ordinal, 'cpu' or None, not {device!r}")


def of_allocation(pointer: int, nbytes: int, device: int | None, allocation: object) -> Buffer:
    """Wrap the library's own memory."""
    return Buffer(pointer, nbytes, device, owner=allocation)
