"""A whole run: collect the target's outputs, fit a head, save it, and try it on inputs that it has not seen.

The head is an EAGLE-3 in the format of vllm-project/speculators. It reads the stream after the target's last layer,
which another engine may not offer. Until the end, each token takes 6 bytes of disk for each unit of the target's hidden
size.
"""

import json
import logging
import math
import os
import shutil
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vla_runtime.common import extras, outputs
from vla_runtime.common.checkpoints import read_json
from vla_runtime.common.compatibility import check_task
from vla_runtime.common.progress import OnProgress
from vla_runtime.config import EngineOptions, Placement
from vla_runtime.errors import InputError
from vla_runtime.training.prompts import read_prompts

if TYPE_CHECKING:
    from vla_runtime.speculation.stats import Stats
    from vla_runtime.training.samples import SampleStore
    from vla_runtime.training.source import Source

FORMAT_VERSION = 1
WORK = "unfinished"  # This folder in --out is removed at the end.
TRIED_NODES = 8
MAX_TOKENS = 10**9
MAX_EPOCHS = 100
WORK_BYTES_PER_WEIGHT = 20  # Two saves of the weights and their momentum, and the head itself.


def train_drafter(
    *,
    model: str | None = None,
    policy: str | None = None,
    out: str | Path | None = None,
    prompts: str | Path | None = None,
    dataset: str | Path | None = None,
    env: str | None = None,
    env_options: Mapping[str, Any] | None = None,
    policy_options: Mapping[str, Any] | None = None,
    task: str | None = None,
    tokens: int = 1_000_000,
    epochs: int = 6,
    max_disk_gb: float = 20,
    seed: int = 0,
    device: str = "auto",
    dtype: str = "auto",
    portable: bool = False,
    backend: str = "auto",
    on_progress: OnProgress | None = None,
) -> dict[str, Any]:
    """Trains a head for a text `model` or a token `policy` in `out`, and returns its acceptance on held-out inputs.

    It learns from `tokens` of the target's own output, or from as many as the inputs give and the disk's limit holds.
    Calling it again with the same `out` carries an interrupted run on.
    """
    _check_numbers(tokens, epochs, max_disk_gb, seed)
    for_policy = {
        "dataset": dataset,
        "env": env,
        "env-option": env_options,
        "policy-option": policy_options,
        "task": task,
    }
    _check_choices(model, policy, prompts, for_policy)
    placement = Placement(device=device, dtype=dtype, portable=portable, backend=backend)
    chats = None if prompts is None else read_prompts(prompts)
    if out is None or not Path(os.path.expanduser(out), WORK).is_dir():
        outputs.check_folder(out)
    extras.require("engine", *([] if policy is None else ["sim" if dataset is None else "lerobot datasets"]))
    began = time.monotonic()
    source: Source
    if model is not None:
        from vla_runtime.training.text_source import TextSource

        source = TextSource(model, chats, placement, seed)
    else:
        from vla_runtime.training.policy_source import PolicySource, Recordings, Rollouts

        options = EngineOptions(policy=str(policy), policy_options=dict(policy_options or {}), **vars(placement))
        episodes: Any = partial(Recordings, dataset=str(dataset))
        if dataset is None:
            episodes = partial(Rollouts, env=env or "conveyor", env_options=dict(env_options or {}))
        source = PolicySource(options, partial(episodes, task=task, seed=seed), for_policy)
    folder = outputs.make_folder(out, "drafter")
    try:
        report = _train(source, folder, tokens, epochs, max_disk_gb * 10**9, seed, on_progress or (lambda *_: None))
    except KeyboardInterrupt as error:
        error.add_note(f"To carry on from the last save, run the same command with --out {folder}")
        raise
    return report | {"out": str(folder), "minutes": round((time.monotonic() - began) / 60, 1)}


def _train(
    source: "Source", folder: Path, tokens: int, epochs: int, disk_bytes: float, seed: int, on_progress: OnProgress
) -> dict[str, Any]:
    import torch

    from vla_runtime.models.heads.formats import save_head
    from vla_runtime.training import fitting
    from vla_runtime.training.samples import SampleStore
    from vla_runtime.training.student import Student, taps_for

    work = folder / WORK
    taps = taps_for(source.target.layers)
    sample_bytes = _room_for_samples(source, disk_bytes)
    _claim(work, source.identity | {"format_version": FORMAT_VERSION, "seed": seed, "taps": taps})
    store = SampleStore(work / "samples")
    # Without this mark, one more sample might fit on resuming, and the training would have to start again.
    collected = work / f"collected-{tokens}-{sample_bytes:.0f}"
    if not collected.exists():
        _collect(source, store, taps, tokens, sample_bytes, on_progress)
        collected.touch()
    if not (samples := [sample for sample in store if sample.written > 1]):
        raise InputError(f"{source.target.name} wrote no two tokens in a row, so there is nothing to learn from.")
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        student = Student(source.network, taps, fitting.draft_vocabulary(samples, source.target.vocabulary))
    fitting.fit(
        student.to(source.network.backend.device), samples, epochs, seed, work / "state.safetensors", on_progress
    )
    notes = {"tokens": store.written_tokens, "epochs": epochs, "seed": seed}
    save_head(folder, student.checkpoint(), source.target, notes)
    on_progress("held-out inputs", 0, 2)
    with_head = source.try_out(folder, TRIED_NODES)
    on_progress("held-out inputs", 1, 2)
    without = source.try_out(None, TRIED_NODES)
    on_progress("held-out inputs", 2, 2)
    shutil.rmtree(work)
    drafts = [(accepted, count) for (name, _, accepted), count in with_head.drafts.items() if name == "head"]
    drafted = sum(count for _, count in drafts)
    return notes | {
        "held_out_tokens": with_head.tokens,
        "draft_tokens": TRIED_NODES,
        "tokens_per_pass": _tokens_per_pass(with_head),
        "tokens_per_pass_untrained": _tokens_per_pass(without),
        "acceptance": sum(count for accepted, count in drafts if accepted) / drafted if drafted else None,
    }


def _collect(
    source: "Source",
    store: "SampleStore",
    taps: tuple[int, ...],
    tokens: int,
    most_bytes: float,
    on_progress: OnProgress,
) -> None:
    # Whole percents, since a sample adds many tokens at once.
    percent = 0
    if store.written_tokens >= tokens:
        return
    try:
        for sample, inputs_begun in source.samples(taps, store):
            if store.size_bytes + sample.size_bytes > most_bytes:
                message = "The disk's limit holds only %d of the %d tokens. --max-disk-gb raises it."
                logging.getLogger(__name__).warning(message, store.written_tokens, tokens)
                break
            store.add(sample, inputs_begun)
            while percent < min(int(100 * max(store.written_tokens / tokens, store.size_bytes / most_bytes)), 100):
                percent += 1
                on_progress("collecting", percent, 100)
            if store.written_tokens >= tokens:
                break
    finally:
        store.save()


def _room_for_samples(source: "Source", disk_bytes: float) -> float:
    hidden = source.target.hidden
    weights = 20 * hidden**2  # This is a little over the student's.
    readout_bytes = 2 * hidden * min(source.target.vocabulary, 32_000)
    needed = WORK_BYTES_PER_WEIGHT * weights + readout_bytes
    if disk_bytes < 1.1 * needed:
        raise InputError(f"The head and its saves alone take {needed / 1e9:.2g} GB. Raise --max-disk-gb.")
    return 0.99 * (disk_bytes - needed)  # The rest is for the files' headers.


def _claim(work: Path, identity: dict[str, Any]) -> None:
    """Samples of another target, or of other inputs, must not be mixed in."""
    file = work / "run.json"
    identity = json.loads(json.dumps(identity, default=str))
    if (before := read_json(file)) and before != identity:
        changed = ", ".join(key for key in identity if identity[key] != before.get(key))
        raise InputError(f"{work.parent} holds an unfinished run with another {changed}. Choose another --out.")
    work.mkdir(exist_ok=True)
    if not before:
        file.write_text(json.dumps(identity), encoding="utf-8")


def _tokens_per_pass(stats: "Stats") -> float | None:
    return stats.tokens / stats.drafts.total() if stats.drafts else None


def _check_numbers(tokens: int, epochs: int, max_disk_gb: float, seed: int) -> None:
    for name, value, least, most in (
        ("tokens", tokens, 1, MAX_TOKENS),
        ("epochs", epochs, 1, MAX_EPOCHS),
        ("seed", seed, 0, 2**32 - 1),
    ):
        if type(value) is not int or not least <= value <= most:
            raise InputError(f"{name} must be a whole number from {least} to {most}, not {value}.")
    if not 0 < max_disk_gb < math.inf:
        raise InputError(f"max-disk-gb must be above 0, not {max_disk_gb}.")


def _check_choices(model: str | None, policy: str | None, prompts: object, for_policy: dict[str, Any]) -> None:
    if (model is None) == (policy is None):
        raise InputError("Name the head's target with either --model or --policy.")
    if model is not None and (idle := [name for name, value in for_policy.items() if value]):
        raise InputError(f"--{idle[0]} is for a policy. A text model learns on --prompts.")
    if policy is not None and prompts is not None:
        raise InputError("--prompts is for a text model. A policy learns on --dataset, or on rollouts.")
    if for_policy["dataset"] is not None and (for_policy["env"] or for_policy["env-option"]):
        raise InputError("A policy learns on either --dataset or --env.")
    if for_policy["task"] is not None:
        check_task(for_policy["task"])
