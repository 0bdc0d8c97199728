"""openpi's protocol: over a WebSocket, the server sends its metadata, then one map of actions for each observation.

The metadata are the policy's name and spec. Nested keys are joined by `/`, and an image's channels may come first or
last. A reply has `actions`, as float64 [steps, axes], and `server_timing`, `policy_timing` and `speculation`. An error
is a text frame, and then the close code 1011. GET /healthz is 200 while the engine is warm and not stuck. A handshake
with an Origin header is refused, which shuts web pages out.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import asdict
from http import HTTPStatus

import msgpack
import numpy as np
from websockets import CloseCode, ConnectionClosed, Request, Response
from websockets.asyncio.server import ServerConnection, serve

from vla_runtime.common.addresses import Address
from vla_runtime.config import MAX_ROBOTS
from vla_runtime.contracts import AnyPolicy
from vla_runtime.errors import InputError
from vla_runtime.protocol import wire
from vla_runtime.server.gateways.arrays import read_observation, text_of, to_openpi
from vla_runtime.server.gateways.config import OpenpiConfig
from vla_runtime.server.gateways.gateway import SHUTDOWN_S, Gateway, reason
from vla_runtime.server.gateways.mapping import Reading


class OpenpiGateway(Gateway[OpenpiConfig]):
    POLICY_TRAITS = ("openpi_defaults", "masked_cameras")

    @contextlib.asynccontextmanager
    async def _listening(self) -> AsyncIterator[str]:
        address = self.config.address
        try:
            self._server = await serve(
                self._converse,
                address.host,
                address.port,
                process_request=self._screen,
                compression=None,
                max_size=2 * wire.MAX_MESSAGE_BYTES,  # up to here a message gets an error; beyond, the code 1009
                max_queue=1,
                close_timeout=SHUTDOWN_S,
                logger=logging.Logger("openpi", logging.CRITICAL),  # or each stray connection prints a traceback
            )
        except OSError as error:
            raise InputError(f"Cannot listen on {address} ({error.strerror}). Choose another --openpi.") from error
        try:
            yield f"ws://{Address(address.host, next(iter(self._server.sockets)).getsockname()[1])}"
        finally:  # a conversation may be waiting for a chunk that will not come. It is cancelled with the loop
            self._server.close()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._server.wait_closed(), SHUTDOWN_S)

    def _adopt(self, policy: AnyPolicy) -> None:
        self.config = self.config.with_defaults(getattr(policy, "openpi_defaults", {}))
        self._unmentioned_masks: set[str] = set(getattr(policy, "masked_cameras", ()))

    def _screen(self, connection: ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            if (trouble := self._trouble()) is not None:
                return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, f"{trouble}\n")
            return connection.respond(HTTPStatus.OK, "OK\n")
        if "Origin" in request.headers:  # browsers send it, and let any page reach a WebSocket on loopback
            return connection.respond(HTTPStatus.FORBIDDEN, "Web pages may not connect. Send no Origin header.\n")
        scheme, _, key = " ".join(request.headers.get_all("Authorization")).partition(" ")
        if not self._accepts(key.strip() if scheme.lower() == "api-key" else None):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Send the server's key: Authorization: Api-Key KEY.\n")
        if len(self._server.connections) >= MAX_ROBOTS:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, f"There are {MAX_ROBOTS} connections already.\n")
        return None

    async def _converse(self, connection: ServerConnection) -> None:
        await self._opened.wait()
        with contextlib.suppress(ConnectionClosed):
            try:
                await connection.send(
                    msgpack.packb({"policy": self._name} | asdict(self._policy) | self.config.metadata)
                )
                async for message in connection:
                    await connection.send(await self._answer(connection, message))
            except ConnectionClosed:
                raise
            except Exception as error:
                await connection.send(reason(error))
                await connection.close(CloseCode.INTERNAL_ERROR, "The error is in the previous frame.")
            finally:
                self._sessions.end(connection)

    async def _answer(self, connection: ServerConnection, message: str | bytes) -> bytes:
        began = time.monotonic()
        if isinstance(message, str):
            raise wire.WireError("An observation is a binary frame of msgpack, not text.")
        values, _ = read_observation(wire.unpack(message), "/")
        reading = _reading(values, self.config.task_key)
        seen = self._keys.observations(reading)
        self._mention_masks(reading)
        (chunk,) = await self._sessions.chunks(connection, [seen])
        # openpi's ActionChunkBroker takes every array in a reply for a chunk, so the rest are plain numbers.
        reply: dict[str, object] = {
            "actions": to_openpi(chunk.actions[: self.config.reply_steps]),
            "server_timing": {"infer_ms": (time.monotonic() - began) * 1000},
            "policy_timing": {"infer_ms": chunk.engine_ns / 1e6},
            "speculation": {"tokens": chunk.tokens, "passes": chunk.passes},
        }
        if chunk.subtask is not None:
            reply["subtask"] = chunk.subtask
        frame: bytes = msgpack.packb(reply)
        return frame

    def _mention_masks(self, reading: Reading) -> None:
        """openpi's server reads whichever of a robot's cameras come, and here they were settled at load."""
        if sent := self._unmentioned_masks & {key.rpartition("/")[2] for key in reading.images}:
            self._unmentioned_masks -= sent
            logging.getLogger(__name__).warning(
                "A client sends %s, which the policy masks. If it was trained with more cameras, list them all in "
                "--policy-option cameras=NAME,NAME.",
                " and ".join(sorted(sent)),
            )


def _reading(values: Mapping[str, np.ndarray], task_key: str) -> Reading:
    """Keys are free in this protocol, so a value is known by its shape."""
    numbers = {key: value for key, value in values.items() if value.dtype.kind in "biuf"}
    images = {key: value for key, value in numbers.items() if value.ndim == 3}
    planar = {key: value.transpose(1, 2, 0) for key, value in images.items() if len(value) == 3 != value.shape[2]}
    texts = [key for key, value in values.items() if key == task_key or (key not in numbers and value.size == 1)]
    return Reading(
        images={key: value[None] for key, value in (images | planar).items()},
        vectors={key: value.reshape(1, -1) for key, value in numbers.items() if value.ndim <= 1},
        texts={key: text_of(values[key], key) for key in texts},
        others=[key for key in values if key not in texts],
    )
