"""OpenVLA's prompt, for transformers' own Llama."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer

from vla_policies.openvla.eyes import Eyes
from vla_policies.reading import reading
from vla_policies.tasks import check_plain
from vla_policies.weights import build, check_unquantised, read_weights, take
from vla_runtime.common.checkpoints import read_json
from vla_runtime.common.compatibility import blank_observation
from vla_runtime.contracts import ActionCodec, Observation, PolicySpec, Prompt
from vla_runtime.models.graphs import Record

QUESTION = "In: What action should the robot take to {}?\nOut:"
SPACE = 29871  # Llama's lone space, which stood before the actions in training


class OpenVlaPolicy:
    def __init__(
        self, folder: Path, spec: PolicySpec, codec: ActionCodec, crop_area: float, device: str, dtype: torch.dtype
    ) -> None:
        self.spec, self.codec = spec, codec
        with reading(file := folder / "tokenizer.json"):  # transformers would first ask about the checkpoint's code
            self._tokenizer = Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
            self._tokenizer.no_padding()
            self._tokenizer.no_truncation()
        with reading(file := folder / "preprocessor_config.json"):
            file.stat()
        saved = read_json(folder / "config.json")
        config = transformers.LlamaConfig(
            **saved["text_config"] | {"quantization_config": saved.get("quantization_config")}
        )
        check_unquantised(config, folder)
        weights = read_weights(folder, device)
        kind = transformers.LlamaForCausalLM
        self.decoder = build(kind, config, take(weights, "language_model."), folder, device, dtype)
        self._eyes = Eyes({name: t.to(device, dtype) for name, t in weights.items()}, read_json(file), crop_area)
        # A weight or a setting that is missing shows here, and not in the first chunk.
        self.prompt(blank_observation(spec, "go"))

    def record_vision(self, record: Record) -> None:
        (frame,) = blank_observation(self.spec, "go").images.values()
        self._eyes.record(record, frame)

    def check_task(self, task: str) -> None:
        check_plain(task, self._tokenizer.get_added_tokens_decoder())

    @torch.inference_mode()
    def prompt(self, observation: Observation) -> Prompt:
        question = self._tokenizer.encode(QUESTION.format(observation.task.lower()), add_special_tokens=False).ids
        ids = torch.tensor([self.decoder.config.bos_token_id, *question, SPACE], device=self.decoder.device)
        words, (camera,) = self.decoder.get_input_embeddings()(ids), self.spec.cameras
        return Prompt(rows=torch.cat([words[:1], self._eyes(observation.images[camera]), words[1:]]), constrained=False)
