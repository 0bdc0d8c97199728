"""Trains the reference policy on the conveyor: the locator first, then the decoder on what the locator sees."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from vla_policies.reference.config import ReferenceConfig
from vla_policies.reference.examples import FIRST_SEED, SEEDS_PER_TASK, as_arrays, collect, describe
from vla_policies.reference.losses import ChunkLoss, LocatorLoss
from vla_policies.reference.muon import Muon
from vla_policies.reference.network import Locator, ReferenceNetwork
from vla_policies.reference.policy import WEIGHTS_FILE
from vla_runtime.errors import InputError

Report = Callable[[str, int, int], None]  # stage, done, total
Examples = dict[str, Tensor]

BATCH = 64
SAVE_EVERY_STEPS = 250


@dataclass(frozen=True)
class Recipe:
    seed: int = 0
    locator_episodes: int = 1000  # their images are held in memory, 0.75 MB an episode
    more_episodes: int = 2600  # of these, only the locator's keypoints are kept
    locator_steps: int = 1500
    decoder_steps: int = 5000

    def scaled(self, effort: float) -> "Recipe":
        sizes = {name: max(2, round(size * effort)) for name, size in asdict(self).items() if name != "seed"}
        return replace(self, **sizes)


@contextmanager
def _without_denormals() -> Iterator[None]:
    """A sharp softmax makes denormal numbers, which slow a CPU several times over."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@_without_denormals()
def train(out: Path, *, seed: int, effort: float, device: str, report: Report) -> None:
    """Writes a checkpoint to `out`. Run again with the same arguments, it carries on from its last save."""
    recipe = Recipe(seed).scaled(effort)
    work = _work_folder(out, recipe)
    torch.manual_seed(seed)
    if not (work / "examples.safetensors").exists():
        _prepare(recipe, work, device, report)
    config = ReferenceConfig.load(work)
    torch.manual_seed(seed)
    network = ReferenceNetwork(config)
    network.locator.load_state_dict(load_file(work / "locator.safetensors"))
    loss = ChunkLoss(network, config).to(device)
    examples = load_file(work / "examples.safetensors")
    _fit("decoder", loss, examples, recipe.decoder_steps, 3e-3, work / "decoder.safetensors", report)
    loss.write_tables()
    config.save(out)
    _save(network.state_dict(), out / WEIGHTS_FILE)
    shutil.rmtree(work)


def _work_folder(out: Path, recipe: Recipe) -> Path:
    work = out / "in-progress"
    stamp, wanted = work / "recipe.json", json.dumps({"format_version": 1, **asdict(recipe)})
    if stamp.exists() and not (out / WEIGHTS_FILE).exists():
        if stamp.read_text() != wanted:
            raise InputError(
                f"{out} holds an unfinished run with another seed or effort. Repeat those, or change --out."
            )
    elif out.exists() and any(out.iterdir()):
        raise InputError(f"{out} is not empty. Choose another --out.")
    work.mkdir(parents=True, exist_ok=True)
    stamp.write_text(wanted)
    return work


def _prepare(recipe: Recipe, work: Path, device: str, report: Report) -> None:
    total = recipe.locator_episodes + recipe.more_episodes
    seeds = range(FIRST_SEED + recipe.seed * total, FIRST_SEED + (recipe.seed + 1) * total)
    episodes = []
    for done, group in enumerate(collect(seeds[: recipe.locator_episodes]), 1):
        episodes += group
        report("demonstrations", min(done * SEEDS_PER_TASK, recipe.locator_episodes), recipe.locator_episodes)
    config = describe(episodes)
    first = {name: torch.from_numpy(array) for name, array in as_arrays(episodes, config).items()}
    del episodes

    locator = Locator(config).to(device)
    _fit("locator", LocatorLoss(locator), first, recipe.locator_steps, 1e-2, work / "locator-fit.safetensors", report)
    parts = [_located(locator, first)]
    del first
    for done, group in enumerate(collect(seeds[recipe.locator_episodes :]), 1):
        # A very short run may not have met every word yet.
        if group := [episode for episode in group if config.knows(episode.observations[0].task)]:
            parts.append(_located(locator, {name: torch.from_numpy(a) for name, a in as_arrays(group, config).items()}))
        report("more demonstrations", min(done * SEEDS_PER_TASK, recipe.more_episodes), recipe.more_episodes)
    config.save(work)
    _save(locator.state_dict(), work / "locator.safetensors")
    _save({name: torch.cat([part[name] for part in parts]) for name in parts[0]}, work / "examples.safetensors")


@torch.no_grad()
def _located(locator: Locator, examples: Examples) -> Examples:
    """Swaps the images and true keypoints for the locator's own, so that the decoder learns with its errors."""
    device = locator.filter.weight.device
    batches = zip(examples["images"].split(BATCH), examples["words"].split(BATCH), strict=True)
    found = [locator.keypoint(locator.heatmap(images.to(device), words.to(device))) for images, words in batches]
    return {name: rows for name, rows in examples.items() if name != "images"} | {"keypoints": torch.cat(found).cpu()}


def _fit(stage: str, loss: nn.Module, examples: Examples, steps: int, lr: float, save: Path, report: Report) -> None:
    """Muon for the inner matrices, AdamW at `lr` for the rest. A resumed run builds up its momenta anew."""
    named = dict(loss.named_parameters())
    matrices = {name: p for name, p in named.items() if p.ndim == 2 and (".layers." in name or ".fuse." in name)}
    others = [p for name, p in named.items() if name not in matrices]
    optimisers: list[torch.optim.Optimizer] = [torch.optim.AdamW(others, lr, betas=(0.9, 0.98), weight_decay=0)]
    if matrices:
        optimisers.append(Muon(matrices.values(), lr=6e-3))
    first_step = 0
    if save.exists():
        saved = load_file(save)
        first_step = int(saved.pop("step"))
        loss.load_state_dict(saved)

    frames, device = len(examples["words"]), others[0].device
    order = torch.cat([torch.randperm(frames) for _ in range(steps * BATCH // frames + 1)]).split(BATCH)
    for step in range(first_step, steps):
        loss({name: rows[order[step]].to(device) for name, rows in examples.items()}).backward()
        nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
        for optimiser in optimisers:
            warm_up, cool_down = (step - first_step + 1) / 20, (1 - step / steps) / 0.9
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * min(warm_up, 1, cool_down)
            optimiser.step()
            optimiser.zero_grad()
        if (step + 1) % SAVE_EVERY_STEPS == 0 or step + 1 == steps:
            _save({**loss.state_dict(), "step": torch.tensor(step + 1)}, save)
        report(stage, step + 1, steps)


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    """Whole or not at all."""
    partial = path.with_suffix(".partial")
    save_file({name: tensor.contiguous().cpu() for name, tensor in tensors.items()}, partial)
    partial.chmod(0o644)  # safetensors leaves it readable by its owner alone
    partial.replace(path)
