"""What a decoder that writes FAST codes learns from, and what it minimises."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from vla_policies.codecs.fast import FastCodec, FastTokenizer
from vla_policies.codecs.fitting import MOST_FITTED_CHUNKS
from vla_policies.reference.config import FastConfig, ReferenceConfig
from vla_policies.reference.fitting import Examples
from vla_policies.reference.losses import OCTAVES
from vla_policies.reference.network import ReferenceNetwork, fourier

PADDING = -1
LEADING_VALUES = 6  # A code's features describe this many of its first coefficients.
WIDTH_MULTIPLE = 2  # A CPU compiles its bfloat16 products anew for each shape, so a batch has one of only a few.
KEYPOINT_NOISE = (0.002, 0.004)  # The shipped locator's error in x and y, as a share of half the image.
COUNT_WEIGHT = 0.3
SPECTRUM_WEIGHT = 1.0


def fit_tokenizer(labels: Tensor, config: ReferenceConfig) -> FastTokenizer:
    """`labels` are chunks, [frames, steps, axes], in units of bins. The scale and the size are FAST's defaults."""
    some = labels[:: len(labels) // MOST_FITTED_CHUNKS + 1].double().numpy()
    return FastTokenizer.fit(some / (config.bins - 1) * 2 - 1)


def spell(examples: Examples, config: FastConfig, codec: FastCodec) -> Examples:
    """Swaps each chunk for its `codes`, counted from the end token and padded, and its unrounded `spectrum`."""
    grid = config.codec().grid
    chunks = grid.first + examples["labels"].numpy() * grid.width
    spelt = [torch.tensor(codec.encode(chunk)) - config.end_id for chunk in chunks]
    spectra = np.array([codec.transform(chunk).ravel() for chunk in chunks]) * codec.tokenizer.scale
    return {name: examples[name] for name in ("words", "state", "keypoints", "pose")} | {
        "codes": nn.utils.rnn.pad_sequence(spelt, batch_first=True, padding_value=PADDING),
        "spectrum": torch.from_numpy(spectra).float(),
    }


class FastLoss(nn.Module):
    """Next-token loss on the codes of the expert's chunks.

    A code's rows in the token tables are a free vector plus a linear map of the coefficients that it spells, so that
    rare codes learn from common ones. `write_tables` multiplies them out into the ordinary embedding and head.

    Two linear probes, which are not saved, speed up learning. One reads the chunk's coefficients from the prompt's
    last row. The other reads from each row how many have been spelt, because a wrong count is a fault.
    """

    def __init__(self, network: ReferenceNetwork, config: FastConfig, tokenizer: FastTokenizer) -> None:
        super().__init__()
        self.prompter = network.prompter
        self.decoder = network.decoder
        axes = len(config.action_names)
        coefficients = axes * config.chunk_steps
        falloff = (0.7 ** torch.arange(OCTAVES)).repeat(2)
        self.bin_features = nn.Buffer(fourier(torch.linspace(-1, 1, config.bins), OCTAVES) * falloff)
        self.bin_map = nn.Parameter(torch.randn(axes, 2 * OCTAVES, config.hidden) * 0.4)

        # Row 0 is the end token, which spells nothing.
        texts = ["", *(tokenizer.bpe.decode([code]) for code in range(config.codes))]
        self.lengths = nn.Buffer(torch.tensor([len(text) for text in texts]))
        values = torch.zeros(len(texts), LEADING_VALUES)
        for row, text in enumerate(texts):
            leading = tokenizer.coefficients(text[:LEADING_VALUES]) * tokenizer.scale / -tokenizer.min_token
            values[row, : len(leading)] = torch.from_numpy(leading).clamp(-1, 1)
        is_spelt = torch.arange(LEADING_VALUES) < self.lengths[:, None]
        value_features = fourier(values, OCTAVES) * falloff.sqrt() * is_spelt[..., None]
        length_features = fourier(self.lengths / coefficients * 2, OCTAVES)
        self.code_features = nn.Buffer(torch.cat([value_features.flatten(1), length_features], dim=1))
        self.input_map = nn.Parameter(torch.randn(self.code_features.shape[1], config.hidden) * 0.15)
        self.input_rows = nn.Parameter(torch.randn(len(texts), config.hidden) * 0.2)
        self.output_map = nn.Parameter(torch.zeros_like(self.input_map))
        self.output_rows = nn.Parameter(torch.zeros_like(self.input_rows))
        self.count_probe = nn.Linear(config.hidden, coefficients + 1)
        self.spectrum_probe = nn.Linear(config.hidden, coefficients)

    def tables(self) -> tuple[Tensor, Tensor, Tensor]:
        """The embeddings of the pose's bins, those of the codes, and the codes' rows of the head: [ids, hidden]."""
        return (
            (self.bin_features @ self.bin_map).flatten(0, 1),
            self.code_features @ self.input_map + self.input_rows,
            self.code_features @ self.output_map / 2 + self.output_rows,
        )

    def forward(self, batch: Examples) -> Tensor:
        codes = batch["codes"]
        # In 16 bits the keypoint and the state would be too coarse.
        with torch.autocast(codes.device.type, enabled=False):
            bins, embeddings, head = self.tables()
            first_ids = torch.arange(0, len(bins), len(self.bin_features), device=codes.device)
            pose = F.embedding(batch["pose"].round().long() + first_ids, bins)
            keypoints = batch["keypoints"]
            keypoints = keypoints + torch.randn_like(keypoints) * keypoints.new_tensor(KEYPOINT_NOISE)
            prompt = self.prompter(keypoints, batch["words"], batch["state"], pose)
        # Row i of a chunk is the input from which its code i - start is predicted.
        start = prompt.shape[1] - 1
        shown = codes.clamp(min=0)
        wanted = F.pad(codes, (start, 0), value=PADDING)
        counts = F.pad(self.lengths[shown].cumsum(dim=1) - self.lengths[shown], (start, 0))
        chunks, positions, is_filled = _pack(start + (codes != PADDING).sum(dim=1))
        inputs = torch.where(
            (positions <= start)[..., None],
            F.embedding(chunks * (start + 1) + positions.clamp(max=start), prompt.flatten(0, 1)),
            F.embedding(shown[chunks, (positions - start - 1).clamp(min=0)], embeddings),
        )
        visible = (chunks[:, None, :, None] == chunks[:, None, None]).tril()
        # On a CPU the fused kernel's backward pass in bfloat16 takes a quarter of a step.
        with sdpa_kernel(SDPBackend.MATH):
            output = self.decoder.model(
                inputs_embeds=inputs, attention_mask=visible, position_ids=positions, use_cache=False
            )
        hidden = output.last_hidden_state.flatten(0, 1)

        wanted = wanted[chunks, positions].where(is_filled, PADDING).flatten()
        counts = counts[chunks, positions].flatten().where(wanted != PADDING, PADDING)
        is_first = ((positions == start) & is_filled).flatten()
        spectrum = self.spectrum_probe(hidden[is_first]).float()
        return (
            F.cross_entropy(F.linear(hidden, head), wanted, ignore_index=PADDING)
            + COUNT_WEIGHT * F.cross_entropy(self.count_probe(hidden), counts, ignore_index=PADDING)
            + SPECTRUM_WEIGHT * F.smooth_l1_loss(spectrum, batch["spectrum"][chunks.flatten()[is_first]])
        )

    @torch.no_grad()
    def write_tables(self) -> None:
        """The bins are only ever read, so their rows of the head are zero."""
        bins, embeddings, head = self.tables()
        self.decoder.model.embed_tokens.weight.copy_(torch.cat([bins, embeddings]))
        self.decoder.lm_head.weight.copy_(torch.cat([torch.zeros_like(bins), head]))


def _pack(lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Lays an even number of sequences out in pairs, the shortest after the longest, so that little is padding.

    Returns for each place, [pairs, width], its sequence, its position there, and whether that sequence reaches it.
    """
    order = lengths.argsort()
    short, long = order[: len(order) // 2, None], order.flip(0)[: len(order) // 2, None]
    width = math.ceil(int((lengths[short] + lengths[long]).max()) / WIDTH_MULTIPLE) * WIDTH_MULTIPLE
    places = torch.arange(width, device=lengths.device)
    is_long = places < lengths[long]
    sequences = torch.where(is_long, long, short)
    positions = torch.where(is_long, places, places - lengths[long])
    is_filled = positions < lengths[sequences]
    return sequences, positions * is_filled, is_filled
