"""EAGLE-3: from a state and the token after it, the head guesses the next state and the token after that."""

from itertools import pairwise

import torch
from torch import Tensor

from vla_runtime.backends.base import DraftBuffer, LayerOps
from vla_runtime.backends.batch import Batch, BlockTable, Segment
from vla_runtime.models.heads.network import WIDTH, HeadNetwork, Noise


class Eagle(HeadNetwork):
    """It drafts by beam search. Each level's candidates are the next step's rows, and form a tree in its cache."""

    levels = (1, 2, 3, 4, 6, 8)
    is_sequential = True
    draft_rows = WIDTH

    def write_entries(self, context: DraftBuffer, states: Tensor) -> None:
        self._until_last_keys(context.ops, context.tokens, self.fuse(states))

    def draft_batches(self, tables: list[BlockTable], newest_tokens: list[int]) -> list[Batch]:
        """The first level's rows are siblings, so each hides those before it."""
        batch = Batch([Segment(table, [0] * WIDTH, WIDTH) for table in tables])
        batch.positions = [table.length for table in tables for _ in range(WIDTH)]
        batch.hidden = [(2 << place) - 2 for place in range(WIDTH)] * len(tables)
        return [batch]

    def room(self, levels: int) -> int:
        return max(levels - 1, 1) * WIDTH

    def draft(
        self, context: DraftBuffer, states: Tensor, buffers: list[DraftBuffer], levels: int, noise: Noise | None
    ) -> Tensor:
        (beam,) = buffers
        stream, logits = self._step(context.ops, context.tokens, self.fuse(states))
        count, vocabulary = logits.shape
        scores = logits.new_zeros((count, 1), dtype=torch.float32)  # Of each row's whole path.
        hidden = self._places.new_zeros((count, WIDTH))  # Each row's mask, as `backends/batch.py` defines it.
        candidates = []
        for level in range(levels):
            own = self._log_probabilities(logits.view(count, -1, vocabulary), noise, slice(level, level + 1))
            scores, best = (own + scores[:, :, None]).flatten(1).topk(WIDTH)
            parents = best // vocabulary
            tokens = self.target_tokens[best % vocabulary]
            candidates += [tokens.float(), parents.float(), own.flatten(1).gather(1, best)]
            if level == levels - 1:
                break
            # A row sees what its parent sees, and its parent, and none of the keys that lie between the two.
            distances = self._places + 1 if level == 0 else self._places + WIDTH - parents
            hidden = (hidden.gather(1, parents) << distances) | ((self._one << distances) - 2)
            if level:
                beam.descend(WIDTH, hidden.flatten())
            stream = stream.view(count, -1, stream.shape[1]).take_along_dim(parents[:, :, None], dim=1).flatten(0, 1)
            stream, logits = self._step(beam.ops, tokens.flatten(), stream)
        return torch.stack(candidates, dim=1).view(count, levels, 3, WIDTH).transpose(2, 3)

    def _read_own_weights(self) -> None:
        self.state_norm = self._norm("layers.0.hidden_norm")
        self._places = torch.arange(WIDTH, device=self.backend.device)
        self._one = torch.ones_like(self._places)

    def _step(self, ops: LayerOps, tokens: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        """For the logit rows: the state that the next step reads, and the logits."""
        layer = self.weights.layers[-1]
        stream, qkv = self._until_last_keys(ops, tokens, stream)
        attended = ops.keep_logit_rows(ops.attend(len(self.weights.layers) - 1, qkv, layer.window))
        stream = ops.keep_logit_rows(stream)
        final = ops.add_norm(stream, self._mlp(ops, layer, stream, attended), self.weights.final_norm)
        return final.float() if self.config.norm_output else stream, self.weights.head(final)

    def _until_last_keys(self, ops: LayerOps, tokens: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        """Runs until the last layer has cached its keys. Gives the stream, and that layer's `qkv`."""
        layers = self.weights.layers
        state = ops.add_norm(stream, None, self.state_norm)
        embedded = ops.add_norm(self._embed(tokens), None, layers[0].attention_norm)
        qkv = layers[0].qkv(torch.cat([embedded, state], dim=1))
        if self.config.norm_before_residual:
            stream = state.float()
        ops.rotate_and_cache(0, qkv, layers[0].qk_norm)
        for index, (before, layer) in enumerate(pairwise(layers), 1):
            delta = self._mlp(ops, before, stream, ops.attend(index - 1, qkv, before.window))
            qkv = layer.qkv(ops.add_norm(stream, delta, layer.attention_norm))
            ops.rotate_and_cache(index, qkv, layer.qk_norm)
        return stream, qkv
