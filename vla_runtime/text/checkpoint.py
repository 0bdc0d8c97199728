"""Finds a Hugging Face model and reads it: safetensors only, and none of its own code."""

import glob
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from vla_runtime.common import hub
from vla_runtime.errors import DecodeError, first_line
from vla_runtime.models.limits import require_attention_only
from vla_runtime.models.weights import WeightFiles
from vla_runtime.text.tiling import FAMILIES, Tiling

WEIGHTS = "model.safetensors"
SHARDS = "model-*.safetensors"
INDEX = "model.safetensors.index.json"


class Checkpoint:
    """Everything but the weights is read at once, so that a mistake shows before a long download."""

    def __init__(self, ref: str) -> None:
        self.ref = ref
        folder = self._folder = hub.model_folder(self.ref, hub.SMALL_FILES)
        if not (folder / "config.json").is_file():
            raise DecodeError(f"{ref} has no config.json. Name a transformers model's folder or Hugging Face id.")
        with self._reading("configuration"):
            self.config: Any = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        require_attention_only(self.config)
        sees, self.tiling = self.config.model_type in FAMILIES, None
        self._classes: Any = (
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if sees else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        )
        if type(self.config) not in self._classes:
            raise DecodeError(
                f"{ref} is a {self.config.model_type} model: not a causal language model, "
                f"nor a vision-language model of a family that is supported ({', '.join(FAMILIES)})."
            )
        if getattr(self.config, "quantization_config", None):
            raise DecodeError(f"{ref} is quantised, which is not supported. Use its unquantised original.")
        with self._reading("tokenizer"):
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            if not self.tokenizer.encode("a", add_special_tokens=False):
                raise ValueError("its vocabulary is missing")
        if sees:
            with self._reading("image settings"):
                self.tiling = Tiling(folder, self.config)
                if (template := folder / "chat_template.json").is_file():  # the processor's, which knows of images
                    self.tokenizer.chat_template = json.loads(template.read_bytes())["chat_template"]
        ends = [self.tokenizer.eos_token_id, getattr(self.config, "eos_token_id", None)]
        if (generation := folder / "generation_config.json").is_file():
            with self._reading("generation settings"):
                ends.append(json.loads(generation.read_bytes()).get("eos_token_id"))
        self.stop_tokens = {t for end in ends if end is not None for t in (end if isinstance(end, list) else [end])}

    @cached_property
    def weight_files(self) -> WeightFiles:
        with self._reading("weights"):
            shards = _indexed_shards(self._folder)
        folder = hub.model_folder(
            self.ref, [WEIGHTS, *map(glob.escape, shards)] if shards else [WEIGHTS, SHARDS], show_progress=True
        )
        # A folder that was saved into twice may hold stale files. They are chosen among as transformers does.
        if (folder / WEIGHTS).is_file():
            files = [folder / WEIGHTS]
        else:
            files = [folder / name for name in shards] or sorted(folder.glob(SHARDS))
        if not files:
            raise DecodeError(f"{self.ref} has no model.safetensors. Pickled weights are not read: convert them first.")
        with self._reading("weights"):
            if not shards and len({file.name.partition("-of-")[2] for file in files}) > 1:
                raise ValueError(f"it holds the shards of several saves, and no {INDEX} says which count")
            return WeightFiles(files)

    def load_model(self, run_dtype: torch.dtype) -> Any:
        """On the CPU, and where that changes nothing in the checkpoint's own dtype, which takes less memory."""
        model = self._read("auto")
        if any(b.is_floating_point() and b.dtype not in (torch.float32, run_dtype) for b in model.buffers()):
            del model  # a constant, such as Gemma's embedding scale, was rounded to the checkpoint's dtype
            return self._read(run_dtype)
        return model

    def _read(self, dtype: torch.dtype | str) -> Any:
        files = self.weight_files
        with self._reading("weights"):
            tensors = {name: files.copy(name) for name in files}
            model, report = self._classes[type(self.config)].from_pretrained(
                None, config=self.config, state_dict=tensors, dtype=dtype, output_loading_info=True
            )
        if missing := sorted(report["missing_keys"]):
            raise DecodeError(f"{self.ref} lacks {len(missing)} of its weights, such as {missing[0]}. Fetch it again.")
        return model

    def require_same_tokenizer(self, target: "Checkpoint") -> None:
        """One vocabulary may add tokens to the other, as an instruct model's does to its base's."""
        small, large = sorted((self.tokenizer.get_vocab(), target.tokenizer.get_vocab()), key=len)
        if not small.items() <= large.items():
            raise DecodeError(
                f"The drafter {self.ref} has another tokenizer than {target.ref}. "
                "Choose a drafter from the same family, or 'lookup'."
            )

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a broken file raises nearly anything
            raise DecodeError(f"Cannot read the {part} of {self.ref}: {first_line(error)}.") from error


def _indexed_shards(folder: Path) -> list[str]:
    if not (folder / INDEX).is_file():
        return []
    names: list[str] = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
    if strays := [name for name in names if Path(name).name != name or not name.endswith(".safetensors")]:
        raise ValueError(f"{INDEX} names {strays[0]!r}, which is no safetensors file beside it")
    return names
