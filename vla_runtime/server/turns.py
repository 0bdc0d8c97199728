"""Robots first, and text in the slack. All of it runs on one thread, so nothing competes for the cores or the GPU."""

import contextlib
import socket
import time
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch
import zmq

from vla_runtime.server.zeromq import Server

TEXT_TURN_S = 0.005  # the least that is worth changing over for
IDLE_MS = 500


class Text(Protocol):
    @property
    def busy(self) -> bool: ...

    def step(self) -> None: ...


class Turns:
    """Text calls `give_way` in each layer of a pass, and the robots are served right there, inside that call."""

    def __init__(
        self, server: Server | None, text_share: float, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._server, self._text_per_robots, self._clock = server, text_share / (1 - text_share), clock
        self.texts: list[Text] = []
        self._owed_s = self._given_s = 0.0  # to text; to robots, in all
        self._text_since = clock()
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._ear.setblocking(False)

    def close(self) -> None:
        self._bell.close()
        self._ear.close()

    def wake(self) -> None:
        """From any thread."""
        with contextlib.suppress(OSError):
            self._bell.send(b"!")

    def text_clock(self) -> float:
        """Stands still while robots are served, so that text's planner learns its own costs."""
        return self._clock() - self._given_s

    def give_way(self) -> None:
        """Serves robots until none waits, or until text is owed its share."""
        began = now = self._clock()
        self._owed_s = max(self._owed_s - (now - self._text_since), -TEXT_TURN_S)
        if self._server is not None and self._owed_s <= 0:
            # A policy must not inherit the paused pass's mode.
            with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
                while self._owed_s < TEXT_TURN_S:
                    self._server.step()
                    before, now = now, self._clock()
                    if any(text.busy for text in self.texts):
                        self._owed_s += (now - before) * self._text_per_robots
                    if not self._server.fleet.busy:
                        break
        self._given_s, self._text_since = self._given_s + now - began, now

    def step(self) -> None:
        self.give_way()
        for text in self.texts:
            if text.busy:
                text.step()

    def run(self) -> NoReturn:
        sources: list[Any] = [self._ear.fileno(), *([] if self._server is None else [self._server.socket])]
        while True:
            with contextlib.suppress(BlockingIOError):
                self._ear.recv(4096)
            self.step()
            if not any(text.busy for text in self.texts):
                self._owed_s = 0.0
                if self._server is None or not self._server.fleet.busy:
                    zmq.zmq_poll([(source, zmq.POLLIN) for source in sources], IDLE_MS)
