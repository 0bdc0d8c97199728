"""The messages: a msgpack map, data only. docs/reference.md describes them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, get_args, get_origin

import cattrs
import msgpack
import numpy as np

from vla_runtime.common.compatibility import Layout
from vla_runtime.common.structuring import WrongType, make_converter, mistakes
from vla_runtime.contracts import MAX_SUBTASK_CHARACTERS, ActionChunk, ChunkRequest, PolicySpec
from vla_runtime.control.goals import Answer, Question

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 32 * 2**20
MAX_ITEMS = 1024  # in one list or map
MAX_CONTAINERS = 256  # lists and maps in one message. An empty one is a byte on the wire, and sixty in memory
MAX_OBSERVATIONS = 48  # in a request. Each takes four of those containers
MAX_TEXT_BYTES = 16_384
MAX_PLANNER_PICTURES = 4
# An engine names these in its welcome. That of the first release has none.
OVERLAP = "overlap"  # It completes prefixes, so a robot may have several requests in flight.
TASK_CHECK = "task_check"  # It answers a ping's task.
FLEET = "fleet"  # It knows names, reads reports and gives orders.
GOALS = "goals"  # It answers a consult, and takes a robot that has no task yet.
DTYPES = {"uint8": "u1", "float32": "<f4", "float64": "<f8"}


class WireError(ValueError):
    pass


class OtherVersion(WireError):
    pass


@dataclass(frozen=True)
class Hello:
    session: str  # a secret of the robot's choosing, so that saying hello again changes nothing
    robot: Layout
    task: str
    policy: str | None = None
    follows: bool = False  # referrals
    tried: tuple[str, ...] = ()  # the replicas that have failed or refused this robot since it last had one
    name: str | None = None  # A robot without one takes no orders.
    has_task: bool = True  # If not, `task` is its goal, which the policy is not shown.


@dataclass(frozen=True)
class Referral:
    """A front door's answer to a hello: say it again to this replica."""

    replica: str
    port: int
    host: str | None = None  # None: the front door's, by whatever name the robot knows it
    key: str | None = None  # the replica's public key


@dataclass(frozen=True)
class Welcome:
    name: str
    policy: PolicySpec
    path: str  # how the engine runs the policy
    max_message_bytes: int = MAX_MESSAGE_BYTES
    unchecked: tuple[str, ...] = ()  # what the checkpoint does not say, so that the robot's was taken on trust
    backend: str | None = None  # An engine of the first release names none.
    fingerprint: str | None = None  # Of the policy's weights and options. Likewise.
    features: tuple[str, ...] = ()
    replaces: tuple[str, ...] = ()  # The fingerprints of the policies that an operator has swapped for this one.
    planners: Mapping[str, bool] = field(default_factory=dict)  # The text models, and whether each can see.
    example_task: str | None = None  # A robot that has no task times its first chunks with this, and plays none.


@dataclass(frozen=True)
class Ask:
    session: str
    request: ChunkRequest
    cameras: tuple[str, ...] = ()  # whose pictures follow, in a frame each, so that they need not be copied
    jpeg: bool = False

    @property
    def picture_count(self) -> int:
        """The present pictures come first, then those of each observation in the history."""
        return len(self.cameras) * (1 + len(self.request.history))


@dataclass(frozen=True)
class Inquiry:
    """What does the engine serve? It needs no session."""


@dataclass(frozen=True)
class Catalogue:
    policies: Mapping[str, PolicySpec]


@dataclass(frozen=True, kw_only=True)
class Report:
    """How a robot is doing, for the operator."""

    state: str  # starting, running, holding, paused, homing or teleoperated
    task: str  # It is empty while a goal has none.
    clock_ns: int  # The robot's own clock, in which an order's deadline is given.
    reason: str | None = None  # Why it holds or is paused.
    paused_at_robot: bool = False  # No order can lift its pause.
    ticks: int = 0
    starved_ticks: int = 0
    goal: str | None = None
    goal_state: str | None = None  # planning, working, met, impossible or failed
    subtask: str | None = None  # That of the chunk which it plays.


@dataclass(frozen=True)
class Ping:
    session: str
    task: str | None = None  # Would the policy follow it?
    report: Report | None = None


@dataclass(frozen=True)
class Pong:
    task: str | None = None  # The ping's.
    refusal: str | None = None  # Why the policy would not follow it.
    wants_view: bool = False  # An operator is watching.


@dataclass(frozen=True)
class View:
    """What a robot sees while it asks for no chunks. A JPEG follows for each camera."""

    session: str
    cameras: tuple[str, ...]

    @property
    def picture_count(self) -> int:
        return len(self.cameras)


@dataclass(frozen=True, kw_only=True)
class Order:
    order_id: int
    action: str  # pause, resume, task or goal
    by: str  # Who gave it.
    expires_ns: int  # On the robot's clock. From then on it must not be carried out.
    task: str | None = None
    goal: str | None = None


@dataclass(frozen=True)
class Receipt:
    session: str
    order_id: int
    report: Report  # From after the order.
    refusal: str | None = None  # Why it was not carried out.


@dataclass(frozen=True)
class Consult:
    """A question for the task planner. It replaces the robot's last. A JPEG follows for each camera."""

    session: str
    number: int
    question: Question
    cameras: tuple[str, ...] = ()

    @property
    def picture_count(self) -> int:
        return len(self.cameras)


@dataclass(frozen=True)
class Advice:
    number: int  # The consult's.
    answer: Answer


@dataclass(frozen=True)
class Bye:
    session: str


@dataclass(frozen=True)
class Refusal:
    code: str  # malformed, version, unfit, full, name or session
    reason: str


FromRobot = Inquiry | Hello | Ask | Ping | View | Receipt | Consult | Bye
FromEngine = Catalogue | Referral | Welcome | ActionChunk | Pong | Order | Advice | Refusal
Message = FromRobot | FromEngine
NAMES = {kind: "chunk" if kind is ActionChunk else kind.__name__.lower() for kind in get_args(Message)}
TYPES = {name: kind for kind, name in NAMES.items()}


def encode(message: Message) -> bytes:
    _check_subtask(message)
    header = {"version": PROTOCOL_VERSION, "type": NAMES[type(message)]}
    frame: bytes = msgpack.packb(header | _plain(message), default=_plain, unicode_errors="replace")
    check_size(len(frame))
    return frame


def unpack(frame: bytes | memoryview) -> Any:
    """Any msgpack within our limits."""
    check_size(len(frame))
    containers = 0

    def counted(container: Any) -> Any:
        nonlocal containers
        if (containers := containers + 1) > MAX_CONTAINERS:
            raise ValueError(f"over {MAX_CONTAINERS} lists and maps")
        return container

    limits = {"max_array_len": MAX_ITEMS, "max_map_len": MAX_ITEMS, "max_str_len": MAX_TEXT_BYTES}
    try:
        return msgpack.unpackb(frame, list_hook=counted, object_hook=counted, **limits)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        cause = f"{type(error).__name__}: {error}"[:200]
        raise WireError(f"The message is not msgpack within our limits ({cause}).") from None


def decode(frame: bytes | memoryview) -> Message:
    """Keys that this release does not know are ignored, so that later ones can add some."""
    raw = unpack(frame)
    if not isinstance(raw, dict) or type(version := raw.get("version")) is not int:
        raise WireError("The message is not a map with a version.")
    if version != PROTOCOL_VERSION:
        raise OtherVersion(
            f"The message is of protocol version {version}, and its reader of version {PROTOCOL_VERSION}."
        )
    if not isinstance(name := raw.get("type"), str) or name not in TYPES:
        raise WireError(f"The message's type must be one of {', '.join(TYPES)}.")
    try:
        message: Message = _converter.structure(raw, TYPES[name])
    except cattrs.BaseValidationError as error:
        first = next(mistakes(error))
        where = ".".join((name, *first.path))
        if isinstance(first.error, WireError):
            raise WireError(f"{where} {first.error}") from None
        raise WireError(f"{where} is missing." if first.is_missing_key else f"{where} has the wrong type.") from None
    _check_subtask(message)
    return message


def check_size(size: int, limit: int = MAX_MESSAGE_BYTES) -> None:
    """Also before sending: ZeroMQ would lose the message without a word."""
    if size > limit:
        raise WireError(f"A message of {size} bytes is over the limit of {limit}. Send smaller images, or JPEG.")


def _check_subtask(message: Message) -> None:
    if isinstance(message, ActionChunk) and (length := len(message.subtask or "")) > MAX_SUBTASK_CHARACTERS:
        raise WireError(f"chunk.subtask has {length} characters, and the limit is {MAX_SUBTASK_CHARACTERS}.")


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        dtype = "uint8" if value.dtype == np.uint8 else "float32" if value.dtype == np.float32 else "float64"
        data = np.ascontiguousarray(value, DTYPES[dtype]).reshape(-1).view(np.uint8).data
        return {"dtype": dtype, "shape": value.shape, "data": data}
    if is_dataclass(value):
        return {own.name: getattr(value, own.name) for own in fields(value)}
    return value.item() if isinstance(value, np.generic) else dict(value)


def _exactly(raw: Any, kind: type) -> Any:
    if type(raw) is not kind:
        raise WrongType(raw, kind)
    return raw


def _is_array(kind: Any) -> bool:
    """In newer releases of numpy, NDArray is an alias that holds the type as its value."""
    return get_origin(getattr(kind, "__value__", kind)) is np.ndarray


def _array(raw: Any, _: Any) -> np.ndarray:
    """`decode` puts the array's name before these messages."""
    _exactly(raw, dict)
    dtype = DTYPES.get(_exactly(raw.get("dtype"), str))
    shape = _exactly(raw.get("shape"), list)
    data = _exactly(raw.get("data"), bytes)
    if dtype is None or not 1 <= len(shape) <= 3 or not all(0 <= _exactly(size, int) <= 2**16 for size in shape):
        raise WireError(f"must be an array of {', '.join(DTYPES)} with 1 to 3 dimensions.")
    if math.prod(shape) * np.dtype(dtype).itemsize != len(data):
        raise WireError(f"has {len(data)} bytes, which is not its shape's size.")
    return np.frombuffer(data, dtype).reshape(shape).copy()


# A list or a map is given up at its first bad item, so that a message full of them costs the engine no time.
_converter = make_converter(forbid_extra_keys=False, name_items=False)
_converter.register_structure_hook_func(_is_array, _array)
for _kind in (bool, int, str):
    _converter.register_structure_hook(_kind, _exactly)
