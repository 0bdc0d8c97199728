"""Trains reference-flow on the conveyor: `python -m vla_policies.reference_flow.train FOLDER`.

As pi0 starts from a trained vision tower, it starts from the reference policy's locator, which stays as it is.
Run again on the same folder, it carries on from its last save.
"""

import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from vla_policies.reference import policy as reference
from vla_policies.reference.examples import FIRST_SEED, SEEDS_PER_TASK, collect
from vla_policies.reference.fitting import Examples, fit, save_tensors
from vla_policies.reference_flow.config import FlowConfig
from vla_policies.reference_flow.network import FlowTransformer
from vla_policies.tensors import WEIGHTS
from vla_runtime.common.progress import OnProgress, progress
from vla_runtime.common.tasks import write_tasks

EPISODES = 3000
STEPS = 8000
SIZES: dict[str, Any] = {"hidden": 96, "heads": 3, "intermediate": 192}
LONGEST_DELAY_TICKS = 12
EARLIEST_TIME = 0.05  # The sampler's last step is at 0.1.


class FlowLoss(nn.Module):
    """The network is given what the arm was sent during a random delay, and must say how the expert would go on."""

    def __init__(self, network: FlowTransformer) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Examples) -> Tensor:
        labels = batch["labels"]
        count, steps, _ = labels.shape
        given = torch.arange(steps) < torch.randint(LONGEST_DELAY_TICKS + 1, (count, 1))
        # Most of the weight goes on much noise, where the observation decides the chunk.
        times = EARLIEST_TIME + (1 - EARLIEST_TIME) * torch.rand(count) ** (2 / 3)
        noise = torch.randn_like(labels)
        points = torch.where(given[..., None], batch["executed"], labels.lerp(noise, times[:, None, None]))
        sensed = self.network.sensing(batch["keypoints"], batch["state"])
        velocity = self.network(sensed, batch["words"], points, times, given)
        # After the arm has slipped, the expert's labels answer a mistake that the network was not shown.
        slips = (batch["slipped"] & ~given).long()
        counted = ~given & (slips.cumsum(dim=1) - slips == 0)
        loss: Tensor = ((velocity - (noise - labels)).square().mean(dim=2) * counted).sum() / counted.sum()
        return loss


def train(out: Path, on_progress: OnProgress, episodes: int = EPISODES, steps: int = STEPS) -> None:
    work = out / "in-progress"
    work.mkdir(parents=True, exist_ok=True)
    shipped = reference.load()
    if not (examples_file := work / "examples.safetensors").exists():
        save_tensors(_demonstrations(shipped, episodes, on_progress), examples_file)
    examples = load_file(examples_file)
    pose = torch.from_numpy(shipped.config.pose(examples["state"].numpy())).float()[:, None]
    scale = (examples["labels"] - pose).square().mean(dim=(0, 1)).sqrt()
    config = FlowConfig(**asdict(shipped.config) | SIZES, action_scale=scale.tolist())
    examples |= {name: (examples[name] - pose) / scale for name in ("labels", "executed")}
    examples["words"] = examples["words"][:, : int((examples["words"] > 0).sum(dim=1).max())]

    torch.manual_seed(0)
    network = FlowTransformer(config)
    network.sensing.locator.load_state_dict(shipped.network.locator.state_dict())
    fit("flow", FlowLoss(network), examples, steps, 2e-3, work / "flow.safetensors", on_progress)
    config.save(out)
    write_tasks(out, shipped.known_tasks)
    save_tensors(network.state_dict(), out / WEIGHTS)
    shutil.rmtree(work)


@torch.no_grad()
def _demonstrations(shipped: reference.ReferencePolicy, episodes: int, on_progress: OnProgress) -> Examples:
    """A row for each frame. Of its image, only what the locator finds is kept."""
    config = shipped.config
    (camera,) = config.cameras
    parts = []
    for done, group in enumerate(collect(range(FIRST_SEED, FIRST_SEED + episodes)), 1):
        for episode in group:
            chunks = np.array(episode.frame_ticks)[:, None] + np.arange(config.chunk_steps)
            words = torch.tensor([config.word_ids(observation.task) for observation in episode.observations])
            images = torch.from_numpy(np.array([observation.images[camera] for observation in episode.observations]))
            parts.append(
                {
                    "words": words,
                    "keypoints": shipped.network.locator([images], words),
                    "state": torch.from_numpy(np.array([own.state for own in episode.observations], np.float32)),
                    "labels": torch.from_numpy(episode.labels[chunks]).float(),
                    "executed": torch.from_numpy(episode.executed[chunks]).float(),
                    "slipped": torch.from_numpy(episode.slipped[chunks]),
                }
            )
        on_progress("demonstrations", min(done * SEEDS_PER_TASK, episodes), episodes)
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    torch.set_float32_matmul_precision("medium")  # Products use bfloat16 on a processor that is fast at it.
    with progress() as report:
        train(Path(sys.argv[1]), report)
