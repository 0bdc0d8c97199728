"""The way to the motors. When the control thread falls silent, a second thread tells them to hold."""

import threading
import time
from collections.abc import Callable
from typing import Self

from vla_runtime.contracts import Floats

SILENCE_S = 0.2  # or two ticks, if that is longer


class Watchdog:
    def __init__(self, send: Callable[[Floats], object], hold: Callable[[Floats], Floats], rate_hz: int) -> None:
        self._send, self._hold, self._tick_s = send, hold, 1 / rate_hz
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._last: Floats | None = None
        self._fed_at = time.monotonic()
        self._thread = threading.Thread(target=self._watch, name="vla-watchdog", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join(2)

    def send(self, command: Floats | None) -> Exception | None:
        """Returns what the driver raised. After None, which sends nothing, the watchdog sends nothing either."""
        with self._lock:
            self._last, self._fed_at = command, time.monotonic()
            return None if command is None else self._try(command.copy())

    def hold(self) -> Exception | None:
        with self._lock:
            return None if self._last is None else self._try(self._hold(self._last))

    def _try(self, command: Floats) -> Exception | None:
        try:
            self._send(command)
        except Exception as error:
            return error
        return None

    def _watch(self) -> None:
        while not self._closed.wait(min(self._tick_s, SILENCE_S / 4)):
            if time.monotonic() - self._fed_at > max(SILENCE_S, 2 * self._tick_s):
                self.hold()
