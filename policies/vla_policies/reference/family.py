"""Recognises and describes the checkpoints that `vla train` writes."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vla_policies.reading import weight_problems
from vla_policies.reference.config import FastConfig, ReferenceConfig
from vla_policies.tensors import check_values
from vla_runtime.common.checkpoints import MANIFEST, Description, read_json
from vla_runtime.contracts import TokenPolicy

SHIPPED_CHECKPOINT = Path(__file__).parent / "checkpoint"


def recognises(folder: Path) -> bool:
    return read_json(folder / MANIFEST).get("family") == "reference"


def describe(folder: Path = SHIPPED_CHECKPOINT) -> Description:
    config = ReferenceConfig.load(folder)
    if isinstance(config, FastConfig):
        codec = f"FAST, with {config.codes} codes"
    else:
        codec = f"{config.bins} bins, a token for each value"
    return Description(
        kind="reference",
        spec=config.spec,
        facts={
            "codec": codec,
            "words": config.vocabulary or "none: it reads no instruction",
        },
        speed=("Speculation, which is on by default: its tokens are drafted, and verified exactly.",),
        problems=weight_problems(folder),
    )


def check_weights(folder: Path) -> None:
    """The network is small, so where the engine is installed it is simply loaded."""
    check_values(folder)
    if find_spec("torch") and find_spec("transformers"):
        load(folder)


def load(folder: Path = SHIPPED_CHECKPOINT, *, device: str = "cpu", dtype: Any = None) -> TokenPolicy:
    import torch

    from vla_policies.reference import policy

    return policy.load(folder, device=device, dtype=dtype or torch.float32)
