"""A text runner as the HTTP thread sees it. Jobs cross to the engine's thread in a queue, and deltas come back."""

import time
from collections import Counter, deque
from collections.abc import Callable

from vla_runtime.server.api.metrics import Snapshot
from vla_runtime.text.job import Delta, TextJob
from vla_runtime.text.runner import TextRunner

Deliver = Callable[[TextJob, Delta], None]
# The engine's thread checks each new job's prompt, and robots must not wait for it to check many, or long ones.
ORDERS_AT_ONCE = 16
TOKENS_AT_ONCE = 16_384


class TextService:
    def __init__(self, runner: TextRunner, speculation: str | int, wake: Callable[[], None]) -> None:
        self.runner = runner
        self.long_prompter = runner.prompter.copy()  # Short prompts are tokenised meanwhile, on another thread.
        runner.compiler.warm_up()
        self.speculation = speculation
        self.created = int(time.time())
        self.full_pass_s = runner.tokens.model.costs.seconds_for_rows(runner.tokens.batching.max_batch)
        self._wake = wake
        self._orders: deque[tuple[TextJob, Deliver | None]] = deque()  # An order with no receiver cancels its job.
        self._receivers: dict[TextJob, Deliver] = {}
        self._finished: Counter[str] = Counter()
        self.snapshot = Snapshot.of(runner, self._finished)  # It is replaced whole, so any thread may read it.

    @property
    def busy(self) -> bool:
        return bool(self._orders or self._receivers)

    def submit(self, jobs: list[TextJob], deliver: Deliver) -> None:
        """Any thread may call this. `deliver` is called on the engine's."""
        self._orders.extend([(job, deliver) for job in jobs])
        self._wake()

    def cancel(self, jobs: list[TextJob]) -> None:
        """Any thread may call this."""
        self._orders.extend([(job, None) for job in jobs])
        self._wake()

    def exchange(self) -> None:
        """Takes orders and delivers new text, on the engine's thread."""
        has_changed = bool(self._orders)
        tokens = 0
        for _ in range(min(len(self._orders), ORDERS_AT_ONCE)):
            if tokens >= TOKENS_AT_ONCE:
                break
            job, deliver = self._orders.popleft()
            if deliver is not None:
                self._receivers[job] = deliver
                self.runner.submit(job)
                tokens += len(job.prompt.ids)
            elif self._receivers.pop(job, None) is not None:
                self.runner.cancel(job)
                self._finished["cancelled"] += 1
        deltas = self.runner.collect()
        if has_changed or deltas or self.snapshot.rounds != self.runner.tokens.rounds:
            self._finished.update(delta.finish_reason for _, delta in deltas if delta.finish_reason)
            self.snapshot = Snapshot.of(self.runner, self._finished)
        for job, delta in deltas:
            deliver = self._receivers.pop(job) if delta.finish_reason else self._receivers[job]
            deliver(job, delta)

    def abort(self, reason: str) -> None:
        """The engine's thread calls this when it will run no more."""
        self._receivers.update({job: deliver for job, deliver in list(self._orders) if deliver is not None})
        for job, deliver in self._receivers.items():
            deliver(job, Delta(text="", finish_reason="error", error=reason))
