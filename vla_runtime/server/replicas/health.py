"""Asks each replica's own /health, since a replica goes on reporting to Ray while its engine is stuck."""

import asyncio
import math
import threading
import time
from typing import Self

import httpx

from vla_runtime.cluster.replica import Status
from vla_runtime.cluster.roster import DOWN_S, Member, Roster

ASK_EVERY_S = 1.0  # This is also how long an answer may take.


class HealthWatch:
    """It asks from a thread of its own, so that no client waits for a frozen replica. Any thread may read it."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        # These go by a replica's API key, which is new after each restart.
        self._stuck: set[str] = set()
        self._well_at: dict[str, float] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._watch()), name="vla-health", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()

    def is_stuck(self, status: Status) -> bool:
        return status.api_key in self._stuck

    def serving(self) -> list[tuple[Member, Status]]:
        """The replicas that may be given a request."""
        return [(member, status) for member, status in self._roster.serving() if not self.is_stuck(status)]

    def healthy_count(self) -> int:
        """A replica in a long step is silent towards robots, and counts as long as it says that it is well."""
        count = 0
        for member, status in self._warm():
            well_ago_s = time.monotonic() - self._well_at.get(status.api_key, -math.inf)
            if not self.is_stuck(status) and min(member.silence_s, well_ago_s) < DOWN_S:
                count += 1
        return count

    def _warm(self) -> list[tuple[Member, Status]]:
        members = self._roster.members if self._roster.open else []
        return [(member, status) for member in members if (status := member.status) is not None]

    async def _watch(self) -> None:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(limits=limits, timeout=ASK_EVERY_S, trust_env=False) as client:
            while not self._closing.is_set():
                questions = [self._ask(client, status) for _, status in self._warm()]
                await asyncio.gather(asyncio.sleep(ASK_EVERY_S), *questions)

    async def _ask(self, client: httpx.AsyncClient, status: Status) -> None:
        try:
            reply = await client.get(f"{status.http}/health")
        except httpx.HTTPError:  # The roster notices a replica that has frozen or died.
            return
        if reply.is_success:
            self._well_at[status.api_key] = time.monotonic()
            self._stuck.discard(status.api_key)
        else:
            self._stuck.add(status.api_key)
