"""Recognises, describes and loads the folders that openpi's trainers and its converter write."""

from pathlib import Path
from typing import Any

from vla_policies.denoising import SPECULATION_ADVICE
from vla_policies.openpi.checkpoint import MODEL_NAMES, Checkpoint
from vla_policies.openpi.options import Options, options_of
from vla_policies.tensors import check_values
from vla_runtime.common import tables
from vla_runtime.common.checkpoints import MANIFEST, Description, is_openpi_run, read_json
from vla_runtime.contracts import BatchPolicy

# LeRobot's and transformers' configurations have one of these keys, and the converter's has none.
FOREIGN_KEYS = {"type", "output_features", "model_type"}
MAX_BATCH = 64


def recognises(folder: Path) -> bool:
    config = read_json(folder / "config.json")
    if (folder / MANIFEST).exists() or config.keys() & FOREIGN_KEYS:
        return False
    return "paligemma_variant" in config or is_openpi_run(folder)


def describe(folder: Path, **options: Any) -> Description:
    checkpoint = Checkpoint(folder, tables.build(Options, options))
    setup = checkpoint.setup
    facts = {
        "setup": f"{checkpoint.options.setup}, for {setup.platform.name}",
        "runs on": "our own transformer",
        "actions": "relative to the state, and sent as absolute ones" if setup.relative_actions else "",
        "normalisation": "quantiles" if setup.is_pi05 else "mean and standard deviation",
        "statistics": str(checkpoint.statistics.file) if checkpoint.statistics else "",
        "tokenizer": str(checkpoint.prompts.file) if checkpoint.prompts else "",
        "prompt": "the task and the state" if setup.discrete_state_input else "the task",
        "default prompt": setup.default_prompt or "",
        "subtask": str(checkpoint.subtasks or ""),
    }
    return Description(
        kind=f"openpi {MODEL_NAMES[setup.is_pi05]}",
        spec=checkpoint.spec,
        facts={name: text for name, text in facts.items() if text},
        speed=(
            SPECULATION_ADVICE,
            "One `vla serve` for several robots: their chunks are computed in one batch.",
            "A GPU. On a CPU keep --dtype float32, the default there: few have fast bfloat16.",
        ),
        options=options_of(setup),
        problems=tuple(checkpoint.problems),
    )


def check_weights(folder: Path) -> None:
    check_values(folder)


def load(
    folder: Path,
    *,
    device: str = "cpu",
    dtype: Any = None,
    engine_backend: str = "auto",
    engine_max_batch: int = MAX_BATCH,
    **options: Any,
) -> BatchPolicy:
    checkpoint = Checkpoint(folder, tables.build(Options, options))
    if checkpoint.problems:
        raise checkpoint.problems[0]

    import torch

    from vla_policies.openpi.policy import OpenpiPolicy

    return OpenpiPolicy(checkpoint, device, dtype or torch.float32, engine_backend, engine_max_batch)
