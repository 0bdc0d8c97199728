"""Serves an engine over ZeroMQ, from one thread: read what has come, run one pass, send what it verified."""

import contextlib
import secrets
from collections.abc import Callable

import zmq

from vla_runtime.engine.engine import Engine, Session
from vla_runtime.errors import InputError
from vla_runtime.net import wire

MAX_SESSIONS = 256
MESSAGES_PER_PASS = 64
IDLE_POLL_MS = 100


class Server:
    """Listens on a free loopback port."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.linger, self._socket.maxmsgsize, self._socket.rcvhwm = 0, wire.MAX_MESSAGE_BYTES, 8
        self._socket.bind("tcp://127.0.0.1:*")
        self.endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._sessions: dict[str, Session] = {}
        self._peers: dict[Session, bytes] = {}  # a routing id changes when its client reconnects

    def serve(self, should_stop: Callable[[], bool]) -> None:
        try:
            while not should_stop():
                for count in range(MESSAGES_PER_PASS):
                    if not self._socket.poll(0 if count or self._engine.busy else IDLE_POLL_MS):
                        break
                    peer, *frames = self._socket.recv_multipart()
                    try:
                        self._handle(peer, wire.decode(frames[-1]))
                    except (wire.WireError, InputError) as error:
                        self._send(peer, wire.Refusal(str(error)[:2000]))
                for session, piece in self._engine.step():
                    self._send(self._peers[session], piece)
        finally:
            self._context.destroy()

    def _handle(self, peer: bytes, message: wire.Message) -> None:
        if isinstance(message, wire.Hello):
            if len(self._sessions) >= MAX_SESSIONS:
                raise InputError(f"The engine already has {MAX_SESSIONS} sessions.")
            name = secrets.token_hex(16)
            self._sessions[name] = self._engine.open_session(message.task)
            self._send(peer, wire.Welcome(name, self._engine.spec, self._engine.path))
        elif isinstance(message, wire.Ask) and (session := self._sessions.get(message.session)) is not None:
            self._peers[session] = peer
            self._engine.submit(session, message.request)
        else:
            raise wire.WireError("Send a hello, then asks with the session that its welcome names.")

    def _send(self, peer: bytes, message: wire.Message) -> None:
        with contextlib.suppress(zmq.Again):  # a client that does not read must not stall the others
            self._socket.send_multipart([peer, wire.encode(message)], zmq.NOBLOCK)
