"""What policies, robots and simulators agree on. Needs numpy alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]
Image: TypeAlias = NDArray[np.uint8]  # [height, width, 3], RGB

MAX_SUBTASK_CHARACTERS = 1000  # At four bytes each, this is well within what the first release reads in one text.


@dataclass(frozen=True)
class Axis:
    """One commanded value. Its kind decides how it holds: positions and grippers stay, the others go to zero."""

    name: str
    low: float  # infinite where it is not known; hardware then needs it from its configuration
    high: float
    kind: Literal["position", "delta", "velocity", "gripper"] | None = "position"  # None: likewise
    max_step: float | None = None  # the largest change of the command in one tick
    start: float | None = None  # what a position or gripper axis holds before its first action; None: as measured
    max_error: float | None = None  # how far a real position may be from its commands; None: a tenth of its range


@dataclass(frozen=True, kw_only=True)
class RobotSpec:
    """A position or gripper axis with no `start` is measured by the state value of the same name."""

    rate_hz: int
    axes: tuple[Axis, ...]
    state_names: tuple[str, ...]
    cameras: Mapping[str, tuple[int, int]]  # name -> (height, width)


@dataclass(frozen=True, kw_only=True)
class PolicySpec:
    """What a checkpoint does not say is taken from the robot: a rate of 0, a name of "", a camera of (0, 0)."""

    rate_hz: int
    action_names: tuple[str, ...]
    state_names: tuple[str, ...]  # none at all: the policy reads no state
    cameras: Mapping[str, tuple[int, int]]  # name -> (height, width)
    chunk_steps: int
    replan_steps: int = 8  # of a chunk, played before the robot asks again; in async, half a chunk at most
    history_ticks: int = 0  # how many observations before the present one the policy reads
    deltas: bool = False  # its actions are known to be small moves, which a position axis would take for targets


@dataclass(frozen=True, kw_only=True)
class Observation:
    images: Mapping[str, Image] = field(default_factory=dict)
    state: Floats  # [len(state_names)]
    task: str = ""  # a simulator gives its episode's; a driver gives none


@dataclass(frozen=True, kw_only=True)
class ChunkRequest:
    """Asks for the chunk whose first step belongs to `tick`, the tick of the observation."""

    request_id: int
    episode: int  # the engine carries nothing from one episode into another
    tick: int
    observation: Observation
    prefix: Floats  # [steps, axes]: actions already committed, from `tick` on; may be empty
    history: tuple[Observation, ...] = ()  # of the `history_ticks` ticks before `tick`, oldest first
    slipped_ticks: int = 0  # held so far in stop-and-go, where a chunk waits for its robot and skips no step
    budget_ns: int = 0  # until the robot runs out of actions
    link_ns: int = 0  # what the last round trip took outside the engine
    prefix_steps: int = 0  # if more than `prefix` has, the engine completes it from the robot's last chunk


@dataclass(frozen=True, kw_only=True)
class ActionChunk:
    """Consecutive verified steps of one request's chunk. A chunk may come in several of these."""

    request_id: int
    first_step: int
    actions: Floats  # [steps, axes]
    final: bool = True
    fault: str | None = None  # why the chunk failed; the robot must not use any of it
    tokens: int = 0  # the model's own choices; this and the two counts below are set on the final piece
    grammar_tokens: int = 0
    passes: int = 0
    queue_ns: int = 0  # that the request waited in the engine
    engine_ns: int = 0  # from then until this piece
    fingerprint: str | None = None  # Of the policy that made it, which a swap changes.
    subtask: str | None = None  # What the policy says that it is doing in these steps, if it writes such a text.


class ActionCodec(Protocol):
    """Spells a chunk as tokens, so that the tokens of its first steps are a prefix of the whole.

    One that cannot sets `streams = False`: it gets no forced prefix, and decodes no steps until the output has ended.
    """

    def encode(self, actions: Floats) -> list[int]:
        """[steps, axes] -> tokens."""

    def decode(self, tokens: Sequence[int]) -> Floats:
        """The whole steps in `tokens`, [steps, axes]. Raises ValueError if they spell no actions."""

    def allowed(self, tokens: Sequence[int]) -> Sequence[int]:
        """The tokens that may follow; none once the chunk is complete."""


@runtime_checkable
class Policy(Protocol):
    """A policy that computes a chunk in one call. It has no tokens, so nothing is speculated."""

    spec: PolicySpec

    def check_task(self, task: str) -> None:
        """Raises InputError if the policy cannot follow this instruction."""

    def predict(self, observation: Observation, prefix: Floats) -> Floats:
        """[chunk_steps, axes], from the observation's tick on. The rows that `prefix` covers are not used."""


@runtime_checkable
class BatchPolicy(Protocol):
    """A policy without tokens that computes several robots' chunks in one call."""

    spec: PolicySpec

    def check_task(self, task: str) -> None:
        """Raises InputError if the policy cannot follow this instruction."""

    def new_memory(self) -> Any:
        """What it keeps from one of a robot's chunks to the next. Each robot gets a new one for each episode."""

    def predict_batch(self, requests: Sequence[ChunkRequest], memories: Sequence[Any]) -> Sequence[Floats]:
        """[chunk_steps, axes] for each. If it raises, each request is tried alone, with the same memory."""


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """For a token policy that has more to say than its prompt's rows."""

    rows: Any  # a list of token ids, or a tensor of embeddings, [length, hidden]
    two_way: bool = False  # the rows all see each other, as in PaliGemma
    positions: NDArray[np.int64] | None = None  # [3, length]: rotary positions in time, height and width
    origin: Floats | None = None  # [axes]: what the codec's actions are measured from
    constrained: bool = True  # if not, the model may say any token, and one that the codec rejects is a fault
    repetition_penalty: float = 1.0  # as in transformers
    token_ids: Sequence[int] = ()  # of the rows, for that penalty


@runtime_checkable
class TokenPolicy(Protocol):
    """A policy whose chunk is written token by token by a transformers decoder, which the engine runs."""

    spec: PolicySpec

    @property
    def decoder(self) -> Any:
        """A transformers causal language model."""

    @property
    def codec(self) -> ActionCodec: ...

    def check_task(self, task: str) -> None:
        """Raises InputError if the policy cannot follow this instruction."""

    def prompt(self, observation: Observation) -> Any:
        """A list of token ids, a tensor of embeddings, [length, hidden], or a `Prompt`."""


AnyPolicy: TypeAlias = Policy | BatchPolicy | TokenPolicy


class Robot(Protocol):
    spec: RobotSpec

    def observe(self) -> Observation: ...

    def send_action(self, action: Floats) -> None:
        """Called once a tick, also when holding. A simulator advances by one tick."""


@runtime_checkable
class Driver(Robot, Protocol):
    """Hardware. `observe` raises if a sensor's reading is old, and no method but `send_action` moves anything.

    `send_action` may be called from a second thread while `observe` is stuck, but never from two at once.
    """

    def connect(self) -> None: ...

    def disconnect(self, release: bool) -> None:
        """Leaves the motors holding, unless `release`."""


@runtime_checkable
class Simulator(Robot, Protocol):
    """A robot with episodes. The same seed, task and actions give the same episode.

    It may also have `close()`, and `expert_action()`, which gives a scripted expert's next action.
    With `stage(task)`, it sets the scene for a goal's next task without moving the robot, and then judges that task.
    """

    def reset(self, seed: int, task: str | None = None) -> None: ...

    def outcome(self) -> str | None:
        """None while the episode runs; then "success", or a word for the failure."""

    def render(self) -> Image:
        """A picture for people. It may be slow: the control loop never calls it."""
