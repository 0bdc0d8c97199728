"""Arrays in msgpack, as other projects write them. They are read here, since msgpack-numpy would unpickle."""

import io
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from vla_runtime.protocol.wire import MAX_TEXT_BYTES, WireError

PLAIN_DTYPE = re.compile(r"[<>|=]([biuf][1248]|[SU][1-9][0-9]{0,3})")  # numbers and text: no objects, no records
MAX_DIMENSIONS, MAX_SIDE = 5, 2**16
MAX_NPY_HEADER_BYTES = 512
MAX_VALUES, MAX_LISTED_BYTES = 2048, 2**20  # in one observation. An array counts as one value
MAX_KEY_CHARACTERS = 200  # with those of the maps that it lies in
Writer = Callable[[np.ndarray], dict[Any, Any]]


def to_openpi(array: np.ndarray) -> dict[Any, Any]:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def to_msgpack_numpy(array: np.ndarray) -> dict[Any, Any]:
    return {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape, b"data": array.tobytes()}


def to_npy(array: np.ndarray) -> dict[Any, Any]:
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return {"__ndarray_class__": True, "as_npy": file.getvalue()}


def read_observation(raw: Any, separator: str) -> tuple[dict[str, np.ndarray], Writer | None]:
    """Every value as an array, under the path of its keys; and how its sender writes arrays, if it sent any."""
    values: dict[str, np.ndarray] = {}
    writers: list[Writer] = []
    count = listed_bytes = 0

    def array(value: Any) -> np.ndarray:
        nonlocal count, listed_bytes
        if (count := count + 1) > MAX_VALUES:
            raise ValueError(f"an observation may hold {MAX_VALUES} values. Send arrays")
        if isinstance(value, list):
            items = [array(item) for item in value]
            if len({item.dtype.kind in "SU" for item in items}) > 1:
                raise ValueError("it mixes numbers and text")
            listed_bytes += sum(item.size for item in items) * max((item.itemsize for item in items), default=0)
            if listed_bytes > MAX_LISTED_BYTES:  # the widest item widens all the others
                raise ValueError(f"an observation's lists may hold {MAX_LISTED_BYTES} bytes. Send arrays")
            return np.array(items)
        if isinstance(value, dict) and (writer := _writer_of(value)) is not None:
            writers.append(writer)
            return _decode(value, writer)
        if isinstance(value, bytes) and len(value) <= MAX_TEXT_BYTES:
            return np.array(value)
        if not isinstance(value, str | int | float):
            raise ValueError(f"a value must be an array, numbers or text, and is {type(value).__name__}")
        return np.array(value)

    def gather(table: dict[Any, Any], path: tuple[str, ...]) -> None:
        for key, value in table.items():
            own = (*path, key.decode(errors="replace") if isinstance(key, bytes) else key)
            if (where := separator.join(own)) in values or len(where) > MAX_KEY_CHARACTERS:
                raise WireError(f"{where[:100]!r} is given twice, or has over {MAX_KEY_CHARACTERS} characters.")
            if isinstance(value, dict) and _writer_of(value) is None:
                gather(value, own)
            elif isinstance(value, bytes) and len(value) > MAX_TEXT_BYTES:
                values[where] = np.frombuffer(value, "V1")  # It is too long for a task, and fits no other use.
            elif value is not None:
                try:
                    values[where] = array(value)
                except Exception as error:  # a damaged header raises nearly anything
                    raise WireError(f"{where[:100]!r} cannot be read: {str(error)[:200]}.") from None

    if not isinstance(raw, dict) or _writer_of(raw) is not None:
        raise WireError("An observation must be a map.")
    gather(raw, ())
    return values, writers[0] if writers else None


def text_of(array: np.ndarray, key: str) -> str:
    if array.dtype.kind not in "SU" or array.size != 1:
        raise WireError(f"{key[:100]!r} must be one text for each robot, and is {array.dtype} {array.shape}.")
    text: str | bytes = array.item()
    return text.decode(errors="surrogateescape") if isinstance(text, bytes) else text


def _writer_of(raw: dict[Any, Any]) -> Writer | None:
    if b"__ndarray__" in raw or b"__npgeneric__" in raw:
        return to_openpi
    return to_npy if "__ndarray_class__" in raw else to_msgpack_numpy if b"nd" in raw else None


def _decode(raw: dict[Any, Any], writer: Writer) -> np.ndarray:
    if writer is to_npy:
        return _from_npy(raw.get("as_npy", b""))
    if writer is to_msgpack_numpy:  # a scalar has no shape
        return _view(raw.get(b"data"), "|O" if raw.get(b"kind") == b"O" else raw.get(b"type"), raw.get(b"shape", ()))
    if b"__ndarray__" in raw:
        return _view(raw.get(b"data"), raw.get(b"dtype"), raw.get(b"shape"))
    if not isinstance(scalar := raw.get(b"data"), str | bytes | int | float):
        raise ValueError("a scalar must be a number or text")
    return np.array(scalar)


def _from_npy(data: bytes) -> np.ndarray:
    """np.load would allocate whatever the header claims."""
    if np.lib.format.read_magic(file := io.BytesIO(data)) != (1, 0):
        raise ValueError("it is not an .npy file of version 1.0")
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file, MAX_NPY_HEADER_BYTES)
    body = memoryview(data)[file.tell() :]
    return _view(body, dtype.str, shape[::-1]).T if fortran_order else _view(body, dtype.str, shape)


def _view(data: Any, dtype: Any, shape: Any) -> np.ndarray:
    if not isinstance(dtype, str) or not PLAIN_DTYPE.fullmatch(dtype):
        given = repr(dtype[:40]) if isinstance(dtype, str) else "no text"
        raise ValueError(f"an array must hold numbers or text, never objects or records, and its dtype is {given}")
    sound = isinstance(shape, list | tuple) and all(type(side) is int and 0 <= side <= MAX_SIDE for side in shape)
    if not sound or len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"an array has up to {MAX_DIMENSIONS} dimensions, each of up to {MAX_SIDE}")
    if not isinstance(data, bytes | memoryview) or math.prod(shape) * np.dtype(dtype).itemsize != len(data):
        raise ValueError("its data is not of its shape's size")
    return np.frombuffer(data, dtype).reshape(shape)
