"""What the operator's routes do on one engine. It runs on the HTTP thread, and only reads what the loop owns."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

from vla_runtime.engine.fleet import Served
from vla_runtime.protocol.fleet_client import ORDER_S
from vla_runtime.server.api.errors import ApiError
from vla_runtime.server.clients import Client
from vla_runtime.server.heartbeat import Heartbeat
from vla_runtime.server.operator.routes import Json, unknown_robot
from vla_runtime.server.operator.swapper import Swapper
from vla_runtime.server.operator.thumbnails import Thumbnails
from vla_runtime.server.orders import PendingOrder
from vla_runtime.server.zeromq import Server

WATCHED_S = 5.0  # After a page has asked for frames, robots that hold go on sending theirs for so long.
LOOK_EVERY_S = 0.01
UNCONFIRMED = f"It did not confirm within {ORDER_S:g} s, and will not carry the order out later. Check its state."
UNNAMED = "It has no name, so it takes no orders."


class EngineDesk:
    def __init__(self, server: Server, swapper: Swapper, heartbeat: Heartbeat, wake: Callable[[], None]) -> None:
        self.swapper = swapper
        self._server = server
        self._heartbeat = heartbeat
        self._wake = wake
        self._thumbnails = Thumbnails()

    async def status(self, with_frames: bool) -> Json:
        clients = self._clients()
        robots = [self._describe(client) for client in clients]
        if with_frames:
            self._server.watched_until = time.monotonic() + WATCHED_S
            robots = [robot | frames for robot, frames in zip(robots, self._thumbnails.of(clients), strict=True)]
        return {
            "robots": robots,
            "policies": [self._describe_policy(served) for served in self._server.fleet.policies.values()],
            "load": round(self._server.fleet.load, 3),
            "trouble": self._heartbeat.trouble(),
            "events": list(self._server.events.recent.copy()),
        }

    async def order(self, name: str, action: str, texts: dict[str, str], by: str, deadline_s: float) -> Json:
        clients = {client.label: client for client in self._clients()}
        if (client := clients.get(name)) is None:
            raise unknown_robot(name, [label for label, other in clients.items() if other.hello.name is not None])
        if client.hello.name is None:
            raise ApiError(409, f"{name}: {UNNAMED} Start it with --name.", code="refused")
        order = PendingOrder(
            client=client, action=action, by=by, deadline_s=deadline_s, task=texts.get("task"), goal=texts.get("goal")
        )
        await self._carry([order])
        if not order.is_answered:
            raise ApiError(504, f"{name}: {UNCONFIRMED}", code="unconfirmed")
        if order.refusal is not None:
            raise ApiError(409, f"{name}: {order.refusal}", code="refused")
        return self._describe(client)

    async def pause_all(self, by: str, deadline_s: float) -> Json:
        clients = self._clients()
        orders = [
            PendingOrder(client=client, action="pause", by=by, deadline_s=deadline_s)
            for client in clients
            if client.hello.name is not None
        ]
        await self._carry(orders)
        reasons = {client: UNNAMED for client in clients if client.hello.name is None}
        reasons |= {order.client: reason for order in orders if (reason := _failure(order)) is not None}
        return {
            "robots": [self._describe(client) for client in clients if client not in reasons],
            "not_paused": [{"id": client.label, "reason": reason} for client, reason in reasons.items()],
        }

    async def swap(self, policy: str, ref: str, by: str) -> Json:
        await self.swapper.prepare(policy, ref, by)
        return await self.swapper.commit()

    async def _carry(self, orders: Sequence[PendingOrder]) -> None:
        """Returns when each has its receipt, or is past its deadline."""
        book = self._server.orders
        order_ids = [book.add(order) for order in orders]
        try:
            while any(not order.is_answered and time.monotonic() < order.deadline_s for order in orders):
                self._server.attend_to_orders()
                self._wake()
                await asyncio.sleep(LOOK_EVERY_S)
        finally:
            for order_id, order in zip(order_ids, orders, strict=True):
                del book.pending[order_id]
                order.client.log(
                    "order", action=order.action, task=order.task, goal=order.goal, by=order.by, refusal=_failure(order)
                )

    def _clients(self) -> list[Client]:
        clients = list(self._server.reception.clients.values())
        return sorted(clients, key=lambda client: (client.hello.name is None, client.hello.name or "", client.number))

    def _describe(self, client: Client) -> Json:
        return client.describe(self._server.read_at)

    def _describe_policy(self, served: Served) -> dict[str, Any]:
        runner = served.runner
        meter = runner.meter
        swap = self.swapper.current
        return {
            "name": served.name,
            "ref": self.swapper.options[served.name].policy,
            "checkpoint": runner.fingerprint,
            "path": runner.path,
            "robots": meter.robots,
            "load": round(served.load, 3),
            "chunk_ms": round(1000 * meter.chunk_s, 1),
            "tokens_per_pass": _ratio(meter.tokens, meter.passes),
            "passes_per_chunk": _ratio(meter.passes, meter.counted_chunks),
            "swapping_to": swap.ref if swap is not None and swap.policy == served.name else None,
        }


def _failure(order: PendingOrder) -> str | None:
    return order.refusal if order.is_answered else UNCONFIRMED


def _ratio(count: float, of: float) -> float | None:
    return round(count / of, 1) if count and of else None
