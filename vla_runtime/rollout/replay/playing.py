"""Asks the engine for each episode's chunks, as a robot in stop-and-go would, and keeps those that it would play."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

import numpy as np

from vla_runtime.common.clock import VirtualClock
from vla_runtime.common.progress import OnProgress
from vla_runtime.contracts import ChunkRequest, Floats, Observation, PolicySpec
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.errors import InputError, one_line
from vla_runtime.rollout.replay.adapter import Adapter
from vla_runtime.rollout.replay.dataset import RecordedDataset, RecordedEpisode
from vla_runtime.rollout.virtual_link import VirtualLink


@dataclass(frozen=True, kw_only=True)
class ReplayedEpisode:
    """Each array is [ticks, axes], in the dataset's order and units."""

    index: int
    task: str  # It is the first tick's.
    recorded: Floats
    predicted: Floats  # It is NaN on the ticks of a chunk that faulted.
    baseline: Floats  # It holds the recorded action from before each chunk.
    chunks: int
    faults: list[str]


def played_steps(spec: PolicySpec) -> int:
    return min(spec.replan_steps, spec.chunk_steps)


def replay_episodes(
    runner: PolicyRunner, dataset: RecordedDataset, adapter: Adapter, on_progress: OnProgress | None
) -> list[ReplayedEpisode]:
    _check_tasks(runner, dataset.episodes)
    link = VirtualLink(runner, dataset.episodes[0].tasks[0], VirtualClock(), delay_ns=0, robot=adapter.layout)
    total = sum(math.ceil(len(episode.actions) / played_steps(link.spec)) for episode in dataset.episodes)
    done = count(1)

    def on_chunk() -> None:
        if on_progress is not None:
            on_progress("chunks", next(done), total)

    return [_replay_episode(link, dataset, adapter, episode, on_chunk) for episode in dataset.episodes]


def _check_tasks(runner: PolicyRunner, episodes: list[RecordedEpisode]) -> None:
    """The engine refuses a robot with such a task, so a replay does too, and before any long work."""
    for episode in episodes:
        for task in dict.fromkeys(episode.tasks):
            try:
                runner.policy.check_task(task)
            except Exception as error:  # A policy's own check may raise anything.
                raise InputError(
                    f"The policy refuses the task {one_line(task)!r} of episode {episode.index}: {one_line(error)}. "
                    "Give one that it follows with --task."
                ) from error


def _replay_episode(
    link: VirtualLink,
    dataset: RecordedDataset,
    adapter: Adapter,
    episode: RecordedEpisode,
    on_chunk: Callable[[], None],
) -> ReplayedEpisode:
    """Each tick gets exactly one predicted action. No prefix is forced, since recorded actions are the answer."""
    spec = link.spec
    recorded = episode.actions
    predicted = np.full_like(recorded, np.nan)
    baseline = np.empty_like(recorded)
    faults = []

    # One request's history may overlap the last one's, and decoding a frame is slow.
    @lru_cache(spec.history_ticks + 1)
    def observe(tick: int) -> Observation:
        return adapter(dataset.observe(episode, tick))

    ticks = range(0, len(recorded), played_steps(spec))
    for request_id, tick in enumerate(ticks):
        # As on a robot, the first observation stands for the ticks before the episode began.
        history = tuple(observe(max(earlier, 0)) for earlier in range(tick - spec.history_ticks, tick))
        request = ChunkRequest(
            request_id=request_id,
            episode=episode.index,
            tick=tick,
            observation=observe(tick),
            prefix=np.empty((0, recorded.shape[1])),
            history=history,
        )
        link.submit(request)
        chunk = link.poll()[0].piece
        end = min(tick + ticks.step, len(recorded))
        baseline[tick:end] = recorded[max(tick - 1, 0)]
        if chunk.fault is None:
            predicted[tick:end] = chunk.actions[: end - tick]
        else:
            faults.append(f"episode {episode.index}, frame {tick}: {chunk.fault}")
        on_chunk()
    return ReplayedEpisode(
        index=episode.index,
        task=episode.tasks[0],
        recorded=recorded,
        predicted=predicted,
        baseline=baseline,
        chunks=len(ticks),
        faults=faults,
    )
