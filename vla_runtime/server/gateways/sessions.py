"""A gateway's sessions. Each speaks our own protocol to the server, within the process, so the same rules apply."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import zmq
import zmq.asyncio

from vla_runtime.common.compatibility import STAND_IN_RATE_HZ, Layout
from vla_runtime.config import MAX_ROBOTS
from vla_runtime.contracts import ActionChunk, ChunkRequest, Floats, Observation, PolicySpec
from vla_runtime.errors import EngineError
from vla_runtime.protocol import wire
from vla_runtime.protocol.channel import NUDGE_S
from vla_runtime.server.gateways.config import GatewayConfig
from vla_runtime.server.zeromq import IN_PROCESS, SILENCE_S


class GatewaySession:
    """One robot, which stands still from its observation until the whole chunk has come."""

    def __init__(self, context: zmq.Context[Any], name: str, policy: PolicySpec, replan_steps: int) -> None:
        self._socket: zmq.asyncio.Socket = context.socket(zmq.DEALER, zmq.asyncio.Socket)
        self._socket.linger = 0
        self._socket.connect(IN_PROCESS)
        self._name, self._policy, self._replan_steps, self._secret = name, policy, replan_steps, secrets.token_hex(16)
        self._request_id = self._episode = self._tick = 0
        self._task: str | None = None  # the episode's

    def reset(self) -> None:
        self._task = None

    def ask(self, seen: Sequence[Observation]) -> None:
        """`seen` is the history, then the present. Saying hello again is free, and regains a place that was lost."""
        *history, present = (replace(one, images={}) for one in seen)
        policy, cameras = self._policy, seen[-1].images
        # These protocols have no ticks. They are counted as if the client played the expected steps.
        self._tick = self._tick + self._replan_steps if present.task == self._task else 0
        self._episode += present.task != self._task
        self._request_id, self._task = self._request_id + 1, present.task
        request = ChunkRequest(
            request_id=self._request_id,
            episode=self._episode,
            tick=self._tick,
            observation=present,
            prefix=np.empty((0, len(policy.action_names))),
            history=tuple(history),
            slipped_ticks=self._tick,  # no tick counts as played, so that no policy blends chunks by that guess
        )
        robot = Layout(
            rate_hz=policy.rate_hz,
            action_names=policy.action_names,
            state_names=policy.state_names,
            cameras={name: image.shape[:2] for name, image in cameras.items()},
        )
        with contextlib.suppress(zmq.Again):
            while True:  # answers to pings
                self._socket.recv(zmq.NOBLOCK).result()  # type: ignore[attr-defined]
        self._send(wire.Hello(self._secret, robot, present.task, self._name))
        pictures = [one.images[name].tobytes() for one in (seen[-1], *seen[:-1]) for name in cameras]
        self._send(wire.Ask(self._secret, request, tuple(cameras)), *pictures)

    async def chunk(self) -> ActionChunk:
        """All its steps at once: these clients could not take back a first piece, should the rest fail."""
        steps: list[Floats] = []
        while True:
            message = wire.decode(await self._socket.recv())
            if isinstance(message, wire.Refusal):
                raise EngineError(message.reason)
            if isinstance(message, ActionChunk) and message.request_id == self._request_id:
                if message.fault is not None:
                    raise EngineError(message.fault)
                steps.append(message.actions)
                if message.final:
                    return replace(message, first_step=0, actions=np.concatenate(steps))

    def ping(self) -> None:
        with contextlib.suppress(zmq.Again):  # the engine is in a long step, and has pings enough
            self._send(wire.Ping(self._secret))

    def close(self) -> None:
        with contextlib.suppress(zmq.Again):
            self._send(wire.Bye(self._secret))
        self._socket.close()

    def _send(self, message: wire.Message, *pictures: bytes) -> None:
        sent = self._socket.send_multipart([wire.encode(message), *pictures], zmq.NOBLOCK)
        sent.result()  # type: ignore[attr-defined]  # with NOBLOCK the future is done


class Sessions:
    """A client has one for each robot in its batch."""

    def __init__(self, context: zmq.Context[Any], name: str, policy: PolicySpec, config: GatewayConfig) -> None:
        policy = replace(policy, rate_hz=policy.rate_hz or config.rate_hz or STAND_IN_RATE_HZ)
        self._open = partial(GatewaySession, context, name, policy, config.replan_steps or policy.replan_steps)
        self._idle_s = policy.chunk_steps / policy.rate_hz + SILENCE_S
        self._by_client: dict[Hashable, list[GatewaySession]] = {}
        self._answered_at: dict[Hashable, float] = {}  # of the clients that are not waiting

    async def chunks(self, client: Hashable, batch: Sequence[Sequence[Observation]]) -> list[ActionChunk]:
        """A chunk for every robot, or an error that ends the client's sessions."""
        if client in self._by_client and client not in self._answered_at:  # or its observations would pile up
            raise EngineError("This connection's last request is not answered yet. Send one at a time.")
        own = self._by_client.setdefault(client, [])
        self._answered_at.pop(client, None)
        try:
            while len(own) > len(batch):
                own.pop().close()
            if sum(map(len, self._by_client.values())) + len(batch) - len(own) > MAX_ROBOTS:
                raise EngineError(f"The engine is full: it takes {MAX_ROBOTS} robots at most.")
            while len(own) < len(batch):
                own.append(self._open())
            for session, seen in zip(own, batch, strict=True):
                session.ask(seen)
            return [await session.chunk() for session in own]
        except Exception:
            self.end(client)
            raise
        finally:
            if client in self._by_client:
                self._answered_at[client] = time.monotonic()

    def reset(self, client: Hashable) -> None:
        for session in self._by_client.get(client, ()):
            session.reset()

    def end(self, client: Hashable) -> None:
        self._answered_at.pop(client, None)
        for session in self._by_client.pop(client, ()):
            session.close()

    async def keep(self) -> None:
        """Holds a client's places while it waits for a chunk or plays one. Cancelling this ends all sessions."""
        try:
            while True:
                await asyncio.sleep(NUDGE_S)
                for client, answered_at in list(self._answered_at.items()):
                    if time.monotonic() - answered_at > self._idle_s:
                        self.end(client)
                for session in chain.from_iterable(self._by_client.values()):
                    session.ping()
        finally:
            for client in list(self._by_client):
                self.end(client)
