"""Notices a call of the driver that does not return, and keeps it from holding up the end of a run."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from vla_runtime.contracts import Driver, Floats, Observation

Result = TypeVar("Result")
HANG_S = 1.0  # A call that takes longer is reported.
SUSPECT_S = 0.2  # A call that an interrupt ends after this long would probably block again.
LAST_CALL_S = 1.0  # For the last hold, and again for disconnecting, once the driver has hung.
# A process that should end gives up on a call after this long. Disconnecting may wait for several cameras.
ABANDON_S = {"observe": 3.0, "send_action": 3.0, "connect": 10.0, "disconnect": 10.0}
ENDING_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")


class WatchedDriver:
    def __init__(self, driver: Driver) -> None:
        self.spec = driver.spec
        self._driver = driver
        self._began: dict[str, float] = {}  # The calls that are under way.
        self._interrupted_hang: str | None = None
        self.long_hang: str | None = None  # The one that the run was interrupted in, if it had been reported.

    def connect(self) -> None:
        self._call("connect", self._driver.connect)

    def observe(self) -> Observation:
        return self._call("observe", self._driver.observe)

    def send_action(self, action: Floats) -> None:
        self._call("send_action", self._driver.send_action, action)

    def disconnect(self, release: bool) -> None:
        self._call("disconnect", self._driver.disconnect, release)

    def waits_s(self) -> dict[str, float]:
        now = time.monotonic()
        return {name: now - began for name, began in self._began.copy().items()}

    def alarm(self) -> str | None:
        hung = [name for name, seconds in self.waits_s().items() if seconds > HANG_S]
        return _describe(hung[0]) if hung else None

    @property
    def hang(self) -> str | None:
        """Why the run's last calls may not return."""
        is_sending = self.waits_s().get("send_action", 0) > SUSPECT_S
        return _describe("send_action") if is_sending else self._interrupted_hang

    def bounded(self, call: Callable[[], object]) -> None:
        """Drivers may be tied to their thread, so only one that has hung is called from another."""
        if self.hang is None:
            call()
        else:
            _briefly(call)

    def _call(self, name: str, function: Callable[..., Result], *arguments: Any) -> Result:
        self._began[name] = began = time.monotonic()
        try:
            return function(*arguments)
        except KeyboardInterrupt:
            if name in ("observe", "send_action") and time.monotonic() - began > SUSPECT_S:
                self._interrupted_hang = _describe(name)
                self.long_hang = self.alarm()
            raise
        finally:
            self._began.pop(name, None)


@contextlib.contextmanager
def exiting_if_stuck(driver: WatchedDriver, is_over: Callable[[], bool], tidy: Callable[[], object]) -> Iterator[None]:
    """Ends the process if it should end and the driver does not return. It is for the main thread of `vla robot`.

    Python runs no signal handler while that thread is inside a library's own code, but it does write to a socket.
    """
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    receiver.settimeout(0.1)
    endings = {int(getattr(signal, name, signal.SIGTERM)) for name in ENDING_SIGNALS}
    done = threading.Event()

    def watch() -> None:
        was_signalled = False
        while not done.is_set():
            with contextlib.suppress(TimeoutError):
                was_signalled |= not endings.isdisjoint(receiver.recv(64))
            stuck = [name for name, seconds in driver.waits_s().items() if seconds > ABANDON_S[name]]
            if stuck and (was_signalled or (is_over() and stuck[0] != "disconnect")):
                _briefly(tidy)
                if stuck[0] != "disconnect":
                    _briefly(lambda: driver.disconnect(False))
                _briefly(lambda: print(f"\nerror: {_describe(stuck[0])}", file=sys.stderr, flush=True))  # noqa: B023
                os._exit(1)

    thread = threading.Thread(target=watch, name="vla-hangs", daemon=True)
    earlier = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
    thread.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(earlier)
        done.set()
        sender.send(b"\0")
        thread.join()
        sender.close()
        receiver.close()


def _describe(call: str) -> str:
    return f"The robot's driver does not return from {call}."


def _briefly(call: Callable[[], object]) -> None:
    def quietly() -> None:
        with contextlib.suppress(Exception):
            call()

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    thread.join(LAST_CALL_S)
