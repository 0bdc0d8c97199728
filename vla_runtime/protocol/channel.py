"""The robot's socket and its session: says hello, notices that the engine has gone, and comes back. One thread."""

import contextlib
import secrets
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import zmq

from vla_runtime.common.addresses import Address
from vla_runtime.common.compatibility import Layout
from vla_runtime.contracts import ActionChunk
from vla_runtime.errors import EngineError, InputError
from vla_runtime.protocol import wire
from vla_runtime.protocol.keys import ENGINE, Keys

NOBLOCK, MORE = int(zmq.NOBLOCK), int(zmq.SNDMORE)  # arithmetic on the enums is slow
NUDGE_S = 0.5  # a hello or a ping goes out when nothing else has for this long
FIRST_SILENCE_S = 120.0  # an engine listens while it loads, and its first chunks may compile
REFERRAL_S = 1.5  # for a replica to pick up. It may have died before the front door knew
NAME_PATIENCE_S = 7.0  # A robot that has crashed keeps its name until the engine has missed it for 5 s.
KEY_CHARACTERS = 40
BAD_HANDSHAKES = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_DISCONNECTED | BAD_HANDSHAKES
BAD_HANDSHAKES_BELIEVED = 5  # in a row. One may be an engine that is just ending


class Channel:
    """ZeroMQ's heartbeats are not used: they miss a stuck engine, and drop a slow link in the middle of an upload.

    The address may be a front door's. The socket then goes to the replica that it names, and back if that one fails.
    """

    def __init__(
        self,
        address: Address,
        keys: Keys | None,
        hello: tuple[Layout, str, str | None] | None,  # robot, task and policy; None only to inquire
        on_piece: Callable[[ActionChunk], None],
        insecure: bool = False,
        name: str | None = None,
        waits: bool = False,
        has_task: bool = True,
    ) -> None:
        """If it `waits`, a full engine and a name that is taken are reasons to try again, however long they last."""
        self.waits = waits
        self.on_order: Callable[[wire.Order], None] = lambda _: None
        self.on_advice: Callable[[wire.Advice], None] = lambda _: None
        self.wants_view = False
        self._name_taken_at: float | None = None
        self._home = self._address = address
        self._keys, self._insecure, self._on_piece = keys, insecure, on_piece
        self._referral: wire.Referral | None = None  # that the socket has followed
        self._tried: tuple[str, ...] = ()
        self.beyond_loopback = not address.is_loopback  # now, or at any time before
        self.session = secrets.token_hex(16)
        self._hello = hello and wire.Hello(self.session, *hello, follows=True, name=name, has_task=has_task)
        self.catalogue: wire.Catalogue | None = None
        self.welcome: wire.Welcome | None = None  # the first
        self.last_welcome: wire.Welcome | None = None
        self._question: tuple[str, Future[str | None]] | None = None  # A task that the engine has not judged yet.
        self.silence_s, self.sent_bytes = FIRST_SILENCE_S, 0
        self.lost_at: float | None = time.monotonic()  # None while the session stands
        self.trouble = f"No engine answered at {address}."
        self.connected, self._bad_handshakes = False, 0
        self._asked_at = 0.0
        self._context = zmq.Context()
        self._open()

    def close(self) -> None:
        if self.lost_at is None:
            self.send(wire.Bye(self.session))
        self._shut(linger_ms=200 if self.lost_at is None else 0)
        self._context.term()

    def send(self, message: wire.Message, pictures: Sequence[zmq.Frame] = ()) -> bool:
        """Says whether it went. What cannot go now is dropped: it would be old when it arrived."""
        frames: list[Any] = [wire.encode(message), *pictures]
        size = sum(map(len, frames))
        wire.check_size(size, self.welcome.max_message_bytes if self.welcome else wire.MAX_MESSAGE_BYTES)
        self._sent_at = time.monotonic()
        with contextlib.suppress(zmq.Again):
            for number, frame in enumerate(frames, 1):
                self._socket.send(frame, NOBLOCK if number == len(frames) else NOBLOCK | MORE)
            self.sent_bytes += size
            return True
        return False

    def attend(self, timeout_ms: int, wake_fd: int | None = None) -> bool:
        """Waits for a message or for `wake_fd`, and says whether that woke it. Raises what trying again cannot mend."""
        sources: list[Any] = [self._socket, self._monitor, *([] if wake_fd is None else [wake_fd])]
        ready = dict(zmq.zmq_poll([(source, zmq.POLLIN) for source in sources], timeout_ms))
        if self._monitor in ready:
            self._note(int.from_bytes(self._monitor.recv_multipart()[0][:2], sys.byteorder))
        if self._socket in ready:
            self._take(self._socket.recv())
        now = time.monotonic()
        patience_s = REFERRAL_S if self._referral is not None and not self.connected else self.silence_s
        if self._socket not in ready and now - self.heard_at > patience_s:
            self._lose(f"The engine has not answered for {patience_s:.0f} s.")
            self._start_over()  # a cut link looks connected for many minutes
        if now - self._sent_at > NUDGE_S:
            self.send(wire.Ping(self.session) if self.lost_at is None else self._greeting())
        self._put_question(now)
        return wake_fd in ready

    def report(self, report: wire.Report) -> None:
        """A later hello names the task that the robot has by then, since the policy may have changed too."""
        if self._hello is not None and self._question is None:
            self._hello = replace(self._hello, task=report.task or self._hello.task, has_task=bool(report.task))
        if self.lost_at is None:
            self.send(wire.Ping(self.session, report=report))

    def ask_about(self, task: str, verdict: Future[str | None]) -> None:
        """It replaces the last question."""
        self._question = task, verdict
        self._asked_at = 0.0
        self._put_question(time.monotonic())

    def _put_question(self, now: float) -> None:
        if self._question is None or self.last_welcome is None or self.lost_at is not None:
            return
        task, _ = self._question
        if wire.TASK_CHECK not in self.last_welcome.features:
            self._answer(wire.Pong(task))
        elif now - self._asked_at > NUDGE_S:
            self._asked_at = now
            self.send(wire.Ping(self.session, task))

    def _answer(self, pong: wire.Pong) -> None:
        if self._question is not None and pong.task == self._question[0]:
            self._question[1].set_result(pong.refusal)
            self._question = None

    def _greeting(self) -> wire.Message:
        return wire.Inquiry() if self._hello is None else replace(self._hello, tried=self._tried)

    def _follow(self, referral: wire.Referral) -> None:
        address = Address(referral.host or self._home.host, referral.port)
        if not 0 < address.port < 2**16 or (self._keys is not None and len(referral.key or "") != KEY_CHARACTERS):
            raise EngineError(f"{self._home} referred this robot to a replica with no valid port or key.")
        if self._keys is None and not address.is_loopback and not self._insecure:
            raise InputError(f"{self._home} refers this robot to {address}, which needs --keys, or --insecure.")
        self._shut()
        self._referral, self._address = referral, address
        self.beyond_loopback |= not address.is_loopback
        self._open()

    def _start_over(self) -> None:
        if self._referral is not None:
            self._tried = (*self._tried, self._referral.replica)[-wire.MAX_ITEMS :]
        self._shut()
        self._referral, self._address = None, self._home
        self._open()

    def _shut(self, linger_ms: int = 0) -> None:
        if not self._socket.closed:
            self._socket.disable_monitor()  # or its next event would wait for ever for a reader
            self._monitor.close()
            self._socket.close(linger_ms)

    def _open(self) -> None:
        self._socket = socket = self._context.socket(zmq.DEALER)
        socket.linger, socket.maxmsgsize, socket.ipv6 = 0, wire.MAX_MESSAGE_BYTES, ":" in self._address.host
        socket.immediate, socket.sndhwm = True, 4  # or old observations would queue up for an engine that is down
        if (keys := self._keys) is not None:
            socket.curve_secretkey, socket.curve_publickey = keys.secret, keys.public
            socket.curve_serverkey = str(self._referral.key).encode() if self._referral else keys.trusted[ENGINE]
        self._monitor = socket.get_monitor_socket(EVENTS, f"inproc://events-{secrets.token_hex(8)}")
        self.connected, self.heard_at, self._sent_at = False, time.monotonic(), 0.0
        try:
            socket.connect(f"tcp://{self._address}")
        except zmq.ZMQError as error:
            self._context.destroy()
            raise InputError(f"Cannot connect to {self._address}: {error}.") from error

    def _note(self, event: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.connected, self._bad_handshakes, self._sent_at = True, 0, time.monotonic() - NUDGE_S + 0.005
        elif event == zmq.EVENT_DISCONNECTED:
            self.connected = False
            self._lose("The connection to the engine was lost.")
            if self._referral is not None:
                self._start_over()
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            raise InputError("The engine does not trust this robot's key. Copy it into the engine's trusted folder.")
        elif self.welcome is None:
            self._bad_handshakes += 1
            if self._bad_handshakes >= BAD_HANDSHAKES_BELIEVED or event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL:
                ours = "no keys" if self._keys is None else "keys"
                raise InputError(
                    f"{self._address} hangs up on us, with {ours}. "
                    "Check that it is an engine's --bind address, and that both sides have --keys of one set."
                )

    def _take(self, frame: bytes) -> None:
        try:
            message = wire.decode(frame)
        except wire.OtherVersion as error:
            raise InputError(f"The engine and this robot are of different releases. {error}") from None
        except wire.WireError as error:
            if self.welcome is None:
                raise InputError(f"{self._address} is not an engine. {error}") from None
            return  # as if it had been lost
        self.heard_at = time.monotonic()
        if isinstance(message, ActionChunk):
            self._on_piece(message)
            if message.final and self.last_welcome and message.fingerprint not in (None, self.last_welcome.fingerprint):
                self.send(self._greeting())  # The welcome that told of a swap was lost, and a hello brings it again.
        elif isinstance(message, wire.Pong):
            self.wants_view = message.wants_view
            self._answer(message)
        elif isinstance(message, wire.Order):
            self.on_order(message)
        elif isinstance(message, wire.Advice):
            self.on_advice(message)
        elif isinstance(message, wire.Catalogue):
            self.catalogue = message
        elif isinstance(message, wire.Referral):
            if self._hello is not None and self._referral is None and self.lost_at is not None:
                self._follow(message)
        elif isinstance(message, wire.Welcome) and self._hello is not None:
            if self.welcome is not None and message.policy != self.welcome.policy:
                raise EngineError(f"The engine came back with another policy: {message.policy}.")
            self.last_welcome = message
            self.welcome, self.lost_at, self._tried = self.welcome or message, None, ()
            self._hello = replace(self._hello, policy=message.name)
        elif isinstance(message, wire.Refusal):
            self._refused(message)

    def _refused(self, refusal: wire.Refusal) -> None:
        """Once a robot may be moving, a refusal is only a reason to hold: the engine may yet be put right."""
        if self._referral is not None and (refusal.code == "full" or (refusal.code == "unfit" and self.welcome)):
            self._lose(refusal.reason)
            return self._start_over()  # another replica may take it
        if self.welcome is None and not self._may_pass(refusal):
            raise (EngineError if refusal.code == "full" else InputError)(refusal.reason)
        if refusal.code == "session" and self.lost_at is None:
            self._sent_at = 0.0
            self._lose("The engine no longer knows this robot.")
        elif refusal.code in ("full", "unfit", "name"):
            self._lose(refusal.reason)
            self.trouble, self._tried = refusal.reason, ()

    def _may_pass(self, refusal: wire.Refusal) -> bool:
        if refusal.code == "name":
            self._name_taken_at = self._name_taken_at or time.monotonic()
            return self.waits or time.monotonic() - self._name_taken_at < NAME_PATIENCE_S
        return self.waits and refusal.code == "full"

    def _lose(self, trouble: str) -> None:
        if self.lost_at is None:
            self.trouble, self.lost_at = trouble, time.monotonic()
