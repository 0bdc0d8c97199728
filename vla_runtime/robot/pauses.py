"""Why a robot is paused, and so who may lift the pause."""

from enum import Enum, auto


class Pause(Enum):
    LOCAL = auto()  # Someone at the robot asked for it.
    OPERATOR = auto()  # Someone asked for it through the engine.
    START = auto()  # The robot was started paused.
    GAP = auto()  # The robot has held for long, for want of chunks.
    HARDWARE = auto()  # It has held for long with its sensors or motors out, as after an emergency stop.
    POLICY = auto()  # The engine has come back with another policy.


LIFTED_ONLY_AT_ROBOT = frozenset({Pause.LOCAL, Pause.HARDWARE})
FAULTS = frozenset({Pause.GAP, Pause.HARDWARE, Pause.POLICY})


class Pauses:
    """Several causes can stand at once. The table is replaced whole, so any thread may read it."""

    def __init__(self) -> None:
        self._reasons: dict[Pause, str] = {}

    def add(self, cause: Pause, reason: str) -> None:
        self._reasons = self._reasons | {cause: reason}

    def clear(self) -> None:
        self._reasons = {}

    @property
    def reason(self) -> str | None:
        return " ".join(self._reasons.values()) or None

    @property
    def is_local(self) -> bool:
        return not LIFTED_ONLY_AT_ROBOT.isdisjoint(self._reasons)

    @property
    def is_fault(self) -> bool:
        return not FAULTS.isdisjoint(self._reasons)

    @property
    def is_operators(self) -> bool:
        """Whether nobody at the robot has paused it since an operator did."""
        reasons = self._reasons
        return Pause.OPERATOR in reasons and Pause.LOCAL not in reasons
