"""How a vision-language model is asked for actions, as data. Needs no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vla_policies.codecs.grid import Grid
from vla_policies.codecs.integers import IntegerCodec
from vla_runtime.common.compatibility import MAX_CAMERA_SIDE
from vla_runtime.contracts import ActionCodec, Floats, PolicySpec
from vla_runtime.errors import InputError

# In the others, images reach the language model by more than its input rows, or have an attention pattern of their own.
MODEL_TYPES = ("idefics3", "llava", "paligemma", "qwen2_5_vl", "qwen2_vl", "smolvlm")
SPECULATION = "Speculation, which is on by default: its tokens are drafted from the last chunk, and verified exactly."


@dataclass(frozen=True, kw_only=True)
class Wording:
    text: str = "{task}"  # it may hold {task} and {state}
    system: str = ""
    chat: bool = True  # the images, then the text, are a user's turn. If not, the text is the whole prompt
    number_images: bool = False  # Qwen's "Picture 1: "
    lower_case: bool = False  # this and the next apply to the task
    underscores_as_spaces: bool = False

    def filled(self, task: str, state_levels: list[int]) -> str:
        task = task.strip().lower() if self.lower_case else task
        task = task.replace("_", " ") if self.underscores_as_spaces else task
        return self.text.replace("{state}", " ".join(map(str, state_levels))).replace("{task}", task)


@dataclass(frozen=True, kw_only=True)
class Framing:
    """What is done to the frames before the model's own processor gets them, in this order."""

    crop: float = 1.0  # the share of each side that is kept, about the centre
    crop_pixels: Any = None  # or [height, width]
    resize: int | None = None  # to a square of this side, bilinear
    side_by_side: bool = False

    def __post_init__(self) -> None:
        if not 0.1 <= self.crop <= 1:
            raise ValueError(f"crop must be from 0.1 to 1, not {self.crop}")
        if self.crop_pixels is not None:
            check_sides("the crop in pixels", self.crop_pixels)
        if self.resize is not None:
            check_sides("resize", [self.resize] * 2)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    kind: str
    spec: PolicySpec
    folder: Path  # of the weights
    weights_prefix: str = ""
    backbone: str  # the folder or Hugging Face id of the configuration and the processor
    wording: Wording
    framing: Framing
    processor_options: Mapping[str, Any] = field(default_factory=dict)  # without do_rescale, it gets floats from 0 to 1
    shifted_patches: bool = False  # it learnt SmolVLM's patch positions as transformers 4.55 to 4.57 gave them
    state_levels: Callable[[Floats], list[int]] | None = None
    origin: Callable[[Floats], Floats] | None = None  # the state -> what relative actions are measured from
    codec: Callable[[Any], ActionCodec]  # from the model's tokenizer
    codec_summary: str
    options: Any = None  # the dataclass of what a user may say
    problems: tuple[InputError, ...] = ()


def check_sides(what: str, sides: Any) -> None:
    if not (
        isinstance(sides, list) and len(sides) == 2 and all(type(s) is int and 0 < s <= MAX_CAMERA_SIDE for s in sides)
    ):
        raise ValueError(f"{what} must be a height and a width of 1 to {MAX_CAMERA_SIDE} pixels, not {sides!r}")


def check_model_type(model_type: Any, folder: Path | str) -> None:
    if model_type not in MODEL_TYPES:
        raise InputError(f"{folder} holds a {model_type} model. These can write actions: {', '.join(MODEL_TYPES)}.")


def single_token(tokenizer: Any, text: str | None) -> int:
    ids: list[int] = tokenizer.encode(text or "", add_special_tokens=False)
    if len(ids) != 1:
        raise ValueError(f"its tokenizer spells {text!r} with {len(ids)} tokens, and the codec needs one")
    return ids[0]


def integer_codec(
    tokenizer: Any, *, grid: Grid, chunk_steps: int, end: str | None = None, **grammar: Any
) -> IntegerCodec:
    # After a digit, since SentencePiece would put a space of its own at the start of a text.
    sample: list[int] = tokenizer.encode("0 0123456789", add_special_tokens=False)[-11:]
    if [tokenizer.decode(token) for token in sample[1:]] != list("0123456789") or tokenizer.decode(sample[0]).strip():
        raise ValueError("its tokenizer does not spell numbers digit by digit, with a token for the space")
    return IntegerCodec(
        grid,
        chunk_steps,
        digit_ids=sample[1:],
        space_id=sample[0],
        end_id=single_token(tokenizer, end or tokenizer.eos_token),
        **grammar,
    )
