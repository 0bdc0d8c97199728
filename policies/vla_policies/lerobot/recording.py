"""Records a call of LeRobot's own modules as graphs, for a few numbers of robots."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vla_policies.lerobot.checkpoint import Checkpoint
from vla_runtime.common.compatibility import blank_observation
from vla_runtime.contracts import ChunkRequest
from vla_runtime.models.graphs import Device, Function, NoGraph, checked_graph

log = logging.getLogger(__name__)

RECORDED_ROBOTS = (1, 2, 4, 8)  # More robots than these go in several replays.


class RecordedCall:
    """The call takes tensors by name, each with a row for each robot. Frames of an unrecorded size run plainly."""

    def __init__(self, function: Callable[[dict[str, Tensor]], Tensor], name: str) -> None:
        self._function = function
        self._name = name
        self._shapes: dict[str, torch.Size] = {}
        self._graphs: dict[int, Function] = {}
        self._has_met_other_shapes = False

    @property
    def is_recorded(self) -> bool:
        return bool(self._graphs)

    @torch.inference_mode()
    def record(self, recorder: Device, example: dict[str, Tensor], most_robots: int) -> None:
        """`example` is for one robot. If any size fails its check, all run plainly."""
        self._shapes = {key: tensor.shape[1:] for key, tensor in example.items()}

        def plain(*tensors: Tensor) -> Tensor:
            return self._function(dict(zip(self._shapes, tensors, strict=True)))

        for robots in RECORDED_ROBOTS:
            try:
                self._graphs[robots] = checked_graph(
                    recorder, plain, tuple(_padded(t, robots) for t in example.values())
                )
            except NoGraph as problem:
                if self._graphs and isinstance(problem.__cause__, torch.OutOfMemoryError):
                    log.warning("%s takes %d robots at a time, since more do not fit.", self._name, max(self._graphs))
                else:
                    self._graphs = {}
                    log.warning("%s runs without a graph, which is slower: it %s.", self._name, problem)
                return
            if robots >= most_robots:
                return

    def __call__(self, tensors: dict[str, Tensor]) -> Tensor:
        if not self._graphs:
            return self._function(tensors)
        if {key: tensor.shape[1:] for key, tensor in tensors.items()} != self._shapes:
            if not self._has_met_other_shapes:
                log.warning("%s runs without a graph for frames of another size than its config.json's.", self._name)
            self._has_met_other_shapes = True
            return self._function(tensors)
        results = []
        for group in zip(*(tensors[key].split(max(self._graphs)) for key in self._shapes), strict=True):
            count = len(group[0])
            robots = next(size for size in self._graphs if size >= count)
            results.append(self._graphs[robots](*(_padded(tensor, robots) for tensor in group))[:count])
        return torch.cat(results)


def blank_request(checkpoint: Checkpoint) -> ChunkRequest:
    """Its frames have the sizes that the policy was trained on, which are those that robots most likely send."""
    sizes = {name: checkpoint.saved.features[key].shape[1:] for key, name in checkpoint.wiring.cameras.items()}
    spec = replace(checkpoint.spec, cameras={name: (height, width) for name, (height, width) in sizes.items()})
    observation = blank_observation(spec, "pick up the object")
    return ChunkRequest(
        request_id=0,
        episode=0,
        tick=0,
        observation=observation,
        prefix=np.empty((0, len(spec.action_names))),
        history=(observation,) * spec.history_ticks,
    )


def _padded(tensor: Tensor, rows: int) -> Tensor:
    """The last row is repeated."""
    return tensor if len(tensor) == rows else torch.cat([tensor, *[tensor[-1:]] * (rows - len(tensor))])
