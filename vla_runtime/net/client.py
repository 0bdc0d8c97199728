"""The robot's end of the wire. An I/O thread owns the socket, so the control thread never waits for it."""

import contextlib
import copy
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Self

import zmq

from vla_runtime.contracts import ActionChunk, ChunkRequest
from vla_runtime.control.clock import SECOND_NS
from vla_runtime.control.link import Arrival
from vla_runtime.errors import EngineError, InputError
from vla_runtime.net import wire

HANDSHAKE_TIMEOUT_MS = 10_000
WATCH_EVERY_MS = 20
FIRST_SILENCE_LIMIT_NS = 120 * SECOND_NS  # a policy's first chunks may compile or page in its weights


class RemoteLink:
    """`watch` is called on the I/O thread, and raises EngineError once the engine is known to be gone."""

    def __init__(self, endpoint: str, task: str, watch: Callable[[], None] = lambda: None) -> None:
        self._watch = watch
        self.added_delay_ns = 0  # replies are held back this long, to model a slow link
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.linger, self._socket.maxmsgsize = 0, wire.MAX_MESSAGE_BYTES
        self._socket.immediate = True  # or old observations would queue up for an engine that is down
        try:
            self._socket.connect(endpoint)
            welcome = self._handshake(endpoint, task)
        except BaseException:
            self._context.destroy()
            raise
        self.spec, self.path, self._session = welcome.policy, welcome.path, welcome.session
        self._outbox: deque[ChunkRequest] = deque(maxlen=1)  # only the newest observation is worth sending
        self._inbox: deque[Arrival] = deque()
        self.silence_limit_ns = FIRST_SILENCE_LIMIT_NS
        self._silent_since_ns: int | None = None  # None while no answer is owed
        self._failure: EngineError | None = None
        self._bell, self._ear = socket.socketpair()  # wakes the I/O thread; closing it ends the thread
        self._bell.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="vla-io", daemon=True)
        self._thread.start()

    def submit(self, request: ChunkRequest) -> None:
        self._silent_since_ns = self._silent_since_ns or time.monotonic_ns()
        self._outbox.append(copy.deepcopy(request))  # a camera may reuse its buffer
        with contextlib.suppress(BlockingIOError):
            self._bell.send(b"!")

    def poll(self) -> list[Arrival]:
        if self._failure is not None:
            raise self._failure
        arrived, now_ns = [], time.monotonic_ns()
        while self._inbox and self._inbox[0].at_ns <= now_ns:
            arrived.append(self._inbox.popleft())
        return arrived

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bell.close()
        self._thread.join()
        self._ear.close()
        self._context.destroy()

    def _handshake(self, endpoint: str, task: str) -> wire.Welcome:
        self._socket.sndtimeo = self._socket.rcvtimeo = HANDSHAKE_TIMEOUT_MS
        try:
            self._socket.send(wire.encode(wire.Hello(task)))
            reply = wire.decode(self._socket.recv())
        except zmq.Again:
            raise EngineError(f"No engine answered at {endpoint}.") from None
        if not isinstance(reply, wire.Welcome):
            raise InputError(reply.reason if isinstance(reply, wire.Refusal) else f"{endpoint} is not an engine.")
        return reply

    def _run(self) -> None:
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._ear.fileno(), zmq.POLLIN)
        try:
            while True:
                ready = dict(poller.poll(WATCH_EVERY_MS))
                if self._ear.fileno() in ready and not self._ear.recv(4096):
                    return
                if self._outbox and self._socket.poll(0, zmq.POLLOUT):
                    with contextlib.suppress(zmq.Again):
                        self._socket.send(wire.encode(wire.Ask(self._session, self._outbox.popleft())), zmq.NOBLOCK)
                if self._socket in ready:
                    self._take(wire.decode(self._socket.recv()))
                elif (since_ns := self._silent_since_ns) and time.monotonic_ns() - since_ns > self.silence_limit_ns:
                    raise EngineError(f"The engine has not answered for {self.silence_limit_ns / SECOND_NS:.0f} s.")
                self._watch()
        except Exception as error:
            self._failure = error if isinstance(error, EngineError) else EngineError(f"The link failed: {error}")

    def _take(self, message: wire.Message) -> None:
        if isinstance(message, wire.Refusal):
            raise EngineError(f"The engine refused a request: {message.reason}")
        if isinstance(message, ActionChunk):
            self._silent_since_ns = None if message.final else time.monotonic_ns()
            self._inbox.append(Arrival(message, time.monotonic_ns() + self.added_delay_ns))
