"""Element types by name, which is how they are compared across libraries and sent."""

import ast
import importlib
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

_FLOAT8 = ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]

# DLPack's code and bits for each name.
DLPACK = {
    **{
        f"{kind}{bits}": (code, bits) for code, kind in enumerate(["int", "uint"]) for bits in (8, 16, 32, 64)
    },
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    **{f"complex{bits}": (5, bits) for bits in (32, 64, 128)},
    "bool": (6, 8),
    **{f"float8_{kind}": (code, 8) for code, kind in enumerate(_FLOAT8, start=7)},
}
NAMES = {code: name for name, code in DLPACK.items()}


@lru_cache(maxsize=256)
def name_of(dtype: np.dtype[Any]) -> str | None:
    """Name a NumPy type, unless it holds objects or cannot be made again from a name."""
    if dtype.hasobject:
        return None
    try:
        plain = (
            dtype.name
            if dtype.isnative and dtype.kind not in "SU" and dtype.type is not np.void
            else dtype.str
        )
        name = repr(dtype_to_descr(dtype)) if dtype.names is not None else plain
        return name if from_name(name) == dtype else None
    except (ValueError, TypeError, SyntaxError, ImportError):
        return None


def spell(dtype: Any) -> str | None:
    """Name whatever NumPy takes as a type. DLPack's names need no ml_dtypes."""
    return dtype if isinstance(dtype, str) and dtype in DLPACK else name_of(np.dtype(dtype))


@lru_cache(maxsize=256)
def from_name(name: str) -> np.dtype[Any]:
    """Make the NumPy type of a name. Those of machine learning come from ml_dtypes."""
    if name.startswith("["):
        dtype = descr_to_dtype(ast.literal_eval(name))
    elif name.startswith(("bfloat", "float4_", "float6_", "float8_")) or name in (
        "int2",
        "int4",
        "uint2",
        "uint4",
    ):
        dtype = np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    else:
        dtype = np.dtype(name)
    if dtype.hasobject:
        raise TypeError(f"elements of {name} are not plain bytes")
    return dtype


def itemsize(name: str) -> int:
    """Return the bytes of an element."""
    return DLPACK[name][1] // 8 if name in DLPACK else from_name(name).itemsize
