"""The messages: one msgpack map in one frame, data only. docs/protocol.md describes them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

import msgpack
import numpy as np

from vla_runtime.contracts import ActionChunk, ChunkRequest, PolicySpec

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 32 * 2**20
MAX_ITEMS = 1024  # in one list or map
MAX_TEXT_BYTES = 16_384
DTYPES = {"uint8": "u1", "float32": "<f4", "float64": "<f8"}


class WireError(ValueError):
    pass


@dataclass(frozen=True)
class Hello:
    task: str


@dataclass(frozen=True)
class Welcome:
    session: str
    policy: PolicySpec
    path: str  # how the engine runs the policy
    max_message_bytes: int = MAX_MESSAGE_BYTES


@dataclass(frozen=True)
class Ask:
    session: str
    request: ChunkRequest


@dataclass(frozen=True)
class Refusal:
    reason: str


Message = Hello | Welcome | Ask | ActionChunk | Refusal
TYPES: dict[str, type] = {"hello": Hello, "welcome": Welcome, "ask": Ask, "chunk": ActionChunk, "refusal": Refusal}


def encode(message: Message) -> bytes:
    name = next(name for name, kind in TYPES.items() if isinstance(message, kind))
    frame: bytes = msgpack.packb({"version": PROTOCOL_VERSION, "type": name, **_plain(message)}, default=_plain)
    if len(frame) > MAX_MESSAGE_BYTES:  # ZeroMQ would lose it without a word
        raise WireError(
            f"A message of {len(frame)} bytes is over the limit of {MAX_MESSAGE_BYTES}. Use smaller images."
        )
    return frame


def decode(frame: bytes) -> Message:
    """Keys that this release does not know are ignored, so that later ones can add some."""
    try:
        raw = msgpack.unpackb(frame, max_array_len=MAX_ITEMS, max_map_len=MAX_ITEMS, max_str_len=MAX_TEXT_BYTES)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise WireError(f"The message is not msgpack within our limits ({error!r}).") from error
    if not isinstance(raw, dict) or raw.get("version") != PROTOCOL_VERSION:
        raise WireError(f"The message is not of protocol version {PROTOCOL_VERSION}.")
    if not isinstance(name := raw.get("type"), str) or name not in TYPES:
        raise WireError(f"The message's type must be one of {', '.join(TYPES)}.")
    message: Message = _typed(raw, TYPES[name], name)
    return message


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        dtype = value.dtype.name if value.dtype.name in DTYPES else "float64"
        return {"dtype": dtype, "shape": value.shape, "data": value.astype(DTYPES[dtype], copy=False).tobytes()}
    return dict(value)


_hints = cache(get_type_hints)


def _typed(raw: Any, kind: Any, where: str) -> Any:
    """Builds a value of the annotated type `kind`, or says where the message departs from it."""
    kind = getattr(kind, "__value__", kind)  # an alias, such as numpy's NDArray
    origin, arguments = get_origin(kind), get_args(kind)
    if type(None) in arguments:
        return None if raw is None else _typed(raw, arguments[0], where)
    if origin is np.ndarray and isinstance(raw, dict):
        return _array(raw, where)
    if origin is Mapping and isinstance(raw, dict):
        return {_typed(key, str, where): _typed(item, arguments[1], f"{where}.{key!s}") for key, item in raw.items()}
    if origin is tuple and isinstance(raw, list) and (arguments[-1] is ... or len(arguments) == len(raw)):
        return tuple(_typed(item, arguments[0], where) for item in raw)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(raw, dict):
        given = {name: _typed(raw[name], hint, f"{where}.{name}") for name, hint in _hints(kind).items() if name in raw}
        try:
            return kind(**given)
        except TypeError as error:
            raise WireError(f"{where} is incomplete: {error}.") from error
    if type(raw) is kind:
        return raw
    raise WireError(f"{where} has the wrong type.")


def _array(raw: dict[Any, Any], where: str) -> np.ndarray:
    dtype = DTYPES.get(_typed(raw.get("dtype"), str, f"{where}.dtype"))
    shape, data = (
        _typed(raw.get("shape"), tuple[int, ...], f"{where}.shape"),
        _typed(raw.get("data"), bytes, f"{where}.data"),
    )
    if dtype is None or not 1 <= len(shape) <= 3 or not all(0 <= size <= 2**16 for size in shape):
        raise WireError(f"{where} must be an array of {', '.join(DTYPES)} with 1 to 3 dimensions.")
    if math.prod(shape) * np.dtype(dtype).itemsize != len(data):
        raise WireError(f"{where} has {len(data)} bytes, which is not its shape's size.")
    return np.frombuffer(data, dtype).reshape(shape).copy()
