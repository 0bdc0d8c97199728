"""The reference policy as the runtime sees it."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from vla_policies.reference.config import FastConfig, ReferenceConfig
from vla_policies.reference.family import SHIPPED_CHECKPOINT
from vla_policies.reference.network import ReferenceNetwork, shrink
from vla_policies.tensors import check_values, weight_files
from vla_runtime.common import checkpoints, tasks
from vla_runtime.common.compatibility import blank_observation
from vla_runtime.contracts import ActionCodec, Observation
from vla_runtime.errors import InputError, one_line
from vla_runtime.models.graphs import Function, Record

TASKS_REMEMBERED = 256


class ReferencePolicy:
    fingerprint: str | None = None  # Of its checkpoint.
    known_tasks: tuple[str, ...] = ()

    def __init__(self, config: ReferenceConfig, network: ReferenceNetwork, codec: ActionCodec | None = None) -> None:
        """`codec` spells its chunks, if the bins in which it reads the pose do not."""
        self.config, self.network = config, network.eval()
        self.decoder = network.decoder
        self._bins = config.codec()
        self.codec = codec or self._bins
        self.spec = config.spec
        self.example_task = config.words[0] if config.words else "move"
        self._device = self.decoder.device
        self._views = {name: config.view_shape(name) for name in config.cameras}
        self._check_task = lru_cache(TASKS_REMEMBERED)(config.check_task)
        self._read_task = lru_cache(TASKS_REMEMBERED)(self._read_new_task)
        self._encode: Function = self._encode_plainly

    def convert_vision(self, convert: Callable[[nn.Module], None]) -> None:
        convert(self.network.locator)
        convert(self.network.prompter)

    def record_vision(self, record: Record) -> None:
        with torch.inference_mode():
            self._encode = record(self._encode_plainly, *self._inputs(blank_observation(self.spec, self.example_task)))

    def check_task(self, task: str) -> None:
        self._check_task(task)

    @torch.inference_mode()
    def prompt(self, observation: Observation) -> Tensor:
        return self._encode(*self._inputs(observation))

    def _inputs(self, observation: Observation) -> list[Tensor]:
        """The arguments of `_encode_plainly`, each for a batch of one."""
        # A policy that reads no state is sent the robot's all the same.
        state = np.array([observation.state[: len(self.config.state_names)]], np.float32)
        pose = np.array([self._bins.encode(self.config.pose(observation.state))])
        inputs = [torch.from_numpy(state), torch.from_numpy(pose)]
        for name, view in self._views.items():
            inputs.append(shrink(torch.from_numpy(np.array(observation.images[name])), view).unsqueeze(0))
        return [*self._read_task(observation.task), *(tensor.to(self._device) for tensor in inputs)]

    def _read_new_task(self, task: str) -> tuple[Tensor, Tensor]:
        words = torch.tensor([self.config.word_ids(task)], device=self._device)
        return self.network.locator.filters(words), self.network.prompter.instruction(words)

    def _encode_plainly(
        self, filters: Tensor, instruction: Tensor, state: Tensor, pose: Tensor, *images: Tensor
    ) -> Tensor:
        keypoints = self.network.locator.locate(images, filters)
        return self.network.prompter.combine(keypoints, instruction, state, self.decoder.model.embed_tokens(pose))[0]


def load(
    folder: Path = SHIPPED_CHECKPOINT, *, device: str = "cpu", dtype: torch.dtype = torch.float32
) -> ReferencePolicy:
    config = ReferenceConfig.load(folder)
    codec = config.fast_codec(folder) if isinstance(config, FastConfig) else None
    network = ReferenceNetwork(config)
    try:
        files = weight_files(folder)
        network.load_state_dict({name: tensor for file in files for name, tensor in load_file(file).items()})
    except (InputError, OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"Cannot load the weights in {folder}: {one_line(error)}.") from error
    check_values(folder)
    # Only the decoder's weights take the dtype: in 16 bits the keypoint and the rotary frequencies are too coarse.
    for parameter in network.decoder.parameters():
        parameter.data = parameter.data.to(dtype)
    policy = ReferencePolicy(config, network.to(device), codec)
    policy.fingerprint = checkpoints.digest(folder)
    policy.known_tasks = tasks.of_checkpoint(folder)
    return policy
