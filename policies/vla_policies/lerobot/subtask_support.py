"""Which of LeRobot's checkpoints can write a subtask, as far as their files show. It needs no torch."""

from vla_policies.lerobot import coverage
from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.saved import Saved
from vla_policies.lerobot.types import OWN_TYPES, TEXT_TYPES
from vla_policies.pi.layout import plain_name
from vla_policies.pi.subtask_prompts import check_head
from vla_policies.subtasks import LEAVE_OUT, SUBTASK_OPTIONS, SubtaskOptions
from vla_policies.tensors import tensor_shapes
from vla_runtime.common.checkpoints import MissingWeights
from vla_runtime.errors import InputError

RENDERER = "render_runtime_messages_processor"


def check_can_write(checkpoint: Checkpoint, options: SubtaskOptions) -> None:
    saved = checkpoint.saved
    if saved.type != "pi05":
        if (reason := _lack_of_text(saved)) is not None:
            raise cannot_write(saved, reason)
        if options.subtask_prompt is not None:
            raise InputError(f"subtask_prompt is for pi05. A {saved.type} policy takes its prompt from its own recipe.")
        return
    if (reason := coverage.uncovered(checkpoint)) is not None:
        raise cannot_write(saved, f"LeRobot's network has no way to, and {reason}")
    try:
        shapes = tensor_shapes(saved.folder)
    except MissingWeights:  # This is a problem of its own, or else they are yet to be downloaded.
        return
    check_head({plain_name(name): shape for name, shape in shapes.items()}, saved.folder)


def refused_subtask_options(saved: Saved) -> set[str]:
    """The options that the checkpoint's type and settings rule out."""
    if saved.type == "pi05":
        return set()
    return {"subtask_prompt"} if _lack_of_text(saved) is None else set(SUBTASK_OPTIONS)


def cannot_write(saved: Saved, reason: str) -> InputError:
    return InputError(f"This {saved.type} checkpoint cannot write a subtask: {reason}. {LEAVE_OUT}")


def _lack_of_text(saved: Saved) -> str | None:
    """A plug-in's class is asked when it is imported."""
    config = saved.config
    if saved.type not in OWN_TYPES:
        return None
    if saved.type not in TEXT_TYPES:
        return f"of LeRobot's types, only pi05, {', '.join(TEXT_TYPES)} can"
    if saved.type == "g05" and not config.get("predict_cot"):
        return "it was trained without predict_cot"
    if saved.type == "fineart_vla" and config.get("text_loss_weight") == 0:
        return "it was trained with a text_loss_weight of 0"
    if saved.type == "fineart_vla" and config.get("memory_scratchpad"):
        return "with memory_scratchpad it writes more than a subtask, and LeRobot refuses that too"
    if not saved.settings(RENDERER).get("recipe"):
        return "its preprocessor has no recipe that says how to ask for one"
    return None
