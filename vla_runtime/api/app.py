"""The routes."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from vla_runtime.api.errors import ApiError
from vla_runtime.api.jobs import image_urls, make_jobs, read_pictures
from vla_runtime.api.metrics import Metrics
from vla_runtime.api.replies import ChatReply, CompletionReply, Json, Reply
from vla_runtime.api.schema import ChatRequest, CompletionRequest, parse
from vla_runtime.api.service import TextService
from vla_runtime.text.job import Delta, TextJob

MAX_BODY_BYTES = 16 * 2**20
BODY_TIMEOUT_S = 60
EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Api:
    """It answers from the start, and is ready once `services` is set."""

    def __init__(self, api_key: str | None, max_queue: int) -> None:
        self.services: Mapping[str, TextService] | None = None  # by the model's name
        self._api_key, self._max_queue = api_key, max_queue
        self._places_taken = 0  # one for each unfinished choice, or request still being read
        self._preparer = ThreadPoolExecutor(1, "vla-prompts")  # keeps tokenising off the event loop
        self._viewer = ThreadPoolExecutor(1, "vla-images")  # and a large image from delaying other requests
        self._metrics = Metrics(lambda: {name: service.figures for name, service in (self.services or {}).items()})
        self.registry = self._metrics.registry
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._prometheus),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/v1/chat/completions", Endpoint(partial(self._generate, ChatRequest)), methods=["POST"]),
            Route("/v1/completions", Endpoint(partial(self._generate, CompletionRequest)), methods=["POST"]),
        ]
        self.app = Starlette(routes=routes, exception_handlers=dict.fromkeys((ApiError, HTTPException, 500), _refuse))

    async def _health(self, request: Request) -> Response:
        self._ready()
        return _json({"status": "ok"})

    async def _prometheus(self, request: Request) -> Response:
        self._authorise(request)
        return Response(generate_latest(self.registry), headers={"content-type": CONTENT_TYPE_LATEST})

    async def _models(self, request: Request) -> Response:
        self._authorise(request)
        name = request.path_params.get("name")
        if name is not None:
            return _json(_describe(name, self._service(name)))
        return _json({"object": "list", "data": [_describe(*named) for named in self._ready().items()]})

    async def _generate(self, kind: type[ChatRequest | CompletionRequest], request: Request, send: Send) -> None:
        started, places = time.monotonic(), 0
        self._authorise(request)
        self._ready()
        try:
            places += self._take_places(1)
            body, loop = await _read_body(request), asyncio.get_running_loop()
            asked = await loop.run_in_executor(self._preparer, partial(parse, body, kind))
            assert isinstance(asked, ChatRequest | CompletionRequest)
            service = self._service(asked.model)
            pictures = (
                await loop.run_in_executor(self._viewer, read_pictures, urls, service.engine)
                if (urls := image_urls(asked))
                else []
            )
            making = partial(make_jobs, asked, pictures, service.engine, service.speculation)
            jobs = await loop.run_in_executor(self._preparer, making)
            if len(jobs) > self._max_queue:
                raise ApiError(400, f"This server takes {self._max_queue} choices at once at most.", "n")
            places += self._take_places(len(jobs) - 1)
            reply = (ChatReply if kind is ChatRequest else CompletionReply)(asked, jobs, service.engine.token_bytes)
            deltas = self._deltas(service, jobs, asked.model, started)
            answer = _stream(reply, deltas, send) if asked.stream else _whole(reply, deltas, len(jobs), request, send)
            try:
                await _unless_disconnected(answer, request.receive)
            finally:
                service.cancel(jobs)
        except ClientDisconnect:
            pass
        finally:
            self._places_taken -= places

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

    def _authorise(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self._api_key is not None and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
        ):
            raise ApiError(401, "Send the server's API key, as Authorization: Bearer KEY.", code="invalid_api_key")


class Endpoint:
    """A route that sends its own response, so that one `finally` covers its whole life."""

    def __init__(self, handle: Callable[[Request, Send], Awaitable[None]]) -> None:
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handle(Request(scope, receive), send)


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"The body may have {MAX_BODY_BYTES // 2**20} MiB at most.", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_TIMEOUT_S} s.") from None
    return bytes(body)


async def _unless_disconnected(work: Awaitable[None], receive: Receive) -> None:
    """Once the body is read, the only message left to receive is the disconnect."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _whole(
    reply: Reply, deltas: AsyncIterator[tuple[int, Delta]], choices: int, request: Request, send: Send
) -> None:
    gathered: list[list[Delta]] = [[] for _ in range(choices)]
    async for index, delta in deltas:
        gathered[index].append(delta)
    body = "".join(json.JSONEncoder().iterencode(reply.whole(gathered)))  # unlike dumps, it lets other threads run
    await Response(body, media_type="application/json")(request.scope, request.receive, send)


async def _stream(reply: Reply, deltas: AsyncIterator[tuple[int, Delta]], send: Send) -> None:
    async def emit(chunks: list[Json]) -> None:
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
        except TimeoutError:  # a client that has stopped reading would keep its places for ever
            raise ClientDisconnect from None

    await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
    await emit(reply.opening())
    try:
        async for index, delta in deltas:
            await emit([reply.chunk(index, delta)])
        await emit(reply.closing())
    except ApiError as error:
        await emit([error.body()])
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def _describe(name: str, service: TextService) -> Json:
    described = {"id": name, "object": "model", "created": service.created, "owned_by": "vla-runtime"}
    return described | {"max_model_len": service.engine.decoder.context_tokens}


def _json(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")  # ASCII, whatever a user's text holds


async def _refuse(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path[:200]}.")
    if not isinstance(error, ApiError):
        error = ApiError(500, "The server failed on this request. Its log says why.")
    return _json(error.body(), error.status, {"retry-after": "1"} if error.status in (429, 503) else headers)
