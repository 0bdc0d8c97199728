"""What the scheduler sees of a runner. There are no tensors here."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


@dataclass(slots=True)
class WorkItem:
    """A vision pass, a chunk of prefill, a verifying pass or an opaque call. On a CPU it may be a few layers."""

    runner: "Runner[Any]"
    seconds: float  # As predicted.
    deadline_ns: int | None = None  # When its most urgent robot runs out of actions. Text has none.
    budget_s: float | None = None  # The scheduler sets it, if the runner must hand control back after about so long.


class Runner(ABC, Generic[Result]):
    """Requests may be added and cancelled at any time, also between `launch` and `finish`."""

    @abstractmethod
    def propose(self, now_ns: int) -> WorkItem | None:
        """Its next work item, if it has any work."""

    @abstractmethod
    def launch(self, work: WorkItem) -> bool:
        """Starts the item. True means that a device is now working on it, and the host is free until `finish`."""

    def finish(self) -> None:
        """Waits for the item that was launched, and takes in its results."""

    def collect(self) -> list[Result]:
        """What is ready to be sent to its clients."""
        return []

    def now_ns(self) -> int:
        return time.monotonic_ns()

    def step(self) -> list[Result]:
        """One whole item, for a caller that has the runner to itself."""
        if (work := self.propose(self.now_ns())) is not None:
            self.launch(work)
            self.finish()
        return self.collect()
