"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Send

from vla_runtime.server.api.errors import ApiError
from vla_runtime.server.api.exchange import (
    EVENT_HEADERS,
    LAST_EVENT,
    Endpoint,
    as_events,
    as_json,
    authorise,
    make_app,
    read_body,
    send_events,
    unless_disconnected,
)
from vla_runtime.server.api.metrics import Metrics
from vla_runtime.server.api.preparer import Preparer
from vla_runtime.server.api.replies import ChatReply, CompletionReply, Json, Reply
from vla_runtime.server.api.schema import ChatRequest, CompletionRequest
from vla_runtime.server.api.service import TextService
from vla_runtime.server.heartbeat import Heartbeat
from vla_runtime.text.job import Delta, TextJob


class Api:
    """It answers from the start, and is ready once `services` is set."""

    def __init__(self, api_key: str | None, max_queue: int, more_routes: Sequence[Route] = ()) -> None:
        self.services: Mapping[str, TextService] | None = None  # by the model's name
        self.heartbeat: Heartbeat | None = None
        self._api_key, self._max_queue = api_key, max_queue
        self._places_taken = 0  # one for each unfinished choice, or request still being read
        self._preparer = Preparer()
        self._metrics = Metrics(lambda: {name: service.snapshot for name, service in (self.services or {}).items()})
        self.registry = self._metrics.registry
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._prometheus),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/v1/chat/completions", Endpoint(partial(self._generate, ChatRequest)), methods=["POST"]),
            Route("/v1/completions", Endpoint(partial(self._generate, CompletionRequest)), methods=["POST"]),
        ]
        self.app = make_app([*routes, *more_routes])

    async def _health(self, request: Request) -> Response:
        self._ready()
        if self.heartbeat is not None and (trouble := self.heartbeat.trouble()) is not None:
            raise ApiError(503, trouble, code="engine_stuck")
        return as_json({"status": "ok"})

    async def _prometheus(self, request: Request) -> Response:
        authorise(request, self._api_key)
        return Response(generate_latest(self.registry), headers={"content-type": CONTENT_TYPE_LATEST})

    async def _models(self, request: Request) -> Response:
        authorise(request, self._api_key)
        name = request.path_params.get("name")
        if name is not None:
            return as_json(_describe(name, self._service(name)))
        return as_json({"object": "list", "data": [_describe(*named) for named in self._ready().items()]})

    async def _generate(self, kind: type[ChatRequest | CompletionRequest], request: Request, send: Send) -> None:
        started, places = time.monotonic(), 0
        authorise(request, self._api_key)
        self._ready()
        try:
            places += self._take_places(1)
            asked = await self._preparer.parse(await read_body(request), kind)
            service = self._service(asked.model)
            if asked.choices > self._max_queue:
                raise ApiError(400, f"This server takes {self._max_queue} choices at once at most.", "n")
            places += self._take_places(asked.choices - 1)
            await unless_disconnected(self._answer(asked, service, started, request, send), request.receive)
        except ClientDisconnect:
            pass
        finally:
            self._places_taken -= places

    async def _answer(
        self, asked: ChatRequest | CompletionRequest, service: TextService, started: float, request: Request, send: Send
    ) -> None:
        jobs = await self._preparer.make_jobs(asked, service)
        reply: Reply
        if isinstance(asked, ChatRequest):
            reply = ChatReply(asked, jobs, service.runner.token_bytes)
        else:
            offsets = [] if asked.logprobs is None else await self._preparer.prompt_characters(asked, service)
            reply = CompletionReply(asked, jobs, service.runner.token_bytes, offsets)
        deltas = self._deltas(service, jobs, asked.model, started)
        try:
            await (_stream(reply, deltas, send) if asked.stream else _whole(reply, deltas, len(jobs), request, send))
        finally:
            service.cancel(jobs)

    async def _deltas(
        self, service: TextService, jobs: list[TextJob], model: str, started: float
    ) -> AsyncIterator[tuple[int, Delta]]:
        loop, arrived = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Delta]]()

        def deliver(job: TextJob, delta: Delta) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrived.put_nowait, (jobs.index(job), delta))

        service.submit(jobs, deliver)
        unfinished, first = len(jobs), True
        while unfinished:
            index, delta = await arrived.get()
            if delta.error is not None:
                raise ApiError(500, f"Generation failed: {delta.error}.", code="generation_failed")
            if first:
                self._metrics.first_text_s.labels(model).observe(time.monotonic() - started)
            unfinished, first = unfinished - (delta.finish_reason is not None), False
            yield index, delta
        self._metrics.request_s.labels(model).observe(time.monotonic() - started)

    def _take_places(self, count: int) -> int:
        if self._places_taken + count > self._max_queue:
            raise ApiError(429, f"The queue of {self._max_queue} is full. Try again shortly.", code="queue_full")
        self._places_taken += count
        return count

    def _ready(self) -> Mapping[str, TextService]:
        if self.services is None:
            raise ApiError(503, "The server is not ready: it is loading, or stopping.", code="not_ready")
        return self.services

    def _service(self, name: str) -> TextService:
        if name not in (services := self._ready()):
            message = f"The model {name[:200]!r} is not served here. This server has: {', '.join(services) or 'none'}."
            raise ApiError(404, message, "model", "model_not_found")
        return services[name]


async def _whole(
    reply: Reply, deltas: AsyncIterator[tuple[int, Delta]], choices: int, request: Request, send: Send
) -> None:
    gathered: list[list[Delta]] = [[] for _ in range(choices)]
    async for index, delta in deltas:
        gathered[index].append(delta)
    body = await asyncio.to_thread(_encoded, reply, gathered)  # Many log-probabilities take seconds to write.
    await Response(body, media_type="application/json")(request.scope, request.receive, send)


def _encoded(reply: Reply, deltas: list[list[Delta]]) -> bytes:
    """Unlike `json.dumps`, this lets other threads run meanwhile."""
    body = bytearray()
    for piece in json.JSONEncoder().iterencode(reply.whole(deltas)):
        body += piece.encode()
    return bytes(body)


async def _stream(reply: Reply, deltas: AsyncIterator[tuple[int, Delta]], send: Send) -> None:
    async def emit(chunks: list[Json]) -> None:
        await send_events(as_events(chunks), send)

    await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
    for chunk in reply.opening():  # Each may echo a long prompt, so other requests get a turn in between.
        await emit([chunk])
        await asyncio.sleep(0)
    try:
        async for index, delta in deltas:
            await emit([reply.chunk(index, delta)])
        await emit(reply.closing())
    except ApiError as error:
        await emit([error.body()])
    await send({"type": "http.response.body", "body": LAST_EVENT})


def _describe(name: str, service: TextService) -> Json:
    described = {"id": name, "object": "model", "created": service.created, "owned_by": "vla-runtime"}
    return described | {"max_model_len": service.runner.tokens.context_tokens}
