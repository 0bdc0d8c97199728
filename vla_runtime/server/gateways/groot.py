"""Isaac-GR00T's protocol: ZeroMQ requests and replies, each one frame of msgpack that names an endpoint.

It is that of gr00t/policy/server_client.py, from N1.6 on. `get_action` takes `video`, `state` and `language`, nested or
flat, and its time dimension holds the policy's history and the present. Actions are float32 [batch, steps, values].
They come under `action`, or under the state's own keys if the policy's names show which is which. An error is {"error":
text}. The API key is inside the message, so ZeroMQ takes a stranger's message in before it can be refused.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection, Mapping
from typing import Any

import msgpack
import numpy as np
import zmq
import zmq.asyncio

from vla_runtime.errors import EngineError, InputError
from vla_runtime.protocol import wire
from vla_runtime.server.gateways.arrays import read_observation, text_of, to_msgpack_numpy
from vla_runtime.server.gateways.config import GrootConfig
from vla_runtime.server.gateways.gateway import Gateway, reason
from vla_runtime.server.gateways.mapping import WHOLE_STATE, Reading
from vla_runtime.server.zeromq import listen

MAX_BATCH = 64
MAX_ENVELOPE_FRAMES, MAX_ROUTING_ID_BYTES = 8, 255
WHOLE_ACTION, TASK_KEY = "action", "annotation.human.task_description"
DIMENSIONS = {"video": ("batch", "time", "height", "width", "3"), "state": ("batch", "time", "values")}


class GrootGateway(Gateway[GrootConfig]):
    """A ROUTER stands in for GR00T's REP, which would serve one client at a time."""

    @contextlib.asynccontextmanager
    async def _listening(self) -> AsyncIterator[str]:
        with zmq.asyncio.Context() as context, context.socket(zmq.ROUTER) as socket:
            endpoint = listen(socket, self.config.address, "--groot")
            reader = asyncio.create_task(self._read(socket))
            yield endpoint
            reader.cancel()

    async def _read(self, socket: zmq.asyncio.Socket) -> None:
        await self._opened.wait()
        answering: set[asyncio.Task[None]] = set()
        while True:
            frames = await socket.recv_multipart()
            # An empty frame ends the envelope, which is sent back. A REP, too, drops a message that has none.
            body = frames.index(b"") + 1 if b"" in frames else 0
            if 0 < body <= MAX_ENVELOPE_FRAMES and max(map(len, frames[:body])) <= MAX_ROUTING_ID_BYTES:
                answering.add(task := asyncio.create_task(self._reply(socket, frames[:body], frames[body:])))
                task.add_done_callback(answering.discard)
            await asyncio.sleep(0)  # a flood must leave time for the replies

    async def _reply(self, socket: zmq.asyncio.Socket, envelope: list[bytes], body: list[bytes]) -> None:
        try:
            frame = msgpack.packb(await self._answer(envelope[0], body))
        except Exception as error:
            frame = msgpack.packb({"error": reason(error)}, unicode_errors="replace")
        await socket.send_multipart([*envelope, frame])  # a ROUTER never waits: it drops what a client does not read

    async def _answer(self, client: bytes, body: list[bytes]) -> Any:
        if len(body) != 1 or not isinstance(request := wire.unpack(body[0]), dict):
            raise wire.WireError("A request is one frame, with a map of endpoint, data and api_token.")
        if not self._accepts(request.get("api_token")):
            raise InputError("Unauthorized: send the server's key as api_token.")
        match request.get("endpoint", "get_action"):
            case "ping":
                if (trouble := self._trouble()) is not None:
                    raise EngineError(trouble)
                return {"status": "ok", "message": f"Serving {self._name}"}
            case "get_action":
                return [await self._actions(client, request.get("data")), {}]
            case "reset":
                self._sessions.reset(client)
                return {}
            case "get_modality_config":
                return self._modalities()
            case "kill":
                raise InputError("A client may not stop this server: others share it.")
            case _:
                raise InputError("Unknown endpoint. There are ping, get_action, reset and get_modality_config.")

    async def _actions(self, client: bytes, data: Any) -> dict[str, Any]:
        if not isinstance(data, dict) or "observation" not in data:
            raise wire.WireError("get_action's data must hold an observation, as it does since GR00T N1.6.")
        values, write = read_observation(data["observation"], ".")
        readings = _readings(values)
        batch = [self._keys.observations(reading) for reading in readings]
        columns = self._action_columns(readings[0].vectors)
        chunks = await self._sessions.chunks(client, batch)
        with np.errstate(over="ignore"):
            actions = np.array([chunk.actions for chunk in chunks], np.float32)  # [batch, steps, axes]
        if not np.isfinite(actions).all():
            raise InputError("The policy's chunk does not fit in float32.")
        # GR00T's simulators flatten the keys, as in video.front, and read action.arm.
        prefix = "" if data["observation"].keys() & DIMENSIONS.keys() else "action."
        write = write or to_msgpack_numpy
        return {prefix + key: write(np.ascontiguousarray(actions[..., own])) for key, own in columns.items()}

    def _action_columns(self, state_keys: Collection[str]) -> dict[str, list[int]]:
        """As configured; or else split as the state is, where the policy's names for both show how."""
        if self.config.actions:
            return {key: list(range(span.start, span.end)) for key, span in self.config.actions.items()}
        axes, state = self._policy.action_names, self._keys.state_columns(state_keys)
        if set(state or state_keys) <= {WHOLE_STATE}:
            return {WHOLE_ACTION: list(range(len(axes)))}
        named = {key: [self._policy.state_names[column] for column in own] for key, own in state.items()}
        split = {key: list(map(axes.index, own)) for key, own in named.items() if all(own) and set(own) <= set(axes)}
        if sorted(column for own in split.values() for column in own) != list(range(len(axes))):
            raise InputError(
                f"The policy's {len(axes)} actions ({', '.join(axes) if all(axes) else 'unnamed'}) cannot be split "
                'as its state is. Give each key\'s place under [groot.actions], as in "KEY" = { start = 0, end = 7 }.'
            )
        return split

    def _modalities(self) -> dict[str, Any]:
        config, policy = self.config, self._policy
        renamed = {name: key for key, name in config.rename_cameras.items()}
        state = sorted(config.state, key=lambda key: config.state[key].start)
        state = state or [WHOLE_STATE] * bool(policy.state_names)
        actions, past = self._action_columns(state), range(-policy.history_ticks, 1)
        modalities = {
            "video": (past, [renamed.get(name, name) for name in policy.cameras]),
            "state": (past, state),
            "action": (range(policy.chunk_steps), sorted(actions, key=actions.__getitem__)),
            "language": (range(1), [config.task_key or TASK_KEY]),
        }
        marks = {"__ModalityConfig_class__": True, "__ModalityConfig__": True}  # each version looks only for its own
        return {
            name: marks | {"as_json": {"delta_indices": list(times), "modality_keys": keys}}
            for name, (times, keys) in modalities.items()
        }


def _readings(values: Mapping[str, np.ndarray]) -> list[Reading]:
    """One for each row of the batch."""
    arrays: dict[str, dict[str, np.ndarray]] = {modality: {} for modality in DIMENSIONS}
    texts = {}
    for path, value in values.items():
        modality, _, key = path.partition(".")
        if modality in DIMENSIONS:
            if not key or value.ndim != len(DIMENSIONS[modality]) or value.dtype.kind not in "biuf":
                wanted = f"numbers of shape ({', '.join(DIMENSIONS[modality])}) under a key of {modality}"
                raise InputError(f"{path[:100]!r} must be {wanted}, and is {value.dtype} {value.shape}.")
            arrays[modality][key] = value
        elif value.dtype.kind in "SU" or modality in ("language", "annotation"):
            texts[path.removeprefix("language.")] = np.atleast_1d(value)
    sizes = {len(value) for own in (*arrays.values(), texts) for value in own.values()}
    if len(sizes) != 1 or not 1 <= max(sizes) <= MAX_BATCH:
        raise InputError(f"All values must have one batch size, from 1 to {MAX_BATCH}. They have {sorted(sizes)[:9]}.")
    return [
        Reading(
            images={key: value[row] for key, value in arrays["video"].items()},
            vectors={key: value[row] for key, value in arrays["state"].items()},
            texts={key: text_of(np.asarray(value[row]), key) for key, value in texts.items()},
        )
        for row in range(max(sizes))
    ]
