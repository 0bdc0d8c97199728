"""Answers robots' hellos, and keeps the list of those that were let in. It has no socket."""

import hashlib
import itertools
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from vla_runtime.common.compatibility import check_task, left_open
from vla_runtime.common.events import EventLog
from vla_runtime.errors import InputError
from vla_runtime.protocol import wire
from vla_runtime.protocol.keys import Keys, check_name
from vla_runtime.server.clients import Client

if TYPE_CHECKING:
    from vla_runtime.engine.fleet import Fleet, Served
    from vla_runtime.engine.policy import PolicyRunner, Session

MIN_SESSION_CHARACTERS = 32
MAX_REASON_CHARACTERS = 4000


@dataclass(frozen=True)
class Caller:
    """The connection that a hello came on."""

    peer: bytes
    address: str | None = None
    key: bytes | None = None  # The public key that it has proved to own.


class Reception:
    def __init__(self, fleet: "Fleet", keys: Keys | None, events: EventLog) -> None:
        self.clients: dict[str, Client] = {}  # By their secret.
        self.by_session: dict[Session, Client] = {}
        self.planners: Mapping[str, bool] = {}  # The text models, and whether each can see.
        self._fleet = fleet
        self._keys = keys
        self._events = events
        self._numbers = itertools.count(1)
        self._refused: deque[tuple[str, str]] = deque(maxlen=64)  # A robot that is refused asks twice a second.

    def greet(self, caller: Caller, hello: wire.Hello, now: float) -> wire.Welcome | wire.Refusal:
        if len(hello.session) < MIN_SESSION_CHARACTERS:
            raise wire.WireError(f"A session is a secret of at least {MIN_SESSION_CHARACTERS} characters.")
        answer = refusal_of_name(hello.name, caller.key, self._keys) or self._admit(caller, hello, now)
        if isinstance(answer, wire.Refusal) and (hello.session, answer.code) not in self._refused:
            self._refused.append((hello.session, answer.code))
            name = hello.name and hello.name[:100]
            self._events.write("refused", robot=name, address=caller.address, reason=answer.reason)
        return answer

    def dismiss(self, client: Client, reason: str) -> None:
        del self.clients[client.hello.session], self.by_session[client.session]
        self._fleet.leave(client.session)
        client.log("disconnected", reason=reason)

    def judge_task(self, client: Client, task: str) -> str | None:
        """Why the robot's policy would not follow it."""
        try:
            check_task(task)
            self._fleet.policies[client.welcome.name].runner.policy.check_task(task)
        except Exception as error:  # A policy's own check may raise anything.
            return str(error)[:MAX_REASON_CHARACTERS] or type(error).__name__
        return None

    def sessions_on(self, name: str, runner: "PolicyRunner") -> "dict[Client, Session]":
        """For each robot of that policy, a session on the runner that is to replace it. Nothing changes yet."""
        from vla_runtime.engine.warm_up import example_task

        sessions = {}
        for client in list(self.clients.values()):
            if client.welcome.name == name:
                try:
                    task = client.task or example_task(runner)
                    sessions[client] = runner.session_like(client.session, task, client.hello.robot)
                except Exception as error:  # A policy's own check may raise anything.
                    raise InputError(f"It does not fit the robot {client.label}. {error}") from error
        return sessions

    def move(self, served: "Served", sessions: "dict[Client, Session]") -> None:
        """After the fleet has changed over."""
        for client, session in sessions.items():
            del self.by_session[client.session]
            self.by_session[session] = client
            client.session = session
            client.welcome = _welcome(served, session, self.planners)

    def _admit(self, caller: Caller, hello: wire.Hello, now: float) -> wire.Welcome | wire.Refusal:
        from vla_runtime.engine.fleet import EngineFull

        client = self.clients.get(hello.session)
        if client is not None and not _is_same_robot(client, hello):
            self.dismiss(client, "It said hello as another robot.")
            client = None
        for other in list(self.clients.values()):
            # A connection has one session, so that none can take all the places.
            if other.peer == caller.peer and other is not client:
                self.dismiss(other, "Its connection began another session.")
        if client is None:
            if hello.name is not None and any(other.hello.name == hello.name for other in self.clients.values()):
                return name_is_taken(hello.name)
            task = hello.task if hello.has_task else None
            try:
                check_task(hello.task)
                served, session = self._fleet.admit(hello.policy, hello.robot, task)
            except Exception as error:  # A policy's own check may raise anything.
                code = "full" if isinstance(error, EngineFull) else "unfit"
                return wire.Refusal(code, str(error)[:MAX_REASON_CHARACTERS])
            client = Client(
                number=next(self._numbers),
                hello=replace(hello, tried=()),
                welcome=_welcome(served, session, self.planners),
                session=session,
                peer=caller.peer,
                address=caller.address,
                heard_at=now,
                task=task or "",
                events=self._events,
            )
            self.clients[hello.session] = client
            self.by_session[session] = client
            checkpoint = client.welcome.fingerprint
            client.log("connected", address=caller.address, policy=served.name, checkpoint=checkpoint, task=task)
        client.peer = caller.peer
        client.heard_at = now
        return client.welcome


def refusal_of_name(name: str | None, key: bytes | None, keys: Keys | None) -> wire.Refusal | None:
    """With keys, a robot's name is the one that its key is trusted under."""
    if name is None:
        return None
    try:
        check_name(name)
    except InputError as error:
        return wire.Refusal("unfit", str(error))
    if keys is not None and (key is None or keys.trusted.get(name) != key):
        owners = " or ".join(repr(owner) for owner, trusted in keys.trusted.items() if trusted == key) or "no robot"
        return wire.Refusal("unfit", f"This robot's key is that of {owners}, so it cannot be named {name!r}.")
    return None


def name_is_taken(name: str) -> wire.Refusal:
    return wire.Refusal("name", f"Another robot is connected as {name!r}. Stop it, or choose another --name.")


def session_digest(hello: wire.Hello) -> str:
    """A session is a secret, so only this goes through Ray."""
    return hashlib.sha256(hello.session.encode()).hexdigest()


def _is_same_robot(client: Client, hello: wire.Hello) -> bool:
    first = client.hello
    return (first.robot, first.name) == (hello.robot, hello.name) and hello.policy in (None, client.welcome.name)


def _welcome(served: "Served", session: "Session", planners: Mapping[str, bool]) -> wire.Welcome:
    from vla_runtime.engine.warm_up import example_task

    runner = served.runner
    return wire.Welcome(
        served.name,
        session.spec,
        runner.path,
        unchecked=left_open(runner.spec),
        backend=runner.backend,
        fingerprint=runner.fingerprint,
        features=(wire.OVERLAP, wire.TASK_CHECK, wire.FLEET, wire.GOALS),
        replaces=served.replaced,
        planners=planners,
        example_task=example_task(runner),
    )
