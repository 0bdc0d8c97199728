"""DFlash: one pass over the newest token and a block of masks guesses all the block's tokens at once.

A sliding window is counted from each row, as in SpecForge. speculators counts it from the block's start, so past the
window its heads guess a little worse here.
"""

import torch
from torch import Tensor

from vla_runtime.backends.base import DraftBuffer
from vla_runtime.backends.batch import Batch, BlockTable, Segment
from vla_runtime.models.heads.network import WIDTH, HeadNetwork, Noise


class DFlash(HeadNetwork):
    """Every layer takes its entries' keys and values straight from the target's states."""

    is_sequential = False

    def write_entries(self, context: DraftBuffer, states: Tensor) -> None:
        ops = context.ops
        state = ops.add_norm(self.fuse(states), None, self._state_norm)
        for index, layer in enumerate(self.weights.layers):
            ops.rotate_and_cache(index, layer.qkv(state), layer.qk_norm)

    def draft_batches(self, tables: list[BlockTable], newest_tokens: list[int]) -> list[Batch]:
        """The block's rows see each other. If some layers are causal, a second batch is for them."""
        rows = self.draft_rows
        masks = [self.config.mask_token] * (rows - 1)
        return [
            Batch(
                [
                    Segment(table, [token, *masks], rows, two_way_rows=0 if is_causal else table.length + rows)
                    for table, token in zip(tables, newest_tokens, strict=True)
                ]
            )
            for is_causal in ([False, True] if any(self._is_causal) else [False])
        ]

    def room(self, levels: int) -> int:
        return self.draft_rows

    def draft(
        self, context: DraftBuffer, states: Tensor, buffers: list[DraftBuffer], levels: int, noise: Noise | None
    ) -> Tensor:
        self.write_entries(context, states)
        stream = self._embed(buffers[0].tokens)
        delta = None
        for index, layer in enumerate(self.weights.layers):
            ops = buffers[self._is_causal[index]].ops
            qkv = layer.qkv(ops.add_norm(stream, delta, layer.attention_norm))
            ops.rotate_and_cache(index, qkv, layer.qk_norm)
            delta = self._mlp(ops, layer, stream, ops.attend(index, qkv, layer.window))
        final = buffers[0].ops.add_norm(stream, delta, self.weights.final_norm)
        logits = self.weights.head(final.unflatten(0, (-1, self.draft_rows))[:, -levels:])
        own, best = self._log_probabilities(logits, noise, slice(levels)).topk(WIDTH)
        return torch.stack([self.target_tokens[best].float(), torch.zeros_like(own), own], dim=3)

    def _read_own_weights(self) -> None:
        config = self.config
        self._state_norm = self._norm("hidden_norm")
        self._is_causal = [config.sliding_is_causal and layer.window is not None for layer in self.weights.layers]
        self.draft_rows = config.block_size
        self.levels = (config.block_size if config.sample_from_anchor else config.block_size - 1,)
