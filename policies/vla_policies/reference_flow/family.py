"""Recognises, describes and loads a reference-flow checkpoint."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vla_policies.denoising import SPECULATION_ADVICE, checked_tolerance
from vla_policies.reading import weight_problems
from vla_policies.reference_flow.config import FAMILY, FlowConfig
from vla_policies.tensors import check_values
from vla_runtime.common.checkpoints import MANIFEST, Description, read_json
from vla_runtime.contracts import BatchPolicy

SHIPPED_CHECKPOINT = Path(__file__).parent / "checkpoint"


def recognises(folder: Path) -> bool:
    return read_json(folder / MANIFEST).get("family") == FAMILY


def describe(folder: Path = SHIPPED_CHECKPOINT, *, seed: int = 0, tolerance: float | None = None) -> Description:
    config = FlowConfig.load(folder)
    checked_tolerance(tolerance)
    return Description(
        kind=FAMILY,
        spec=config.spec,
        facts={
            "runs on": "our own transformer",
            "denoising steps": str(config.denoising_steps),
            "real-time chunking": "as trained",
            "words": config.vocabulary,
        },
        speed=(SPECULATION_ADVICE,),
        options=("seed", "tolerance"),
        problems=weight_problems(folder),
    )


def check_weights(folder: Path) -> None:
    """The network is small, so where the engine is installed it is simply loaded."""
    check_values(folder)
    if find_spec("torch") and find_spec("transformers"):
        load(folder)


def load(
    folder: Path = SHIPPED_CHECKPOINT,
    *,
    seed: int = 0,
    tolerance: float | None = None,
    device: str = "cpu",
    dtype: Any = None,
    engine_backend: str = "auto",
) -> BatchPolicy:
    import torch

    from vla_policies.reference_flow import policy

    return policy.load(folder, seed, checked_tolerance(tolerance), device, dtype or torch.float32, engine_backend)
