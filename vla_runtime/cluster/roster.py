"""What the front door knows of its replicas. It asks each in turn, and never waits for one."""

import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import ray

from vla_runtime.cluster.placement import Share
from vla_runtime.cluster.remote import LOSSES, MAX_LOSSES, result_of
from vla_runtime.cluster.replica import Orders, Replica, Status, Swapped
from vla_runtime.contracts import PolicySpec
from vla_runtime.errors import EngineError, InputError

ASK_EVERY_S = 0.2
DOUBT_S = 1.5  # of silence, after which a replica is the last choice. A robot gives its own up after 2
DOWN_S = 8  # after which it gets nothing
RESTART_S = 60  # after which it is killed, for Ray to restart
RETRY_S = 10  # before that is done to one whose engine has failed
PATIENCE_S = 90  # for a node, before the user is told


@dataclass(eq=False)
class Member:
    number: int
    actor: Any
    status: Status | None = None  # replaced whole, so any thread may read it
    heard_at: float = 0.0  # from its engine
    restart_at: float | None = None
    call: Any = None
    asked_at: float = 0.0
    alive: bool = False
    deaths: int = 0
    has_missed_swap: bool = False

    @property
    def silence_s(self) -> float:
        return time.monotonic() - self.heard_at

    @property
    def serving(self) -> Status | None:
        return self.status if self.silence_s < DOWN_S and not self.has_missed_swap else None


class Roster:
    def __init__(self) -> None:
        self.members: list[Member] = []
        self.policies: Mapping[str, PolicySpec] | None = None  # the first to be ready sets them for all
        self.open = False  # from when all have been ready. Until then, a replica's failure is the command's
        self._swaps: dict[str, Swapped] = {}  # By the policy's name.
        self._updated_at = self._awake_since = time.monotonic()
        self._log = logging.getLogger(__name__)

    def serving(self) -> list[tuple[Member, Status]]:
        return [(member, status) for member in self.members if self.open and (status := member.serving) is not None]

    def start(self, orders: Orders, count: int, share: Share) -> None:
        """Returns when all are warm."""
        kind = ray.remote(Replica).options(max_restarts=-1, **share.options)
        self.members = [Member(number, kind.remote(orders, number)) for number in range(count)]
        patience_ends: float | None = time.monotonic() + PATIENCE_S
        while not all(member.status for member in self.members):
            time.sleep(ASK_EVERY_S / 4)
            self.update()
            if patience_ends and time.monotonic() > patience_ends and not all(m.alive for m in self.members):
                patience_ends = None
                self._log.warning("Waiting for Ray to find room for a replica. `ray status` shows what is in use.")
        self.open = True

    def note_swap(self, policy: str, swapped: Swapped, changed: Collection[Member]) -> None:
        """Any thread may call it."""
        self._swaps = self._swaps | {policy: swapped}
        for member in self.members:
            member.has_missed_swap |= member not in changed

    def update(self) -> None:
        calls = {member.call: member for member in self.members if member.call is not None}
        for call in ray.wait(list(calls), num_returns=len(calls), timeout=0)[0] if calls else []:
            self._hear(calls[call])
        now = time.monotonic()
        if now - self._updated_at > DOWN_S:  # this process was stopped, so their silence says nothing
            self._awake_since = now
        self._updated_at = now
        for member in self.members:
            if member.has_missed_swap:
                self._log.warning("Replica %d missed a swap, so it is restarted.", member.number)
                member.status = member.restart_at = member.call = None
                member.has_missed_swap = False
                ray.kill(member.actor, no_restart=False)
            if member.restart_at is not None and now > max(member.restart_at, self._awake_since + DOWN_S):
                self._log.warning("Replica %d does not serve, so it is restarted.", member.number)
                member.status = member.restart_at = None
                ray.kill(member.actor, no_restart=False)
            if member.call is None and now - member.asked_at > ASK_EVERY_S:
                member.call, member.asked_at = member.actor.report.remote(self._swaps), now

    def _hear(self, member: Member) -> None:
        call, member.call = member.call, None
        try:
            status, warnings = result_of(call)
            self._check(member, status)
        except LOSSES as error:
            self._lose(member, error)
        except Exception as error:
            if not self.open:
                raise
            if member.status is not None or member.restart_at is None:
                self._log.warning("Replica %d has failed. %s", member.number, error)
                member.status, member.restart_at = None, time.monotonic() + RETRY_S
        else:
            for warning in warnings:
                self._log.warning("Replica %d: %s", member.number, warning)
            if status is not None:
                member.heard_at = time.monotonic() - status.stalled_s
                if self.open and member.status is None:
                    self._log.warning("Replica %d is back.", member.number)
            member.status, member.alive = status, True
            member.restart_at = None if status is None else member.heard_at + RESTART_S

    def _check(self, member: Member, status: Status | None) -> None:
        if status is not None:
            self.policies = status.policies if self.policies is None else self.policies
            if status.policies != self.policies:
                raise InputError(
                    f"Replica {member.number} has loaded a policy with another spec. Give every node the same files."
                )

    def _lose(self, member: Member, error: Exception) -> None:
        """Every call fails so until Ray has started it again."""
        if member.alive and self.open:
            self._log.warning("Replica %d was lost. Ray restarts it when a node has room.", member.number)
        member.deaths += member.alive or isinstance(error, ray.exceptions.ActorDiedError)
        member.status, member.restart_at, member.alive = None, None, False
        if not self.open and member.deaths >= MAX_LOSSES:
            raise EngineError(
                f"Replica {member.number} died {MAX_LOSSES} times while starting. "
                "Its node may be short of memory, or lack this package."
            ) from error
