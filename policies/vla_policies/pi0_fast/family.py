"""Recognises and describes LeRobot's pi0_fast checkpoints.

Decoding is greedy, so `temperature` and `max_decoding_steps` are not read. In a still scene a chunk with the wrong
number of coefficients may recur, for which there is `relaxed_decoding`. The inputs of LeRobot 0.4 follow its source,
and no chunk of that release was compared.
"""

from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from vla_policies.lerobot import releases
from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.options import Reading
from vla_policies.lerobot.saved import Saved, name_of, read_config
from vla_policies.lerobot.scale import check_pipelines
from vla_policies.reading import reading
from vla_policies.tensors import check_values, inside
from vla_policies.vlm.recipe import SPECULATION
from vla_runtime.common import extras, tables
from vla_runtime.common.checkpoints import Description, MissingWeights
from vla_runtime.contracts import TokenPolicy

CODEC_STEP = "action_tokenizer_processor"  # only training runs it
OWN_STEPS = (
    *("relative_actions_processor", "absolute_actions_processor"),
    *("pi0_fast_prepare_state_tokenizer_processor_step", "tokenizer_processor"),
)


@dataclass(frozen=True, kw_only=True)
class Options(Reading):
    action_tokenizer: str | None = None  # a folder or Hugging Face id, in place of the saved one
    relaxed_decoding: bool = False  # pads or cuts the wrong number of coefficients, as LeRobot does


def recognises(folder: Path) -> bool:
    return read_config(folder).get("type") == "pi0_fast"


def describe(folder: Path, **options: Any) -> Description:
    checkpoint, action_tokenizer = _read(folder, options)
    return Description(
        kind="LeRobot pi0_fast",
        spec=checkpoint.spec,
        facts={
            "codec": f"FAST, from {action_tokenizer}; a chunk arrives whole, and takes no forced prefix",
            "tokenizer": str(checkpoint.saved.config.get("text_tokenizer_name")),
            **releases.facts(checkpoint.saved, checkpoint.as_04),
        },
        speed=(SPECULATION,),
        options=tuple(field.name for field in fields(Options)),
        problems=checkpoint.problems,
    )


def rehearse(folder: Path, **options: Any) -> None:
    """Raises what `load` would raise before it reads the weights' values. They need not be there yet."""
    checkpoint, action_tokenizer = _read(folder, options)
    checkpoint.before_download().check()
    extras.require("engine")

    from vla_policies.pi0_fast.network import check_shapes
    from vla_policies.pi0_fast.policy import Pi0FastText

    with reading(folder), suppress(MissingWeights):
        text = Pi0FastText(checkpoint, action_tokenizer)
        text.check_vocabulary(check_shapes(folder))


def check_weights(folder: Path) -> None:
    check_values(folder)


def load(folder: Path, *, device: str = "cpu", dtype: Any = None, **options: Any) -> TokenPolicy:
    checkpoint, action_tokenizer = _read(folder, options)
    checkpoint.check()
    extras.require("engine")
    import torch

    from vla_policies.pi0_fast.policy import Pi0FastPolicy, Pi0FastText

    with reading(folder):
        text = Pi0FastText(checkpoint, action_tokenizer, tables.build(Options, options).relaxed_decoding)
        return Pi0FastPolicy(checkpoint, text, device, dtype or torch.float32)


def _read(folder: Path, given: dict[str, Any]) -> tuple[Checkpoint, str]:
    """With the FAST tokenizer's folder or id: the user's, the copy in the checkpoint, or the one that it names."""
    options = tables.build(Options, given)
    checkpoint = Checkpoint.read(folder, options, without_steps=(CODEC_STEP,))
    with reading(folder):
        check_pipelines(checkpoint, OWN_STEPS)
    saved = Saved.read(folder)
    copies = [name for step in saved.steps if name_of(step) == CODEC_STEP for name in step["artifacts"].values()]
    named = saved.config.get("action_tokenizer_name", "lerobot/fast-action-tokenizer")
    return checkpoint, options.action_tokenizer or str(inside(folder, copies[0]) if copies else named)
