"""What a head learns from: sequences that the target wrote, with its hidden states. They are kept on disk in shards."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from vla_runtime.models.model import Model
from vla_runtime.speculation.sequence import Sequence

SHARD_BYTES = 64 * 2**20  # An interruption loses so much at most.
SHARD_TOKENS = 2**15


@dataclass(frozen=True)
class Sample:
    tokens: Tensor  # [length]. A row that came as an embedding counts as token 0, as it does when drafting.
    states: Tensor  # bfloat16 [length - 1, taps, hidden]. The last token was never fed to the target.
    given: int  # So many of the tokens were the prompt's, or forced.

    @classmethod
    def of(cls, sequence: Sequence, model: Model) -> "Sample":
        """The sequence has just finished, and still has its blocks."""
        length = min(sequence.table.length + 1, sequence.length)
        tokens = torch.tensor(sequence.head_tokens(0, length))
        states = model.cache.states()[sequence.table.slots(range(length - 1))]
        written = sequence.chosen_tokens + sequence.grammar_tokens
        return cls(tokens, states.to("cpu", torch.bfloat16), sequence.length - written)

    @property
    def written(self) -> int:
        return len(self.tokens) - self.given

    @property
    def size_bytes(self) -> int:
        return self.tokens.nbytes + self.states.nbytes


class SampleStore:
    """A shard appears whole or not at all, and notes how many inputs had been begun, so that a run can resume."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unsaved: list[Sample] = []
        self.written_tokens = 0
        self.size_bytes = 0
        self.inputs_begun = 0
        folder.mkdir(parents=True, exist_ok=True)
        for file in self._files():
            with safe_open(file, "pt") as shard:
                self.inputs_begun = int(shard.metadata()["inputs_begun"])
        for sample in self:
            self._count(sample)

    def add(self, sample: Sample, inputs_begun: int) -> None:
        self._unsaved.append(sample)
        self._count(sample)
        self.inputs_begun = inputs_begun
        unsaved_tokens = sum(len(one.tokens) for one in self._unsaved)
        if unsaved_tokens >= SHARD_TOKENS or unsaved_tokens * sample.states[0].nbytes >= SHARD_BYTES:
            self.save()

    def save(self) -> None:
        if not (samples := self._unsaved):
            return
        tensors = {
            "tokens": torch.cat([sample.tokens for sample in samples]),
            "states": torch.cat([sample.states for sample in samples]),
            "sizes": torch.tensor([(len(sample.tokens), sample.given) for sample in samples]),
        }
        partial = self._folder / "partial"
        save_file(tensors, partial, {"inputs_begun": str(self.inputs_begun)})
        partial.replace(self._folder / f"{len(self._files()):06}.safetensors")
        self._unsaved = []

    def __iter__(self) -> Iterator[Sample]:
        """The saved ones. Their states are mapped from the files, so they need not fit in memory."""
        for file in self._files():
            with safe_open(file, "pt") as shard:
                tokens, states, sizes = (shard.get_tensor(name) for name in ("tokens", "states", "sizes"))
            lengths, given = sizes.T.tolist()
            each_states = states.split([length - 1 for length in lengths])
            yield from map(Sample, tokens.split(lengths), each_states, given)

    def _count(self, sample: Sample) -> None:
        self.written_tokens += sample.written
        self.size_bytes += sample.size_bytes

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob("*.safetensors"))
