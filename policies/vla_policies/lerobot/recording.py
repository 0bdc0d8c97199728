"""Records a call of LeRobot's own modules as graphs, for a few numbers of robots."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vla_policies.lerobot.checkpoint import Checkpoint
from vla_runtime.common.compatibility import blank_observation
from vla_runtime.contracts import ChunkRequest
from vla_runtime.models.graphs import Device, Function, graphed

RECORDED_ROBOTS = (1, 2, 4, 8)  # More robots than these go in several replays.


class RecordedCall:
    """The call takes tensors by name, each with a row for each robot. Frames of an unrecorded size run plainly."""

    def __init__(self, function: Callable[[dict[str, Tensor]], Tensor]) -> None:
        self._function = function
        self._shapes: dict[str, torch.Size] = {}
        self._graphs: dict[int, Function] = {}

    @property
    def is_recorded(self) -> bool:
        return bool(self._graphs)

    @torch.inference_mode()
    def record(self, recorder: Device, example: dict[str, Tensor], name: str) -> None:
        """`example` is for one robot. If any size fails its check, all run plainly."""
        self._shapes = {key: tensor.shape[1:] for key, tensor in example.items()}

        def plain(*tensors: Tensor) -> Tensor:
            return self._function(dict(zip(self._shapes, tensors, strict=True)))

        graphs = {}
        for robots in RECORDED_ROBOTS:
            graphs[robots] = graphed(recorder, plain, tuple(_padded(own, robots) for own in example.values()), name)
            if graphs[robots] is plain:
                return
        self._graphs = graphs

    def __call__(self, tensors: dict[str, Tensor]) -> Tensor:
        if not self._graphs or {key: tensor.shape[1:] for key, tensor in tensors.items()} != self._shapes:
            return self._function(tensors)
        results = []
        for group in zip(*(tensors[key].split(RECORDED_ROBOTS[-1]) for key in self._shapes), strict=True):
            count = len(group[0])
            robots = next(size for size in RECORDED_ROBOTS if size >= count)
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
