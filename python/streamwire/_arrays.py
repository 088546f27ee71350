"""What each array library knows of its arrays: where their bytes are, and on which stream."""

import array
import ctypes
import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _dtypes, _native
from ._buffer import Buffer

DEVICE = 1
READ_ONLY = 2
# Its stream has to wait for a transfer that is on another.
BOTH_WAYS = 4
# Dropping its owner may free device memory, where other libraries would only return it to a cache.
FREES = 8
# Its stream is its library's current one.
CURRENT = 16
# Times one more than the ordinal of its GPU, if that is known. Otherwise the driver is asked.
GPU = 32

# The address of the first element, the bytes of all, the bits above, the handle of its stream, the shape
# with the strides in bytes and the size of an element unless it is contiguous, and what keeps it alive.
Facts = tuple[int, int, int, int, tuple[Sequence[int], Sequence[int], int] | None, object]

# It takes the array, whether that is to be written, and the handle of any CUDA stream that the call names.
# For host memory with the buffer protocol, it may say only whether the array is NumPy's.
Reader = Callable[[Any, bool, int | None], Facts | bool]

# By type. The native module looks here first.
READERS: dict[type, Reader | bool] = {}

# The native module reads the fields of this type, if it knows where they are in this version of NumPy.
NDARRAY = np.ndarray if np.__version__.startswith(("1.", "2.")) else None

_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13


def library_of(kind: type) -> str | None:
    """Name the library of an array type, if it is one that gets special care."""
    known = [
        ("numpy", "ndarray"),
        ("torch", "Tensor"),
        ("cupy", "ndarray"),
        ("jax", "Array"),
        ("streamwire", "Buffer"),
    ]
    for library, name in known:
        if issubclass(kind, getattr(sys.modules.get(library), name, ())):
            return library
    return (
        "numba"
        if kind.__module__.startswith("numba.cuda") and hasattr(kind, "__cuda_array_interface__")
        else None
    )


def read(item: Any, writes: bool, stream: int | None) -> Facts | bool:
    """Read an array of a type that has not been seen yet."""
    kind = type(item)
    readers: dict[str | None, Reader | bool] = {
        "numpy": True,
        "torch": _torch,
        "cupy": _cupy,
        "jax": _jax,
        "streamwire": _buffer,
    }
    plain = issubclass(kind, (bytes, bytearray, memoryview, array.array))
    reader = False if plain else readers.get(library_of(kind), _foreign)
    if len(READERS) > 256:
        READERS.clear()
    READERS[kind] = reader
    return reader if isinstance(reader, bool) else reader(item, writes, stream)


def _torch(tensor: Any, writes: bool, stream: int | None) -> Facts:
    torch, ordinal = sys.modules["torch"], tensor.get_device()
    if tensor.layout is not torch.strided or not (tensor.is_cuda or tensor.is_cpu):
        raise TypeError(
            f"a tensor has to be dense and on the CPU or CUDA, not {tensor.layout} on {tensor.device}"
        )
    if tensor.is_conj() or tensor.is_neg():
        if writes:
            raise ValueError("cannot receive into a conjugated or negated view")
        tensor = tensor.resolve_conj().resolve_neg()
    if writes:
        torch.autograd.graph.increment_version(tensor)
    # The tensor itself may be given other memory, by an assignment to its data.
    strides, storage = None, tensor.untyped_storage()
    if not tensor.is_contiguous():
        size = tensor.element_size()
        strides = tensor.shape, [stride * size for stride in tensor.stride()], size
    if ordinal < 0:
        return tensor.data_ptr(), tensor.nbytes, 0, 0, strides, storage
    own = torch._C._cuda_getCurrentRawStream(ordinal)
    return tensor.data_ptr(), tensor.nbytes, DEVICE + CURRENT + GPU * (ordinal + 1), own, strides, storage


def write_marker(item: Any) -> Callable[[], None] | None:
    """Return a function that tells autograd of a write to an array, if it is a tensor."""
    if library_of(type(item)) != "torch":
        return None
    return functools.partial(sys.modules["torch"].autograd.graph.increment_version, item)


def _cupy(item: Any, writes: bool, stream: int | None) -> Facts:
    data = item.data
    ordinal = data.device_id
    strides = None if item.flags.c_contiguous else (item.shape, item.strides, item.itemsize)
    own = sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr
    return data.ptr, item.nbytes, DEVICE + CURRENT + GPU * (ordinal + 1), own, strides, item


def _jax(item: Any, writes: bool, stream: int | None) -> Facts:
    if writes:
        raise ValueError(
            "cannot receive into a JAX array, which is read-only: a channel's recv() returns new ones"
        )
    address, nbytes, flags, own, strides, capsule = _dlpack(item, writes, stream)
    return address, nbytes, flags & ~FREES | READ_ONLY, own, strides, capsule


def _buffer(item: Buffer, writes: bool, stream: int | None) -> Facts:
    # Raw memory has no stream of its own to be ordered after.
    flags = 0 if item.device is None else DEVICE | FREES
    return item.pointer, item.nbytes, flags, stream or 0, None, item if item.owner is None else item.owner


def _foreign(item: Any, writes: bool, stream: int | None) -> Facts | bool:
    if hasattr(item, "__dlpack__"):
        return _dlpack(item, writes, stream)
    interface = getattr(item, "__cuda_array_interface__", None)
    if interface is None:
        try:
            memoryview(item).release()
        except TypeError:
            raise TypeError(
                f"a {type(item).__name__} is not an array: channels carry Python objects"
            ) from None
        return False
    if interface.get("mask") is not None:
        raise TypeError("an array with a mask cannot be transferred")
    (address, read_only), shape, size = (
        interface["data"],
        interface["shape"],
        np.dtype(interface["typestr"]).itemsize,
    )
    strides = (shape, interface["strides"], size) if interface.get("strides") else None
    flags = DEVICE | BOTH_WAYS | FREES | READ_ONLY * bool(read_only)
    return address or 0, math.prod(shape) * size, flags, interface.get("stream") or 0, strides, item


def _export(item: Any, stream: int | None) -> tuple[object, bool]:
    """Return a DLPack capsule whose contents are ordered on ``stream``, and whether they are on a GPU."""
    kind = item.__dlpack_device__()[0]
    if kind not in (_CPU, _CUDA, _PINNED, _MANAGED):
        raise TypeError(f"the array is on a device of DLPack type {kind}, and not on the CPU or CUDA")
    on_gpu = kind in (_CUDA, _MANAGED)
    order = {"stream": stream or 1} if on_gpu else {}
    try:
        return item.__dlpack__(**order, max_version=(1, 1)), on_gpu
    except TypeError:
        # The protocol's way to find that a producer is older than its version 1.
        return item.__dlpack__(**order), on_gpu


def _dlpack(item: Any, writes: bool, stream: int | None) -> Facts:
    capsule, on_gpu = _export(item, stream)
    address, (_, bits, lanes), shape, steps, notes = _native.read_capsule(capsule)
    if bits * lanes % 8:
        raise TypeError(f"elements of {bits * lanes} bits cannot be transferred")
    if writes and notes & 2:
        raise ValueError(f"cannot receive into a {type(item).__name__}, which exports only a copy of itself")
    size = bits * lanes // 8
    # CuPy divides a negative stride by the element's size as an unsigned number.
    strides = None if steps is None else (shape, [ctypes.c_int64(step * size).value for step in steps], size)
    flags = (DEVICE | FREES) * on_gpu | READ_ONLY * (notes & 1)
    return address, math.prod(shape) * size, flags, stream or 0, strides, capsule


def form_of(item: Any) -> tuple[str | None, tuple[int, ...], bool]:
    """Return an array's element type by name, its shape, and whether it is on a GPU."""
    library = library_of(type(item))
    if library == "torch":
        return str(item.dtype).removeprefix("torch."), tuple(item.shape), item.is_cuda
    if library == "streamwire":
        return item.dtype, item.shape, item.device is not None
    if library == "jax":
        return _dtypes.name_of(item.dtype), item.shape, item.__dlpack_device__()[0] == _CUDA
    if library is not None:
        return _dtypes.name_of(item.dtype), tuple(map(int, item.shape)), library != "numpy"
    if hasattr(item, "__dlpack__"):
        capsule, on_gpu = _export(item, None)
        _, (code, bits, lanes), shape, _, _ = _native.read_capsule(capsule)
        return _dtypes.NAMES.get((code, bits)), (*shape, *[lanes] * (lanes > 1)), on_gpu
    interface = getattr(item, "__cuda_array_interface__", None)
    if interface is not None:
        return _dtypes.name_of(np.dtype(interface["typestr"])), tuple(map(int, interface["shape"])), True
    return form_of(np.asarray(memoryview(item)))


def dtype_name(item: Any) -> str | None:
    """Name an array's element type, unless it is raw bytes."""
    name = form_of(item)[0]
    if isinstance(item, (bytes, bytearray, Buffer)) and name == "uint8":
        return None
    return name or "an unknown type"


def stream_handle(stream: Any) -> int:
    """Return the driver's handle of any library's CUDA stream."""
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        # PyTorch's, CuPy's and Numba's names, from before that protocol.
        handle = next(
            (getattr(stream, name) for name in ("cuda_stream", "ptr", "handle") if hasattr(stream, name)),
            stream,
        )
        handle = getattr(handle, "value", handle) or 0 if handle is not stream else handle
    try:
        return operator.index(handle)
    except TypeError:
        raise TypeError(f"stream is a CUDA stream, its handle or a CpuStream, not {stream!r}") from None


def current_stream(kind: type, ordinal: int) -> int:
    """Return the handle of the current stream of a device array type's library, or else the legacy one's."""
    library = library_of(kind)
    if library == "torch":
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(ordinal))
    return int(sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr) if library == "cupy" else 0


def integers(items: Any, what: str) -> np.ndarray[Any, Any]:
    """Return a list of integers as aligned and contiguous words, without a copy if it is that already."""
    given = np.asarray(items)
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers of at most 64 bits, not {given.dtype}")
    if given.ndim != 1:
        raise ValueError(f"{what} must have one dimension, not {given.ndim}")
    return np.require(given, np.int64, ["C", "A"])


def handle_argument(handle: bytes) -> np.ndarray[Any, Any]:
    """Return a device handle as CuPy passes a structure by value."""
    return np.frombuffer(handle, np.dtype([("opaque", np.uint64, (len(handle) // 8,))])).copy()
