"""A stock transformers vision-language model, prompted by a recipe."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torchvision.transforms.functional import center_crop

from vla_policies.reading import reading, small_files
from vla_policies.tasks import check_plain
from vla_policies.vlm.recipe import Framing, Recipe, check_model_type
from vla_policies.vlm.vision import VisionPass
from vla_policies.weights import build, check_unquantised, read_weights, take
from vla_runtime.common.checkpoints import read_json
from vla_runtime.common.compatibility import blank_observation
from vla_runtime.contracts import Floats, Image, Observation, Prompt
from vla_runtime.models.graphs import Record
from vla_runtime.models.loading import language_half


class VlmPolicy:
    def __init__(self, recipe: Recipe, device: str, dtype: torch.dtype) -> None:
        self.spec, self._recipe = recipe.spec, recipe
        backbone = small_files(recipe.backbone, "backbone")
        check_model_type(read_json(backbone / "config.json").get("model_type"), recipe.backbone)
        with reading(recipe.folder):
            config = transformers.AutoConfig.from_pretrained(backbone, trust_remote_code=False)
            self._processor: Any = transformers.AutoProcessor.from_pretrained(backbone, trust_remote_code=False)
            self._penalty = float(read_json(backbone / "generation_config.json").get("repetition_penalty") or 1)
            self.codec = recipe.codec(self._processor.tokenizer)
            self._try_out(config)
            check_unquantised(config, recipe.folder)
            weights = take(read_weights(recipe.folder, device), recipe.weights_prefix)
            if recipe.weights_prefix:  # it is saved apart from its backbone's configuration, and may have added tokens
                config.get_text_config().vocab_size = len(weights["lm_head.weight"])
            kind = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
            self._model = build(kind, config, weights, recipe.folder, device, dtype)
            if recipe.shifted_patches:
                _shift_patches(self._model)
            self.decoder = language_half(self._model)
        self._vision = VisionPass(self._model)

    def record_vision(self, record: Record) -> None:
        self._vision.record(record, self._inputs(blank_observation(self.spec, "go")))

    def check_task(self, task: str) -> None:
        check_plain(task, self._processor.tokenizer.added_tokens_decoder)

    @torch.inference_mode()
    def prompt(self, observation: Observation) -> Prompt:
        model, origin = self._model, self._recipe.origin
        inputs = self._inputs(observation)
        ids = inputs["input_ids"][0]
        positions = None
        in_image = ids == model.config.image_token_id  # in PaliGemma that is beyond the vocabulary
        rows = model.get_input_embeddings()(ids.masked_fill(in_image, 0).to(model.device))
        rows[in_image] = self._vision(inputs).to(rows.dtype)
        if "image_grid_thw" in inputs:
            positions = model.model.get_rope_index(**inputs)[0][:, 0].numpy()
        return Prompt(
            rows=rows,
            two_way=model.config.model_type == "paligemma",
            positions=positions,
            origin=origin and origin(observation.state),
            repetition_penalty=self._penalty,
            token_ids=ids[~in_image].tolist(),
        )

    def _inputs(self, observation: Observation) -> Any:
        recipe, processor, wording = self._recipe, self._processor, self._recipe.wording
        images = _framed([observation.images[name] for name in self.spec.cameras], recipe.framing)
        if recipe.processor_options.get("do_rescale") is False:
            images = [image / 255 for image in images]
        text = wording.filled(observation.task, recipe.state_levels(observation.state) if recipe.state_levels else [])
        if wording.chat:
            turns = {"system": [{"type": "text", "text": wording.system}]} if wording.system else {}
            turns["user"] = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
            messages = [{"role": role, "content": content} for role, content in turns.items()]
            numbering = {"add_vision_id": True} if wording.number_images else {}
            text = processor.apply_chat_template(messages, add_generation_prompt=True, **numbering)
        begun = (first := processor.tokenizer.bos_token) is not None and text.startswith(first)
        options = {"add_special_tokens": False} if begun else {}
        return processor(text=[text], images=[images], return_tensors="pt", **{**options, **recipe.processor_options})

    def _try_out(self, config: Any) -> None:
        """Finds what would otherwise fail in every chunk, before the wait for the weights."""
        spec, vocabulary = self.spec, config.get_text_config().vocab_size
        inputs = self._inputs(blank_observation(spec, "go"))
        if config.image_token_id not in inputs["input_ids"]:
            raise ValueError("its prompt has no place for the images")
        farthest: Floats = np.full((spec.chunk_steps, len(spec.action_names)), 1e30)
        if (highest := max([*self.codec.encode(farthest), *self.codec.allowed([])])) >= vocabulary:
            raise ValueError(f"its codec needs token {highest}, and the model has {vocabulary} tokens")


def _shift_patches(model: Any) -> None:
    """Rows and columns of patches take the positions 0, 0, 1, 2 and so on."""
    if model.config.model_type not in ("smolvlm", "idefics3"):
        raise ValueError("shifted_patches is for SmolVLM and Idefics3")
    embeddings = model.model.vision_model.embeddings
    side, table = embeddings.num_patches_per_side, embeddings.position_embedding.weight
    earlier = (torch.arange(side) - 1).clamp(min=0)
    table.data = table.data[(earlier[:, None] * side + earlier).flatten()]


def _framed(frames: list[Image], framing: Framing) -> list[Tensor]:
    """Each is uint8, [3, height, width]."""
    images = []
    for frame in frames:
        image = torch.from_numpy(frame.copy()).permute(2, 0, 1)
        image = center_crop(image, framing.crop_pixels or [max(int(s * framing.crop), 1) for s in frame.shape[:2]])
        if framing.resize is not None:  # with no smoothing, and rounded down, as VLA-0 was trained
            image = F.interpolate(image[None].float(), (framing.resize,) * 2, mode="bilinear")[0].to(torch.uint8)
        images.append(image)
    return [torch.cat(images, dim=2)] if framing.side_by_side else images
