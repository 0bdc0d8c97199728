"""Matches a robot's joints with a policy's by name, where they list the same ones in different orders."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from vla_runtime.contracts import ActionChunk, ChunkRequest, Floats, Observation, PolicySpec


@dataclass(frozen=True)
class Reordering:
    # For each of the policy's values, the robot's column.
    actions: list[int]
    state: list[int]

    @classmethod
    def between(cls, policy: PolicySpec, fitted: PolicySpec) -> Self | None:
        """`fitted` is the policy's spec as `check_robot` gave it for this robot. None if the orders agree."""
        actions = _columns(policy.action_names, fitted.action_names)
        state = _columns(policy.state_names, fitted.state_names)
        return None if actions == sorted(actions) and state == sorted(state) else cls(actions, state)

    def for_policy(self, request: ChunkRequest) -> ChunkRequest:
        def reordered(observation: Observation) -> Observation:
            return replace(observation, state=_taken(observation.state, self.state))

        return replace(
            request,
            observation=reordered(request.observation),
            history=tuple(map(reordered, request.history)),
            prefix=_taken(request.prefix, self.actions),
        )

    def for_robot(self, chunk: ActionChunk) -> ActionChunk:
        return replace(chunk, actions=_taken(chunk.actions, np.argsort(self.actions).tolist()))


def _columns(ours: tuple[str, ...], theirs: tuple[str, ...]) -> list[int]:
    if ours != theirs and sorted(ours) == sorted(theirs):
        return [theirs.index(name) for name in ours]
    return list(range(len(theirs)))


def _taken(values: Floats, columns: list[int]) -> Floats:
    """An array of another width is left for the request's check to refuse."""
    return values[..., columns] if values.shape[-1:] == (len(columns),) else values
