"""Small pictures of what the robots see, made within a budget, however many robots and pages there are."""

import base64
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vla_runtime.protocol.frames import to_thumbnail
from vla_runtime.server.clients import Client, Sight

SHARE = 0.003  # Of one core. Beyond it the pictures are renewed less often, the oldest first.
MOST_SAVED_S = 0.012


@dataclass(frozen=True)
class Made:
    sight_at: float
    jpegs: dict[str, str]  # By camera, in base64.


class Thumbnails:
    def __init__(self) -> None:
        self._made: dict[int, Made] = {}  # By the robot's number.
        self._budget_s = MOST_SAVED_S
        self._renewed_at = time.monotonic()
        to_thumbnail(np.zeros((8, 8, 3), np.uint8))  # The first imports Pillow, which would take many seconds' budget.

    def of(self, clients: Sequence[Client]) -> list[dict[str, Any]]:
        """For each robot, its `frames` and their age."""
        now = time.monotonic()
        self._budget_s = min(self._budget_s + SHARE * (now - self._renewed_at), MOST_SAVED_S)
        self._renewed_at = now
        self._made = {client.number: self._made[client.number] for client in clients if client.number in self._made}
        for client in sorted(clients, key=self._made_at):
            if self._budget_s > 0 and (sight := client.sight) is not None and sight.at > self._made_at(client):
                began = time.thread_time()
                self._made[client.number] = _make(sight, client)
                self._budget_s -= time.thread_time() - began
        shown = (self._made.get(client.number) for client in clients)
        return [
            {"frames": {}, "frames_age_s": None}
            if made is None
            else {"frames": made.jpegs, "frames_age_s": round(max(now - made.sight_at, 0.0), 1)}
            for made in shown
        ]

    def _made_at(self, client: Client) -> float:
        return self._made[client.number].sight_at if client.number in self._made else -math.inf


def _make(sight: Sight, client: Client) -> Made:
    jpegs = {}
    for camera, picture in sight.pictures.items():
        if isinstance(picture, bytes):
            jpegs[camera] = picture
        elif picture.dtype == np.uint8 and picture.shape == (*client.welcome.policy.cameras[camera], 3):
            jpegs[camera] = to_thumbnail(picture)  # Any other has failed its chunk, which the page says.
    return Made(sight.at, {camera: base64.b64encode(jpeg).decode() for camera, jpeg in jpegs.items()})
