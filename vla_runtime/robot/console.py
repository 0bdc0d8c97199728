"""The operator's keys, notices and status line. All on a thread of its own: a terminal may block."""

import codecs
import contextlib
import os
import re
import select
import shutil
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from vla_runtime.common.encoding import printable
from vla_runtime.errors import InputError
from vla_runtime.robot.episodes import Episodes, Mark
from vla_runtime.robot.pilot import Pilot

KEYS = "Keys: space pauses and resumes, p only pauses, t sets a new task, s changes to stop-and-go, q quits."
TAKE_OVER_KEYS = "Tab takes the arm, and gives it back."
MARKING_KEYS = "g ends the episode as a success, f as a failure, and x drops it."
MARKS: dict[str, Mark] = {"g": "success", "f": "failure", "x": "dropped"}
STATE_WORDS = {"paused": "PAUSED", "teleoperated": "TELEOP"}
REDRAW_S, LOG_EVERY_S = 0.2, 5.0  # in a terminal, and elsewhere


def has_keyboard() -> bool:
    """A background job would be stopped, arm and all, as soon as it touched the terminal."""
    try:
        return os.name == "posix" and sys.stdin.isatty() and os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except (AttributeError, OSError, ValueError):
        return False


def confirm(question: str) -> bool:
    """No, unless someone types yes."""
    if not has_keyboard():
        return False
    import termios

    try:
        termios.tcflush(sys.stdin, termios.TCIFLUSH)  # a key pressed earlier is no answer
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")
    except (KeyboardInterrupt, OSError, termios.error):
        return False


class Console:
    def __init__(self, alarm: Callable[[], str | None]) -> None:
        """`alarm` says what is wrong while the control thread cannot."""
        self.notices: deque[str] = deque(maxlen=20)
        self.quitting = False
        self._has_raised_alarm = False
        self._alarm = alarm
        self._terminal = contextlib.ExitStack()
        self._typed: str | None = None  # a task, while it is being typed
        self._closed = threading.Event()

    @contextlib.contextmanager
    def attending(self, pilot: Pilot, episodes: Episodes, status: Callable[[], dict[str, Any]]) -> Iterator[None]:
        with self._terminal, _signals(pilot):
            keyboard = self._terminal.enter_context(_single_keys())
            self.notices.append(_help(keyboard is not None, pilot.leader is not None, episodes.can_be_marked))
            arguments = pilot, episodes, status, keyboard
            thread = threading.Thread(target=self._run, args=arguments, name="vla-console", daemon=True)
            thread.start()
            try:
                yield
            finally:
                self._closed.set()
                thread.join(1)

    def restore_terminal(self) -> None:
        """For a process that ends without leaving `attending`."""
        self._terminal.close()

    def _heed_alarm(self) -> None:
        alarm = self._alarm()
        if alarm is not None and not self._has_raised_alarm:
            self.notices.append(f"{alarm} Ctrl-C ends the run.")
        self._has_raised_alarm = alarm is not None

    def _run(
        self, pilot: Pilot, episodes: Episodes, status: Callable[[], dict[str, Any]], keyboard: int | None
    ) -> None:
        live, decoder = sys.stderr.isatty(), codecs.getincrementaldecoder("utf-8")("replace")
        history: deque[tuple[float, dict[str, Any]]] = deque([(time.monotonic(), status())], maxlen=10)
        logged_at, closed = time.monotonic(), False
        while not closed:
            if keyboard is None:
                self._closed.wait(REDRAW_S)
            elif select.select([keyboard], [], [], REDRAW_S)[0]:
                try:
                    keys = os.read(keyboard, 4096)
                except OSError:
                    keys = b""
                self.quitting |= not keys  # the terminal has gone
                keyboard = keyboard if keys else None
                for key in re.sub(
                    r"\x1b[\[O][0-9;]*[@-~]", "", decoder.decode(keys)
                ):  # arrows and the like are no keys
                    self._press(key, pilot, episodes)
            closed, now = self._closed.is_set(), time.monotonic()
            if not closed:
                self._heed_alarm()
            if now - history[-1][0] >= REDRAW_S:
                history.append((now, status()))
            lines = [printable(self.notices.popleft()) + "\n" for _ in range(len(self.notices))]
            line = printable(_status_line(history[0], (now, status())))
            if live:
                room = max(shutil.get_terminal_size().columns - 1, 20)
                line = (
                    line[:room] if self._typed is None else f"New task (Enter sets, Esc cancels): {self._typed}"[-room:]
                )
                lines = ["\r\x1b[K", *lines, line + "\n" * closed]
            elif now - logged_at > LOG_EVERY_S:
                logged_at, lines = now, [*lines, line + "\n"]
            with contextlib.suppress(OSError, ValueError):
                print(*lines, sep="", end="", file=sys.stderr, flush=True)

    def _press(self, key: str, pilot: Pilot, episodes: Episodes) -> None:
        if self._typed is not None:
            self._type(key, self._typed, pilot)
        elif key == " ":
            pilot.toggle()
        elif key in "pP":
            pilot.pause()
        elif key == "\t":
            pilot.hand_over()
        elif key.lower() in MARKS:
            episodes.mark(MARKS[key.lower()])
        elif key in "tT":
            self._typed = ""
        elif key in "sS":
            pilot.stop_and_go()
        elif key in "qQ":
            self.quitting = True

    def _type(self, key: str, typed: str, pilot: Pilot) -> None:
        if key in "\r\n":
            try:
                pilot.set_task(typed.strip())
                self.notices.append(f"New task: {typed.strip()}")
            except InputError as error:
                self.notices.append(str(error))
        self._typed = None if key in "\r\n\x1b" else typed[:-1] if key in "\x7f\b" else typed + key * key.isprintable()


def _help(has_keys: bool, has_leader: bool, can_mark: bool) -> str:
    if not has_keys:
        return "No keyboard: SIGUSR1 pauses, and SIGUSR2 resumes." + (" Nobody can take over." if has_leader else "")
    sentences = [KEYS]
    if has_leader:
        sentences.append(TAKE_OVER_KEYS)
    if can_mark:
        sentences.append(MARKING_KEYS)
    return " ".join(sentences)


def _status_line(earlier: tuple[float, dict[str, Any]], later: tuple[float, dict[str, Any]]) -> str:
    (began, old), (ended, new) = earlier, later
    rate_hz, bytes_per_s = ((new[name] - old[name]) / max(ended - began, 1e-3) for name in ("commands", "sent_bytes"))
    state = STATE_WORDS.get(new["state"], "HOLD" if new["trouble"] else "run")
    stages = " ".join(f"{stage[:3]} {ms:.0f}" for stage, ms in new["latency_ms"].items())
    return (
        f"{state} {rate_hz:.0f} Hz | queue {new['queue_ticks']:2} | {bytes_per_s * 8 / 1e6:.1f} Mbit/s | "
        f"ms: {stages} | starved {new['starved_ticks']} | limited {new['limited_ticks']} | {_doing(new)}"
    )


def _doing(status: dict[str, Any]) -> str:
    """What changes most often comes first, since a narrow terminal cuts the line short."""
    goal = status["goal"] and f"goal ({status['goal_state']}): {status['goal']}"
    return " < ".join(filter(None, (status["subtask"], status["task"], goal)))


@contextlib.contextmanager
def _single_keys() -> Iterator[int | None]:
    if not has_keyboard():
        yield None
        return
    import termios
    import tty

    keyboard = sys.stdin.fileno()
    settings = termios.tcgetattr(keyboard)
    try:
        tty.setcbreak(keyboard)
        yield keyboard
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(keyboard, termios.TCSANOW, settings)


@contextlib.contextmanager
def _signals(pilot: Pilot) -> Iterator[None]:
    """Ctrl-Z pauses too: a stopped process would leave its last velocity in force."""
    earlier = {}
    if os.name == "posix" and threading.current_thread() is threading.main_thread():
        orders = {signal.SIGUSR1: pilot.pause, signal.SIGTSTP: pilot.pause, signal.SIGUSR2: pilot.resume}
        earlier = {number: signal.signal(number, lambda got, _: orders[signal.Signals(got)]()) for number in orders}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
