"""A replica's further routes. With them the front door swaps in two stages, so that all replicas change or none."""

import asyncio
from typing import TYPE_CHECKING, cast

from starlette.requests import Request
from starlette.routing import Route

from vla_runtime.server.operator.routes import Desk, Json, OperatorApi, SwapBody, read_as, while_connected

if TYPE_CHECKING:
    from vla_runtime.server.operator.desk import EngineDesk

LOOK_EVERY_S = 0.01


def stage_routes(api: OperatorApi) -> list[Route]:
    return [api.route(f"/fleet/swap/{stage.__name__}", "POST", stage) for stage in (prepare, commit, abandon)]


async def prepare(request: Request, desk: Desk) -> Json:
    body = await read_as(SwapBody, request)
    swapper = cast("EngineDesk", desk).swapper

    async def preparing() -> Json:
        return {"checkpoint": await swapper.prepare(body.policy, body.ref, body.by, same_spec=True)}

    return await while_connected(request, preparing())


async def commit(request: Request, desk: Desk) -> Json:
    return await cast("EngineDesk", desk).swapper.commit()


async def abandon(request: Request, desk: Desk) -> Json:
    swapper = cast("EngineDesk", desk).swapper
    # One that is still loading ends when its own request does, which the front door has closed.
    while swapper.current is not None and not swapper.is_prepared and not await request.is_disconnected():
        await asyncio.sleep(LOOK_EVERY_S)
    if swapper.is_prepared:
        swapper.abandon("Not every replica could make the swap.")
    return {}
