"""A text model's parts, loaded: tokenizer, weights, drafter and eyes."""

from dataclasses import dataclass

from vla_runtime.decode.devices import INT8, resolve_device, resolve_dtype
from vla_runtime.decode.runner import Runner
from vla_runtime.errors import DecodeError
from vla_runtime.text.checkpoint import Checkpoint
from vla_runtime.text.vision import Tower, language_half

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_VISION_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


@dataclass(frozen=True)
class TextModel:
    checkpoint: Checkpoint
    runner: Runner
    draft_runner: Runner | None
    tower: Tower | None

    @classmethod
    def load(
        cls, model: str, draft: str = "lookup", device: str = "auto", dtype: str = "auto", portable: bool = False
    ) -> "TextModel":
        place = resolve_device(device)
        precision = resolve_dtype(dtype, place)
        if dtype == INT8 and portable:
            raise DecodeError("int8 weights need the packed kernel, so they do not go with portable.")
        checkpoint, small = Checkpoint(model), None if draft == "lookup" else Checkpoint(draft)
        if small is not None:
            small.require_same_tokenizer(checkpoint)
        weights, tower, draft_runner = checkpoint.load_model(precision), None, None
        language = language_half(weights) if checkpoint.tiling else weights
        runner = Runner(language, place, precision, portable=portable, rounding="int8" if dtype == INT8 else None)
        if checkpoint.tiling is not None:
            tower = Tower(weights, checkpoint.tiling, runner.maker)
        if small is not None:
            weights = small.load_model(precision)
            weights = language_half(weights) if small.tiling else weights
            draft_runner = Runner(weights, place, precision, portable=portable, rounding="int6")
        return cls(checkpoint, runner, draft_runner, tower)
