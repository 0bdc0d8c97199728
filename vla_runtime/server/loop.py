"""The server's only loop: take in requests, run one work item of the engine, and send what is ready."""

import contextlib
import socket
import threading
from collections import deque
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NoReturn

import zmq

from vla_runtime.engine.engine import Engine
from vla_runtime.errors import InputError
from vla_runtime.server.heartbeat import Heartbeat
from vla_runtime.server.zeromq import Server

if TYPE_CHECKING:
    from vla_runtime.engine.policy import PolicyRunner
    from vla_runtime.server.api.service import TextService

IDLE_MS = 500


class Bell:
    """Wakes the loop from another thread."""

    def __init__(self) -> None:
        self._sender, self.receiver = socket.socketpair()
        self._sender.setblocking(False)
        self.receiver.setblocking(False)

    def ring(self) -> None:
        with contextlib.suppress(OSError):
            self._sender.send(b"!")

    def silence(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self.receiver.recv(4096)

    def close(self) -> None:
        self._sender.close()
        self.receiver.close()


class Loop:
    def __init__(
        self,
        server: Server | None,
        texts: "list[TextService] | None" = None,
        text_share: float = 0,
        stuck_after_s: float | None = None,
    ) -> None:
        self._server = server
        self._texts = texts or []
        self._policies = [] if server is None else [served.runner for served in server.fleet.policies.values()]
        self._engine = Engine(self._policies, [text.runner for text in self._texts], text_share)
        self._has_exchanged = False
        self.step_lock = threading.Lock()  # Another thread that takes it holds the engine between two steps.
        self._replacements: deque[tuple[str, PolicyRunner, Future[None]]] = deque()
        # The warm-up's times are kept, since later ones would learn from a hang to expect the next.
        self._warm_chunk_s = {policy: policy.meter.chunk_s for policy in self._policies}
        self.heartbeat = Heartbeat(stuck_after_s, self._slowest_step_s)

    def step(self) -> bool:
        """It never waits for a client. With False, there was nothing to do."""
        self.heartbeat.beat()
        if self._replacements:
            self._change_over(*self._replacements.popleft())
        # On a GPU the exchange happens while the device works, so that sockets, JPEGs and text never keep it waiting.
        if not self._has_exchanged:
            self._exchange()
        elif self._server is not None and not self.robots_wait():
            # A robot that asked during the last item would otherwise wait for the next item of text too.
            self._server.receive()
        self._has_exchanged = False
        with self.step_lock:
            runner = self._engine.step(self._exchange)
        if self._server is not None and runner in self._policies:
            self._server.send_chunks(runner.collect())
        return runner is not None

    def replace_policy(self, name: str, runner: "PolicyRunner") -> Future[None]:
        """Any thread may ask, and must then wake the loop. Cancelling the result withdraws the request."""
        done = Future[None]()
        self._replacements.append((name, runner, done))
        return done

    def robots_wait(self) -> bool:
        """Any thread may ask."""
        return any(policy.busy for policy in self._policies)

    def run(self, bell: Bell | None = None) -> NoReturn:
        sources: list[Any] = [] if bell is None else [bell.receiver.fileno()]
        sources += [] if self._server is None else [self._server.socket]
        socket_lock = contextlib.nullcontext() if self._server is None else self._server.socket_lock
        while True:
            if not self.step() and not any(text.busy for text in self._texts):
                with socket_lock:
                    is_behind = self._server is not None and self._server.is_behind
                    zmq.zmq_poll([(source, zmq.POLLIN) for source in sources], 0 if is_behind else IDLE_MS)
                if bell is not None:
                    bell.silence()

    def _change_over(self, name: str, runner: "PolicyRunner", done: Future[None]) -> None:
        assert self._server is not None
        if not done.set_running_or_notify_cancel():
            return
        old = self._server.fleet.policies[name].runner
        try:
            self._server.change_over(name, runner)
        except InputError as error:
            done.set_exception(error)
            return
        self._engine.replace(old, runner)
        self._policies[self._policies.index(old)] = runner
        kept = {policy: seconds for policy, seconds in self._warm_chunk_s.items() if policy is not old}
        self._warm_chunk_s = kept | {runner: runner.meter.chunk_s}
        done.set_result(None)

    def _slowest_step_s(self) -> float:
        """The time for a chunk for every robot that fits in a batch, or for a full pass of text. Any thread may ask."""
        seconds = [text.full_pass_s for text in self._texts]
        for policy, chunk_s in self._warm_chunk_s.items():
            seconds.append(chunk_s * min(max(policy.meter.robots, 1), policy.max_batch))
        return max(seconds, default=0.0)

    def _exchange(self) -> None:
        self._has_exchanged = True
        for text in self._texts:
            text.exchange()
        if self._server is not None:
            self._server.receive()
