"""Serves a fleet over ZeroMQ, from the loop's thread: it reads robots' messages, and sends them their chunks."""

import contextlib
import threading
import time
from collections import deque
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import zmq
from typing_extensions import Self

from vla_runtime.common.addresses import Address
from vla_runtime.common.compatibility import MAX_TASK_CHARACTERS
from vla_runtime.common.events import EventLog
from vla_runtime.contracts import ActionChunk
from vla_runtime.control.goals import Answer, choose_planner
from vla_runtime.errors import InputError
from vla_runtime.protocol import wire
from vla_runtime.protocol.channel import MORE, NOBLOCK
from vla_runtime.protocol.frames import MAX_PLANNER_JPEG_BYTES, MAX_THUMBNAIL_BYTES, from_jpeg, from_raw
from vla_runtime.protocol.keys import Keys
from vla_runtime.server.clients import Client, Sight
from vla_runtime.server.orders import OrderBook
from vla_runtime.server.reception import Caller, Reception, session_digest

if TYPE_CHECKING:  # the port is taken before torch is imported, so that a mistake shows at once
    from vla_runtime.engine.fleet import Fleet
    from vla_runtime.engine.policy import PolicyRunner, Session
    from vla_runtime.server.task_planner.service import PlannerService

POLLIN = int(zmq.POLLIN)  # arithmetic on the enum is slow
READING_S = 0.02  # in one step. ZeroMQ takes the peers in turn, so one that floods delays no other
SILENCE_S = 5  # after this a robot loses its place
IN_PROCESS = "inproc://server"  # for gateways, in the context of the server's socket
MAX_SET_ASIDE = 2048  # So many messages, and so many bytes, may be passed over in the search for a receipt.
MAX_SET_ASIDE_BYTES = 256 * 2**20


def listen(router: zmq.Socket[Any], address: Address, option: str) -> str:
    """Gives the endpoint. `option` is the one that chose the address."""
    # Up to twice the limit a message gets an error. Beyond that ZeroMQ hangs up, without reading it.
    router.linger, router.maxmsgsize, router.rcvhwm, router.sndhwm = 0, 2 * wire.MAX_MESSAGE_BYTES, 4, 256
    router.ipv6, router.tcp_keepalive, router.tcp_keepalive_idle = ":" in address.host, 1, 30
    if not router.curve_server:
        router.zap_domain = b"vla"  # like CURVE, this shuts out ZMTP 1.0, which a web page's HTTP request can pass for
    try:
        router.bind(f"tcp://{address}")
    except zmq.ZMQError as error:
        cause = zmq.strerror(error.errno or 0)
        raise InputError(f"Cannot listen on {address} ({cause}). Choose another {option}.") from error
    return router.getsockopt_string(zmq.LAST_ENDPOINT)


def caller_of(peer: bytes, frame: zmq.Frame) -> Caller:
    """ZeroMQ notes on each frame where it came from, and under CURVE the public key that was checked."""

    def noted(name: str) -> str | None:
        try:
            return cast(str, frame.get(name))
        except zmq.ZMQError:  # A gateway's frames come from this process.
            return None

    key = noted("User-Id")
    return Caller(peer, noted("Peer-Address"), key.encode() if key else None)


class Server:
    """Set `fleet` before the first `receive`. Until then, robots' hellos wait."""

    reception: Reception

    def __init__(self, address: Address, keys: Keys | None = None, events: EventLog | None = None) -> None:
        self._context, self._authenticator = zmq.Context(), None
        self.socket_lock = threading.RLock()  # A ZeroMQ socket is for one thread at a time.
        self.socket = socket = self._context.socket(zmq.ROUTER)
        if keys is not None:
            from zmq.auth.thread import ThreadAuthenticator

            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.start()
            self._authenticator.configure_curve_callback("*", keys)
            socket.curve_secretkey, socket.curve_server = keys.secret, True
        try:
            self.endpoint = listen(socket, address, "--bind")
        except InputError:
            self.__exit__()
            raise
        socket.bind(IN_PROCESS)
        self.events = events or EventLog()
        self.orders = OrderBook()
        self.read_at = 0.0
        self.watched_until = 0.0  # Until then an operator wants frames.
        self._keys = keys
        self._task_planners: PlannerService | None = None
        self._set_aside: deque[list[zmq.Frame]] = deque()
        self._swept_at = 0.0

    @property
    def fleet(self) -> "Fleet":
        return self._fleet

    @fleet.setter
    def fleet(self, fleet: "Fleet") -> None:
        self._fleet = fleet
        self.reception = Reception(fleet, self._keys, self.events)

    def plan_goals_with(self, service: "PlannerService") -> None:
        """Call it after setting `fleet`, and before the first `receive`."""
        self._task_planners = service
        self.reception.planners = service.models

    @property
    def is_behind(self) -> bool:
        """Whether it has messages to handle that the socket no longer shows."""
        return bool(self._set_aside)

    def named_sessions(self) -> dict[str, str]:
        """For the front door, which keeps names unique among replicas. Any thread may ask."""
        hellos = [client.hello for client in list(self.reception.clients.values())]
        return {hello.name: session_digest(hello) for hello in hellos if hello.name is not None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._authenticator is not None:
            self._authenticator.stop()
        self._context.destroy()

    def receive(self) -> None:
        """Handles what has come. It never waits, and with nothing to do it takes a few microseconds."""
        asks: dict[Client, tuple[wire.Ask, list[zmq.Frame]]] = {}
        began = time.monotonic()
        with self.socket_lock:
            while (self._set_aside or self._has_message()) and (now := time.monotonic()) < began + READING_S:
                peer, *frames = self._set_aside.popleft() if self._set_aside else self.socket.recv_multipart(copy=False)
                try:
                    message = _decode(frames)
                    if (client := self._handle(peer.bytes, message, frames, now)) is not None:
                        asks[client] = cast(wire.Ask, message), frames[1:]
                except wire.WireError as error:
                    code = "version" if isinstance(error, wire.OtherVersion) else "malformed"
                    self._send(peer.bytes, wire.Refusal(code, str(error)))
            if self.orders.pending:
                for client, order in self.orders.due(self.reception.judge_task):
                    self._send(client.peer, order)
            if self._task_planners is not None:
                for answered in self._task_planners.answers(self._is_connected, began):
                    self._advise(*answered)
            for client, ask in asks.items():
                if self._is_connected(client):
                    self._submit(client, *ask)
            self._sweep(began)
        self.read_at = began

    def send_chunks(self, chunks: list[tuple["Session", ActionChunk]]) -> None:
        with self.socket_lock:
            for session, chunk in chunks:
                client = self.reception.by_session[session]
                self._send(client.peer, chunk)
                client.note_chunk(chunk)

    def attend_to_orders(self) -> None:
        """For the operator's thread, so that a pause does not wait for a slow policy. Wake the loop afterwards."""
        if not self.socket_lock.acquire(blocking=False):
            return
        try:
            if self.socket.closed:
                return
            for client, order in self.orders.due(judge_task=None):
                self._send(client.peer, order)
            room = MAX_SET_ASIDE_BYTES - sum(len(frame) for frames in self._set_aside for frame in frames)
            while room > 0 and len(self._set_aside) < MAX_SET_ASIDE and self._has_message():
                frames = self.socket.recv_multipart(copy=False)
                if not self._take_if_receipt(frames):
                    self._set_aside.append(frames)
                    room -= sum(map(len, frames))
        finally:
            self.socket_lock.release()

    def change_over(self, name: str, runner: "PolicyRunner") -> None:
        """Each chunk comes whole from one policy. If a robot does not fit the new one, nothing changes."""
        sessions = self.reception.sessions_on(name, runner)
        served = self.fleet.policies[name]
        while served.runner.busy:  # New requests wait in the socket meanwhile.
            self.send_chunks(served.runner.step())
        with self.socket_lock:
            self.fleet.replace(served, runner, {client.session: session for client, session in sessions.items()})
            self.reception.move(served, sessions)
            for client in sessions:
                self._send(client.peer, client.welcome)

    def _is_connected(self, client: Client) -> bool:
        return client.session in self.reception.by_session

    def _has_message(self) -> bool:
        return bool(cast(int, self.socket.get(zmq.EVENTS)) & POLLIN)

    def _take_if_receipt(self, frames: list[zmq.Frame]) -> bool:
        with contextlib.suppress(wire.WireError):  # The loop will refuse it.
            if len(frames) == 2 and isinstance(message := _decode(frames[1:]), wire.Receipt):
                self._handle(frames[0].bytes, message, frames[1:], time.monotonic())
                return True
        return False

    def _handle(self, peer: bytes, message: wire.Message, frames: list[zmq.Frame], now: float) -> Client | None:
        """Gives the client, if this is its newest ask."""
        if isinstance(message, wire.Hello):
            self._send(peer, self.reception.greet(caller_of(peer, frames[0]), message, now))
        elif isinstance(message, wire.Inquiry):
            self._send(peer, wire.Catalogue({name: own.runner.spec for name, own in self.fleet.policies.items()}))
        elif not isinstance(message, wire.FromRobot):
            raise wire.WireError("A robot sends inquiry, hello, ask, ping, view, receipt, consult and bye.")
        elif (client := self.reception.clients.get(message.session)) is None or client.peer != peer:
            self._send(peer, wire.Refusal("session", "This connection has no such session. Say hello."))
        elif isinstance(message, wire.Bye):
            self.reception.dismiss(client, "It said goodbye.")
        else:
            client.heard_at = now
            if isinstance(message, wire.Consult):
                self._consult(client, message, frames[1:], now)
            elif not isinstance(message, wire.Ask):
                self._hear(client, message, frames[1:], now)
            elif client.newest_id is None or message.request.request_id > client.newest_id:
                client.newest_id = message.request.request_id
                return client
        return None

    def _hear(
        self, client: Client, message: wire.Ping | wire.View | wire.Receipt, pictures: list[zmq.Frame], now: float
    ) -> None:
        if isinstance(message, wire.View):
            named = zip(message.cameras, pictures, strict=True)
            jpegs = {camera: jpeg.bytes for camera, jpeg in named if camera in client.welcome.policy.cameras}
            if any(len(jpeg) > MAX_THUMBNAIL_BYTES for jpeg in jpegs.values()):
                raise wire.WireError(f"A view's picture may have {MAX_THUMBNAIL_BYTES} bytes at most.")
            client.sight = Sight(now, jpegs)
            return
        if message.report is not None:
            client.note_report(message.report, now)
        if isinstance(message, wire.Receipt):
            self.orders.take_receipt(client, message)
        else:
            refusal = None if message.task is None else self.reception.judge_task(client, message.task)
            self._send(client.peer, wire.Pong(message.task, refusal, wants_view=now < self.watched_until))

    def _consult(self, client: Client, consult: wire.Consult, pictures: list[zmq.Frame], now: float) -> None:
        if len(pictures) > wire.MAX_PLANNER_PICTURES or any(len(jpeg) > MAX_PLANNER_JPEG_BYTES for jpeg in pictures):
            limits = f"{wire.MAX_PLANNER_PICTURES} pictures, of {MAX_PLANNER_JPEG_BYTES} bytes each"
            raise wire.WireError(f"A consult may have at most {limits}.")
        try:
            name = choose_planner(consult.question.planner, self.reception.planners)
        except InputError as error:
            self._advise(client, consult, Answer.failure(str(error)))
            return
        assert self._task_planners is not None
        jpegs = [jpeg.bytes for jpeg in pictures]
        self._task_planners.take(client, consult, name, jpegs, self.fleet.policies[client.welcome.name], now)

    def _advise(self, client: Client, consult: wire.Consult, answer: Answer) -> None:
        self._send(client.peer, wire.Advice(consult.number, answer))
        client.log("decision", goal=consult.question.goal[:MAX_TASK_CHARACTERS], **asdict(answer))

    def _submit(self, client: Client, ask: wire.Ask, pictures: list[zmq.Frame]) -> None:
        request, cameras, began = ask.request, client.welcome.policy.cameras, time.monotonic()
        read, count, seen = from_jpeg if ask.jpeg else from_raw, len(ask.cameras), []
        try:
            for number, observation in enumerate((request.observation, *request.history)):
                own = dict(zip(ask.cameras, pictures[number * count :], strict=False))
                images = {name: image for name, image in observation.images.items() if name in cameras}
                images |= {name: read(own[name].buffer, name, cameras[name]) for name in own if name in cameras}
                seen.append(replace(observation, images=images))
                if number > client.welcome.policy.history_ticks:
                    raise InputError(f"The policy reads {number - 1} earlier observations, and got more.")
        except InputError as error:
            fault = ActionChunk(request_id=request.request_id, first_step=0, actions=np.empty((0, 0)), fault=str(error))
            self._send(client.peer, fault)
            client.note_chunk(fault)
        else:
            request = replace(request, observation=seen[0], history=tuple(seen[1:]))
            client.note_request(request, began)
            self.fleet.submit(client.session, request, time.monotonic() - began)

    def _sweep(self, read_at: float) -> None:
        """Silence counts only while we listen: a long step or a freeze here is no robot's fault."""
        if (since := read_at - self._swept_at) > 0.5:
            self._swept_at = read_at
            for client in list(self.reception.clients.values()):
                client.heard_at = min(client.heard_at + max(since - 1.5, 0), read_at)
                if read_at - client.heard_at > SILENCE_S:
                    self.reception.dismiss(client, f"It was silent for {SILENCE_S} s.")

    def _send(self, peer: bytes, message: wire.Message) -> None:
        frame = wire.encode(message)
        with contextlib.suppress(zmq.Again):  # a client that does not read must not stall the others
            self.socket.send(peer, NOBLOCK | MORE)
            self.socket.send(frame, NOBLOCK)


def _decode(frames: list[zmq.Frame]) -> wire.Message:
    wire.check_size(sum(map(len, frames)))
    message = wire.decode(frames[0].buffer)
    if len(frames) != 1 + (message.picture_count if isinstance(message, wire.Ask | wire.View | wire.Consult) else 0):
        raise wire.WireError("A message is one frame, and one more for each picture that it names.")
    return message
