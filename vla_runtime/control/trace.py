"""What happened in one episode, tick by tick and request by request."""

from dataclasses import dataclass, field

from vla_runtime.contracts import Floats, Observation
from vla_runtime.control.goals import Decision


@dataclass(kw_only=True)
class RequestRecord:
    request_id: int
    tick: int
    prefix_steps: int
    observed_ns: int  # this and the next two: from the episode's start
    first_step_ns: int | None = None
    last_step_ns: int | None = None
    steps_in_time: int = 0
    fault: str | None = None
    tokens: int = 0
    grammar_tokens: int = 0
    passes: int = 0
    fingerprint: str | None = None  # Of the policy that answered.
    subtask: str | None = None


@dataclass(frozen=True, kw_only=True)
class TickRecord:
    command: Floats  # as sent
    request_id: int | None  # the chunk that it came from; None when the robot held or a person drove
    limited: bool  # the limits changed the action
    lateness_ns: int  # from the tick's deadline to the command
    intervention: bool = False  # The command came from a person's teleoperator.


@dataclass(frozen=True, kw_only=True)
class Frame:
    """One tick as it is recorded."""

    episode: int  # the controller's; on hardware a pause, a fault or a new task begins another
    number: int  # of the tick
    observation: Observation  # taken before the command
    tick: TickRecord
    chunk_step: int  # the command's place in its chunk; -1 when the robot held
    latency_ns: int  # from that chunk's observation to its first step; 0 when the robot held
    plan: Floats  # [steps, axes]: what is planned for the following ticks
    fingerprint: str | None = None  # Of the policy that the command came from. A hold has none.
    subtask: str | None = None  # What the policy last said that it was doing.
    goal: str | None = None
    decisions: tuple[Decision, ...] = ()  # The task planner's, since the frame before.

    @property
    def is_idle(self) -> bool:
        """Whether the robot has a goal and no task, so that the tick is no example of any."""
        return self.goal is not None and not self.observation.task


@dataclass
class Trace:
    requests: list[RequestRecord] = field(default_factory=list)
    ticks: list[TickRecord] = field(default_factory=list)

    @property
    def first_chunk_tick(self) -> int:
        """The first tick with an action; the episode's length if none came."""
        return next((i for i, tick in enumerate(self.ticks) if tick.request_id is not None), len(self.ticks))
