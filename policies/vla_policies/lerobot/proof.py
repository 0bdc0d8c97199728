"""Compares a route with LeRobot's own loop, on made-up observations, before a robot can connect.

The tests compare groot, flux3, nat_vla, xvla, evo1 and lingbot_vla_v2 in the same way. The other types of
`PROVED_TYPES` were compared once, on tiny random networks.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lerobot.processor.relative_action_processor import bind_relative_anchor

from vla_policies.lerobot.routes import Route, WholeChunks, actions_of
from vla_runtime.common.exclusive import engine_held
from vla_runtime.contracts import ChunkRequest, Floats, Observation
from vla_runtime.errors import named

Parts = tuple[Any, ...]  # The network, the preprocessor and the postprocessor.
TOLERANCE = 0.01  # Of each axis's spread. A GPU may round two equal calls differently.


def flaw(route: Route, new_parts: Callable[[], Parts], blank: ChunkRequest) -> str | None:
    """Why the route does not give LeRobot's actions, if it does not. The scene changes on every tick."""
    played = route.spec.replan_steps
    # A robot asks again before its chunk has ended, so a policy that keeps state must bear that.
    second = played if isinstance(route, WholeChunks) else max(played // 2, 1)
    seen = [random_observation(blank.observation, tick) for tick in range(second + played)]
    try:
        with torch.no_grad(), _own_randomness():
            ours = _by_chunks(route, new_parts(), blank, seen, second)
            if isinstance(route, WholeChunks) and _counts_on_its_last_chunk(route, new_parts, blank, seen):
                return "each chunk builds on the last, as if all of that had been played, and a robot asks sooner"
            try:
                theirs = _by_ticks(route, new_parts(), seen, second)
            except NotImplementedError:
                if isinstance(route, WholeChunks):  # LeRobot has no other way either, as for GR00T's relative actions.
                    return None
                raise
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A network of an unknown type may raise anything.
        return f"it fails on a made-up observation ({named(error)})"
    differs = _differs(ours, theirs)
    if not differs.any():
        return None
    tick, axis = np.argwhere(differs)[0]
    return f"at tick {tick} its chunks give {ours[tick, axis]:.4g}, where LeRobot's loop gives {theirs[tick, axis]:.4g}"


def own_failure(route: Route, new_parts: Callable[[], Parts], blank: ChunkRequest) -> str | None:
    """How LeRobot's own loop fails on its first tick, if it does."""
    network, pre, post = new_parts()
    try:
        with torch.no_grad(), _own_randomness():
            bind_relative_anchor(network, pre)
            post(actions_of(network.select_action(pre(route.inputs([random_observation(blank.observation, 0)])))))
    except NotImplementedError:  # It has no such loop.
        return None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A network of an unknown type may raise anything.
        return named(error)
    return None


def random_observation(blank: Observation, seed: int) -> Observation:
    generator = np.random.default_rng(seed)
    images = {name: generator.integers(0, 256, frame.shape, np.uint8) for name, frame in blank.images.items()}
    return replace(blank, images=images, state=generator.standard_normal(len(blank.state)))


def _counts_on_its_last_chunk(
    route: Route, new_parts: Callable[[], Parts], blank: ChunkRequest, seen: list[Observation]
) -> bool:
    """Whether the processors carry something over, as one that adds up deltas does. The network may keep a memory."""
    network, *used = new_parts()
    route(replace(blank, observation=seen[0]), network, *used)
    chunks = []
    for processors in (used, new_parts()[1:]):
        _seed(0)
        chunks.append(route(replace(blank, observation=seen[1]), new_parts()[0], *processors))
    return bool(_differs(*chunks).any())


def _differs(ours: Floats, theirs: Floats) -> np.ndarray:
    allowed = TOLERANCE * np.ptp(theirs, axis=0) + 1e-5 * (1 + np.abs(theirs))
    differs: np.ndarray = ~(np.abs(ours - theirs) <= allowed)
    return differs


def _by_chunks(route: Route, parts: Parts, blank: ChunkRequest, seen: list[Observation], second: int) -> Floats:
    spec = route.spec
    played = []
    for tick, steps in ((0, second), (second, spec.replan_steps)):
        history = tuple(seen[max(past, 0)] for past in range(tick - spec.history_ticks, tick))
        _seed(tick)
        chunk = route(replace(blank, tick=tick, observation=seen[tick], history=history), *parts)
        if chunk.shape != (shape := (spec.chunk_steps, len(spec.action_names))):
            raise ValueError(f"its chunk has shape {chunk.shape}, not {shape}")
        played.append(chunk[:steps])
    return np.concatenate(played)


def _by_ticks(route: Route, parts: Parts, seen: list[Observation], second: int) -> Floats:
    network, pre, post = parts
    bind_relative_anchor(network, pre)
    actions = []
    for tick, observation in enumerate(seen):
        if tick in (0, second):
            network.drop_queued_actions()
            _seed(tick)
        actions.append(post(actions_of(network.select_action(pre(route.inputs([observation])))))[0])
    played: Floats = torch.stack(actions).cpu().double().numpy()
    return played.reshape(len(seen), len(route.spec.action_names))


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def _own_randomness() -> Iterator[None]:
    """The generators are the whole process's, so an engine that serves another policy must not step meanwhile."""
    of_python = random.getstate()
    of_numpy = np.random.get_state()
    try:
        with engine_held(), torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
