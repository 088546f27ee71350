"""The items of a channel's message: which are arrays, what they arrive in, and the pickling of the rest."""

import importlib
import io
import math
import pickle
import sys
from collections import OrderedDict as OrderedDict
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from . import _arrays, _dtypes
from ._buffer import Buffer
from ._native import Allocator

# An array's library, element type and shape, and whether it is on a GPU.
Description = tuple[str, str, tuple[int, ...], bool]


def describe(item: Any, in_pickle: bool = False) -> Description | None:
    """Describe an item that travels as an array. Subclasses are more than elements, and are pickled.

    So is what has only the buffer protocol, within a pickled object, which counts on getting its type back.
    """
    kind = type(item)
    if kind is np.ndarray:
        name = _dtypes.name_of(item.dtype)
        return None if name is None else ("numpy", name, item.shape, False)
    if kind is bytearray:
        return "bytearray", "uint8", (len(item),), False
    library = _arrays.library_of(kind)
    if library == "torch":
        torch = sys.modules["torch"]
        dense = item.layout is torch.strided and not (item.is_quantized or item.is_nested)
        is_array = kind in (torch.Tensor, torch.nn.Parameter) and dense and (item.is_cuda or item.is_cpu)
    elif library is None:
        protocols = ("__dlpack__", "__cuda_array_interface__")
        has = any(hasattr(kind, name) or name in getattr(item, "__dict__", ()) for name in protocols)
        has = has or (kind is memoryview or not in_pickle) and _has_buffer(item)
        is_array = has and not isinstance(item, (type, np.generic, bytes, bytearray))
    elif library == "jax":
        # JAX exports neither its random keys nor elements of less than a byte.
        is_array = isinstance(item.dtype, np.dtype) and item.dtype.name in _dtypes.DLPACK
    else:
        is_array = library != "numpy"
    if not is_array:
        return None
    name, shape, on_gpu = _arrays.form_of(item)
    return None if name is None else (library or ("streamwire" if on_gpu else "numpy"), name, shape, on_gpu)


def _has_buffer(item: Any) -> bool:
    """Whether it has the buffer protocol, with elements that NumPy knows."""
    try:
        np.asarray(memoryview(item))
    except (TypeError, ValueError, BufferError, NotImplementedError):
        return False
    return True


def is_named_tuple(item: tuple[Any, ...]) -> bool:
    """Whether a tuple is all that its class and its items make it."""
    kind = type(item)
    pickles_plainly = kind.__reduce__ is tuple.__reduce__ and kind.__reduce_ex__ is tuple.__reduce_ex__
    return hasattr(kind, "_make") and pickles_plainly and not getattr(item, "__dict__", None)


class Slot(NamedTuple):
    """Stands for one of a message's arrays."""

    number: int


def slots(count: int) -> list[Slot]:
    """Return a stand-in for each array."""
    return [Slot(number) for number in range(count)]


def destinations(
    descriptions: tuple[Description, ...],
    outline: tuple[Any, ...] | None,
    out: tuple[Any, ...],
    allocate: Allocator,
) -> tuple[list[Any], list[int] | None]:
    """Return the arrays to receive into, and the indices of those that ``finish`` has to convert."""
    given = {} if outline is None else _assign(outline, out)
    arrays, later = [], []
    for number, (library, dtype, shape, on_gpu) in enumerate(descriptions):
        if number in given:
            own_dtype, own_shape, _ = _arrays.form_of(given[number])
            if (own_dtype, own_shape) != (dtype, shape):
                raise ValueError(
                    f"the message has an array of dtype {dtype} and shape {shape}, and out one of dtype "
                    f"{own_dtype} and shape {own_shape}: the message is still in the channel"
                )
            arrays.append(given[number])
        elif library == "numpy":
            arrays.append(np.empty(shape, _dtypes.from_name(dtype)))
        else:
            arrays.append(_new(library, dtype, shape, allocate, allocate.device if on_gpu else None))
            later += [number] * (library == "jax")
    return arrays, later or None


def _assign(items: tuple[Any, ...], out: tuple[Any, ...]) -> dict[int, Any]:
    """Find the array of ``out`` for each slot of a message that has one."""
    given: dict[int, Any] = {}

    def match(item: Any, into: Any) -> bool:
        if isinstance(into, dict):
            return isinstance(item, dict) and all(key in item and match(item[key], into[key]) for key in into)
        if isinstance(into, (list, tuple)):
            return type(item) in (list, tuple) and len(item) == len(into) and all(map(match, item, into))
        return into is None or type(item) is Slot and given.setdefault(item.number, into) is into

    left = iter(items)
    for position, into in enumerate(out):
        is_array = into is not None and not isinstance(into, (dict, list, tuple))
        item = next((item for item in left if type(item) is Slot or not is_array), left)
        if item is left or not match(item, into):
            raise ValueError(
                f"the message has no arrays where argument {position} has: it is still in the channel"
            )
    return given


def _new(library: str, dtype: str, shape: tuple[int, ...], allocate: Allocator, device: int | None) -> Any:
    if library == "bytearray":
        return bytearray(shape[0])
    if library == "torch":
        torch = importlib.import_module("torch")
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu" if device is None else device)
    if library == "jax":
        kept = importlib.import_module("jax").dtypes.canonicalize_dtype(_dtypes.from_name(dtype))
        if kept != _dtypes.from_name(dtype):
            raise ValueError(f"the message has a JAX array of {dtype}, which needs jax_enable_x64 here too")
    if device is None and library != "streamwire":
        return np.empty(shape, _dtypes.from_name(dtype))
    # Both allocate on the thread's current GPU, which is the rank's only in the thread that has joined.
    if library == "cupy":
        cupy = importlib.import_module("cupy")
        if cupy.cuda.runtime.getDevice() == device:
            return cupy.empty(shape, _dtypes.from_name(dtype))
        with cupy.cuda.Device(device):
            return cupy.empty(shape, _dtypes.from_name(dtype))
    if library == "numba":
        cuda = importlib.import_module("numba.cuda")
        with cuda.gpus[device]:
            return cuda.device_array(shape, _dtypes.from_name(dtype))
    return allocate(math.prod(shape) * _dtypes.itemsize(dtype), device is not None).view(dtype, shape)


def finish(arrays: list[Any], indices: list[int]) -> list[Any]:
    """Return a message's arrays, with JAX's in place of what has been received for them."""
    jax, arrays = importlib.import_module("jax"), arrays.copy()
    for index in indices:
        if isinstance(arrays[index], Buffer):
            arrays[index] = importlib.import_module("jax.dlpack").from_dlpack(arrays[index])
        else:
            arrays[index] = jax.device_put(arrays[index], jax.devices("cpu")[0])
    return arrays


def _is_in_main(item: Any) -> bool:
    """Whether a class or function is the running script's, and can be found there by its name."""
    found: Any = sys.modules.get("__main__")
    for name in item.__qualname__.split("."):
        found = getattr(found, name, None)
    return item.__module__ == "__main__" and found is item


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Leaves arrays out, and lists them. Classes and functions go by name, or by value if they have none."""

    arrays: list[Any]
    descriptions: list[Description]

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, (type, FunctionType)):
            # By value, the script's classes would arrive as strangers to the receiver's own.
            return NotImplemented if _is_in_main(item) else super().reducer_override(item)
        # A parameter stays one, around its tensor.
        description = None if type(item).__name__ == "Parameter" else describe(item, in_pickle=True)
        if description is None:
            return NotImplemented
        self.arrays.append(item)
        self.descriptions.append(description)
        return Slot, (len(self.arrays) - 1,)


class _Unpickler(pickle.Unpickler):
    arrays: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        return (
            self.arrays.__getitem__
            if (module, name) == (__name__, "Slot")
            else super().find_class(module, name)
        )


def dumps(item: Any, arrays: list[Any], descriptions: list[Description], allowed: bool) -> bytes:
    """Pickle an item, and add the arrays in it to the message's."""
    if not allowed:
        raise TypeError(
            f"cannot send a {type(item).__name__}: that needs pickle, and the pickle setting is off"
        )
    pickler = _Pickler(file := io.BytesIO(), protocol=5)
    pickler.arrays, pickler.descriptions = arrays, descriptions
    try:
        pickler.dump(item)
    except Exception as error:
        raise Unpicklable(f"cannot pickle a {type(item).__name__}, so nothing was sent: {error}") from error
    return file.getvalue()


class Unpicklable(TypeError, pickle.PicklingError):
    """What pickle raises depends on the object and on Python's version."""


def loads(pickled: bytes, arrays: list[Any], allowed: bool) -> Any:
    """Undo ``dumps``."""
    if not allowed:
        raise ValueError("the message holds a pickled object, and the pickle setting is off: it was dropped")
    unpickler = _Unpickler(io.BytesIO(pickled))
    unpickler.arrays = arrays
    return unpickler.load()
