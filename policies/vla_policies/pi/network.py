"""Reads pi0's and pi0.5's weights into our own transformer."""

from collections.abc import Callable

import torch
from torch import Tensor

from vla_policies.pi.layout import EMBEDDINGS, EXPERT, LANGUAGE, GemmaSizes, PiSizes
from vla_runtime.models import expert_reading
from vla_runtime.models.expert import ActionExpert, PrefixTransformer
from vla_runtime.models.flow import FlowParts
from vla_runtime.models.reader import Architecture, WeightReader
from vla_runtime.models.siglip import Siglip

EPS = 1e-6
# It turns uint8 [frames, height, width, 3] and a side into float32 [frames, side, side, 3], from 0 to 1.
Resize = Callable[[Tensor, int], Tensor]


class PiSenses:
    rows_after_tokens = 0

    def __init__(self, reader: WeightReader, sizes: PiSizes, cameras: int, resize: Resize) -> None:
        side = sizes.image_side
        patches = (side // sizes.vision.patch) ** 2
        self._tower = Siglip(reader.within("vision_tower"), sizes.vision, patches, EPS)
        self._project = reader.linear(
            {"multi_modal_projector.linear": sizes.prefix.width}, sizes.vision.width, bias=True
        )
        self._resize = resize
        self.rows = cameras * patches
        self.pixel_shape: tuple[int, ...] = (cameras, 3, side, side)

    def pixels(self, frames: Tensor) -> Tensor:
        fits = frames.shape[1:3] == self.pixel_shape[2:]
        pixels = frames / 255 if fits else self._resize(frames, self.pixel_shape[2])
        return pixels.mul_(2).sub_(1).permute(0, 3, 1, 2)

    def encode(self, pixels: Tensor, states: Tensor) -> Tensor:
        rows: Tensor = self._project(self._tower(pixels.flatten(0, 1)))
        return rows.reshape(len(pixels), self.rows, -1)


def read_parts(
    reader: WeightReader,
    sizes: PiSizes,
    *,
    cameras: int,
    resize: Resize,
    chunk_steps: int,
    most_tokens: int,
    denoising_steps: int,
    periods: tuple[float, float],
    writes: bool = False,
) -> FlowParts:
    """`periods` are those of the shortest and the longest wave that the time is embedded with.

    A prefix that `writes` text also gets the rest of its last layer, its final norm and its head.
    """
    prefix = _read_prefix(reader, sizes, writes)
    senses = PiSenses(reader.within("paligemma.model"), sizes, cameras, resize)
    expert = _read_expert(reader, sizes, expert_reading.embed_times(denoising_steps, sizes.expert.width, *periods))
    reader.tensor(f"{LANGUAGE}.norm.weight", sizes.prefix.width)  # A whole checkpoint has it, used or not.
    return FlowParts(
        backend=reader.backend,
        senses=senses,
        prefix=prefix,
        expert=expert,
        shape=(chunk_steps, sizes.action_size),
        state_size=sizes.state_size,
        most_tokens=most_tokens,
        steps=denoising_steps,
    )


def _architecture(gemma: GemmaSizes, vocabulary: int) -> Architecture:
    return Architecture(
        vocabulary=vocabulary,
        hidden=gemma.width,
        intermediate=gemma.mlp_width,
        heads=gemma.heads,
        kv_heads=gemma.kv_heads,
        head_dim=gemma.head_dim,
        eps=EPS,
        gelu=True,
        embedding_scale=gemma.width**0.5,
    )


def _read_prefix(reader: WeightReader, sizes: PiSizes, writes: bool) -> PrefixTransformer:
    gemma = sizes.prefix
    table, head = EMBEDDINGS
    embedding = reader.embedding(table if table in reader else head, sizes.vocabulary, gemma.width)
    architecture = _architecture(gemma, sizes.vocabulary)
    layers = [
        reader.layer(
            f"{LANGUAGE}.layers.{number}",
            architecture,
            lambda name: 1 + reader.floats(f"{name}.weight", gemma.width),
            keys_only=number == gemma.layers - 1 and not writes,
        )
        for number in range(gemma.layers)
    ]
    if not writes:
        return PrefixTransformer(weights=reader.transformer(architecture, layers, embedding=embedding))
    if embedding.dtype == torch.float16:  # The decoder's kernels read a table in bfloat16, or in the model's dtype.
        embedding = embedding.to(reader.backend.dtype)
    if table in reader:
        readout = reader.linear({head.removesuffix(".weight"): sizes.vocabulary}, gemma.width)
    else:
        readout = reader.backend.linear([embedding], None)
    final_norm = 1 + reader.floats(f"{LANGUAGE}.norm.weight", gemma.width)
    weights = reader.transformer(architecture, layers, embedding=embedding, final_norm=final_norm, head=readout)
    return PrefixTransformer(weights=weights)


@torch.no_grad()
def _read_expert(reader: WeightReader, sizes: PiSizes, times: Tensor) -> ActionExpert:
    gemma = sizes.expert
    architecture = _architecture(gemma, 1)
    if sizes.is_pi05:
        return expert_reading.adaptive_expert(reader, EXPERT, architecture, gemma.layers, sizes.action_size, times)

    def norm(name: str) -> Tensor:
        return 1 + reader.floats(f"{name}.weight", gemma.width)

    layers = [reader.layer(f"{EXPERT}.layers.{number}", architecture, norm) for number in range(gemma.layers)]
    head = reader.float_linear("action_out_proj", sizes.action_size, gemma.width)
    action_in, step_biases, action_mlp = expert_reading.action_time_mlp(reader, sizes.action_size, times)
    return ActionExpert(
        weights=reader.transformer(architecture, layers, final_norm=norm(f"{EXPERT}.norm"), head=head),
        cache_layers=list(range(gemma.layers)),
        action_in=action_in,
        step_biases=step_biases,
        action_mlp=action_mlp,
        state_in=reader.float_linear("state_proj", gemma.width, sizes.state_size),
    )
