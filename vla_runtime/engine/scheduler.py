"""Decides which runner goes next. It sees deadlines and predicted times, and has no clock, tensor or socket."""

from vla_runtime.common.clock import SECOND_NS
from vla_runtime.runners.base import WorkItem

TEXT_TURN_S = 0.005  # The budget of a text item beside robots. It is also the least that is worth changing over for.
OVERDUE_S = 0.02  # Once text is owed this much, it no longer waits for the robots to have slack.


class Scheduler:
    """Robots go first, the earliest deadline first. Text gets the time that they leave, and at least its share.

    While a robot waits, two text items never follow each other. So a robot's work waits for one at most, whose budget
    is TEXT_TURN_S, or what text is owed if the robots' own items are long.
    """

    def __init__(self, text_share: float, has_robots: bool) -> None:
        self._text_per_robot_second = text_share / (1 - text_share)
        self._has_robots = has_robots
        self._owed_s = 0.0  # To text. It is negative after an item that overran.
        self._text_waits = False
        self._text_went_last = False
        self._text_seconds: dict[object, float] = {}  # By runner, so that text models share their time evenly.

    def pick(self, items: list[WorkItem], now_ns: int) -> WorkItem | None:
        urgent = None
        earliest_ns = 0
        texts = []
        for item in items:
            if item.deadline_ns is None:
                texts.append(item)
            elif urgent is None or item.deadline_ns < earliest_ns:
                urgent = item
                earliest_ns = item.deadline_ns
        self._text_waits = bool(texts)
        if not texts:
            self._owed_s = 0.0
            return urgent
        if urgent is not None and not self._is_turn_of_text((earliest_ns - now_ns) / SECOND_NS - urgent.seconds):
            return urgent
        text = self._least_served(texts)
        if self._has_robots:
            text.budget_s = max(self._owed_s, TEXT_TURN_S)
        return text

    def owed_s(self, item: WorkItem) -> float:
        """How long the item that was picked should last, if its runner has the work. It is never past its budget."""
        return self._owed_s if item.deadline_ns is None else 0.0

    def charge(self, item: WorkItem, seconds: float) -> None:
        """Takes note of the time that an item really took."""
        self._text_went_last = item.deadline_ns is None
        if self._text_went_last:
            self._owed_s = max(self._owed_s - seconds, -TEXT_TURN_S)
            self._text_seconds[item.runner] += seconds
        elif self._text_waits:
            self._owed_s += seconds * self._text_per_robot_second

    def _is_turn_of_text(self, slack_s: float) -> bool:
        if self._text_went_last or self._owed_s < TEXT_TURN_S:
            return False
        return self._owed_s <= slack_s or self._owed_s >= OVERDUE_S

    def _least_served(self, texts: list[WorkItem]) -> WorkItem:
        """A runner that was idle starts level with the least served, and has no time saved up."""
        busy = {item.runner: self._text_seconds.get(item.runner) for item in texts}
        level = min((seconds for seconds in busy.values() if seconds is not None), default=0.0)
        self._text_seconds = {runner: level if seconds is None else seconds for runner, seconds in busy.items()}
        return min(texts, key=lambda item: self._text_seconds[item.runner])
