"""Reads a network's sizes from its weights' shapes, and checks every weight against them. It needs no torch.

A folder from openpi's trainer has its configuration only in a pickle, which is never opened.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from vla_policies.pi.layout import EMBEDDINGS, EXPERT, LANGUAGE, UNNEEDED, GemmaSizes, PiSizes, plain_name
from vla_policies.tensors import AGAIN, FLOATS
from vla_runtime.errors import InputError
from vla_runtime.models.tower_sizes import TowerSizes

Shape = tuple[int, ...]
Named = Iterator[tuple[str, Shape]]
TOWER = "paligemma.model.vision_tower"
IMAGE_SIDE = 224
VISION_HEADS = 16
# At the published widths the depth is known, so a file that lacks its last layers is noticed.
LAYERS_BY_WIDTH = {2048: 18, 1024: 18, 1152: 27}


def read_sizes(files: list[Path]) -> PiSizes:
    try:
        shapes = _read_shapes(files)
        sizes = _infer(shapes)
        _compare(shapes, sizes)
    except ValueError as error:
        raise InputError(f"The weights in {files[0].parent} are no whole pi0 or pi0.5: {error}. {AGAIN}") from error
    return sizes


def _read_shapes(files: list[Path]) -> dict[str, Shape]:
    from safetensors import SafetensorError, safe_open

    shapes: dict[str, Shape] = {}
    for file in files:
        try:
            with safe_open(file, "numpy") as opened:
                for name in opened.offset_keys():
                    tensor = opened.get_slice(name)
                    if tensor.get_dtype() not in FLOATS:
                        raise ValueError(f"{name} is of the type {tensor.get_dtype()}")
                    if plain_name(name) in shapes:
                        raise ValueError(f"{plain_name(name)} is there twice")
                    shapes[plain_name(name)] = tuple(tensor.get_shape())
        except SafetensorError as error:
            raise ValueError(error) from error
    return shapes


def _infer(shapes: Mapping[str, Shape]) -> PiSizes:
    def size(name: str, axis: int = 0) -> int:
        if name not in shapes:
            raise ValueError(f"{name} is missing")
        if len(shapes[name]) <= axis or not all(shapes[name]):
            raise ValueError(f"{name} has shape {list(shapes[name])}")
        return shapes[name][axis]

    def layers(scope: str, width: int) -> int:
        numbers = {name.removeprefix(scope).partition(".")[0] for name in shapes if name.startswith(scope)}
        return LAYERS_BY_WIDTH.get(width, len(numbers))

    def gemma(name: str) -> GemmaSizes:
        first = f"{name}.layers.0"
        width = size(f"{first}.mlp.up_proj.weight", 1)
        head_dim = size(f"{first}.self_attn.k_proj.weight")  # All of openpi's variants have one head of keys.
        return GemmaSizes(
            width=width,
            mlp_width=size(f"{first}.mlp.up_proj.weight"),
            layers=layers(f"{name}.layers.", width),
            heads=size(f"{first}.self_attn.q_proj.weight") // head_dim,
            kv_heads=1,
            head_dim=head_dim,
        )

    kernel = f"{TOWER}.embeddings.patch_embedding.weight"
    vision = TowerSizes(
        width=size(kernel),
        mlp_width=size(f"{TOWER}.encoder.layers.0.mlp.fc1.weight"),
        layers=layers(f"{TOWER}.encoder.layers.", size(kernel)),
        heads=VISION_HEADS,
        patch=size(kernel, 2),
    )
    return PiSizes(
        is_pi05=f"{EXPERT}.norm.dense.weight" in shapes,
        vision=vision,
        prefix=gemma(LANGUAGE),
        expert=gemma(EXPERT),
        vocabulary=size(_embedding(shapes)),
        image_side=IMAGE_SIDE,
        state_size=size("action_out_proj.weight"),
        action_size=size("action_out_proj.weight"),
    )


def _embedding(shapes: Mapping[str, Shape]) -> str:
    return next((name for name in EMBEDDINGS if name in shapes), EMBEDDINGS[0])


def _compare(shapes: Mapping[str, Shape], sizes: PiSizes) -> None:
    expected = dict(_expected(sizes))
    expected[_embedding(shapes)] = (sizes.vocabulary, sizes.prefix.width)
    for name, shape in expected.items():
        if name not in shapes:
            raise ValueError(f"{name} is missing")
        if shapes[name] != shape:
            raise ValueError(f"{name} has shape {list(shapes[name])}, not {list(shape)}")
    for name in sorted(shapes.keys() - expected.keys()):
        if not re.search("|".join(UNNEEDED), name):
            raise ValueError(f"there is no place for {name}")
    if (sizes.expert.layers, sizes.expert.head_dim) != (sizes.prefix.layers, sizes.prefix.head_dim):
        raise ValueError("its action expert and its language model differ in their layers or heads")


def _expected(sizes: PiSizes) -> Named:
    width = sizes.expert.width
    yield from _tower(sizes.vision)
    yield from _linear("paligemma.model.multi_modal_projector.linear", sizes.prefix.width, sizes.vision.width)
    yield from _gemma(LANGUAGE, sizes.prefix, adaptive=False)
    yield from _gemma(EXPERT, sizes.expert, adaptive=sizes.is_pi05)
    yield from _linear("action_in_proj", width, sizes.action_size)
    yield from _linear("action_out_proj", sizes.action_size, width)
    yield from _linear("time_mlp_in", width, width if sizes.is_pi05 else 2 * width)
    yield from _linear("time_mlp_out", width, width)
    if not sizes.is_pi05:
        yield from _linear("state_proj", width, sizes.state_size)


def _linear(name: str, outputs: int, *inputs: int) -> Named:
    """With no inputs it is a layer norm."""
    yield f"{name}.weight", (outputs, *inputs)
    yield f"{name}.bias", (outputs,)


def _tower(sizes: TowerSizes) -> Named:
    width = sizes.width
    yield from _linear(f"{TOWER}.embeddings.patch_embedding", width, 3, sizes.patch, sizes.patch)
    yield f"{TOWER}.embeddings.position_embedding.weight", ((IMAGE_SIDE // sizes.patch) ** 2, width)
    yield from _linear(f"{TOWER}.post_layernorm", width)
    for layer in (f"{TOWER}.encoder.layers.{number}" for number in range(sizes.layers)):
        for part in ("q", "k", "v", "out"):
            yield from _linear(f"{layer}.self_attn.{part}_proj", width, width)
        yield from _linear(f"{layer}.layer_norm1", width)
        yield from _linear(f"{layer}.layer_norm2", width)
        yield from _linear(f"{layer}.mlp.fc1", sizes.mlp_width, width)
        yield from _linear(f"{layer}.mlp.fc2", width, sizes.mlp_width)


def _gemma(name: str, sizes: GemmaSizes, adaptive: bool) -> Named:
    width = sizes.width
    norms = [f"{name}.norm"]
    for layer in (f"{name}.layers.{number}" for number in range(sizes.layers)):
        yield f"{layer}.self_attn.q_proj.weight", (sizes.heads * sizes.head_dim, width)
        yield f"{layer}.self_attn.k_proj.weight", (sizes.head_dim, width)
        yield f"{layer}.self_attn.v_proj.weight", (sizes.head_dim, width)
        yield f"{layer}.self_attn.o_proj.weight", (width, sizes.heads * sizes.head_dim)
        yield f"{layer}.mlp.gate_proj.weight", (sizes.mlp_width, width)
        yield f"{layer}.mlp.up_proj.weight", (sizes.mlp_width, width)
        yield f"{layer}.mlp.down_proj.weight", (width, sizes.mlp_width)
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    for norm in norms:
        if adaptive:
            yield from _linear(f"{norm}.dense", 3 * width, width)
        else:
            yield f"{norm}.weight", (width,)
