"""Trains the reference architecture: the locator first, then the decoder on what the locator sees.

On the conveyor the expert is disturbed as it works, and each tick is labelled with what it would do from there, so the
policy learns to correct a bad prefix. Another processor or number of threads gives an equivalent policy, not the same
bits.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file

from vla_policies.reference import dataset as datasets
from vla_policies.reference.config import FastConfig, ReferenceConfig
from vla_policies.reference.family import SHIPPED_CHECKPOINT
from vla_policies.reference.fast_loss import FastLoss, fit_tokenizer, spell
from vla_policies.reference.fitting import BATCH, Examples, fit, save_tensors
from vla_policies.reference.losses import (
    LEAST_KEYPOINT_STD,
    ChunkLoss,
    DisturbedChunkLoss,
    ForesightLoss,
    LocatorLoss,
    camera_images,
)
from vla_policies.reference.network import Locator, ReferenceNetwork
from vla_policies.reference.policy import load
from vla_policies.tensors import WEIGHTS
from vla_runtime.common.checkpoints import TASKS
from vla_runtime.common.progress import OnProgress
from vla_runtime.common.tasks import write_tasks
from vla_runtime.errors import InputError

# In the work folder.
FRAMES_FILE, LOCATOR_FILE, EXAMPLES_FILE = "frames.safetensors", "locator.safetensors", "examples.safetensors"
FAST_SIZES: dict[str, Any] = {"hidden": 256, "layers": 4, "heads": 4, "intermediate": 512}


@dataclass(frozen=True)
class Recipe:
    seed: int = 0
    locator_steps: int = 1500
    decoder_steps: int = 5000

    def scaled(self, effort: float) -> Self:
        sizes = {name: max(2, round(size * effort)) for name, size in asdict(self).items() if name != "seed"}
        return replace(self, **sizes)


@dataclass(frozen=True)
class ConveyorRecipe(Recipe):
    locator_episodes: int = 1000  # their images are held in memory, 0.75 MB an episode
    more_episodes: int = 2600  # of these, only the locator's keypoints are kept


@dataclass(frozen=True)
class DatasetRecipe(Recipe):
    locator_steps: int = 4000
    frames: int = 100_000  # at most


@dataclass(frozen=True)
class FastRecipe(Recipe):
    locator_steps: int = 0  # It takes the shipped policy's locator.
    decoder_steps: int = 1000
    episodes: int = 1000


def train(out: Path, *, seed: int, effort: float, device: str, on_progress: OnProgress, codec: str = "bins") -> None:
    """Writes a checkpoint to `out`. Run again with the same arguments, it carries on from its last save."""
    if codec == "fast":
        _train_fast(out, FastRecipe(seed).scaled(effort), device, on_progress)
        return
    if codec != "bins":
        raise InputError(f"codec must be bins or fast, not {codec!r}.")
    recipe = ConveyorRecipe(seed).scaled(effort)
    work = _work_folder(out, asdict(recipe))
    shutil.copyfile(SHIPPED_CHECKPOINT / TASKS, work / TASKS)
    _train(
        out, work, recipe, lambda: _prepare_conveyor(recipe, work, device, on_progress), ChunkLoss, device, on_progress
    )


def train_on_dataset(
    out: Path, dataset: str, *, seed: int, effort: float, device: str, on_progress: OnProgress
) -> None:
    """As `train`, on a LeRobotDataset: its folder, or its Hugging Face id."""
    recipe, source = DatasetRecipe(seed).scaled(effort), datasets.locate(dataset)
    work = _work_folder(out, {"dataset": str(source), **asdict(recipe)})

    def prepare() -> None:
        write_tasks(work, datasets.tasks_of(source))
        _prepare_dataset(source, recipe, work, device, on_progress)

    _train(out, work, recipe, prepare, DisturbedChunkLoss, device, on_progress)


@contextmanager
def _without_denormals() -> Iterator[None]:
    """A sharp softmax makes denormal numbers, which slow a CPU several times over."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@_without_denormals()
def _train(
    out: Path,
    work: Path,
    recipe: Recipe,
    prepare: Callable[[], None],
    loss_type: type[ChunkLoss],
    device: str,
    on_progress: OnProgress,
) -> None:
    torch.manual_seed(recipe.seed)
    if not (work / EXAMPLES_FILE).exists():
        prepare()
    config = ReferenceConfig.load(work)
    torch.manual_seed(recipe.seed)
    network = ReferenceNetwork(config)
    network.locator.load_state_dict(load_file(work / LOCATOR_FILE))
    loss = loss_type(network, config).to(device)
    examples = load_file(work / EXAMPLES_FILE)
    fit("decoder", loss, examples, recipe.decoder_steps, 3e-3, work / "decoder.safetensors", on_progress)
    loss.write_tables()
    config.save(out)
    if (work / TASKS).exists():
        shutil.copyfile(work / TASKS, out / TASKS)
    save_tensors(network.state_dict(), out / WEIGHTS)
    shutil.rmtree(work)


@_without_denormals()
def _train_fast(out: Path, recipe: FastRecipe, device: str, on_progress: OnProgress) -> None:
    work = _work_folder(out, {"codec": "fast", **asdict(recipe)})
    if not (work / EXAMPLES_FILE).exists():
        _prepare_fast(recipe, work, on_progress)
    config = ReferenceConfig.load(work)
    assert isinstance(config, FastConfig)
    tokenizer = config.fast_codec(work).tokenizer
    torch.manual_seed(recipe.seed)
    network = ReferenceNetwork(config)
    network.locator.load_state_dict(load_file(work / LOCATOR_FILE))
    # The shipped prompter already fuses the senses. Only its last layer depends on the decoder's width.
    shipped = load(SHIPPED_CHECKPOINT).network.prompter
    network.prompter.words = shipped.words
    network.prompter.fuse = shipped.fuse[:-1].append(network.prompter.fuse[-1])
    loss = FastLoss(network, config, tokenizer).to(device)
    examples = load_file(work / EXAMPLES_FILE)
    save = work / "decoder.safetensors"
    fit("decoder", loss, examples, recipe.decoder_steps, 3e-3, save, on_progress, mixed_precision=True)
    loss.write_tables()
    config.save(out)
    tokenizer.save(out)
    shutil.copyfile(SHIPPED_CHECKPOINT / TASKS, out / TASKS)
    save_tensors(network.state_dict(), out / WEIGHTS)
    shutil.rmtree(work)


def _work_folder(out: Path, settings: dict[str, Any]) -> Path:
    work = out / "in-progress"
    stamp, wanted = work / "recipe.json", json.dumps({"format_version": 2, **settings})
    if stamp.exists() and not (out / WEIGHTS).exists():
        # A run that saved nothing, as with a dataset that could not be read, binds nobody.
        if stamp.read_text() != wanted and any(work.glob("*.safetensors")):
            raise InputError(
                f"{out} holds an unfinished run with another seed, effort or dataset, or another codec. "
                "Repeat those, or change --out."
            )
    elif out.exists() and any(out.iterdir()):
        raise InputError(f"{out} is not empty. Choose another --out.")
    work.mkdir(parents=True, exist_ok=True)
    stamp.write_text(wanted)
    return work


def _prepare_conveyor(recipe: ConveyorRecipe, work: Path, device: str, on_progress: OnProgress) -> None:
    # Imported here, since training on a dataset needs no simulator.
    from vla_policies.reference.examples import FIRST_SEED, SEEDS_PER_TASK, as_arrays, collect, describe

    total = recipe.locator_episodes + recipe.more_episodes
    seeds = range(FIRST_SEED + recipe.seed * total, FIRST_SEED + (recipe.seed + 1) * total)
    episodes = []
    for done, group in enumerate(collect(seeds[: recipe.locator_episodes]), 1):
        episodes += group
        on_progress("demonstrations", min(done * SEEDS_PER_TASK, recipe.locator_episodes), recipe.locator_episodes)
    config = describe(episodes)
    first = {name: torch.from_numpy(array) for name, array in as_arrays(episodes, config).items()}
    del episodes

    locator = Locator(config).to(device)
    fit(
        "locator",
        LocatorLoss(locator),
        first,
        recipe.locator_steps,
        1e-2,
        work / "locator-fit.safetensors",
        on_progress,
    )
    parts = [_located(locator, first)]
    del first
    for done, group in enumerate(collect(seeds[recipe.locator_episodes :]), 1):
        # A very short run may not have met every word yet.
        if group := [episode for episode in group if config.knows(episode.observations[0].task)]:
            parts.append(_located(locator, {name: torch.from_numpy(a) for name, a in as_arrays(group, config).items()}))
        on_progress("more demonstrations", min(done * SEEDS_PER_TASK, recipe.more_episodes), recipe.more_episodes)
    _save_prepared(work, config, locator, {name: torch.cat([part[name] for part in parts]) for name in parts[0]})


def _prepare_fast(recipe: FastRecipe, work: Path, on_progress: OnProgress) -> None:
    """The words, the statistics and the locator are the shipped policy's."""
    from vla_policies.reference.examples import FIRST_SEED, SEEDS_PER_TASK, collect_unrendered

    shipped = load(SHIPPED_CHECKPOINT)
    first_seed = FIRST_SEED + recipe.seed * recipe.episodes
    parts = []
    for part in collect_unrendered(range(first_seed, first_seed + recipe.episodes), shipped.config):
        parts.append({name: torch.from_numpy(rows) for name, rows in part.items()})
        on_progress("demonstrations", min(len(parts) * SEEDS_PER_TASK, recipe.episodes), recipe.episodes)
    examples = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    tokenizer = fit_tokenizer(examples["labels"], shipped.config)
    tokenizer.save(work)
    config = FastConfig(**(asdict(shipped.config) | FAST_SIZES), codes=tokenizer.bpe.get_vocab_size())
    _save_prepared(work, config, shipped.network.locator, spell(examples, config, config.fast_codec(work)))


def _prepare_dataset(
    source: Path | str, recipe: DatasetRecipe, work: Path, device: str, on_progress: OnProgress
) -> None:
    if (work / FRAMES_FILE).exists():
        config, frames = ReferenceConfig.load(work), load_file(work / FRAMES_FILE)
    else:
        config, frames = datasets.read(source, recipe.frames, on_progress)
        config.save(work)
        save_tensors(frames, work / FRAMES_FILE)
    torch.manual_seed(recipe.seed)
    locator = Locator(config).to(device)
    if config.cameras:
        loss = ForesightLoss(locator, config).to(device)
        fit("locator", loss, frames, recipe.locator_steps, 3e-3, work / "locator-fit.safetensors", on_progress)
    examples = _located(locator, frames)
    examples |= {name: examples[name][:, : config.chunk_steps] for name in ("labels", "counted")}
    if config.cameras:
        std, mean = torch.std_mean(examples["keypoints"], dim=0)
        # Doubled, so that most keypoints come out between -1 and 1.
        config = replace(config, keypoint_mean=mean.tolist(), keypoint_std=(2 * std.clamp(LEAST_KEYPOINT_STD)).tolist())
    _save_prepared(work, config, locator, examples)


@torch.no_grad()
def _located(locator: Locator, examples: Examples) -> Examples:
    """Swaps the images, and any true keypoints, for the locator's own, so that the decoder learns with its errors."""
    device, cameras = locator.filter.weight.device, camera_images(examples)
    batches = zip(*(rows.split(BATCH) for rows in (examples["words"], *cameras)), strict=True)
    found = [locator([own.to(device) for own in images], words.to(device)) for words, *images in batches]
    kept = {name: rows for name, rows in examples.items() if not name.startswith("images.")}
    return kept | {"keypoints": torch.cat(found).cpu()}


def _save_prepared(work: Path, config: ReferenceConfig, locator: Locator, examples: Examples) -> None:
    config.save(work)
    save_tensors(locator.state_dict(), work / LOCATOR_FILE)
    save_tensors(examples, work / EXAMPLES_FILE)  # last: it marks the rest as done
