"""An operator's orders, from when they are given until their robots' receipts."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from vla_runtime.protocol import wire
from vla_runtime.server.clients import Client

RECEIPT_S = 0.3  # An order expires so long before its deadline, which leaves its receipt time to come back.


@dataclass(eq=False, kw_only=True)
class PendingOrder:
    client: Client
    action: str
    by: str
    deadline_s: float  # On this machine's monotonic clock.
    task: str | None = None
    goal: str | None = None
    is_sent: bool = False
    is_answered: bool = False
    refusal: str | None = None

    def answer(self, refusal: str | None) -> None:
        self.refusal = refusal
        self.is_answered = True


class OrderBook:
    """The operator's thread adds and removes orders. Whichever thread has the socket does the rest."""

    def __init__(self) -> None:
        self.pending: dict[int, PendingOrder] = {}
        self._ids = itertools.count(1)

    def add(self, order: PendingOrder) -> int:
        order_id = next(self._ids)
        self.pending[order_id] = order
        return order_id

    def due(self, judge_task: Callable[[Client, str], str | None] | None) -> Iterator[tuple[Client, wire.Order]]:
        """Only the loop's thread may ask a policy about a task. Without `judge_task`, such orders wait for it."""
        for order_id, order in list(self.pending.items()):
            expiry_s = order.deadline_s - RECEIPT_S
            expires_ns = order.client.on_own_clock(expiry_s)
            if order.is_sent or order.is_answered or expires_ns is None or time.monotonic() > expiry_s:
                continue
            if order.task is not None:
                if judge_task is None:
                    continue
                if (refusal := judge_task(order.client, order.task)) is not None:
                    order.answer(f"The policy refuses this task, so the old one stands. {refusal}")
                    continue
            order.is_sent = True
            sent = wire.Order(
                order_id=order_id,
                action=order.action,
                task=order.task,
                goal=order.goal,
                by=order.by,
                expires_ns=expires_ns,
            )
            yield order.client, sent

    def take_receipt(self, client: Client, receipt: wire.Receipt) -> None:
        order = self.pending.get(receipt.order_id)
        if order is not None and order.client is client:
            order.answer(receipt.refusal)
