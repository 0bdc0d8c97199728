"""Tiny checkpoints laid out as openpi writes them, and a plain way of running them that uses none of our code.

The network is LeRobot's port of openpi's. The transforms are written out step by step, for one robot at a time.
"""

import io
import json
import math
from functools import cache
from typing import NamedTuple

import numpy as np
import sentencepiece
import torch
from lerobot.policies import get_policy_class, make_policy_config
from PIL import Image
from safetensors.torch import save_file
from vla_policies.lerobot import samples

LETTERS = "abcdefghijklmnopqrstuvwxyzACST0123456789,:;-_"


class Recipe(NamedTuple):
    """What one of openpi's configurations does."""

    robot: str
    assets: str
    horizon: int
    relative: bool
    state_in_prompt: bool = False


RECIPES = {
    "pi0_droid": Recipe("droid", "droid", 10, relative=False),
    "pi05_droid": Recipe("droid", "droid", 15, relative=False, state_in_prompt=True),
    "pi05_full_droid_finetune": Recipe("droid", "droid", 16, relative=True, state_in_prompt=True),
    "pi0_libero": Recipe("libero", "physical-intelligence/libero", 50, relative=True),
    "pi05_libero": Recipe("libero", "physical-intelligence/libero", 10, relative=False),
    "pi05_aloha": Recipe("aloha", "trossen", 50, relative=True, state_in_prompt=True),
    "pi0_aloha_sim": Recipe("aloha", "lerobot/aloha_sim_transfer_cube_human", 50, relative=False),
}
WIDTHS = {"droid": (8, 8), "libero": (8, 7), "aloha": (14, 14)}  # These are the state's and the actions'.


def kind_of(setup):
    return setup.partition("_")[0]


@cache
def tokenizer_bytes(vocabulary=samples.TINY_VOCABULARY):
    """It has a token for each character. Like PaliGemma's, it keeps spaces and line ends as they are."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(LETTERS)]),
        model_writer=(file := io.BytesIO()),
        model_type="char",
        vocab_size=vocabulary,
        user_defined_symbols=["\n", *(f"<unused{number}>" for number in range(vocabulary - len(LETTERS) - 5))],
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return file.getvalue()


@cache
def network(kind):
    with samples.small_gemma(patch=56):
        torch.manual_seed(0)
        model = get_policy_class(kind)(make_policy_config(kind, device="cpu")).model.float().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1 or not parameter.any():  # Ones and zeros would hide a tensor that was not loaded.
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def weights(kind):
    """They have openpi's names. Of the tied table and head, safetensors keeps the head."""
    tensors = {}
    for name, tensor in network(kind).state_dict().items():
        if ".vision_model." not in name:
            name = name.replace(".vision_tower.", ".vision_tower.vision_model.")
        tensors[name] = tensor.clone()
    paligemma = "paligemma_with_expert.paligemma"
    tensors[f"{paligemma}.lm_head.weight"] = tensors.pop(f"{paligemma}.model.language_model.embed_tokens.weight")
    return tensors


def statistics(setup):
    """pi0's are padded to 32 values, as in openpi's older files. The quantiles differ from the mean and spread."""
    random = np.random.default_rng(1)
    sets = {}
    for key, width in zip(("state", "actions"), WIDTHS[RECIPES[setup].robot], strict=True):
        ranges = {"mean": (-0.5, 0.5), "std": (0.5, 2), "q01": (-1, -0.3), "q99": (0.4, 1.5)}
        padding = [0.0] * (32 - width) if kind_of(setup) == "pi0" else []
        sets[key] = {part: random.uniform(*ends, width).tolist() + padding for part, ends in ranges.items()}
    return sets


def save(folder, setup, converted=False):
    """As train_pytorch.py saves a step, or as the converter writes its output. The tokenizer is put beside it."""
    recipe = RECIPES[setup]
    (assets := folder / "assets" / recipe.assets).mkdir(parents=True)
    (assets / "norm_stats.json").write_text(json.dumps({"norm_stats": statistics(setup)}))
    (folder / "paligemma_tokenizer.model").write_bytes(tokenizer_bytes())
    save_file(weights(kind_of(setup)), folder / "model.safetensors")
    if converted:
        config = {"action_dim": 32, "action_horizon": recipe.horizon, "precision": "float32"}
        config |= {"paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m"}
        (folder / "config.json").write_text(json.dumps(config))
    else:
        for name in ("metadata.pt", "optimizer.pt"):
            (folder / name).write_bytes(b"Unpickling this would fail.")
    return folder


def plain_chunk(setup, frames, state, prompt, noise):
    """`frames` are in the network's order, and `noise` is [horizon, 32]."""
    recipe = RECIPES[setup]
    kind = kind_of(setup)
    sets = {key: {part: np.array(own) for part, own in parts.items()} for key, parts in statistics(setup).items()}
    state = aloha_state(state) if recipe.robot == "aloha" else np.array(state)
    own = {part: values[: len(state)] for part, values in sets["state"].items()}
    if kind == "pi05":
        scaled = 2 * (state - own["q01"]) / (own["q99"] - own["q01"] + 1e-6) - 1
    else:
        scaled = (state - own["mean"]) / (own["std"] + 1e-6)

    tokens = _tokens(prompt, scaled if recipe.state_in_prompt else None)
    actions = _sample(kind, frames, tokens, scaled, noise)[:, : WIDTHS[recipe.robot][1]]

    own = {part: values[: actions.shape[1]] for part, values in sets["actions"].items()}
    if kind == "pi05":
        actions = own["q01"] + (own["q99"] - own["q01"] + 1e-6) * (actions + 1) / 2
    else:
        actions = own["mean"] + (own["std"] + 1e-6) * actions
    if recipe.relative:
        for joint in {"droid": range(7), "libero": range(6), "aloha": [*range(6), *range(7, 13)]}[recipe.robot]:
            actions[:, joint] += state[joint]
    if recipe.robot == "aloha":
        actions[:, [1, 2, 8, 9]] *= -1
        actions[:, [6, 13]] = (actions[:, [6, 13]] + 0.5476 + 0.6213) / (1.4910 + 0.6213)
    return actions


def aloha_state(measured):
    state = np.array(measured)
    state[[1, 2, 8, 9]] *= -1
    for gripper in (6, 13):
        metres = 0.01844 + 0.03956 * state[gripper]
        sine = (metres**2 - 0.000812) / (0.044 * metres)
        state[gripper] = (math.asin(max(-1, min(sine, 1))) - 0.5476) / 1.082
    return state


def _tokens(prompt, state):
    text = prompt.strip().translate({ord("_"): " ", ord("\n"): " "})
    if state is None:
        text += "\n"
    else:
        bins = [max(-1, min(math.floor((value + 1) * 128), 255)) for value in state]
        text = "Task: " + text + ", State: " + " ".join(map(str, bins)) + ";\nAction: "
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=tokenizer_bytes())
    return [tokenizer.bos_id(), *tokenizer.encode(text)]


def _pixels(frame):
    image = Image.fromarray(frame)
    size = tuple(int(side / (max(image.size) / 224)) for side in image.size)
    canvas = Image.new("RGB", (224, 224))
    canvas.paste(image.resize(size, Image.BILINEAR), tuple((224 - side) // 2 for side in size))
    return torch.tensor(np.array(canvas)).permute(2, 0, 1)[None] / 127.5 - 1


def _sample(kind, frames, tokens, state, noise):
    """As in openpi, there are always three images and a padded prompt, and masks say what is real."""
    images = [_pixels(frame) for frame in frames] + [-torch.ones(1, 3, 224, 224)] * (3 - len(frames))
    image_masks = [torch.tensor([camera < len(frames)]) for camera in range(3)]
    length = 200 if kind == "pi05" else 48
    padded = torch.tensor([tokens + [0] * (length - len(tokens))])
    arguments = [images, image_masks, padded, torch.arange(length)[None] < len(tokens)]
    if kind == "pi0":
        arguments.append(torch.tensor(np.pad(state, (0, 32 - len(state))), dtype=torch.float32)[None])
    model = network(kind)
    model.config.chunk_size = len(noise)
    with torch.no_grad():
        return model.sample_actions(*arguments, noise=torch.tensor(noise)[None], num_steps=10)[0].double().numpy()
