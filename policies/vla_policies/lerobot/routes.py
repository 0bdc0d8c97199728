"""The two ways to get a chunk from a LeRobot policy of which we know only the interface."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from vla_policies.lerobot.inputs import Inputs
from vla_policies.lerobot.saved import ACTION
from vla_runtime.contracts import ChunkRequest, Floats, PolicySpec


@dataclass(frozen=True)
class WholeChunks:
    """LeRobot's contract for chunked inference: the present observation goes in, and the processors take a chunk."""

    spec: PolicySpec
    inputs: Inputs

    def __call__(self, request: ChunkRequest, network: Any, pre: Any, post: Any) -> Floats:
        predicted = actions_of(network.predict_action_chunk(pre(self.inputs([request.observation]))))
        chunk: Floats = post(predicted)[0].cpu().double().numpy()
        return chunk


@dataclass(frozen=True)
class StepByStep:
    """Calls `select_action` as LeRobot's loop would, for a policy that keeps its own history."""

    spec: PolicySpec
    inputs: Inputs

    def __call__(self, request: ChunkRequest, network: Any, pre: Any, post: Any) -> Floats:
        steps = self.spec.chunk_steps
        for observation in request.history:
            self._queue_a_blank(network)  # Then it only takes the observation in.
            network.select_action(pre(self.inputs([observation])))
        network.drop_queued_actions()
        batch = pre(self.inputs([request.observation]))
        actions = []
        for step in range(steps):
            if step and not network.count_queued_actions():  # It would plan again, from an observation that is past.
                raise ValueError(f"the policy planned {step} steps, and its config.json says {steps}")
            actions.append(post(actions_of(network.select_action(dict(batch))))[0])
        chunk: Floats = torch.stack(actions).cpu().double().numpy()
        return chunk

    def _queue_a_blank(self, network: Any) -> None:
        for name in network._action_queue_attrs:
            queue = getattr(network, name, None)
            if (queue := queue.get(ACTION) if isinstance(queue, dict) else queue) is not None:
                queue.append(torch.zeros(1, len(self.spec.action_names), device=self.inputs.device))


Route = WholeChunks | StepByStep


def whole_chunks(network: Any, spec: PolicySpec, inputs: Inputs) -> WholeChunks | None:
    """None if the policy says that it does not keep that contract."""
    try:
        declared = network.chunk_inference_spec()
    except ValueError:
        return None
    if not declared.current_observation_only or spec.history_ticks:
        return None
    # Only the network knows these: GR00T takes them from its base model's embodiment.
    spec = replace(spec, chunk_steps=declared.prediction_steps, replan_steps=declared.execution_steps)
    return WholeChunks(spec, inputs)


def actions_of(output: Any) -> Any:
    """A policy may return a prediction beside its actions."""
    return output[ACTION] if isinstance(output, Mapping) else output
