"""One engine, as a Ray actor. Robots and text reach it over ports of its own; through Ray goes only its status."""

import secrets
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import ray
import zmq

from vla_runtime.cluster.remote import Files, Warnings
from vla_runtime.common.addresses import Address
from vla_runtime.contracts import PolicySpec
from vla_runtime.errors import InputError
from vla_runtime.protocol import wire
from vla_runtime.protocol.channel import NUDGE_S, Channel
from vla_runtime.protocol.keys import ENGINE, Keys

if TYPE_CHECKING:
    from vla_runtime.engine.fleet import Fleet

LOOPBACK = "127.0.0.1"


class Swapped(NamedTuple):
    ref: str
    fingerprint: str


class Robots(Protocol):
    """A replica's server, as far as its status needs it."""

    @property
    def fleet(self) -> "Fleet": ...

    def named_sessions(self) -> dict[str, str]: ...


OnReady = Callable[[dict[str, Any], Robots | None], object]
# It takes the replica's number, the swaps so far, and then bind, keys, http and the API key.
RunEngine = Callable[[int, Mapping[str, str], Address, Keys | None, Address, str, OnReady], None]


@dataclass(frozen=True, kw_only=True)
class Orders:
    """They hold none of the user's secrets: a replica makes keys of its own, and the front door vouches for them."""

    run_engine: RunEngine
    files: Files
    door_node: str  # its address in Ray
    door: Address | None  # where it listens for robots, if it does
    robots_keys: dict[str, bytes] | None  # public


@dataclass(frozen=True, kw_only=True)
class Status:
    """Of a replica that is warm."""

    http: str
    api_key: str = field(repr=False)
    referral: wire.Referral | None = None  # this and the rest: if it serves robots
    policies: Mapping[str, PolicySpec] = field(default_factory=dict)
    robots: int = 0
    names: Mapping[str, str] = field(default_factory=dict)  # For each named robot, a digest of its session.
    capacity: float = 1.0
    stalled_s: float = 0.0  # how long the engine's answer on its own socket is overdue


class Replica:
    """Ray runs `__init__` again when it restarts the actor."""

    def __init__(self, orders: Orders, number: int) -> None:
        self._orders, self._number, self._warnings = orders, number, Warnings()
        self._node, self._api_key = str(ray.util.get_node_ip_address()), secrets.token_hex(32)
        self._beside_door = self._node == orders.door_node
        self._keys: Keys | None = None
        if orders.robots_keys is not None:
            public, secret = zmq.curve_keypair()
            self._keys = Keys(public, secret, orders.robots_keys | {ENGINE: public})  # so that it can call itself
        self._ready: tuple[dict[str, Any], Robots | None] | None = None
        self._failure: BaseException | None = None
        self._probe: Channel | None = None
        self._thread: threading.Thread | None = None
        self._swaps: Mapping[str, Swapped] = {}  # Those from before it started.

    def report(self, swaps: Mapping[str, Swapped]) -> tuple[Status | None, list[str]]:
        """The status is None while it loads. Raises what ended the engine.

        The first call starts the engine, since only the front door knows what the policies have been swapped for.
        """
        if self._thread is None:
            self._swaps = swaps
            self._thread = threading.Thread(target=self._run, name="vla-engine", daemon=True)
            self._thread.start()
        if self._failure is not None:
            raise self._failure
        return None if self._ready is None else self._status(*self._ready), self._warnings.take()

    def _run(self) -> None:
        door, host = self._orders.door, LOOPBACK if self._beside_door else self._node
        try:
            if door is not None and door.is_loopback and not self._beside_door:
                raise InputError(
                    f"A replica is on another machine ({self._node}), and --bind is on loopback. "
                    "Give --bind an address on the cluster's network, and --keys."
                )
            self._orders.files.find()
            bind = Address(door.host if door is not None and self._beside_door else host, 0)
            refs = {name: swapped.ref for name, swapped in self._swaps.items()}
            self._orders.run_engine(
                self._number, refs, bind, self._keys, Address(host, 0), self._api_key, self._on_ready
            )
        except BaseException as error:
            self._failure = error

    def _on_ready(self, ready: dict[str, Any], robots: Robots | None) -> None:
        for name, swapped in self._swaps.items():
            if robots is not None and robots.fleet.policies[name].runner.fingerprint != swapped.fingerprint:
                raise InputError(
                    f"{swapped.ref} has changed since {name} was swapped for it. Swap again to agree to it."
                )
        self._ready = ready, robots

    def _status(self, ready: dict[str, Any], robots: Robots | None) -> Status | None:
        if robots is None:
            return Status(http=ready["http"], api_key=self._api_key)
        bound = Address.parse(ready["bind"], "tcp")
        if self._probe is None:  # asks as a robot would, since this thread lives on when the engine's is stuck
            own = Address({"0.0.0.0": LOOPBACK, "::": "::1"}.get(bound.host, bound.host), bound.port)
            self._probe = Channel(own, self._keys, None, lambda _: None)
        self._probe.attend(0)
        if self._probe.catalogue is None:
            return None
        host = None if self._beside_door else self._node
        key = None if self._keys is None else self._keys.public.decode()
        return Status(
            http=ready["http"],
            api_key=self._api_key,
            referral=wire.Referral(f"{self._number}:{bound.port}", bound.port, host, key),
            policies=self._probe.catalogue.policies,
            robots=robots.fleet.robots,
            names=robots.named_sessions(),
            capacity=robots.fleet.capacity,
            stalled_s=max(time.monotonic() - self._probe.heard_at - 2 * NUDGE_S, 0.0),
        )
