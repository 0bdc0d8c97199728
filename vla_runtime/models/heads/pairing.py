"""Decides whether a head was made for the model that it is asked to draft for.

Sizes settle it when they differ. Names seldom do, since a head also suits a copy or a fine-tune of its target, and
those may be called anything. A wrong head costs only speed, so only the name of a plainly different model refuses it.
"""

import logging
import re

from vla_runtime.errors import DecodeError
from vla_runtime.models.heads.config import Target
from vla_runtime.models.heads.layouts import IntendedTarget

FAMILY = re.compile(r"llama|mistral|qwen|gemma|smollm|(?<![a-z])phi(?![a-z])")
PARAMETERS = re.compile(r"(?<![a-z\d.])(\d+(?:\.\d+)?)([bm])(?![a-z\d])")  # This finds "8b" and "360m".
CONTEXT_MILLIONS = 20  # A smaller count of millions is a context's length, as in Qwen2.5-7B-Instruct-1M.
SAME_SIZE_RATIO = 1.35  # One model's size is rounded in several ways: gemma-2b has 2.5 billion parameters.
HUB_SNAPSHOT = re.compile(r"models--[^/]*--([^/]+)/snapshots/")
REMEDY = "Choose a head that was made for this model, or train one with `vla train drafter`."


def check_target(ref: str, intended: IntendedTarget, target: Target) -> None:
    made_for = intended.name or "a model"
    sizes = (
        ("a hidden size of {}", intended.hidden, target.hidden),
        ("a vocabulary of {} tokens", intended.vocabulary, target.vocabulary),
        ("{} layers", intended.layers, target.layers),
    )
    for phrase, wanted, found in sizes:
        if wanted is not None and wanted != found:
            raise DecodeError(
                f"The head {ref} was made for {made_for} with {phrase.format(wanted)}, "
                f"but {target.name} has {phrase.format(found)}. {REMEDY}"
            )
    if intended.name is not None and _are_other_models(intended.name, target.name):
        raise DecodeError(f"The head {ref} was made for {intended.name}, and {target.name} is another model. {REMEDY}")


def check_taps(ref: str, intended: IntendedTarget, taps: tuple[int, ...], target: Target) -> None:
    if min(taps) < 0 or max(taps) > target.layers:
        raise DecodeError(
            f"The head {ref} was made for {intended.name or 'a deeper model'}: it reads what enters layers "
            f"{list(taps)}, but {target.name} has {target.layers} layers. {REMEDY}"
        )


def warn_if_in_doubt(ref: str, intended: IntendedTarget, target: Target) -> None:
    logger = logging.getLogger(__name__)
    if intended.name is None:
        if _are_other_models(ref, target.name):
            message = "By its name, the head %s was made for another model than %s. If so, few drafts will pass."
            logger.warning(message, ref, target.name)
    elif _model_name(intended.name) != _model_name(target.name):
        message = "The head %s was made for %s. Unless %s is a copy or a fine-tune of that, few drafts will pass."
        logger.warning(message, ref, intended.name, target.name)


def _model_name(ref: str) -> str:
    """A folder's or an id's last part, without a revision."""
    if snapshot := HUB_SNAPSHOT.search(ref):
        return snapshot[1].lower()
    return ref.partition("@")[0].rstrip("/").rpartition("/")[2].lower()


def _are_other_models(first_ref: str, second_ref: str) -> bool:
    """True if both names state a family, and they differ in it or in the number of parameters."""
    names = (_model_name(first_ref), _model_name(second_ref))
    first, second = (set(FAMILY.findall(name)) for name in names)
    if not first or not second:
        return False
    if first.isdisjoint(second):
        return True
    ratios = [a / b for a in _millions(names[0]) for b in _millions(names[1])]
    return bool(ratios) and not any(1 / SAME_SIZE_RATIO < ratio < SAME_SIZE_RATIO for ratio in ratios)


def _millions(name: str) -> list[float]:
    counts = [float(number) * (1000 if unit == "b" else 1) for number, unit in PARAMETERS.findall(name)]
    return [count for count in counts if count >= CONTEXT_MILLIONS]
