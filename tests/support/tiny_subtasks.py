"""Tiny pi0.5 checkpoints that write words, and transformers' PaliGemma on their weights to compare with.

A random head never ends a text, so the head alone is fitted: it says one thing in the dark and another in the light.
"""

from dataclasses import replace

import numpy as np
import torch
import transformers
from lerobot_cases import RELATIVE
from safetensors.torch import load_file, save_file
from tiny_lerobot import save_pi
from tokenizers import decoders
from vla_policies.lerobot import family, samples

from vla_runtime.contracts import ChunkRequest, Observation

DARK, LIGHT = "go up", "grab it"
TASKS = ("tidy", "set the table")
HEAD = "paligemma_with_expert.paligemma.lm_head.weight"
TABLE = "paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"


def request_in(light, spec, side, tick=0, episode=1, task=TASKS[0]):
    """The frames have the network's size, so that resizing has no part in the comparison."""
    random = np.random.default_rng(int(light))
    low = 190 if light else 0
    images = {name: random.integers(low, low + 60, (side, side, 3), np.uint8) for name in spec.cameras}
    state = np.random.default_rng([tick, episode]).uniform(0, 1, len(spec.state_names))
    observation = Observation(images=images, state=state, task=task)
    prefix = np.empty((0, len(spec.action_names)))
    return ChunkRequest(request_id=tick, episode=episode, tick=tick, observation=observation, prefix=prefix)


def with_task(request, task):
    return replace(request, observation=replace(request.observation, task=task))


def save_tokenizer(folder):
    """Like PaliGemma's, it begins each text with a mark, and has one that ends a text."""
    tokenizer = samples.save_tokenizer(folder)
    tokenizer.add_special_tokens({"bos_token": "<bos>", "eos_token": "<eos>"})
    tokenizer.backend_tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def edit_weights(folder, change):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors")
    return folder


def name_ending(weights, ending):
    (name,) = [name for name in weights if name.endswith(ending)]
    return name


class PaliGemma:
    """transformers' own class, with none of our code or LeRobot's."""

    def __init__(self, folder, side, patch, encode, end_token):
        self._folder = folder
        self._encode = encode
        self._end_token = end_token
        self._image_tokens = (side // patch) ** 2
        text = samples.TINY_TEXT | {"model_type": "gemma"}
        vision = samples.TINY_LAYERS | {"num_attention_heads": 16, "image_size": side, "patch_size": patch}
        config = transformers.PaliGemmaConfig(
            text_config=text,
            vision_config=vision | {"vision_use_head": False, "projection_dim": 32},
            projection_dim=32,
            image_token_index=samples.TINY_VOCABULARY - 1,
            tie_word_embeddings=False,
        )
        self.model = transformers.PaliGemmaForConditionalGeneration(config).eval()
        stored = load_file(folder / "model.safetensors")
        weights = {
            name.partition(".paligemma.")[2].replace(".vision_model.", "."): tensor for name, tensor in stored.items()
        }
        weights.setdefault("model.language_model.embed_tokens.weight", weights["lm_head.weight"])
        self.model.load_state_dict({name: weights[name] for name in self.model.state_dict()})

    def _inputs(self, observation, prompt, answer=()):
        frames = np.stack(list(observation.images.values()))
        ids = [self.model.config.image_token_index] * self._image_tokens * len(frames) + self._encode(prompt)
        return {
            "input_ids": torch.tensor([[*ids, *answer]]),
            "token_type_ids": torch.tensor([[0] * len(ids) + [1] * len(answer)]),
            "pixel_values": torch.tensor(frames).permute(0, 3, 1, 2) / 127.5 - 1,
        }

    @torch.no_grad()
    def generate(self, observation, prompt, count=64):
        inputs = self._inputs(observation, prompt)
        ids = self.model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=self._end_token)
        return ids[0, inputs["input_ids"].shape[1] :].tolist()

    def teach(self, examples):
        """Each example is an observation, a prompt and its answer. The head is fitted, and saved in the checkpoint."""
        states = []
        wanted = []
        for observation, prompt, text in examples:
            answer = self._encode(text)[1:]
            with torch.no_grad():
                hidden = self.model.model(**self._inputs(observation, prompt, answer)).last_hidden_state
            states.append(hidden[0, -len(answer) - 1 :])
            wanted += [*answer, self._end_token]
        states = torch.cat(states)
        head = self.model.lm_head.weight
        optimiser = torch.optim.Adam([head], lr=0.2)
        for _ in range(100):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(states @ head.T, torch.tensor(wanted)).backward()
            optimiser.step()

        def store(weights):
            weights[name_ending(weights, HEAD)] = head.detach().clone()
            if not any(name.endswith(TABLE) for name in weights):
                weights[TABLE] = self.model.get_input_embeddings().weight.detach().clone()

        edit_weights(self._folder, store)


def lessons(spec, side, prompt="Task: {}. Subtask: "):
    return [
        (request_in(light, spec, side).observation, prompt.format(task), LIGHT if light else DARK)
        for light in (False, True)
        for task in TASKS
    ]


def save_pi05(root):
    """LeRobot's, with two cameras and relative actions. It gives the folder, its tokenizer and its PaliGemma."""
    tokenizer = save_tokenizer(root / "words")
    cameras = {"top": (32, 32), "wrist": (32, 32)}
    folder = save_pi(root / "checkpoint", "pi05", cameras=cameras, text_tokenizer_name=str(root / "words"), **RELATIVE)
    paligemma = PaliGemma(folder, 32, 8, tokenizer.encode, tokenizer.eos_token_id)
    paligemma.teach(lessons(family.describe(folder).spec, 32))
    return folder, tokenizer, paligemma
