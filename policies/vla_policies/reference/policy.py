"""The reference policy as the runtime sees it."""

from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from vla_policies.reference.config import ReferenceConfig
from vla_policies.reference.family import SHIPPED_CHECKPOINT
from vla_policies.reference.network import ReferenceNetwork, shrink
from vla_policies.tensors import WEIGHTS
from vla_runtime.contracts import Observation
from vla_runtime.errors import InputError, one_line


class ReferencePolicy:
    def __init__(self, config: ReferenceConfig, network: ReferenceNetwork) -> None:
        self.config, self.network = config, network.eval()
        self.decoder = network.decoder
        self.codec = config.codec()
        self.spec = config.spec
        self.example_task = config.words[0] if config.words else "move"

    def check_task(self, task: str) -> None:
        self.config.check_task(task)

    @torch.inference_mode()
    def prompt(self, observation: Observation) -> torch.Tensor:
        device, config = self.decoder.device, self.config
        words = torch.tensor([config.word_ids(observation.task)], device=device)
        images = [
            shrink(torch.tensor(np.ascontiguousarray(observation.images[name])), config.view_shape(name))[None].to(
                device
            )
            for name in config.cameras
        ]
        # A policy that reads no state is sent the robot's all the same.
        state = torch.tensor(observation.state[: len(config.state_names)], dtype=torch.float32, device=device)
        pose = torch.tensor([self.codec.encode(config.pose(observation.state))], device=device)
        prompt: torch.Tensor = self.network.prompter(
            self.network.locator(images, words), words, state[None], self.decoder.model.embed_tokens(pose)
        )
        return prompt[0]


def load(
    folder: Path = SHIPPED_CHECKPOINT, *, device: str = "cpu", dtype: torch.dtype = torch.float32
) -> ReferencePolicy:
    config = ReferenceConfig.load(folder)
    network = ReferenceNetwork(config)
    try:
        network.load_state_dict(load_file(folder / WEIGHTS))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"Cannot load the weights in {folder / WEIGHTS}: {one_line(error)}.") from error
    # Only the decoder's weights take the dtype: in 16 bits the keypoint and the rotary frequencies are too coarse.
    for parameter in network.decoder.parameters():
        parameter.data = parameter.data.to(dtype)
    return ReferencePolicy(config, network.to(device))
