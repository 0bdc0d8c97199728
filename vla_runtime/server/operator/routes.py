"""The routes of the page and of /fleet. They are the same for one engine and for the front door of replicas."""

import json
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Protocol, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from vla_runtime.common import tables
from vla_runtime.common.compatibility import check_task
from vla_runtime.common.encoding import printable
from vla_runtime.control.goals import check_goal
from vla_runtime.errors import DecodeError, InputError
from vla_runtime.protocol.fleet_client import ORDER_S
from vla_runtime.server.api.errors import ApiError
from vla_runtime.server.api.exchange import as_json, read_body, unless_disconnected
from vla_runtime.server.operator.guard import Guard

Json = dict[str, Any]
Body = TypeVar("Body", bound="Signed")
MAX_BODY_BYTES = 64 * 1024
MAX_BY_CHARACTERS = 200
MAX_REF_CHARACTERS = 4096
PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class Desk(Protocol):
    """Its methods raise ApiError. A deadline is on this machine's monotonic clock."""

    async def status(self, with_frames: bool) -> Json: ...

    async def order(self, name: str, action: str, texts: dict[str, str], by: str, deadline_s: float) -> Json:
        """Gives the robot's status, once it has confirmed the order. `texts` has its task or its goal."""

    async def pause_all(self, by: str, deadline_s: float) -> Json:
        """Gives `robots`, which have confirmed, and `not_paused`, each with an `id` and a `reason`."""

    async def swap(self, policy: str, ref: str, by: str) -> Json:
        """Cancelling it before the change-over leaves the old policy."""


@dataclass(frozen=True, kw_only=True)
class Signed:
    by: str = "someone"  # The sender's own word.


@dataclass(frozen=True, kw_only=True)
class OrderBody(Signed):
    expires_s: float | None = None  # On the server's clock, so that a request which is held up on its way expires.

    def deadline_s(self, received_at: float) -> float:
        latest = received_at + ORDER_S
        return latest if self.expires_s is None else min(max(self.expires_s, received_at), latest)


@dataclass(frozen=True, kw_only=True)
class TaskBody(OrderBody):
    task: str

    def __post_init__(self) -> None:
        check_task(self.task)


@dataclass(frozen=True, kw_only=True)
class GoalBody(OrderBody):
    goal: str

    def __post_init__(self) -> None:
        check_goal(self.goal)


ORDERS: dict[str, type[OrderBody]] = {"pause": OrderBody, "resume": OrderBody, "task": TaskBody, "goal": GoalBody}


@dataclass(frozen=True, kw_only=True)
class SwapBody(Signed):
    policy: str
    ref: str

    def __post_init__(self) -> None:
        if not 0 < len(self.ref) <= MAX_REF_CHARACTERS or not self.ref.isprintable():
            raise InputError(f"The reference must have 1 to {MAX_REF_CHARACTERS} printable characters.")


class OperatorApi:
    """It answers from the start, and is ready once `desk` is set."""

    def __init__(self, guard: Guard, is_behind_door: bool = False) -> None:
        """The front door has already added the sender's address to `by`."""
        self.desk: Desk | None = None
        self._guard = guard
        self._is_behind_door = is_behind_door
        self.routes = [
            *(Route(path, _page_file) for path in PAGE_FILES),
            self.route("/fleet", "GET", self._status),
            self.route("/fleet/clock", "GET", self._clock),
            self.route("/fleet/pause", "POST", self._pause_all),
            self.route("/fleet/robots/{name}/{action}", "POST", self._order),
            self.route("/fleet/swap", "POST", self._swap),
        ]

    def route(self, path: str, method: str, handle: Callable[[Request, Desk], Awaitable[Json]]) -> Route:
        """Whatever passes through here is guarded."""

        async def endpoint(request: Request) -> Response:
            self._guard.check(request)
            if self.desk is None:
                raise ApiError(503, "The engine is not ready: it is loading, or stopping.", code="not_ready")
            try:
                answer = await handle(request, self.desk)
            except (InputError, DecodeError) as error:
                raise ApiError(400, str(error)) from error
            except ClientDisconnect:
                return Response(status_code=499)
            return as_json(answer, 409 if "error" in answer else 200, HEADERS)

        return Route(path, endpoint, methods=[method])

    async def _status(self, request: Request, desk: Desk) -> Json:
        status = await desk.status(with_frames=request.query_params.get("frames") == "1")
        return status | {"clock_s": time.monotonic()}

    async def _clock(self, request: Request, desk: Desk) -> Json:
        return {"clock_s": time.monotonic()}

    async def _order(self, request: Request, desk: Desk) -> Json:
        received_at = time.monotonic()
        action = request.path_params["action"]
        if action not in ORDERS:
            raise ApiError(404, "A robot's orders are pause, resume, task and goal.")
        body = await read_as(ORDERS[action], request)
        texts = {action: getattr(body, action)} if isinstance(body, TaskBody | GoalBody) else {}
        by = self._who(body, request)
        return {
            "robots": [await desk.order(request.path_params["name"], action, texts, by, body.deadline_s(received_at))]
        }

    async def _pause_all(self, request: Request, desk: Desk) -> Json:
        received_at = time.monotonic()
        body = await read_as(OrderBody, request)
        outcome = await desk.pause_all(self._who(body, request), body.deadline_s(received_at))
        if not outcome["not_paused"]:
            return outcome
        paused = ", ".join(robot["id"] for robot in outcome["robots"]) or "none"
        others = " ".join(f"{robot['id']}: {robot['reason']}" for robot in outcome["not_paused"])
        message = f"Not every robot is paused. {others} Paused: {paused}."
        return outcome | ApiError(409, message, code="not_all_paused").body()

    async def _swap(self, request: Request, desk: Desk) -> Json:
        body = await read_as(SwapBody, request)
        return await while_connected(request, desk.swap(body.policy, body.ref, self._who(body, request)))

    def _who(self, body: Signed, request: Request) -> str:
        claimed = printable(body.by)
        if self._is_behind_door:
            return claimed
        return f"{claimed[:MAX_BY_CHARACTERS]} ({request.client.host if request.client else 'unknown'})"


async def read_as(kind: type[Body], request: Request) -> Body:
    # No form of another site can send this type, even from a browser that says nothing of where it comes from.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send a JSON object, with Content-Type: application/json.")
    try:
        table = json.loads(await read_body(request, MAX_BODY_BYTES) or b"{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not JSON ({error}).") from error
    if not isinstance(table, Mapping):
        raise InputError("The body must be a JSON object.")
    return tables.build(kind, table, if_missing="Put it in the body.")


async def while_connected(request: Request, work: Awaitable[Json]) -> Json:
    """An operator who has given up must not find later that it happened after all."""
    answers: list[Json] = []

    async def answer() -> None:
        answers.append(await work)

    await unless_disconnected(answer(), request.receive)
    if not answers:
        raise ClientDisconnect
    return answers[0]


async def _page_file(request: Request) -> Response:
    """The files hold no data, so they need no key."""
    name, media_type = PAGE_FILES[request.scope["path"]]
    return Response((files(__package__) / "page" / name).read_bytes(), headers=HEADERS, media_type=media_type)


def unknown_robot(name: str, names: Sequence[str]) -> ApiError:
    message = f"No robot is connected as {name[:100]!r}. Those with a name are: {', '.join(names) or 'none'}."
    return ApiError(404, message, code="unknown_robot")
