"""What a route does around its answer: the key, the body's limits, a client that leaves, errors. Needs no torch."""

import asyncio
import hmac
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from vla_runtime.server.api.errors import ApiError

MAX_BODY_BYTES = 16 * 2**20
BODY_TIMEOUT_S = 60
EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
LAST_EVENT = b"data: [DONE]\n\n"


class Endpoint:
    """A route that sends its own response, so that one `finally` covers its whole life."""

    def __init__(self, handle: Callable[[Request, Send], Awaitable[None]]) -> None:
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handle(Request(scope, receive), send)


def make_app(routes: Sequence[Route]) -> Starlette:
    return Starlette(routes=routes, exception_handlers=dict.fromkeys((ApiError, HTTPException, 500), _refuse))


def authorise(request: Request, api_key: str | None) -> None:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    if api_key is not None and not (
        scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode("latin-1"), api_key.encode())
    ):
        raise ApiError(401, "Send the server's API key, as Authorization: Bearer KEY.", code="invalid_api_key")


async def read_body(request: Request, most_bytes: int = MAX_BODY_BYTES) -> bytes:
    size = f"{most_bytes // 2**20} MiB" if most_bytes >= 2**20 else f"{most_bytes // 2**10} KiB"
    too_large = ApiError(413, f"The body may have {size} at most.", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for piece in request.stream():
                body += piece
                if len(body) > most_bytes:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_TIMEOUT_S} s.") from None
    return bytes(body)


async def unless_disconnected(work: Awaitable[None], receive: Receive) -> None:
    """Once the body is read, the only message left to receive is the disconnect."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def send_events(events: bytes, send: Send) -> None:
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            await send({"type": "http.response.body", "body": events, "more_body": True})
    except TimeoutError:  # a client that has stopped reading would keep its places for ever
        raise ClientDisconnect from None


def as_events(chunks: Sequence[Mapping[str, Any]]) -> bytes:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()


def as_json(content: Mapping[str, Any], status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")  # ASCII, whatever a user's text holds


async def _refuse(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path[:200]}.")
    if not isinstance(error, ApiError):
        error = ApiError(500, "The server failed on this request. Its log says why.")
    return as_json(error.body(), error.status, {"retry-after": "1"} if error.status in (429, 503) else headers)
