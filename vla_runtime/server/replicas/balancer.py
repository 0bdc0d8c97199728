"""The front door for HTTP: passes each request to the replica that has the fewest, and gathers their metrics."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote

import httpx
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Send

from vla_runtime.cluster.replica import Status
from vla_runtime.cluster.roster import DOUBT_S, Member, Roster
from vla_runtime.server.api import exchange
from vla_runtime.server.api.errors import ApiError
from vla_runtime.server.replicas.health import HealthWatch

CONNECT_S = 3  # and the time for a replica's metrics
WATCH_EVERY_S = 0.25
MAX_LOSSES = 2  # for one request, which may be what kills them


class ReplicaLost(Exception):
    pass


@dataclass
class Errand:
    request: Request
    body: bytes
    send: Send
    streaming: bool = False  # the client has had a part of the answer, so no other replica can take over


class Balancer:
    def __init__(
        self,
        roster: Roster,
        health: HealthWatch,
        api_key: str | None,
        max_queue: int,
        more_routes: Sequence[Route] = (),
    ) -> None:
        """`max_queue` is for all replicas together."""
        self._roster, self._api_key, self._max_queue = roster, api_key, max_queue
        self._watch = health
        self._places_taken, self._errands = 0, Counter[Member]()
        self._chosen_at: dict[Member, float] = {}
        # A connection for each request: closing it is what tells the replica that the client has left.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx.AsyncClient(limits=limits, timeout=httpx.Timeout(None, connect=CONNECT_S), trust_env=False)
        self.app = exchange.make_app(
            [
                Route("/health", self._health),
                Route("/metrics", self._metrics),
                Route("/v1/{path:path}", exchange.Endpoint(self._pass_on), methods=["GET", "POST"]),
                *more_routes,
            ]
        )

    async def _health(self, request: Request) -> Response:
        if not (count := self._watch.healthy_count()):
            raise _none_ready()
        return exchange.as_json({"status": "ok", "replicas": count})

    async def _metrics(self, request: Request) -> Response:
        exchange.authorise(request, self._api_key)
        serving = self._watch.serving()
        pages = await asyncio.gather(*(self._scrape(status) for _, status in serving))
        merged = MergedMetrics({one.number: page for (one, _), page in zip(serving, pages, strict=True)}, self._roster)
        return Response(await asyncio.to_thread(generate_latest, merged), headers={"content-type": CONTENT_TYPE_LATEST})

    async def _scrape(self, status: Status) -> str:
        with suppress(httpx.HTTPError):
            page = await self._client.get(f"{status.http}/metrics", headers=_credentials(status), timeout=CONNECT_S)
            return page.raise_for_status().text
        return ""

    async def _pass_on(self, request: Request, send: Send) -> None:
        exchange.authorise(request, self._api_key)
        if self._places_taken >= self._max_queue:
            raise _all_full()
        self._places_taken += 1
        try:
            errand = Errand(request, await exchange.read_body(request), send)
            await exchange.unless_disconnected(self._answer(errand), request.receive)
        except ClientDisconnect:
            pass
        finally:
            self._places_taken -= 1

    async def _answer(self, errand: Errand) -> None:
        tried, losses = set[Member](), 0
        while losses < MAX_LOSSES and (untried := [pair for pair in self._serving() if pair[0] not in tried]):
            member, status = min(untried, key=lambda pair: self._rank(pair[0]))
            tried.add(member)
            self._errands[member] += 1
            self._chosen_at[member] = time.monotonic()
            try:
                if await self._while_serving(member, status, self._relay(status, errand)):
                    return
            except (ReplicaLost, httpx.TransportError):
                losses += 1
                if errand.streaming:
                    await exchange.send_events(exchange.as_events([_lost().body()]), errand.send)
                    return await errand.send({"type": "http.response.body", "body": exchange.LAST_EVENT})
            finally:
                self._errands[member] -= 1
        raise _lost() if losses else _all_full()

    async def _relay(self, status: Status, errand: Errand) -> bool:
        """False if the replica has no room."""
        request, url = errand.request, status.http + quote(errand.request.scope["path"])
        async with self._client.stream(request.method, url, content=errand.body, headers=_credentials(status)) as reply:
            if reply.status_code in (429, 503):
                return False
            if not (kind := reply.headers.get("content-type", "")).startswith("text/event-stream"):
                whole = Response(await reply.aread(), reply.status_code, {"content-type": kind})
                await whole(request.scope, request.receive, errand.send)
                return True
            errand.streaming, unfinished = True, b""
            await errand.send({"type": "http.response.start", "status": 200, "headers": exchange.EVENT_HEADERS})
            async for piece in reply.aiter_raw():  # whole events only, so that an error can follow any of them
                events, end, unfinished = (unfinished + piece).rpartition(b"\n\n")
                await exchange.send_events(events + end, errand.send)
            await errand.send({"type": "http.response.body"})
            return True

    async def _while_serving(self, member: Member, status: Status, work: Awaitable[bool]) -> bool:
        """A replica that is stuck or frozen, or whose node vanishes, closes no connection."""
        working = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([working], timeout=WATCH_EVERY_S))[0]:
                if (now := member.serving) is None or now.api_key != status.api_key or self._watch.is_stuck(status):
                    raise ReplicaLost
            return working.result()
        finally:
            working.cancel()

    def _rank(self, member: Member) -> tuple[bool, int, float]:
        return member.silence_s > DOUBT_S, self._errands[member], self._chosen_at.get(member, 0.0)

    def _serving(self) -> list[tuple[Member, Status]]:
        if not (serving := self._watch.serving()):
            raise _none_ready()
        return serving


class MergedMetrics(Collector):
    def __init__(self, pages: dict[int, str], roster: Roster) -> None:
        self._pages, self._roster = pages, roster

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("vla_replica_up", "Whether it serves", labels=["replica"])
        for member in self._roster.members:
            up.add_metric([str(member.number)], member.number in self._pages)
        families: dict[str, Metric] = {up.name: up}
        for number, page in self._pages.items():
            for family in text_string_to_metric_families(page):
                merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                merged.samples += [one._replace(labels=one.labels | {"replica": str(number)}) for one in family.samples]
        yield from families.values()


def _credentials(status: Status) -> dict[str, str]:
    return {"authorization": f"Bearer {status.api_key}"}


def _none_ready() -> ApiError:
    return ApiError(503, "No replica is ready: they are loading, stuck or restarting.", code="not_ready")


def _lost() -> ApiError:
    return ApiError(503, "The replica that had this request was lost. Try again.", code="replica_lost")


def _all_full() -> ApiError:
    return ApiError(429, "Every replica's queue is full. Try again shortly.", code="queue_full")
