"""Arrow arrays made straight from buffers. ``pyarrow.array`` imports pandas, which would hold up the first step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, DTypeLike


def numbers(values: ArrayLike, dtype: DTypeLike | None = None) -> pa.Array:
    """Integers or floats, without a copy where they are contiguous."""
    array = np.ascontiguousarray(values, dtype)
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), len(array), [None, pa.py_buffer(array)])


def optional_floats(values: Sequence[float | None]) -> pa.Array:
    """Floats, with null for None."""
    known = _bits([value is not None for value in values])
    return pa.Array.from_buffers(pa.float64(), len(values), [known, pa.py_buffer(np.array(values, np.float64))])


def flags(values: ArrayLike) -> pa.Array:
    """Booleans."""
    return pa.Array.from_buffers(pa.bool_(), np.size(values), [None, _bits(values)])


def blobs(values: Sequence[bytes], kind: pa.DataType) -> pa.Array:
    """Bytes, as the ``kind`` binary or string."""
    offsets = np.cumsum([0, *map(len, values)], dtype=np.int32)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(values))])


def texts(values: Sequence[str]) -> pa.Array:
    """Strings."""
    return blobs([value.encode() for value in values], pa.string())


def labels(values: Sequence[str]) -> pa.Array:
    """Strings that repeat, each stored once."""
    codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
    return coded(np.fromiter(map(codes.__getitem__, values), np.int32, len(values)), texts(list(codes)))


def coded(codes: ArrayLike, values: pa.Array) -> pa.Array:
    """The ``values`` at the positions ``codes``."""
    return pa.DictionaryArray.from_arrays(numbers(codes), values, safe=False)


def _bits(values: Any) -> pa.Buffer:
    return pa.py_buffer(np.packbits(np.asarray(values, bool), bitorder="little"))
