"""The way to the motors. When the control thread falls silent, a second thread tells them to hold."""

import threading
from collections.abc import Callable

from typing_extensions import Self

from vla_runtime.common.clock import SECOND_NS, Clock, ticks_to_ns
from vla_runtime.contracts import Floats
from vla_runtime.control.gate import Gate

SILENCE_NS = SECOND_NS // 5  # or two ticks, if that is longer


class Watchdog:
    def __init__(self, send: Callable[[Floats], object], clock: Clock, rate_hz: int) -> None:
        self.gate: Gate | None = None  # Without one, it sends nothing.
        self._send = send
        self._clock = clock
        self._silence_ns = max(SILENCE_NS, ticks_to_ns(2, rate_hz))
        self._every_s = min(1 / rate_hz, SILENCE_NS / SECOND_NS / 4)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._fed_at_ns = clock.now_ns()
        self._thread = threading.Thread(target=self._watch, name="vla-watchdog", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def send(self, command: Floats | None) -> Exception | None:
        """Returns what the driver raised. With None, it only notes that the control thread lives."""
        with self._lock:
            self._fed_at_ns = self._clock.now_ns()
            return self._try(command)

    def hold(self) -> None:
        with self._lock:
            self._try(None if self.gate is None else self.gate.standstill())

    def check(self) -> None:
        if self._clock.now_ns() - self._fed_at_ns > self._silence_ns:
            self.hold()

    def stop(self) -> None:
        """No command follows. A thread that is stuck in the driver is left behind."""
        self.gate = None
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join(0.5)

    def _try(self, command: Floats | None) -> Exception | None:
        if command is None or (gate := self.gate) is None:
            return None
        try:
            self._send(command.copy())
        except Exception as error:
            gate.sent(command, was_taken=False)
            return error
        except BaseException:  # An interrupt may come after the driver has sent it.
            gate.sent(command, was_taken=True)
            raise
        gate.sent(command, was_taken=True)
        return None

    def _watch(self) -> None:
        while not self._closed.wait(self._every_s):
            self.check()
