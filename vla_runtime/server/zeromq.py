"""Serves a fleet over ZeroMQ, from the loop's thread: it reads robots' messages, and sends them their chunks."""

import contextlib
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import zmq
from typing_extensions import Self

from vla_runtime.common.addresses import Address
from vla_runtime.common.compatibility import check_task, left_open
from vla_runtime.contracts import ActionChunk
from vla_runtime.errors import InputError
from vla_runtime.protocol import wire
from vla_runtime.protocol.channel import MORE, NOBLOCK
from vla_runtime.protocol.frames import from_jpeg, from_raw
from vla_runtime.protocol.keys import Keys

if TYPE_CHECKING:  # the port is taken before torch is imported, so that a mistake shows at once
    from vla_runtime.engine.fleet import Fleet
    from vla_runtime.engine.policy import Session

POLLIN = int(zmq.POLLIN)  # arithmetic on the enum is slow
READING_S = 0.02  # in one step. ZeroMQ takes the peers in turn, so one that floods delays no other
SILENCE_S = 5  # after this a robot loses its place
MIN_SESSION_CHARACTERS = 32
IN_PROCESS = "inproc://server"  # for gateways, in the context of the server's socket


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


@dataclass(eq=False)
class Client:
    hello: wire.Hello
    welcome: wire.Welcome
    session: "Session"
    peer: bytes  # a routing id; it changes when the robot reconnects
    heard_at: float
    newest_id: int | None = None


class Server:
    """Set `fleet` before the first `receive`. Until then, robots' hellos wait."""

    fleet: "Fleet"

    def __init__(self, address: Address, keys: Keys | None = None) -> None:
        self._context, self._authenticator = zmq.Context(), None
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
        self._clients: dict[str, Client] = {}  # by secret
        self._by_session: dict[Session, Client] = {}
        self._swept_at = 0.0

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
        while cast(int, self.socket.get(zmq.EVENTS)) & POLLIN and (now := time.monotonic()) < began + READING_S:
            peer, *frames = self.socket.recv_multipart(copy=False)
            try:
                wire.check_size(sum(map(len, frames)))
                message = wire.decode(frames[0].buffer)
                if len(frames) != 1 + (message.picture_count if isinstance(message, wire.Ask) else 0):
                    raise wire.WireError("A message is one frame, and one more for each picture that an ask names.")
                if (client := self._handle(peer.bytes, message, now)) is not None:
                    asks[client] = cast(wire.Ask, message), frames[1:]
            except wire.WireError as error:
                code = "version" if isinstance(error, wire.OtherVersion) else "malformed"
                self._send(peer.bytes, wire.Refusal(code, str(error)))
        for client, ask in asks.items():
            if client.session in self._by_session:
                self._submit(client, *ask)
        self._sweep(began)

    def send_chunks(self, chunks: list[tuple["Session", ActionChunk]]) -> None:
        for session, chunk in chunks:
            self._send(self._by_session[session].peer, chunk)

    def _handle(self, peer: bytes, message: wire.Message, now: float) -> Client | None:
        """Gives the client, if this is its newest ask."""
        if isinstance(message, wire.Hello):
            self._send(peer, self._greet(peer, message, now))
        elif isinstance(message, wire.Inquiry):
            self._send(peer, wire.Catalogue({name: own.runner.spec for name, own in self.fleet.policies.items()}))
        elif not isinstance(message, wire.Ask | wire.Ping | wire.Bye):
            raise wire.WireError("A robot sends inquiry, hello, ask, ping and bye.")
        elif (client := self._clients.get(message.session)) is None or client.peer != peer:
            self._send(peer, wire.Refusal("session", "This connection has no such session. Say hello."))
        elif isinstance(message, wire.Bye):
            self._dismiss(client)
        else:
            client.heard_at = now
            if isinstance(message, wire.Ping):
                self._send(peer, self._pong(client, message.task))
            elif client.newest_id is None or message.request.request_id > client.newest_id:
                client.newest_id = message.request.request_id
                return client
        return None

    def _pong(self, client: Client, task: str | None) -> wire.Pong:
        try:
            if task is not None:
                check_task(task)
                self.fleet.policies[client.welcome.name].runner.policy.check_task(task)
        except Exception as error:  # a policy's own check may raise anything
            return wire.Pong(task, str(error)[:4000] or type(error).__name__)
        return wire.Pong(task)

    def _greet(self, peer: bytes, hello: wire.Hello, now: float) -> wire.Message:
        from vla_runtime.engine.fleet import EngineFull

        if len(hello.session) < MIN_SESSION_CHARACTERS:
            raise wire.WireError(f"A session is a secret of at least {MIN_SESSION_CHARACTERS} characters.")
        client = self._clients.get(hello.session)
        if client is not None and (
            client.hello.robot != hello.robot or hello.policy not in (None, client.welcome.name)
        ):
            self._dismiss(client)
            client = None
        for other in [other for other in self._clients.values() if other.peer == peer and other is not client]:
            self._dismiss(other)  # one session for each connection, so that none can take all the places
        if client is None:
            try:
                check_task(hello.task)
                served, session = self.fleet.admit(hello.policy, hello.robot, hello.task)
            except Exception as error:  # a policy's own check may raise anything
                return wire.Refusal("full" if isinstance(error, EngineFull) else "unfit", str(error)[:4000])
            runner = served.runner
            welcome = wire.Welcome(
                served.name,
                session.spec,
                runner.path,
                unchecked=left_open(runner.spec),
                backend=runner.backend,
                fingerprint=runner.fingerprint,
                features=(wire.OVERLAP, wire.TASK_CHECK),
            )
            client = self._clients[hello.session] = self._by_session[session] = Client(
                hello, welcome, session, peer, now
            )
        client.peer, client.heard_at = peer, now
        return client.welcome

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
        else:
            request = replace(request, observation=seen[0], history=tuple(seen[1:]))
            self.fleet.submit(client.session, request, time.monotonic() - began)

    def _sweep(self, read_at: float) -> None:
        """Silence counts only while we listen: a long step or a freeze here is no robot's fault."""
        if (since := read_at - self._swept_at) > 0.5:
            self._swept_at = read_at
            for client in list(self._clients.values()):
                client.heard_at = min(client.heard_at + max(since - 1.5, 0), read_at)
                if read_at - client.heard_at > SILENCE_S:
                    self._dismiss(client)

    def _dismiss(self, client: Client) -> None:
        del self._clients[client.hello.session], self._by_session[client.session]
        self.fleet.leave(client.session)

    def _send(self, peer: bytes, message: wire.Message) -> None:
        frame = wire.encode(message)
        with contextlib.suppress(zmq.Again):  # a client that does not read must not stall the others
            self.socket.send(peer, NOBLOCK | MORE)
            self.socket.send(frame, NOBLOCK)
